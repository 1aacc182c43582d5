"""The S3 store against the emulator: credentials that come late, and downloads that break."""

import hashlib
import io
import itertools
import json
import os
import threading
import tomllib

import pytest
from packaging.requirements import Requirement

from imagenet18.errors import UnreachableError
from imagenet18.store import open_store, s3
from tests.rig import metadata
from tests.rig.cloud import USER, Cloud
from tests.support.cli import ROOT, wait_for

BUCKET = "imagenet18-test"


@pytest.fixture(scope="module")
def account(tmp_path_factory):
    cloud = Cloud(tmp_path_factory.mktemp("cloud"))
    cloud.moto("s3").create_bucket(Bucket=BUCKET)
    put(cloud, "small", b"content")
    yield cloud
    cloud.close()


@pytest.fixture
def cloud(account, tmp_path, monkeypatch):
    """This process as a computer outside EC2 that has no credentials, and no S3 client yet."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        if name != "AWS_EC2_METADATA_DISABLED":
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("AWS_ENDPOINT_URL", account.url)
    monkeypatch.setattr(account, "interfere", account.interfere)
    monkeypatch.setattr(s3, "_ASSET_TAG", tmp_path / "board_asset_tag")
    s3._shared.cache_clear()
    yield account
    s3._shared.cache_clear()


@pytest.fixture
def service(cloud, monkeypatch):
    with metadata.serve(USER) as service, monkeypatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", service.url)
        patch.delenv("AWS_EC2_METADATA_DISABLED")
        yield service


@pytest.fixture
def store(cloud, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", USER)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "secret")
    return opened()


def opened():
    return open_store(f"s3://{BUCKET}/run", region="us-east-1")


def put(cloud, name, content):
    cloud.moto("s3").put_object(Bucket=BUCKET, Key=f"run/{name}", Body=content)


def test_on_ec2_a_missed_metadata_reply_fails_no_call(service, tmp_path):
    (tmp_path / "board_asset_tag").write_text("i-0af01c0123456789a\n")
    service.tokens_to_miss = 1
    assert opened().read("small") == b"content"


def test_a_store_that_had_no_credentials_gets_them_later(service, monkeypatch):
    monkeypatch.setattr(s3, "_RETRY_SECONDS", 0.1)
    service.has_role = False
    store = opened()
    with pytest.raises(UnreachableError, match="credentials"):
        store.read("small")
    service.has_role = True

    def reads():
        try:
            return store.read("small")
        except UnreachableError:
            return None

    assert wait_for(reads, 30) == b"content"
    assert store == opened()


def test_outside_ec2_the_metadata_service_is_asked_once_for_many_calls(service, monkeypatch):
    monkeypatch.setattr(s3, "_RETRY_SECONDS", 3600)
    service.has_role = False
    for _ in range(3):
        with pytest.raises(UnreachableError, match="credentials"):
            opened().read("small")
    assert service.tokens_asked == 1


def test_a_checkpoint_that_is_replaced_during_every_request_arrives_whole(cloud, store, tmp_path):
    put(cloud, "last.pt", bytes(33 << 20))  # large enough to be downloaded in parts
    versions, lock, requests = [], threading.Lock(), itertools.count()

    def replace_after_each(call, perform):
        with lock:
            response = perform()
            if next(requests):  # not after the HEAD, so that one old part arrives
                versions.append(os.urandom(1000))
                put(cloud, "last.pt", versions[-1])
        return response

    cloud.interfere = replace_after_each
    store.download("last.pt", tmp_path / "last.pt")
    assert (tmp_path / "last.pt").read_bytes() in versions


def test_a_stream_that_keeps_breaking_is_unreachable(cloud, store, tmp_path):
    def cut_short(call, perform):
        response = perform()
        response.response = [response.get_data()[:3]]
        response.headers["Connection"] = "close"
        return response

    cloud.interfere = cut_short
    with pytest.raises(UnreachableError, match="run/small"):
        store.download("small", tmp_path / "small")
    assert not (tmp_path / "small").exists()


def test_the_credentials_of_aws_login_work(cloud, tmp_path):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    (boto3,) = (r for r in map(Requirement, project["dependencies"]) if r.name == "boto3")
    assert "crt" in boto3.extras

    session = "arn:aws:iam::123456789012:user/someone"
    (cache := tmp_path / ".aws/login/cache").mkdir(parents=True)
    (tmp_path / ".aws/config").write_text(f"[default]\nlogin_session = {session}\n")
    keys = {"accessKeyId": USER, "secretAccessKey": "secret", "sessionToken": "token"}
    access = keys | {"accountId": "123456789012", "expiresAt": "2999-01-01T00:00:00Z"}
    token = {"accessToken": access, "refreshToken": "-", "dpopKey": "-", "clientId": "-"}
    (cache / f"{hashlib.sha256(session.encode()).hexdigest()}.json").write_text(json.dumps(token))
    assert opened().read("small") == b"content"


def test_no_transfer_uses_the_crt_client_which_a_fork_breaks(store, tmp_path, monkeypatch):
    def refuse(*_):
        pytest.fail("boto3 chose the CRT client")

    monkeypatch.setattr("awscrt.s3.is_optimized_for_system", lambda: True)  # as on a p4d or p5
    monkeypatch.setattr("boto3.s3.transfer.create_crt_transfer_manager", refuse)
    store.upload(io.BytesIO(b"weights"), "best.pt")
    store.download("best.pt", tmp_path / "best.pt")
    assert (tmp_path / "best.pt").read_bytes() == b"weights"
