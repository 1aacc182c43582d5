from imagenet18.cli.options import GpusPerMachine, Json, Machines
from imagenet18.text import print_json
from imagenet18.views.rings import print_rings, rings_document


def rings(
    machines: Machines = 16, gpus_per_machine: GpusPerMachine = 8, json: Json = False
) -> None:
    """Draw the recipe's ring orders.

    \b
    Example: imagenet18 rings --machines 4
    """
    document = rings_document(machines or 16, gpus_per_machine or 8)
    if json:
        print_json(document)
    else:
        print_rings(document)
