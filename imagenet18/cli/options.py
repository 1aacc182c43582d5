"""Options that several commands share, declared once."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, Literal

from typer import Argument, Option

from imagenet18.plan.options import Options
from imagenet18.recipe.rings import MAX_GPUS_PER_MACHINE, MAX_MACHINES
from imagenet18.recipe.settings import MAX_EPOCHS

Json = Annotated[bool, Option("--json", help="Print one JSON document and nothing else.")]
Yes = Annotated[bool, Option("--yes", "-y", help="Do not ask before spending or deleting.")]
RunName = Annotated[str | None, Argument(metavar="[RUN]", help="Left out, the newest run.")]
Machines = Annotated[int | None, Option(min=1, max=MAX_MACHINES, help="How many machines.")]
GpusPerMachine = Annotated[
    int | None, Option(min=1, max=MAX_GPUS_PER_MACHINE, help="On a CPU, processes.")
]
Epochs = Annotated[int | None, Option(min=1, max=MAX_EPOCHS, help="Stretch the schedule to this.")]


def _text(metavar: str, about: str) -> Any:
    return Annotated[str | None, Option(metavar=metavar, help=about)]


# Each key is a field of `Options`, which holds its default.
LAUNCH: dict[str, Any] = {
    "provider": Annotated[Literal["aws", "ssh", "local"], Option(help="Where the nodes are.")],
    "machines": Machines,
    "gpus_per_machine": GpusPerMachine,
    "name": Annotated[str, Option(metavar="TEXT", help="The run is called NAME-MACHINES.")],
    "schedule": _text("NAME|FILE", "Left out, the recipe nearest to the fleet's size."),
    "data": _text("DATA", "A folder, node:PATH, demo or synthetic."),
    "epochs": Epochs,
    "target_top5": Annotated[
        float | None, Option(min=0.001, max=100, help="End at this accuracy, on any data.")
    ],
    "early_stop": Annotated[bool, Option(help="End when the target is reached.")],
    "rings": Annotated[Literal["recipe", "none"], Option(help="Ring orders for NCCL.")],
    "launcher": Annotated[Literal["launch", "torchrun"], Option(help="Which of torch's.")],
    "master_addr": _text("ADDRESS", "Node 0, as the other nodes reach it."),
    "instance_type": Annotated[str, Option(metavar="TYPE", help="AWS: the machine to rent.")],
    "hosts": _text("FILE", "SSH: [user@]host[:port] a line."),
    "python": _text("PATH", "The nodes' Python, with torch installed."),
    "trainer_flags": Annotated[list[str] | None, Argument(metavar="[-- TRAINER FLAGS]")],
}


def with_options(declared: dict[str, Any]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Shows typer the `declared` options, and hands them to the command as one `options`."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        def wrapper(**given: Any) -> None:
            chosen = {name: given.pop(name) for name in declared}
            frozen: dict[str, Any] = {
                k: tuple(v) if isinstance(v, list) else v for k, v in chosen.items()
            }
            command(Options(**{k: v for k, v in frozen.items() if v is not None}), **given)

        defaults = {k: None if v == () else v for k, v in vars(Options()).items()}
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        parameters = [
            inspect.Parameter(name, kind, default=defaults[name], annotation=annotation)
            for name, annotation in declared.items()
        ] + list(inspect.signature(command).parameters.values())[1:]
        wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {p.name: p.annotation for p in parameters}
        wrapper.__doc__ = command.__doc__
        return wrapper

    return decorate
