"""Builds the requests that make a fleet, as plain data. Nothing here calls AWS."""

import math
from dataclasses import dataclass
from typing import Any

import yaml

from imagenet18 import bundle
from imagenet18.plan.fleet import short_hash
from imagenet18.plan.plan import Plan
from imagenet18.providers.aws import config
from imagenet18.providers.aws.config import AwsOptions, InstanceType, ResolvedAwsConfig, Subnet

Request = dict[str, Any]

_WORKING_GB = 60  # on top of the image: packages, logs and checkpoints
_FAST_DISK_MIB_PER_SECOND = 750  # the most that gp3's free IOPS allow
# EBS initializes a root volume at a rate in this range, in MiB/s, within a total for the region.
_SLOWEST_RATE, _FASTEST_RATE, _TOTAL_RATE = 100, 300, 5000
_RATE_PAYS_FROM_USD_PER_HOUR = 3  # below this, its fee is more than a few minutes of the machine
_NO_EFA_ON_FIRST_CARD = ("p6-b300.48xlarge",)


@dataclass(frozen=True)
class Keys:
    client_public: str
    host_public: str
    host_private: str


@dataclass(frozen=True)
class FleetRequest:
    """One attempt's fleet."""

    plan: Plan
    options: AwsOptions
    resolved: ResolvedAwsConfig
    run_id: str
    provisions_rate: bool = True  # False once EC2 has refused the initialization rate

    @property
    def machines(self) -> int:
        return self.plan.fleet.machines

    @property
    def resource_name(self) -> str:
        return resource_name(self.run_id)

    @property
    def output(self) -> str:
        root = output_root(self.options, self.resolved)
        return f"{runs_url(root, self.resolved.owner)}/{self.run_id}"

    @property
    def security_group_name(self) -> str:
        """An earlier attempt's group may be in use, or belong to the run that took its machines."""
        return f"{self.resource_name}-{self.plan.attempt}"

    def placement_group_name(self, subnet: Subnet) -> str | None:
        """A group is bound to a zone, and a reservation may be bound to a group of its own."""
        wanted = self.options.placement_group and not self.options.capacity_reservation
        return f"{self.security_group_name}-{subnet.zone}" if wanted and self.machines > 1 else None

    @property
    def efa_cards(self) -> range:
        return efa_cards(self.options, self.resolved.instance, self.machines)

    @property
    def initialization_rate(self) -> int | None:
        rate = initialization_rate(self.resolved.instance, self.machines)
        return rate if self.provisions_rate else None


def efa_cards(options: AwsOptions, instance: InstanceType, machines: int) -> range:
    """Returns the network cards that get an EFA interface."""
    first = int(instance.name in _NO_EFA_ON_FIRST_CARD)
    if machines == 1 or (first and not options.private_ips):  # that would be a second interface
        return range(0)
    wanted = {"off": 0, "one": 1, "all": instance.efa_cards}[options.efa]
    return range(first, first + min(wanted, instance.efa_cards))


def initialization_rate(instance: InstanceType, machines: int) -> int | None:
    """Returns how fast EBS is asked to load the image, which it otherwise does block by block."""
    rate = min(_FASTEST_RATE, _TOTAL_RATE // machines)
    pays = (instance.usd_per_hour or math.inf) >= _RATE_PAYS_FROM_USD_PER_HOUR
    return rate if pays and rate >= _SLOWEST_RATE else None


def resource_name(run_id: str) -> str:
    return f"imagenet18-{run_id}"


def output_root(options: AwsOptions, resolved: ResolvedAwsConfig) -> str:
    return (options.output or f"s3://{resolved.bucket}").rstrip("/")


def runs_url(output: str, owner: str) -> str:
    return f"{output.rstrip('/')}/runs/{short_hash(owner)}"


def compiled_url(options: AwsOptions, resolved: ResolvedAwsConfig) -> str:
    return f"{output_root(options, resolved)}/{config.COMPILED_PREFIX}/{short_hash(resolved.owner)}"


def disk_gb(options: AwsOptions, resolved: ResolvedAwsConfig) -> int:
    data = 0 if resolved.instance.store_gb else math.ceil(resolved.data_gb * 1.1)
    return options.disk_gb or resolved.image_gb + _WORKING_GB + data


def security_group(fleet: FleetRequest) -> Request:
    return {
        "GroupName": fleet.security_group_name,
        "Description": "The nodes of one imagenet18 run",
        "VpcId": fleet.resolved.vpc or "<VPC>",
        "TagSpecifications": _tagging(fleet, "security-group"),
    }


def group_rule(group: str) -> Request:
    """Allows all traffic within the group. EFA needs it as an outgoing rule too."""
    rule = {"IpProtocol": "-1", "UserIdGroupPairs": [{"GroupId": group}]}
    return {"GroupId": group, "IpPermissions": [rule]}


def ssh_rule(group: str, cidr: str) -> Request:
    rule = {"IpProtocol": "tcp", "FromPort": 22, "ToPort": 22, "IpRanges": [{"CidrIp": cidr}]}
    return {"GroupId": group, "IpPermissions": [rule]}


def placement_group(fleet: FleetRequest, name: str) -> Request:
    return {
        "GroupName": name,
        "Strategy": "cluster",
        "TagSpecifications": _tagging(fleet, "placement-group"),
    }


def run_instances(
    fleet: FleetRequest, subnet: Subnet, groups: list[str], user_data: str, number: int = 1
) -> Request:
    """`number` counts the attempt's requests."""
    options, resolved = fleet.options, fleet.resolved
    disk = {"VolumeType": "gp3", "VolumeSize": disk_gb(options, resolved), "Encrypted": True}
    if resolved.data_gb and not resolved.instance.store_gb:
        disk["Throughput"] = _FAST_DISK_MIB_PER_SECOND
    if rate := fleet.initialization_rate:
        disk["VolumeInitializationRate"] = rate
    tagged = ["instance", "volume", "network-interface"]
    if options.spot:
        tagged.append("spot-instances-request")
    request: Request = {
        "ClientToken": f"{fleet.run_id}-{fleet.plan.attempt}-{number}",
        "MinCount": fleet.machines,
        "MaxCount": fleet.machines,
        "InstanceType": resolved.instance.name,
        "ImageId": resolved.image,
        "IamInstanceProfile": _profile(options),
        "InstanceInitiatedShutdownBehavior": "terminate",
        "MetadataOptions": {"HttpEndpoint": "enabled", "HttpTokens": "required"},
        "BlockDeviceMappings": [
            {"DeviceName": resolved.root_device, "Ebs": disk | {"DeleteOnTermination": True}}
        ],
        "NetworkInterfaces": _interfaces(fleet, subnet, groups),
        "TagSpecifications": _tagging(fleet, *tagged),
        "UserData": user_data,
    }
    if group := fleet.placement_group_name(subnet):
        request["Placement"] = {"GroupName": group}
    if options.spot:
        once = {"SpotInstanceType": "one-time", "InstanceInterruptionBehavior": "terminate"}
        request["InstanceMarketOptions"] = {"MarketType": "spot", "SpotOptions": once}
    if resolved.capacity_block:
        request["InstanceMarketOptions"] = {"MarketType": "capacity-block"}
    if options.capacity_reservation:
        target = {"CapacityReservationId": options.capacity_reservation}
        request["CapacityReservationSpecification"] = {"CapacityReservationTarget": target}
    return request


def user_data(keys: Keys, deadline: object) -> str:
    boot, guard = ((bundle.ROOT / "setup_scripts" / n).read_text() for n in ("boot.sh", "guard.sh"))
    arguments = [str(deadline), str(config.JOBLESS_SECONDS), config.LEASE_FILE, guard]
    cloud_config = {
        "bootcmd": [["sh", "-c", boot, "boot.sh", *arguments]],
        "users": [
            {
                "name": config.LOGIN,
                "shell": "/bin/bash",
                "sudo": "ALL=(ALL) NOPASSWD:ALL",
                "ssh_authorized_keys": [keys.client_public],
            }
        ],
        "ssh_pwauth": False,
        "ssh_keys": {"ed25519_private": keys.host_private, "ed25519_public": keys.host_public},
    }
    return "#cloud-config\n" + yaml.safe_dump(cloud_config, sort_keys=False)


def _profile(options: AwsOptions) -> Request:
    profile = options.instance_profile or config.NODE_ROLE
    return {"Arn" if profile.startswith("arn:") else "Name": profile}


def _interfaces(fleet: FleetRequest, subnet: Subnet, groups: list[str]) -> list[Request]:
    common = {"SubnetId": subnet.id, "Groups": groups, "DeleteOnTermination": True}
    primary = common | {"DeviceIndex": 0}
    if not any(fleet.efa_cards):  # only a lone interface, on card 0, can have a public address
        kind = "efa" if fleet.efa_cards else "interface"
        public = not fleet.options.private_ips
        return [primary | {"InterfaceType": kind, "AssociatePublicIpAddress": public}]
    return [primary | {"NetworkCardIndex": 0, "InterfaceType": "interface"}] + [
        common
        | {"NetworkCardIndex": card, "DeviceIndex": int(card == 0), "InterfaceType": "efa-only"}
        for card in fleet.efa_cards
    ]


def tags(fleet: FleetRequest) -> list[Request]:
    ours = {
        config.ID_TAG: fleet.run_id,
        config.RUN_TAG: fleet.plan.run,
        config.OWNER_TAG: fleet.resolved.owner,
        config.ATTEMPT_TAG: str(fleet.plan.attempt),
        config.OUTPUT_TAG: fleet.output,
    }
    theirs = dict(text.split("=", 1) for text in fleet.options.tag)
    return [{"Key": k, "Value": v} for k, v in ({"Name": fleet.plan.run} | theirs | ours).items()]


def _tagging(fleet: FleetRequest, *kinds: str) -> list[Request]:
    return [{"ResourceType": kind, "Tags": tags(fleet)} for kind in kinds]
