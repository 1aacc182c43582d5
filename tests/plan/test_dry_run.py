import json
import shlex
import subprocess
import sys

import pytest
from torch.distributed import launch, run
from torch.distributed.elastic.utils import macros

from imagenet18.plan.plan import node_commands
from imagenet18.providers import get_provider, load_options
from imagenet18.runs.planning import Planner
from training.args import parse_args

AWKWARD = """a b 'c' "d" $(touch pwned) `id` $$ ${local_rank} é"""


def trainer_argv(argv):
    """What a worker receives, by way of torch's own parser and its own expansion."""
    parser = {"torch.distributed.launch": launch, "torch.distributed.run": run}[argv[2]]
    parsed = parser.parse_args(argv[3:])
    assert (parsed.module, parsed.training_script) == (True, "training")
    return parsed, macros.substitute(parsed.training_script_args, "0")


@pytest.mark.parametrize("launcher", ["launch", "torchrun"])
@pytest.mark.parametrize("provider", ["aws", "ssh", "local"])
def test_torch_accepts_every_printed_command(cli, provider, launcher):
    (cli.folder / "hosts").write_text("a\nb\nc\nd\n")
    fleet = ["--hosts", "hosts"] if provider == "ssh" else ["--machines", "4"]
    arguments = ["launch", "--dry-run", "--provider", provider, "--launcher", launcher, *fleet]
    arguments += ["--master-addr", "node-0", "--data", "node:/data", "--gpus-per-machine", "8"]
    plan = cli.json(*arguments)

    assert (plan["run"], plan["machines"], plan["gpus_per_machine"]) == ("imagenet-4", 4, 8)
    for rank, node in enumerate(plan["nodes"]):
        assignments = [f"{name}={value}" for name, value in node["env"].items()]
        assert shlex.split(node["command"]) == assignments + node["argv"]
        parsed, argv = trainer_argv(node["argv"])
        assert (parsed.node_rank, parsed.nnodes, parsed.nproc_per_node) == (rank, "4", "8")
        assert (parsed.master_addr, parsed.master_port) == ("node-0", 29500)
        request = parse_args(argv, 32)
        assert (request.data, request.epochs[0].global_batch) == ("/data", 8192)
        assert request.flags["init_bn0"] and request.flags["no_bn_wd"]
    assert sorted(path.name for path in cli.folder.iterdir()) == ["hosts"]


def test_awkward_text_survives_the_shell_and_the_launcher(cli):
    echo = cli.folder / "echo argv"
    echo.write_text(f"#!{sys.executable}\nimport json, sys\nprint(json.dumps(sys.argv))\n")
    echo.chmod(0o755)
    plan = cli.json(
        *["launch", "--dry-run", "--machines", "2", "--python", echo, "--name", AWKWARD],
        *["--data", f"node:/{AWKWARD}", "--", "--resume", f"/{AWKWARD}"],
    )
    pasted = subprocess.check_output(["sh", "-c", plan["nodes"][1]["command"]], cwd=cli.folder)
    request = parse_args(trainer_argv(json.loads(pasted))[1], 16)
    assert request.data == f"/{AWKWARD}"
    assert (request.flags["name"], request.flags["resume"]) == (f"{AWKWARD}-2", f"/{AWKWARD}")
    assert not (cli.folder / "pwned").exists()


@pytest.mark.parametrize("shell", ["sh", "bash"])
@pytest.mark.parametrize("fleet", [["--machines", 16], ["--provider", "local", "--machines", 2]])
def test_each_printed_command_runs_when_pasted(cli, shell, fleet):
    echo = cli.folder / "echo argv"
    report = "import json, os, sys; print(json.dumps([sys.argv, dict(os.environ)]))"
    echo.write_text(f"#!{sys.executable} -I\n{report}\n")
    echo.chmod(0o755)
    arguments = ["launch", "--dry-run", *fleet, "--python", echo, "--name", AWKWARD]
    arguments += ["--env", f"NOTE={AWKWARD}"]
    nodes, printed = cli.json(*arguments)["nodes"], cli(*arguments).stdout
    shared, calls, _ = printed.split("\n\n", 2)
    assert printed.count("NCCL_RINGS=") == 1
    for node, call in zip(nodes, calls.splitlines()[1:], strict=True):
        pasted = subprocess.check_output(
            [shell], input=f"{shared}\n{call}\n".encode(), cwd=cli.folder
        )
        argv, env = json.loads(pasted)
        assert argv == node["argv"]
        assert node["env"].items() <= env.items()
    assert not (cli.folder / "pwned").exists()


def test_the_fleet_the_price_and_the_limit_stay_on_the_screen(cli):
    printed = cli("launch", "--dry-run", "--machines", 16, "--spot", "--max-cost", 50).stdout
    assert len(printed.encode()) < 10_000
    rows = [
        line[at : at + 80] for line in printed.splitlines() for at in range(0, len(line) or 1, 80)
    ]
    for expected in ("Fleet     16 x", "Price     $391", "Limit     the", "--max-cost will not"):
        assert any(expected in row for row in rows[-24:]), expected
    assert "RunInstances" not in printed
    assert "MinCount: 16" in cli("launch", "--dry-run", "--requests").stdout
    assert cli.json("launch", "--dry-run")["requests"][-1]["operation"] == "RunInstances"
    assert "add --dry-run" in cli.error("launch", "--requests")


def test_commands_hold_for_every_size_of_fleet():
    for machines in (1, 2, 3, 5, 12, 24, 63, 64):
        for gpus in range(1, 9):
            options = load_options(
                {"machines": machines, "gpus_per_machine": gpus, "data": "node:/d"}
            )
            plan = Planner(options).plan(get_provider(options))
            commands = node_commands(plan)
            assert [command.rank for command in commands] == list(range(machines))
            parsed, argv = trainer_argv(commands[-1].argv)
            assert (parsed.node_rank, parsed.nproc_per_node) == (machines - 1, str(gpus))
            assert parse_args(argv, machines * gpus).epochs == plan.training.epochs


def test_defaults(cli):
    aws = cli.json("launch", "--dry-run")
    assert (aws["run"], aws["instance_type"], aws["data"]) == (
        "imagenet-16",
        "p3.16xlarge",
        "<DATA>",
    )
    assert "--fp16" in aws["nodes"][0]["argv"]
    assert cli.json("launch", "--dry-run", "--schedule", "8")["machines"] == 8

    local = cli.json("launch", "--dry-run", "--provider", "local")
    assert (local["machines"], local["data"], local["schedule"]) == (1, "demo", "demo")
    assert "NCCL_RINGS" not in local["nodes"][0]["env"]
    assert "fp32" in local["nodes"][0]["argv"]
    assert any("demo data" in note for note in local["notes"])


def test_local_nodes_share_out_the_gpus(cli):
    smi = cli.folder / "nvidia-smi"
    smi.write_text('#!/bin/sh\nfor n in 0 1 2 3 4; do echo "GPU $n: A100"; done\n')
    smi.chmod(0o755)
    cli.env |= {"PATH": f"{cli.folder}:{cli.env['PATH']}", "CUDA_VISIBLE_DEVICES": "4,3,1,0"}
    plan = cli.json("launch", "--dry-run", "--provider", "local", "--machines", "2")
    assert [node["env"]["CUDA_VISIBLE_DEVICES"] for node in plan["nodes"]] == ["4,3", "1,0"]
    crowded = cli.json("launch", "--dry-run", "--provider", "local", "--machines", "5")
    assert "cpu" in crowded["nodes"][0]["argv"]


@pytest.mark.parametrize("arguments", [["--help"], ["launch", "--dry-run"]])
def test_planning_imports_nothing_heavy(cli, arguments):
    cli.env["PYTHONPROFILEIMPORTTIME"] = "1"
    imported = {line.rpartition("|")[2].strip() for line in cli(*arguments).stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "numpy", "boto3", "botocore", "paramiko", "training"}


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--", "--fp61"], "did you mean '--fp16'"),
        (["/data"], "--data"),
        (["--name", "../x"], "cannot be named"),
        (["--machines", "65"], "64"),
        (["--schedule", "17"], "no schedule or file"),
        (["--master-addr", "a b"], "not an address"),
        (["--provider", "ssh"], "--hosts"),
    ],
)
def test_bad_usage_exits_2(cli, arguments, expected):
    assert expected in cli.error("launch", "--dry-run", *arguments)


def test_a_start_past_the_end_is_refused_before_anything_is_rented(cli):
    refused = cli("launch", "--dry-run", "--", "--start-epoch", 99, status=2)
    assert "past the schedule's last epoch" in refused.stderr


def test_the_compile_cache_is_outside_the_runs_folder(cli):
    def cache(*options):
        plan = cli.json("launch", "--dry-run", *options, "--", "--compile")
        return plan["nodes"][0]["env"]["TORCHINDUCTOR_CACHE_DIR"]

    cli.env.pop("TORCHINDUCTOR_CACHE_DIR", None)
    assert cache("--provider", "local") == str(cli.home / "compile-cache")
    assert cache() == "/opt/imagenet18/compile-cache"


def test_only_a_run_that_compiles_may_use_the_stored_cache_and_is_told_of_it(cli):
    def uses(*arguments):
        plan = cli.json("launch", "--dry-run", *arguments)
        policy = json.loads(plan["requests"][0]["parameters"]["PolicyDocument"])
        return (
            "TORCHINDUCTOR_CACHE_DIR" in plan["nodes"][0]["env"],
            [each["Action"] for each in policy["Statement"] if "/compiled/" in each["Resource"]],
            any("compiled kernels stays" in note for note in plan["notes"]),
        )

    assert uses("--", "--cuda-graphs") == (True, [["s3:GetObject", "s3:PutObject"]], True)
    assert uses("--", "--cuda-graphs", "--device", "cpu") == (False, [], False)
    assert uses("--env", "TORCHINDUCTOR_CACHE_DIR=/mine", "--", "--compile") == (True, [], False)


def test_another_model_gets_an_estimate_and_a_note_of_what_is_left_out(cli):
    usual, other = (
        cli.json("launch", "--dry-run", "--", "--arch", arch) for arch in ("resnet50", "vgg19")
    )
    assert other["estimate"]["seconds"] > usual["estimate"]["seconds"]
    assert "--init-bn0" not in other["nodes"][0]["argv"]
    assert any("init_bn0 is left out" in note for note in other["notes"])
    assert any("can miss it" in note for note in usual["notes"])
