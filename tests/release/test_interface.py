"""Everything that the release offered is still offered. Other tests check the benchmarks' JSON."""

import shutil
from typing import get_args

import pytest
import typer.main

from imagenet18.cli import config
from imagenet18.cli.app import COMMANDS, build_app
from imagenet18.recipe.flags import parse_flags
from tests.release.record import OFFLINE_COMMANDS
from tests.support.release import FIXTURES, assert_has_released_keys, offered

APP = typer.main.get_command(build_app(set(COMMANDS)))
# For each trainer flag that does not take "1", the values that it took.
FLAG_VALUES = {
    "--arch": ["resnet18", "resnet34", "resnet50", "resnet101", "ResNet50"],
    "--precision": ["fp16", "bf16", "fp32"],
    "--momentum": ["0", "0.9999"],
    "--label-smoothing": ["0", "0.9"],
    "--compress": ["none", "fp16", "bf16", "fp16-residual"],
    "--micro-batch": ["2"],
    "--cache": ["auto", "on", "off"],
    "--bench": ["step", "network"],
    "--device": ["cuda", "cpu"],
    "--dist-backend": ["nccl", "gloo"],
}


def choices_of(annotation):
    return (
        {annotation}
        if isinstance(annotation, str)
        else set().union(*map(choices_of, get_args(annotation)))
    )


def command_named(name):
    command = APP
    for word in name.split():
        command = command.commands[word]
    return command


@pytest.mark.parametrize("name", offered("options"))
def test_a_command_keeps_its_options_their_choices_and_its_config_keys(name):
    command = command_named(name)
    now = {flag: each for each in command.params for flag in (*each.opts, *each.secondary_opts)}
    for flag, choices in offered("options")[name].items():
        assert set(choices) <= choices_of(now[flag].type_descriptor.annotation), flag
    assert set(offered("config_keys")[name]) <= config._readers(command, None).keys()


def test_every_trainer_flag_is_still_read():
    for flag, takes_a_value in offered("trainer_flags").items():
        spellings = [[flag, value] for value in FLAG_VALUES.get(flag, ["1"])]
        for argv in spellings if takes_a_value else [[flag]]:
            assert parse_flags(argv)[1] == [], argv


def test_every_schedule_key_means_what_it_did(cli):
    shown, then = cli.json("schedule", "show", FIXTURES / "every-key.yaml"), offered("every_key")
    assert shown["trainer"] == then["trainer"]
    for now, before in zip(shown["epochs"], then["epochs"], strict=True):
        assert before.items() <= now.items()


@pytest.mark.parametrize("name", OFFLINE_COMMANDS)
def test_a_commands_json_keeps_its_keys(cli, tiny, name):
    shutil.copytree(FIXTURES / "pack", cli.folder / "pack")
    assert_has_released_keys(name, cli.json(*OFFLINE_COMMANDS[name].split()))
