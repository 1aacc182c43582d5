import socket
from dataclasses import replace

import pytest

from imagenet18.agent.peers import Peers
from imagenet18.formats.job import NodeJob
from tests.support.cli import wait_for


@pytest.fixture
def job_and_hub():
    listener = socket.create_server(("127.0.0.1", 0))
    job = NodeJob(
        "id", 0, 3, "", "token", master_addr="127.0.0.1", master_port=listener.getsockname()[1] - 1
    )
    hub = Peers(job, listener)
    yield job, hub
    hub.close()


def talk_until(word, *agents):
    def all_know():
        for agent in agents:
            agent.exchange(0)
        return all(word in agent.heard for agent in agents)

    wait_for(all_know, 20)


def test_news_reaches_everyone_and_only_a_silent_exit_is_a_loss(job_and_hub):
    job, hub = job_and_hub
    one, two = (Peers(replace(job, node=node), None) for node in (1, 2))
    hub.ready = one.ready = two.ready = True
    talk_until("go", hub, one, two)
    two.broadcast("failed")
    two.close()
    talk_until("failed", hub, one)
    assert one.heard == {"go": 0, "failed": 2}


def test_a_stranger_cannot_join_or_stop_a_run(job_and_hub):
    job, hub = job_and_hub
    with socket.create_connection(("127.0.0.1", job.agent_port)) as stranger:
        stranger.sendall(b"hello 1 wrong\nstop 1 wrong\n")
        for _ in range(3):
            hub.exchange(0.1)
        assert stranger.recv(100) == b""
    assert (hub.heard, hub.absent) == ({}, [1, 2])
