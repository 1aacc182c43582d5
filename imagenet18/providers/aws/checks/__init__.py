"""Everything that can be known to go wrong before money is spent.

A check returns what it found, or raises. As they pass, the checks fill in the site.
"""

from collections.abc import Callable
from dataclasses import replace

from imagenet18.errors import Error
from imagenet18.plan.fleet import Finding
from imagenet18.providers.aws.checks import machines, network, storage
from imagenet18.providers.aws.checks.case import Alternative, Case, Doubt


def inspect(case: Case) -> list[Finding]:
    first = _attempt("credentials", check_credentials, case)
    if first.level == "failure":
        return [replace(first, fix="run `aws configure` or `aws sso login`, or give --profile")]
    allowance = ("quota", machines.check_quota)
    if case.plan.options.capacity_reservation:  # which needs no quota
        allowance = ("reservation", machines.check_reservation)
    checks = [
        ("name", machines.check_name),
        ("instance type", machines.check_instance_type),
        allowance,
        ("image", machines.check_image),
        ("subnet", network.check_subnets),
        ("firewall", network.check_firewall),
        ("ssh", network.check_way_in),
        ("data", storage.check_data),
        ("bucket", storage.check_bucket),
        ("instance profile", storage.check_instance_profile),
        ("price", machines.check_price),
    ]
    findings = [first, *(_attempt(name, check, case) for name, check in checks)]
    if all(finding.level != "failure" for finding in findings):
        findings.append(_attempt("permission", machines.check_permission, case))
    return findings


def check_credentials(case: Case) -> str:
    account, site = case.account, case.site
    site.region = account.region
    site.owner = account.owner
    site.bucket = account.default_bucket()
    site.checked = True
    site.partition = account.identity["Arn"].split(":")[1]
    return f"{site.owner} in account {account.identity['Account']}, {site.region}"


def _attempt(name: str, check: Callable[[Case], str], case: Case) -> Finding:
    try:
        return Finding(name, "ok", check(case))
    except Error as error:
        level = "warning" if isinstance(error, Doubt) else "failure"
        instead = error.instead if isinstance(error, Alternative) else {}
        return Finding(name, level, error.problem, error.fix, instead)
