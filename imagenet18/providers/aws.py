"""EC2."""

from imagenet18.errors import UsageError
from imagenet18.plan.fleet import DATA_PLACEHOLDER, Fleet, NodeFacts
from imagenet18.plan.options import Options
from imagenet18.plan.plan import Plan


class AwsProvider:
    def describe(self, options: Options, tuned_machines: int | None, device: str | None) -> Fleet:
        machines, each = options.machines or tuned_machines or 16, options.gpus_per_machine or 8
        return Fleet(
            summary=f"{machines} x {options.instance_type}",
            nodes=(NodeFacts(options.python or "/opt/pytorch/bin/python"),) * machines,
            gpus_per_machine=each,
            on_gpu=device != "cpu",
            data=(options.data or DATA_PLACEHOLDER).removeprefix("node:"),
            setup=("rent the machines",),
            instance_type=options.instance_type,
        )

    def check(self, plan: Plan) -> None:
        raise UsageError("this release can only plan for AWS", "add --dry-run")
