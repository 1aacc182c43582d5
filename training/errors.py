"""Explains what went wrong in a rank or a tool: a missing extra, another known cause, or a bug."""

import errno
import gc
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager

from imagenet18.agent.redaction import redact_text
from imagenet18.errors import Error, UsageError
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


def missing(package: str | None, extra: str) -> UsageError:
    return UsageError(
        f"{package} is not installed; it comes with imagenet18's `{extra}` extra",
        f'install it: pip install ".[{extra}]" in a checkout of imagenet18',
    )


@contextmanager
def needing(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise missing(error.name, extra) from error


@contextmanager
def importing() -> Iterator[None]:
    """Pauses the garbage collector during imports, which saves a second for torch."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
