"""Runs on the user's own hosts. It uses no sudo, changes no system and powers nothing off."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from imagenet18.declarations import option
from imagenet18.errors import Error, UsageError
from imagenet18.formats.record import Node, RunRecord
from imagenet18.parallel import in_parallel
from imagenet18.paths import absolute
from imagenet18.plan.fleet import DataSize, Finding, Fleet, NodeConfig, Spec, describe_nodes
from imagenet18.plan.options import CHANGEABLE, SIZING
from imagenet18.plan.plan import Plan
from imagenet18.providers import data
from imagenet18.providers.base import Launch, Log, RunContext, User
from imagenet18.providers.deploy import check_wheelhouse
from imagenet18.providers.nodes import (
    ADDS_INTERFACE,
    REMOTE_ENV,
    LoginOptions,
    RemoteProvider,
    lay_out,
)
from imagenet18.providers.survey import size_on_node
from imagenet18.recipe.rings import MAX_GPUS_PER_MACHINE
from imagenet18.remote.endpoint import Endpoint, resolve
from imagenet18.remote.hosts import (
    Host,
    HostInfo,
    cluster_addresses,
    interface_of,
    parse_host,
    read_hosts,
)

_MOST_NAMED = 4


@dataclass(frozen=True)
class SshOptions(LoginOptions):
    hosts: str | None = option(
        None,
        "Train on the hosts in this file, one [user@]host[:port] a line.",
        "FILE",
        anchor=absolute,
        resets="machines",
        **SIZING,
        **CHANGEABLE,
    )


class SshProvider(RemoteProvider):
    options: SshOptions
    options_type = SshOptions
    poll_seconds = 0.5

    def plan(self, spec: Spec) -> Fleet:
        options, hosts = self.options, self._hosts
        infos: list[HostInfo] = spec.resolved or []
        fewest = min((info["gpus"] or 0 for info in infos), default=None)
        on_gpu = spec.device == "cuda" or (spec.device is None and fewest != 0)
        slots = min((host.slots for host in hosts if host.slots), default=None)
        found = min(fewest or 1, MAX_GPUS_PER_MACHINE) if on_gpu else 1
        each = options.gpus_per_machine or slots or found
        unknown = NodeConfig(self.python, env=REMOTE_ENV, interface=options.interface)
        unasked = "GPUs are counted at launch; a host with none trains on its CPU, in fp32."
        named = ", ".join(map(str, hosts[:_MOST_NAMED])) + ", ..." * (len(hosts) > _MOST_NAMED)
        return Fleet(
            summary=f"{describe_nodes(len(hosts), each, on_gpu)}, over SSH: {named}",
            nodes=self._node_configs(infos, each, on_gpu) if infos else (unknown,) * len(hosts),
            gpus_per_machine=each,
            on_gpu=on_gpu,
            setup=(
                "connect to every host, check its key, and find its GPUs, address and interface",
                f"install any missing Python packages under {options.workdir}, with no sudo",
            ),
            compile_cache="../../../compile-cache",  # in the workdir
            data_cache="../../../data",
            key=str(options.hosts),
            needs_replica=len(hosts) > 1,
            notes=() if infos else (unasked,),
            left_out=() if options.interface else (ADDS_INTERFACE,),
            resolved=infos,
        )

    def check(self, plan: Plan) -> tuple[list[Finding], list[HostInfo]]:
        def ask(endpoint: Endpoint) -> HostInfo | Error:
            try:
                return self.host_info(endpoint)
            except Error as error:
                return error

        endpoints = in_parallel(self._resolve, self._hosts)
        places = [(each.address, each.port, each.jump) for each in endpoints]
        findings = [
            Finding(str(host), "failure", f"it is {self._hosts[first]} again", "list it once")
            for index, host in enumerate(self._hosts)
            if (first := places.index(places[index])) != index
        ]
        answers = in_parallel(ask, endpoints)
        infos = [answer for answer in answers if not isinstance(answer, Error)]
        with_gpus = plan.fleet.on_gpu and any(info["gpus"] != 0 for info in infos)
        findings += [
            self._judge(*pair, with_gpus) for pair in zip(self._hosts, answers, strict=True)
        ]
        return findings + check_wheelhouse(self.options.wheelhouse), infos

    def measure_data(self) -> DataSize | None:
        first = self.connection_to(self._resolve(self._hosts[0]))
        return size_on_node(self.options, first) or super().measure_data()

    def stage(self, plan: Plan, user: User) -> str | None:
        return data.stage(plan, user, str(data.packs_folder()))

    def acquire(self, launch: Launch, run: RunContext, log: Log) -> tuple[list[Node], Plan]:
        return self._lay_out(launch, run.record.id), launch.plan

    def try_nodes(self, launch: Launch) -> Finding:
        connections = [self.connection_to(self._resolve(host)) for host in self._hosts]
        return self.try_on(
            launch, self._lay_out(launch, "doctor"), lambda node: connections[node.rank]
        )

    def open_route(self, run: RunContext, host: str) -> Endpoint:
        return self._resolve(parse_host(host, "host"))

    @staticmethod
    def load(record: RunRecord, folder: Path) -> RunRecord:
        return data.with_moved_pack(record)

    @cached_property
    def _hosts(self) -> list[Host]:
        options = self.options
        if not options.hosts:
            raise UsageError("--provider ssh needs hosts", "give --hosts FILE, one host a line")
        hosts = read_hosts(options.hosts)
        if (options.machines or 0) > len(hosts):
            raise UsageError(
                f"--machines is {options.machines}, and {options.hosts} lists {len(hosts)}",
                "list more hosts, or leave --machines out",
            )
        return hosts[: options.machines]

    def _lay_out(self, launch: Launch, run_id: str) -> list[Node]:
        pairs = enumerate(zip(self._hosts, launch.plan.fleet.resolved, strict=True))
        return [lay_out(launch, run_id, rank, str(host), info) for rank, (host, info) in pairs]

    def _resolve(self, host: Host) -> Endpoint:
        ours = self.options
        return resolve(host, key_file=ours.ssh_key, known_hosts=ours.known_hosts, jump=ours.jump)

    def _node_configs(
        self, infos: list[HostInfo], each: int, on_gpu: bool
    ) -> tuple[NodeConfig, ...]:
        addresses = cluster_addresses(infos, self.options.master_addr, self.options.interface)
        nodes = []
        for info, address in zip(infos, addresses, strict=True):
            sharing = each * sum(other["kernel"] == info["kernel"] for other in infos)
            threads = 1 if on_gpu else max(1, info["cores"] // sharing)
            env = REMOTE_ENV | {"OMP_NUM_THREADS": str(threads)}
            interface = self.options.interface or interface_of(info, address)
            nodes.append(NodeConfig(info["executable"], address, env, interface))
        return tuple(nodes)

    def _judge(self, host: Host, answer: HostInfo | Error, with_gpus: bool) -> Finding:
        name, interface = str(host), self.options.interface
        if isinstance(answer, Error):
            return Finding(name, "failure", answer.problem, answer.fix)
        wanted = self.options.gpus_per_machine or host.slots or 1
        if with_gpus and (answer["gpus"] or 0) < wanted:
            has = "nvidia-smi fails" if answer["gpus"] is None else f"it has {answer['gpus']} GPUs"
            fix = "repair or drop this host; or train on CPUs, with `-- --device cpu`"
            return Finding(name, "failure", f"{has}, and the run needs {wanted}", fix)
        if interface and interface not in answer["interfaces"]:
            fix = f"give one of: {', '.join(answer['interfaces'])}"
            return Finding(name, "failure", f"it has no interface {interface}", fix)
        return Finding(name, "ok", f"{answer['gpus'] or 0} GPUs, {answer['cores']} cores")
