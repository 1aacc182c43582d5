"""Packs the user's code for the nodes, leaving out what git would ignore."""

import gzip
import hashlib
import io
import os
import tarfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from pathspec import GitIgnoreSpec

from imagenet18.documents import read_text
from imagenet18.errors import UsageError
from imagenet18.paths import absolute, home
from imagenet18.plan.options import Options
from imagenet18.plan.script_options import check_for_secrets
from imagenet18.plan.workload import Code
from imagenet18.text import amount, plural

MAX_BYTES, MAX_FILES = 100_000_000, 20_000
_NEVER = GitIgnoreSpec.from_lines([".git", ".env", ".env.*", ".envrc", "__pycache__/"])

_Rules = list[tuple[Path, GitIgnoreSpec]]


def pack_code(options: Options, secrets: dict[str, str]) -> tuple[Code, str | None]:
    """Returns the archive, and the script's path in it. With no `--code`, it holds the script."""
    root = Path(options.code or Path(absolute(options.script or "")).parent)
    if not root.is_dir():
        raise UsageError(f"there is no folder {root}", "check --code and --script")
    script = _find_script(root, options.script) if options.script else None
    paths = _list_files(root, options.data) if options.code else [root / str(script)]
    if script and root / script not in paths:
        raise UsageError(f"{script} is left out of the upload", "take it out of .gitignore")
    packed, size = io.BytesIO(), 0
    with tarfile.open(fileobj=packed, mode="w") as tar:
        for path in paths:
            member = tarfile.TarInfo(path.relative_to(root).as_posix())
            if path.is_file():
                content = path.read_bytes()
                check_for_secrets(content, str(path), secrets)
                member.size, member.mode = (
                    len(content),
                    0o755 if os.access(path, os.X_OK) else 0o644,
                )
                size += member.size
                tar.addfile(member, io.BytesIO(content))
            else:
                member.type, member.linkname = tarfile.SYMTYPE, str(path.readlink())
                tar.addfile(member)
    archive = gzip.compress(packed.getvalue(), compresslevel=3, mtime=0)
    summary = f"{options.code or root / str(script)}: {plural(len(paths), 'file')}, {amount(size)}"
    if outside := [path.relative_to(root).as_posix() for path in paths if _leaves(path, root)]:
        summary += f"; only a link, without what it points to: {', '.join(outside[:5])}"
    return Code(archive, hashlib.sha256(archive).hexdigest(), summary), script


def _leaves(path: Path, root: Path) -> bool:
    """Whether it is a link to a folder that is not uploaded with it."""
    return path.is_dir() and not path.resolve().is_relative_to(root.resolve())


def _find_script(root: Path, script: str) -> str:
    """Looks in the code's folder first, and then from the working folder."""
    for path in (Path(os.path.normpath(root / script)), Path(absolute(script))):
        if path.is_file() and path.is_relative_to(root):
            return path.relative_to(root).as_posix()
    raise UsageError(f"there is no file {script} in {root}", "give --script as a path in --code")


def _list_files(root: Path, data: str | None) -> list[Path]:
    """Lists the files to upload, and stops as soon as they pass a limit."""
    paths, sizes = [], Counter[str]()
    for path in _walk(root, _parents_rules(root), {home(), Path(data or "")}):
        paths.append(path)
        sizes[path.relative_to(root).parts[0]] += path.stat().st_size if path.is_file() else 0
        if len(paths) > MAX_FILES or sizes.total() > MAX_BYTES:
            largest = ", ".join(f"{name} ({amount(size)})" for name, size in sizes.most_common(3))
            raise UsageError(
                f"{root} is over the limit of {amount(MAX_BYTES)} and {MAX_FILES:,} files, "
                f"at {path.relative_to(root)}; the largest so far are {largest}",
                "list what is not code in .gitignore, and give data as --data",
            )
    return paths


def _walk(folder: Path, rules: _Rules, skipped: set[Path]) -> Iterator[Path]:
    """Yields files and links. As in git, a link to a folder is not followed."""
    rules = rules + _rules_in(folder)
    for path in sorted(folder.iterdir()):
        is_folder = path.is_dir() and not path.is_symlink()
        if path in skipped or _is_ignored(path, is_folder, rules):
            continue
        if is_folder and not any((path / mark).exists() for mark in ("pyvenv.cfg", "conda-meta")):
            yield from _walk(path, rules, skipped)
        elif path.is_file() or path.is_symlink():
            yield path


def _is_ignored(path: Path, is_folder: bool, rules: _Rules) -> bool:
    slash = "/" if is_folder else ""
    if _NEVER.match_file(path.name + slash) or (
        path.is_symlink() and _NEVER.match_file(Path(os.path.realpath(path)).name)
    ):
        return True
    verdicts = (spec.check_file(f"{path.relative_to(at)}{slash}") for at, spec in reversed(rules))
    return next((each.include for each in verdicts if each.include is not None), False)


def _parents_rules(root: Path) -> _Rules:
    """Returns the rules of the folders above, up to the repository's, unless they ignore `root`."""
    top = next((folder for folder in (root, *root.parents) if (folder / ".git").exists()), root)
    parents = [folder for folder in reversed(root.parents) if folder.is_relative_to(top)]
    rules = [rule for folder in parents for rule in _rules_in(folder)]
    return [] if _is_ignored(root, True, rules) else rules


def _rules_in(folder: Path) -> _Rules:
    if not (path := folder / ".gitignore").is_file():
        return []
    try:
        return [(folder, GitIgnoreSpec.from_lines(read_text(path).split("\n")))]
    except ValueError as error:
        raise UsageError(f"{path}: {error}") from error
