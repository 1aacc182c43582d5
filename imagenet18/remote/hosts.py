"""Reads the file of hosts, and chooses the address and the interface that each trains over."""

import re
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import IPv4Interface, ip_address
from pathlib import Path
from typing import TypedDict

from imagenet18.documents import read_text
from imagenet18.errors import UsageError
from imagenet18.recipe.rings import MAX_GPUS_PER_MACHINE, MAX_MACHINES

_HOST = re.compile(
    r"(?:(?P<user>\w[\w.@\\$-]*)@)?"
    r"(?:(?:(?P<name>\w[\w.-]*)|\[(?P<bracketed>[\da-fA-F:]+)\])(?::(?P<port>\d{1,5}))?"
    r"|(?P<bare>[\da-fA-F]*(?::[\da-fA-F]*){2,}))"
)


@dataclass(frozen=True)
class Host:
    name: str
    user: str | None = None
    port: int | None = None
    slots: int | None = None

    def __str__(self) -> str:
        name = f"[{self.name}]" if ":" in self.name else self.name
        user = f"{self.user}@" if self.user else ""
        port = f":{self.port}" if self.port else ""
        return f"{user}{name}{port}"


def parse_host(text: str, place: str, slots: int | None = None) -> Host:
    found = _HOST.fullmatch(text.removeprefix("ssh://"))
    if not found or not 0 < int(found["port"] or 22) < 65536:
        raise UsageError(f"{place}: {text[:80]!r} is not a host", "write [user@]host[:port]")
    name = found["name"] or found["bracketed"] or found["bare"]
    return Host(name, found["user"], int(found["port"]) if found["port"] else None, slots)


def read_hosts(path: str) -> list[Host]:
    hosts: list[Host] = []
    first_line: dict[tuple[str, int], int] = {}
    for number, line in enumerate(read_text(Path(path).expanduser()).split("\n"), 1):
        words = re.sub(r"\s*=\s*", "=", line.partition("#")[0]).split()
        if not words:
            continue
        place = f"{path}, line {number}"
        host = parse_host(words[0].strip("\"'"), place, _slots(words[1:], place))
        key = (host.name.lower(), host.port or 22)
        if first_line.setdefault(key, number) != number:
            raise UsageError(
                f"{place}: {host.name} is already on line {first_line[key]}",
                "list each host once; slots=N says how many GPUs it has",
            )
        hosts.append(host)
    if not 1 <= len(hosts) <= MAX_MACHINES:
        raise UsageError(
            f"{path} lists {len(hosts)} hosts", f"list 1 to {MAX_MACHINES}, one a line"
        )
    return hosts


def _slots(words: list[str], place: str) -> int | None:
    slots = None
    for word in words:
        key, _, value = word.lower().partition("=")
        if key not in ("slots", "max_slots", "max-slots") or not value.isdecimal():
            raise UsageError(f"{place}: unexpected {word[:80]!r}", "write one host a line")
        if key == "slots":
            slots = int(value)
    if slots is not None and not 1 <= slots <= MAX_GPUS_PER_MACHINE:
        raise UsageError(f"{place}: slots={slots}", f"give 1 to {MAX_GPUS_PER_MACHINE} GPUs")
    return slots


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
