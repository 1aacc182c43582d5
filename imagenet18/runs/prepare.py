"""Makes acquired machines ready to train: the code, their set-up, and a last look at each."""

import hashlib
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from imagenet18 import bundle
from imagenet18.errors import Error, UsageError
from imagenet18.formats.record import Machine
from imagenet18.parallel import in_parallel
from imagenet18.plan.plan import SCHEDULE_FILE, Plan, schedule_text
from imagenet18.providers.nodes import WHEELS
from imagenet18.runs.run import Run
from imagenet18.runs.tools import call_tool

_SETUP_SECONDS = 900
_CHECK_SECONDS = 1800  # listing a million files on a cold network disk
_RENEWAL_SECONDS = 60
_RENEW = 'echo $(($(date +%s) + 600)) 1<>"$1"'
_OFFLINE_FIX = "with no way out to a package index, give --wheelhouse"
_NOT_THERE = 3
# Arguments: workdir, the archive's hash, the node's folder, and whether the archive is on stdin.
# It prints a token that is the same for all hosts that share the workdir.
_UNPACK = f"""
set -e
archive=$1/archives/$2.tar.gz
if [ ! -f "$archive" ]; then
  [ -n "$4" ] || exit {_NOT_THERE}
  mkdir -p "$1/archives"
  draft=$(mktemp "$archive.XXXXXX")
  cat >"$draft"
  mv "$draft" "$archive"
fi
mkdir -p "$3"
tar -xzmf "$archive" -C "$3"
ln -sn "$3" "$1/identity" 2>/dev/null || :
readlink "$1/identity"
"""


@contextmanager
def keeping_alive(run: Run) -> Iterator[None]:
    """Renews rented nodes' leases until their agents can. If this computer dies, they still end."""
    rental = run.provider.rental(run.record)
    ready = threading.Event()

    def renew(machine: Machine) -> None:
        with suppress(Error):
            if rental and not ready.is_set():
                run.node(machine).run(["sh", "-c", _RENEW, "sh", rental.lease_file])

    def repeat() -> None:
        while not ready.wait(_RENEWAL_SECONDS):
            in_parallel(renew, run.record.nodes)

    threading.Thread(target=repeat, daemon=True).start()
    try:
        yield
    finally:
        ready.set()


def upload_code(run: Run, plan: Plan) -> list[Machine]:
    """Returns one machine for each file system, since hosts may share theirs."""
    archive = bundle.archive()
    digest = hashlib.sha256(archive).hexdigest()[:16]

    def upload(machine: Machine) -> bytes:
        node = run.node(machine)
        argv = ["sh", "-c", _UNPACK, "sh", machine.workdir, digest, machine.folder]
        if (result := node.run([*argv, ""])).status == _NOT_THERE:
            result = node.run([*argv, "attached"], stdin=archive)
        if result.status:
            raise Error(f"cannot unpack the code on {_who(machine)}: {result.complaint}")
        if plan.settings.schedule == SCHEDULE_FILE:
            node.files(machine.folder).write(SCHEDULE_FILE, schedule_text(plan.schedule).encode())
        return result.stdout

    run.stage("uploading")
    machines = run.record.nodes
    identities = in_parallel(upload, machines)
    return list(dict(zip(reversed(identities), reversed(machines), strict=True)).values())


def set_up(run: Run, plan: Plan, one_per_disk: list[Machine]) -> None:
    def send_wheels(machine: Machine) -> None:
        store = run.node(machine).files(f"{machine.workdir}/{WHEELS}")
        present = store.sizes()
        for wheel in Path(wheelhouse).glob("*.whl"):
            if present.get(wheel.name) != wheel.stat().st_size:
                with wheel.open("rb") as file:
                    store.upload(file, wheel.name)

    def run_scripts(machine: Machine) -> None:
        for argv in run.provider.setup_commands(plan, machine):
            result = run.node(machine).run(argv, cwd=machine.folder, timeout=_SETUP_SECONDS)
            if result.status:
                script = next(word for word in argv if word.endswith(".sh"))
                fix = _OFFLINE_FIX if "packages" in script else ""
                raise Error(f"{script} failed on {_who(machine)}: {result.complaint}", fix)
        if run.vault:  # a rented node's new limits apply only to a new login
            run.node(machine).close()
        run.stage("set up", machine.rank)

    run.stage("setting up")
    if (wheelhouse := plan.options.wheelhouse or "").startswith("/"):
        in_parallel(send_wheels, one_per_disk)
    in_parallel(run_scripts, run.record.nodes)


def check_nodes(run: Run, plan: Plan) -> Plan:
    """The plan, with what the nodes have said about themselves."""
    fleet = plan.fleet
    here = plan.options.provider == "local"

    def ask(machine: Machine) -> dict[str, Any]:
        arguments: dict[str, Any] = {
            "argv": plan.trainer_argv,
            "world": fleet.world,
            "node": machine.rank,
            # Here nothing is paid for, and the workers can find out for themselves.
            "gpus": fleet.gpus_per_machine if fleet.on_gpu and not here else 0,
            "has_data": not (fleet.data_source or "").startswith("s3://"),
        }
        place = run.node(machine), run.python(machine), machine.folder
        try:
            answer = call_tool(*place, "check_node", _CHECK_SECONDS, **arguments)
        except UsageError as error:
            if here:
                raise
            raise UsageError(f"on {_who(machine)}: {error.problem}", error.fix) from error
        run.stage("checked", machine.rank)
        return answer

    run.stage("checking")
    if here:  # local nodes are all alike, so the first speaks for all
        answers = [ask(run.record.nodes[0])] * fleet.machines
    else:
        answers = in_parallel(ask, run.record.nodes)
    for machine, answer in zip(run.record.nodes, answers, strict=True):
        if answer["data"] != answers[0]["data"]:
            raise UsageError(
                f"{_who(machine)} sees {answer['data']}, and node 0 sees {answers[0]['data']}",
                "give every node the same copy of the data",
            )
    nodes = tuple(
        replace(facts, has_launch_module=answer["has_launch_module"])
        for facts, answer in zip(fleet.nodes, answers, strict=True)
    )
    return replace(plan, fleet=replace(fleet, nodes=nodes))


def _who(machine: Machine) -> str:
    return f"node {machine.rank} ({machine.host})"
