import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from imagenet18 import web
from imagenet18.errors import Error, UsageError
from tests.support.web import SIGNATURE, serving
from training.tools.prepare_script import download

CONTENT = bytes(range(256)) * 400


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(web, "time", SimpleNamespace(sleep=lambda _: None, monotonic=lambda: 0))


def test_a_broken_download_goes_on_from_where_it_was(tmp_path, capsys):
    with serving(CONTENT, "my data.zip") as server:
        server.faults = ["cut", 503, 429, "cut"]
        path = download(server.url, tmp_path)
        assert download(server.url, tmp_path) == path
    assert (path.name, path.read_bytes()) == ("my data.zip", CONTENT)
    assert server.starts == [0, 51_200, 51_200, 51_200, 76_800]
    assert SIGNATURE not in capsys.readouterr().err


@pytest.mark.parametrize("fault", ["cut", "cut and change"])
def test_it_starts_again_if_the_server_has_no_ranges_or_the_file_has_changed(tmp_path, fault):
    with serving(CONTENT) as server:
        server.faults, server.ranges, server.next_content = [fault], fault != "cut", CONTENT[::-1]
        assert download(server.url, tmp_path).read_bytes() == server.content


def test_a_refusal_is_final_and_a_failing_server_is_given_up(tmp_path):
    with serving(CONTENT) as server:
        with pytest.raises(UsageError, match="403"):
            download(server.public_url, tmp_path)
        assert len(server.starts) == 1
        server.faults = [500] * 20
        with pytest.raises(Error, match="500") as raised:
            download(server.url, tmp_path)
    assert (raised.value.exit_status, len(server.starts)) == (1, 9)
    assert SIGNATURE not in str(raised.value)


def test_the_date_that_a_pack_knows_it_by_depends_only_on_the_content(tmp_path):
    dates = []
    for number, content in enumerate((CONTENT, CONTENT, CONTENT[::-1])):
        with serving(content) as server:
            dates.append(download(server.url, tmp_path / str(number)).stat().st_mtime_ns)
    assert dates[0] == dates[1] != dates[2]


@pytest.mark.parametrize(("kind", "name"), [("zip", "get.zip"), ("gztar", "get.tar")])
def test_a_url_with_no_extension_is_named_by_its_content(tmp_path, colours, kind, name):
    archive = Path(shutil.make_archive(tmp_path / "archive", kind, colours))
    with serving(archive.read_bytes(), "get") as server:
        assert download(server.url, tmp_path).name == name
        server.content = b"Please sign in"
        with pytest.raises(UsageError, match="is not a dataset"):
            download(server.url, tmp_path / "other")


def test_a_file_that_was_whole_when_the_machine_died_is_not_doubled(tmp_path):
    (tmp_path / "partial").write_bytes(CONTENT)
    with serving(CONTENT) as server:
        server.faults = [416]
        assert download(server.url, tmp_path).read_bytes() == CONTENT


def test_a_full_disk_is_final(tmp_path):
    (tmp_path / "partial").symlink_to("/dev/full")
    with serving(CONTENT) as server, pytest.raises(UsageError, match="the disk is full"):
        download(server.url, tmp_path)
