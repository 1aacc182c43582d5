"""Checks the buckets, the data, the KMS keys and a pack's destination."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from imagenet18.errors import Error
from imagenet18.formats import pack
from imagenet18.plan.fleet import DataSize
from imagenet18.providers.aws import requests
from imagenet18.providers.aws.account import DENIED, AwsError
from imagenet18.providers.aws.checks.context import CheckContext, CheckWarning, Found
from imagenet18.providers.aws.config import NODE_ROLE
from imagenet18.providers.aws.iam import source_folder
from imagenet18.store import list_data
from imagenet18.store.s3 import S3Store, split_url

CROSS_REGION_USD_PER_GB = 0.02
_DISKS = "new disks"
_NO_DEFAULT_KEY = ("NoSuchBucket", "ServerSideEncryptionConfigurationNotFoundError")
_GRANT = "grant what `imagenet18 doctor --iam-policy` prints"
# Beyond a download of known size: for the shards being made, or a download of unknown size.
_SPARE_GB, _LEAST_SPARE_GB = 200, 3


def check_data(context: CheckContext) -> Found:
    data, resolved = context.plan.workload.data, context.resolved
    if not (data and (source := data.source) and source.startswith("s3://")):
        return (data.source or data.path) if data else "none", {}
    region = bucket_region(context, split_url(source)[0])
    store, found = context.account.store(source, region), dict[str, Any]()
    if data.variants and (manifest := pack.Manifest.decode(store.read(pack.FILE), source)):
        first, later = manifest.transfer_order(data.variants)
        gb = manifest.size(first + later) / 1e9
        found = {
            "first_phase_gb": manifest.size(first) / 1e9,
            "data_size": DataSize.of_pack(manifest),
        }
    elif data.variants and not _has_class_folders(store):
        problem = f"{source} holds neither a whole pack nor train/ and val/ folders"
        raise Error(problem, f"imagenet18 data prepare SOURCE {source}")
    elif files := list(list_data(source, data.variants, context.options.profile, region)):
        gb = sum(file.size for _, file, _ in files) / 1e9
        images = sum(path.lower().startswith("/train/") for _, _, path in files)
        found = {"data_size": DataSize(images)} if images and data.variants else {}
    else:
        raise Error(f"{source} holds no files", "check --data")
    disk_gb = requests.disk_gb(context.options, replace(resolved, data_gb=gb))
    if gb > 0.95 * (room := resolved.instance.store_gb or disk_gb - resolved.image_gb):
        raise Error(
            f"{gb:,.0f} GB of data will not fit in a node's {room:,} GB",
            "give a larger type or --disk-gb, or shrink the pack with --max-side",
        )
    if region != resolved.region:
        usd = gb * context.request.machines * CROSS_REGION_USD_PER_GB
        problem = f"{source} is in {region}; copying it to the fleet would cost about ${usd:,.2f}"
        fix = f"give --region {region}, or copy it once to a bucket in {resolved.region}"
        raise Error(problem, fix) if usd >= 1 else CheckWarning(problem, fix, data_gb=gb, **found)
    return f"{source}, {gb:,.1f} GB", found | {"data_gb": gb}


def check_bucket(context: CheckContext) -> Found:
    resolved = context.resolved
    output = context.options.output
    if output:
        bucket_region(context, split_url(output)[0])
        return output, {}
    # Anyone could have taken the name, so its owner is checked before anything is put there.
    mine = {"Bucket": resolved.bucket, "ExpectedBucketOwner": context.account.identity["Account"]}
    try:
        exists = bool(context.account.call("s3", "HeadBucket", mine, tolerate=["404"]))
    except AwsError as error:
        fix = "give --output s3://BUCKET, or grant what `doctor --iam-policy` prints"
        raise Error(f"{resolved.bucket} is not yours to use ({error.code})", fix) from error
    return resolved.bucket + ("" if exists else " will be created"), {"bucket_exists": exists}


def check_instance_profile(context: CheckContext) -> Found:
    own = context.options.instance_profile
    name = (own or NODE_ROLE).rpartition("/")[2]
    try:
        context.account.call("iam", "GetInstanceProfile", {"InstanceProfileName": name})
    except AwsError as error:
        if error.code == "NoSuchEntity" and not own:
            return f"{name} will be created", {}
        if error.code in DENIED and own:
            raise CheckWarning(f"{name} could not be looked at") from error
        fix = "give --instance-profile, with one that can use the results and the data"
        raise Error(error.problem, fix) from error
    return name, {}


def _has_class_folders(store: S3Store) -> bool:
    folders = {name.lower() for name in store.folders()}
    return "train" in folders and bool(folders & {"val", "validation"})


def bucket_region(context: CheckContext, bucket: str) -> str:
    try:
        head = context.account.call("s3", "HeadBucket", {"Bucket": bucket})
    except AwsError as error:
        state = "does not exist" if error.code == "404" else f"cannot be read ({error.code})"
        raise Error(f"the bucket {bucket} {state}", error.fix or "check its name") from error
    return str(head.get("BucketRegion", context.resolved.region))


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
    key = about["KeyMetadata"]
    if key["KeyManager"] != "AWS":
        yield _Key(place, key["Arn"], key["KeyState"])


def _is_denied(context: CheckContext, arn: str) -> bool:
    """Tries a call that EBS will make. A denial proves nothing: a policy may allow only EC2's."""
    request = {"KeyId": arn, "NumberOfBytes": 64, "DryRun": True}
    try:
        context.account.call("kms", "GenerateDataKeyWithoutPlaintext", request)
    except AwsError as error:
        return error.code in DENIED
    return False


def check_source(context: CheckContext) -> Found:
    if not context.options.node_reads:
        return "a URL", {}
    (source,) = context.options.node_reads
    try:
        region = bucket_region(context, split_url(source)[0])
    except Error as error:
        cause = error.__cause__
        if isinstance(cause, AwsError) and cause.code in DENIED:
            # The printed policy names one bucket of data, and it is the node that reads this one.
            raise CheckWarning(f"{source} was not checked, since you may not list it") from error
        raise
    folder = source_folder(source)
    store = context.account.store(folder, region)
    if not (any(store.walk()) if folder == source else store.has(source.rpartition("/")[2])):
        raise Error(f"there is no {source}", "give a prefix that holds files, or an archive")
    _warn_if_elsewhere(context, source, region)
    return source, {}


def check_destination(context: CheckContext) -> Found:
    (destination,) = context.options.node_writes
    writers = context.plan.fleet.world
    if writers > 1:  # as a resume may ask
        raise Error(
            f"{writers} processes would each write {destination}",
            "give --machines 1 and --gpus-per-machine 1",
        )
    region = bucket_region(context, split_url(destination)[0])
    store = context.account.store(destination, region)
    is_a_pack = store.has(pack.FILE) or store.has(pack.UNFINISHED)
    if not is_a_pack and any(file.name[0] != "." for file in store.walk()):
        raise Error(f"{destination} holds other files", "give an empty DEST, or empty this one")
    _warn_if_elsewhere(context, destination, region)
    return destination, {}


def check_disk(context: CheckContext) -> Found:
    download_gb = context.options.download_gb
    resolved = replace(context.resolved, data_gb=download_gb + _SPARE_GB)
    on_root = requests.disk_gb(context.options, resolved) - resolved.image_gb
    room, needed = resolved.instance.store_gb or on_root, download_gb + _LEAST_SPARE_GB
    if needed > 0.95 * room:
        raise Error(
            f"at least {needed:,.0f} GB are needed, and the machine would have {room:,} GB free",
            "give an --instance-type with a larger instance store, or with none"
            if resolved.instance.store_gb
            else "raise --disk-gb, or leave it out",
        )
    return f"{room:,} GB free", {"data_gb": resolved.data_gb}


def _warn_if_elsewhere(context: CheckContext, url: str, region: str) -> None:
    if region != context.resolved.region:
        raise CheckWarning(
            f"{url} is in {region} and the machine in {context.resolved.region}, so each GB "
            f"between them costs about ${CROSS_REGION_USD_PER_GB}, outside the limit"
        )
