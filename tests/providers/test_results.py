"""Which files a new attempt finds. Checkpoints are only bytes here."""

from dataclasses import replace

import pytest

from imagenet18.errors import UsageError
from imagenet18.formats.record import Node, RunRecord
from imagenet18.providers import nodes as node_provider
from imagenet18.remote.connection import LocalConnection
from imagenet18.runs.planning import ResumePlanner
from imagenet18.runs.run import Run
from imagenet18.store.folder import FolderStore
from imagenet18.store.results import fetch_results
from tests.support.datasets import write_files as write


def record_on(folder, *names, fetched=True):
    nodes = [Node(n, "localhost", "", "", "", str(folder / name)) for n, name in enumerate(names)]
    schedule = {"phases": [{"ep": 0, "sz": 8, "bs": 8}, {"ep": [0, 1], "lr": 1}]}
    blank = RunRecord.blank("a-1", "local", 0, "")
    return replace(blank, machines=len(nodes), nodes=nodes, schedule=schedule, fetched=fetched)


def carry_over(run, previous):
    node_provider.carry_over(run, previous, lambda _: LocalConnection())


def test_an_old_replica_never_replaces_newer_work(tmp_path):
    write(tmp_path, {"home/last.pt": "183", "home/events.jsonl": "all", "a/node-0.log": ""})
    write(tmp_path, {"b/spare/last.pt": "91", "b/spare/events.jsonl": "some"})
    run = Run(tmp_path / "home", record_on(tmp_path, "a", "b"))
    carry_over(run, record_on(tmp_path, "a"))

    fetch_results(
        run.folder, {0: FolderStore(tmp_path / "lost"), 1: FolderStore(tmp_path / "b")}, []
    )
    assert [(run.folder / name).read_text() for name in ("last.pt", "events.jsonl")] == [
        "183",
        "all",
    ]


def test_a_node_that_takes_over_unannounced_gets_its_predecessors_newest(tmp_path):
    write(tmp_path, {"home/last.pt": "5", "a/last.pt": "90", "a/best.pt": "80", "b/best.pt": "1"})
    run = Run(tmp_path / "home", record_on(tmp_path, "b"))
    carry_over(run, record_on(tmp_path, "a", fetched=False))
    assert [(tmp_path / "b" / name).read_text() for name in ("last.pt", "best.pt")] == ["90", "80"]


def test_a_node_0_that_has_lost_its_checkpoints_gets_the_copy_from_home(tmp_path):
    write(tmp_path, {"home/last.pt": "110", "a/node-0.log": "", "a/last.damaged": "?"})
    record = record_on(tmp_path, "a")
    carry_over(Run(tmp_path / "home", record), record)
    assert (tmp_path / "a/last.pt").read_text() == "110"


@pytest.mark.parametrize(
    "flags", ["--evaluate", "--resume best.pt", "--short-epoch", "--bench step"]
)
def test_a_resume_cannot_turn_into_something_else(tmp_path, flags):
    run = Run(tmp_path, record_on(tmp_path, "a"))
    with pytest.raises(UsageError, match=f"{flags.split()[0]} would make this another run"):
        ResumePlanner(run, run.options, flags.split(), keep_deadline=False).plan(run.provider)
