import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import replace

from imagenet18.formats import job as names
from imagenet18.formats.states import NodeStatus, State
from tests.support.cli import ROOT, wait_for
from tests.support.script import shell_job


def test_no_node_waits_for_a_save_when_another_stopped_before_starting_its_workers(cli):
    def start(job):
        (folder := cli.folder / str(job.node)).joinpath("results").mkdir(parents=True)
        agent = [sys.executable, "-m", "imagenet18.agent", "start"]
        env = cli.env | {"PYTHONPATH": str(ROOT)}
        answer = subprocess.check_output(agent, input=job.encode(), cwd=folder, env=env)
        return int((folder / names.AGENT_LOCK).read_text()), json.loads(answer)["answer"]

    def status(node):
        path = cli.folder / f"{node}/results" / names.state_name(node)
        return NodeStatus.decode(path.read_bytes())

    # Like torch's launcher at the rendezvous, it has no worker that could be asked to stop.
    job = shell_job(cli.folder, "sleep 999", machines=2)
    first, port = start(job)
    os.kill(first, signal.SIGSTOP)
    second, _ = start(replace(job, node=1, master_port=port))
    earlier = status(1)
    wait_for(lambda: status(1) != earlier)  # by its next heartbeat, it has said that it is ready
    os.kill(second, signal.SIGSTOP)
    os.kill(first, signal.SIGCONT)
    wait_for(lambda: status(0).state == State.RUNNING)
    os.kill(second, signal.SIGTERM)
    os.kill(second, signal.SIGCONT)
    wait_for(lambda: not cli.processes())
    assert (status(0).state, status(0).note, status(1).state) == (State.STOPPED, "", State.LOST)


def test_a_deadline_holds_on_a_host_whose_clock_is_wrong(cli):
    ahead = time.time() + 86_400  # the launcher's time
    job = shell_job(cli.folder, "sleep 999", deadline=ahead, sent=ahead)
    agent = [sys.executable, "-m", "imagenet18.agent", "start"]
    subprocess.check_output(agent, input=job.encode(), cwd=cli.folder, env=cli.env)
    wait_for(lambda: not cli.processes(), 60)
    status = NodeStatus.decode((cli.folder / "results" / names.state_name(0)).read_bytes())
    assert (status.state, "--max-hours" in status.note) == (State.STOPPED, True)
