"""What Slurm and Kubernetes have in common, with no cluster."""

import errno
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from imagenet18.formats.attempts import Attempt, should_restart
from imagenet18.formats.job import Job, command
from imagenet18.formats.record import Node, RunRecord
from imagenet18.formats.states import NodeStatus, State
from imagenet18.plan.plan import node_commands
from imagenet18.providers import load_options
from imagenet18.providers.scheduler import JobState, batch_job
from imagenet18.runs import models
from imagenet18.store.folder import FolderStore
from imagenet18.store.results import read_statuses
from tests.support.scheduled import planned
from tests.support.script import CODE
from training.machine import usable_cores


@pytest.mark.parametrize("options", [{}, {"code": str(CODE), "script": "count.py"}])
def test_each_node_derives_the_command_that_the_plan_shows(options):
    _, plan = planned("slurm", machines=4, gpus_per_machine=8, **options)
    batch = Job.decode(batch_job(plan, "cache", 60).encode())
    assert [command(batch, rank, attempt=1) for rank in range(4)] == node_commands(plan)


def test_a_job_restarts_after_bad_luck_or_a_time_limit_up_to_the_limit():
    def attempts(*states):
        return [Attempt(0, 1, state=State(state), error="why") for state in states]

    assert should_restart(attempts("lost", "stopped", "failed"), max_restarts=3)
    assert not should_restart(attempts("lost", "stopped", "lost", "stopped"), max_restarts=3)
    assert not should_restart(attempts("failed", "failed"), max_restarts=3)
    assert not should_restart(attempts("succeeded"), max_restarts=3)


def test_the_scheduler_is_asked_less_and_less_often_and_never_while_nodes_are_alive(
    tmp_path, monkeypatch
):
    provider, asked, clock = planned("slurm")[0], [], SimpleNamespace(now=0)
    node = Node(0, "", "python", str(tmp_path), str(tmp_path), str(tmp_path))
    record = replace(RunRecord.blank("a", "slurm", 0, ""), machines=1, nodes=[node])
    run = SimpleNamespace(record=record, folder=tmp_path)
    monkeypatch.setattr(time, "monotonic", lambda: clock.now)
    provider.reconcile_job = lambda run: asked.append(clock.now) or JobState("waiting", "busy")
    for clock.now in range(600):
        assert provider.reconcile(run)[0].state == "queued"
    assert (asked[:4], asked[-1] - asked[-2], len(asked)) == ([0, 2, 5, 10], 60, 17)

    (tmp_path / "node-0.json").write_bytes(NodeStatus(State.RUNNING, time.time()).encode())
    clock.now += 600
    assert (provider.reconcile(run)[0].state, len(asked)) == ("running", 17)


def test_only_the_granted_cores_count(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(96)))
    assert usable_cores() == 96
    monkeypatch.setenv("IMAGENET18_CORES", "12")
    assert usable_cores() == 12


def test_a_status_that_another_nfs_client_has_just_replaced_is_read_again(tmp_path, monkeypatch):
    (tmp_path / "node-0.json").write_bytes(NodeStatus(State.RUNNING, 7).encode())
    errors, real = [OSError(errno.ESTALE, "Stale file handle")] * 2, Path.open

    def stale_at_first(*arguments):
        if errors:
            raise errors.pop()
        return real(*arguments)

    monkeypatch.setattr(Path, "open", stale_at_first)
    assert read_statuses(FolderStore(tmp_path), 1)[0].time == 7


def test_a_run_whose_job_split_the_data_is_not_scored_on_all_of_it(monkeypatch):
    for split, expected in (({}, "/photos"), ({"val_fraction": 0.2}, None)):
        options = load_options({"provider": "slurm", "data": "/photos", **split})
        monkeypatch.setattr(models, "weights_of", lambda *_: "best.pt")
        monkeypatch.setattr(models, "observe", id)
        monkeypatch.setattr(
            models.registry, "find_run", lambda *_, o=options: SimpleNamespace(options=o)
        )
        assert models.find_model(None).data == expected
