import os
from collections.abc import Iterator
from contextlib import closing
from typing import Annotated

from typer import Argument, Option

from imagenet18.cli.options import Arch, CodeFolder, Json, Size, read_model
from imagenet18.errors import Error, UsageError
from imagenet18.json_output import error_keys, print_json_stream
from imagenet18.paths import absolute
from imagenet18.progress import progress
from imagenet18.runs.models import find_model
from imagenet18.text import warn
from imagenet18.training_tools import stream_tool
from imagenet18.views import predictions as views


def predict(
    source: Annotated[
        str,
        Argument(metavar="WEIGHTS|RUN", help="A run, a file, a --logdir or a Hugging Face name."),
    ],
    paths: Annotated[list[str], Argument(metavar="PATH...", help="Images, and folders of them.")],
    top: Annotated[
        int, Option(min=1, metavar="K", help="How many classes to show for each image.")
    ] = 1,
    csv: Annotated[bool, Option("--csv", help="Print CSV, with a row for each image.")] = False,
    size: Size = None,
    apply_exif: Annotated[
        bool, Option("--apply-exif", help="Turn images as their EXIF says.")
    ] = False,
    code: CodeFolder = None,
    arch: Arch = None,
    json: Json = False,
) -> None:
    """Classify images. One that cannot be read is named, and the rest go on.

    \b
    Example: imagenet18 predict imagenet-1 ~/new-photos --top 3 --csv
    """
    if csv and json:
        raise UsageError("--csv and --json are both given", "keep one of them")
    if missing := [path for path in paths if not os.path.lexists(absolute(path))]:
        raise UsageError(f"there is no {missing[0]}", "give images, or folders of them")
    model, skipped = find_model(source), list[dict[str, str]]()
    how = {
        "top": top,
        "size": size,
        "arch": read_model(arch) or model.arch,
        "apply_exif": apply_exif,
    }
    pairs = [(path, absolute(path)) for path in paths]
    with (
        model.code(code) as (folder, env),
        closing(
            stream_tool("predict", folder, env, source=model.source, paths=pairs, **how)
        ) as results,
    ):
        summary = next(results)

        def predictions() -> Iterator[views.Prediction]:
            for result in results:
                advance(1)
                if "error" in result:
                    warn(f"Skipped {result['path']}: {result['error']}")
                    skipped.append(result)
                else:
                    yield result

        def unread() -> Error:
            return Error(f"{len(skipped):,} of the {summary['images']:,} images could not be read")

        with progress("Predicting", summary["images"]) as advance:
            if json:
                print_json_stream(
                    "predictions",
                    predictions(),
                    lambda: {"skipped": skipped} | (error_keys(unread()) if skipped else {}),
                )
            elif csv:
                views.print_as_csv(predictions(), summary["classes"], top)
            else:
                views.print_as_table(predictions(), summary["classes"])
    if skipped:
        raise unread()
