"""What AWS says of prices, quotas and capacity. An operation's method is as in ec2.py."""

import json
from datetime import UTC, datetime, timedelta

from tests.rig.refusal import Refusal

_PAGE = 2
_BLOCK_HOURS = [24 * days for days in (*range(1, 15), *range(21, 183, 7))]


class Markets:
    def __init__(self):
        self.prices = {}  # by type, or by region and type, where it is not $0.75; None for none
        self.spot_prices = {}  # by zone and type; otherwise a region's first zone has $0.20
        self.quota = 10_000
        self.quotas = {}  # by region and code, where it is not `quota`
        self.scores = {}  # by type: a list of region, zone id and score
        self.scored, self.most_scored = set(), 50  # distinct requests in a day
        self.blocks = {}  # by region and type: a list of zone, start, and USD a machine-hour
        self.regions_without_blocks = set()

    def DescribeSpotPriceHistory(self, region, request):
        (name,) = request["InstanceTypes"]
        prices = {
            zone: usd
            for (zone, of), usd in self.spot_prices.items()
            if of == name and zone.startswith(region)
        }
        history = [
            {"AvailabilityZone": zone, "SpotPrice": str(usd), "Timestamp": datetime.now(UTC)}
            for zone, usd in (prices or {f"{region}a": 0.2}).items()
        ]
        return _page("SpotPriceHistory", history, request)

    def GetSpotPlacementScores(self, region, request):
        """Only the ten best zones are scored, and by id."""
        regions = request.get("RegionNames", [])
        if len(regions) > 10 or not request.get("SingleAvailabilityZone"):
            raise Refusal("InvalidParameterValue")
        question = (*request["InstanceTypes"], *regions, request["TargetCapacity"])
        if question not in self.scored and len(self.scored) >= self.most_scored:
            raise Refusal("MaxConfigLimitExceeded")
        self.scored.add(question)
        scores = [
            {"Region": where, "AvailabilityZoneId": zone, "Score": score}
            for name in request["InstanceTypes"]
            for where, zone, score in self.scores.get(name, [])
            if where in regions or not regions
        ]
        return _page("SpotPlacementScores", sorted(scores, key=lambda s: -s["Score"])[:10], request)

    def DescribeCapacityBlockOfferings(self, region, request):
        name, count = request["InstanceType"], request["InstanceCount"]
        hours = request["CapacityDurationHours"]
        if region in self.regions_without_blocks:
            raise Refusal("InvalidAction", "The action is not valid for this web service.")
        if not name.startswith(("p4", "p5", "p6")):
            message = f"The instance type '{name}' is not supported for Capacity Blocks"
            raise Refusal("InvalidParameterValue", f"{message} in '{region}'.")
        if hours not in _BLOCK_HOURS or not 1 <= count <= 64:
            raise Refusal("InvalidParameterValue", "The duration or the count is not valid.")
        offers = [
            {
                "CapacityBlockOfferingId": f"cb-{number:017x}",
                "InstanceType": name,
                "InstanceCount": count,
                "AvailabilityZone": zone,
                "StartDate": start,
                "EndDate": start + timedelta(hours=hours),
                "CapacityBlockDurationHours": hours,
                "UpfrontFee": f"{usd * count * hours:.4f}",
                "CurrencyCode": "USD",
            }
            for number, (zone, start, usd) in enumerate(self.blocks.get((region, name), []))
        ]
        return _page("CapacityBlockOfferings", offers, request)

    def GetServiceQuota(self, region, request):
        return {"Quota": {"Value": self.quotas.get((region, request["QuotaCode"]), self.quota)}}

    def GetProducts(self, region, request):
        terms = {each["Field"]: each["Value"] for each in request["Filters"]}
        name = terms["instanceType"]
        usd = self.prices.get((terms["regionCode"], name), self.prices.get(name, 0.75))
        price = {"priceDimensions": {"hour": {"pricePerUnit": {"USD": str(usd)}}}}
        product = json.dumps({"terms": {"OnDemand": {"offer": price}}})
        return {"PriceList": [] if usd is None else [product]}


def _page(key, items, request):
    end = int(request.get("NextToken", 0)) + _PAGE
    return {key: items[end - _PAGE : end]} | ({"NextToken": str(end)} if end < len(items) else {})
