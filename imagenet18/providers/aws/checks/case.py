"""What the checks share."""

from dataclasses import dataclass, field
from typing import Any

from imagenet18.errors import Error
from imagenet18.plan.plan import Plan
from imagenet18.providers.aws.account import Account
from imagenet18.providers.aws.requests import Order
from imagenet18.providers.aws.site import Site


class Doubt(Error):
    """Worth saying, and no reason to refuse."""


class Alternative(Error):
    """A failure that other options would mend."""

    instead: dict[str, Any]


@dataclass
class Case:
    account: Account
    plan: Plan
    order: Order
    zones: set[str] = field(default_factory=set)  # where the machines could be had

    @property
    def site(self) -> Site:
        return self.order.site
