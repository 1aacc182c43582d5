"""Other programs' checkpoints."""

import argparse
import json
import os
from collections import defaultdict
from datetime import datetime
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
from safetensors.torch import save_file
from torchvision.transforms.functional import normalize

from imagenet18.errors import UsageError
from imagenet18.runs.models import resume_file_to_send
from tests.rig import hub
from tests.support.trainer import assert_identical, train_here, weights
from training.checkpoint.matching import identify, outline
from training.checkpoint.weights import load_model, read_weights
from training.tools.models import export
from training.tools.score import evaluate

STATE = torchvision.models.shufflenet_v2_x0_5(num_classes=3).state_dict()  # the smallest file


def prefixed(prefix, state=STATE):
    return {prefix + name: tensor for name, tensor in state.items()}


def zeros(state):
    return {name: torch.zeros_like(tensor) for name, tensor in state.items()}


def saved(tmp_path, content, **options):
    torch.save(content, tmp_path / "w.pth", **options)
    return str(tmp_path / "w.pth")


@pytest.mark.parametrize(
    "content",
    [
        {"model_state_dict": STATE, "optimizer": {"state": {0: {"m": torch.ones(2, 2)}}}},
        {"run": {"my_net": prefixed("module._orig_mod.")}},
        {
            "state_dict": prefixed("ema.", zeros(STATE))
            | prefixed("lit.model.")
            | {"loss.weight": torch.ones(3)}
        },
        {"model_ema": zeros(STATE), "model": STATE},
        {"ema": {"state_dict": zeros(STATE)}, "weights": STATE},
        (STATE, 3, defaultdict(list, loss=[1.0]), torch.__version__, datetime(2020, 1, 1)),
        {name.replace("fc.", "fc.1."): tensor for name, tensor in STATE.items()},
        {f"backbone.{name}".replace("backbone.fc", "top"): t for name, t in STATE.items()},
        {
            "net": STATE,
            "args": argparse.Namespace(out=Path("x")),
            "best": np.float32(0.5),
            "rng": np.ones(2),
        },
    ],
)
@pytest.mark.parametrize("zipped", [True, False])
def test_weights_are_found_however_they_were_wrapped(tmp_path, content, zipped):
    found = read_weights(saved(tmp_path, content, _use_new_zipfile_serialization=zipped))
    assert (found.arch, found.outputs, found.classes) == ("shufflenet_v2_x0_5", 3, None)
    assert_identical(STATE, load_model(found).state_dict())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_widened(tmp_path, dtype):
    halved = {name: tensor.to(dtype) for name, tensor in STATE.items()}
    save_file(halved, tmp_path / "w.safetensors")
    weight = load_model(read_weights(str(tmp_path / "w.safetensors"))).fc.weight
    assert (weight.dtype, weight.tolist()) == (torch.float32, halved["fc.weight"].tolist())


@pytest.mark.parametrize(
    "arch", ["resnet18", "resnet34", "resnet50", "resnet101", "resnext50_32x4d", "resnet10t"]
)
def test_the_architecture_is_told_from_the_shapes(arch):
    found = identify(outline(arch, 7).state_dict(), [], "w")
    assert (found.arch, found.outputs) == (arch, 7)


def test_ffcvs_blurred_form_computes_what_it_did_and_can_be_resumed(tmp_path, colours, tiny_resnet):
    class Blurred(torch.nn.Module):
        def __init__(self, conv):
            super().__init__()
            taps = torch.tensor([1.0, 2, 1]) / 4
            self.conv = conv
            self.register_buffer("blur_filter", taps.outer(taps).repeat(conv.in_channels, 1, 1, 1))

        def forward(self, x):
            return self.conv(torch.conv2d(x, self.blur_filter, padding=1, groups=x.shape[1]))

    theirs, images = torchvision.models.resnet18(num_classes=3).eval(), torch.randn(2, 3, 32, 32)
    for block in (theirs.layer2[0], theirs.layer3[0], theirs.layer4[0]):
        block.conv1, block.downsample[0] = Blurred(block.conv1), Blurred(block.downsample[0])
    path = saved(tmp_path, prefixed("module.", theirs.state_dict()))
    torch.testing.assert_close(load_model(read_weights(path))(images), theirs(images))
    train_here(
        colours,
        "--schedule",
        tiny_resnet,
        "--resume",
        path,
        "--logdir",
        tmp_path,
        "--epochs",
        1,
        "--lr",
        1e-9,
    )
    assert torch.load(tmp_path / "final.pt")["blurpool"]
    torch.testing.assert_close(weights(tmp_path / "final.pt")["fc.weight"], theirs.fc.weight)


def test_timms_checkpoint_names_its_model_and_that_gives_its_input(tmp_path):
    model = timm.create_model("test_vit3", num_classes=4)
    content = {"state_dict": model.state_dict(), "args": argparse.Namespace(model="test_vit3")}
    about = read_weights(saved(tmp_path, content)).about
    assert (about["arch"], about["mean"], about["size"]) == ("timm:test_vit3", (0.5,) * 3, 160)
    assert about["fixed_size"]
    with pytest.raises(UsageError, match=r"(?s)tensors, from reg_token.*--arch timm:NAME"):
        read_weights(saved(tmp_path, model.state_dict()))


def test_a_models_folder_gives_its_normalisation(published_models):
    found = read_weights(str(published_models / hub.MODEL))
    assert (found.arch, [*found.mean], [*found.std], found.size) == (
        "resnet18",
        hub.MEAN,
        hub.STD,
        32,
    )


def test_a_resnet_of_transformers_gets_torchvisions_names(tmp_path):
    ours, theirs = torchvision.models.resnet18(num_classes=2).state_dict(), {}
    for name, tensor in ours.items():
        *path, field = name.split(".")
        if path[0].startswith("layer"):
            normal = path[2][0] == "b" or path[-1] == "1"
            part = "shortcut" if path[2] == "downsample" else f"layer.{int(path[2][-1]) - 1}"
            block = f"resnet.encoder.stages.{int(path[0][-1]) - 1}.layers.{path[1]}.{part}"
        else:
            normal, block = path[0] == "bn1", "resnet.embedder.embedder"
        module = f"{block}.{'normalization' if normal else 'convolution'}"
        theirs[f"{'classifier.1' if path[0] == 'fc' else module}.{field}"] = tensor
    save_file(theirs, tmp_path / "model.safetensors")
    config = {"model_type": "resnet", "layer_type": "basic", "depths": [2] * 4}
    (tmp_path / "config.json").write_text(json.dumps(config | {"id2label": {"1": "b", "0": "z"}}))
    found = read_weights(str(tmp_path))
    assert (found.arch, found.classes) == ("resnet18", ["z", "b"])
    assert_identical(ours, found.tensors)


def test_a_backbone_with_another_head_serves_only_as_pretrained(tmp_path):
    state = {name.replace("fc.", "fc.1."): tensor for name, tensor in STATE.items()}
    state["fc.3.weight"] = torch.ones(2, 3)
    with pytest.raises(UsageError, match=r"lacks the head .* fc\.1\.weight, fc\.3\.weight"):
        read_weights(path := saved(tmp_path, state))
    assert read_weights(path, needs_head=False).outputs is None


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (torch.nn.Linear(1, 1), r"more than weights.*torch\.nn\.modules\.linear\.Linear"),
        ({"epoch": 3, "loss": torch.ones(1)}, r"only: epoch \(int\), loss \(Tensor\)"),
        (
            {"generator": STATE, "critic": STATE},
            "several sets of weights, under: critic, generator",
        ),
        (STATE | {"fc.bias": torch.full([3], torch.nan)}, r"not finite, in fc\.bias"),
        (STATE | {"conv1.1.running_var": torch.full([24], torch.inf)}, r"finite, in conv1\.1\."),
        (torch.ones(3), "holds a Tensor"),
        (b"version https://git-lfs.github.com/spec/v1\noid", "holds text.*git-lfs"),
        (b"", "is empty"),
    ],
)
def test_a_refusal_says_what_the_file_holds(tmp_path, content, expected):
    path = saved(tmp_path, content)
    if isinstance(content, bytes):
        Path(path).write_bytes(content)
    with pytest.raises(UsageError, match=expected):
        read_weights(path)


def test_a_models_own_buffer_may_hold_infinities(tmp_path, monkeypatch):
    (tmp_path / "masked.py").write_text(
        "import torch, torchvision\n"
        "def build(num_classes):\n"
        "    model = torchvision.models.shufflenet_v2_x0_5(num_classes=num_classes)\n"
        "    model.register_buffer('mask', torch.zeros(2))\n"
        "    return model\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    state = STATE | {"mask": torch.tensor([0, -torch.inf])}
    model = load_model(read_weights(saved(tmp_path, state), "masked:build"))
    assert model.mask.tolist() == [0, -torch.inf]

    state["fc.bias"] = torch.full([3], torch.inf)
    with pytest.raises(UsageError, match=r"not finite, in fc\.bias$"):
        read_weights(saved(tmp_path, state), "masked:build")


def test_nothing_in_a_file_is_run_or_imported(tmp_path, monkeypatch):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(UsageError, match="mkdir"):
        read_weights(saved(tmp_path, {"model": STATE, "args": argparse.Namespace(x=Trap())}))
    (tmp_path / "theirs.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    monkeypatch.syspath_prepend(tmp_path)
    assert read_weights(saved(tmp_path, {"model": STATE, "arch": "theirs:build"})).outputs == 3
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "named",
    [
        {"class_to_idx": {"blue": 2, "green": 1, "red": 0}},
        {"idx_to_class": {2: "blue", 1: "green", 0: "red"}},
        {"classes": ["red", "green", "blue"]},
    ],
)
def test_a_files_own_classes_and_input_are_used(tmp_path, colours, tiny, named):
    always_the_first = STATE | {"fc.bias": torch.tensor([1e6, 0, 0])}
    inputs = {"mean": [0.5] * 3, "std": [0.25] * 3, "args": argparse.Namespace(img_size=32)}
    found = read_weights(path := saved(tmp_path, {"net": always_the_first} | named | inputs))
    assert (found.classes, found.std, found.size) == (["red", "green", "blue"], (0.25,) * 3, 32)
    assert evaluate(path, str(colours))["top1_hits"] == 2  # blue, the first folder, has three
    argv = ["--schedule", tiny, "--arch", found.arch, "--logdir", tmp_path]
    with pytest.raises(UsageError, match="other classes, from number 1 on: red, not blue"):
        train_here(colours, *argv, "--resume", path)


def test_a_newer_pickle_is_not_called_damaged(tmp_path):
    with pytest.raises(UsageError, match="protocol 4"):
        read_weights(saved(tmp_path, STATE, pickle_protocol=4))


NAMES = ["dog", "été", "cat"]


@pytest.mark.parametrize(
    "beside",
    [
        {"idx_to_class": {"2": "cat", "0": "dog", "1": "été"}},
        {"class_to_idx": {np.str_(name): np.int64(at) for at, name in enumerate(NAMES)}},
        {"classes": np.array(NAMES)},
        {"classes": np.array(NAMES, ">U9")},
        {"classes": np.array(NAMES, object)},
        {"labels": list(np.array(NAMES))},
        {"label2id": {"cat": "2", "dog": "0", "été": "1"}},
        {"classes": 3, "hyper_parameters": {"class_names": NAMES}},
        {"meta": {"dataset_meta": {"classes": tuple(NAMES)}}},
        {"args": argparse.Namespace(classes=NAMES), "log": np.zeros(2, "i4,f8")},
    ],
)
def test_class_names_are_found_in_the_order_of_the_outputs(tmp_path, beside):
    assert read_weights(saved(tmp_path, {"model": STATE} | beside)).classes == NAMES


@pytest.mark.parametrize("form", [np.array, np.float32, lambda v: torch.tensor(v).view(3, 1, 1)])
def test_the_normalisation_is_found_in_any_form(tmp_path, form):
    content = {"model": STATE, "mean": form([0, 0.4, 0.3]), "std": form([1, 0.2, 0.5])}
    found = read_weights(saved(tmp_path, content))
    assert (found.mean, found.std) == ((0, 0.4, 0.3), (1, 0.2, 0.5))


def test_settings_that_cannot_be_used_are_named(tmp_path, capsys):
    content = {"model": STATE, "classes": ["a", "b"], "mean": [124, 116, 104], "std": [1, 1, 1]}
    found = read_weights(saved(tmp_path, content))
    assert (found.classes, found.mean) == (None, (0.485, 0.456, 0.406))
    said = " ".join(capsys.readouterr().err.split())
    assert "2 class names for 3 outputs" in said
    assert "mean and std in" in said


def test_torchvisions_googlenet_gets_the_input_that_it_would_make_itself(tmp_path, capsys):
    theirs = torchvision.models.GoogLeNet(3, False, transform_input=True, init_weights=False)
    found, pixels = read_weights(saved(tmp_path, theirs.state_dict())), torch.rand(1, 3, 4, 4)
    given = normalize(pixels, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    expected = theirs._transform_input(given)
    torch.testing.assert_close(normalize(pixels, found.mean, found.std), expected)
    assert "transform_input" in capsys.readouterr().err


def test_class_names_match_in_any_letter_case(tmp_path, colours, tiny):
    always_the_first = STATE | {"fc.bias": torch.tensor([1e6, 0, 0])}
    path = saved(tmp_path, {"net": always_the_first, "classes": ["Red", "GREEN", "Blue"]})
    assert evaluate(path, str(colours), size=32)["top1_hits"] == 2  # blue has three
    argv = ["--schedule", tiny, "--arch", "shufflenet_v2_x0_5", "--logdir", tmp_path]
    with pytest.raises(UsageError, match="from number 1 on: red, not blue"):
        train_here(colours, *argv, "--resume", path)


def test_an_export_is_resumed_with_its_blur_and_its_order_of_classes(tmp_path, colours, tiny):
    exported = str(tmp_path / "model.safetensors")
    argv = ["--schedule", tiny, "--arch", "shufflenet_v2_x0_5", "--logdir", tmp_path / "out"]
    export(saved(tmp_path, {"net": STATE, "classes": ["red", "green", "blue"]}), exported)
    with pytest.raises(UsageError, match="from number 1 on: red, not blue"):
        train_here(colours, *argv, "--resume", exported)
    export(saved(tmp_path, {"net": STATE, "blurpool": True}), exported)
    train_here(colours, *argv, "--resume", exported, "--epochs", 1)
    assert torch.load(tmp_path / "out/final.pt")["blurpool"]


def test_a_file_that_is_sent_for_resume_carries_what_its_json_says(tmp_path):
    about = {"classes": NAMES, "blurpool": True, "mean": [0.5] * 3, "std": [0.25] * 3}
    export(saved(tmp_path, {"net": STATE} | about), str(path := tmp_path / "model.safetensors"))
    to_send = resume_file_to_send(path)  # its file lasts as long as this does
    sent = read_weights(str(to_send.path))
    assert (sent.classes, sent.blurpool, sent.std) == (NAMES, True, (0.25,) * 3)
    assert_identical(STATE, sent.tensors)


def test_of_two_models_the_same_one_is_read_in_any_order_and_named(tmp_path, capsys):
    found = read_weights(saved(tmp_path, prefixed("teacher.", zeros(STATE)) | prefixed("student.")))
    assert_identical(STATE, found.tensors)
    assert "the model under 'student.' is read" in capsys.readouterr().err


def test_a_single_output_is_not_scored_as_a_classifier(tmp_path, colours):
    path = saved(tmp_path, STATE | {name: STATE[name][:1] for name in ("fc.weight", "fc.bias")})
    with pytest.raises(UsageError, match="has a single output"):
        evaluate(path, str(colours))
