"""Prepares a node in its folder: the code, the packages and a rented machine. Then checks it.

A launcher has this done before it starts any agent, so that bad input starts nothing. Under a
scheduler, the agent does whatever the launcher could not.
"""

import hashlib
import importlib
import json
import os
import re
import subprocess
import sys
import tarfile
import tempfile
import time
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from imagenet18.agent import redaction
from imagenet18.agent.processes import run_step
from imagenet18.errors import Error, UnreachableError
from imagenet18.formats import job as names
from imagenet18.formats import locks
from imagenet18.formats.attempts import TimedStage
from imagenet18.formats.files import replacing
from imagenet18.formats.job import CODE_FOLDER, PIP_LINK, Job, NodeSpec, Rental, command
from imagenet18.parallel import concurrently
from imagenet18.polling import retry
from imagenet18.store import is_url, list_data, open_store, store_module

_POLICY_SECONDS = 30  # a new one takes some seconds to apply
_IN_BACKGROUND = 'nice -n 19 "$@" </dev/null >"$0" 2>/dev/null &'
_TIMED_IMPORT = "import time; began = time.time(); import {}; print(time.time() - began)"
_INDEX_OPTION = re.compile(r"-[if]|--(?!editable|require-hashes)")


def prepare(job: Job) -> dict[str, float]:
    """Does all that is slow at once. Returns the seconds of the stages that are timed."""
    stages: dict[str, float] = {}

    def install() -> None:
        began = time.monotonic()
        install_packages(job, job.packages)
        _install_requirements(job)
        stages[TimedStage.PACKAGES] = time.monotonic() - began

    unpack(job, Path())
    rental = job.rental
    if not rental:
        install()
        install_packages(job, store_packages(job))
        return {}
    if rental.is_new:
        _warm_up(job)
    concurrently(
        lambda: _begin_copy(job, rental),
        install,
        lambda: run_step(job, "system.sh", rental.tune_system),
    )
    return stages


def unpack(job: Job, folder: Path) -> None:
    """Writes the job's files, and unpacks the user's code in `folder` unless it is there."""
    for name, text in job.files.items():
        Path(name).write_text(text, "utf-8")
    code, archive = folder / names.CODE_FOLDER, Path(names.CODE_FILE)
    if code.exists() or not job.has_code:
        return
    if job.upload_to and not archive.exists():
        open_store(job.upload_to, region=job.region).download(archive.name, archive)
    if not archive.exists():
        problem = f"{folder.absolute()} has no {names.CODE_FOLDER}/"
        raise Error(problem, "copy --code there, or use `launch`")
    with tempfile.TemporaryDirectory(dir=folder) as draft, tarfile.open(archive) as tar:
        tar.extraction_filter = lambda member, _: member  # the launcher's own archive
        for member in tar:  # as a checkout would have them
            member.mtime, member.uid, member.gid = time.time(), os.getuid(), os.getgid()
        tar.extractall(Path(draft, "code"), numeric_owner=True)
        try:
            Path(draft, "code").rename(code)
        except OSError:
            if not code.exists():  # or else another node that shares the folder was first
                raise


def store_packages(job: Job) -> list[str]:
    """Lists what the agent needs to reach the data and the results."""
    urls = filter(None, (job.upload_to, job.data.source if job.data else None))
    return [package for url in urls if is_url(url) for package in store_module(url).PACKAGES]


def install_packages(job: Job, packages: list[str]) -> None:
    """Installs those that this Python lacks."""
    if not packages:
        return
    script = ["sh", "setup_scripts/packages.sh", sys.executable, str(Path(job.workdir).absolute())]
    try:
        argv = [*script, job.wheels, *dict.fromkeys(packages)]
        run_step(job, "packages.sh", argv, _installers_environment(job))
    except Error as error:
        error.fix = "with no way out to a package index, give --wheelhouse"
        raise
    importlib.invalidate_caches()


def check(job: Job) -> str:
    """Checks this node's packages, GPUs and data. Returns what it sees of the data."""
    path = os.environ.get("PYTHONPATH", "")
    if not job.script:
        path = command(job, job.node, 1).env.get("PYTHONPATH", "")
    arguments = job.check | {"node": job.node, "world": job.machines * job.processes}
    arguments["argv"] = None if job.script else job.argv[2:]
    secrets = json.dumps(redaction.environment(job.secrets)).encode()
    env = os.environ | job.env | {"PYTHONPATH": path}
    answer = run_step(job, "its check", _tool("check_node", arguments), env, secrets)
    return str(json.loads(answer.strip().rpartition(b"\n")[2])["data"])


def make_data_readable(job: Job) -> None:
    if job.pack:
        run_step(job, "packing", _tool("link_or_pack", job.pack), logged=True)


def with_inherited_path(job: Job) -> Job:
    """Gives the workers the PYTHONPATH that this process was started with, if the job says so."""
    inherited = _inherited_path(job)
    if not inherited:
        return job
    paths = [f"{node.env['PYTHONPATH']}:{inherited}" for node in job.nodes]
    pairs = zip(job.nodes, paths, strict=True)
    return replace(job, nodes=[NodeSpec(n.python, n.env | {"PYTHONPATH": p}) for n, p in pairs])


def _inherited_path(job: Job) -> str:
    paths = os.environ.get("PYTHONPATH", "").split(os.pathsep) if job.inherits_pythonpath else []
    ours = {Path(link).absolute() for link in (names.PACKAGES_LINK, names.PIP_LINK)}
    return os.pathsep.join(path for path in paths if path and Path(path).absolute() not in ours)


def _installers_environment(job: Job) -> dict[str, str]:
    """An installer must see just the packages that the workers will."""
    return os.environ | {"PYTHONPATH": _inherited_path(job)}


def _install_requirements(job: Job) -> None:
    if not job.pip:
        return
    code = Path(names.CODE_FOLDER)
    # pip builds a folder in place, so nodes that share it must take turns.
    builds = code.is_symlink() and any(line.startswith(".") for line in job.pip)
    with locks.exclusive(code.resolve().with_name(".pip.lock")) if builds else nullcontext():
        _pip_install(job, _installers_environment(job))


def _tool(name: str, arguments: object) -> list[str]:
    return [sys.executable, "-m", "training.tools", name, json.dumps(arguments)]


def _warm_up(job: Job) -> None:
    """Has EBS load torch's files, which is slow the first time. Nothing waits for this."""
    program = _TIMED_IMPORT.format("torch" if job.script else "torch, torchvision")
    argv = ["sh", "-c", _IN_BACKGROUND, names.IMPORT_SECONDS_FILE, sys.executable, "-c", program]
    subprocess.run(argv, check=True)


def _begin_copy(job: Job, rental: Rental) -> None:
    concurrently(
        lambda: run_step(job, "scratch.sh", rental.mount_scratch),
        lambda: install_packages(job, store_packages(job)),
    )
    argv = [sys.executable, "-m", "imagenet18.agent", "prefetch"]
    run_step(job, "the prefetch", argv, stdin=replace(job, secrets={}).encode())


def check_stores(job: Job) -> None:
    """Checks that this node, with its own credentials, can write the results and read the data."""
    try:
        retry(lambda: _use_stores(job), _POLICY_SECONDS)
    except UnreachableError as error:
        fix = "let the nodes' role use them, and any KMS key that encrypts them"
        raise Error(f"it cannot use the results or the data: {error.problem}", fix) from error


def _use_stores(job: Job) -> None:
    if job.upload_to:
        store, name = open_store(job.upload_to, region=job.region), f".check-{job.node}"
        store.write(name, b"ok")
        store.read(name)
    if job.data and job.data.source:
        for url, file, _ in list_data(job.data.source, job.data.variants, region=job.region):
            if file.size:
                open_store(url, region=job.region).read(file.name, limit=1)
                break


def _pip_install(job: Job, env: dict[str, str]) -> None:
    """Installs `--pip` in a folder of the workdir, named by the packages' hashes, and links it.

    pip first resolves against what is installed, so that the node's torch is not fetched again.
    """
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
        target = Path(workdir, "pip", digest[:16])
        if not target.exists():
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
