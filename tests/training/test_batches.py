from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from imagenet18.recipe.parser import parse_schedule
from imagenet18.recipe.schedule import resolve
from imagenet18.recipe.settings import TrainConfig
from training.data.batches import EvalConfig, eval_specs, train_specs


def orders_of_all_ranks(images, batch, world, micro_batch=None, epoch=0):
    text = f"[{{ep: 0, sz: 64, bs: {batch}}}, {{ep: [0, 2], lr: 1}}]"
    epoch = resolve(parse_schedule(text, "s"), world, micro_batch)[epoch]
    starts = range(0, images, epoch.global_batch)
    ranks = [list(train_specs(epoch, images, starts, r, TrainConfig())) for r in range(world)]
    return epoch, ranks


@given(st.integers(2, 300), st.integers(2, 20), st.integers(1, 9), st.integers(2, 20))
def test_an_epoch_has_every_image_and_every_rank_the_same_steps(images, batch, world, micro):
    epoch, ranks = orders_of_all_ranks(images, batch, world, micro)
    seen = Counter(index for orders in ranks for order in orders for index in order.indices)
    assert set(seen) == set(range(images))
    assert seen.total() - images < 2 * world
    for orders in ranks:
        assert sum(order.ends_step for order in orders) == epoch.steps(images)
        assert sum(order.weight for order in orders) == pytest.approx(epoch.steps(images))
        assert all(2 <= len(order.indices) <= max(micro, 3) for order in orders)


def test_a_step_holds_the_same_images_on_any_fleet_and_others_next_epoch():
    def first_step(batch, world, epoch=0):
        _, ranks = orders_of_all_ranks(1000, batch, world, epoch=epoch)
        return sorted(index for orders in ranks for index in orders[0].indices)

    assert first_step(24, 1) == first_step(8, 3) != first_step(8, 3, epoch=1)


@given(st.integers(1, 60), st.integers(1, 20), st.integers(1, 20), st.booleans())
def test_validation_has_each_image_once_in_a_shape_that_no_split_changes(count, batch, cut, rect):
    sizes = np.random.default_rng(count).integers(20, 90, (count, 2))

    def shapes(largest):
        orders = eval_specs(
            ("validation", ""), count, sizes, EvalConfig(32, 36, rect, batch), largest
        )
        return sorted((index, o.height, o.width) for o in orders for index in o.indices)

    assert shapes(cut) == shapes(batch)
    assert [index for index, _, _ in shapes(cut)] == list(range(count))
