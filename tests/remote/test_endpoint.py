"""The ssh config, as the system's ssh reads it."""

import shutil

import pytest

from imagenet18.errors import UsageError
from imagenet18.providers.aws import access
from imagenet18.remote.endpoint import resolve
from imagenet18.remote.hosts import Host

pytestmark = pytest.mark.skipif(not shutil.which("ssh"), reason="needs OpenSSH's client")


@pytest.mark.parametrize(
    ("strictness", "action"), [("true", "refuse"), ("ask", "ask"), ("accept-new", "accept")]
)
def test_host_keys_are_checked_as_strictly_as_the_config_asks(
    tmp_path, ssh_config, strictness, action
):
    ssh_config.write_text(
        f"Match final all\n StrictHostKeyChecking {strictness}\n UserKnownHostsFile %d/keys-%h\n"
    )
    endpoint = resolve(Host("gpu"))
    assert (endpoint.on_unknown_key, endpoint.known_hosts[0]) == (action, f"{tmp_path}/keys-gpu")


def test_paths_and_tokens_are_expanded_with_our_home(tmp_path, ssh_config, monkeypatch):
    monkeypatch.setenv("KEYS", "/keys")
    ssh_config.write_text("Include gpus\n")
    (tmp_path / ".ssh/gpus").write_text(
        'Host gpu\n HostName %h.lab\n User me\n IdentityFile "~/my keys/%r@%h"\n'
        ' IdentityFile ${KEYS}/%n\n UserKnownHostsFile "~/my hosts" /hosts\n'
        " IdentityAgent ~/agent\n ProxyCommand nc %h %p 100%%\n"
    )
    endpoint = resolve(Host("gpu", port=23))
    assert endpoint.key_files == (f"{tmp_path}/my keys/me@gpu.lab", "/keys/gpu")
    assert endpoint.known_hosts[:2] == (f"{tmp_path}/my hosts", "/hosts")
    assert (endpoint.agent, endpoint.proxy_command) == (f"{tmp_path}/agent", "nc gpu.lab 23 100%")
    assert resolve(Host("other")).known_hosts[0] == f"{tmp_path}/.ssh/known_hosts"


def test_jumps_are_followed_and_a_jump_host_is_not_its_own(ssh_config):
    ssh_config.write_text(
        "Host far\n ProxyJump gate,u@10.0.0.1:2\nHost a\n ProxyJump b\nHost b\n ProxyJump a\n"
        "Host *\n ProxyJump gate\n User me\n"
    )
    far = resolve(Host("far"))
    assert (str(far.jump), str(far.jump.jump), far.jump.jump.jump) == (
        "u@10.0.0.1:2",
        "me@gate",
        None,
    )
    assert resolve(Host("far"), jump="none").jump is None
    with pytest.raises(UsageError, match="form a loop"):
        resolve(Host("a"))


def test_lines_for_another_openssh_are_skipped_with_a_warning(ssh_config, capsys):
    text = "\ufeffHost gpu\n FutureOption yes\nMatch future x\n User elsewhere\nHost *\n User me\n"
    ssh_config.write_text(text)
    ssh_config.chmod(0o666)
    assert [resolve(Host(name)).user for name in ("gpu", "cpu")] == ["me", "me"]
    warnings = capsys.readouterr().err
    assert [warnings.count(f"config, line {number}:") for number in (1, 2, 3)] == [0, 1, 1]


@pytest.mark.parametrize("line", ["Port twenty", "Hots other"])
def test_a_line_that_decides_where_we_log_in_is_not_skipped(ssh_config, line):
    ssh_config.write_text(f"Host gpu\n{line}\n")
    with pytest.raises(UsageError, match=f"{ssh_config}:? line 2"):
        resolve(Host("gpu"))


@pytest.mark.parametrize("has_ssh", [True, False])
def test_aws_needs_no_config_and_no_ssh(tmp_path, ssh_config, monkeypatch, has_ssh):
    if not has_ssh:
        monkeypatch.setenv("PATH", str(tmp_path))
    node = access.endpoint(tmp_path, "127.0.0.2", "me@127.0.0.3:23")
    assert (str(node), str(node.jump)) == (f"{access.LOGIN}@127.0.0.2", "me@127.0.0.3:23")
    assert (node.openssh, node.key_files) == (None, (f"{tmp_path}/{access.KEY_FILE}",))
