import os
import runpy
import signal
import sys
from contextlib import ExitStack
from functools import cache

import pytest
from hypothesis import settings

from tests.rig import fork_server, sandbox
from tests.support.aws import launch
from tests.support.cli import GUARD, MALLOC_TUNING, Cli
from tests.support.datasets import SMALL_ARCH, TINY_SCHEDULE, make_dataset

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["OMP_NUM_THREADS"] = "1"  # the tests themselves fill the cores
os.environ["GLIBC_TUNABLES"] = MALLOC_TUNING
os.environ["PYTHONPATH"] = str(GUARD)
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # hundreds of processes import the same code
# A background job inherits SIGINT as ignored, and so would the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)
runpy.run_path(str(GUARD / "sitecustomize.py"))


def cannot_run(reason):
    """Skips a test whose part of the rig is missing, except in CI, which must leave none out."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture(autouse=True)
def only_loopback(tmp_path_factory, monkeypatch):
    log = tmp_path_factory.mktemp("guard") / "strangers"
    monkeypatch.setenv("NETWORK_GUARD_LOG", str(log))
    yield log
    assert not log.exists(), log.read_text()


@pytest.fixture
def cli(tmp_path):
    runner = Cli(tmp_path)
    yield runner
    runner.end_leftovers()


@pytest.fixture(scope="session")
def colours(tmp_path_factory):
    """Three classes that differ in colour: 36 images to train on, and 7 to validate."""
    return make_dataset(tmp_path_factory.mktemp("data") / "colours")


@pytest.fixture(scope="session")
def published_models(tmp_path_factory):
    from tests.rig import hub

    hub.publish(folder := tmp_path_factory.mktemp("hub"))
    return folder


@pytest.fixture
def hub(cli, published_models):
    """The name of a model that this computer can download, and no node can."""
    from tests.rig import hub

    with hub.serve(published_models) as server:
        cli.env |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}
        cli.env["HF_HOME"] = str(cli.folder / "huggingface")
        yield hub.SMALL_MODEL
        server.shutdown()


@pytest.fixture
def tiny_resnet(tmp_path):
    (path := tmp_path / "tiny-resnet.yaml").write_text(TINY_SCHEDULE)
    return path


@pytest.fixture
def tiny(tmp_path):
    """Quicker than `tiny_resnet`, but its model learns too little for a test of its scores."""
    path = tmp_path / "tiny.yaml"
    path.write_text(TINY_SCHEDULE.replace("resnet18, init_bn0: true", SMALL_ARCH))
    return path


@pytest.fixture
def sandboxes():
    if reason := sandbox.why_not():
        cannot_run(reason)


@pytest.fixture
def hosts(cli, colours, sandboxes):
    from tests.rig.hosts import Hosts

    made = Hosts(cli.folder / "hosts", cli.folder / ".ssh", show=[colours])
    yield made
    made.close()


@pytest.fixture
def dry_cloud(cli, colours):
    """An account whose instances are listed, and never boot."""
    from tests.rig.cloud import Cloud

    cloud = Cloud(cli.folder / "cloud", show=[colours])
    cloud.ec2.boots = False
    cloud.sign_in(cli)
    yield cloud
    cloud.close()
    assert not cloud.denied, "a call that the printed policy, or a node's, does not cover"


@pytest.fixture
def cloud(dry_cloud, sandboxes):
    dry_cloud.ec2.boots = True
    return dry_cloud


@pytest.fixture
def abandoned(cli, dry_cloud):
    """Two running instances, whose launch was killed."""
    from tests.support.hurried import hurried

    def abandon(call, perform):
        if call.name == "ec2:DescribeInstanceTopology":
            os.kill(command.pid, signal.SIGKILL)
        return perform()

    dry_cloud.interfere = abandon
    (command := hurried(cli, *launch("demo", "demo", 2))).wait()
    dry_cloud.interfere = lambda call, perform: perform()
    assert len(dry_cloud.ec2.alive()) == 2
    return dry_cloud


@pytest.fixture
def slurm(cli, request, tmp_path_factory):
    """A cluster with `cli` on its login node. An indirect parameter overrides its settings."""
    from tests.rig import slurm

    if reason := slurm.why_not():
        cannot_run(reason)
    # Not in the test's own folder, whose path is too long for the sockets that jobs make.
    cluster = slurm.Slurm(tmp_path_factory.mktemp("slurm"), **getattr(request, "param", {}))
    cli.program = (*cluster.enter, *cli.program)
    cli.env.pop("NETWORK_GUARD_LOG")  # there is no way out, and it would refuse the nodes' names
    yield cluster
    cluster.close()


@pytest.fixture(scope="session")
def kubernetes_cluster(tmp_path_factory):
    from tests.rig import kubernetes

    if reason := kubernetes.why_not():
        cannot_run(reason)
    cluster = kubernetes.Kubernetes(tmp_path_factory.mktemp("kubernetes"))
    cluster.close = cache(cluster.close)  # only once
    yield cluster
    cluster.close()


@pytest.fixture
def kubernetes(cli, kubernetes_cluster, request):
    """A namespace and a volume of the test's own, in a cluster that `cli` is signed in to."""
    from tests.rig.kubernetes import Tenant

    tenant = Tenant(kubernetes_cluster, cli.folder / "kubernetes")
    tenant.sign_in(cli)
    yield tenant
    cli.end_leftovers()  # first, or one might start more pods
    tenant.close()
    users = [item for item in request.session.items if item.get_closest_marker("xdist_group")]
    if request.node is users[-1]:
        kubernetes_cluster.close()  # or it would idle beside all the tests that follow


def pytest_configure(config):
    if sys.platform == "linux" and not hasattr(config, "workerinput"):  # xdist's share the first's
        stack = ExitStack()
        stack.enter_context(fork_server.serving())
        config.add_cleanup(stack.close)


@pytest.hookimpl(wrapper=True)  # to mark before xdist reads the marks, and to sort last
def pytest_collection_modifyitems(items):
    """Gives all Kubernetes tests to one worker, so that one cluster starts.

    Puts the slow tests first, so that no worker is left with one while the others are idle.
    """
    for item in items:
        fleet = item.callspec.params.get("fleet") if hasattr(item, "callspec") else None
        if "kubernetes_cluster" in item.fixturenames or fleet == "kubernetes":
            item.add_marker(pytest.mark.xdist_group("kubernetes"))
    yield
    items.sort(key=lambda item: not item.get_closest_marker("slow"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
