"""Checks all that can be known before money is spent. A check returns its findings, or raises."""

from dataclasses import replace

from imagenet18.errors import Error
from imagenet18.plan.fleet import Finding
from imagenet18.providers.aws.checks import machines, network, storage
from imagenet18.providers.aws.checks.context import (
    AlternativeError,
    CheckContext,
    CheckWarning,
    Found,
)
from imagenet18.providers.aws.config import ResolvedAwsConfig

_PACKING = {
    "source": storage.check_source,
    "destination": storage.check_destination,
    "disk": storage.check_disk,
}


def run_checks(context: CheckContext) -> tuple[list[Finding], ResolvedAwsConfig]:
    reserved = context.options.capacity_reservation  # which needs no quota
    checks = {
        "credentials": _check_credentials,
        "name": machines.check_name,
        "instance type": machines.check_instance_type,
        **(
            {"reservation": machines.check_reservation}
            if reserved
            else {"quota": machines.check_quota}
        ),
        "image": machines.check_image,
        "subnet": network.check_subnets,
        "firewall": network.check_firewall,
        "ssh": network.check_jump_host,
        **(_PACKING if context.options.node_writes else {"data": storage.check_data}),
        "bucket": storage.check_bucket,
        "encryption": storage.check_encryption,
        "instance profile": storage.check_instance_profile,
        "price": machines.check_price,
        "permission": machines.check_permission,
    }
    findings: list[Finding] = []
    for name, check in checks.items():
        failed = [finding.check for finding in findings if finding.level == "failure"]
        if "credentials" in failed or (failed and name == "permission"):
            break
        try:
            detail, resolved = check(context)
            findings.append(Finding(name, "ok", detail))
        except CheckWarning as warning:
            findings.append(Finding(name, "warning", warning.problem, warning.fix))
            resolved = warning.resolved
        except Error as error:
            instead = error.instead if isinstance(error, AlternativeError) else {}
            findings.append(Finding(name, "failure", error.problem, error.fix, instead))
            resolved = {}
        context = replace(context, resolved=replace(context.resolved, **resolved))
    return findings, context.resolved


def _check_credentials(context: CheckContext) -> Found:
    account, identity = context.account, context.account.identity
    return f"{account.owner} in account {identity['Account']}, {account.region}", {
        "region": account.region,
        "owner": account.owner,
        "bucket": account.default_bucket(),
        "partition": identity["Arn"].split(":")[1],
        "checked": True,
    }
