"""K-FAC, Adasum, the overlapped step and sharpness on several ranks, and in a plan."""

import json
import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.rig.hub import SMALL_MODEL
from tests.support.cli import ROOT
from tests.support.engines import adasum, small_model
from tests.support.trainer import check_exact_resume
from training.devices import choose_device
from training.distributed.adasum import adasum_weights


@pytest.fixture(scope="module")
def fleets():
    argv = [sys.executable, "-m", "tests.support.large_batch_ranks"]
    env = os.environ | {"OMP_NUM_THREADS": "1"}
    return json.loads(subprocess.check_output(argv, cwd=ROOT, env=env))


def on_ranks(test):
    return pytest.mark.slow(pytest.mark.xdist_group("large batch")(test))


@on_ranks
@pytest.mark.parametrize("fleet", ["2x1", "3x1", "4x1", "3x2"])
def test_adasum_adds_orthogonal_gradients_and_averages_parallel_ones(fleets, fleet):
    scales = range(1, 1 + int(fleet[0]))
    mean = sum(scales) / len(scales)
    for compress, tolerance in (("none", 1e-6), ("bf16", 0.03)):
        found = fleets[fleet]["adasum"][compress]
        assert found["orthogonal"] == pytest.approx([*scales, 0, 0, 0][:5], abs=tolerance)
        assert found["parallel"] == pytest.approx([mean, -2 * mean, 3 * mean], abs=tolerance)
        assert found["error"] < tolerance
        assert found["identical"]
    assert found["error"] > 1e-4  # bf16 did go over the wire


@on_ranks
@pytest.mark.parametrize(("fleet", "ranks"), [("3x1", 3), ("3x2", 6)])
def test_a_step_with_adasum_frozen_or_not_and_one_that_overflows(fleets, fleet, ranks):
    assert max(fleets[fleet]["adasum step"]) < 1e-5
    assert fleets[fleet]["adasum overflow"] == [ranks, 0, True]


@on_ranks
def test_kfac_on_three_ranks_equals_one_and_shares_the_work(fleets):
    found = fleets["3x1"]["kfac"]
    assert found["error"] < 1e-4 * found["moved"]
    assert found["identical"]
    # Steps 0, 1, 2 and 4 decompose two factors for each of five layers.
    assert sum(found["decompositions"]) == 4 * 10
    assert min(found["decompositions"]) > 0
    sizes = [27, 6, 55, 6, 55, 6, 7, 10, 11, 5]
    triangles, eigen = 5 + sum(n * (n + 1) // 2 for n in sizes), sum(n * (n + 1) for n in sizes)
    gradients = sum(parameter.numel() for parameter in small_model().parameters())
    plain = [gradients, triangles]
    refreshing = [*plain, eigen]
    assert found["messages"] == [*refreshing * 3, *plain, *refreshing, *plain]


@on_ranks
def test_the_overlapped_step_equals_the_ordinary_one_and_is_done_within_backward(fleets):
    found = fleets["3x1"]["overlapped"]
    assert len(found) == 5
    for difference, updated_early, ordinary_updated_early in found:
        assert difference < 1e-6
        assert (updated_early, ordinary_updated_early) == (True, False)


@on_ranks
def test_sharpness_on_three_ranks_equals_one(fleets):
    shared, alone = fleets["3x1"]["sharpness"]
    assert shared == pytest.approx(alone, rel=1e-2)
    assert shared["sharpness"] == pytest.approx(alone["sharpness"], rel=1e-5)
    assert (shared["sharpness_images"], shared["sharpness_converged"]) == (7, True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("places", "flags"),
    [
        ("stop-5", "--optimizer kfac --kfac-every 4 --kfac-max-factor 200"),
        ("stop-1", "--reduce adasum --overlap-step --optimizer adamw"),
        (
            "stop-1,stop-6,kill-9",
            "--optimizer kfac --kfac-max-factor 200 --reduce adasum --fp16 --freeze-epochs 1 "
            "--ema 0.9",
        ),
        ("stop-1,stop-6,kill-9", "--overlap-step --compress bf16 --freeze-epochs 1"),
    ],
)
def test_three_machines_resume_to_the_same_bits(
    tmp_path, colours, published_models, monkeypatch, places, flags
):
    """With accumulation and a change of size. At stop-5, K-FAC's factors are in flight."""
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "1")
    pretrained = ["--pretrained", published_models / SMALL_MODEL] * ("--freeze-epochs" in flags)
    check_exact_resume(colours, tmp_path, places, "--micro-batch", "2", *flags.split(), *pretrained)


@given(st.integers(1, 17), st.integers(0, 2**32 - 1), st.sampled_from([1e-30, 1, 1e30]))
def test_weights_from_dot_products_equal_merging_the_gradients(machines, seed, scale):
    random = torch.Generator().manual_seed(seed)
    layers = scale * torch.randn(2, machines, 6, generator=random, dtype=torch.float64)
    layers[1, seed % machines] = 0
    for weights, gradients in zip(adasum_weights(layers @ layers.mT), layers, strict=True):
        torch.testing.assert_close(weights @ gradients / scale, adasum(list(gradients)) / scale)


def test_an_error_in_the_background_reaches_the_waiter_with_its_text():
    def fail():
        raise RuntimeError("Connection closed by peer")

    with pytest.raises(RuntimeError, match="Connection closed by peer"):
        choose_device("cpu", 0).in_background(fail).wait()


def test_the_plan_refuses_what_cannot_work_and_advises_on_adasums_learning_rate(cli):
    launch = ["launch", "--dry-run", "--machines", 4]
    assert "later one overflows" in cli.error(*launch, "--", "--overlap-step")
    printed = " ".join(cli(*launch, "--", "--reduce", "adasum").stdout.split())
    assert "4 times as large if" in printed
    assert "Start from --lr 1," in printed
    assert "to the target" not in printed
    alone = cli(
        "launch", "--dry-run", "--provider", "local", "--", "--reduce", "adasum", "--overlap-step"
    )
    for note in ("--overlap-step changes nothing", "Adasum is the plain mean"):
        assert note in " ".join(alone.stdout.split())


@pytest.mark.slow
def test_kfacs_speed_is_kept_apart_from_sgds_and_the_plan_says_what_it_costs(cli, colours, tiny):
    def plan(*argv):
        return " ".join(cli(*argv).stdout.split())

    kfac = ["--", "--optimizer", "kfac"]
    assert "leaves out K-FAC's" in plan("launch", "--dry-run", "--machines", 4, *kfac)
    local = ["launch", "--provider", "local", "--data", colours, "--schedule", tiny]
    assert "take about a minute" in plan(*local, "--dry-run", *kfac)
    cli(*local, *kfac, "--kfac-max-factor", 200)
    assert cli.json(*local, "--dry-run")["estimate"] is None
    assert cli.json(*local, "--dry-run", *kfac)["estimate"]["seconds"] > 0
