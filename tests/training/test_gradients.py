import json
from unittest.mock import patch

import pytest

from imagenet18.errors import UsageError
from imagenet18.recipe.rings import machine_orders
from imagenet18.recipe.settings import TrainConfig
from tests.support.trainer import torchrun
from training.distributed.gradients import ring_groups


@pytest.mark.slow
def test_stripes_accumulation_compression_muon_and_graphs_on_four_ranks():
    found = json.loads(torchrun(4, module="tests.support.gradient_ranks"))
    assert found["muon"] < 1e-5
    assert found["graphs"] == [[4, True, ""], [0, True, "it failed"]]
    assert found["orders"] == machine_orders(4)
    assert max(found["striped"], found["accumulated"]) < 1e-6
    assert 0 < found["fp16"] < found["bf16"] < 2e-3
    assert 0 < found["fp16-residual"] < 2e-4
    without_residual, with_residual = found["drift"]
    assert with_residual < without_residual / 10


def test_a_torch_that_sorts_ranks_is_refused():
    with (
        patch("torch.distributed.new_group", lambda ranks: None),
        pytest.raises(UsageError, match=r"2\.12"),
    ):
        ring_groups(None)


def test_compression_follows_the_precision_only_between_machines():
    cases = [("fp16", 2), ("bf16", 2), ("fp32", 2), ("fp16", 1)]
    assert [TrainConfig(precision=p).compression(machines) for p, machines in cases] == [
        "fp16",
        "bf16",
        "none",
        "none",
    ]
