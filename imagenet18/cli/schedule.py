"""`schedule` and `rings`: the commands that show the recipe."""

import textwrap
from collections import Counter
from itertools import pairwise
from typing import Annotated, Any

import typer
from typer import Argument, Option

from imagenet18.cli.options import Given, Json, flags_for, with_flags
from imagenet18.json_output import print_json
from imagenet18.recipe.architectures import check_sizes
from imagenet18.recipe.catalog import builtin_names, load_schedule, summary
from imagenet18.recipe.epochs import apply_config
from imagenet18.recipe.rings import (
    MAX_GPUS_PER_MACHINE,
    MAX_MACHINES,
    NVLINKS,
    gpu_orders,
    links,
    machine_orders,
    rings,
)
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
@with_flags(flags_for(["epochs"], "Options"))
def show(
    given: Given,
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
    images: Annotated[
        int, Option(min=1, help="The number of training images.")
    ] = IMAGENET_TRAIN_IMAGES,
    json: Json = False,
) -> None:
    """Show a schedule's phases and learning rate, on its own fleet or another.

    \b
    Example: imagenet18 schedule show 16 --machines 12
    """
    epochs = given.values.get("epochs")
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


def draw_rings(
    machines: Annotated[int, Option(min=1, max=MAX_MACHINES, help="The number of machines.")] = 16,
    gpus_per_machine: Annotated[
        int, Option(min=1, max=MAX_GPUS_PER_MACHINE, help="The GPUs in each machine.")
    ] = 8,
    json: Json = False,
) -> None:
    """Draw the recipe's ring orders.

    \b
    Example: imagenet18 rings --machines 4
    """
    document = rings_document(machines, gpus_per_machine)
    if json:
        print_json(document)
    else:
        print_rings(document)


def rings_document(machines: int, gpus: int) -> dict[str, Any]:
    orders = machine_orders(machines)
    inside = gpu_orders(gpus)[: len(orders)]
    uses = Counter(hop for order in orders for hop in links(order))
    return {
        "rings": rings(machines, gpus),
        "machine_orders": orders,
        "gpu_orders": inside,
        "links": len(uses),
        "shared_links": sum(count > 1 for count in uses.values()),
        "hops_off_nvlink": [
            [hop for hop in pairwise(order) if hop not in NVLINKS] for order in inside
        ],
    }


def print_rings(document: dict[str, Any]) -> None:
    if not document["rings"]:
        say("One machine has no rings to order: NCCL finds its own way among the GPUs.")
        return
    each = zip(
        document["machine_orders"], document["gpu_orders"], document["hops_off_nvlink"], strict=True
    )
    for number, (machines, gpus, off) in enumerate(each, 1):
        around = " → ".join(map(str, [*machines, machines[0]]))
        label = f"Ring {number}  machines  "
        say(textwrap.fill(around, 80, initial_indent=label, subsequent_indent=" " * len(label)))
        hops = "".join(f" {'⇢' if hop in off else '→'} {hop[1]}" for hop in pairwise(gpus))
        say(f"        GPUs      {gpus[0]}{hops}\n")
    say(
        f"They use {document['links']} one-way links between machines, "
        f"and share {document['shared_links']} of them."
    )
    if count := sum(map(len, document["hops_off_nvlink"])):
        say(f"⇢ marks the {count} hops that leave NVLink on a p3.16xlarge.")
