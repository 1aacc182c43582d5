"""Describes a fleet on EC2 for a plan. It never calls AWS, so a dry run needs no credentials."""

from collections.abc import Iterable
from statistics import median
from typing import Any, NamedTuple

from imagenet18.errors import UsageError
from imagenet18.formats.attempts import Attempt, TimedStage
from imagenet18.paths import GENERATED_DATA
from imagenet18.plan.fleet import (
    Billing,
    DataSize,
    Fleet,
    Hardware,
    NodeConfig,
    Spec,
    UnsuitableHardwareError,
)
from imagenet18.plan.options import seconds_in
from imagenet18.providers.aws import config, market, requests
from imagenet18.providers.aws.config import (
    INSTANCE_TYPES,
    RETIRED,
    TABLE_DATE,
    AwsOptions,
    InstanceType,
    ResolvedAwsConfig,
)
from imagenet18.providers.aws.iam import node_policy
from imagenet18.providers.aws.requests import FleetRequest
from imagenet18.providers.nodes import ADDS_INTERFACE, REMOTE_ENV
from imagenet18.recipe.estimate import UNKNOWN_GPU
from imagenet18.recipe.schedule import IMAGENET_TRAIN_IMAGES

# Huge pages make libfabric fail when a loader forks.
NODE_ENV = REMOTE_ENV | {"OMP_NUM_THREADS": "1", "FI_EFA_USE_HUGE_PAGE": "0"}
# The families in the default image's release notes.
_IMAGE_LISTS = ("g4dn", "g5", "g6", "gr6", "g6e", "p4d", "p4de", "p5", "p5e", "p5en", "p6-b200")
_RETIRED = (
    "AWS has retired P3 machines. `imagenet18 estimate --compare` recommends others, "
    "for --instance-type."
)
_SETUP = (
    "check credentials, type, quota, image, subnet, data and bucket; show the price, and ask",
    "make the bucket and the instance profile if they are missing, and this run's groups and keys",
    "rent all the machines or none, in the first zone that has them; each arms its own deadline",
    "once a node answers, tune it, install missing packages and import torch, beside the copies",
)
_SETUP_OF_KEPT = (
    "check credentials, the kept machines, data and bucket; show the price, and ask",
    "move the machines' deadline, and tag them and their groups for this run",
    _SETUP[-1],
)
# Assumptions, for a type that has not been timed.
_BOOT_SECONDS, _SET_UP_SECONDS, _TEARDOWN_SECONDS = 240, 60, 60
_COPY_GB_PER_SECOND, _FIRST_PHASE_GB_OF_IMAGENET = 0.4, 15
_FLEETS = 5  # the newest ones count
_LEAST_GB = 1  # a smaller copy shows the latency, and not the speed


def unresolved(options: AwsOptions) -> ResolvedAwsConfig:
    name = options.instance_types[0]
    unknown = InstanceType(name, options.gpus_per_machine or 1, UNKNOWN_GPU, 0, 10, 0, 0, None)
    return ResolvedAwsConfig(INSTANCE_TYPES.get(name, unknown), region=options.region or "<REGION>")


def make_offer(options: AwsOptions, spec: Spec) -> Fleet:
    resolved: ResolvedAwsConfig = spec.resolved or unresolved(options)
    instance, machines = resolved.instance, options.machines or spec.machines or 16
    on_gpu = instance.gpus > 0 if options.script else spec.device != "cpu"
    _check_options(options, instance, on_gpu)
    expected, ceiling = market.hourly(options, resolved) or (None, None)
    terms = "spot" if options.spot else options.capacity_reservation or "on demand"
    source = "as AWS quotes it now" if resolved.priced_live else f"by the table of {TABLE_DATE}"
    if options.spot and not resolved.spot_usd_per_hour:
        source += ", on demand: spot prices need credentials"
    if resolved.capacity_block:
        source = "for disks and addresses: the Capacity Block is already paid for"
    upfront = 0 if options.on else market.initialization_usd(resolved, machines)
    price = f"${(expected or 0) * machines:,.2f} an hour, {source}"
    price += f", and up to ${upfront:,.2f} to load the image faster" if upfront else ""
    overhead = estimate_overheads(options, resolved, spec.earlier, spec.data_size)
    gpus = f"each {instance.gpus} x {instance.gpu}, " if instance.vcpus and instance.gpus else ""
    node = NodeConfig(options.python or config.PYTHON, env=NODE_ENV, interface=options.interface)
    return Fleet(
        summary=f"{machines} x {instance.name}, {gpus}{terms}, in {resolved.region}",
        nodes=(node,) * machines,
        gpus_per_machine=options.gpus_per_machine or min(max(instance.gpus, 1), 8),
        on_gpu=on_gpu,
        setup=_SETUP_OF_KEPT if options.on else _SETUP,
        compile_cache=f"{config.SCRATCH}/compile-cache",
        compile_store=requests.compiled_url(options, resolved),
        data_cache=f"{config.SCRATCH}/data",
        key=instance.name,
        data_size=resolved.data_size,
        hardware=Hardware(instance.name, instance.gpu, instance.gbit, instance.name in RETIRED),
        billing=Billing(
            hourly_usd=expected and expected * machines,
            ceiling_hourly_usd=ceiling and ceiling * machines,
            source=source,
            before=(("boot", overhead.boot), ("data", overhead.data)),
            after=(("teardown", overhead.teardown),),
            timed_fleets=overhead.timed_fleets,
            upfront_usd=upfront,
            wait_seconds=0 if options.on else seconds_in(options.wait),
            reserved_seconds=resolved.capacity_block and resolved.capacity_block.seconds,
        ),
        ephemeral=True,
        left_out=() if options.interface else (ADDS_INTERFACE,),
        notes=tuple(_notes(options, resolved, machines)),
        warnings=(_RETIRED,) if instance.name in RETIRED and not resolved.checked else (),
        details={
            "Results": requests.output_root(options, resolved),
            "IAM role": options.instance_profile or config.NODE_ROLE,
            "Price": price if expected else "unknown",
        },
        resolved=resolved,
    )


def planned_requests(fleet: FleetRequest) -> list[dict[str, Any]]:
    options, resolved = fleet.options, fleet.resolved
    groups = list(options.security_group) or ["<GROUP>"]
    calls = [] if options.instance_profile else [("PutRolePolicy", node_policy(fleet))]
    if options.on:
        kept = {"Resources": ["<THE_KEPT_INSTANCES_AND_GROUPS>"], "Tags": requests.tags(fleet)}
        return _listed([*calls, ("CreateTags", kept)])
    if not options.security_group:
        ssh = requests.ssh_rule(groups[0], options.ssh_cidr or resolved.ssh_cidr)
        calls += [
            ("CreateSecurityGroup", requests.security_group(fleet)),
            ("AuthorizeSecurityGroupIngress", requests.group_rule(groups[0])),
            ("AuthorizeSecurityGroupEgress", requests.group_rule(groups[0])),
            ("AuthorizeSecurityGroupIngress", ssh),
        ]
    if name := fleet.placement_group_name(resolved.subnets[0]):
        calls.append(("CreatePlacementGroup", requests.placement_group(fleet, name)))
    user_data = "<cloud-config: setup_scripts/boot.sh, the deadline, and this run's keys>"
    calls += [
        ("RunInstances", requests.run_instances(fleet, resolved.subnets[0], groups, user_data))
    ]
    return _listed(calls)


def _listed(calls: list[tuple[str, requests.Request]]) -> list[dict[str, Any]]:
    return [{"operation": operation, "parameters": request} for operation, request in calls]


def _check_options(options: AwsOptions, instance: InstanceType, on_gpu: bool) -> None:
    """Raises for options that cannot work together."""
    if options.efa == "all" and not options.private_ips:
        raise UsageError(
            "--efa all needs --private-ips: EC2 gives no public address to several interfaces",
            "add --private-ips and --jump, or use --efa one",
        )
    if (options.private_ips or options.jump) and not (options.ssh_cidr or options.security_group):
        raise UsageError(
            "SSH will not come from this computer's public address",
            "give --ssh-cidr, with the address that the nodes will see; or --security-group",
        )
    if options.spot and options.capacity_reservation:
        raise UsageError("--spot cannot use a --capacity-reservation", "keep one of them")
    if on_gpu and (options.gpus_per_machine or 0) > instance.gpus:
        raise UnsuitableHardwareError(
            f"{instance.name} has only {instance.gpus} GPUs", "lower --gpus-per-machine"
        )


def _notes(options: AwsOptions, resolved: ResolvedAwsConfig, machines: int) -> list[str]:
    name, notes = resolved.instance.name, []
    if not resolved.instance.vcpus:
        notes.append(f"{name} is not in the offline table; a launch asks for its GPUs and price.")
    instance = resolved.instance
    is_listed = name.partition(".")[0] in _IMAGE_LISTS or instance.gpu == "V100"
    if instance.vcpus and instance.gpus and not (is_listed or options.ami):
        notes.append(f"The default image does not list {name}; if it fails there, give --ami.")
    could_have_efa = machines > 1 and instance.efa_cards and options.efa != "off"
    if could_have_efa and not requests.efa_cards(options, instance, machines):
        notes.append(f"On {name}, EFA needs --private-ips, so this fleet will use plain TCP.")
    if options.on and not seconds_in(options.keep):
        notes.append("Without --keep, the machines are given back when this run ends.")
    elif seconds_in(options.wait) and not options.on:
        notes.append(
            f"With no capacity, this command keeps asking for {options.wait}. The limit and the "
            "bill count from when the machines come."
        )
    if options.spot:
        notes.append(
            "EC2 may take spot machines back. While this command follows the run, it restarts it. "
            "Otherwise the rest save and end themselves, and `imagenet18 resume` continues."
        )
    return notes


class Overheads(NamedTuple):
    boot: float  # with set-up
    data: float  # what set-up does not hide of the first copy
    teardown: float
    timed_fleets: int


def estimate_overheads(
    options: AwsOptions,
    resolved: ResolvedAwsConfig,
    earlier: Iterable[Attempt],
    size: DataSize | None,
) -> Overheads:
    same = [each for each in earlier if each.instance_type == resolved.instance.name]
    timed = [each for each in same if {TimedStage.BOOT, TimedStage.SET_UP} <= each.stages.keys()][
        -_FLEETS:
    ]

    def typical(stage: TimedStage, assumed: float) -> float:
        return median([each.stages[stage] for each in timed if stage in each.stages] or [assumed])

    speeds = [
        gb / seconds
        for each in timed
        if (gb := each.first_phase_gb or 0) >= _LEAST_GB
        and (seconds := each.stages.get(TimedStage.DATA_COPY))
    ]
    share = (size.train_images if size else IMAGENET_TRAIN_IMAGES) / IMAGENET_TRAIN_IMAGES
    gb = resolved.first_phase_gb or share * _FIRST_PHASE_GB_OF_IMAGENET
    is_there = options.on or options.data in GENERATED_DATA
    copy = 0 if is_there else gb / median(speeds or [_COPY_GB_PER_SECOND])
    set_up = typical(TimedStage.SET_UP, _SET_UP_SECONDS)
    boot = 0 if options.on else typical(TimedStage.BOOT, _BOOT_SECONDS)
    teardown = typical(TimedStage.UPLOAD, _TEARDOWN_SECONDS)
    return Overheads(boot + set_up, max(0, copy - set_up), teardown, len(timed))
