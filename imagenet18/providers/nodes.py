"""The base of the providers that run commands on each node: local, ssh and aws."""

import shlex
import time
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace

from imagenet18.debug import ignoring
from imagenet18.errors import Error, UnreachableError
from imagenet18.formats.job import NodeJob, state_name, stop_name
from imagenet18.formats.record import Node
from imagenet18.formats.stages import TimedStage
from imagenet18.formats.states import NodeState, NodeStatus, State
from imagenet18.formats.transitions import Allocated, Started, Timed
from imagenet18.parallel import in_parallel
from imagenet18.plan.fleet import Finding
from imagenet18.plan.plan import Plan
from imagenet18.providers.base import Job, Log, Provider, RunContext
from imagenet18.providers.deploy import Deployment, call_agent
from imagenet18.providers.results import ResultSeeder
from imagenet18.providers.trial import trial_run
from imagenet18.remote.connection import Connection
from imagenet18.store.base import Store
from imagenet18.store.folder import FolderStore

_FRESH_SECONDS = 3  # an older heartbeat only prompts a probe, so a wrong clock does no harm


class NodeProvider(Provider):
    queues_in_submit = True

    @abstractmethod
    def acquire(self, job: Job, run: RunContext, log: Log) -> tuple[list[Node], Plan]:
        """Returns the nodes in the order of their ranks, and the plan with their addresses."""

    @abstractmethod
    def connect(self, run: RunContext, node: Node) -> Connection: ...

    def set_up(self, deployment: Deployment) -> None:
        """Uploads the code, and makes the nodes ready for the workload."""
        deployment.upload_code()
        deployment.install_requirements("")

    def add_hooks(self, job: NodeJob, run: RunContext) -> NodeJob:
        return job

    def seed(self, job: Job, run: RunContext) -> None:
        """Gives the nodes what the earlier attempts saved."""
        if job.previous:
            ResultSeeder(run, job.previous, lambda node: self.connect(run, node)).seed()

    def submit(self, job: Job, run: RunContext, log: Log) -> None:
        nodes, plan = self.acquire(job, run, log)
        run.apply(Allocated(nodes), required=True)
        job, began = replace(job, plan=plan), time.monotonic()
        deployment = Deployment(job, run, lambda node: self.connect(run, node), self.add_hooks)
        log("Uploading the code and checking the nodes")
        with deployment.renewing_leases():
            self.set_up(deployment)
            uploader = deployment.send_data(log)
            deployment.send_weights()
            deployment.check_nodes()
            self.seed(job, run)
            log("Starting the agents")
            deployment.start_agents()
        run.apply(Timed({TimedStage.SET_UP: time.monotonic() - began}))
        run.apply(Started())
        if uploader:
            uploader.send_the_rest()

    def try_on(self, job: Job, nodes: list[Node], connect: Callable[[Node], Connection]) -> Finding:
        """Implements `try_nodes`, for nodes that exist before a launch."""
        with trial_run(nodes, connect) as run:
            self.set_up(deployment := Deployment(job, run, connect))
            deployment.check_nodes()
            deployment.check_logdir()
        return Finding("nodes", "ok", "each has all that the run needs")

    def poll(self, run: RunContext) -> list[NodeStatus]:
        nodes = [] if run.record.state in (State.PROVISIONING, State.QUEUED) else run.record.nodes
        statuses = in_parallel(lambda node: self.node_status(run, node), nodes)
        return [status or NodeStatus(NodeState.UNREACHABLE, time.time()) for status in statuses]

    def node_status(self, run: RunContext, node: Node) -> NodeStatus | None:
        """Asks the node itself. Returns None if it does not answer, which never means lost."""
        with ignoring(UnreachableError):
            store = (connection := self.connect(run, node)).files(node.results)
            status = read_status(run, store, node)
            if status and not is_fresh(status, _FRESH_SECONDS):
                call_agent(connection, node, "probe")
                status = read_status(run, store, node)
            if run.record.state != State.RUNNING:
                why = "the launch was killed before it began"
                return status or NodeStatus.lost(why, run.record.updated)
            return status or NodeStatus.lost("its folder is gone", time.time())
        return None

    def results(self, run: RunContext, rank: int) -> Store:
        if rank >= len(nodes := run.record.nodes):
            return FolderStore(run.folder)
        return self.connect(run, nodes[rank]).files(nodes[rank].results)

    def cancel(self, run: RunContext, graceful: bool, log: Log) -> None:
        def ask(node: Node) -> Error | None:
            try:
                connection = self.connect(run, node)
                if graceful:
                    connection.files(node.results).write(stop_name(run.record.attempt), b"")
                else:
                    call_agent(connection, node, "kill")
            except UnreachableError as error:
                return None if run.record.is_lost(node.rank) else error
            return None

        unreached = list(filter(None, in_parallel(ask, run.record.nodes)))
        # A request to stop is passed on by any one agent that gets it.
        if unreached and (not graceful or len(unreached) == len(run.record.nodes)):
            raise UnreachableError("; ".join(error.problem for error in unreached))

    def remove(self, run: RunContext) -> None:
        def delete(node: Node) -> None:
            with ignoring(*([UnreachableError] if run.record.is_lost(node.rank) else [])):
                self.connect(run, node).run(["rm", "-rf", "--", node.folder], timeout=600)

        # Only folders that we named, whatever the record says.
        marks = f"/runs/{run.record.id}/node-", f"{run.folder}/nodes/"
        in_parallel(delete, [n for n in run.record.nodes if any(m in n.folder for m in marks)])

    def shell_command(self, run: RunContext, node: Node, action: str, tty: bool) -> list[str]:
        return ["sh", "-c", f"cd {shlex.quote(node.folder)}; {action}"]


def read_status(run: RunContext, store: Store, node: Node) -> NodeStatus | None:
    """Returns None unless the node has written one in this attempt."""
    raw = store.read(state_name(node.rank))
    status = NodeStatus.decode(raw) if raw else None
    return status if status and status.attempt >= run.record.attempt else None


def is_fresh(status: NodeStatus, seconds: float) -> bool:
    return status.final or abs(time.time() - status.time) < seconds
