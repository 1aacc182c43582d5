"""Where a fleet will stand. Each field is a placeholder until the checks have found it out."""

from dataclasses import dataclass, field

from imagenet18.plan.instances import InstanceType

LOGIN = "imagenet18"  # made at boot, so that any image will do
PYTHON = "/opt/pytorch/bin/python"
SCRATCH = "/opt/imagenet18"
LEASE_FILE = "/var/lib/imagenet18/lease"
NODE_ROLE = "imagenet18-node"  # the role's name, and its instance profile's
JOBLESS_SECONDS = 19 * 60

IMAGE_PARAMETER = (
    "/aws/service/deeplearning/ami/x86_64/oss-nvidia-driver-gpu-pytorch-2.14-ubuntu-26.04"
    "/latest/ami-id"
)

ID_TAG, RUN_TAG, OWNER_TAG = "imagenet18:id", "imagenet18:run", "imagenet18:owner"
ATTEMPT_TAG, OUTPUT_TAG = "imagenet18:attempt", "imagenet18:output"


@dataclass(frozen=True)
class Subnet:
    id: str
    zone: str


@dataclass
class Site:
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
    train_images: int | None = None
    vpc: str = "<VPC>"
    subnets: list[Subnet] = field(default_factory=lambda: [Subnet("<SUBNET>", "<ZONE>")])
    ssh_cidr: str = "<YOUR_ADDRESS>/32"
    capacity_block: bool = False
    spot_usd_per_hour: float | None = None
    priced_live: bool = False
