"""A worker's heartbeat: a few bytes that it overwrites as it works, and that its agent reads."""

import os
import struct
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import Self

_LAYOUT = struct.Struct("<qq?")
_MOVES_PER_ROUND = 1 << 20


class Stage(IntEnum):
    """The stages of a round, in order. A round is a step or a validation."""

    STARTING = 0
    LOADING = 1
    COMPUTING = 2
    WAITING = 3


_DOING = ("starting up", "waiting for data", "computing", "waiting for the other ranks")


@dataclass(frozen=True)
class Heartbeat:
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
