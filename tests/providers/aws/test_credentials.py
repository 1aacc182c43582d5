"""Credentials that are in no file are found, and their absence or their fault is said."""

import json
import os
import shutil
import threading
from importlib.util import find_spec

import pytest
from werkzeug.serving import make_server
from werkzeug.wrappers import Request, Response

from imagenet18.providers.aws import account
from tests.rig.cloud import USER
from tests.rig.refusal import Refusal
from tests.support.datasets import write_files
from tests.support.hurried import run_hurried
from tests.support.release import install_released_run

CREDENTIALS = {
    "Code": "Success",
    "AccessKeyId": USER,
    "SecretAccessKey": "secret",
    "Token": "token",
    "Expiration": "2100-01-01T00:00:00Z",
}
PAGES = {
    "/container": json.dumps(CREDENTIALS),
    "/latest/api/token": "a-token",
    "/latest/meta-data/iam/security-credentials/": "a-role",
    "/latest/meta-data/iam/security-credentials/a-role": json.dumps(CREDENTIALS),
}


@pytest.fixture(scope="module")
def role_server():
    """The URL of a loopback server that gives credentials as ECS and EC2 do."""

    @Request.application
    def answer(request):
        return Response(PAGES.get(request.path), 200 if request.path in PAGES else 404)

    server = make_server("127.0.0.1", 0, answer)
    (thread := threading.Thread(target=server.serve_forever, args=(0.05,))).start()
    yield f"http://127.0.0.1:{server.port}"
    server.shutdown()
    thread.join()


def run(cli, *arguments, status=0):
    ended, said = run_hurried(cli, *arguments)
    assert ended == status
    return said


@pytest.mark.parametrize("role", ["container", "instance"])
def test_a_fleet_is_found_priced_and_ended_under_a_role(
    cli, dry_cloud, abandoned, role_server, role
):
    del cli.env["AWS_ACCESS_KEY_ID"], cli.env["AWS_SECRET_ACCESS_KEY"]
    if role == "container":
        cli.env["AWS_CONTAINER_CREDENTIALS_FULL_URI"] = f"{role_server}/container"
    else:
        cli.env["AWS_EC2_METADATA_SERVICE_ENDPOINT"] = role_server
        cli.env["AWS_METADATA_SERVICE_TIMEOUT"] = "60"  # botocore's 1 s is short under load
        del cli.env["AWS_EC2_METADATA_DISABLED"]

    def as_on_a_new_computer(*arguments):
        shutil.rmtree(cli.home, ignore_errors=True)
        return run(cli, *arguments)

    if role == "container":  # the commands share one look for credentials
        assert "imagenet-2" in as_on_a_new_computer("status", "imagenet-2")
        assert "as AWS quotes it now" in as_on_a_new_computer("estimate")
    assert "imagenet-2" in as_on_a_new_computer("ls")
    assert "imagenet-2 is down" in as_on_a_new_computer("down", "--all", "--yes")
    assert dry_cloud.leftovers() == []


def test_with_no_sign_of_aws_only_ending_runs_waits_for_boto3(cli):
    cli.env["PYTHONPROFILEIMPORTTIME"] = "1"
    ended, listed = cli("down", "--all"), cli("ls")
    assert ("boto3" in ended.stderr, "boto3" in listed.stderr) == (True, False)
    assert "AWS was not searched" in ended.stderr
    assert ended.stdout == "Nothing is up that this computer knows of.\n"
    assert listed.stdout == "No runs yet.\n"


def test_a_list_of_local_runs_speaks_of_aws_only_to_those_who_use_it(cli):
    install_released_run(cli)
    assert "AWS" not in run(cli, "ls")
    write_files(cli.folder, {".aws/config": "[default]\nregion = us-east-1"})
    assert "AWS was not searched" in run(cli, "ls")
    assert "AWS was not searched" in run(cli, "status", "night-4", status=2)


@pytest.mark.parametrize(
    ("firmware", "disabled", "expected"),
    [
        ("Amazon EC2\n", "", True),
        ("ec2e1916-9099-7caf-fd21-012345abcdef\n", "", True),
        ("Amazon EC2\n", "True", False),
        ("LENOVO\n", "", False),
    ],
)
def test_an_ec2_instance_may_have_a_role(tmp_path, monkeypatch, firmware, disabled, expected):
    (tmp_path / "firmware").write_text(firmware)
    with monkeypatch.context() as patch:  # the guess reads files, and connects to nothing
        patch.setattr(account, "_FIRMWARE_FILES", [tmp_path / "absent", tmp_path / "firmware"])
        patch.setattr(os, "environ", {"HOME": str(tmp_path), "AWS_EC2_METADATA_DISABLED": disabled})
        assert account.has_credentials() == expected


SSO = """[default]
sso_start_url = https://example.invalid/start
sso_region = us-east-1
sso_account_id = 123456789012
sso_role_name = a-role
"""


@pytest.mark.parametrize(
    ("config", "fix"),
    [
        (
            "[default]\nlogin_session = arn:aws:iam::123456789012:user/me",
            "run `aws login`" if find_spec("awscrt") else "pip install 'botocore[crt]'",
        ),
        (SSO, "run `aws sso login`"),
        ("[default]\ncredential_process = false", "credential_process"),
        ("[default", "~/.aws/config"),
    ],
    ids=["aws login", "sso", "process", "damaged"],
)
def test_the_fix_for_bad_credentials_names_their_cause(cli, role_server, config, fix):
    cli.env["AWS_ENDPOINT_URL"] = role_server
    write_files(cli.folder, {".aws/config": config})
    said = run(cli, "down", "--all", status=1)
    assert fix in said.partition("Fix: ")[2]
    assert "Nothing is up" not in said


def test_expired_keys_are_called_so(cli, dry_cloud):
    def refuse(call, perform):
        raise Refusal("ExpiredToken", status=403)

    dry_cloud.interfere = refuse
    assert "Fix: renew the credentials" in run(cli, "down", "--all", status=1)
