import subprocess
import sys
import tempfile
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from typer import Option

from imagenet18.cli.options import RunNames, with_options
from imagenet18.debug import ignoring
from imagenet18.errors import Error, UnreachableError, UsageError
from imagenet18.plan.options import Options, Scope
from imagenet18.runs.fetch import fetch_events
from imagenet18.runs.registry import find_run
from imagenet18.views.tensorboard import write_tensorboard

_REFRESH_SECONDS = 10


@with_options(Scope.FIND)
def tensorboard(
    where: Options,
    runs: RunNames = None,
    port: Annotated[
        int, Option(min=0, max=65_535, help="Serve on this port, to this computer only.")
    ] = 6006,
) -> None:
    """Open runs in TensorBoard, here. No port is opened on the fleet.

    \b
    Example: imagenet18 tensorboard imagenet-16
    """
    if not find_spec("tensorboard"):
        raise UsageError(
            "tensorboard is not installed; it comes with imagenet18's `tensorboard` extra",
            'install it: pip install ".[tensorboard]" in a checkout of imagenet18',
        )
    found = {run.name: run for run in (find_run(name or None, where) for name in runs or [""])}
    with tempfile.TemporaryDirectory() as logdir:
        for name, run in found.items():
            fetch_events(run)
            Path(logdir, name).symlink_to(write_tensorboard(run.folder))
        flags = ["--logdir", logdir, "--host", "127.0.0.1", "--port", str(port)]
        flags += ["--load_fast", "false"]  # the fast loader does not follow links
        server = subprocess.Popen([sys.executable, "-m", "tensorboard.main", *flags])
        try:
            while server.poll() is None:
                with suppress(subprocess.TimeoutExpired):
                    server.wait(_REFRESH_SECONDS)
                for run in (run for run in found.values() if not run.record.fetched):
                    with ignoring(UnreachableError):
                        fetch_events(run)
                        write_tensorboard(run.folder)
        finally:
            server.terminate()
    if server.returncode:
        raise Error("TensorBoard ended with an error", "if the port is taken, give another --port")
