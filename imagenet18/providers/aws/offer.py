"""Describes a fleet on EC2 for a plan. It never calls AWS, so a dry run needs no credentials."""

from typing import Any

from imagenet18.errors import UsageError
from imagenet18.plan.fleet import (
    Billing,
    Fleet,
    Hardware,
    NodeConfig,
    Spec,
    UnsuitableHardwareError,
)
from imagenet18.plan.options import seconds_in
from imagenet18.providers.aws import config, overheads, prices, requests
from imagenet18.providers.aws.config import AwsOptions, ResolvedAwsConfig
from imagenet18.providers.aws.instances import INSTANCE_TYPES, RETIRED, TABLE_DATE, InstanceType
from imagenet18.providers.aws.node_role import node_policy
from imagenet18.providers.aws.requests import FleetRequest
from imagenet18.providers.remote_nodes import ADDS_INTERFACE, REMOTE_ENV
from imagenet18.recipe.estimate import UNKNOWN_GPU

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


def unresolved(options: AwsOptions) -> ResolvedAwsConfig:
    name = options.instance_types[0]
    unknown = InstanceType(name, options.gpus_per_machine or 1, UNKNOWN_GPU, 0, 10, 0, 0, None)
    return ResolvedAwsConfig(INSTANCE_TYPES.get(name, unknown), region=options.region or "<REGION>")


def make_offer(options: AwsOptions, spec: Spec) -> Fleet:
    resolved: ResolvedAwsConfig = spec.resolved or unresolved(options)
    instance, machines = resolved.instance, options.machines or spec.machines or 16
    on_gpu = instance.gpus > 0 if options.script else spec.device != "cpu"
    _check_options(options, instance, on_gpu)
    expected, ceiling = prices.hourly(options, resolved) or (None, None)
    market = "spot" if options.spot else options.capacity_reservation or "on demand"
    source = "as AWS quotes it now" if resolved.priced_live else f"by the table of {TABLE_DATE}"
    if options.spot and not resolved.spot_usd_per_hour:
        source += ", on demand: spot prices need credentials"
    if resolved.capacity_block:
        source = "for disks and addresses: the Capacity Block is already paid for"
    upfront = 0 if options.on else prices.initialization_usd(resolved, machines)
    price = f"${(expected or 0) * machines:,.2f} an hour, {source}"
    price += f", and up to ${upfront:,.2f} to load the image faster" if upfront else ""
    overhead = overheads.estimate(options, resolved, spec.earlier, spec.data_size)
    gpus = f"each {instance.gpus} x {instance.gpu}, " if instance.vcpus and instance.gpus else ""
    node = NodeConfig(options.python or config.PYTHON, env=NODE_ENV, interface=options.interface)
    return Fleet(
        summary=f"{machines} x {instance.name}, {gpus}{market}, in {resolved.region}",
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
