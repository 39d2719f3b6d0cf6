"""Rate-limited reads of a DynamoDB table. Items remain in the wire format."""

from base64 import b64decode
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import orjson

from xfer_assets.engine.partial_retry import retry_unprocessed_items
from xfer_assets.engine.progress import ExecutionLimits, record_batch
from xfer_assets.errors import NotFoundError, TransientError, XferError, suggest_names
from xfer_assets.formats.dynamo_json import DynamoItem, ItemKey, KeySchema
from xfer_assets.stores import aws

PROBE_ITEM_COUNT = 2000
_MAX_BATCH_KEY_COUNT = 100
_INITIAL_THROTTLED_PAGE_ITEM_COUNT = 10
_MAX_PAGE_ITEM_COUNT = 1_000_000


def _bypass_response_parser(response_dict: dict[str, Any], customized_response_dict: dict[str, Any], **_: Any) -> None:
    """Bypass botocore's shape parser, which dominates a scan's CPU time. Binary values remain base64."""
    if response_dict["status_code"] == 200:
        body = response_dict["body"]
        customized_response_dict.update(orjson.loads(body), Bytes=len(body))
        response_dict["body"] = b"{}"


def _to_attribute_value(attribute_type: str, encoded_value: str) -> dict[str, Any]:
    return {attribute_type: b64decode(encoded_value) if attribute_type == "B" else encoded_value}


def _to_request_key(key: DynamoItem) -> DynamoItem:
    return {
        attribute_name: _to_attribute_value(*next(iter(attribute_value.items())))
        for attribute_name, attribute_value in key.items()
    }


@dataclass(frozen=True)
class TableDescription:
    """Table metadata. DynamoDB updates `item_count` and `size_bytes` only every few hours."""

    schema: KeySchema
    item_count: int
    size_bytes: int


@dataclass(frozen=True)
class Table:
    name: str
    limits: ExecutionLimits = field(default_factory=ExecutionLimits)
    read_units_per_second: float | None = None

    def __str__(self) -> str:
        return f"the table {self.name!r}"

    @property
    def effective_limits(self) -> ExecutionLimits:
        """Return `limits` with a byte rate if read units are limited: `ProgressTracker` counts them as bytes."""
        if self.read_units_per_second and not self.limits.megabytes_per_second:
            return replace(self.limits, megabytes_per_second=1e6)
        return self.limits

    def fetch_description(self) -> TableDescription:
        table = self._call_operation("describe_table", TableName=self.name)["Table"]
        types_by_attribute = {
            definition["AttributeName"]: definition["AttributeType"] for definition in table["AttributeDefinitions"]
        }
        key_elements = sorted(table["KeySchema"], key=lambda element: element["KeyType"] != "HASH")
        schema = {element["AttributeName"]: types_by_attribute[element["AttributeName"]] for element in key_elements}
        return TableDescription(schema, table.get("ItemCount", 0), table.get("TableSizeBytes", 0))

    def is_small(self) -> bool:
        """Return whether a scan of `PROBE_ITEM_COUNT` items covers the table. The description may be hours stale."""
        response = self._call_operation("scan", TableName=self.name, Select="COUNT", Limit=PROBE_ITEM_COUNT)
        return "LastEvaluatedKey" not in response

    def scan_segment(
        self, segment_index: int, segment_count: int, attribute_names: list[str]
    ) -> Iterator[dict[str, Any]]:
        """Yield the pages of segment `segment_index`, projected to `attribute_names`, if any. Pages may be empty."""
        request: dict[str, Any] = {"Segment": segment_index, "TotalSegments": segment_count}
        if attribute_names:
            # Aliases escape reserved words.
            aliases = {f"#{index}": attribute_name for index, attribute_name in enumerate(attribute_names)}
            request |= {"ProjectionExpression": ",".join(aliases), "ExpressionAttributeNames": aliases}
        if self.effective_limits.is_throttled:
            request["Limit"] = _INITIAL_THROTTLED_PAGE_ITEM_COUNT
        while True:
            page = self._call_read_operation("scan", TableName=self.name, **request)
            record_batch(page["Count"], page["Cost"])
            yield page
            if "LastEvaluatedKey" not in page:
                return
            request["ExclusiveStartKey"] = _to_request_key(page["LastEvaluatedKey"])
            if self.effective_limits.is_throttled and page["Count"]:
                request["Limit"] = self.effective_limits.compute_batch_row_count(
                    _MAX_PAGE_ITEM_COUNT, page["Cost"] / page["Count"]
                )

    def get_items(self, schema: KeySchema, keys: list[ItemKey]) -> list[DynamoItem]:
        """Return the existing items for `keys`, unordered, using strongly consistent reads."""
        items: list[DynamoItem] = []

        def request_items(requested_keys: list[DynamoItem]) -> list[DynamoItem]:
            request = {self.name: {"Keys": requested_keys, "ConsistentRead": True}}
            response = self._call_read_operation("batch_get_item", RequestItems=request)
            record_batch(0, response["Cost"])
            # The response contains only this table, keyed by either its name or its ARN.
            items.extend(item for table_items in response["Responses"].values() for item in table_items)
            unprocessed_requests = response.get("UnprocessedKeys", {}).values()
            return [_to_request_key(key) for table_request in unprocessed_requests for key in table_request["Keys"]]

        distinct_keys = dict.fromkeys(tuple(key[attribute_name] for attribute_name in schema) for key in keys)
        request_keys = [
            dict(zip(schema, map(_to_attribute_value, schema.values(), key_values, strict=True), strict=True))
            for key_values in distinct_keys
        ]
        batch_key_count = self.effective_limits.compute_batch_row_count(_MAX_BATCH_KEY_COUNT, self._bytes_per_read_unit)
        for offset in range(0, len(request_keys), batch_key_count):
            retry_unprocessed_items(
                request_items, request_keys[offset : offset + batch_key_count], self._build_throttling_error
            )
        return items

    def _build_throttling_error(self) -> TransientError:
        return TransientError(
            f"DynamoDB repeatedly returned unprocessed keys for {self}",
            f"Decrease `read_units_per_second` (currently {self.read_units_per_second or 'unlimited'}) "
            "or increase the table's capacity, and rerun the partition.",
        )

    def has_partition(self, attribute_name: str, attribute_type: str, key_value: str) -> bool:
        """Return whether any item has `key_value` in the partition key `attribute_name`.

        The read is strongly consistent.
        """
        response = self._call_read_operation(
            "query",
            TableName=self.name,
            KeyConditionExpression="#k = :v",
            ExpressionAttributeNames={"#k": attribute_name},
            ExpressionAttributeValues={":v": _to_attribute_value(attribute_type, key_value)},
            ConsistentRead=True,
            Limit=1,
        )
        record_batch(0, response["Cost"])
        return bool(response["Items"]) or "LastEvaluatedKey" in response

    @property
    def _bytes_per_read_unit(self) -> float:
        units_per_second = self.read_units_per_second
        return (self.effective_limits.megabytes_per_second or 0) * 1e6 / units_per_second if units_per_second else 0

    def _call_read_operation(self, operation: str, **request: Any) -> dict[str, Any]:
        """Return the response of `operation`, with two additional keys.

        `Units` is the consumed read capacity, and `Cost` is the byte count to report to the rate limiter.
        """
        response = self._call_operation(operation, ReturnConsumedCapacity="TOTAL", **request)
        consumed_capacity = response.get("ConsumedCapacity", [])
        read_units = sum(
            capacity["CapacityUnits"]
            for capacity in (consumed_capacity if isinstance(consumed_capacity, list) else [consumed_capacity])
        )
        cost_bytes = max(response["Bytes"], round(read_units * self._bytes_per_read_unit))
        return response | {"Units": read_units, "Cost": cost_bytes}

    def _call_operation(self, operation: str, **request: Any) -> dict[str, Any]:
        # The pool size also gives this client a distinct cache key, so its hook affects no other client.
        client = aws.get_client("dynamodb", parameter_validation=False, max_pool_connections=2)
        client.meta.events.register("before-parse.dynamodb", _bypass_response_parser, unique_id=__name__)
        try:
            return aws.call_operation(client, operation, self, **request)
        except aws.RequestError as error:
            if error.code != "ResourceNotFoundException":
                raise
        try:
            table_names = aws.call_operation(client, "list_tables", self)["TableNames"]
        except XferError:  # the role may lack the ListTables permission
            table_names = []
        raise NotFoundError(
            f"Table {self.name!r} does not exist in {client.meta.region_name}", suggest_names(self.name, table_names)
        )
