"""Classifies a rank's exception: a known cause, a consequence of another failure, or a bug."""

import errno
import re
import time

from imagenet18.agent.redaction import redact_text
from imagenet18.errors import Error
from imagenet18.formats.job import SECONDARY_ERROR
from imagenet18.formats.states import Failure

_OUT_OF_MEMORY = re.compile(
    r"OutOfMemoryError|CUDA (error: )?out of memory|ALLOC_FAILED|Cuda failure (2 )?'out of memory'"
)


def explain(error: Exception) -> Error | None:
    """Returns an Error with a fix, if the cause is a known one."""
    text = f"{type(error).__name__}: {error}"
    if isinstance(error, Error):
        return error
    if re.search(_OUT_OF_MEMORY, text):
        return Error(
            "the GPU is out of memory",
            "add `-- --micro-batch N`, with N below the plan's batch; the global batch stays. "
            "Or end whatever else is using this GPU",
        )
    if "/dev/shm" in text and re.search("No space left|shared memory", text):  # as NCCL says it
        return Error(
            "/dev/shm is out of room", "enlarge it; in Docker, --shm-size=16g or --ipc=host"
        )
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return Error(
            "the disk is full. The checkpoints that were already written are whole",
            "make room, or on rented machines raise --disk-gb; then `imagenet18 resume`",
        )
    return None


def failure_of(error: Exception, rank: int) -> Failure:
    if known := explain(error):
        return Failure(redact_text(str(known)), time.time(), rank, non_retryable=True)
    message = redact_text(f"{type(error).__name__}: {error}").strip()
    return Failure(message, time.time(), rank, secondary=bool(SECONDARY_ERROR.search(message)))
