import json
import math

import pytest

from imagenet18.errors import Error
from imagenet18.formats.event_types import decode_events
from imagenet18.formats.events import encode_event
from imagenet18.formats.files import replacing
from imagenet18.formats.record import RunRecord
from imagenet18.formats.states import Failure, NodeStatus
from tests.support.release import FIXTURES


def test_a_failed_write_leaves_the_old_file_and_no_draft(tmp_path):
    (tmp_path / "f").write_text("old")
    with pytest.raises(OSError, match="disk full"), replacing(tmp_path / "f") as draft:
        draft.write_text("half")
        raise OSError("disk full")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"f": "old"}


def test_events_are_strict_json_and_a_torn_line_is_skipped():
    line = encode_event("speed", loss=math.nan)
    assert b"NaN" not in line
    assert [event["loss"] for event in decode_events([line, line[:20]])] == [None]


def test_a_newer_version_is_named():
    newer = json.dumps({"version": 99}).encode()
    for read in (lambda: RunRecord.decode(newer, "run.json"), lambda: list(decode_events([newer]))):
        with pytest.raises(Error, match="format version 99"):
            read()


def test_an_added_key_does_not_trouble_a_reader():
    report = NodeStatus("failed", 1.0, Failure("boom", 1.0, rank=3))
    extended = json.loads(report.encode()) | {"added": 1}
    assert NodeStatus.decode(json.dumps(extended).encode()) == report


def test_version_1_is_read_under_todays_names():
    stored = json.loads((FIXTURES / "run.json").read_text()) | {"cloud": {"region": "here"}}
    stored["attempts"][0]["lasting"] = True
    record = RunRecord.decode(json.dumps(stored).encode(), "run.json")
    assert (record.handle, record.attempts[0].non_retryable) == ({"region": "here"}, True)
    assert record.progress["epoch"]["full_imagenet"] is False
    assert RunRecord.decode(record.encode(), "run.json") == record
    assert b"lasting" not in record.encode()

    failure = {"message": "boom", "time": 1, "echo": True, "lasting": True}
    status = {"version": 1, "state": "failed", "time": 1, "failure": failure}
    read = NodeStatus.decode(json.dumps(status).encode()).failure
    assert (read.secondary, read.non_retryable) == (True, True)
