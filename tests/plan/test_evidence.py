import json
from dataclasses import replace

import pytest

from imagenet18.plan.fleet import DataSize
from imagenet18.plan.forecast import evidence
from imagenet18.providers import get_provider, load_options
from imagenet18.recipe.catalog import PUBLISHED, builtin_names
from imagenet18.recipe.parser import parse_schedule
from imagenet18.runs.planning import Planner
from tests.support.cli import ROOT


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("IMAGENET18_HOME", str(tmp_path))


def plan_of(size=None, **values):
    options = load_options({"instance_type": "p5.48xlarge", **values})
    return Planner(options).plan(get_provider(options), measure=lambda: size)


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({"schedule": "16"}, "record"),
        ({"machines": 4, "trainer_flags": ("--compile", "--optimizer", "sgd")}, "record"),
        ({"schedule": "16", "machines": 12}, "reconstructed"),
        ({"schedule": "1"}, "reconstructed"),
        ({"schedule": "fast"}, "reconstructed"),
        ({"schedule": "ffcv-40"}, "reconstructed"),
        ({"schedule": "sprint"}, "untested"),
        ({"schedule": str(ROOT / "schedules/16.yaml")}, "untested"),
    ],
)
def test_what_stands_behind_a_schedule(options, kind):
    assert plan_of(**options).evidence.kind == kind


def test_every_published_result_is_a_built_in_schedules():
    assert PUBLISHED.keys() <= set(builtin_names())


@pytest.mark.parametrize("schedule", ["4", "fast"])
@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"trainer_flags": ("--arch", "resnet50h")}, "--arch"),
        ({"trainer_flags": ("--optimizer", "muon")}, "--optimizer"),
        ({"trainer_flags": ("--mixup", "0.2")}, "--mixup"),
        ({"epochs": 10}, "--epochs"),
        ({"lr": 0.5}, "--lr"),
        ({"data": "synthetic"}, "other than ImageNet"),
        ({"data": "s3://bucket/pack", "size": DataSize(500_000, 5000, 365)}, "other than ImageNet"),
    ],
)
def test_a_departure_is_named_and_has_no_time_to_the_target(schedule, change, named):
    plan = plan_of(schedule=schedule, **change)
    assert (plan.evidence.kind, plan.forecast.seconds_to_target) == ("untested", None)
    assert named in plan.evidence.text


def test_a_resumed_runs_copy_of_a_schedule_keeps_its_evidence():
    plan = plan_of(schedule="fast")
    copy = parse_schedule(json.dumps(plan.training.schedule.written), "fast")
    assert evidence(plan.fleet, replace(plan.training, schedule=copy), "data") == plan.evidence


def test_the_target_falls_at_a_validation():
    plan = plan_of(schedule="16", trainer_flags=("--val-every", "1000"))
    assert plan.forecast.seconds_to_target == plan.forecast.seconds


def test_sprints_time_to_the_target_leaves_out_extra_epochs_and_cites_no_record():
    plan = plan_of(schedule="sprint")
    longer = plan_of(schedule="sprint", trainer_flags=("--extra-epochs", "2"))
    assert longer.forecast.seconds_to_target == pytest.approx(plan.forecast.seconds_to_target)
    assert not any("record" in note for note in plan.notes)


def test_the_estimate_and_the_plan_show_it(cli):
    assert cli.json("estimate", "--schedule", "sprint")["evidence"] == "untested"
    assert "Evidence        reconstructed: " in cli("estimate", "--schedule", "fast").stdout
    assert "Evidence  record: 93.11%" in cli("launch", "--dry-run", "--machines", 16).stdout
