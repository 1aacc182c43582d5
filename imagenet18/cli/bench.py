"""`bench`: measures the loader, a training step or the network, and shows what it found."""

from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer import Option

from imagenet18.cli.launch import is_dry_run, show_dry_run
from imagenet18.cli.options import DryRun, Json, Requests, Yes, with_options
from imagenet18.cli.terminal import launch_run, raise_unless_well
from imagenet18.declarations import Scope
from imagenet18.formats.event_types import Event, read_events
from imagenet18.json_output import print_json
from imagenet18.paths import located
from imagenet18.plan.fleet import Spec
from imagenet18.plan.options import READING, Options
from imagenet18.providers import get_provider
from imagenet18.recipe.catalog import builtin_names
from imagenet18.recipe.flags import parse_flags
from imagenet18.text import print_table, say
from imagenet18.training_tools import call_tool

app = typer.Typer(help="Measure the loader, a training step, or the network.", no_args_is_help=True)

_MAX_HOURS = 0.75

_WORTH_A_CHANGE = 0.9  # of the time, since a smaller gain may be noise


@app.command()
def loader(
    data: Annotated[
        str,
        Option(
            metavar="DATA", help="The pack, or the class folders, to load.", show_default="required"
        ),
    ],
    schedule: Annotated[
        str, Option(metavar="NAME|FILE", help="Load at this schedule's image sizes.")
    ] = "1",
    workers: Annotated[int, Option(min=0, max=256, help="The number of loader processes.")] = 1,
    seconds: Annotated[
        float, Option(min=0.01, max=600, help="The length of each measurement.")
    ] = 3,
    json: Json = False,
) -> None:
    """Measure images loaded for each CPU-second on this computer, all processes counted.

    \b
    Example: imagenet18 bench loader --data ~/imagenet-pack
    """
    schedule = schedule if schedule in builtin_names() else located(schedule)
    found = call_tool(
        "bench_loader", data=located(data), schedule=schedule, workers=workers, seconds=seconds
    )
    rows = [(p["size"], p["mode"], f"{p['images_per_cpu_second']:,.0f}") for p in found["phases"]]
    if json:
        print_json(found)
    else:
        print_table([">px", "mode", ">images a CPU-second"], rows)


def _add_fleet_command(
    kind: str,
    summarise: Callable[[list[Event]], dict[str, Any]],
    show: Callable[[dict[str, Any]], None],
    help: str,
    example: str,
) -> None:
    """Adds a command that launches the trainer, with the usual cost guards, to measure."""

    @app.command(kind, help=f"{help}\n\n\b\nExample: imagenet18 bench {kind} {example}")
    @with_options(Scope.LAUNCH)
    def command(
        options: Options,
        dry_run: DryRun = False,
        requests: Requests = False,
        yes: Yes = False,
        json: Json = False,
    ) -> None:
        options = _for_measuring(options, kind)
        if is_dry_run(dry_run, requests):
            return show_dry_run(options, requests, json)
        run = launch_run(options, yes, detach=False)
        raise_unless_well(run)
        document = summarise(list(read_events(run.folder, skip_steps=True)))
        return print_json(document) if json else show(document)


def _for_measuring(options: Options, kind: str) -> Options:
    options = options.changed(script=None)
    flags, _ = parse_flags(options.trainer_flags)
    fleet = get_provider(options).plan(Spec(device=flags.get("device")))
    default_schedule = None if fleet.on_gpu else "demo"  # on a CPU, a recipe's step takes minutes
    return options.changed(
        name=f"bench-{kind}" if options.name == Options.name else options.name,
        data="synthetic",
        **dict.fromkeys(READING),
        schedule=options.schedule or default_schedule,
        max_hours=options.max_hours or (_MAX_HOURS if fleet.billing or fleet.job_limit else None),
        max_restarts=0,
        trainer_flags=(*options.trainer_flags, "--bench", kind),
    )


def step_document(events: list[Event]) -> dict[str, Any]:
    speeds = [f"{loop}images_per_second" for loop in ("", "jpeg_", "plain_", "compiled_")]
    phases = _rows(events, "speed", ("size", "batch", *speeds, "overhead"))
    times = ("eager_seconds", "graph_seconds", "pause_seconds")
    graphs = _rows(events, "graph", ("size", "batch", "used", "fused", *times))
    return _setting(events) | {"phases": phases, "graphs": graphs}


def network_document(events: list[Event]) -> dict[str, Any]:
    setting = _setting(events)
    reductions = _rows(events, "allreduce", ("rings", "compress", "bytes", "seconds", "bus_gbit"))
    links = _rows(events, "link", ("sender", "receiver", "gbit"))
    largest = max(row["bytes"] for row in reductions)
    seconds = {
        (row["rings"], row["compress"]): row["seconds"]
        for row in reductions
        if row["bytes"] == largest
    }
    default = ("recipe", setting["compress"])
    best = min(seconds, key=seconds.__getitem__)
    rings, compress = best if seconds[best] < _WORTH_A_CHANGE * seconds[default] else default
    return setting | {
        "transport": _rows(events, "start", ("transport",))[-1]["transport"],
        "allreduce": reductions,
        "links": links,
        "slowest_link": min(links, key=lambda link: link["gbit"], default=None),
        "recommended": ["--rings", rings, "--", "--compress", compress],
    }


def print_step(document: dict[str, Any]) -> None:
    say("{arch} in {precision} on {world} x {device}\n".format_map(document))
    rows = [
        (
            phase["size"],
            phase["batch"],
            f"{phase['images_per_second']:,.0f}",
            f"{phase['jpeg_images_per_second']:,.0f}",
            *_beside(phase["images_per_second"], phase["plain_images_per_second"]),
            *_beside(phase["images_per_second"], phase["compiled_images_per_second"]),
            None if phase["overhead"] is None else f"{phase['overhead']:.1%}",
        )
        for phase in document["phases"]
    ]
    peers = [">plain loop", ">ratio", ">compiled", ">ratio"]
    print_table([">px", ">batch", ">img/s", ">on JPEGs", *peers, ">overhead"], rows)


def print_network(document: dict[str, Any]) -> None:
    heading = "All-reduce on {world} x {device}: ms, and bus bandwidth in Gbit/s of fp32\n"
    say(heading.format_map(document))
    cells: dict[tuple[str, str], list[str]] = {}
    for row in document["allreduce"]:
        cells.setdefault((row["rings"], row["compress"]), []).append(
            f"{row['seconds'] * 1000:.2f} {row['bus_gbit']:5.1f}"
        )
    sizes = dict.fromkeys(f">{row['bytes'] >> 10:,} KiB" for row in document["allreduce"])
    print_table(
        ["rings", "compress", *sizes], [[*mode, *timings] for mode, timings in cells.items()]
    )
    say()
    if transport := document["transport"]:
        say(f"NCCL's transport between machines: {transport}")
    if link := document["slowest_link"]:
        say("Slowest link: node {sender} to node {receiver}, {gbit:.1f} Gbit/s".format_map(link))
    say(f"Recommended: imagenet18 launch ... {' '.join(document['recommended'])}")


def _beside(ours: float, theirs: float | None) -> list[str | None]:
    return [f"{theirs:,.0f}", f"{ours / theirs:.2f}"] if theirs else [None, None]


def _setting(events: list[Event]) -> dict[str, Any]:
    keys = ("arch", "precision", "compress", "device", "machines", "world")
    return _rows(events, "start", keys)[-1]


def _rows(events: list[Event], kind: str, keys: tuple[str, ...]) -> list[dict[str, Any]]:
    return [{key: dict(event)[key] for key in keys} for event in events if event["kind"] == kind]


_add_fleet_command(
    "step",
    step_document,
    print_step,
    "Measure images a second in each phase, beside plain PyTorch loops.",
    "--provider local --schedule demo",
)
_add_fleet_command(
    "network",
    network_document,
    print_network,
    "Time the all-reduce for each ring mode and compression, and each link.",
    "--provider local --machines 2",
)
