"""Works out where and how to log in, from the user's ssh config."""

import getpass
import glob
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from imagenet18.errors import UsageError
from imagenet18.remote.hosts import Host, parse_host

if TYPE_CHECKING:
    from paramiko import SSHConfig

_MAX_DEPTH = 16  # of Include and of ProxyJump, which also ends a loop
_ON_UNKNOWN_KEY = {"ask": "ask"} | dict.fromkeys(("no", "off", "false", "accept-new"), "accept")
_DEFAULT_KEYS = ("id_ed25519", "id_ecdsa", "id_rsa")


@dataclass(frozen=True)
class Endpoint:
    address: str
    port: int
    user: str
    key_files: tuple[str, ...]
    known_hosts: tuple[str, ...]  # a new key is added to the first
    key_alias: str | None = None  # the name that its host key is listed under
    agent: str | None = None  # its socket, if not $SSH_AUTH_SOCK; "none" for no agent
    identities_only: bool = False
    on_unknown_key: str = "ask"  # or "accept", or "refuse"
    jump: "Endpoint | None" = None
    proxy_command: str | None = None

    def __str__(self) -> str:
        return str(Host(self.address, self.user, None if self.port == 22 else self.port))


def resolve(
    host: Host,
    *,
    key_file: str | None = None,
    known_hosts: str | None = None,
    jump: str | None = None,
    depth: int = 0,
) -> Endpoint:
    """Applies the ssh config. The arguments win over it, and apply to jump hosts too."""
    if depth > _MAX_DEPTH:
        raise UsageError(
            f"the jumps to {host.name} form a loop", "check ProxyJump in ~/.ssh/config"
        )
    home = Path.home() / ".ssh"
    found = _config(home).lookup(host.name)
    jumps = jump or found.get("proxyjump", "none")
    gateway = None
    if jumps.lower() != "none":
        earlier, _, last = jumps.rpartition(",")
        hop = parse_host(last.strip(), "jump host")
        if hop.name != host.name:  # as under `Host *`
            gateway = resolve(
                hop, key_file=key_file, known_hosts=known_hosts, jump=earlier, depth=depth + 1
            )
    listed = [key_file, *found.get("identityfile", [])] if key_file else found.get("identityfile")
    lists = found.get("userknownhostsfile", "~/.ssh/known_hosts ~/.ssh/known_hosts2")
    lists += " " + found.get("globalknownhostsfile", "/etc/ssh/ssh_known_hosts")
    tokens = {"d": str(Path.home()), "h": found["hostname"], "n": host.name, "k": host.name}
    tokens |= {"u": getpass.getuser(), "p": str(host.port or found.get("port", 22)), "%": "%"}
    lists = re.sub("%(.)", lambda token: tokens.get(token[1], token[0]), lists)
    strictness = found.get("stricthostkeychecking", "ask").lower()
    return Endpoint(
        address=found["hostname"],
        port=host.port or int(found.get("port", 22)),
        user=host.user or found.get("user") or getpass.getuser(),
        key_files=_paths(listed or [str(home / name) for name in _DEFAULT_KEYS]),
        known_hosts=_paths([known_hosts] if known_hosts else shlex.split(lists)),
        key_alias=found.get("hostkeyalias"),
        agent=found.get("identityagent"),
        identities_only=bool(key_file) or found.get("identitiesonly", "").lower() == "yes",
        on_unknown_key=_ON_UNKNOWN_KEY.get(strictness, "refuse"),
        jump=gateway,
        proxy_command=None if gateway else found.get("proxycommand"),
    )


def openssh_command(
    endpoint: Endpoint, terminal: bool = False, relay_to: str | None = None
) -> list[str]:
    """Returns the OpenSSH command for the same login. It ignores the ssh config."""
    settings = {
        "HostKeyAlias": endpoint.key_alias,
        "UserKnownHostsFile": " ".join(map(_quoted, endpoint.known_hosts)),
        "StrictHostKeyChecking": "ask" if endpoint.on_unknown_key == "ask" else "yes",
        "IdentitiesOnly": "yes" if endpoint.identities_only else None,
        "IdentityAgent": endpoint.agent,
        "ProxyCommand": endpoint.proxy_command,
    }
    if endpoint.jump:
        relay = openssh_command(endpoint.jump, relay_to=f"[{endpoint.address}]:{endpoint.port}")
        settings["ProxyCommand"] = shlex.join(relay).replace("%", "%%")
    argv = ["ssh", "-F", "/dev/null", "-p", str(endpoint.port), "-l", endpoint.user]
    argv += [f"-o{name}={value}" for name, value in settings.items() if value]
    argv += [f"-oIdentityFile={_quoted(key)}" for key in endpoint.key_files if Path(key).exists()]
    if terminal:
        argv.append("-t")
    if relay_to:
        argv += ["-W", relay_to]
    return [*argv, endpoint.address]


def _quoted(path: str) -> str:
    escaped = path.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%")
    return f'"{escaped}"'


def _paths(paths: list[str] | str) -> tuple[str, ...]:
    return tuple(str(Path(path).expanduser()) for path in paths)


@cache
def _config(home: Path) -> "SSHConfig":
    import paramiko

    try:
        return paramiko.SSHConfig.from_text("\n".join(_lines(home / "config", home, "Host *", 0)))
    except (paramiko.ConfigParseError, ValueError, OSError) as error:
        raise UsageError(f"cannot read {home / 'config'}: {error}") from error


def _lines(path: Path, home: Path, block: str, depth: int) -> Iterator[str]:
    """Yields a config's lines with each Include expanded, which paramiko does not do."""
    if depth > _MAX_DEPTH:
        raise ValueError("it includes itself")
    for line in path.read_text("utf-8-sig", "replace").splitlines() if path.is_file() else []:
        keyword, rest = [*re.split(r"[\s=]+", line.strip(), maxsplit=1), ""][:2]
        if keyword.lower() == "match" and rest.lower().split() == ["final", "all"]:
            line = "Match all"  # as Fedora and RHEL have it, and paramiko will not
        if keyword.lower() != "include":
            block = line if keyword.lower() in ("host", "match") else block
            yield line
            continue
        for pattern in shlex.split(rest, comments=True):
            for included in sorted(glob.glob(str(home / Path(pattern).expanduser()))):  # noqa: PTH207
                yield from _lines(Path(included), home, block, depth + 1)
                yield block
