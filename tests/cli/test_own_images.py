"""From a flat folder and a table to predictions, through the command line."""

import csv
import io
import json
import re
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import timm
import torch
import torchvision
from PIL import Image

from imagenet18.cli.models import as_text
from imagenet18.errors import Error
from tests.rig.hub import MODEL, SMALL_MODEL
from tests.support.cli import ROOT
from tests.support.datasets import SMALL_ARCH
from tests.support.trainer import train_here
from training.tools.models import export
from training.tools.score import evaluate, predict


def documented_loader(folder, model, monkeypatch):
    """Runs the manual's lines on an export and photo.jpg, and returns the probabilities."""
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/results.md").read_text(), re.DOTALL)
    monkeypatch.chdir(folder)
    exec(next(code for code in blocks if model in code), variables := {})
    return torch.tensor(variables["logits"][0].tolist()).softmax(0)


@pytest.mark.slow
def test_a_flat_folder_is_fine_tuned_on_and_the_run_predicts(cli, colours, hub):
    (flat := cli.folder / "flat").mkdir()
    rows = ["file;colour"]
    for image in colours.glob("train/*/*"):
        shutil.copy(image, flat)
        rows.append(f"{image.name};{image.parent.name.replace('red', '=red')}")
    (cli.folder / "t.csv").write_text("\n".join(rows), "utf-16")
    (flat / "000.jpg").write_bytes(b"torn")
    data = ["--data", "flat", "--labels", "t.csv", "--val-fraction", 0.25, "--skip-bad"]
    options = ["--epochs", 4, "--lr", 0.003, "--batch-size", 8]
    status = cli.json("launch", "--provider", "local", *data, *options, "--", "--pretrained", MODEL)
    assert (status["state"], status["epochs"]) == ("succeeded", 4)
    assert json.loads(next(cli.home.glob("packs/*/manifest.json")).read_text())["skipped"] == [
        "000.jpg"
    ]

    done = cli("predict", status["run"], "flat", "--csv", "--top", 2, status=1)
    assert "Skipped flat/000.jpg: damaged" in done.stderr
    table = list(csv.DictReader(io.StringIO(done.stdout)))
    assert [row["path"] for row in table] == [f"flat/{n:03}.jpg" for n in range(1, 36)]
    assert {row["class"] for row in table} == {"'=red", "blue", "green"}
    assert all(float(row["probability"]) >= float(row["probability_2"]) for row in table)

    cli("report")
    page = (cli.folder / "report.html").read_text()
    assert "Top-1 in each class" in page
    assert f"--pretrained {MODEL}" in page


def test_weights_that_cannot_be_had_stop_a_launch_before_it_rents(cli, dry_cloud, hub):
    message = cli.error("launch", "--data", "demo", "--yes", "--", "--pretrained", "lab/other")
    assert "does not give lab/other" in message
    assert not dry_cloud.ec2.instances


def test_a_dry_run_checks_a_resume_file(cli, tiny):
    torch.save({"epoch": 3}, cli.folder / "w.pth")
    launch = ["launch", "--dry-run", "--provider", "local", "--schedule", tiny]
    assert "holds no model's weights" in cli.error(*launch, "--", "--resume", "w.pth")


@pytest.mark.slow
def test_a_resume_file_that_is_here_is_checked_and_sent(
    cli, hosts, colours, tiny, published_models
):
    theirs = published_models / SMALL_MODEL / "model.safetensors"
    launch = ["launch", *hosts.options(hosts.add().name), "--data", colours, "--schedule", tiny]
    assert "1,000 outputs, and the data has 3" in cli.error(*launch, "--", "--resume", theirs)
    state = torchvision.models.get_model(SMALL_ARCH, num_classes=3).state_dict()
    state["fc.bias"][1] = 1000
    torch.save(
        {"net": {f"module.{name}": t.half() for name, t in state.items()}}, cli.folder / "w.pth"
    )
    status = cli.json(*launch, "--", "--resume", "w.pth", "--evaluate")
    assert status["top1"] == pytest.approx(100 * 2 / 7)  # it calls everything green


def test_the_folder_of_a_trainer_that_ran_alone(cli, colours, tiny_resnet, monkeypatch):
    monkeypatch.chdir(colours.parent)
    out = cli.folder / "out"
    train_here(colours.name, "--schedule", tiny_resnet, "--logdir", out, "--epochs", 1)
    cli("report", "out")
    page = (cli.folder / "report.html").read_text()
    assert "succeeded" in page
    assert f"-m training {colours}" in page
    assert len((cli.folder / "report.tsv").read_text().splitlines()) == 2
    shown = cli("eval", "out", "--per-class").stdout
    hits = re.findall(r"(?m)^(blue|green|red) +(\d) +(\d) ", shown)
    assert [each[:2] for each in hits] == [("blue", "3"), ("green", "2"), ("red", "2")]
    assert f"({sum(int(each[2]) for each in hits)} of 7)" in shown

    next(shutil.copytree(colours, cli.folder / "torn").glob("val/red/*")).write_bytes(b"torn")
    with pytest.raises(Error, match="--skip-bad"):
        evaluate(str(out), str(cli.folder / "torn"))
    done = cli("eval", "out", "--data", "torn", "--skip-bad")
    assert "of 6)" in done.stdout
    assert "skipped val/red/" in done.stderr

    shutil.copy(next(colours.glob("val/red/*")), photo := cli.folder / "photo.jpg")
    export(str(cli.folder / "out"), str(cli.folder / "model.safetensors"))
    _, found = predict(str(cli.folder / "out"), [("photo", str(photo))], top=1)
    chances = documented_loader(cli.folder, "model.safetensors", monkeypatch)
    assert float(chances.max()) == pytest.approx(found["top"][0]["probability"], abs=1e-4)


@pytest.mark.slow
def test_predict_eval_and_onnx_runtime_agree(tmp_path, colours, monkeypatch):
    torch.manual_seed(0)
    torch.save(timm.create_model("test_vit", num_classes=3).state_dict(), tmp_path / "w.pth")
    model = {"source": str(tmp_path / "w.pth"), "arch": "timm:test_vit"}
    _, *found = predict(paths=[("val", str(colours / "val"))], top=1, **model)
    classes = sorted(path.name for path in (colours / "val").iterdir())
    hits = [
        classes[int(each["top"][0]["class"])] == Path(each["path"]).parent.name for each in found
    ]
    scores = evaluate(data=str(colours), **model)
    assert (scores["images"], scores["top1_hits"]) == (len(hits), sum(hits))
    assert sum(each["images"] for each in scores["confusions"]) == hits.count(False)

    export(output=str(tmp_path / "model.onnx"), **model)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert session.run(None, {"images": np.zeros((5, 3, 160, 160), "f")})[0].shape == (5, 3)
    for each in found:
        Image.open(colours / each["path"]).save(tmp_path / "photo.jpg", "PNG")
        chances = documented_loader(tmp_path, "model.onnx", monkeypatch)
        assert str(int(chances.argmax())) == each["top"][0]["class"]
        assert float(chances.max()) == pytest.approx(each["top"][0]["probability"], abs=1e-4)


@pytest.mark.parametrize("name", ["=1+1", "+x", "-2", "@SUM(A1)", " =x", "\tx"])
def test_a_formula_stays_text(name):
    assert as_text(name) == f"'{name}"
    assert as_text(f"a{name}") == f"a{name}"
