"""A data layout and a store, each added to a copy of the code as one file and one line.

Providers and options are added so in providers/test_contract.py, and models and optimisers in
training/.
"""

import shutil

import pytest

from tests.support.cli import ROOT

LISTS = """
from training.packing.layout import Layout, Sample


def lists(source):
    if not (found := source.splits(r"{}\\.list")):
        return None

    def samples(split):
        with source.tree.open(found[split][0]) as file:
            return [Sample(*line.split(), 1) for line in file.read().decode().splitlines()]

    return Layout("lists", source.tree, samples, 1, lambda: source.paths)
"""
AT_HOME = """
from pathlib import Path

from imagenet18.store.folder import FolderStore

PACKAGES = ()


def open_url(url, profile, region):
    return FolderStore(Path.home() / url.removeprefix("home://"))
"""


@pytest.fixture
def extend(cli):
    def add(path, source, table, old, new):
        for folder in ("imagenet18", "training", "schedules", "setup_scripts"):
            shutil.copytree(ROOT / folder, cli.folder / folder)
        (cli.folder / path).write_text(source)
        (cli.folder / table).write_text((ROOT / table).read_text().replace(old, new))

    return add


def test_a_new_layout(cli, colours, extend):
    table = "training/packing/recognise.py"
    extend("training/packing/lists.py", LISTS, table, "LAYOUTS = (", 'LAYOUTS = ("lists:lists",')
    (flat := cli.folder / "flat").mkdir()
    for split, folder in (("train", "train"), ("val", "v*")):
        images = dict(enumerate(colours.glob(f"{folder}/*/*")))
        for number, image in images.items():
            shutil.copy(image, flat / f"{split}{number}.jpg")
        lines = [f"{split}{number}.jpg {image.parent.name}" for number, image in images.items()]
        (flat / f"{split}.list").write_text("\n".join(lines))
    found = cli.json("data", "prepare", "flat", "pack")
    assert (len(found["classes"]), found["train_images"], found["val_images"]) == (3, 36, 7)


def test_a_new_store(cli, colours, extend):
    table = "imagenet18/store/__init__.py"
    extend("imagenet18/store/home.py", AT_HOME, table, "SCHEMES = (", 'SCHEMES = ("home", ')
    shutil.copytree(colours, cli.folder / "kept/photos")
    cli("data", "prepare", "home://kept/photos", "home://kept/pack")
    assert (cli.folder / "kept/pack/manifest.json").exists()
    assert cli.json("data", "check", "home://kept/pack")["train_images"] == 36
