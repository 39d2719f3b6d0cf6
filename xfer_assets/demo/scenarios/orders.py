"""Export scenario: a MongoDB collection of orders."""

import random
from datetime import timedelta

from bson import Decimal128

from xfer_assets.demo.scenarios import DemoScenario
from xfer_assets.demo.servers.minio import start_minio
from xfer_assets.demo.servers.mongod import start_mongod
from xfer_assets.engine.documents import Document
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.stores.mongo.connection import Namespace


def _generate_order(partition: DailyPartition, rng: random.Random) -> Document:
    items = [{"sku": f"SKU-{rng.randrange(500):03}", "quantity": rng.randint(1, 4)} for _ in range(rng.randint(1, 4))]
    return {
        "created_at": partition.start + timedelta(seconds=rng.randrange(86_400)),
        "customer": {"id": rng.randrange(10_000), "country": rng.choice(["DE", "JP", "BR"])},
        "items": items,
        "total": Decimal128(f"{rng.randrange(500, 50_000) / 100:.2f}"),
    }


def _seed_data(partitions: list[DailyPartition]) -> None:
    rng = random.Random(1)
    orders = Namespace("MONGO_URI", "shop", "orders").get_collection()
    orders.create_index("created_at")
    # Seed 11 earlier partitions too, so that users can run a backfill.
    for partition in (partitions[0] - 11).get_range(partitions[-1]):
        orders.insert_many(_generate_order(partition, rng) for _ in range(rng.randint(1500, 3000)))


SCENARIO = DemoScenario("orders", [start_mongod, start_minio], _seed_data)
