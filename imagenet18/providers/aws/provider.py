"""EC2 behind the provider's interface."""

import secrets
import threading
import time
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

from imagenet18.errors import Error, UnreachableError, UsageError
from imagenet18.formats.job import Rental
from imagenet18.formats.record import Machine, Record
from imagenet18.parallel import in_parallel
from imagenet18.plan.fleet import Finding, Fleet, NodeFacts
from imagenet18.plan.instances import INSTANCE_TYPES, InstanceType
from imagenet18.plan.money import parse_duration
from imagenet18.plan.network import Facts, interface_of
from imagenet18.plan.options import MACHINE_OPTIONS, Options
from imagenet18.plan.plan import Plan
from imagenet18.providers.aws import access, prices, renting, requests, shared, teardown
from imagenet18.providers.aws import site as names
from imagenet18.providers.aws.account import Account, AwsError, has_credentials
from imagenet18.providers.aws.description import NODE_ENV, describe, planned_requests
from imagenet18.providers.aws.patience import patiently
from imagenet18.providers.aws.requests import Order
from imagenet18.providers.aws.site import Site
from imagenet18.providers.base import Ledger, Provider, Tell
from imagenet18.providers.nodes import ask_facts, lay_out, packages_command
from imagenet18.remote.endpoint import Endpoint
from imagenet18.remote.node import RefusedError
from imagenet18.store.s3 import S3Store

if TYPE_CHECKING:
    from imagenet18.remote.ssh import SshNode

_SSH_SECONDS = 900
_REFUSAL_SECONDS = 120  # a booting system turns logins away for a while
_STALE_CLAIM_SECONDS = 300


class AwsProvider(Provider):
    def __init__(self, options: Options) -> None:
        super().__init__(options)
        name = options.instance_type
        unknown = InstanceType(name, options.gpus_per_machine or 1, "GPU", 0, 10, 0, 0, None)
        self.site = Site(INSTANCE_TYPES.get(name, unknown), region=options.region or Site.region)
        self._python = options.python or names.PYTHON
        self._found: list[NodeFacts] = []
        self._nodes: dict[str, SshNode] = {}
        self._lock = threading.Lock()
        self._admitted = self._listed = 0.0
        self._ended: dict[str, str] = {}

    @cached_property
    def account(self) -> Account:
        return Account(self.options.profile, self.options.region)

    def describe(self, tuned_machines: int | None, device: str | None) -> Fleet:
        return describe(self.options, self.site, tuple(self._found), tuned_machines, device)

    def check(self, plan: Plan) -> list[Finding]:
        try:
            account = self.account
        except AwsError as error:
            return [Finding("credentials", "failure", error.message, "give another --profile")]
        from imagenet18.providers.aws.checks import inspect
        from imagenet18.providers.aws.checks.case import Case

        return inspect(Case(account, plan, self._order(plan)))

    def quote(self) -> None:
        if self.options.profile or has_credentials():
            with suppress(AwsError):
                self.site.region = self.account.region
                prices.quote(self.account, self.options, self.site)

    def requests(self, plan: Plan) -> list[dict[str, Any]]:
        return planned_requests(self._order(plan))

    def data_store(self) -> str:
        return f"{requests.output_root(self.options, self.site)}/data"

    def open_store(self, place: str) -> S3Store:
        return self.account.store(place)

    def make_storage(self) -> None:
        if not self.options.output:
            shared.ensure_bucket(self.account, self.site)

    def claim(self, plan: Plan, record: Record) -> dict[str, Any]:
        cloud: dict[str, Any] = record.cloud | {
            "region": self.site.region,
            "grants": not self.options.instance_profile,
        }
        if any(record.options.get(key) != getattr(self.options, key) for key in MACHINE_OPTIONS):
            cloud.pop("held_until", None)
        if self.options.spot and record.attempt > 1 and record.attempts[-2].state == "lost":
            cloud["dry_zone"] = cloud.get("zone")
        cloud.setdefault("output", self._order(plan, record.id).output)
        vault = self.account.store(cloud["output"])
        name = f".claim-{record.attempt}"
        # A claim with no attempt behind it is that of a command that died in this very spot.
        while not vault.create(name, secrets.token_hex().encode()):
            if (vault.age(name) or 0) < _STALE_CLAIM_SECONDS:
                raise UsageError(f"another command has just resumed {record.run}")
            name += "+"
        return cloud

    def acquire(self, plan: Plan, run: Ledger, tell: Tell) -> list[Machine]:
        order = self._order(plan, run.record.id)
        if order.options.instance_profile is None:
            shared.grant_node_access(self.account, order)
        if instances := self._survivors(plan, run):
            tell("Using the same machines again")
        else:
            instances = self._rent(order, run, tell)

        self._admitted = time.monotonic()
        key = "PrivateIpAddress" if self.options.private_ips else "PublicIpAddress"
        hosts = [instance[key] for instance in instances]
        tell("Waiting for SSH")
        run.stage("booting")
        machines, self._found = [], []
        for rank, facts in enumerate(self._wait_for_ssh(run, hosts)):
            address = instances[rank]["PrivateIpAddress"]
            instance_id = instances[rank]["InstanceId"]
            interface = self.options.interface or interface_of(facts, address)
            self._found.append(NodeFacts(facts["program"], address, NODE_ENV, interface))
            machines.append(lay_out(plan, run.record.id, rank, hosts[rank], facts, instance_id))
        return machines

    def connect(self, run: Ledger, machine: Machine) -> "SshNode":
        self.endpoint(run, machine)
        return self._node(run, machine.host)

    def setup_commands(self, plan: Plan, machine: Machine) -> list[list[str]]:
        as_root = ["sudo", "-n", "sh"]
        return [
            [*as_root, "setup_scripts/system.sh", names.LOGIN],
            [*as_root, "setup_scripts/scratch.sh", names.LOGIN, names.SCRATCH],
            packages_command(plan, machine, needs_s3=True),
        ]

    def endpoint(self, run: Ledger, machine: Machine) -> Endpoint:
        if not (run.folder / access.KEY_FILE).exists():
            raise UnreachableError(
                f"there is no key for {run.record.run} here: it stays on the computer that "
                "launched the run, until the machines are given back"
            )
        self._follow_the_caller(run.record)
        return access.endpoint(run.folder, machine.host, self.options.jump)

    def vault(self, record: Record) -> S3Store:
        return self.account.store(record.cloud["output"])

    def rental(self, record: Record) -> Rental:
        cloud = record.cloud
        keep = parse_duration(self.options.keep, "--keep")
        place = cloud["output"], cloud["region"]
        return Rental(*place, cloud["deadline"], names.LEASE_FILE, keep, self.options.spot)

    def gone(self, record: Record) -> dict[int, str]:
        with self._lock, suppress(AwsError):
            if time.monotonic() - self._listed > 3:  # one question serves every node
                self._ended = self._ended_instances(record)
                self._listed = time.monotonic()
        return {
            m.rank: self._ended[m.instance_id] for m in record.nodes if m.instance_id in self._ended
        }

    def release(self, run: Ledger, tell: Tell) -> None:
        teardown.end_instances(self.account, run, tell)
        teardown.remove_the_rest(self.account, run, patience=300)

    def tidy(self, run: Ledger) -> None:
        if teardown.all_ended(self.account, run):
            teardown.remove_the_rest(self.account, run, patience=0)

    def _order(self, plan: Plan, run_id: str | None = None) -> Order:
        return Order(
            options=self.options,
            site=self.site,
            run=plan.run,
            run_id=run_id or plan.run_id or "<RUN_ID>",
            attempt=plan.attempt,
            machines=plan.fleet.machines,
            data_source=plan.fleet.data_source,
        )

    def _rent(self, order: Order, run: Ledger, tell: Tell) -> list[renting.Instance]:
        if run.record.attempt > 1:
            teardown.end_instances(self.account, run, tell)
        groups = list(self.options.security_group)
        if not groups:
            groups = [access.make_group(self.account, order)]
            run.save(cloud=run.record.cloud | {"group": groups[0]})
        deadline = int(run.record.attempts[-1].deadline or 0)
        run.save(cloud=run.record.cloud | {"deadline": deadline})
        user_data = requests.user_data(access.make_keys(run.folder), deadline)
        self._nodes.clear()
        return renting.rent(self.account, order, groups, user_data, run, tell)

    def _ended_instances(self, record: Record) -> dict[str, str]:
        """Each one's id, with what became of it."""
        listed = self.account.instances({f"tag:{names.ID_TAG}": record.id})
        ended = {}
        # Absence counts only once the fleet is too old to be merely not visible yet.
        if time.time() - record.attempts[-1].started > _SSH_SECONDS:
            absent = set(record.cloud.get("instances", [])) - {i["InstanceId"] for i in listed}
            ended = dict.fromkeys(absent, "its machine no longer exists")
        for instance in listed:
            if instance["State"]["Name"] not in ("pending", "running"):
                reason = instance.get("StateReason", {}).get("Message", "no reason")
                ended[instance["InstanceId"]] = f"its machine ended: {reason}"
        return ended

    def _survivors(self, plan: Plan, run: Ledger) -> list[renting.Instance]:
        """The last attempt's fleet, if the command that follows the run is holding all of it."""
        record = run.record
        held = time.time() < record.cloud.get("held_until", 0)
        if not held or len(record.nodes) != plan.fleet.machines:
            return []
        filters = {f"tag:{names.ID_TAG}": record.id, "instance-state-name": "running"}
        running = {i["InstanceId"]: i for i in self.account.instances(filters)}
        fleet = [running[m.instance_id] for m in record.nodes if m.instance_id in running]
        return fleet if len(fleet) == len(record.nodes) else []

    def _node(self, run: Ledger, host: str) -> "SshNode":
        from imagenet18.remote.ssh import SshNode

        endpoint = access.endpoint(run.folder, host, self.options.jump)
        return self._nodes.setdefault(host, SshNode(endpoint, self._python))

    def _wait_for_ssh(self, run: Ledger, hosts: list[str]) -> list[Facts]:
        found: dict[str, Facts] = {}
        trouble: list[UnreachableError] = []
        first_refusal = None

        def ask(host: str) -> None:
            try:
                node = self._node(run, host)
                found[host] = ask_facts(node, self._python, self.options.workdir, host)
                run.stage("reached", hosts.index(host))
            except UnreachableError as error:
                trouble.append(error)

        for spent in patiently(_SSH_SECONDS, longest_pause=8):
            trouble.clear()
            in_parallel(ask, [host for host in hosts if host not in found])
            if not trouble:
                return [found[host] for host in hosts]
            if refusals := [error for error in trouble if isinstance(error, RefusedError)]:
                first_refusal = spent if first_refusal is None else first_refusal
                if spent - first_refusal > _REFUSAL_SECONDS:
                    raise Error(refusals[0].problem, refusals[0].fix)
            ended = self._ended_instances(run.record)
            if early := ended.keys() & run.record.cloud["instances"]:
                first = min(early)
                raise Error(f"{first} did not last until it could be reached: {ended[first]}")
        raise Error(
            trouble[0].problem, "check that this network allows SSH, and --ssh-cidr and --jump"
        )

    def _follow_the_caller(self, record: Record) -> None:
        """A laptop changes networks. The firewall must admit its new address, and not its old."""
        if self.options.ssh_cidr or self.options.security_group:
            return
        with self._lock, suppress(Error):  # SSH may work all the same
            if not self._admitted or time.monotonic() - self._admitted > 60:
                self._admitted = time.monotonic()
                for group in access.own_groups(self.account, record.id):
                    access.admit_only(self.account, group, access.caller_cidr())
