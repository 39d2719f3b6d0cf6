"""Launchers of DynamoDB emulators. DynamoDB itself is not available as a package."""

import sys
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from itertools import batched
from typing import Any

from xfer_assets.demo.servers.aws import ENV
from xfer_assets.demo.servers.process import HOST, Server, find_free_port, run_server
from xfer_assets.errors import import_extra
from xfer_assets.stores import aws

_MAX_BATCH_WRITE_COUNT = 25


def start_moto() -> AbstractContextManager[Server]:
    """Start moto for the tests and the demo. It installs from PyPI and scans a few thousand items per second."""
    import_extra("moto", "sandbox")
    return start_dynamodb_server([sys.executable, "-m", "moto.server"])


def start_dynamodb_server(command: Sequence[object]) -> AbstractContextManager[Server]:
    port = find_free_port()
    env = {**ENV, "AWS_ENDPOINT_URL_DYNAMODB": f"http://{HOST}:{port}"}
    return run_server("dynamodb", [*command, "--host", HOST, "--port", port], port, env)


def create_table(table_name: str, key_types: dict[str, str]) -> None:
    """Create `table_name`. `key_types` maps the partition key, then the optional sort key, to S, N or B."""
    client = aws.get_client("dynamodb")
    client.create_table(
        TableName=table_name,
        BillingMode="PAY_PER_REQUEST",
        AttributeDefinitions=[
            {"AttributeName": attribute_name, "AttributeType": key_types[attribute_name]}
            for attribute_name in key_types
        ],
        KeySchema=[
            {"AttributeName": attribute_name, "KeyType": key_type}
            for attribute_name, key_type in zip(key_types, ("HASH", "RANGE"), strict=False)
        ],
    )
    client.get_waiter("table_exists").wait(TableName=table_name, WaiterConfig={"Delay": 1})


def put_items(table_name: str, items: Iterable[dict[str, Any]]) -> None:
    """Write `items` to `table_name`. Items are in DynamoDB JSON, such as {"sku": {"S": "a"}}."""
    client = aws.get_client("dynamodb", parameter_validation=False)
    writes = ({"PutRequest": {"Item": item}} for item in items)
    for batch in batched(writes, _MAX_BATCH_WRITE_COUNT, strict=False):
        client.batch_write_item(RequestItems={table_name: batch})
