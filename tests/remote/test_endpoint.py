"""The ssh config, as the system's ssh reads it."""

import shutil
import subprocess

import pytest

from imagenet18.errors import UsageError
from imagenet18.providers.aws import access
from imagenet18.remote.endpoint import expand_tokens, openssh_command, resolve
from imagenet18.remote.hosts import Host

pytestmark = pytest.mark.skipif(not shutil.which("ssh"), reason="needs OpenSSH's client")


def in_effect(endpoint):
    """The settings of the command that logs in."""
    command = openssh_command(endpoint, options=("-G",))
    return subprocess.check_output(command, text=True).splitlines()


@pytest.mark.parametrize(
    ("strictness", "used"),
    [("true", "true"), ("ask", "ask"), ("accept-new", "accept-new"), ("no", "accept-new")],
)
def test_host_keys_are_checked_as_strictly_as_the_config_asks(
    tmp_path, ssh_config, strictness, used
):
    ssh_config.write_text(
        f"Match final all\n StrictHostKeyChecking {strictness}\n"
        f" UserKnownHostsFile {tmp_path}/keys-%h\n ConnectTimeout 99\n"
    )
    expected = {f"stricthostkeychecking {used}", f"userknownhostsfile {tmp_path}/keys-gpu"}
    assert expected | {"connecttimeout 99"} <= set(in_effect(resolve(Host("gpu"))))


def test_the_config_the_keys_and_known_hosts_are_those_in_our_home(tmp_path, ssh_config):
    ssh_config.write_text("Include gpus\n")
    (tmp_path / ".ssh/gpus").write_text(
        'Host gpu\n HostName %h.lab\n User me\n IdentityFile "~/my key"\n'
        " ProxyCommand nc %h %p 100%%\n"
    )
    (tmp_path / "my key").touch()
    endpoint = resolve(Host("gpu", port=23))
    assert str(endpoint) == "me@gpu.lab:23"
    assert expand_tokens(endpoint.proxy_command, endpoint, "gpu") == "nc gpu.lab 23 100%"
    expected = {
        f"identityfile {tmp_path}/my key",
        f"userknownhostsfile {tmp_path}/.ssh/known_hosts",
    }
    assert expected <= set(in_effect(endpoint))


def test_in_the_home_that_ssh_knows_it_is_told_of_no_file(tmp_path, ssh_config, monkeypatch):
    monkeypatch.setattr("imagenet18.remote.endpoint._passwd_home", lambda: tmp_path)
    (tmp_path / ".ssh/id_ed25519").touch()
    command = " ".join(openssh_command(resolve(Host("gpu"))))
    assert " -F " not in command and "File=" not in command


def test_jumps_are_followed_and_a_jump_host_is_not_its_own(ssh_config):
    ssh_config.write_text(
        "Host far\n ProxyJump gate,u@10.0.0.1:2\nHost a\n ProxyJump b\nHost b\n ProxyJump a\n"
        "Host near\n ProxyJump %r@%h-gate\nHost *\n User me\n"
    )
    far = resolve(Host("far"))
    assert (str(far.jump), str(far.jump.jump), far.jump.jump.jump) == (
        "u@10.0.0.1:2",
        "me@gate",
        None,
    )
    assert str(resolve(Host("near", "you")).jump) == "you@near-gate"
    assert resolve(Host("gate"), jump="gate").jump is None
    direct = resolve(Host("far"), jump="none")
    assert direct.jump is None
    assert not any(line.startswith(("proxyjump", "proxycommand")) for line in in_effect(direct))
    with pytest.raises(UsageError, match="form a loop"):
        resolve(Host("a"))


@pytest.mark.parametrize("line", ["Port twenty", "Hots other", "FutureOption yes"])
def test_a_line_that_ssh_rejects_is_named(ssh_config, line):
    ssh_config.write_text(f"Host gpu\n{line}\n")
    with pytest.raises(UsageError, match=f"{ssh_config}:? line 2"):
        resolve(Host("gpu"))


@pytest.mark.parametrize("has_ssh", [True, False])
def test_aws_needs_no_config_and_no_ssh(tmp_path, ssh_config, monkeypatch, has_ssh):
    if not has_ssh:
        monkeypatch.setenv("PATH", str(tmp_path))
    node = access.endpoint(tmp_path, "127.0.0.2", "me@127.0.0.3:23")
    assert (str(node), str(node.jump)) == (f"{access.LOGIN}@127.0.0.2", "me@127.0.0.3:23")
    assert (node.openssh, node.key_file) == (None, f"{tmp_path}/{access.KEY_FILE}")
    assert bool(node.jump.openssh) == has_ssh
