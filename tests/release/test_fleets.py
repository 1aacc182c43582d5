"""`down` ends a fleet that a release started, and its run is then fetched and resumed.

The fleet is made again from what the release asked for, with stand-ins for its processes.
"""

import json
import shutil
import subprocess
import sys

import pytest
import yaml

from tests.support.cli import wait_for
from tests.support.datasets import write_files
from tests.support.release import make_recent, rewrite, unpack
from tests.support.script import saved

RUN = "imagenet-2"
# A node runs its own copy of the agent, which knows only the commands that both releases have.
AGENT = """
import fcntl, json, os, signal, sys, time

if sys.argv[1:] == ["start"]:
    lock = open("agent.lock", "w")
    fcntl.lockf(lock, fcntl.LOCK_EX)
    print(os.getpid(), file=lock, end="", flush=True)
    print("started", flush=True)
    time.sleep(600)
elif sys.argv[1:] == ["kill"]:
    job = json.load(open("job.json"))
    os.kill(int(open("agent.lock").read()), signal.SIGKILL)
    with open(f"results/node-{job['node']}.json", "w") as file:
        json.dump({"version": 1, "state": "stopped", "time": time.time(), "attempt": 1}, file)
elif sys.argv[1:] != ["probe"]:
    sys.exit("there is no such command")
"""


def assert_resumes(cli, attempt, *options):
    """Resumes the script, whose ranks must find what they had saved."""
    cli("fetch", RUN)
    status = cli.json("status", RUN)
    counts = [saved(status, rank)["count"] for rank in (0, 1)]
    assert min(counts) > 0
    cli("resume", RUN, "--detach", "--yes", *options)
    for rank, count in enumerate(counts):
        line = f"counting from {count} in attempt {attempt}"
        logs = ["logs", RUN, "--node", rank]
        wait_for(lambda logs=logs, line=line: line in cli(*logs, status=None).stdout, pause=0.5)
    cli("down", RUN, "--yes")


def test_down_ends_its_agents_on_this_computer(cli):
    unpack("live-script", cli.folder)
    agents = []
    for folder in (cli.home / "runs" / RUN).glob("nodes/[01]"):
        write_files(folder, {"imagenet18/__init__.py": "", "imagenet18/agent/__main__.py": AGENT})
        argv = [sys.executable, "-m", "imagenet18.agent", "start"]
        agents.append(subprocess.Popen(argv, cwd=folder, env=cli.env, stdout=subprocess.PIPE))
        assert agents[-1].stdout.readline() == b"started\n"
        agents[-1].stdout.close()

    cli("down", "--yes")
    assert [agent.wait(10) < 0 for agent in agents] == [True, True]
    status = cli.json("status")
    assert status["state"] == "stopped"
    assert [saved(status, rank)["attempt"] for rank in (0, 1)] == [1, 1]


def start_on_aws(cli, cloud, release):
    """Repeats a release's requests, and stores its objects, under this account's ids."""
    unpack("aws", cli.folder, release)
    then = json.loads((cli.folder / "account.json").read_text())
    files = [*cli.home.rglob("*"), *cli.folder.glob("bucket/**/*"), cli.folder / "account.json"]
    make_recent(files, json.loads((cli.home / "runs" / RUN / "run.json").read_text())["updated"])
    rewrite(files, {then["account"]: cloud.account})
    then = json.loads((cli.folder / "account.json").read_text())

    ids = repeat_requests(cloud, then)
    rewrite(files, ids)
    s3, bucket = cloud.moto("s3"), f"imagenet18-{cloud.account}-us-east-1"
    s3.create_bucket(Bucket=bucket)
    for path in filter(lambda path: path.is_file(), cli.folder.glob("bucket/**/*")):
        key = str(path.relative_to(cli.folder / "bucket"))
        s3.put_object(Bucket=bucket, Key=key, Body=path.read_bytes())
    assert len(cloud.leftovers()) == 5


def repeat_requests(cloud, then):
    """Makes a fleet, its groups and its policy. Returns the new id for each old one."""
    ec2, iam, role = cloud.moto("ec2"), cloud.moto("iam"), "imagenet18-node"
    iam.create_role(RoleName=role, AssumeRolePolicyDocument="{}")
    iam.create_instance_profile(InstanceProfileName=role)
    iam.add_role_to_instance_profile(InstanceProfileName=role, RoleName=role)
    for name, policy in then["role_policies"].items():
        iam.put_role_policy(RoleName=role, PolicyName=name, PolicyDocument=json.dumps(policy))
    for group in then["placement_groups"]:
        cloud.ec2.placement_groups["us-east-1", group["GroupName"]] = group
    (old,) = then["security_groups"]
    group = ec2.create_security_group(GroupName=old["GroupName"], Description="-")["GroupId"]
    ec2.create_tags(Resources=[group], Tags=old["Tags"])

    request = then["request"]
    subnet = next(s for s in ec2.describe_subnets()["Subnets"] if s["AvailabilityZone"][-1] == "a")
    request["NetworkInterfaces"][0] |= {"Groups": [group], "SubnetId": subnet["SubnetId"]}
    instances = cloud.ec2.add_running("us-east-1", request)
    return {old["GroupId"]: group} | dict(zip(then["instances"], instances, strict=True))


@pytest.mark.parametrize("release", ["845be47", "902c1a1"])
@pytest.mark.parametrize("computer", ["the same", "another"])
def test_down_ends_its_fleet_on_aws(cli, dry_cloud, release, computer):
    start_on_aws(cli, dry_cloud, release)
    if computer == "another":
        shutil.rmtree(cli.home)
    cli("down", "--all", "--yes", "--region", "us-east-1")
    assert dry_cloud.leftovers() == []


@pytest.mark.slow
def test_its_script_on_aws_resumes_from_the_bucket(cli, cloud):
    cloud.ec2.boots = False
    start_on_aws(cli, cloud, "902c1a1")
    cli("down", RUN, "--yes")
    cloud.ec2.boots = True
    assert_resumes(cli, 2)
    assert cloud.leftovers() == []


@pytest.mark.slow
def test_down_ends_its_slurm_job_and_the_run_resumes(cli, slurm):
    unpack("slurm", cli.folder)
    (folder,) = cli.folder.glob("imagenet18-work/runs/*")
    flags = ["--parsable", f"--chdir={folder}", f"--job-name={RUN}", "--output=/dev/null"]
    job = slurm.run("sbatch", *flags, "--wrap", "sleep 600").strip()
    (folder / "job-1.ids").write_text(f"{job}\n")
    wait_for(lambda: slurm.run("squeue", "-h", "-o", "%T").strip() == "RUNNING")
    assert cli.json("status")["attempt"] == 2

    cli("down", "--yes")
    assert slurm.run("squeue", "-h") == ""
    assert_resumes(cli, 3)


@pytest.mark.slow
def test_down_ends_its_kubernetes_job_and_the_run_resumes(cli, kubernetes):
    unpack("kubernetes", cli.folder)
    shutil.copytree(cli.folder / "volume", kubernetes.volume, dirs_exist_ok=True)
    record = cli.home / "runs" / RUN / "run.json"
    overlay = yaml.safe_load(kubernetes.overlay.read_text())
    namespace = json.loads(record.read_text())["options"]["namespace"]
    in_json = json.dumps(json.dumps({"metadata": {}, "spec": overlay}))
    rewrite([record], {namespace: kubernetes.namespace, '"POD_OVERLAY"': in_json})
    objects = json.loads((cli.folder / "objects.json").read_text())
    pod = objects["items"][0]["spec"]["template"]["spec"]
    pod["volumes"] += overlay["volumes"]
    pod["containers"][0]["volumeMounts"] += overlay["containers"][0]["volumeMounts"]
    kubernetes.kubectl("create", "--validate=false", "-f", "-", input=json.dumps(objects))
    wait_for(lambda: kubernetes.kubectl("get", "pods").count("Running") == 2, pause=0.5)

    cli("down", "--yes")
    assert kubernetes.leftovers() == []
    assert_resumes(cli, 2)
