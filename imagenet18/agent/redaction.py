"""Keeps the values of secrets out of logs and messages."""

import json
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import IO
from urllib.parse import quote, quote_plus

_NAMES_VARIABLE = "IMAGENET18_SECRETS"


def environment(secrets: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables for a process that needs the secrets, and may call `redact_text`."""
    return {**secrets, _NAMES_VARIABLE: " ".join(secrets)}


def redact(content: bytes, secrets: Iterable[str]) -> bytes:
    return _hide(content, _spellings(secrets))


def _hide(content: bytes, spellings: list[bytes]) -> bytes:
    for spelling in spellings:
        content = content.replace(spelling, b"***")
    return content


def redact_text(text: str) -> str:
    """Hides the secrets that this process was given."""
    names = os.environ.get(_NAMES_VARIABLE, "").split()
    secrets = filter(None, map(os.environ.get, names))
    return redact(text.encode(errors="surrogateescape"), secrets).decode(errors="replace")


def copy_redacted(source: IO[bytes], descriptor: int, secrets: list[str]) -> None:
    """Copies a pipe as it fills, holding back any ending that may be the start of a secret."""
    spellings = _spellings(secrets)
    pending = b""
    while True:
        chunk = os.read(source.fileno(), 1 << 16)
        pending = _hide(pending + chunk, spellings)
        held = max((_overlap(pending, each) for each in spellings if chunk), default=0)
        with suppress(OSError):  # on a full disk, the pipe must still be drained
            os.write(descriptor, pending[: len(pending) - held])
        pending = pending[len(pending) - held :]
        if not chunk:
            return


def _overlap(content: bytes, spelling: bytes) -> int:
    """Returns the length of the longest ending of `content` that the spelling starts with."""
    start = content.find(spelling[:1], max(0, len(content) - len(spelling) + 1))
    while start >= 0 and not spelling.startswith(content[start:]):
        start = content.find(spelling[:1], start + 1)
    return len(content) - start if start >= 0 else 0


def _spellings(secrets: Iterable[str]) -> list[bytes]:
    """Returns each secret as it is, and as Python, JSON and URLs escape it; the longest first."""
    texts: set[str] = set()
    for secret in secrets:
        raw = os.fsencode(secret)
        texts |= {secret, repr(secret)[1:-1], json.dumps(secret)[1:-1], quote(raw), quote_plus(raw)}
    return sorted(map(os.fsencode, texts), key=len, reverse=True)
