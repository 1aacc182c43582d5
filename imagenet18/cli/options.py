"""Options that several commands share, declared once."""

import inspect
import sys
from collections.abc import Callable
from typing import Annotated, Any, Literal

from typer import Argument, BadParameter, Option

from imagenet18.paths import runs_folder
from imagenet18.plan.instances import INSTANCE_TYPES
from imagenet18.plan.options import MACHINE_OPTIONS, Options
from imagenet18.recipe.catalog import builtin_names
from imagenet18.recipe.rings import MAX_GPUS_PER_MACHINE, MAX_MACHINES
from imagenet18.recipe.settings import MAX_EPOCHS


def _run_names() -> list[str]:
    return sorted(path.name for path in runs_folder().glob("*"))


def _in_s3(value: str | None) -> str | None:
    if value and not value.startswith("s3://"):
        raise BadParameter("it takes s3://BUCKET/PREFIX. A file to write is named with -o.")
    return value


Json = Annotated[bool, Option("--json", help="Print one JSON document and nothing else.")]
Yes = Annotated[bool, Option("--yes", "-y", help="Do not ask before spending or deleting.")]
Detach = Annotated[bool, Option(help="Return once training can go on alone.")]
DryRun = Annotated[bool, Option(help="Print the plan and each node's command.")]
RunName = Annotated[
    str | None, Argument(metavar="RUN", help="Left out, the newest run.", autocompletion=_run_names)
]
RunNames = Annotated[
    list[str] | None,
    Argument(metavar="RUN", help="Several are overlaid.", autocompletion=_run_names),
]
TrainerFlags = Annotated[
    list[str] | None, Argument(metavar="-- TRAINER FLAGS", help="Such as --arch or --precision.")
]
Machines = Annotated[int | None, Option(min=1, max=MAX_MACHINES, help="How many machines.")]
GpusPerMachine = Annotated[
    int | None, Option(min=1, max=MAX_GPUS_PER_MACHINE, help="On a CPU, processes.")
]
Epochs = Annotated[int | None, Option(min=1, max=MAX_EPOCHS, help="Stretch the schedule to this.")]
MaxSide = Annotated[
    int | None, Option(min=8, help="In a pack, shrink each image's long side to this.")
]
Profile = Annotated[str | None, Option(metavar="NAME", help="AWS: the credentials to use.")]


def _text(metavar: str, about: str, **more: Any) -> Any:
    return Annotated[str | None, Option(metavar=metavar, help=about, **more)]


def _texts(metavar: str, about: str) -> Any:
    return Annotated[list[str] | None, Option(metavar=metavar, help=f"{about} May be repeated.")]


def _switch(about: str) -> Any:
    return Annotated[bool, Option(help=about)]


# Each key is a field of `Options`, which holds its default.
WHERE: dict[str, Any] = {
    "profile": Profile,
    "region": _text("NAME", "AWS: the region."),
    "output": _text(
        "s3://...", "AWS: where results go, in place of imagenet18's own bucket.", callback=_in_s3
    ),
}
SIZING: dict[str, Any] = {
    "provider": Annotated[Literal["aws", "ssh", "local"], Option(help="Where the nodes are.")],
    "machines": Machines,
    "gpus_per_machine": GpusPerMachine,
    "schedule": _text(
        "NAME|FILE",
        "Left out, the recipe nearest to the fleet's size.",
        autocompletion=builtin_names,
    ),
    "data": _text("DATA", "A folder, s3://PREFIX, node:PATH, demo or synthetic."),
    "epochs": Epochs,
    "target_top5": Annotated[
        float | None, Option(min=0.001, max=100, help="End at this accuracy, on any data.")
    ],
    "early_stop": _switch("End when the target is reached."),
    "hosts": _text("FILE", "SSH: [user@]host[:port] a line."),
    "instance_type": _text(
        "TYPE", "AWS: the machine to rent.", autocompletion=lambda: list(INSTANCE_TYPES)
    ),
    "spot": _switch("AWS: spare capacity, cheaper, and EC2's to take back."),
    **WHERE,
    "trainer_flags": TrainerFlags,
}
LAUNCH: dict[str, Any] = SIZING | {
    "name": _text("TEXT", "The run is called NAME-MACHINES."),
    "max_side": MaxSide,
    "rings": Annotated[
        Literal["recipe", "striped", "none"], Option(help="How gradients go round.")
    ],
    "launcher": Annotated[Literal["launch", "torchrun"], Option(help="Which of torch's.")],
    "master_addr": _text("ADDRESS", "Node 0, as the other nodes reach it."),
    "interface": _text("NAME", "The nodes' network interface for training."),
    "max_restarts": Annotated[int, Option(min=0, max=100, help="After a crash or a lost machine.")],
    "stall_timeout": _text("TIME", "End an attempt that makes no progress for this long."),
    "max_cost": Annotated[
        float | None, Option(min=0, max=1e7, metavar="USD", help="AWS: for all attempts together.")
    ],
    "max_hours": Annotated[
        float | None, Option(min=0, max=1e4, help="AWS: for all attempts together.")
    ],
    "keep": _text("TIME", "AWS: keep the machines this long after the end."),
    "zone": _text("NAME", "AWS: the only zone to try."),
    "subnet": _texts("ID", "AWS: in place of the default VPC's."),
    "security_group": _texts("ID", "AWS: in place of a group made for the run."),
    "tag": _texts("KEY=VALUE", "AWS: put on all that is made for the run."),
    "ami": _text("ID", "AWS: in place of the Deep Learning AMI."),
    "disk_gb": Annotated[int | None, Option(min=8, max=65_536, help="AWS: the root disk.")],
    "capacity_reservation": _text("ID", "AWS: a reservation or a Capacity Block."),
    "instance_profile": _text("NAME", "AWS: in place of imagenet18's own."),
    "ssh_cidr": _text("CIDR", "AWS: who may connect. Left out, this computer's address."),
    "private_ips": _switch("AWS: no public addresses."),
    "efa": Annotated[Literal["off", "one", "all"], Option(help="AWS: how many EFA interfaces.")],
    "placement_group": _switch("AWS: put the machines close together."),
    "ssh_key": _text("FILE", "SSH: the key to log in with."),
    "known_hosts": _text("FILE", "SSH: in place of ~/.ssh/known_hosts."),
    "jump": _text("HOST", "SSH and AWS: a jump host."),
    "python": _text("PATH", "The nodes' Python, with torch installed."),
    "workdir": _text("PATH", "SSH and AWS: the nodes' folder for code, caches and results."),
    "wheelhouse": _text("FOLDER", "SSH and AWS: wheels for the packages that a node lacks."),
}
# What a later attempt may do differently, and still be the same run.
CHANGEABLE: dict[str, Any] = {
    name: LAUNCH[name]
    for name in (
        *("machines", "gpus_per_machine", "max_restarts", "stall_timeout", "max_cost", "max_hours"),
        *MACHINE_OPTIONS,
        *("hosts", "master_addr", "interface"),
    )
}

_Command = Callable[..., None]


def with_options(declared: dict[str, Any]) -> Callable[[_Command], _Command]:
    """Shows typer the `declared` options, and hands them to the command as its first argument."""
    defaults = {k: None if v == () else v for k, v in vars(Options()).items()}
    return _gathering(declared, defaults, Options.of)


def with_changes(declared: dict[str, Any]) -> Callable[[_Command], _Command]:
    """The same, but the command gets a dictionary of only those that were given."""

    def given(values: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in values.items() if value is not None}

    return _gathering(declared, dict.fromkeys(declared), given)


def _gathering(
    declared: dict[str, Any], defaults: dict[str, Any], gather: Callable[[dict[str, Any]], Any]
) -> Callable[[_Command], _Command]:
    def decorate(command: _Command) -> _Command:
        def wrapper(**given: Any) -> None:
            command(gather({name: given.pop(name) for name in declared}), **given)

        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        _, *parameters = inspect.signature(command).parameters.values()
        parameters += [
            inspect.Parameter(name, kind, default=defaults[name], annotation=annotation)
            for name, annotation in declared.items()
        ]
        wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {p.name: p.annotation for p in parameters}
        wrapper.__name__ = command.__name__
        wrapper.__doc__ = command.__doc__
        return wrapper

    return decorate


def split_at_dashes(run: str | None, rest: list[str] | None) -> tuple[str | None, list[str]]:
    """With RUN left out, the parser takes the first word after `--` for it."""
    after = sys.argv[sys.argv.index("--") + 1 :] if "--" in sys.argv else []
    if run is not None and [run, *(rest or [])] == after:
        return None, after
    return run, rest or []
