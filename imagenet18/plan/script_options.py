"""Reads `--pip`, `--env` and `--secret`."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from imagenet18.documents import read_text
from imagenet18.errors import UsageError

_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_RESERVED = re.compile(
    r"IMAGENET18_(RESULTS|DATA|ATTEMPT|WORKERS|LAUNCHER_PID|SECRETS|SIGNING_KEY)|PYTHON_EXEC"
    r"|(LOCAL_|GROUP_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)"
)
_MAX_DEPTH = 10
_SHORTEST_SEARCHED_SECRET = 8  # a shorter one would be found by chance


def check_env(text: str) -> None:
    if not (found := re.match(rf"({_NAME})=", text)):
        raise ValueError("write KEY=VALUE, with a KEY of letters, digits and underscores")
    if _RESERVED.fullmatch(found[1]):
        raise ValueError(f"the launcher sets {found[1]} itself")


def parse_env(given: Iterable[str]) -> dict[str, str]:
    return dict(text.split("=", 1) for text in given)


def check_secret(name: str) -> None:
    if not re.fullmatch(_NAME, name):  # it may be the secret itself, so it is not repeated
        fix = "export KEY=VALUE in your shell, and give --secret KEY"
        raise UsageError("--secret takes only a variable's name", fix)
    check_env(f"{name}=")


def read_secrets(names: Iterable[str]) -> dict[str, str]:
    """Returns the secrets' values, from this computer's environment."""
    secrets = {name: os.environ.get(name, "") for name in names}
    if unset := [name for name, value in secrets.items() if not value]:
        raise UsageError(
            f"--secret {unset[0]} is not set here", f"export {unset[0]}, with its value"
        )
    return secrets


def check_for_secrets(content: bytes, place: str, secrets: dict[str, str]) -> None:
    for name, value in secrets.items():
        if len(value) >= _SHORTEST_SEARCHED_SECRET and os.fsencode(value) in content:
            problem = f"{place} holds the value of --secret {name}, and would be stored"
            raise UsageError(problem, f"take it out, and read {name} from the environment")


def read_pip(given: Iterable[str]) -> tuple[str, ...]:
    """Returns the lines of one requirements file, so that a resume needs none of the files."""
    return tuple(line for text in given for line in _expand(text.strip(), Path(), "--pip", 0))


def pip_paths(lines: Iterable[str]) -> list[str]:
    """Returns the files and folders that the requirements name."""
    found = (re.match(r"(?:-e\s*|--editable[\s=]+)?([./][^\s;\[]*)", line) for line in lines)
    return [each[1] for each in found if each]


def _expand(line: str, folder: Path, place: str, depth: int) -> Iterator[str]:
    if found := re.fullmatch(r"(?:-r\s*|--requirement[\s=]+)(.+)", line):
        path = folder / Path(found[1].strip("\"'")).expanduser()
        if depth > _MAX_DEPTH:
            raise UsageError(f"{path} includes itself")
        text = re.sub(r"(?m)(^|\s)#.*", "", read_text(path).replace("\\\n", " "))
        for each in filter(None, map(str.strip, text.split("\n"))):
            yield from _expand(each, path.parent, str(path), depth + 1)
        return
    if re.match(r"-c|--constraint|-r$", line):
        raise UsageError(f"{place}: {line!r} is not supported", "give requirements, or -r FILE")
    if re.fullmatch(r"[\w./-]+\.txt", line):
        raise UsageError(f"{place}: {line} is a file, not a requirement", f"write -r {line}")
    if re.fullmatch(r"\w[\w.+/-]*\.(whl|zip|tar\.gz)", line):
        line = f"./{line}"
    if not re.match(r"-|\.|/|[\w+]+://", line):  # an option, a path or a URL is for pip to judge
        from packaging.requirements import InvalidRequirement, Requirement

        try:
            Requirement(line.partition(" --")[0])
        except InvalidRequirement as error:
            why = str(error).partition("\n")[0]
            raise UsageError(f"{place}: {line[:80]!r} is not a requirement: {why}") from None
    yield line
