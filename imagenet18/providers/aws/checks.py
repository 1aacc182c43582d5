"""Everything that can be known to go wrong before money is spent. Each check fills in the site."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from imagenet18.errors import Error
from imagenet18.formats import pack
from imagenet18.plan.fleet import Finding
from imagenet18.plan.instances import INSTANCE_TYPES, NEAREST_8_GPU_TYPE, RETIRED, InstanceType
from imagenet18.plan.plan import Plan
from imagenet18.providers.aws import access, prices, requests
from imagenet18.providers.aws.account import DENIED, Account, AwsError, tags_of
from imagenet18.providers.aws.requests import Order
from imagenet18.providers.aws.site import ID_TAG, IMAGE_PARAMETER, NODE_ROLE, Site, Subnet
from imagenet18.store.s3 import split_url

# By the first letter of the type: the on-demand quota's code, and the spot quota's.
_QUOTAS = {"p": ("L-417A185B", "L-7212CCBC"), "g": ("L-DB2E81BA", "L-3819A6DF")}
_CROSS_REGION_USD_PER_GB = 0.02


class _Doubt(Error):
    """Worth saying, and no reason to refuse."""


class _NotOffered(Error):
    instead: dict[str, Any]


@dataclass
class Inspection:
    account: Account
    plan: Plan
    order: Order
    own_run_id: str | None = None  # of a run being resumed, whose machines will make way
    _zones: set[str] = field(default_factory=set)

    def run(self) -> list[Finding]:
        first = _attempt("credentials", self._credentials)
        if first.level == "failure":
            fix = "run `aws configure` or `aws sso login`, or give --profile"
            return [replace(first, fix=fix)]
        options = self.plan.options
        checks: dict[str, Callable[[], str] | None] = {
            "instance type": self._instance_type,
            "reservation": self._reservation if options.capacity_reservation else None,
            "quota": None if options.capacity_reservation else self._quota,
            "image": self._image,
            "subnet": self._subnets,
            "firewall": self._firewall,
            "data": self._data,
            "bucket": self._bucket,
            "instance profile": self._instance_profile,
            "price": self._price,
        }
        findings = [first] + [_attempt(name, check) for name, check in checks.items() if check]
        if all(finding.level != "failure" for finding in findings):
            findings.append(_attempt("permission", self._permission))
        return findings

    @property
    def _site(self) -> Site:
        return self.order.site

    def _credentials(self) -> str:
        account, site = self.account, self._site
        site.region, site.owner, site.bucket = (
            account.region,
            account.owner,
            account.default_bucket(),
        )
        site.checked, site.partition = True, account.identity["Arn"].split(":")[1]
        return f"{site.owner} in account {account.identity['Account']}, {site.region}"

    def _instance_type(self) -> str:
        name, site = self.plan.options.instance_type, self._site
        self._zones = self._offered(name)
        if not self._zones:
            raise self._not_offered(name)
        (found,) = self.account.describe(
            "DescribeInstanceTypes", "InstanceTypes", {}, InstanceTypes=[name]
        )
        site.instance = instance = _specification(found)
        wanted = self.plan.options.gpus_per_machine or 1
        if self.plan.fleet.on_gpu and instance.gpus < wanted:
            raise Error(
                f"{name} has {instance.gpus} NVIDIA GPUs, and the run needs {wanted}",
                "give another --instance-type or --gpus-per-machine",
            )
        return f"{name}, with {instance.gpus} x {instance.gpu}, in {', '.join(sorted(self._zones))}"

    def _offered(self, name: str) -> set[str]:
        offers = self.account.describe(
            "DescribeInstanceTypeOfferings",
            "InstanceTypeOfferings",
            {"instance-type": name},
            LocationType="availability-zone",
        )
        return {offer["Location"] for offer in offers}

    def _not_offered(self, name: str) -> Error:
        problem = f"{name} is not offered to this account in {self._site.region}"
        if name not in RETIRED or not self._offered(NEAREST_8_GPU_TYPE):
            return Error(problem, "give another --instance-type or --region")
        price = prices.on_demand_price(self.account, NEAREST_8_GPU_TYPE)
        price = price or INSTANCE_TYPES[NEAREST_8_GPU_TYPE].usd_per_hour
        error = _NotOffered(
            f"{problem}: AWS retired P3 in December 2025",
            f"give --instance-type {NEAREST_8_GPU_TYPE}, the nearest with 8 GPUs, "
            f"at ${price:.2f} an hour for each machine",
        )
        error.instead = {"instance_type": NEAREST_8_GPU_TYPE}
        return error

    def _reservation(self) -> str:
        name = self.plan.options.capacity_reservation
        (found,) = self.account.describe(
            "DescribeCapacityReservations",
            "CapacityReservations",
            {},
            CapacityReservationIds=[name],
        )
        self._site.capacity_block = found.get("ReservationType") == "capacity-block"
        self._zones &= {found["AvailabilityZone"]}
        free = found["AvailableInstanceCount"] + len(
            self._running({f"tag:{ID_TAG}": self.own_run_id or "-"})
        )
        detail = f"{name} is {found['State']}, with {free} x {found['InstanceType']} free"
        wanted = ("active", self._site.instance.name)
        if (found["State"], found["InstanceType"]) != wanted or free < self.order.machines:
            raise Error(detail, "match --instance-type and --machines to an active reservation")
        return detail

    def _running(self, filters: dict[str, str]) -> list[dict[str, Any]]:
        return self.account.instances(filters | {"instance-state-name": ["pending", "running"]})

    def _quota(self) -> str:
        instance, spot = self._site.instance, self.plan.options.spot
        family = instance.name[0]
        if family not in _QUOTAS:
            raise _Doubt(f"the quota for {instance.name} was not checked")
        code = _QUOTAS[family][spot]
        try:
            quota = self.account.call(
                "service-quotas", "GetServiceQuota", {"ServiceCode": "ec2", "QuotaCode": code}
            )["Quota"]["Value"]
        except AwsError as error:
            raise _Doubt(f"quota {code} could not be read: {error.message}") from error
        used = sum(
            each["CpuOptions"]["CoreCount"] * each["CpuOptions"]["ThreadsPerCore"]
            for each in self._running({"instance-type": f"{family}*"})
            if (each.get("InstanceLifecycle") == "spot") == spot
            and tags_of(each).get(ID_TAG, "") != self.own_run_id
        )
        needed = self.order.machines * instance.vcpus
        detail = f"{needed:,} vCPUs needed, {used:,} in use, {quota:,.0f} allowed"
        if needed + used > quota:
            raise Error(
                detail,
                "aws service-quotas request-service-quota-increase --service-code ec2 "
                f"--quota-code {code} --desired-value {needed + used} --region {self._site.region}",
            )
        return detail

    def _image(self) -> str:
        options, site = self.plan.options, self._site
        needs_own = "give --ami, an image with the driver and torch, and --python"
        if not options.ami and site.instance.gpu == "V100" and self._zones:
            raise Error(
                "no supported Deep Learning AMI runs a V100: its open driver and its CUDA 13 "
                "torch both lack that GPU",
                f"{needs_own}; torch 2.14 built for cu126 is the last that has it",
            )
        if not options.ami and site.instance.architecture != "x86_64":
            raise Error(f"the default image is not for {site.instance.architecture}", needs_own)
        site.image = options.ami or self._latest_image()
        images = self.account.describe("DescribeImages", "Images", {}, ImageIds=[site.image])
        if not images or images[0].get("State") != "available":
            raise Error(f"{site.image} is not available in {site.region}", "give another --ami")
        site.root_device = images[0]["RootDeviceName"]
        disks = {d["DeviceName"]: d.get("Ebs", {}) for d in images[0]["BlockDeviceMappings"]}
        site.image_gb = disks.get(site.root_device, {}).get("VolumeSize", 8)
        if (options.disk_gb or site.image_gb) < site.image_gb:
            raise Error(f"the image needs {site.image_gb} GB", "raise --disk-gb, or leave it out")
        return f"{site.image}, {images[0].get('Name')}"

    def _latest_image(self) -> str:
        found = self.account.call(
            "ssm", "GetParameter", {"Name": IMAGE_PARAMETER}, tolerate=["ParameterNotFound"]
        )
        if not found:
            raise Error(f"{self._site.region} has no {IMAGE_PARAMETER}", "give --ami")
        return str(found["Parameter"]["Value"])

    def _subnets(self) -> str:
        options, site = self.plan.options, self._site
        wanted = {"subnet-id": options.subnet} if options.subnet else {"default-for-az": "true"}
        subnets = self.account.describe("DescribeSubnets", "Subnets", wanted)
        if len(subnets) < max(1, len(set(options.subnet))):
            lacking = " or ".join(options.subnet) or "default VPC"
            raise Error(
                f"{site.region} has no {lacking}",
                "give --subnet, or make a default VPC with `aws ec2 create-default-vpc`",
            )
        if len({subnet["VpcId"] for subnet in subnets}) > 1:
            raise Error("the subnets are in different VPCs", "give subnets of one")
        site.vpc = subnets[0]["VpcId"]
        usable = [
            Subnet(subnet["SubnetId"], subnet["AvailabilityZone"])
            for subnet in subnets
            if options.zone in (None, subnet["AvailabilityZone"])
            and (subnet["AvailabilityZone"] in self._zones or not self._zones)
        ]
        if not usable:
            zones = ", ".join(sorted(self._zones))
            raise Error(
                "no subnet is in a zone that will do", f"give --subnet or --zone in {zones}"
            )
        tables = self.account.describe("DescribeRouteTables", "RouteTables", {"vpc-id": site.vpc})
        problems = {s: _route_problem(tables, s.id, options.private_ips) for s in usable}
        site.subnets = sorted((s for s in usable if not problems[s]), key=lambda s: s.zone)
        if not site.subnets:
            raise next(filter(None, problems.values()))
        return ", ".join(f"{subnet.id} in {subnet.zone}" for subnet in site.subnets)

    def _firewall(self) -> str:
        options = self.plan.options
        if not options.security_group:
            self._site.ssh_cidr = options.ssh_cidr or access.caller_cidr()
            return f"SSH will be open to {self._site.ssh_cidr} only"
        groups = self.account.describe(
            "DescribeSecurityGroups", "SecurityGroups", {}, GroupIds=list(options.security_group)
        )
        ways = ["IpPermissions"] * (self.order.machines > 1)
        for way in ways + ["IpPermissionsEgress"] * bool(self.order.efa_cards):
            if not any(
                rule["IpProtocol"] == "-1" and pair["GroupId"] in options.security_group
                for group in groups
                for rule in group[way]
                for pair in rule.get("UserIdGroupPairs", [])
            ):
                direction = "to" if way.endswith("Egress") else "from"
                raise Error(
                    f"no rule allows all traffic {direction} the group itself",
                    "add one: the nodes need it coming in, and EFA needs it going out too",
                )
        if any(group["VpcId"] != self._site.vpc for group in groups) and "<" not in self._site.vpc:
            raise Error(f"the groups are not in {self._site.vpc}", "give --subnet in their VPC")
        return ", ".join(options.security_group)

    def _data(self) -> str:
        source, site = self.plan.fleet.data_source, self._site
        if not source or not source.startswith("s3://"):
            return source or self.plan.fleet.data
        region = self._bucket_region(split_url(source)[0])
        store = self.account.store(source, region)
        if manifest := pack.Manifest.decode(store.read(pack.FILE), source):
            first, later = manifest.delivery_order(self.plan.schedule.variants)
            site.data_gb = manifest.size(first + later) / 1e9
            site.first_phase_gb, site.train_images = (
                manifest.size(first) / 1e9,
                manifest.counts["train"],
            )
        elif {"train"} < (folders := {f.lower() for f in store.folders()}) and folders & {
            "val",
            "validation",
        }:
            copies = (
                self.account.store(source.rstrip("/") + v, region)
                for v in {"", *self.plan.schedule.variants}
            )
            site.data_gb = sum(size for copy in copies for _, size in copy.walk()) / 1e9
        else:
            raise Error(
                f"{source} holds neither a whole pack nor train/ and val/ folders",
                f"imagenet18 data prepare SOURCE {source}",
            )
        room = site.instance.store_gb or requests.disk_gb(self.plan.options, site) - site.image_gb
        if site.data_gb > 0.95 * room:
            raise Error(
                f"{site.data_gb:,.0f} GB of data will not fit in a node's {room:,} GB",
                "give a larger type or --disk-gb, or shrink the pack with --max-side",
            )
        if region != site.region:
            usd = site.data_gb * self.order.machines * _CROSS_REGION_USD_PER_GB
            raise (Error if usd >= 1 else _Doubt)(
                f"{source} is in {region}; copying it to the fleet would cost about ${usd:,.2f}",
                f"give --region {region}, or copy it once to a bucket in {site.region}",
            )
        return f"{source}, {site.data_gb:,.1f} GB"

    def _bucket_region(self, bucket: str, **conditions: str) -> str:
        try:
            head = self.account.call("s3", "HeadBucket", conditions | {"Bucket": bucket})
        except AwsError as error:
            state = "does not exist" if error.code == "404" else f"cannot be read ({error.code})"
            raise Error(f"the bucket {bucket} {state}", error.fix or "check its name") from error
        return str(head.get("BucketRegion", self._site.region))

    def _bucket(self) -> str:
        site, output = self._site, self.plan.options.output
        if output:
            self._bucket_region(split_url(output)[0])
            return output
        # Anyone could have taken the name, so its owner is checked before anything is put there.
        mine = {"Bucket": site.bucket, "ExpectedBucketOwner": self.account.identity["Account"]}
        try:
            site.bucket_exists = bool(self.account.call("s3", "HeadBucket", mine, tolerate=["404"]))
        except AwsError as error:
            fix = "give --output s3://BUCKET, or grant what `doctor --iam-policy` prints"
            raise Error(f"{site.bucket} is not yours to use ({error.code})", fix) from error
        return site.bucket if site.bucket_exists else f"{site.bucket} will be created"

    def _instance_profile(self) -> str:
        own = self.plan.options.instance_profile
        name = (own or NODE_ROLE).rpartition("/")[2]
        try:
            self.account.call("iam", "GetInstanceProfile", {"InstanceProfileName": name})
        except AwsError as error:
            if error.code == "NoSuchEntity" and not own:
                return f"{name} will be created"
            if error.code in DENIED and own:
                raise _Doubt(f"{name} could not be looked at") from error
            fix = "give --instance-profile, with one that can use the results and the data"
            raise Error(error.problem, fix) from error
        return name

    def _price(self) -> str:
        options, site = self.plan.options, self._site
        prices.quote(self.account, options, site, {subnet.zone for subnet in site.subnets})
        if not (hourly := prices.hourly(options, site)):
            problem = f"the price of {site.instance.name} is unknown, so no cost can be capped"
            raise (_Doubt if options.max_hours and not options.max_cost else Error)(
                problem, "limit the run with --max-hours alone"
            )
        return f"${hourly[0]:.2f} an hour for each machine"

    def _permission(self) -> str:
        groups = list(self.plan.options.security_group)
        request = requests.run_instances(self.order, self._site.subnets[0], groups, "")
        for absent_so_far in ("IamInstanceProfile", "Placement", "ClientToken", "UserData"):
            request.pop(absent_so_far, None)
        try:
            self.account.call(
                "ec2", "RunInstances", request | {"DryRun": True}, tolerate=["DryRunOperation"]
            )
        except AwsError as error:
            # Without its profile and groups this is not quite the request, and a policy may mind.
            raise (Error if error.code in DENIED and not groups else _Doubt)(
                error.problem, error.fix
            ) from error
        return "RunInstances is allowed"


def _attempt(name: str, check: Callable[[], str]) -> Finding:
    try:
        return Finding(name, "ok", check())
    except Error as error:
        level = "warning" if isinstance(error, _Doubt) else "failure"
        return Finding(name, level, error.problem, error.fix, getattr(error, "instead", {}))


def _specification(found: dict[str, Any]) -> InstanceType:
    gpus = [
        gpu for gpu in found.get("GpuInfo", {}).get("Gpus", []) if gpu["Manufacturer"] == "NVIDIA"
    ]
    network, listed = found["NetworkInfo"], INSTANCE_TYPES.get(found["InstanceType"])
    cards = network.get("NetworkCards", [])
    return InstanceType(
        name=found["InstanceType"],
        gpus=sum(max(1, gpu.get("Count", 1)) for gpu in gpus),
        gpu=gpus[0]["Name"] if gpus else "GPU",
        vcpus=found["VCpuInfo"]["DefaultVCpus"],
        gbit=sum(card.get("PeakBandwidthInGbps", 10) for card in cards) or 10,
        efa_cards=network.get("EfaInfo", {}).get("MaximumEfaInterfaces", 0),
        store_gb=found.get("InstanceStorageInfo", {}).get("TotalSizeInGB", 0),
        usd_per_hour=listed.usd_per_hour if listed else None,
        architecture=found["ProcessorInfo"]["SupportedArchitectures"][-1],
    )


def _route_problem(tables: list[dict[str, Any]], subnet: str, private: bool) -> Error | None:
    def routes(key: str, value: object) -> list[dict[str, Any]]:
        mine = [t for t in tables if any(link.get(key) == value for link in t["Associations"])]
        return [route for t in mine for route in t["Routes"] if route.get("State") != "blackhole"]

    found = routes("SubnetId", subnet) or routes("Main", True)
    outward = [route for route in found if route.get("DestinationCidrBlock") == "0.0.0.0/0"]
    public = any(route.get("GatewayId", "").startswith("igw-") for route in outward)
    endpoint = any(route.get("GatewayId", "").startswith("vpce-") for route in found)
    if not private and not public:
        fix = "give a public --subnet, or --private-ips with --jump"
        return Error(f"{subnet} has no route to the internet", fix)
    if private and not endpoint and (public or not outward):
        fix = "add an S3 gateway endpoint or a NAT gateway to its route table"
        return Error(f"with no public address, {subnet} has no route to S3", fix)
    return None
