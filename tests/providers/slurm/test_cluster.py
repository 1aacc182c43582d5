"""Runs on a real three-node Slurm."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import scheduled
from tests.support.cli import wait_for
from tests.support.script import CODE, SCRIPT, saved

pytestmark = pytest.mark.slow
LAUNCH = ["launch", "--provider", "slurm"]


def occupy(slurm, partition, seconds=999):
    """Submits a job that takes every node."""
    flags = ["--parsable", "--nodes=3", "--exclusive", f"--partition={partition}"]
    return slurm.run("sbatch", *flags, "--wrap", f"sleep {seconds}").strip()


def ours(slurm, column):
    return slurm.run("squeue", "-h", "--name=imagenet-2", "-o", column).strip()


def meet_the_time_limit(slurm, workdir):
    """Shortens the limit until Slurm gives notice, which it checks for every 30 s."""
    update = ["scontrol", "update", f"JobId={ours(slurm, '%i')}"]
    slurm.run(*update, "TimeLimit=4")
    wait_for(lambda: list(workdir.glob("runs/*/results/.time-limit")))
    slurm.run(*update, "TimeLimit=30")


def lose_node(slurm, rank):
    name = slurm.run("scontrol", "show", "hostnames", ours(slurm, "%N")).split()[rank]
    slurm.kill_node(name)
    slurm.run("scontrol", "update", f"NodeName={name}", "State=DOWN", "Reason=dead")


def errors_of(status):
    record = json.loads(Path(status["dir"], "run.json").read_text())
    return [attempt["error"] for attempt in record["attempts"]]


def test_from_a_laptop_a_run_outlives_a_preemption_a_time_limit_and_a_lost_node(
    cli, slurm, colours, tiny
):
    login = slurm.login(cli.folder / ".ssh", NO_LOCKS_UNDER=slurm.home)
    cli.program = (*slurm.enter_network, *cli.program[len(slurm.enter) :])
    archive = shutil.make_archive(slurm.home / "photos", "zip", colours)
    workdir, (slowly, throttle) = slurm.home / "imagenet18-work", scheduled.throttled(slurm.home)
    training = ["--schedule", tiny, "--epochs", scheduled.EPOCHS]
    options = ["--login", login, "--python", sys.executable, "--machines", 2, "--no-gpu"]
    options += ["--data", "node:~/photos.zip", "--max-hours", 0.5, *training, *slowly]

    blocker = occupy(slurm, "low")
    cli("launch", *options, "--detach")
    wait_for(lambda: ours(slurm, "%r") == "Resources")
    status = cli.json("status")
    assert (status["state"], "waits for nodes" in status["reason"]) == ("queued", True)
    assert not (workdir / "packs").exists()
    slurm.run("scancel", blocker)

    scheduled.wait_until_training(workdir, 1)
    assert cli("ssh", "--node", 1, "--", "hostname").stdout == "n2\n"
    occupy(slurm, "high", seconds=1)
    scheduled.wait_until_training(workdir, 2)
    meet_the_time_limit(slurm, workdir)
    scheduled.wait_until_training(workdir, 3)
    lose_node(slurm, 0)  # which runs the batch script too
    scheduled.wait_until_training(workdir, 4)
    throttle.unlink()
    wait_for(lambda: not ours(slurm, "%i"), pause=0.5)
    assert "JobState=COMPLETED" in (slurm.folder / "completed.txt").read_text().splitlines()[-1]

    cli("fetch")
    status = cli.json("status")
    assert (status["state"], status["attempt"]) == ("succeeded", 4)
    for error, cause in zip(
        errors_of(status), ["preemption", "time limit", "node 0"], strict=False
    ):
        assert cause in error
    (pack,) = (workdir / "packs").iterdir()
    assert json.loads((pack / "manifest.json").read_text())["made_from"]["source"] == archive
    scheduled.assert_as_if_unbroken(cli, status, "--data", archive, *training)
    cli("down")
    assert not list(workdir.glob("runs/*"))


@pytest.mark.parametrize("slurm", [{"PreemptMode": "CANCEL"}], indirect=True)
def test_where_requeueing_is_forbidden_the_job_submits_another_up_to_the_limit(cli, slurm):
    cli.env["NO_LOCKS_UNDER"] = str(cli.folder)

    def wait_until_counting(attempt):
        def logs():
            return "".join(p.read_text() for p in cli.folder.glob("*-work/runs/*/results/*.log"))

        wait_for(lambda: logs().count(f"in attempt {attempt}") == 2, pause=0.3)
        return ours(slurm, "%i")

    options = ["--machines", 2, "--sbatch=--no-requeue", "--max-restarts", 2, *SCRIPT]
    options += ["--setup", "set -eu; trap - USR2", "--python", sys.executable]
    cli(*LAUNCH, *options, "--detach")
    jobs = [wait_until_counting(1)]
    occupy(slurm, "high", seconds=1)
    jobs.append(wait_until_counting(2))
    lose_node(slurm, 1)
    jobs.append(wait_until_counting(3))
    assert len(set(jobs)) == 3
    assert cli.json("status")["attempt"] == 3
    slurm.run("scancel", "--batch", "--signal=USR2", jobs[-1])  # the notice of its time limit
    wait_for(lambda: not ours(slurm, "%i"), pause=0.5)
    status = cli.json("status")
    assert (status["state"], status["error"]) == ("stopped", "it reached its time limit")
    assert (saved(status)["attempt"], saved(status)["saved"]) == (3, True)


def test_a_crash_is_tried_again_in_place_and_a_cancelled_job_saves_and_stays_cancelled(cli, slurm):
    said = cli.error(*LAUNCH, "--machines", 2, *SCRIPT, "--max-restarts", 1, "--", "fail", status=1)
    assert re.findall(r"(?m)^Restart.*", said) == ["Restart 1 of 1"]
    assert "failed: rank 1, on node 1: the script exited with status 1\nrank 1 gives up" in said
    (only_job,) = (slurm.folder / "completed.txt").read_text().splitlines()
    assert "JobState=FAILED" in only_job

    cli("resume", "--detach", "--", "forever")
    tail = cli.spawn("tail", "--all")
    started = (line for line in tail.stdout if "in attempt 3" in line)
    assert sorted([next(started)[:3], next(started)[:3]]) == ["[0]", "[1]"]
    slurm.run("scancel", job := ours(slurm, "%i"))
    assert "saved on SIGTERM" in tail.communicate(timeout=200)[0]
    status = cli.json("status")
    assert (status["state"], status["error"]) == ("stopped", f"job {job} was cancelled")
    assert (saved(status, 0)["saved"], saved(status, 1)["saved"]) == (True, True)


def test_a_job_that_cannot_work_is_refused_or_named_and_down_touches_only_its_own(cli, slurm):
    def refusal(*options):
        return cli.error(*LAUNCH, *SCRIPT, *options)

    assert "Invalid partition name specified" in refusal("--partition", "nowhere")
    assert "Requested node configuration is not available" in refusal("--gpus-per-machine", 4)
    assert "give --max-hours 1;" in refusal("--max-hours", 2)
    assert "--setup failed: module load x" in refusal("--setup", "module load x")
    assert "node:set is a relative path" in refusal("--data", "node:set")
    assert not cli.home.exists()

    # The estimate's limit is cut to the partition's, and no variable beats the script.
    cli.env |= {"SBATCH_TIMELIMIT": "5", "SBATCH_PARTITION": "high", "SLURM_JOB_ID": "77"}
    blocker, comment = occupy(slurm, "low"), "a \"b\" 'c' #d \\e $(touch pwned)"
    options = ["--machines", 2, "--partition", "low", "--data", "synthetic"]
    cli(*LAUNCH, *options, f"--sbatch=--comment={comment}", "--detach")
    assert ours(slurm, "%l %P %k") == f"1:00:00 low {comment}"
    slurm.run("scontrol", "update", "PartitionName=low", "MaxTime=30")
    slurm.run("scancel", blocker)  # which makes Slurm look at the job again
    wait_for(lambda: ours(slurm, "%r") == "PartitionTimeLimit")
    blocker = occupy(slurm, "high")
    assert "it can never start: its time limit is over" in cli("status").stdout
    (ids,) = cli.folder.glob("*-work/runs/*/job-1.ids")
    ids.unlink()  # as a purge of the scratch disk would
    assert cli.json("stop")["state"] == "stopped"
    assert slurm.run("squeue", "-h", "-o", "%i").split() == [blocker]

    # A job of the run that its record does not know, as after a `down` that Slurm did not answer.
    stray = slurm.run("sbatch", "--parsable", f"--chdir={ids.parent}", "--hold", "--wrap", "true")
    cli("resume", "--detach")
    assert stray.strip() not in slurm.run("squeue", "-h", "-o", "%i").split()
    ids.with_name("job-2.ids").write_text(blocker)  # as when Slurm has used the number again
    cli("down", "--purge", "--yes")
    assert slurm.run("squeue", "-h", "-o", "%i %T") == f"{blocker} RUNNING\n"

    slurm.run("scancel", blocker)
    said = cli.error(*LAUNCH, *SCRIPT, "--srun=--no-such-flag", status=1)
    assert "unrecognized option '--no-such-flag'" in said
    assert "Nothing to do: imagenet-1 is failed" in cli("resume", "--when-needed").stdout


def test_the_dry_runs_script_is_the_launchs_and_runs_by_itself(cli, slurm):
    (cli.folder / "modules").mkdir()
    (cli.folder / "modules/from_a_module.py").touch()
    shutil.copytree(CODE, code := cli.folder / "trial/code")
    probe = "import from_a_module, os; print(os.environ['WRAPPED'], os.environ['IMAGENET18_CORES'])"
    (code / "count.py").write_text(probe)
    options = ["--code", code, "--script", "count.py", "--python", sys.executable, "--cores", 3]
    options += ["--setup", "cd ~/modules", "--setup", 'export PYTHONPATH="$PWD"']
    options += ["--prefix", "env 'WRAPPED=in a container'"]
    script = cli.json(*LAUNCH, *options, "--dry-run")["script"]
    submit = [*slurm.enter, "sbatch", "--wait"]
    subprocess.run(submit, input=script, text=True, cwd=code.parent, env=cli.env, check=True)
    assert "in a container 3\n" in (code.parent / "results/node-0.log").read_text()

    assert "in a container 3\n" in cli(*LAUNCH, *options).stderr
    assert [path.read_text() for path in cli.folder.glob("*-work/runs/*/job-1.sh")] == [script]


def test_a_command_that_is_slow_to_end_a_run_never_ends_a_resumed_job(cli, slurm):
    launch = [*LAUNCH, "--machines", 2, *SCRIPT, "--max-restarts", 0, "--", "fail"]
    with scheduled.paused(cli, "squeue", "--me", *launch) as follower:
        occupy(slurm, "high")
        cli("resume", "--detach")
        resumed = ours(slurm, "%i %T")
    said = follower.communicate(timeout=100)[0]
    assert (follower.returncode, "rank 1 gives up" in said) == (1, True)
    assert "PENDING" in resumed
    assert ours(slurm, "%i %T") == resumed

    with scheduled.paused(cli, "squeue", "--me", "down", "--yes") as down:
        assert "`down` is still removing imagenet-2" in cli.error("resume", "--detach")
    assert "imagenet-2 is down" in down.communicate(timeout=100)[0]


def test_a_launch_says_so_when_another_command_purges_its_run(cli, slurm):
    with scheduled.paused(cli, "squeue", "--me", *LAUNCH, *SCRIPT, "--", "once") as follower:
        cli("down", "--purge", "--yes")
    said = follower.communicate(timeout=100)[0]
    assert said.endswith("Error: imagenet-1 was taken down by another command\n")
    assert not list(cli.home.glob("runs/*/"))
