"""Shows the rings: their orders, the links that they share, and the hops that leave NVLink."""

import textwrap
from collections import Counter
from itertools import pairwise
from typing import Any

from imagenet18.recipe.rings import NVLINKS, gpu_orders, links, machine_orders, rings
from imagenet18.text import say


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
