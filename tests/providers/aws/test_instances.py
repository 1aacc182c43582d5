"""The offline table of instance types, and plans for a type that has no price."""

import json

from moto.ec2.models.instance_types import INSTANCE_TYPES as DESCRIBED

from imagenet18.providers.aws.config import INSTANCE_TYPES, RETIRED
from imagenet18.recipe.estimate import GPU_SPEEDS
from tests.support.hurried import hurried


def run(cli, *arguments):
    (cli.folder / "output.txt").unlink(missing_ok=True)
    command = hurried(cli, *arguments)
    assert command.wait() == 0
    return command.log.read_text()


def test_the_table_agrees_with_what_ec2_describes():
    for name in INSTANCE_TYPES.keys() - set(RETIRED):
        ours, theirs = INSTANCE_TYPES[name], DESCRIBED[name]
        (gpu,), network = theirs["GpuInfo"]["Gpus"], theirs["NetworkInfo"]
        assert (name, ours.gpus, ours.gpu, ours.vcpus, ours.efa_cards, ours.store_gb) == (
            name,
            gpu["Count"],
            gpu["Name"],
            theirs["VCpuInfo"]["DefaultVCpus"],
            network.get("EfaInfo", {}).get("MaximumEfaInterfaces", 0),
            theirs["InstanceStorageInfo"]["TotalSizeInGB"],
        )
        assert f"{ours.gbit} Gigabit" in network["NetworkPerformance"].replace("4x 100", "400"), (
            name
        )
        assert [ours.architecture] == theirs["ProcessorInfo"]["SupportedArchitectures"], name


def test_every_gpu_in_the_table_has_a_speed():
    assert {each.gpu for each in INSTANCE_TYPES.values()} <= GPU_SPEEDS.keys()


def test_a_type_with_no_price_is_estimated_compared_and_planned(cli):
    fleet = ["--instance-type", "p5e.48xlarge", "--machines", 4]
    assert "Price           unknown" in run(cli, "estimate", *fleet)

    compared = run(cli, "estimate", "--compare", "--all").splitlines()
    row = next(line.split() for line in compared if line.startswith("4 x p5e.48xlarge"))
    assert row[-3:-1] == ["-", "-"]
    assert "No price is known for p5e.48xlarge." in compared
    assert max(len(line) for line in compared if " x " in line) <= 80

    plan = json.loads(run(cli, "launch", "--dry-run", "--json", *fleet))
    assert (plan["gpus_per_machine"], plan["hourly_usd"], plan["estimate"]["usd"]) == (
        8,
        None,
        None,
    )
    assert plan["limit"]["seconds"] < 3 * 3600
