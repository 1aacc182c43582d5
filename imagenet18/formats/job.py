"""A job as its agents get it, the command that each runs, and the names of a run's files."""

import re
from dataclasses import asdict, dataclass, field
from string import Template
from typing import Any, NamedTuple, Self

from imagenet18.formats import events
from imagenet18.formats.files import decode, encode, known_fields

VERSION = 2
MASTER_PLACEHOLDER = "<MASTER_ADDR>"
DEFAULT_PORT = 29500

# An agent's exit statuses. Only the first asks a scheduler for a restart; srun reports the highest.
RESTART_STATUS = 75
INCOMPLETE_STATUS = 77  # node 0 did not start
FAILURE_STATUS = 78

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
JOB_FILE, AGENT_LOCK, PREFETCH_LOCK = "job.json", "agent.lock", "prefetch.lock"
EFA_FOLDER = "efa-lib"
WORKERS_FOLDER = "workers"
BARRIER_FILE = "barrier"  # in WORKERS_FOLDER: while it exists, the trainer waits after its imports
IMPORT_SECONDS_FILE = "import-seconds"  # how long the node's first import of torch took
DATA_LINK = "data"  # leads to the cache of this run's data
CODE_FOLDER = "code"
CODE_FILE = "code.tar.gz"  # the same as an archive; also in the run's folder and store
INITIAL_WEIGHTS = "initial.pt"  # for --pretrained or --resume; also in the run's folder and store
CACHE_LINK = "cache"  # under a scheduler: leads to what outlives the run
PACKAGES_LINK = "packages"  # leads to the packages that the node's Python lacked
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


def output_name(node: int) -> str:
    """Names the folder that is a script's IMAGENET18_RESULTS."""
    return f"output-{node}"


def stop_name(first_attempt: int) -> str:
    return f".stop-{first_attempt}"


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
class NodeSpec:
    python: str
    env: dict[str, str] = field(default_factory=dict)  # of its workers


@dataclass(frozen=True)
class Rental:
    """What an agent does on a rented machine, beyond what it does on any."""

    lease_file: str
    keep_seconds: float  # how long the machine stays once the job has ended
    spot: bool
    is_new: bool  # it has not read its disk yet
    mount_scratch: list[str]  # a command, which must end before any data is copied
    tune_system: list[str]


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
class Job:
    """A launch or a resume, with the restarts that its agents make.

    Relative paths are in the node's folder, so that a run survives a move of that folder.
    """

    run_id: str
    machines: int
    nodes: list[NodeSpec]  # by rank; or only one, if all are alike
    node: int = 0  # the rank that this copy is for
    host: str = ""  # where a scheduler has put that rank

    # What the ranks run.
    argv: list[str] = field(default_factory=list)  # after the flags of torch's launcher
    launcher: str = "launch"  # a module of torch.distributed
    processes: int = 1  # on each node
    on_gpu: bool = False
    script: bool = False  # the user's own, which runs in CODE_FOLDER and sends no heartbeats
    results: str = "results"
    env: dict[str, str] = field(default_factory=dict)  # --env, for the check too
    inherits_pythonpath: bool = False  # a module or an image may bring torch that way
    secret_names: list[str] = field(default_factory=list)
    secrets: dict[str, str] = field(default_factory=dict, repr=False)  # never written to a file

    # How a node is prepared.
    workdir: str = "."  # for what is installed, which may outlive the run
    shared_folder: str | None = None  # has the uploads and the results of all nodes
    has_code: bool = False
    needs_weights: bool = False  # INITIAL_WEIGHTS, on node 0
    files: dict[str, str] = field(default_factory=dict)  # to write in the node's folder
    packages: list[str] = field(default_factory=list)  # MODULE=PACKAGE
    pip: list[str] = field(default_factory=list)
    wheels: str = ""
    check: dict[str, Any] = field(default_factory=dict)  # for the tool `check_node`
    pack: dict[str, Any] = field(default_factory=dict)  # for the tool `link_or_pack`
    protected: list[str] = field(default_factory=list)  # globs that `results` must not hold yet

    # How the agents find each other.
    master_addr: str = MASTER_PLACEHOLDER
    master_port: int = DEFAULT_PORT
    token: str = ""  # lets them recognise each other
    start_seconds: float | None = None  # how long a scheduler may take to start them all

    # When they restart, and when they stop.
    first_attempt: int = 1
    max_restarts: int = 0
    stall_seconds: float | None = None
    deadline: float | None = None
    sent: float | None = None  # when, by the clock that set the deadline
    time_limit: float | None = None  # in seconds, each time that a scheduler starts it

    # Each of these is off unless it is given.
    upload_to: str | None = None
    region: str | None = None
    rental: Rental | None = None
    data: DataSpec | None = None
    compile_cache: CompileCacheSpec | None = None

    @property
    def agent_port(self) -> int:
        return self.master_port + 1

    @property
    def stop_file(self) -> str:
        return stop_name(self.first_attempt)

    def encode(self) -> bytes:
        """Leaves out the defaults, since people read this in a job's script."""
        defaults = asdict(Job("", 0, []))
        given = {name: value for name, value in asdict(self).items() if value != defaults[name]}
        return encode(given | {"node": self.node, "results": self.results}, VERSION)

    @classmethod
    def decode(cls, raw: bytes) -> Self:
        content = known_fields(cls, decode(raw, VERSION, "the job"))
        content["nodes"] = [NodeSpec(**node) for node in content["nodes"]]
        parts = {"rental": Rental, "data": DataSpec, "compile_cache": CompileCacheSpec}
        for key in parts.keys() & content.keys():
            content[key] = parts[key](**content[key])
        return cls(**content)


class Command(NamedTuple):
    rank: int
    env: dict[str, str]
    argv: list[str]


def command(job: Job, rank: int, attempt: int) -> Command:
    """Returns what starts a node's workers. A dry run prints it, and the agent runs it."""
    node = job.nodes[rank % len(job.nodes)]
    argv = [node.python, "-m", f"torch.distributed.{job.launcher}"]
    if job.launcher == "launch":
        argv.append("--use-env")
    argv += [
        f"--nproc_per_node={job.processes}",
        f"--nnodes={job.machines}",
        f"--node_rank={rank}",
        f"--master_addr={job.master_addr}",
        f"--master_port={job.master_port}",
    ]
    env, arguments = dict(node.env), list(map(_escape_macros, job.argv))
    if job.script:
        argv.append("--")  # or the launcher takes a script's --log for one of its own flags
        env["IMAGENET18_ATTEMPT"] = str(attempt)
        env["IMAGENET18_RESULTS"] = f"../{job.results}/{output_name(rank)}"
    elif attempt > 1 and "--auto-resume" not in arguments:
        arguments.append("--auto-resume")
    return Command(rank, env, argv + arguments)


def _escape_macros(argument: str) -> str:
    """Escapes `$$` and `$local_rank`, which torch's launcher expands in its workers' arguments."""
    expanded = Template(argument).safe_substitute(local_rank="")
    return argument if expanded == argument else argument.replace("$", "$$")
