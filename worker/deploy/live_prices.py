"""Ask RunPod and AWS for today's prices. Each function gives keys as `sizing.prices` has them."""

import json
from collections.abc import Iterable
from typing import Any

from worker import terminal
from worker.sizing import prices
from worker.sizing.prices import Prices

_PRICE_LIST_REGION = "us-east-1"  # AWS answers for all regions from here.


def of_runpod(catalogue: Iterable[dict[str, Any]]) -> Prices:
    """Return the price of one GPU in each pool of RunPod's GPU catalogue."""
    found: dict[str, float] = {}
    for card in catalogue:
        if card.get("pool") and (price := (card.get("price") or {}).get("serverless")):
            found[card["pool"]] = max(price, found.get(card["pool"], 0))
    return found


def of_sagemaker(region: str | None = None) -> Prices:
    """Return the price of each instance type for hosting in `region`, by default AWS's configured.

    Returns nothing without credentials or a region, and says why if AWS does not answer.
    """
    import boto3
    from botocore.config import Config
    from botocore.exceptions import BotoCoreError, ClientError

    found = {}
    try:
        session = boto3.Session(region_name=region)
        if not session.region_name or not session.get_credentials():
            return {}
        patience = Config(connect_timeout=5, read_timeout=20, retries={"total_max_attempts": 2})
        pricing = session.client("pricing", _PRICE_LIST_REGION, config=patience)
        wanted = {"regionCode": session.region_name, "component": "Hosting"}
        filters = [{"Type": "TERM_MATCH", "Field": k, "Value": v} for k, v in wanted.items()]
        pages = pricing.get_paginator("get_products").paginate(
            ServiceCode="AmazonSageMaker", Filters=filters
        )
        for product in (json.loads(text) for page in pages for text in page["PriceList"]):
            name = product["product"]["attributes"].get("instanceName")
            for term in product["terms"].get("OnDemand", {}).values():
                for dimension in term["priceDimensions"].values():
                    if name and (price := float(dimension["pricePerUnit"].get("USD", 0))):
                        found[name] = price
    except (BotoCoreError, ClientError) as error:
        terminal.say(
            f"SageMaker's prices are those of {prices.DATES['sagemaker']} in us-east-1. "
            f"Today's need the permission pricing:GetProducts: {error}"
        )
        return {}
    return found
