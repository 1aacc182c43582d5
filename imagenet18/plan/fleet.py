"""The machines of a plan, as their provider describes them."""

from dataclasses import dataclass, field

MASTER_PLACEHOLDER = "<MASTER_ADDR>"
DATA_PLACEHOLDER = "<DATA>"
GENERATED_DATA = ("demo", "synthetic")


@dataclass(frozen=True)
class NodeFacts:
    python: str
    address: str = MASTER_PLACEHOLDER
    env: dict[str, str] = field(default_factory=dict)
    has_launch_module: bool = True


@dataclass(frozen=True)
class Fleet:
    summary: str
    nodes: tuple[NodeFacts, ...]
    gpus_per_machine: int
    on_gpu: bool
    data: str  # as the nodes will see it
    setup: tuple[str, ...]  # what comes before the upload, in words
    notes: tuple[str, ...] = ()
    instance_type: str | None = None
    hourly_usd: float | None = None

    @property
    def machines(self) -> int:
        return len(self.nodes)

    @property
    def world(self) -> int:
        return self.machines * self.gpus_per_machine
