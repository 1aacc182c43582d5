"""Writes the fixtures in v1/ by running the released commit. They never need writing again.

python -m tests.release.record
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from imagenet18.formats.event_types import read_events
from tests.support.datasets import COLOURS, TINY_SCHEDULE, picture
from tests.support.release import FIXTURE_FOLDER, FIXTURES, check_out, key_paths, released_cli

# The commands that need no run, by the name under which their JSON's keys are recorded.
OFFLINE_COMMANDS = {
    "launch --dry-run": "launch --dry-run --machines 2",
    "estimate": "estimate --machines 4",
    "estimate --compare": "estimate --compare",
    "doctor": "doctor --provider local",
    "schedule list": "schedule list",
    "schedule show": "schedule show 16",
    "rings": "rings --machines 4",
    "data check": "data check pack",
    "bench loader": "bench loader --data pack --schedule tiny.yaml --seconds 0.01",
}
_LIST_OPTIONS = """
import json, typer.main
from typing import get_args
from imagenet18.cli import config
from imagenet18.cli.app import COMMANDS, build_app
from imagenet18.recipe.settings import flag_parser

leaves = list(config._leaves(typer.main.get_command(build_app(set(COMMANDS))), ()))
print(json.dumps({
    "options": {
        " ".join(path): {
            flag: [c for c in get_args(option.type_descriptor.annotation) if isinstance(c, str)]
            for option in command.params
            for flag in (*option.opts, *option.secondary_opts) if flag.startswith("-")
        }
        for path, command in leaves
    },
    "config_keys": {" ".join(path): list(config._readers(c, None)) for path, c in leaves},
    "trainer_flags": {
        flag: action.nargs != 0 for action in flag_parser()._actions
        for flag in action.option_strings if action.dest != "help"
    },
}))
"""


def write_images(root):
    """Small ones are packed as pixels, large ones as tiles, and validation's as they came."""
    for split, count in (("train", 18), ("val", 3)):
        for index in range(count):
            name, colour = list(COLOURS.items())[index % 3]
            (root / split / name).mkdir(parents=True, exist_ok=True)
            image = picture(colour, index, (8, 8)).resize((72, 66) if index < 6 else (12, 10))
            image.save(root / split / name / f"{index:02}.jpg")


def record(code, folder):
    cli = released_cli(code, folder)
    (folder / "tiny.yaml").write_text(TINY_SCHEDULE)
    write_images(folder / "images")
    local = ["--provider", "local", "--schedule", "tiny.yaml"]
    documents = {"data prepare": cli.json("data", "prepare", "images", "pack", *local[2:])}
    documents |= {name: cli.json(*words.split()) for name, words in OFFLINE_COMMANDS.items()}
    documents["status"] = cli.json("launch", *local, "--data", "pack")
    documents |= {name: cli.json(name) for name in ("ls", "eval", "export")}
    documents["bench step"] = cli.json("bench", "step", *local)
    documents["bench network"] = cli.json("bench", "network", *local, "--machines", 2)
    run = cli.home / "runs/imagenet-1"
    events = list(read_events(run))
    documents |= {f"{event['kind']} event": event for event in events}

    interface = json.loads(subprocess.check_output([sys.executable, "-c", _LIST_OPTIONS], cwd=code))
    interface["json"] = {name: sorted(key_paths(each)) for name, each in documents.items()}
    shown = cli.json("schedule", "show", FIXTURES / "every-key.yaml")
    interface["every_key"] = {key: shown[key] for key in ("trainer", "epochs")}
    interface["status"] = {
        key: documents["status"][key] for key in ("id", "state", "epoch", "top1", "val_images")
    }
    (FIXTURES / "interface.json").write_text(json.dumps(interface, indent=1) + "\n")
    for source, name in (
        (run / "run.json", "run.json"),
        (run / "events.jsonl", "events.jsonl"),
        (folder / "pack/manifest.json", "pack/manifest.json"),
    ):
        text = source.read_text().replace(str(folder), FIXTURE_FOLDER)
        source.write_text(text.replace(sys.executable, "python3"))
        (FIXTURES / name).parent.mkdir(exist_ok=True)
        shutil.copy(source, FIXTURES / name)
    shutil.copytree(folder / "pack", FIXTURES / "pack", dirs_exist_ok=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as code, tempfile.TemporaryDirectory() as folder:
        assert check_out(code), "this checkout lacks the released commit"
        record(Path(code), Path(folder))
