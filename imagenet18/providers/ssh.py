"""The user's own hosts."""

from imagenet18.errors import UsageError
from imagenet18.plan.fleet import DATA_PLACEHOLDER, Fleet, NodeFacts
from imagenet18.plan.options import Options
from imagenet18.plan.plan import Plan
from imagenet18.providers.hosts import read_hosts


class SshProvider:
    def describe(self, options: Options, tuned_machines: int | None, device: str | None) -> Fleet:
        if not options.hosts:
            raise UsageError("--provider ssh needs hosts", "give --hosts FILE, one host a line")
        hosts = read_hosts(options.hosts)
        each = options.gpus_per_machine or min(host.slots or 1 for host in hosts)
        return Fleet(
            summary=f"{len(hosts)} x {each}, over SSH: {', '.join(map(str, hosts))}",
            nodes=(NodeFacts(options.python or "python3"),) * len(hosts),
            gpus_per_machine=each,
            on_gpu=device != "cpu",
            data=(options.data or DATA_PLACEHOLDER).removeprefix("node:"),
            setup=("connect to every host",),
        )

    def check(self, plan: Plan) -> None:
        raise UsageError("this release can only plan for SSH hosts", "add --dry-run")
