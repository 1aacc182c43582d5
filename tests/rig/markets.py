"""What AWS says of prices, quotas and capacity. An operation's method is as in ec2.py."""

import json
from datetime import UTC, datetime


class Markets:
    def __init__(self):
        self.prices = {}  # by type, where it is not $0.75
        self.quota = 10_000

    def DescribeSpotPriceHistory(self, region, request):
        price = {
            "AvailabilityZone": f"{region}a",
            "SpotPrice": "0.2",
            "Timestamp": datetime.now(UTC),
        }
        return {"SpotPriceHistory": [price]}

    def GetServiceQuota(self, region, request):
        return {"Quota": {"Value": self.quota}}

    def GetProducts(self, region, request):
        terms = {each["Field"]: each["Value"] for each in request["Filters"]}
        usd = self.prices.get(terms["instanceType"], 0.75)
        price = {"priceDimensions": {"hour": {"pricePerUnit": {"USD": str(usd)}}}}
        return {"PriceList": [json.dumps({"terms": {"OnDemand": {"offer": price}}})]}
