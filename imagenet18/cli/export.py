from pathlib import Path
from typing import Annotated

from typer import Option

from imagenet18.cli.options import WHERE, Json, RunName, with_options
from imagenet18.errors import UsageError
from imagenet18.paths import absolute
from imagenet18.plan.options import Options
from imagenet18.runs.fetch import weights_of
from imagenet18.runs.observe import observe
from imagenet18.runs.registry import find_run
from imagenet18.runs.tools import call_local_tool
from imagenet18.text import print_json, say, warn


@with_options(WHERE)
def export(
    where: Options,
    run: RunName = None,
    out: Annotated[
        str, Option("--out", "-o", metavar="FILE", help=".pth or .safetensors")
    ] = "model.pth",
    last: Annotated[bool, Option("--last", help="The final weights, and not the best.")] = False,
    json: Json = False,
) -> None:
    """Write a run's best weights as a plain state dict, with a FILE.json beside them.

    \b
    Example: imagenet18 export imagenet-16 -o model.safetensors
    """
    if Path(out).suffix not in (".pth", ".pt", ".safetensors"):
        raise UsageError(f"the format of {out} cannot be told", "end it with .pth or .safetensors")
    found = find_run(run, where)
    if Path(out).resolve().parent == found.folder.resolve() and Path(out).suffix == ".pt":
        raise UsageError(f"{out} could replace one of the run's checkpoints", "write it elsewhere")
    observe(found)
    about = call_local_tool("export", checkpoint=str(weights_of(found, last)), output=absolute(out))
    if about["blurpool"]:
        warn("Warning: it needs BlurPool, which stock torchvision lacks; see docs/training.md.")
    if json:
        print_json(about)
    else:
        say(f"Wrote {about['weights']} and {about['about']}")
