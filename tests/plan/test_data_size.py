"""A plan fits the dataset's real size, or says that it assumes ImageNet's."""

import json
import shutil
from dataclasses import replace

import pytest

from imagenet18.formats.attempts import Attempt
from imagenet18.formats.record import RunRecord, Speed
from imagenet18.plan.fleet import DataSize
from imagenet18.plan.forecast import GENERATED_SIZES, forecast, hardware_key, read_history
from imagenet18.providers import get_provider, load_options
from imagenet18.providers.survey import size_on_node
from imagenet18.remote.connection import LocalConnection
from imagenet18.runs.planning import Planner
from imagenet18.runs.preflight import examine, failures
from imagenet18.training_tools import call_tool
from tests.support.release import FIXTURES
from training.data.datasets import open_parts

ONE_GPU = ["--machines", 1, "--instance-type", "g5.xlarge"]


def plan_of(**values):
    options = load_options(values)
    return Planner(options).plan(get_provider(options))


def test_the_estimate_the_limit_and_the_target_follow_the_data(cli, colours):
    assumed, real = (
        cli.json("launch", "--dry-run", *ONE_GPU, "--data", data) for data in ("node:/d", colours)
    )
    assert (assumed["train_images"], assumed["estimate"]["assumes_imagenet"]) == (None, True)
    assert (real["train_images"], real["estimate"]["assumes_imagenet"]) == (36, False)
    assert assumed["estimate"]["to_target"] and not real["estimate"]["to_target"]
    assert real["estimate"]["seconds"] < 600 < 36_000 < assumed["estimate"]["seconds"]
    assert real["limit"]["seconds"] < 3600
    (warning,) = real["warnings"]
    assert "Schedule 1 does not suit 36 images" in warning
    assert "--schedule quick" in warning and "--pretrained" in warning
    assert "assumed to be ImageNet's size" in cli("estimate", "--data", "node:/d").stdout


def test_a_dry_run_warns_of_data_that_a_launch_would_refuse(cli, colours):
    shown = cli("launch", "--dry-run", "--provider", "local", "--data", colours / "train").stdout
    assert "has no validation set" in shown.splitlines()[-2]
    found = cli.json("estimate", "--data", colours / "train")
    assert (found["train_images"], "--val-fraction" in found["warnings"][-1]) == (33, True)
    assert "there is no /nope" in cli("estimate", "--compare", "--data", "/nope").stdout


def test_resized_copies_are_counted(colours, tmp_path):
    (tmp_path / "d").mkdir()
    shutil.copytree(colours, tmp_path / "d-sz/160")
    assert plan_of(provider="local", data=str(tmp_path / "d")).fleet.data_size == (36, 7, 3)


def test_data_on_a_node_is_counted_there(colours):
    def size(path):
        return size_on_node(load_options({"data": f"node:{path}"}), LocalConnection())

    assert size(colours) == DataSize(36)
    assert size(FIXTURES / "pack") == plan_of(data=str(FIXTURES / "pack")).fleet.data_size
    assert size(colours / "val") is size("/nowhere") is None


@pytest.mark.slow
def test_a_pack_in_s3_is_read_by_estimate(cli, dry_cloud):
    dry_cloud.moto("s3").create_bucket(Bucket=(bucket := f"data-{dry_cloud.account}"))
    manifest = (FIXTURES / "pack/manifest.json").read_bytes()
    dry_cloud.moto("s3").put_object(Bucket=bucket, Key="pack/manifest.json", Body=manifest)
    assert (
        cli.json("estimate", "--data", f"s3://{bucket}/pack")["train_images"]
        == json.loads(manifest)["counts"]["train"]
    )


def test_the_demos_size_is_right():
    data = open_parts("demo", {("train", ""), ("validation", "")})
    counts = data.count("train"), data.count("validation"), len(data.classes)
    assert GENERATED_SIZES["demo"] == counts


def test_a_local_estimate_adds_start_up_training_and_validation():
    plan = plan_of(provider="local", schedule="quick", trainer_flags=["--device", "cpu"])
    fleet, training = replace(plan.fleet, data_size=DataSize(6400, 900)), plan.training
    earlier = replace(
        RunRecord.blank("earlier", "local", 0, ""),
        state="succeeded",
        hardware=hardware_key(fleet, training.settings),
        attempts=[Attempt(0, 1, stages={"set-up": 2, "workers": 46})],
        progress={"epoch": {"hours": 0.01}},
        speeds=[Speed(96, 64, 1, 1, 200), Speed(128, 64, 1, 1, 100, val_images_per_second=300)],
    )

    def expected(fleet, training, epochs_done=0):
        measured = read_history([earlier])[hardware_key(fleet, training.settings)]
        return forecast(fleet, training, "data", epochs_done, measured)

    assert [seconds for _, seconds in expected(fleet, training).parts] == pytest.approx(
        [2 + 46 - 36, 3 * 32, 2 * 64 + 3]
    )
    assert expected(fleet, training, 3.75).seconds == pytest.approx(12 + 16 + 64 + 3)

    two = plan_of(provider="local", schedule="quick", gpus_per_machine=2)  # on the same cores
    crowded = replace(two.fleet, data_size=fleet.data_size)
    assert expected(crowded, two.training).seconds == pytest.approx(12 + 96 + 131)


@pytest.mark.slow
def test_with_no_earlier_run_a_local_estimate_times_some_steps(cli, colours, tiny):
    tiny.write_text(tiny.read_text().replace("sz: 24", "sz: 16"))
    found = cli.json("estimate", "--provider", "local", "--data", colours, "--schedule", tiny)
    assert "timed just now" in found["basis"]
    assert [epoch["seconds"] > 0 for epoch in found["epochs"]] == [True, True]
    assert not cli.home.exists()


def test_a_dataset_is_listed_once_however_often_it_is_planned(colours, monkeypatch, tmp_path):
    calls = []

    def counted(tool, **arguments):
        calls.append(tool)
        return call_tool(tool, **arguments)

    monkeypatch.setattr("imagenet18.runs.planning.call_tool", counted)
    monkeypatch.setenv("IMAGENET18_HOME", str(tmp_path))
    options = load_options({"provider": "local", "data": str(colours), "schedule": "demo"})
    _, plan, findings = examine(options, Planner(options))
    assert (calls, plan.fleet.train_images, failures(findings)) == (["survey"], 36, [])
