"""Fetches and checks the weights that a run starts from, before anything is rented."""

import tempfile
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from imagenet18.agent import redaction
from imagenet18.errors import UsageError
from imagenet18.formats.job import INITIAL_WEIGHTS
from imagenet18.plan.fleet import Finding
from imagenet18.plan.options import Options
from imagenet18.plan.plan import Plan
from imagenet18.plan.script_options import parse_env, read_secrets
from imagenet18.plan.workload import Code, InitialWeights
from imagenet18.recipe.architectures import is_users
from imagenet18.runs.code import unpacked
from imagenet18.runs.models import find_model
from imagenet18.text import amount
from imagenet18.training_tools import call_tool


class Pretrained:
    """The weights of --pretrained, in a temporary file that nodes can read with torch alone."""

    def __init__(self, flags: dict[str, Any], options: Options, code: Code | None) -> None:
        model = find_model(flags["pretrained"], search=False)
        scratch = tempfile.TemporaryDirectory(prefix="imagenet18-")
        path = Path(scratch.name, INITIAL_WEIGHTS)
        arguments = {"source": model.source, "arch": flags.get("arch"), "output": str(path)}
        self.about = call_with_code("check_weights", options, code, **arguments)
        summary = f"{flags['pretrained']}, {amount(path.stat().st_size)}"
        self.weights = InitialWeights(path, summary, scratch)


@cache  # a run is planned several times
def resume_file_to_send(path: Path) -> InitialWeights:
    """Returns the file to send for --resume. It goes alone, so any JSON beside it is merged in."""
    described = any(path.with_name(name).is_file() for name in (f"{path.name}.json", "config.json"))
    if described and find_spec("torchvision"):
        scratch = tempfile.TemporaryDirectory(prefix="imagenet18-")
        merged = Path(scratch.name, INITIAL_WEIGHTS)
        call_tool("merge_settings", source=str(path), output=str(merged))
        if merged.exists():
            return InitialWeights(merged, str(path), scratch)
    return InitialWeights(path, str(path))


def check_resume(plan: Plan, classes: int | None) -> list[Finding]:
    """Checks a --resume file that is on this computer."""
    weights, settings = plan.workload.weights, plan.training and plan.training.settings
    if not (settings and settings.resume and plan.attempt == 1):
        return []
    path = weights.path if weights else Path(settings.resume)
    if not (weights or (path.is_file() and not plan.fleet.data_cache)):
        return []
    name = weights.summary if weights else str(path)  # `path` may be a temporary copy
    if not find_spec("torchvision"):
        return [Finding("weights", "warning", f"{name} cannot be checked without torch")]
    arguments = {"source": str(path), "arch": settings.arch, "classes": classes}
    try:
        call_with_code("check_weights", plan.options, plan.workload.code, **arguments)
    except UsageError as error:
        return [Finding("weights", "failure", error.problem.replace(str(path), name), error.fix)]
    return [Finding("weights", "ok", f"{name} fits {settings.arch}")]


def call_with_code(
    tool: str, options: Options, code: Code | None, **arguments: Any
) -> dict[str, Any]:
    """Calls a tool that builds the model `arch`, with the user's code if that is theirs."""
    env = parse_env(options.env) | redaction.environment(read_secrets(options.secret))
    with unpacked(code if is_users(arguments["arch"] or "") else None) as folder:
        return call_tool(tool, folder, env, **arguments)
