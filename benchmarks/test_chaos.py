"""A sample of benchmarks/chaos.py: `pytest benchmarks/test_chaos.py`."""

import random

import pytest

from benchmarks import chaos
from tests.support.datasets import SMALL_ARCH


@pytest.mark.slow
def test_a_fleet_that_meets_fault_after_fault_ends_with_the_same_weights(tmp_path, sandboxes):
    data = chaos.write_data(tmp_path, SMALL_ARCH)
    expected = chaos.unbroken_weights(tmp_path / "unbroken", data, "trainer")
    faults = ["ssh_dropped", "rank_killed", "spot_notice"]
    assert (
        chaos.play(tmp_path / "run", data, faults, random.Random(0), expected, "trainer") == faults
    )
    said = (tmp_path / "run/said.txt").read_text()
    for expected_line in (
        "Restart 1 of 2",
        "took this spot instance back",
        "in us-east-1b",
    ):
        assert expected_line in said
