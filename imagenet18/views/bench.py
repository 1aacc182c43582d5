"""Shows the results of `bench step` and `bench network`, from their events."""

from typing import Any

from imagenet18.formats.event_types import Event
from imagenet18.text import print_table, say

_WORTH_A_CHANGE = 0.9  # of the time, since a smaller gain may be noise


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
