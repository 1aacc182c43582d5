"""What each release stored, as kept in tests/release/. Its README says how that was made."""

import hashlib
import json
import re
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from tests.support.cli import ROOT

RELEASES = ROOT / "tests/release"
FIXTURES = RELEASES / "845be47"
FIXTURE_FOLDER = "/fixture"  # stands in the fixtures for the folder that they were written in
FIXTURE_PYTHON = "/fixture-python"
_TRAINED_WITH = ("2.14.1+cu130", "e42f8835736c")  # torch, and a hash of the CPU's features


def unpack(name, folder, release="902c1a1"):
    """Unpacks a fixture as if it had been written in `folder`. Returns what the release printed."""
    folder.mkdir(exist_ok=True)
    argv = ["tar", "-xvf", RELEASES / release / f"{name}.tar.xz", "--no-same-owner"]
    listing = subprocess.check_output(argv, cwd=folder, text=True)
    places = {FIXTURE_PYTHON: sys.executable, FIXTURE_FOLDER: str(folder)}
    rewrite([folder / line for line in listing.splitlines()], places)
    printed = folder / "printed.json"
    return json.loads(printed.read_text()) if printed.exists() else None


def rewrite(paths, replacements):
    """Replaces words in those of `paths` that are text files."""
    pattern = "|".join(map(re.escape, replacements))
    _substitute(paths, pattern, lambda found: replacements[found[0]])


def make_recent(paths, then):
    """Moves the times in JSON files on, so that `then` was a minute ago."""
    shift = int(time.time() - 60 - then)
    _substitute(paths, r"(?<=: )17\d{8}\b", lambda found: str(int(found[0]) + shift))


def _substitute(paths, pattern, replace):
    for path in paths:
        with suppress(UnicodeDecodeError):
            if path.is_file() and re.search(pattern, text := path.read_text()):
                path.write_text(re.sub(pattern, replace, text))


def install_released_run(cli, made_in=None, name="imagenet-1", **changes):
    """Puts 845be47's record and events in the state folder, and returns the run's folder."""
    (run := cli.home / "runs" / name).mkdir(parents=True)
    for file in ("run.json", "events.jsonl"):
        text = (FIXTURES / file).read_text()
        (run / file).write_text(text.replace(FIXTURE_FOLDER, str(made_in or cli.folder)))
    if changes:
        record = json.loads((run / "run.json").read_text())
        (run / "run.json").write_text(json.dumps(record | changes))
    return run


def assert_as_released(ours, theirs, tolerance=1e-5):
    """Compares tensors: bit for bit on the torch and the kind of CPU that made the fixtures."""
    import torch

    cpu = Path("/proc/cpuinfo")
    features = re.search("(?m)^flags.*", cpu.read_text() if cpu.exists() else "")
    here = (torch.__version__, features and hashlib.sha256(features[0].encode()).hexdigest()[:12])
    allowed = 0 if here == _TRAINED_WITH else tolerance
    torch.testing.assert_close(ours, theirs, atol=allowed, rtol=allowed)
