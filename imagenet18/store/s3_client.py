"""Makes each process's S3 client, once there are credentials for it.

botocore looks for credentials only when a client is made, and a client that found none fails for
good. On EC2, one missed reply from the metadata service is enough for that.
"""

import os
import threading
import time
from functools import cache
from pathlib import Path
from typing import Any

_ASSET_TAG = Path("/sys/class/dmi/id/board_asset_tag")  # on EC2, the instance's id
_METADATA_ON_EC2 = {"metadata_service_timeout": 3, "metadata_service_num_attempts": 2}
_LOOKUPS_ON_EC2 = 3  # whatever its settings, botocore does not ask again for a token that timed out
_RETRY_SECONDS = 5  # between searches that find nothing, which take 2 s outside EC2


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
