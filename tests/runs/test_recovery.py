"""Real faults in real runs, and the same weights at the end."""

import os
import shutil
import signal
from pathlib import Path

import pytest
import torch

from imagenet18.formats.attempts import Attempt, why_not_restart
from imagenet18.runs.controller import pause_before
from tests.support import script
from tests.support.cli import read_events, wait_for


def launch(data, schedule, *options):
    return [
        "launch",
        "--provider",
        "local",
        "--machines",
        2,
        "--data",
        data,
        "--schedule",
        schedule,
        *options,
    ]


@pytest.mark.slow
def test_a_frozen_rank_is_named_and_every_stack_is_logged(cli, colours, tiny):
    command = cli.spawn(
        *launch(colours, tiny, "--epochs", 5000, "--stall-timeout", "4s", "--max-restarts", 0)
    )
    wait_for(lambda: len(read_events(cli.node_folder("imagenet-2", 0) / "results", "step")) > 4)
    os.kill(cli.pid("imagenet-2", 1, "workers/1.lock"), signal.SIGSTOP)
    assert "rank 1, on node 1: no progress for" in command.communicate(timeout=120)[0]
    logs = cli("logs", "--all").stdout
    assert "[0] Stack of rank 0:" in logs
    assert "training/build.py" in logs  # whether it waits in a step, or between two epochs
    assert "[1] (it does not answer)" in logs
    wait_for(lambda: not cli.processes(), 2)


@pytest.mark.slow
def test_after_node_0_is_lost_cron_resumes_from_the_replica_on_another_size(cli, colours, tiny):
    cli(*launch(colours, tiny, "--epochs", 60, "--detach"))
    assert "Nothing to do" in cli("resume", "--when-needed").stdout
    wait_for((cli.node_folder("imagenet-2", 1) / "results/spare/last.pt").exists)
    cli.end_leftovers()
    wait_for(lambda: not cli.processes())
    shutil.rmtree(cli.node_folder("imagenet-2", 0))
    wait_for(lambda: cli.json("status")["state"] == "lost", 20)
    assert cli.json("status")["continue_with"] == "imagenet18 resume imagenet-2"

    status = cli.json("resume", "--when-needed", "--machines", 1)
    assert (status["state"], status["attempt"], len(status["nodes"])) == ("succeeded", 2, 1)
    starts = read_events(status["dir"], "start")
    assert [(start["world"], start["position"]["steps"] > 0) for start in starts] == [
        (2, False),
        (1, True),
    ]
    position = torch.load(Path(status["dir"], "final.pt"))["position"]
    assert (position["images_seen"], position["steps"]) == (60 * 36, 30 * 3 + 30 * 2)
    assert "already succeeded" in cli.error("resume")


def test_only_bad_luck_is_worth_a_restart():
    def attempt(state="failed", step=7, error="rank 1: status 9 at 0x12", non_retryable=False):
        return Attempt(0, 1, state=state, step=step, error=error, non_retryable=non_retryable)

    assert why_not_restart([attempt()]) is None
    assert why_not_restart([attempt(), attempt(step=8)]) is None
    assert why_not_restart([attempt("lost"), attempt("lost")]) is None
    assert "is a bug" in why_not_restart([attempt(), attempt(error="rank 1: status 9 at 0x34")])
    assert why_not_restart([attempt(non_retryable=True)])
    assert why_not_restart([attempt("stopped")])


def test_a_restart_that_found_no_machines_waits_longest():
    assert [pause_before(restart, True) for restart in (1, 2, 3, 4, 100)] == [1, 4, 16, 60, 60]
    assert pause_before(2, False) == 60


@pytest.mark.slow
def test_a_machine_that_shuts_down_is_lost_and_not_stopped(cli):
    cli(*script.local(2, "--detach"))
    os.kill(cli.pid("imagenet-2", 1, "agent.lock"), signal.SIGTERM)
    wait_for(lambda: not cli.processes())
    status = cli.json("status")
    assert (status["state"], "node 1: its agent got SIGTERM" in status["error"]) == ("lost", True)


@pytest.mark.slow
def test_max_hours_has_the_trainer_save_and_stop(cli, colours, tiny):
    status = cli.json(*launch(colours, tiny, "--epochs", 5000, "--max-hours", 20 / 3600), status=1)
    assert (status["state"], "--max-hours" in status["error"]) == ("stopped", True)
    assert torch.load(Path(status["dir"], "last.pt"))["position"]["steps"] > 0
