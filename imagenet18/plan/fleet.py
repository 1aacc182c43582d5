"""The machines of a plan, as their provider describes them."""

import hashlib
from dataclasses import dataclass, field
from typing import Any

from imagenet18.plan.instances import InstanceType

MASTER_PLACEHOLDER = "<MASTER_ADDR>"
DATA_PLACEHOLDER = "<DATA>"
GENERATED_DATA = ("demo", "synthetic")
# In a remote node's folder: a link to the packages that its Python lacked.
REMOTE_ENV = {"PYTHONPATH": "packages"}
NODE_PACKAGES = (
    "yaml=pyyaml",
    "numpy=numpy",
    "PIL=pillow",
    "simplejpeg=simplejpeg",
    "cv2=opencv-python-headless",
)


@dataclass(frozen=True)
class NodeFacts:
    python: str
    address: str = MASTER_PLACEHOLDER
    env: dict[str, str] = field(default_factory=dict)
    interface: str | None = None  # the one that holds `address`
    has_launch_module: bool = True


@dataclass(frozen=True)
class Fleet:
    summary: str
    nodes: tuple[NodeFacts, ...]
    gpus_per_machine: int
    on_gpu: bool
    data: str  # as the nodes will see it
    setup: tuple[str, ...]  # in words: how the nodes are got and made ready
    compile_cache: str  # a folder on the nodes that outlives a run
    data_source: str | None = None  # a folder here or an S3 prefix, which is copied to `data`
    train_images: int | None = None
    first_phase_gb: float | None = None
    notes: tuple[str, ...] = ()
    details: dict[str, str] = field(default_factory=dict)
    instance: InstanceType | None = None
    hourly_usd: float | None = None  # expected, for the whole fleet
    priced: str | None = None  # in words: where that price comes from
    ceiling_hourly_usd: float | None = None  # what a cost cap must allow for
    keeps_a_spare: bool = False  # node 1 also writes checkpoints, there being no S3 to hold them

    @property
    def machines(self) -> int:
        return len(self.nodes)

    @property
    def world(self) -> int:
        return self.machines * self.gpus_per_machine


@dataclass(frozen=True)
class Finding:
    """The result of one check before a launch."""

    check: str
    level: str  # "ok", "warning" or "failure"
    detail: str
    fix: str = ""
    instead: dict[str, Any] = field(default_factory=dict)  # options that would mend it


def place_data(data: str | None, cache: str) -> tuple[str, str | None]:
    """Where remote nodes will find `--data`, and where it must first be copied from."""
    if data is None or data in GENERATED_DATA or data.startswith("node:"):
        return (data or DATA_PLACEHOLDER).removeprefix("node:"), None
    return f"{cache}/{short_hash(data.rstrip('/'))}", data


def short_hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12]
