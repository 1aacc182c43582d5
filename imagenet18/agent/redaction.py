"""Keeps the values of secrets out of logs and messages."""

import os
from collections.abc import Iterable
from contextlib import suppress
from typing import IO

NAMES_VARIABLE = "IMAGENET18_SECRETS"


def redact(content: bytes, secrets: Iterable[str]) -> bytes:
    for secret in sorted(secrets, key=len, reverse=True):
        content = content.replace(os.fsencode(secret), b"***")
    return content


def copy_redacted(source: IO[bytes], descriptor: int, secrets: list[str]) -> None:
    """Copies a pipe as it fills, holding back any ending that may be the start of a secret."""
    starts = [os.fsencode(secret)[:n] for secret in secrets for n in range(1, len(secret))]
    pending = b""
    while True:
        chunk = os.read(source.fileno(), 1 << 16)
        pending = redact(pending + chunk, secrets)
        held = max((len(start) for start in starts if chunk and pending.endswith(start)), default=0)
        with suppress(OSError):  # on a full disk, the pipe must still be drained
            os.write(descriptor, pending[: len(pending) - held])
        pending = pending[len(pending) - held :]
        if not chunk:
            return
