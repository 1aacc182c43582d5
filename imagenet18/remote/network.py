"""Chooses the address and the interface that each node trains over."""

from contextlib import suppress
from ipaddress import IPv4Interface, ip_address
from typing import TypedDict


class HostInfo(TypedDict):
    """What host_info.py prints."""

    python: list[int]
    executable: str
    home: str
    workdir: str
    writable: bool
    kernel: str
    ssh_address: str
    interfaces: dict[str, str]
    gpus: int | None
    cores: int


_VIRTUAL = ("docker", "veth", "virbr", "br-", "cni", "flannel", "cali", "tailscale", "tun", "wg")


def cluster_addresses(
    nodes: list[HostInfo], master: str | None, interface: str | None
) -> list[str]:
    """Returns addresses in a network that all nodes share, or else those that SSH reached."""
    reached = [str(node["ssh_address"]) for node in nodes]
    tables = [_interfaces(node) for node in nodes]
    if interface:
        return [
            str(t[interface].ip) if interface in t else a
            for t, a in zip(tables, reached, strict=True)
        ]
    if len({node["kernel"] for node in nodes}) == 1 and all(map(_is_loopback, reached)):
        return reached  # one machine, so these are not tunnels
    real = [
        {found.network: found for name, found in table.items() if not name.startswith(_VIRTUAL)}
        for table in tables
    ]
    shared = [
        [str(networks[network].ip) for networks in real]
        for network in real[0]
        if not network.is_loopback and all(network in networks for networks in real)
    ]
    # The same address on two hosts means a private bridge on each, not a link between them.
    usable = [addresses for addresses in shared if len(set(addresses)) == len(nodes)]
    usable.sort(key=lambda a: (a[0] != master, not ip_address(a[0]).is_private, a[0] != reached[0]))
    return usable[0] if usable and master != reached[0] else reached


def interface_of(node: HostInfo, address: str) -> str | None:
    for name, found in _interfaces(node).items():
        if str(found.ip) == address or (found.ip.is_loopback and _is_loopback(address)):
            return name
    return None


def _interfaces(node: HostInfo) -> dict[str, IPv4Interface]:
    return {name: IPv4Interface(text) for name, text in node["interfaces"].items()}


def _is_loopback(address: str) -> bool:
    with suppress(ValueError):
        return ip_address(address).is_loopback
    return False
