import os
import socket
from dataclasses import replace
from unittest.mock import Mock

import pytest

from imagenet18.agent.peers import PeerFiles, Peers, listen, serving
from imagenet18.errors import UnreachableError
from imagenet18.store.base import MissingError
from tests.support.cli import wait_for
from tests.support.script import one_node_job


@pytest.fixture
def job_and_hub():
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1] - 1
    job = replace(one_node_job(), machines=3, master_addr="127.0.0.1", master_port=port)
    hub = Peers(job, listener)
    yield job, hub
    hub.close()


@pytest.fixture
def lone_job():
    """Its ports are below those of the other tests' runs, and below the ephemeral ones."""
    port = 21000 + 10 * (os.getpid() % 800)
    job, listener = listen(replace(one_node_job(), master_addr="127.0.0.1", master_port=port))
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


def talk_until(condition, *agents):
    def holds_for_all():
        for agent in agents:
            agent.exchange(0)
        return all(map(condition, agents))

    wait_for(holds_for_all, 20)


def test_news_reaches_everyone_even_a_late_comer_and_is_of_one_attempt(job_and_hub):
    job, hub = job_and_hub
    one, two = (Peers(replace(job, node=node), None) for node in (1, 2))
    two.say("outcome", 1, {"state": "failed"})
    talk_until(lambda agent: agent.heard("outcome", 1), hub, two)
    assert hub.absent == [1]
    two.close()
    talk_until(lambda agent: agent.gone, hub, one)
    assert (one.heard("outcome", 1), one.heard("outcome", 2)) == ({2: {"state": "failed"}}, {})
    assert (one.gone, hub.absent) == ({2}, [])


def test_a_stranger_cannot_join_or_stop_a_run(job_and_hub):
    job, hub = job_and_hub
    with socket.create_connection(("127.0.0.1", job.agent_port)) as stranger:
        stranger.sendall(b'wrong ["hello", 1]\nwrong ["stop", 1, 1]\n')
        for _ in range(3):
            hub.exchange(0.1)
        assert stranger.recv(100) == b""
    assert (hub.heard("stop", 1), hub.absent) == ({}, [1, 2])


def test_an_agent_serves_only_the_files_that_it_offers_and_only_to_its_job(tmp_path):
    for name in ("offered", "private"):
        (tmp_path / name).write_text(name)
    with serving({"a\nb": tmp_path / "offered"}, "127.0.0.1", "token") as port:
        files = PeerFiles("127.0.0.1", port, "token")
        assert files.read("a\nb") == b"offered"
        with pytest.raises(MissingError):
            files.read(str(tmp_path / "private"))
        with pytest.raises(UnreachableError):
            files._replace(token="wrong").read("a\nb")
