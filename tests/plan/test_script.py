"""The upload, and the options that go with a user's code."""

import codecs
import io
import os
import tarfile
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from imagenet18.agent.redaction import copy_redacted, redact
from imagenet18.documents import decode_text
from imagenet18.errors import UsageError
from imagenet18.plan.code import pack_code
from imagenet18.plan.options import Options
from imagenet18.plan.script_options import read_pip
from imagenet18.providers import get_provider, load_options
from imagenet18.runs.planning import Planner
from imagenet18.runs.preflight import CODE_CHECKS, run_checks
from tests.support.datasets import write_files
from tests.support.script import SCRIPT, local


def packed(code, **options):
    archive = pack_code(Options(code=code and str(code), **options), {})[0].archive
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        return tar.getnames()


def test_the_upload_leaves_out_what_git_does_and_what_is_private(tmp_path):
    ignored = [".env", ".env.local", "a.log", "out/x", "sub/own.bin", "any/pyvenv.cfg", "any/x.py"]
    ignored += ["__pycache__/a.pyc", "sub/.git/config", "set/a.csv", "above.tmp"]
    kept = ["keep.log", "own.bin", "sub/out", "sub/x.py", "train.py"]
    write_files(code := tmp_path / "repo/code", dict.fromkeys(ignored + kept, ""))
    write_files(tmp_path / "repo", {".git/HEAD": "", ".gitignore": "*.tmp"})
    (code / ".gitignore").write_bytes(codecs.BOM_UTF8 + b"*.log\r\n!keep.log\r\nout/\r\n")
    (code / "sub/.gitignore").write_text("*.bin")
    os.mkfifo(code / "pipe")
    (code / "settings").symlink_to(".env")
    names = packed(code, data=str(code / "set"))
    assert sorted(names) == sorted([".gitignore", "sub/.gitignore", *kept])
    assert packed(None, script=str(code / "train.py")) == ["train.py"]
    with pytest.raises(UsageError, match="left out of the upload"):
        packed(code, script="out/x")


def test_a_link_to_a_folder_outside_is_named(tmp_path):
    write_files(tmp_path, {"code/own/a.py": "", "lib/b.py": ""})
    (tmp_path / "code/alias").symlink_to("own")
    (tmp_path / "code/lib").symlink_to("../lib")
    summary = pack_code(Options(code=str(tmp_path / "code")), {})[0].summary
    assert summary.endswith("without what it points to: lib")


def test_what_would_fail_on_the_nodes_is_a_failure_before_renting(tmp_path):
    write_files(tmp_path, {"code/s.py": "", "code/bad.py": "def", "code/wh/a.whl": "", "b.whl": ""})

    def failures(script="s.py", *pip):
        given = {"code": str(tmp_path / "code"), "script": script, "max_hours": 1}
        options = load_options(given | {"pip": read_pip(pip)})
        plan = Planner(options).plan(get_provider(options))
        found = run_checks(CODE_CHECKS, plan, renting=True)
        return [each.check for each in found if each.level == "failure"]

    assert failures("s.py", "wh/a.whl", "-e .[extra]", "/on/the/image.whl") == []
    assert failures("bad.py") == ["script"]
    assert failures("s.py", "b.whl") == failures("s.py", str(tmp_path / "b.whl")) == ["pip"]


def test_an_upload_past_the_limit_is_refused_unread(tmp_path):
    write_files(tmp_path, {"weights/big.bin": ""})
    os.truncate(tmp_path / "weights/big.bin", 10**12)
    with pytest.raises(UsageError, match=r"limit of 100.0 MB.*weights \(1,000.0 GB\)"):
        packed(tmp_path)


def test_requirements_files_are_read_once_and_checked(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_files(tmp_path, {"r/base.txt": "b>=1 \\\n  --hash=sha256:0  # why\n", "bad.txt": "a=1"})
    (tmp_path / "r/all.txt").write_text("a[x]==1\r\n\r\n-r base.txt\r\n--pre\r\n", "utf-16")
    lines = [line.split() for line in read_pip(["c", "-r r/all.txt"])]
    assert lines == [["c"], ["a[x]==1"], ["b>=1", "--hash=sha256:0"], ["--pre"]]
    for given_text, expected in [("-r bad.txt", "not a requirement"), ("bad.txt", "write -r")]:
        with pytest.raises(UsageError, match=expected):
            read_pip([given_text])


def test_the_plan_shows_the_script_its_size_and_its_time_to_save(cli):
    (cli.folder / "r.txt").write_text("einops")
    launch = ["launch", "--dry-run", *SCRIPT, "--pip", "-r", "r.txt"]
    assert "give --max-cost or --max-hours" in cli.error(*launch)
    text = cli(*launch, "--max-hours", 2, "--", "--lr", 3).stdout
    for expected in ("1 file, 1.", "Packages  einops", "up to 100 s to save", "count.py --lr 3"):
        assert expected in text
    assert text.count("-m torch.distributed.launch") == text.count("NCCL_RINGS='0 1 2") == 1
    assert "IMAGENET18_RESULTS=../results/output-15 start_node --node_rank=15\n" in text


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--secret", "UNSET"], "is not set here"),
        (["--secret", "TOKEN=hunter2-hunter2"], "only a variable's name"),
        (["--secret", "TOKEN", "--env", "A=hunter2-hunter2"], "holds the value of --secret TOKEN"),
        (["--env", "RANK=1"], "sets RANK itself"),
        (["--script", "absent.py"], "there is no file absent.py"),
    ],
)
def test_what_cannot_work_is_refused_and_no_secret_is_repeated(cli, options, expected):
    cli.env["TOKEN"] = "hunter2-hunter2"
    message = cli.error(*local(1, "--dry-run", *options))
    assert expected in message
    assert "hunter2" not in message


def test_a_secret_is_redacted_when_it_is_escaped():
    escaped = rb"p\\w \"/\u00e9 p%5Cw%20%22/%C3%A9 p%5Cw+%22%2F%C3%A9"
    assert redact(escaped, ['p\\w "/é']) == b"*** *** ***"


@given(st.lists(st.sampled_from(["a", "ab", "c\n", "cd", "d", "x"]), max_size=12))
def test_a_secret_is_redacted_however_its_output_is_split(pieces):
    class Pipe:
        """Gives one piece at each read."""

        def fileno(self):
            readable, writable = os.pipe()
            os.write(writable, rest.pop(0).encode() if rest else b"")
            os.close(writable)
            opened.append(readable)
            return readable

    rest, opened = list(pieces), [*os.pipe()]
    copy_redacted(Pipe(), opened[1], ["abc\nd"])
    os.write(opened[1], b".")
    assert os.read(opened[0], 999).decode() == "".join(pieces).replace("abc\nd", "***") + "."
    for descriptor in opened:
        os.close(descriptor)


def test_a_long_secret_is_redacted_in_little_memory(tmp_path):
    secret = "".join(map(str, range(8000)))  # 31 kB, so that two reads share one
    (tmp_path / "in").write_text(f"a{secret}" * 3)
    tracemalloc.start()
    try:
        with (tmp_path / "in").open("rb") as source, (tmp_path / "out").open("wb") as sink:
            copy_redacted(source, sink.fileno(), [secret])
        assert tracemalloc.get_traced_memory()[1] < 2_000_000
    finally:
        tracemalloc.stop()
    assert (tmp_path / "out").read_text() == "a***" * 3


@given(
    st.text("ab: #\néü€ñ", max_size=20), st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"])
)
def test_text_is_decoded_as_the_release_did(text, encoding):
    assert decode_text(f"name: {text}".replace("\n", "\r\n").encode(encoding)) == f"name: {text}"
