import shutil
import signal
from unittest.mock import patch

import numpy as np
import pytest
from PIL import Image

from imagenet18.documents import decode_text
from imagenet18.errors import UsageError
from tests.support import layouts
from tests.support.cli import wait_for
from tests.support.datasets import make_dataset, picture
from training.data import crops
from training.data.datasets import open_parts
from training.packing.tables import read_solution
from training.tools.prepare import prepare

PARTS = {("train", "-sz/70"), ("train", ""), ("validation", "")}


def pack(source, destination, **options):
    return prepare(str(source), str(destination), ["70", "full"], **options)


def contents(path):
    dataset, found = open_parts(str(path), PARTS), {}
    for part, images in dataset.parts.items():
        indices, pixels = (
            np.arange(len(images.labels)),
            np.empty((len(images.labels), 32, 32, 3), np.uint8),
        )
        images.render(indices, crops.centre_crops(images.sizes(indices), 36, 32, 32), pixels)
        found[part] = images.labels.tolist(), pixels.tobytes()
    return dataset.classes, found


def listing(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    root = tmp_path_factory.mktemp("reference")
    pack(layouts.folders(root / "folders"), root / "pack")
    return root


@pytest.mark.parametrize("layout", layouts.LAYOUTS)
def test_every_layout_gives_the_same_pack_and_is_left_as_it_was(tmp_path, reference, layout):
    source = layout(tmp_path / "download")
    before = listing(tmp_path / "download")
    found = pack(source, tmp_path / "pack", shard_images=5)
    assert (found["classes"], found["train_images"], found["val_images"]) == (
        [*layouts.CLASSES],
        12,
        6,
    )
    assert contents(tmp_path / "pack") == contents(reference / "pack")
    assert listing(tmp_path / "download") == before
    assert not list((tmp_path / "pack").glob(".*"))


def test_validation_from_a_pack_is_that_from_folders_to_the_bit(reference):
    packed, loose = (contents(reference / name)[1] for name in ("pack", "folders"))
    assert packed["validation", ""] == loose["validation", ""]
    assert packed["train", ""][0] == loose["train", ""][0] == [0] * 4 + [1] * 4 + [2] * 4


def test_from_s3_to_s3(cli, dry_cloud, reference):
    bucket = f"imagenet18-{dry_cloud.account}"
    dry_cloud.moto("s3").create_bucket(Bucket=bucket)
    for file in layouts.official(cli.folder / "download").iterdir():
        dry_cloud.moto("s3").upload_file(file, bucket, f"tars/{file.name}")
    made = cli.json("data", "prepare", f"s3://{bucket}/tars", f"s3://{bucket}/pack")
    assert (made["classes"], made["resolutions"]) == ([*layouts.CLASSES], ["160", "352", "full"])
    assert cli.json("data", "check", f"s3://{bucket}/pack") == made


@pytest.mark.parametrize(
    "saved",
    [
        layouts.SOLUTION.replace(",", ";").replace("\n", "\r\n").encode("utf-8-sig"),
        ("sep=\t\nLabels\n\n" + layouts.SOLUTION.replace(",", "\t") + "\t\n").encode("utf-16"),
        "".join(f'"{c} 1 2 3 4","{n}.JPEG"\r' for n, c, _ in layouts.VAL).encode(),
    ],
)
def test_labels_that_a_spreadsheet_has_saved(saved):
    expected = {f"{name}.JPEG": wnid for name, wnid, _ in layouts.VAL}
    assert read_solution(decode_text(saved), list(expected), "csv") == expected
    with pytest.raises(UsageError, match=r"no label for: other\.JPEG"):
        read_solution(decode_text(saved), [*expected, "other.JPEG"], "csv")


def cut(path, at):
    path.write_bytes(path.read_bytes()[:at])


@pytest.mark.parametrize(
    ("layout", "damage", "expected"),
    [
        (layouts.kaggle, lambda root: (root / "LOC_val_solution.csv").unlink(), "no labels"),
        (layouts.official, lambda root: next(root.glob("*devkit*")).unlink(), "without the devkit"),
        (
            layouts.official,
            lambda root: cut(root / "ILSVRC2012_img_train.tar", 30_000),
            "cut short",
        ),
        (
            layouts.webdataset,
            lambda root: cut(root / "imagenet1k-train-0000.tar", 1024),
            "cut short",
        ),
        (layouts.parquet, lambda root: cut(next(root.glob("data/train*")), 999), "cut short"),
        (layouts.folders, lambda root: shutil.rmtree(root / "Train/n01751748"), "lacks: n01751748"),
        (layouts.folders, lambda root: shutil.rmtree(root / "VALIDATION"), "--val-fraction"),
    ],
)
def test_a_faulty_download_is_named_and_leaves_no_pack(tmp_path, layout, damage, expected):
    damage(layout(tmp_path / "download"))
    with pytest.raises(UsageError, match=expected):
        pack(tmp_path / "download", tmp_path / "pack")
    assert not (tmp_path / "pack/manifest.json").exists()


def test_a_fraction_of_each_class_is_held_out(tmp_path):
    found = pack(make_dataset(tmp_path / "d") / "train", tmp_path / "pack", val_fraction=0.25)
    assert (found["train_images"], found["val_images"]) == (27, 9)


def test_damaged_files_are_all_named_and_stop_it_unless_skipped(cli):
    root = make_dataset(cli.folder / "d")
    cut(root / "train/red/002.jpg", -200)
    (root / "val/blue/empty.JPEG").touch()
    shutil.copy(root / "train/red/005.jpg", root / "train/red/画像 é.JPG")
    for command in (["check", root], ["prepare", root, "pack"]):
        message = cli.error("data", *command)
        assert "train/red/002.jpg" in message
        assert "val/blue/empty.JPEG" in message
    assert "unfinished" in cli.error("data", "check", "pack")
    found = cli.json("data", "prepare", root, "pack", "--skip-bad")
    assert (found["skipped"], found["train_images"]) == (
        ["val/blue/empty.JPEG", "train/red/002.jpg"],
        36,
    )

    cli("data", "check", "pack", "--sheet", "sheet.png")
    assert Image.open(cli.folder / "sheet.png").getpixel((64, 64))[2] > 150  # class 0 is blue
    shard = cli.folder / "pack/train-full-00000.shard"
    shard.write_bytes(shard.read_bytes()[::-1])
    assert "train-full-00000.shard: wrong checksum" in cli.error("data", "check", "pack")


def test_a_killed_job_continues_to_the_same_pack(cli):
    root = make_dataset(cli.folder / "d", train=900)
    arguments = ["data", "prepare", root, "--shard-images", 10]
    killed = cli.spawn(*arguments, "cut")
    wait_for(lambda: list(cli.folder.glob("cut/.receipt-train-00002")), pause=0.002)
    killed.send_signal(signal.SIGKILL)
    killed.wait()
    wait_for(lambda: not cli.processes(), 5)
    assert not (cli.folder / "cut/manifest.json").exists()
    first = (cli.folder / "cut/train-full-00000.shard").stat().st_ino

    assert "% on" in cli(*arguments, "cut").stderr
    cli(*arguments, "whole")
    assert (cli.folder / "cut/train-full-00000.shard").stat().st_ino == first
    assert (cli.folder / "cut/manifest.json").read_text() == (
        cli.folder / "whole/manifest.json"
    ).read_text()


def test_nothing_is_overwritten_and_room_is_checked_first(tmp_path, reference, colours):
    (tmp_path / "mine.txt").write_text("precious")
    with pytest.raises(UsageError, match="holds other files"):
        pack(colours, tmp_path)
    with pytest.raises(UsageError, match="a pack of other data"):
        pack(colours, reference / "pack")
    full = shutil.disk_usage(tmp_path)._replace(free=1000)
    with (
        patch("shutil.disk_usage", return_value=full),
        pytest.raises(UsageError, match="--max-side"),
    ):
        pack(colours, tmp_path / "pack")


@pytest.mark.parametrize(
    ("options", "size"),
    [({}, [200, 100]), ({"apply_exif": True}, [100, 200]), ({"max_side": 50}, [50, 25])],
)
def test_exif_turns_an_image_only_when_asked(tmp_path, options, size):
    exif = Image.Exif()
    exif[0x0112] = 6
    root = make_dataset(tmp_path / "d")
    for split in ("train", "val"):
        picture((99, 99, 99), 0, (200, 100)).save(
            root / split / "blue/000.jpg", exif=exif, progressive=True
        )
    pack(root, tmp_path / "pack", **options)
    parts = open_parts(str(tmp_path / "pack"), PARTS).parts
    assert [
        parts[split, ""].sizes(np.array([0]))[0].tolist() for split in ("train", "validation")
    ] == [size] * 2
