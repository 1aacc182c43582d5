"""Can these machines be had, with what image, and at what price?"""

from typing import Any

from imagenet18.errors import Error
from imagenet18.plan.instances import INSTANCE_TYPES, NEAREST_8_GPU_TYPE, RETIRED, InstanceType
from imagenet18.providers.aws import prices, requests
from imagenet18.providers.aws.account import DENIED, AwsError, tags_of
from imagenet18.providers.aws.checks.case import Alternative, Case, Doubt
from imagenet18.providers.aws.site import ID_TAG, IMAGE_PARAMETER, OWNER_TAG, RUN_TAG

# By the first letter of the type: the on-demand quota's code, and the spot quota's.
_QUOTAS = {"p": ("L-417A185B", "L-7212CCBC"), "g": ("L-DB2E81BA", "L-3819A6DF")}


def check_instance_type(case: Case) -> str:
    name = case.plan.options.instance_type
    site = case.site
    case.zones = _offered(case, name)
    if not case.zones:
        raise _not_offered(case, name)
    (found,) = case.account.describe(
        "DescribeInstanceTypes", "InstanceTypes", {}, InstanceTypes=[name]
    )
    site.instance = instance = _specification(found)
    wanted = case.plan.options.gpus_per_machine or 1
    if case.plan.fleet.on_gpu and instance.gpus < wanted:
        raise Error(
            f"{name} has {instance.gpus} NVIDIA GPUs, and the run needs {wanted}",
            "give another --instance-type or --gpus-per-machine",
        )
    return f"{name}, with {instance.gpus} x {instance.gpu}, in {', '.join(sorted(case.zones))}"


def check_reservation(case: Case) -> str:
    name = case.plan.options.capacity_reservation
    (found,) = case.account.describe(
        "DescribeCapacityReservations",
        "CapacityReservations",
        {},
        CapacityReservationIds=[name],
    )
    case.site.capacity_block = found.get("ReservationType") == "capacity-block"
    case.zones &= {found["AvailabilityZone"]}
    our_own = _running(case, {f"tag:{ID_TAG}": case.plan.run_id or "-"})
    free = found["AvailableInstanceCount"] + len(our_own)
    detail = f"{name} is {found['State']}, with {free} x {found['InstanceType']} free"
    wanted = ("active", case.site.instance.name)
    if (found["State"], found["InstanceType"]) != wanted or free < case.order.machines:
        raise Error(detail, "match --instance-type and --machines to an active reservation")
    return detail


def check_name(case: Case) -> str:
    """This computer knows its own live runs, but not those started from another."""
    for instance in _running(case, {f"tag:{OWNER_TAG}": case.site.owner}):
        tags = tags_of(instance)
        if tags.get(RUN_TAG) == case.plan.run and tags.get(ID_TAG) != case.plan.run_id:
            raise Error(
                f"{case.plan.run} is still live", "give another --name; see `imagenet18 ls`"
            )
    return f"{case.plan.run} is free"


def check_quota(case: Case) -> str:
    instance = case.site.instance
    spot = case.plan.options.spot
    family = instance.name[0]
    if family not in _QUOTAS:
        raise Doubt(f"the quota for {instance.name} was not checked")
    code = _QUOTAS[family][spot]
    try:
        quota = case.account.call(
            "service-quotas", "GetServiceQuota", {"ServiceCode": "ec2", "QuotaCode": code}
        )["Quota"]["Value"]
    except AwsError as error:
        raise Doubt(f"quota {code} could not be read: {error.message}") from error
    used = sum(
        each["CpuOptions"]["CoreCount"] * each["CpuOptions"]["ThreadsPerCore"]
        for each in _running(case, {"instance-type": f"{family}*"})
        if (each.get("InstanceLifecycle") == "spot") == spot
        and tags_of(each).get(ID_TAG, "") != case.plan.run_id
    )
    needed = case.order.machines * instance.vcpus
    detail = f"{needed:,} vCPUs needed, {used:,} in use, {quota:,.0f} allowed"
    if needed + used > quota:
        raise Error(
            detail,
            "aws service-quotas request-service-quota-increase --service-code ec2 "
            f"--quota-code {code} --desired-value {needed + used} --region {case.site.region}",
        )
    return detail


def check_image(case: Case) -> str:
    options = case.plan.options
    site = case.site
    needs_own = "give --ami, an image with the driver and torch, and --python"
    if not options.ami and site.instance.gpu == "V100" and case.zones:
        raise Error(
            "no supported Deep Learning AMI runs a V100: its open driver and its CUDA 13 "
            "torch both lack that GPU",
            f"{needs_own}; torch 2.14 built for cu126 is the last that has it",
        )
    if not options.ami and site.instance.architecture != "x86_64":
        raise Error(f"the default image is not for {site.instance.architecture}", needs_own)
    site.image = options.ami or _latest_image(case)
    images = case.account.describe("DescribeImages", "Images", {}, ImageIds=[site.image])
    if not images or images[0].get("State") != "available":
        raise Error(f"{site.image} is not available in {site.region}", "give another --ami")
    site.root_device = images[0]["RootDeviceName"]
    disks = {d["DeviceName"]: d.get("Ebs", {}) for d in images[0]["BlockDeviceMappings"]}
    site.image_gb = disks.get(site.root_device, {}).get("VolumeSize", 8)
    if (options.disk_gb or site.image_gb) < site.image_gb:
        raise Error(f"the image needs {site.image_gb} GB", "raise --disk-gb, or leave it out")
    return f"{site.image}, {images[0].get('Name')}"


def check_price(case: Case) -> str:
    options = case.plan.options
    site = case.site
    prices.quote(case.account, options, site, {subnet.zone for subnet in site.subnets})
    if not (hourly := prices.hourly(options, site)):
        problem = f"the price of {site.instance.name} is unknown, so no cost can be capped"
        if options.max_hours and not options.max_cost:
            raise Doubt(problem)
        raise Error(problem, "limit the run with --max-hours alone")
    return f"${hourly[0]:.2f} an hour for each machine"


def check_permission(case: Case) -> str:
    groups = list(case.plan.options.security_group)
    request = requests.run_instances(case.order, case.site.subnets[0], groups, "")
    for absent_so_far in ("IamInstanceProfile", "Placement", "ClientToken", "UserData"):
        request.pop(absent_so_far, None)
    try:
        case.account.call(
            "ec2", "RunInstances", request | {"DryRun": True}, tolerate=["DryRunOperation"]
        )
    except AwsError as error:
        if error.code in DENIED and not groups:
            raise
        # Without its profile and groups this is not quite the request, and a policy may mind.
        raise Doubt(error.problem, error.fix) from error
    return "RunInstances is allowed"


def _offered(case: Case, name: str) -> set[str]:
    offers = case.account.describe(
        "DescribeInstanceTypeOfferings",
        "InstanceTypeOfferings",
        {"instance-type": name},
        LocationType="availability-zone",
    )
    return {offer["Location"] for offer in offers}


def _not_offered(case: Case, name: str) -> Error:
    problem = f"{name} is not offered to this account in {case.site.region}"
    if name not in RETIRED or not _offered(case, NEAREST_8_GPU_TYPE):
        return Error(problem, "give another --instance-type or --region")
    price = prices.on_demand_price(case.account, NEAREST_8_GPU_TYPE)
    price = price or INSTANCE_TYPES[NEAREST_8_GPU_TYPE].usd_per_hour
    error = Alternative(
        f"{problem}: AWS retired P3 in December 2025",
        f"give --instance-type {NEAREST_8_GPU_TYPE}, the nearest with 8 GPUs, "
        f"at ${price:.2f} an hour for each machine",
    )
    error.instead = {"instance_type": NEAREST_8_GPU_TYPE}
    return error


def _running(case: Case, filters: dict[str, str]) -> list[dict[str, Any]]:
    return case.account.instances(filters | {"instance-state-name": ["pending", "running"]})


def _latest_image(case: Case) -> str:
    found = case.account.call(
        "ssm", "GetParameter", {"Name": IMAGE_PARAMETER}, tolerate=["ParameterNotFound"]
    )
    if not found:
        raise Error(f"{case.site.region} has no {IMAGE_PARAMETER}", "give --ami")
    return str(found["Parameter"]["Value"])


def _specification(found: dict[str, Any]) -> InstanceType:
    every_gpu = found.get("GpuInfo", {}).get("Gpus", [])
    gpus = [gpu for gpu in every_gpu if gpu["Manufacturer"] == "NVIDIA"]
    network = found["NetworkInfo"]
    listed = INSTANCE_TYPES.get(found["InstanceType"])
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
