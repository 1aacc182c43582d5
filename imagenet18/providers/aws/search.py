"""Finds the caller's runs from tags and S3 alone, in every region, as from another computer."""

from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

from imagenet18.errors import Error
from imagenet18.formats import record as record_format
from imagenet18.formats.record import Attempt, Record
from imagenet18.parallel import in_parallel
from imagenet18.plan.options import Options
from imagenet18.providers.aws import site as names
from imagenet18.providers.aws.account import Account, tags_of
from imagenet18.providers.aws.requests import runs_url
from imagenet18.store.s3 import MissingError

_UNFINISHED = ["pending", "running", "shutting-down", "stopping", "stopped"]


def find_runs(options: Options, known: set[str]) -> tuple[list[Record], set[str], list[Error]]:
    """Records of the runs not `known`; the ids of all that still hold something; what failed."""
    account = Account(options.profile, options.region)
    owner, problems = account.owner, []
    regions = [options.region] if options.region else _enabled_regions(account)

    def search(region: str) -> tuple[list[Record], set[str]]:
        try:
            tagged = _tagged(account, region, owner)
            places = {id: tags_of(found[0])[names.OUTPUT_TAG] for id, found in tagged.items()}
            for output in _outputs(account, options, region):
                with suppress(MissingError):
                    url = runs_url(output, owner)
                    places |= {id: f"{url}/{id}" for id in account.store(url, region).folders()}
        except Error as error:
            problems.append(Error(f"{region} could not be searched: {error.problem}"))
            return [], set()
        new = {run_id: url for run_id, url in places.items() if run_id not in known}
        records = [_record(account, region, url, tagged.get(id, [])) for id, url in new.items()]
        return [record for record in records if record], set(tagged)

    found = in_parallel(search, regions)
    records = {record.id: record for records, _ in found for record in records}
    return list(records.values()), {run_id for _, ids in found for run_id in ids}, problems


def _enabled_regions(account: Account) -> list[str]:
    return [region["RegionName"] for region in account.describe("DescribeRegions", "Regions", {})]


def _outputs(account: Account, options: Options, region: str) -> list[str]:
    if options.output:
        return [options.output] if region == account.region else []
    # Anyone could make a bucket of that name, and a record says what a resume will run.
    bucket = account.default_bucket(region)
    mine = {"Bucket": bucket, "ExpectedBucketOwner": account.identity["Account"]}
    exists = account.call("s3", "HeadBucket", mine, region=region, tolerate=["404", "403"])
    return [f"s3://{bucket}"] if exists else []


def _tagged(account: Account, region: str, owner: str) -> dict[str, list[dict[str, Any]]]:
    mine = {f"tag:{names.OWNER_TAG}": owner}
    resources = [
        *account.instances(mine | {"instance-state-name": _UNFINISHED}, region),
        *account.describe("DescribeSecurityGroups", "SecurityGroups", mine, region=region),
        *account.describe("DescribePlacementGroups", "PlacementGroups", mine, region=region),
    ]
    by_run: dict[str, list[dict[str, Any]]] = {}
    for resource in resources:
        tags = tags_of(resource)
        if tags[names.OWNER_TAG] == owner and {names.ID_TAG, names.OUTPUT_TAG} <= tags.keys():
            by_run.setdefault(tags[names.ID_TAG], []).append(resource)
    return by_run


def _record(account: Account, region: str, url: str, tagged: list[dict[str, Any]]) -> Record | None:
    """With no record in S3, the tags still say enough to list a fleet and to end it."""
    with suppress(Error):
        if raw := account.store(url, region).read(record_format.FILE):
            return replace(Record.decode(raw, url), fetched=False)
    if not tagged:
        return None
    tags = tags_of(tagged[0])
    instances = [resource for resource in tagged if "InstanceId" in resource]
    began = min((instance["LaunchTime"].timestamp() for instance in instances), default=0)
    why = "its record is missing from S3, so only `down` can act on it"
    return Record(
        run=tags.get(names.RUN_TAG, tags[names.ID_TAG]),
        id=tags[names.ID_TAG],
        provider="aws",
        created=began,
        state="lost",
        machines=len(instances),
        gpus_per_machine=0,
        data="",
        epochs=0,
        options=asdict(Options(region=region)),
        schedule={},
        trainer_flags=[],
        attempts=[Attempt(began, len(instances), ended=began, error=why, lasting=True)],
        cloud={"region": region, "output": url},
    )
