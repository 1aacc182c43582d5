"""Cosine phases, extra epochs, one size for all phases, and the `quick` schedule."""

import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from imagenet18.errors import UsageError
from imagenet18.recipe.catalog import load_schedule
from imagenet18.recipe.epochs import apply_config
from imagenet18.recipe.parser import parse_schedule
from imagenet18.recipe.schedule import LrPhase
from imagenet18.recipe.settings import TrainConfig


def epochs_of(schedule, **settings):
    return apply_config(schedule, TrainConfig(**settings), world=1)[1]


def rates(epochs, steps):
    return [epoch.lr(step, steps) for epoch in epochs for step in range(1, steps + 1)]


@given(st.integers(1, 4), st.integers(1, 9))
def test_a_cosine_phase_is_torchs_cosine_annealing(epochs, steps):
    text = f"[{{ep: 0, sz: 8, bs: 2}}, {{ep: [0, {epochs}], lr: [0.4, 0.1], shape: cosine}}]"
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.4)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * steps, eta_min=0.1)
    for ours in rates(epochs_of(parse_schedule(text, "s")), steps):
        optimizer.step()
        scheduler.step()
        assert ours == pytest.approx(scheduler.get_last_lr()[0])


@pytest.mark.parametrize(
    ("phases", "expected"),
    [
        ("{ep: 0, sz: 8, bs: 2, shape: cosine}, {ep: [0, 1], lr: 1}", "never fire without lr"),
        (
            "{ep: 0, sz: 8, bs: 2}, {ep: [0, 1], lr: 1, shape: cosine}",
            "constant learning rate has no shape",
        ),
        ("{ep: 0, sz: 8, bs: 2}, {ep: [0, 1], lr: [1, 0], shape: cos}", "one of linear, cosine"),
    ],
)
def test_a_shape_that_can_do_nothing_is_refused(phases, expected):
    with pytest.raises(UsageError, match=expected):
        parse_schedule(f"[{phases}]", "s")


@pytest.mark.parametrize("name", ["1", "16", "fast", "quick"])
def test_extra_epochs_repeat_the_last(name):
    *_, last, first_extra, second_extra = epochs = epochs_of(load_schedule(name), extra_epochs=2)
    assert [epoch.number for epoch in epochs] == list(range(load_schedule(name).epochs + 2))
    assert last.data == first_extra.data == second_extra.data
    assert rates([first_extra, second_extra], 7) == pytest.approx(rates([last], 7) * 2)


def test_one_size_reads_a_copy_of_the_data_that_is_large_enough():
    epochs = epochs_of(load_schedule("1"), arch="vit_b_16", size=224)
    assert {(e.data.size, e.data.rect_val, e.data.trndir) for e in epochs} == {
        (224, False, "-sz/352"),
        (224, False, ""),
    }


@pytest.mark.parametrize(
    ("arch", "name", "expected"),
    [("vit_b_16", "1", "only 224 px, and epoch 0 has 128"), ("alexnet", "demo", "at least 63 px")],
)
def test_a_size_that_the_model_cannot_take_is_refused(arch, name, expected):
    with pytest.raises(UsageError, match=expected):
        epochs_of(load_schedule(name), arch=arch)


@given(st.integers(1, 200))
def test_quick_keeps_its_peak_and_ends_at_128_px_and_a_rate_of_zero(count):
    quick = load_schedule("quick")
    epochs = epochs_of(quick, epochs=count)
    assert (quick.epochs, max(epoch.data.size for epoch in epochs)) == (5, 128)
    assert (epochs[-1].data.size, epochs[-1].data.val_size) == (128, None)
    assert rates(epochs, 50)[-1] == pytest.approx(0)
    assert max(rates(epochs, 50)) == pytest.approx(max(rates(epochs_of(quick), 50)), rel=0.03)


@pytest.mark.parametrize("shape", ["linear", "cosine"])
def test_a_decay_ends_on_zero_and_never_below(shape):
    chance = random.Random(0)
    for _ in range(200):
        epochs, steps = chance.randint(1, 9), chance.randint(1, 700)
        decay = LrPhase(0, epochs, chance.random(), 0.0, shape=shape)
        assert decay.at(epochs - 1, steps, steps) == 0
