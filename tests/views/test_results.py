"""What a user does with a finished run."""

import io
import json
import re
import shlex
import shutil
import time
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from rich.console import Console
from safetensors.torch import load_file
from torchvision import transforms

from imagenet18.formats.attempts import Attempt
from imagenet18.formats.event_types import Validated, read_events, select
from imagenet18.formats.record import RunRecord
from imagenet18.recipe.catalog import load_schedule
from imagenet18.text import clean
from imagenet18.views.history import unfinished_epoch, without_repeats
from imagenet18.views.live import Board
from tests.support.cli import Cli
from tests.support.datasets import TINY_SCHEDULE, make_dataset
from training.checkpoint.files import write_checkpoint
from training.models import build_model
from training.tools.models import export
from training.tools.score import evaluate

NAME = "<img src=x onerror=alert(1)> [bold]"


@pytest.fixture(scope="module")
def done(tmp_path_factory):
    cli = Cli(tmp_path_factory.mktemp("done"))
    data = make_dataset(cli.folder / "data")
    for split in ("train", "val"):
        (data / split / "red").rename(data / split / "<script>")
    (cli.folder / "s.yaml").write_text(TINY_SCHEDULE)
    cli.launched = cli(
        "launch", "--provider", "local", "--data", data, "--schedule", "s.yaml", "--name", NAME
    )
    cli.results = Path(cli.json("status")["dir"])
    return cli


@pytest.mark.slow
def test_everything_that_is_made_from_a_run(done):
    """One test, so that one run serves it whichever worker it falls to."""
    assert "\x1b" not in done.launched.stderr
    assert "  epoch 1 " in done("status", "--watch").stderr
    check_the_report(done)
    check_tensorboard(done)
    done("export", "-o", "last.safetensors", "--last")
    final = torch.load(done.results / "final.pt")["model"]
    assert torch.equal(load_file(done.folder / "last.safetensors")["fc.weight"], final["fc.weight"])
    assert (
        json.loads((done.folder / "last.safetensors.json").read_text())["classes"][0] == "<script>"
    )
    estimate = done.json("estimate", "--provider", "local", "--schedule", "s.yaml")
    assert "your own runs" in estimate["basis"]


def check_the_report(cli):
    shutil.copytree(cli.results, other := cli.results.with_name("other-1"))
    events = other / "events.jsonl"
    events.write_text(events.read_text().replace('"seed": 0', '"seed": 7'))
    (other / "run.json").write_text(
        (other / "run.json").read_text().replace(f"{NAME}-1", "other-1")
    )
    assert "name a .html file" in cli.error("report", "-o", "model.pth")
    assert "named with -o" in cli.error("export", "--output", "model.pth")
    cli("report", f"{NAME}-1", "other-1", "-o", "r.html")
    shutil.rmtree(other)
    page, tags, texts = HTMLParser(), [], []
    page.handle_starttag, page.handle_data = lambda *tag: tags.append(tag), texts.append
    page.feed((cli.folder / "r.html").read_text())
    assert not {name for name, _ in tags} & {"script", "img", "link"}
    assert sum(name == "polyline" for name, _ in tags) == 2 * 9
    differs = texts[texts.index("What differs") + 1 : texts.index("Results")]
    assert differs == [f"{NAME}-1", "other-1", "--seed", "0", "7"]
    assert texts.index("Best top-1") < texts.index("Best top-5") < texts.index("Last top-1")
    assert {"By epoch: top-1 (solid) and top-5 (dashed), %", "Validation loss"} <= {*texts}
    assert any("<script>" in text for text in texts)
    again = shlex.split(next(text for text in texts if text.startswith("imagenet18 launch")))
    assert cli.json("launch", "--dry-run", *again[2:])["run"] == f"{NAME}-1.2"
    tsv = (cli.folder / "r-other-1.tsv").read_text().splitlines()
    assert [line.split("\t")[0] for line in tsv] == ["epoch", "1", "2"]


def check_tensorboard(cli):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    loaded = EventAccumulator(str(cli.results / "tensorboard")).Reload()
    original = {
        "losses/xent",
        "sizes/lr",
        "sizes/image",
        "times/8gpu_images_per_sec",
        "net/recv_gbit",
    }
    assert original <= set(loaded.Tags()["scalars"])
    top1 = [event["top1"] for event in select(read_events(cli.results), Validated)]
    assert [(s.step, s.value) for s in loaded.Scalars("losses/test_1")] == [
        (36, pytest.approx(top1[0])),
        (72, pytest.approx(top1[1])),
    ]


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["resnet18", "resnet34", "resnet50", "resnet101"])
def test_stock_torchvision_loads_an_export_and_predicts_as_eval_does(tmp_path, colours, arch):
    torch.manual_seed(0)
    protocol = {"size": 32, "short_side": 36, "rect": False, "batch": 128}
    about = {"arch": arch, "blurpool": False, "classes": list("abcdefg"), "validation": protocol}
    model = build_model(arch, 7)
    for norm in (m for m in model.modules() if isinstance(m, torch.nn.BatchNorm2d)):
        norm.momentum = 1
    model(torch.randn(8, 3, 32, 32))  # so that its predictions differ from image to image
    write_checkpoint(
        about | {"model": dict(model.state_dict()), "position": {"epoch": 1}}, tmp_path, ["best.pt"]
    )
    how = export(str(tmp_path / "best.pt"), str(tmp_path / "m.pth"))["preprocessing"]

    stock = torchvision.models.get_model(arch, num_classes=7).eval()
    stock.load_state_dict(torch.load(tmp_path / "m.pth"), strict=True)
    steps = [transforms.Resize(how["resize_short_side"]), transforms.CenterCrop(how["centre_crop"])]
    prepare = transforms.Compose(
        [*steps, transforms.ToTensor(), transforms.Normalize(how["mean"], how["std"])]
    )
    for path in colours.glob("val/*/*"):
        folder = (
            tmp_path / "as-predicted" / "abcdefg"[stock(prepare(Image.open(path))[None]).argmax()]
        )
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, folder)
    assert (
        evaluate(str(tmp_path / "m.pth"), str(tmp_path / "as-predicted"), None, None, None)[
            "top1_hits"
        ]
        == 7
    )


@pytest.mark.parametrize("machines", [16, 64])
def test_the_board_fits_80_columns_and_shows_the_record(machines):
    attempt = Attempt(time.time() - 600, machines, hourly_usd=391.68, deadline=time.time() + 3000)
    record = RunRecord(
        NAME,
        "id",
        "aws",
        0,
        "running",
        machines,
        8,
        "",
        50,
        {},
        load_schedule("16").written,
        [],
        [attempt],
        "16",
    )
    board = Board(replace(record, node_states=["running"] * (machines - 1) + ["unreachable"]))
    pace = {
        "seconds": 0.2,
        "data_seconds": 0.01,
        "network_seconds": 0.1,
        "images_per_second": 135_308,
    }
    imagenet = {
        "full_imagenet": True,
        "train_images": 1_281_167,
        "target_top5": 93,
        "device": "V100",
    }
    for event in [
        {"kind": "start", "arch": "resnet50", "settings": {"epochs": None}, **imagenet},
        {"kind": "warning", "slow_node": 3},
        {"kind": "epoch", "epoch": 16, "top1": 50.0, "top5": 61.5},
        *(
            {"kind": "step", "epoch": 17, "step": n, "steps": 157, "loss": 7 - np.log(n), **pace}
            for n in range(1, 150)
        ),
    ]:
        board.add(event)
    screen = Console(file=io.StringIO(), width=80)
    screen.print(board)
    text = screen.file.getvalue()
    assert len(text.splitlines()) == 10 + (machines > 16)
    assert "…" not in text
    for expected in (
        NAME,
        "61.50%; the 2018 record had 78.2%",
        "network-bound",
        "1 slow (3)",
        "of at most $391.68",
    ):
        assert expected in text
    assert len(re.findall("[●▼?]", text)) == machines


@pytest.mark.parametrize(
    ("on_imagenet", "best", "listed"),
    [
        (False, "top-1 20.00%, top-5 99.00%", ["20.00%"]),
        (True, "top-5 99.00%, top-1 20.00%", ["99.00%", "20.00%"]),
    ],
)
def test_scores_say_whether_they_are_best_or_last(cli, on_imagenet, best, listed):
    scores = {"top1": 13.75, "top5": 98, "best_top1": 20, "best_top5": 99, "val_images": 80}
    step = {"epoch": 7, "step": 5, "steps": 5, "images_per_second": 9}
    record = replace(
        RunRecord.blank("seed-1", "local", time.time(), ""),
        state="succeeded",
        epochs=8,
        released=True,
        progress={"epoch": scores | {"full_imagenet": on_imagenet}, "step": step},
    )
    (folder := cli.home / "runs/seed-1").mkdir(parents=True)
    (folder / "run.json").write_bytes(record.encode())
    shown = cli("status").stdout
    assert f"Best      {best}, chosen by top-5" in shown
    assert re.search(r"Last .*top-1 13\.75%", shown)
    assert "8 of 8 epochs, at" in shown
    assert re.findall(r"\S+%", cli("ls").stdout) == listed


def test_a_log_cannot_drive_the_terminal():
    assert (
        clean("\x1b[31mred\x1b]0;title\x07\x1b[2J\ttab") == "red\ufffd]0;title\ufffd\ufffd[2J\ttab"
    )


def test_what_a_restart_does_again_is_told_once():
    def start(epoch, images):
        return {"kind": "start", "position": {"epoch": epoch, "images_seen": images}}

    def epoch(number, attempt):
        return {"kind": "epoch", "epoch": number, "attempt": attempt}

    story = without_repeats([start(0, 0), epoch(0, 1), epoch(1, 1), start(1, 36), epoch(1, 2)])
    assert select(story, Validated) == [epoch(0, 1), epoch(1, 2)]


def test_the_time_of_an_unfinished_epoch_is_counted_from_its_steps():
    def step(epoch, number):
        pace = {"seconds": 2, "data_seconds": 0.5, "network_seconds": 0.25}
        return {"kind": "step", "epoch": epoch, "step": number, **pace}

    story = [step(0, 5), {"kind": "epoch", "epoch": 0}, step(1, 5), step(1, 7)]
    assert [part["compute_seconds"] for part in unfinished_epoch(story)] == [6.25, 2.5]
