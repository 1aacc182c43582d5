"""Checks the instance type, the quota, the image and the price."""

import math
import time
from dataclasses import replace
from typing import Any

from imagenet18.errors import Error
from imagenet18.plan.options import seconds_in
from imagenet18.providers.aws import market, requests
from imagenet18.providers.aws.account import DENIED, AwsError, tags_of
from imagenet18.providers.aws.checks.context import (
    AlternativeError,
    CheckContext,
    CheckWarning,
    Found,
)
from imagenet18.providers.aws.config import (
    ID_TAG,
    IMAGE_PARAMETER,
    INSTANCE_TYPES,
    NEAREST_8_GPU_TYPE,
    OWNER_TAG,
    RETIRED,
    RUN_TAG,
    InstanceType,
)
from imagenet18.recipe.estimate import UNKNOWN_GPU
from imagenet18.text import local_time


def check_instance_type(context: CheckContext) -> Found:
    name = context.resolved.instance.name
    zones = _offered(context, name)
    if not zones:
        raise _not_offered(context, name)
    (found,) = context.account.describe(
        "DescribeInstanceTypes", "InstanceTypes", {}, InstanceTypes=[name]
    )
    instance = _specification(found)
    wanted = context.options.gpus_per_machine or 1
    if context.plan.fleet.on_gpu and not context.options.script and instance.gpus < wanted:
        raise Error(
            f"{name} has {instance.gpus} NVIDIA GPUs, and the run needs {wanted}",
            "give another --instance-type or --gpus-per-machine",
        )
    detail = f"{name}, with {instance.gpus} x {instance.gpu}, in {', '.join(sorted(zones))}"
    return detail, {"instance": instance, "zones": frozenset(zones)}


def check_reservation(context: CheckContext) -> Found:
    name, now = context.options.capacity_reservation, time.time()
    found = market.describe_reservation(context.account, name)
    block, wait = market.block_of(found, now), seconds_in(context.options.wait)
    ours = _running(context, {f"tag:{ID_TAG}": context.options.on or context.plan.run_id or "-"})
    ending = context.account.instances({"instance-state-name": "shutting-down"})
    free = market.free_instances(found)
    free += sum(each.get("CapacityReservationId") == name for each in (*ours, *ending))
    detail = f"{name} is {found['State']}, with {free} x {found['InstanceType']} free"
    is_coming = block and found["State"] in market.NOT_STARTED
    is_usable = found["State"] == "active" or is_coming
    if not is_usable or found["InstanceType"] != context.resolved.instance.name:
        raise Error(detail, "match --instance-type to an active reservation")
    # Waiting can bring back a reservation's places, but not more than it has.
    most = max(free, found.get("TotalInstanceCount", 0) if wait else 0)
    if most < context.request.machines:
        raise Error(detail, "give fewer --machines, or --wait for those in use to end")
    if block:
        detail += f", from {local_time(block.starts)} until {local_time(block.ends)}"
        if block.seconds < 60:
            raise Error(detail, "EC2 takes a block's machines back 30 minutes before its end")
        if is_coming and block.starts - now >= wait:
            minutes = max(0, math.ceil((block.starts - now) / 60)) + 10
            raise Error(detail, f"give --wait {minutes}m, or launch once it has started")
    zones = context.resolved.zones & {found["AvailabilityZone"]}
    return detail, {"zones": zones, "capacity_block": block}


def check_name(context: CheckContext) -> Found:
    """Checks for a live run of the same name that another computer started."""
    for instance in _running(context, {f"tag:{OWNER_TAG}": context.resolved.owner}):
        tags = tags_of(instance)
        is_ours = tags.get(ID_TAG, "") in (context.plan.run_id, context.options.on)
        if tags.get(RUN_TAG) == context.plan.run and not is_ours:
            raise Error(
                f"{context.plan.run} is still live", "give another --name; see `imagenet18 ls`"
            )
    return f"{context.plan.run} is free", {}


def check_quota(context: CheckContext) -> Found:
    instance = context.resolved.instance
    code = market.quota_code(instance.name, context.options.spot)
    if not code:
        raise CheckWarning(f"the quota for {instance.name} was not checked")
    try:
        quota = market.read_quota(context.account, code, [context.plan.run_id, context.options.on])
    except AwsError as error:
        raise CheckWarning(f"quota {code} could not be read: {error.message}") from error
    needed = context.request.machines * instance.vcpus
    detail = f"{needed:,} vCPUs needed, {quota.used:,} in use, {quota.allowed:,} allowed"
    if needed + quota.used > quota.allowed:
        raise Error(detail, market.increase_command(quota, needed, context.resolved.region))
    return detail, {}


def check_image(context: CheckContext) -> Found:
    options = context.options
    resolved = context.resolved
    needs_own = "give --ami, an image with the driver and torch, and --python"
    if not options.ami and resolved.instance.gpu == "V100" and context.resolved.zones:
        raise Error(
            "no supported Deep Learning AMI runs a V100: its open driver and its CUDA 13 "
            "torch both lack that GPU",
            f"{needs_own}; torch 2.14 built for cu126 is the last that has it",
        )
    if not options.ami and resolved.instance.architecture != "x86_64":
        raise Error(f"the default image is not for {resolved.instance.architecture}", needs_own)
    image = options.ami or _latest_image(context)
    images = context.account.describe("DescribeImages", "Images", {}, ImageIds=[image])
    if not images or images[0].get("State") != "available":
        raise Error(f"{image} is not available in {resolved.region}", "give another --ami")
    root_device = images[0]["RootDeviceName"]
    disks = {d["DeviceName"]: d.get("Ebs", {}) for d in images[0]["BlockDeviceMappings"]}
    image_gb = disks.get(root_device, {}).get("VolumeSize", 8)
    if (options.disk_gb or image_gb) < image_gb:
        raise Error(f"the image needs {image_gb} GB", "raise --disk-gb, or leave it out")
    found = {"image": image, "root_device": root_device, "image_gb": image_gb}
    return f"{image}, {images[0].get('Name')}", found


def check_price(context: CheckContext) -> Found:
    options = context.options
    quoted = market.quote(context.account, options, context.resolved)
    resolved = replace(context.resolved, **quoted)
    hourly = market.hourly(options, resolved)
    if not hourly:
        problem = f"the price of {resolved.instance.name} is unknown, so no cost can be capped"
        if options.max_hours and not options.max_cost:
            raise CheckWarning(problem)
        raise Error(problem, "limit the run with --max-hours alone")
    return f"${hourly[0]:.2f} an hour for each machine", quoted


def check_permission(context: CheckContext) -> Found:
    if context.options.on:
        return _check_kept_machines(context)
    groups = list(context.options.security_group)
    request = requests.run_instances(context.request, context.resolved.subnets[0], groups, "")
    for absent_so_far in ("IamInstanceProfile", "Placement", "ClientToken", "UserData"):
        request.pop(absent_so_far, None)
    try:
        context.account.call(
            "ec2", "RunInstances", request | {"DryRun": True}, tolerate=["DryRunOperation"]
        )
    except AwsError as error:
        if error.code in DENIED and not groups:
            raise
        # Without its profile and groups this is not quite the request, and a policy may mind.
        raise CheckWarning(error.problem, error.fix) from error
    return "RunInstances is allowed", {}


def _check_kept_machines(context: CheckContext) -> Found:
    ids = [
        each["InstanceId"] for each in _running(context, {f"tag:{ID_TAG}": str(context.options.on)})
    ]
    if len(ids) < context.request.machines:
        problem = f"only {len(ids)} of the {context.request.machines} kept machines are left"
        raise Error(problem, "leave --on out, to rent others")
    tagging = {"Resources": ids, "Tags": requests.tags(context.request), "DryRun": True}
    try:
        context.account.call("ec2", "CreateTags", tagging, tolerate=["DryRunOperation"])
    except AwsError as error:
        raise Error(
            f"--on must tag the machines for the new run. {error.problem}", error.fix
        ) from error
    return "the kept machines can be used", {}


def _offered(context: CheckContext, name: str) -> set[str]:
    offers = context.account.describe(
        "DescribeInstanceTypeOfferings",
        "InstanceTypeOfferings",
        {"instance-type": name},
        LocationType="availability-zone",
    )
    return {offer["Location"] for offer in offers}


def _not_offered(context: CheckContext, name: str) -> Error:
    problem = f"{name} is not offered to this account in {context.resolved.region}"
    if name not in RETIRED or not _offered(context, NEAREST_8_GPU_TYPE):
        return Error(problem, "give another --instance-type or --region")
    price = market.on_demand_price(context.account, NEAREST_8_GPU_TYPE)
    price = price or INSTANCE_TYPES[NEAREST_8_GPU_TYPE].usd_per_hour
    error = AlternativeError(
        f"{problem}: AWS retired P3 in December 2025",
        f"give --instance-type {NEAREST_8_GPU_TYPE}, the nearest with 8 GPUs, "
        f"at ${price:.2f} an hour for each machine",
    )
    error.instead = {"instance_type": NEAREST_8_GPU_TYPE}
    return error


def _running(context: CheckContext, filters: dict[str, str]) -> list[dict[str, Any]]:
    return context.account.instances(filters | {"instance-state-name": ["pending", "running"]})


def _latest_image(context: CheckContext) -> str:
    found = context.account.call(
        "ssm", "GetParameter", {"Name": IMAGE_PARAMETER}, tolerate=["ParameterNotFound"]
    )
    if not found:
        raise Error(f"{context.resolved.region} has no {IMAGE_PARAMETER}", "give --ami")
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
        gpu=gpus[0]["Name"] if gpus else UNKNOWN_GPU,
        vcpus=found["VCpuInfo"]["DefaultVCpus"],
        gbit=sum(card.get("PeakBandwidthInGbps", 10) for card in cards) or 10,
        efa_cards=network.get("EfaInfo", {}).get("MaximumEfaInterfaces", 0),
        store_gb=found.get("InstanceStorageInfo", {}).get("TotalSizeInGB", 0),
        usd_per_hour=listed.usd_per_hour if listed else None,
        architecture=found["ProcessorInfo"]["SupportedArchitectures"][-1],
    )
