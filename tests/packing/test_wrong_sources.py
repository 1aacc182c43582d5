"""Sources that would give a pack that looks right and is not."""

import json
import zipfile

import pytest

from imagenet18.errors import UsageError
from imagenet18.formats.pack import resolution_of
from tests.support import layouts
from tests.support.layouts import JPEG, images_in
from training.packing.layout import ReadOptions
from training.packing.recognise import recognise
from training.tools.check import check
from training.tools.prepare import prepare


def classes(source, val_fraction=None):
    return {sample.key for sample in recognise(source, ReadOptions(val_fraction)).samples("train")}


def test_parquet_with_a_shard_missing(tmp_path):
    layouts.parquet(tmp_path)
    next(tmp_path.rglob("train-00001-*")).unlink()
    with pytest.raises(UsageError, match="only 1 of the 2"):
        classes(str(tmp_path))


def test_webdataset_with_a_shard_missing(tmp_path):
    layouts.webdataset(tmp_path)
    listed = [f"imagenet1k-train-000{n}.tar" for n in range(3)]
    (tmp_path / "_info.json").write_text(json.dumps({"splits": {"train": {"filenames": listed}}}))
    with pytest.raises(UsageError, match="train-0002"):
        classes(str(tmp_path))


@pytest.mark.parametrize("layout", [layouts.folders, layouts.parquet])
def test_two_datasets_are_neither_merged_nor_chosen_between(tmp_path, layout):
    layout(tmp_path / "cats")
    layout(tmp_path / "dogs")
    with pytest.raises(UsageError, match=r"more than one dataset.*cats.*dogs"):
        classes(str(tmp_path))


def test_a_class_may_be_called_train(tmp_path):
    assert classes(images_in(tmp_path, "bus", "car", "train"), 0.3) == {"bus", "car", "train"}


def test_a_zip_that_does_not_say_its_names_are_utf_8(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "pets.zip", "w") as archive:
        for folder in ("train/KKKKKK", "train/dog", "val/KKKKKK", "val/dog"):
            archive.writestr(f"{folder}/1.jpg", JPEG)
    path.write_bytes(path.read_bytes().replace(b"KKKKKK", "кот".encode()))
    assert classes(str(path)) == {"кот", "dog"}


def test_a_pack_that_has_lost_a_shard_is_made_again(tmp_path, capsys):
    arguments = str(layouts.folders(tmp_path / "source")), str(tmp_path / "pack"), ["full"]
    prepare(*arguments)
    sound = (shard := tmp_path / "pack/train-full-00000.shard").read_bytes()
    shard.unlink()
    prepare(*arguments)
    assert "train-full-00000.shard: missing" in capsys.readouterr().err
    assert shard.read_bytes() == sound


def test_check_reads_the_resized_folders_that_training_will(tmp_path):
    layouts.folders(tmp_path / "set")
    next(layouts.folders(tmp_path / "set-sz/160").rglob("*.JPEG")).write_bytes(b"torn")
    with pytest.raises(UsageError, match=r"1 damaged in .*set-sz/160"):
        check(str(tmp_path / "set"))


def test_only_a_folder_of_digits_is_a_resolution():
    assert [resolution_of(name) for name in ("-sz/160", "-v2", "")] == ["160", "full", "full"]
