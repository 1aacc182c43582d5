"""The tests' fixtures and network guard, for the checks here that take too long for CI."""

from tests.conftest import cli, colours, only_loopback, sandboxes  # noqa: F401
