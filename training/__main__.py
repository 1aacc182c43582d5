"""A rank's entry point: sends heartbeats, trains, and reports its outcome to the agent.

torch is imported last, so that a death during the import is noticed and a typo is found at once.
"""

import faulthandler
import os
import signal
import sys
import time
import traceback
from contextlib import suppress
from pathlib import Path

from imagenet18.errors import Error
from imagenet18.formats import locks
from imagenet18.formats.files import atomic_write
from imagenet18.formats.job import (
    BARRIER_FILE,
    COMPILE_CACHE_VARIABLE,
    LAUNCHER_PID_VARIABLE,
    WORKERS_FOLDER_VARIABLE,
)
from imagenet18.formats.states import HeartbeatWriter, NodeStatus, State
from imagenet18.paths import absolute
from imagenet18.signals import SignalFlag, die_if_gone, die_with_parent
from training.args import GPU_INDEX_VARIABLE, TrainArgs, parse_args
from training.errors import failure_of, importing, needing


def main() -> int:
    rank = int(os.environ.get("RANK", 0))
    stop, heartbeat = SignalFlag(), HeartbeatWriter()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stop.set())
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])  # the launcher may block it
    if "TORCHELASTIC_RUN_ID" in os.environ:
        die_with_parent()
    if folder := os.environ.get(WORKERS_FOLDER_VARIABLE):
        faulthandler.register(signal.SIGUSR1, Path(folder, f"{rank}.stack").open("w"))  # noqa: SIM115
        # Removed at the end, so that even a full disk has room for the outcome.
        reserve = Path(folder, f"{rank}.reserve")
        reserve.write_bytes(bytes(1 << 16))
        heartbeat = HeartbeatWriter(Path(folder, f"{rank}.beat"))
        locks.hold(Path(folder, f"{rank}.lock"))
    # After the lock: if the launcher dies later than this, the agent will find this rank.
    if launcher := os.environ.get(LAUNCHER_PID_VARIABLE):
        die_if_gone(int(launcher))

    status, outcome = _attempt(rank, stop, heartbeat)
    if folder:
        with suppress(OSError):
            reserve.unlink()
            atomic_write(Path(folder, f"{rank}.json"), outcome.encode())
    # Under the agent a stop is an orderly end, which the launcher must not take for a crash.
    return 0 if folder and outcome.state == State.STOPPED else status


def _attempt(rank: int, stop: SignalFlag, heartbeat: HeartbeatWriter) -> tuple[int, NodeStatus]:
    try:
        args = parse_args(sys.argv[1:], int(os.environ.get("WORLD_SIZE", 1)))
        _share_compile_cache(args)
        with needing("train"), importing():
            from training.build import train
        if train(args, stop.is_set, heartbeat, _is_at_barrier) == "stopped":
            return 130, NodeStatus(State.STOPPED, time.time())
        return 0, NodeStatus(State.SUCCEEDED, time.time())
    except Exception as error:
        failure = failure_of(error, rank)
        with suppress(OSError):
            if not (failure.secondary or isinstance(error, Error)):
                traceback.print_exc()
            print(f"Error on rank {rank}: {failure.message}", file=sys.stderr)
        status = error.exit_status if isinstance(error, Error) else 1
        return status, NodeStatus(State.FAILED, time.time(), failure)


def _share_compile_cache(args: TrainArgs) -> None:
    """Sets the variables that give a machine's ranks one cache. torch must not be imported yet."""
    if folder := os.environ.get(COMPILE_CACHE_VARIABLE):
        os.environ[COMPILE_CACHE_VARIABLE] = absolute(folder)  # on SSH hosts it is relative
        os.environ.setdefault("TRITON_CACHE_DIR", f"{absolute(folder)}/triton")
    # The cache's keys hold the GPU's index, so every rank that compiles must call its own GPU 0.
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    if args.compiles and local_rank:
        every_gpu = ",".join(map(str, range(int(os.environ.get("LOCAL_WORLD_SIZE", 1)))))
        gpus = os.environ.get("CUDA_VISIBLE_DEVICES", every_gpu).split(",")
        if local_rank < len(gpus):
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus[local_rank:] + gpus[:local_rank])
            os.environ[GPU_INDEX_VARIABLE] = "0"


def _is_at_barrier() -> bool:
    """True while the agent, which has started this rank ahead of its data, still waits for that."""
    folder = os.environ.get(WORKERS_FOLDER_VARIABLE)
    return bool(folder and Path(folder, BARRIER_FILE).exists())


if __name__ == "__main__":
    exit_status = main()
    with suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(exit_status)  # an orderly exit could wait for ranks that will never answer
