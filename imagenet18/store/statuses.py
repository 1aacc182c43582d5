"""Reads how a scheduled job is doing from its results, for its agents and for the launcher."""

from imagenet18.formats.batch import AttemptLog
from imagenet18.formats.job import state_name
from imagenet18.formats.states import NodeStatus
from imagenet18.store.base import Store


def read_attempt_log(store: Store, first_attempt: int) -> AttemptLog:
    store.sizes()  # on NFS, a listing drops the cached answer that a file does not exist
    return AttemptLog.decode(store.read(AttemptLog.file_name(first_attempt)))


def read_statuses(store: Store, machines: int, attempt: int) -> list[NodeStatus | None]:
    """Returns each node's status, or None where it has written none in that attempt."""
    stored = (store.read(state_name(node)) for node in range(machines))
    statuses = [NodeStatus.decode(raw) if raw else None for raw in stored]
    return [status if status and status.attempt == attempt else None for status in statuses]
