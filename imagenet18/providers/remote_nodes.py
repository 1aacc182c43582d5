"""The base of the providers whose nodes are reached over SSH: ssh and aws."""

import json
import posixpath
import shlex
from abc import abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING

from imagenet18 import bundle
from imagenet18.declarations import option
from imagenet18.errors import UsageError
from imagenet18.formats.record import Node
from imagenet18.paths import absolute, located
from imagenet18.plan.options import Options
from imagenet18.providers.base import Launch, RunContext
from imagenet18.providers.nodes import NodeProvider
from imagenet18.remote.endpoint import Endpoint, openssh_command
from imagenet18.remote.network import HostInfo

if TYPE_CHECKING:
    from imagenet18.remote.ssh import SshConnection

REMOTE_ENV = {"PYTHONPATH": "packages"}  # a link to the packages that the node's Python lacked
ADDS_INTERFACE = "A launch adds each node's network interface; --interface fills it in."
_OLDEST_PYTHON = [3, 11]


@dataclass(frozen=True)
class RemoteOptions(Options):
    jump: str | None = option(None, "Connect through this jump host.", "HOST")
    workdir: str = option(
        "~/imagenet18-work", "The folder on the nodes for runs and caches.", "PATH"
    )
    wheelhouse: str | None = option(
        None,
        "Install the packages that a node lacks from this folder of wheels.",
        "FOLDER",
        left_out="the package index",
        anchor=located,
    )


@dataclass(frozen=True)
class LoginOptions(RemoteOptions):
    """For hosts that the user logs in to with keys of their own."""

    ssh_key: str | None = option(
        None, "The key to log in with.", "FILE", left_out="as ssh chooses", anchor=absolute
    )
    known_hosts: str | None = option(
        None,
        "Check host keys against this file.",
        "FILE",
        left_out="~/.ssh/known_hosts",
        anchor=absolute,
    )


class RemoteProvider(NodeProvider):
    options: RemoteOptions
    default_python = "python3"

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.python = options.python or self.default_python
        self._connections: dict[Endpoint, SshConnection] = {}

    @abstractmethod
    def open_route(self, run: RunContext, host: str) -> Endpoint:
        """Returns how to log in to a host, once any firewall of ours admits this computer."""

    def connect(self, run: RunContext, node: Node) -> "SshConnection":
        return self.connection_to(self.open_route(run, node.host))

    def connection_to(self, endpoint: Endpoint) -> "SshConnection":
        from imagenet18.remote.ssh import SshConnection

        return self._connections.setdefault(endpoint, SshConnection(endpoint, self.python))

    def disconnect(self, endpoint: Endpoint) -> None:
        if connection := self._connections.pop(endpoint, None):
            connection.close()

    def shell_command(self, run: RunContext, node: Node, action: str, tty: bool) -> list[str]:
        remote = shlex.join(super().shell_command(run, node, action, tty))
        return [*openssh_command(self.open_route(run, node.host), terminal=tty), remote]

    def host_info(self, endpoint: Endpoint) -> HostInfo:
        python, source = self.python, (bundle.PACKAGE / "remote/host_info.py").read_bytes()
        at_home = python.startswith("~/")
        program = ["sh", "-c", 'exec ~/"$0" "$@"', python[2:]] if at_home else [python]
        argv = [*program, "-I", "-", self.options.workdir]
        if (result := self.connection_to(endpoint).run(argv, None, source, 90)).status:
            raise UsageError(f"{python} failed on {endpoint}: {result.message}", "check --python")
        info: HostInfo = json.loads(result.stdout.splitlines()[-1])
        if info["python"] < _OLDEST_PYTHON:
            version = ".".join(map(str, info["python"]))
            raise UsageError(f"{python} on {endpoint} is {version}", "give --python, 3.11 or newer")
        if not info["writable"]:
            raise UsageError(f"{endpoint} cannot write {info['workdir']}", "give another --workdir")
        info["executable"] = info["executable"] if at_home else python
        return info


def lay_out(
    launch: Launch,
    run_id: str,
    rank: int,
    host: str,
    info: HostInfo,
    instance_id: str | None = None,
) -> Node:
    """Chooses a node's folders. The rank is in their name, since hosts may share a home."""
    folder = f"{info['workdir']}/runs/{run_id}/node-{rank}"
    results = posixpath.join(
        folder, launch.plan.workload.logdir.replace("~/", f"{info['home']}/", 1)
    )
    return Node(rank, host, info["executable"], info["workdir"], folder, results, instance_id)
