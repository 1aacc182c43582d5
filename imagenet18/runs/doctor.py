"""Runs every check of a launch: those before it starts, and those while it packs and sets up."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from imagenet18.errors import Error
from imagenet18.plan.fleet import Finding
from imagenet18.plan.options import Options
from imagenet18.plan.plan import Plan
from imagenet18.plan.script_options import read_secrets
from imagenet18.providers.base import Launch, Provider
from imagenet18.providers.survey import local_source, survey
from imagenet18.runs.planning import Planner
from imagenet18.runs.preflight import examine
from imagenet18.runs.start import refuse_live_namesake
from imagenet18.training_tools import call_tool

_MOST_IMAGES_READ = 100_000  # about a minute on a laptop


def diagnose(options: Options) -> list[Finding]:
    provider, plan, findings = examine(options, Planner(options))
    findings += [Finding("plan", "warning", warning) for warning in plan.warnings]
    later: dict[str, Callable[[], Finding | None]] = {
        "name": partial(refuse_live_namesake, plan),
        "images": partial(_check_images, plan),
        "nodes": partial(_try_nodes, provider, plan),
    }
    for name, check in later.items():
        if any(finding.level == "failure" for finding in findings):
            break
        try:
            findings += filter(None, [check()])
        except Error as error:
            findings.append(Finding(name, "failure", error.problem, error.fix))
    return findings


def _check_images(plan: Plan) -> Finding | None:
    """Decodes the images that a launch would pack, or verifies the pack that it would send."""
    if not (plan.training and (data := plan.workload.data)):
        return None
    source, found = local_source(plan.fleet, data), survey(plan.options, plan.fleet, data)
    if not (source and found and (found.fingerprint or plan.fleet.data_cache)):
        return None
    if found.train_images > _MOST_IMAGES_READ:
        detail = f"{found.train_images:,} images are too many to read now, and one may be damaged"
        return Finding("images", "warning", detail, "`imagenet18 data check` reads them all")
    call_tool("check", path=str(source), warned=True, **plan.options.reading())
    return Finding("images", "ok", "all can be read")


def _try_nodes(provider: Provider, plan: Plan) -> Finding:
    if data := plan.workload.data:
        found = survey(plan.options, plan.fleet, data) if plan.training else None
        is_staged = data.source or (found and found.fingerprint)
        # Data that a launch would first pack or send is not on the nodes yet.
        data = data._replace(source=None, unpacked=data.path if is_staged else data.unpacked)
    plan = replace(plan, workload=replace(plan.workload, data=data))
    return provider.try_nodes(Launch(plan, read_secrets(plan.options.secret)))
