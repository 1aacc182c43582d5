"""Merges a run's attempts into one history, in which redone work counts once, and compares runs."""

import shlex
from collections.abc import Iterable
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

from imagenet18.formats.attempts import Attempt
from imagenet18.formats.event_types import Event, Start, Step, Unvalidated, Validated, select
from imagenet18.formats.record import RunRecord
from imagenet18.formats.states import State
from imagenet18.plan.forecast import Forecast
from imagenet18.plan.plan import Plan
from imagenet18.recipe.catalog import is_for_imagenet
from imagenet18.text import duration, print_table, say, say_command, say_wrapped
from imagenet18.views.plan import describe_data, dollars, estimate_document

_TIE_SECONDS = 5


def without_repeats(events: Iterable[Event]) -> list[Event]:
    """Drops the events that a restart repeated, and renumbers epochs after an extension."""
    history: list[tuple[int, Event]] = []  # each with the extension that it was in
    extension = 0
    for event in events:
        if event["kind"] == "start":
            extension = event.get("extensions", 0)
            history = [
                (number, earlier)
                for number, earlier in history
                if number < extension or not _is_redone(earlier, event["position"])
            ]
        history.append((extension, event))
    offsets = _epoch_offsets([event for _, event in history])
    return [_renumbered(event, offsets.get(number, 0)) for number, event in history]


def epoch_ends(events: list[Event]) -> list[Validated | Unvalidated]:
    ends: list[Validated | Unvalidated] = [*select(events, Validated), *select(events, Unvalidated)]
    return sorted(ends, key=lambda event: event["epoch"])


def unfinished_epoch(events: list[Event]) -> list[dict[str, float]]:
    """Sums the seconds of the steps that no epoch's event covers, under that event's keys."""
    ended = {event["epoch"] for event in epoch_ends(events)}
    sums, logged = [], 0
    for step in select(events, Step):
        if step["epoch"] in ended:
            continue
        count, logged = step["step"] - logged, step["step"]  # it holds the means since the last
        data, network = count * step["data_seconds"], count * step["network_seconds"]
        compute = max(0, count * step["seconds"] - data - network)
        sums.append({"data_seconds": data, "network_seconds": network, "compute_seconds": compute})
    return sums


def bare_record(name: str, events: list[Event]) -> RunRecord:
    """Pieces a record together for a trainer that ran alone. It has no provider."""
    attempts: list[Attempt] = []
    start: Any = None
    for event in events:
        if event["kind"] == "start":
            start = event
            attempts.append(Attempt(event["time"], start["machines"], state=State.LOST))
        if attempts:
            attempts[-1] = replace(attempts[-1], ended=event["time"])
        if attempts and event["kind"] == "end":
            state = State.STOPPED if event["reason"] == "stopped" else State.SUCCEEDED
            attempts[-1] = replace(attempts[-1], state=state)
    return replace(
        RunRecord.blank(name, "", attempts[0].started, ""),
        state=attempts[-1].state or State.LOST,
        machines=start["machines"],
        gpus_per_machine=start["world"] // start["machines"],
        attempts=attempts,
    )


def dawnbench_tsv(events: list[Event]) -> str:
    """Formats the scores for DAWNBench, which counts epochs from 1."""
    trained = not any(start["settings"]["evaluate"] for start in select(events, Start))
    rows = [
        f"{event['epoch'] + 1}\t{event['hours']:.5f}\t{event['top1']:.3f}\t{event['top5']:.3f}\n"
        for event in select(events, Validated)
        if trained
    ]
    return "epoch\thours\ttop1Accuracy\ttop5Accuracy\n" + "".join(rows)


def _epoch_offsets(events: list[Event]) -> dict[int, int]:
    """Returns, for each extension, the total number of epochs that the run has gone back."""
    offsets = {0: 0}
    for earlier, start in pairwise(select(events, Start)):
        if (extension := start.get("extensions", 0)) > earlier.get("extensions", 0):
            went_back = earlier["epochs"] - start["position"]["epoch"]
            offsets.setdefault(extension, max(offsets.values()) + went_back)
    return offsets


def _renumbered(event: Any, offset: int) -> Event:
    shifted: Event = event | {"epoch": event["epoch"] + offset} if "epoch" in event else event
    return shifted


def _is_redone(event: Any, position: dict[str, int]) -> bool:
    if event["kind"] in ("epoch", "unvalidated", "classes"):
        return bool(event["epoch"] >= position["epoch"])
    return bool(event.get("images_seen", 0) > position["images_seen"])


class Candidate(NamedTuple):
    plan: Plan
    forecast: Forecast

    @property
    def seconds(self) -> float:
        return self.forecast.expected_seconds

    @property
    def usd(self) -> float:
        """0 if the price is unknown."""
        return self.forecast.usd(self.seconds) or 0

    @property
    def is_retired(self) -> bool:
        return bool(self.plan.fleet.hardware and self.plan.fleet.hardware.retired)

    @property
    def evidence(self) -> str | None:
        return self.plan.evidence.kind if self.plan.evidence else None


def pareto_front(candidates: Iterable[Candidate]) -> list[Candidate]:
    """Returns those that can be rented and that no other beats on both, the fastest first."""
    front: list[Candidate] = []
    for each in sorted(candidates, key=lambda each: (each.usd, each.seconds)):
        is_faster = not front or each.seconds < front[-1].seconds - _TIE_SECONDS
        if each.usd and is_faster and not each.is_retired:
            front.append(each)
    return front[::-1]


def recommend(front: list[Candidate]) -> dict[str, Candidate]:
    """Picks the cheapest, the fastest, and between them the least product of time and cost."""
    if not front:
        return {}
    balanced = min(front[1:-1] or front, key=lambda each: each.seconds * each.usd)
    return {"cheapest": front[-1], "balanced": balanced, "fastest": front[0]}


def cheapest_with_record(candidates: Iterable[Candidate]) -> Candidate | None:
    front = pareto_front(each for each in candidates if each.evidence == "record")
    return front[-1] if front else None


def comparison_document(candidates: list[Candidate]) -> dict[str, Any]:
    def describe(each: Candidate) -> dict[str, Any]:
        return estimate_document(*each) | {"launch": " ".join(_launch_command(each.plan))}

    front = pareto_front(candidates)
    proven = cheapest_with_record(candidates)
    return {
        "recommended": {name: describe(each) for name, each in recommend(front).items()},
        "cheapest_with_record": describe(proven) if proven else None,
        "pareto_front": list(map(describe, front)),
        "fleets": list(map(describe, candidates)),
    }


def print_comparison(candidates: list[Candidate], every: bool) -> None:
    front = pareto_front(candidates)
    for each in front[::-1]:
        if names := [name for name, chosen in recommend(front).items() if chosen is each]:
            _print_choice(", ".join(names).capitalize(), each)
    if proven := cheapest_with_record(candidates):
        _print_choice("Cheapest with a record", proven)
    say("\nNo other fleet beats these on both time and cost:")
    _print_fleets(front)
    rest = [each for each in candidates if not any(each is other for other in front)]
    if every:
        say("\nThe rest:")
        _print_fleets(rest)
        if unpriced := sorted({each.plan.fleet.key for each in rest if not each.usd}):
            say(f"No price is known for {', '.join(unpriced)}.")
        if retired := sorted({each.plan.fleet.key for each in rest if each.is_retired}):
            say(f"Retired: {', '.join(retired)}.")
    else:
        say(f"--all lists {len(rest)} more.")
    say()
    _print_assumptions(front or candidates)


def _print_choice(title: str, choice: Candidate) -> None:
    say(f"{title}: {duration(choice.seconds)}, {dollars(choice.usd)}")
    say_command(_launch_command(choice.plan), 80)
    say_wrapped(str(choice.plan.evidence), "  ")


def _print_fleets(candidates: list[Candidate]) -> None:
    def row(each: Candidate) -> tuple[str | None, ...]:
        fleet, forecast = each.plan.fleet, each.forecast
        low, high = (dollars(each.usd * n) for n in (forecast.fastest, forecast.slowest))
        return (
            f"{fleet.machines} x {fleet.key}",
            each.plan.training.schedule.name if each.plan.training else None,
            duration(each.seconds),
            dollars(each.usd) if each.usd else None,
            f"{low}-{high[1:]}" if each.usd else None,
            each.evidence,
        )

    rows = map(row, candidates)
    print_table(["fleet", "schedule", ">time", ">cost", ">range", "evidence"], rows)


def _print_assumptions(shown: list[Candidate]) -> None:
    plans = [each.plan for each in shown]
    sources = sorted({plan.fleet.billing.source for plan in plans if plan.fleet.billing})
    goal = "the target" if any(each.forecast.seconds_to_target for each in shown) else "the end"
    bases = sorted({each.forecast.basis.kind for each in shown})
    text = f"These are estimates ({', '.join(bases)}), from the command to {goal} and teardown. "
    text += f"Prices are {', or '.join(sources)}."
    if any(plan.training and is_for_imagenet(plan.training.schedule.name) for plan in plans):
        text += " This project has not reproduced any ImageNet schedule's published accuracy."
    say_wrapped(text)
    if plans[0].options.data:
        say_wrapped(describe_data(plans[0]), "Data: ")
    else:
        say("They assume ImageNet's size. Add your --data, here and to the commands.")
    for warning in plans[-1].warnings:
        say_wrapped(warning, "Warning: ")


def _launch_command(plan: Plan) -> list[str]:
    """Returns the command in quoted parts, each of which is best kept on one line."""
    options = plan.options.changed(machines=plan.fleet.machines)
    parts = ["imagenet18 launch"]
    for word in options.as_flags():
        if word.startswith("--"):
            parts.append(word)
        else:
            parts[-1] += f" {shlex.quote(word)}"
    return parts + ([shlex.join(["--", *options.trainer_flags])] if options.trainer_flags else [])
