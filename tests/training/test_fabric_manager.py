"""A node's check waits for a CUDA driver that is not ready yet."""

import pytest

from imagenet18 import polling
from imagenet18.errors import Error, UsageError
from tests.rig import gpu_image
from tests.support.hurried import Clock
from tests.support.script import rented
from training.tools.check_node import check_node

TRAINER = ["synthetic", "--schedule", "demo"]


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(polling, "time", clock := Clock())
    return clock


@pytest.fixture
def driver(tmp_path, monkeypatch, clock):
    """Installs a driver for new processes. Returns a function that counts its callers."""
    gpu_image.needs_compiler()
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    (calls := tmp_path / "calls").touch()

    def install(failures, error=802):
        gpu_image.compile_driver(tmp_path, calls, failures, error)
        return lambda: calls.stat().st_size

    return install


def check(argv=None, gpus=0):
    return check_node(argv, world=8, node=0, gpus=gpus, has_data=False)


def test_a_scripts_check_ends_once_the_driver_is_ready(driver):
    callers = driver(failures=3)
    check()
    assert callers() == 4


def test_the_trainers_gpus_are_tried_only_once_the_driver_is_ready(driver, monkeypatch):
    callers, tried = driver(failures=3), []
    monkeypatch.setattr("training.devices.cuda.try_every_gpu", lambda _: tried.append(callers()))
    check(TRAINER, gpus=8)
    assert tried == [4]


def test_after_five_minutes_the_error_names_fabric_manager_and_is_not_the_users(driver, clock):
    driver(failures=1000)
    with pytest.raises(Error, match="Fabric Manager") as caught:
        check()
    assert 300 <= clock.now < 360
    assert not isinstance(caught.value, UsageError)
    assert "image" not in str(caught.value)


def test_no_other_error_of_the_driver_is_waited_for(driver, clock):
    callers = driver(failures=1000, error=100)  # no device
    check()
    assert (callers(), clock.now) == (1, 0)


def test_work_that_uses_no_gpu_does_not_wait(driver, monkeypatch):
    callers = driver(failures=1000)
    check(TRAINER, gpus=0)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    check()
    assert callers() == 0


def test_a_rented_script_starts_after_fabric_manager_and_loads_the_efa_plugin(cli, cloud, tmp_path):
    def image(folder):
        gpu_image.compile_driver(folder / "opt/driver", "/tmp/calls", failures=3)
        gpu_image.add_rdma_device(folder, "efa")
        gpu_image.add_efa_libraries(folder)

    gpu_image.needs_compiler()
    if not pytest.importorskip("torch").version.cuda:
        pytest.skip("needs a torch that is built for CUDA")
    cloud.ec2.image = image
    (code := tmp_path / "code").mkdir()
    (code / "main.py").write_text(
        "from ctypes import CDLL\n"
        "assert CDLL('libcuda.so.1').cuInit(0) == 0\n"
        "assert CDLL('libnccl-net.so').runtime_version() >= 12000\n"
        "assert 'site-packages/nvidia/' in open('/proc/self/maps').read()\n"
    )
    env = ["--env", "LD_LIBRARY_PATH=/opt/driver", "--env", "CUDA_VISIBLE_DEVICES=0"]
    launch = rented(1, *env, "--code", code, "--script", "main.py", "--max-restarts", 0)
    assert cli.json(*launch)["state"] == "succeeded"
