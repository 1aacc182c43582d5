"""Asks the nodes how a run is doing, and brings the record up to date once it has ended."""

import time
from contextlib import suppress
from dataclasses import dataclass, replace

from imagenet18.errors import Error, UnreachableError
from imagenet18.formats import locks
from imagenet18.formats.job import FINAL_STATES, Failure, Report, is_tied, root_cause, state_name
from imagenet18.formats.record import Machine
from imagenet18.parallel import in_parallel
from imagenet18.plan.money import parse_duration
from imagenet18.runs.fetch import fetch
from imagenet18.runs.progress import read_progress
from imagenet18.runs.run import Run
from imagenet18.store.base import Store

# An older heartbeat only prompts further questions, so a wrong clock here does no harm.
_FRESH_ON_NODE_SECONDS, _FRESH_IN_VAULT_SECONDS = 3, 6
_DOUBTFUL_SECONDS, _STALE_SECONDS = 30, 300  # by S3's clock
_LONGEST_START_SECONDS = 1800
_LONGEST_LEASE_SECONDS = 1200  # of a node with no job, or with results that S3 refuses


@dataclass(frozen=True)
class Observation:
    state: str
    node_states: list[str]
    error: str | None = None
    failure: Failure | None = None

    @property
    def final(self) -> bool:
        return self.state in FINAL_STATES


def observe(run: Run) -> Observation:
    if run.record.final:
        return _recorded(run)
    launching = locks.holder(run.launch_lock)
    run.reload()
    record = run.record
    if record.final or launching:
        return _recorded(run)
    starting_elsewhere = record.state != "running" and not run.launch_lock.exists()
    if starting_elsewhere:
        run.sync()
        if run.record.final or time.time() - record.updated < _LONGEST_START_SECONDS:
            return _recorded(run)

    started = record.state != "provisioning"
    reports = in_parallel(lambda machine: _report(run, machine), record.nodes if started else [])
    if (seen := conclude(reports)).final:
        _settle(run, record.attempt, seen, reports)
        return _recorded(run)
    return seen


def conclude(reports: list[Report]) -> Observation:
    """The run's state from its nodes'. Of several failures, the one that caused the others."""
    if not reports:
        return Observation("lost", [], "the launch was killed before training began")
    if any(report.failure for report in reports):
        # Once its peers have lost it too, a node is more than out of our own reach.
        silent = Report.lost("it answers neither its peers nor this computer", time.time())
        reports = [silent if report.state == "unreachable" else report for report in reports]
    states = [report.state for report in reports]
    if not all(report.final for report in reports):
        return Observation("running", states)
    failures = [(report.failure, node) for node, report in enumerate(reports) if report.failure]
    if not failures:
        notes = next((report.note for report in reports if report.note), None)
        return Observation("stopped" if "stopped" in states else "succeeded", states, notes)
    _, node = min(failures, key=lambda found: found[0].order)
    causes = [failure for failure, _ in failures]
    failure = replace(root_cause(causes), step=max(cause.step for cause in causes))
    who = f"node {node}" if failure.rank is None else f"rank {failure.rank}, on node {node}"
    error = failure.message if is_tied(causes) else f"{who}: {failure.message}"
    return Observation(states[node], states, error, failure)


def _recorded(run: Run) -> Observation:
    record = run.record
    states = record.node_states or [record.state] * record.machines
    return Observation(record.state, states, record.error)


def _report(run: Run, machine: Machine) -> Report:
    """Failing to reach a node never means that it is lost. Only EC2 or a stale heartbeat does."""
    if not (vault := run.vault):
        return _ask_node(run, machine) or Report("unreachable", time.time())
    published, age = None, None
    with suppress(UnreachableError):
        published = _read(run, vault, machine)
        if published and _is_current(published, _FRESH_IN_VAULT_SECONDS):
            run.read_directly.discard(machine.rank)
            return published
        age = vault.age(state_name(machine.rank)) if published else time.time() - run.record.updated
        if why := run.provider.gone(run.record).get(machine.rank):
            last = _read(run, vault, machine)  # it may have said its last word meanwhile
            if last and last.final:
                return last
            return Report.lost(why, last.time if last else run.record.updated)
    if direct := _ask_node(run, machine):
        run.read_directly.add(machine.rank)
        return direct
    if age is not None and age < _DOUBTFUL_SECONDS:
        return published or Report("preparing", time.time())
    if age is not None and age > _STALE_SECONDS:
        why = f"it has sent no heartbeat for {age / 60:.0f} minutes"
        return Report.lost(why, time.time() - age)
    return Report("unreachable", time.time())


def _ask_node(run: Run, machine: Machine) -> Report | None:
    try:
        report = _read(run, store := run.node_results(machine), machine)
        if report and not _is_current(report, _FRESH_ON_NODE_SECONDS):
            run.call_agent(machine, "probe")
            report = _read(run, store, machine)
    except UnreachableError:
        return None
    if run.record.state != "running":
        return report or Report.lost("the launch was killed before it began", run.record.updated)
    return report or Report.lost("its folder is gone", time.time())


def _is_current(report: Report, seconds: float) -> bool:
    return report.final or abs(time.time() - report.time) < seconds


def _read(run: Run, store: Store, machine: Machine) -> Report | None:
    raw = store.read(state_name(machine.rank))
    report = Report.decode(raw) if raw else None
    return report if report and report.attempt >= run.record.attempt else None


def _settle(run: Run, attempt: int, seen: Observation, reports: list[Report]) -> None:
    run.sync()  # what was seen may be of an attempt that another computer has since started
    with run.editing():
        if not run.record.final and run.record.attempt == attempt:
            began = run.record.attempts[-1].started
            ended = min(time.time(), max((r.time for r in reports), default=run.record.updated))
            unsaved = [rank for rank, report in enumerate(reports) if report.unsaved]
            kept = parse_duration(run.options.keep, "--keep")
            lingering = _LONGEST_LEASE_SECONDS if unsaved or run.record.state != "running" else kept
            run.save(
                state=seen.state,
                node_states=seen.node_states,
                unsaved=unsaved,
                progress=read_progress(run).for_the_record,
                attempts=run.amend_attempt(
                    state=seen.state,
                    error=seen.error,
                    ended=max(ended, began),
                    paid_until=max(ended, began) + lingering,
                    step=seen.failure.step if seen.failure else 0,
                    lasting=bool(seen.failure and seen.failure.lasting),
                ),
            )
    if run.record.provider == "local":
        with suppress(Error, OSError):
            fetch(run)  # which costs nothing here
