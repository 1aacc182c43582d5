"""A cache is named by its content, and what is said to be packed is."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from imagenet18 import bundle
from imagenet18.formats.job import DataSpec, Job, NodeSpec
from imagenet18.formats.record import Node
from imagenet18.plan.workload import Data
from imagenet18.providers.data import DataUploader
from imagenet18.remote.connection import LocalConnection
from tests.support.cli import ROOT
from tests.support.datasets import make_dataset, picture, read_files
from tests.support.release import FIXTURES


@pytest.fixture
def bucket(dry_cloud):
    """A client, and the name of a bucket that the user may read and write."""
    name = f"imagenet18-data-{dry_cloud.account}"
    dry_cloud.moto("s3").create_bucket(Bucket=name)
    return dry_cloud.moto("s3"), name


def test_each_version_of_class_folders_in_s3_has_its_own_cache(cli, bucket):
    s3, name = bucket

    def download(run):
        (folder := cli.folder / run).mkdir()
        data = DataSpec(f"s3://{name}/d", "../cache", "dataset", ["-sz/160", ""])
        (folder / "job.json").write_bytes(Job(run, 1, [NodeSpec("")], data=data).encode())
        env = cli.env | {"PYTHONPATH": f"{cli.env['PYTHONPATH']}:{ROOT}"}
        argv = [sys.executable, "-m", "imagenet18.agent", "download"]
        subprocess.run(argv, cwd=folder, env=env, check=True)
        return folder / "data"

    for key in ("d/train/c1/a.jpg", "d/train/c3/a.jpg", "d-sz/160/train/c1/a.jpg"):
        s3.put_object(Bucket=name, Key=key, Body=b"old")
    before = read_files(first := download("first"))
    s3.delete_object(Bucket=name, Key="d/train/c3/a.jpg")
    for key in ("d/train/c1/a.jpg", "d/train/c3new/a.jpg"):
        s3.put_object(Bucket=name, Key=key, Body=b"new")
    assert read_files(download("second")) == {
        "dataset/train/c1/a.jpg": "new",
        "dataset/train/c3new/a.jpg": "new",
        "dataset-sz/160/train/c1/a.jpg": "old",
    }
    assert (read_files(first), len(before)) == (before, 3)


def test_a_pack_that_is_prepared_anew_leaves_a_live_runs_cache_alone(cli, colours):
    def send(run):
        (folder := cli.folder / run).mkdir()
        nodes = [Node(0, "", "", "", str(folder), "")]
        uploader = DataUploader(
            cli.folder / "pack", Data("data/dataset", "", [""]), "../cache", run, print
        )
        uploader.send_first(nodes, nodes, lambda _: LocalConnection())
        uploader.send_the_rest()
        return folder / "data/dataset"

    shutil.copytree(FIXTURES / "pack", cli.folder / "pack")
    live = send("live")
    shutil.rmtree(cli.folder / "pack")
    cli("data", "prepare", colours, "pack")
    assert json.loads((send("later") / "manifest.json").read_text())["counts"]["train"] == 36
    assert cli.json("data", "check", live)["train_images"] == 18


@pytest.mark.parametrize("destination", ["s3://", "S3://mine/x", "s3:/mine", "gs://mine/x"])
def test_a_mistyped_url_does_not_become_a_folder(cli, colours, destination):
    assert "not a usable URL" in cli.error("data", "prepare", colours, destination)
    assert not [*cli.folder.glob("??:"), *bundle.ROOT.glob("??:")]


@pytest.mark.slow
def test_other_pixels_of_the_same_size_in_s3_are_another_source(cli, bucket):
    s3, name = bucket

    def put(seed):
        for key in ("train/a/0", "train/a/1", "train/b/0", "val/a/0"):
            picture((99, 99, 99), seed, (20, 20)).save(cli.folder / "x.bmp")
            s3.upload_file(cli.folder / "x.bmp", name, f"d/{key}.bmp")

    put(0)
    prepare = ["data", "prepare", f"s3://{name}/d", "pack"]
    cli(*prepare)
    cli(*prepare)
    put(1)
    assert "a pack of other data" in cli.error(*prepare)


@pytest.mark.parametrize("damage", ["a shard", "an empty manifest", "a manifest without counts"])
def test_preparing_again_mends_a_damaged_pack(cli, damage):
    prepare = ["data", "prepare", make_dataset(cli.folder / "photos", 6, 3), "pack"]
    cli(*prepare)
    manifest = cli.folder / "pack/manifest.json"
    sound = manifest.read_text()
    if damage == "a shard":
        with next(manifest.parent.glob("train-*.shard")).open("r+b") as shard:
            shard.write(os.urandom(8))
    else:
        manifest.write_text("" if "empty" in damage else sound.replace('"counts"', '"lost"'))
    assert "data prepare" in cli.error("data", "check", "pack")
    assert "is made again" in cli(*prepare).stderr
    assert (cli.json("data", "check", "pack")["train_images"], manifest.read_text()) == (6, sound)


def test_bench_reads_the_device_in_either_spelling(cli):
    for flags in (["--device=cpu"], ["--device", "cpu"]):
        assert cli.json("bench", "step", "--dry-run", "--", *flags)["schedule"] == "demo"


def test_cores_are_counted_by_affinity():
    count = "import torch; from training.devices.base import Device; print(Device('cpu').cores)"
    one_core = {"preexec_fn": lambda: os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])}
    assert subprocess.check_output([sys.executable, "-c", count], cwd=ROOT, **one_core) == b"1\n"
    info = [sys.executable, ROOT / "imagenet18/remote/host_info.py", "."]
    assert json.loads(subprocess.check_output(info, **one_core))["cores"] == 1
