"""`report` and `tensorboard`: the commands that draw runs' curves."""

import subprocess
import sys
import tempfile
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from typer import Option

from imagenet18.cli.options import Json, RunNames, with_options
from imagenet18.debug import ignoring
from imagenet18.declarations import Scope
from imagenet18.errors import Error, UnreachableError, UsageError
from imagenet18.formats.event_types import Start, read_events, select
from imagenet18.formats.files import atomic_write
from imagenet18.formats.job import task_name
from imagenet18.json_output import print_json
from imagenet18.paths import absolute
from imagenet18.plan.options import Options
from imagenet18.runs.fetch import fetch_events
from imagenet18.runs.observe import observe
from imagenet18.runs.registry import find_run, has_given_name, is_known
from imagenet18.text import say, warn
from imagenet18.views import report as page
from imagenet18.views.history import bare_record, dawnbench_tsv, without_repeats
from imagenet18.views.tensorboard import write_tensorboard

_REFRESH_SECONDS = 10


@with_options(Scope.FIND)
def report(
    where: Options,
    runs: RunNames = None,
    out: Annotated[
        str | None,
        Option(
            "--out", "-o", metavar="FILE", help="The page to write.", show_default="report.html"
        ),
    ] = None,
    json: Json = False,
) -> None:
    """Write one HTML file that needs no network, and a DAWNBench TSV beside it.

    A RUN may also be the --logdir of a trainer that ran alone.

    \b
    Example: imagenet18 report imagenet-8 imagenet-16 -o report.html
    """
    path = Path(absolute(out or "report.html"))
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise UsageError(f"{out} cannot be the page", "name a .html file; the TSV goes beside it")
    ours = path.is_file() and page.MARK.encode() in path.read_bytes()
    if path.exists() and not (out or ours):
        raise UsageError(f"{path} is not a report of ours", "to replace it, name it with -o")
    subjects = [_subject(name or None, where) for name in runs or [""]]
    atomic_write(path, page.report(subjects).encode())
    tables = []
    for subject in subjects:
        which = f"-{subject.record.run}" if len(subjects) > 1 else ""
        table, text = (
            path.with_name(f"{path.stem}{which}.tsv"),
            dawnbench_tsv(subject.events).encode(),
        )
        old = table.read_bytes() if table.is_file() else b""
        if text.startswith(old) or (ours and old.startswith(dawnbench_tsv([]).encode())):
            atomic_write(table, text)
            tables.append(str(table))
        else:
            warn(f"Warning: {table} is not ours, and is left as it is. Give -o another name.")
    if json:
        print_json(
            {"report": str(path), "tables": tables, "runs": [s.record.run for s in subjects]}
        )
    else:
        say("\n".join(f"Wrote {each}" for each in (path, *tables)))


def _subject(name: str | None, where: Options) -> page.Subject:
    if name and (folder := Path(absolute(name))).is_dir() and not is_known(name):
        events = list(read_events(folder))
        if select(events, Start):
            return page.Subject(bare_record(folder.name, events), without_repeats(events), "")
        if not has_given_name(name):
            raise UsageError(f"{folder} has no events of a training", "give a run, or a --logdir")
    run = find_run(name, where)
    observe(run)
    fetch_events(run)
    command = run.results(0).read(task_name(0)).decode(errors="replace")
    return page.Subject(run.record, without_repeats(read_events(run.folder)), command)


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
                for run in found.values():
                    if not run.record.fetched:
                        with ignoring(UnreachableError):
                            fetch_events(run)
                            write_tensorboard(run.folder)
        finally:
            server.terminate()
    if server.returncode:
        raise Error("TensorBoard ended with an error", "if the port is taken, give another --port")
