"""NCCL's EFA plugin loads in the workers, though the CUDA wheel has no libcudart.so."""

import json
import shlex

import pytest

from imagenet18.formats.job import Job, NodeSpec
from tests.rig import gpu_image
from tests.rig.sandbox import PYTHON, Sandbox, free_port
from tests.support.cli import ROOT, wait_for

TORCHS = 13042  # no real version, in case this machine has a CUDA runtime of its own
WORKER = """
import ctypes, json, os
try:
    runtime = ctypes.CDLL("libnccl-net.so").runtime_version()
except OSError as error:
    runtime = str(error)
seen = {"runtime": runtime, "path": os.environ.get("LD_LIBRARY_PATH")}
with open("/tmp/seen.part", "w") as file:
    json.dump(seen, file)
os.rename("/tmp/seen.part", "/tmp/seen.json")
"""


@pytest.fixture
def node(tmp_path, sandboxes):
    """A node's folder, whose torch is built for CUDA 13 and has the CUDA 12 wheel beside it."""
    gpu_image.needs_compiler()
    (torch := tmp_path / "opt/site/torch").mkdir(parents=True)
    (torch / "__init__.py").write_text("raise SystemExit('the agent must not import torch')")
    (torch / "version.py").write_text("__version__ = '2.14.1'\ncuda: Optional[str] = '13.0'\n")
    gpu_image.compile_runtime(torch.parent / "nvidia/cu13/lib/libcudart.so.13", TORCHS)
    gpu_image.compile_runtime(torch.parent / "nvidia/cuda_runtime/lib/libcudart.so.12", 12080)
    (tmp_path / "tmp/results").mkdir(parents=True)
    (tmp_path / "tmp/code").mkdir()
    return tmp_path


def seen_by_a_worker(node, inherited=None, script=False, **env):
    (node / "tmp/worker").write_text(f"#!/bin/sh\nexec {shlex.join([PYTHON, '-c', WORKER])}\n")
    (node / "tmp/worker").chmod(0o755)
    env["PYTHONPATH"] = "../../opt/site" if script else "../opt/site"
    job = Job("id", 1, [NodeSpec("/tmp/worker", env)], master_addr="127.0.0.1", script=script)
    (node / "tmp/given.json").write_bytes(job.encode())
    variables = [f"PYTHONPATH={ROOT}", *([f"LD_LIBRARY_PATH={inherited}"] if inherited else [])]
    agent = shlex.join(["env", *variables, PYTHON, "-m", "imagenet18.agent", "start"])
    boot = [["sh", "-c", f"cd /tmp && {agent} <given.json"]]
    sandbox = Sandbox(node, "127.0.0.1", free_port(), [], [], boot=boot, show=[ROOT])
    try:
        wait_for((node / "tmp/seen.json").exists, 60)
    finally:
        sandbox.kill()
    return json.loads((node / "tmp/seen.json").read_text())


def test_the_plugin_gets_torchs_runtime_and_the_inherited_path_is_kept(node):
    gpu_image.add_rdma_device(node, "efa")
    gpu_image.add_efa_libraries(node)
    seen = seen_by_a_worker(node, inherited="/opt/a:/opt/b")
    assert seen["runtime"] == TORCHS
    assert ":/opt/a:/opt/b:/opt/amazon/" in seen["path"]


def test_a_scripts_own_library_path_neither_is_lost_nor_hides_torchs_runtime(node):
    gpu_image.add_rdma_device(node, "efa")
    gpu_image.add_efa_libraries(node, "lib/x86_64-linux-gnu")
    gpu_image.compile_runtime(node / "opt/my libs/libcudart.so", 11080)
    seen = seen_by_a_worker(node, script=True, LD_LIBRARY_PATH="/opt/my libs")
    assert seen["runtime"] == TORCHS
    assert "/opt/my libs" in seen["path"].split(":")


def test_a_torch_without_cuda_still_starts_on_a_node_with_efa(node):
    gpu_image.add_rdma_device(node, "efa")
    (node / "opt/site/torch/version.py").write_text("cuda: Optional[str] = None\n")
    assert seen_by_a_worker(node)["path"] is None


def test_a_node_with_infiniband_is_left_as_it_is(node):
    gpu_image.add_rdma_device(node, "mlx5_core")
    gpu_image.add_efa_libraries(node)
    assert seen_by_a_worker(node, inherited="/opt/a")["path"] == "/opt/a"
