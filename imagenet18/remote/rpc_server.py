"""Answers requests on a node for as long as its input stays open.

Each request then costs one round trip, where a new channel would cost three and a login shell.
It is sent as source, to whichever Python the node has, from 3.6 on: it imports nothing of ours.

A message, either way, is a line of JSON and then `size` bytes.
"""

import contextlib
import io
import json
import os
import subprocess
import sys
from pathlib import Path
from subprocess import PIPE
from typing import IO, Any, Dict, Iterator, List, Optional, Tuple

READY = b"imagenet18 server ready"
_BLOCK = 1 << 20

Answer = Tuple[Dict[str, Any], IO[bytes], int]


def run(body: Iterator[bytes], argv: List[str], cwd: Optional[str], timeout: float) -> Answer:
    stdin = b"".join(body)
    try:
        done = subprocess.run(argv, cwd=cwd, input=stdin, stdout=PIPE, stderr=PIPE, timeout=timeout)  # noqa: UP022
    except OSError as error:
        done = subprocess.CompletedProcess(argv, 127, b"", str(error).encode())
    both = done.stdout + done.stderr
    return {"status": done.returncode, "split": len(done.stdout)}, io.BytesIO(both), len(both)


def walk(body: Iterator[bytes], path: str, deep: bool) -> Answer:
    found = []
    for file in Path(path).glob("**/*" if deep else "*"):
        with contextlib.suppress(FileNotFoundError):
            if file.is_file():
                status = file.stat()
                name = str(file.relative_to(path)).encode("utf-8", "surrogateescape")
                text = name.decode("utf-8", "surrogateescape")  # undoes `native`
                found.append([text, status.st_size, status.st_mtime])
    return {"files": found}, io.BytesIO(), 0


def read(body: Iterator[bytes], path: str, offset: int, limit: Optional[int]) -> Answer:
    try:
        file = Path(path).open("rb")  # noqa: SIM115 (closed once it is sent)
    except FileNotFoundError:
        return {"found": False}, io.BytesIO(), 0
    file.seek(offset)
    left = max(0, os.fstat(file.fileno()).st_size - offset)
    return {"found": True}, file, left if limit is None else min(left, limit)


def write(body: Iterator[bytes], path: str) -> Answer:
    target = Path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    tmp = target.with_name(f".{target.name[:50]}.{os.urandom(4).hex()}.part")
    try:
        with tmp.open("wb") as file:
            file.writelines(body)
        tmp.replace(target)
    finally:
        if tmp.exists():
            tmp.unlink()
    return {}, io.BytesIO(), 0


def blocks(source: IO[bytes], size: int) -> Iterator[bytes]:
    while size:
        block = source.read(min(size, _BLOCK))
        if not block:
            raise EOFError("the stream ended early")
        size -= len(block)
        yield block


def native(value: Any) -> Any:
    """Makes text fit for arguments and paths, which Python 3.6 holds to ASCII in the C locale."""
    if isinstance(value, list):
        return [native(item) for item in value]
    if isinstance(value, str) and sys.getfilesystemencoding() == "ascii":
        return os.fsdecode(value.encode("utf-8", "surrogateescape"))
    return value


def serve(requests: IO[bytes], answers: IO[bytes]) -> None:
    operations: Dict[str, Any] = {"run": run, "walk": walk, "read": read, "write": write}
    answers.write(b"\n" + READY + b"\n")  # after whatever the login scripts printed
    answers.flush()
    for line in requests:
        request = {key: native(value) for key, value in json.loads(line).items()}
        body = blocks(requests, request.pop("size"))
        try:
            head, content, size = operations[request.pop("do")](body, **request)
        except (OSError, subprocess.TimeoutExpired) as error:
            head = {"error": str(error), "errno": getattr(error, "errno", None)}
            content = io.BytesIO()
            size = 0
        for _ in body:
            pass
        with content:
            answers.write(json.dumps(dict(head, size=size)).encode() + b"\n")
            answers.writelines(blocks(content, size))
        answers.flush()


if __name__ == "__main__":
    serve(sys.stdin.buffer, sys.stdout.buffer)
