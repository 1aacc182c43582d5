"""AWS's implementation of `CloudAccount`."""

from dataclasses import dataclass

from imagenet18.providers.aws.account import has_credentials
from imagenet18.providers.aws.config import AwsOptions


@dataclass(frozen=True)
class AwsCloudAccount:
    options: AwsOptions
    title = "AWS"

    def seems_used(self) -> bool:
        options = self.options
        return bool(options.profile or options.region or options.output) or has_credentials()
