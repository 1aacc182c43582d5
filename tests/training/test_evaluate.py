import json

import pytest
import torch
import torchvision
from safetensors.torch import save_file

from imagenet18.errors import UsageError
from tests.support.datasets import shared
from training.checkpoint.files import decode_checkpoint
from training.checkpoint.weights import load_model
from training.tools.evaluate import evaluate, output_of_each_class


@pytest.fixture
def pretrained(monkeypatch):
    from huggingface_hub import hf_hub_download

    shared("golden/eval.json")
    with monkeypatch.context() as downloading:
        downloading.delenv("NETWORK_GUARD_LOG")
        return hf_hub_download("timm/resnet50.a1_in1k", "model.safetensors")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("row", "options"),
    [("square_224", []), ("rect_288_batch_20", ["--size", 288, "--rect", "--batch", 20])],
)
def test_a_public_model_scores_as_under_torchvision(cli, pretrained, row, options):
    golden = json.loads(shared("golden/eval.json").read_text())[row]
    scores = cli.json("eval", pretrained, "--data", shared("data/imagenet-200"), *options)
    assert scores["images"] == golden["images"]
    for key in ("top1_hits", "top5_hits"):
        assert abs(scores[key] - golden[key]) <= 1
    assert scores["batch_shapes_hw"] == golden.get("batch_shapes_hw", [[224, 224]] * 2)


@pytest.mark.parametrize("arch", ["resnet18", "resnet34", "resnet50", "resnet101"])
def test_the_architecture_is_told_from_the_weights(arch):
    state = torchvision.models.get_model(arch, num_classes=7).state_dict()
    assert load_model({"model": state}, "w")[0].state_dict().keys() == state.keys()


def test_weights_load_however_they_were_saved(tmp_path, colours):
    state = torchvision.models.resnet18(num_classes=3).state_dict()
    save_file(dict(state), tmp_path / "a.safetensors")
    torch.save({"state_dict": {f"module.{k}": v for k, v in state.items()}}, tmp_path / "b.pth")
    first, second = (
        evaluate(str(path), str(colours), 32, None, None) for path in sorted(tmp_path.iterdir())
    )
    assert first == second
    assert first["images"] == first["top5_hits"] == 7


def test_a_pickled_object_is_never_loaded(tmp_path):
    torch.save(torch.nn.Linear(1, 1), tmp_path / "m.pth")
    with pytest.raises(UsageError, match="more than weights"):
        decode_checkpoint((tmp_path / "m.pth").read_bytes(), "m.pth")


def test_a_subset_of_classes_keeps_its_labels():
    assert output_of_each_class(["n01751748", "n15075141"], None, 1000) == [65, 999]
    assert output_of_each_class(["cat"], ["ant", "cat"], 2) == [1]
    assert output_of_each_class(["7", "12"], None, 1000) == [7, 12]
    with pytest.raises(UsageError, match="1000 unnamed outputs"):
        output_of_each_class(["cat", "dog"], None, 1000)
