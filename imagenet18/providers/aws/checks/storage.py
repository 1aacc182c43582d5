"""Can the nodes read the data, and is there a place for the results?"""

from imagenet18.errors import Error
from imagenet18.formats import pack
from imagenet18.providers.aws import requests
from imagenet18.providers.aws.account import DENIED, AwsError
from imagenet18.providers.aws.checks.case import Case, Doubt
from imagenet18.providers.aws.site import NODE_ROLE
from imagenet18.store.s3 import S3Store, split_url

_CROSS_REGION_USD_PER_GB = 0.02


def check_data(case: Case) -> str:
    source = case.plan.fleet.data_source
    site = case.site
    if not source or not source.startswith("s3://"):
        return source or case.plan.fleet.data
    region = _bucket_region(case, split_url(source)[0])
    store = case.account.store(source, region)
    if manifest := pack.Manifest.decode(store.read(pack.FILE), source):
        first, later = manifest.delivery_order(case.plan.schedule.variants)
        site.data_gb = manifest.size(first + later) / 1e9
        site.first_phase_gb = manifest.size(first) / 1e9
        site.train_images = manifest.counts["train"]
    elif _has_class_folders(store):
        variants = {"", *case.plan.schedule.variants}
        copies = [case.account.store(source.rstrip("/") + variant, region) for variant in variants]
        site.data_gb = sum(size for copy in copies for _, size in copy.walk()) / 1e9
    else:
        raise Error(
            f"{source} holds neither a whole pack nor train/ and val/ folders",
            f"imagenet18 data prepare SOURCE {source}",
        )
    room = site.instance.store_gb or requests.disk_gb(case.plan.options, site) - site.image_gb
    if site.data_gb > 0.95 * room:
        raise Error(
            f"{site.data_gb:,.0f} GB of data will not fit in a node's {room:,} GB",
            "give a larger type or --disk-gb, or shrink the pack with --max-side",
        )
    if region != site.region:
        usd = site.data_gb * case.order.machines * _CROSS_REGION_USD_PER_GB
        verdict = Error if usd >= 1 else Doubt
        raise verdict(
            f"{source} is in {region}; copying it to the fleet would cost about ${usd:,.2f}",
            f"give --region {region}, or copy it once to a bucket in {site.region}",
        )
    return f"{source}, {site.data_gb:,.1f} GB"


def check_bucket(case: Case) -> str:
    site = case.site
    output = case.plan.options.output
    if output:
        _bucket_region(case, split_url(output)[0])
        return output
    # Anyone could have taken the name, so its owner is checked before anything is put there.
    mine = {"Bucket": site.bucket, "ExpectedBucketOwner": case.account.identity["Account"]}
    try:
        site.bucket_exists = bool(case.account.call("s3", "HeadBucket", mine, tolerate=["404"]))
    except AwsError as error:
        fix = "give --output s3://BUCKET, or grant what `doctor --iam-policy` prints"
        raise Error(f"{site.bucket} is not yours to use ({error.code})", fix) from error
    return site.bucket if site.bucket_exists else f"{site.bucket} will be created"


def check_instance_profile(case: Case) -> str:
    own = case.plan.options.instance_profile
    name = (own or NODE_ROLE).rpartition("/")[2]
    try:
        case.account.call("iam", "GetInstanceProfile", {"InstanceProfileName": name})
    except AwsError as error:
        if error.code == "NoSuchEntity" and not own:
            return f"{name} will be created"
        if error.code in DENIED and own:
            raise Doubt(f"{name} could not be looked at") from error
        fix = "give --instance-profile, with one that can use the results and the data"
        raise Error(error.problem, fix) from error
    return name


def _has_class_folders(store: S3Store) -> bool:
    folders = {name.lower() for name in store.folders()}
    return "train" in folders and bool(folders & {"val", "validation"})


def _bucket_region(case: Case, bucket: str) -> str:
    try:
        head = case.account.call("s3", "HeadBucket", {"Bucket": bucket})
    except AwsError as error:
        state = "does not exist" if error.code == "404" else f"cannot be read ({error.code})"
        raise Error(f"the bucket {bucket} {state}", error.fix or "check its name") from error
    return str(head.get("BucketRegion", case.site.region))
