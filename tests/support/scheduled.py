"""Plans for a scheduler, and a training under one that must end as an unbroken run does."""

import copy
import os
import shlex
import shutil
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from unittest.mock import patch

from imagenet18.providers import get_provider, load_options
from imagenet18.runs.planning import Planner
from tests.support.cli import ROOT, Cli, read_events, wait_for
from tests.support.trainer import assert_identical, weights

EPOCHS = 24


def planned(provider, **options):
    data = {} if "script" in options else {"data": "node:/imagenet"}
    options = load_options({"provider": provider, **data, **options})
    with TemporaryDirectory() as home, patch.dict(os.environ, IMAGENET18_HOME=home):
        return (provider := get_provider(options)), Planner(options).plan(provider)


def throttled(folder, seen_as=None):
    """Returns the options that slow a run down, and the file whose removal lets it finish."""
    shutil.copytree(ROOT / "tests/support/throttle", folder / "throttle")
    (flag := folder / "throttle/on").touch()
    path = f"{seen_as or folder}/throttle"
    return ["--env", f"PYTHONPATH={path}", "--env", f"THROTTLE={path}/on"], flag


def wait_until_training(workdir, attempt):
    """Waits for a step in that attempt, without running any command."""

    def has_stepped():
        for results in workdir.glob("runs/*/results"):
            starts, steps = read_events(results, "start"), read_events(results, "step")
            return len(starts) == attempt and steps and steps[-1]["time"] > starts[-1]["time"]
        return False

    wait_for(has_stepped, 240, pause=0.3)


def assert_as_if_unbroken(cli, status, *options):
    here = Cli(cli.folder / "unbroken")
    unbroken = here.json("launch", "--provider", "local", "--machines", 2, *options)
    assert_identical(*(weights(Path(each["dir"], "final.pt")) for each in (unbroken, status)))
    resumed_at = [start["position"]["steps"] for start in read_events(status["dir"], "start")]
    assert len(resumed_at) == status["attempt"]
    assert resumed_at == sorted(resumed_at)
    assert resumed_at[1] > 0


@contextmanager
def paused(cli, program, text, *arguments):
    """Spawns a command, and for the block pauses its first call of `program` that has `text`."""
    folder = Path(mkdtemp(dir=cli.folder))
    (folder / program).write_text(
        f"""#!/bin/sh
case "$*" in *{shlex.quote(text)}*)
    mkdir {folder}/reached 2>/dev/null && until [ -e {folder}/go ]; do sleep 0.1; done
esac
PATH={shlex.quote(cli.env["PATH"])} exec {program} "$@"
"""
    )
    (folder / program).chmod(0o755)
    wrapped = copy.copy(cli)
    wrapped.env = cli.env | {"PATH": f"{folder}:{cli.env['PATH']}"}
    command = wrapped.spawn(*arguments)
    wait_for((folder / "reached").exists)
    yield command
    (folder / "go").touch()
