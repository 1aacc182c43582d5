"""The docs' commands: run where they can be offline, planned where they rent, else parsed."""

import re
import shlex

import pytest
import typer.main

from imagenet18.cli.app import COMMANDS, build_app
from imagenet18.recipe.flags import parse_flags
from imagenet18.recipe.parser import parse_schedule
from imagenet18.recipe.settings import SCHEDULE_READERS
from tests.support.cli import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
APP = typer.main.get_command(build_app(set(COMMANDS)))


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def commands(text):
    lines = [line.partition("imagenet18 ")[2] for line in text.splitlines()]
    return [shlex.split(line, comments=True) for line in lines if line]


def parse(words):
    command = APP
    while hasattr(command, "commands"):
        command, words = command.commands[words[0]], words[1:]
    command.make_context("imagenet18", words)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page(cli, page):
    (cli.folder / "examples").symlink_to(ROOT / "examples")
    (cli.folder / "hosts.txt").write_text(blocks(ROOT / "docs/hosts.md", "text")[0])
    for words in commands("".join(blocks(page, "sh"))):
        parse(words)
        if "--pretrained" in words:  # its dry run would download the weights
            parse_flags(words[words.index("--") + 1 :])
        elif words[0] == "launch" or words[:2] in (["bench", "step"], ["bench", "network"]):
            at = words.index("--") if "--" in words else len(words)
            cli(*words[:at], "--dry-run", *words[at:])
        elif words[0] in ("schedule", "rings", "estimate", "ls", "down") or "--iam-policy" in words:
            cli(*words)
    for text in blocks(page, "yaml"):
        if "phases:" in text:
            parse_schedule(text, page.name)
        else:
            (cli.folder / "imagenet18.yaml").write_text(text)
            cli("launch", "--dry-run")
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", linked.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_every_commands_help_has_an_example_that_parses():
    groups = APP.commands.values()
    for command in (
        leaf for each in groups for leaf in getattr(each, "commands", {"": each}).values()
    ):
        (example,) = commands(command.help.partition("Example: ")[2])
        parse(example)


def test_the_manual_lists_every_setting_of_a_schedule():
    assert [
        key
        for key in SCHEDULE_READERS
        if f"`{key}`" not in (ROOT / "docs/schedules.md").read_text()
    ] == []


def test_the_version_and_completion(cli):
    assert re.fullmatch(r"imagenet18 \d+\.\d+\.\d+\n", cli("--version").stdout)
    cli.env |= {
        "_IMAGENET18_COMPLETE": "complete_bash",
        "COMP_WORDS": "imagenet18 launch --max-c",
        "COMP_CWORD": "2",
    }
    assert cli().stdout.split() == ["--max-cost"]
    (cli.home / "runs/night-4").mkdir(parents=True)
    cli.env["COMP_WORDS"] = "imagenet18 status ni"
    assert cli().stdout.split() == ["night-4"]
