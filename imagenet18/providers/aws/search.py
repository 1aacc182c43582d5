"""Finds the caller's runs from tags and S3 alone, in every region, as from another computer."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, TypeVar

from imagenet18.debug import ignoring
from imagenet18.errors import Error
from imagenet18.formats import record as record_format
from imagenet18.formats.record import RunRecord
from imagenet18.parallel import in_parallel
from imagenet18.providers.aws.account import NO_CREDENTIALS, Account, AwsError, tags_of
from imagenet18.providers.aws.config import ID_TAG, OUTPUT_TAG, OWNER_TAG, RUN_TAG, AwsOptions
from imagenet18.providers.aws.requests import runs_url
from imagenet18.providers.base import NotSearchedError, Search
from imagenet18.store.base import MissingError

T = TypeVar("T")
_UNFINISHED = {"instance-state-name": ["pending", "running", "stopping", "stopped"]}


def find_runs(options: AwsOptions, known: set[str]) -> Search:
    """Searches as much as it can. No failed look-up hides what another one finds."""
    found = Search([], set(), [])
    asked = options.profile or options.region or options.output
    try:
        account = Account(options.profile, options.region)
        mine = {f"tag:{OWNER_TAG}": account.owner}
    except AwsError as error:
        if error.code == NO_CREDENTIALS and not asked:
            found.problems.append(
                NotSearchedError("AWS was not searched: there are no credentials")
            )
        else:
            found.problems.append(Error(f"AWS could not be searched: {error.problem}", error.fix))
        return found

    def look(place: str, lookup: Callable[[], Iterable[T]]) -> list[T]:
        try:
            return list(lookup())
        except Error as error:
            found.problems.append(Error(f"{place} could not be searched: {error.problem}"))
            return []

    def search(region: str) -> None:
        def groups(kind: str) -> list[dict[str, Any]]:
            return look(region, lambda: account.describe(f"Describe{kind}", kind, mine, region))

        instances = look(region, lambda: account.instances(mine | _UNFINISHED, region))
        tagged: dict[str, list[dict[str, Any]]] = {}
        for resource in (*instances, *groups("SecurityGroups"), *groups("PlacementGroups")):
            tags = tags_of(resource)
            if tags.get(OWNER_TAG) == account.owner and {ID_TAG, OUTPUT_TAG} <= tags.keys():
                tagged.setdefault(tags[ID_TAG], []).append(resource)
        urls = {run_id: tags_of(resources[0])[OUTPUT_TAG] for run_id, resources in tagged.items()}
        urls |= dict(look(region, lambda: _stored_runs(account, options, region)))
        found.holding.update(tagged)
        for run_id in urls.keys() - known:
            if record := _record(account, region, urls[run_id], tagged.get(run_id, [])):
                ours = {"profile": options.profile}
                found.records.append(replace(record, options=record.options | ours))

    regions = [options.region] if options.region else look("other regions", account.enabled_regions)
    in_parallel(search, regions or [account.region])
    return found._replace(records=list({record.id: record for record in found.records}.values()))


def _stored_runs(account: Account, options: AwsOptions, region: str) -> list[tuple[str, str]]:
    """Lists the id and the URL of each run whose results are in a region's bucket."""
    root = options.output or f"s3://{account.default_bucket(region)}"
    if options.output:
        is_ours = region == account.region
    else:  # anyone could make a bucket of that name, and a record says what a resume will run
        mine = {"Bucket": root[5:], "ExpectedBucketOwner": account.identity["Account"]}
        is_ours = bool(
            account.call("s3", "HeadBucket", mine, region=region, tolerate=["404", "403"])
        )
    url = runs_url(root, account.owner)
    with ignoring(MissingError):
        return (
            [(id, f"{url}/{id}") for id in account.store(url, region).folders()] if is_ours else []
        )
    return []


def _record(account: Account, region: str, url: str, tagged: list[Any]) -> RunRecord | None:
    """Reads a run's record. Without one in S3, the tags say enough to list a fleet and end it."""
    with ignoring(Error):
        if raw := account.store(url, region).read(record_format.FILE):
            return replace(RunRecord.decode(raw, url), fetched=False)
    if not tagged:
        return None
    tags = tags_of(tagged[0])
    launched = [each["LaunchTime"].timestamp() for each in tagged if "InstanceId" in each]
    why = "its record is missing from S3, so only `down` can act on it"
    blank = RunRecord.blank(tags.get(RUN_TAG, tags[ID_TAG]), "aws", min(launched, default=0), why)
    options, handle = {"region": region}, {"region": region, "output": url}
    return replace(blank, id=tags[ID_TAG], machines=len(launched), options=options, handle=handle)
