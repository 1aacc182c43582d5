"""Asks `ssh -G` what the ssh config says about a host, and expands what it leaves unexpanded."""

import difflib
import getpass
import hashlib
import os
import pwd
import re
import shutil
import socket
import subprocess
import tempfile
import threading
from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import IO

from imagenet18.debug import log
from imagenet18.errors import UsageError
from imagenet18.remote.hosts import Host
from imagenet18.text import warn

_BOTH_CONFIGS = Path(__file__).with_name("both.ssh_config")
_LOOKUP_SECONDS = 60  # `Match exec` may run anything
_DEFAULT_KEY = re.compile(r"~/\.ssh/id_(rsa|dsa|xmss|(ecdsa|ed25519)(_sk)?)")
# Skipping one of these, or a misspelling of it, could lead to another host or account.
_ESSENTIAL = ("host", "hostname", "include", "match", "port", "proxycommand", "proxyjump", "user")

_locks: defaultdict[Host, threading.Lock] = defaultdict(threading.Lock)
_repairing = threading.Lock()


@dataclass(frozen=True)
class HostConfig:
    alias: str
    arguments: tuple[str, ...] | None  # which make ssh read the same; None if there is no ssh
    settings: dict[str, list[str]]

    def get(self, name: str, default: str = "") -> str:
        return self.settings.get(name, [default])[0]

    def expand(self, text: str) -> str:
        """Replaces tokens such as %h."""
        local = socket.gethostname()
        tokens = {
            "%": "%",
            "d": str(Path.home()),
            "h": self.get("hostname"),
            "i": str(os.getuid()),
            "j": self.get("proxyjump"),
            "k": self.get("hostkeyalias", self.alias),
            "L": local.partition(".")[0],
            "l": local,
            "n": self.alias,
            "p": self.get("port"),
            "r": self.get("user"),
            "u": getpass.getuser(),
        }
        tokens["C"] = hashlib.sha1("".join(tokens[name] for name in "lhpr").encode()).hexdigest()
        return re.sub("%(.)", lambda token: tokens.get(token[1], token[0]), text)

    def paths(self, name: str) -> list[str]:
        """Returns a setting's files, less the default keys that do not exist."""
        values = self.settings.get(name, [])
        if name.endswith("knownhostsfile"):  # on one line, and without their quotes
            values = [path for value in values for path in re.split(r" (?=[/~%$])", value)]
        paths = {value: self._path(value) for value in values if value.lower() != "none"}
        return [
            str(path)
            for value, path in paths.items()
            if not _DEFAULT_KEY.fullmatch(value) or os.access(path, os.F_OK)
        ]

    def _path(self, value: str) -> Path:
        text = re.sub(r"\$\{(\w+)\}", lambda name: os.environ.get(name[1], ""), self.expand(value))
        path, theirs = Path(os.path.expanduser(text)), passwd_home()  # noqa: PTH111 (never raises)
        if not theirs or path.is_relative_to(Path.home()) or not path.is_relative_to(theirs):
            return path
        # ssh has taken ~ for the passwd home. A file that exists there may be meant, though.
        inside = path.relative_to(theirs)
        default = str(inside) in (".ssh/known_hosts", ".ssh/known_hosts2")
        unexpanded = value.startswith(("~", "%d"))
        expanded_by_ssh = not unexpanded and (default or not os.access(path, os.F_OK))
        return Path.home() / inside if expanded_by_ssh else path


def passwd_home() -> Path | None:
    try:
        return Path(pwd.getpwuid(os.getuid()).pw_dir)
    except KeyError:
        return None


def look_up(host: Host) -> HostConfig:
    host = Host(host.name, host.user, host.port)
    with _locks[host]:  # many hosts ask about the same jump host at once
        return _look_up(host, Path.home() / ".ssh/config")


@cache
def _look_up(host: Host, config: Path) -> HostConfig:
    if not (shutil.which("ssh") and passwd_home()):  # ssh will not run for a user with no entry
        return _defaults(host, config)
    login = [*(["-l", host.user] if host.user else []), *([f"-p{host.port}"] if host.port else [])]
    # The user's file alone may be group-writable, and does without a system config that is broken.
    for file in (_BOTH_CONFIGS, config if config.exists() else Path(os.devnull)):
        if isinstance(found := _ask(host.name, ["-F", str(file), *login]), HostConfig):
            return found
        log.debug("ssh -G -F %s: %s", file, found)
    with _repairing:
        copy = _without_rejected_lines(config, found)
    if isinstance(repaired := _ask(host.name, ["-F", copy.name, *login]), HostConfig):
        return repaired
    problem = repaired.replace(copy.name, str(config))
    raise UsageError(
        f"ssh cannot read its config: {problem}", f"correct it until `ssh -G {host.name}` works"
    )


def _ask(alias: str, arguments: list[str]) -> HostConfig | str:
    """Returns ssh's answer, or its complaint."""
    with tempfile.TemporaryFile() as errors:  # a daemon from `Match exec` would hold a pipe open
        try:
            done = subprocess.run(
                ["ssh", "-TG", *arguments, "--", alias],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=errors,
                timeout=_LOOKUP_SECONDS,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            problem = f"`ssh -G {alias}` failed: {error}"
            raise UsageError(problem, "check `Match exec` in ~/.ssh/config") from error
        errors.seek(0)
        complaint = "\n".join(errors.read().decode(errors="replace").splitlines())
    if done.returncode and complaint.startswith("jumphost loop"):  # its own jump, under `Host *`
        return _ask(alias, [*arguments, "-oProxyJump=none"])
    if done.returncode:
        return complaint
    settings: dict[str, list[str]] = {}
    for line in os.fsdecode(done.stdout).splitlines():
        name, _, value = line.partition(" ")
        settings.setdefault(name.lower(), []).append(value)
    return HostConfig(alias, tuple(arguments), settings)


@cache
def _without_rejected_lines(config: Path, complaint: str) -> IO[bytes]:
    """Returns a copy of a config that was written for another OpenSSH. It is deleted at exit."""
    try:
        original = config.read_bytes()
    except OSError as error:
        raise UsageError(f"ssh cannot read its config: {complaint}") from error
    lines = original.removeprefix(b"\xef\xbb\xbf").split(b"\n")
    had_mark = original.startswith(b"\xef\xbb\xbf")
    for number, reason in re.findall(
        rf"^{re.escape(str(config))}:? line (\d+): (.*)", complaint, re.M
    ):
        index = int(number) - 1
        line = lines[index].decode(errors="replace").strip()
        keyword = re.split(r"[\s=]", line.lower())[0]
        opens_block = keyword == "match"
        essential = difflib.get_close_matches(keyword, _ESSENTIAL, cutoff=0.75)
        # A keyword that is not a word may be a Host line in another encoding.
        is_word = keyword.isascii() and keyword.isalnum()
        if (had_mark and index == 0) or not is_word or (essential and not opens_block):
            continue
        lines[index] = b"Host !*" if opens_block else b""
        skipped = "block" if opens_block else "line"
        warn(f"Warning: {config}, line {number}: ssh says {reason!r}, so that {skipped} is skipped")
    copy = tempfile.NamedTemporaryFile(prefix="imagenet18-", suffix=".ssh_config")  # noqa: SIM115
    copy.write(b"\n".join(lines))
    copy.flush()
    return copy


def _defaults(host: Host, config: Path) -> HostConfig:
    _warn_unread(config)
    settings = {
        "hostname": [host.name],
        "port": [str(host.port or 22)],
        "user": [host.user or getpass.getuser()],
        "identityfile": [f"~/.ssh/id_{kind}" for kind in ("ed25519", "ecdsa", "rsa")],
        "userknownhostsfile": ["~/.ssh/known_hosts ~/.ssh/known_hosts2"],
        "globalknownhostsfile": ["/etc/ssh/ssh_known_hosts"],
    }
    return HostConfig(host.name, None, settings)


@cache
def _warn_unread(config: Path) -> None:
    if config.exists():
        warn(f"Warning: {config} is not used, since OpenSSH's client does not run here")
