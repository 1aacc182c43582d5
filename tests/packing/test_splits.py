"""Splits under their usual names, in folders and archives, and the doubts that get a warning."""

import io
import shutil
import tarfile

import pytest

from imagenet18.errors import UsageError
from imagenet18.recipe.catalog import load_schedule
from imagenet18.recipe.schedule import resolve
from tests.support.layouts import JPEG, counts, images_in, tar, write
from training.data.datasets import open_for_training
from training.packing.layout import ReadOptions
from training.packing.recognise import recognise
from training.tools.prepare import prepare
from training.tools.score import open_for_scoring

EPOCHS = resolve(load_schedule("demo"), 1)
AB = {"a": 3, "b": 3}


def dataset(root, *splits):
    return images_in(root, *(f"{split}/{name}" for split in splits for name in "ab"))


def warnings_everywhere(source):
    """Returns what packing, training and scoring each say."""
    with open_for_scoring(source, ReadOptions(scoring=True)) as scored:
        found = recognise(source, ReadOptions()), open_for_training(source, EPOCHS), scored
    return ["\n".join(each.warnings) for each in found]


@pytest.mark.parametrize(
    "splits",
    [
        ("train", "valid", "test"),
        ("Training", "Dev"),
        ("train_set", "validation-set", "test_set"),
        ("seg_train/seg_train", "seg_val/seg_val"),
        ("train2017", "val2017"),
        ("TrainData", "ValData"),
        ("trainval/images", "eval/images"),
    ],
)
@pytest.mark.parametrize("form", ["", "zip", "tar", "gztar"])
def test_splits_are_found_in_folders_and_archives(tmp_path, splits, form):
    source = dataset(tmp_path / "x/pets", *splits)
    if form:
        source = shutil.make_archive(tmp_path / "pets", form, tmp_path / "x")
    else:
        assert open_for_training(source, EPOCHS).count("validation") == 6
    assert counts(source) == (AB, AB)
    assert recognise(source, ReadOptions()).warnings == []


def test_numbered_parts_are_one_split_but_years_are_not(tmp_path):
    source = images_in(tmp_path / "parts", "train.X1/a", "train.X2/b", "train.X2/a", "val.X/b")
    assert counts(source) == ({"a": 6, "b": 3}, {"b": 3})
    assert open_for_training(source, EPOCHS).count("train") == 9
    with pytest.raises(UsageError, match=r"train2014 and .*train2017 could each be"):
        counts(dataset(tmp_path / "years", "train2014", "train2017", "val"))
    with pytest.raises(UsageError, match=r"train_fold0 and .*train_fold1 could each be"):
        counts(dataset(tmp_path / "folds", "train_fold0", "train_fold1", "val"))
    assert all("one training set: train.X1, train.X2" in w for w in warnings_everywhere(source))


@pytest.mark.parametrize("top", ["", "images/"])
def test_a_class_named_train_and_classes_beside_other_files(tmp_path, top):
    write(tmp_path / "meta/notes.txt", b"")
    images_in(tmp_path, *(top + name for name in ("bus", "car", "train", "train/more")))
    assert counts(tmp_path, val_fraction=0.3)[0] == {"bus": 2, "car": 2, "train": 4}


@pytest.mark.parametrize(
    "classes", [("valid", "invalid"), ("freight_train", "steam_train"), ("dev", "test_tube", "cup")]
)
def test_classes_that_sound_like_splits_are_classes(tmp_path, classes):
    assert counts(images_in(tmp_path, *classes), val_fraction=0.3)[0] == dict.fromkeys(classes, 2)


def test_with_only_train_and_test_there_are_two_ways_on(tmp_path):
    source = images_in(tmp_path, "training/a", "training/b", "testing/b")
    with pytest.raises(UsageError, match=r"(?s)a test set.*--val-fraction.*--val-on-test"):
        counts(source)
    assert counts(source, val_fraction=0.3) == ({"a": 2, "b": 2}, {"a": 1, "b": 1})
    assert counts(source, val_on_test=True) == (AB, {"b": 3})


@pytest.mark.parametrize("name", ["val", "dev", "val.X"])
def test_a_fraction_is_refused_beside_a_validation_set(tmp_path, name):
    with pytest.raises(UsageError, match="a validation set of its own"):
        counts(dataset(tmp_path, "train", name), val_fraction=0.3)


def test_an_archive_for_each_split(tmp_path):
    dataset(tmp_path / "x", "train", "valid")
    shutil.make_archive(tmp_path / "d/train", "gztar", tmp_path / "x", "train")
    shutil.make_archive(tmp_path / "d/valid", "zip", tmp_path / "x/valid")
    write(tmp_path / "d/preview.jpg", JPEG)
    assert counts(tmp_path / "d") == (AB, AB)
    with pytest.raises(UsageError, match=r"train\.tar\.gz.* has no validation set"):
        counts(tmp_path / "d/train.tar.gz")


def test_the_archive_that_is_named_is_packed_as_its_folder_would_be(tmp_path):
    dataset(tmp_path, "train", "val")
    images_in(tmp_path / "x", "c", "d", "e")
    archive = shutil.make_archive(tmp_path / "scenes", "gztar", tmp_path / "x")
    packed = [
        prepare(str(source), str(tmp_path / name), ["full"], val_fraction=0.3)
        for name, source in (("one", archive), ("two", tmp_path / "x"))
    ]
    assert packed[0] == packed[1]
    assert (packed[0]["classes"], packed[0]["val_images"]) == (["c", "d", "e"], 3)
    with open_for_scoring(archive, ReadOptions(scoring=True)) as scored:
        assert (scored.classes, scored.count("validation")) == (["c", "d", "e"], 9)


def test_links_in_a_tar_and_a_tar_that_is_cut_short(tmp_path):
    with tarfile.open(
        fileobj=(packed := io.BytesIO(tar([("./val/a/1.jpg", JPEG)]))), mode="a"
    ) as t:
        for name, kind, target in (
            ("train/a/1.jpg", tarfile.LNKTYPE, "./val/a/1.jpg"),
            ("train/b/1.jpg", tarfile.SYMTYPE, "../../val/a/1.jpg"),
            ("train/c", tarfile.SYMTYPE, "/mnt/c"),
        ):
            link = tarfile.TarInfo(name)
            link.type, link.linkname = kind, target
            t.addfile(link)
    write(path := tmp_path / "d.tar", packed.getvalue())
    assert prepare(str(path), str(tmp_path / "pack"), ["full"])["train_images"] == 2
    assert "train/c" in recognise(str(path), ReadOptions()).warnings[0]
    write(path, packed.getvalue()[:1000])
    with pytest.raises(UsageError, match="cut short"):
        counts(path)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda root: images_in(root, "val/a/photos", "val/a/masks"), "val/a/masks"),
        (
            lambda root: (root / "val/c").symlink_to("/unmounted"),
            "nowhere, which are not read: val/c",
        ),
        (lambda root: write(root / "val/stray.jpg", JPEG), "val/stray.jpg"),
        (lambda root: write(root / "val/a/phone.HEIC", b""), "phone.HEIC"),
        (lambda root: (root / "val/empty").mkdir(), "are no class: empty"),
        (lambda root: dataset(root, "train_extra"), "are not read: train_extra"),
    ],
)
def test_a_doubt_is_named_in_packing_training_and_scoring(tmp_path, change, expected):
    source = dataset(tmp_path, "train", "val")
    change(tmp_path)
    assert [expected in text for text in warnings_everywhere(source)] == [True] * 3


def test_numbered_folders_get_a_warning_only_if_their_order_is_in_doubt(tmp_path):
    for names, doubtful in ((("1", "2", "10"), True), (("01", "02", "10"), False)):
        source = images_in(
            tmp_path / names[0], *(f"{s}/{n}" for s in ("train", "val") for n in names)
        )
        assert ["numeric order" in text for text in warnings_everywhere(source)[:2]] == [
            doubtful
        ] * 2


@pytest.mark.parametrize("link", ["val", "train/b"])
def test_a_refusal_names_the_dangling_link_behind_it(tmp_path, link):
    source = dataset(tmp_path, "train", "val")
    shutil.rmtree(tmp_path / link)
    (tmp_path / link).symlink_to("/unmounted")
    for read in (counts, lambda source: open_for_training(source, EPOCHS)):
        with pytest.raises(UsageError, match=rf"{link} is a link to nowhere|nowhere.*: {link}"):
            read(source)
