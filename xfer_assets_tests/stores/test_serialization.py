import json
from collections import Counter
from datetime import UTC, date, datetime

import numpy as np
import pytest
from bson import Decimal128, Int64, ObjectId, Regex, Timestamp

from xfer_assets.codec.schema import Column, RowError, Schema
from xfer_assets.errors import XferError
from xfer_assets.stores.objects import parse_location
from xfer_assets.stores.objects.serialization import deserialize_value, serialize_value

DIRECTORY = parse_location("s3://lake/work")


@pytest.mark.parametrize(
    "value",
    [
        [None, True, 1 << 70, float("inf"), "\ud800\0", b"\xff", ["bytes", 0, 1], [], [b"", b"ab"]],
        {3: RowError("a", "b"), (1, 2): frozenset({b"x"}), "set": {"a"}, "counts": Counter(a=2)},
        (range(1, 9, 2), date(2024, 3, 1), datetime(2024, 3, 1, 0, 0, 0, 1, UTC)),
        [Int64(1), ObjectId(bytes(12)), Timestamp(1, 2), Decimal128("1.0"), Regex("a")],
        Schema((Column("a", "date", ("yyyy",)),), "Asia/Tokyo"),
        np.array([(1, True)], [("count", "<u8"), ("flag", "?")]),
    ],
)
def test_round_trip_preserves_value_and_type(value):
    assert repr(deserialize_value(serialize_value(value, DIRECTORY), DIRECTORY)) == repr(value)


@pytest.mark.parametrize(
    "tree",
    [
        ["record", "pathlib", "Path", ["dict", ["list"], ["list"]]],
        ["record", "xfer_assets.engine.progress", "count_available_cpus", ["dict", ["list"], ["list"]]],
        ["record", "xfer_assets.stores.objects.local", "LocalPath", ["dict", ["list", "path"], ["list", "/"]]],
        ["record", "xfer_assets.engine.unknown", "Stage", ["dict", ["list"], ["list"]]],
        ["path", "/"],
        ["bytes", 0, 5],
        {},
    ],
)
def test_type_outside_allow_list_or_truncated_data_is_rejected(tree):
    tree_json = json.dumps(tree).encode()
    with pytest.raises(XferError, match="A work file in s3://lake/work is invalid"):
        deserialize_value(len(tree_json).to_bytes(8) + tree_json, DIRECTORY)
