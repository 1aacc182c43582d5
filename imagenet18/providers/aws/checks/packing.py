"""Checks SOURCE, DEST and the disk of `data prepare --on-aws`."""

from dataclasses import replace

from imagenet18.errors import Error
from imagenet18.formats import pack
from imagenet18.providers.aws import requests
from imagenet18.providers.aws.account import DENIED, AwsError
from imagenet18.providers.aws.checks.context import CheckContext, CheckWarning, Found
from imagenet18.providers.aws.checks.storage import CROSS_REGION_USD_PER_GB, bucket_region
from imagenet18.providers.aws.node_role import source_folder
from imagenet18.store.s3 import split_url

# Beyond a download of known size: for the shards being made, or a download of unknown size.
_SPARE_GB, _LEAST_SPARE_GB = 200, 3


def check_source(context: CheckContext) -> Found:
    if not context.options.node_reads:
        return "a URL", {}
    (source,) = context.options.node_reads
    try:
        region = bucket_region(context, split_url(source)[0])
    except Error as error:
        if isinstance(cause := error.__cause__, AwsError) and cause.code in DENIED:
            # The printed policy names one bucket of data, and it is the node that reads this one.
            raise CheckWarning(f"{source} was not checked, since you may not list it") from error
        raise
    store = context.account.store(folder := source_folder(source), region)
    if not (any(store.walk()) if folder == source else store.has(source.rpartition("/")[2])):
        raise Error(f"there is no {source}", "give a prefix that holds files, or an archive")
    _warn_if_elsewhere(context, source, region)
    return source, {}


def check_destination(context: CheckContext) -> Found:
    (destination,) = context.options.node_writes
    if (writers := context.plan.fleet.world) > 1:  # as a resume may ask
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
