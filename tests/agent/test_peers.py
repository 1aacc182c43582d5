import os
import socket
from dataclasses import replace
from unittest.mock import Mock

import pytest

from imagenet18.agent.peers import Peers, listen
from imagenet18.formats.job import NodeJob
from tests.support.cli import wait_for
from tests.support.script import one_node_job


@pytest.fixture
def job_and_hub():
    listener = socket.create_server(("127.0.0.1", 0))
    job = NodeJob(
        "id", 0, 3, "", "token", master_addr="127.0.0.1", master_port=listener.getsockname()[1] - 1
    )
    hub = Peers(job, listener)
    yield job, hub
    hub.close()


@pytest.fixture
def lone_job():
    """Its ports are below those of the other tests' runs, and below the ephemeral ones."""
    job, listener = listen(
        one_node_job().with_master("127.0.0.1", 21000 + 10 * (os.getpid() % 800))
    )
    listener.close()
    return job


def test_a_port_that_another_program_holds_is_passed_over_with_its_neighbour(lone_job):
    with socket.create_server(("127.0.0.1", lone_job.master_port)):
        job, listener = listen(lone_job)
    with listener, socket.create_server(("127.0.0.1", lone_job.agent_port)):
        assert job.master_port > lone_job.agent_port
        assert listener.getsockname()[1] == job.agent_port


def test_the_rendezvous_port_of_another_run_is_never_bound(lone_job, monkeypatch):
    first, listener = listen(lone_job)
    monkeypatch.setattr(socket, "create_server", spy := Mock(wraps=socket.create_server))
    with listener:
        second, its_listener = listen(lone_job)
    its_listener.close()
    tried = {call.args[0][1] for call in spy.call_args_list}
    assert second.master_port in tried
    assert first.master_port not in tried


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
