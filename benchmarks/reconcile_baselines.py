"""Baseline reconciliation scripts: python -m benchmarks.reconcile_baselines NAME."""

import json
import os
import sys
from decimal import Decimal

import boto3
from boto3.dynamodb.conditions import Key
from opensearchpy import OpenSearch, helpers

TABLE_AND_INDEX_NAME = "products"


def _scan_items(table, **request):
    while True:
        page = table.scan(**request)
        yield from page["Items"]
        if "LastEvaluatedKey" not in page:
            return
        request["ExclusiveStartKey"] = page["LastEvaluatedKey"]


def _convert_to_json_value(value):
    return sorted(value) if isinstance(value, set) else float(value)


def _hash_document(document):
    """Hash `document` with all numbers as floats, which is less precise and faster than xfer's fingerprint."""
    return hash(json.dumps(_convert_numbers_to_floats(document), sort_keys=True))


def _convert_numbers_to_floats(value):
    if isinstance(value, dict):
        return {
            field_name: _convert_numbers_to_floats(field_value)
            for field_name, field_value in value.items()
            if field_name != "indexed_by"
        }
    if isinstance(value, list | set):
        return sorted(map(_convert_numbers_to_floats, value), key=str)
    return float(value) if type(value) in (int, Decimal) else value


def compare_keys(table, client):
    attribute_aliases = {"#s": "sku", "#d": "date"}
    items = _scan_items(table, ProjectionExpression="#s, #d", ExpressionAttributeNames=attribute_aliases)
    table_ids = {f"{item['sku']}#{item['date']}" for item in items}
    hits = helpers.scan(client, index=TABLE_AND_INDEX_NAME, query={"_source": False})
    index_ids = {hit["_id"] for hit in hits}
    return {"missing": len(table_ids - index_ids), "stale": 0, "orphaned": len(index_ids - table_ids)}


def compare_documents(table, client):
    table_hashes = {f"{item['sku']}#{item['date']}": _hash_document(item) for item in _scan_items(table)}
    index_hashes = {
        hit["_id"]: _hash_document(hit["_source"]) for hit in helpers.scan(client, index=TABLE_AND_INDEX_NAME)
    }
    return {
        "missing": len(table_hashes.keys() - index_hashes.keys()),
        "stale": sum(
            table_hashes[document_id] != index_hashes[document_id]
            for document_id in table_hashes.keys() & index_hashes.keys()
        ),
        "orphaned": len(index_hashes.keys() - table_hashes.keys()),
    }


def repair_index(table, client):
    """Send one Query per id on standard input, and index the items in bulk requests of 2,000 documents."""

    def iter_actions():
        for line in sys.stdin:
            sku, date = line.strip().split("#")
            response = table.query(KeyConditionExpression=Key("sku").eq(sku) & Key("date").eq(date))
            for item in response["Items"]:
                source_json = json.dumps(item, default=_convert_to_json_value)
                yield {"_index": TABLE_AND_INDEX_NAME, "_id": line.strip(), "_source": source_json}

    indexed_count = helpers.bulk(client, iter_actions(), chunk_size=2000)[0]
    client.indices.refresh(index=TABLE_AND_INDEX_NAME)
    return {"indexed": indexed_count}


if __name__ == "__main__":
    search_client = OpenSearch(os.environ["OPENSEARCH_URL"], timeout=120)
    baseline_function = {"keys": compare_keys, "document": compare_documents, "repair": repair_index}[sys.argv[1]]
    print(json.dumps(baseline_function(boto3.resource("dynamodb").Table(TABLE_AND_INDEX_NAME), search_client)))
