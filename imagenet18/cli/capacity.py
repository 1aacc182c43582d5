"""`capacity`: shows where a fleet could be had, and the command that would launch it."""

import re
import shlex
import textwrap
from dataclasses import asdict
from datetime import UTC, datetime
from itertools import groupby
from typing import Annotated, Any

from typer import Option

from imagenet18.cli.options import Given, Json, flags_for, with_flags
from imagenet18.errors import UsageError
from imagenet18.json_output import print_json
from imagenet18.providers import clouds, load_options
from imagenet18.providers.capacity import (
    Availability,
    CapacityReport,
    Choice,
    Demand,
    VcpuQuota,
    best_choices,
    quota_to_raise,
)
from imagenet18.recipe.rings import MAX_MACHINES
from imagenet18.text import plural, print_table, say, say_command

_WIDTH = 80
_MOST_BLOCKS_SHOWN = 4  # of each type
_WAIT = "1h"


@with_flags(flags_for(["profile"], "Options"))
def capacity(
    given: Given,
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
    profile = given.values.get("profile")
    (cloud,) = clouds(load_options({"profile": profile, "region": region}))
    report = cloud.capacity(demand)
    passed = {"--profile": profile, "--max-hours": max_hours and f"{max_hours:g}", "--data": data}
    flags = {flag: str(value) for flag, value in passed.items() if value}
    if json:
        return print_json(capacity_document(report, demand, flags))
    return print_capacity(report, demand, flags)


def _read_types(text: str) -> tuple[str, ...]:
    names = [name.strip() for name in text.split(",")]
    if not all(re.fullmatch(r"[\w.-]+", name) for name in names):
        fix = "give types with commas between them, such as p5.48xlarge,p4d.24xlarge"
        raise UsageError(f"--instance-type cannot be {text!r}", fix)
    return tuple(dict.fromkeys(names))


def capacity_document(
    report: CapacityReport, demand: Demand, flags: dict[str, str]
) -> dict[str, Any]:
    """`flags` are further options for the launch command."""

    def offering(row: Availability) -> dict[str, Any]:
        document = asdict(row)
        for block in document["blocks"] or ():
            block |= {key: block[key].astimezone(UTC).isoformat() for key in ("start", "end")}
        return document

    best = best_choices(report, demand)
    short = None if best else quota_to_raise(report, demand)
    return {
        "machines": demand.machines,
        "block_hours": report.block_hours,
        "offerings": [offering(row) for row in report.rows],
        "notes": [{"note": each.problem, "fix": each.fix} for each in report.problems],
        "launch": " ".join(_launch_command(best, demand, flags)) if best else None,
        "quota_request": short and short.market.quota and short.market.quota.request,
    }


def print_capacity(report: CapacityReport, demand: Demand, flags: dict[str, str]) -> None:
    for name, rows in groupby(report.rows, key=lambda row: row.instance_type):
        _print_type(name, list(rows), demand.machines)
    _print_blocks(report)
    _paragraph(
        "Prices are for one machine for an hour; spot's is the highest zone's. A quota is the "
        "vCPUs that are free. The spot score is the best zone's, from 1 to 10, and tends to be "
        "low for a single type. A dash means unknown. Nothing here promises that there is capacity."
    )
    _print_notes(report)
    say()
    if best := best_choices(report, demand):
        _paragraph(_describe(best[0], demand, has_data="--data" in flags))
        say_command(_launch_command(best, demand, flags), _WIDTH)
    elif (short := quota_to_raise(report, demand)) and short.market.quota:
        fleet = f"{demand.machines} x {short.row.instance_type} {_market(short)}"
        _paragraph(f"No region's quota allows this fleet. To ask for enough for {fleet}:")
        say_command(re.split(r" (?=--)", short.market.quota.request), _WIDTH)


def _print_type(name: str, rows: list[Availability], machines: int) -> None:
    quotas = (market.quota for row in rows for market in (row.on_demand, row.spot))
    needs = next((f", needing {quota.needed:,} vCPUs" for quota in quotas if quota), "")
    say(f"{machines} x {name}{needs}")
    print_table(
        ["region", "zones", ">on demand", ">quota", ">spot", ">quota", "spot score"],
        [
            (
                row.region,
                row.zones and ",".join(_letter(zone, row) for zone in row.zones),
                _usd(row.on_demand.usd_per_hour),
                _quota(row.on_demand.quota),
                _usd(row.spot.usd_per_hour),
                _quota(row.spot.quota),
                _score(row),
            )
            for row in rows
        ],
    )
    say()


def _print_blocks(report: CapacityReport) -> None:
    lines, hidden = [], 0
    for name, rows in groupby(report.rows, key=lambda row: row.instance_type):
        blocks = [block for row in rows for block in row.blocks or ()]
        blocks.sort(key=lambda block: (block.start, block.price))
        hidden += len(blocks[_MOST_BLOCKS_SHOWN:])
        lines += [
            (name, b.zone, _time(b.start), _time(b.end), f"{b.price:,.0f} {b.currency}")
            for b in blocks[:_MOST_BLOCKS_SHOWN]
        ]
    length = plural(report.block_hours // 24, "day")
    if lines:
        say(f"Capacity Blocks of about {length}, for the whole fleet")
        print_table(["type", "zone", "starts (UTC)", "ends (UTC)", ">paid up front"], lines)
        if hidden:
            say(f"--json lists {plural(hidden, 'later offer')} too.")
        say("A block needs no vCPU quota. Buy it in the EC2 console, then launch with")
        say("--capacity-reservation ID. It cannot be cancelled.\n")
    elif any(row.blocks is not None for row in report.rows):
        say(f"No Capacity Block of {length} was found on offer.\n")


def _print_notes(report: CapacityReport) -> None:
    """Prints each fix once, after all the problems that it solves."""
    for fix in dict.fromkeys(each.fix for each in report.problems):
        say()
        for each in report.problems:
            if each.fix == fix:
                _paragraph(f"Note: {each.problem}.", indent="  ")
        if fix:
            _paragraph(f"Fix: {fix}", indent="  ")


def _describe(best: Choice, demand: Demand, has_data: bool) -> str:
    price, row = best.market.usd_per_hour, best.row
    cost = f"{_usd(price * demand.machines)} an hour" if price else "an unknown price"
    sentences = [f"Best: {row.instance_type} {_market(best)} in {row.region}, at {cost}."]
    if best.spot != demand.spot:
        sentences.append(f"No {'spot' if demand.spot else 'on-demand'} quota is known to suffice.")
    if not (price or demand.hours):
        sentences.append("Without a price, a launch needs --max-hours.")
    if not best.market.quota:
        sentences.append("Its quota is unknown.")
    sentences.append("To launch:" if has_data else "To launch, add your --data to:")
    return " ".join(sentences)


def _launch_command(best: list[Choice], demand: Demand, flags: dict[str, str]) -> list[str]:
    """Returns the command in quoted parts, each of which is best kept on one line."""
    values = {
        "--region": best[0].row.region,
        "--machines": str(demand.machines),
        "--instance-type": ",".join(each.row.instance_type for each in best),
        "--wait": _WAIT,
    }
    # --no-spot overrides a config's `spot`.
    market = ["--no-spot"] if demand.spot else []
    if best[0].spot:
        market = ["--spot"]
    return ["imagenet18 launch", *map(shlex.join, (values | flags).items()), *market]


def _paragraph(text: str, indent: str = "") -> None:
    say(textwrap.fill(text, _WIDTH, subsequent_indent=indent, break_on_hyphens=False))


def _market(choice: Choice) -> str:
    return "as spot" if choice.spot else "on demand"


def _letter(zone: str, row: Availability) -> str:
    return zone.removeprefix(row.region).lstrip("-")


def _quota(quota: VcpuQuota | None) -> str | None:
    if not quota:
        return None
    return f"{max(quota.allowed - quota.used, 0):,} {'too low' if quota.shortfall else 'enough '}"


def _score(row: Availability) -> str | None:
    if not row.spot_scores:
        return None
    zone = max(sorted(row.spot_scores), key=row.spot_scores.__getitem__)
    return f"{row.spot_scores[zone]} in {_letter(zone, row)}"


def _usd(usd: float | None) -> str | None:
    return None if usd is None else f"${usd:,.2f}"


def _time(moment: datetime) -> str:
    return f"{moment.astimezone(UTC):%Y-%m-%d %H:%M}"
