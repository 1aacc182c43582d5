"""Listens for EC2's two-minute notice that it is taking a spot instance back."""

import os
import threading
import time
from contextlib import suppress
from http.client import HTTPException
from urllib.request import ProxyHandler, Request, build_opener

_POLL_SECONDS = 2


def watch_for_notice() -> threading.Event:
    """Polls the metadata service in a thread. It honours the same variables as boto3."""
    noticed = threading.Event()
    address = os.environ.get("AWS_EC2_METADATA_SERVICE_ENDPOINT")
    if not address and os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() != "true":
        address = "http://169.254.169.254"
    if address:
        threading.Thread(target=_poll, args=(address.rstrip("/"), noticed), daemon=True).start()
    return noticed


def _poll(address: str, noticed: threading.Event) -> None:
    direct = build_opener(ProxyHandler({}))
    lifetime = {"X-aws-ec2-metadata-token-ttl-seconds": "60"}
    while not noticed.is_set():
        with suppress(OSError, HTTPException):  # the answer is 404 until there is a notice
            asking = Request(f"{address}/latest/api/token", headers=lifetime, method="PUT")
            with direct.open(asking, timeout=2) as answer:
                token = {"X-aws-ec2-metadata-token": answer.read().decode()}
            asking = Request(f"{address}/latest/meta-data/spot/instance-action", headers=token)
            with direct.open(asking, timeout=2):
                noticed.set()
        time.sleep(_POLL_SECONDS)
