"""Installs `--pip` requirements for a node, without changing its Python's own packages.

It runs in the node's folder, and links ./pip to the result. pip first resolves the requirements
against what is installed, so that the node's torch is not fetched again.
The rest goes to a folder of the workdir that is named by the packages' own hashes.
"""

import hashlib
import json
import os
import re
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from imagenet18.agent.processes import run_step
from imagenet18.formats.files import replacing
from imagenet18.formats.job import CODE_FOLDER, PIP_LINK, Job

_INDEX_OPTION = re.compile(r"-[if]|--(?!editable|require-hashes)")


def install(job: Job, env: dict[str, str]) -> None:
    lines, wheels, secrets, workdir = job.pip, job.wheels, job.secrets, Path(job.workdir).absolute()
    Path(CODE_FOLDER).mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".pip-", dir=workdir) as tmp:

        def pip(requirements: list[str], *options: str) -> None:
            Path(tmp, "requirements.txt").write_text("\n".join(requirements), "utf-8")
            argv = [sys.executable, "-m", "pip", "install", "--quiet", "--no-input", *options]
            argv += ["--disable-pip-version-check", "-r", f"{tmp}/requirements.txt"]
            argv += ["--no-index", "--find-links", str(Path(wheels).resolve())] if wheels else []
            # Nothing of the system is changed, so its marker against pip does not apply.
            variables = env | secrets | {"PIP_BREAK_SYSTEM_PACKAGES": "1"}
            run_step(job, "--pip", argv, variables, cwd=CODE_FOLDER)

        pip(lines, "--dry-run", "--report", f"{tmp}/report.json")
        missing = json.loads(Path(tmp, "report.json").read_bytes())["install"]
        sources = [each["download_info"] for each in missing]
        # A folder has no hash, so what is built from one is never reused.
        once = tmp if any("dir_info" in source for source in sources) else ""
        digest = hashlib.sha256(json.dumps([sys.version, sources, once]).encode()).hexdigest()
        if not (target := Path(workdir, "pip", digest[:16])).exists():
            Path(tmp, "new").mkdir()
            if missing:
                options = [line for line in lines if _INDEX_OPTION.match(line)]
                pip([*options, *map(_pinned, missing)], "--no-deps", "--target", f"{tmp}/new")
            target.parent.mkdir(exist_ok=True)
            with suppress(OSError):  # another node that shares the workdir was first
                Path(tmp, "new").rename(target)
    with replacing(Path(PIP_LINK)) as link:
        link.symlink_to(os.path.relpath(target))


def _pinned(item: dict[str, Any]) -> str:
    name, source = item["metadata"]["name"], item["download_info"]
    if not item["is_direct"]:
        return f"{name}=={item['metadata']['version']}"
    url = source["url"]
    if vcs := source.get("vcs_info"):
        url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
    folder = source.get("subdirectory")
    return f"{name} @ {url}" + (f"#subdirectory={folder}" if folder else "")
