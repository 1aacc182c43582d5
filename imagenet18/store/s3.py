"""A store under an S3 prefix."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import IO, Any

from imagenet18.errors import Error, UnreachableError, UsageError
from imagenet18.formats.files import replacing


class MissingError(Error):
    pass


def split_url(url: str) -> tuple[str, str]:
    """The bucket, and the prefix with its closing slash unless it is empty."""
    bucket, _, prefix = url.removeprefix("s3://").partition("/")
    if not url.startswith("s3://") or not bucket:
        raise UsageError(f"{url!r} is not an S3 address", "write s3://BUCKET/PREFIX")
    return bucket, f"{prefix.strip('/')}/".lstrip("/")


def s3_client(session: Any = None, region: str | None = None) -> Any:
    import boto3
    from botocore.config import Config

    config = Config(
        connect_timeout=10,
        read_timeout=30,
        retries={"mode": "standard", "total_max_attempts": 3},
        max_pool_connections=128,
    )
    return (session or boto3.Session()).client("s3", region_name=region, config=config)


@dataclass(frozen=True)
class S3Store:
    client: Any
    url: str

    def sizes(self) -> dict[str, int]:
        return {name: size for name, size in self.walk(deep=False) if name[0] != "."}

    def walk(self, deep: bool = True) -> Iterator[tuple[str, int]]:
        """Each file's name and size; with `deep`, those in folders too."""
        for page in self._pages(**({} if deep else {"Delimiter": "/"})):
            for found in page.get("Contents", []):
                if not found["Key"].endswith("/"):
                    yield found["Key"].removeprefix(split_url(self.url)[1]), found["Size"]

    def folders(self) -> list[str]:
        found = (f for page in self._pages(Delimiter="/") for f in page.get("CommonPrefixes", []))
        return [folder["Prefix"].split("/")[-2] for folder in found]

    def has(self, name: str) -> bool:
        """By listing. To a role that can list only a prefix, a missing key may read as denied."""
        bucket, prefix = split_url(self.url)
        with self._calling(name):
            found = self.client.list_objects_v2(Bucket=bucket, Prefix=prefix + name, MaxKeys=1)
        return any(each["Key"] == prefix + name for each in found.get("Contents", []))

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
        """Whether `name` holds our content. Of two callers at once, only one gets True."""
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

    def download(
        self, name: str, destination: Path, on_bytes: Callable[[int], None] | None = None
    ) -> None:
        with replacing(destination) as draft, draft.open("wb") as file, self._calling(name):
            self.client.download_fileobj(
                **self._at(name), Fileobj=file, Callback=on_bytes, Config=_transfer()
            )

    def age(self, name: str) -> float | None:
        """Seconds since it was written, by S3's clock and not this computer's."""
        try:
            with self._calling(name):
                head = self.client.head_object(**self._at(name))
        except MissingError:
            return None
        now = parsedate_to_datetime(head["ResponseMetadata"]["HTTPHeaders"]["date"])
        return float((now - head["LastModified"]).total_seconds())

    def remove(self, names: list[str]) -> None:
        for name in names:
            with self._calling(name):
                self.client.delete_object(**self._at(name))

    def _at(self, name: str) -> dict[str, str]:
        bucket, prefix = split_url(self.url)
        return {"Bucket": bucket, "Key": prefix + name}

    def _pages(self, **options: str) -> Iterator[dict[str, Any]]:
        bucket, prefix = split_url(self.url)
        with self._calling(""):
            listing = self.client.get_paginator("list_objects_v2")
            yield from listing.paginate(Bucket=bucket, Prefix=prefix, **options)

    @contextmanager
    def _calling(self, name: str) -> Iterator[None]:
        from boto3.exceptions import Boto3Error
        from botocore.exceptions import BotoCoreError, ClientError

        place = f"{self.url.rstrip('/')}/{name}"
        try:
            yield
        except ClientError as error:
            code = error.response.get("Error", {}).get("Code")
            if code in ("NoSuchKey", "NoSuchBucket", "404", "InvalidRange"):
                raise MissingError(f"{place} does not exist") from error
            raise UnreachableError(f"{place}: {error}") from error
        except (BotoCoreError, Boto3Error) as error:
            raise UnreachableError(f"{place}: {error}") from error


def _transfer() -> Any:
    from boto3.s3.transfer import TransferConfig

    return TransferConfig(multipart_threshold=32 << 20, multipart_chunksize=16 << 20)
