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


def table(headings, rows):
    """Returns the lines of a Markdown table."""
    lines = [f"| {' | '.join(map(str, row))} |" for row in (headings, *rows)]
    return [lines[0], "|---" * len(headings) + "|", *lines[1:]]
