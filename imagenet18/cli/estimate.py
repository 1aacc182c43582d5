from typing import Annotated, Any

from typer import Option

from imagenet18.cli.options import Json, with_options
from imagenet18.errors import UsageError
from imagenet18.parallel import in_parallel
from imagenet18.plan.fleet import UnsuitableHardwareError
from imagenet18.plan.forecast import Forecast
from imagenet18.plan.options import Options, Scope
from imagenet18.plan.plan import Plan
from imagenet18.providers import get_provider
from imagenet18.providers.base import Cloud
from imagenet18.runs.planning import Planner
from imagenet18.text import print_json, warn
from imagenet18.views.estimate import estimate_document, print_comparison, print_estimate

_COMPARED_SIZES = (1, 4, 8, 16)


@with_options(Scope.ESTIMATE)
def estimate(
    options: Options,
    compare: Annotated[bool, Option("--compare", help="Rank types and fleet sizes.")] = False,
    json: Json = False,
) -> None:
    """Estimate a launch's time and price, from the command to teardown.

    \b
    Example: imagenet18 estimate --machines 8 --instance-type p4d.24xlarge
    """
    provider, planner = get_provider(options), Planner(options)
    if not compare:
        if len(names := list(provider.choices())) > 1:
            warn(f"This is for {names[0]}, the first type. --compare shows the others too.")
        plan = planner.plan(provider, provider.quote() if isinstance(provider, Cloud) else None)
        if json:
            return print_json(estimate_document(plan, _forecast(plan)))
        return print_estimate(plan, _forecast(plan))
    if not isinstance(provider, Cloud):
        raise UsageError(
            "--compare ranks rented machines", f"leave out --provider {options.provider}"
        )
    by_type = in_parallel(lambda each: _plan_sizes(each, planner), provider.alternatives())
    pairs = [(plan, _forecast(plan)) for plans in by_type for plan in plans]
    pairs.sort(key=lambda pair: pair[1].expected_seconds)
    if json:
        return print_json({"fleets": [estimate_document(*pair) for pair in pairs]})
    return print_comparison(pairs)


def _plan_sizes(options: Options, planner: Planner) -> list[Plan]:
    cloud: Any = get_provider(options)
    prices, sizes = cloud.quote(), sorted({*_COMPARED_SIZES, options.machines or 1})
    try:
        return [planner.plan(get_provider(options.changed(machines=n)), prices) for n in sizes]
    except UnsuitableHardwareError:
        return []


def _forecast(plan: Plan) -> Forecast:
    if not plan.forecast:
        fix = "run `imagenet18 bench step` with the same options first"
        raise UsageError("nothing is known of how fast these machines are", fix)
    return plan.forecast
