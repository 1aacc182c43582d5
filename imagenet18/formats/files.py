"""Files that are written whole or not at all, and that say which version of a format they hold."""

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
    draft = path.with_name(f".{path.name[:100]}.{secrets.token_hex(4)}.part")
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def atomic_write(path: Path, content: bytes, mode: int = 0o666) -> None:
    with replacing(path) as draft:
        descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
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
    """The part of `content` that a dataclass knows. New keys alone never need a new version."""
    return {field.name: content[field.name] for field in fields(kind) if field.name in content}
