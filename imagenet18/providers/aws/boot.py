"""Waits for new instances to answer over SSH, and saves the console output of those that fail."""

import math
from collections.abc import Callable, Iterable

from imagenet18.debug import ignoring
from imagenet18.errors import Error, UnreachableError
from imagenet18.formats.files import atomic_write
from imagenet18.parallel import in_parallel
from imagenet18.polling import poll
from imagenet18.providers.aws import renting
from imagenet18.providers.aws.account import DENIED, Account, AwsError
from imagenet18.providers.base import Log, RunContext
from imagenet18.remote.connection import RefusedError
from imagenet18.text import plural

_SSH_SECONDS = 900
_REFUSAL_SECONDS = 120  # a booting system turns logins away for a while
_REFUSAL_PAUSE_SECONDS = 8  # sshd blocks an address whose logins fail more often
_SILENCE_SECONDS = 300  # after the status checks pass, which on a cold disk is well before sshd
_EC2_PAUSE_SECONDS = 15  # between looks at the instances
_NETWORK_FIX = "check that this network allows SSH, and --ssh-cidr and --jump"


def wait_for_ssh(
    account: Account,
    run: RunContext,
    ids: list[str],
    log_in: Callable[[int], None],
    pause: float,
    log: Log,
) -> None:
    """Calls `log_in` with each rank every `pause` seconds, until it raises no UnreachableError."""
    waiting: dict[int, UnreachableError | None] = dict.fromkeys(range(len(ids)))
    first_refusal: dict[int, float] = {}
    next_try: dict[int, float] = {}
    checks, next_look = _StatusChecks(account, ids, log), float(_EC2_PAUSE_SECONDS)

    def ask(rank: int) -> None:
        try:
            log_in(rank)
            del waiting[rank]
        except UnreachableError as error:
            waiting[rank] = error
            if isinstance(error, RefusedError):
                next_try[rank] = spent + _REFUSAL_PAUSE_SECONDS
                if spent - first_refusal.setdefault(rank, spent) > _REFUSAL_SECONDS:
                    raise Error(error.problem, error.fix) from error

    for spent in poll(_SSH_SECONDS, pause):
        in_parallel(ask, [rank for rank in waiting if spent >= next_try.get(rank, 0)])
        error = next(iter(waiting.values()), None)
        if not error:
            return
        problem, ended = error.problem, {}
        if spent < next_look:
            continue
        next_look = spent + _EC2_PAUSE_SECONDS
        with ignoring(AwsError):
            ended = renting.ended_instances(account, run.record)
        if early := sorted(ended.keys() & ids):
            raise Error(f"{early[0]} ended before it could be reached: {ended[early[0]]}")
        is_silent = len(waiting) == len(ids) and not first_refusal
        if is_silent and checks.passed_for(spent) > _SILENCE_SECONDS:
            raise Error(f"the machines pass EC2's status checks, but {problem}", _NETWORK_FIX)
    raise Error(problem, _NETWORK_FIX)


class _StatusChecks:
    def __init__(self, account: Account, ids: list[str], log: Log) -> None:
        self._account, self._ids, self._log = account, ids, log
        self._passed_at, self._is_denied = math.inf, False

    def passed_for(self, now: float) -> float:
        """Returns how long all of them have been passing."""
        try:
            if now < self._passed_at and not self._is_denied and self._all_pass():
                self._passed_at = now
        except AwsError as error:
            if error.code in DENIED:
                self._is_denied = True
                self._log("Note: without ec2:DescribeInstanceStatus, a blocked SSH is found late.")
        return now - self._passed_at

    def _all_pass(self) -> bool:
        found = self._account.describe(
            "DescribeInstanceStatus", "InstanceStatuses", {}, InstanceIds=self._ids
        )
        return [each["InstanceStatus"]["Status"] for each in found] == ["ok"] * len(self._ids)


def save_consoles(account: Account, run: RunContext, ids: Iterable[str], log: Log) -> None:
    """Writes console-ID.log in the run's folder, for each instance that has none yet."""

    def save(name: str) -> AwsError | None:
        try:
            text = _console_output(account, name)
        except AwsError as error:
            return error
        with ignoring(OSError):
            atomic_write(paths[name], (text or "EC2 has no console output for it.\n").encode())
        return None

    paths = {name: run.folder / f"console-{name}.log" for name in ids}
    errors = in_parallel(
        save, new := [name for name, path in paths.items() if not path.exists()], 16
    )
    if failed := next(filter(None, errors), None):
        log(f"Note: no console output was saved. {failed.problem}")
    elif new:
        log(f"The console output of {plural(len(new), 'machine')} is in {run.folder}/console-*.log")


def _console_output(account: Account, name: str) -> str:
    """Only Nitro instances have the latest output. The others have it as of some minutes ago."""
    request = {"InstanceId": name}
    found = account.call(
        "ec2", "GetConsoleOutput", request | {"Latest": True}, tolerate=["UnsupportedOperation"]
    )
    return str((found or account.call("ec2", "GetConsoleOutput", request)).get("Output", ""))
