"""Makes the bucket that an account's runs share in a region."""

from imagenet18.providers.aws.account import Account
from imagenet18.providers.aws.config import COMPILED_PREFIX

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
