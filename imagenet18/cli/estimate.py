from dataclasses import replace
from typing import Annotated, Any

from typer import Option

from imagenet18.cli.options import SIZING, Json, with_options
from imagenet18.errors import UsageError, suggest
from imagenet18.parallel import in_parallel
from imagenet18.plan.forecast import Forecast
from imagenet18.plan.instances import INSTANCE_TYPES
from imagenet18.plan.options import Options
from imagenet18.plan.plan import Plan
from imagenet18.providers import get_provider
from imagenet18.providers.base import Provider
from imagenet18.runs.planning import anchored, plan_launch
from imagenet18.text import print_json
from imagenet18.views.estimate import estimate_document, print_comparison, print_estimate

_COMPARED_SIZES = (1, 4, 8, 16)


@with_options(SIZING)
def estimate(
    options: Options,
    compare: Annotated[bool, Option("--compare", help="Rank types and fleet sizes.")] = False,
    json: Json = False,
) -> None:
    """Estimate a launch's time and price, from the command to teardown.

    \b
    Example: imagenet18 estimate --machines 8 --instance-type p4d.24xlarge
    """
    options = anchored(options)
    if options.provider == "aws" and options.instance_type not in INSTANCE_TYPES:
        raise UsageError(
            f"{options.instance_type!r} is not in the table of types; `launch` takes any, and "
            "shows its estimate before it asks",
            suggest(options.instance_type, INSTANCE_TYPES),
        )
    if compare:
        _compare(options, json)
        return
    provider = get_provider(options)
    provider.quote()
    plan, forecast = _forecast(provider)
    if json:
        print_json(estimate_document(plan, forecast))
    else:
        print_estimate(plan, forecast)


def _compare(options: Options, json: bool) -> None:
    if options.provider != "aws":
        raise UsageError("--compare ranks AWS's types", f"leave out --provider {options.provider}")
    types = [
        name
        for name, instance in INSTANCE_TYPES.items()
        if instance.gpus == 8 or name == options.instance_type
    ]
    by_type = in_parallel(lambda name: _sizes(options, name), types)
    found = [document for documents in by_type for document in documents]
    found.sort(key=lambda document: document["seconds"])
    if json:
        print_json({"fleets": found})
    else:
        print_comparison(found)


def _sizes(options: Options, instance_type: str) -> list[dict[str, Any]]:
    provider = get_provider(replace(options, instance_type=instance_type))
    provider.quote()
    documents = []
    for machines in sorted({*_COMPARED_SIZES, options.machines or 1}):
        provider.options = replace(provider.options, machines=machines)
        try:
            documents.append(estimate_document(*_forecast(provider)))
        except UsageError as error:
            if instance_type not in error.problem:  # else it is only this type that will not do
                raise
    return documents


def _forecast(provider: Provider) -> tuple[Plan, Forecast]:
    if not (plan := plan_launch(provider)).forecast:
        raise UsageError(
            "nothing is known of how fast these machines are",
            "run `imagenet18 bench step` with the same options first",
        )
    return plan, plan.forecast
