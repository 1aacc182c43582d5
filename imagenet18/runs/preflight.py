"""All that comes before a job is submitted: the checks, the data, the plan and consent."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from imagenet18.declarations import flag
from imagenet18.errors import Error, UsageError
from imagenet18.plan.fleet import Finding
from imagenet18.plan.options import READING, Options
from imagenet18.plan.plan import Plan
from imagenet18.plan.script_options import pip_paths
from imagenet18.plan.workload import DATA_PLACEHOLDER
from imagenet18.providers import get_provider
from imagenet18.providers.base import Provider, User
from imagenet18.recipe.architectures import TIMM_PREFIX, listed
from imagenet18.runs.models import call_with_code, unpacked
from imagenet18.runs.planning import Planner
from imagenet18.store import is_url

# A check returns what it found to be well, or None if there is nothing to say. It raises for a
# failure, and adds any warnings to the list.
Check = Callable[[Plan, list[Error]], str | None]
Examined = tuple[Plan, list[Finding]]


class DoubtError(UsageError):
    """A warning, since the nodes check it again; but on rented ones that would be too late."""


def clear_for_launch(options: Options, planner: Planner, user: User) -> tuple[Provider, Plan]:
    """Returns a plan that has passed its checks, with its data in place and the user's consent."""
    provider, plan, findings = examine(options, planner)
    for finding in failures(findings):
        if finding.instead and user.accepts(f"{finding.detail}.\nInstead, {finding.fix}?"):
            return clear_for_launch(options.changed(**finding.instead), planner, user)
    _raise_for_failures(findings)
    if staged := provider.stage(plan, user):
        packed = dict.fromkeys(READING) if plan.training else {}
        options = options.changed(data=staged, **packed)
        of_code = [finding for finding in findings if finding.check in CODE_CHECKS]
        provider, plan, findings = examine(options, planner, DATA_CHECKS)
        _raise_for_failures(findings)
        findings += of_code
    plan = with_warnings(plan, findings)
    user.show(plan)
    if plan.fleet.billing and plan.budget:
        user.confirm(_question(plan))
    return provider, plan


def examine(
    options: Options, planner: Planner, checks: Mapping[str, Check] | None = None
) -> tuple[Provider, Plan, list[Finding]]:
    """Runs the checks on a draft, and makes the plan from what they find."""

    def look(provider: Provider) -> Examined:
        draft = planner.plan(provider)
        findings, resolved = provider.check(draft)
        ours = run_checks(checks or DATA_CHECKS | CODE_CHECKS, draft, bool(draft.fleet.billing))
        names = {finding.check for finding in ours}
        findings = [finding for finding in findings if finding.check not in names] + ours
        if failures(findings):
            return draft, findings
        return planner.plan(provider, resolved, provider.measure_data), findings

    return _for_each_choice(options, look)


def plan_offline(options: Options, planner: Planner) -> tuple[Provider, Plan]:
    """Plans a dry run, with the checks that need no provider."""
    provider, plan, findings = _for_each_choice(options, lambda each: (planner.plan(each), []))
    findings += run_checks({**CODE_CHECKS, "weights": _check_weights}, plan, renting=False)
    for finding in failures(findings):
        raise UsageError(finding.detail, finding.fix)
    return provider, with_data_warnings(with_warnings(plan, findings))


def run_checks(checks: Mapping[str, Check], plan: Plan, renting: bool) -> list[Finding]:
    findings = []
    for name, check in checks.items():
        warnings: list[Error] = []
        try:
            if detail := check(plan, warnings):
                findings.append(Finding(name, "ok", detail))
        except Error as error:
            if isinstance(error, DoubtError) and not renting:
                warnings.append(error)
            else:
                findings.append(Finding(name, "failure", error.problem, error.fix))
        findings += [Finding(name, "warning", each.problem, each.fix) for each in warnings]
    return findings


def failures(findings: Iterable[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.level == "failure"]


def with_warnings(plan: Plan, findings: list[Finding]) -> Plan:
    found = [str(finding) for finding in findings if finding.level != "ok"]
    return replace(plan, warnings=(*plan.warnings, *found))


def with_data_warnings(plan: Plan) -> Plan:
    """Checks data on this computer for a command that starts nothing, and so only warns."""
    checks = {"data": _check_path, "dataset": _check_layout}
    return with_warnings(plan, run_checks(checks, plan, renting=False))


def _for_each_choice(
    options: Options, look: Callable[[Provider], Examined]
) -> tuple[Provider, Plan, list[Finding]]:
    """Plans on each type of machine. One that cannot work is left out, if another can."""
    provider = get_provider(options)
    choices = provider.choices()
    if len(choices) == 1:
        return provider, *look(provider)
    plans, errors, found = {}, [], dict[str, list[Finding]]()
    for name, choice in choices.items():
        try:
            plans[name], found[name] = look(get_provider(choice))
        except UsageError as error:
            errors.append(error)
            found[name] = [Finding("plan", "failure", error.problem, error.fix)]
    if not plans:
        raise errors[0]
    usable = [name for name in plans if not failures(found[name])]
    findings = [finding for name in usable or found for finding in found[name]]
    if usable:
        findings += [
            Finding(each.check, "warning", f"{name} is left out: {each.detail}", each.fix)
            for name in found
            for each in failures(found[name])
        ]
    first, *rest = (plans[name] for name in usable or plans)
    plan = replace(first, options=options.changed(script=first.options.script), fallbacks=(*rest,))
    distinct = {(each.check, each.detail): each for each in findings}
    return provider, plan, list(distinct.values())


def _raise_for_failures(findings: list[Finding]) -> None:
    lines = []
    for finding in failures(findings):
        lines.append(f"  {finding.check}: {finding.detail}")
        if finding.fix:
            lines.append(f"    Fix: {finding.fix}")
    if lines:
        raise UsageError("\n".join(["nothing was started, since these checks failed:", *lines]))


def _question(plan: Plan) -> str:
    caps = [each.budget.usd for each in plan.choices if each.budget and each.budget.usd]
    most = f", for at most ${max(caps):,.2f}" if len(caps) == len(plan.choices) else ""
    fleet = f"{plan.fleet.machines} x {' or '.join(each.fleet.key for each in plan.choices)}"
    verb = "Use the kept" if plan.options.values().get("on") else "Rent"
    return f"{verb} {fleet}{most}?"


def _check_data(plan: Plan, _: list[Error]) -> None:
    if plan.workload.data and plan.workload.data.path == DATA_PLACEHOLDER:
        fix = "give --data with a folder, an archive or a pack; `--data demo` needs nothing"
        raise UsageError("none was given", fix)
    source = plan.data_source
    if source and not is_url(source) and not Path(source).exists():
        fix = "give a folder here, or node:PATH for data that is already on the nodes"
        raise UsageError(f"there is no {source} on this computer", fix)


def _check_path(plan: Plan, _: list[Error]) -> None:
    """Stands in for `_check_data` and the provider's own check, where those do not run."""
    path = plan.options.data or ""
    is_here = path.startswith("/") and not plan.fleet.packs_data
    if is_here and not (Path(path).exists() or Path(f"{path}-sz").exists()):
        raise UsageError(f"there is no {path} on this computer")


def _check_layout(plan: Plan, warnings: list[Error]) -> None:
    data = plan.workload.data
    if not (plan.training and data):
        return
    found = data.survey
    if found and found.refusal:
        raise found.refusal
    unused = [name for name in plan.options.reading() if name != "skip_bad"]
    will_be_packed = found.fingerprint if found else data.unpacked
    is_missing = data.source and not (is_url(data.source) or Path(data.source).exists())
    if unused and not (will_be_packed or is_missing):
        problem = f"{flag(unused[0])} is for a dataset on this computer that is not yet packed"
        fix = "leave it out; or give it to `imagenet18 data prepare`, and the pack to --data"
        raise UsageError(problem, fix)
    if found:
        warnings += map(Error, found.warnings)


def _check_weights(plan: Plan, warnings: list[Error]) -> str | None:
    """Checks a --resume file that is on this computer, against the model and the classes."""
    weights, settings = plan.workload.weights, plan.training and plan.training.settings
    if not (settings and settings.resume and plan.attempt == 1):
        return None
    path = weights.path if weights else Path(settings.resume)
    if not (weights or (path.is_file() and not plan.fleet.data_cache)):
        return None
    name = weights.summary if weights else str(path)  # `path` may be a temporary copy
    if not find_spec("torchvision"):
        warnings.append(Error(f"{name} cannot be checked without torch"))
        return None
    classes = plan.fleet.data_size and plan.fleet.data_size.classes
    try:
        _call(plan, "check_weights", source=str(path), arch=settings.arch, classes=classes)
    except UsageError as error:
        raise UsageError(error.problem.replace(str(path), name), error.fix) from error
    return f"{name} fits {settings.arch}"


def _check_model(plan: Plan, warnings: list[Error]) -> str | None:
    """Tries a model that the plan's own table does not list."""
    if not plan.training or plan.training.settings.arch in listed():
        return None
    arch = plan.training.settings.arch
    package, extra = ("timm", "timm") if arch.startswith(TIMM_PREFIX) else ("torchvision", "train")
    if not find_spec(package):
        fix = f'install it: pip install ".[{extra}]" in a checkout of imagenet18'
        raise DoubtError(f"{arch} cannot be checked here without {package}", fix)
    phases = [asdict(phase) for phase in plan.training.schedule.data]
    answer = _call(plan, "check_model", arch=arch, phases=phases, partial=True)
    if lacking := answer.get("lacking"):
        fix = "the nodes must have it, or get it by --pip"
        warnings.append(Error(f"{arch} cannot be checked here without {lacking}", fix))
        return None
    return f"{arch} takes every phase's images"


def _check_script(plan: Plan, _: list[Error]) -> str | None:
    if not (script := plan.options.script):
        return None
    with unpacked(plan.workload.code) as folder:
        try:
            compile(Path(str(folder), script).read_bytes(), script, "exec")
        except (SyntaxError, ValueError) as error:  # the nodes' Python may be newer than this one
            fix = "correct it, or launch with as new a Python as the script needs"
            raise DoubtError(f"{script} does not compile here: {error}", fix) from error
    return script


def _check_pip_paths(plan: Plan, _: list[Error]) -> None:
    """Looks for a requirement that names a path which the nodes will not have."""
    paths = pip_paths(plan.options.pip)
    fix = "put it in --code, where .gitignore does not name it, and give its path there"
    with unpacked(plan.workload.code if paths else None) as folder:
        for path in paths:
            if path.startswith("/"):  # it may be in a rented machine's image too
                if plan.fleet.billing and Path(path).exists():
                    raise DoubtError(f"{path} is not in the upload", fix)
            elif not (folder and Path(folder, path).exists()):
                raise UsageError(f"{path} is not in the upload", fix)


def _call(plan: Plan, tool: str, **arguments: Any) -> dict[str, Any]:
    return call_with_code(tool, plan.options, plan.workload.code, **arguments)


DATA_CHECKS: dict[str, Check] = {
    "data": _check_data,
    "dataset": _check_layout,
    "weights": _check_weights,
}
CODE_CHECKS: dict[str, Check] = {
    "model": _check_model,
    "script": _check_script,
    "pip": _check_pip_paths,
}
