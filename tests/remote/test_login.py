"""Each way of logging in, against a real OpenSSH server."""

import os
import pty
import select
import shutil
import subprocess
from dataclasses import replace

import pytest

from imagenet18.errors import UnreachableError, UsageError
from imagenet18.parallel import in_parallel
from imagenet18.providers.aws import access
from imagenet18.remote import ssh
from imagenet18.remote.connection import RefusedError
from imagenet18.remote.endpoint import openssh_command, resolve
from imagenet18.remote.hosts import Host, parse_host
from imagenet18.remote.ssh import SshConnection
from tests.rig.hosts import certify
from tests.rig.sandbox import LOGIN, PYTHON, free_port, make_key
from tests.support.cli import wait_for

pytestmark = pytest.mark.usefixtures("ssh_config")
CODE = "314159"


def endpoint(name, **options):
    return resolve(parse_host(name, "host"), **options)


def whoami(target):
    connection = SshConnection(target, PYTHON)
    try:
        return connection.run(["whoami"]).stdout.decode().strip()
    finally:
        connection.close()


def pkcs8_key(path):
    make = ["ssh-keygen", "-q", "-t", "ecdsa", "-m", "PKCS8", "-N", "", "-f", path]
    subprocess.run(make, check=True)
    assert "BEGIN PRIVATE KEY" in path.read_text()
    return path.with_name(f"{path.name}.pub").read_text().strip()


def in_terminal(argv, env, answer, prompt=b"Password: "):
    """Runs a command in a terminal and answers each prompt. Returns its status and its output."""
    keyboard, terminal = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    shell = ["setsid", "--ctty"]
    process = subprocess.Popen([*shell, *map(str, argv)], env=env, **streams)
    shown, answered = b"", 0
    while select.select([keyboard], [], [], 0.05)[0] or process.poll() is None:
        if select.select([keyboard], [], [], 0)[0]:
            shown += os.read(keyboard, 4096)
        if shown.count(prompt) > answered:
            answered += 1
            os.write(keyboard, f"{answer}\n".encode())
    os.close(keyboard)
    os.close(terminal)
    return process.returncode, shown.decode()


def test_comments_and_other_hosts_blocks_mean_what_they_do_to_ssh(hosts, ssh_config):
    host = hosts.add()
    (ssh_config.parent / "id_ed25519").rename(ssh_config.parent / "lab")
    ssh_config.write_text(
        "Match Host other\n User elsewhere\nHost sam # Sam's gpu\n User sam\n"
        f"Host gpu\n HostName 127.0.0.1 # here\n Port {host.port} # forwarded\n"
        f" User {LOGIN} # me\n IdentityFile ~/.ssh/lab # the lab's\n ControlPath ~/%C\n"
    )
    assert [whoami(endpoint("gpu")) for _ in range(2)] == [LOGIN, LOGIN]
    assert host.logins == 1


def test_more_sessions_than_a_master_may_have_log_in_by_themselves(hosts):
    target = endpoint(hosts.add().name)
    connections = [SshConnection(target, PYTHON) for _ in range(12)]  # as several commands have
    assert [each.run(["true"]).status for each in connections] == [0] * 12
    for each in connections:
        each.close()


def test_the_users_master_is_used_and_left_running(hosts, ssh_config, tmp_path_factory):
    host, socket = hosts.add(), tmp_path_factory.mktemp("m") / "s"
    ssh_config.write_text(
        f"Host gpu\n HostName 127.0.0.1\n Port {host.port}\n User {LOGIN}\n"
        f" ControlPath {socket}%p\n RemoteCommand tmux\n RequestTTY force\n"
    )
    key, known = (ssh_config.parent / name for name in ("id_ed25519", "known_hosts"))
    users_ssh = [
        "ssh",
        "-F",
        ssh_config,
        "-i",
        key,
        f"-oUserKnownHostsFile={known}",
        "-oRemoteCommand=none",
    ]
    with subprocess.Popen([*users_ssh, "-MNT", "gpu"], stdin=subprocess.DEVNULL) as master:
        try:
            wait_for(socket.with_name(f"s{host.port}").exists, 30)
            key.unlink()
            connection = SshConnection(gpu := endpoint("gpu"), PYTHON)
            # More at once than sshd allows on one connection.
            results = in_parallel(lambda _: connection.run(["sleep", "0.2"]), range(12))
            assert {result.status for result in results} == {0}
            connection.close()
            assert subprocess.check_output([*openssh_command(gpu), "echo hi"]) == b"hi\n"
            assert (master.poll(), host.logins) == (None, 1)
        finally:
            master.terminate()


def test_a_second_factor_is_asked_once_even_of_a_jump_host(cli, hosts, ssh_config):
    gate, plain, guarded = hosts.add(code=CODE), hosts.add(), hosts.add(code=CODE)
    ssh_config.write_text(
        f"Host gate\n Port {gate.port}\nHost plain\n Port {plain.port}\n"
        f"Host guarded\n Port {guarded.port}\nHost plain guarded\n ProxyJump gate\n"
        f"Host closed\n Port {free_port()}\n ProxyJump gate\n"
        f"Host *\n HostName 127.0.0.1\n User {LOGIN}\n"
    )
    doctor = ["doctor", *hosts.options("gate", "plain", "guarded"), "--data", "demo"]
    status, shown = in_terminal([*cli.program, *doctor], cli.env, CODE)
    assert (status, shown.count("Password: "), CODE in shown) == (0, 2, False), shown

    # The next command finds the gate's master, and needs no terminal.
    assert whoami(endpoint("plain")) == LOGIN
    assert subprocess.check_output([*openssh_command(endpoint("plain")), "echo hi"]) == b"hi\n"
    with pytest.raises(UnreachableError, match=r"cannot reach .*(refused|failed)"):
        whoami(endpoint("closed"))
    assert gate.logins == guarded.logins == 1


def test_a_second_factor_with_no_terminal_says_what_to_do(hosts):
    with pytest.raises(RefusedError, match=r"(?s)second factor.*in a terminal.*ControlMaster"):
        whoami(endpoint(hosts.add(code=CODE).name))


def test_certificates_of_users_and_of_hosts(hosts, ssh_config, tmp_path):
    authority = make_key(tmp_path / "ca")
    host = hosts.add(known=False, authority=tmp_path / "ca")
    (known := ssh_config.parent / "known_hosts").write_text(f"@cert-authority * {authority}\n")
    assert whoami(endpoint(host.name)) == LOGIN

    (ssh_config.parent / "id_ed25519").unlink()
    make_key(tmp_path / "signed")
    certify(tmp_path / "ca", tmp_path / "signed", LOGIN)
    (tmp_path / "signed-cert.pub").rename(tmp_path / "today")
    ssh_config.write_text(
        f"Host gpu\n HostName 127.0.0.1\n Port {host.port}\n User {LOGIN}\n"
        " IdentityFile ~/signed\n CertificateFile ~/today\n"
    )
    assert whoami(endpoint("gpu")) == LOGIN
    assert known.read_text().count("\n") == 1

    (tmp_path / "others").write_text(f"@cert-authority * {hosts.public_key}\n")
    with pytest.raises(RefusedError, match="is unknown"):
        whoami(endpoint("gpu", known_hosts=str(tmp_path / "others")))


def test_a_pkcs8_key_logs_in_again_after_a_break_and_our_master_ends_itself(
    hosts, ssh_config, tmp_path, monkeypatch
):
    monkeypatch.setattr(ssh, "_IDLE_SECONDS", 2)
    host = hosts.add(keys=[pkcs8_key(tmp_path / "cloud 100%.pem")])
    (ssh_config.parent / "id_ed25519").unlink()
    target = endpoint(host.name, key_file=str(tmp_path / "cloud 100%.pem"))
    connection = SshConnection(target, PYTHON)
    store, content = connection.files("/tmp"), os.urandom(1 << 20)
    store.write("file", content)
    host.drop_connections()
    wait_for(lambda: not target.live_socket(), 30)
    assert store.read("file") == content
    connection.close()
    wait_for(lambda: not target.openssh.our_socket.exists(), 30)


def test_keys_that_cannot_be_loaded_are_named(hosts, ssh_config, tmp_path):
    host = hosts.add()
    (ssh_config.parent / "id_ed25519").write_text("PuTTY-User-Key-File-3: ssh-ed25519\n")
    locked = [
        "ssh-keygen",
        "-q",
        "-t",
        "ed25519",
        "-a",
        "1",
        "-N",
        "secret",
        "-f",
        tmp_path / "locked",
    ]
    subprocess.run(locked, check=True)
    damaged = f"{tmp_path}/.ssh/id_ed25519"
    with pytest.raises(RefusedError, match=f'accepted none.*Load key "{damaged}"') as raised:
        whoami(endpoint(host.name, key_file=f"{tmp_path}/locked"))
    assert "passphrase" in raised.value.fix
    for path, reason in [
        (damaged, ""),
        (f"{tmp_path}/locked", ".*(password|encrypted)"),
        (f"{tmp_path}/typo", "No such file"),
    ]:
        target = endpoint(host.name, key_file=path)
        with pytest.raises(RefusedError, match=f"cannot load {path}: {reason}"):
            whoami(replace(target, openssh=None))
    with pytest.raises(RefusedError, match=f"no such identity: {tmp_path}/typo"):
        whoami(target)


def test_ssh_checks_host_keys_even_when_the_config_says_not_to(hosts, ssh_config, tmp_path):
    host = hosts.add(known=False)
    ssh_config.write_text("StrictHostKeyChecking no\nNoHostAuthenticationForLocalhost yes\n")
    for name, key in (("same", hosts.public_key), ("other", make_key(tmp_path / "k", "ecdsa"))):
        (known := tmp_path / f"{name}-kind").write_text(f"[127.0.0.1]:{host.port} {key}\n")
        changed = endpoint(host.name, known_hosts=str(known))
        with pytest.raises(RefusedError, match=f"has changed.*{name}-kind:1"):
            whoami(changed)
        shell = subprocess.run([*openssh_command(changed), "true"], capture_output=True)
        assert b"Host key verification failed" in shell.stderr
    assert host.logins == 0
    assert whoami(endpoint(host.name)) == LOGIN
    assert host.public_key.split()[1] in (ssh_config.parent / "known_hosts").read_text()


def test_a_socket_folder_that_others_can_write_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path))
    target = resolve(Host("127.0.0.1", port=free_port()))
    target.openssh.our_socket.parent.mkdir()
    target.openssh.our_socket.parent.chmod(0o777)
    with pytest.raises(UsageError, match="open to other users"):
        whoami(target)


def test_one_hosts_identity_agent_is_not_anothers(hosts, ssh_config, tmp_path_factory):
    host, socket = hosts.add(), tmp_path_factory.mktemp("a") / "a"
    key = (ssh_config.parent / "id_ed25519").rename(socket.with_name("hidden"))
    ssh_config.write_text(
        f"Host with\n IdentityAgent {socket}\n"
        f"Host *\n HostName 127.0.0.1\n Port {host.port}\n User {LOGIN}\n"
    )
    with subprocess.Popen(["ssh-agent", "-D", "-a", socket], stdout=subprocess.DEVNULL) as agent:
        try:
            wait_for(socket.exists)
            env = os.environ | {"SSH_AUTH_SOCK": str(socket)}
            subprocess.run(["ssh-add", "-q", key], env=env, check=True)
            assert whoami(endpoint("with")) == LOGIN
            with pytest.raises(RefusedError, match="accepted none of the keys"):
                whoami(endpoint("without"))
        finally:
            agent.terminate()


def test_with_no_ssh_plain_keys_log_in_and_host_keys_are_checked(
    cli, hosts, ssh_config, tmp_path, monkeypatch
):
    gate, host, stranger = hosts.add(), hosts.add(kinds=("ed25519", "rsa")), hosts.add(known=False)
    guarded, known = hosts.add(code=CODE), ssh_config.parent / "known_hosts"
    subprocess.run(["ssh-keygen", "-q", "-H", "-f", known], check=True, capture_output=True)
    odd_lines = f"@cert-authority * {host.public_key}\nodd line here\n"
    known.write_text(odd_lines + known.read_text().rstrip())
    monkeypatch.setenv("PATH", str(tmp_path))
    assert whoami(endpoint(host.name, jump=gate.name)) == LOGIN
    assert (gate.logins, host.logins) == (1, 1)
    with pytest.raises(RefusedError, match="second factor"):
        whoami(endpoint(guarded.name))

    listed = f"[127.0.0.1]:{stranger.port}"
    for text, refusal in [
        ("", "is unknown"),
        (f"{listed} {hosts.public_key}", "has changed"),
        (f"{listed} {stranger.public_key}\n@revoked * {stranger.public_key}", "revoked"),
    ]:
        (tmp_path / "given").write_text(text)
        with pytest.raises(RefusedError, match=refusal):
            whoami(endpoint(stranger.name, known_hosts=f"{tmp_path}/given"))
    assert stranger.logins == 0

    cli.env["PATH"] = str(tmp_path)
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"y\n")
    doctor = ["doctor", *hosts.options(stranger.name), "--data", "demo", "--python", "/no/python"]
    assert "Trust it?" in cli(*doctor, stdin=terminal, input=None, status=2).stderr
    assert whoami(endpoint(stranger.name)) == whoami(endpoint(host.name)) == LOGIN


@pytest.mark.parametrize("route", ["jump", "proxy"])
def test_a_rented_node_takes_only_its_route_from_the_config(hosts, ssh_config, tmp_path, route):
    made = access.make_keys(tmp_path)
    gate, node = hosts.add(), hosts.add(known=False, keys=[made.client_public])
    keys = ssh_config.parent
    relay = f"{shutil.which('ssh')} -F none -i {keys}/id_ed25519 -W %h:%p ssh://{gate.name}"
    relay = relay.replace(" -W", f" -oUserKnownHostsFile={keys}/known_hosts -W")
    way = f"ProxyJump {gate.name}" if route == "jump" else f"ProxyCommand {relay}"
    ssh_config.write_text(f"Host localhost\n Port {node.port}\n User other\n {way}\n")
    target = access.endpoint(tmp_path, "localhost", None)
    with pytest.raises(RefusedError, match="has changed"):
        whoami(target)
    (tmp_path / access.PIN_FILE).write_text(f"{target.key_alias} {node.public_key}\n")
    assert whoami(target) == LOGIN
    assert subprocess.check_output([*openssh_command(target), "echo hi"]) == b"hi\n"
    assert gate.logins == (1 if route == "jump" else 3)
    with pytest.raises(UnreachableError, match=r"cannot reach .*(refused|failed)"):
        whoami(replace(target, port=free_port()))


def test_an_unknown_key_is_asked_about_once(cli, hosts):
    host = hosts.add(known=False)
    doctor = ["doctor", *hosts.options(host.name), "--data", "demo", "--python", "/no/python"]
    shown = in_terminal([*cli.program, *doctor], cli.env, "yes", b"(yes/no")[1]
    assert shown.count("Are you sure") == 1, shown
    host.drop_connections()
    wait_for(lambda: not endpoint(host.name).live_socket(), 30)
    assert whoami(endpoint(host.name)) == LOGIN
