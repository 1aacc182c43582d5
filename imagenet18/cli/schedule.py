from typing import Annotated

import typer
from typer import Argument, Option

from imagenet18.cli.options import Epochs, Json
from imagenet18.json_output import print_json
from imagenet18.recipe.architectures import check_sizes
from imagenet18.recipe.catalog import builtin_names, load_schedule, summary
from imagenet18.recipe.epochs import apply_config
from imagenet18.recipe.rings import MAX_GPUS_PER_MACHINE, MAX_MACHINES
from imagenet18.recipe.schedule import IMAGENET_TRAIN_IMAGES, stretch
from imagenet18.recipe.settings import TrainConfig, combine, override
from imagenet18.text import plural, say, say_wrapped, warn
from imagenet18.views.schedule import epoch_row, print_lr_curve, print_phases

app = typer.Typer(help="List, show and check schedules.", no_args_is_help=True)

Name = Annotated[str, Argument(metavar="NAME|FILE", help="A built-in schedule's name, or a file.")]


@app.command("list")
def list_schedules(json: Json = False) -> None:
    """List the built-in schedules.

    \b
    Example: imagenet18 schedule list
    """
    rows = [
        {"name": name, "epochs": load_schedule(name).epochs, "summary": summary(name)}
        for name in builtin_names()
    ]
    if json:
        print_json({"schedules": rows})
    else:
        for row in rows:
            say_wrapped(str(row["summary"]), f"{row['name']:<10}")


@app.command()
def show(
    schedule: Name,
    machines: Annotated[
        int | None,
        Option(
            min=1, max=MAX_MACHINES, help="The number of machines.", show_default="the schedule's"
        ),
    ] = None,
    gpus_per_machine: Annotated[
        int | None,
        Option(
            min=1,
            max=MAX_GPUS_PER_MACHINE,
            help="The GPUs in each machine.",
            show_default="the schedule's",
        ),
    ] = None,
    epochs: Epochs = None,
    images: Annotated[
        int, Option(min=1, help="The number of training images.")
    ] = IMAGENET_TRAIN_IMAGES,
    json: Json = False,
) -> None:
    """Show a schedule's phases and learning rate, on its own fleet or another.

    \b
    Example: imagenet18 schedule show 16 --machines 12
    """
    loaded = stretch(load_schedule(schedule), epochs)
    machines = machines or loaded.machines or 1
    gpus = gpus_per_machine or loaded.gpus_per_machine
    tuned = loaded.trainer
    # A model's limits are for `check`.
    config = TrainConfig(**override(tuned, {"epochs": epochs, "arch": TrainConfig.arch}))
    _, resolved = apply_config(loaded, config, machines * gpus, images)
    for warning in loaded.warnings:
        warn(f"Warning: {warning}")
    if json:
        about = {"machines": machines, "gpus_per_machine": gpus, "target_top5": loaded.target_top5}
        rows = [epoch_row(epoch, images) for epoch in resolved]
        print_json(about | {"trainer": tuned, "epochs": rows})
        return
    say(f"{loaded.name}: {loaded.epochs} epochs of {images:,} images on {machines} x {gpus} GPUs\n")
    print_phases(resolved, images, config.no_crop)
    say()
    print_lr_curve(resolved)


@app.command()
def check(schedule: Name, json: Json = False) -> None:
    """Check a schedule, and name the phase and the fix if it is wrong.

    \b
    Example: imagenet18 schedule check mine.yaml
    """
    loaded = load_schedule(schedule)
    check_sizes(combine(loaded.trainer, {}, on_gpu=True).arch, loaded.data)
    for warning in loaded.warnings:
        warn(f"Warning: {warning}")
    if json:
        counts = {"epochs": loaded.epochs, "data_phases": len(loaded.data)}
        print_json({"ok": True, "schedule": loaded.name, **counts, "warnings": loaded.warnings})
    else:
        phases = plural(len(loaded.data), "data phase")
        say(f"{loaded.name} is valid: {plural(loaded.epochs, 'epoch')}, {phases}.")
