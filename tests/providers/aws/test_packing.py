"""`data prepare --on-aws`."""

import json
import shutil
from pathlib import Path

import pytest

from tests.rig.cloud import USER, Refusal
from tests.support.as_node import succeeds, when_rented
from tests.support.aws import published
from tests.support.cli import wait_for
from tests.support.hurried import hurried, run_hurried
from tests.support.web import SIGNATURE, serving
from training.tools.prepare import prepare

TRAINING_CONFIG = """
name: night
instance-type: p4d.24xlarge
machines: 4
data: s3://data-elsewhere/imagenet
keep: 2h
capacity-reservation: cr-1
zone: us-east-1f
ami: ami-1
python: /opt/gpu/python
disk-gb: 50
script: train.py
pip: [einops]
secret: [UNSET]
efa: all
tag: [team=vision]
"""


def run(cli, *arguments):
    return run_hurried(cli, "data", "prepare", *arguments)


def make_bucket(cloud, files, region="us-east-1"):
    s3, name = cloud.moto("s3", region), f"data-{region}-{cloud.account}"
    where = {"CreateBucketConfiguration": {"LocationConstraint": region}}
    s3.create_bucket(Bucket=name, **({} if region == "us-east-1" else where))
    for key, content in files.items():
        s3.put_object(Bucket=name, Key=key, Body=content)
    return name


def keys_in(cloud, bucket, prefix):
    listed = cloud.moto("s3").list_objects_v2(Bucket=bucket, Prefix=prefix).get("Contents", [])
    return {each["Key"].removeprefix(prefix) for each in listed}


def zipped(folder, tmp_path):
    return Path(shutil.make_archive(tmp_path / "images", "zip", folder)).read_bytes()


@pytest.mark.slow
def test_with_the_command_killed_the_pack_is_made_and_the_machine_ends_itself(
    cli, cloud, colours, tmp_path
):
    (flat := tmp_path / "flat").mkdir()
    rows = ["file,label"]
    for image in sorted(colours.glob("train/*/*")):
        shutil.copy(image, flat)
        rows.append(f"{image.name},{image.parent.name}")
    (table := cli.folder / "mine.csv").write_text("\n".join(rows))
    bucket = make_bucket(cloud, {"raw/images.zip": zipped(flat, tmp_path)})
    cloud.kms.encrypt_bucket(bucket, cloud.kms.create_key("alias/data").alias)
    places = f"s3://{bucket}/raw/images.zip", f"s3://{bucket}/pack"
    options = ["--labels", table.name, "--val-fraction", 0.25, "--max-side", 32]
    command = cli.spawn("data", "prepare", *places, *options, "--on-aws", "--yes")
    wait_for(lambda: published(cloud, "node-0.json") or command.poll(), pause=0.3)
    command.kill()
    wait_for(lambda: not cloud.ec2.alive())
    assert [i.reason for i in cloud.ec2.instances.values()] == ["Client.InstanceInitiatedShutdown"]

    here, sizes = tmp_path / "pack", ["160", "352", "full"]
    summary = prepare(str(flat), str(here), sizes, 32, labels=[str(table)], val_fraction=0.25)
    assert json.loads(published(cloud, "answer.json") or "0") == summary, command.stdout.read()
    made, expected = published(cloud, "manifest.json"), (here / "manifest.json").read_bytes()
    assert json.loads(made)["files"] == json.loads(expected)["files"]
    assert keys_in(cloud, bucket, "pack/") == {"manifest.json", *json.loads(made)["files"]}
    for arguments in (["ls"], ["logs"], ["down", "--all", "--yes"]):
        assert (last := hurried(cli, *arguments)).wait() == 0
    assert all(text in last.log.read_text() for text in ("pack-1", "succeeded", "is complete"))
    assert cloud.leftovers() == []


@pytest.mark.slow
def test_bad_data_at_a_signed_url_is_not_retried_and_a_rerun_continues(
    cli, cloud, colours, tmp_path
):
    shutil.copytree(colours, folder := tmp_path / "images")
    (folder / "train/red/broken.jpg").write_text("no image")
    destination = f"s3://{make_bucket(cloud, {})}/pack"
    with serving(zipped(folder, tmp_path)) as server:
        server.faults = [None, "cut"]
        command = ["data", "prepare", server.url, destination, "--on-aws", "--yes"]
        message = cli.error(*command)
        assert f"Error: 1 damaged in {server.public_url}:" in message.rpartition("Not restart")[2]
        assert (cli.json("status")["attempt"], len(cloud.ec2.instances)) == (1, 1)
        done = cli(*command, "--skip-bad", "--json")
    assert "from 100% on" in done.stderr
    local = cli.json("data", "prepare", tmp_path / "images.zip", "pack", "--skip-bad")
    assert json.loads(done.stdout) == local
    assert cloud.leftovers() == []

    s3, results = cloud.moto("s3"), f"imagenet18-{cloud.account}-us-east-1"
    written = [s3.get_object(Bucket=results, Key=key)["Body"].read() for key in cloud.stored()]
    written += [path.read_bytes() for path in cli.folder.rglob("*") if path.is_file()]
    assert not any(SIGNATURE.encode() in each for each in written)
    assert SIGNATURE not in message + done.stderr


@pytest.mark.slow
def test_a_detached_run_that_failed_half_way_is_resumed(cli, cloud, colours):
    files = {f"raw/{p.relative_to(colours)}": p.read_bytes() for p in colours.rglob("*.jpg")}
    bucket = make_bucket(cloud, files)

    def refuse_a_shard(call, perform):
        if call.caller != USER and call.resource.endswith("train-full-00001.shard"):
            raise Refusal("AccessDenied", status=403)
        return perform()

    cloud.interfere = refuse_a_shard
    places = f"s3://{bucket}/raw", f"s3://{bucket}/pack"
    options = ["--on-aws", "--yes", "--detach", "--shard-images", 20]
    assert cli.json("data", "prepare", *places, *options)["run"] == "pack-1"
    wait_for(lambda: not cloud.ec2.alive())
    cloud.interfere = lambda call, perform: perform()
    assert "2 processes would each write" in cli.error("resume", "--yes", "--machines", 2)
    assert "from 63% on" in cli("resume", "--yes").stderr
    assert "manifest.json" in keys_in(cloud, bucket, "pack/")
    assert cloud.leftovers() == []


def test_a_config_for_training_rents_one_cpu_machine_beside_dest_with_few_rights(cli, dry_cloud):
    (cli.folder / "imagenet18.yaml").write_text(TRAINING_CONFIG)
    dry_cloud.add_a_way_out("us-west-2")
    files = dict.fromkeys(["raw/a.jpg", "raw-other/a.jpg", "pack/.unused"], b"x")
    bucket = make_bucket(dry_cloud, files, "us-west-2")

    def use_s3(s3, _):
        calls = (s3.get_object, s3.put_object, s3.delete_object)
        return {key: [succeeds(call, Bucket=bucket, Key=key) for call in calls] for key in files}

    answers = when_rented(dry_cloud, use_s3)
    _, text = run(cli, f"s3://{bucket}/raw", f"s3://{bucket}/pack", "--on-aws", "--yes")
    assert "the machines end after 4 h (--max-hours), having cost at most $3." in text
    (instance,) = dry_cloud.ec2.instances.values()
    assert (instance.region, instance.request["InstanceType"]) == ("us-west-2", "c7i.8xlarge")
    assert instance.request["BlockDeviceMappings"][0]["Ebs"]["VolumeSize"] > 300
    assert {"Key": "team", "Value": "vision"} in instance.request["TagSpecifications"][0]["Tags"]
    assert list(answers[0].values()) == [[True, False, False], [False] * 3, [True] * 3]
    assert [call for call in dry_cloud.denied if call.caller == USER] == []
    dry_cloud.denied.clear()


def test_what_cannot_work_is_refused_before_renting(cli, dry_cloud):
    bucket = f"s3://{make_bucket(dry_cloud, {'raw/a.zip': b'x'})}"
    status, text = run(cli, f"{bucket}/raw/b.zip", f"{bucket}/raw", "--on-aws", "--yes")
    assert status == 2
    assert f"there is no {bucket}/raw/b.zip" in text
    assert f"{bucket}/raw holds other files" in text
    with serving(b"x") as server:
        server.size = 150 * 10**9
        _, text = run(cli, server.url, "s3://data-absent/p", "--on-aws", "--yes", "--disk-gb", 100)
    assert "the bucket data-absent does not exist" in text
    assert "at least 153 GB are needed, and the machine would have 55 GB free" in text
    assert not dry_cloud.ec2.instances


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["images", "s3://b/p", "--on-aws"], "needs a SOURCE in S3 or at an http(s) URL"),
        (["s3://b/raw", "pack", "--on-aws"], "needs a DEST in S3"),
        (["http://:x/a.zip", "s3://b/p", "--on-aws"], "not a usable URL"),
        (["http://127.0.0.1/a.zip", "pack"], "a URL is read only with --on-aws"),
        (["images", "pack", "--spot"], "--spot is for --on-aws"),
        (["images", "pack", "--detach"], "--detach is for --on-aws"),
    ],
)
def test_places_and_flags_that_do_not_go_together_are_refused(cli, arguments, expected):
    status, text = run(cli, *arguments)
    assert status == 2
    assert expected in text


def test_a_url_that_gives_no_file_is_refused_without_its_signature(cli):
    with serving(b"<html>") as server:
        server.kind, server.faults = "text/html", [404]
        for expected in ("answers 404", "is a web page"):
            status, text = run(cli, server.url, "s3://b/p", "--on-aws", "--region", "us-east-1")
            assert (status, SIGNATURE in text) == (2, False)
            assert f"{server.public_url} {expected}" in text


def test_a_dry_run_needs_no_network_and_hides_the_signature(cli):
    (cli.folder / "imagenet18.yaml").write_text("data: {instance-type: m6i.4xlarge, max-hours: 2}")
    url = f"http://me:password@127.0.0.1:9/a.zip?{SIGNATURE}"
    _, text = run(cli, url, "s3://b/p", "--on-aws", "--dry-run", "--json")
    plan = json.loads(text)
    assert (plan["instance_type"], plan["limit"]["seconds"]) == ("m6i.4xlarge", 7200)
    assert plan["nodes"][0]["argv"][-2:] == ["http://127.0.0.1:9/a.zip", "s3://b/p"]
    assert SIGNATURE not in text and "password" not in text


def test_a_config_for_launches_does_not_hinder_packing_here(cli, colours):
    (cli.folder / "imagenet18.yaml").write_text(TRAINING_CONFIG + "spot: true\nyes: true")
    status, text = run(cli, colours, "pack")
    assert (status, "Packed in pack: 3 classes" in text) == (0, True)
