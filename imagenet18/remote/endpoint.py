"""Works out where and how to log in, from the user's ssh config."""

import os
import re
import shlex
from dataclasses import dataclass, field, replace
from pathlib import Path

from imagenet18.errors import UsageError
from imagenet18.remote import control_socket
from imagenet18.remote.hosts import Host, parse_host
from imagenet18.remote.ssh_config import HostConfig, look_up, passwd_home

_MAX_JUMPS = 16
_ON_UNKNOWN_KEY = {"ask": "ask"} | dict.fromkeys(("no", "off", "false", "accept-new"), "accept")
# Settings that paramiko cannot follow.
_OPENSSH_ONLY = ("certificatefile", "pkcs11provider", "revokedhostkeys", "proxyusefdpass")
# Settings for the user's own sessions, and the values that ours need. Each is overridden only
# where the config sets it, since an older ssh does not know them all.
_SESSION_SETTINGS = {
    "forkafterauthentication": "no",
    "forwardagent": "no",
    "forwardx11": "no",
    "nohostauthenticationforlocalhost": "no",
    "permitlocalcommand": "no",
    "remotecommand": "none",
    "sessiontype": "default",
    "stdinnull": "no",
}


@dataclass(frozen=True)
class OpenSshLogin:
    """How the system's ssh logs in to a host, with all else that the config says about it."""

    alias: str
    # Left out of the repr that names our master's socket, since it may hold a temporary file.
    arguments: tuple[str, ...] = field(repr=False)
    control_path: str | None  # of the user's own master
    required: bool  # paramiko need not be tried
    finds_host_keys: bool  # outside known_hosts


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
    openssh: OpenSshLogin | None = None  # None where only paramiko may log in

    def __str__(self) -> str:
        return str(Host(self.address, self.user, None if self.port == 22 else self.port))

    @property
    def private_socket(self) -> Path:
        return control_socket.private_path(repr(self))

    def live_socket(self) -> str | None:
        """Returns the socket of a control master that is logged in here, ours or the user's."""
        if not self.openssh:
            return None
        return control_socket.find_live(self.private_socket, self.openssh.control_path)


def resolve(
    host: Host,
    *,
    key_file: str | None = None,
    known_hosts: str | None = None,
    jump: str | None = None,
    depth: int = 0,
) -> Endpoint:
    """Applies the ssh config. The arguments win over it, and apply to jump hosts too."""
    if depth > _MAX_JUMPS:
        raise UsageError(
            f"the jumps to {host.name} form a loop", "check ProxyJump in ~/.ssh/config"
        )
    config = look_up(host)
    # ssh -G puts brackets around an IPv4 address too.
    jumps = jump or re.sub(r"\[([\d.]+)\]", r"\1", config.expand(config.get("proxyjump", "none")))
    gateway = None
    if jumps.lower() != "none":
        earlier, _, last = jumps.rpartition(",")
        hop = parse_host(last.strip(), "jump host")
        # Under `Host *` a jump host is its own, unless it is another port of the same address.
        if hop.name != host.name or (hop.port and hop.port != int(config.get("port"))):
            gateway = resolve(
                hop, key_file=key_file, known_hosts=known_hosts, jump=earlier, depth=depth + 1
            )
    given_keys = [str(Path(key_file).expanduser())] if key_file else []
    lists = config.paths("userknownhostsfile") or [os.devnull]
    lists += config.paths("globalknownhostsfile")
    agent = config.get("identityagent")
    proxy = "none" if gateway else config.get("proxycommand", "none")
    endpoint = Endpoint(
        address=config.get("hostname"),
        port=int(config.get("port")),
        user=config.get("user"),
        key_files=(*given_keys, *config.paths("identityfile")),
        known_hosts=(str(Path(known_hosts).expanduser()),) if known_hosts else tuple(lists),
        key_alias=config.get("hostkeyalias") or None,
        agent=next(iter(config.paths("identityagent")), agent or None),
        identities_only=bool(key_file) or config.get("identitiesonly") == "yes",
        on_unknown_key=_ON_UNKNOWN_KEY.get(config.get("stricthostkeychecking", "ask"), "refuse"),
        jump=gateway,
        proxy_command=None if proxy == "none" else config.expand(proxy),
    )
    return replace(endpoint, openssh=_openssh_login(config, given_keys, bool(known_hosts)))


def openssh_command(
    endpoint: Endpoint,
    terminal: bool = False,
    *,
    batch: bool = False,
    options: tuple[str, ...] = (),
) -> list[str]:
    """Returns the OpenSSH command for the same login, through a control master if one runs.

    With `batch` it never prompts. `options` win over all else.
    """
    proxy = endpoint.proxy_command or "none"
    if endpoint.jump:
        proxy = shlex.join(relay_command(endpoint.jump, endpoint, batch))
    settings = {
        "BatchMode": "yes" if batch else None,
        "HostKeyAlias": endpoint.key_alias,
        "UserKnownHostsFile": " ".join(_quoted(path) for path in endpoint.known_hosts),
        "GlobalKnownHostsFile": os.devnull,  # they are among the above
        "StrictHostKeyChecking": "ask" if endpoint.on_unknown_key == "ask" else "yes",
        "UpdateHostKeys": "no",
        "IdentitiesOnly": "yes" if endpoint.identities_only else None,
        "IdentityAgent": endpoint.agent and _quoted(endpoint.agent),
        "ProxyCommand": proxy.replace("%", "%%"),
        "ClearAllForwardings": "yes",
        "ControlMaster": "no",
        "ControlPath": _quoted(endpoint.live_socket() or "none"),
    }
    argv = ["ssh", *options, "-t" if terminal else "-T"]
    argv += [f"-o{name}={value}" for name, value in settings.items() if value]
    if endpoint.openssh:
        return [*argv, *endpoint.openssh.arguments, endpoint.openssh.alias]
    argv += ["-F", os.devnull, "-p", str(endpoint.port), "-l", endpoint.user]
    return [*argv, *_file_options("IdentityFile", list(endpoint.key_files)), endpoint.address]


def relay_command(jump: Endpoint, target: Endpoint, batch: bool) -> list[str]:
    """Returns the command that joins its input and output to the target's SSH port."""
    return openssh_command(jump, batch=batch, options=("-W", f"[{target.address}]:{target.port}"))


def path_option(name: str, path: str) -> str:
    return f"-o{name}={_quoted(path)}"


def _openssh_login(config: HostConfig, given_keys: list[str], pinned: bool) -> OpenSshLogin | None:
    if config.arguments is None:
        return None
    keys, arguments = config.paths("identityfile"), list(config.arguments)
    arguments += _file_options("IdentityFile", given_keys)
    if Path.home() != passwd_home():  # ssh would look for them in the other one
        arguments += _file_options("IdentityFile", keys)
        arguments += _file_options("CertificateFile", config.paths("certificatefile"))
    for name, needed in _SESSION_SETTINGS.items():
        if config.get(name, needed) != needed:
            arguments.append(f"-o{name}={needed}")
    certified = any(os.access(f"{key}-cert.pub", os.F_OK) for key in (*given_keys, *keys))
    control_path = os.path.expanduser(config.expand(config.get("controlpath")))  # noqa: PTH111
    return OpenSshLogin(
        config.alias,
        tuple(arguments),
        # The user's master has not checked the host against --known-hosts.
        control_path=None if pinned else control_path or None,
        required=certified or any(config.get(name, "no") != "no" for name in _OPENSSH_ONLY),
        finds_host_keys=bool(config.get("knownhostscommand"))
        or config.get("verifyhostkeydns", "false") != "false",
    )


def _file_options(name: str, paths: list[str]) -> list[str]:
    return [path_option(name, path) for path in paths if os.access(path, os.F_OK)]


def _quoted(path: str) -> str:
    escaped = path.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%")
    return f'"{escaped}"'
