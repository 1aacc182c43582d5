import re
from typing import Annotated

from typer import Option

from imagenet18.cli.options import Json, Profile
from imagenet18.errors import UsageError
from imagenet18.json_output import print_json
from imagenet18.providers import load_options
from imagenet18.providers.accounts import cloud_account
from imagenet18.providers.capacity import Demand
from imagenet18.recipe.rings import MAX_MACHINES
from imagenet18.views.capacity import capacity_document, print_capacity


def capacity(
    instance_type: Annotated[
        str,
        Option(metavar="TYPE,...", help="The type to look for, or several in order of preference."),
    ] = "p4d.24xlarge,p5.48xlarge",
    machines: Annotated[int, Option(min=1, max=MAX_MACHINES, help="The number of machines.")] = 16,
    region: Annotated[
        str | None,
        Option(metavar="NAME", help="Look only in this region.", show_default="every enabled one"),
    ] = None,
    spot: Annotated[bool, Option(help="Prefer spot machines in the launch command.")] = False,
    max_hours: Annotated[
        float | None,
        Option(
            min=0,
            max=1e4,
            metavar="HOURS",
            help="How long a Capacity Block must last.",
            show_default="24",
        ),
    ] = None,
    data: Annotated[
        str | None, Option("--data", metavar="DATA", help="Put this in the launch command.")
    ] = None,
    profile: Profile = None,
    json: Json = False,
) -> None:
    """Show where a fleet could be had: zones, quotas, prices, spot scores and Capacity Blocks.

    It ends with a launch command. It buys nothing and changes nothing.

    \b
    Example: imagenet18 capacity --machines 4 --instance-type p5.48xlarge,p4d.24xlarge
    """
    if max_hours == 0:
        raise UsageError("--max-hours allows no time at all", "give more, or leave it out")
    demand = Demand(_read_types(instance_type), machines, spot, max_hours)
    account = cloud_account(load_options({"profile": profile, "region": region}))
    assert account, "the default provider is a cloud"
    report = account.capacity(demand)
    given = {"--profile": profile, "--max-hours": max_hours and f"{max_hours:g}", "--data": data}
    flags = {flag: str(value) for flag, value in given.items() if value}
    if json:
        return print_json(capacity_document(report, demand, flags))
    return print_capacity(report, demand, flags)


def _read_types(text: str) -> tuple[str, ...]:
    names = [name.strip() for name in text.split(",")]
    if not all(re.fullmatch(r"[\w.-]+", name) for name in names):
        fix = "give types with commas between them, such as p5.48xlarge,p4d.24xlarge"
        raise UsageError(f"--instance-type cannot be {text!r}", fix)
    return tuple(dict.fromkeys(names))
