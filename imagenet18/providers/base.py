"""The interface of a provider."""

from pathlib import Path
from typing import Protocol

from imagenet18.formats.record import Machine, Record
from imagenet18.plan.fleet import Fleet
from imagenet18.plan.options import Options
from imagenet18.plan.plan import Plan
from imagenet18.remote.node import Node


class Provider(Protocol):
    def describe(self, options: Options, tuned_machines: int | None, device: str | None) -> Fleet:
        """The fleet, as far as it is known with no network and no credentials."""

    def check(self, plan: Plan) -> None:
        """Raises UsageError for whatever would make the launch fail. Changes nothing."""

    def acquire(self, plan: Plan, record: Record, folder: Path) -> list[Machine]:
        """The run's machines in the order of their ranks. `folder` is the run's, here."""

    def connect(self, record: Record, machine: Machine) -> Node: ...

    def release(self, record: Record) -> None:
        """Gives the machines back. Safe to repeat."""
