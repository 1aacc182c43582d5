"""What the user asked `launch` for. None means left out."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Options:
    provider: str = "aws"
    name: str = "imagenet"
    machines: int | None = None
    gpus_per_machine: int | None = None
    schedule: str | None = None
    data: str | None = None
    epochs: int | None = None
    target_top5: float | None = None
    early_stop: bool = True
    rings: str = "recipe"
    launcher: str = "launch"
    master_addr: str | None = None
    trainer_flags: tuple[str, ...] = ()

    instance_type: str = "p3.16xlarge"

    hosts: str | None = None
    python: str | None = None
