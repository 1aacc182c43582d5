import os

import pytest
from hypothesis import settings

from tests.support.cli import Cli
from tests.support.datasets import TINY_SCHEDULE, make_dataset

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["OMP_NUM_THREADS"] = "1"  # the tests themselves fill the cores


@pytest.fixture
def cli(tmp_path):
    runner = Cli(tmp_path)
    yield runner
    runner.end_leftovers()


@pytest.fixture(scope="session")
def colours(tmp_path_factory):
    """Three classes that differ in colour: 36 images to train on, and 7 to validate."""
    return make_dataset(tmp_path_factory.mktemp("data") / "colours")


@pytest.fixture
def tiny(tmp_path):
    path = tmp_path / "tiny.yaml"
    path.write_text(TINY_SCHEDULE)
    return path


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
