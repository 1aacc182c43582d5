"""Sharpness against a dense eigensolver, and through `eval` and the trainer."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.functional import cross_entropy

from imagenet18.errors import Error
from imagenet18.recipe.settings import TrainConfig
from imagenet18.views.status import print_status
from tests.support.cli import read_events
from tests.support.engines import small_model
from tests.support.trainer import train_here
from training.devices import choose_device
from training.distributed.world import World
from training.sharpness import measure_sharpness, power_iteration

PIXELS = np.random.default_rng(0).integers(256, size=(10, 9, 9, 3), dtype="u1")
LABELS = np.arange(10) % 5


def sharpness(model, device="cpu", **settings):
    sample = [(PIXELS[:7], LABELS[:7]), (PIXELS[7:], LABELS[7:])]
    world = World(choose_device(device, 0))
    return measure_sharpness(model.to(device), sample, TrainConfig(**settings), world)


def dense_eigenvalues(model):
    model.cpu().eval()
    named = dict(model.named_parameters())
    images = choose_device("cpu", 0).images(PIXELS)

    def loss(flat):
        parts = zip(named.items(), flat.split([p.numel() for p in named.values()]), strict=True)
        weights = {name: part.view(p.shape) for (name, p), part in parts}
        logits = torch.func.functional_call(model, weights, images)
        return cross_entropy(logits, torch.from_numpy(LABELS))

    flat = torch.cat([p.detach().flatten() for p in named.values()])
    return torch.linalg.eigvalsh(torch.autograd.functional.hessian(loss, flat).double())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_it_is_within_a_hundredth_of_a_dense_eigensolvers(device):
    model = small_model(dropout=0.5)
    found = sharpness(model, device)
    assert model.training
    assert all(parameter.grad is None for parameter in model.parameters())
    assert found["sharpness"] == pytest.approx(dense_eigenvalues(model)[-1].item(), rel=0.01)
    assert (found["sharpness_images"], found["sharpness_converged"]) == (10, True)
    assert found["sharpness_residual"] <= TrainConfig.sharpness_tolerance


@given(st.integers(0, 2**32 - 1), st.floats(0, 3))
def test_the_largest_is_found_even_if_a_negative_one_is_larger_in_magnitude(seed, negative):
    random = torch.Generator().manual_seed(seed)
    values = torch.cat([torch.tensor([1, -negative]), torch.rand(200, generator=random) - 0.3])
    start = 0.1 + torch.rand(202, generator=random)
    found = power_iteration(lambda vector: values * vector, start, 0.005, 100)
    assert found.converged
    assert found.value == pytest.approx(1, rel=0.001)


def test_it_rarely_stops_at_a_second_eigenvalue_that_is_close():
    """That takes a start with almost nothing along the first eigenvector."""
    random = torch.Generator().manual_seed(0)
    values = torch.cat([torch.tensor([1, 0.95]), 0.3 * torch.rand(200, generator=random) ** 8])
    limits = TrainConfig.sharpness_tolerance, TrainConfig.sharpness_iterations
    starts = torch.randn(300, 202, generator=random)
    found = [power_iteration(values.mul, start, *limits) for start in starts]
    assert sum(each.converged and each.value < 0.99 for each in found) <= 6


def test_at_the_cap_it_gives_a_lower_bound_and_says_so():
    capped = sharpness(small_model(), sharpness_iterations=2)
    assert (capped["sharpness_iterations"], capped["sharpness_converged"]) == (2, False)
    assert capped["sharpness_residual"] > TrainConfig.sharpness_tolerance
    assert capped["sharpness"] < sharpness(small_model())["sharpness"]


def test_a_hessian_of_zero_and_one_that_is_not_finite():
    found = power_iteration(torch.zeros_like, torch.ones(3), 0.01, 5)
    assert (found.value, found.residual, found.converged) == (0, 0, True)
    with pytest.raises(Error, match="not finite"):
        power_iteration(lambda vector: vector * torch.nan, torch.ones(3), 0.01, 5)


class Attending(nn.Module):
    def __init__(self, activation):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.activation = nn.Conv2d(3, 4, 3, 3), activation
        self.attention = nn.MultiheadAttention(4, 1, batch_first=True)
        self.head, self.unused = nn.Linear(4, 5), nn.Linear(1, 1)

    def forward(self, images):
        tokens = self.activation(self.embed(images)).flatten(2).mT
        return self.head(self.attention(tokens, tokens, tokens, need_weights=False)[0].mean(1))


def test_fused_attention_and_a_hard_sigmoid_get_a_second_derivative():
    written_out = Attending(lambda x: (x / 6 + 0.5).clamp(0, 1))
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        expected = dense_eigenvalues(written_out)[-1].item()
    assert sharpness(Attending(nn.Hardsigmoid()))["sharpness"] == pytest.approx(expected, rel=0.01)
    with pytest.raises(Error, match=r"no second derivative.*hardsigmoid"):
        sharpness(Attending(torch.ops.aten.hardsigmoid.default))


@pytest.mark.slow
def test_eval_and_a_launch_on_two_machines_agree(cli, tmp_path, colours, tiny, capsys):
    common = ["--schedule", tiny, "--arch", "resnet10t", "--ema", 0.5, "--size", 16]
    train_here(colours, *common, "--logdir", tmp_path / "trained")
    weights, flags = tmp_path / "trained/final.pt", ["--sharpness", "--sharpness-images", 5]
    scores = cli.json("eval", weights, "--data", colours, *flags)
    assert (scores["sharpness_images"], scores["sharpness_converged"]) == (5, True)

    flags += ["--evaluate", "--resume", weights]
    launch = ["launch", "--provider", "local", "--machines", 2, "--data", colours, *common[:2]]
    printed = cli(*launch, "--", *common[2:], *flags)
    assert "on 5 images, after" in printed.stdout + printed.stderr
    status = cli.json("status")
    assert status["sharpness"] == pytest.approx(scores["sharpness"], rel=1e-3)
    assert status["sharpness_converged"]
    print_status(status | {"sharpness_converged": False})
    assert "or more: it ran out of iterations" in capsys.readouterr().out

    stopped = tmp_path / "stopped"
    assert train_here(colours, *common, *flags, "--logdir", stopped, stop_at_poll=4) == "stopped"
    assert [len(read_events(stopped, kind)) for kind in ("epoch", "sharpness")] == [1, 0]


def test_evals_options_are_checked_before_any_weights_are_read(cli):
    assert "add --sharpness" in cli.error("eval", "none.pt", "--sharpness-images", 8)
    assert "a number from" in cli.error(
        "eval", "none.pt", "--sharpness", "--sharpness-tolerance", "nan"
    )
