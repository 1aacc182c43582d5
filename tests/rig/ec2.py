"""EC2 where moto differs from it: tokens, groups, limits, late visibility, and real machines.

Each method named for an operation answers it, or raises Refusal. The rest go straight to moto.
"""

import base64
import json
import random
import threading
import time
from dataclasses import dataclass, field

import yaml

from tests.rig.refusal import Refusal
from tests.rig.sandbox import Sandbox, free_port

IMAGE = "ami-0d1ee9a1d1ee9a1d1"
REGIONS = ("us-east-1", "us-west-2")
PAGE = 3
_CATALOGUE = {}


@dataclass
class Instance:
    id: str
    region: str
    request: dict
    number: int
    state: str = "unlisted"  # then pending, running, shutting-down, terminated
    reason: str = "Client.UserInitiatedShutdown"
    sandbox: Sandbox | None = None
    created: float = field(default_factory=time.time)
    powered_off: float | None = None
    ended: float | None = None  # when it began to shut down, which is when billing stops

    @property
    def alive(self):
        return self.state not in ("shutting-down", "terminated")


class StrictEc2:
    def __init__(self, cloud):
        self.cloud = cloud
        self.lock = threading.RLock()
        self.port, self._network = (
            free_port(),
            f"127.{random.randrange(16, 250)}.{random.randrange(250)}",
        )
        self.instances, self.tokens, self.placement_groups = {}, {}, {}
        self.boots, self.disk_bytes = True, None
        self.dry_zones, self.doomed_zones, self.reservations = set(), set(), {}
        self.has_capacity = lambda instance_type, zone: zone not in self.dry_zones
        self.asked = []  # the type and zone of each new request that was valid
        self.instance_limit = None  # a quota, which counts those that are shutting down
        self.initialization_rate_limit = 5000
        self.boot_seconds = lambda instance: 0
        self.poweroff_seconds = self.termination_seconds = 0
        self.passes_status_checks = True
        self.most_at_once = 0
        self.image = _without_first_import  # adds files to an instance's folder before it boots
        self._new_groups, self._knows_profile = set(), False

    def alive(self):
        return [instance for instance in self.instances.values() if instance.alive]

    def address(self, instance):
        return f"{self._network}.{instance.number + 1}"

    def end(self, instance, reason="Client.UserInitiatedShutdown"):
        with self.lock:
            if instance.alive:
                instance.state, instance.reason = "shutting-down", reason
                instance.ended = time.time()
                if instance.sandbox:
                    instance.sandbox.kill()
                self._moto(instance.region).terminate_instances(InstanceIds=[instance.id])

    def tick(self):
        """Boots and powers off. Always from one thread, whose end would take the sandboxes too."""
        with self.lock:
            for instance in self.alive():
                now = time.time()
                is_due = now >= instance.created + self.boot_seconds(instance)
                if self.boots and is_due and not instance.sandbox:
                    instance.sandbox = self._boot(instance)
                if instance.sandbox and instance.sandbox.powered_off:
                    assert instance.request["InstanceInitiatedShutdownBehavior"] == "terminate"
                    instance.powered_off = instance.powered_off or now
                    if now >= instance.powered_off + self.poweroff_seconds:
                        self.end(instance, "Client.InstanceInitiatedShutdown")

    def RunInstances(self, region, request):
        zone = self._validate(region, request)
        if request.get("DryRun"):
            raise Refusal("DryRunOperation", status=412)
        token = (request["ClientToken"], zone)
        if token in self.tokens:
            if self.tokens[token][0] != request:
                raise Refusal("IdempotentParameterMismatch")
            return self.tokens[token][1]
        self._check_dependencies(region, request)
        self.asked.append((request["InstanceType"], zone))
        self._check_placement(region, zone, request)
        self._check_limits(request)
        if not self.has_capacity(request["InstanceType"], zone):
            raise Refusal("InsufficientInstanceCapacity", f"nothing left in {zone}", 500)

        made = self._make_instances(region, request)
        for instance in made if zone in self.doomed_zones else []:
            self.end(instance, "Server.InsufficientInstanceCapacity")
        self.tokens[token] = (request, {"Instances": [{"InstanceId": each.id} for each in made]})
        return self.tokens[token][1]

    def add_running(self, region, request):
        """Adds the instances of a request that was granted earlier, and returns their ids."""
        with self.lock:
            made = self._make_instances(region, request)
            for instance in made:
                instance.state = "running"
        return [instance.id for instance in made]

    def _make_instances(self, region, request):
        first = request["NetworkInterfaces"][0]
        kept = ("ImageId", "InstanceType", "MinCount", "MaxCount")
        made = self._moto(region).run_instances(
            **{key: request[key] for key in kept},
            SubnetId=first["SubnetId"],
            SecurityGroupIds=first["Groups"],
            TagSpecifications=[
                t for t in request["TagSpecifications"] if t["ResourceType"] == "instance"
            ],
        )
        ids = [each["InstanceId"] for each in made["Instances"]]
        for name in ids:
            self.instances[name] = Instance(name, region, request, len(self.instances))
        self.most_at_once = max(self.most_at_once, len(self.alive()))
        return [self.instances[name] for name in ids]

    def DescribeInstances(self, region, request):
        """Each full listing moves time on: a new instance is absent, then bare, then running."""
        if "InstanceIds" in request and "MaxResults" in request:
            raise Refusal("InvalidParameterCombination")
        filters = {each["Name"]: each["Values"] for each in request.get("Filters", [])}
        states = filters.pop("instance-state-name", None)
        found = self._moto(region).describe_instances(
            Filters=[{"Name": k, "Values": v} for k, v in filters.items()]
        )
        listed = [
            self._overlay(each) for group in found["Reservations"] for each in group["Instances"]
        ]
        listed = [
            each for each in listed if each["State"]["Name"] in (states or [each["State"]["Name"]])
        ]
        listed = [each for each in reversed(listed) if each["State"]["Name"] != "unlisted"]
        start = int(request.get("NextToken", 0))
        page = {"Reservations": [{"Instances": listed[start : start + PAGE]}]}
        if start + PAGE < len(listed):
            return page | {"NextToken": str(start + PAGE)}
        later = {"unlisted": "pending", "pending": "running", "shutting-down": "terminated"}
        for instance in self.instances.values():
            is_slow = instance.ended and time.time() < instance.ended + self.termination_seconds
            if instance.region == region and not is_slow:
                instance.state = later.get(instance.state, instance.state)
        return page

    def TerminateInstances(self, region, request):
        chosen = [self.instances.get(name) for name in request.get("InstanceIds", [])]
        if not chosen:
            raise Refusal("InvalidParameterCombination")
        if any(not instance or instance.state == "unlisted" for instance in chosen):
            raise Refusal("InvalidInstanceID.NotFound")
        for instance in chosen:
            self.end(instance)
        return {}

    def DescribeInstanceStatus(self, region, request):
        if len(request["InstanceIds"]) > 100:
            raise Refusal("InvalidParameterValue")
        status = {"Status": "ok" if self.passes_status_checks else "initializing"}
        return {
            "InstanceStatuses": [
                {"InstanceId": name, "InstanceStatus": status, "SystemStatus": status}
                for name in request["InstanceIds"]
                if self.instances[name].state == "running"
            ]
        }

    def GetConsoleOutput(self, region, request):
        """Without `Latest`, EC2 has no output until some minutes after the boot."""
        name = request["InstanceId"]
        text = f"[    0.000000] Linux on {name}\n" if request.get("Latest") else ""
        return {"InstanceId": name, "Output": base64.b64encode(text.encode()).decode()}

    def CreateTags(self, region, request):
        if request.get("DryRun"):
            raise Refusal("DryRunOperation", status=412)
        groups = {group["GroupId"]: group for group in self.placement_groups.values()}
        for name in groups.keys() & set(request["Resources"]):
            groups[name]["Tags"] = request["Tags"]
        others = [name for name in request["Resources"] if name not in groups]
        return self._moto(region).create_tags(Resources=others, Tags=request["Tags"])

    def DescribeInstanceTopology(self, region, request):
        """Odd and even instances hang from different switches."""
        paths = {
            name: ["top", f"switch-{self.instances[name].number % 2}"]
            for name in request["InstanceIds"]
        }
        return {
            "Instances": [
                {"InstanceId": name, "NetworkNodes": path} for name, path in paths.items()
            ]
        }

    def CreatePlacementGroup(self, region, request):
        if (region, request["GroupName"]) in self.placement_groups:
            raise Refusal("InvalidPlacementGroup.Duplicate")
        self.placement_groups[region, request["GroupName"]] = {
            "GroupName": request["GroupName"],
            "GroupId": f"pg-{random.randrange(16**17):017x}",
            "Tags": request["TagSpecifications"][0]["Tags"],
        }
        return {}

    def DescribePlacementGroups(self, region, request):
        wanted = [
            {"Key": f["Name"].removeprefix("tag:"), "Value": f["Values"][0]}
            for f in request["Filters"]
        ]
        return {
            "PlacementGroups": [
                group
                for (where, _), group in self.placement_groups.items()
                if where == region and all(tag in group["Tags"] for tag in wanted)
            ]
        }

    def DeletePlacementGroup(self, region, request):
        if self._users_of(request["GroupName"]):
            raise Refusal("InvalidPlacementGroup.InUse")
        if self.placement_groups.pop((region, request["GroupName"]), None) is None:
            raise Refusal("InvalidPlacementGroup.Unknown")
        return {}

    def CreateSecurityGroup(self, region, request):
        made = self._moto(region).create_security_group(**request)
        self._new_groups.add(made["GroupId"])
        return made

    def AuthorizeSecurityGroupIngress(self, region, request):
        if request["GroupId"] in self._new_groups:
            self._new_groups.remove(request["GroupId"])
            raise Refusal("InvalidGroup.NotFound")
        return self._moto(region).authorize_security_group_ingress(**request)

    def DeleteSecurityGroup(self, region, request):
        if self._users_of(request["GroupId"]):
            raise Refusal("DependencyViolation")
        return self._moto(region).delete_security_group(**request)

    def DescribeImages(self, region, request):
        if request["ImageIds"] != [IMAGE]:
            raise Refusal("InvalidAMIID.NotFound")
        disk = {"DeviceName": "/dev/xvdq", "Ebs": {"VolumeSize": 45}}
        image = {"ImageId": IMAGE, "Name": "Deep Learning", "State": "available"}
        return {"Images": [image | {"RootDeviceName": "/dev/xvdq", "BlockDeviceMappings": [disk]}]}

    def DescribeInstanceTypeOfferings(self, region, request):
        return self._from_the_catalogue("describe_instance_type_offerings", region, request)

    def DescribeInstanceTypes(self, region, request):
        return self._from_the_catalogue("describe_instance_types", region, request)

    def DescribeRegions(self, region, request):
        return {"Regions": [{"RegionName": name} for name in REGIONS]}

    def DescribeCapacityReservations(self, region, request):
        if request["CapacityReservationIds"][0] not in self.reservations:
            raise Refusal("InvalidCapacityReservationId.NotFound")
        return {"CapacityReservations": [self._reservation(request["CapacityReservationIds"][0])]}

    def _reservation(self, name):
        """A slot is taken until its instance has terminated, and a future block shows none."""
        found = dict(self.reservations[name])
        found["AvailableInstanceCount"] -= len(self._users_of(name))
        if found["State"] == "scheduled":
            count = str(found["AvailableInstanceCount"])
            tag = {"Key": "aws:ec2capacityreservation:incrementalRequestedQuantity", "Value": count}
            found |= {"AvailableInstanceCount": 0, "Tags": [tag]}
        return found

    def _moto(self, region):
        return self.cloud.moto("ec2", region)

    def _from_the_catalogue(self, operation, region, request):
        """It is the same for every account, and moto is slow to read it."""
        key = operation, region, json.dumps(request, sort_keys=True)
        if key not in _CATALOGUE:
            _CATALOGUE[key] = getattr(self._moto(region), operation)(**request)
        return _CATALOGUE[key]

    def _users_of(self, name):
        users = [i for i in self.instances.values() if i.state != "terminated"]
        return [instance for instance in users if f'"{name}"' in json.dumps(instance.request)]

    def _check_placement(self, region, zone, request):
        """A group keeps the zone of its first request. Whether a refused one counts is unknown."""
        if placement := request.get("Placement"):
            group = self.placement_groups[region, placement["GroupName"]]
            if group.setdefault("zone", zone) != zone:
                raise Refusal("InvalidPlacementGroup.InUse", "in use in another availability zone")
        if name := _reservation_of(request):
            reservation = self._reservation(name)
            if placement and "PlacementGroupArn" in reservation:
                raise Refusal("InvalidParameterValue", "the reservation's attributes do not match")
            if reservation["AvailableInstanceCount"] < request["MinCount"]:
                raise Refusal("ReservationCapacityExceeded")

    def _check_limits(self, request):
        counted = sum(instance.state != "terminated" for instance in self.instances.values())
        if self.instance_limit and counted + request["MinCount"] > self.instance_limit:
            raise Refusal("VcpuLimitExceeded")
        rate = request["BlockDeviceMappings"][0]["Ebs"].get("VolumeInitializationRate", 0)
        if rate * request["MinCount"] > self.initialization_rate_limit:
            message = "over the quota for the cumulative volume initialization rate"
            raise Refusal("ResourceLimitExceeded", message)

    def _validate(self, region, request):
        interfaces, market = request["NetworkInterfaces"], request.get("InstanceMarketOptions", {})
        subnet = self._moto(region).describe_subnets(SubnetIds=[interfaces[0]["SubnetId"]])
        zone = subnet["Subnets"][0]["AvailabilityZone"]
        disk = request["BlockDeviceMappings"][0]
        mistakes = {
            "counts": request["MinCount"] != request["MaxCount"],
            "token": len(request.get("ClientToken", "")) > 64,
            "user-data": len(base64.b64decode(request.get("UserData", ""))) > 16 * 1024,
            "groups beside interfaces": "SecurityGroupIds" in request or "SubnetId" in request,
            "public address": len(interfaces) > 1
            and any("AssociatePublicIpAddress" in i for i in interfaces),
            "primary interface": interfaces[0]["InterfaceType"] == "efa-only",
            "EFA on card 0": request["InstanceType"].startswith("p6-b300")
            and any(
                i["InterfaceType"] != "interface" and not i.get("NetworkCardIndex")
                for i in interfaces
            ),
            "initialization rate": not 100
            <= disk["Ebs"].get("VolumeInitializationRate", 100)
            <= 300,
            "block in a group": market.get("MarketType") == "capacity-block"
            and "Placement" in request,
            "root disk": disk["DeviceName"] != "/dev/xvdq" or disk["Ebs"]["VolumeSize"] < 45,
        }
        if wrong := [name for name, is_wrong in mistakes.items() if is_wrong]:
            raise Refusal("InvalidParameterCombination", ", ".join(wrong))
        self.DescribeImages(region, {"ImageIds": [request["ImageId"]]})
        of_the_type = {"Name": "instance-type", "Values": [request["InstanceType"]]}
        asked = {"LocationType": "availability-zone", "Filters": [of_the_type]}
        offers = self.DescribeInstanceTypeOfferings(region, asked)
        if zone not in [offer["Location"] for offer in offers["InstanceTypeOfferings"]]:
            raise Refusal("Unsupported")
        return zone

    def _check_dependencies(self, region, request):
        if (
            "Placement" in request
            and (region, request["Placement"]["GroupName"]) not in self.placement_groups
        ):
            raise Refusal("InvalidPlacementGroup.Unknown")
        name = request["IamInstanceProfile"]["Name"]
        if not self.cloud.role_of(name) or (name == "imagenet18-node" and not self._knows_profile):
            self._knows_profile = True
            raise Refusal("InvalidParameterValue", "Invalid IAM Instance Profile name")

    def _overlay(self, described):
        """moto's addresses belong to strangers, so none of them gets through."""
        instance = self.instances[described["InstanceId"]]
        kept = {
            key: described[key]
            for key in ("InstanceId", "InstanceType", "AmiLaunchIndex", "LaunchTime")
        }
        found = kept | {"Tags": described.get("Tags", []), "State": {"Name": instance.state}}
        found |= {
            "ClientToken": instance.request["ClientToken"],
            "CpuOptions": {"CoreCount": 2, "ThreadsPerCore": 2},
        }
        if name := _reservation_of(instance.request):
            found["CapacityReservationId"] = name
        if not instance.alive:
            found["StateReason"] = {"Code": instance.reason, "Message": instance.reason}
        if instance.state == "running":
            found["PrivateIpAddress"] = self.address(instance)
            if instance.request["NetworkInterfaces"][0].get("AssociatePublicIpAddress"):
                found["PublicIpAddress"] = self.address(instance)
        return found

    def _boot(self, instance):
        config = yaml.safe_load(base64.b64decode(instance.request["UserData"]))
        self.image(self.cloud.folder / instance.id)
        return Sandbox(
            self.cloud.folder / instance.id,
            self.address(instance),
            self.port,
            [config["ssh_keys"]["ed25519_private"]],
            config["users"][0]["ssh_authorized_keys"],
            boot=config["bootcmd"],
            env=self.cloud.node_env(instance),
            show=self.cloud.show,
            disk_bytes=self.disk_bytes,
        )


def _without_first_import(folder):
    """Skips the import of torch that a node runs under `nice`, since no disk here is cold."""
    (shim := folder / "opt/shims/nice").parent.mkdir(parents=True)
    shim.write_text("#!/bin/sh\n")
    shim.chmod(0o755)


def _reservation_of(request):
    target = request.get("CapacityReservationSpecification", {}).get(
        "CapacityReservationTarget", {}
    )
    return target.get("CapacityReservationId")
