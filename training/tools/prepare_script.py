"""prepare.py SOURCE DEST: the script that `data prepare --on-aws` runs on its machine."""

import gzip
import hashlib
import json
import os
import posixpath
import shutil
import signal
import sys
import tarfile
import tempfile
import time
import zipfile
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from imagenet18 import web
from imagenet18.errors import Error, UsageError
from imagenet18.formats import packing_job
from imagenet18.formats.files import atomic_write
from imagenet18.formats.packing_job import URL_VARIABLE, PackingJob, is_web_url, public_url
from imagenet18.text import amount, warn
from training.data.classes import ARCHIVE
from training.tools.prepare import prepare


def main(source: str, destination: str) -> int:
    # Unwinding finishes the upload in progress, whose parts S3 would otherwise keep and bill.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    job = PackingJob(**json.loads(Path(packing_job.FILE).read_bytes()))
    answer = Path(os.environ["IMAGENET18_RESULTS"], packing_job.ANSWER_FILE)
    answer.unlink(missing_ok=True)  # an earlier attempt's
    try:
        summary = _pack(source, destination, job)
    except UsageError as error:
        fix = error.fix.replace("make room", "give a larger --disk-gb")
        atomic_write(answer, json.dumps({"problem": error.problem, "fix": fix}).encode())
        warn(f"Error: {UsageError(error.problem, fix)}")
        return os.EX_DATAERR  # the run is not restarted
    except (Error, OSError) as error:
        warn(f"Error: {error}")
        return 1
    atomic_write(answer, json.dumps(summary).encode())
    warn(f"The pack in {destination} is complete")
    return 0


def _pack(source: str, destination: str, job: PackingJob) -> dict[str, Any]:
    scratch = Path(job.scratch)
    temporary = scratch / "tmp"
    shutil.rmtree(temporary, ignore_errors=True)
    temporary.mkdir(parents=True)
    tempfile.tempdir = str(temporary)  # shards are made there, and /tmp may be in memory
    here = {given: _unpack_table(given, copy, temporary) for given, copy in job.tables.items()}
    if is_web_url(source):
        here[source] = str(download(os.environ.get(URL_VARIABLE, source), scratch / "download"))
    arguments = dict(job.arguments)
    arguments["labels"] = [here.get(given, given) for given in arguments.get("labels", [])]
    try:
        return prepare(here.get(source, source), destination, **arguments)
    except Error as error:
        for given, path in here.items():  # the user knows these files by other names
            error.problem = error.problem.replace(path, given)
        raise


def _unpack_table(given: str, copy: str, folder: Path) -> str:
    """Returns the table's path here. It keeps its name, which may say what split it is for."""
    path = Path(tempfile.mkdtemp(dir=folder), Path(given).name)
    with gzip.open(copy) as packed, path.open("wb") as table:
        shutil.copyfileobj(packed, table)
    return str(path)


def download(url: str, folder: Path) -> Path:
    """Returns the file, alone in a folder under `folder`. An earlier call's work is kept."""
    done = folder / "done"
    done.mkdir(parents=True, exist_ok=True)
    if path := next(done.iterdir(), None):
        return path
    partial = folder / "partial"
    web.download(url, partial)
    with partial.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    warn(f"Downloaded {amount(partial.stat().st_size)}, with SHA-256 {digest}")
    # A pack knows its source by size and date. With a date made from the content, another
    # machine's download continues a half-made pack, and a changed file does not.
    os.utime(partial, ns=(time.time_ns(), int(digest[:15], 16)))
    return partial.rename(done / _name(url, partial))


def _name(url: str, path: Path) -> str:
    """Returns the URL's last part, with an extension by the file's content if it has none."""
    name = posixpath.basename(unquote(urlsplit(url).path)).lstrip(".") or "download"
    if ARCHIVE.search(name) or name.lower().endswith(".parquet"):
        return name
    if tarfile.is_tarfile(path):  # compressed or not
        return f"{name}.tar"
    if zipfile.is_zipfile(path):
        return f"{name}.zip"
    with path.open("rb") as file:
        if file.read(4) == b"PAR1":
            return f"{name}.parquet"
    raise UsageError(
        f"{public_url(url)} is not a dataset", "give the direct link to a zip, tar or Parquet file"
    )


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
