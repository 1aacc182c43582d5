"""Runs one function on many nodes, regions or files at once."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextvars import copy_context
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")


def in_parallel(action: Callable[[T], R], items: Iterable[T], width: int = 64) -> list[R]:
    """Returns the results in the items' order. The first error, or Ctrl-C, is raised at once.

    It uses daemon threads, since an executor's would block the exit while a host hangs.
    """
    waiting: SimpleQueue[tuple[int, T]] = SimpleQueue()
    finished: SimpleQueue[tuple[int, Any, BaseException | None]] = SimpleQueue()
    abandoned = threading.Event()

    def work() -> None:
        while not abandoned.is_set():
            try:
                index, item = waiting.get_nowait()
            except Empty:
                return
            try:
                finished.put((index, action(item), None))
            except BaseException as error:
                finished.put((index, None, error))

    for numbered in enumerate(items):
        waiting.put(numbered)
    results: list[Any] = [None] * waiting.qsize()
    try:
        for _ in range(min(width, len(results))):
            threading.Thread(target=copy_context().run, args=(work,), daemon=True).start()
        for _ in results:
            index, results[index], error = finished.get()
            if error:
                raise error
    finally:
        abandoned.set()
    return results


def concurrently(*actions: Callable[[], object]) -> None:
    """Runs several functions at once, and raises as `in_parallel` does."""
    in_parallel(lambda action: action(), actions)


def in_background(action: Callable[[], R]) -> Future[R]:
    """Runs a function in a daemon thread."""
    future: Future[R] = Future()

    def work() -> None:
        try:
            future.set_result(action())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=copy_context().run, args=(work,), daemon=True).start()
    return future
