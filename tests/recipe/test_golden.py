import json
from pathlib import Path

import pytest

from imagenet18.recipe.catalog import load_schedule
from imagenet18.recipe.parser import parse_schedule
from imagenet18.recipe.schedule import resolve
from tests.support.datasets import shared
from training.data.names import imagenet_classes

# Figures of the original scripts, cybertronai/imagenet18.
GOLDEN = Path(__file__).parents[1] / "golden"


@pytest.mark.parametrize("name", ["1", "4", "8", "16"])
def test_every_epoch_matches_the_original(cli, name):
    golden = json.loads((GOLDEN / "schedules.json").read_text())[name]
    shown = cli.json("schedule", "show", name)["epochs"]
    assert shown == [pytest.approx(row | {"frozen": False}, abs=1e-11) for row in golden["epochs"]]

    as_python = [
        {key: tuple(value) if isinstance(value, list) else value for key, value in phase.items()}
        for phase in golden["phases"]
    ]
    literal, shipped = parse_schedule(repr(as_python), "--phases"), load_schedule(name)
    assert (literal.data, literal.lr_phases) == (shipped.data, shipped.lr_phases)


@pytest.mark.parametrize("machines", ["2", "4", "8", "16"])
def test_rings_match_the_original(cli, machines):
    golden = json.loads((GOLDEN / "rings.json").read_text())[machines]
    rings = cli.json("rings", "--machines", machines)["rings"]
    assert " | ".join(" ".join(map(str, ring)) for ring in rings) == golden
    plan = cli.json("launch", "--dry-run", "--machines", machines)
    assert {node["env"]["NCCL_RINGS"] for node in plan["nodes"]} == {golden}


@pytest.mark.parametrize(
    ("epoch", "step", "steps", "logged"),
    [(0, 1, 157, 1.9220382165605094), (5, 157, 157, 3.84), (11, 1, 79, 3.831898734177215)],
)
def test_rates_match_the_original_log(epoch, step, steps, logged):
    assert resolve(load_schedule("8"), 64)[epoch].lr(step, steps) == pytest.approx(logged)


def test_class_order_is_the_standard_one():
    assert imagenet_classes() == shared("golden/imagenet-wnids.txt").read_text().split()
