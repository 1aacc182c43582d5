import os
import shutil
import subprocess
import sys
from functools import partial
from unittest.mock import patch

import pytest
import timm
import torch
import torchvision
from torch import nn

from benchmarks.arithmetic import meta_model, row_figures
from imagenet18.errors import UsageError
from imagenet18.providers import get_provider, load_options
from imagenet18.recipe.architectures import listed
from imagenet18.runs.planning import Planner
from tests.support.cli import ROOT, Cli, read_events
from tests.support.trainer import assert_identical, train_here, weights
from training.models import build_model
from training.tools.models import check_model, export
from training.tools.score import evaluate

PHASES = "[{ep: 0, sz: 32, bs: 9}, {ep: [0, 1], lr: 0.0001}]"
SOME = (
    "alexnet",
    "convnext_tiny",
    "googlenet",
    "resnet10t",
    "resnet50",
    "resnet50h",
    "squeezenet1_1",
    "vit_b_32",
)


def test_the_table_names_every_torchvision_classifier():
    assert listed().keys() >= set(torchvision.models.list_models(torchvision.models))


@pytest.mark.parametrize("name", SOME)
def test_the_table_agrees_with_the_model(name):
    """benchmarks/test_models.py tries them all."""
    check_row(listed()[name])


def check_row(row):
    model = meta_model(row.name, blurpool=True)
    blurred = any(hasattr(module, "blur") for module in model.modules())
    assert ("blurpool" in row.settings) == blurred
    assert ("init_bn0" in row.settings) == isinstance(model, torchvision.models.ResNet)
    for module in model.modules():
        module._forward_pre_hooks.clear()
    gmacs, megabytes, parameters = row_figures(model)
    fix = f"run `python -m benchmarks.arithmetic --write {row.name}`"
    assert gmacs == pytest.approx(row.gmacs, abs=0.006), fix
    assert megabytes == pytest.approx(row.megabytes, rel=0.01), fix
    assert parameters == pytest.approx(row.million_parameters, abs=0.051), fix
    assert takes(model, row.min_size)
    if row.min_size != 8 and row.name != "maxvit_t":  # whose stem rounds 223 px up
        assert not takes(model, row.min_size - 1)
    assert takes(model, 256) != row.fixed_size


def takes(model, size):
    try:
        return model(torch.empty(2, 3, size, size, device="meta")).shape == (2, 1000)
    except (RuntimeError, AssertionError):
        return False


def resnet50h_as_documented(num_classes):
    blocks = (ROOT / "docs/results.md").read_text().split("```")
    (code,) = (block for block in blocks if "avg_down" in block)
    names = {"about": {"classes": range(num_classes)}}
    exec(code.removeprefix("python"), names)
    return names["model"]


@pytest.mark.parametrize(
    ("arch", "create"),
    [
        ("resnet10t", partial(timm.create_model, "resnet10t")),
        ("resnet50h", resnet50h_as_documented),
    ],
)
def test_our_own_models_load_into_timms(arch, create):
    ours, theirs = build_model(arch, 7, init_bn0=False).eval(), create(num_classes=7)
    theirs.load_state_dict(ours.state_dict())
    images = torch.randn(2, 3, 40, 56)
    torch.testing.assert_close(ours(images), theirs.eval()(images))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arch", "flags", "create"),
    [
        ("convnext_tiny", ["--no-bn-wd"], torchvision.models.convnext_tiny),
        (
            "timm:test_convnext",
            ["--optimizer", "muon", "--ema", 0.5],
            lambda num_classes: timm.create_model("test_convnext", num_classes=num_classes),
        ),
    ],
)
def test_a_model_without_batch_norm_trains_resumes_scores_and_exports(
    tmp_path, colours, arch, flags, create
):
    common = [colours, "--phases", PHASES, "--arch", arch, *flags, "--logdir"]
    train_here(*common, tmp_path / "whole")
    assert train_here(*common, tmp_path, stop_at_poll=1) == "stopped"
    assert 0 < torch.load(tmp_path / "last.pt")["position"]["images_done"] < 36
    train_here(*common, tmp_path, "--auto-resume")
    assert_identical(weights(tmp_path / "whole/final.pt"), weights(tmp_path / "final.pt"))

    export(str(tmp_path / "best.pt"), str(tmp_path / "model.pth"))
    model = create(num_classes=3)
    model.load_state_dict(torch.load(tmp_path / "model.pth"))
    assert not any(isinstance(module, nn.BatchNorm2d) for module in model.modules())
    scores = evaluate(str(tmp_path / "model.pth"), str(colours), None, None, None)
    assert scores["top1_hits"] == read_events(tmp_path, "epoch")[-1]["top1_hits"]
    with pytest.raises(UsageError, match="cannot take 16 x 16 px"):
        evaluate(str(tmp_path / "model.pth"), str(colours), 16, None, None)
    shutil.rmtree(tmp_path)  # over a gigabyte


def test_with_ema_validation_best_and_export_use_the_average(tmp_path, colours):
    common = [colours, "--phases", PHASES.replace("0.0001", "0.05"), "--arch", "shufflenet_v2_x0_5"]
    train_here(*common, "--logdir", tmp_path / "raw")
    train_here(*common, "--logdir", tmp_path, "--ema", 0.9)
    last = torch.load(tmp_path / "last.pt")
    assert_identical(last["training_model"], weights(tmp_path / "raw/final.pt"))
    assert not torch.equal(last["model"]["fc.weight"], last["training_model"]["fc.weight"])
    export(str(tmp_path / "best.pt"), str(tmp_path / "model.pth"))
    assert_identical(torch.load(tmp_path / "model.pth"), last["model"])

    train_here(
        *common, "--logdir", tmp_path / "e", "--evaluate", "--resume", tmp_path / "model.pth"
    )
    raw, averaged, exported = (
        read_events(tmp_path / f, "epoch")[0]["loss"] for f in ("raw", "", "e")
    )
    assert exported == averaged != raw
    with pytest.raises(UsageError, match="other optimizer: sgd, not adamw"):
        train_here(*common, "--logdir", tmp_path / "raw", "--auto-resume", "--optimizer", "adamw")


def test_an_unlisted_model_is_tried_on_every_shape():
    phase = {"start": 0, "size": 224, "batch": 8, "val_batch": 8}
    check_model("timm:vit_tiny_patch16_224", [phase])
    for wrong in ({"size": 128}, {"rect_val": True}, {"val_size": 192}):
        with pytest.raises(UsageError, match="224 cannot take"):
            check_model("timm:vit_tiny_patch16_224", [phase | wrong])


@pytest.mark.parametrize(
    ("name", "expected"), [("nosuch", "names them all$"), ("resnet18.bogus", "use timm:resnet18$")]
)
def test_an_unknown_timm_name_gets_a_short_fix(name, expected):
    with pytest.raises(UsageError, match=expected):
        build_model(f"timm:{name}", 2)


@pytest.mark.parametrize(
    ("size", "setting", "expected"),
    [(16, "ema: 0.9", "at least 32 px"), (32, "init_bn0: true", "init_bn0 cannot be used")],
)
def test_schedule_check_refuses_what_a_launch_would(cli, size, setting, expected):
    phases = f"[{{ep: 0, sz: {size}, bs: 8}}, {{ep: [0, 1], lr: 0.1}}]"
    text = f"trainer: {{arch: convnext_tiny, {setting}}}\nphases: {phases}"
    (cli.folder / "s.yaml").write_text(text)
    assert expected in cli.error("schedule", "check", "s.yaml")


def test_no_time_to_the_target_is_quoted_for_another_optimizer(cli):
    launch = ["launch", "--dry-run", "--schedule", 1, "--", "--optimizer"]
    assert "to the target" in cli(*launch, "sgd").stdout
    assert "to the target" not in cli(*launch, "adamw").stdout


@pytest.mark.slow
def test_a_misspelt_timm_model_is_refused_before_anything_is_rented(cli):
    error = cli.error("launch", "--dry-run", "--", "--arch", "timm:convnext_attto")
    assert "did you mean 'convnext_atto'" in error


def test_another_model_and_another_optimizer_are_one_file_each(tmp_path):
    for folder in ("imagenet18", "training", "schedules", "setup_scripts"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    (tmp_path / "training/models/linear.py").write_text(
        "from torch import nn\n"
        "def build(classes):\n"
        "    return nn.Sequential(nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(48, classes))\n"
    )
    (tmp_path / "training/optimizers/adagrad.py").write_text(
        "import torch\n"
        "def build(model, config, world):\n"
        "    return [torch.optim.Adagrad(model.parameters())]\n"
    )
    flags = ["--phases", PHASES, "--arch", "linear", "--optimizer", "adagrad", "--short-epoch"]
    Cli(tmp_path, (sys.executable, "-m", "training"))("demo", *flags, "--fp16", "-j", 0)
    state = torch.load(tmp_path / "results/last.pt")["optimizer_state"]
    assert state["2.weight"]["sum"].min() > 0


@pytest.mark.slow
def test_nodes_install_timm_and_all_that_it_imports_only_for_its_models(tmp_path):
    def packages(arch):
        options = load_options({"provider": "local", "trainer_flags": ("--arch", arch)})
        return Planner(options).plan(get_provider(options)).workload.packages

    with patch.dict(os.environ, IMAGENET18_HOME=str(tmp_path)):
        added = set(packages("timm:resnet18")) - set(packages("resnet18"))
    assert added == {"timm=timm", "safetensors=safetensors"}
    # packages.sh leaves out its other dependencies.
    script = "import sys; sys.modules.update(huggingface_hub=None); import timm"
    subprocess.run([sys.executable, "-c", f"{script}; timm.create_model('test_vit')"], check=True)
