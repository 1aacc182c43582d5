"""Downloads a dataset from a URL with curl, continuing after a broken connection."""

import hashlib
import os
import posixpath
import subprocess
import tarfile
import time
import zipfile
from pathlib import Path
from urllib.parse import unquote, urlsplit

from imagenet18.errors import Error, UsageError
from imagenet18.formats.packing_job import escaped_url, public_url
from imagenet18.pdeathsig import die_with_parent
from imagenet18.text import amount, warn
from training.data.splits import ARCHIVE

_TRIES = 8  # in a row, that get no further
_REPORT_SECONDS = 30
_CURL = (
    "curl --disable --silent --show-error --fail --location --globoff --proto =http,https "
    "--connect-timeout 30 --speed-limit 1000 --speed-time 120 --continue-at - "
    "--write-out %{http_code} --config -"
)
_WRITE_FAILED, _CANNOT_CONTINUE = 23, 33  # curl's exit statuses
_WORTH_RETRYING = ("408", "425", "429")


def download(url: str, folder: Path) -> Path:
    """Returns the file, alone in a folder under `folder`. An earlier call's work is kept."""
    (done := folder / "done").mkdir(parents=True, exist_ok=True)
    if path := next(done.iterdir(), None):
        return path
    _fetch(url, partial := folder / "partial")
    with partial.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    warn(f"Downloaded {amount(partial.stat().st_size)}, with SHA-256 {digest}")
    # A pack knows its source by size and date. With a date made from the content, another
    # machine's download continues a half-made pack, and a changed file does not.
    os.utime(partial, ns=(time.time_ns(), int(digest[:15], 16)))
    return partial.rename(done / _name(url, partial))


def _fetch(url: str, path: Path) -> None:
    """Runs curl until the file is whole. curl's own --retry would start again from nothing."""
    furthest, failures = _size(path), 0
    warn(f"Downloading {public_url(url)}")
    while (result := _run_curl(url, path)).returncode:
        why = result.stderr.strip().rpartition("\n")[2]
        problem = f"cannot download {public_url(url)}: {why}"
        if result.returncode == _WRITE_FAILED:
            raise UsageError(problem, "if the disk is full, make room")
        if result.stdout.startswith("4") and result.stdout not in _WORTH_RETRYING:
            raise UsageError(problem, "check the URL; a signed one may have expired")
        failures = 1 if _size(path) > furthest else failures + 1
        furthest = max(furthest, _size(path))
        if failures == _TRIES:
            raise Error(problem)
        if result.returncode == _CANNOT_CONTINUE:  # the server has no ranges, or the file changed
            path.unlink()
        warn(f"{why}; trying again from {amount(_size(path))}")
        time.sleep(min(2 ** (failures - 1), 60))


def _run_curl(url: str, path: Path) -> subprocess.CompletedProcess[str]:
    etag_file = path.with_suffix(".etag")
    etag = etag_file.read_text().strip() if _size(path) and etag_file.exists() else ""
    argv = [*_CURL.split(), "--output", str(path)]
    if not _size(path):
        argv += ["--etag-save", str(etag_file)]
    elif etag.startswith('"'):  # a weak one may not be used for a range
        argv += ["--header", f"If-Range: {etag}"]
    pipe = subprocess.PIPE
    with subprocess.Popen(
        argv, stdin=pipe, stdout=pipe, stderr=pipe, text=True, preexec_fn=die_with_parent
    ) as curl:
        config: str | None = f'url = "{escaped_url(url)}"\n'  # an argument would show in `ps`
        try:
            while True:
                try:
                    out, errors = curl.communicate(config, _REPORT_SECONDS)
                    return subprocess.CompletedProcess(argv, curl.returncode, out, errors)
                except subprocess.TimeoutExpired:
                    config = None
                    warn(f"Downloading: {amount(_size(path))} so far")
        finally:
            curl.kill()


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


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
