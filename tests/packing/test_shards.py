"""Parquet and WebDataset, beyond ImageNet's."""

import json

import pyarrow
import pytest
from pyarrow.parquet import write_table

from imagenet18.errors import UsageError
from tests.support.layouts import JPEG, counts, images_in, tar, write
from training.packing.layout import ReadOptions
from training.packing.recognise import recognise
from training.tools.prepare import prepare
from training.tools.score import open_for_scoring


def parquet(path, image="image", **columns):
    """Each column is a list of labels, or that and the names of its classes."""
    labels = {k: v[0] if isinstance(v, tuple) else v for k, v in columns.items()}
    rows = len(next(iter(labels.values())))
    table = pyarrow.table({image: [{"bytes": JPEG, "path": "x.jpg"}] * rows, **labels})
    features = {k: {"names": v[1]} for k, v in columns.items() if isinstance(v, tuple)}
    about = {"huggingface": json.dumps({"info": {"features": features}})}
    path.parent.mkdir(exist_ok=True)
    write_table(table.replace_schema_metadata(about), path)


def shard(path, *names):
    write(path, tar([(name, JPEG if name[-1] == "g" else name[0].encode()) for name in names]))


@pytest.mark.parametrize(
    "columns",
    [
        {"breed": ([1, 0, 1], ["b", "a"]), "id": [7, 8, 9]},
        {"image": "photo", "species": ["a", "b", "a"]},
        {"image": "img", "category": ["a", "b", "a"], "width": [9, 9, 9]},
    ],
)
def test_parquet_with_other_columns(tmp_path, columns):
    for split in ("train-00000-of-00001-9f2c", "dev-00000-of-00001-77aa"):
        parquet(tmp_path / f"{split}.parquet", **columns)
    assert counts(tmp_path) == ({"a": 2, "b": 1},) * 2


def test_two_columns_of_classes_need_a_choice(tmp_path):
    for split in ("train", "valid"):
        parquet(tmp_path / f"{split}/0.parquet", fine=([0, 1], ["a", "b"]), coarse=([0, 0], ["x"]))
    with pytest.raises(UsageError, match=r"(?s)coarse, fine.*--label-column"):
        counts(tmp_path)
    assert counts(tmp_path, label_column="fine")[1] == {"a": 1, "b": 1}


def test_each_split_names_its_own_classes(tmp_path):
    parquet(tmp_path / "d/train.parquet", label=([0, 1, 2], ["cat", "bee", "ant"]))
    parquet(tmp_path / "d/validation.parquet", label=([0, 1, 1], ["ant", "cat"]))
    assert counts(tmp_path / "d")[1] == {"ant": 1, "cat": 2}
    packed = prepare(str(tmp_path / "d"), str(tmp_path / "pack"), ["full"])
    assert packed["classes"] == ["cat", "bee", "ant"]
    with open_for_scoring(str(tmp_path / "d"), ReadOptions(scoring=True)) as scored:
        assert scored.classes == ["cat", "ant"]
    parquet(tmp_path / "d/validation.parquet", label=["ant", "cat", "cat"])
    assert prepare(str(tmp_path / "d"), str(tmp_path / "named"), ["full"])["val_images"] == 3
    parquet(tmp_path / "d/validation.parquet", label=([0], ["dog"]))
    with pytest.raises(UsageError, match="lacks: dog"):
        prepare(str(tmp_path / "d"), str(tmp_path / "other"), ["full"])


def test_shards_of_train_and_test_have_two_ways_on(tmp_path):
    parquet(tmp_path / "train-0.parquet", label=[0] * 30 + [1] * 2 + [2])
    parquet(tmp_path / "test-0.parquet", label=[1])
    with pytest.raises(UsageError, match="--val-on-test"):
        counts(tmp_path)
    assert counts(tmp_path, val_fraction=0.1) == ({"0": 27, "1": 1, "2": 1}, {"0": 3, "1": 1})
    assert counts(tmp_path, val_on_test=True)[1] == {"1": 1}


def test_a_named_shard_brings_only_its_own_set(tmp_path):
    for name, label in (
        ("cats_train_0", 0),
        ("cats_train_1", 1),
        ("cats_val_0", 1),
        ("dogs_train_0", 2),
        ("cats_train_old", 2),
    ):
        parquet(tmp_path / f"{name}.parquet", label=[label])
    parquet(tmp_path / "birds.parquet", label=[3, 3, 4])
    assert counts(tmp_path / "cats_val_0.parquet") == ({"0": 1, "1": 1}, {"1": 1})
    assert counts(tmp_path / "birds.parquet", val_fraction=0.5) == ({"3": 1, "4": 1}, {"3": 1})


@pytest.mark.parametrize(
    "fields",
    [
        ("jpg", "cls"),
        ("cls", "jpg", "seg.png", "left.depth.png"),
        ("input.jpg", "output.cls"),
        ("1.jpg", "1.cls"),
    ],
)
def test_a_webdataset_key_ends_at_its_first_dot(tmp_path, fields):
    for split in ("train-000", "valid-000"):
        shard(tmp_path / f"{split}.tar", *(f"{k}/v1.0/x.{field}" for k in "01" for field in fields))
    assert counts(tmp_path) == ({"0": 1, "1": 1},) * 2


def test_a_record_with_two_images_and_one_label_is_refused(tmp_path):
    shard(tmp_path / "train-0.tar", "0.left.jpg", "0.right.jpg", "0.cls")
    with pytest.raises(UsageError, match=r"cls, left\.jpg, right\.jpg"):
        counts(tmp_path, val_fraction=0.5)


@pytest.mark.parametrize("stray", ["train_val", "trainval", "train_small-00", "dev-00", "extra"])
def test_a_shard_of_another_set_is_named_and_left_out(tmp_path, stray):
    for name in ("train-00", "train-01", "validation-00", stray):
        parquet(tmp_path / f"{name}.parquet", label=[0.0, 1.0])
    assert counts(tmp_path) == ({"0": 2, "1": 2}, {"0": 1, "1": 1})
    (warning,) = recognise(str(tmp_path), ReadOptions()).warnings
    assert warning.endswith(f"not read: {stray}.parquet")


def test_shards_of_two_years_are_rivals(tmp_path):
    for name in ("train2014-0", "val2014-0"):
        shard(tmp_path / f"{name}.tar", "0.jpg", "0.cls")
    assert counts(tmp_path) == ({"0": 1},) * 2
    shard(tmp_path / "train2017-0.tar", "0.jpg", "0.cls")
    with pytest.raises(UsageError, match=r"train2014-0\.tar, .*train2017-0\.tar"):
        counts(tmp_path)


def test_what_shards_join_or_leave_out_is_named(tmp_path, capsys):
    parquet(tmp_path / "p/all.parquet", label=[0, 0], split=["train", "test"])
    assert "split" in recognise(str(tmp_path / "p"), ReadOptions(0.5)).warnings[0]
    for name in ("cats_train", "cars_train", "val"):
        shard(tmp_path / f"w/{name}.tar", "0.jpg", "0.cls", "1.heic", "1.cls")
    joined, unread = recognise(images_in(tmp_path / "w", "dogs"), ReadOptions()).warnings
    assert (joined[-22:], unread[-4:]) == ("cars_train, cats_train", "dogs")
    assert counts(tmp_path / "w")[0] == {"0": 2}
    assert "has no image, only: cls, heic" in capsys.readouterr().err


@pytest.mark.parametrize("folder", ["{}_data", "split={}"])
def test_parquet_in_folders_that_are_named_for_splits(tmp_path, folder):
    parquet(tmp_path / folder.format("train") / "part-0.parquet", label=[0, 1, 1])
    parquet(tmp_path / folder.format("val") / "part-0.parquet", label=[1])
    assert counts(tmp_path) == ({"0": 1, "1": 2}, {"1": 1})
    assert counts(tmp_path, scoring=True) == ({}, {"1": 1})


@pytest.mark.parametrize("labels", [[0, None, 1, -1, 1], ["0", "", "1", " ", "1"]])
def test_rows_without_a_label_are_refused_unless_skipped(tmp_path, capsys, labels):
    parquet(tmp_path / "train.parquet", label=labels)
    parquet(tmp_path / "validate.parquet", label=labels[:1])
    with pytest.raises(UsageError, match=r"(?s)train\.parquet has no label.*--skip-bad"):
        counts(tmp_path)
    assert counts(tmp_path, skip_bad=True) == ({"0": 1, "1": 2}, {"0": 1})
    assert "Skipped rows of train.parquet that have no label" in capsys.readouterr().err


@pytest.mark.parametrize("folder", ["{}_data", "split={}"])
def test_webdataset_in_folders_that_are_named_for_splits(tmp_path, folder):
    shard(tmp_path / folder.format("train") / "00000.tar", "0.jpg", "0.cls", "1.jpg", "1.cls")
    shard(tmp_path / folder.format("val") / "00000.tar", "1.jpg", "1.cls")
    assert counts(tmp_path) == ({"0": 1, "1": 1}, {"1": 1})
    assert counts(tmp_path, scoring=True) == ({}, {"1": 1})


def test_a_column_of_lists_is_never_passed_over_in_silence(tmp_path):
    parquet(tmp_path / "train.parquet", labels=[[0], [1]], source=["a", "b"])
    with pytest.raises(UsageError, match="the column labels holds several values"):
        counts(tmp_path, val_fraction=0.5)
    assert counts(tmp_path, val_fraction=0.5, label_column="source")[0] == {"a": 1, "b": 1}
    parquet(tmp_path / "train.parquet", tags=[[0], [1]], source=["a", "b"])
    (warning,) = recognise(str(tmp_path), ReadOptions(0.5)).warnings
    assert "the column source" in warning
    assert warning.endswith("tags")


@pytest.mark.parametrize(
    ("about", "classes"),
    [
        ({"one": {"label": 2}, "two": {"label": 0}}, {"2": 1, "0": 1}),
        ({"one": {"shapes": []}, "two": {"shapes": []}}, {"one": 1, "two": 1}),
    ],
)
def test_a_label_in_json_counts_before_the_keys_folder(tmp_path, about, classes):
    members = [
        (f"{folder}/x.{field}", content)
        for folder, each in about.items()
        for field, content in (("jpg", JPEG), ("json", json.dumps(each).encode()))
    ]
    for split in ("train", "val"):
        write(tmp_path / f"{split}.tar", tar(members))
    assert counts(tmp_path) == (classes, classes)
