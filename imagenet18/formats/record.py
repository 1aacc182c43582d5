"""run.json: what is known of a run. While it is live, its nodes and the cloud know better."""

from dataclasses import asdict, dataclass, field
from typing import Any, Self

from imagenet18.formats.files import decode, encode, known_fields
from imagenet18.formats.job import FINAL_STATES

VERSION = 1
FILE = "run.json"


@dataclass(frozen=True)
class Machine:
    """Enough to find a node again."""

    rank: int
    host: str
    python: str
    workdir: str  # holds caches that outlive the run, and `folder`
    folder: str
    results: str
    instance_id: str | None = None


@dataclass(frozen=True)
class Attempt:
    """One start of a run, whether its launch or a resume."""

    started: float
    machines: int
    hourly_usd: float | None = None
    deadline: float | None = None
    ended: float | None = None
    paid_until: float | None = None  # later than `ended` where machines were kept
    state: str | None = None
    error: str | None = None
    step: int = 0  # where it failed
    lasting: bool = False  # whether starting again would only fail again

    def paid_seconds(self, now: float) -> float:
        return max(0, min(now, self.paid_until or now, self.deadline or now) - self.started)


@dataclass(frozen=True)
class Record:
    run: str
    id: str
    provider: str
    created: float
    state: str
    machines: int
    gpus_per_machine: int
    data: str  # as the nodes see it
    epochs: int
    options: dict[str, Any]  # as launched, with defaults filled in
    schedule: dict[str, Any]
    trainer_flags: list[str]
    schedule_name: str = ""
    hardware: str = ""
    speeds: list[dict[str, Any]] = field(default_factory=list)  # for later estimates
    updated: float = 0
    attempts: list[Attempt] = field(default_factory=list)
    nodes: list[Machine] = field(default_factory=list)
    cloud: dict[str, Any] = field(default_factory=dict)  # the provider's own notes
    node_states: list[str] = field(default_factory=list)  # as they ended
    progress: dict[str, Any] = field(default_factory=dict)  # the last event of each kind
    unsaved: list[int] = field(default_factory=list)  # ranks whose results are not in S3
    fetched: bool = False
    released: bool = False

    @property
    def final(self) -> bool:
        return self.state in FINAL_STATES

    @property
    def attempt(self) -> int:
        return len(self.attempts)

    @property
    def error(self) -> str | None:
        return self.attempts[-1].error if self.attempts else None

    def is_lost(self, machine: Machine) -> bool:
        return self.node_states[machine.rank : machine.rank + 1] == ["lost"]

    def seconds(self, now: float) -> float:
        return sum((attempt.ended or now) - attempt.started for attempt in self.attempts)

    def usd(self, now: float) -> float | None:
        costs = [a.hourly_usd * a.paid_seconds(now) / 3600 for a in self.attempts if a.hourly_usd]
        return sum(costs) if costs else None

    def encode(self) -> bytes:
        return encode(asdict(self), VERSION)

    @classmethod
    def decode(cls, raw: bytes, origin: object) -> Self:
        content = known_fields(cls, decode(raw, VERSION, origin))
        for key, kind in (("nodes", Machine), ("attempts", Attempt)):
            content[key] = [kind(**known_fields(kind, item)) for item in content.get(key, [])]
        return cls(**content)
