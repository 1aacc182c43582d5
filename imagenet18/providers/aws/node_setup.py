"""Sets up each node from the moment that it answers, with all that is slow running at once."""

import threading
import time
from concurrent.futures import Future
from contextvars import copy_context
from functools import partial

from imagenet18.formats.job import IMPORT_SECONDS_FILE
from imagenet18.formats.record import Node
from imagenet18.formats.stages import TimedStage, slowest
from imagenet18.parallel import concurrently, in_parallel
from imagenet18.providers.aws import config
from imagenet18.providers.deploy import Deployment

_SUDO = ("sudo", "-n", "sh")
_IN_BACKGROUND = 'nice -n 19 "$@" </dev/null >"$0" 2>/dev/null &'
_TIMED_IMPORT = "import time; began = time.time(); import {}; print(time.time() - began)"


class NodeSetups:
    def __init__(self, wheelhouse: str | None) -> None:
        self._wheelhouse = wheelhouse
        self._started: list[Future[dict[str, float]]] = []

    def start(self, node: Deployment, cold: bool) -> None:
        """Begins to set up a deployment of one node. A `cold` one has not read its disk yet."""
        future: Future[dict[str, float]] = Future()

        def work() -> None:
            try:
                future.set_result(self._set_up(node, cold))
            except Exception as error:
                future.set_exception(error)

        self._started.append(future)
        threading.Thread(target=copy_context().run, args=(work,), daemon=True).start()

    def finish(self) -> dict[str, float]:
        """Waits for every node, or the first error. Returns how long the stages took."""
        return slowest(in_parallel(Future.result, self._started, len(self._started)))

    def _set_up(self, node: Deployment, cold: bool) -> dict[str, float]:
        node.upload_code()
        if cold:
            node.run_setup(
                "importing torch", partial(_import_command, node.job.plan.workload.script)
            )
        wheels, stages = node.send_wheels(self._wheelhouse), {}

        def install() -> None:
            began = time.monotonic()
            node.install_missing(list(node.job.plan.workload.packages), wheels)
            node.install_requirements(wheels)
            stages[TimedStage.PACKAGES.value] = time.monotonic() - began

        system = [*_SUDO, "setup_scripts/system.sh", config.LOGIN]
        concurrently(
            lambda: _begin_copy(node, wheels),
            install,
            lambda: node.run_setup("system.sh", lambda _: system),
        )
        return stages


def _begin_copy(node: Deployment, wheels: str) -> None:
    scratch = [*_SUDO, "setup_scripts/scratch.sh", config.LOGIN, config.SCRATCH]
    concurrently(
        lambda: node.run_setup("scratch.sh", lambda _: scratch),
        lambda: node.install_missing(node.store_packages(), wheels),
    )
    node.prefetch()


def _import_command(is_script: bool, node: Node) -> list[str]:
    """Has EBS load torch's files, which is slow the first time. Nothing waits for this."""
    program = _TIMED_IMPORT.format("torch" if is_script else "torch, torchvision")
    return ["sh", "-c", _IN_BACKGROUND, IMPORT_SECONDS_FILE, node.python, "-c", program]
