"""The options of the AWS provider, what its checks resolve them to, and its handle."""

from dataclasses import dataclass, field
from ipaddress import IPv4Network
from typing import Any, Literal, NamedTuple, Self

from imagenet18.declarations import OnResume, Scope, option
from imagenet18.formats.files import known_fields
from imagenet18.formats.record import Handle, RunRecord
from imagenet18.formats.transitions import HandleChanged
from imagenet18.plan.fleet import DataSize
from imagenet18.plan.options import CHANGEABLE, SIZING, seconds_in
from imagenet18.providers.base import RunContext
from imagenet18.providers.nodes import RemoteOptions
from imagenet18.store.s3 import split_url

TABLE_DATE = "2026-07-20"  # of the prices: Linux, on demand, us-east-1
RETIRED = ("p3.2xlarge", "p3.8xlarge", "p3.16xlarge")
NEAREST_8_GPU_TYPE = "p4d.24xlarge"
LOGIN = "imagenet18"  # made at boot, so that any image will do
PYTHON = "/opt/pytorch/bin/python"
SCRATCH = "/opt/imagenet18"
COMPILED_PREFIX = "compiled"  # in the output bucket, beside runs/
LEASE_FILE = "/var/lib/imagenet18/lease"
DEADLINE_FILE = f"{LEASE_FILE}.deadline"  # overrides the one given at boot
NODE_ROLE = "imagenet18-node"  # the role's name, and its instance profile's
JOBLESS_SECONDS = 19 * 60
IMAGE_PARAMETER = (
    "/aws/service/deeplearning/ami/x86_64/oss-nvidia-driver-gpu-pytorch-2.14-ubuntu-26.04"
    "/latest/ami-id"
)
ID_TAG, RUN_TAG, OWNER_TAG = "imagenet18:id", "imagenet18:run", "imagenet18:owner"
ATTEMPT_TAG, OUTPUT_TAG = "imagenet18:attempt", "imagenet18:output"

_FIND: dict[str, Any] = {"scope": Scope.FIND}
_MACHINE: dict[str, Any] = {"on_resume": OnResume.NEW_MACHINES}


@dataclass(frozen=True)
class InstanceType:
    name: str
    gpus: int
    gpu: str
    vcpus: int
    gbit: float
    efa_cards: int
    store_gb: int
    usd_per_hour: float | None  # None if no price on demand was found
    architecture: str = "x86_64"


INSTANCE_TYPES = {
    row.name: row
    for row in (
        InstanceType("p3.2xlarge", 1, "V100", 8, 10, 0, 0, 3.06),
        InstanceType("p3.8xlarge", 4, "V100", 32, 10, 0, 0, 12.24),
        InstanceType("p3.16xlarge", 8, "V100", 64, 25, 0, 0, 24.48),
        InstanceType("p3dn.24xlarge", 8, "V100", 96, 100, 1, 1800, 31.212),
        InstanceType("p4d.24xlarge", 8, "A100", 96, 400, 4, 8000, 21.957642),
        InstanceType("p4de.24xlarge", 8, "A100", 96, 400, 4, 8000, 27.44705),
        InstanceType("p5.4xlarge", 1, "H100", 16, 100, 1, 3800, 6.88),
        InstanceType("p5.48xlarge", 8, "H100", 192, 3200, 32, 30400, 55.04),
        InstanceType("p5e.48xlarge", 8, "H200", 192, 3200, 32, 30400, None),
        InstanceType("p5en.48xlarge", 8, "H200", 192, 3200, 16, 30400, 63.296),
        InstanceType("p6-b200.48xlarge", 8, "B200", 192, 3200, 8, 30400, 113.9328),
        InstanceType("p6-b300.48xlarge", 8, "B300", 192, 6400, 16, 30400, 142.416),
        InstanceType("g4dn.xlarge", 1, "T4", 4, 25, 0, 125, 0.526),
        InstanceType("g4dn.12xlarge", 4, "T4", 48, 50, 1, 900, 3.912),
        InstanceType("g4dn.metal", 8, "T4", 96, 100, 1, 1800, 7.824),
        InstanceType("g5.xlarge", 1, "A10G", 4, 10, 0, 250, 1.006),
        InstanceType("g5.12xlarge", 4, "A10G", 48, 40, 1, 3800, 5.672),
        InstanceType("g5.48xlarge", 8, "A10G", 192, 100, 1, 7600, 16.288),
        InstanceType("g6.xlarge", 1, "L4", 4, 10, 0, 250, 0.8048),
        InstanceType("g6.12xlarge", 4, "L4", 48, 40, 1, 3760, 4.6016),
        InstanceType("g6.24xlarge", 4, "L4", 96, 50, 1, 3760, 6.6752),
        InstanceType("g6.48xlarge", 8, "L4", 192, 100, 1, 7520, 13.3504),
        InstanceType("g6e.xlarge", 1, "L40S", 4, 20, 0, 250, 1.861),
        InstanceType("g6e.12xlarge", 4, "L40S", 48, 100, 1, 3800, 10.49264),
        InstanceType("g6e.24xlarge", 4, "L40S", 96, 200, 2, 3800, 15.06559),
        InstanceType("g6e.48xlarge", 8, "L40S", 192, 400, 4, 7600, 30.13118),
        InstanceType("g7.2xlarge", 1, "RTX PRO 4500", 8, 60, 0, 440, None),
        InstanceType("g7.24xlarge", 4, "RTX PRO 4500", 96, 350, 1, 3800, None),
        InstanceType("g7.48xlarge", 8, "RTX PRO 4500", 192, 700, 2, 7600, 28.51328),
        InstanceType("g7e.2xlarge", 1, "RTX PRO Server 6000", 8, 50, 0, 1900, 3.36312),
        InstanceType("g7e.24xlarge", 4, "RTX PRO Server 6000", 96, 800, 2, 7600, 16.57216),
        InstanceType("g7e.48xlarge", 8, "RTX PRO Server 6000", 192, 1600, 4, 15200, 33.14432),
    )
}


def _check_output(url: str) -> None:
    if url and not url.startswith("s3://"):
        raise ValueError("it takes s3://BUCKET/PREFIX. A file to write is named with -o")
    split_url(url or "s3://unset")


def _check_tag(text: str) -> None:
    key, equals, _ = text.partition("=")
    if not (key and equals) or key.lower().startswith(("aws:", "imagenet18:")):
        raise ValueError("write KEY=VALUE, with a key of your own")


def _check_types(text: str) -> None:
    if not all(name.strip() for name in text.split(",")):
        raise ValueError("give a type, or several such as p5.48xlarge,p4d.24xlarge")


def _check_cidr(text: str) -> None:
    if text and IPv4Network(text) and "/" not in text:
        raise ValueError(f"it has no mask; write {text}/32")


@dataclass(frozen=True)
class AwsOptions(RemoteOptions):
    profile: str | None = option(
        None, "The AWS profile whose credentials to use.", "NAME", left_out="boto3's", **_FIND
    )
    region: str | None = option(None, "The AWS region.", "NAME", left_out="the profile's", **_FIND)
    output: str | None = option(
        None,
        "The S3 prefix that holds the results.",
        "s3://...",
        left_out="on AWS, a bucket made for you",
        check=_check_output,
        **_FIND,
    )
    instance_type: str = option(
        "p3.16xlarge",
        "The type to rent, or several in order of preference.",
        "TYPE,...",
        check=_check_types,
        resets="gpus_per_machine",
        autocompletion=lambda: list(INSTANCE_TYPES),
        **SIZING,
        **_MACHINE,
    )
    spot: bool = option(
        False, "Rent cheaper machines that EC2 may take back.", **SIZING, **_MACHINE
    )
    wait: str = option(
        "0",
        "If there is no capacity, keep asking this long.",
        "DURATION",
        check=seconds_in,
        **CHANGEABLE,
    )
    on: str | None = option(
        None,
        "Use the machines that this run kept with --keep.",
        "RUN",
        on_resume=OnResume.FORGOTTEN,
    )
    zone: str | None = option(
        None, "Try only this availability zone.", "NAME", left_out="each in turn", **_MACHINE
    )
    ami: str | None = option(
        None, "Boot this machine image.", "ID", left_out="the Deep Learning AMI", **_MACHINE
    )
    disk_gb: int | None = option(
        None,
        "The size of the root disk, in GB.",
        left_out="sized for the image and the data",
        min=8,
        max=65_536,
        **_MACHINE,
    )
    capacity_reservation: str | None = option(
        None, "Use this reservation or Capacity Block.", "ID", **_MACHINE
    )
    subnet: tuple[str, ...] = option(
        (), "Put the machines in this subnet.", "ID", left_out="the default VPC's"
    )
    security_group: tuple[str, ...] = option(
        (), "Use this security group.", "ID", left_out="one made for the run"
    )
    tag: tuple[str, ...] = option(
        (), "Put this tag on all that is made.", "KEY=VALUE", check=_check_tag
    )
    instance_profile: str | None = option(
        None, "Give the machines this IAM instance profile.", "NAME", left_out="imagenet18-node"
    )
    ssh_cidr: str | None = option(
        None,
        "Admit SSH from these addresses.",
        "CIDR",
        left_out="this computer's",
        check=_check_cidr,
    )
    private_ips: bool = option(False, "Give the machines no public addresses.")
    efa: Literal["off", "one", "all"] = option("one", "How many EFA interfaces each machine gets.")
    placement_group: bool = option(True, "Put the machines in a cluster placement group.")
    # Not flags: the S3 URLs that `data prepare --on-aws` lets its node use, beyond a run's own.
    node_reads: tuple[str, ...] = ()
    node_writes: tuple[str, ...] = ()
    download_gb: float = 0  # what that node will download to its disk, if known

    @property
    def instance_types(self) -> list[str]:
        return list(dict.fromkeys(name.strip() for name in self.instance_type.split(",")))


class CapacityBlock(NamedTuple):
    starts: float
    ends: float  # when EC2 begins to terminate its instances
    seconds: float  # how much of it was left when it was looked up


class Subnet(NamedTuple):
    id: str
    zone: str


@dataclass(frozen=True)
class ResolvedAwsConfig:
    """Each field is a placeholder until a check has looked it up."""

    instance: InstanceType
    checked: bool = False
    region: str = "<REGION>"
    partition: str = "aws"
    owner: str = "<OWNER>"
    bucket: str = "imagenet18-<ACCOUNT>-<REGION>"
    bucket_exists: bool = False
    image: str = "<IMAGE>"
    root_device: str = "<ROOT_DEVICE>"
    image_gb: int = 0
    data_gb: float = 0
    first_phase_gb: float | None = None
    data_size: DataSize | None = None
    zones: frozenset[str] = frozenset()  # where the machines could be had
    vpc: str | None = None
    subnets: tuple[Subnet, ...] = (Subnet("<SUBNET>", "<ZONE>"),)
    ssh_cidr: str = "<YOUR_ADDRESS>/32"
    capacity_block: CapacityBlock | None = None
    spot_usd_per_hour: float | None = None
    priced_live: bool = False
    bucket_keys: tuple[str, ...] = ()  # ARNs of the KMS keys that encrypt the data and results


@dataclass(frozen=True)
class AwsHandle(Handle):
    grants: bool | None = None  # the run has a policy on the nodes' role; None if that is unknown
    group: str | None = None
    token: str | None = None  # of the last RunInstances
    unanswered_since: float | None = None  # that request may or may not have made a fleet
    instances: list[str] = field(default_factory=list)
    handed_over: list[str] = field(default_factory=list)  # a listing may show their old tags
    zone: str | None = None
    dry_zone: str | None = None  # where spot machines were last taken back

    @classmethod
    def of(cls, record: RunRecord) -> Self:
        return cls(**known_fields(cls, record.handle))


def save_handle(run: RunContext, required: bool = False, **changes: Any) -> None:
    run.apply(HandleChanged(AwsHandle(**vars(AwsHandle.of(run.record)) | changes)), required)
