"""Finds the customer managed KMS keys of the disks and the buckets, and checks them."""

from collections.abc import Iterator
from typing import NamedTuple

from imagenet18.errors import Error
from imagenet18.providers.aws import requests
from imagenet18.providers.aws.account import DENIED, AwsError
from imagenet18.providers.aws.checks.context import CheckContext, CheckWarning, Found
from imagenet18.providers.aws.checks.storage import bucket_region
from imagenet18.store.s3 import split_url

_DISKS = "new disks"
_NO_DEFAULT_KEY = ("NoSuchBucket", "ServerSideEncryptionConfigurationNotFoundError")
_GRANT = "grant what `imagenet18 doctor --iam-policy` prints"


class _Key(NamedTuple):
    place: str  # what it encrypts
    arn: str | None = None  # None if even that could not be looked up
    state: str | None = None  # as KMS names it


def check_encryption(context: CheckContext) -> Found:
    """Fails only for a key that is known to be unusable, since the look-ups are optional."""
    options, source = context.options, context.plan.data_source or ""
    written = _buckets(requests.output_root(options, context.resolved), *options.node_writes)
    disk_keys = list(_disk_key(context))
    bucket_keys = [
        key
        for bucket in dict.fromkeys([*written, *_buckets(source, *options.node_reads)])
        for key in _bucket_key(context, bucket)
    ]
    # A node may use any key in place of an unknown one, but only through S3, for its own objects.
    any_key = f"arn:{context.resolved.partition}:kms:*:*:key/*"
    found = {"bucket_keys": tuple(dict.fromkeys(key.arn or any_key for key in bucket_keys))}
    keys = [*disk_keys, *bucket_keys]
    # The disks and the written buckets come first. Data may be older than its bucket's key.
    for key in (key for key in keys if key.state not in (None, "Enabled")):
        problem = f"{key.arn}, the key of {key.place}, is {key.state}"
        fix = "enable it in KMS, or make another key the default"
        if key.place in (_DISKS, *written):
            raise Error(problem, fix)
        raise CheckWarning(problem, fix, **found)
    for key in disk_keys:
        if key.arn and _is_denied(context, key.arn):
            raise CheckWarning(
                f"you may lack the right to use {key.arn}, the key of {key.place}, "
                "and machines would then end as they start",
                f"{_GRANT}, and see that the key's own policy admits you",
                **found,
            )
    if not all(key.state for key in keys):
        raise CheckWarning("not every KMS key could be looked up", _GRANT, **found)
    detail = "; ".join(f"{key.place}: {key.arn}" for key in keys) or "no customer managed keys"
    if bucket_keys and options.instance_profile:
        detail += f"; {options.instance_profile} needs kms:Decrypt and kms:GenerateDataKey"
    return detail, found


def _buckets(*urls: str) -> list[str]:
    return [split_url(url)[0] for url in urls if url.startswith("s3://")]


def _disk_key(context: CheckContext) -> Iterator[_Key]:
    try:
        name = context.account.call("ec2", "GetEbsDefaultKmsKeyId")["KmsKeyId"]
    except AwsError:
        yield _Key(_DISKS)
    else:
        yield from _describe(context, _DISKS, name, context.resolved.region)


def _bucket_key(context: CheckContext, bucket: str) -> Iterator[_Key]:
    if bucket == context.resolved.bucket and not (
        context.resolved.bucket_exists or context.options.output
    ):
        return
    try:
        answer = context.account.call(
            "s3", "GetBucketEncryption", {"Bucket": bucket}, tolerate=_NO_DEFAULT_KEY
        )
        for rule in answer.get("ServerSideEncryptionConfiguration", {}).get("Rules", []):
            if name := rule.get("ApplyServerSideEncryptionByDefault", {}).get("KMSMasterKeyID"):
                yield from _describe(context, bucket, name, bucket_region(context, bucket))
    except Error:
        yield _Key(bucket)


def _describe(context: CheckContext, place: str, name: str, region: str) -> Iterator[_Key]:
    """Yields the key with that ARN, id or alias, unless AWS manages it and it needs no rights."""
    if "alias/aws/" in name:
        return
    arn = name if ":key/" in name else None  # a policy cannot name a key by its alias
    try:
        about = context.account.call("kms", "DescribeKey", {"KeyId": name}, region=region)
    except AwsError as error:
        missing = error.code == "NotFoundException"
        yield _Key(place, name, "missing") if missing and arn else _Key(place, arn)
        return
    if (key := about["KeyMetadata"])["KeyManager"] != "AWS":
        yield _Key(place, key["Arn"], key["KeyState"])


def _is_denied(context: CheckContext, arn: str) -> bool:
    """Tries a call that EBS will make. A denial proves nothing: a policy may allow only EC2's."""
    request = {"KeyId": arn, "NumberOfBytes": 64, "DryRun": True}
    try:
        context.account.call("kms", "GenerateDataKeyWithoutPlaintext", request)
    except AwsError as error:
        return error.code in DENIED
    return False
