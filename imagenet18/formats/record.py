"""run.json: what is known of a run. While it is live, its nodes and its provider know better."""

from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import cache
from typing import Annotated, Any, Self

from pydantic import Field, TypeAdapter, ValidationError

from imagenet18.errors import Error
from imagenet18.formats import event_types
from imagenet18.formats.attempts import Attempt
from imagenet18.formats.files import decode, encode, renamed
from imagenet18.formats.states import FINAL, STARTING, State

VERSION = 2
FILE = "run.json"


@dataclass(frozen=True)
class Node:
    """Where a node is, and its folders."""

    rank: int
    host: str
    python: str
    workdir: str  # holds caches that outlive the run, and `folder`
    folder: str
    results: str
    instance_id: str | None = None


@dataclass(frozen=True)
class Handle:
    """What a provider needs to find its job again. Each provider may add fields."""

    region: str | None = None
    output: str | None = None  # the URL where the record and the results outlive the nodes
    leftovers: bool = False  # something that costs nothing was still in use at the release
    successor: str | None = None  # the run that has taken this one's kept machines


@dataclass(frozen=True)
class Speed:
    """A throughput that a run or a benchmark measured."""

    size: Annotated[int, Field(gt=0)]
    batch: Annotated[int, Field(gt=0)]
    machines: Annotated[int, Field(gt=0)]
    world: Annotated[int, Field(gt=0)]
    images_per_second: Annotated[float, Field(gt=0)]
    val_images_per_second: Annotated[float | None, Field(gt=0)] = None


@dataclass(frozen=True)
class RunRecord:
    run: str
    id: str
    provider: str
    created: float
    state: State
    machines: int
    gpus_per_machine: int
    data: str  # as the nodes see it
    epochs: int
    options: dict[str, Any]  # as launched, with defaults filled in
    schedule: dict[str, Any]
    trainer_flags: list[str]
    attempts: Annotated[list[Attempt], Field(min_length=1)]
    schedule_name: str = ""
    hardware: str = ""
    speeds: list[Speed] = field(default_factory=list)  # for later estimates
    code: str | None = None  # the SHA-256 of the user's code archive
    updated: float = 0
    reason: str | None = None  # why it is queued
    nodes: list[Node] = field(default_factory=list)
    handle: dict[str, Any] = field(default_factory=dict)  # the fields of the provider's Handle
    node_states: list[str] = field(default_factory=list)  # while it starts, and as they ended
    progress: dict[str, dict[str, Any]] = field(default_factory=dict)  # each kind's last event
    unsaved: list[int] = field(default_factory=list)  # ranks that could not upload their results
    first_attempt: int = 0  # the one that began the current job
    needs_launcher: bool = False  # while it is queued, the launching command asks for machines
    fetched: bool = False
    missed: list[int] = field(default_factory=list)  # ranks that the last fetch could not reach
    released: bool = False
    removed: bool = False  # `down` has deleted its folders on the nodes

    @property
    def final(self) -> bool:
        return self.state in FINAL

    @property
    def attempt(self) -> int:
        return len(self.attempts)

    @property
    def job(self) -> int:
        """Numbers the current job, by its first attempt. Its agents may have made more."""
        return self.first_attempt or self.attempt

    @property
    def is_starting(self) -> bool:
        """Whether the run cannot go on without the command that is launching it."""
        return self.state in STARTING or (self.state == State.QUEUED and self.needs_launcher)

    @property
    def error(self) -> str | None:
        return self.attempts[-1].error

    @property
    def has_workload(self) -> bool:
        """False for a record that was pieced together from tags, or from a damaged file."""
        return bool(self.schedule or self.code)

    def is_lost(self, rank: int) -> bool:
        return self.node_states[rank : rank + 1] == [State.LOST]

    def kept_until(self, now: float) -> float | None:
        """Returns when an ended run's machines end, if they are all being kept for another use."""
        last = self.attempts[-1]
        until = min(last.paid_until or 0, last.deadline or 0)
        is_whole = self.final and self.state != State.LOST and len(self.nodes) == last.machines
        return until if is_whole and until > now and not (self.released or self.unsaved) else None

    def seconds(self, now: float) -> float:
        return sum(attempt.seconds(now) for attempt in self.attempts)

    def usd(self, now: float) -> float | None:
        costs = [attempt.usd(now) for attempt in self.attempts if attempt.hourly_usd]
        return sum(costs) if costs else None

    def encode(self) -> bytes:
        return encode(asdict(self), VERSION)

    @classmethod
    def blank(cls, run: str, provider: str, created: float, why: str) -> Self:
        """Returns the record of a run that is known only to exist."""
        attempt = Attempt(created, 0, ended=created, error=why, non_retryable=True)
        return cls(run, run, provider, created, State.LOST, 0, 0, "", 0, {}, {}, [], [attempt])

    @staticmethod
    def decode(raw: bytes, origin: object, fallback: "RunRecord | None" = None) -> "RunRecord":
        """Validates every field. With a `fallback`, bad fields take its values."""
        content = upgrade(decode(raw, VERSION, origin))
        try:
            return _adapter().validate_python(content)
        except ValidationError as error:
            if fallback:
                bad = {
                    each["loc"][0]: vars(fallback)[str(each["loc"][0])] for each in error.errors()
                }
                return _adapter().validate_python(content | bad)
            first = error.errors()[0]
            place = ".".join(map(str, first["loc"]))
            raise Error(f"{origin} is damaged at {place}: {first['msg'].lower()}") from error


def upgrade(record: dict[str, Any]) -> dict[str, Any]:
    """Brings a record of version 1 up to date. What is damaged stays so, for `decode` to name."""
    record = dict(renamed(record, cloud="handle"))
    with suppress(KeyError, TypeError):
        record.setdefault("first_attempt", record["handle"]["first_attempt"])
    with suppress(KeyError, TypeError):
        record["attempts"] = [renamed(each, lasting="non_retryable") for each in record["attempts"]]
    with suppress(KeyError, TypeError):
        record["progress"]["epoch"] = event_types.upgrade(record["progress"]["epoch"])
    return record


@cache
def _adapter() -> TypeAdapter[RunRecord]:
    return TypeAdapter(RunRecord)
