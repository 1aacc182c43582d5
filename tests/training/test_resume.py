import pytest
import torch

from imagenet18.errors import Error
from tests.rig.hub import SMALL_MODEL
from tests.support.cli import read_events
from tests.support.datasets import make_dataset
from tests.support.trainer import assert_identical, check_exact_resume, train_here, weights


@pytest.mark.slow
@pytest.mark.parametrize(
    ("places", "flags"),
    [
        ("stop-1,stop-5,kill-9,tear-3", []),
        ("stop-1,kill-7", ["--fp16", "--compress", "fp16-residual", "--arch", "resnet10t"]),
        ("stop-1,kill-7", ["--freeze-epochs", "1", "--backbone-lr-factor", "0.3", "--pretrained"]),
    ],
)
def test_three_ranks_resume_to_the_same_bits(tmp_path, colours, published_models, places, flags):
    """benchmarks/exact_resume.py tries every place in both precisions."""
    flags = [*flags, published_models / SMALL_MODEL] if "--pretrained" in flags else flags
    check_exact_resume(colours, tmp_path, places, *flags)


def test_a_flipped_bit_is_found_and_the_checkpoint_before_is_used(tmp_path, colours, tiny):
    argv = [colours, "--logdir", tmp_path, "--auto-resume", "--schedule", tiny]
    train_here(*argv)
    unbroken, raw = weights(tmp_path / "final.pt"), bytearray((tmp_path / "last.pt").read_bytes())
    raw[len(raw) // 3] ^= 1
    (tmp_path / "last.pt").write_bytes(raw)
    train_here(*argv)
    assert "last.pt is damaged" in read_events(tmp_path, "warning")[-1]["message"]
    assert read_events(tmp_path, "start")[-1]["position"]["epoch"] == 1
    assert_identical(unbroken, weights(tmp_path / "final.pt"))

    for name in ("last.pt", "previous.pt"):
        (tmp_path / name).write_bytes(raw)
    with pytest.raises(Error, match=r"no checkpoint in .* is whole"):
        train_here(*argv)


def test_another_schedule_or_dataset_is_refused_by_name(tmp_path, colours, tiny):
    common = ["--logdir", tmp_path, "--auto-resume", "--schedule", tiny]
    train_here(colours, *common, stop_at_poll=1)
    with pytest.raises(Error, match="other train images: 36, not 39"):
        train_here(make_dataset(tmp_path / "more", train=39), *common)
    tiny.write_text(tiny.read_text().replace("0.05", "0.06"))
    with pytest.raises(Error, match=r"other phases, from number 2 on: .*0\.05.*, not .*0\.06"):
        train_here(colours, *common)


@pytest.mark.slow
def test_a_run_killed_after_its_last_epoch_still_gets_its_final_model(tmp_path, colours, tiny):
    argv = [colours, "--logdir", tmp_path, "--auto-resume", "--schedule", tiny]
    train_here(*argv)
    (tmp_path / "final.pt").unlink()
    assert train_here(*argv) == "completed"
    assert_identical(weights(tmp_path / "final.pt"), weights(tmp_path / "last.pt"))


@pytest.mark.parametrize(
    ("lr", "flags", "expected"),
    [
        (100, ["--wd", 1, "--momentum", 0.99], "not finite"),
        (0.01, ["--fp16", "--loss-scale", 2**24], "overflowed"),
    ],
)
def test_a_run_that_diverges_stops_and_keeps_its_good_checkpoint(
    tmp_path, colours, lr, flags, expected
):
    phases = "[{ep: 0, sz: 8, bs: 18}, {ep: 1, sz: 8, bs: 2}, {ep: 0, lr: 0}, "
    phases += f"{{ep: [1, 9], lr: {lr}}}]"
    with pytest.raises(Error, match=f"diverged: .*{expected}"):
        train_here(colours, "--arch", "resnet18", "--phases", phases, "--logdir", tmp_path, *flags)
    assert all(
        value.isfinite().all() for value in torch.load(tmp_path / "last.pt")["model"].values()
    )
