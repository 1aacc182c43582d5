"""Checks that the nodes can read the data, and that there is a place for the results."""

from dataclasses import replace
from typing import Any

from imagenet18.errors import Error
from imagenet18.formats import pack
from imagenet18.plan.fleet import DataSize
from imagenet18.providers.aws import requests
from imagenet18.providers.aws.account import DENIED, AwsError
from imagenet18.providers.aws.checks.context import CheckContext, CheckWarning, Found
from imagenet18.providers.aws.config import NODE_ROLE
from imagenet18.store import list_data
from imagenet18.store.s3 import S3Store, split_url

CROSS_REGION_USD_PER_GB = 0.02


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
