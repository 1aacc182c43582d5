"""`estimate`: a launch's time and price, or the fleets to choose from."""

import json
import math
import shlex
from dataclasses import fields, replace
from typing import Annotated, Any

from typer import Option

from imagenet18.cli.options import Json, with_options
from imagenet18.declarations import Scope
from imagenet18.errors import UsageError
from imagenet18.formats.record import Speed
from imagenet18.json_output import print_json
from imagenet18.parallel import in_parallel
from imagenet18.plan.fleet import DataSize, UnsuitableHardwareError
from imagenet18.plan.forecast import Forecast, hardware_key
from imagenet18.plan.options import Options
from imagenet18.plan.plan import Plan
from imagenet18.plan.training import Training
from imagenet18.providers import get_provider
from imagenet18.providers.base import Cloud
from imagenet18.providers.survey import size_in_store
from imagenet18.recipe.catalog import QUICK, QUICK_IMAGES, is_for_imagenet
from imagenet18.recipe.estimate import Basis
from imagenet18.recipe.flags import parse_flags, to_flags
from imagenet18.recipe.settings import TrainConfig
from imagenet18.runs.planning import Planner
from imagenet18.runs.preflight import with_data_warnings
from imagenet18.text import warn
from imagenet18.training_tools import call_tool
from imagenet18.views.history import Candidate, comparison_document, print_comparison
from imagenet18.views.plan import estimate_document, print_estimate

_COMPARED_SIZES = (1, 4, 8, 16)
# Values that suit the other schedules' SGD would spoil `sprint`, or be refused by it.
_OPTIMIZER_FLAGS = {"optimizer", "lr", "weight_decay", "reduce", "overlap_step"}
_TIMED = Basis("measured", "from a few steps that were timed just now, on generated images")


@with_options(Scope.ESTIMATE)
def estimate(
    options: Options,
    compare: Annotated[
        bool, Option("--compare", help="Recommend a machine type, a fleet size and a schedule.")
    ] = False,
    every: Annotated[
        bool, Option("--all", help="With --compare, also list the fleets that others beat.")
    ] = False,
    json: Json = False,
) -> None:
    """Estimate a launch's time and price, from the command to teardown.

    Flags after -- are the trainer's, as in `imagenet18 launch -- --help`.

    \b
    Example: imagenet18 estimate --machines 8 --instance-type p4d.24xlarge
    """
    if every and not compare:
        raise UsageError("--all is a part of the comparison", "add --compare")
    provider, planner, size = get_provider(options), Planner(options), size_in_store(options)
    if not compare:
        names = list(provider.choices())
        if len(names) > 1:
            warn(f"This is for {names[0]}, the first type. --compare shows the others too.")
        prices = provider.quote() if isinstance(provider, Cloud) else None
        plan = planner.plan(provider, prices, lambda: size)
        if plan.training and not plan.forecast and plan.fleet.is_this_computer:
            warn("No run here is like this one, so a few of its steps are being timed.")
            key = hardware_key(plan.fleet, plan.training.settings)
            planner.add_speeds(key, time_steps(plan.training))
            plan = planner.plan(provider, prices, lambda: size)
            plan = replace(plan, forecast=replace(_forecast(plan), basis=_TIMED))
        plan = with_data_warnings(plan)
        if json:
            return print_json(estimate_document(plan, _forecast(plan)))
        return print_estimate(plan, _forecast(plan))
    if not isinstance(provider, Cloud):
        raise UsageError(
            "--compare ranks rented machines", f"leave out --provider {options.provider}"
        )
    candidates = sorted(_candidates(provider, planner, size), key=lambda each: each.seconds)
    if json:
        return print_json(comparison_document(candidates))
    return print_comparison(candidates, every)


def _candidates(cloud: Cloud, planner: Planner, size: DataSize | None) -> list[Candidate]:
    """Returns each large type at each size with its usual schedule, and then the other choices."""

    def plan_sizes(options: Options, sizes: tuple[int, ...]) -> list[Candidate]:
        provider: Any = get_provider(options)
        prices, counts = provider.quote(), sorted({*sizes, options.machines or 1})
        try:
            providers = [get_provider(options.changed(machines=n)) for n in counts]
            plans = [planner.plan(each, prices, lambda: size) for each in providers]
        except UnsuitableHardwareError:
            return []
        return [Candidate(with_data_warnings(plan), _forecast(plan)) for plan in plans]

    def plan_types(types: list[Options], sizes: tuple[int, ...], **changes: str) -> list[Candidate]:
        by_type = in_parallel(lambda each: plan_sizes(each.changed(**changes), sizes), types)
        return [candidate for each in by_type for candidate in each]

    large, small = cloud.alternatives(), cloud.alternatives(small=True)
    if not (usual := plan_types(large, _COMPARED_SIZES)):
        raise UsageError("no type of machine can run these options", "estimate one, to see why")
    plan = usual[0].plan
    assert plan.training, "`estimate` takes no script"
    flags, _ = parse_flags(plan.options.trainer_flags)
    is_named = plan.options.schedule or "schedule" in flags
    is_classic = not is_named and is_for_imagenet(plan.training.schedule.name)
    is_little = (plan.fleet.train_images or math.inf) <= QUICK_IMAGES[1]
    if is_classic and is_little:
        return usual + plan_types(large + small, (1,), schedule=QUICK)
    if is_classic:
        sets_the_optimizer = plan.options.lr or flags.keys() & _OPTIMIZER_FLAGS
        names = ["fast"] if sets_the_optimizer else ["fast", "sprint"]
        others = [each.changed(schedule=name) for name in names for each in large]
        return usual + plan_types(others, _COMPARED_SIZES)
    return usual + plan_types(small, (1,)) if is_little else usual


def _forecast(plan: Plan) -> Forecast:
    if not plan.forecast:
        schedule = shlex.quote(plan.training.schedule.name) if plan.training else ""
        fix = f"first run `imagenet18 bench step --schedule {schedule}` with the same options"
        if plan.fleet.on_gpu:
            fix += ". For machines with no GPU, add `-- --device cpu` to both commands"
        raise UsageError("nothing is known of how fast these machines are", fix)
    return plan.forecast


def time_steps(training: Training) -> tuple[Speed, ...]:
    """Times the model on this computer, for an estimate that no earlier run can give."""
    unset: dict[str, Any] = dict.fromkeys(("pretrained", "resume", "bench", "schedule"))
    unset |= dict.fromkeys(("evaluate", "auto_resume", "spare", "striped"), False)
    unset |= {f.name: f.default for f in fields(TrainConfig) if f.name.startswith("sharpness")}
    settings = replace(
        training.settings,
        phases=json.dumps(training.schedule.written),
        lr=1e-6,  # random weights on noise could diverge, which would end the timing
        freeze_epochs=0,
        **unset,
    )
    passes = {epoch.data.size: epoch.batch // epoch.passes for epoch in training.epochs}
    found = call_tool("time_steps", argv=to_flags(settings), batches=list(passes.items()))
    return tuple(Speed(machines=1, world=1, **each) for each in found["speeds"])
