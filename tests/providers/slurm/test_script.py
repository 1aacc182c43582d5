"""The batch script and Slurm's answers, with no cluster."""

import math
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from imagenet18.errors import UsageError
from imagenet18.providers.slurm.login import JobId, SlurmJob, last_job_id
from imagenet18.providers.slurm.options import parse_flag, seconds_of
from tests.support.scheduled import planned


def script(**options):
    provider, plan = planned("slurm", **options)
    return provider.dry_run(plan)["script"]


def directives(**options):
    return re.findall(r"(?m)^#SBATCH (.*)", script(**options))


def test_the_script_asks_by_node_and_repeats_the_cores_for_srun():
    text = script(machines=4, gpus_per_machine=8, max_hours=2, partition="gpu", account="lab")
    assert text.startswith("#!/bin/bash -l\n")
    assert re.findall(r"(?m)^#SBATCH (.*)", text) == [
        "--job-name=imagenet-4",
        "--nodes=4",
        "--ntasks-per-node=1",
        "--cpus-per-task=32",
        "--partition=gpu",
        "--account=lab",
        "--gres=gpu:8",
        "--time=120",
        "--signal=B:USR2@300",
        "--requeue",
        "--output=slurm-%j.out",
        "--open-mode=append",
    ]
    assert re.search(r"(?m)^srun .*--export=ALL .*--cpus-per-task=32 ", text)
    assert "CUDA_VISIBLE_DEVICES" not in text
    shellcheck = [Path(sys.executable).with_name("shellcheck"), "--severity=warning", "-"]
    subprocess.run(shellcheck, input=text, text=True, check=True)


@pytest.mark.parametrize(
    ("flags", "added", "removed"),
    [
        (
            ["--qos=high", "exclusive", "-C a100"],
            ["--qos=high", "--exclusive", "--constraint=a100"],
            [],
        ),
        (["--gres gpu:h100:1"], ["--gres=gpu:h100:1"], ["--gres=gpu:1"]),
        (["--gres="], [], ["--gres=gpu:1"]),
        (["--gpus-per-node=1"], ["--gpus-per-node=1"], ["--gres=gpu:1"]),
        (["--no-requeue"], ["--no-requeue"], ["--requeue"]),
        (["-t 6"], ["--time=6", "--signal=B:USR2@120"], ["--time=60", "--signal=B:USR2@300"]),
    ],
)
def test_a_flag_is_added_replaced_or_removed(flags, added, removed):
    before, after = set(directives(max_hours=1)), set(directives(max_hours=1, sbatch=flags))
    assert (after - before, before - after) == (set(added), set(removed))


def test_a_late_sigterm_does_not_stop_the_job_from_being_requeued(tmp_path):
    programs = {
        "srun": "exit 75",
        "squeue": "kill -TERM 0; echo COMPLETING NodeDown N/A 0",  # as Slurm signals every process
        "scontrol": 'echo "$@" >asked',
    }
    for name, line in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{line}\n")
        (tmp_path / name).chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.defpath}", "SLURM_JOB_ID": "7"}
    done = subprocess.run(["bash", "-c", script()], cwd=tmp_path, env=env, start_new_session=True)
    assert (done.returncode, (tmp_path / "asked").read_text()) == (75, "requeue 7\n")


def test_a_container_gets_its_own_python_and_flags_stay_text():
    text = script(srun=["--container-image=nvcr.io#nvidia/pytorch:25.01; rm x", "--unbuffered="])
    assert "'--container-image=nvcr.io#nvidia/pytorch:25.01; rm x'" in text
    assert ("--unbuffered" in text, sys.executable in text) == (False, False)
    assert sys.executable in script()


def test_the_time_limit_comes_from_the_estimate_where_there_is_one():
    _, plan = planned("slurm", machines=4, gpus_per_machine=8)
    (minutes,) = [
        line[7:] for line in directives(machines=4, gpus_per_machine=8) if "--time" in line
    ]
    assert int(minutes) * 60 == plan.budget.seconds > plan.forecast.seconds * plan.forecast.slowest
    assert not any("--time" in line for line in directives(gpu=False))


def test_flags_that_would_break_the_job_are_refused(cli):
    for flag in ("--array=1-4", "--comment=a\n#SBATCH --exclusive", "-Z x", "--time=soon"):
        assert "--sbatch cannot be" in cli.error("launch", "--partition=p", f"--sbatch={flag}")
    with pytest.raises(UsageError, match="asks for 3 nodes"):
        script(sbatch=["-N 3"])


@given(st.integers(0, 99), st.integers(0, 23), st.integers(1, 59), st.integers(0, 59))
def test_every_form_of_a_time_is_read(days, hours, minutes, seconds):
    assert seconds_of(f"{minutes}") == 60 * minutes
    assert seconds_of(f"{minutes}:{seconds}") == 60 * minutes + seconds
    assert seconds_of(f"{hours}:{minutes}:{seconds}") == (hours * 60 + minutes) * 60 + seconds
    assert seconds_of(f"{days}-{hours}:{minutes}") == ((days * 24 + hours) * 60 + minutes) * 60
    assert seconds_of(f"{days}-{hours}") == ((days * 24 + hours) * 3600 or math.inf)


@given(st.from_regex(r"[a-z][a-z-]{1,9}", fullmatch=True), st.text().filter(str.isprintable))
def test_a_flags_value_is_kept_whatever_it_holds(name, value):
    assert (
        parse_flag(f"--{name}={value}") == parse_flag(f"{name}={value}") == (name, value.rstrip())
    )


def test_the_job_id_is_found_among_banners():
    assert last_job_id(b"Welcome\n2026\n17;west\nYou have 40 hours\n") == JobId("17", "west")
    assert last_job_id(b"sbatch: error\n") is None


@pytest.mark.parametrize(
    ("reason", "words"),
    [
        ("Priority", "other jobs come first (job 7, Priority); expected to start at 2027-01-02T03"),
        ("QOSMaxWallDurationPerJobLimit", "it can never start"),
        ("QOSMaxGRESPerUser", "at one of the site's limits"),
        ("ReqNodeNotAvail, Reserved for maintenance", "down, drained or reserved"),
        ("SomethingNew", "it waits (job 7, SomethingNew)"),
    ],
)
def test_a_reason_is_put_in_plain_words(reason, words):
    assert words in SlurmJob(JobId("7", None), "PENDING", reason, "2027-01-02T03:04:05").explain()
