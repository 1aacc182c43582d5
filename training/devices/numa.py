"""Finds the CPU cores on the same NUMA node as a GPU."""

from pathlib import Path

_PCI_DEVICES = Path("/sys/bus/pci/devices")


def cores_to_bind(
    buses: list[str], local_rank: int, allowed: set[int], devices: Path = _PCI_DEVICES
) -> set[int]:
    """Returns the allowed cores nearest to a rank's GPU. `buses` has each rank's PCI address.

    Returns all of `allowed` if binding would leave the rank less than an even share of them.
    """
    try:
        masks = [
            int((devices / bus / "local_cpus").read_text().replace(",", ""), 16) for bus in buses
        ]
    except OSError:  # a container may hide them
        return allowed
    mine = masks[local_rank]
    near = {core for core in allowed if mine >> core & 1}
    return near if len(near) // masks.count(mine) >= max(1, len(allowed) // len(buses)) else allowed
