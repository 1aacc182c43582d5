"""Gets back the user's code as it was launched."""

import hashlib
import io
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from imagenet18.errors import Error
from imagenet18.formats.job import CODE_FILE
from imagenet18.plan.workload import Code
from imagenet18.runs.run import Run
from imagenet18.text import amount


def launched_code(run: Run) -> Code | None:
    """Returns the user's code as it was launched, from the run's folder or its artifact store."""
    if not (sha256 := run.record.code):
        return None
    path, store = run.folder / CODE_FILE, run.artifact_store
    archive = path.read_bytes() if path.exists() else store.read(CODE_FILE) if store else b""
    if hashlib.sha256(archive).hexdigest() != sha256:
        raise Error(
            f"{path}, the code that was launched, is missing or damaged", "launch a new run"
        )
    return Code(archive, sha256, f"as it was launched, {amount(len(archive))} compressed")


@contextmanager
def unpacked(code: Code | None) -> Iterator[str | None]:
    """Yields a temporary folder that holds the code as the nodes get it."""
    if not code:
        yield None
        return
    with (
        tempfile.TemporaryDirectory() as folder,
        tarfile.open(fileobj=io.BytesIO(code.archive)) as tar,
    ):
        tar.extraction_filter = lambda member, _: member  # our own archive, checked by its hash
        tar.extractall(folder)
        yield folder
