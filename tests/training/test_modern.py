"""What the classic recipes leave off."""

from unittest.mock import patch

import pytest
import torch

from imagenet18.recipe.catalog import load_schedule
from tests.support.cli import read_events
from tests.support.trainer import train_here, weights
from training.devices import choose_device
from training.models import build_model
from training.tools.models import export
from training.tools.score import evaluate
from training.validation import validate

MODERN = """
trainer: {arch: resnet18, blurpool: true, nesterov: true, label_smoothing: 0.5, val_flip: true,
          val_every: 2, print_freq: 2}
phases:
  - {ep: 0, sz: 16, bs: 18, val_sz: 40}
  - {ep: [0, 3], lr: 0.02, momentum: [0.6, 0.9]}
"""


@pytest.mark.slow
def test_every_modern_setting_takes_effect_and_survives_export(tmp_path, colours):
    train_here(colours, "--phases", MODERN, "--logdir", tmp_path)
    steps, epochs = read_events(tmp_path, "step"), read_events(tmp_path, "epoch")
    assert [step["momentum"] for step in steps] == pytest.approx([0.7, 0.8, 0.9])
    assert min(step["loss"] for step in steps) > 0.86  # the least that this smoothing allows
    assert [(e["epoch"], e["validation"]["size"], e["validation"]["flip"]) for e in epochs] == [
        (1, 40, True),
        (2, 40, True),
    ]
    export(str(tmp_path / "last.pt"), str(tmp_path / "m.safetensors"))
    scores = evaluate(str(tmp_path / "m.safetensors"), str(colours), None, None, None)
    assert (scores["top1_hits"], scores["validation"]) == (
        epochs[-1]["top1_hits"],
        epochs[-1]["validation"],
    )

    train_here(colours, "--phases", MODERN, "--logdir", tmp_path / "plain", "--no-nesterov")
    assert not torch.equal(
        weights(tmp_path / "final.pt")["fc.bias"], weights(tmp_path / "plain/final.pt")["fc.bias"]
    )


def test_blurpool_blurs_the_strided_convolutions_and_keeps_torchvisions_names():
    blurred, plain = (
        build_model("resnet50", 3, blurpool=True).eval(),
        build_model("resnet50", 3).eval(),
    )
    plain.load_state_dict(blurred.state_dict(), strict=True)
    assert sum(hasattr(module, "blur") for module in blurred.modules()) == 6
    images = torch.randn(1, 3, 32, 32)
    assert not torch.allclose(blurred(images), plain(images))


@pytest.mark.slow
def test_compile_happens_once_for_each_training_shape_and_never_for_validation(tmp_path, colours):
    shapes = []

    def backend(graph, inputs):
        shapes.extend(tuple(x.shape) for x in inputs if x.dim() == 4 and not x.requires_grad)
        return graph.forward

    phases = (
        "[{ep: 0, sz: 8, bs: 16}, {ep: 2, sz: 16, bs: 18, rect_val: true}, {ep: [0, 3], lr: 0.01}]"
    )
    with torch.compiler.set_stance("default", force_backend=backend):
        train_here(
            colours, "--arch", "resnet18", "--phases", phases, "--logdir", tmp_path, "--compile"
        )
    assert shapes == [(16, 3, 8, 8), (18, 3, 16, 16)]


def test_the_classic_recipes_have_none_of_it():
    for name in ("1", "4", "8", "16"):
        schedule = load_schedule(name)
        assert schedule.trainer.keys() == {"arch", "precision", "init_bn0", "no_bn_wd"}
        assert not any(phase.val_size for phase in schedule.data)
    assert [load_schedule(name).epochs for name in ("fast", "ffcv-40")] == [21, 40]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "flags", [["--fp16"], ["--fp16", "--cuda-graphs"], ["--precision", "bf16", "--compile"]]
)
def test_a_gpu_learns(tmp_path, flags):
    from training.devices.cuda import try_every_gpu

    try_every_gpu(1)
    if "bf16" in flags and not torch.cuda.is_bf16_supported(including_emulation=False):
        flags = ["--fp16", "--compile"]
    phases = "[{ep: 0, sz: 32, bs: 64, min_scale: 0.6}, {ep: [0, 4], lr: [0.05, 0.0]}]"
    common = ["demo", "--phases", phases, "--arch", "resnet10t", "--init-bn0", "--logdir", tmp_path]
    train_here(*common, *flags, device="cuda")
    assert read_events(tmp_path, "epoch")[-1]["top1"] > 50
    assert read_events(tmp_path, "step")[-1]["max_allocated_gb"] > 0


def test_bench_step_draws_labels_from_the_datas_own_classes(tmp_path, colours):
    flags = ["--phases", "[{ep: 0, sz: 8, bs: 8}, {ep: [0, 1], lr: 0.01}]", "--short-epoch"]
    train_here(colours, *flags, "--arch", "resnet10t", "--bench", "step", "--logdir", tmp_path)
    assert read_events(tmp_path, "speed")[0]["plain_images_per_second"] > 0


@pytest.mark.slow
def test_square_validation_keeps_autotuning_on_and_rectangles_turn_it_off(tmp_path, colours, tiny):
    device, seen = choose_device("cpu", 0), []
    device.autotune = lambda enabled: setattr(device, "autotuning", enabled)

    def validate_and_note(*arguments):
        seen.append(device.autotuning)
        return validate(*arguments)

    with (
        patch("training.build.choose_device", lambda *_: device),
        patch("training.run.validate", validate_and_note),
    ):
        train_here(colours, "--schedule", tiny, "--logdir", tmp_path)
    assert seen == [True, False]
