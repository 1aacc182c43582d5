"""The released commit's code, and what it offered, as recorded in tests/release/v1."""

import json
import subprocess
import sys

from tests.support.cli import ROOT, Cli

COMMIT = "845be47"
FIXTURES = ROOT / "tests/release/v1"
FIXTURE_FOLDER = "/fixture"  # stands in the fixtures for the folder that they were written in


def check_out(folder, commit=COMMIT):
    """Unpacks a released commit into `folder`. False if this checkout lacks it."""
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True)
    if archive.returncode == 0:
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return archive.returncode == 0


def released_cli(code, folder):
    """The released command line, with the same state folder as `Cli(folder)`."""
    main = f"import sys; sys.path.insert(0, {str(code)!r}); import imagenet18.__main__"
    return Cli(folder, (sys.executable, "-c", main))


def install_released_run(cli, made_in=None, name="imagenet-1", **changes):
    """Puts the release's record and events in the state folder, and returns the run's folder."""
    (run := cli.home / "runs" / name).mkdir(parents=True)
    for file in ("run.json", "events.jsonl"):
        text = (FIXTURES / file).read_text()
        (run / file).write_text(text.replace(FIXTURE_FOLDER, str(made_in or cli.folder)))
    if changes:
        record = json.loads((run / "run.json").read_text())
        (run / "run.json").write_text(json.dumps(record | changes))
    return run


def offered(kind):
    return json.loads((FIXTURES / "interface.json").read_text())[kind]


def key_paths(document, prefix=""):
    """Every key in a JSON document, with its parents: `nodes[].rank`."""
    if isinstance(document, list):
        return {path for item in document for path in key_paths(item, f"{prefix}[]")}
    if not isinstance(document, dict):
        return set()
    paths = {f"{prefix}.{key}".lstrip("."): value for key, value in document.items()}
    return paths.keys() | {each for path, value in paths.items() for each in key_paths(value, path)}


def assert_has_released_keys(name, document):
    assert sorted(set(offered("json")[name]) - key_paths(document)) == [], name
