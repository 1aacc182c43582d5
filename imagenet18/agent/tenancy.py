"""An agent's duties on a rented node: save the results, and stay no longer than is useful.

The node lives until the time in its lease file; see setup_scripts/guard.sh. A live agent keeps
moving that time on, so a node whose agent dies ends too.
"""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from imagenet18.agent import spot
from imagenet18.agent.publisher import Publisher
from imagenet18.errors import Error
from imagenet18.formats.job import Job, Rental, Report
from imagenet18.store.s3 import S3Store, s3_client

LEASE_SECONDS = 300
GRACE_SECONDS = 900  # for results that S3 will not take
LINGER_SECONDS = 20  # for a following command to claim the node for a restart
_DEADLINE_MARGIN_SECONDS = 300
_SAVE_TRIES = 2  # before the launcher is told to come and get the results itself


def vault(rental: Rental) -> S3Store:
    return S3Store(s3_client(region=rental.region), rental.output)


def set_lease(rental: Rental, seconds: float) -> None:
    # In place and at one length, so that it needs no free space and is never seen empty.
    with suppress(OSError), Path(rental.lease_file).open("r+b") as file:
        file.write(b"%d\n" % (time.time() + seconds))


class Tenancy:
    def __init__(self, job: Job, rental: Rental) -> None:
        self._job = job
        self._rental = rental
        self._publisher = Publisher(job, vault(rental))
        self._publisher.start()
        self._notice = spot.watch_for_notice() if rental.spot else threading.Event()
        margin = min(_DEADLINE_MARGIN_SECONDS, (rental.deadline - time.time()) / 3)
        self._last_call = rental.deadline - margin

    @property
    def stop_requested(self) -> bool:
        return self._publisher.stop_requested

    @property
    def reclaimed(self) -> bool:
        return self._notice.is_set()

    @property
    def out_of_time(self) -> bool:
        return time.time() >= self._last_call

    def renew(self) -> None:
        set_lease(self._rental, LEASE_SECONDS)

    def leave(self, outcome: Report, report: Callable[[Report], None], requested: bool) -> None:
        """The outcome is published last, so whoever reads it there can release the machines."""
        set_lease(self._rental, GRACE_SECONDS)
        tries = 0
        give_up = time.monotonic() + GRACE_SECONDS
        while time.monotonic() < give_up:
            try:
                self._save(report, heartbeat=tries < _SAVE_TRIES)
                report(outcome)
                self._publisher.send_state()
            except (Error, OSError) as error:
                tries += 1
                if tries >= _SAVE_TRIES:
                    report(replace(outcome, unsaved=True, note=f"S3 refused the results: {error}"))
                time.sleep(min(tries, 15))
                continue
            self._publisher.close()
            restartable = outcome.state == "failed" and self._job.followed
            keep = 0 if requested else self._rental.keep_seconds
            set_lease(self._rental, max(keep, LINGER_SECONDS * restartable))
            return

    def _save(self, report: Callable[[Report], None], heartbeat: bool) -> None:
        saved = threading.Event()

        def beat() -> None:
            while heartbeat and not saved.wait(1):
                report(Report("saving", time.time()))

        beating = threading.Thread(target=beat)
        beating.start()
        try:
            self._publisher.save()
        finally:
            saved.set()
            beating.join()
