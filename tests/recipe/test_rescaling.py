"""--lr, --batch-size, and the batch and warm-up that suit a dataset."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from imagenet18.recipe.catalog import builtin_names, load_schedule, with_weights
from imagenet18.recipe.epochs import apply_config
from imagenet18.recipe.flags import parse_flags, to_flags
from imagenet18.recipe.settings import TrainConfig, override


def epochs_of(name, world=1, images=None, **flags):
    schedule = load_schedule(name)
    return apply_config(schedule, TrainConfig(**override(schedule.trainer, flags)), world, images)[
        1
    ]


def peak(epochs):
    return max(epoch.lr(step, 10**6) for epoch in epochs for step in (1, 10**6))


@given(st.sampled_from(builtin_names()), st.floats(1e-5, 10), st.integers(2, 2048))
def test_any_schedule_takes_the_peak_and_the_first_batch_that_are_given(name, lr, batch):
    before, after = epochs_of(name), epochs_of(name, lr=lr, batch_size=batch)
    assert after[0].global_batch == batch
    assert max(max(e.lr_phase.first, e.lr_phase.last) for e in after) == pytest.approx(lr)
    for old, new in zip(before, after, strict=True):
        assert new.batch == pytest.approx(max(2, old.batch * batch / before[0].batch), abs=0.5)


@pytest.mark.parametrize(("name", "batch", "factor"), [("1", 1024, 1 / 4), ("quick", 16, 1 / 2)])
def test_the_rate_follows_the_batch(name, batch, factor):
    assert peak(epochs_of(name, batch_size=batch)) == pytest.approx(factor * peak(epochs_of(name)))


@pytest.mark.parametrize(
    ("images", "world", "batch"),
    [(40, 1, 16), (500, 1, 16), (2000, 1, 32), (500, 8, 64), (10**6, 1, 128)],
)
def test_the_batch_suits_the_data(images, world, batch):
    assert epochs_of("finetune", world, images)[0].global_batch == batch


@pytest.mark.parametrize(("steps", "halfway"), [(40, 20), (4000, 250)])
def test_the_warm_up_follows_the_frozen_epochs_and_lasts_an_epoch_at_most(steps, halfway):
    epochs = epochs_of("finetune", freeze_epochs=2)
    assert [epoch.frozen for epoch in epochs[:4]] == [True, True, False, False]
    shares = [e.lr(halfway, steps) / e.lr_phase.at(e.number, halfway, steps) for e in epochs[:4]]
    assert shares == [1, 1, 0.5, 1]


@pytest.mark.parametrize(
    ("about", "flags", "images", "share"),
    [
        ({}, {}, 10_000, 1),
        ({}, {}, 500, 0.25),
        ({}, {}, 20, 0.1),
        ({"rms": 0.025}, {}, 10_000, 0.1),
        ({"rms": 0.075, "batch_norm": False}, {}, 10_000, 0.06),
        ({"rms": 0.025}, {"lr": 0.001}, 500, 1),
    ],
)
def test_the_backbones_rate_suits_the_weights_and_the_data(about, flags, images, share):
    usual = {"arch": "resnet18", "blurpool": False, "mean": [0.5] * 3, "std": [0.5] * 3}
    usual |= {"size": 224, "fixed_size": False, "rms": 0.25, "batch_norm": True}
    schedule = load_schedule("finetune")
    config = TrainConfig(**override(schedule.trainer, with_weights(flags, usual | about, schedule)))
    assert config.backbone_lr_share(images) == pytest.approx(share)


def test_one_epoch_is_frozen_only_if_that_is_asked_for():
    assert not epochs_of("finetune", epochs=1)[0].frozen
    assert epochs_of("finetune", epochs=1, freeze_epochs=1)[0].frozen


def test_the_normalisation_survives_the_command_line():
    config = TrainConfig(mean=(0.5, 0.25, 0.0), std=(1.0, 0.1, 0.3), pretrained="w.pt")
    assert TrainConfig(**parse_flags(to_flags(config))[0]) == config
