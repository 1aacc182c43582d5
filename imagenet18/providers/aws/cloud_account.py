"""AWS's implementation of `CloudAccount`."""

from dataclasses import dataclass

from imagenet18.providers.aws.account import Account, has_credentials
from imagenet18.providers.aws.capacity import survey
from imagenet18.providers.aws.config import AwsOptions
from imagenet18.providers.capacity import CapacityReport, Demand


@dataclass(frozen=True)
class AwsCloudAccount:
    options: AwsOptions
    title = "AWS"

    def seems_used(self) -> bool:
        options = self.options
        return bool(options.profile or options.region or options.output) or has_credentials()

    def capacity(self, demand: Demand) -> CapacityReport:
        account = Account(self.options.profile, self.options.region)
        return survey(account, demand, every_region=not self.options.region)
