"""The requests that make a fleet, as plain data. Nothing here calls AWS."""

import json
import math
from dataclasses import dataclass
from typing import Any

import yaml

from imagenet18 import bundle
from imagenet18.errors import UsageError
from imagenet18.formats import record
from imagenet18.plan.fleet import short_hash
from imagenet18.plan.options import Options
from imagenet18.providers.aws import site as names
from imagenet18.providers.aws.site import Site, Subnet
from imagenet18.store.s3 import split_url

Request = dict[str, Any]

_WORKING_GB = 60  # on top of the image: packages, logs and checkpoints
_FAST_DISK_MIB_PER_SECOND = 750  # the most that gp3's free IOPS allow


@dataclass(frozen=True)
class Keys:
    client_public: str
    host_public: str
    host_private: str


@dataclass(frozen=True)
class Order:
    """One attempt's fleet."""

    options: Options
    site: Site
    run: str
    run_id: str
    attempt: int
    machines: int
    data_source: str | None

    @property
    def resource_name(self) -> str:
        return resource_name(self.run_id)

    @property
    def output(self) -> str:
        return f"{runs_url(output_root(self.options, self.site), self.site.owner)}/{self.run_id}"

    @property
    def wants_placement_group(self) -> bool:
        return self.options.placement_group and self.machines > 1 and not self.site.capacity_block

    @property
    def efa_cards(self) -> int:
        wanted = {"off": 0, "one": 1, "all": self.site.instance.efa_cards}[self.options.efa]
        return min(wanted, self.site.instance.efa_cards) if self.machines > 1 else 0


def resource_name(run_id: str) -> str:
    return f"imagenet18-{run_id}"


def output_root(options: Options, site: Site) -> str:
    return (options.output or f"s3://{site.bucket}").rstrip("/")


def runs_url(output: str, owner: str) -> str:
    return f"{output.rstrip('/')}/runs/{short_hash(owner)}"


def user_tags(options: Options) -> dict[str, str]:
    tags = {}
    for text in options.tag:
        key, equals, value = text.partition("=")
        if not (key and equals) or key.lower().startswith(("aws:", "imagenet18:")):
            raise UsageError(f"--tag cannot be {text!r}", "write KEY=VALUE, with a key of your own")
        tags[key] = value
    return tags


def disk_gb(options: Options, site: Site) -> int:
    data = 0 if site.instance.store_gb else math.ceil(site.data_gb * 1.1)
    return options.disk_gb or site.image_gb + _WORKING_GB + data


def security_group(order: Order) -> Request:
    return {
        "GroupName": order.resource_name,
        "Description": "The nodes of one imagenet18 run",
        "VpcId": order.site.vpc,
        "TagSpecifications": _tagging(order, "security-group"),
    }


def group_rule(group: str) -> Request:
    """EFA needs this both ways: the default rule for outgoing traffic does not cover it."""
    rule = {"IpProtocol": "-1", "UserIdGroupPairs": [{"GroupId": group}]}
    return {"GroupId": group, "IpPermissions": [rule]}


def ssh_rule(group: str, cidr: str) -> Request:
    rule = {"IpProtocol": "tcp", "FromPort": 22, "ToPort": 22, "IpRanges": [{"CidrIp": cidr}]}
    return {"GroupId": group, "IpPermissions": [rule]}


def placement_group(order: Order) -> Request:
    return {
        "GroupName": order.resource_name,
        "Strategy": "cluster",
        "TagSpecifications": _tagging(order, "placement-group"),
    }


def run_instances(order: Order, subnet: Subnet, groups: list[str], user_data: str) -> Request:
    options, site = order.options, order.site
    disk = {"VolumeType": "gp3", "VolumeSize": disk_gb(options, site), "Encrypted": True}
    if site.data_gb and not site.instance.store_gb:
        disk["Throughput"] = _FAST_DISK_MIB_PER_SECOND
    tagged = ["instance", "volume", "network-interface"]
    if options.spot:
        tagged.append("spot-instances-request")
    request: Request = {
        # EC2 scopes a token to a zone, so each zone gets its own.
        "ClientToken": f"{order.run_id}-{order.attempt}-{subnet.id}",
        "MinCount": order.machines,
        "MaxCount": order.machines,
        "InstanceType": site.instance.name,
        "ImageId": site.image,
        "IamInstanceProfile": _profile(options),
        "InstanceInitiatedShutdownBehavior": "terminate",
        "MetadataOptions": {"HttpEndpoint": "enabled", "HttpTokens": "required"},
        "BlockDeviceMappings": [
            {"DeviceName": site.root_device, "Ebs": disk | {"DeleteOnTermination": True}}
        ],
        "NetworkInterfaces": _interfaces(order, subnet, groups),
        "TagSpecifications": _tagging(order, *tagged),
        "UserData": user_data,
    }
    if order.wants_placement_group:
        request["Placement"] = {"GroupName": order.resource_name}
    if options.spot:
        once = {"SpotInstanceType": "one-time", "InstanceInterruptionBehavior": "terminate"}
        request["InstanceMarketOptions"] = {"MarketType": "spot", "SpotOptions": once}
    if site.capacity_block:
        request["InstanceMarketOptions"] = {"MarketType": "capacity-block"}
    if options.capacity_reservation:
        target = {"CapacityReservationId": options.capacity_reservation}
        request["CapacityReservationSpecification"] = {"CapacityReservationTarget": target}
    return request


def user_data(keys: Keys, deadline: object) -> str:
    boot, guard = ((bundle.ROOT / "setup_scripts" / n).read_text() for n in ("boot.sh", "guard.sh"))
    arguments = [str(deadline), str(names.JOBLESS_SECONDS), names.LEASE_FILE, guard]
    config = {
        "bootcmd": [["sh", "-c", boot, "boot.sh", *arguments]],
        "users": [
            {
                "name": names.LOGIN,
                "shell": "/bin/bash",
                "sudo": "ALL=(ALL) NOPASSWD:ALL",
                "ssh_authorized_keys": [keys.client_public],
            }
        ],
        "ssh_pwauth": False,
        "ssh_keys": {"ed25519_private": keys.host_private, "ed25519_public": keys.host_public},
    }
    return "#cloud-config\n" + yaml.safe_dump(config, sort_keys=False)


def node_policy(order: Order) -> Request:
    """What this run adds to the nodes' role: write its own results, and read its data."""
    partition = order.site.partition

    def allow(actions: list[str], url: str, tail: str) -> list[Request]:
        bucket, prefix = split_url(url)
        pattern = prefix and prefix[:-1] + tail
        return [
            {"Action": actions, "Resource": f"arn:{partition}:s3:::{bucket}/{pattern}*"},
            {
                "Action": ["s3:ListBucket"],
                "Resource": f"arn:{partition}:s3:::{bucket}",
                "Condition": {"StringLike": {"s3:prefix": f"{pattern}*"}},
            },
        ]

    statements = allow(
        ["s3:GetObject", "s3:PutObject", "s3:AbortMultipartUpload"], order.output, "/"
    )
    # The record tells the user's computer what to run, so no node may write it.
    bucket, prefix = split_url(order.output)
    own_record = f"arn:{partition}:s3:::{bucket}/{prefix}{record.FILE}"
    statements.append({"Effect": "Deny", "Action": ["s3:PutObject"], "Resource": own_record})
    if order.data_source and order.data_source.startswith("s3://"):
        # Resized copies stand beside class folders, as PREFIX-sz/160.
        for tail in ("/", "-sz/"):
            statements += allow(["s3:GetObject"], order.data_source, tail)
    document = {"Version": "2012-10-17", "Statement": [{"Effect": "Allow"} | s for s in statements]}
    return {
        "RoleName": names.NODE_ROLE,
        "PolicyName": order.resource_name,
        "PolicyDocument": json.dumps(document, separators=(",", ":")),
    }


def _profile(options: Options) -> Request:
    profile = options.instance_profile or names.NODE_ROLE
    return {"Arn" if profile.startswith("arn:") else "Name": profile}


def _interfaces(order: Order, subnet: Subnet, groups: list[str]) -> list[Request]:
    common = {"SubnetId": subnet.id, "Groups": groups, "DeleteOnTermination": True}
    primary = common | {"DeviceIndex": 0}
    if order.efa_cards <= 1:  # only a lone interface can be given a public address
        kind = "efa" if order.efa_cards else "interface"
        public = not order.options.private_ips
        return [primary | {"InterfaceType": kind, "AssociatePublicIpAddress": public}]
    return [primary | {"NetworkCardIndex": 0, "InterfaceType": "interface"}] + [
        common
        | {"NetworkCardIndex": card, "DeviceIndex": int(card == 0), "InterfaceType": "efa-only"}
        for card in range(order.efa_cards)
    ]


def _tagging(order: Order, *kinds: str) -> list[Request]:
    ours = {
        names.ID_TAG: order.run_id,
        names.RUN_TAG: order.run,
        names.OWNER_TAG: order.site.owner,
        names.ATTEMPT_TAG: str(order.attempt),
        names.OUTPUT_TAG: order.output,
    }
    tags = {"Name": order.run} | user_tags(order.options) | ours
    listed = [{"Key": key, "Value": value} for key, value in tags.items()]
    return [{"ResourceType": kind, "Tags": listed} for kind in kinds]
