"""Reads the file of hosts: `[user@]host[:port]` a line, as in an MPI host file."""

import re
from dataclasses import dataclass
from pathlib import Path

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
