"""Database export scenario: a dated collection and a snapshot in Parquet, joined by DuckDB."""

import random
from datetime import UTC, datetime

from bson import Decimal128

from xfer_assets.demo.scenarios import DemoScenario
from xfer_assets.demo.servers.mongod import start_mongod
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.stores.mongo.connection import get_client

_CUSTOMER_COUNT = 500
_QUERY = (
    "SELECT customer.address.country, count(*) AS purchases, sum(purchase.total) AS revenue "
    "FROM '{lake}/shop/purchases/parquet/*/*.parquet' purchase "
    "JOIN (FROM '{lake}/shop/customers/parquet/*/*.parquet' QUALIFY dt = max(dt) OVER ()) customer "
    "ON customer._id = purchase.customer_id GROUP BY ALL ORDER BY revenue DESC"
)


def _seed_data(partitions: list[DailyPartition]) -> None:
    rng, database = random.Random(1), get_client("MONGO_URI").webshop
    database.sessions.insert_one({"customer_id": 1})
    database.customers.insert_many(
        {"_id": customer_id, "address": {"country": rng.choice(["DE", "JP", "BR"])}}
        for customer_id in range(_CUSTOMER_COUNT)
    )
    database.purchases.create_index("created_at")
    database.purchases.insert_many(
        {
            "created_at": partition.start + (min(partition.end, datetime.now(UTC)) - partition.start) * rng.random(),
            "customer_id": rng.randrange(_CUSTOMER_COUNT),
            "total": Decimal128(f"{rng.randrange(500, 50_000) / 100:.2f}"),
        }
        for partition in partitions
        for _ in range(1000)
    )


def _change_data() -> None:
    customers = get_client("MONGO_URI").webshop.customers
    customers.update_many({"_id": {"$lt": 5}}, {"$set": {"address.country": "JP"}})
    customers.insert_one({"_id": _CUSTOMER_COUNT, "address": {"country": "DE"}})


SCENARIO = DemoScenario(
    "shop", [start_mongod], _seed_data, includes_today=True, change_data=_change_data, duckdb_query=_QUERY
)
