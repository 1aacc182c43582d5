import pytest

from tests.support.cli import read_events
from tests.support.datasets import picture

PHASES = "[{ep: 0, sz: 8, bs: 18}, {ep: 1, sz: 16, bs: 18}, {ep: [0, 2], lr: [0.0002, 0.0]}]"


@pytest.mark.slow
def test_a_missed_target_is_named_and_resume_goes_on_in_the_last_phase(cli):
    for label in range(12):  # all alike, so top-5 is always 5 of 12
        for name in ("train/{}/a.png", "train/{}/b.png", "train/{}/c.png", "val/{}/a.png"):
            (path := cli.folder / "data" / name.format(label)).parent.mkdir(
                parents=True, exist_ok=True
            )
            picture((99, 99, 99), 0).save(path)
    flags = ["--phases", PHASES, "--arch", "shufflenet_v2_x0_5", "--val-every", 5]
    done = cli("launch", "--provider", "local", "--data", "data", "--target-top5", 93, "--", *flags)
    assert "best top-5 is 41.667%, short of 93%" in done.stdout
    assert "imagenet18 resume --extra-epochs 2 imagenet-1" in done.stdout
    assert "--extra-epochs N" in cli.error("resume")
    assert "reached its target" in cli.error(
        "resume", "--extra-epochs", 1, "--", "--target-top5", 40
    )

    status = cli.json("resume", "--extra-epochs", 2)
    assert (status["state"], status["epochs"], status["missed_target"]) == ("succeeded", 4, True)
    assert status["best_top5"] == 100 * 5 / 12
    folder = cli.home / "runs/imagenet-1"
    assert [(e["epoch"], e["size"]) for e in read_events(folder, "epoch")] == [
        (1, 16),
        (2, 16),
        (3, 16),
    ]
    assert read_events(folder, "start")[1]["position"]["epoch"] == 2
