"""Checks a host's key against known_hosts. paramiko's reader fails on one odd line."""

import base64
import hmac
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from imagenet18.remote import prompts
from imagenet18.remote.connection import RefusedError
from imagenet18.remote.endpoint import Endpoint


@dataclass(frozen=True)
class KnownKey:
    kind: str
    key: str  # base64
    place: str
    marker: str

    @property
    def revoked(self) -> bool:
        return self.marker == "@revoked"


def listed_name(endpoint: Endpoint) -> str:
    plain = endpoint.address if endpoint.port == 22 else f"[{endpoint.address}]:{endpoint.port}"
    return (endpoint.key_alias or plain).lower()


def known_keys(endpoint: Endpoint) -> list[KnownKey]:
    return [entry for entry in _entries(endpoint) if entry.marker in ("", "@revoked")]


def only_openssh_can_verify(endpoint: Endpoint, key: str) -> bool:
    """Whether a key that is not listed may be vouched for, by a certificate or a look-up."""
    if not endpoint.openssh or any(entry.key == key for entry in known_keys(endpoint)):
        return False
    has_authority = any(entry.marker == "@cert-authority" for entry in _entries(endpoint))
    return has_authority or endpoint.openssh.finds_host_keys


def verify(endpoint: Endpoint, kind: str, key: str, fingerprint: str) -> None:
    known = known_keys(endpoint)
    if any(entry.revoked and entry.key == key for entry in known):
        raise RefusedError(f"the host key of {endpoint} is marked as revoked")
    trusted = [entry for entry in known if not entry.revoked]
    if any(entry.key == key for entry in trusted):
        return
    if trusted:
        raise changed(endpoint, fingerprint, trusted[0].place)
    with prompts.one_at_a_time:
        if not _accepted(endpoint, fingerprint):
            raise unknown(endpoint, f"{kind} {fingerprint}")
        path = Path(endpoint.known_hosts[0])
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        unfinished = path.is_file() and path.read_bytes()[-1:] not in (b"", b"\n")
        with path.open("a") as file:
            if unfinished:
                file.write("\n")
            file.write(f"{listed_name(endpoint)} {kind} {key}\n")


def changed(endpoint: Endpoint, shown: str, place: str) -> RefusedError:
    return RefusedError(
        f"the host key of {endpoint} has changed: {shown} is not the key at {place}. "
        "Someone may be listening in",
        "if you know that the host was reinstalled, remove that line",
    )


def unknown(endpoint: Endpoint, detail: str) -> RefusedError:
    return RefusedError(
        f"the host key of {endpoint} is unknown: {detail}",
        "log in once with ssh and check it, or give --known-hosts FILE",
    )


def _entries(endpoint: Endpoint) -> list[KnownKey]:
    name, found = listed_name(endpoint), []
    for path in map(Path, endpoint.known_hosts):
        lines = path.read_text("utf-8-sig", "replace").splitlines() if path.is_file() else []
        for number, words in enumerate(map(str.split, lines), 1):
            marker = words.pop(0) if words and words[0][0] == "@" else ""
            if len(words) >= 3 and words[0][0] != "#" and _matches(words[0], name):
                found.append(KnownKey(words[1], words[2], f"{path}, line {number}", marker))
    return found


def _accepted(endpoint: Endpoint, fingerprint: str) -> bool:
    if endpoint.on_unknown_key != "ask" or not sys.stdin.isatty():
        return endpoint.on_unknown_key == "accept"
    question = f"{endpoint} has an unknown host key, {fingerprint}. Trust it? [y/N] "
    print(question, end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def _matches(patterns: str, name: str) -> bool:
    if patterns.startswith("|1|"):
        try:
            salt, digest = map(base64.b64decode, patterns[3:].split("|"))
        except ValueError:
            return False
        return hmac.digest(salt, name.encode(), "sha1") == digest
    hits = [pattern for pattern in patterns.lower().split(",") if _fits(pattern.lstrip("!"), name)]
    return bool(hits) and not any(pattern.startswith("!") for pattern in hits)


def _fits(pattern: str, name: str) -> bool:
    # Not fnmatch, which would read the brackets of [host]:port as a set.
    return bool(re.fullmatch(re.escape(pattern).replace(r"\*", ".*").replace(r"\?", "."), name))
