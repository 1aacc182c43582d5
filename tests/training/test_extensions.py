"""A run that misses its target goes back to before the final decay, and decays again."""

import shutil

import pytest
import torch

from imagenet18.errors import UsageError
from imagenet18.formats import event_types
from imagenet18.views.history import dawnbench_tsv, epoch_ends, without_repeats
from tests.support.cli import read_events
from tests.support.datasets import SMALL_ARCH, picture
from tests.support.trainer import assert_identical, train_here, weights

# Flat until the decay, so a longer schedule begins just as this one does.
PHASES = "[{ep: 0, sz: 8, bs: 18}, {ep: 0, lr: 0.01}, {ep: [3, 4], lr: [0.01, 0.0]}]"
FLAGS = ["--phases", PHASES, "--arch", SMALL_ARCH, "--val-every", 0, "--ema", 0.5]
MISS = [*FLAGS, "--target-top5", 93, "--extensions", 2]


@pytest.fixture(scope="module")
def alike(tmp_path_factory):
    """Twelve classes that share their validation image, so top-5 is always 5 of 12."""
    root = tmp_path_factory.mktemp("alike")
    for label in range(12):
        seeds = {"val/{}/a.png": 99} | {f"train/{{}}/{n}.png": 3 * label + n for n in range(3)}
        for name, seed in seeds.items():
            (path := root / name.format(label)).parent.mkdir(parents=True, exist_ok=True)
            picture((99, 99, 99), seed).save(path)
    return root


@pytest.fixture(scope="module")
def missed(alike, tmp_path_factory):
    folder = tmp_path_factory.mktemp("missed")
    assert train_here(alike, *MISS, "--logdir", folder) == "completed"
    return folder


def test_a_miss_ends_with_the_weights_of_a_run_that_was_planned_so_long(alike, missed, tmp_path):
    train_here(alike, *FLAGS, "--epochs", 6, "--logdir", tmp_path)
    assert_identical(weights(tmp_path / "final.pt"), weights(missed / "final.pt"))
    assert not (tmp_path / "before-decay.pt").exists()
    starts = read_events(missed, "start")
    assert [(e["epochs"], e["position"]["epoch"]) for e in starts] == [(4, 0), (5, 3), (6, 4)]
    assert [event["epoch"] for event in read_events(missed, "epoch")] == [3, 4, 5]
    assert len(read_events(missed, "end")) == 1


@pytest.mark.parametrize("poll", [7, 10, 13])
def test_a_stop_before_or_within_an_extension_resumes_exactly(alike, missed, tmp_path, poll):
    assert train_here(alike, *MISS, "--logdir", tmp_path, stop_at_poll=poll) == "stopped"
    assert torch.load(tmp_path / "last.pt")["extensions"] == (poll > 9)
    train_here(alike, *MISS, "--logdir", tmp_path, "--auto-resume")
    assert "nan" not in (tmp_path / "event.log").read_text()
    assert_identical(weights(missed / "final.pt"), weights(tmp_path / "final.pt"))


@pytest.mark.parametrize(
    "flags", [["--target-top5", 40], ["--no-early-stop"], ["--extensions", 0]], ids=str
)
def test_there_is_no_extension_on_target_or_if_it_is_turned_off(alike, tmp_path, flags):
    train_here(alike, *MISS, *flags, "--logdir", tmp_path)
    assert [event["epochs"] for event in read_events(tmp_path, "start")] == [4]


@pytest.mark.parametrize("foreign", [False, True])
def test_without_its_checkpoint_it_goes_on_from_the_last_weights(alike, missed, tmp_path, foreign):
    flags = ["--seed", 1, "--logdir", tmp_path]
    train_here(alike, *FLAGS, *flags)
    if foreign:
        shutil.copy(missed / "before-decay.pt", tmp_path)
    train_here(alike, *MISS, "--extensions", 1, *flags, "--auto-resume")
    assert any("keeps its last weights" in e["message"] for e in read_events(tmp_path, "warning"))
    assert [event["epoch"] for event in read_events(tmp_path, "epoch")] == [3, 4]


def test_the_history_keeps_every_epoch_that_was_trained_and_numbers_them_in_order(missed):
    history = without_repeats(event_types.read_events(missed))
    assert [event["epoch"] for event in epoch_ends(history)] == list(range(8))
    assert [row.split()[0] for row in dawnbench_tsv(history).splitlines()[1:]] == ["4", "6", "8"]


def test_extra_epochs_follow_the_extensions_whenever_they_are_asked_for(alike, missed, tmp_path):
    first, later = tmp_path / "first", shutil.copytree(missed, tmp_path / "later")
    train_here(alike, *MISS, "--extra-epochs", 1, "--logdir", first)
    train_here(alike, *MISS, "--extra-epochs", 1, "--logdir", later, "--auto-resume")
    assert [event["epoch"] for event in read_events(first, "epoch")] == [3, 4, 5, 6]
    assert_identical(weights(first / "final.pt"), weights(later / "final.pt"))


def test_the_plan_says_when_an_extension_cannot_happen_or_cannot_be_paid_for(cli):
    def notes(*arguments):
        fleet = ["--schedule", "sprint", "--machines", 1, "--instance-type", "p5.48xlarge"]
        return " ".join(cli.json("launch", "--dry-run", *fleet, *arguments)["notes"])

    assert "--extensions does nothing" in notes("--epochs", 1, "--", "--extensions", 1)
    usual = notes("--", "--extensions", 2, "--extra-epochs", 3)
    assert ("adds up to 19 epochs" in usual, "does nothing" in usual) == (True, False)
    assert "or misses its target" in notes("--max-cost", 13)
    assert "or misses its target" not in notes("--max-cost", 13, "--", "--extensions", 0)


def test_sprints_extensions_are_priced_and_fit_in_the_default_limit(cli):
    fleet = ["--schedule", "sprint", "--machines", 1, "--instance-type", "p5.48xlarge"]
    found = cli.json("estimate", *fleet)
    seconds = {epoch["epoch"]: epoch["seconds"] for epoch in found["epochs"]}
    added = found["with_extensions"]["seconds"] - found["whole_schedule"]["seconds"]
    assert added > 2 * (seconds[18] + seconds[19] + seconds[20])
    assert cli.json("estimate", *fleet, "--", "--extensions", 0)["with_extensions"] is None
    assert cli.json("estimate", *fleet, "--epochs", 1)["with_extensions"] is None
    # The trainer holds a trial to no target, so nothing is set aside for a miss.
    assert cli.json("estimate", *fleet, "--", "--short-epoch")["with_extensions"] is None
    many = ["--", "--extensions", 20]
    longest = cli.json("estimate", *fleet, *many)["with_extensions"]["seconds"]
    assert cli.json("launch", "--dry-run", *fleet, *many)["limit"]["seconds"] > longest


def test_a_schedule_with_no_decay_of_its_own_is_refused(alike):
    phases = "[{ep: 0, sz: 8, bs: 18}, {ep: [0, 4], lr: [0.01, 0.0]}]"
    with pytest.raises(UsageError, match="a phase of its own"):
        train_here(alike, "--phases", phases, "--extensions", 1)


@pytest.mark.slow
def test_two_nodes_go_on_by_themselves_and_the_plan_and_status_say_so(cli, alike):
    done = cli("launch", "--provider", "local", "--machines", 2, "--data", alike, "--", *MISS)
    printed = " ".join((done.stdout + done.stderr).split())
    assert "goes back to epoch 3 and decays again. That adds up to 4 epochs" in printed
    assert "decays again in a schedule of 5 epochs" in printed
    status = cli.json("status")
    assert (status["epochs"], status["epoch"], status["missed_target"]) == (6, 5, True)
    assert "7 epochs of" in cli("resume", "--extra-epochs", 1).stderr
    status = cli.json("status")
    assert (status["epochs"], status["epoch"]) == (7, 6)
    assert "in extension 2" in cli("status").stdout
    cli("report", "-o", "report.html")
    assert "in 2 extensions" in (cli.folder / "report.html").read_text()
