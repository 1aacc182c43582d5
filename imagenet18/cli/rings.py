from imagenet18.cli.options import GpusPerMachine, Json, Machines
from imagenet18.recipe import rings as recipe
from imagenet18.views.text import print_json, say


def rings(
    machines: Machines = 16, gpus_per_machine: GpusPerMachine = 8, json: Json = False
) -> None:
    """Print the recipe's ring orders.

    \b
    Example: imagenet18 rings --machines 4
    """
    machines, gpus = machines or 16, gpus_per_machine or 8
    if json:
        print_json({"rings": recipe.rings(machines, gpus)})
        return
    orders = zip(recipe.machine_orders(machines), recipe.gpu_orders(gpus), strict=False)
    for number, (machine_order, gpu_order) in enumerate(orders, 1):
        say(f"Ring {number}  machines {' '.join(map(str, machine_order))}")
        say(f"        GPUs     {' '.join(map(str, gpu_order))}")
    say(f"\nNCCL_RINGS='{recipe.nccl_rings(machines, gpus)}'" if machines > 1 else "No rings.")
