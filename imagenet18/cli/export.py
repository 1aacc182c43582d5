from pathlib import Path
from typing import Annotated

from typer import Option

from imagenet18.cli.options import Arch, CodeFolder, Json, ModelName, read_model, with_options
from imagenet18.errors import UsageError
from imagenet18.json_output import print_json
from imagenet18.paths import absolute
from imagenet18.plan.options import Options, Scope
from imagenet18.runs.models import find_model
from imagenet18.text import say, warn
from imagenet18.training_tools import call_tool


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
    how = {"output": str(path), "named": bool(out), "arch": read_model(arch) or model.arch}
    with model.code(code) as (folder, env):
        about = call_tool("export", folder, env, source=model.source, **how)
    if about["blurpool"] and path.suffix != ".onnx":
        warn("Warning: it needs BlurPool, which stock torchvision lacks; see docs/training.md.")
    if json:
        print_json(about)
    else:
        say(f"Wrote {about['weights']} and {about['about']}")
