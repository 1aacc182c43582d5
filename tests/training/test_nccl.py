"""NCCL's log and the NUMA layout, from files. Then reductions over NCCL, on one rank."""

import os

import pytest
import torch
import torch.distributed as dist

from imagenet18.formats.job import belongs_to, nccl_log_name
from imagenet18.recipe.settings import COMPRESSIONS
from tests.support.engines import batch, flat_state, small_engine
from training.devices import choose_device
from training.distributed.adasum import AdasumReducer
from training.distributed.world import (
    World,
    logging_nccl_to,
    read_transport,
    slow_transport_warning,
)
from training.machine import cores_to_bind


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def test_a_trainer_started_by_hand_logs_nccl_to_a_file(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    with logging_nccl_to(log := tmp_path / "results/nccl-0.log"):
        assert (os.environ["NCCL_DEBUG"], os.environ["NCCL_DEBUG_FILE"]) == ("INFO", str(log))
        assert read_transport(log) is None


def test_sockets_are_warned_of_only_on_a_fast_network(tmp_path):
    for name, speed in (("eth0", "25000"), ("eth1", "-1"), ("veth0", "200000")):
        write(tmp_path / "net" / name / "speed", speed)
    for name in ("eth0", "eth1"):
        (tmp_path / "net" / name / "device").mkdir()
    assert slow_transport_warning("Socket", tmp_path) is None
    write(tmp_path / "net/eth1/speed", "100000\n")
    assert "100 Gbit/s" in slow_transport_warning("Socket", tmp_path)
    (tmp_path / "infiniband/mlx5_0").mkdir(parents=True)
    assert "mlx5_0" in slow_transport_warning("Socket", tmp_path)
    assert slow_transport_warning("IB", tmp_path) is None


def test_a_rank_is_bound_to_its_gpus_cores_unless_that_starves_it(tmp_path):
    for bus, mask in zip(
        "abcd", ["0,000000ff", "0,000000ff", "ff,00000000", "ff,00000000"], strict=True
    ):
        write(tmp_path / bus / "local_cpus", mask + "\n")
    first, second = set(range(8)), set(range(32, 40))
    assert cores_to_bind(list("abcd"), 1, first | second, tmp_path) == first
    assert cores_to_bind(list("abcd"), 2, first | second, tmp_path) == second
    assert cores_to_bind(list("ab"), 0, first | second, tmp_path) == first | second
    assert cores_to_bind(list("abcd"), 3, first, tmp_path) == first
    assert cores_to_bind(["hidden"], 0, first, tmp_path) == first


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def one_rank(request, tmp_path_factory):
    device, folder = choose_device(request.param, 0), tmp_path_factory.mktemp("group")
    with pytest.MonkeyPatch.context() as patch:
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            patch.setenv(name, "lo")
        bound = device.target if device.is_gpu else None
        store = f"file://{folder}/store"
        dist.init_process_group(device.backend, store, rank=0, world_size=1, device_id=bound)
        device.bind_to_numa_node(1)
        yield World(device, distributed=True)
        dist.destroy_process_group()


@pytest.mark.parametrize(
    "settings",
    [
        *({"compress": name} for name in COMPRESSIONS),
        *({"overlap_step": True}, {"optimizer": "kfac"}, {"reduce": "adasum", "compress": "fp16"}),
    ],
    ids=str,
)
def test_one_rank_with_each_reducer_trains_as_a_process_alone(one_rank, monkeypatch, settings):
    def trained(world):
        if "reduce" in settings and world.distributed:  # an engine would not, on one machine
            adasum = AdasumReducer(world, "fp16")
            monkeypatch.setattr("training.engine.engine._choose_reducer", lambda *_: adasum)
        engine = small_engine(world, **settings)
        assert len(engine.gradients.buckets) > world.distributed
        if world.distributed and world.device.can_capture:
            assert engine.capture_graph(8, 9).graphs
        for number in range(2):
            engine.begin_step(0.1)
            for last in (False, True):  # each of the graph's shape, so that it is replayed
                engine.forward_backward(*batch(2 * number + last, world.device.target), 0.5, last)
            engine.end_step()
        return world.device.snapshot(flat_state(engine))()

    monkeypatch.setattr("training.engine.graphs._time", lambda action, _: action() or 1)
    monkeypatch.setattr("training.distributed.gradients.FIRST_BUCKET_BYTES", 400)
    alone, ours = trained(World(one_rank.device)), trained(one_rank)
    torch.testing.assert_close(ours, alone, atol=2e-3, rtol=0)
    assert not torch.equal(ours["/model/0.weight"], flat_state(small_engine())["/model/0.weight"])
    assert one_rank.broadcast(b"text") == b"text"


def test_each_node_publishes_its_own_nccl_logs():
    assert [node for node in range(12) if belongs_to(nccl_log_name(1, 7), node)] == [1]
