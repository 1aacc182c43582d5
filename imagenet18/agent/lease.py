"""A rented node's lease: it powers off at the time in a file. See setup_scripts/guard.sh.

A live agent keeps moving that time on, so a node whose agent dies ends too.
"""

import time
from contextlib import suppress
from pathlib import Path

from imagenet18.formats.job import NodeJob

RENEWAL_SECONDS = 300
LINGER_SECONDS = 20  # for a following command to hold the node for a restart


def extend(job: NodeJob, seconds: float) -> None:
    """Has the lease, if there is one, end `seconds` from now."""
    if job.lease:
        # In place and at one length, so that it needs no free space and is never seen empty.
        with suppress(OSError), Path(job.lease.file).open("r+b") as file:
            file.write(b"%d\n" % (time.time() + seconds))
