"""One node's part of a job, as its agent gets it, and the names of a run's files."""

import re
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

from imagenet18.formats import events
from imagenet18.formats.files import decode, encode, known_fields

VERSION = 1
MASTER_PLACEHOLDER = "<MASTER_ADDR>"
DEFAULT_PORT = 29500
JOIN_SECONDS = 120

# Set by the agent: the folder for each worker's lock, heartbeat and outcome.
WORKERS_FOLDER_VARIABLE = "IMAGENET18_WORKERS"
LAUNCHER_PID_VARIABLE = "IMAGENET18_LAUNCHER_PID"
# Set with --env: the exit status of a script that a restart would only repeat.
NO_RESTART_VARIABLE = "IMAGENET18_NO_RESTART_STATUS"
# Set by a scheduler's job: the cores that a node was granted, which its affinity may not show.
CORES_VARIABLE = "IMAGENET18_CORES"
# Set by the plan: the folder for all that the trainer compiles.
COMPILE_CACHE_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"
# Set by a Kubernetes Secret, since a scheduled job's description is not private.
SIGNING_KEY_VARIABLE = "IMAGENET18_SIGNING_KEY"

# In a node's folder.
JOB_FILE, AGENT_LOCK = "job.json", "agent.lock"
WORKERS_FOLDER = "workers"
BARRIER_FILE = "barrier"  # in WORKERS_FOLDER: while it exists, the trainer waits after its imports
IMPORT_SECONDS_FILE = "import-seconds"  # how long the node's first import of torch took
DATA_LINK = "data"  # leads to the cache of this run's data
CODE_FOLDER = "code"
CODE_FILE = "code.tar.gz"  # the same as an archive; also in the run's folder and store
INITIAL_WEIGHTS = "initial.pt"  # for --pretrained or --resume; also in the run's folder and store
CACHE_LINK = "cache"  # under a scheduler: leads to what outlives the run
PIP_LINK = "pip"  # leads to what `--pip` installed

# In a node's results.
RESUME_FILES = ("last.pt", "previous.pt")  # the newest checkpoint, then the one before it
BEFORE_DECAY = "before-decay.pt"  # what a run that misses its target goes back to
BEST_FIRST = ("best.pt", "last.pt", "final.pt")
HISTORY_FILES = (events.FILE, events.TEXT_FILE)
REPLICA_FOLDER = "spare"  # on node 1: a copy of node 0's results, in case that node is lost
TIME_LIMIT_FILE = ".time-limit"  # the scheduler has given notice of the job's time limit

# How gloo, NCCL and the rendezvous store say that another rank has gone.
SECONDARY_ERROR = re.compile(
    r"Connection (closed|reset) by peer|Broken pipe|ncclRemoteError|communicator was aborted"
    r"|Timed out waiting|DistNetworkError|DistStoreError|gloo/transport"
)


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


def inherited_names(node: int) -> tuple[str, ...]:
    """Lists the files that a node's next attempt continues from."""
    of_the_run = *HISTORY_FILES, "best.pt", BEFORE_DECAY, *RESUME_FILES
    return log_name(node), *(of_the_run if node == 0 else ())


def belongs_to(name: str, node: int) -> bool:
    """Tells which node a result comes from. All nodes' results end up in one folder."""
    if name.startswith(("node-", "task-")):
        return name in (log_name(node), state_name(node), task_name(node))
    if name.startswith("nccl-"):
        return name.startswith(f"nccl-{node}-")
    return node == 0 and (name.endswith(".pt") or name.startswith(("event", "bench")))


def stop_margin(seconds_left: float) -> float:
    """Returns how long before the deadline the workers are asked to stop."""
    return min(300, seconds_left / 3)


def save_seconds(seconds_left: float) -> float:
    """Returns the time from SIGTERM to SIGKILL. The rest of a spot notice is for the upload."""
    return min(100, stop_margin(seconds_left) / 2)


@dataclass(frozen=True)
class LeaseConfig:
    file: str
    keep_seconds: float


@dataclass(frozen=True)
class DataSpec:
    """Data on its way to a node: from `source`, or if that is None, from the launcher."""

    source: str | None
    cache: str
    name: str  # in DATA_LINK
    variants: list[str] | None  # the schedule's, in order of need; None to copy every file
    link: str = DATA_LINK  # elsewhere, if other nodes read this node's copy


@dataclass(frozen=True)
class CompileCacheSpec:
    """The folder that the workers compile into, and the store that keeps it between runs."""

    folder: str
    store: str  # a URL; or a path on a shared disk, to which the node adds its user's id
    secret: str = field(default="", repr=False)  # signs it; a bucket is not used without one


@dataclass(frozen=True)
class NodeJob:
    """Relative paths are in the node's folder, so that a run survives a move of that folder."""

    run_id: str
    node: int
    machines: int
    results: str
    token: str  # lets the agents of one attempt recognise each other
    argv: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    master_addr: str = MASTER_PLACEHOLDER
    master_port: int = DEFAULT_PORT
    attempt: int = 1
    script: bool = False  # the user's own, which runs in CODE_FOLDER and sends no heartbeats
    needs_weights: bool = False  # INITIAL_WEIGHTS, which it gets from `upload_to` if that is set
    stall_seconds: float | None = None
    deadline: float | None = None
    followed: bool = False  # a command is watching, and may restart the run on these machines
    protected: list[str] = field(default_factory=list)  # globs that `results` must not hold yet
    check: list[str] = field(default_factory=list)  # a command that tests this node
    secrets: dict[str, str] = field(default_factory=dict, repr=False)  # never written to a file
    join_seconds: float = JOIN_SECONDS  # how long to wait for the other nodes
    # Under a scheduler.
    first_attempt: int = 0  # the one that was submitted
    host: str = ""
    shares_results: bool = False  # all nodes have the one folder
    # The hooks, each off unless it is given.
    upload_to: str | None = None
    region: str | None = None
    lease: LeaseConfig | None = None
    spot_notices: bool = False
    data: DataSpec | None = None
    compile_cache: CompileCacheSpec | None = None

    @property
    def agent_port(self) -> int:
        return self.master_port + 1

    @property
    def stop_file(self) -> str:
        return stop_name(self.first_attempt or self.attempt)

    def with_master(self, address: str, port: int) -> Self:
        """Returns the job with another rendezvous, in its command too."""
        at = self.argv.index(f"--master_addr={self.master_addr}")
        flags = [f"--master_addr={address}", f"--master_port={port}"]
        argv = [*self.argv[:at], *flags, *self.argv[at + 2 :]]
        return replace(self, argv=argv, master_addr=address, master_port=port)

    def encode(self) -> bytes:
        return encode(asdict(self), VERSION)

    @classmethod
    def decode(cls, raw: bytes) -> Self:
        return cls.of(decode(raw, VERSION, "the job"))

    @classmethod
    def of(cls, stored: dict[str, Any]) -> Self:
        content = known_fields(cls, stored)
        hooks = {"lease": LeaseConfig, "data": DataSpec, "compile_cache": CompileCacheSpec}
        for key, kind in hooks.items():
            content[key] = content.get(key) and kind(**content[key])
        return cls(**content)
