"""Tries a dataset's URL from this computer, before a machine is rented to download it."""

import base64
from http.client import HTTPException
from urllib.error import HTTPError
from urllib.parse import unquote_to_bytes, urlsplit
from urllib.request import Request, urlopen

from imagenet18.errors import UsageError
from imagenet18.formats.packing_job import escaped_url, public_url
from imagenet18.text import warn

_REFUSALS = (400, 401, 403, 404, 410)


def check_url(url: str) -> None:
    """Raises for a malformed URL, without repeating it, since it may be a secret."""
    try:
        usable = (parts := urlsplit(url)).hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable:
        raise UsageError("SOURCE is not a usable URL", "write https://HOST/PATH")


def download_size(url: str) -> int | None:
    """Returns the file's bytes, if its server says. Raises if the server will not give it."""
    shown = public_url(url)
    try:
        with urlopen(_first_byte(url), timeout=20) as response:
            headers, partial = response.headers, response.status == 206
    except (OSError, HTTPException) as error:
        if isinstance(error, HTTPError) and error.code in _REFUSALS:
            fix = "check the URL, and quote it for the shell; a signed one may have expired"
            raise UsageError(f"{shown} answers {error.code} {error.reason}", fix) from None
        # The machine may reach a host that this computer cannot.
        why = getattr(error, "reason", type(error).__name__)
        warn(f"Warning: {shown} could not be tried from this computer: {why}")
        return None
    if headers.get_content_type() == "text/html":
        raise UsageError(f"{shown} is a web page", "give the direct link to an archive")
    size = headers.get("Content-Range" if partial else "Content-Length", "").rpartition("/")[2]
    return int(size) if size.isdecimal() else None


def _first_byte(url: str) -> Request:
    """Returns a GET, since a URL that is signed for one refuses a HEAD."""
    parts = urlsplit(escaped_url(url))
    login, _, host = parts.netloc.rpartition("@")
    headers = {"Range": "bytes=0-0", "User-Agent": "imagenet18"}
    request = Request(parts._replace(netloc=host).geturl(), headers=headers)
    if login:
        basic = base64.b64encode(unquote_to_bytes(login)).decode()
        request.add_unredirected_header("Authorization", f"Basic {basic}")
    return request
