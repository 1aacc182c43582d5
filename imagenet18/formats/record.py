"""run.json: what this computer knows of a run. While a run is live, its nodes know better."""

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
    folder: str
    python: str
    results: str


@dataclass(frozen=True)
class Record:
    run: str
    id: str
    provider: str
    created: float
    state: str
    machines: int
    gpus_per_machine: int
    data: str
    epochs: int
    options: dict[str, Any]  # as launched, with defaults filled in
    schedule: dict[str, Any]
    trainer_flags: list[str]
    nodes: list[Machine] = field(default_factory=list)
    node_states: list[str] = field(default_factory=list)  # as they ended
    ended: float | None = None
    error: str | None = None
    fetched: bool = False

    @property
    def final(self) -> bool:
        return self.state in FINAL_STATES

    def encode(self) -> bytes:
        return encode(asdict(self), VERSION)

    @classmethod
    def decode(cls, raw: bytes, origin: object) -> Self:
        content = known_fields(cls, decode(raw, VERSION, origin))
        content["nodes"] = [Machine(**known_fields(Machine, node)) for node in content["nodes"]]
        return cls(**content)
