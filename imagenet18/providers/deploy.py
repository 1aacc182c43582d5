"""Delivers a job over connections: its code and inputs, and the commands that start its agents."""

import hashlib
import json
import os
import posixpath
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from imagenet18 import bundle
from imagenet18.agent import redaction
from imagenet18.debug import ignoring
from imagenet18.errors import Error, UsageError
from imagenet18.formats import job as names
from imagenet18.formats.attempts import slowest
from imagenet18.formats.job import Job
from imagenet18.formats.record import Node, RunRecord
from imagenet18.formats.transitions import NodeProgressed, RunEvent
from imagenet18.parallel import in_parallel
from imagenet18.paths import ON_NODE
from imagenet18.plan.fleet import Finding
from imagenet18.plan.plan import Plan
from imagenet18.providers.base import Log, RunContext
from imagenet18.providers.data import DataUploader
from imagenet18.remote.connection import Connection
from imagenet18.store import is_url, results
from imagenet18.store.base import Store

Connect = Callable[[Node], Connection]
Wrap = Callable[[list[str]], list[str]]

_SLOW_SECONDS = 1800  # as to install packages, or to list a million files on a network disk
_AGENT = 'PYTHONPATH=packages${PYTHONPATH:+:$PYTHONPATH} exec "$0" -m imagenet18.agent "$1"'
# Where no agent has started there is nothing to probe or to kill, and perhaps no code to do so.
_IF_STARTED = (
    f'[ -e "$0/{names.JOB_FILE}" ] || [ -e "$0/{names.PREFETCH_LOCK}" ] || exit 0; cd "$0" && "$@"'
)
_REMOVE = 'rm -rf -- "$1" && { [ ! -e "$0" ] || mv -- "$0" "$1"; } && rm -rf -- "$1"'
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
# Another release's modules could hide this one's.
find "$3/imagenet18" "$3/training" -name '*.py' -delete 2>/dev/null || :
tar -xzmf "$archive" -C "$3"
ln -sn "$3" "$1/identity" 2>/dev/null || :
readlink "$1/identity"
"""
# Makes a folder on the workdir's disk, which sees the packages that earlier launches installed.
_MAKE_SCRATCH = f"""
set -e
parent=$0
until [ -d "$parent" ]; do parent=$(dirname "$parent"); done
scratch=$(mktemp -d "$parent/.imagenet18-doctor-XXXXXX")
mkdir "$scratch/node"
ln -s "$scratch" "$scratch/node/{names.CACHE_LINK}"
for kept in "$0"/packages-* "$0"/pip; do [ ! -d "$kept" ] || cp -Rs "$kept" "$scratch"; done
printf '\\n%s' "$scratch"
"""


class Deployment:
    """A job on its way to some nodes, or to a folder that a scheduler's nodes will share."""

    def __init__(
        self,
        plan: Plan,
        job: Job,
        run: RunContext,
        connect: Connect,
        nodes: list[Node],
        enter: Wrap = list,
    ) -> None:
        """`enter` wraps the agent's command, so that it sees the workers' own environment."""
        self.plan, self.run, self.connect, self.nodes = plan, run, connect, nodes
        self._wheelhouse: str | None = plan.options.values().get("wheelhouse")
        workdir = posixpath.relpath(nodes[0].workdir, nodes[0].folder)
        self.job = replace(job, wheels=wheelhouse_path(self._wheelhouse, workdir))
        self._enter = enter
        self._one_per_disk = nodes  # hosts may share a file system

    def send_agent(self) -> None:
        """Unpacks our own code in each node's folder."""
        archive = bundle.archive()
        digest = hashlib.sha256(archive).hexdigest()[:16]

        def unpack(node: Node) -> bytes:
            argv = ["sh", "-c", _UNPACK, "sh", node.workdir, digest, node.folder]
            result = self.connect(node).run([*argv, ""])
            if result.status == _NOT_THERE:
                result = self.connect(node).run([*argv, "attached"], stdin=archive)
            if result.status:
                raise Error(f"cannot unpack the code on {_name(node)}: {result.message}")
            return result.stdout

        self._progress("uploading")
        disks = in_parallel(unpack, self.nodes)
        self._one_per_disk = [self.nodes[disks.index(disk)] for disk in dict.fromkeys(disks)]

    def send_code(self) -> None:
        """Sends the user's code, and any wheelhouse from this computer."""
        code, wheels = self.plan.workload.code, _local_wheels(self._wheelhouse)

        def send_archive(node: Node) -> None:
            store = self.connect(node).files(node.folder)
            if code and not (self.job.first_attempt > 1 and store.has(names.CODE_FILE)):
                store.write(names.CODE_FILE, code.archive)

        def send_wheels(node: Node) -> None:
            store = self.connect(node).files(posixpath.normpath(f"{node.folder}/{self.job.wheels}"))
            present = store.sizes()
            for wheel in wheels:
                if wheel.name not in present:
                    store.put(wheel, wheel.name)

        in_parallel(send_archive, self.nodes if code else [])
        in_parallel(send_wheels, self._one_per_disk if wheels else [])

    def prepare(self) -> dict[str, float]:
        """Uploads the code, and has each agent prepare its node. Returns the timed stages."""
        self.send_agent()
        self.send_code()
        self._progress("setting up")
        return slowest(in_parallel(lambda node: self._ask(node, "prepare"), self.nodes))

    def send_inputs(self, log: Log) -> DataUploader | None:
        """Sends node 0's weights, and the data that the workers need first, if they are here."""
        weights, first = self.run.folder / names.INITIAL_WEIGHTS, self.nodes[0]
        if self.job.needs_weights and weights.exists():
            store = self.connect(first).files(first.folder)
            if not store.has(weights.name):
                store.put(weights, weights.name)
        data, cache = self.plan.workload.data, self.plan.fleet.data_cache
        if not (data and data.source and cache) or is_url(data.source):
            return None
        uploader = DataUploader(Path(data.source), data, cache, self.run.record.id, log)
        uploader.send_first(self.nodes, self._one_per_disk, self.connect)
        return uploader

    def check(self) -> None:
        """Has the agents check their nodes' packages, GPUs and data."""

        def check(node: Node) -> str:
            seen = str(self._ask(node, "check"))
            self.run.apply(NodeProgressed("checked", node.rank))
            return seen

        self.run.apply(NodeProgressed("checking"))
        hosts = [node.host for node in self.nodes]  # nodes on one host are alike
        firsts = [self.nodes[hosts.index(host)] for host in dict.fromkeys(hosts)]
        answers = in_parallel(check, firsts)
        for node, seen in zip(firsts, answers, strict=True):
            if seen != answers[0]:
                problem = f"{_name(node)} sees {seen}, and node 0 sees {answers[0]}"
                raise UsageError(problem, "give every node the same copy of the data")

    def check_logdir(self) -> None:
        """Raises as node 0's agent would, if the results have no place or would replace others."""
        node = self.nodes[0]
        if self.connect(node).run(["sh", "-c", _TRY_TO_WRITE, node.results]).status:
            raise UsageError(f"{node.results} cannot be made", "give another --logdir")
        for name in self.connect(node).files(node.results).sizes():
            if any(fnmatch(name, glob) for glob in (*self.job.protected, names.state_name(0))):
                problem = f"{node.results} holds {name}, which this run would replace"
                raise UsageError(problem, "give another --logdir")

    def start(self) -> None:
        """Starts node 0's agent, which chooses the port, and then the others."""
        self.run.apply(NodeProgressed("starting"))
        self.job = replace(self.job, master_port=self._ask(self.nodes[0], "start"))
        in_parallel(lambda node: self._ask(node, "start"), self.nodes[1:])

    def _ask(self, node: Node, command: str) -> Any:
        """Gives a node's agent a command and the job. Returns its answer, or raises its error."""
        job = replace(self.job, node=max(0, node.rank), workdir=node.workdir)
        job = replace(job, results=relative_results(node), sent=time.time())
        argv = self._enter(["sh", "-c", _AGENT, node.python, command])
        result = self.connect(node).run(argv, node.folder, job.encode(), _SLOW_SECONDS)
        try:
            answer = json.loads(result.stdout.strip().rpartition(b"\n")[2])
            if not result.status:
                return answer["answer"]
            problem, fix = answer["problem"], answer["fix"]
        except (ValueError, KeyError, TypeError):
            said = result._replace(stderr=redaction.redact(result.stderr, job.secrets.values()))
            raise Error(f"the agent failed on {_name(node)}: {said.message}") from None
        kind = UsageError if result.status == UsageError.exit_status else Error
        raise kind(f"on {_name(node)}: {problem}", fix)

    def _progress(self, stage: str) -> None:
        alone = len(self.nodes) == 1 and self.nodes[0].rank >= 0
        self.run.apply(NodeProgressed(stage, self.nodes[0].rank if alone else None))


def tell_agent(connection: Connection, node: Node, command: str) -> None:
    """Runs `probe` or `kill` in a node's folder, and raises if that fails."""
    argv = ["sh", "-c", _IF_STARTED, node.folder, "sh", "-c", _AGENT, node.python, command]
    result = connection.run(argv, timeout=90)
    if result.status:
        problem = result.message
        with ignoring(ValueError, KeyError, TypeError):
            problem = json.loads(result.stdout)["problem"]
        raise Error(f"the agent's `{command}` failed on {_name(node)}: {problem}")


def remove_folder(connection: Connection, node: Node) -> None:
    """Renames the folder first, so that no later fetch takes half of it for the whole."""
    parent, name = posixpath.split(node.folder)
    argv = ["sh", "-c", _REMOVE, node.folder, f"{parent}/.{name}.removed"]
    result = connection.run(argv, timeout=600)
    if result.status:
        raise Error(f"{node.folder} could not be removed: {result.message}")


def seed(folder: Path, store: Store, ranks: Collection[int], is_new: bool) -> None:
    """Gives a store of results what these ranks saved before, from the run's folder here."""
    if is_new:
        inherited = [name for rank in ranks for name in names.inherited_names(rank)]
        results.send_named(folder, store, inherited)
        results.send_outputs(folder, store, ranks)
    elif 0 in ranks and not store.sizes().keys() & set(names.RESUME_FILES):
        results.send_named(folder, store, names.RESUME_FILES)  # deleted, or set aside as damaged


class TrialRun:
    """A run that is recorded nowhere, for `doctor`."""

    def __init__(self, nodes: list[Node]) -> None:
        self.folder = Path(os.devnull)
        self.record = replace(RunRecord.blank("doctor", "", time.time(), ""), nodes=nodes)

    def apply(self, event: RunEvent, required: bool = False) -> None: ...

    def is_superseded(self) -> bool:
        return False


@contextmanager
def trial_run(nodes: list[Node], connect: Connect) -> Iterator[TrialRun]:
    """Yields a run whose nodes are these, each in a new folder that is removed afterwards."""
    made: list[Node] = []

    def make(node: Node) -> None:
        result = connect(node).run(["sh", "-c", _MAKE_SCRATCH, node.workdir], timeout=300)
        if result.status:
            problem = f"cannot write in {node.workdir} on {node.host}: {result.message}"
            raise UsageError(problem, "make room, or choose another folder")
        scratch = os.fsdecode(result.stdout.rpartition(b"\n")[2])
        logdir = node.results.replace(node.folder, f"{scratch}/node", 1)
        made.append(replace(node, workdir=scratch, folder=f"{scratch}/node", results=logdir))

    def remove(node: Node) -> None:
        with ignoring(Error):
            connect(node).run(["rm", "-rf", "--", node.workdir], timeout=300)

    try:
        in_parallel(make, nodes)
        yield TrialRun(sorted(made, key=lambda node: node.rank))
    finally:
        in_parallel(remove, made)


def wheelhouse_path(wheelhouse: str | None, workdir: str) -> str:
    """Returns where the nodes find `--wheelhouse`. An upload is named by its content's hash."""
    wheels = _local_wheels(wheelhouse)
    if not wheels:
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
