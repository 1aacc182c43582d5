"""A store under an S3 prefix, and the clients that all such stores share."""

import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from functools import cache
from pathlib import Path
from typing import IO, Any

from imagenet18.errors import UnreachableError, UsageError
from imagenet18.store.base import FileInfo, MissingError, Store

PACKAGES = ("boto3=boto3",)
_CHUNK_BYTES = 1 << 20
_ASSET_TAG = Path("/sys/class/dmi/id/board_asset_tag")  # on EC2, the instance's id
_METADATA_ON_EC2 = {"metadata_service_timeout": 3, "metadata_service_num_attempts": 2}
_LOOKUPS_ON_EC2 = 3  # whatever its settings, botocore does not ask again for a token that timed out
_RETRY_SECONDS = 5  # between searches that find nothing, which take 2 s outside EC2


def split_url(url: str) -> tuple[str, str]:
    """Returns the bucket, and the prefix with a closing slash unless it is empty."""
    bucket, _, prefix = url.removeprefix("s3://").partition("/")
    if not url.startswith("s3://") or not bucket:
        raise UsageError(f"{url!r} is not an S3 address", "write s3://BUCKET/PREFIX")
    return bucket, f"{prefix.strip('/')}/".lstrip("/")


def open_url(url: str, profile: str | None, region: str | None) -> "S3Store":
    with _translating("S3"):
        get_client(profile, region)  # now, so that a wrong profile is reported at once
    return S3Store(url, profile, region)


@dataclass(frozen=True)
class S3Store(Store):
    url: str
    profile: str | None
    region: str | None

    @property
    def client(self) -> Any:
        from botocore.exceptions import NoCredentialsError

        client = get_client(self.profile, self.region)
        if client is None:
            raise NoCredentialsError()
        return client

    def walk(self, deep: bool = True) -> Iterator[FileInfo]:
        for page in self._pages(**({} if deep else {"Delimiter": "/"})):
            yield from self._files(page)

    def folders(self) -> list[str]:
        found = (f for page in self._pages(Delimiter="/") for f in page.get("CommonPrefixes", []))
        return [folder["Prefix"].split("/")[-2] for folder in found]

    def find(self, name: str) -> list[FileInfo]:
        """Lists by prefix, since a role that may list only that is denied a missing key's read."""
        bucket, prefix = split_url(self.url)
        with self._calling(name):
            page = self.client.list_objects_v2(Bucket=bucket, Prefix=prefix + name, MaxKeys=1)
        return [file for file in self._files(page) if file.name == name]

    def read(self, name: str, offset: int = 0, limit: int | None = None) -> bytes:
        end = "" if limit is None else offset + limit - 1
        part = {"Range": f"bytes={offset}-{end}"} if offset or limit else {}
        try:
            with self._calling(name):
                return bytes(self.client.get_object(**self._at(name), **part)["Body"].read())
        except MissingError:
            return b""

    def write(self, name: str, content: bytes) -> None:
        with self._calling(name):
            self.client.put_object(**self._at(name), Body=content)

    def create(self, name: str, content: bytes) -> bool:
        """Writes a file unless it exists. Of two callers at once, only one gets True."""
        with self._calling(name):
            try:
                self.client.put_object(**self._at(name), Body=content, IfNoneMatch="*")
            except self.client.exceptions.ClientError as error:
                if error.response["ResponseMetadata"]["HTTPStatusCode"] not in (409, 412):
                    raise
                return self.read(name) == content  # our own write, if its reply was lost
        return True

    def upload(self, source: IO[bytes], name: str) -> None:
        with self._calling(name):
            self.client.upload_fileobj(source, **self._at(name), Config=_transfer())

    def copy(self, name: str, new_name: str) -> None:
        with self._calling(name):
            self.client.copy_object(CopySource=self._at(name), **self._at(new_name))

    def read_into(self, name: str, sink: IO[bytes], on_bytes: Callable[[int], None] | None) -> None:
        from s3transfer import exceptions

        replaced = getattr(exceptions, "S3DownloadFailedError", ())  # a node's may be too old
        with self._calling(name):
            try:
                self.client.download_fileobj(
                    **self._at(name), Fileobj=sink, Callback=on_bytes, Config=_transfer()
                )
            except replaced:
                self._read_in_one_request(name, sink, on_bytes)

    def age(self, name: str) -> float | None:
        """Returns the seconds since a file was written, by S3's own clock."""
        try:
            with self._calling(name):
                head = self.client.head_object(**self._at(name))
        except MissingError:
            return None
        now = parsedate_to_datetime(head["ResponseMetadata"]["HTTPHeaders"]["date"])
        return float((now - head["LastModified"]).total_seconds())

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            with self._calling(name):
                self.client.delete_object(**self._at(name))

    def _read_in_one_request(
        self, name: str, sink: IO[bytes], on_bytes: Callable[[int], None] | None
    ) -> None:
        """Starts a download again. One request gets one version, however often it is replaced."""
        sink.seek(0)
        sink.truncate()
        for chunk in self.client.get_object(**self._at(name))["Body"].iter_chunks(_CHUNK_BYTES):
            sink.write(chunk)
            if on_bytes:
                on_bytes(len(chunk))

    def _at(self, name: str) -> dict[str, str]:
        bucket, prefix = split_url(self.url)
        # A key must be UTF-8, and a file's name need not be.
        return {"Bucket": bucket, "Key": (prefix + name).encode(errors="backslashreplace").decode()}

    def _files(self, page: dict[str, Any]) -> Iterator[FileInfo]:
        for found in page.get("Contents", []):
            if not found["Key"].endswith("/"):
                name = found["Key"].removeprefix(split_url(self.url)[1])
                yield FileInfo(
                    name, found["Size"], found["LastModified"].timestamp(), found["ETag"]
                )

    def _pages(self, **options: str) -> Iterator[dict[str, Any]]:
        bucket, prefix = split_url(self.url)
        with self._calling(""):
            listing = self.client.get_paginator("list_objects_v2")
            yield from listing.paginate(Bucket=bucket, Prefix=prefix, **options)

    def _calling(self, name: str) -> AbstractContextManager[None]:
        return _translating(f"{self.url.rstrip('/')}/{name}")


@contextmanager
def _translating(place: str) -> Iterator[None]:
    from boto3.exceptions import Boto3Error
    from botocore.exceptions import BotoCoreError, ClientError
    from botocore.parsers import ResponseParserError

    try:
        yield
    except ClientError as error:
        code = error.response.get("Error", {}).get("Code")
        if code in ("NoSuchKey", "NoSuchBucket", "404", "InvalidRange"):
            raise MissingError(f"{place} does not exist") from error
        raise UnreachableError(f"{place}: {error}") from error
    except (BotoCoreError, Boto3Error, ResponseParserError) as error:
        raise UnreachableError(f"{place}: {error}") from error
    except Exception as error:
        # s3transfer's errors have no common base, and differ between its versions.
        if type(error).__module__ != "s3transfer.exceptions":
            raise
        raise UnreachableError(f"{place}: {getattr(error, 'last_exception', error)}") from error


def _transfer() -> Any:
    from boto3.s3.transfer import TransferConfig

    config = TransferConfig(multipart_threshold=32 << 20, multipart_chunksize=16 << 20)
    # On large instances boto3 would use the CRT client, whose threads do not survive the agent's
    # fork. A node's boto3 may be too old to take this as an argument.
    config.preferred_transfer_client = "classic"
    return config


def get_client(profile: str | None, region: str | None) -> Any | None:
    """Returns None while there are no credentials."""
    return _shared(profile, region, os.getpid()).get()


class _SharedClient:
    def __init__(self, profile: str | None, region: str | None) -> None:
        self._profile, self._region = profile, region
        self._client: Any | None = None
        self._retry_at = float("-inf")
        self._lock = threading.Lock()

    def get(self) -> Any | None:
        with self._lock:
            if self._client is None and time.monotonic() >= self._retry_at:
                self._client = _make_client(self._profile, self._region)
                self._retry_at = time.monotonic() + _RETRY_SECONDS
            return self._client


@cache
def _shared(profile: str | None, region: str | None, process: int) -> _SharedClient:
    """Returns this process's own, since a fork must not share its parent's connections."""
    return _SharedClient(profile, region)


def _make_client(profile: str | None, region: str | None) -> Any | None:
    import boto3
    import botocore.session
    from botocore.config import Config

    core = botocore.session.get_session()
    session = boto3.Session(botocore_session=core, profile_name=profile)
    if on_ec2 := _is_ec2():
        for name, least in _METADATA_ON_EC2.items():
            core.set_config_variable(name, max(least, core.get_config_variable(name)))
    config = Config(
        connect_timeout=10,
        read_timeout=30,
        retries={"mode": "standard", "total_max_attempts": 3},
        max_pool_connections=128,
    )
    for lookup in range(_LOOKUPS_ON_EC2 if on_ec2 else 1):
        time.sleep(lookup / 2)  # the service throttles
        if session.get_credentials():
            return session.client("s3", region_name=region, config=config)
    return None


def _is_ec2() -> bool:
    try:
        return _ASSET_TAG.read_bytes().startswith(b"i-")
    except OSError:
        return False
