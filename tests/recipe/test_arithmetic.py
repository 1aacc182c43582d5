import pytest

from benchmarks.arithmetic import count, meta_model, phases_of, total_seconds
from imagenet18.recipe.catalog import load_schedule
from imagenet18.recipe.estimate import Scenario, estimate
from imagenet18.recipe.schedule import resolve


@pytest.mark.parametrize(
    ("size", "by_hand"),
    [(128, (2.0, 11, 4.3, 28, 16)), (176, (4.0, 21, 8.3, 53, 30)), (224, (6.2, 33, 13.2, 84, 48))],
)
def test_resnet50s_counts_agree_with_a_separate_calculation(size, by_hand):
    layers = count(meta_model("resnet50"), size)
    products = [layer for layer in layers if layer.flops]
    counted = (
        sum(layer.flops for layer in products) / 1e12,
        sum(layer.bytes for layer in products) / 1e9,
        sum(layer.floor_seconds for layer in products) * 1000,
        sum(layer.bytes for layer in layers) / 1e9,
        sum(layer.seconds for layer in layers) * 1000,
    )
    assert counted == pytest.approx(by_hand, rel=0.04)


def test_sprint_fits_in_four_minutes():
    assert total_seconds(phases_of(load_schedule("sprint"))) <= 240


@pytest.mark.parametrize("arch", ["resnet50h", "resnet18", "mobilenet_v2", "wide_resnet50_2"])
def test_the_estimate_scales_a_model_as_its_layers_do(arch):
    def by_layers(name):
        return sum(layer.seconds for layer in count(meta_model(name), 224))

    def estimated(name):
        epochs = resolve(load_schedule("fast"), 8)
        return estimate(Scenario(epochs, 10**9, 1, "V100", 25, arch=name)).epochs[19]

    expected = by_layers(arch) / by_layers("resnet50")
    assert estimated(arch) / estimated("resnet50") == pytest.approx(expected, rel=0.15)
