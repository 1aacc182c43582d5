"""What the checks are given, and what they return."""

from dataclasses import dataclass
from typing import Any

from imagenet18.errors import Error
from imagenet18.plan.plan import Plan
from imagenet18.providers.aws.account import Account
from imagenet18.providers.aws.config import AwsOptions, ResolvedAwsConfig
from imagenet18.providers.aws.requests import FleetRequest

Found = tuple[str, dict[str, Any]]  # a check's result in words, and the fields that it resolved


class CheckWarning(Error):
    """A problem that does not stop the launch."""

    def __init__(self, problem: str, fix: str = "", **resolved: Any) -> None:
        super().__init__(problem, fix)
        self.resolved = resolved


class AlternativeError(Error):
    """A failure that other options would mend."""

    instead: dict[str, Any]


@dataclass(frozen=True)
class CheckContext:
    account: Account
    plan: Plan
    options: AwsOptions
    resolved: ResolvedAwsConfig  # by the checks so far

    @property
    def request(self) -> FleetRequest:
        return FleetRequest(self.plan, self.options, self.resolved, self.plan.run_id or "<RUN_ID>")
