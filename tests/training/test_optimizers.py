"""Each optimiser against its formula, written out plainly, and under a loss scale."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import cross_entropy

from imagenet18.recipe.settings import OPTIMIZERS, TrainConfig
from tests.support.engines import batch, flat_state, small_engine, small_model, take_step
from tests.support.trainer import check_exact_resume
from training.devices import choose_device
from training.distributed.world import World
from training.engine.engine import Engine
from training.engine.loss import mix
from training.engine.update import Ema
from training.optimizers import assign_owners
from training.optimizers.muon import orthogonalise

DECAY = 0.05
STEPS = [(0.01, 0.9), (0.02, 0.9), (0.03, 0.8), (0.01, 0.8)]  # learning rate and momentum
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def sgd(w, g, state, lr, momentum, decay):
    state["m"] = momentum * state.get("m", 0) + g + decay * w
    return w - lr * state["m"]


def lars(w, g, state, lr, momentum, decay):
    trust = 0.001 * w.norm() / (g.norm() + decay * w.norm()) if w.ndim > 1 else 1
    return sgd(w, trust * (g + decay * w), state, lr, momentum, 0)


def adamw(w, g, state, lr, momentum, decay, beta2=0.999):
    t = state["t"] = state.get("t", 0) + 1
    m = state["m"] = momentum * state.get("m", 0) + (1 - momentum) * g
    v = state["v"] = beta2 * state.get("v", 0) + (1 - beta2) * g * g
    return w * (1 - lr * decay) - lr * m / (1 - momentum**t) / ((v / (1 - beta2**t)).sqrt() + 1e-8)


def rmsprop(w, g, state, lr, momentum, decay):
    g = g + decay * w
    state["v"] = 0.99 * state.get("v", 0) + 0.01 * g * g
    return sgd(w, g / (state["v"].sqrt() + 1e-8), state, lr, momentum, 0)


def muon(w, g, state, lr, momentum, decay):
    if w.ndim < 4:
        return adamw(w, g, state, lr, momentum, decay, beta2=0.99)
    state["m"] = momentum * state.get("m", 0) + (1 - momentum) * g
    update = newton_schulz(((1 - momentum) * g + momentum * state["m"]).flatten(1))
    return w * (1 - lr * decay) - lr * update.reshape(w.shape)


def newton_schulz(x):
    x = x / x.norm()
    for _ in range(3):
        gram = x @ x.T
        x = 3.4445 * x - 4.7750 * gram @ x + 2.0315 * gram @ gram @ x
    return 0.2 * math.sqrt(max(x.shape)) * x


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", sorted(set(OPTIMIZERS) - {"kfac"}))  # see test_kfac.py
def test_fp32_steps_equal_the_formula_with_clipping_and_ema(name, device):
    settings = {"weight_decay": DECAY, "no_bn_wd": True, "clip_grad": 0.2, "ema": 0.2}
    engine = small_engine(World(choose_device(device, 0)), optimizer=name, **settings)
    model = small_model()
    states = {name: {} for name, _ in model.named_parameters()}
    average = {key: value.clone() for key, value in model.state_dict().items()}
    for number, (lr, momentum) in enumerate(STEPS):
        engine.begin_step(lr, momentum)
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            engine.forward_backward(*batch(number, device), weight=1, reduce=True)
        engine.end_step()

        images, labels = batch(number)
        gradients = torch.autograd.grad(cross_entropy(model(images), labels), model.parameters())
        norm = torch.cat([gradient.flatten() for gradient in gradients]).norm()
        assert norm > 0.2
        for (key, w), g in zip(model.named_parameters(), gradients, strict=True):
            decay = 0 if key.startswith("1.") else DECAY
            w.data = globals()[name](w.data, g * 0.2 / norm, states[key], lr, momentum, decay)
        decay = min(0.2, (1 + number) / (10 + number))
        for key, value in model.state_dict().items():
            if value.is_floating_point():
                average[key] = decay * average[key] + (1 - decay) * value

    start = small_model().state_dict()
    for ours, expected in ((engine.model, model.state_dict()), (engine.eval_model, average)):
        for key, value in ours.state_dict().items():
            moved = (expected[key] - start[key]).float().norm()
            assert (value.cpu() - expected[key]).float().norm() <= 0.01 * moved, key


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_overflowed_step_changes_nothing_first_or_later(name, device):
    engine = small_engine(
        World(choose_device(device, 0)), optimizer=name, precision="fp16", ema=0.9, clip_grad=1
    )

    def step(weight):
        before = flat_state(engine)
        engine.begin_step(0.01)
        engine.forward_backward(*batch(0, device), weight, reduce=True)
        skipped = engine.end_step()[0].item()
        after = flat_state(engine)
        # Forward passes move the batch-norm statistics, and RMSprop counts steps on the host.
        exempt = ("/training_model/1.running", "/training_model/1.num")
        kept = [k for k in before if not k.startswith(exempt) and before[k].device.type == device]
        return skipped, [key for key in kept if not torch.equal(before[key], after[key])]

    for _ in range(2):
        assert step(weight=1e30) == (1, [])
        skipped, changed = step(weight=1)
        assert not skipped
        assert {"/model/0.weight", "/training_model/0.weight", "/ema_updates"} <= set(changed)
        assert engine.is_finite()


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_model_that_trains_only_its_head(name):
    model = small_model()
    model[:-1].requires_grad_(False)
    config = TrainConfig(precision="fp32", optimizer=name)
    engine = Engine(model, config, World(choose_device("cpu", 0)), 9)
    before = {key: weight.clone() for key, weight in model.named_parameters()}
    take_step(engine, *batch(0))
    moved = [key for key, weight in model.named_parameters() if not weight.equal(before[key])]
    assert moved == ["11.weight", "11.bias"]


def test_ema_copies_a_buffer_that_holds_infinities():
    model = torch.nn.Linear(1, 1, bias=False).requires_grad_(False)
    model.weight.zero_()
    model.register_buffer("mask", torch.tensor([0, -torch.inf]))
    ema = Ema(model, decay=0.9)
    model.weight.fill_(1)
    model.mask[0] = 2
    ema.update(skipped=torch.zeros(1))
    assert ema.model.mask.tolist() == [2, -torch.inf]
    assert ema.model.weight.item() == pytest.approx(0.9)  # the first update's decay is 0.1


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(set(OPTIMIZERS) - {"sgd"}))
def test_three_ranks_resume_to_the_same_bits_with_everything_on(tmp_path, colours, name):
    """The model has dropout. The loss scale serves the compressed gradients."""
    flags = f"--optimizer {name} --arch squeezenet1_1 --size 17 --ema 0.9 --mixup 0.4 --cutmix 1 "
    flags += "--clip-grad 1 --micro-batch 2 --compress fp16-residual"
    if name == "muon":
        flags += " --arch shufflenet_v2_x0_5"  # for the statistics of both models
    check_exact_resume(colours, tmp_path, "stop-1", *flags.split())


@pytest.mark.parametrize("shape", [(64, 576), (256, 64), (32, 32), (8, 1)])
def test_orthogonalising_in_bf16_stays_near_fp32(shape):
    torch.manual_seed(0)
    # Real gradients have a few large singular values, where rounding matters most.
    matrix = 1e-6 * (torch.randn(shape) + 3 * torch.randn(shape[0], 1) * torch.randn(1, shape[1]))
    expected = newton_schulz(matrix.double())
    assert (orthogonalise(matrix[None].bfloat16())[0] - expected).norm() < 0.15 * expected.norm()
    assert not orthogonalise(torch.zeros(1, *shape)).any()


@given(
    st.lists(st.tuples(st.integers(1, 512), st.integers(1, 4608)), min_size=1), st.integers(1, 16)
)
def test_no_rank_has_more_than_an_even_share_and_one_matrix(shapes, ranks):
    costs = [min(shape) ** 2 * max(shape) for shape in shapes]
    loads = [0] * ranks
    for owner, cost in zip(assign_owners(costs, ranks), costs, strict=True):
        loads[owner] += cost
    assert max(loads) <= sum(costs) / ranks + max(costs)


@given(st.integers(0, 2**32 - 1), st.sampled_from([(0.4, 0), (0, 1), (0.8, 1)]))
def test_the_share_of_the_label_is_the_share_of_the_pixels(seed, alphas):
    images = torch.stack([torch.ones(3, 10, 14), torch.zeros(3, 10, 14)])
    mixed, own = mix(images, *alphas, seed)
    assert mixed.mean(dim=(1, 2, 3)).tolist() == pytest.approx([own, 1 - own], abs=1e-6)


@pytest.mark.parametrize("setting", ["mixup", "cutmix"])
def test_the_mixed_loss_is_that_of_soft_labels(setting):
    engine = small_engine(**{setting: 1.0})
    loss = engine.forward_backward(*batch(0), weight=1, reduce=True, seed=3)[0] / 8
    images, labels = batch(0)
    mixed, own = mix(images, setting == "mixup", setting == "cutmix", seed=3)
    assert 0.05 < own < 0.95
    soft = own * torch.eye(5)[labels] + (1 - own) * torch.eye(5)[labels.flip(0)]
    assert loss.item() == pytest.approx(cross_entropy(small_model()(mixed), soft).item(), rel=1e-5)


def test_accumulation_does_not_change_muons_step():
    def trained(passes):
        engine = small_engine(optimizer="muon")
        engine.model.eval()  # or batch norm would see other batches
        take_step(engine, *batch(0), passes=passes)
        return engine.model.state_dict()

    torch.testing.assert_close(trained(3), trained(1))
