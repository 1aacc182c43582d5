"""The user's own hosts. Nothing here uses sudo, changes the system or powers anything off."""

from functools import cached_property
from typing import TYPE_CHECKING

from imagenet18.errors import Error, UsageError
from imagenet18.formats.record import Machine
from imagenet18.parallel import in_parallel
from imagenet18.plan.fleet import (
    MASTER_PLACEHOLDER,
    REMOTE_ENV,
    Finding,
    Fleet,
    NodeFacts,
    place_data,
)
from imagenet18.plan.network import Facts, cluster_addresses, interface_of
from imagenet18.plan.options import Options
from imagenet18.plan.plan import Plan
from imagenet18.providers.base import Ledger, Provider, Tell
from imagenet18.providers.nodes import ask_facts, lay_out, packages_command
from imagenet18.recipe.rings import MAX_GPUS_PER_MACHINE
from imagenet18.remote.endpoint import Endpoint, resolve
from imagenet18.remote.hosts import Host, parse_host, read_hosts

if TYPE_CHECKING:
    from imagenet18.remote.ssh import SshNode

_DATA_CACHE = "../../../data"  # <workdir>/data, from a node's folder
_COMPILE_CACHE = "../../../compile-cache"


class SshProvider(Provider):
    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._python = options.python or "python3"
        self._nodes: dict[str, SshNode] = {}
        self._facts: list[Facts] = []

    def describe(self, tuned_machines: int | None, device: str | None) -> Fleet:
        options = self.options
        hosts = self._hosts
        facts = self._facts
        fewest = min((node["gpus"] or 0 for node in facts), default=None)
        on_gpu = device == "cuda" or (device is None and fewest != 0)
        slots = min((host.slots for host in hosts if host.slots), default=None)
        found = min(fewest or 1, MAX_GPUS_PER_MACHINE) if on_gpu else 1
        each = options.gpus_per_machine or slots or found
        data, source = place_data(options.data, _DATA_CACHE)
        unit = "GPU" if on_gpu else "CPU process"
        unasked = "GPUs are counted at launch; a host with none trains on its CPU, in fp32."
        return Fleet(
            summary=f"{len(hosts)} x {each} {unit}, over SSH: {', '.join(map(str, hosts))}",
            nodes=self._node_facts(each, on_gpu),
            gpus_per_machine=each,
            on_gpu=on_gpu,
            data=data,
            compile_cache=_COMPILE_CACHE,
            data_source=source,
            setup=(
                "connect to every host, check its key, and find its GPUs, address and interface",
                f"install any missing Python packages under {options.workdir}, with no sudo",
            ),
            notes=() if facts else (unasked,),
            keeps_a_spare=len(hosts) > 1,
        )

    def check(self, plan: Plan) -> list[Finding]:
        def ask(host: Host) -> Facts | Error:
            try:
                node = self._node(str(host))
                return ask_facts(node, self._python, self.options.workdir, str(host))
            except Error as error:
                return error

        places = [(e.address, e.port, e.jump) for e in map(self._resolve, map(str, self._hosts))]
        findings = [
            Finding(str(host), "failure", f"it is {self._hosts[first]} again", "list it once")
            for index, host in enumerate(self._hosts)
            if (first := places.index(places[index])) != index
        ]
        answers = in_parallel(ask, self._hosts)
        facts = [answer for answer in answers if not isinstance(answer, Error)]
        self._facts = facts if len(facts) == len(answers) else []
        with_gpus = plan.settings.device != "cpu" and any(f["gpus"] != 0 for f in facts)
        return findings + [
            self._judge(host, answer, with_gpus)
            for host, answer in zip(self._hosts, answers, strict=True)
        ]

    def acquire(self, plan: Plan, run: Ledger, tell: Tell) -> list[Machine]:
        return [
            lay_out(plan, run.record.id, rank, str(host), facts)
            for rank, (host, facts) in enumerate(zip(self._hosts, self._facts, strict=True))
        ]

    def connect(self, run: Ledger, machine: Machine) -> "SshNode":
        return self._node(machine.host)

    def setup_commands(self, plan: Plan, machine: Machine) -> list[list[str]]:
        from_s3 = (plan.fleet.data_source or "").startswith("s3://")
        return [packages_command(plan, machine, from_s3)]

    def endpoint(self, run: Ledger, machine: Machine) -> Endpoint:
        return self._resolve(machine.host)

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

    def _resolve(self, host: str) -> Endpoint:
        options = self.options
        return resolve(
            parse_host(host, "host"),
            key_file=options.ssh_key,
            known_hosts=options.known_hosts,
            jump=options.jump,
        )

    def _node(self, host: str) -> "SshNode":
        from imagenet18.remote.ssh import SshNode

        return self._nodes.setdefault(host, SshNode(self._resolve(host), self._python))

    def _node_facts(self, each: int, on_gpu: bool) -> tuple[NodeFacts, ...]:
        options = self.options
        if not self._facts:
            unknown = NodeFacts(self._python, MASTER_PLACEHOLDER, REMOTE_ENV, options.interface)
            return (unknown,) * len(self._hosts)
        addresses = cluster_addresses(self._facts, options.master_addr, options.interface)
        nodes = []
        for facts, address in zip(self._facts, addresses, strict=True):
            sharing = each * sum(other["kernel"] == facts["kernel"] for other in self._facts)
            threads = 1 if on_gpu else max(1, facts["cores"] // sharing)
            env = REMOTE_ENV | {"OMP_NUM_THREADS": str(threads)}
            interface = options.interface or interface_of(facts, address)
            nodes.append(NodeFacts(facts["program"], address, env, interface))
        return tuple(nodes)

    def _judge(self, host: Host, answer: Facts | Error, with_gpus: bool) -> Finding:
        name = str(host)
        interface = self.options.interface
        if isinstance(answer, Error):
            return Finding(name, "failure", answer.problem, answer.fix)
        wanted = self.options.gpus_per_machine or host.slots or 1
        if with_gpus and (answer["gpus"] or 0) < wanted:
            has = "nvidia-smi fails" if answer["gpus"] is None else f"it has {answer['gpus']} GPUs"
            fix = "mend or drop this host; or train on CPUs, with `-- --device cpu`"
            return Finding(name, "failure", f"{has}, and the run needs {wanted}", fix)
        if interface and interface not in answer["interfaces"]:
            fix = f"give one of: {', '.join(answer['interfaces'])}"
            return Finding(name, "failure", f"it has no interface {interface}", fix)
        return Finding(name, "ok", f"{answer['gpus'] or 0} GPUs, {answer['cores']} cores")
