import re
import shlex
from dataclasses import astuple, replace

import pytest

from benchmarks.fit_estimate import RECORDS, fit, read_runs, seconds_to_target
from imagenet18.formats.record import Speed
from imagenet18.recipe.catalog import load_schedule, record_top5
from imagenet18.recipe.estimate import GRAPHED, V100_COSTS, Scenario, estimate, seconds_left
from imagenet18.recipe.schedule import resolve
from tests.support.datasets import shared


@pytest.mark.parametrize("machines", RECORDS)
def test_a_record_is_predicted_within_a_tenth_without_its_own_data(machines):
    runs = read_runs(shared("data/dawnbench"))
    left_out = runs.pop(machines)
    assert seconds_to_target(machines, fit(runs)) == pytest.approx(left_out.seconds_to_93, rel=0.1)
    assert record_top5(str(machines), 5) == pytest.approx(left_out.top5[5], abs=0.05)


def test_the_shipped_costs_are_the_fit():
    fitted = fit(read_runs(shared("data/dawnbench")))
    assert astuple(V100_COSTS) == pytest.approx(astuple(fitted), rel=0.02)


def test_a_measurement_beats_the_table():
    epochs = resolve(load_schedule("1"), 8)
    measured = (Speed(128, 512, 1, 8, 10_000), Speed(224, 224, 1, 8, 1000))
    found = estimate(Scenario(epochs, 1_000_000, 1, "H100", 100, measured=measured))
    assert [found.epochs[n] - V100_COSTS.epoch for n in (1, 14)] == pytest.approx([100, 1000])


def graphed(**changes):
    epochs = resolve(load_schedule("fast"), 8)
    work = Scenario(epochs, 2048 * 500, 1, GRAPHED.gpu, 100, graphed=True, val_images=50_000)
    return estimate(replace(work, **changes))


def test_a_graphed_run_pays_for_its_steps_its_phases_and_the_validations_that_it_has():
    seconds = graphed().epochs
    step = 256 / GRAPHED.images_per_second[96] + GRAPHED.outside_seconds
    assert seconds[:2] == pytest.approx([500 * step + GRAPHED.pause_seconds, 500 * step])
    step = 128 / GRAPHED.images_per_second[288] + GRAPHED.outside_seconds
    assert seconds[20] == pytest.approx(1000 * step + GRAPHED.pause_seconds)
    validated = graphed(validated={20}).epochs
    assert validated[:20] == seconds[:20] and 0 < validated[20] - seconds[20] < 3


def test_a_graphed_run_follows_its_card_and_your_own_runs():
    own, other = graphed(), graphed(gpu="A100")
    assert other.epochs[19] > 2 * own.epochs[19]
    assert other.slowest > own.slowest and "scaled to the A100" in other.basis.text
    assert graphed(measured=(Speed(96, 256, 1, 8, 102_400),)).epochs[1] == pytest.approx(10)


def test_the_time_left_of_a_graphed_run_at_the_estimates_pace_is_the_estimate():
    epochs, seconds = resolve(load_schedule("fast"), 8), graphed().epochs
    left = seconds_left(epochs[1:], 0, seconds[1], 2048 * 500, 1, True, graphed=True)
    assert left == pytest.approx(sum(seconds[1:]))


def test_the_parts_add_up_and_other_gpus_are_called_extrapolated(cli):
    found = cli.json("estimate", "--machines", 4, "--instance-type", "p4d.24xlarge")
    whole = found["whole_schedule"]
    assert sum(part["seconds"] for part in found["parts"]) == pytest.approx(whole["seconds"])
    assert found["usd"] == pytest.approx(found["seconds"] / 3600 * 4 * 21.96, rel=0.01)
    assert found["seconds_range"][0] < found["seconds"] < whole["seconds"]
    assert ("extrapolated" in found["basis"], len(found["epochs"])) == (True, 30)


def test_the_comparison_shows_what_doubling_the_v100s_buys(cli):
    found = cli.json("estimate", "--compare")["fleets"]
    fleets = {(f["instance_type"], f["machines"], f["schedule"]): f for f in found}
    eight, sixteen = fleets["p3.16xlarge", 8, "8"], fleets["p3.16xlarge", 16, "16"]
    assert 0.85 < sixteen["seconds"] / eight["seconds"] < 1
    assert sixteen["usd"] > 1.7 * eight["usd"]


def test_the_comparison_recommends_commands_from_the_fleets_that_none_beats(cli):
    found = cli.json("estimate", "--compare", "--all", "--data", "node:/my data")
    priced = [f for f in found["fleets"] if f["usd"] and f["instance_type"] != "p3.16xlarge"]
    assert {"fast", "sprint", "16"} <= {fleet["schedule"] for fleet in priced}
    unbeaten = [
        fleet
        for fleet in priced
        if not any(f["usd"] < fleet["usd"] and f["seconds"] <= fleet["seconds"] + 5 for f in priced)
    ]
    assert found["pareto_front"] == unbeaten
    cheapest, balanced, fastest = found["recommended"].values()
    assert (fastest, cheapest) == (unbeaten[0], unbeaten[-1])
    assert cheapest["usd"] < balanced["usd"] < fastest["usd"]

    shown = cli("estimate", "--compare", "--data", "node:/my data").stdout
    assert shown.startswith("Cheapest: ") and "p3.16xlarge" not in shown
    commands = re.findall(r"imagenet18 (launch .*)", shown.replace("\\\n", ""))
    choices = [*found["recommended"].values(), found["cheapest_with_record"]]
    for command, fleet in zip(commands, choices, strict=True):
        plan = cli.json(*shlex.split(command), "--dry-run")
        assert (plan["data"], plan["estimate"]["usd"]) == ("/my data", fleet["usd"])
        assert plan["evidence"] == fleet["evidence"]

    records = [fleet for fleet in priced if fleet["evidence"] == "record"]
    assert {fleet["schedule"] for fleet in records} == {"4", "8", "16"}
    assert found["cheapest_with_record"] == min(records, key=lambda fleet: fleet["usd"])
    rows = [line.split() for line in shown.splitlines() if re.match(r"\d+ x ", line)]
    assert [row[-1] for row in rows] == [fleet["evidence"] for fleet in unbeaten]


def test_a_flag_for_sgd_leaves_sprint_out_of_the_comparison(cli):
    found = cli.json("estimate", "--compare", "--", "--precision", "bf16", "--overlap-step")
    assert found["recommended"]["cheapest"]["schedule"] == "fast"


def test_little_data_is_compared_on_small_machines_with_quick(cli, colours):
    found = cli.json("estimate", "--compare", "--data", colours)
    cheapest = found["recommended"]["cheapest"]
    assert found["cheapest_with_record"] is None
    assert (cheapest["instance_type"], cheapest["schedule"]) == ("g4dn.xlarge", "quick")


def test_a_run_on_tiny_images_says_nothing_of_large_ones():
    work = Scenario(resolve(load_schedule("1"), 8), 1_000_000, 1, "H100", 100)
    assert estimate(replace(work, measured=(Speed(32, 64, 1, 8, 9000),))) == estimate(work)


@pytest.mark.slow
def test_a_plan_knows_what_its_gpu_and_its_schedule_cannot_do(cli):
    assert cli.json("estimate", "--epochs", 10)["to_target"] is None
    assert cli.json("estimate", "--target-top5", 95)["to_target"] is None
    assert "has no bf16" in cli.error("launch", "--dry-run", "--", "--precision", "bf16")
    assert "--micro-batch 304" in cli("launch", "--dry-run", "--schedule", "ffcv-40").stdout


@pytest.mark.parametrize("machines", RECORDS)
@pytest.mark.parametrize("epoch", [2, 10, 20])
def test_the_time_left_at_a_records_own_pace_is_near_what_it_took(machines, epoch):
    run = read_runs(shared("data/dawnbench"))[machines]
    rest = run.epochs[epoch : next(n for n, top5 in enumerate(run.top5, 1) if top5 >= 93)]
    pace = run.seconds[epoch] - V100_COSTS.epoch
    took = run.seconds_to_93 - sum(run.seconds[:epoch])
    assert seconds_left(rest, 0, pace, 1_281_167, machines, True) == pytest.approx(took, rel=0.3)


def test_a_cpus_own_runs_at_the_same_batch_are_the_whole_estimate():
    epochs = resolve(load_schedule("demo"), 2)
    other_batch = Speed(24, 4, 1, 2, 10)
    own = [Speed(epoch.data.size, epoch.batch, 1, 2, 100) for epoch in epochs]
    work = Scenario(epochs, 2000, 1, "GPU", 25, measured=(other_batch, *own), on_gpu=False)
    assert estimate(work).epochs == pytest.approx([20] * 5)


@pytest.mark.slow
def test_an_estimate_says_what_it_does_not_know(cli):
    assert "fitted" in cli.json("estimate")["basis"]
    assert "extrapolated" in cli.json("estimate", "--machines", 64)["basis"]
    assert "did you mean 'p4d.24xlarge'" in cli.error("estimate", "--instance-type", "p4d.24xlarg")
    compared = cli(
        "estimate", "--compare", "--all", "--spot", "--instance-type", "g5.xlarge"
    ).stdout
    assert "spot prices need credentials" in compared
    assert "16 x g5.xlarge" in compared
