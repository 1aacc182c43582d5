"""Reads a file at an http(s) URL, which may be a secret: its size, or all of it."""

import base64
import errno
import time
from http import HTTPStatus
from http.client import HTTPException, HTTPResponse
from pathlib import Path
from urllib.error import HTTPError
from urllib.parse import quote, unquote_to_bytes, urlsplit
from urllib.request import Request, urlopen

from imagenet18.errors import Error, UsageError
from imagenet18.formats.packing_job import public_url
from imagenet18.text import amount, warn

_REFUSALS = (400, 401, 403, 404, 410)
_WORTH_RETRYING = (408, 425, 429)
_CHECK_THE_URL = "check the URL, and quote it for the shell; a signed one may have expired"
_TRIES = 8  # in a row, that get no further
_REPORT_SECONDS, _SILENCE_SECONDS = 30, 120
_BLOCK = 1 << 20


def check_url(url: str) -> None:
    """Raises for a malformed URL, without repeating it, since it may be a secret."""
    try:
        parts = urlsplit(url)
        usable = parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable:
        raise UsageError("SOURCE is not a usable URL", "write https://HOST/PATH")


def download_size(url: str) -> int | None:
    """Returns the file's bytes, if its server says. Raises if the server will not give it."""
    shown = public_url(url)
    try:
        # Not a HEAD, which a URL that is signed for a GET refuses.
        with _get(url, {"Range": "bytes=0-0"}, timeout=20) as response:
            headers, partial = response.headers, response.status == 206
    except (OSError, HTTPException) as error:
        if isinstance(error, HTTPError) and error.code in _REFUSALS:
            raise UsageError(
                f"{shown} answers {error.code} {error.reason}", _CHECK_THE_URL
            ) from None
        # The machine may reach a host that this computer cannot.
        warn(f"Warning: {shown} could not be tried from this computer: {_reason(error)}")
        return None
    if headers.get_content_type() == "text/html":
        raise UsageError(f"{shown} is a web page", "give the direct link to an archive")
    size = headers.get("Content-Range" if partial else "Content-Length", "").rpartition("/")[2]
    return int(size) if size.isdecimal() else None


def download(url: str, path: Path) -> None:
    """Downloads to `path`, continuing after a broken connection or an earlier call."""
    furthest, failures = _size(path), 0
    warn(f"Downloading {public_url(url)}")
    while why := _try_download(url, path):
        failures = 1 if _size(path) > furthest else failures + 1
        furthest = max(furthest, _size(path))
        if failures == _TRIES:
            raise Error(f"cannot download {public_url(url)}: {why}")
        warn(f"{why}; trying again from {amount(_size(path))}")
        time.sleep(min(2 ** (failures - 1), 60))


def _try_download(url: str, path: Path) -> str | None:
    """Returns why the file is not whole yet. Raises if another try would do no better."""
    problem = f"cannot download {public_url(url)}"
    etag_file = path.with_suffix(".etag")
    headers = {"Range": f"bytes={_size(path)}-"} if _size(path) else {}
    etag = etag_file.read_text() if etag_file.exists() else ""
    if headers and etag.startswith('"'):  # a weak one may not be used for a range
        headers["If-Range"] = etag
    try:
        with _get(url, headers, _SILENCE_SECONDS) as response:
            if response.status != HTTPStatus.PARTIAL_CONTENT:  # no ranges, or the file has changed
                path.write_bytes(b"")
                etag_file.write_text(response.headers.get("ETag", ""))
            _append(response, path)
            return "the connection broke" if response.length else None
    except HTTPError as error:
        if error.code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            path.unlink(missing_ok=True)
        elif error.code < 500 and error.code not in _WORTH_RETRYING:
            raise UsageError(f"{problem}: {error}", _CHECK_THE_URL) from None
        return str(error)
    except (OSError, HTTPException) as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise UsageError(f"{problem}: the disk is full", "make room") from None
        return _reason(error)


def _append(response: HTTPResponse, path: Path) -> None:
    reported = time.monotonic()
    with path.open("ab") as file:
        while block := response.read1(_BLOCK):
            file.write(block)
            if time.monotonic() > reported + _REPORT_SECONDS:
                reported = time.monotonic()
                warn(f"Downloading: {amount(file.tell())} so far")


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _reason(error: Exception) -> str:
    """Says why a request failed. The error's own text might hold the URL."""
    return str(getattr(error, "reason", type(error).__name__))


def _get(url: str, headers: dict[str, str], timeout: float) -> HTTPResponse:
    """Sends a GET, through any proxy in the environment. A redirect does not get the login."""

    parts = urlsplit(quote(url, safe="%:/?#[]@!$&'()*+,;="))  # a request cannot hold a space
    login, _, host = parts.netloc.rpartition("@")
    request = Request(parts._replace(netloc=host).geturl(), headers=headers)
    request.add_header("User-Agent", "imagenet18")
    if login:
        basic = base64.b64encode(unquote_to_bytes(login)).decode()
        request.add_unredirected_header("Authorization", f"Basic {basic}")
    response: HTTPResponse = urlopen(request, timeout=timeout)
    return response
