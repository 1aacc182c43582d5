"""The states of a run, and what an agent or a worker reports of itself: status and heartbeat."""

import os
import struct
from dataclasses import asdict, dataclass, field
from enum import IntEnum, StrEnum
from pathlib import Path
from typing import Any, Self

from imagenet18.formats.files import decode, encode, known_fields, renamed

VERSION = 2
_LAYOUT = struct.Struct("<qq?")
_MOVES_PER_ROUND = 1 << 20


class State(StrEnum):
    PROVISIONING = "provisioning"
    QUEUED = "queued"
    PREPARING = "preparing"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    STOPPED = "stopped"
    LOST = "lost"


class NodeState(StrEnum):
    """The states that only a node can be in."""

    SAVING = "saving"
    UNREACHABLE = "unreachable"


STARTING = (State.PROVISIONING, State.PREPARING)  # the launching command is still needed
CRASHED = (State.FAILED, State.LOST)
RESUMABLE = (*CRASHED, State.STOPPED)
FINAL = (*RESUMABLE, State.SUCCEEDED)


@dataclass(frozen=True)
class Failure:
    message: str
    time: float
    rank: int | None = None
    secondary: bool = False  # caused by a failure elsewhere, as a closed connection is
    non_retryable: bool = False
    step: int = 0  # how far the run had got
    tick: int | None = None  # of a stalled rank; see `Heartbeat`
    doing: str = ""  # what a stalled rank was doing

    @property
    def order(self) -> tuple[bool, float, float]:
        """Sorts the root cause first."""
        return self.secondary, -2 if self.tick is None else self.tick, self.time


def root_cause(failures: list[Failure]) -> tuple[Failure, bool]:
    """Returns the failure that caused the others, and whether another stalled at the same point.

    A hung GPU stops every rank at the same heartbeat, so in a tie none of them can be blamed.
    """
    first = min(failures, key=lambda failure: failure.order)
    stalled = first.tick is not None and first.tick >= 0
    return first, stalled and sum(each.tick == first.tick for each in failures) > 1


@dataclass(frozen=True)
class NodeStatus:
    """The state of one node or one worker. A node rewrites it as its heartbeat."""

    state: State | NodeState
    time: float
    failure: Failure | None = None
    run_id: str = ""
    attempt: int = 1
    note: str = ""  # why it is queued, or why it stopped
    unsaved: bool = False  # its results could not be uploaded, and will go when the node does
    host: str = ""  # where a scheduler has put it
    stages: dict[str, float] = field(default_factory=dict)  # their seconds, once it is final
    earlier: list[dict[str, Any]] = field(default_factory=list)  # the job's ended attempts

    @classmethod
    def lost(cls, why: str, time: float) -> Self:
        return cls(State.LOST, time, Failure(why, time))

    @property
    def final(self) -> bool:
        return self.state in FINAL

    def encode(self) -> bytes:
        return encode(asdict(self), VERSION)

    @classmethod
    def decode(cls, raw: bytes) -> Self:
        content = known_fields(cls, upgrade(decode(raw, VERSION, "a node's state")))
        content["state"] = {each: each for each in (*State, *NodeState)}[content["state"]]
        if failure := content.get("failure"):
            content["failure"] = Failure(**known_fields(Failure, failure))
        return cls(**content)


def upgrade(status: dict[str, Any]) -> dict[str, Any]:
    """Brings a node's state of version 1 up to date."""
    failure = renamed(status.get("failure"), echo="secondary", lasting="non_retryable")
    return status | {"failure": failure}


class Stage(IntEnum):
    """The stages of a round, in order. A round is a step or a validation."""

    STARTING = 0
    LOADING = 1
    COMPUTING = 2
    WAITING = 3


_DOING = ("starting up", "waiting for data", "computing", "waiting for the other ranks")


@dataclass(frozen=True)
class Heartbeat:
    """A few bytes that a worker overwrites as it works, and that its agent reads."""

    tick: int = 0  # grows alike on every rank, so the rank with the least is furthest behind
    step: int = 0  # of the whole run
    warming_up: bool = True  # start-up and a new shape are slow by nature

    @property
    def doing(self) -> str:
        return _DOING[self.tick % len(Stage)]

    @classmethod
    def read(cls, path: Path) -> Self:
        raw = path.read_bytes()
        return cls(*_LAYOUT.unpack(raw)) if len(raw) == _LAYOUT.size else cls()


class HeartbeatWriter:
    """Writes heartbeats. Without a path it does nothing, as when there is no agent."""

    def __init__(self, path: Path | None = None) -> None:
        self._file = os.open(path, os.O_WRONLY | os.O_CREAT, 0o644) if path else None
        self._round = self._moves = self._step = 0
        self._warming_up = True
        self.beat(Stage.STARTING)

    def next_round(self, step: int, warming_up: bool) -> None:
        self._round = self._round + 1
        self._moves = 0
        self._step = step
        self._warming_up = warming_up

    def beat(self, stage: Stage) -> None:
        # Ranks may validate different numbers of batches, and must still agree once they wait.
        self._moves = _MOVES_PER_ROUND - 1 if stage == Stage.WAITING else self._moves + 1
        if self._file is not None:
            tick = (self._round * _MOVES_PER_ROUND + self._moves) * len(Stage) + stage
            os.pwrite(self._file, _LAYOUT.pack(tick, self._step, self._warming_up), 0)
