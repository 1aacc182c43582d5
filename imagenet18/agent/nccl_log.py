"""Explains a worker that PyTorch's NCCL watchdog aborted, from the node's log."""

import re

from imagenet18.formats.job import Failure

_ABORT = (
    r"\[rank{rank}\]:.*?(?:watchdog thread terminated with exception: "
    r"|(?=Watchdog caught collective operation timeout))(.+)"
)


def watchdog_abort(log: str, rank: int, time: float) -> Failure | None:
    """Returns None if the log shows no abort of this rank.

    The watchdog ends every rank that waits for a lost or hung one, so an abort is a secondary
    failure. The exception is a CUDA error, which is this rank's own.
    """
    if not (found := re.search(_ABORT.format(rank=rank), log)):
        return None
    cause = found[1].strip()[:300]
    return Failure(f"NCCL's watchdog ended it: {cause}", time, rank, echo="CUDA error" not in cause)
