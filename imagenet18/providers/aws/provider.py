"""Runs a job on rented EC2 instances, with its record and results in S3."""

import threading
import time
from collections.abc import Collection, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from imagenet18.debug import ignoring
from imagenet18.errors import Error, UnreachableError, UsageError, suggest
from imagenet18.formats.attempts import TimedStage, slowest
from imagenet18.formats.job import Job, Rental, state_name, stop_name
from imagenet18.formats.record import Node, RunRecord
from imagenet18.formats.states import NodeStatus, State
from imagenet18.formats.transitions import Held, NodeProgressed, Timed
from imagenet18.parallel import in_background, in_parallel
from imagenet18.plan.fleet import Finding, Fleet, NodeConfig, Spec
from imagenet18.plan.options import Options, seconds_in
from imagenet18.plan.plan import Plan
from imagenet18.providers import data
from imagenet18.providers.aws import (
    access,
    account,
    boot,
    config,
    iam,
    kept,
    market,
    offer,
    renting,
    teardown,
)
from imagenet18.providers.aws.account import Account, AwsError, has_credentials
from imagenet18.providers.aws.config import INSTANCE_TYPES, AwsHandle, AwsOptions, ResolvedAwsConfig
from imagenet18.providers.aws.iam import iam_policy
from imagenet18.providers.aws.requests import FleetRequest, output_root
from imagenet18.providers.aws.waiting import FleetRequester
from imagenet18.providers.base import Cloud, Launch, Log, RunContext, Search, User, is_fresh
from imagenet18.providers.capacity import CapacityReport, Demand
from imagenet18.providers.data import DataUploader
from imagenet18.providers.deploy import Deployment, check_wheelhouse
from imagenet18.providers.nodes import RemoteProvider, lay_out, read_status
from imagenet18.remote.endpoint import Endpoint
from imagenet18.remote.hosts import interface_of
from imagenet18.store.base import Store
from imagenet18.store.s3 import S3Store

_RENEW_LEASE = 'echo $(($(date +%s) + 600)) 1<>"$0"'
_FRESH_SECONDS = 6
_DOUBTFUL_SECONDS, _STALE_SECONDS = 30, 300  # the age of a heartbeat, by S3's clock


class AwsProvider(RemoteProvider, Cloud):
    options: AwsOptions
    options_type = AwsOptions
    default_python = config.PYTHON

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._lock = threading.Lock()
        self._admitted_at = self._listed_at = -float("inf")
        self._ended: dict[str, str] = {}
        self._behind: set[int] = set()  # ranks whose copy in S3 is out of date
        self._given_back: set[str] = set()
        self._preparing: list[Future[dict[str, float]]] = []
        self._reached: dict[str, tuple[Node, NodeConfig]] = {}  # by instance id

    @cached_property
    def account(self) -> Account:
        return Account(self.options.profile, self.options.region)

    def plan(self, spec: Spec) -> Fleet:
        return offer.make_offer(self.options, spec)

    def choices(self) -> dict[str, Options]:
        return {n: self.options.changed(instance_type=n) for n in self.options.instance_types}

    def dry_run(self, plan: Plan) -> dict[str, Any]:
        return {"requests": offer.planned_requests(self._request(plan, plan.run_id or "<RUN_ID>"))}

    def check(self, plan: Plan) -> tuple[list[Finding], ResolvedAwsConfig | None]:
        from imagenet18.providers.aws.checks import run_checks
        from imagenet18.providers.aws.checks.context import CheckContext

        try:
            context = CheckContext(self.account, plan, self.options, plan.fleet.resolved)
        except AwsError as error:
            return [
                Finding(
                    "credentials", "failure", error.message, error.fix or "give another --profile"
                )
            ], None
        findings, resolved = run_checks(context)
        return findings + check_wheelhouse(self.options.wheelhouse), resolved

    def quote(self) -> ResolvedAwsConfig:
        name = self.options.instance_types[0]
        if name not in INSTANCE_TYPES:
            problem = f"{name!r} is not in the table of types; `launch` takes any, and estimates it"
            raise UsageError(problem, suggest(name, INSTANCE_TYPES))
        resolved = offer.unresolved(self.options)
        with ignoring(AwsError):
            if self.options.profile or has_credentials():
                quoted = market.quote(self.account, self.options, resolved)
                return replace(resolved, region=self.account.region, **quoted)
        return resolved

    def alternatives(self, small: bool = False) -> list[Options]:
        names = [name for name, instance in INSTANCE_TYPES.items() if instance.gpus == 8]
        chosen = dict.fromkeys([*names, *self.options.instance_types])
        names = [name for name in INSTANCE_TYPES if name not in chosen] if small else list(chosen)
        return [self.options.changed(instance_type=name) for name in names]

    def permissions(self) -> dict[str, Any]:
        return iam_policy(self.options)

    def stage(self, plan: Plan, user: User) -> str | None:
        root, profile = (
            f"{output_root(self.options, plan.fleet.resolved)}/data",
            self.options.profile,
        )
        return data.stage(plan, user, root, lambda: self._ensure_bucket(plan), profile)

    def seems_used(self) -> bool:
        options = self.options
        return bool(options.profile or options.region or options.output) or has_credentials()

    def capacity(self, demand: Demand) -> CapacityReport:
        from imagenet18.providers.aws.capacity import survey

        return survey(self.account, demand, every_region=not self.options.region)

    def find_runs(self, known: set[str]) -> Search:
        from imagenet18.providers.aws.search import find_runs

        return find_runs(self.options, known)

    def claim(self, plan: Plan, record: RunRecord) -> AwsHandle:
        self._ensure_bucket(plan)
        before = AwsHandle.of(record)
        handle = replace(
            before,
            region=plan.fleet.resolved.region,
            output=before.output or self._request(plan, record.id).output,
            grants=not self.options.instance_profile,
            leftovers=False,
            successor=None,
            dry_zone=before.zone if self.options.spot and record.state == State.LOST else None,
        )
        if not kept.claim(self.account, handle.output, f".claim-{plan.attempt}"):
            raise UsageError(f"another command has just resumed {record.run}")
        return handle

    def submit(self, launch: Launch, run: RunContext, log: Log) -> None:
        self._preparing, self._reached = [], {}
        try:
            super().submit(launch, run, log)
        except Exception:
            ids = AwsHandle.of(run.record).instances
            if run.record.state != State.RUNNING and run.record.attempts[-1].instance_type:
                unreached = [name for name in ids if name not in self._reached]
                boot.save_consoles(self.account, run, unreached or ids, log)
            raise

    def acquire(self, launch: Launch, run: RunContext, log: Log) -> tuple[list[Node], Plan]:
        fleets = [self._request(plan, run.record.id) for plan in launch.plan.choices]
        if self.options.instance_profile is None:
            iam.grant_node_access(self.account, fleets[0])
        reused = kept.reuse(self.account, launch, fleets, run, self.connect, log)
        if not reused:
            log("Renting the machines")
            self._admitted_at = time.monotonic()
        fleet, instances = reused or FleetRequester(self.account, fleets, run, log).acquire()
        launch = replace(launch, plan=fleet.plan)
        job = self.job_for(launch, run, are_new=not reused)

        def log_in(rank: int) -> None:
            instance = instances[rank]
            name, address = instance["InstanceId"], instance["PrivateIpAddress"]
            host = address if self.options.private_ips else instance["PublicIpAddress"]
            endpoint = self.open_route(run, host)
            self.disconnect(endpoint)  # or it repeats its last failure
            info = self.host_info(endpoint)
            interface = self.options.interface or interface_of(info, address)
            node = lay_out(launch, run.record.id, rank, host, info, name)
            self._reached[name] = node, NodeConfig(node.python, address, offer.NODE_ENV, interface)
            alone = Deployment(fleet.plan, job, run, partial(self.connect, run), [node])
            self._preparing.append(in_background(alone.prepare))  # while the others still boot

        log("Waiting for SSH")
        run.apply(NodeProgressed("booting"))
        ids = [instance["InstanceId"] for instance in instances]
        pause = 3 if self.options.private_ips else 1  # each try may be a login to a jump host
        boot.wait_for_ssh(self.account, run, ids, log_in, pause, log)
        if not reused:
            run.apply(Timed({TimedStage.BOOT: time.time() - run.record.attempts[-1].started}))
        nodes, configs = zip(*(self._reached[name] for name in ids), strict=True)
        return list(nodes), replace(launch.plan, fleet=replace(launch.plan.fleet, nodes=configs))

    def can_reuse(self, run: RunContext) -> bool:
        return (run.folder / access.KEY_FILE).exists()

    def inherit(self, kept_by: RunContext, options: Options, typed: Collection[str]) -> Options:
        assert isinstance(options, AwsOptions)
        return kept.inherit(self.options, kept_by, options, typed)

    def open_route(self, run: RunContext, host: str) -> Endpoint:
        if not (run.folder / access.KEY_FILE).exists():
            raise UnreachableError(
                f"there is no key for {run.record.run} here: it stays on the computer that "
                "launched the run, until the machines are given back"
            )
        # This computer may have changed networks since the firewall admitted it.
        with self._lock, ignoring(Error):
            own_rule = not (self.options.ssh_cidr or self.options.security_group)
            if own_rule and time.monotonic() - self._admitted_at > 60:
                self._admitted_at = time.monotonic()
                for group in access.own_groups(self.account, run.record.id):
                    access.admit_only(self.account, group, access.caller_cidr())
        return access.endpoint(run.folder, host, self.options.jump)

    def job_for(self, launch: Launch, run: RunContext, are_new: bool = False) -> Job:
        handle, sudo = AwsHandle.of(run.record), ["sudo", "-n", "sh"]
        rental = Rental(
            lease_file=config.LEASE_FILE,
            keep_seconds=seconds_in(self.options.keep),
            spot=self.options.spot,
            is_new=are_new,
            mount_scratch=[*sudo, "setup_scripts/scratch.sh", config.LOGIN, config.SCRATCH],
            tune_system=[*sudo, "setup_scripts/system.sh", config.LOGIN],
        )
        job = launch.job(run.record)
        return replace(job, upload_to=handle.output, region=handle.region, rental=rental)

    def deploy(
        self, deployment: Deployment, previous: RunRecord | None, log: Log
    ) -> DataUploader | None:
        """Waits for the nodes, which `acquire` began to prepare. Their inputs are all in S3."""
        with _renewing_leases(deployment):
            stages = in_parallel(Future.result, self._preparing, len(self._preparing))
            deployment.run.apply(Timed(slowest(stages)))
            for node in deployment.nodes:  # the new limits apply only to a new login
                self.connect(deployment.run, node).close()
            deployment.check()
            log("Starting the agents")
            deployment.start()
        return None

    def reconcile(self, run: RunContext) -> list[NodeStatus]:
        """Also terminates each node whose results are in S3. Its own shutdown would be billed."""
        statuses = super().reconcile(run)
        done = {
            str(node.instance_id)
            for node, status in zip(run.record.nodes, statuses, strict=False)
            if status.state in (State.SUCCEEDED, State.STOPPED)
            and not (status.unsaved or node.rank in self._behind)
        }
        if not seconds_in(self.options.keep):
            with ignoring(AwsError):
                teardown.terminate(self.account, done - self._given_back)
                self._given_back |= done
        return statuses

    def node_status(self, run: RunContext, node: Node) -> NodeStatus | None:
        """Reads S3 first. If the heartbeat there is late, it asks EC2, and then the node."""
        record, store, published, age = run.record, self._store(run), None, None
        with ignoring(UnreachableError):
            published = read_status(run, store, node)
            if published and is_fresh(published, _FRESH_SECONDS):
                self._behind.discard(node.rank)
                return published
            age = store.age(state_name(node.rank)) if published else time.time() - record.updated
            if why := self._why_gone(record, node):
                last = read_status(run, store, node)
                if last and last.final:  # written meanwhile
                    return last
                return NodeStatus.lost(why, last.time if last else record.updated)
        if direct := super().node_status(run, node):
            self._behind.add(node.rank)
            return direct
        if age is not None and age < _DOUBTFUL_SECONDS:
            return published or NodeStatus(State.PREPARING, time.time())
        if age is not None and age > _STALE_SECONDS:
            why = f"it has sent no heartbeat for {age / 60:.0f} minutes"
            return NodeStatus.lost(why, time.time() - age)
        return None

    def results(self, run: RunContext, rank: int) -> Store:
        record = run.record
        on_node = rank in (record.unsaved if record.final else self._behind) and not record.released
        if on_node and not self._why_gone(record, record.nodes[rank]):
            return super().results(run, rank)
        return self._store(run)

    def cancel(self, run: RunContext, graceful: bool, log: Log) -> None:
        if not graceful:
            teardown.end_instances(self.account, run, log)
            return None
        with ignoring(UnreachableError):
            self._store(run).write(stop_name(run.record.job), b"stop\n")
            if len(self._behind) < run.record.machines:
                return None
        return super().cancel(run, graceful, log)

    def hold(self, run: RunContext, seconds: float) -> bool:
        if held := kept.hold(run, run.record.nodes, self.connect, seconds):
            run.apply(Held(time.time() + seconds))
        return held

    def release(self, run: RunContext, log: Log, wait: bool = True) -> bool:
        if wait:
            teardown.end_instances(self.account, run, log)
        elif not teardown.all_ended(self.account, run.record):
            return False
        return teardown.remove_the_rest(self.account, run)

    @staticmethod
    def load(record: RunRecord, folder: Path) -> RunRecord:
        TypeAdapter(AwsHandle).validate_python(record.handle)
        return record

    def remove(self, run: RunContext, but: Collection[int] = ()) -> None:
        """Does nothing, since the folders went with the machines."""

    def _request(self, plan: Plan, run_id: str) -> FleetRequest:
        return FleetRequest(plan, self.options, plan.fleet.resolved, run_id)

    def _store(self, run: RunContext) -> S3Store:
        return self.account.store(AwsHandle.of(run.record).output or "")

    def _ensure_bucket(self, plan: Plan) -> None:
        if not (self.options.output or plan.fleet.resolved.bucket_exists):
            account.create_bucket(self.account, plan.fleet.resolved.bucket)

    def _why_gone(self, record: RunRecord, node: Node) -> str | None:
        with self._lock, ignoring(AwsError):
            if time.monotonic() - self._listed_at > 3:  # one listing serves every node
                self._ended = renting.ended_instances(self.account, record)
                self._listed_at = time.monotonic()
        return self._ended.get(node.instance_id or "")


@contextmanager
def _renewing_leases(deployment: Deployment) -> Iterator[None]:
    """Renews the nodes' leases until their agents can."""
    done = threading.Event()

    def renew(node: Node) -> None:
        with ignoring(Error):
            deployment.connect(node).run(["sh", "-c", _RENEW_LEASE, config.LEASE_FILE])

    def repeat() -> None:
        while not done.wait(60):
            in_parallel(renew, deployment.nodes)

    in_background(repeat)
    try:
        yield
    finally:
        done.set()
