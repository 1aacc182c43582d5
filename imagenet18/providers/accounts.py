"""The table of cloud accounts: what a cloud can be asked apart from any run."""

from pkgutil import resolve_name
from typing import Protocol

from imagenet18.errors import Error
from imagenet18.plan.options import Options
from imagenet18.providers import load_options
from imagenet18.providers.capacity import CapacityReport, Demand

# By the provider's name, as MODULE:NAME.
_ACCOUNTS = {"aws": "aws.cloud_account:AwsCloudAccount"}


class NotSearchedError(Error):
    """A cloud was not searched, since there are no credentials for it. That is no failure."""


class UnusedCloudError(NotSearchedError):
    """A cloud has no credentials, and nothing on this computer suggests that it is used."""


class CloudAccount(Protocol):
    title: str

    def seems_used(self) -> bool:
        """Guesses, with no slow import and no network, whether there may be credentials."""

    def capacity(self, demand: Demand) -> CapacityReport:
        """Asks where a fleet could be had, and changes nothing. Raises if it is found nowhere."""


def cloud_account(options: Options) -> CloudAccount | None:
    if options.provider not in _ACCOUNTS:
        return None
    account: CloudAccount = resolve_name(f"{__package__}.{_ACCOUNTS[options.provider]}")(options)
    return account


def has_cloud_credentials(options: Options) -> bool:
    """Guesses whether any cloud can be asked, whichever provider the options are for."""
    accounts = (cloud_account(load_options(options.values() | {"provider": n})) for n in _ACCOUNTS)
    return any(account and account.seems_used() for account in accounts)
