"""Reconciliation scenario: a DynamoDB product table and a search index that is inconsistent with it."""

import orjson

from xfer_assets.demo.scenarios import DemoScenario
from xfer_assets.demo.servers.dynamodb import create_table, put_items, start_moto
from xfer_assets.demo.servers.minio import start_minio
from xfer_assets.demo.servers.opensearch import start_opensearch
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.formats.dynamo_json import DynamoItem, to_document, to_json_number
from xfer_assets.stores.opensearch import Index
from xfer_assets.stores.opensearch_bulk import BulkAction
from xfer_assets.stores.opensearch_http import Cluster

_TITLES = ["Teapot", "Crème brûlée torch", "Bento box 弁当", "Stovetop kettle"]


def build_product(product_index: int, cents: int = 99) -> DynamoItem:
    return {
        "sku": {"S": f"SKU-{product_index // 3:07}"},
        "date": {"S": f"2026-11-{product_index % 3 + 1:02}"},
        "title": {"S": f"{_TITLES[product_index % len(_TITLES)]}, model {product_index}"},
        "price": {"N": f"{product_index % 90 + 5}.{cents}"},
        "stock": {"N": str(product_index * 7 % 500)},
        "is_listed": {"BOOL": product_index % 11 != 0},
        "tags": {"SS": ["kitchen", f"aisle-{product_index % 12}"]},
    }


def build_index_action(item: DynamoItem) -> BulkAction:
    """Return the bulk action that indexes `item`, with the index-only field `indexed_by`."""
    document = to_document(item, to_json_number) | {"indexed_by": "stream"}
    return BulkAction(f"{document['sku']}#{document['date']}", None, orjson.dumps(document))


def _seed_data(partitions: list[DailyPartition]) -> None:
    create_table("products", {"sku": "S", "date": "S"})
    put_items("products", map(build_product, range(1500)))
    index = Index(Cluster(), "products")
    index.cluster.send_request("PUT", "/products", {"settings": {"number_of_shards": 3}})
    # Simulate an indexer that missed every 50th item, some price updates, and the last eight deletions.
    indexed_items = (
        build_product(product_index, 49 if product_index % 70 == 1 else 99)
        for product_index in range(1508)
        if product_index % 50
    )
    index.write_bulk(list(map(build_index_action, indexed_items)), 5_000_000)


SCENARIO = DemoScenario(
    "catalog",
    [start_moto, start_opensearch, start_minio],
    _seed_data,
    is_date_partitioned=False,
    is_resource_intensive=True,
)
