"""Gathers what a plan needs from this computer. It reads files, and writes none."""

from imagenet18.errors import UsageError
from imagenet18.plan.options import Options
from imagenet18.plan.plan import Plan, base_name, make_plan
from imagenet18.providers import get_provider
from imagenet18.providers.local import absolute
from imagenet18.recipe.catalog import default_schedule, schedule_from_flags
from imagenet18.recipe.settings import parse_flags
from imagenet18.runs import registry


def plan_launch(options: Options) -> Plan:
    flags, words = parse_flags(options.trainer_flags)
    if words:
        raise UsageError(
            f"unexpected argument {words[0]!r}",
            "give the data as --data, and trainer flags after --",
        )
    if options.provider == "local":
        flags |= {key: absolute(flags[key]) for key in ("resume", "logdir") if key in flags}

    named = None
    if options.schedule is not None or flags.keys() & {"schedule", "phases"}:
        named = schedule_from_flags(flags, options.schedule or "")
    provider = get_provider(options.provider)
    fleet = provider.describe(options, named.machines if named else None, flags.get("device"))
    schedule = named or schedule_from_flags(flags, default_schedule(fleet.data, fleet.world))
    run = registry.unused_name(base_name(options.name, fleet.machines))
    return make_plan(run, options, fleet, schedule, flags)
