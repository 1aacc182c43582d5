"""Which files a new attempt finds. Checkpoints are only bytes here."""

import pytest

from imagenet18.errors import UsageError
from imagenet18.formats.record import Attempt, Machine, Record
from imagenet18.plan.options import Options
from imagenet18.providers import get_provider
from imagenet18.runs.fetch import fetch_from_nodes
from imagenet18.runs.handover import carry_over
from imagenet18.runs.planning import plan_resume
from imagenet18.runs.run import Run


def record_on(folder, *names, fetched=True):
    nodes = [
        Machine(rank, "localhost", "", "", "", str(folder / name))
        for rank, name in enumerate(names)
    ]
    return Record(
        run="a-1",
        id="id",
        provider="local",
        created=0,
        state="stopped",
        machines=len(nodes),
        gpus_per_machine=1,
        data="demo",
        epochs=1,
        options={"provider": "local"},
        schedule={},
        trainer_flags=[],
        attempts=[Attempt(0, len(nodes))],
        nodes=nodes,
        fetched=fetched,
    )


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def test_an_old_spare_never_replaces_newer_work(tmp_path):
    write(tmp_path, {"home/last.pt": "183", "home/events.jsonl": "all", "a/node-0.log": ""})
    write(tmp_path, {"b/spare/last.pt": "91", "b/spare/events.jsonl": "some"})
    run = Run(tmp_path / "home", record_on(tmp_path, "a", "b"))
    carry_over(run, record_on(tmp_path, "a"))

    fetch_from_nodes(run, record_on(tmp_path, "lost", "b").nodes)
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
    provider = get_provider(Options(provider="local"))
    with pytest.raises(UsageError, match=f"{flags.split()[0]} would make this another run"):
        plan_resume(provider, record_on(tmp_path, "a"), flags.split(), keep_deadline=False)
