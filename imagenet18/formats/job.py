"""What the launcher tells an agent, and what agents and workers say back."""

from dataclasses import asdict, dataclass
from typing import Any, Self

from imagenet18.formats.files import decode, encode, known_fields

VERSION = 1

FINAL_STATES = ("succeeded", "failed", "stopped", "lost")
STOP_REQUEST = "stop-request"
# Set by the agent: the folder where each worker keeps a lock, and leaves its outcome.
WORKERS_FOLDER_VARIABLE = "IMAGENET18_WORKERS"


def log_name(node: int) -> str:
    return f"node-{node}.log"


def state_name(node: int) -> str:
    return f"node-{node}.json"


def task_name(node: int) -> str:
    return f"task-{node}.cmd"


@dataclass(frozen=True)
class Job:
    run_id: str
    node: int
    machines: int
    script: str  # saved as task-<node>.cmd, and run from there
    results: str
    master_addr: str
    master_port: int
    token: str  # lets the agents of one run recognise each other

    @property
    def agent_port(self) -> int:
        return self.master_port + 1

    def encode(self) -> bytes:
        return encode(asdict(self), VERSION)

    @classmethod
    def decode(cls, raw: bytes) -> Self:
        return cls(**known_fields(cls, decode(raw, VERSION, "the job")))


@dataclass(frozen=True)
class Failure:
    message: str
    time: float
    rank: int | None = None
    echo: bool = False  # only the consequence of a failure elsewhere, such as a closed connection

    @property
    def order(self) -> tuple[bool, float]:
        """Sorts the root cause first."""
        return self.echo, self.time


@dataclass(frozen=True)
class Report:
    """The state of one node or one worker, rewritten as its heartbeat."""

    state: str
    time: float
    failure: Failure | None = None
    run_id: str = ""
    note: str = ""

    @classmethod
    def lost(cls, why: str, time: float) -> Self:
        return cls("lost", time, Failure(why, time))

    @property
    def final(self) -> bool:
        return self.state in FINAL_STATES

    def encode(self) -> bytes:
        return encode(asdict(self), VERSION)

    @classmethod
    def decode(cls, raw: bytes) -> Self:
        content: dict[str, Any] = known_fields(cls, decode(raw, VERSION, "a node's state"))
        if content.get("failure"):
            content["failure"] = Failure(**known_fields(Failure, content["failure"]))
        return cls(**content)
