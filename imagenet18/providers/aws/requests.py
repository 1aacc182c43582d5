"""Builds the requests that make a fleet, as plain data. Nothing here calls AWS."""

import math
from dataclasses import dataclass
from typing import Any

import yaml

from imagenet18 import bundle
from imagenet18.plan.fleet import short_hash
from imagenet18.plan.plan import Plan
from imagenet18.providers.aws import config
from imagenet18.providers.aws.config import AwsOptions, ResolvedAwsConfig, Subnet

Request = dict[str, Any]

_WORKING_GB = 60  # on top of the image: packages, logs and checkpoints
_FAST_DISK_MIB_PER_SECOND = 750  # the most that gp3's free IOPS allow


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
    def wants_placement_group(self) -> bool:
        return (
            self.options.placement_group and self.machines > 1 and not self.resolved.capacity_block
        )

    @property
    def efa_cards(self) -> int:
        wanted = {"off": 0, "one": 1, "all": self.resolved.instance.efa_cards}[self.options.efa]
        return min(wanted, self.resolved.instance.efa_cards) if self.machines > 1 else 0


def resource_name(run_id: str) -> str:
    return f"imagenet18-{run_id}"


def output_root(options: AwsOptions, resolved: ResolvedAwsConfig) -> str:
    return (options.output or f"s3://{resolved.bucket}").rstrip("/")


def runs_url(output: str, owner: str) -> str:
    return f"{output.rstrip('/')}/runs/{short_hash(owner)}"


def disk_gb(options: AwsOptions, resolved: ResolvedAwsConfig) -> int:
    data = 0 if resolved.instance.store_gb else math.ceil(resolved.data_gb * 1.1)
    return options.disk_gb or resolved.image_gb + _WORKING_GB + data


def security_group(fleet: FleetRequest) -> Request:
    return {
        "GroupName": fleet.resource_name,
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


def placement_group(fleet: FleetRequest) -> Request:
    return {
        "GroupName": fleet.resource_name,
        "Strategy": "cluster",
        "TagSpecifications": _tagging(fleet, "placement-group"),
    }


def run_instances(
    fleet: FleetRequest, subnet: Subnet, groups: list[str], user_data: str
) -> Request:
    options, resolved = fleet.options, fleet.resolved
    disk = {"VolumeType": "gp3", "VolumeSize": disk_gb(options, resolved), "Encrypted": True}
    if resolved.data_gb and not resolved.instance.store_gb:
        disk["Throughput"] = _FAST_DISK_MIB_PER_SECOND
    tagged = ["instance", "volume", "network-interface"]
    if options.spot:
        tagged.append("spot-instances-request")
    request: Request = {
        # EC2 scopes a token to a zone, so each zone gets its own.
        "ClientToken": f"{fleet.run_id}-{fleet.plan.attempt}-{subnet.id}",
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
    if fleet.wants_placement_group:
        request["Placement"] = {"GroupName": fleet.resource_name}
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
    if fleet.efa_cards <= 1:  # only a lone interface can be given a public address
        kind = "efa" if fleet.efa_cards else "interface"
        public = not fleet.options.private_ips
        return [primary | {"InterfaceType": kind, "AssociatePublicIpAddress": public}]
    return [primary | {"NetworkCardIndex": 0, "InterfaceType": "interface"}] + [
        common
        | {"NetworkCardIndex": card, "DeviceIndex": int(card == 0), "InterfaceType": "efa-only"}
        for card in range(fleet.efa_cards)
    ]


def _tagging(fleet: FleetRequest, *kinds: str) -> list[Request]:
    ours = {
        config.ID_TAG: fleet.run_id,
        config.RUN_TAG: fleet.plan.run,
        config.OWNER_TAG: fleet.resolved.owner,
        config.ATTEMPT_TAG: str(fleet.plan.attempt),
        config.OUTPUT_TAG: fleet.output,
    }
    tags = {"Name": fleet.plan.run} | dict(text.split("=", 1) for text in fleet.options.tag) | ours
    listed = [{"Key": key, "Value": value} for key, value in tags.items()]
    return [{"ResourceType": kind, "Tags": listed} for kind in kinds]
