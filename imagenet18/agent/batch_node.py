"""Fills a scheduled node's working folder, which is on its own disk since it holds locks."""

import importlib.util
import json
import os
import sys
import tarfile
from dataclasses import replace
from pathlib import Path

from imagenet18 import bundle
from imagenet18.agent import redaction
from imagenet18.agent.steps import Step, run_step
from imagenet18.errors import Error
from imagenet18.formats import job as names
from imagenet18.formats.batch import BatchJob
from imagenet18.formats.job import NodeJob
from imagenet18.store import open_store
from imagenet18.store.s3 import PACKAGES as S3_PACKAGES

_PACKAGES_LINK = "packages"
_NO_INDEX = "with no way out to a package index, give --wheelhouse"
_UPLOADS = (names.CODE_FOLDER, names.INITIAL_WEIGHTS, _PACKAGES_LINK, names.PIP_LINK)


def fill_folder(batch: BatchJob, origin: Path, rank: int) -> tuple[BatchJob, list[Step]]:
    """Returns the job as this node runs it, and the steps that must come before its workers.

    `origin` is the folder that the agent was started in.
    """
    shared = origin / batch.folder if batch.folder else None
    batch = replace(batch, job=_for_this_node(batch, shared, rank))
    job = batch.job
    _set_environment(batch)
    for folder in bundle.FOLDERS:
        Path(folder.name).symlink_to(folder)
    for name, text in batch.files.items():
        Path(name).write_text(text, "utf-8")
    if shared:
        _link_to(shared, job.results)
    Path(job.results).mkdir(exist_ok=True)
    steps = _install_steps(batch)
    _unpack_code(batch, [origin, *filter(None, [shared])])
    secrets = json.dumps(redaction.environment(job.secrets)).encode()
    steps.append(Step("its check", job.check, secrets))
    if batch.pack and not (shared and rank):
        steps.append(Step("packing", batch.pack, logged=True))
    return batch, steps


def _for_this_node(batch: BatchJob, shared: Path | None, rank: int) -> NodeJob:
    secrets = {name: os.environ.get(name, "") for name in batch.secrets}
    if unset := [name for name, value in secrets.items() if not value]:
        raise Error(f"--secret {unset[0]} did not reach the job", "let it export its variables")
    job = replace(batch.job, secrets=secrets, shares_results=bool(shared))
    signing_key = os.environ.pop(names.SIGNING_KEY_VARIABLE, "")  # the workers do not need it
    if job.compile_cache:
        job = replace(job, compile_cache=replace(job.compile_cache, secret=signing_key))
    if inherited := os.environ.get("PYTHONPATH"):  # a module or an image may bring torch this way
        path = f"{job.env['PYTHONPATH']}:{inherited}"
        check = [f"{w}:{inherited}" if w.startswith("PYTHONPATH=") else w for w in job.check]
        job = replace(job, env=job.env | {"PYTHONPATH": path}, check=check)
    if shared and (data := job.data):  # node 0 downloads for all
        link, source = str(shared / names.DATA_LINK), None if rank else data.source
        data = replace(data, cache=str(shared / data.cache), link=link, source=source)
        job = replace(job, data=data)
    if not (torch := importlib.util.find_spec("torch")):
        raise Error(f"{sys.executable} has no torch", "give --python, or an image that has it")
    has_launch_module = (Path(str(torch.origin)).parent / "distributed/launch.py").exists()
    if job.argv[2] == "torch.distributed.launch" and not has_launch_module:
        job = replace(job, argv=[*job.argv[:2], "torch.distributed.run", *job.argv[4:]])
    return job


def _set_environment(batch: BatchJob) -> None:
    """Gives the agent's own commands our packages, and `--env` for proxies and endpoints."""
    paths = [Path(link).absolute() for link in (names.PIP_LINK, _PACKAGES_LINK)]
    inherited = filter(None, [os.environ.get("PYTHONPATH")])
    os.environ.update(batch.env | {"PYTHONPATH": ":".join([*map(str, paths), *inherited])})
    cores = int(os.environ.get(names.CORES_VARIABLE) or len(os.sched_getaffinity(0)))
    threads = 1 if batch.on_gpu else max(1, cores // batch.processes)
    os.environ.setdefault("OMP_NUM_THREADS", str(threads))


def _link_to(shared: Path, results: str) -> None:
    for name in (results, names.CACHE_LINK):
        (shared / name).mkdir(parents=True, exist_ok=True)
    uploaded = [name for name in _UPLOADS if (shared / name).exists()]
    for name in (results, names.CACHE_LINK, names.DATA_LINK, *uploaded):
        Path(name).symlink_to(shared / name)


def _install_steps(batch: BatchJob) -> list[Step]:
    """Lists what the launcher has not installed. boto3 is installed at once, to reach the store."""
    steps, job = [], batch.job
    (workdir := Path("installed").absolute()).mkdir()
    script = ["sh", "setup_scripts/packages.sh", sys.executable, str(workdir), batch.wheels]
    if not Path(_PACKAGES_LINK).exists():
        steps.append(Step("installing packages", [*script, *batch.packages], fix=_NO_INDEX))
        if job.upload_to or (job.data and job.data.source):
            run_step(
                Step("installing boto3", [*script, *S3_PACKAGES], fix=_NO_INDEX),
                [*job.secrets.values()],
            )
    sys.path.append(str(Path(_PACKAGES_LINK).absolute()))
    if batch.pip and not Path(names.PIP_LINK).exists():
        arguments = {"lines": batch.pip, "wheels": batch.wheels, "secrets": job.secrets}
        argv = [sys.executable, "-m", "imagenet18.agent.pip_install", str(workdir)]
        steps.append(Step("--pip", argv, json.dumps(arguments).encode()))
    return steps


def _unpack_code(batch: BatchJob, folders: list[Path]) -> None:
    """Unpacks the user's code from the first place that has it, unless it is there already."""
    if Path(names.CODE_FOLDER).exists() or not batch.has_code:
        return
    archive = next((f / names.CODE_FILE for f in folders if (f / names.CODE_FILE).exists()), None)
    if not archive and batch.job.upload_to:
        store = open_store(batch.job.upload_to, region=batch.job.region)
        store.download(names.CODE_FILE, archive := Path(names.CODE_FILE))
    if not archive:
        raise Error(
            f"{folders[-1]} has no {names.CODE_FOLDER}/", "copy --code there, or use `launch`"
        )
    with tarfile.open(archive) as tar:
        tar.extraction_filter = lambda member, _: member  # the launcher's own archive
        tar.extractall(names.CODE_FOLDER)
