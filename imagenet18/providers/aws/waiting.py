"""Asks for a fleet, type after type and zone after zone, until one comes or `--wait` is over."""

import math
import time
from dataclasses import replace
from itertools import count

from imagenet18.debug import ignoring
from imagenet18.errors import Error, StoppedError, UnreachableError
from imagenet18.formats.job import stop_name
from imagenet18.formats.record import FILE as RECORD_FILE
from imagenet18.formats.transitions import Queued, Refused
from imagenet18.plan.options import seconds_in
from imagenet18.polling import poll
from imagenet18.providers.aws import access, boot, market, renting, teardown
from imagenet18.providers.aws.account import DENIED, UNANSWERED, Account, AwsError
from imagenet18.providers.aws.config import AwsHandle, Subnet, save_handle
from imagenet18.providers.aws.renting import NO_CAPACITY, TRANSIENT, Rented
from imagenet18.providers.aws.requests import FleetRequest
from imagenet18.providers.base import Log, RunContext
from imagenet18.text import command, duration, local_time

_OVER_QUOTA = ("VcpuLimitExceeded", "MaxSpotInstanceCountExceeded", "InstanceLimitExceeded")
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 2, 60
_TERMINATION_SECONDS = 1200  # until then an instance may count against a quota or a reservation
_LATENESS_SECONDS = 120
_KMS_FIX = "this is how EC2 reports a KMS key for EBS that you may not use; see `imagenet18 doctor`"


class FleetRequester:
    def __init__(
        self, account: Account, fleets: list[FleetRequest], run: RunContext, log: Log
    ) -> None:
        """`fleets` has one request for each type, in order of preference."""
        self._account, self._fleets, self._run, self._log = account, fleets, run, log
        self._wait = seconds_in(fleets[0].options.wait)
        self._numbers = count(1)
        self._rounds, self._reason = 0, ""
        self._refusals: list[tuple[str, AwsError]] = []  # of this round, each with its place
        self._keys = access.make_keys(run.folder)

    def acquire(self) -> Rented:
        if not self._fleets[0].options.security_group:
            save_handle(self._run, group=access.make_group(self._account, self._fleets[0]))
        longest = min(_LONGEST_PAUSE_SECONDS, max(_FIRST_PAUSE_SECONDS, self._wait / 10))
        began, was_terminating = time.time(), False
        for spent in poll(math.inf, longest if self._wait else 15, _FIRST_PAUSE_SECONDS):
            # `spent` omits a laptop's sleep, so the wall clock must end the wait too.
            if time.time() - began > max(self._wait, _TERMINATION_SECONDS) + _LATENESS_SECONDS:
                break
            self._raise_if_stopped()
            if rented := self._try_each_type():
                self._raise_if_stopped()
                return rented
            # One more round follows the last termination, since that is when its place is free.
            terminating = spent < _TERMINATION_SECONDS and self._waits_for_termination()
            may_wait = spent < self._wait and not self._is_over_quota()
            if not (may_wait or terminating or was_terminating):
                break
            was_terminating = terminating
            self._queue(terminating)
        raise self._failure(spent)

    def _try_each_type(self) -> Rented | None:
        self._rounds, self._refusals = self._rounds + 1, []
        try:
            self._end_any_fleet()
            return next(filter(None, map(self._try_each_zone, range(len(self._fleets)))), None)
        except teardown.UnconfirmedError as error:
            transient = AwsError("EC2", UNANSWERED, error.problem)
            if not self._wait:
                raise
        except AwsError as error:
            transient = error
            if not (self._wait and error.code in TRANSIENT):
                raise
        self._refusals.append(("AWS", transient))  # a long wait outlasts a lost network
        return None

    def _try_each_zone(self, choice: int) -> Rented | None:
        fleet, dry_zone = self._fleets[choice], AwsHandle.of(self._run.record).dry_zone
        name = fleet.resolved.instance.name
        if refusal := market.not_started(self._account, fleet):
            self._refusals.append((name, refusal))
            return None
        for subnet in sorted(fleet.resolved.subnets, key=lambda subnet: subnet.zone == dry_zone):
            self._log_first_round(f"Asking for {fleet.machines} x {name} in {subnet.zone}")
            try:
                return self._request_fleet(choice, subnet)
            except AwsError as error:
                if error.code == "Client.InternalError":
                    raise Error(error.problem, _KMS_FIX) from error
                if error.code not in (*NO_CAPACITY, *_OVER_QUOTA):
                    raise
                self._refusals.append((f"{name} in {subnet.zone}", error))
                self._log_first_round(f"  {error.message}")
                self._end_any_fleet()
                if error.code in _OVER_QUOTA:  # which holds for the whole region
                    break
        return None

    def _request_fleet(self, choice: int, subnet: Subnet) -> Rented:
        fleet, number = self._fleets[choice], next(self._numbers)
        try:
            return fleet, renting.rent(
                self._account, fleet, subnet, self._keys, self._run, number, self._log
            )
        except AwsError as error:
            if not (fleet.initialization_rate and _may_be_about_the_rate(error)):
                raise
            self._log(f"Asking again, without a faster load of the image: {error.message}")
        self._end_any_fleet()
        self._fleets[choice] = replace(fleet, provisions_rate=False)
        return self._request_fleet(choice, subnet)

    def _end_any_fleet(self) -> None:
        """Ends what an earlier request made. No request is sent until this has succeeded."""
        record, handle = self._run.record, AwsHandle.of(self._run.record)
        is_requested = record.attempts[-1].instance_type
        if is_requested and not (handle.instances or handle.unanswered_since):
            self._run.apply(Refused())
        elif is_requested:
            boot.save_consoles(self._account, self._run, handle.instances, self._log)
        if handle.token or record.attempt > 1:
            brought_some = teardown.end_instances(self._account, self._run, self._log)
            if brought_some and is_requested and handle.unanswered_since:
                # The attempt ends here, so that their time counts against the cap.
                problem = "the machines came while AWS could not be reached, and have been ended"
                raise Error(problem, f"`{command('resume', record.run)}` asks again")
        self._run.apply(Refused())

    def _raise_if_stopped(self) -> None:
        """Looks for a `stop` or a `down` from another computer. `--purge` leaves no file at all."""
        record = self._run.record
        with ignoring(UnreachableError):
            store = self._account.store(str(AwsHandle.of(record).output))
            if store.has(stop_name(record.job)) or not store.has(RECORD_FILE):
                raise StoppedError("it was stopped while it waited for machines")

    def _is_over_quota(self) -> bool:
        return all(error.code in _OVER_QUOTA for _, error in self._refusals)

    def _waits_for_termination(self) -> bool:
        limits = (*_OVER_QUOTA, "ReservationCapacityExceeded")
        if not any(error.code in limits for _, error in self._refusals):
            return False
        return bool(self._account.instances({"instance-state-name": "shutting-down"}))

    def _queue(self, terminating: bool) -> None:
        place, error = self._refusals[-1]
        if terminating:
            reason = "earlier machines are still shutting down, and hold the quota or reservation"
        elif error.code in NO_CAPACITY:
            reason = "no zone has the capacity"
        else:
            reason = f"{place}: {error.message}"
        if self._rounds == 1:
            until = f" until {local_time(time.time() + self._wait)}" if self._wait else ""
            self._log(f"Queued: {reason}. Asking again{until}; nothing is billed meanwhile.")
        elif reason != self._reason:
            self._log(f"Queued: {reason}")
        self._reason = reason
        self._run.apply(Queued(f"{reason} (round {self._rounds})", needs_launcher=True))

    def _failure(self, spent: float) -> Error:
        lines = "\n".join(
            f"  {place}: {error.message} ({error.code})" for place, error in self._refusals
        )
        if self._is_over_quota():
            return Error(
                f"the quota is used up\n{lines}", "`imagenet18 doctor` names the one to raise"
            )
        last = self._refusals[-1][1]
        if last.code in TRANSIENT:
            return last
        waited = f", after {duration(spent)}" if self._wait else ""
        return Error(
            f"no zone has the capacity{waited}\n{lines}",
            f"give {'a longer ' if self._wait else ''}--wait, more types to --instance-type, or "
            "fewer --machines; `imagenet18 capacity` compares the regions",
        )

    def _log_first_round(self, text: str) -> None:
        if self._rounds == 1:
            self._log(text)


def _may_be_about_the_rate(error: AwsError) -> bool:
    """EC2 documents no code for a refused rate, so this rules out only what has another cause."""
    if "initialization" in error.message.lower() or "Volume" in error.code:
        return True
    return error.code not in (*NO_CAPACITY, *_OVER_QUOTA, *TRANSIENT, *DENIED)
