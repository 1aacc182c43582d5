import pytest

from imagenet18.remote import ssh


@pytest.fixture
def ssh_config(tmp_path, monkeypatch):
    """The ssh config of a home of its own, with no agent and no terminal."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
    monkeypatch.delenv("XDG_RUNTIME_DIR", raising=False)
    monkeypatch.setattr(ssh, "TERMINAL", str(tmp_path / "no-terminal"))
    (tmp_path / ".ssh").mkdir(exist_ok=True)
    return tmp_path / ".ssh/config"
