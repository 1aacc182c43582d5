"""Checks a workload on this computer, before anything is rented."""

from dataclasses import asdict, replace
from importlib.util import find_spec
from pathlib import Path

from imagenet18.declarations import flag
from imagenet18.errors import UsageError
from imagenet18.plan.fleet import Finding
from imagenet18.plan.plan import Plan
from imagenet18.plan.script_options import pip_paths
from imagenet18.plan.training import Training
from imagenet18.plan.workload import DATA_PLACEHOLDER
from imagenet18.providers.survey import survey
from imagenet18.recipe.architectures import TIMM_PREFIX, listed
from imagenet18.runs.code import unpacked
from imagenet18.runs.initial_weights import call_with_code, check_resume
from imagenet18.store import is_url


def check_data(plan: Plan) -> list[Finding]:
    if (data := plan.workload.data) and data.path == DATA_PLACEHOLDER:
        fix = "give --data with a folder, an archive or a pack; `--data demo` needs nothing"
        return [Finding("data", "failure", "none was given", fix)]
    if (source := plan.data_source) and not is_url(source) and not Path(source).exists():
        fix = "give a folder here, or node:PATH for data that is already on the nodes"
        return [Finding("data", "failure", f"there is no {source} on this computer", fix)]
    return []


def check_inputs(plan: Plan) -> list[Finding]:
    """Reads the layout of data on this computer, and checks any weights against it."""
    findings, size = check_layout(plan), plan.fleet.data_size
    if any(finding.level == "failure" for finding in findings):
        return findings
    return findings + check_resume(plan, size.classes if size else None)


def data_warnings(plan: Plan) -> list[Finding]:
    """Checks data on this computer for a command that starts nothing, and so only warns."""
    path = plan.options.data or ""
    is_here = path.startswith("/") and not plan.fleet.packs_data
    if is_here and not any(Path(path + suffix).exists() for suffix in ("", "-sz")):
        return [Finding("data", "warning", f"there is no {path} on this computer")]
    return [replace(finding, level="warning") for finding in check_layout(plan)]


def check_layout(plan: Plan) -> list[Finding]:
    if not (plan.training and (data := plan.workload.data)):
        return []
    try:
        found = survey(plan.options, plan.fleet, data)
    except UsageError as error:
        return [Finding("dataset", "failure", error.problem, error.fix)]
    unused = [name for name in plan.options.reading() if name != "skip_bad"]
    if unused and not (found.fingerprint if found else data.unpacked):
        problem = f"{flag(unused[0])} is for a dataset on this computer that is not yet packed"
        fix = "leave it out; or give it to `imagenet18 data prepare`, and the pack to --data"
        return [Finding("dataset", "failure", problem, fix)]
    return [Finding("dataset", "warning", text) for text in (found.warnings if found else [])]


def check_code(plan: Plan, renting: bool) -> list[Finding]:
    found = (
        _check_model(plan, plan.training, renting)
        if plan.training
        else _check_script(plan, renting)
    )
    return found + _check_pip_paths(plan, renting)


def _check_model(plan: Plan, training: Training, renting: bool) -> list[Finding]:
    """Tries a model that the plan's own table does not list."""
    if (arch := training.settings.arch) in listed():
        return []
    package, extra = ("timm", "timm") if arch.startswith(TIMM_PREFIX) else ("torchvision", "train")
    if not find_spec(package):
        # The nodes check it too, but on rented ones that is too late.
        fix = f'install it: pip install ".[{extra}]" in a checkout of imagenet18'
        detail = f"{arch} cannot be checked here without {package}"
        return [Finding("model", "failure" if renting else "warning", detail, fix)]
    phases = [asdict(phase) for phase in training.schedule.data]
    try:
        answer = call_with_code(
            "check_model", plan.options, plan.workload.code, arch=arch, phases=phases, partial=True
        )
    except UsageError as error:
        return [Finding("model", "failure", error.problem, error.fix)]
    if lacking := answer.get("lacking"):
        detail = f"{arch} cannot be checked here without {lacking}"
        return [Finding("model", "warning", detail, "the nodes must have it, or get it by --pip")]
    return [Finding("model", "ok", f"{arch} takes every phase's images")]


def _check_script(plan: Plan, renting: bool) -> list[Finding]:
    script = str(plan.options.script)
    with unpacked(plan.workload.code) as folder:
        try:
            compile(Path(str(folder), script).read_bytes(), script, "exec")
        except (SyntaxError, ValueError) as error:  # the nodes' Python may be newer than this one
            fix = "correct it, or launch with as new a Python as the script needs"
            detail = f"{script} does not compile here: {error}"
            return [Finding("script", "failure" if renting else "warning", detail, fix)]
    return [Finding("script", "ok", script)]


def _check_pip_paths(plan: Plan, renting: bool) -> list[Finding]:
    """Looks for a requirement that names a path which the nodes will not have."""
    paths = pip_paths(plan.options.pip)
    with unpacked(plan.workload.code if paths else None) as folder:
        for path in paths:
            uploaded = folder and Path(folder, path).exists()
            if (renting and Path(path).exists()) if path.startswith("/") else not uploaded:
                fix = "put it in --code, where .gitignore does not name it, and give its path there"
                return [Finding("pip", "failure", f"{path} is not in the upload", fix)]
    return []
