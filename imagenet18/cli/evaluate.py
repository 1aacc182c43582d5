from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from imagenet18.cli.options import Json
from imagenet18.errors import UsageError
from imagenet18.paths import ON_NODE, absolute, located
from imagenet18.plan.script_options import parse_env
from imagenet18.recipe.settings import parse_flags
from imagenet18.remote.tools import call_tool
from imagenet18.runs.fetch import weights_of
from imagenet18.runs.observe import observe
from imagenet18.runs.planning import launched_code
from imagenet18.runs.registry import find_run
from imagenet18.runs.workload_checks import unpacked
from imagenet18.store import is_url
from imagenet18.text import percent, print_json, say


def evaluate(
    source: Annotated[
        str | None, Argument(metavar="WEIGHTS|RUN", help="Left out, the newest run.")
    ] = None,
    data: Annotated[
        str | None, Option(metavar="DATA", help="A dataset's folder. Left out, the run's.")
    ] = None,
    size: Annotated[
        int | None, Option(min=8, max=2048, help="Left out, the checkpoint's, else 224.")
    ] = None,
    rect: Annotated[bool | None, Option("--rect/--square", help="The shape of the crops.")] = None,
    batch: Annotated[int | None, Option(min=1, help="Images that share a rectangle.")] = None,
    code: Annotated[str | None, Option(metavar="DIR", help="The folder that has --arch.")] = None,
    arch: Annotated[
        str | None,
        Option(metavar="MODULE:FUNCTION", help="Builds a file's model, if it is your own."),
    ] = None,
    json: Json = False,
) -> None:
    """Score a run's best model, or torchvision-named weights, on validation images.

    \b
    Example: imagenet18 eval resnet50.safetensors --data ~/imagenet --size 288 --rect
    """
    launched, env = None, {}
    if source and _names_a_file(source):
        weights = absolute(source)
    else:
        observe(run := find_run(source))
        weights = str(weights_of(run))
        data = data or run.options.data or run.record.data
        arch = arch or parse_flags(run.record.trainer_flags)[0].get("arch")
        launched, env = launched_code(run), parse_env(run.options.env)
    if not data or is_url(data) or data.startswith(ON_NODE):
        raise UsageError(
            "there is nothing on this computer to score the weights on", "give --data FOLDER"
        )
    how = {"size": size, "rect": rect, "batch": batch, "arch": arch}
    with unpacked(launched) as folder:
        folder = folder or (code and absolute(code))
        scores = call_tool("evaluate", folder, env, weights=weights, data=located(data), **how)
    if json:
        print_json(scores)
        return
    protocol = scores["validation"]
    shape = f"rectangles in groups of {protocol['batch']}" if protocol["rect"] else "squares"
    if protocol["flip"]:
        shape += ", and their mirror images"
    say(f"top-1 {percent(scores['top1'])} ({scores['top1_hits']:,} of {scores['images']:,})")
    say(f"top-5 {percent(scores['top5'])} ({scores['top5_hits']:,} of {scores['images']:,})")
    say(f"Short side {protocol['short_side']}, central {protocol['size']} px {shape}, fp32")


def _names_a_file(source: str) -> bool:
    path = Path(source).expanduser()
    return path.is_file() or "/" in source or path.suffix in (".pt", ".pth", ".safetensors")
