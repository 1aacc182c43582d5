import pytest
from hypothesis import given
from hypothesis import strategies as st

from imagenet18.recipe.catalog import builtin_names, default_schedule, load_schedule
from imagenet18.recipe.rings import machine_orders, rings
from imagenet18.recipe.schedule import resolve, stretch

SCHEDULES = [load_schedule(name) for name in builtin_names()]
FLEETS = [(machines, gpus) for machines in range(1, 65) for gpus in range(1, 9)]


def test_every_ring_is_a_permutation_and_keeps_each_machine_together():
    for machines, gpus in FLEETS:
        found = rings(machines, gpus)
        assert len(found) == (4 if machines >= 4 else 2 if machines > 1 else 0)
        assert len({tuple(order) for order in machine_orders(machines)}) == len(found)
        for ring in found:
            assert sorted(ring) == list(range(machines * gpus))
            assert all(rank // gpus == ring[at - at % gpus] // gpus for at, rank in enumerate(ring))


@given(st.sampled_from(SCHEDULES), st.sampled_from(FLEETS))
def test_the_global_batch_is_kept_or_the_rate_follows_it(schedule, fleet):
    world = fleet[0] * fleet[1]
    tuned = resolve(schedule, schedule.tuned_world)
    for epoch, original in zip(resolve(schedule, world), tuned, strict=True):
        assert epoch.batch == 2 or abs(epoch.global_batch - original.global_batch) <= world / 2
        per_image = original.lr(3, 10) / original.global_batch
        assert epoch.lr(3, 10) / epoch.global_batch == pytest.approx(per_image)
        assert 2 <= epoch.batch / epoch.passes <= original.batch


@given(st.sampled_from(SCHEDULES), st.integers(1, 300))
def test_a_stretched_schedule_keeps_its_ends_and_never_leaves_its_rates(schedule, count):
    original, stretched = resolve(schedule, 8), resolve(stretch(schedule, count), 8)
    assert len(stretched) == count
    assert stretched[-1].data.size == original[-1].data.size
    assert count == 1 or stretched[0].data.size == original[0].data.size
    for epoch in stretched:
        low, high = sorted([epoch.lr_phase.first, epoch.lr_phase.last])
        assert all(
            low - 1e-9 <= epoch.lr_phase.at(epoch.number, s, 7) <= high + 1e-9 for s in (1, 7)
        )


def test_doubling_the_epochs_doubles_every_boundary():
    doubled = stretch(load_schedule("1"), 56)
    assert [phase.start for phase in doubled.data] == [0, 26, 50]
    assert [(phase.start, phase.end) for phase in doubled.lr_phases][:2] == [(0, 14), (14, 26)]


@pytest.mark.parametrize(
    ("world", "name"), [(1, "1"), (31, "1"), (32, "4"), (96, "8"), (512, "16")]
)
def test_the_default_is_the_nearest_recipe_at_or_below(world, name):
    assert default_schedule("/data", world, {}) == name
