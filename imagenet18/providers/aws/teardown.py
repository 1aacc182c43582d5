"""Ends what a run made on AWS, found by its tag. Nothing without that tag is ever touched."""

import math
import time
from typing import Any

from imagenet18.errors import Error
from imagenet18.formats.record import Record
from imagenet18.providers.aws import access, shared
from imagenet18.providers.aws.account import DENIED, Account, AwsError, tags_of
from imagenet18.providers.aws.patience import patiently
from imagenet18.providers.aws.site import ATTEMPT_TAG, ID_TAG
from imagenet18.providers.base import Ledger, Tell
from imagenet18.units import plural

_VISIBLE_WITHIN_SECONDS = 90  # how long EC2 is given to list what it may have started
_LISTED_FOR_SECONDS = 1800  # a terminated instance stays listed for about an hour
_TERMINATION_SECONDS = 1200
_IN_USE = ("DependencyViolation", "InvalidPlacementGroup.InUse")


def end_instances(account: Account, run: Ledger, tell: Tell) -> None:
    """Returns once EC2 has confirmed every termination. An empty listing alone proves nothing."""
    cloud, now = run.record.cloud, time.time()
    recent = now - run.record.attempts[-1].started < _LISTED_FOR_SECONDS
    expected = set(cloud.get("instances", []) if recent else [])
    doubt_seconds = _VISIBLE_WITHIN_SECONDS - (now - (cloud.get("unanswered_since") or 0))
    alive: set[str] = set()
    told = False
    for spent in patiently(_TERMINATION_SECONDS):
        try:
            listed = _instances(account, run.record)
            states = {each["InstanceId"]: each["State"]["Name"] for each in listed}
            alive = {id for id, state in states.items() if state != "terminated"}
            unseen = expected - states.keys() if spent < 3 * _VISIBLE_WITHIN_SECONDS else set()
            _terminate(account, unseen | {id for id in alive if states[id] != "shutting-down"})
        except AwsError as error:
            if spent > 60:
                raise _still_there(run, error.problem) from error
            continue
        asked_for = sum(each.get("ClientToken") == cloud.get("token") for each in listed)
        in_doubt = spent < doubt_seconds and asked_for < run.record.machines
        if not (alive or unseen or in_doubt):
            run.save(cloud=cloud | {"instances": [], "unanswered_since": None, "held_until": 0})
            return
        if alive and not told:
            told = True
            tell(f"Terminating {plural(len(alive), 'machine')}; billing stops at shutdown.")
    raise _still_there(run, f"{', '.join(sorted(alive))} did not terminate")


def all_ended(account: Account, run: Ledger) -> bool:
    listed = account.instances({f"tag:{ID_TAG}": run.record.id})
    old = time.time() - run.record.attempts[-1].started > _LISTED_FOR_SECONDS
    cloud = run.record.cloud
    accounted_for = set(cloud.get("instances", [])) <= {each["InstanceId"] for each in listed}
    trusted = old or (accounted_for and not cloud.get("unanswered_since"))
    return trusted and all(each["State"]["Name"] == "terminated" for each in listed)


def remove_the_rest(account: Account, run: Ledger, patience: float) -> None:
    """The groups, the nodes' access and the keys. A group may stay in use for a while."""
    if run.is_superseded():
        return
    record = run.record
    if record.cloud.get("grants", True):
        try:
            shared.revoke_node_access(account, record.id)
        except AwsError as error:
            if "grants" in record.cloud or error.code not in DENIED:
                raise
    ours = {f"tag:{ID_TAG}": record.id}
    placements = account.describe("DescribePlacementGroups", "PlacementGroups", ours)
    groups = {group["GroupId"] for group in access.own_groups(account, record.id)}
    for placement in placements:
        name = {"GroupName": placement["GroupName"]}
        _delete(account, "DeletePlacementGroup", "InvalidPlacementGroup.Unknown", name, patience)
    for group in groups | set(filter(None, [record.cloud.get("group")])):
        _delete(
            account, "DeleteSecurityGroup", "InvalidGroup.NotFound", {"GroupId": group}, patience
        )
    for name_of_file in (access.KEY_FILE, access.PIN_FILE):
        (run.folder / name_of_file).unlink(missing_ok=True)
    run.save(released=True, cloud=run.record.cloud | {"group": None})


def _instances(account: Account, record: Record) -> list[dict[str, Any]]:
    """Not those of a later attempt, which another computer may have started meanwhile."""
    listed = account.instances({f"tag:{ID_TAG}": record.id})
    known = record.attempt if record.schedule else math.inf  # a record from tags alone knows none
    return [each for each in listed if int(tags_of(each).get(ATTEMPT_TAG, 0)) <= known]


def _terminate(account: Account, ids: set[str]) -> None:
    # An id that EC2 does not know yet fails the whole call, and the next round repeats it.
    if ids:
        late = ["InvalidInstanceID.NotFound"]
        account.call("ec2", "TerminateInstances", {"InstanceIds": sorted(ids)}, tolerate=late)


def _delete(
    account: Account, operation: str, gone: str, which: dict[str, Any], patience: float
) -> None:
    for spent in patiently(patience + 60):
        try:
            account.call("ec2", operation, which, tolerate=[gone])
            return
        except AwsError as error:
            if error.code not in _IN_USE or spent >= patience:
                raise


def _still_there(run: Ledger, why: str) -> Error:
    return Error(
        f"the machines of {run.record.run} may still be running: {why}",
        "run `imagenet18 down` again. Left alone, they end themselves by their deadline",
    )
