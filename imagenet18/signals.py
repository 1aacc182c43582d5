"""Ties a process to its parent, and notes a signal for later."""

import ctypes
import os
import signal
import sys
import threading
import time

_PR_SET_PDEATHSIG = 1


def die_with_parent(number: int = signal.SIGKILL) -> None:
    """Has this process signalled when its parent ends. On Linux that lasts across exec."""
    parent = os.getppid()
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, number)
        _die_if_orphaned(parent, number)
    else:
        threading.Thread(target=_watch, args=(parent, number), daemon=True).start()


def die_if_gone(pid: int) -> None:
    """Kills this process if `pid` has ended, which `die_with_parent` misses if that came first."""
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        os.kill(os.getpid(), signal.SIGKILL)


def _watch(parent: int, number: int) -> None:
    while True:
        time.sleep(0.5)
        _die_if_orphaned(parent, number)


def _die_if_orphaned(parent: int, number: int) -> None:
    if os.getppid() != parent:
        os.kill(os.getpid(), number)


class SignalFlag:
    """Like `threading.Event`, but with no lock.

    A second signal can run the handler again inside the first, which would deadlock on that lock.
    """

    def __init__(self) -> None:
        self._is_set = False

    def set(self) -> None:
        self._is_set = True

    def is_set(self) -> bool:
        return self._is_set
