"""The recipe's ring orders. A ring visits the machines in one order, and their GPUs in another."""

from math import gcd

MAX_MACHINES = 64
MAX_GPUS_PER_MACHINE = 8

# With stripes: NCCL must use rings for their order to matter, and must launch the work of several
# communicators in the host's order, or they can deadlock.
STRIPING_ENV = {"NCCL_ALGO": "allreduce:ring", "NCCL_LAUNCH_ORDER_IMPLICIT": "1"}

# The GPUs of a p3.16xlarge that share an NVLink: two fully linked fours, and a link across.
NVLINKS = {
    (a, b) for a in range(8) for b in range(8) if a != b and (a // 4 == b // 4 or a % 4 == b % 4)
}


def machine_orders(machines: int) -> list[list[int]]:
    """Returns no order for one machine, two for two or three machines, and else four."""
    if machines == 1:
        return []
    ascending = list(range(machines))
    skipping = _skipping(machines)
    orders = [ascending, ascending[::-1], skipping, skipping[::-1]]
    return orders if machines >= 4 else orders[:2]


def gpu_orders(gpus: int) -> list[list[int]]:
    ascending = list(range(gpus))
    half = gpus // 2
    halves_reversed = ascending[:half][::-1] + ascending[half:][::-1]
    return [ascending, ascending[::-1], halves_reversed, _skipping(gpus)]


def rings(machines: int, gpus: int) -> list[list[int]]:
    """Returns each ring as a list of global ranks."""
    orders = zip(machine_orders(machines), gpu_orders(gpus), strict=False)
    return [
        [machine * gpus + gpu for machine in machine_order for gpu in gpu_order]
        for machine_order, gpu_order in orders
    ]


def nccl_rings(machines: int, gpus: int) -> str:
    return " | ".join(" ".join(map(str, ring)) for ring in rings(machines, gpus))


def links(order: list[int]) -> list[tuple[int, int]]:
    """Returns each hop of a ring, including the last one back to the first."""
    return list(zip(order, [*order[1:], order[0]], strict=True))


def _skipping(count: int) -> list[int]:
    """Returns an order that avoids neighbours. The stride must be coprime with the count."""
    strides = (stride for stride in range(3, count - 1) if gcd(stride, count) == 1)
    if stride := 5 if count == 16 else next(strides, None):
        return [index * stride % count for index in range(count)]
    return [*range(0, count, 2), *range(1, count, 2)]
