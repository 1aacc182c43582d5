"""Calls AWS as the user, and translates its errors."""

import copy
import getpass
import os
import re
import threading
from collections.abc import Collection, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from imagenet18.debug import ignoring
from imagenet18.errors import Error
from imagenet18.providers.aws.config import COMPILED_PREFIX
from imagenet18.store.s3 import S3Store, open_url

DEFAULT_REGION = "us-east-1"
UNANSWERED = "Unanswered"  # in place of a code: the request may or may not have been carried out
DENIED = ("AccessDenied", "AccessDeniedException", "UnauthorizedOperation", "403")
NO_CREDENTIALS = "NoCredentialsError"

# The fix for each error code that has one. botocore's own errors go by their class's name.
_FIXES = {
    code: fix
    for codes, fix in {
        DENIED: "grant what `imagenet18 doctor --iam-policy` prints",
        (UNANSWERED,): "check this computer's network, any proxy, and the region's name",
        (NO_CREDENTIALS,): (
            "run `aws configure` or `aws sso login`, or give --profile. "
            "To train on this computer, give --provider local"
        ),
        ("MissingDependencyException",): "pip install 'botocore[crt]', which `aws login` needs",
        ("LoginRefreshRequired", "LoginTokenLoadError", "LoginInvalidCachedTokenError"): (
            "run `aws login` again"
        ),
        ("SSOTokenLoadError", "UnauthorizedSSOTokenError", "TokenRetrievalError"): (
            "run `aws sso login`"
        ),
        ("ProfileNotFound",): "give a --profile or AWS_PROFILE from `aws configure list-profiles`",
        ("ConfigParseError", "InvalidConfigError"): "correct ~/.aws/config or ~/.aws/credentials",
        ("PartialCredentialsError",): "give both the access key's id and its secret",
        ("CredentialRetrievalError",): (
            "check the source that it names: a credential_process, or a container's role"
        ),
        ("ExpiredToken", "ExpiredTokenException", "RequestExpired"): (
            "renew the credentials, and check this computer's clock"
        ),
        ("InvalidClientTokenId", "UnrecognizedClientException", "AuthFailure"): (
            "check that the access key is active, and that the account has enabled the region"
        ),
        ("SignatureDoesNotMatch",): "check the secret access key, and this computer's clock",
    }.items()
    for code in codes
}
_CREDENTIAL_FILES = ("~/.aws/config", "~/.aws/credentials", "~/.boto", "/etc/boto.cfg")
# On EC2 the first reads "Amazon EC2", or under Xen the second begins with "ec2".
_FIRMWARE_FILES = (Path("/sys/class/dmi/id/sys_vendor"), Path("/sys/hypervisor/uuid"))
_BLOCKS = ("BlockPublicAcls", "IgnorePublicAcls", "BlockPublicPolicy", "RestrictPublicBuckets")
# An upload that a dying node left half-done is billed, and appears in no listing.
_DROP_UNFINISHED_UPLOADS = {
    "ID": "unfinished-uploads",
    "Status": "Enabled",
    "Filter": {"Prefix": ""},
    "AbortIncompleteMultipartUpload": {"DaysAfterInitiation": 2},
}
# No run owns these, so no `down` removes them.
_DROP_OLD_COMPILE_CACHES = {
    "ID": "old-compile-caches",
    "Status": "Enabled",
    "Filter": {"Prefix": f"{COMPILED_PREFIX}/"},
    "Expiration": {"Days": 30},
}


class AwsError(Error):
    def __init__(self, operation: str, code: str, message: str) -> None:
        super().__init__(f"{operation}: {message} ({code})", _FIXES.get(code, ""))
        self.operation = operation
        self.code = code
        self.message = message


def has_credentials() -> bool:
    """Guesses whether boto3 may find credentials, in a variable, a file or an instance's role.

    Asking boto3 costs its import, and off EC2 two timeouts of the metadata service as well.
    """
    no_metadata = "AWS_EC2_METADATA_DISABLED"
    no_sign = (no_metadata, "AWS_CA_BUNDLE")  # a site with a proxy sets that for everyone
    return (
        any(name.startswith(("AWS_", "BOTO_")) and name not in no_sign for name in os.environ)
        or any(os.path.lexists(Path(name).expanduser()) for name in _CREDENTIAL_FILES)
        or (os.environ.get(no_metadata, "").lower() != "true" and _is_on_ec2())
    )


def _is_on_ec2() -> bool:
    for path in _FIRMWARE_FILES:
        with ignoring(OSError):
            if path.read_bytes().lower().startswith((b"amazon ec2", b"ec2")):
                return True
    return False


class Account:
    def __init__(self, profile: str | None, region: str | None) -> None:
        import boto3
        from botocore.exceptions import BotoCoreError

        try:
            self._session = boto3.Session(profile_name=profile)
        except BotoCoreError as error:
            raise AwsError("credentials", type(error).__name__, str(error)) from error
        chosen = region or os.environ.get("AWS_REGION") or self._session.region_name
        self.region: str = chosen or DEFAULT_REGION
        self._profile = profile
        self._clients: dict[tuple[str, str, bool], Any] = {}
        self._lock = threading.Lock()  # making a client is not thread-safe; using one is

    def in_region(self, region: str) -> "Account":
        """Returns the account with another default region. Credentials and clients are shared."""
        other = copy.copy(self)
        other.region = region
        return other

    def call(
        self,
        service: str,
        operation: str,
        request: Mapping[str, Any] | None = None,
        *,
        tolerate: Collection[str] = (),
        region: str | None = None,
        retry: bool = True,
    ) -> dict[str, Any]:
        """Makes one call. An error whose code is in `tolerate` gives an empty answer."""
        from botocore import exceptions, parsers, xform_name

        try:
            client = self._client(service, region or self.region, retry)
            return dict(getattr(client, xform_name(operation))(**request or {}))
        except exceptions.ClientError as error:
            details = error.response.get("Error", {})
            code = details.get("Code", "")
            if code in tolerate:
                return {}
            raise AwsError(operation, code, details.get("Message", "")) from error
        except (
            exceptions.ConnectionError,
            exceptions.HTTPClientError,
            parsers.ResponseParserError,
        ) as error:
            raise AwsError(operation, UNANSWERED, str(error)) from error
        except exceptions.BotoCoreError as error:
            raise AwsError(operation, type(error).__name__, str(error)) from error

    def describe(
        self,
        operation: str,
        key: str,
        filters: dict[str, Any],
        region: str | None = None,
        **parameters: Any,
    ) -> list[dict[str, Any]]:
        """Returns every page of an EC2 listing."""
        if filters:
            parameters["Filters"] = [
                {"Name": name, "Values": [values] if isinstance(values, str) else list(values)}
                for name, values in filters.items()
            ]
        found = []
        while True:
            page = self.call("ec2", operation, parameters, region=region)
            found += page.get(key, [])
            if not page.get("NextToken"):
                return found
            parameters["NextToken"] = page["NextToken"]

    def enabled_regions(self) -> list[str]:
        return [each["RegionName"] for each in self.describe("DescribeRegions", "Regions", {})]

    def instances(self, filters: dict[str, Any], region: str | None = None) -> list[dict[str, Any]]:
        groups = self.describe(
            "DescribeInstances", "Reservations", filters, region=region, MaxResults=1000
        )
        return [instance for group in groups for instance in group["Instances"]]

    def store(self, url: str, region: str | None = None) -> S3Store:
        return open_url(url, self._profile, region or self.region)

    @cached_property
    def identity(self) -> dict[str, Any]:
        return self.call("sts", "GetCallerIdentity")

    @property
    def owner(self) -> str:
        chosen = os.environ.get("IMAGENET18_OWNER")
        return chosen or owner_of(self.identity["Arn"], getpass.getuser())

    def default_bucket(self, region: str | None = None) -> str:
        return f"imagenet18-{self.identity['Account']}-{region or self.region}"

    def _client(self, service: str, region: str, retry: bool) -> Any:
        from botocore.config import Config

        with self._lock:
            key = (service, region, retry)
            if key not in self._clients:
                tries = {"mode": "standard", "total_max_attempts": 6 if retry else 1}
                config = Config(connect_timeout=10, read_timeout=60, retries=tries)
                self._clients[key] = self._session.client(service, region, config=config)
            return self._clients[key]


def owner_of(arn: str, login: str) -> str:
    """Names a person the same at every login. A session name that a tool made up is replaced."""
    kind, *names = arn.split(":", 5)[5].split("/")
    if kind == "assumed-role" and re.search(r"\d{8}|[0-9a-f]{12}", names[-1]):
        names[-1] = login
    return "/".join([kind, *names])


def tags_of(resource: dict[str, Any]) -> dict[str, str]:
    return {tag["Key"]: tag["Value"] for tag in resource.get("Tags", [])}


def create_bucket(account: Account, name: str) -> None:
    bucket = {"Bucket": name}
    where = {"CreateBucketConfiguration": {"LocationConstraint": account.region}}
    request = bucket | ({} if account.region == "us-east-1" else where)
    account.call("s3", "CreateBucket", request, tolerate=["BucketAlreadyOwnedByYou"])
    private = dict.fromkeys(_BLOCKS, True)
    account.call("s3", "PutPublicAccessBlock", bucket | {"PublicAccessBlockConfiguration": private})
    rules = {"Rules": [_DROP_UNFINISHED_UPLOADS, _DROP_OLD_COMPILE_CACHES]}
    account.call(
        "s3", "PutBucketLifecycleConfiguration", bucket | {"LifecycleConfiguration": rules}
    )
