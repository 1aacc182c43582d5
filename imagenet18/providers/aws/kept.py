"""Keeps a fleet after its attempt has ended, and passes it to the next attempt or to a new run."""

import secrets
import time
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

from imagenet18.debug import ignoring
from imagenet18.declarations import OnResume, flag
from imagenet18.errors import Error, UsageError
from imagenet18.formats.files import atomic_write
from imagenet18.formats.record import Node, RunRecord
from imagenet18.formats.transitions import Released
from imagenet18.parallel import in_parallel
from imagenet18.plan.options import Options
from imagenet18.polling import poll
from imagenet18.providers.aws import access, config, renting, requests, teardown
from imagenet18.providers.aws.account import Account
from imagenet18.providers.aws.config import ID_TAG, AwsHandle, AwsOptions, save_handle
from imagenet18.providers.aws.renting import Instance, Rented
from imagenet18.providers.aws.requests import FleetRequest
from imagenet18.providers.base import Launch, Log, RunContext
from imagenet18.providers.deploy import tell_agent
from imagenet18.remote.connection import Connection

Connect = Callable[[RunContext, Node], Connection]

_STALE_CLAIM_SECONDS = 300
_HAND_OVER_SECONDS = _STALE_CLAIM_SECONDS + 30
_SET_UP_SECONDS = 600  # the lease of a fleet that has just been taken
# Arguments: the lease's file, and seconds. A lease that has run out has begun a shutdown.
_SET_LEASE = (
    'now=$(date +%s); read -r end <"$1" && [ "$end" -gt "$now" ] && echo $((now + $2)) 1<>"$1"'
)
_SET_DEADLINE = 'echo "$2" >"$1.new" && mv "$1.new" "$1"'
# A new run must share the first options with the kept machines. It inherits the rest if left out.
_FIXED = (
    *("region", "machines", "spot", "ami", "disk_gb", "capacity_reservation", "subnet", "zone"),
    *("security_group", "instance_profile", "private_ips", "efa", "placement_group", "workdir"),
)
_DEFAULTS = ("profile", "output", "python", "jump", "ssh_cidr", "wheelhouse", "tag")


def inherit(
    old: AwsOptions, kept: RunContext, new: AwsOptions, typed: Collection[str]
) -> AwsOptions:
    """Returns `new` with the kept machines' options. Raises if a `typed` one asks for others."""
    record, name = kept.record, kept.record.run
    instance_type = record.attempts[-1].instance_type
    if not (kept.folder / access.KEY_FILE).exists():
        raise UsageError(f"the key for {name}'s machines is on the computer that launched it")
    had: dict[str, Any] = vars(old) | {"machines": record.machines, "instance_type": instance_type}
    given = {key for key in had if getattr(new, key) != getattr(AwsOptions(), key)}
    differing = [key for key in _FIXED if key in typed and getattr(new, key) != had[key]]
    if "instance_type" in typed and instance_type not in new.instance_types:
        differing.append("instance_type")
    if differing:
        problem = f"{name}'s machines have {flag(differing[0])} {had[differing[0]]}"
        raise UsageError(problem, f"leave {flag(differing[0])} out, or --on")
    defaults = {*_DEFAULTS, *(["data"] if bool(old.script) == bool(new.script) else [])} - given
    return new.changed(on=record.id, **{k: had[k] for k in (*_FIXED, "instance_type", *defaults)})


def claim(account: Account, output: str | None, name: str) -> str | None:
    """Returns the claim's file to only one of the commands that claim `name`, on any computer."""
    store = account.store(str(output))
    # An old claim with nothing behind it is that of a command that died right after making it.
    while not store.create(name, secrets.token_hex().encode()):
        if (store.age(name) or 0) < _STALE_CLAIM_SECONDS:
            return None
        name += "+"
    return name


def hold(
    run: RunContext, nodes: list[Node], connect: Connect, seconds: float, deadline: int = 0
) -> bool:
    """Ends all that runs on the nodes, and sets their leases. False if one is ending or silent."""
    commands = [["sh", "-c", _SET_LEASE, "sh", config.LEASE_FILE, f"{seconds:.0f}"]]
    if deadline:
        move = ["sh", "-c", _SET_DEADLINE, "sh", config.DEADLINE_FILE, str(deadline)]
        commands.append(["sudo", "-n", *move])

    def hold_one(node: Node) -> bool:
        with ignoring(Error):
            connection = connect(run, node)
            # First, or the agent might shorten the lease as it exits.
            tell_agent(connection, node, "kill")
            return all(connection.run(argv).status == 0 for argv in commands)
        return False

    return all(in_parallel(hold_one, nodes))


def reuse(
    account: Account,
    launch: Launch,
    fleets: list[FleetRequest],
    run: RunContext,
    connect: Connect,
    log: Log,
) -> Rented | None:
    """Takes the machines of `--on`, or those that the last attempt kept if the options match."""
    record = launch.kept_by.record if launch.kept_by else launch.previous
    if not (record and (launch.kept_by or record.kept_until(time.time()))):
        return None
    # A resume claims them even if it wants others, since it then ends them.
    claimed, instances = _claim_machines(account, record, launch.kept_by or run, log)
    same = (f for f in fleets if f.resolved.instance.name == record.attempts[-1].instance_type)
    fleet = next(same, None)
    if launch.kept_by:
        if not (instances and fleet):
            problem = f"the machines that {record.run} kept have ended, or another launch has them"
            raise UsageError(problem, "leave --on out, to rent others")
        _hand_over(account, launch.kept_by, run, fleet, connect, claimed)
    elif not (instances and fleet and _can_reuse(record, launch.plan.options, run)):
        return None
    deadline = renting.start_billing(replace(fleet, provisions_rate=False), run)
    if hold(run, record.nodes, connect, _SET_UP_SECONDS, deadline):
        if launch.kept_by:
            log(f"Using the machines that {record.run} kept")
        else:
            log("Using the same machines again")
        return fleet, instances
    if launch.kept_by:
        raise Error(f"the machines that {record.run} kept have stopped answering")
    return None


def _can_reuse(record: RunRecord, options: Options, run: RunContext) -> bool:
    declared = options.declarations()
    names = [name for name in declared if declared[name].on_resume == OnResume.NEW_MACHINES]
    same = all(record.options.get(name) == getattr(options, name) for name in names)
    has_key = (run.folder / access.KEY_FILE).exists()
    return same and has_key and options.machines == len(record.nodes)


def _claim_machines(
    account: Account, record: RunRecord, owner: RunContext, log: Log
) -> tuple[str, list[Instance]]:
    """Returns the claim and the machines; or no machines, if they have ended or been taken."""
    for spent in poll(_HAND_OVER_SECONDS, longest_pause=2):
        if owner.is_superseded() or not (instances := _running(account, record)):
            return "", []
        if name := claim(account, AwsHandle.of(record).output, f".machines-{record.job}"):
            return name, instances
        if spent < 0.1:
            log(f"Waiting for another command, which is taking the machines of {record.run}")
    raise UsageError(f"another command has claimed the machines of {record.run}")


def _running(account: Account, record: RunRecord) -> list[Instance]:
    """Returns the run's instances in the order of their ranks, if every one is still running."""
    filters = {f"tag:{ID_TAG}": record.id, "instance-state-name": "running"}
    listed = {instance["InstanceId"]: instance for instance in account.instances(filters)}
    found = [listed[node.instance_id] for node in record.nodes if node.instance_id in listed]
    return found if len(found) == len(record.nodes) else []


def _hand_over(
    account: Account,
    old: RunContext,
    new: RunContext,
    fleet: FleetRequest,
    connect: Connect,
    claimed: str,
) -> None:
    """Makes the machines, their groups and their keys the new run's, or leaves all as it was."""
    handle, theirs = AwsHandle.of(old.record), {f"tag:{ID_TAG}": old.record.id}
    try:
        in_parallel(lambda node: connect(old, node).run(["true"]), old.record.nodes)
        for file in (access.KEY_FILE, access.PIN_FILE):
            atomic_write(new.folder / file, (old.folder / file).read_bytes(), mode=0o600)
        groups = [
            group["GroupId"]
            for kind in ("SecurityGroups", "PlacementGroups")
            for group in account.describe(f"Describe{kind}", kind, theirs)
        ]
        tagging = {"Resources": [*handle.instances, *groups], "Tags": requests.tags(fleet)}
        account.call("ec2", "CreateTags", tagging)
    except BaseException:
        with ignoring(Error):
            account.store(str(handle.output)).remove([claimed])
        raise
    save_handle(new, instances=handle.instances, group=handle.group, zone=handle.zone)
    gone = {"handed_over": handle.instances, "successor": new.record.run}
    save_handle(old, False, instances=[], group=None, token=None, **gone)
    with ignoring(Error):  # `ls` or `down` tries again
        if teardown.remove_the_rest(account, old):
            old.apply(Released())
