"""Keeps a fleet after its attempt has ended, and passes it to the next attempt or to a new run."""

import secrets
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from imagenet18.debug import ignoring
from imagenet18.errors import UnreachableError, UsageError
from imagenet18.formats.files import atomic_write
from imagenet18.formats.record import Node, RunRecord
from imagenet18.formats.transitions import Released
from imagenet18.parallel import in_parallel
from imagenet18.plan.options import OnResume, Options, flag
from imagenet18.providers.aws import access, config, renting, requests, teardown
from imagenet18.providers.aws.account import Account
from imagenet18.providers.aws.config import ID_TAG, AwsHandle, AwsOptions, save_handle
from imagenet18.providers.aws.renting import Instance, Rented
from imagenet18.providers.aws.requests import FleetRequest
from imagenet18.providers.base import Job, Log, RunContext
from imagenet18.providers.deploy import call_agent
from imagenet18.remote.connection import Connection

_STALE_CLAIM_SECONDS = 300
_SET_UP_SECONDS = 600  # the lease of a fleet that has just been taken
# Arguments: the lease's file, and seconds. A lease that has run out has begun a shutdown.
_SET_LEASE = (
    'now=$(date +%s); read -r end <"$1" && [ "$end" -gt "$now" ] && echo $((now + $2)) 1<>"$1"'
)
_SET_DEADLINE = 'echo "$2" >"$1.new" && mv "$1.new" "$1"'
# The options that made the machines what they are, and those that are only likely to be the same.
_FIXED = (
    *("region", "machines", "spot", "ami", "disk_gb", "capacity_reservation", "subnet", "zone"),
    *("security_group", "instance_profile", "private_ips", "efa", "placement_group", "workdir"),
)
_DEFAULTS = ("profile", "output", "python", "jump", "ssh_cidr", "wheelhouse", "tag")


def inherit(old: AwsOptions, kept: RunContext, new: AwsOptions) -> AwsOptions:
    """Returns `new` with the kept machines' own options. Raises if it asks for others."""
    record, name = kept.record, kept.record.run
    if not (instance_type := record.attempts[-1].instance_type):
        problem = f"{name} was launched by an older imagenet18, so its deadline cannot be moved"
        raise UsageError(problem, "leave --on out")
    if not (kept.folder / access.KEY_FILE).exists():
        raise UsageError(f"the key for {name}'s machines is on the computer that launched it")
    had: dict[str, Any] = vars(old) | {"machines": record.machines, "instance_type": instance_type}
    given = {key for key in had if getattr(new, key) != getattr(AwsOptions(), key)}
    differing = [key for key in _FIXED if key in given and getattr(new, key) != had[key]]
    if "instance_type" in given and instance_type not in new.instance_types:
        differing.append("instance_type")
    if differing:
        problem = f"{name}'s machines have {flag(differing[0])} {had[differing[0]]}"
        raise UsageError(problem, f"leave {flag(differing[0])} out, or --on")
    defaults = {*_DEFAULTS, *(["data"] if bool(old.script) == bool(new.script) else [])} - given
    return new.changed(on=record.id, **{k: had[k] for k in (*_FIXED, "instance_type", *defaults)})


def claim(account: Account, output: str | None, name: str) -> bool:
    """Returns True to only one of the commands that claim `name`, on any computer."""
    store = account.store(str(output))
    # An old claim with nothing behind it is that of a command that died right after making it.
    while not store.create(name, secrets.token_hex().encode()):
        if (store.age(name) or 0) < _STALE_CLAIM_SECONDS:
            return False
        name += "+"
    return True


def hold(
    nodes: list[Node],
    connect: Callable[[Node], Connection],
    seconds: float,
    deadline: int | None = None,
) -> bool:
    """Ends all that runs on the nodes, and sets their leases. False if one is ending or silent."""

    def hold_one(node: Node) -> bool:
        commands = [["sh", "-c", _SET_LEASE, "sh", config.LEASE_FILE, f"{seconds:.0f}"]]
        if deadline:
            move = ["sh", "-c", _SET_DEADLINE, "sh", config.DEADLINE_FILE, str(deadline)]
            commands.append(["sudo", "-n", *move])
        with ignoring(UnreachableError):
            connection = connect(node)
            call_agent(
                connection, node, "clear"
            )  # or the agent might shorten the lease as it exits
            return all(connection.run(argv).status == 0 for argv in commands)
        return False

    return all(in_parallel(hold_one, nodes))


def reuse(
    account: Account,
    job: Job,
    fleets: list[FleetRequest],
    run: RunContext,
    connect: Callable[[RunContext, Node], Connection],
    log: Log,
) -> Rented | None:
    """Takes the machines of `--on`, or those that the last attempt kept if they will do."""
    owner, record = (job.kept_by, job.kept_by.record) if job.kept_by else (run, job.previous)
    if not record or not (job.kept_by or _kept_the_same(record, job.plan.options)):
        return None
    same = (f for f in fleets if f.resolved.instance.name == record.attempts[-1].instance_type)
    fleet, has_key = next(same, None), (owner.folder / access.KEY_FILE).exists()
    if fleet and has_key and (instances := _running(account, record)):
        _claim_machines(account, record, run)
        deadline = renting.begin_paying(replace(fleet, provisions_rate=False), run)
        if hold(record.nodes, partial(connect, owner), _SET_UP_SECONDS, deadline):
            log(f"Using the machines that {record.run} kept")
            if job.kept_by:
                _hand_over(account, owner, run, fleet)
            return fleet, instances
    if job.kept_by:
        problem = f"the machines that {record.run} kept have ended, or do not answer"
        raise UsageError(problem, "leave --on out, to rent others")
    return None


def _kept_the_same(record: RunRecord, options: Options) -> bool:
    declared = options.declarations()
    names = [name for name in declared if declared[name].on_resume == OnResume.NEW_MACHINES]
    same = all(record.options.get(name) == getattr(options, name) for name in names)
    return same and options.machines == len(record.nodes) and bool(record.kept_until(time.time()))


def _running(account: Account, record: RunRecord) -> list[Instance]:
    """Returns the run's instances in the order of their ranks, if every one is still running."""
    filters = {f"tag:{ID_TAG}": record.id, "instance-state-name": "running"}
    listed = {instance["InstanceId"]: instance for instance in account.instances(filters)}
    found = [listed[node.instance_id] for node in record.nodes if node.instance_id in listed]
    return found if len(found) == len(record.nodes) else []


def _claim_machines(account: Account, record: RunRecord, run: RunContext) -> None:
    handle = AwsHandle.of(record)
    if not claim(account, handle.output, f".machines-{record.attempt}"):
        if run.record.id == record.id:  # so that this resume's rollback leaves them alone
            save_handle(run, instances=[], group=None, handed_over=handle.instances)
        raise UsageError(f"another launch has just taken the machines of {record.run}")


def _hand_over(account: Account, old: RunContext, new: RunContext, fleet: FleetRequest) -> None:
    """Makes the machines, their groups and their keys the new run's."""
    handle, theirs = AwsHandle.of(old.record), {f"tag:{ID_TAG}": old.record.id}
    for file in (access.KEY_FILE, access.PIN_FILE):
        atomic_write(new.folder / file, (old.folder / file).read_bytes(), mode=0o600)
    groups = [
        group["GroupId"]
        for kind in ("SecurityGroups", "PlacementGroups")
        for group in account.describe(f"Describe{kind}", kind, theirs)
    ]
    tagging = {"Resources": [*handle.instances, *groups], "Tags": requests.tags(fleet)}
    account.call("ec2", "CreateTags", tagging)
    save_handle(new, instances=handle.instances, group=handle.group, zone=handle.zone)
    save_handle(old, instances=[], group=None, handed_over=handle.instances, token=None)
    if teardown.remove_the_rest(account, old):
        old.apply(Released())
