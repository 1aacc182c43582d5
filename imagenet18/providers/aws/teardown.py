"""Ends what a run made on AWS, found by its tag. Nothing without that tag is ever touched."""

import math
import time
from typing import Any

from imagenet18.debug import ignoring
from imagenet18.errors import Error
from imagenet18.formats.record import RunRecord
from imagenet18.plan.options import seconds_in
from imagenet18.polling import poll
from imagenet18.providers.aws import access, iam
from imagenet18.providers.aws.account import DENIED, Account, AwsError, tags_of
from imagenet18.providers.aws.config import ATTEMPT_TAG, ID_TAG, AwsHandle, AwsOptions, save_handle
from imagenet18.providers.base import Log, RunContext
from imagenet18.text import plural

_VISIBLE_WITHIN_SECONDS = 90  # how long EC2 is given to list what it may have started
_LISTED_FOR_SECONDS = 1800  # a terminated instance stays listed for about an hour
_CONFIRMATION_SECONDS = 600
# Neither is billed, and a GPU instance stays in the first for many minutes.
_ENDED = ("shutting-down", "terminated")
_IN_USE = ("DependencyViolation", "InvalidPlacementGroup.InUse")


class UnconfirmedError(Error):
    """EC2 has not confirmed that the machines are ended."""


def end_instances(account: Account, run: RunContext, log: Log) -> bool:
    """Terminates the instances, and waits until EC2 says so. An empty listing is no proof.

    Returns whether the last request for machines has brought any.
    """
    record, handle, now = run.record, AwsHandle.of(run.record), time.time()
    recent = now - record.attempts[-1].started < _LISTED_FOR_SECONDS
    expected = set(handle.instances if recent else [])
    doubt_seconds = _VISIBLE_WITHIN_SECONDS - (now - (handle.unanswered_since or 0))
    why, logged = "", False
    for spent in poll(_CONFIRMATION_SECONDS):
        try:
            listed = _instances(account, record)
            states = {each["InstanceId"]: each["State"]["Name"] for each in listed}
            alive = {id for id, state in states.items() if state not in _ENDED}
            unseen = expected - states.keys() if spent < 3 * _VISIBLE_WITHIN_SECONDS else set()
            if unseen and _may_be_handed_over(record):
                expected -= (theirs := _tagged_for_another_run(account, record, unseen))
                unseen -= theirs
            terminate(account, unseen | alive)
        except AwsError as error:
            if _was_refused(record):
                raise
            if not _may_be_handed_over(record):
                with ignoring(AwsError):  # the ids that we know need no listing
                    terminate(account, set(handle.instances))
            why = error.problem
            if spent > 60:
                break
            continue
        asked_for = sum(each.get("ClientToken") == handle.token for each in listed)
        if not (alive or unseen or (spent < doubt_seconds and asked_for < record.machines)):
            save_handle(run, instances=[], unanswered_since=None)
            return asked_for > 0
        if alive and not logged:
            logged = True
            log(f"Giving back {plural(len(alive), 'machine')}")
        why = f"{', '.join(sorted(alive))} did not terminate"
    raise UnconfirmedError(
        f"the machines of {record.run} may still be running: {why}",
        "run `imagenet18 down` again. Left alone, they end themselves by their deadline",
    )


def all_ended(account: Account, record: RunRecord) -> bool:
    handle, listed = AwsHandle.of(record), _owned_instances(account, record)
    old = time.time() - record.attempts[-1].started > _LISTED_FOR_SECONDS
    accounted_for = set(handle.instances) <= {each["InstanceId"] for each in listed}
    trusted = old or (accounted_for and not handle.unanswered_since)
    return trusted and all(each["State"]["Name"] in _ENDED for each in listed)


def remove_the_rest(account: Account, run: RunContext) -> bool:
    """Removes the groups, the nodes' access and the keys, unless a later attempt uses them.

    A group is in use until its instances have terminated. If one is, the handle says `leftovers`.
    """
    if run.is_superseded():
        return False
    record, handle = run.record, AwsHandle.of(run.record)
    try:
        if handle.grants is not False:
            iam.revoke_node_access(account, record.id)
    except AwsError as error:
        if handle.grants or error.code not in DENIED:
            raise
    ours = {f"tag:{ID_TAG}": record.id}
    groups = {handle.group, *(each["GroupId"] for each in access.own_groups(account, record.id))}
    deleted = [
        _delete(
            account, "PlacementGroup", "InvalidPlacementGroup.Unknown", GroupName=each["GroupName"]
        )
        for each in account.describe("DescribePlacementGroups", "PlacementGroups", ours)
    ]
    deleted += [
        _delete(account, "SecurityGroup", "InvalidGroup.NotFound", GroupId=group)
        for group in filter(None, groups)
    ]
    for file in (access.KEY_FILE, access.PIN_FILE):
        with ignoring(OSError):
            (run.folder / file).unlink(missing_ok=True)
    save_handle(run, group=None, leftovers=not all(deleted))
    return True


def _owned_instances(account: Account, record: RunRecord) -> list[dict[str, Any]]:
    """Lists a run's instances, less those that it has handed over to another run."""
    listed = account.instances({f"tag:{ID_TAG}": record.id})
    handed_over = AwsHandle.of(record).handed_over
    return [each for each in listed if each["InstanceId"] not in handed_over]


def _instances(account: Account, record: RunRecord) -> list[dict[str, Any]]:
    """Lists a run's own instances, less those of a later attempt that another computer started."""
    known = record.attempt if record.has_workload else math.inf
    owned = _owned_instances(account, record)
    return [each for each in owned if int(tags_of(each).get(ATTEMPT_TAG, 0)) <= known]


def _was_refused(record: RunRecord) -> bool:
    """Whether EC2 has refused the attempt's every request."""
    return record.has_workload and not record.attempts[-1].machines


def _may_be_handed_over(record: RunRecord) -> bool:
    """Whether `--on` may have taken the machines since this copy of the record was read."""
    keeps = seconds_in(AwsOptions.of(record.options).keep)
    return bool(keeps) and any(attempt.paid_until for attempt in record.attempts)


def _tagged_for_another_run(account: Account, record: RunRecord, ids: set[str]) -> set[str]:
    listed = account.instances({"instance-id": sorted(ids)})
    return {e["InstanceId"] for e in listed if tags_of(e).get(ID_TAG, record.id) != record.id}


def terminate(account: Account, ids: set[str]) -> None:
    # An id that EC2 does not know yet fails the whole call, and the next round repeats it.
    if ids:
        late = ["InvalidInstanceID.NotFound"]
        account.call("ec2", "TerminateInstances", {"InstanceIds": sorted(ids)}, tolerate=late)


def _delete(account: Account, kind: str, gone: str, **which: str) -> bool:
    """Deletes a group. Returns False if it is still in use."""
    try:
        account.call("ec2", f"Delete{kind}", which, tolerate=[gone])
    except AwsError as error:
        if error.code not in _IN_USE:
            raise
        return False
    return True
