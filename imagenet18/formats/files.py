"""Atomic writes, and JSON files that carry a format version."""

import json
import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any

from imagenet18.errors import Error


class NewerFormatError(Error):
    exit_status = 2


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a hidden path to write, which takes the place of `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    tmp = path.with_name(f".{path.name[:50]}.{secrets.token_hex(4)}.part")  # within 255 bytes
    try:
        yield tmp
        tmp.replace(path)
    finally:
        tmp.unlink(missing_ok=True)


def atomic_write(path: Path, content: bytes, mode: int = 0o666) -> None:
    with replacing(path) as tmp:
        descriptor = os.open(tmp, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)


def encode(content: Mapping[str, Any], version: int) -> bytes:
    return json.dumps({"version": version, **content}, indent=2).encode() + b"\n"


def decode(raw: bytes, version: int, origin: object) -> dict[str, Any]:
    try:
        content = json.loads(raw)
    except ValueError as error:
        raise Error(f"{origin} is damaged: {error}") from error
    check_version(content, version, origin)
    return dict(content)


def check_version(content: object, newest: int, origin: object) -> None:
    version = content.get("version") if isinstance(content, dict) else None
    if not isinstance(version, int):
        raise Error(f"{origin} is damaged: it has no format version")
    if version > newest:
        raise NewerFormatError(
            f"{origin} has format version {version}, and this release reads up to {newest}",
            "upgrade imagenet18",
        )


def known_fields(kind: Any, content: Mapping[str, Any]) -> dict[str, Any]:
    """Picks a dataclass's fields from stored content, so that new keys need no new version."""
    return {field.name: content[field.name] for field in fields(kind) if field.name in content}


def renamed(content: Any, **new_names: str) -> Any:
    """Returns a stored table with its keys renamed. Its reader refuses anything else."""
    if not isinstance(content, dict):
        return content
    return {new_names.get(key, key): value for key, value in content.items()}
