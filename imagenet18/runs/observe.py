"""Asks the nodes how a run is doing, and brings the record up to date once it has ended."""

import time
from dataclasses import dataclass

from imagenet18.formats import events, locks
from imagenet18.formats.events import Progress, decode_events
from imagenet18.formats.job import FINAL_STATES, Report, state_name
from imagenet18.formats.record import Machine
from imagenet18.remote.node import UnreachableError, in_parallel
from imagenet18.runs.fetch import fetch
from imagenet18.runs.run import Run
from imagenet18.store.lines import lines_backwards

# An older heartbeat only prompts a question to the node, so a wrong clock does no harm.
_FRESH_SECONDS = 3


@dataclass(frozen=True)
class Observation:
    state: str
    node_states: list[str]
    error: str | None = None

    @property
    def final(self) -> bool:
        return self.state in FINAL_STATES


def observe(run: Run) -> Observation:
    if not run.record.final:
        launching = locks.holder(run.launch_lock)
        run.reload()
        if run.record.state == "running":
            reports = in_parallel(lambda machine: _report(run, machine), run.record.nodes)
        elif launching or run.record.final:
            return _recorded(run)
        else:
            reports = in_parallel(lambda machine: _abandoned(run, machine), run.record.nodes)
        seen = conclude(reports)
        if not seen.final:
            return seen
        _settle(run, seen, max((report.time for report in reports), default=time.time()))
    return _recorded(run)


def conclude(reports: list[Report]) -> Observation:
    """The run's state from its nodes'. Of several failures, the one that caused the others."""
    states = [report.state for report in reports]
    if not all(report.final for report in reports):
        return Observation("running", states)
    failures = [(report.failure, node) for node, report in enumerate(reports) if report.failure]
    if not reports:
        return Observation("lost", [], "the launch was killed before training began")
    if not failures:
        notes = next((report.note for report in reports if report.note), None)
        return Observation("stopped" if "stopped" in states else "succeeded", states, notes)
    failure, node = min(failures, key=lambda found: found[0].order)
    who = f"node {node}" if failure.rank is None else f"rank {failure.rank}, on node {node}"
    return Observation(states[node], states, f"{who}: {failure.message}")


def read_progress(run: Run) -> Progress:
    """Reads back from the end only as far as the last validation, however long the run."""
    progress = Progress()
    for _, line in lines_backwards(run.results(0), events.FILE):
        if "step" in progress.latest and b'"kind": "step"' in line:
            continue
        for event in decode_events([line]):
            progress.latest.setdefault(event["kind"], event)
        if {"epoch", "step"} <= progress.latest.keys():
            break
    return progress


def _recorded(run: Run) -> Observation:
    record = run.record
    states = record.node_states or [record.state] * record.machines
    return Observation(record.state, states, record.error)


def _report(run: Run, machine: Machine) -> Report:
    def read() -> Report | None:
        raw = run.results(machine.rank).read(state_name(machine.rank))
        return Report.decode(raw) if raw else None

    try:
        report = read()
        if report and not report.final and abs(time.time() - report.time) > _FRESH_SECONDS:
            run.call_agent(machine, "probe")
            report = read()
    except UnreachableError:
        return Report("unreachable", time.time())
    return report or Report.lost("it has no record of the run", time.time())


def _abandoned(run: Run, machine: Machine) -> Report:
    """The launch was killed. If that was at its very end, the agents are training."""
    if run.results(machine.rank).sizes().get(state_name(machine.rank)):
        return _report(run, machine)
    return Report.lost("the launch was killed before it started this node", 0)


def _settle(run: Run, seen: Observation, ended: float) -> None:
    with run.editing():
        if not run.record.final:
            ended = max(ended, run.record.created)
            run.save(state=seen.state, node_states=seen.node_states, error=seen.error, ended=ended)
    if run.record.provider == "local":
        fetch(run)  # which costs nothing here
