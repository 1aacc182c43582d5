"""Help, suggestions, and errors as JSON."""

import json
import re
import signal

import pytest
import typer.main
from hypothesis import given
from hypothesis import strategies as st

from imagenet18.cli.app import COMMANDS, build_app
from imagenet18.errors import suggest
from imagenet18.plan.options import seconds_in
from imagenet18.recipe.flags import flag_names
from imagenet18.text import duration
from tests.support.script import local, wait_until_counting

APP = typer.main.get_command(build_app(set(COMMANDS)))
LEAVES = {
    f"{name} {child}".strip(): leaf
    for name, command in APP.commands.items()
    for child, leaf in getattr(command, "commands", {"": command}).items()
}


def sections(text):
    parts = re.split(r"(?m)^(\w.*):\n", text)
    return {
        title: " ".join(body.split()) for title, body in zip(parts[1::2], parts[2::2], strict=True)
    }


@pytest.mark.parametrize("name", LEAVES)
def test_every_option_has_a_sentence_and_a_default_within_80_columns(name):
    command = LEAVES[name]
    text = command.get_help(typer.Context(command, info_name=name, terminal_width=80))
    assert [line for line in text.splitlines() if len(line) > 80 and "Example" not in line] == []
    assert not re.search(r"<=|<\w+( range)?>", text)
    for each in command.params:
        assert re.fullmatch(r"[A-Z]\S* .+\.", each.help), each.name
    options = [each for each in command.params if each.param_type_name == "option"]
    assert " ".join(text.split()).count("[default: ") >= len(options)
    assert ("json" in {each.name for each in options}) == (name not in ("ssh", "tensorboard"))


def test_each_providers_options_stand_apart(cli):
    (cli.folder / "imagenet18.yaml").write_text("partition: gpu\n")
    text = cli("launch", "--help").stdout
    found = sections(text)
    assert "--instance-type" in found["With --provider aws"]
    assert "[default: gpu, from the config]" in found["With --provider slurm"]
    assert [title for title, body in found.items() if "--jump HOST" in body] == [
        f"With --provider {name}" for name in ("aws", "ssh", "slurm")
    ]
    assert "--val-fraction" in found["Data"]
    assert "`imagenet18 launch -- --help`" in " ".join(text.split())
    assert "--pretrained" in sections(cli("launch", "--", "--help").stdout)["Fine-tuning"]


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("--fp61", "--fp16"),
        ("--optimiser", "--optimizer"),
        ("--weight_decay", "--weight-decay"),
        ("--batch", "--batch-size"),
        ("--epoch", "--epochs"),
        ("--wandb", None),
        ("--amp", None),
        ("--dropout", None),
        ("--scheduler-gamma", None),
    ],
)
def test_a_suggestion_is_made_only_when_it_is_close(typed, meant):
    assert suggest(typed, flag_names(), "none") == (f"did you mean {meant!r}?" if meant else "none")


def test_a_flag_on_the_wrong_side_of_the_dashes_is_sent_to_the_other(cli):
    assert "after `--`" in cli.error("launch", "--pretrained", "resnet18")
    assert "before `--`" in cli.error("launch", "--dry-run", "--", "--machines", 2)
    assert "did you mean" not in cli.error("launch", "--max-time", 2)
    assert "did you mean 'launch'" in cli.error("lanch")
    (cli.folder / "s.yaml").write_text("optimizer: muon\nphases: [{ep: 0, sz: 32, bs: 8}]\n")
    assert "under 'trainer:'" in cli.error("schedule", "check", "s.yaml")


@pytest.mark.parametrize(
    ("arguments", "error", "fix"),
    [
        ("status nope", "there are no runs", "imagenet18 launch"),
        ("launch --machines x", "--machines", "--help"),
        ("launch --machnes 2", "no option --machnes", "'--machines'"),
        ("launch --provider local --data nowhere", "checks failed", "give a dataset's folder"),
        ("doctor --provider local --data nowhere", "there is no folder", "give a dataset's"),
        ("schedule check nope", "no schedule", "quick"),
    ],
)
def test_an_error_is_one_json_document_with_the_same_status(cli, arguments, error, fix):
    assert cli(*arguments.split(), status=2).stderr
    document = cli.json(*arguments.split(), status=2)
    assert error in document["error"]
    assert fix in document["fix"]


def test_the_config_can_ask_for_json_errors(cli):
    (cli.folder / "imagenet18.yaml").write_text("json: true\n")
    assert "there are no runs" in json.loads(cli("status", status=2).stdout)["error"]
    assert "there are no runs" in json.loads(cli("fetch", status=2).stdout)["error"]


@pytest.mark.slow
def test_an_interrupted_stream_is_still_one_document(cli):
    cli(*local(1, "--detach"))
    wait_until_counting(cli)
    command = cli.spawn("tail", "--json")
    seen = command.stdout.readline()
    command.send_signal(signal.SIGINT)
    document = json.loads(seen + command.stdout.read())
    assert (command.wait(), document["error"]) == (130, "the command was interrupted")
    assert document["lines"][0]["node"] == 0


@given(st.floats(0, 3e6))
def test_a_time_has_units_that_read_back(seconds):
    read = seconds_in(duration(seconds).replace("min", "m"))
    assert read == pytest.approx(seconds, abs=0.5 if seconds < 599.5 else 30.001)


def test_times_as_written():
    written = [duration(each) for each in (0.2, 59.6, 135, 1392, 5868)]
    assert written == ["0 s", "1 min", "2 min 15 s", "23 min", "1 h 38 min"]
