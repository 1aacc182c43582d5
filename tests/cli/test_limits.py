"""A limit that the plan shows is the limit that holds, on the provider that was meant."""

import re

import pytest

from tests.support.datasets import write_files
from tests.support.release import install_released_run
from tests.support.scheduled import planned


@pytest.fixture(autouse=True)
def hosts_file(cli):
    write_files(cli.folder, {"hosts.txt": "a\nb"})


@pytest.mark.parametrize(
    ("config", "flags", "expected"),
    [
        ("", "--account lab", "--account is for --provider slurm, not aws"),
        ("", "--hosts hosts.txt --spot", "--spot is for --provider aws, not ssh"),
        ("", "--provider aws --hosts hosts.txt", "--hosts is for --provider ssh, not aws"),
        ("", "--provider local --instance-type p3.16xlarge", "is for --provider aws, not local"),
        ("hosts: hosts.txt", "--instance-type g5.xlarge", "is for --provider aws, not ssh"),
        ("", "--hosts hosts.txt --partition gpu", "hosts implies ssh, and partition implies slurm"),
        ("hosts: hosts.txt\nimage: box", "", "hosts implies ssh, and image implies kubernetes"),
        ("", "--hosts=", "--hosts"),
        ("", "--hosts hosts.txt --max-cost 5", "limit the time with --max-hours"),
        ("", "--partition gpu --keep 5m", "--keep is for --provider aws, not slurm"),
        ("", "--partition gpu --max-hours 0.01", "--max-hours allows the job no time"),
        ("", "--instance-type g5.xlarge --instance-type g6.xlarge", "is given twice"),
        ("max_cost:", "", "max_cost has no value"),
        ("max-cost: 50\nlaunch: {max-cost: }", "", "launch: max_cost has no value"),
        ("max-hours: ''", "", "max_hours has no value"),
        ("hosts:", "", "hosts has no value"),
        ("partition:", "", "partition has no value"),
        ("down: {state: failed}", "", "state can only be a flag"),
    ],
)
def test_what_would_not_hold_is_refused(cli, config, flags, expected):
    write_files(cli.folder, {"imagenet18.yaml": config} if config else {})
    assert expected in cli.error("launch", "--dry-run", *flags.split())


@pytest.mark.parametrize(
    ("config", "flags", "provider"),
    [
        ("hosts: hosts.txt", "--partition gpu", "slurm"),
        ("provider: aws\nspot: true", "--hosts hosts.txt", "ssh"),
        ("hosts: hosts.txt\npartition: gpu", "--provider local", "local"),
        ("provider: slurm\nhosts: hosts.txt", "", "slurm"),
    ],
)
def test_a_typed_flag_beats_the_config(cli, config, flags, provider):
    write_files(cli.folder, {"imagenet18.yaml": config})
    done = cli("launch", "--dry-run", "--json", "--data", "demo", *flags.split())
    assert (f'"provider": "{provider}"' in done.stdout, done.stderr) == (True, "")


@pytest.mark.parametrize(
    ("max_hours", "time", "seconds", "directive"),
    [
        (0.25, "48:00:00", 900, "15"),
        (0.25, "unlimited", 900, "15"),
        (0.25, "", 900, "15"),
        (0.26, None, 900, "15"),
        (2, "1:00:00", 3600, "1:00:00"),
        (None, "2-00", 172_800, "2-00"),
        (None, "unlimited", None, "unlimited"),
        (None, "", None, None),
    ],
)
def test_slurms_job_has_the_plans_limit(max_hours, time, seconds, directive):
    sbatch = [] if time is None else [f"--time={time}"]
    provider, plan = planned("slurm", max_hours=max_hours, sbatch=sbatch)
    asked = re.search(r"#SBATCH --time=(\S+)", provider.dry_run(plan)["script"])
    assert (plan.budget and plan.budget.seconds, asked and asked[1]) == (seconds, directive)


def test_a_resume_refuses_another_providers_flag_and_another_region(cli):
    install_released_run(cli, state="stopped", cloud={"region": "here"})
    assert "--spot is for --provider aws, not local" in cli.error("resume", "--spot")
    assert "cannot move from here" in cli.error("resume", "--region", "there")


def test_the_trainer_has_a_limit_on_the_users_own_hosts(cli):
    plan = cli.json("launch", "--dry-run", "--hosts", "hosts.txt", "--max-hours", 2)
    assert plan["limit"].items() >= {"seconds": 7200, "usd": None, "reason": "--max-hours"}.items()


@pytest.mark.slow
def test_max_hours_stops_the_trainer_with_a_checkpoint(cli, colours, tiny):
    training = ["--data", colours, "--schedule", tiny, "--epochs", 9999]
    status = cli.json("launch", "--provider", "local", *training, "--max-hours", 0.004, status=1)
    assert (status["state"], "needs a higher --max-hours" in status["fix"]) == ("stopped", True)
    assert (cli.home / "runs/imagenet-1/last.pt").exists()
