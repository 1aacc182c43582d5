"""What an agent does for a rented machine: it renews its lease, and listens for a spot notice.

The machine powers off at the time in the lease's file: see setup_scripts/guard.sh. A live agent
keeps moving that time on, so a machine whose agent dies ends too.
"""

import os
import threading
import time
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

from imagenet18.formats.job import Job

_POLL_SECONDS = 2


def extend_lease(job: Job, seconds: float) -> None:
    """Has the lease, if there is one, end `seconds` from now."""
    if job.rental:
        # In place and at one length, so that it needs no free space and is never seen empty.
        with suppress(OSError), Path(job.rental.lease_file).open("r+b") as file:
            file.write(b"%d\n" % (time.time() + seconds))


def watch_for_spot_notice(job: Job) -> threading.Event:
    """Polls the metadata service in a thread. It honours the same variables as boto3."""
    noticed = threading.Event()
    address = os.environ.get("AWS_EC2_METADATA_SERVICE_ENDPOINT")
    if not address and os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() != "true":
        address = "http://169.254.169.254"
    if address and job.rental and job.rental.spot:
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
