"""Works out where a host is, and the `ssh` command that logs in to it.

Only `ssh` reads the ssh config. We ask it, with `ssh -G`, for the route and for the few settings
that our sessions must override.
"""

import getpass
import hashlib
import os
import pwd
import re
import shlex
import shutil
import socket
import stat
import subprocess
import tempfile
import threading
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from imagenet18.errors import UsageError
from imagenet18.remote.hosts import Host, parse_host
from imagenet18.text import warn

_HOME_CONFIG = Path(__file__).with_name("home.ssh_config")
_LOOKUP_SECONDS = 60  # `Match exec` may run anything
_MAX_JUMPS = 16
# Each entry is a setting, the value that `ssh -G` prints, and the one that we need instead.
_OVERRIDES = (
    ("connecttimeout", "none", "15"),
    ("serveraliveinterval", "0", "15"),
    ("stricthostkeychecking", "false", "accept-new"),  # or secrets would go to a changed key
)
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

Settings = dict[str, list[str]]  # what `ssh -G` prints

_lookup_locks: defaultdict[Host, threading.Lock] = defaultdict(threading.Lock)


@dataclass(frozen=True)
class OpenSshLogin:
    """How the system's ssh logs in to a host."""

    arguments: tuple[str, ...]  # the last is the host, as the user names it
    our_socket: Path  # of the control master that we start
    users_socket: str | None  # of the one that the config describes
    has_hardware_key: bool


@dataclass(frozen=True)
class Endpoint:
    address: str
    port: int
    user: str
    key_file: str | None = None
    known_hosts: str | None = None
    key_alias: str | None = None  # the name that a rented node's host key is pinned to
    jump: "Endpoint | None" = None
    proxy_command: str | None = None  # with its tokens, such as %h
    openssh: OpenSshLogin | None = None  # None where paramiko logs in

    def __str__(self) -> str:
        return str(Host(self.address, self.user, None if self.port == 22 else self.port))

    def live_socket(self) -> str | None:
        """Returns the socket of a control master that is logged in here, ours or the user's."""
        if not self.openssh:
            return None
        ours, users = self.openssh.our_socket, self.openssh.users_socket
        if is_private(ours.parent) and _is_listening(str(ours)):
            return str(ours)
        return users if users and _is_listening(users) else None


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
    host = Host(host.name, host.user, host.port)
    key_file = key_file and str(Path(key_file).expanduser())
    known_hosts = known_hosts and str(Path(known_hosts).expanduser())
    with _lookup_locks[host]:  # many hosts ask about the same jump host at once
        settings = _look_up(host, Path.home())

    direct = Endpoint(
        address=_get(settings, "hostname") or host.name,
        port=int(_get(settings, "port") or host.port or 22),
        user=_get(settings, "user") or host.user or getpass.getuser(),
        key_file=key_file,
        known_hosts=known_hosts,
    )

    gateway = None
    jumps = jump or expand_tokens(_get(settings, "proxyjump") or "none", direct, host.name)
    if jumps.lower() != "none":
        earlier, _, last = jumps.rpartition(",")
        last = re.sub(r"\[([\d.]+)\]", r"\1", last)  # ssh -G puts brackets around IPv4 too
        hop = parse_host(last.strip(), "jump host")
        if hop.name != host.name or hop.port not in (None, direct.port):  # it is not its own
            gateway = resolve(
                hop, key_file=key_file, known_hosts=known_hosts, jump=earlier, depth=depth + 1
            )
    if not settings:
        return replace(direct, jump=gateway)

    arguments = _login_arguments(host, settings, key_file, known_hosts)
    if "proxyjump" in settings and not gateway:
        arguments.insert(0, "-oProxyCommand=none")
    openssh = OpenSshLogin(
        tuple(arguments),
        our_socket=_socket_path(repr((arguments, settings, gateway))),
        # The user's master has not checked the host against --known-hosts.
        users_socket=None if known_hosts else _get(settings, "controlpath"),
        has_hardware_key=any(map(_is_hardware_key, _key_files(settings, key_file))),
    )
    proxy_command = None if gateway else _get(settings, "proxycommand")
    return replace(direct, jump=gateway, proxy_command=proxy_command, openssh=openssh)


def expand_tokens(proxy: str, target: Endpoint, alias: str) -> str:
    """Fills in a ProxyJump or a ProxyCommand, which `ssh -G` prints as they were written."""
    tokens = {"%%": "%", "%h": target.address, "%n": alias, "%p": target.port, "%r": target.user}
    return re.sub("%.", lambda token: str(tokens.get(token[0], token[0])), proxy)


def openssh_command(
    endpoint: Endpoint,
    terminal: bool = False,
    *,
    batch: bool = False,
    options: tuple[str, ...] = (),
) -> list[str]:
    """Returns the `ssh` command that logs in, through a control master if one runs.

    With `batch` it never prompts. `options` win over all else.
    """
    argv = ["ssh", *options, "-t" if terminal else "-T", "-oClearAllForwardings=yes"]
    argv += ["-oControlMaster=no", path_option("ControlPath", endpoint.live_socket() or "none")]
    if batch:
        argv.append("-oBatchMode=yes")
    if endpoint.jump:  # ProxyJump would pass it none of our options, and log in for each host
        relay = shlex.join(relay_command(endpoint.jump, endpoint, batch))
        argv.append(f"-oProxyCommand={relay.replace('%', '%%')}")
    if endpoint.openssh:
        return [*argv, *endpoint.openssh.arguments]

    argv += ["-F", os.devnull, "-p", str(endpoint.port), "-l", endpoint.user]
    argv += _given_files(endpoint.key_file, endpoint.known_hosts)
    if endpoint.key_alias:
        argv += [f"-oHostKeyAlias={endpoint.key_alias}", "-oStrictHostKeyChecking=yes"]
        argv.append("-oIdentityAgent=none")
    if endpoint.proxy_command:
        argv.append(f"-oProxyCommand={endpoint.proxy_command}")
    return [*argv, endpoint.address]


def relay_command(jump: Endpoint, target: Endpoint, batch: bool) -> list[str]:
    """Returns the command that joins its input and output to the target's SSH port."""
    return openssh_command(jump, batch=batch, options=("-W", f"[{target.address}]:{target.port}"))


def path_option(name: str, path: str) -> str:
    """Returns the option that sets a path, quoted so that ssh reads no token in it."""
    escaped = path.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%")
    return f'-o{name}="{escaped}"'


def is_private(folder: Path) -> bool:
    try:
        found = folder.lstat()
    except OSError:
        return False
    is_ours = stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid()
    return is_ours and not found.st_mode & (stat.S_IRWXG | stat.S_IRWXO)


@cache
def _look_up(host: Host, home: Path) -> Settings:
    """Returns what the ssh config says about a host, or nothing if ssh does not run here."""
    if not (shutil.which("ssh") and _passwd_home()):  # ssh will not run for a user with no entry
        _warn_unread(home / ".ssh/config")
        return {}
    fix = f"correct it until `ssh -G {host.name}` works"
    with tempfile.TemporaryFile() as errors:  # a daemon from `Match exec` would hold a pipe open
        try:
            done = subprocess.run(
                ["ssh", "-TG", *_host_arguments(host)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=errors,
                timeout=_LOOKUP_SECONDS,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise UsageError(f"ssh cannot read its config: {error}", fix) from error
        if done.returncode:
            errors.seek(0)
            complaint = "\n".join(errors.read().decode(errors="replace").splitlines())
            raise UsageError(f"ssh cannot read its config: {complaint}", fix)
    settings: Settings = {}
    for line in os.fsdecode(done.stdout).splitlines():
        name, _, value = line.partition(" ")
        settings.setdefault(name.lower(), []).append(value)
    return settings


@cache
def _warn_unread(config: Path) -> None:
    if config.exists():
        warn(f"Warning: {config} is not used, since OpenSSH's client does not run here")


def _get(settings: Settings, name: str) -> str | None:
    return settings[name][0] if name in settings else None


def _host_arguments(host: Host) -> list[str]:
    arguments = ["-F", str(_HOME_CONFIG)] if _has_other_home() else []
    if host.user:
        arguments += ["-l", host.user]
    if host.port:
        arguments += ["-p", str(host.port)]
    return [*arguments, host.name]


def _login_arguments(
    host: Host, settings: Settings, key_file: str | None, known_hosts: str | None
) -> list[str]:
    arguments = _given_files(key_file, known_hosts)
    if key_file or _has_other_home():  # ssh would miss the default keys, which a jump may need
        arguments += [path_option("IdentityFile", path) for path in _key_files(settings, None)]
    if _has_other_home():
        certificates = _existing(settings.get("certificatefile", []))
        arguments += [path_option("CertificateFile", path) for path in certificates]
        default = ("~/.ssh/known_hosts", f"{_passwd_home()}/.ssh/known_hosts")
        if settings["userknownhostsfile"][0].startswith(default):
            arguments.append(path_option("UserKnownHostsFile", f"{Path.home()}/.ssh/known_hosts"))
    for name, unwanted, needed in _OVERRIDES:
        if _get(settings, name) == unwanted:
            arguments.append(f"-o{name}={needed}")
    for name, needed in _SESSION_SETTINGS.items():
        if _get(settings, name) not in (None, needed):
            arguments.append(f"-o{name}={needed}")
    return arguments + _host_arguments(host)


def _given_files(key_file: str | None, known_hosts: str | None) -> list[str]:
    arguments = []
    if key_file:
        arguments += [path_option("IdentityFile", key_file), "-oIdentitiesOnly=yes"]
    if known_hosts:
        arguments.append(path_option("UserKnownHostsFile", known_hosts))
        arguments.append(path_option("GlobalKnownHostsFile", os.devnull))
    return arguments


def _key_files(settings: Settings, given: str | None) -> list[str]:
    named = [given] if given else []
    return _existing(named + settings.get("identityfile", []))


def _existing(paths: list[str]) -> list[str]:
    expanded = map(os.path.expanduser, paths)  # which, unlike Path's, never raises
    return [path for path in expanded if os.access(path, os.F_OK)]


def _is_hardware_key(path: str) -> bool:
    try:
        return Path(f"{path.removesuffix('.pub')}.pub").read_bytes().startswith(b"sk-")
    except OSError:
        return False


def _has_other_home() -> bool:
    """Whether the user keeps ssh's files in a $HOME where ssh does not look for them."""
    return Path.home() != _passwd_home() and os.access(Path.home() / ".ssh", os.F_OK)


def _passwd_home() -> Path | None:
    try:
        return Path(pwd.getpwuid(os.getuid()).pw_dir)
    except KeyError:
        return None


def _socket_path(login: str) -> Path:
    """Returns where our master for a login listens. It is short, as a socket's path must be."""
    runtime = os.environ.get("XDG_RUNTIME_DIR", "")
    parent = Path(runtime if os.access(runtime, os.W_OK) else "/tmp")
    name = hashlib.sha256(os.fsencode(login)).hexdigest()[:24]
    return parent / f"imagenet18-ssh-{os.getuid()}" / name


def _is_listening(path: str) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(5)
        try:
            probe.connect(path)
        except OSError:
            return False
    return True
