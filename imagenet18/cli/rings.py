from typing import Annotated

from typer import Option

from imagenet18.cli.options import Json
from imagenet18.json_output import print_json
from imagenet18.recipe.rings import MAX_GPUS_PER_MACHINE, MAX_MACHINES
from imagenet18.views.rings import print_rings, rings_document


def rings(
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
