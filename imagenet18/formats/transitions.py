"""The state machine of a run: what can happen to it, and the one function that changes its record.

docs/architecture.md has the diagram.
"""

from dataclasses import asdict, replace
from typing import Any, NamedTuple

from imagenet18.formats.attempts import Attempt, TimedStage
from imagenet18.formats.record import Handle, Node, RunRecord, Speed
from imagenet18.formats.states import STARTING, State


class Queued(NamedTuple):
    reason: str
    needs_launcher: bool = False  # no scheduler has the job, so this command must keep asking


class Requested(NamedTuple):
    """Machines are about to be asked for. The attempt's cost and deadline count from here."""

    attempt: Attempt
    fields: dict[str, Any]  # those of the record that depend on the type of machine


class Refused(NamedTuple):
    """The attempt is known to have no machines, and so costs nothing."""


class Granted(NamedTuple):
    """The request brought machines."""


class Timed(NamedTuple):
    stages: dict[str, float]


class Allocated(NamedTuple):
    nodes: list[Node]


class NodeProgressed(NamedTuple):
    """Says what one node, or every node, is doing before its agent can."""

    stage: str
    rank: int | None = None


class Started(NamedTuple):
    """The job needs nothing more from this computer."""


class Placed(NamedTuple):
    """The scheduler has put the nodes on these hosts."""

    hosts: list[str]


class Restarted(NamedTuple):
    """The agents have restarted the job. These are all of its attempts."""

    attempts: list[Attempt]


class Ended(NamedTuple):
    state: State
    time: float
    error: str | None = None
    non_retryable: bool = False
    step: int = 0
    node_states: tuple[str, ...] = ()
    unsaved: tuple[int, ...] = ()
    progress: dict[str, Any] | None = None
    paid_until: float | None = None
    stages: dict[str, float] | None = None


class Cancelled(NamedTuple):
    """The user ended the run with `down`."""


class HandleChanged(NamedTuple):
    handle: Handle


class Held(NamedTuple):
    """The machines are kept, and paid for, until they are used again."""

    until: float


class Released(NamedTuple):
    released: bool = True  # False if something of the run is found to exist after all


class Removed(NamedTuple):
    """The run's folders on the nodes are deleted."""


class Fetched(NamedTuple):
    speeds: list[Speed]
    progress: dict[str, Any]
    missed: tuple[int, ...] = ()


class Replaced(NamedTuple):
    """A new attempt has begun, or another computer has published a later record."""

    record: RunRecord


Change = Queued | Allocated | NodeProgressed | Started | Ended | Cancelled | Replaced
Renting = Requested | Refused | Granted
Afterwards = Held | Released | Removed | Fetched
RunEvent = Change | Renting | Timed | Placed | Restarted | HandleChanged | Afterwards


def is_stale(job: int, record: RunRecord) -> bool:
    """Whether a later job has begun, which is not for a command that knows only `job` to touch."""
    return record.job > job


def transition(record: RunRecord, event: RunEvent, job: int, now: float) -> RunRecord:
    """Returns the record after an event of that job.

    An event of an earlier job, or one that the state does not allow, changes nothing.
    """
    if is_stale(job, record):
        return record
    waiting = record.state in (*STARTING, State.QUEUED)
    match event:
        case Replaced(new) if _is_later(new, record):
            return new
        case Queued(reason, needs_launcher) if not record.final:
            queued = replace(record, state=State.QUEUED, reason=reason, node_states=[])
            return replace(queued, needs_launcher=needs_launcher)
        case Requested(attempt, fields) if waiting:
            return _request(replace(record, **fields), attempt)
        case Refused() if waiting:
            return _amend_attempt(record, machines=0, deadline=None)
        case Granted() if record.state == State.QUEUED:
            return replace(record, state=State.PROVISIONING, reason=None)
        case Timed(stages) if not record.final:
            return _amend_attempt(record, stages=record.attempts[-1].stages | stages)
        case Allocated(nodes) if waiting:
            return replace(record, state=State.PREPARING, reason=None, nodes=nodes, fetched=False)
        case NodeProgressed(stage, rank) if record.state in STARTING:
            states = record.node_states or [stage] * record.machines
            states = [stage if rank in (None, n) else old for n, old in enumerate(states)]
            return replace(record, node_states=states)
        case Started() if waiting:
            return replace(record, state=State.RUNNING, reason=None, node_states=[], fetched=False)
        case Placed(hosts) if not record.final:
            nodes = [replace(n, host=host) for n, host in zip(record.nodes, hosts, strict=False)]
            return replace(record, nodes=nodes)
        case Restarted(attempts) if not record.final:
            return _catch_up(record, attempts[record.attempt - record.job :])
        case Ended() if not record.final:
            return _end(record, event)
        case Cancelled() if not record.final:
            return _end(record, Ended(State.STOPPED, now, "it was ended by `down`"))
        case Cancelled() if record.state == State.LOST:  # or cron would rent it another fleet
            return replace(record, state=State.STOPPED)
        case HandleChanged(handle):
            return replace(record, handle=record.handle | asdict(handle))
        case Held(until) if record.final and not record.released:
            return _amend_attempt(record, paid_until=until)
        case Released(False) if record.final:
            return replace(record, released=False)
        case Released() if record.final:
            paid_until = min(now, record.attempts[-1].paid_until or now)
            return replace(_amend_attempt(record, paid_until=paid_until), released=True)
        case Removed() if record.final:
            return replace(record, removed=True)
        case Fetched(speeds, progress, missed) if record.final:
            fetched = replace(record, fetched=True, missed=list(missed), unsaved=[])
            return replace(fetched, speeds=speeds, progress=record.progress | progress)
    return record


def _is_later(new: RunRecord, old: RunRecord) -> bool:
    if (new.job, new.attempt) != (old.job, old.attempt):
        return (new.job, new.attempt) > (old.job, old.attempt)
    return new.updated > old.updated and (new.final or not old.final)


def _request(record: RunRecord, attempt: Attempt) -> RunRecord:
    earlier = record.attempts[-1]
    queued = earlier.stages.get(TimedStage.QUEUE, 0) + max(0, attempt.started - earlier.started)
    attempt = replace(attempt, restart=earlier.restart, stages={TimedStage.QUEUE: queued})
    return replace(record, attempts=[*record.attempts[:-1], attempt])


def _catch_up(record: RunRecord, attempts: list[Attempt]) -> RunRecord:
    """Ends the record's last attempt as the first of `attempts` did, and adds the others."""
    record = replace(record, first_attempt=record.job) if attempts[1:] else record
    for theirs in attempts[:-1]:
        ours = record.attempts[-1]
        end = max(ours.started, theirs.ended or 0)
        ended = replace(ours, ended=end, paid_until=end, stages=ours.stages | theirs.stages)
        ended = replace(ended, state=theirs.state, error=theirs.error, step=theirs.step)
        # The machines, and so their price and their deadline, are the same.
        following = replace(ours, started=end, restart=ours.restart + 1, upfront_usd=0, stages={})
        record = replace(record, attempts=[*record.attempts[:-1], ended, following])
    return record


def _end(record: RunRecord, event: Ended) -> RunRecord:
    record = _amend_attempt(
        record,
        state=event.state,
        ended=max(event.time, record.attempts[-1].started),
        paid_until=event.paid_until,
        error=event.error,
        step=event.step,
        non_retryable=event.non_retryable,
        stages=record.attempts[-1].stages | (event.stages or {}),
    )
    return replace(
        record,
        state=event.state,
        reason=None,
        node_states=list(event.node_states),
        unsaved=list(event.unsaved),
        progress=record.progress | (event.progress or {}),
    )


def _amend_attempt(record: RunRecord, **changes: Any) -> RunRecord:
    return replace(
        record, attempts=[*record.attempts[:-1], replace(record.attempts[-1], **changes)]
    )
