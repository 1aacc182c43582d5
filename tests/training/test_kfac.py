"""K-FAC in one process, against the Kronecker product written out."""

from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from imagenet18.errors import UsageError
from imagenet18.formats.states import HeartbeatWriter
from imagenet18.recipe.settings import TrainConfig
from tests.support.cli import read_events
from tests.support.datasets import SMALL_ARCH
from tests.support.engines import (
    ReplayingDevice,
    batch,
    flat_state,
    flat_weights,
    small_engine,
    small_model,
    take_step,
)
from tests.support.trainer import assert_identical, train_here
from training.devices import choose_device
from training.distributed.world import World
from training.engine.compiling import call_model
from training.engine.engine import Engine
from training.optimizers import kfac

DAMPING, DECAY = 0.01, 0.05


def varied_model():
    """Strides, dilation, kinds of padding, an in-place activation, and a linear layer on pixels."""
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(3, 4, (3, 2), stride=(2, 1), padding=(1, 0), bias=False),
        nn.ReLU(inplace=True),
        nn.Conv2d(4, 4, 3, padding=1, groups=2),
        nn.Conv2d(4, 3, 2, padding="same", dilation=3, padding_mode="reflect"),
        nn.GroupNorm(1, 3),
        nn.Linear(8, 2),
        nn.ReLU(inplace=True),
        nn.Flatten(),
        nn.Linear(30, 5),
    ).to(memory_format=torch.channels_last)


def engine_for(model, device="cpu", head=(), **settings):
    config = TrainConfig(**{"precision": "fp32", "optimizer": "kfac"} | settings)
    return Engine(model, config, World(choose_device(device, 0)), 9, head)


def as_matrix(tensors):
    return torch.column_stack([tensor.reshape(len(tensor), -1) for tensor in tensors])


def factors(model, number, images, labels):
    """From each image alone. A position's inputs are one output's derivative by the weights."""
    layer, inputs_moments, output_moments = model[number], [], []
    axis = 1 if isinstance(layer, nn.Conv2d) else -1
    for image, label in zip(images[:, None], labels[:, None], strict=True):
        output = layer(model[:number](image))
        loss = cross_entropy(model[number + 1 :](output.clone()), label)
        (gradient,) = torch.autograd.grad(loss, output, retain_graph=True)
        gradient = gradient.movedim(axis, 0).flatten(1)
        output_moments.append(gradient @ gradient.T)
        for value in output.select(axis, 0).flatten():
            row = as_matrix(torch.autograd.grad(value, layer.parameters(), retain_graph=True))[0]
            inputs_moments.append(row.outer(row))
    return torch.stack(inputs_moments).mean(0), torch.stack(output_moments).mean(0)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("kl_clip", "passes"), [(0, 1), (1e-4, 3)])
def test_updates_equal_those_from_the_explicit_kronecker_product(device, kl_clip, passes):
    settings = {"kfac_damping": DAMPING, "kfac_kl_clip": kl_clip, "weight_decay": DECAY}
    engine = engine_for(varied_model(), device, kfac_every=4, **settings)
    model = varied_model().double()
    sgd = torch.optim.SGD(model.parameters(), lr := 0.02, momentum=0.9, weight_decay=DECAY)
    history, fishers = {number: [] for number in (0, 3, 5, 8)}, {}
    for step in range(5):
        before = flat_weights(engine).cpu()
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            take_step(engine, *batch(step, device), lr, passes)

        images, labels = batch(step)
        sgd.zero_grad()
        cross_entropy(model(images.double()), labels).backward()
        norm = 0
        for number, seen in history.items():
            seen.append(factors(model, number, images.double(), labels))
            if step != 3:  # which keeps step 2's
                weights = 0.95 ** torch.arange(len(seen)).flip(0).double()
                inputs, outputs = (
                    torch.stack(side, -1) @ weights / weights.sum()
                    for side in zip(*seen, strict=True)
                )
                fishers[number] = torch.kron(outputs, inputs)
            gradients = [parameter.grad for parameter in model[number].parameters()]
            gradient, fisher = as_matrix(gradients), fishers[number]
            damped = fisher + DAMPING * torch.eye(len(fisher))
            natural = torch.linalg.solve(damped, gradient.flatten()).view_as(gradient)
            norm += lr**2 * (natural * gradient).sum()
            columns = natural.split([each[0].numel() for each in gradients], dim=1)
            for each, part in zip(gradients, columns, strict=True):
                each.copy_(part.reshape(each.shape))
        if kl_clip:
            assert norm > kl_clip
            for parameter in (p for number in history for p in model[number].parameters()):
                parameter.grad *= (kl_clip / norm).sqrt()
        sgd.step()
        expected = torch.cat([parameter.detach().flatten() for parameter in model.parameters()])
        assert (flat_weights(engine).cpu() - expected).norm() < 1e-3 * (expected - before).norm()


class Irregular(nn.Module):
    """Attention never calls its `out_proj`. Two layers share weights, and one pads by itself."""

    class Padding(nn.Conv2d):
        def forward(self, images):
            return super().forward(nn.functional.pad(images, (1, 1, 1, 1)))

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.large, self.padding = nn.Conv2d(3, 4, 9), self.Padding(4, 4, 3)
        self.attention = nn.MultiheadAttention(4, 1, batch_first=True)
        self.tied = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False))
        self.tied[1].weight = self.tied[0].weight
        self.head = nn.Linear(4, 5)

    def forward(self, images):
        tokens = self.padding(self.large(images)).flatten(2).mT
        return self.head(self.tied(self.attention(tokens, tokens, tokens)[0][:, 0]))


def test_every_other_layer_and_one_over_the_size_gets_plain_sgd():
    ours, plain = (
        engine_for(Irregular(), kfac_max_factor=243),
        engine_for(Irregular(), optimizer="sgd"),
    )
    for engine in (ours, plain):
        take_step(engine, *batch(0))
    theirs = plain.model.state_dict()
    other = [name for name, t in ours.model.state_dict().items() if not t.equal(theirs[name])]
    assert other == ["head.weight", "head.bias"]
    assert "but not for 1 over --kfac-max-factor" in ours.notes[0]
    assert "but not" not in engine_for(Irregular(), kfac_max_factor=244).notes[0]


def test_a_model_with_no_layer_for_kfac_trains_as_with_sgd():
    ours, plain = small_engine(optimizer="kfac", kfac_max_factor=1), small_engine()
    for engine in (ours, plain):
        take_step(engine, *batch(0))
    assert_identical(flat_state(plain), flat_state(ours))


def test_the_steps_that_update_and_decompose_start_again_after_frozen_epochs():
    engine = engine_for(small_model(), head=("11.weight", "11.bias"), kfac_every=30)
    updates, decompositions, count = [], {}, 0
    for step in range(-7, 62):
        engine.begin_training(frozen=step < 0)
        with patch.object(kfac, "_eigh", wraps=kfac._eigh) as eigh:
            take_step(engine, *batch(0))
        before, count = count, flat_state(engine)["/optimizer_state/11.weight/factors"][0]
        updates += [step] * bool(step >= 0 and count != before)
        decompositions |= {step: eigh.call_count} if eigh.called else {}
    assert decompositions == dict.fromkeys([-7, -6, -5, -3], 2) | dict.fromkeys(
        [0, 1, 2, 4, 8, 16, 30, 60], 10
    )
    assert updates == sorted({1, 2, 4, 8, 16, *range(0, 62, 3)})


@pytest.mark.parametrize("passes", [1, 3])
def test_factors_come_from_a_steps_first_images(monkeypatch, passes):
    def first_factors(images, passes):
        engine = engine_for(varied_model())
        take_step(engine, *(tensor[:images] for tensor in batch(0)), passes=passes)
        return flat_state(engine)["/optimizer_state/0.weight/factors"]

    expected = first_factors(4, 1)
    monkeypatch.setattr(kfac, "SAMPLED_IMAGES", 2)
    monkeypatch.setattr(kfac, "SAMPLED_PATCHES", 4 * 5 * 8)
    torch.testing.assert_close(first_factors(8, passes), expected)


def test_the_loss_scale_does_not_reach_the_factors():
    engines = [small_engine(optimizer="kfac", precision=each) for each in ("fp32", "fp16")]
    for engine in engines:
        take_step(engine, *batch(0))
    exact, scaled = (flat_state(each)["/optimizer_state/11.weight/factors"] for each in engines)
    torch.testing.assert_close(scaled, exact, rtol=0.02, atol=0.01)


def test_only_steps_that_leave_the_factors_alone_replay_a_graph():
    device = ReplayingDevice()
    graphed, eager = small_engine(World(device), optimizer="kfac"), small_engine(optimizer="kfac")
    with patch("training.engine.graphs._time", return_value=1):
        assert graphed.capture_graph(8, 9).graphs
    device.replays = 0
    for engine in (graphed, eager):
        for number in range(8):
            take_step(engine, *batch(number))
    assert device.replays == 4  # steps 3, 5, 6 and 7
    assert_identical(flat_state(eager), flat_state(graphed))


@pytest.mark.parametrize(("flag", "slow_steps"), [("--compile", 7), ("--no-compile", 3)])
def test_the_longer_stall_timeout_lasts_until_three_steps_were_compiled(
    tmp_path, colours, flag, slow_steps
):
    """Steps 0, 1, 2 and 4 are eager, and an epoch has only four steps."""
    phases = "[{ep: 0, sz: 8, bs: 9}, {ep: [0, 3], lr: 0.01}]"
    argv = [colours, "--phases", phases, "--arch", SMALL_ARCH, "--logdir", tmp_path, flag]
    with (
        patch("training.engine.engine.compile_call", return_value=call_model),
        patch.object(HeartbeatWriter, "next_round") as next_round,
    ):
        train_here(*argv, "--optimizer", "kfac", "--val-every", 3)
    rounds = {call.args[0]: call.kwargs["warming_up"] for call in next_round.call_args_list}
    assert [step for step in range(12) if rounds[step]] == list(range(slow_steps))


@pytest.mark.parametrize("fault", ["raises", "not finite"])
def test_a_decomposition_that_fails_in_fp32_is_done_in_fp64(fault):
    real = torch.linalg.eigh

    def eigh(matrix, **options):
        values, vectors = real(matrix, **options)
        if matrix.dtype == torch.float32 and fault == "raises":
            raise torch.linalg.LinAlgError("the algorithm failed to converge")
        return values, vectors * (torch.nan if matrix.dtype == torch.float32 else 1)

    ours, usual = small_engine(optimizer="kfac"), small_engine(optimizer="kfac")
    with patch("torch.linalg.eigh", eigh):
        take_step(ours, *batch(0))
    take_step(usual, *batch(0))
    torch.testing.assert_close(flat_weights(ours), flat_weights(usual))


def test_the_log_counts_the_layers_and_a_resume_cannot_change_them(tmp_path, colours, tiny):
    argv = [colours, "--schedule", tiny, "--logdir", tmp_path, "--auto-resume", "--optimizer=kfac"]
    train_here(*argv, "--kfac-max-factor", 30, stop_at_poll=1)
    assert "factors for up to 10 layers, but" in read_events(tmp_path, "note")[-1]["message"]
    with pytest.raises(UsageError, match="other kfac max factor: 30, not 4608"):
        train_here(*argv)
