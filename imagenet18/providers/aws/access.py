"""Controls who may reach a run's nodes: its keys and its firewall."""

import os
from dataclasses import replace
from ipaddress import IPv4Address
from pathlib import Path
from typing import Any

from imagenet18.errors import Error
from imagenet18.formats.files import atomic_write
from imagenet18.polling import poll
from imagenet18.providers.aws import requests
from imagenet18.providers.aws.account import Account, AwsError
from imagenet18.providers.aws.config import ID_TAG, LOGIN
from imagenet18.providers.aws.requests import FleetRequest, Keys
from imagenet18.remote.endpoint import Endpoint, resolve
from imagenet18.remote.hosts import Host

KEY_FILE, PIN_FILE = ".ssh-key", ".known_hosts"
_HOST_KEY_ALIAS = "imagenet18-node"  # addresses are reused, so the key is pinned to this name


def make_keys(folder: Path) -> Keys:
    """Makes and saves the keys, except the host's private key, which only the nodes need."""
    (client_private, client_public) = _key_pair()
    (host_private, host_public) = _key_pair()
    atomic_write(folder / KEY_FILE, client_private.encode(), mode=0o600)
    atomic_write(folder / PIN_FILE, f"{_HOST_KEY_ALIAS} {host_public}\n".encode())
    return Keys(client_public, host_public, host_private)


def endpoint(folder: Path, address: str, jump: str | None) -> Endpoint:
    """Takes the route from the user's ssh config, and the login and the keys from the run."""
    route = resolve(Host(address, LOGIN), jump=jump)
    return replace(
        route,
        port=22 if route.port == resolve(Host("*")).port else route.port,
        key_file=str(folder / KEY_FILE),
        known_hosts=str(folder / PIN_FILE),
        key_alias=_HOST_KEY_ALIAS,
        openssh=None,
    )


def caller_cidr() -> str:
    from urllib.request import urlopen

    url = _address_url()
    try:
        with urlopen(url, timeout=10) as answer:
            return f"{IPv4Address(answer.read(64).decode().strip())}/32"
    except (OSError, ValueError) as error:
        problem = f"{url} did not say what this computer's address is: {error}"
        raise Error(problem, "give --ssh-cidr ADDRESS/32") from error


def address_came_through_proxy() -> bool:
    """Whether `caller_cidr` gives a web proxy's address, which SSH does not leave from."""
    from urllib.parse import urlsplit
    from urllib.request import getproxies, proxy_bypass

    url = urlsplit(_address_url())
    return url.scheme in getproxies() and not proxy_bypass(url.netloc)


def _address_url() -> str:
    return os.environ.get("IMAGENET18_ADDRESS_URL", "https://checkip.amazonaws.com")


def own_groups(account: Account, run_id: str) -> list[dict[str, Any]]:
    return account.describe("DescribeSecurityGroups", "SecurityGroups", {f"tag:{ID_TAG}": run_id})


def make_group(account: Account, fleet: FleetRequest) -> str:
    request, name = requests.security_group(fleet), fleet.security_group_name
    made = account.call("ec2", "CreateSecurityGroup", request, tolerate=["InvalidGroup.Duplicate"])
    for _ in poll(60):
        try:
            listed = [] if made else own_groups(account, fleet.run_id)
            for group in [made] if made else [g for g in listed if g["GroupName"] == name]:
                for way in ("Ingress", "Egress"):
                    _authorize(account, way, requests.group_rule(group["GroupId"]))
                admit_only(account, group, fleet.resolved.ssh_cidr)
                return str(group["GroupId"])
        except AwsError as error:
            if error.code != "InvalidGroup.NotFound":
                raise
    raise Error(f"the security group {name} never became visible")


def admit_only(account: Account, group: dict[str, Any], cidr: str) -> None:
    """Opens SSH to `cidr`, and closes it to the addresses that the caller has left."""
    rules = [rule for rule in group.get("IpPermissions", []) if rule.get("FromPort") == 22]
    admitted = {entry["CidrIp"] for rule in rules for entry in rule["IpRanges"]}
    if cidr not in admitted:
        _authorize(account, "Ingress", requests.ssh_rule(group["GroupId"], cidr))
    for old in admitted - {cidr}:
        rule = requests.ssh_rule(group["GroupId"], old)
        gone = ["InvalidPermission.NotFound"]
        account.call("ec2", "RevokeSecurityGroupIngress", rule, tolerate=gone)


def _authorize(account: Account, way: str, rule: dict[str, Any]) -> None:
    account.call(
        "ec2", f"AuthorizeSecurityGroup{way}", rule, tolerate=["InvalidPermission.Duplicate"]
    )


def _key_pair() -> tuple[str, str]:
    from cryptography.hazmat.primitives import serialization as form
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

    key = Ed25519PrivateKey.generate()
    private = key.private_bytes(form.Encoding.PEM, form.PrivateFormat.OpenSSH, form.NoEncryption())
    public = key.public_key().public_bytes(form.Encoding.OpenSSH, form.PublicFormat.OpenSSH)
    return private.decode(), public.decode()
