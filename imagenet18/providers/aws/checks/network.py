"""Checks that the nodes can reach each other and S3, and that this computer can reach them."""

from typing import Any

from imagenet18.errors import Error
from imagenet18.providers.aws import access
from imagenet18.providers.aws.checks.context import CheckContext, CheckWarning, Found
from imagenet18.providers.aws.config import Subnet
from imagenet18.remote.endpoint import resolve
from imagenet18.remote.hosts import Host
from imagenet18.remote.ssh import try_login


def check_subnets(context: CheckContext) -> Found:
    options = context.options
    resolved = context.resolved
    wanted = {"subnet-id": options.subnet} if options.subnet else {"default-for-az": "true"}
    subnets = context.account.describe("DescribeSubnets", "Subnets", wanted)
    if len(subnets) < max(1, len(set(options.subnet))):
        lacking = " or ".join(options.subnet) or "default VPC"
        raise Error(
            f"{resolved.region} has no {lacking}",
            "give --subnet, or make a default VPC with `aws ec2 create-default-vpc`",
        )
    if len({subnet["VpcId"] for subnet in subnets}) > 1:
        raise Error("the subnets are in different VPCs", "give subnets of one")
    vpc = subnets[0]["VpcId"]
    usable = [
        Subnet(subnet["SubnetId"], subnet["AvailabilityZone"])
        for subnet in subnets
        if options.zone in (None, subnet["AvailabilityZone"])
        and (subnet["AvailabilityZone"] in context.resolved.zones or not context.resolved.zones)
    ]
    if not usable:
        zones = ", ".join(sorted(context.resolved.zones))
        raise Error("no subnet is in a zone that will do", f"give --subnet or --zone in {zones}")
    tables = context.account.describe("DescribeRouteTables", "RouteTables", {"vpc-id": vpc})
    problems = {s: _route_problem(tables, s.id, options.private_ips) for s in usable}
    routed = tuple(sorted((s for s in usable if not problems[s]), key=lambda s: s.zone))
    if not routed:
        raise next(filter(None, problems.values()))
    if options.private_ips and not options.wheelhouse:
        problem = "with no way out to a package index, the nodes will need --wheelhouse"
        raise CheckWarning(problem, vpc=vpc, subnets=routed)
    return ", ".join(f"{subnet.id} in {subnet.zone}" for subnet in routed), {
        "vpc": vpc,
        "subnets": routed,
    }


def check_jump_host(context: CheckContext) -> Found:
    """Reads the ssh config and logs in to any jump host, before the machines are paid for."""
    jump = resolve(Host("*"), jump=context.options.jump).jump
    if not jump:
        return "direct; it cannot be tried until a machine is up", {}
    try_login(jump)
    return f"through {jump}", {}


def check_firewall(context: CheckContext) -> Found:
    options = context.options
    if not options.security_group:
        cidr = options.ssh_cidr or access.caller_cidr()
        if not options.ssh_cidr and access.address_came_through_proxy():
            problem = f"SSH will be open to {cidr} only, but that address is a web proxy's"
            raise CheckWarning(
                problem, "if SSH leaves from another, give --ssh-cidr", ssh_cidr=cidr
            )
        return f"SSH will be open to {cidr} only", {"ssh_cidr": cidr}
    groups = context.account.describe(
        "DescribeSecurityGroups", "SecurityGroups", {}, GroupIds=list(options.security_group)
    )

    def open_to_itself(rules: str) -> bool:
        return any(
            rule["IpProtocol"] == "-1" and pair["GroupId"] in options.security_group
            for group in groups
            for rule in group[rules]
            for pair in rule.get("UserIdGroupPairs", [])
        )

    fix = "add one: the nodes need it coming in, and EFA needs it going out too"
    if context.request.machines > 1 and not open_to_itself("IpPermissions"):
        raise Error("no rule allows all traffic from the group itself", fix)
    if context.request.efa_cards and not open_to_itself("IpPermissionsEgress"):
        raise Error("no rule allows all traffic to the group itself", fix)
    if context.resolved.vpc and any(group["VpcId"] != context.resolved.vpc for group in groups):
        raise Error(f"the groups are not in {context.resolved.vpc}", "give --subnet in their VPC")
    return ", ".join(options.security_group), {}


def _route_problem(tables: list[dict[str, Any]], subnet: str, private: bool) -> Error | None:
    def routes(key: str, value: object) -> list[dict[str, Any]]:
        mine = [t for t in tables if any(link.get(key) == value for link in t["Associations"])]
        return [route for t in mine for route in t["Routes"] if route.get("State") != "blackhole"]

    found = routes("SubnetId", subnet) or routes("Main", True)
    outward = [route for route in found if route.get("DestinationCidrBlock") == "0.0.0.0/0"]
    public = any(route.get("GatewayId", "").startswith("igw-") for route in outward)
    endpoint = any(route.get("GatewayId", "").startswith("vpce-") for route in found)
    if not private and not public:
        fix = "give a public --subnet, or --private-ips with --jump"
        return Error(f"{subnet} has no route to the internet", fix)
    if private and not endpoint and (public or not outward):
        fix = "add an S3 gateway endpoint or a NAT gateway to its route table"
        return Error(f"with no public address, {subnet} has no route to S3", fix)
    return None
