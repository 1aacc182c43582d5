"""The request loop over a local program's pipes."""

import ast
import inspect
import os
import re
import sys

import pytest

from imagenet18.errors import UnreachableError
from imagenet18.parallel import in_parallel
from imagenet18.remote import host_info, rpc_client, rpc_server
from imagenet18.remote.connection import RefusedError
from imagenet18.store import listing


class ProcessConnection(rpc_client.RpcConnection):
    def __init__(self, name, python, command):
        super().__init__(name, python)
        self._command = command

    def _open(self, shell_line):
        return rpc_client.ProcessStream(self.name, self._command(shell_line))


def through(script, python=sys.executable):
    return ProcessConnection("pod", python, lambda line: ["sh", "-c", script.format(line)])


def test_commands_and_files_pass_a_program_that_prints_a_lot(tmp_path):
    connection = through("echo welcome; head -c 200000 /dev/zero >&2; exec {}")
    assert connection.run(["sh", "-c", "cat; echo no >&2; exit 3"], stdin=b"x") == (
        3,
        b"x",
        b"no\n",
    )
    store, content = connection.files(str(tmp_path)), os.urandom(3 << 20)
    store.write("a/b", content)
    assert store.read("a/b") == content

    def server(_):
        return int(connection.run(["sh", "-c", "sleep 0.05; echo $PPID"]).stdout)

    servers = set(in_parallel(server, range(20)))
    assert len(servers) < 10
    os.kill(first := server(0), 9)
    second = server(0)
    assert second != first
    connection.close()
    for pid in servers | {second}:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


def test_text_survives_a_python_whose_file_names_are_ascii(tmp_path):
    (python := tmp_path / "python").write_text(
        f'#!/bin/sh\nLC_ALL=C exec {sys.executable} -X utf8=0 "$@"'  # as 3.6 always is
    )
    python.chmod(0o755)
    connection = through("{}", str(python))
    assert connection.run(["echo", "é"]).stdout.decode() == "é\n"
    (store := connection.files(str(tmp_path / "ü"))).write("é", b"x")
    assert store.sizes() == {"é": 1}


def test_a_program_that_fails_is_quoted():
    with pytest.raises(UnreachableError, match="cannot reach pod: pod not found") as raised:
        through("echo pod not found >&2; exit 1").run(["true"])
    assert not isinstance(raised.value, RefusedError)
    with pytest.raises(UnreachableError, match="/no/kubectl: No such file"):
        ProcessConnection("pod", "python3", lambda line: ["/no/kubectl"]).run(["true"])
    with pytest.raises(RefusedError, match=r"/no/python does not run on pod: .*not found"):
        through("{}", "/no/python").run(["true"])
    with pytest.raises(UnreachableError, match=r"(?s)stopped answering: .*evicted"):
        through("{}; echo evicted >&2").run(["sh", "-c", "kill $PPID"])


def test_a_silent_program_is_given_up_on(monkeypatch):
    monkeypatch.setattr(rpc_client.Stream, "timeout", 0.1)
    with pytest.raises(UnreachableError, match="did not answer"):
        through("sleep 600").run(["true"])


@pytest.mark.parametrize("module", [host_info, rpc_server, listing])
def test_what_is_sent_as_source_suits_python_3_6(module):
    tree = ast.parse(inspect.getsource(module), feature_version=(3, 6))
    nodes = list(ast.walk(tree))
    subscripted = {ast.unparse(node.value) for node in nodes if isinstance(node, ast.Subscript)}
    assert not subscripted & {"dict", "list", "set", "tuple"}
    assert not re.search(r"collections\.abc|\| None", ast.unparse(tree))
