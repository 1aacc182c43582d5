"""A rank's process: tells the agent that it lives, trains, and says how it ended.

torch is imported last, so that a death during the import is noticed and a typo is found at once.
"""

import os
import re
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from pathlib import Path

from imagenet18.agent.lifeline import die_with_parent
from imagenet18.errors import Error
from imagenet18.formats import locks
from imagenet18.formats.files import write_whole
from imagenet18.formats.job import WORKERS_FOLDER_VARIABLE, Failure, Report
from training.extras import needing
from training.request import read_request

# How gloo, NCCL and the rendezvous store say that another rank has gone.
_ECHO = re.compile(
    r"Connection (closed|reset) by peer|Broken pipe|ncclRemoteError|communicator was aborted"
    r"|Timed out waiting|DistNetworkError|DistStoreError|gloo/transport"
)


def main() -> int:
    rank = int(os.environ.get("RANK", 0))
    stop = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stop.set())
    if "TORCHELASTIC_RUN_ID" in os.environ:
        die_with_parent()
    folder = os.environ.get(WORKERS_FOLDER_VARIABLE)
    if folder:
        locks.hold(Path(folder, f"{rank}.lock"))

    status, outcome = _attempt(rank, stop)
    if folder:
        with suppress(OSError):
            write_whole(Path(folder, f"{rank}.json"), outcome.encode())
    # Under the agent a stop is an orderly end, which the launcher must not take for a crash.
    return 0 if folder and outcome.state == "stopped" else status


def _attempt(rank: int, stop: threading.Event) -> tuple[int, Report]:
    try:
        request = read_request(sys.argv[1:], int(os.environ.get("WORLD_SIZE", 1)))
        with needing("train"):
            from training.assembly import train
        if train(request, stop.is_set) == "stopped":
            return 130, Report("stopped", time.time())
        return 0, Report("succeeded", time.time())
    except Error as error:
        status, failure = error.exit_status, Failure(str(error), time.time(), rank)
    except Exception as error:
        message = f"{type(error).__name__}: {error}".strip()
        status, failure = 1, Failure(message, time.time(), rank, echo=bool(_ECHO.search(message)))
        if not failure.echo:
            traceback.print_exc()
    print(f"Error on rank {rank}: {failure.message}", file=sys.stderr)
    return status, Report("failed", time.time(), failure)


if __name__ == "__main__":
    exit_status = main()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(exit_status)  # an orderly exit could wait for ranks that will never answer
