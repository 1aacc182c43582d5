import subprocess
import sys

import numpy as np
import pytest
import torch
import torchvision
from torchvision import transforms

from imagenet18.errors import Error
from imagenet18.recipe.settings import TrainConfig
from tests.support.cli import ROOT, read_events
from tests.support.datasets import COLOURS, make_dataset, picture
from tests.support.trainer import assert_identical, torchrun, train_here, weights
from training.data.names import imagenet_classes
from training.data.source import Dataset
from training.devices import choose_device
from training.distributed.world import World
from training.engine.engine import Engine
from training.models import build_model
from training.optimizers import parameter_groups


def test_fp32_steps_equal_a_plain_pytorch_loop(tmp_path):
    for split in ("train", "val"):
        for index in range(24):
            name, colour = list(COLOURS.items())[index // 8]
            (tmp_path / split / name).mkdir(parents=True, exist_ok=True)
            picture(colour, index, (40, 40)).save(tmp_path / split / name / f"{index:02}.png")
    phases = "[{ep: 0, sz: 40, bs: 8}, {ep: [0, 1], lr: [0.001, 0.004]}]"
    flags = [
        "--arch",
        "resnet18",
        "--no-crop",
        "--no-flip",
        "--init-bn0",
        "--seed",
        "5",
        "--wd",
        "0.1",
    ]
    train_here(tmp_path, "--phases", phases, "--logdir", tmp_path / "out", *flags)

    normalise = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    prepare = transforms.Compose([transforms.ToTensor(), normalise])
    data = torchvision.datasets.ImageFolder(tmp_path / "train", prepare)
    order = np.random.RandomState([5, 0]).permutation(24).tolist()
    torch.manual_seed(5)
    model = torchvision.models.resnet18(num_classes=3, zero_init_residual=True)
    torch.nn.init.normal_(model.fc.weight, std=0.01)
    optimizer = torch.optim.SGD(model.parameters(), lr=0, momentum=0.9, weight_decay=0.1)
    loader = torch.utils.data.DataLoader(data, batch_size=8, sampler=order)
    for lr, (images, labels) in zip([0.002, 0.003, 0.004], loader, strict=True):
        optimizer.param_groups[0]["lr"] = lr
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
    ours = weights(tmp_path / "out/final.pt")
    torch.testing.assert_close(ours, dict(model.state_dict()), atol=2e-5, rtol=1e-4)


def test_init_bn0_and_no_bn_wd_touch_what_the_original_did():
    model = build_model("resnet50", 1000, init_bn0=True)
    zeroed = [n for n, p in model.named_parameters() if n.endswith("weight") and not p.any()]
    assert len(zeroed) == 16
    assert all(name.endswith("bn3.weight") for name in zeroed)
    assert model.fc.weight.std().item() == pytest.approx(0.01, rel=0.01)
    spared, decayed = parameter_groups(model, TrainConfig(no_bn_wd=True))
    assert (len(spared["params"]), spared["weight_decay"], len(decayed["params"])) == (106, 0, 55)
    assert any(parameter is model.fc.bias for parameter in decayed["params"])


@pytest.mark.parametrize(
    ("layer", "shape"), [(torch.conv2d, (4, 64, 3, 3)), (torch.nn.functional.linear, (4, 576))]
)
def test_fp16_on_a_cpu_rounds_its_operands_and_result_and_sums_in_fp32(layer, shape):
    torch.manual_seed(0)
    inputs, weight = torch.randn(shape), torch.randn(shape, requires_grad=True)
    with choose_device("cpu", 0).autocast("fp16"):
        found = layer(inputs, weight)
        assert layer(100 * inputs.abs(), 100 * weight.abs()).isinf().all()
        with torch.autocast("cpu", enabled=False):
            assert layer(inputs, weight).dtype == torch.float32
    rounded = inputs.half().double()
    torch.testing.assert_close(found, layer(rounded, weight.half().double()).half())
    found.sum().backward()
    assert torch.equal(weight.grad, rounded.sum(0).half().float().expand(shape))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("fixed", "scale_after"), [(None, 512), (128.0, 128)])
def test_an_overflow_at_the_first_step_skips_it_and_harms_nothing(device, fixed, scale_after):
    torch.manual_seed(0)
    world = World(choose_device(device, 0))
    engine = Engine(
        build_model("resnet18", 3), TrainConfig(precision="fp16", loss_scale=fixed), world
    )
    images = world.device.images(
        np.random.default_rng(0).integers(256, size=(8, 32, 32, 3), dtype=np.uint8)
    )
    labels = world.device.upload(np.arange(8) % 3)
    before = engine.model.conv1.weight.clone()
    engine.begin_step(0.01)
    engine.forward_backward(images, labels, weight=1e9, reduce=True)
    assert world.device.download(engine.end_step())() == [1, scale_after]
    assert torch.equal(engine.model.conv1.weight, before)

    engine.begin_step(0.01)
    engine.forward_backward(images, labels, weight=0.01, reduce=True)
    engine.end_step()
    assert engine.is_finite()
    assert not torch.equal(engine.model.conv1.weight, before)


@pytest.mark.slow
def test_under_torchrun_every_image_counts_once_though_a_rank_gets_none(tmp_path, tiny_resnet):
    data = make_dataset(tmp_path / "data", val=2)
    tiny_resnet.write_text(tiny_resnet.read_text().replace("sz: 16", "sz: 17"))
    printed = torchrun(
        3, data, "--schedule", tiny_resnet, "--logdir", tmp_path, "--precision", "bf16"
    )
    assert [event["val_images"] for event in read_events(tmp_path, "epoch")] == [2, 2]
    assert printed.count("~~1\t") == 1


def test_bf16_on_a_cpu_is_refused_at_sizes_where_torch_gets_it_wrong(tmp_path, colours, tiny):
    with pytest.raises(Error, match="bf16 gradients are wrong for images of 16 px"):
        train_here(colours, "--schedule", tiny, "--logdir", tmp_path, "--precision", "bf16")


def test_a_target_ends_the_run_and_a_schedules_own_is_for_imagenet_only(tmp_path, colours, tiny):
    tiny.write_text("target_top5: 93\n" + tiny.read_text())
    common = [colours, "--schedule", tiny, "--logdir", tmp_path]
    assert train_here(*common) == "completed"
    assert train_here(*common, "--target-top5", 93) == "target reached"
    assert train_here(*common, "--target-top5", 93, "--no-early-stop") == "completed"
    assert [event["epoch"] for event in read_events(tmp_path, "epoch")] == [0, 1, 0, 0, 1]


def test_full_imagenet_is_known_by_its_classes_and_counts():
    def dataset(train):
        sizes = {"train": train, "validation": 50_000}
        parts = {(split, ""): type("I", (), {"labels": range(n)}) for split, n in sizes.items()}
        return Dataset(imagenet_classes(), parts)

    assert dataset(1_281_167).is_full_imagenet
    assert not dataset(128_116).is_full_imagenet


def test_a_stopped_run_resumes_to_the_same_weights_and_evaluates(tmp_path, colours, tiny):
    common = [colours, "--schedule", tiny, "--logdir"]
    train_here(*common, tmp_path / "whole")
    assert train_here(*common, tmp_path / "cut", stop_at_poll=1) == "stopped"
    last = tmp_path / "cut/last.pt"
    assert torch.load(last)["position"]["images_done"] == 18
    with pytest.raises(Error, match="other epochs: 2, not 3"):
        train_here(*common, tmp_path / "cut", "--resume", last, "--epochs", 3)
    train_here(*common, tmp_path / "cut", "--resume", last)
    assert_identical(weights(tmp_path / "whole/final.pt"), weights(tmp_path / "cut/final.pt"))

    train_here(*common, tmp_path / "scored", "--resume", last, "--evaluate")
    scored, trained = (read_events(tmp_path / name, "epoch")[-1] for name in ("scored", "whole"))
    assert scored["loss"] == trained["loss"]


def test_an_error_exits_non_zero_with_its_cause(tmp_path):
    argv = [sys.executable, "-m", "training", tmp_path, "--arch", "vgg"]
    done = subprocess.run(argv, cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, "--arch cannot be 'vgg'" in done.stderr) == (2, True)
