"""`eval`, `predict` and `export`: the commands that use a trained model."""

import csv
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from rich.cells import cell_len
from typer import Argument, Option

from imagenet18.cli.options import (
    Given,
    Json,
    annotation_of,
    flags_for,
    read_options,
    run_names,
    with_flags,
    with_options,
)
from imagenet18.declarations import Scope
from imagenet18.documents import read_value
from imagenet18.errors import Error, UsageError
from imagenet18.formats.events import describe_sharpness
from imagenet18.json_output import error_keys, print_json, print_json_stream
from imagenet18.paths import ON_NODE, absolute, located
from imagenet18.plan.options import Options
from imagenet18.progress import progress
from imagenet18.recipe.architectures import read_arch
from imagenet18.recipe.settings import SETTINGS, check_sharpness_flags, read_setting
from imagenet18.runs.models import Model, find_model
from imagenet18.store import is_url
from imagenet18.text import clean, percent, print_table, say, warn
from imagenet18.training_tools import call_tool, stream_tool

ModelName = Annotated[
    str | None,
    Argument(
        metavar="WEIGHTS|RUN",
        help="A run, a file, a --logdir or a Hugging Face name. Left out, the newest run.",
        autocompletion=run_names,
    ),
]
Arch = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="The model of a file of weights: a torchvision name, timm:NAME or MODULE:FUNCTION.",
        show_default="as the file says",
    ),
]
CodeFolder = Annotated[
    str | None,
    Option(
        metavar="DIR",
        help="The folder of your code, for --arch MODULE:FUNCTION.",
        show_default="the run's",
    ),
]
Size = Annotated[
    int | None,
    Option(
        min=8,
        max=2048,
        metavar="PX",
        help="Crop images to this size.",
        show_default="the checkpoint's, else 224",
    ),
]
Prediction = dict[str, Any]  # `path`, and `top`: each a `class`, its `probability`, and any `name`
_READING = ("labels", "label_column", "val_on_test", "skip_bad")
_SHARPNESS = ("sharpness_images", "sharpness_tolerance", "sharpness_iterations")
_WIDEST_CLASS = 32


def _sharpness_flag(name: str) -> Any:
    text = SETTINGS[name].help
    sentence = f"{text[0].upper()}{text[1:]}."
    return annotation_of(replace(SETTINGS[name], help=sentence, topic="With --sharpness"))


@with_flags(flags_for(_READING) | {name: _sharpness_flag(name) for name in _SHARPNESS})
def evaluate(
    given: Given,
    source: ModelName = None,
    data: Annotated[
        str | None,
        Option(
            metavar="DATA",
            help="Score on this dataset, which must be on this computer.",
            show_default="the run's",
        ),
    ] = None,
    per_class: Annotated[
        bool, Option("--per-class", help="List each class, and the commonest confusions.")
    ] = False,
    sharpness: Annotated[
        bool, Option("--sharpness", help="Also find the largest eigenvalue of the loss's Hessian.")
    ] = False,
    size: Size = None,
    rect: Annotated[
        bool | None,
        Option(
            "--rect/--square",
            help="Crop rectangles, grouped by shape, or squares.",
            show_default="as it was validated",
        ),
    ] = None,
    batch: Annotated[
        int | None,
        Option(
            min=1, help="How many images share a rectangle.", show_default="as it was validated"
        ),
    ] = None,
    code: CodeFolder = None,
    arch: Arch = None,
    json: Json = False,
) -> None:
    """Score a run's best model, or any other weights, on validation images.

    \b
    Example: imagenet18 eval resnet50.safetensors --data ~/imagenet --size 288 --rect
    """
    settings = {n: read_setting(n, v) for n, v in given.only(_SHARPNESS).values.items()}
    check_sharpness_flags(settings | {"sharpness": sharpness})
    model = find_model(source)
    data = data or model.data
    if not data or is_url(data) or data.startswith(ON_NODE):
        raise UsageError(
            "there is nothing on this computer to score the weights on", "give --data FOLDER"
        )
    how = read_options(given.only(_READING))
    how |= {"size": size, "rect": rect, "batch": batch, "arch": _arch(arch, model)}
    how |= {"sharpness": settings if sharpness else None}
    with model.code(code) as (folder, env):
        scores = call_tool("evaluate", folder, env, source=model.source, data=located(data), **how)
    if not per_class:
        del scores["per_class"], scores["confusions"]
    if json:
        print_json(scores)
        return
    if per_class:
        print_by_class(scores)
    print_scores(scores)


def _arch(text: str | None, model: Model) -> str | None:
    return read_value(text, read_arch, "--arch") if text else model.arch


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
        "arch": _arch(arch, model),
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

        def predictions() -> Iterator[Prediction]:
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
                print_as_csv(predictions(), summary["classes"], top)
            else:
                print_as_table(predictions(), summary["classes"])
    if skipped:
        raise unread()


@with_options(Scope.FIND)
def export(
    where: Options,
    run: ModelName = None,
    out: Annotated[
        str | None,
        Option(
            "--out",
            "-o",
            metavar="FILE",
            help="The file to write: .pth, .safetensors or .onnx.",
            show_default="model.pth",
        ),
    ] = None,
    last: Annotated[
        bool, Option("--last", help="Write the last weights in place of the best.")
    ] = False,
    code: CodeFolder = None,
    arch: Arch = None,
    json: Json = False,
) -> None:
    """Write a run's best weights as a plain state dict or as ONNX, with a FILE.json beside them.

    \b
    Example: imagenet18 export imagenet-16 -o model.safetensors
    """
    path = Path(absolute(out or "model.pth"))
    if path.is_dir():
        raise UsageError(f"{path} is a folder", "give -o a file's name, such as model.pth")
    if path.suffix not in (".pth", ".pt", ".safetensors", ".onnx"):
        fix = "end it with .pth, .safetensors or .onnx"
        raise UsageError(f"the format of {out} cannot be told", fix)
    model = find_model(run, where, last)
    source = Path(model.source).resolve()
    among_checkpoints = path.suffix == ".pt" and path.resolve().parent == source.parent
    if path.resolve() == source or (
        among_checkpoints and (source.parent / "events.jsonl").exists()
    ):
        raise UsageError(
            f"{path} could replace one of the model's checkpoints", "write it elsewhere"
        )
    how = {"output": str(path), "named": bool(out), "arch": _arch(arch, model)}
    with model.code(code) as (folder, env):
        about = call_tool("export", folder, env, source=model.source, **how)
    if about["blurpool"] and path.suffix != ".onnx":
        warn("Warning: it needs BlurPool, which stock torchvision lacks; see docs/training.md.")
    if json:
        print_json(about)
    else:
        say(f"Wrote {about['weights']} and {about['about']}")


def print_scores(scores: dict[str, Any]) -> None:
    protocol = scores["validation"]
    shape = f"rectangles in groups of {protocol['batch']}" if protocol["rect"] else "squares"
    if protocol["flip"]:
        shape += ", and their mirror images"
    say(f"top-1 {percent(scores['top1'])} ({scores['top1_hits']:,} of {scores['images']:,})")
    say(f"top-5 {percent(scores['top5'])} ({scores['top5_hits']:,} of {scores['images']:,})")
    say(f"Short side {protocol['short_side']}, central {protocol['size']} px {shape}, fp32")
    if "sharpness" in scores:
        say(describe_sharpness(scores))


def print_by_class(scores: dict[str, Any]) -> None:
    rows = [
        (
            each["class"],
            each["images"],
            each["top1_hits"],
            percent(100 * each["top1_hits"] / each["images"]),
        )
        for each in scores["per_class"]
    ]
    print_table(["class", ">images", ">hits", ">top-1"], rows)
    say()
    if confusions := [(c["class"], c["predicted"], c["images"]) for c in scores["confusions"]]:
        print_table(["class", "taken for", ">images"], confusions)
        say()


def print_as_table(predictions: Iterable[Prediction], classes: list[dict[str, str]]) -> None:
    width = min(_WIDEST_CLASS, max(len("class"), *(cell_len(_label(each)) for each in classes)))

    def line(label: str, probability: str, path: str) -> None:
        padding = " " * (width - cell_len(label))
        say(f"{label}{padding}  {probability:>11}  {path}".rstrip().replace("\n", " "))

    line("class", "probability", "image")
    for prediction in predictions:
        for rank, guess in enumerate(prediction["top"]):
            line(
                _label(guess),
                percent(100 * guess["probability"]),
                "" if rank else prediction["path"],
            )


def print_as_csv(
    predictions: Iterable[Prediction], classes: list[dict[str, str]], top: int
) -> None:
    """Prints a row for each image. The columns of later guesses end in _2, _3 and so on."""
    keys, writer = [*classes[0], "probability"], csv.writer(sys.stdout, lineterminator="\n")
    endings = ["", *(f"_{rank}" for rank in range(2, min(top, len(classes)) + 1))]
    writer.writerow(["path", *(key + ending for ending in endings for key in keys)])
    for prediction in predictions:
        cells = [prediction["path"], *(guess[key] for guess in prediction["top"] for key in keys)]
        writer.writerow(f"{c:.6f}" if isinstance(c, float) else as_text(c) for c in cells)


def as_text(cell: str) -> str:
    """Puts an apostrophe before what a spreadsheet would run as a formula."""
    cell = clean(cell)
    return (
        f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) or cell[:1] == "\t" else cell
    )


def _label(guess: dict[str, Any]) -> str:
    return clean(f"{guess['class']} {guess['name']}" if "name" in guess else guess["class"])
