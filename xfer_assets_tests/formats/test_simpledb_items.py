from datetime import UTC, datetime

import bson
import pytest
from bson import Decimal128, Int64, ObjectId, Timestamp
from bson.datetime_ms import DatetimeMS

from xfer_assets.codec.schema import Column
from xfer_assets.formats.simpledb_items import ItemMapping
from xfer_assets.formats.sortable import encode


def convert_to_item(document, *columns, item_name="id"):
    return ItemMapping(item_name, columns).convert_document(bson.encode(document))


@pytest.mark.parametrize(
    "value", ["", "é" * 512, -7, Int64(7), 1.5, True, b"\0", ObjectId(), datetime(1, 1, 1, tzinfo=UTC)]
)
def test_value_is_stored_in_sortable_encoding(value):
    assert convert_to_item({"id": "a", "v": value}) == ("a", [("v", encode(value))], [])


def test_arrays_become_multiple_values_and_nulls_become_null_attributes():
    document = {"id": 42, "tags": ["a", "b"], "empty": [], "null": None}
    assert convert_to_item(document) == ("42", [("tags", "a"), ("tags", "b")], ["empty", "null"])


def test_dotted_columns_become_attributes_and_other_structures_become_json():
    document = {"a": {"id": 1.0, "b": "x"}, "j": [1, 1], "o": {"k": 1}, "t": Timestamp(1, 2)}
    item = convert_to_item(document, Column("a.b"), Column("j", "json"), item_name="a.id")
    assert item.name == "1"
    assert dict(item.attribute_pairs) == {
        "a.b": "x",
        "j": "[1,1]",
        "o": '{"k":1}',
        "t": '{"$timestamp":{"t":1,"i":2}}',
    }


@pytest.mark.parametrize(
    ("fields", "column", "reason"),
    [
        ({"v": "é" * 513}, "v", "1,026 bytes"),
        ({"id": "é" * 513}, "id", "item name is"),
        ({"n" * 1025: 1}, "n" * 1025, "attribute name is"),
        ({"": 1}, "", "attribute name is empty"),
        ({"v": list(range(257))}, "", "257 values"),
        ({"v": ["a", "a"]}, "v", "duplicate value"),
        ({"v": [None]}, "v", "null item"),
        ({"v": "bell\a"}, "v", "U+0007"),
        ({"v": float("nan")}, "v", "not finite"),
        ({"v": Decimal128("1E-2000")}, "v", "2,021 bytes"),
        ({"v": DatetimeMS(2**50)}, "v", "years 1 to 9999"),
        ({"id": " "}, "id", "blank"),
        ({"id": None}, "id", "blank"),
        ({"id": ["a"]}, "id", "scalar value"),
        ({"v": None}, "", "only its item name"),
    ],
    ids=lambda parameter: str(parameter)[:20],
)
def test_unsupported_value_returns_row_error_without_truncation(fields, column, reason):
    row_error = convert_to_item({"id": "a", "v": 1} | fields)
    assert row_error.column == column
    assert reason in row_error.reason
