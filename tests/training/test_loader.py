import shutil
import threading
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import simplejpeg
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from imagenet18.errors import Error
from imagenet18.recipe.catalog import load_schedule
from imagenet18.recipe.parser import parse_schedule
from imagenet18.recipe.schedule import resolve
from imagenet18.recipe.settings import TrainConfig
from tests.support.cli import read_events
from tests.support.datasets import COLOURS, picture, shared
from tests.support.trainer import assert_identical, train_here, weights
from training.data import crops, pictures, tiles
from training.data.batches import train_specs
from training.data.datasets import open_for_training, open_parts
from training.data.loader import load
from training.data.sampler import keep_decoded
from training.devices import choose_device
from training.distributed.world import World
from training.tools.prepare import prepare

PHASES = "[{ep: 0, sz: 16, bs: 12, trndir: -sz/70}, {ep: 2, sz: 40, bs: 9}, {ep: [0, 3], lr: 0.01}]"
EPOCHS = resolve(parse_schedule(PHASES, "s"), 1)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("packed")
    for index in range(42):
        name, colour = list(COLOURS.items())[index % 3]
        folder = root / "folders" / ("train" if index < 36 else "val") / name
        folder.mkdir(parents=True, exist_ok=True)
        picture(colour, index, (80 + 5 * index, 90)).save(folder / f"{index:02}.png")
    prepare(str(root / "folders"), str(root / "pack"), ["70", "full"])
    return root


def all_batches(location, workers):
    orders = [
        o for e in EPOCHS for o in train_specs(e, 36, range(0, 36, e.batch), 0, TrainConfig())
    ]
    parts, size = open_for_training(str(location), EPOCHS).parts, 9 * 40 * 40 * 3
    return [
        (pixels.tobytes(), labels.tolist())
        for _, pixels, labels in load(parts, orders, workers, size // 4, size)
    ]


@given(st.integers(1, 90), st.integers(1, 90), st.data())
def test_the_tiles_under_a_box_decode_to_the_whole_images_pixels(width, height, data):
    left, top = data.draw(st.integers(0, width - 1)), data.draw(st.integers(0, height - 1))
    right, bottom = data.draw(st.integers(left + 1, width)), data.draw(st.integers(top + 1, height))
    noise = np.random.default_rng(width).integers(256, size=(height, width, 3), dtype=np.uint8)
    record = memoryview(tiles.encode(Image.fromarray(noise)))
    whole = simplejpeg.decode_jpeg(tiles.jpeg_of(record, width, height))
    part, x, y = tiles.decode(
        record, width, height, [left, top, right, bottom], np.empty(9999, np.uint8)
    )
    assert (part[top - y : bottom - y, left - x : right - x] == whole[top:bottom, left:right]).all()


def test_a_batch_does_not_depend_on_the_workers(root):
    assert (
        all_batches(root / "pack", 0)
        == all_batches(root / "pack", 1)
        == all_batches(root / "pack", 3)
    )


@pytest.mark.slow
def test_a_run_from_a_pack_learns_as_one_from_folders_and_the_cache_changes_nothing(root, tmp_path):
    def run(name, data, *flags):
        train_here(
            root / data,
            "--phases",
            PHASES,
            "--arch",
            "resnet18",
            "--init-bn0",
            "--logdir",
            tmp_path / name,
            *flags,
        )
        return read_events(tmp_path / name, "epoch")[-1]

    loose, cached, uncached = (
        run("a", "folders"),
        run("b", "pack"),
        run("c", "pack", "--cache", "off"),
    )
    assert cached["top1"] == uncached["top1"] == loose["top1"] == 100
    notes = [event["message"] for event in read_events(tmp_path / "b", "note")]
    assert ["stay decoded" in note for note in notes] == [True, False]
    assert_identical(weights(tmp_path / "b/final.pt"), weights(tmp_path / "c/final.pt"))


def test_images_packed_as_bare_pixels_are_not_cached(root, tmp_path):
    prepare(str(root / "folders"), str(tmp_path / "pack"), ["20", "full"])
    epochs = resolve(parse_schedule(PHASES.replace("-sz/70", "-sz/20"), "s"), 1)
    dataset = open_for_training(str(tmp_path / "pack"), epochs)
    notes = keep_decoded(dataset, epochs, "on", World(choose_device("cpu", 0)))
    # 36 images, 90 px high and from 80 to 255 px wide, at three bytes a pixel and one for a flag.
    assert notes == ["The images of train-full stay decoded in memory: 1.6 MB of pixels"]


def test_a_later_phases_images_may_still_be_on_their_way(root, tmp_path):
    late = shutil.copytree(root / "pack", tmp_path / "pack") / "train-full-00000.shard"
    late.rename(tmp_path / "held")
    with pytest.raises(Error, match="is missing"):
        all_batches(tmp_path / "pack", 0)
    (tmp_path / "pack/.arriving-x").touch()
    threading.Timer(0.5, (tmp_path / "held").rename, [late]).start()
    assert all_batches(tmp_path / "pack", 1) == all_batches(root / "pack", 0)


def test_too_little_shared_memory_is_found_before_the_first_batch():
    with (
        patch("os.posix_fallocate", side_effect=OSError(28, "full")),
        pytest.raises(Error, match="shm-size"),
    ):
        next(load({}, [], 1, 1, 1))


@pytest.mark.parametrize(
    ("variant", "size", "min_scale", "enlarged"),
    [("-sz/160", 128, 0.08, 1), ("-sz/352", 224, 0.087, 1), ("", 288, 0.5, 1), ("", 64, 0.5, 3)],
)
def test_speed_costs_no_quality(tmp_path, variant, size, min_scale, enlarged):
    photos = sorted(shared("data/imagenet-200/validation").glob("*/*"))[:: 5 * enlarged]
    for index, photo in enumerate(photos):
        for split in ("train", "val")[: 1 + (index < 2)]:
            (folder := tmp_path / "d" / split / str(index % 2)).mkdir(parents=True, exist_ok=True)
            with Image.open(photo) as image:
                image.convert("RGB").resize([side * enlarged for side in image.size]).save(
                    folder / f"{index}.bmp"
                )
    prepare(str(tmp_path / "d"), str(tmp_path / "pack"), [variant[4:] or "full"])
    images = open_parts(str(tmp_path / "pack"), {("train", variant)}).parts["train", variant]
    indices = np.arange(len(photos))
    chosen = crops.training_crops(
        images.sizes(indices), crops.draws(0, 0, indices), min_scale, flip=True
    )
    ours, pillows = np.empty((2, len(photos), size, size, 3), np.uint8)
    images.render(indices, chosen, ours)
    pictures.paint(map(images.picture, indices), chosen, pillows)
    psnr = 10 * np.log10(
        255**2 / np.square(ours - pillows.astype(float)).mean(axis=(1, 2, 3)).clip(1e-9)
    )
    assert np.median(psnr) >= 38
    assert psnr.min() >= 28

    images.render(indices, replace(chosen, smooth=True), ours)
    assert edge_energy(ours) / edge_energy(pillows) == pytest.approx(1, abs=0.03)


def edge_energy(pixels):
    return sum(np.square(np.diff(pixels.astype(float), axis=axis)).mean() for axis in (1, 2))


def test_only_the_last_phase_is_smoothed():
    def smooth(epoch):
        return (
            next(train_specs(epoch, 1, range(1), 0, TrainConfig()))
            .crops(np.full((2, 2), 300))
            .smooth
        )

    epochs = resolve(load_schedule("1"), 8)
    assert {epoch.data.size for epoch in epochs if smooth(epoch)} == {288}


def test_bench_loader_reports_each_phase_in_both_modes(cli, root):
    (cli.folder / "s.yaml").write_text(PHASES)
    phases = cli.json(
        "bench", "loader", "--data", root / "pack", "--schedule", "s.yaml", "--seconds", 0.05
    )["phases"]
    assert [(p["size"], p["mode"]) for p in phases] == [
        (s, m) for s in (16, 40) for m in ("jpeg", "decoded")
    ]
