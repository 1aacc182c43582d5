"""Importing the large, optional packages."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

from imagenet18.errors import UsageError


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
