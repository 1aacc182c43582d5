"""Fine-tuning, in the trainer alone."""

import pytest
import torch

from imagenet18.errors import UsageError
from imagenet18.recipe.settings import OPTIMIZERS, TrainConfig
from tests.rig import hub
from tests.support.cli import read_events
from tests.support.engines import batch, small_model, take_step
from tests.support.trainer import assert_identical, train_here, weights
from training.checkpoint.weights import load_pretrained
from training.devices import choose_device
from training.distributed.world import World
from training.engine.engine import Engine
from training.models import build_model
from training.tools.score import evaluate

HEAD = ("11.weight", "11.bias")


def changes(frozen, share=1, **settings):
    """Returns how far one step moves each tensor."""
    model, config = small_model(), TrainConfig(**{"precision": "fp32"} | settings)
    engine = Engine(model, config, World(choose_device("cpu", 0)), 9, HEAD, share)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    engine.begin_training(frozen)
    take_step(engine, *batch(0))
    return {name: (t - before[name]).abs().sum().item() for name, t in model.state_dict().items()}


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_frozen_step_moves_the_head_alone(optimizer, precision):
    moved = changes(True, optimizer=optimizer, precision=precision)
    assert tuple(name for name, change in moved.items() if change) == HEAD


def test_the_backbones_rate_is_a_share_of_the_heads():
    plain, slower = changes(False), changes(False, 0.25)
    shares = [slower[name] / plain[name] for name in ("0.weight", *HEAD)]
    assert shares == pytest.approx([0.25, 1, 1], rel=1e-3)


def test_the_weights_decide_the_model_and_the_target_ends_the_run(
    tmp_path, colours, published_models
):
    argv = [colours, "--pretrained", published_models / hub.MODEL, "--logdir", tmp_path]
    assert train_here(*argv, "--target-top1", 100, "--precision", "fp32") == "target reached"
    best, (*_, last) = torch.load(tmp_path / "best.pt"), read_events(tmp_path, "epoch")
    assert (best["arch"], [*best["std"]], best["validation"]["size"]) == ("resnet18", hub.STD, 32)
    assert (last["top1"], last["target_top1"], last["target_top5"]) == (100, 100, None)
    assert last["epoch"] < 9
    assert read_events(tmp_path, "phase")[0]["global_batch"] == 16
    assert read_events(tmp_path, "classes")[-1]["per_class"] == [
        {"class": name, "images": count, "top1_hits": count}
        for name, count in (("blue", 3), ("green", 2), ("red", 2))
    ]
    assert evaluate(str(tmp_path), str(colours))["top1_hits"] == 7

    for classes, kept in ((best["classes"], True), (["x", "y", "z"], False)):
        model, world = build_model("resnet18", 3), World(choose_device("cpu", 0))
        load_pretrained(model, str(tmp_path), "resnet18", classes, world)
        assert torch.equal(model.fc.weight, best["model"]["fc.weight"]) == kept
        assert_identical({"conv1.weight": model.conv1.weight}, weights(tmp_path / "best.pt"))


def test_a_random_model_is_never_frozen(tmp_path, colours):
    with pytest.raises(UsageError, match="--pretrained"):
        train_here(colours, "--schedule", "finetune", "--logdir", tmp_path)
