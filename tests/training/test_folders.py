import shutil

import numpy as np
import pytest
from PIL import Image

from imagenet18.errors import Error, UsageError
from imagenet18.recipe.catalog import load_schedule
from imagenet18.recipe.epochs import few_steps_warning
from imagenet18.recipe.schedule import resolve
from tests.support.datasets import make_dataset, picture
from training.data import pictures
from training.data.datasets import open_for_training
from training.packing.layout import ReadOptions
from training.tools.score import open_for_scoring

EPOCHS = resolve(load_schedule("1"), 8)


def test_resized_siblings_are_used_and_the_missing_one_is_warned_of_once(tmp_path):
    make_dataset(tmp_path / "d", val_name="Validation")
    make_dataset(tmp_path / "d-sz/160")
    dataset = open_for_training(f"{tmp_path}/d/", EPOCHS)
    assert dataset.parts["train", "-sz/160"].folder == tmp_path / "d-sz/160"
    assert dataset.parts["train", "-sz/352"].folder == tmp_path / "d"
    (resized,) = dataset.warnings
    assert "d-sz/352" in resized
    assert "only 1 step an epoch" in few_steps_warning(36, EPOCHS)
    assert not dataset.is_full_imagenet


def test_litter_is_passed_over_and_numbers_sort_as_numbers(tmp_path):
    root = make_dataset(tmp_path / "d")
    for split in ("train", "val"):
        for old, new in (("blue", "10"), ("green", "9"), ("red", "100")):
            (root / split / old).rename(root / split / new)
    for litter in (".ipynb_checkpoints", "__MACOSX", "9/.hidden"):
        shutil.copytree(root / "val/10", root / "train" / litter)
    for litter in ("9/._000.jpg", "9/Thumbs.db", "README.txt"):
        (root / "train" / litter).write_text("x")
    dataset = open_for_training(str(root), EPOCHS)
    assert (dataset.classes, dataset.count("train")) == (["9", "10", "100"], 36)


def flatten(root):
    for image in root.glob("val/*/*"):
        image.rename(root / "val" / image.name)


def half_resize(root):
    make_dataset(root.with_name("d-sz") / "160", train=35)


@pytest.mark.parametrize(
    ("damage", "expected"),
    [
        (flatten, "not in class folders"),
        (half_resize, "different numbers of images in: red"),
        (lambda root: (root / "val/red").rename(root / "val/pink"), "lacks: pink"),
        (lambda root: shutil.rmtree(root / "train"), "no train folder"),
        (lambda root: shutil.copytree(root / "val", root / "validation"), "rename one"),
        (shutil.rmtree, "there is no folder"),
    ],
)
def test_a_faulty_layout_is_named(tmp_path, damage, expected):
    damage(make_dataset(tmp_path / "d"))
    with pytest.raises(UsageError, match=expected):
        open_for_training(str(tmp_path / "d"), EPOCHS)


@pytest.mark.parametrize(
    ("mode", "form"),
    [
        ("CMYK", "JPEG"),
        ("L", "JPEG"),
        ("P", "GIF"),
        ("RGBA", "PNG"),
        ("I;16", "PNG"),
        ("RGB", "WEBP"),
    ],
)
def test_any_kind_of_image_under_any_name_is_the_same_grey(tmp_path, mode, form):
    grey = Image.new("RGB", (9, 7), (102, 102, 102))
    image = Image.new(mode, grey.size, 102 * 257) if mode == "I;16" else grey.convert(mode)
    image.save(tmp_path / "x.JPEG", form)
    with pictures.opened(str(tmp_path / "x.JPEG"), "x") as opened:
        assert np.asarray(pictures.to_rgb(opened)) == pytest.approx(np.full((7, 9, 3), 102), abs=2)


def test_a_vast_image_is_refused_from_its_header(tmp_path):
    (tmp_path / "x.ppm").write_bytes(b"P6 23000 23000 255 ")
    with (
        pytest.raises(Error, match="x: over the limit"),
        pictures.opened(str(tmp_path / "x.ppm"), "x"),
    ):
        pass


def test_exif_orientation_is_ignored(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    (tmp_path / "a").mkdir()
    picture((99, 99, 99), 0, (50, 30)).save(tmp_path / "a/x.jpg", exif=exif)
    with open_for_scoring(str(tmp_path), ReadOptions(scoring=True)) as dataset:
        (images,) = dataset.parts.values()
    assert images.sizes(np.array([0])).tolist() == [[50, 30]]
