"""The compile cache's way from one fleet to the next, through the bucket."""

import sysconfig

import pytest

from tests.rig.cloud import USER, Refusal
from tests.support.aws import launch, narrow_policy, record_of
from tests.support.cli import ROOT

COMPILER = ROOT / "tests/support/compiler/sitecustomize.py"


@pytest.fixture
def run(cli, cloud):
    """Runs on a new machine, and returns what its workers said."""

    def image(folder):
        packages = folder / f"opt/pytorch/lib/python{sysconfig.get_python_version()}/site-packages"
        packages.mkdir(parents=True)
        (packages / "compiler.pth").write_text(f"import sys; exec({COMPILER.read_text()!r})\n")

    def run(name):
        options = ["--name", name, "--max-restarts", 0]
        cli(*launch("demo", "demo", 1, *options), "--compile", status=1)
        return record_of(cli, f"{name}-1")["attempts"][0]["error"]

    cloud.ec2.image = image
    return run


@pytest.mark.slow
def test_the_next_fleet_gets_what_a_failed_run_compiled_under_a_narrow_policy(cli, cloud, run):
    narrow_policy(cloud)
    assert "the cache had 0" in run("first")
    assert "the cache had 1" in run("second")
    assert [call for call in cloud.denied if call.caller != USER] == []
    cloud.denied.clear()  # the optional look-ups that the narrow policy lacks

    cli("down", "--all", "--purge", "--yes")
    (key,) = cloud.stored()
    bucket = f"imagenet18-{cloud.account}-us-east-1"
    rules = cloud.moto("s3").get_bucket_lifecycle_configuration(Bucket=bucket)["Rules"]
    (expiring,) = (rule["Filter"]["Prefix"] for rule in rules if "Expiration" in rule)
    assert (expiring, key.startswith(expiring), cloud.leftovers()) == ("compiled/", True, [])
    assert (cli.home / "compile-cache.key").stat().st_mode & 0o777 == 0o600


@pytest.mark.slow
def test_another_computers_cache_is_not_run_and_a_refusal_only_warns(cli, cloud, run):
    def refuse(call, perform):
        if "/compiled/" in call.resource:
            raise Refusal("AccessDenied", status=403)
        return perform()

    run("first")
    (cli.home / "compile-cache.key").unlink()
    assert "the cache had 0" in run("second")
    cloud.interfere = refuse
    assert "the cache had 0" in run("third")
    assert "compile cache was not saved" in cli("logs", "third-1").stdout
