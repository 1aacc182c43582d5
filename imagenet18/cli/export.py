from pathlib import Path
from typing import Annotated

from typer import Option

from imagenet18.cli.options import Json, with_run
from imagenet18.errors import UsageError
from imagenet18.paths import absolute
from imagenet18.remote.tools import call_tool
from imagenet18.runs.fetch import weights_of
from imagenet18.runs.observe import observe
from imagenet18.runs.run import Run
from imagenet18.text import print_json, say, warn


@with_run
def export(
    run: Run,
    out: Annotated[
        str | None,
        Option("--out", "-o", metavar="FILE", help=".pth or .safetensors. Left out, model.pth."),
    ] = None,
    last: Annotated[bool, Option("--last", help="The final weights, and not the best.")] = False,
    json: Json = False,
) -> None:
    """Write a run's best weights as a plain state dict, with a FILE.json beside them.

    \b
    Example: imagenet18 export imagenet-16 -o model.safetensors
    """
    path = Path(absolute(out or "model.pth"))
    if path.is_dir():
        raise UsageError(f"{path} is a folder", "give -o a file's name, such as model.pth")
    if path.suffix not in (".pth", ".pt", ".safetensors"):
        raise UsageError(f"the format of {out} cannot be told", "end it with .pth or .safetensors")
    if path.resolve().parent == run.folder.resolve() and path.suffix == ".pt":
        raise UsageError(f"{out} could replace one of the run's checkpoints", "write it elsewhere")
    observe(run)
    about = call_tool(
        "export", checkpoint=str(weights_of(run, last)), output=str(path), named=bool(out)
    )
    if about["blurpool"]:
        warn("Warning: it needs BlurPool, which stock torchvision lacks; see docs/training.md.")
    if json:
        print_json(about)
    else:
        say(f"Wrote {about['weights']} and {about['about']}")
