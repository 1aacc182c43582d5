"""Uploads the code to a job's nodes, sets them up, checks them and starts their agents."""

import hashlib
import json
import posixpath
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from fnmatch import fnmatch
from itertools import cycle
from pathlib import Path
from typing import Any

from imagenet18 import bundle
from imagenet18.agent import redaction
from imagenet18.debug import ignoring
from imagenet18.errors import Error, UsageError
from imagenet18.formats.job import CODE_FOLDER, DEFAULT_PORT, INITIAL_WEIGHTS, NodeJob, state_name
from imagenet18.formats.record import Node
from imagenet18.formats.transitions import NodeProgressed
from imagenet18.parallel import in_parallel
from imagenet18.paths import ON_NODE
from imagenet18.plan.fleet import Finding
from imagenet18.providers.base import Job, Log, RunContext
from imagenet18.providers.data import DataUploader
from imagenet18.remote.connection import Connection, Result
from imagenet18.store import is_url, store_module
from imagenet18.training_tools import read_answer

_SLOW_SECONDS = 1800  # as to install packages, or to list a million files on a network disk
_RENEW_LEASE = 'echo $(($(date +%s) + 600)) 1<>"$1"'
_TRY_TO_WRITE = """
parent=$0
until [ -e "$parent" ]; do parent=$(dirname "$parent"); done
rmdir "$(mktemp -d "$parent/.imagenet18-XXXXXX")"
"""
_NOT_THERE = 3
# Arguments: workdir, the archive's hash, the folder to fill, and whether the archive is on stdin.
# It prints a token that is the same for all hosts that share the workdir.
_UNPACK = f"""
set -e
archive=$1/archives/$2.tar.gz
if [ ! -f "$archive" ]; then
  [ -n "$4" ] || exit {_NOT_THERE}
  mkdir -p "$1/archives"
  tmp=$(mktemp "$archive.XXXXXX")
  cat >"$tmp"
  mv "$tmp" "$archive"
fi
mkdir -p "$3"
tar -xzmf "$archive" -C "$3"
ln -sn "$3" "$1/identity" 2>/dev/null || :
readlink "$1/identity"
"""


def call_agent(
    connection: Connection, node: Node, command: str, stdin: bytes = b"", timeout: float = 60
) -> Result:
    shell = 'PYTHONPATH=packages${PYTHONPATH:+:$PYTHONPATH} exec "$0" -m imagenet18.agent "$1"'
    return connection.run(["sh", "-c", shell, node.python, command], node.folder, stdin, timeout)


class Deployment:
    def __init__(
        self,
        job: Job,
        run: RunContext,
        connect: Callable[[Node], Connection],
        add_hooks: Callable[[NodeJob, RunContext], NodeJob] = lambda job, _: job,
        nodes: list[Node] | None = None,
        enter: Callable[[list[str]], list[str]] = lambda argv: ["env", "PYTHONPATH=", *argv],
    ) -> None:
        """`enter` wraps a set-up command, so that it sees the workers' own environment."""
        self.job, self.run, self.connect = job, run, connect
        self.nodes = nodes or run.record.nodes
        self.one_per_disk = self.nodes  # hosts may share a file system
        self._add_hooks, self._enter = add_hooks, enter

    @contextmanager
    def renewing_leases(self) -> Iterator[None]:
        """Renews the nodes' leases, if they have any, until their agents can."""
        lease, done = self._node_jobs()[0].lease, threading.Event()

        def renew(node: Node) -> None:
            with ignoring(Error):
                self.connect(node).run(
                    ["sh", "-c", _RENEW_LEASE, "sh", lease.file if lease else ""]
                )

        def repeat() -> None:
            while lease and not done.wait(60):
                in_parallel(renew, self.nodes)

        threading.Thread(target=repeat, daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def upload_code(self) -> None:
        workload, ours = self.job.plan.workload, bundle.archive()

        def unpack(node: Node, archive: bytes, folder: str) -> bytes:
            digest = hashlib.sha256(archive).hexdigest()[:16]
            argv = ["sh", "-c", _UNPACK, "sh", node.workdir, digest, folder]
            if (result := self.connect(node).run([*argv, ""])).status == _NOT_THERE:
                result = self.connect(node).run([*argv, "attached"], stdin=archive)
            if result.status:
                raise Error(f"cannot unpack the code on {_name(node)}: {result.message}")
            return result.stdout

        def upload(node: Node) -> bytes:
            if workload.code:
                unpack(node, workload.code.archive, f"{node.folder}/{CODE_FOLDER}")
            for name, content in workload.files.items():
                self.connect(node).files(node.folder).write(name, content)
            return unpack(node, ours, node.folder)

        self._progress("uploading")
        disks = in_parallel(upload, self.nodes)
        self.one_per_disk = [self.nodes[disks.index(disk)] for disk in dict.fromkeys(disks)]

    def run_setup(
        self, what: str, command: Callable[[Node], list[str]], stdin: bytes = b""
    ) -> None:
        """Runs a command in every node's folder."""

        def run(node: Node) -> None:
            result = self.connect(node).run(command(node), node.folder, stdin, _SLOW_SECONDS)
            if result.status:
                raise Error(f"{what} failed on {_name(node)}: {result.message}")

        self._progress("setting up")
        in_parallel(run, self.nodes)

    def install_requirements(self, wheels: str) -> None:
        if lines := self.job.plan.options.pip:
            arguments = {"lines": lines, "wheels": wheels, "secrets": self.job.secrets}
            module = ["-m", "imagenet18.agent.pip_install"]
            stdin = json.dumps(arguments).encode()
            self.run_setup(
                "--pip", lambda node: self._enter([node.python, *module, node.workdir]), stdin
            )

    def install_packages(self, wheels: str) -> None:
        """Installs what the nodes' Python lacks, and `--pip`."""
        self.install_missing([*self.job.plan.workload.packages, *self.store_packages()], wheels)
        self.install_requirements(wheels)

    def store_packages(self) -> list[str]:
        """Lists what the nodes need to reach the data and the results."""
        urls = filter(None, (self.job.plan.data_source, self.run.record.handle.get("output")))
        return [package for url in urls if is_url(url) for package in store_module(url).PACKAGES]

    def install_missing(self, packages: list[str], wheels: str) -> None:
        def command(node: Node) -> list[str]:
            script = ["sh", "setup_scripts/packages.sh", node.python, node.workdir, wheels]
            return self._enter([*script, *dict.fromkeys(packages)])

        try:
            self.run_setup("packages.sh", command)
        except Error as error:
            error.fix = error.fix or "with no way out to a package index, give --wheelhouse"
            raise

    def send_wheels(self, wheelhouse: str | None) -> str:
        """Uploads a wheelhouse from this computer, and returns its path from a node's folder."""
        first = self.nodes[0]
        path = wheelhouse_path(wheelhouse, posixpath.relpath(first.workdir, first.folder))

        def send(node: Node) -> None:
            store = self.connect(node).files(posixpath.normpath(f"{node.folder}/{path}"))
            for name in wheels.keys() - store.sizes().keys():
                store.put(wheels[name], name)

        if wheels := {wheel.name: wheel for wheel in _local_wheels(wheelhouse)}:
            in_parallel(send, self.one_per_disk)
        return path

    def send_data(self, log: Log) -> DataUploader | None:
        """Sends the data that the workers need first, if it is on this computer."""
        data, cache = self.job.plan.workload.data, self.job.plan.fleet.data_cache
        if not (data and data.source and cache) or is_url(data.source):
            return None
        uploader = DataUploader(Path(data.source), data, cache, self.run.record.id, log)
        uploader.send_first(self.nodes, self.one_per_disk, self.connect)
        return uploader

    def send_weights(self) -> None:
        """Sends node 0 the weights to start from, unless its agent will download them."""
        job, node, path = self._node_jobs()[0], self.nodes[0], self.run.folder / INITIAL_WEIGHTS
        if not (job.needs_weights and path.exists()) or job.upload_to:
            return
        if not (store := self.connect(node).files(node.folder)).has(INITIAL_WEIGHTS):
            store.put(path, INITIAL_WEIGHTS)

    def check_nodes(self, wrap: Callable[[list[str]], list[str]] = list) -> None:
        """Checks each node's packages, GPUs and data, and learns which launchers it has."""
        plan, jobs = self.job.plan, self._node_jobs()
        secrets = json.dumps(redaction.environment(self.job.secrets)).encode()

        def check(node: Node) -> dict[str, Any]:
            try:
                argv = wrap(jobs[node.rank].check)
                result = self.connect(node).run(argv, node.folder, secrets, _SLOW_SECONDS)
                stderr = redaction.redact(result.stderr, self.job.secrets.values())
                answer = read_answer(Result(result.status, result.stdout, stderr))
            except UsageError as error:
                raise UsageError(f"on {_name(node)}: {error.problem}", error.fix) from error
            self.run.apply(NodeProgressed("checked", node.rank))
            return answer

        self.run.apply(NodeProgressed("checking"))
        hosts = [node.host for node in self.nodes]  # nodes on one host are alike
        firsts = [self.nodes[hosts.index(host)] for host in dict.fromkeys(hosts)]
        answers = dict(zip(dict.fromkeys(hosts), in_parallel(check, firsts), strict=True))
        for node in firsts:
            if (theirs := answers[node.host]["data"]) != (ours := answers[hosts[0]]["data"]):
                problem = f"{_name(node)} sees {theirs}, and node 0 sees {ours}"
                raise UsageError(problem, "give every node the same copy of the data")
        configs = tuple(
            replace(config, has_launch_module=answers[host]["has_launch_module"])
            for config, host in zip(plan.fleet.nodes, cycle(hosts))
        )
        self.job = replace(self.job, plan=replace(plan, fleet=replace(plan.fleet, nodes=configs)))

    def check_logdir(self) -> None:
        """Raises as node 0's agent would, if the results have no place or would replace others."""
        node = self.nodes[0]
        if self.connect(node).run(["sh", "-c", _TRY_TO_WRITE, node.results]).status:
            raise UsageError(f"{node.results} cannot be made", "give another --logdir")
        names = [file.name for file in self.connect(node).files(node.results).walk(deep=False)]
        others = [*self.job.plan.workload.protected, state_name(0)]
        if taken := [name for name in names if any(fnmatch(name, glob) for glob in others)]:
            problem = f"{node.results} holds {taken[0]}, which this run would replace"
            raise UsageError(problem, "give another --logdir")

    def start_agents(self) -> None:
        """Starts node 0's agent, which chooses the port, and then the others."""
        jobs = self._node_jobs()

        def start(node: Node, port: int) -> int:
            job = jobs[node.rank].with_master(jobs[0].master_addr, port)
            result = call_agent(self.connect(node), node, "start", job.encode(), _SLOW_SECONDS)
            answer = {} if result.status else json.loads(result.stdout.splitlines()[-1])
            if "refused" in answer:
                kind = Error if node.rank else UsageError  # before node 0, nothing has started
                raise kind(answer["refused"], "give another --logdir")
            if not answer:
                raise Error(f"the agent did not start on {_name(node)}: {result.message}")
            return int(answer["port"])

        self.run.apply(NodeProgressed("starting"))
        port = start(self.nodes[0], DEFAULT_PORT)
        in_parallel(lambda node: start(node, port), self.nodes[1:])

    def prefetch(self) -> None:
        """Has each node begin to copy its data, and check that it can use the stores."""

        def prefetch(node: Node) -> None:
            job = replace(jobs[node.rank], secrets={}).encode()
            if (result := call_agent(self.connect(node), node, "prefetch", job, 300)).status:
                raise Error(
                    f"{_name(node)} cannot use the results or the data: {result.message}",
                    "let the nodes' role use them, and any KMS key that encrypts them",
                )

        jobs = self._node_jobs()
        in_parallel(prefetch, self.nodes)

    def _progress(self, stage: str) -> None:
        alone = len(self.nodes) == 1 and self.nodes[0].rank >= 0
        self.run.apply(NodeProgressed(stage, self.nodes[0].rank if alone else None))

    def _node_jobs(self) -> dict[int, NodeJob]:
        jobs = self.job.node_jobs(self.run.record.id, self.run.record.attempts[-1].deadline)
        return {
            n.rank: self._add_hooks(replace(jobs[n.rank], results=relative_results(n)), self.run)
            for n in self.nodes
        }


def wheelhouse_path(wheelhouse: str | None, workdir: str) -> str:
    """Returns where the nodes find `--wheelhouse`. An upload is named by its content's hash."""
    if not (wheels := _local_wheels(wheelhouse)):
        return (wheelhouse or "").removeprefix(ON_NODE)
    digest = hashlib.sha256()
    for wheel in wheels:
        digest.update(wheel.name.encode() + wheel.read_bytes())
    return f"{workdir}/wheels/{digest.hexdigest()[:16]}"


def check_wheelhouse(wheelhouse: str | None) -> list[Finding]:
    if wheelhouse and wheelhouse.startswith("/") and not _local_wheels(wheelhouse):
        return [Finding("wheelhouse", "failure", f"{wheelhouse} holds no .whl files")]
    return []


def _local_wheels(wheelhouse: str | None) -> list[Path]:
    return sorted(Path(wheelhouse).glob("*.whl")) if wheelhouse and wheelhouse[0] == "/" else []


def relative_results(node: Node) -> str:
    """Returns the results' path from the node's folder, if they are inside it."""
    return node.results.removeprefix(posixpath.join(node.folder, ""))


def _name(node: Node) -> str:
    return f"node {node.rank} ({node.host})" if node.rank >= 0 else node.host
