"""Runs a job with sbatch, from a login node or through one. It never logs in to a compute node."""

import math
import shlex
import sys
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from imagenet18.errors import Error, UsageError
from imagenet18.formats.job import CACHE_LINK
from imagenet18.formats.record import Handle, Node, RunRecord
from imagenet18.formats.transitions import HandleChanged, Queued
from imagenet18.plan.fleet import DataSize, Finding, Fleet, Spec
from imagenet18.plan.plan import Plan
from imagenet18.polling import poll
from imagenet18.providers import data
from imagenet18.providers.base import Launch, Log, RunContext, User
from imagenet18.providers.deploy import Deployment, remove_folder, trial_run
from imagenet18.providers.scheduler import (
    JobState,
    SchedulerProvider,
    batch_job,
)
from imagenet18.providers.slurm import checks
from imagenet18.providers.slurm.login import LoginNode, SlurmJob, last_job_id, with_slurm
from imagenet18.providers.slurm.options import SlurmOptions, sbatch_flags
from imagenet18.providers.slurm.script import batch_script, file_name, in_job_environment
from imagenet18.providers.survey import size_on_node
from imagenet18.remote.connection import LocalConnection
from imagenet18.remote.endpoint import Endpoint, openssh_command, resolve
from imagenet18.remote.hosts import parse_host
from imagenet18.store.base import Store
from imagenet18.store.folder import FolderStore

_EXIT_SECONDS = 15  # for a job whose agents have ended to leave the queue by itself
_KILL_SECONDS = 180


@dataclass(frozen=True)
class SlurmHandle(Handle):
    job: str = ""  # as sbatch printed it, in case the run's folder is purged


class SlurmProvider(SchedulerProvider):
    options: SlurmOptions
    options_type = SlurmOptions
    longest_pause = 60

    def plan(self, spec: Spec) -> Fleet:
        options = self.options
        if "/" in (options.python or "") and not str(options.python).startswith("/"):
            raise UsageError(f"--python {options.python} is not a full path", "write it from /")
        is_ours = options.uses_login_environment and not options.login
        partition = spec.resolved.partition if spec.resolved else None
        where = f"in {options.partition or 'the default partition'} of Slurm"
        return self.fleet(
            spec,
            where + (f" at {options.login}" if options.login else ""),
            options.python or (sys.executable if is_ours else "python3"),
            submission=(
                f"install any missing Python packages under {options.workdir}, "
                + ("in the job" if options.uses_pyxis else "from the login node"),
                "submit the script with sbatch, from the run's folder there",
            ),
            data_cache=f"{CACHE_LINK}/data" if options.login else None,
            compile_store=f"{CACHE_LINK}/compiled",
            job_limit=partition.seconds if partition else math.inf,
        )

    def dry_run(self, plan: Plan) -> dict[str, Any]:
        return {"script": batch_script(plan, self.options)}

    def check(self, plan: Plan) -> tuple[list[Finding], checks.Site | None]:
        try:
            return checks.run_checks(self._login, plan, self.options)
        except Error as error:
            return [Finding("login", "failure", error.problem, error.fix)], None

    def measure_data(self) -> DataSize | None:
        return size_on_node(self.options, self._login.connection) or super().measure_data()

    def stage(self, plan: Plan, user: User) -> str | None:
        return data.stage(plan, user, str(data.packs_folder())) if self.options.login else None

    def try_nodes(self, launch: Launch) -> Finding:
        """Installs the packages as a launch does, and runs node 0's check on the login node."""
        if self.options.uses_pyxis:
            return super().try_nodes(launch)
        fleet, connection = replace(launch.plan.fleet, on_gpu=False), self._login.connection
        node = Node(0, "the login node", fleet.nodes[0].python, fleet.resolved.workdir, "/", "/")
        launch = replace(launch, plan=replace(launch.plan, fleet=fleet))
        with trial_run([node], lambda _: connection) as run:
            deployment = self._deployment(launch, run, run.record.nodes[0])
            deployment.prepare()
            deployment.check()
        detail = "the login node has all that the run needs; GPUs are checked once the job starts"
        return Finding("nodes", "ok", detail)

    def submit(self, launch: Launch, run: RunContext, log: Log) -> None:
        plan, workdir = launch.plan, launch.plan.fleet.resolved.workdir
        folder = f"{workdir}/runs/{run.record.id}"
        shared = self.allocate(plan, run, workdir, folder, "the login node")
        if launch.previous:  # Slurm may have requeued its job, or a `down` failed to reach it
            self.release(run, log)
        log("Uploading the code")
        self._upload(launch, run, shared, log)
        name, files = file_name(plan.attempt), self._login.connection.files(folder)
        files.write(f"{name}.sh", batch_script(plan, self.options).encode())
        # The id is saved on the cluster, so it is not lost with this command or its connection.
        # A request may also be repeated after a lost answer, and must not submit twice.
        sbatch = f"[ -e {name}.ids ] || sbatch --parsable {name}.sh >{name}.ids"
        line = f"cd {shlex.quote(folder)} || exit; {sbatch}"
        result = self._login.shell(line, sbatch_flags(plan, self.options), secrets=launch.secrets)
        if result.status or not (job_id := last_job_id(files.read(f"{name}.ids"))):
            raise UsageError(f"Slurm refused the job: {result.message}", checks.SITE_FIX)
        run.apply(HandleChanged(SlurmHandle(job=str(job_id))))
        log(f"Submitted job {job_id.number}")
        run.apply(Queued("it has just been submitted"))

    def reconcile_job(self, run: RunContext) -> JobState:
        job = self._job(run)
        if job and job.is_active:
            return JobState("waiting", job.explain()) if job.is_waiting else JobState("running")
        if job and job.state == "CANCELLED":
            return JobState("cancelled", job.explain())
        why = job.explain() if job else "its job is no longer in Slurm's queue"
        files = self._login.connection.files(run.record.nodes[0].folder)
        outputs = [f for f in files.walk(deep=False) if f.name.startswith("slurm-")]
        if newest := max(outputs, key=lambda file: file.modified, default=None):
            tail = files.read(newest.name, max(0, newest.size - 2000)).decode(errors="replace")
            why = "\n".join([why, *tail.strip().splitlines()[-8:]])
        elif job and job.reason == "JobLaunchFailure":
            why += " at its launch\nFix: give a --workdir that the compute nodes have too"
        return JobState("ended", why, bool(job and job.state in ("FAILED", "OUT_OF_MEMORY")))

    def end_job(self, run: RunContext) -> None:
        for _ in poll(_KILL_SECONDS):
            jobs = self._active_jobs(run)
            if not jobs:
                return
            for job in jobs:
                if job.state != "COMPLETING":  # it may come back from that, if it was requeued
                    self._login.shell(shlex.join(["scancel", *job.id.clusters, job.id.number]), {})
        raise Error(f"{run.record.run}'s job is still in the queue", "look at it with squeue")

    def release(self, run: RunContext, log: Log, wait: bool = True) -> bool:
        """Lets a running job end by itself first, so that Slurm does not record it as cancelled."""
        for _ in poll(_EXIT_SECONDS):
            jobs = self._active_jobs(run)
            if not jobs:
                return True
            if not wait:
                return False
            if any(job.is_waiting for job in jobs):
                break
        self.end_job(run)
        return True

    def results(self, run: RunContext, rank: int) -> Store:
        if not run.record.nodes:
            return FolderStore(run.folder)
        return self._login.connection.files(run.record.nodes[0].results)

    def remove(self, run: RunContext, but: Collection[int] = ()) -> None:
        for node in run.record.nodes[:1]:
            if (
                node.folder.endswith(f"/runs/{run.record.id}") and not but
            ):  # whatever the record says
                remove_folder(self._login.connection, node)

    def shell_command(self, run: RunContext, node: Node, action: str, tty: bool) -> list[str]:
        job = self._job(run)
        if not (job and job.state == "RUNNING"):
            raise UsageError(
                f"{run.record.run} has no nodes now", f"its files are in {node.folder}"
            )
        step = ["--jobid", job.id.number, *job.id.clusters, "--overlap", "--nodes=1", "--ntasks=1"]
        step += [f"--relative={node.rank}", f"--chdir={node.folder}", *(["--pty"] if tty else [])]
        argv = ["srun", *step, "sh", "-c", action]
        if not self.options.login:
            return argv
        remote = shlex.join(with_slurm(shlex.join(argv)))
        return [*openssh_command(self._endpoint(self.options.login), terminal=tty), remote]

    @staticmethod
    def load(record: RunRecord, folder: Path) -> RunRecord:
        return data.with_moved_pack(record)

    @cached_property
    def _login(self) -> LoginNode:
        options = self.options
        if not options.login:
            return LoginNode(LocalConnection())
        from imagenet18.remote.ssh import SshConnection

        # Any Python serves the connection, and the job's may need its modules or its container.
        python = options.python if options.python and options.uses_login_environment else "python3"
        return LoginNode(SshConnection(self._endpoint(options.login), python))

    def _endpoint(self, login: str) -> Endpoint:
        host, ours = parse_host(login, "--login"), self.options
        return resolve(host, key_file=ours.ssh_key, known_hosts=ours.known_hosts, jump=ours.jump)

    def _job(self, run: RunContext) -> SlurmJob | None:
        """Returns the run's last job. One that could not be requeued has submitted another."""
        if not run.record.nodes:
            return None
        files, job_id = self._login.connection.files(run.record.nodes[0].folder), None
        name, job = file_name(run.record.job, ".ids"), None
        recorded = run.record.handle.get("job", "").encode()
        while (newest := last_job_id(files.read(name) or recorded)) and newest != job_id:
            job_id, job = newest, self._login.find(newest, run.record.id)
        return job

    def _active_jobs(self, run: RunContext) -> list[SlurmJob]:
        """Lists the run's queued and running jobs, or none if another command has resumed it."""
        if not run.record.nodes:
            return []
        recorded = last_job_id(run.record.handle.get("job", "").encode())
        jobs = self._login.active_jobs(run.record.id, recorded and recorded.cluster)
        return jobs if jobs and not run.is_superseded() else []

    def _upload(self, launch: Launch, run: RunContext, node: Node, log: Log) -> None:
        connection = self._login.connection
        make = 'mkdir -p "$0/results" && chmod 700 "$0" && ln -sfn "$1" "$0/$2"'
        made = connection.run(["sh", "-c", make, node.folder, node.workdir, CACHE_LINK])
        if made.status:
            raise UsageError(f"cannot make {node.folder}: {made.message}", "give another --workdir")
        deployment = self._deployment(launch, run, node)
        if self.options.uses_pyxis:  # its image can be entered only in a job
            deployment.send_agent()
            deployment.send_code()
        else:
            deployment.prepare()
        self.send_inputs(deployment, log)

    def _deployment(self, launch: Launch, run: RunContext, node: Node) -> Deployment:
        job = batch_job(launch.plan, CACHE_LINK, 0, secrets=launch.secrets)
        enter = partial(in_job_environment, self.options)
        return Deployment(launch.plan, job, run, lambda _: self._login.connection, [node], enter)
