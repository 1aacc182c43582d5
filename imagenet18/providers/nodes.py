"""The bases of the providers that start each node's agent themselves: local, ssh and aws."""

import json
import posixpath
import shlex
import time
from abc import abstractmethod
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from imagenet18 import bundle
from imagenet18.debug import ignoring
from imagenet18.declarations import option
from imagenet18.errors import Error, UnreachableError, UsageError
from imagenet18.formats import job as names
from imagenet18.formats.attempts import TimedStage
from imagenet18.formats.job import Job
from imagenet18.formats.record import Node, RunRecord
from imagenet18.formats.states import NodeState, NodeStatus, State
from imagenet18.formats.transitions import Allocated, Started, Timed
from imagenet18.parallel import in_parallel
from imagenet18.paths import absolute, located
from imagenet18.plan.fleet import Finding
from imagenet18.plan.options import Options
from imagenet18.plan.plan import Plan
from imagenet18.providers.base import Launch, Log, Provider, RunContext, is_fresh, record_restarts
from imagenet18.providers.data import DataUploader
from imagenet18.providers.deploy import (
    Connect,
    Deployment,
    remove_folder,
    seed,
    tell_agent,
    trial_run,
)
from imagenet18.remote.connection import Connection
from imagenet18.remote.endpoint import Endpoint, openssh_command
from imagenet18.remote.hosts import HostInfo
from imagenet18.store import results
from imagenet18.store.base import Store
from imagenet18.store.folder import FolderStore

_FRESH_SECONDS = 3  # an older heartbeat only prompts a probe, so a wrong clock does no harm
if TYPE_CHECKING:
    from imagenet18.remote.ssh import SshConnection

REMOTE_ENV = {"PYTHONPATH": "packages"}  # a link to the packages that the node's Python lacked
ADDS_INTERFACE = "A launch adds each node's network interface; --interface fills it in."
_OLDEST_PYTHON = [3, 11]


class NodeProvider(Provider):
    @abstractmethod
    def acquire(self, launch: Launch, run: RunContext, log: Log) -> tuple[list[Node], Plan]:
        """Returns the nodes in the order of their ranks, and the plan with their addresses."""

    @abstractmethod
    def connect(self, run: RunContext, node: Node) -> Connection: ...

    def job_for(self, launch: Launch, run: RunContext) -> Job:
        return launch.job(run.record)

    def submit(self, launch: Launch, run: RunContext, log: Log) -> None:
        nodes, plan = self.acquire(launch, run, log)
        run.apply(Allocated(nodes), required=True)
        launch, began = replace(launch, plan=plan), time.monotonic()
        job = self.job_for(launch, run)
        log("Uploading the code and checking the nodes")
        deployment = Deployment(plan, job, run, partial(self.connect, run), nodes)
        uploader = self.deploy(deployment, launch.previous, log)
        run.apply(Timed({TimedStage.SET_UP: time.monotonic() - began}))
        run.apply(Started())
        if uploader:
            uploader.send_the_rest()

    def deploy(
        self, deployment: Deployment, previous: RunRecord | None, log: Log
    ) -> DataUploader | None:
        """Prepares and checks the nodes, and starts the agents. Returns any unfinished upload."""
        deployment.prepare()
        uploader = deployment.send_inputs(log)
        deployment.check()
        if previous:
            carry_over(deployment.run, previous, deployment.connect)
        log("Starting the agents")
        deployment.start()
        return uploader

    def try_on(self, launch: Launch, nodes: list[Node], connect: Connect) -> Finding:
        """Implements `try_nodes`, for nodes that exist before a launch."""
        with trial_run(nodes, connect) as run:
            job = self.job_for(launch, run)
            deployment = Deployment(launch.plan, job, run, connect, run.record.nodes)
            deployment.prepare()
            deployment.check()
            deployment.check_logdir()
        return Finding("nodes", "ok", "each has all that the run needs")

    def reconcile(self, run: RunContext) -> list[NodeStatus]:
        nodes = [] if run.record.state in (State.PROVISIONING, State.QUEUED) else run.record.nodes
        statuses = in_parallel(lambda node: self.node_status(run, node), nodes)
        record_restarts(run, statuses)
        return [status or NodeStatus(NodeState.UNREACHABLE, time.time()) for status in statuses]

    def node_status(self, run: RunContext, node: Node) -> NodeStatus | None:
        """Asks the node itself. Returns None if it does not answer, which never means lost."""
        with ignoring(UnreachableError):
            connection = self.connect(run, node)
            store = connection.files(node.results)
            status = read_status(run, store, node)
            if status and not is_fresh(status, _FRESH_SECONDS):
                with ignoring(Error):  # as on a full disk; the next poll tries again
                    tell_agent(connection, node, "probe")
                status = read_status(run, store, node)
            if run.record.state != State.RUNNING:
                why = "the launch was killed before it began"
                return status or NodeStatus.lost(why, run.record.updated)
            return status or NodeStatus.lost("its folder is gone", time.time())
        return None

    def results(self, run: RunContext, rank: int) -> Store:
        nodes = run.record.nodes
        if rank >= len(nodes):
            return FolderStore(run.folder)
        return self.connect(run, nodes[rank]).files(nodes[rank].results)

    def cancel(self, run: RunContext, graceful: bool, log: Log) -> None:
        def ask(node: Node) -> Error | None:
            try:
                connection = self.connect(run, node)
                if graceful:
                    connection.files(node.results).write(names.stop_name(run.record.job), b"")
                else:
                    tell_agent(connection, node, "kill")
            except Error as error:
                is_gone = isinstance(error, UnreachableError) and run.record.is_lost(node.rank)
                return None if is_gone else error
            return None

        errors = list(filter(None, in_parallel(ask, run.record.nodes)))
        # A request to stop is passed on by any one agent that gets it.
        if errors and (not graceful or len(errors) == len(run.record.nodes)):
            raise type(errors[0])("; ".join(error.problem for error in errors))

    def remove(self, run: RunContext, but: Collection[int] = ()) -> None:
        # Only folders that we named, whatever the record says.
        marks = f"/runs/{run.record.id}/node-", f"{run.folder}/nodes/"

        def remove(node: Node) -> None:
            try:
                if node.rank not in but and any(mark in node.folder for mark in marks):
                    remove_folder(self.connect(run, node), node)
            except UnreachableError:
                if not run.record.is_lost(node.rank):
                    raise

        in_parallel(remove, run.record.nodes)

    def shell_command(self, run: RunContext, node: Node, action: str, tty: bool) -> list[str]:
        return ["sh", "-c", f"cd {shlex.quote(node.folder)}; {action}"]


def read_status(run: RunContext, store: Store, node: Node) -> NodeStatus | None:
    """Returns None unless the node has written one in this job."""
    status = results.read_status(store, node.rank)
    return status if status and status.attempt >= run.record.job else None


def carry_over(run: RunContext, previous: RunRecord, connect: Connect) -> None:
    """Gives each new node its predecessor's files, by way of this computer."""

    def store_of(node: Node) -> Store:
        return connect(node).files(node.results)

    def is_new(node: Node) -> bool:
        return node not in previous.nodes or not store_of(node).has(names.log_name(node.rank))

    def give(node: Node) -> None:
        seed(run.folder, store_of(node), [node.rank], are_new[node.rank])
        if node.rank == 1 and are_new[1]:  # an older replica must never pass for the newest
            replica = connect(node).files(f"{node.results}/{names.REPLICA_FOLDER}")
            replica.remove([name for name in replica.sizes() if names.belongs_to(name, 0)])
            results.send_named(run.folder, replica, names.HISTORY_FILES)

    nodes = run.record.nodes
    are_new = in_parallel(is_new, nodes)
    has_moved = any(are_new) or len(nodes) < len(previous.nodes)
    if has_moved and not previous.removed and not (previous.fetched and previous.schedule):
        stores = {node.rank: store_of(node) for node in previous.nodes}
        optional = [rank for rank in stores if previous.fetched or previous.is_lost(rank)]
        results.fetch_results(run.folder, stores, optional, everything=True)
    in_parallel(give, nodes)
    if has_moved:  # node 0 keeps the files of the ranks that the run has no more
        most = max(attempt.machines for attempt in previous.attempts)
        results.send_outputs(run.folder, store_of(nodes[0]), range(len(nodes), most))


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
        result = self.connection_to(endpoint).run(argv, None, source, 90)
        if result.status:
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
