"""AWS's Price List API for SageMaker, which moto lacks."""

import json

from aiohttp import web

from tests.harness.server import LoopbackServer
from worker.sizing import prices

_PAGE = 25


class PriceList(LoopbackServer):
    def __init__(self):
        """`hosting` holds the prices by region and instance type. Training costs a tenth."""
        ours = {name: usd for name, usd in prices.TABLE.items() if name.startswith("ml.")}
        self.hosting = {"us-east-1": ours}
        self.denied = False
        super().__init__()

    async def handle(self, request):
        given = json.loads(await request.read())
        if self.denied or given["ServiceCode"] != "AmazonSageMaker":
            return web.json_response({"__type": "AccessDeniedException"}, status=400)
        wanted = {one["Field"]: one["Value"] for one in given["Filters"]}
        products = []
        for component, share in {"Hosting": 1, "Training": 0.1}.items():
            for region, by_name in self.hosting.items():
                for name, usd in by_name.items():
                    attributes = {
                        "component": component,
                        "regionCode": region,
                        "instanceName": name,
                    }
                    dimension = {"unit": "Hrs", "pricePerUnit": {"USD": f"{usd * share:.10f}"}}
                    terms = {"OnDemand": {"A.B": {"priceDimensions": {"A.B.C": dimension}}}}
                    if wanted.items() <= attributes.items():
                        products.append({"product": {"attributes": attributes}, "terms": terms})
        start = int(given.get("NextToken", 0))
        more = {"NextToken": str(start + _PAGE)} if start + _PAGE < len(products) else {}
        page = list(map(json.dumps, products[start : start + _PAGE]))
        return web.json_response({"PriceList": page} | more)
