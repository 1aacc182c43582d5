"""Checks every row of architectures.txt against its model: `pytest benchmarks/test_models.py`."""

import pytest

from imagenet18.recipe.architectures import listed
from tests.training.test_models import check_row


@pytest.mark.parametrize("name", listed())
def test_the_table_agrees_with_the_model(name):
    check_row(listed()[name])
