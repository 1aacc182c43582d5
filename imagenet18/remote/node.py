"""The interface to a node. Everything that a run does to a machine goes through it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

from imagenet18.errors import Error
from imagenet18.store.base import Store

T = TypeVar("T")
R = TypeVar("R")


class UnreachableError(Error):
    """A node did not answer. That says nothing about whether it is still training."""


@dataclass(frozen=True)
class Result:
    status: int
    stdout: bytes
    stderr: bytes

    @property
    def complaint(self) -> str:
        lines = (self.stderr or self.stdout).decode(errors="replace").strip().splitlines()
        return "\n".join(lines[-10:]) or f"exit status {self.status}"


class Node(Protocol):
    def run(
        self,
        argv: Sequence[str],
        *,
        cwd: str | None = None,
        stdin: bytes = b"",
        timeout: float = 60,
    ) -> Result:
        """Raises UnreachableError when `timeout` seconds pass. Files are sent as `stdin`."""

    def files(self, folder: str) -> Store: ...


def in_parallel(action: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Results in the items' order. An error or Ctrl-C does not wait for the slower calls."""
    from concurrent.futures import ThreadPoolExecutor

    pool = ThreadPoolExecutor(max_workers=64)
    try:
        return list(pool.map(action, items))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
