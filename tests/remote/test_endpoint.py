import pytest

from imagenet18.remote.endpoint import resolve
from imagenet18.remote.hosts import Host


@pytest.mark.parametrize(
    ("strictness", "action"), [("true", "refuse"), ("ask", "ask"), ("accept-new", "accept")]
)
def test_host_keys_are_checked_as_strictly_as_the_config_asks(
    tmp_path, monkeypatch, strictness, action
):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".ssh").mkdir()
    (tmp_path / ".ssh/config").write_text(
        f"Match final all\n StrictHostKeyChecking {strictness}\n UserKnownHostsFile %d/keys-%h\n"
    )
    endpoint = resolve(Host("gpu"))
    assert (endpoint.on_unknown_key, endpoint.known_hosts[0]) == (action, f"{tmp_path}/keys-gpu")
