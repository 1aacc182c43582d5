import json

import pytest

from imagenet18.errors import UsageError
from tests.support.datasets import shared
from training.tools.score import output_of_each_class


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
    [
        ("square_224", []),
        ("rect_288_batch_20", ["--size", 288, "--rect", "--batch", 20]),
    ],
)
def test_a_public_model_scores_as_under_torchvision(cli, pretrained, row, options):
    golden = json.loads(shared("golden/eval.json").read_text())[row]
    scores = cli.json("eval", pretrained, "--data", shared("data/imagenet-200"), *options)
    assert scores["images"] == golden["images"]
    for key in ("top1_hits", "top5_hits"):
        assert abs(scores[key] - golden[key]) <= 1
    assert scores["batch_shapes_hw"] == golden.get("batch_shapes_hw", [[224, 224]] * 2)


def test_a_subset_of_classes_keeps_its_labels_and_says_so():
    outputs, (doubt,) = output_of_each_class(["n01751748", "n15075141"], None, 1000)
    assert outputs == [65, 999]
    assert "subset of 2 classes, and is scored against all 1,000 outputs" in doubt
    assert output_of_each_class(["cat"], ["ant", "cat"], 2)[0] == [1]
    assert output_of_each_class(["7", "12"], None, 1000)[0] == [7, 12]
    with pytest.raises(UsageError, match="1000 unnamed outputs"):
        output_of_each_class(["cat", "dog"], None, 1000)


def test_the_order_of_numbered_folders_is_in_doubt_only_for_unnamed_outputs():
    numbers = [str(number) for number in range(1, 13)]
    assert output_of_each_class(numbers, numbers, 12) == ([*range(12)], [])
    assert "taken to be in sorted order" in output_of_each_class(["a", "b"], None, 2)[1][0]
    assert output_of_each_class(numbers[:9], None, 9) == ([*range(9)], [])
    assert "output 1 is 2" in output_of_each_class(numbers, None, 12)[1][0]
