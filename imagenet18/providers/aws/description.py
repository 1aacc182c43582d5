"""A fleet on EC2 as a plan shows it. Nothing here calls AWS, so a dry run needs no credentials."""

from ipaddress import IPv4Network
from typing import Any

from imagenet18.errors import UsageError
from imagenet18.plan.fleet import REMOTE_ENV, Fleet, NodeFacts, place_data
from imagenet18.plan.instances import RETIRED, TABLE_DATE, InstanceType
from imagenet18.plan.money import parse_duration
from imagenet18.plan.options import Options
from imagenet18.providers.aws import prices, requests
from imagenet18.providers.aws import site as names
from imagenet18.providers.aws.requests import Order
from imagenet18.providers.aws.site import Site
from imagenet18.store.s3 import split_url

# Huge pages make libfabric fail when a loader forks.
NODE_ENV = REMOTE_ENV | {"OMP_NUM_THREADS": "1", "FI_EFA_USE_HUGE_PAGE": "0"}
_SETUP = (
    "check credentials, type, quota, image, subnet, data and bucket; show the price, and ask",
    "make the bucket and the instance profile if they are missing, and this run's groups and keys",
    "rent all the machines or none, in the first zone that has them; each arms its own deadline",
    "tune the network and limits, mount the instance store, install missing Python packages",
)


def describe(
    options: Options,
    site: Site,
    found: tuple[NodeFacts, ...],
    tuned_machines: int | None,
    device: str | None,
) -> Fleet:
    """`found` is what the machines have said of themselves, once there are any."""
    instance = site.instance
    _check_options(options, instance, device)
    machines = options.machines or tuned_machines or 16
    data, source = place_data(options.data, f"{names.SCRATCH}/data")
    expected, ceiling = prices.hourly(options, site) or (None, None)
    market = "spot" if options.spot else options.capacity_reservation or "on demand"
    priced = "as AWS quotes it now" if site.priced_live else f"by the table of {TABLE_DATE}"
    if options.spot and not site.spot_usd_per_hour:
        priced += ", on demand: spot prices need credentials"
    waiting = NodeFacts(options.python or names.PYTHON, env=NODE_ENV, interface=options.interface)
    return Fleet(
        summary=f"{machines} x {instance.name}, each {instance.gpus} x {instance.gpu}, "
        f"{market}, in {site.region}",
        nodes=found or (waiting,) * machines,
        gpus_per_machine=options.gpus_per_machine or min(max(instance.gpus, 1), 8),
        on_gpu=device != "cpu",
        data=data,
        compile_cache=f"{names.SCRATCH}/compile-cache",
        data_source=source,
        train_images=site.train_images,
        first_phase_gb=site.first_phase_gb,
        setup=_SETUP,
        notes=tuple(_notes(options, site)),
        details={
            "Price": f"${expected * machines:,.2f} an hour, {priced}" if expected else "unknown",
            "Results": requests.output_root(options, site),
            "Profile": options.instance_profile or names.NODE_ROLE,
        },
        instance=instance,
        hourly_usd=expected and expected * machines,
        priced=priced,
        ceiling_hourly_usd=ceiling and ceiling * machines,
    )


def planned_requests(order: Order) -> list[dict[str, Any]]:
    options, site = order.options, order.site
    groups = list(options.security_group) or ["<GROUP>"]
    calls = [] if options.instance_profile else [("PutRolePolicy", requests.node_policy(order))]
    if not options.security_group:
        ssh = requests.ssh_rule(groups[0], options.ssh_cidr or site.ssh_cidr)
        calls += [
            ("CreateSecurityGroup", requests.security_group(order)),
            ("AuthorizeSecurityGroupIngress", requests.group_rule(groups[0])),
            ("AuthorizeSecurityGroupEgress", requests.group_rule(groups[0])),
            ("AuthorizeSecurityGroupIngress", ssh),
        ]
    if order.wants_placement_group:
        calls.append(("CreatePlacementGroup", requests.placement_group(order)))
    user_data = "<cloud-config: setup_scripts/boot.sh, the deadline, and this run's keys>"
    rental = requests.run_instances(order, site.subnets[0], groups, user_data)
    calls.append(("RunInstances", rental))
    return [{"operation": operation, "parameters": request} for operation, request in calls]


def _check_options(options: Options, instance: InstanceType, device: str | None) -> None:
    requests.user_tags(options)
    parse_duration(options.keep, "--keep")
    if options.output:
        split_url(options.output)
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
    if device != "cpu" and (options.gpus_per_machine or 0) > instance.gpus:
        raise UsageError(
            f"{instance.name} has only {instance.gpus} GPUs", "lower --gpus-per-machine"
        )
    try:
        IPv4Network(options.ssh_cidr or "0.0.0.0/32")
    except ValueError as error:
        raise UsageError(f"--ssh-cidr: {error}", "write it as 203.0.113.7/32") from None
    if options.ssh_cidr and "/" not in options.ssh_cidr:
        raise UsageError("--ssh-cidr has no mask", f"write {options.ssh_cidr}/32")


def _notes(options: Options, site: Site) -> list[str]:
    name, notes = site.instance.name, []
    if name in RETIRED and not site.checked:
        notes.append("AWS retired P3; where it is not offered, a launch proposes p4d.24xlarge.")
    if not site.instance.vcpus:
        notes.append(
            f"{name} is not in the offline table; a launch asks AWS for its GPUs and price."
        )
    if options.spot:
        notes.append(
            "EC2 may take spot machines back. While this command follows the run, it restarts it. "
            "Otherwise the rest save and end themselves, and `imagenet18 resume` continues."
        )
    return notes
