"""What the user asked `launch` for. None means left out."""

from dataclasses import dataclass
from typing import Any, Self

from imagenet18.formats.files import known_fields

# Change one of these, and the machines that a run has rented are not the ones asked for.
MACHINE_OPTIONS = ("instance_type", "spot", "zone", "ami", "disk_gb", "capacity_reservation")


@dataclass(frozen=True)
class Options:
    provider: str = "aws"
    name: str = "imagenet"
    machines: int | None = None
    gpus_per_machine: int | None = None
    schedule: str | None = None
    data: str | None = None
    max_side: int | None = None
    epochs: int | None = None
    target_top5: float | None = None
    early_stop: bool = True
    rings: str = "recipe"
    launcher: str = "launch"
    master_addr: str | None = None
    interface: str | None = None
    max_restarts: int = 3
    stall_timeout: str = "3m"
    trainer_flags: tuple[str, ...] = ()

    instance_type: str = "p3.16xlarge"
    profile: str | None = None
    region: str | None = None
    zone: str | None = None
    subnet: tuple[str, ...] = ()
    security_group: tuple[str, ...] = ()
    tag: tuple[str, ...] = ()
    ami: str | None = None
    disk_gb: int | None = None
    spot: bool = False
    capacity_reservation: str | None = None
    max_cost: float | None = None
    max_hours: float | None = None
    keep: str = "0"
    output: str | None = None
    instance_profile: str | None = None
    ssh_cidr: str | None = None
    private_ips: bool = False
    efa: str = "one"
    placement_group: bool = True

    hosts: str | None = None
    ssh_key: str | None = None
    known_hosts: str | None = None
    jump: str | None = None
    python: str | None = None
    workdir: str = "~/imagenet18-work"
    wheelhouse: str | None = None

    @classmethod
    def of(cls, values: dict[str, Any]) -> Self:
        """From JSON or from the command line, where lists stand for tuples."""
        given = known_fields(cls, {key: v for key, v in values.items() if v is not None})
        frozen: dict[str, Any] = {
            k: tuple(v) if isinstance(v, list) else v for k, v in given.items()
        }
        return cls(**frozen)
