"""The fleet that a provider offers for a job, and what its checks find."""

import hashlib
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self

from imagenet18.errors import UsageError
from imagenet18.formats.attempts import Attempt
from imagenet18.formats.job import MASTER_PLACEHOLDER
from imagenet18.formats.pack import Manifest
from imagenet18.text import plural


class UnsuitableHardwareError(UsageError):
    """The options would work on another kind of machine."""


@dataclass(frozen=True)
class Spec:
    """What a provider needs to know, beyond the options, to offer a fleet."""

    machines: int | None = None  # the schedule's, unless the options name a number
    device: str | None = None
    resolved: Any = None  # what the provider's own checks found, once they have run
    earlier: tuple[Attempt, ...] = ()  # of all runs known here, oldest first, for their timings
    data_size: "DataSize | None" = None


class DataSize(NamedTuple):
    train_images: int
    val_images: int | None = None
    classes: int | None = None

    @classmethod
    def of_pack(cls, manifest: Manifest) -> Self:
        return cls(manifest.counts["train"], manifest.counts["validation"], len(manifest.classes))


@dataclass(frozen=True)
class NodeConfig:
    python: str
    address: str = MASTER_PLACEHOLDER
    env: dict[str, str] = field(default_factory=dict)
    interface: str | None = None  # the one that holds `address`


@dataclass(frozen=True)
class Hardware:
    name: str
    gpu: str
    gbit: float
    retired: bool = False


@dataclass(frozen=True)
class Billing:
    """The terms of a fleet that is paid for by the second. Prices are for the whole fleet."""

    hourly_usd: float | None
    ceiling_hourly_usd: float | None  # what a cost cap must allow for
    source: str  # where the price comes from, in words
    before: tuple[tuple[str, float], ...]  # the seconds of each stage that is not training
    after: tuple[tuple[str, float], ...]
    timed_fleets: int = 0  # how many earlier fleets those seconds were measured on
    upfront_usd: float = 0
    wait_seconds: float = 0  # how long to keep asking for the machines
    reserved_seconds: float | None = None  # how long a reservation that ends allows them


@dataclass(frozen=True)
class Fleet:
    summary: str
    nodes: tuple[NodeConfig, ...]
    gpus_per_machine: int
    on_gpu: bool
    setup: tuple[str, ...]  # how the nodes are got and made ready, in words
    compile_cache: str  # the folder on the nodes that the trainer compiles into
    key: str  # fleets with the same key have the same speed
    data_cache: str | None = (
        None  # where data is copied to; None if nodes see this computer's files
    )
    compile_store: str | None = None  # keeps `compile_cache`, where that does not outlive a run
    default_data: str | None = None
    data_size: DataSize | None = None  # None until the dataset has been read
    hardware: Hardware | None = None
    billing: Billing | None = None
    needs_replica: bool = False  # node 1 also writes checkpoints, since only nodes hold them
    ephemeral: bool = False  # the nodes are new, so they hold only what is sent or in their image
    job_limit: float | None = None  # each job needs a time limit, of at most so many seconds
    packs_data: bool = False  # the job itself packs a dataset that the nodes can read
    is_this_computer: bool = False
    destination: str = "each node"  # of the uploads, in words
    submission: tuple[str, ...] = ()  # what follows the uploads, in words
    left_out: tuple[str, ...] = ()  # what a launch adds to the commands that a dry run prints
    shares_cores: bool = False  # its processes divide one computer's cores, so more are no faster
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    details: dict[str, str] = field(default_factory=dict)
    resolved: Any = None

    @property
    def machines(self) -> int:
        return len(self.nodes)

    @property
    def world(self) -> int:
        return self.machines * self.gpus_per_machine

    @property
    def train_images(self) -> int | None:
        return self.data_size.train_images if self.data_size else None


@dataclass(frozen=True)
class Finding:
    """The result of one check before a launch."""

    check: str
    level: Literal["ok", "warning", "failure"]
    detail: str
    fix: str = ""
    instead: dict[str, Any] = field(default_factory=dict)  # options that would mend it

    def __str__(self) -> str:
        return f"{self.detail}; {self.fix}" if self.fix else self.detail


def describe_nodes(machines: int, each: int, on_gpu: bool) -> str:
    unit = plural(each, "GPU") if on_gpu else f"{each} CPU process{'es' * (each > 1)}"
    return f"{plural(machines, 'node')} of {unit}"


def short_hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12]
