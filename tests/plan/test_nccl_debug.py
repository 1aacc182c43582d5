"""NCCL's warnings reach the log, and its transport reaches `bench network`."""

import os

import pytest

from imagenet18.cli.bench import network_document, print_network
from tests.support.script import SCRIPT
from training.distributed import world

INIT_LOG = """\
a:1:1 [0] NCCL INFO NET/OFI Initializing aws-ofi-nccl 1.22.0

a:1:1 [0] nccl_net_ofi_cuda_init:39 NCCL WARN NET/OFI Failed to find CUDA Runtime library
a:1:1 [0] NCCL INFO Using network Socket
"""


def planned_env(cli, *options):
    plan = cli.json("launch", "--dry-run", "--machines", 2, *options)
    return plan["nodes"][1]["env"]


def test_a_script_shows_nccls_warnings(cli):
    assert planned_env(cli, *SCRIPT, "--max-cost", 5)["NCCL_DEBUG"] == "WARN"


def test_the_trainer_logs_to_a_file_and_repeats_the_warnings(cli, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(os, "environ", planned_env(cli))
    assert os.environ["NCCL_DEBUG"] == "WARN"
    with pytest.raises(RuntimeError), world.logging_nccl_to(log := tmp_path / "new/nccl.log"):
        assert (os.environ["NCCL_DEBUG"], os.environ["NCCL_DEBUG_FILE"]) == ("INFO", str(log))
        assert world.read_transport(log) is None
        log.write_text(INIT_LOG)
        raise RuntimeError("NCCL did not start")
    assert capsys.readouterr().err.splitlines() == [INIT_LOG.splitlines()[2]]
    assert world.read_transport(log) == "Socket"


@pytest.mark.parametrize("setting", ["NCCL_DEBUG=WARN", "NCCL_DEBUG_FILE=mine.log"])
def test_the_users_own_setting_is_left_alone(cli, tmp_path, monkeypatch, setting):
    planned = planned_env(cli, "--env", setting)
    monkeypatch.setattr(os, "environ", dict(planned))
    with world.logging_nccl_to(tmp_path / "nccl.log"):
        assert os.environ == planned


@pytest.mark.parametrize("name", ["Libfabric", None])
def test_bench_network_shows_the_transport_beside_the_speed(name, capsys):
    setting = {"arch": "resnet50", "precision": "fp16", "compress": "fp16", "device": "T4"}
    timing = {"rings": "recipe", "compress": "fp16", "bytes": 4096, "seconds": 1, "bus_gbit": 42}
    events = [
        {"kind": "start", "machines": 2, "world": 8, "transport": name, **setting},
        {"kind": "allreduce", **timing},
    ]
    document = network_document(events)
    assert document["transport"] == name
    print_network(document)
    shown = capsys.readouterr().out
    assert "42.0" in shown
    assert ("transport between machines: Libfabric" in shown) if name else "NCCL" not in shown
