"""Sets up each node from the moment that it answers, with all that is slow running at once."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import copy_context

from imagenet18.formats.stages import TimedStage, slowest
from imagenet18.parallel import in_parallel
from imagenet18.providers.aws import config
from imagenet18.providers.deploy import Deployment

_SUDO = ("sudo", "-n", "sh")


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
        stages: dict[str, float] = {}

        def timed(stage: TimedStage, action: Callable[[], object]) -> None:
            began = time.monotonic()
            action()
            stages[stage] = time.monotonic() - began

        def install_and_copy() -> None:
            wheels = node.send_wheels(self._wheelhouse)
            _at_once(
                lambda: timed(TimedStage.PACKAGES, lambda: _install(node, wheels)),
                lambda: _begin_copy(node, wheels),
            )

        def set_up() -> None:
            node.upload_code()
            system = [*_SUDO, "setup_scripts/system.sh", config.LOGIN]
            _at_once(install_and_copy, lambda: node.run_setup("system.sh", lambda _: system))

        _at_once(set_up, *([lambda: timed(TimedStage.IMPORT, lambda: _import_torch(node))] * cold))
        return stages


def _at_once(*actions: Callable[[], object]) -> None:
    in_parallel(lambda action: action(), actions)


def _install(node: Deployment, wheels: str) -> None:
    node.install_missing(list(node.job.plan.workload.packages), wheels)
    node.install_requirements(wheels)


def _begin_copy(node: Deployment, wheels: str) -> None:
    scratch = [*_SUDO, "setup_scripts/scratch.sh", config.LOGIN, config.SCRATCH]
    _at_once(
        lambda: node.run_setup("scratch.sh", lambda _: scratch),
        lambda: node.install_missing(node.store_packages(), wheels),
    )
    node.prefetch()


def _import_torch(deployment: Deployment) -> None:
    """Has EBS load torch's files, which is slow the first time. The node's check reports errors."""
    (node,) = deployment.nodes
    modules = "torch" if deployment.job.plan.workload.script else "torch, torchvision"
    deployment.connect(node).run([node.python, "-c", f"import {modules}"], timeout=1800)
