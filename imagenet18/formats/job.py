"""What the launcher tells an agent, and what agents and workers say back."""

from dataclasses import asdict, dataclass, replace
from typing import Any, Self

from imagenet18.formats.files import decode, encode, known_fields

VERSION = 1

FINAL_STATES = ("succeeded", "failed", "stopped", "lost")
# Set by the agent: the folder for each worker's lock, heartbeat and outcome.
WORKERS_FOLDER_VARIABLE = "IMAGENET18_WORKERS"
LAUNCHER_PID_VARIABLE = "IMAGENET18_LAUNCHER_PID"
# What a run continues from: the newest checkpoint, then the one before it.
RESUME_FILES = ("last.pt", "previous.pt")
SPARE_FOLDER = "spare"  # in node 1's results: a copy of node 0's, in case that node is lost
BEHIND = "this rank is behind: it is"  # in a stall's message, before what the rank is doing


def log_name(node: int) -> str:
    return f"node-{node}.log"


def state_name(node: int) -> str:
    return f"node-{node}.json"


def task_name(node: int) -> str:
    return f"task-{node}.cmd"


def nccl_log_name(node: int, local_rank: int) -> str:
    return f"nccl-{node}-{local_rank}.log"


def stop_name(attempt: int) -> str:
    return f".stop-{attempt}"


def belongs_to(name: str, node: int) -> bool:
    """All nodes' results share one flat folder in the end, and the trainer's come from node 0."""
    if name.startswith(("node-", "task-")):
        return name in (log_name(node), state_name(node), task_name(node))
    if name.startswith("nccl-"):
        return name.startswith(f"nccl-{node}-")
    return node == 0 and (name.endswith(".pt") or name.startswith(("event", "bench")))


@dataclass(frozen=True)
class Rental:
    """The duties of a node that is paid for by the second."""

    output: str
    region: str
    deadline: float
    lease_file: str
    keep_seconds: float
    spot: bool


@dataclass(frozen=True)
class Delivery:
    """Data on its way to `folder`: from S3, or with no `source`, from the launcher."""

    source: str | None
    folder: str
    variants: list[str]  # the schedule's trndir and valdir, in the order that it needs them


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
    attempt: int = 1
    stall_seconds: float = 300
    followed: bool = False  # a command is watching, and may restart the run on these machines
    rental: Rental | None = None
    delivery: Delivery | None = None

    @property
    def agent_port(self) -> int:
        return self.master_port + 1

    def encode(self) -> bytes:
        return encode(asdict(self), VERSION)

    @classmethod
    def decode(cls, raw: bytes) -> Self:
        content = known_fields(cls, decode(raw, VERSION, "the job"))
        return cls(**content | _nested(content, rental=Rental, delivery=Delivery))


@dataclass(frozen=True)
class Failure:
    message: str
    time: float
    rank: int | None = None
    echo: bool = False  # only the consequence of a failure elsewhere, such as a closed connection
    lasting: bool = False  # starting again would only meet it again
    step: int = 0
    tick: int | None = None  # of a stalled rank; see `Heartbeat`

    @property
    def order(self) -> tuple[bool, float, float]:
        """Sorts the root cause first."""
        return self.echo, -2 if self.tick is None else self.tick, self.time


def is_tied(failures: list[Failure]) -> bool:
    """True if the likeliest cause is a stall, and another stalled at the same heartbeat.

    A hung GPU stops every rank at the same point, so none of them can be blamed.
    """
    tick = min(failures, key=lambda failure: failure.order).tick
    return tick is not None and tick >= 0 and sum(each.tick == tick for each in failures) > 1


def root_cause(failures: list[Failure]) -> Failure:
    """Returns the failure that caused the others. In a tie it names no rank."""
    first = min(failures, key=lambda failure: failure.order)
    if not is_tied(failures):
        return first
    message = first.message.replace(BEHIND, "no one rank is behind: each is")
    return replace(first, message=message, rank=None)


@dataclass(frozen=True)
class Report:
    """The state of one node or one worker, rewritten as its heartbeat."""

    state: str
    time: float
    failure: Failure | None = None
    run_id: str = ""
    attempt: int = 1
    note: str = ""
    unsaved: bool = False  # its results have not reached S3, and will go when the node does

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
        content = known_fields(cls, decode(raw, VERSION, "a node's state"))
        return cls(**content | _nested(content, failure=Failure))


def _nested(content: dict[str, Any], **kinds: Any) -> dict[str, Any]:
    return {
        key: kind(**known_fields(kind, content[key]))
        for key, kind in kinds.items()
        if content.get(key)
    }
