"""What the benchmark scripts share."""

import json
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def imagenet18(home: Path, *arguments: object) -> dict:
    """Runs a command with --json, in a state folder of its own."""
    words = [str(argument) for argument in arguments]
    split = words.index("--") if "--" in words else len(words)
    argv = [sys.executable, "-m", "imagenet18", *words[:split], "--json", *words[split:]]
    env = os.environ | {"IMAGENET18_HOME": str(home), "AWS_EC2_METADATA_DISABLED": "true"}
    return json.loads(subprocess.check_output(argv, env=env))


def packing(data: Path, pack: Path, held_out: float = 0) -> list[object]:
    """Returns the command that packs `data`. With `held_out`, that share of train/ is its val/."""
    source, split = (data / "train", ["--val-fraction", held_out]) if held_out else (data, [])
    return ["data", "prepare", source, pack, *split, "--schedule", "demo"]  # at full size only


def table(headings, rows):
    """Returns the lines of a Markdown table."""
    lines = [f"| {' | '.join(map(str, row))} |" for row in (headings, *rows)]
    return [lines[0], "|---" * len(headings) + "|", *lines[1:]]
