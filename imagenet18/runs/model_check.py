"""Tries an unlisted model on this computer, before anything is rented."""

from dataclasses import asdict
from importlib.util import find_spec

from imagenet18.errors import UsageError
from imagenet18.plan.fleet import Finding
from imagenet18.plan.plan import Plan
from imagenet18.recipe.architectures import TIMM_PREFIX, listed
from imagenet18.runs.tools import call_local_tool


def check_model(plan: Plan, renting: bool) -> list[Finding]:
    """Returns nothing for a listed model, which the plan has checked."""
    arch = plan.settings.arch
    if arch in listed():
        return []
    package, extra = ("timm", "timm") if arch.startswith(TIMM_PREFIX) else ("torchvision", "train")
    if not find_spec(package):
        # The nodes check it too, but on rented ones that is too late.
        level = "failure" if renting else "warning"
        fix = f'install it: pip install ".[{extra}]" in a checkout of imagenet18'
        return [Finding("model", level, f"{arch} cannot be checked here without {package}", fix)]
    try:
        call_local_tool("check_model", arch=arch, phases=[asdict(p) for p in plan.schedule.data])
    except UsageError as error:
        return [Finding("model", "failure", error.problem, error.fix)]
    return [Finding("model", "ok", f"{arch} takes every phase's images")]
