"""A job as a scheduler runs it: one description for all nodes, and the attempts that it makes."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

from imagenet18.formats import outputs
from imagenet18.formats.attempts import Attempt
from imagenet18.formats.files import decode, encode, known_fields, renamed
from imagenet18.formats.job import NodeJob
from imagenet18.formats.states import State

VERSION = 1
# An agent's exit statuses. Only the first asks for a restart, and srun reports the highest.
RESTART_STATUS = 75
INCOMPLETE_STATUS = 77  # node 0 did not start
FAILURE_STATUS = 78


@dataclass(frozen=True)
class BatchJob:
    job: NodeJob  # node 0's, in the first attempt
    max_restarts: int
    processes: int  # on each node
    on_gpu: bool
    start_seconds: float  # how long a node waits for the others to start
    has_code: bool = False
    folder: str | None = None  # shared by all nodes, for the uploads and the results
    time_limit: float | None = None  # in seconds, unless the scheduler gives notice of it
    packages: list[str] = field(default_factory=list)  # MODULE=PACKAGE
    pip: list[str] = field(default_factory=list)
    wheels: str = ""
    pack: list[str] = field(default_factory=list)  # a command that makes the data readable
    files: dict[str, str] = field(default_factory=dict)  # to write in each node's folder
    env: dict[str, str] = field(default_factory=dict)
    secrets: list[str] = field(default_factory=list)  # the names of variables

    def node_job(self, rank: int, attempt: int) -> NodeJob:
        job = self.job
        argv, env = list(job.argv), dict(job.env)
        argv[argv.index("--node_rank=0")] = f"--node_rank={rank}"
        if job.script:
            env["IMAGENET18_RESULTS"] = f"../{job.results}/{outputs.folder_name(rank)}"
            env["IMAGENET18_ATTEMPT"] = str(attempt)
        elif attempt > 1 and "--auto-resume" not in argv:
            argv.append("--auto-resume")
        needs_weights = job.needs_weights and rank == 0
        return replace(
            job, node=rank, attempt=attempt, argv=argv, env=env, needs_weights=needs_weights
        )

    def encode(self) -> bytes:
        """Leaves out what is empty, since people read this in a job's script."""
        job = {name: value for name, value in asdict(self.job).items() if _is_set(value)}
        own = {name: value for name, value in vars(self).items() if _is_set(value)}
        return encode(own | {"job": job}, VERSION)

    @classmethod
    def decode(cls, raw: bytes) -> Self:
        content = known_fields(cls, decode(raw, VERSION, "the job"))
        return cls(NodeJob.of(content.pop("job")), **content)


@dataclass(frozen=True)
class AttemptLog:
    """What node 0 publishes as it begins an attempt: all of them so far, and its rendezvous."""

    attempts: list[Attempt] = field(default_factory=list)
    address: str = ""
    port: int = 0
    token: str = ""

    @staticmethod
    def file_name(first_attempt: int) -> str:
        return f".attempts-{first_attempt}.json"

    def encode(self) -> bytes:
        return encode(asdict(self), VERSION)

    @classmethod
    def decode(cls, raw: bytes) -> Self:
        if not raw:
            return cls()
        content = known_fields(cls, decode(raw, VERSION, "the job's list of attempts"))
        stored = [renamed(each, lasting="non_retryable") for each in content.pop("attempts")]
        attempts = [Attempt(**known_fields(Attempt, each)) for each in stored]
        return cls([replace(a, state=a.state and State(a.state)) for a in attempts], **content)


def _is_set(value: Any) -> bool:
    return value not in (None, [], {})
