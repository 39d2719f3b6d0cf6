"""Schema inference and conversion, through real Parquet files."""

import io
import json
import math
import re
import subprocess
import sys
import uuid
from datetime import UTC, datetime
from decimal import Decimal

import bson
import pyarrow.parquet as pq
import pytest
from bson import Binary, DatetimeMS, Decimal128, Int64, ObjectId, json_util
from hypothesis import given, settings
from hypothesis import strategies as st

from xfer_assets.codec.column_types import EMPTY_SCHEMA, ColumnType, apply_pins
from xfer_assets.codec.type_inference import merge_schema
from xfer_assets.engine.progress import ExecutionLimits
from xfer_assets.engine.stream import ReadPlan
from xfer_assets.errors import XferError
from xfer_assets.formats.arrow_shards import profile_plan
from xfer_assets.formats.bson import to_batch
from xfer_assets.formats.parquet import ParquetFormat
from xfer_assets_tests.codec.test_json_encoder import build_raw_document, common_values, rare_values
from xfer_assets_tests.io_managers.test_dataframes import DocumentShard

JSON_OPTIONS = json_util.RELAXED_JSON_OPTIONS.with_options(datetime_conversion=bson.DatetimeConversion.DATETIME_MS)
SAMPLE_TIMESTAMP = datetime(2024, 3, 1, 12, tzinfo=UTC)
PIN_TYPE_NAMES = ["objectid", "long", "double", "decimal", "bool", "date", "bytes", "json", "array"]

key_strategy = st.sampled_from(
    ["a", "a", "a", "b", "A", "a_2", "", "a.b", "a[0]", "\\", "$x", "é", "7", "dt", "_rescued"]
)
number_strategy = st.one_of(
    st.integers(-9, 9),
    st.integers(-(2**63), 2**63 - 1),
    st.floats(),
    st.integers(-9999, 9999).map(lambda cents: cents / 100),
    st.builds("{}E{}".format, st.integers(-(10**34) + 1, 10**34 - 1), st.integers(-40, 30)).map(Decimal128),
    st.sampled_from(["NaN", "-Infinity", "0E-6176", "1.10"]).map(Decimal128),
)
value_strategy = st.recursive(
    st.one_of(number_strategy, common_values, rare_values, st.uuids().map(Binary.from_uuid)),
    lambda children: st.lists(children, max_size=3) | st.dictionaries(key_strategy, children, max_size=3),
    max_leaves=5,
)
partition_strategy = st.one_of(
    st.lists(st.dictionaries(key_strategy, value_strategy, max_size=4), max_size=3),
    st.lists(st.fixed_dictionaries({"a": number_strategy}), max_size=3),
)


def infer_schema(*partitions):
    schema = EMPTY_SCHEMA
    for documents in partitions:
        plan = ReadPlan([DocumentShard([document]) for document in documents])
        statistics = profile_plan(plan, ExecutionLimits(1))
        schema = merge_schema(schema, statistics)
        assert merge_schema(schema, statistics) == schema
    return schema


def convert_documents(documents, schema):
    file_format = ParquetFormat(schema)
    batch = file_format.encode(to_batch(b"".join(map(bson.encode, documents))))
    file_content = b"".join(block.data for block, _ in file_format.assemble_file([(batch, len(batch.data))]))
    table = pq.ParquetFile(io.BytesIO(file_content)).read()
    table.validate(full=True)
    return table


def rebuild_value(value, column_type):
    """A reader's implementation of the documented rules, independent of `restore_documents`."""
    if value is None:
        return None
    if column_type.item:
        return [rebuild_value(element, column_type.item) for element in value]
    if column_type.fields:
        return {field.key: rebuild_value(value[field.name], field.type) for field in column_type.fields}
    if column_type.type_name in ("json", "struct"):
        return json_util.loads(value, json_options=JSON_OPTIONS)
    converters = {"objectid": ObjectId, "date": DatetimeMS, "uuid": lambda text: Binary.from_uuid(uuid.UUID(text))}
    return converters.get(column_type.type_name, lambda value: value)(value)


def rebuild_document(row, schema):
    document = rebuild_value(row, schema) if schema.fields else {}
    for path, value in json.loads(row["_rescued"] or "{}").items():
        segments = re.findall(r"\[(\d+)\]|\.((?:\\.|[^.\[])*)", f".{path}")
        *parent_segments, last_segment = (
            int(index) if index else re.sub(r"\\(.)", r"\1", key) for index, key in segments
        )
        parent = document
        for segment in parent_segments:
            parent = parent[segment]
        assert (parent[last_segment] if isinstance(parent, list) else parent.get(last_segment)) is None
        parent[last_segment] = json_util.loads(json.dumps(value), json_options=JSON_OPTIONS)
    return document


def normalize_value(value):
    """Drop null fields. Numbers compare by value, and a double with a fraction by its shortest decimal text."""
    if isinstance(value, bson.DBRef):  # in BSON it is an ordinary document
        value = dict(value.as_doc())
    if isinstance(value, dict):
        return {key: normalize_value(child) for key, child in value.items() if child is not None}
    if isinstance(value, list):
        return list(map(normalize_value, value))
    if isinstance(value, Decimal128):
        value = value.to_decimal()
    elif isinstance(value, float):
        value = Decimal(value if value.is_integer() else repr(value))
    if isinstance(value, int | Decimal) and not isinstance(value, bool):
        return "number", "NaN" if math.isnan(value) else value
    return type(value), value


@settings(max_examples=200)
@given(
    partition_strategy,
    partition_strategy,
    st.dictionaries(st.sampled_from(["a", "b", "a.a"]), st.sampled_from(PIN_TYPE_NAMES)),
)
def test_non_null_values_round_trip_through_typed_and_rescued_columns(first_partition, second_partition, pins):
    schema = apply_pins(infer_schema(first_partition, second_partition), pins)[0]
    assert ColumnType.from_dict(json.loads(json.dumps(schema.to_dict()))) == schema
    expected = normalize_value(
        [bson.decode(bson.encode(document), JSON_OPTIONS) for document in first_partition + second_partition]
    )
    table = convert_documents(first_partition + second_partition, schema)
    assert normalize_value([rebuild_document(row, schema) for row in table.to_pylist()]) == expected
    restored_documents = b"".join(ParquetFormat(schema).restore_documents(batch).data for batch in table.to_batches())
    assert normalize_value(bson.decode_all(restored_documents, JSON_OPTIONS)) == expected


@pytest.mark.parametrize(
    ("partition_values", "expected_type", "rescued_count"),
    [
        ([[1, Int64(2**63 - 1)]], "long", 0),
        ([[1], [0.5]], "double", 0),
        ([[2**53 + 1], [0.5]], "long", 1),
        ([[0.5], [2**53 + 1]], "double", 1),
        ([[1], [19.99], [Decimal128("0.10")]], "decimal(38,9)", 0),
        ([[1 / 3], [Decimal128("0.1234567890123456789012")]], "double", 1),
        ([[Decimal128("1.5")], [Decimal128("1E-18")]], "decimal(38,18)", 0),
        ([[Decimal128("1E+25")], [Decimal128("1E-18")]], "decimal(38,9)", 1),
        ([[Decimal128("1.5")], [Decimal128("NaN"), 1, 2]], "decimal(38,9)", 1),
        ([[1] * 100 + ["n/a"]], "long", 1),
        ([[1] * 99 + ["n/a"]], "json", 0),
        ([[1], ["a", "b"]], "long", 2),
        ([[None]], "null", 0),
        ([[None], [True]], "bool", 0),
        ([[{}]], "empty struct", 0),
        ([[[1]], [{"a": 1}]], "array", 1),
        ([[SAMPLE_TIMESTAMP], [DatetimeMS(2**62)]], "date", 1),
        ([[Binary.from_uuid(uuid.UUID(int=1))]], "uuid", 0),
        ([[b"bytes"]], "json", 0),
        ([[{str(ObjectId()): 1}]], "json", 0),
        ([[{}], [{"2024-03-01": 1}]], "json", 0),
        ([[{f"{first_letter}{second_letter}": 1} for first_letter in "ghijk" for second_letter in "lmnop"]], "json", 0),
        ([[{f"field_{index}": 1 for index in range(300)}], [{"extra": 1}]], "struct", 0),
    ],
)
def test_values_determine_inferred_type_and_rescued_count(partition_values, expected_type, rescued_count):
    partitions = [[{"v": value} for value in values] for values in partition_values]
    schema = infer_schema(*partitions)
    assert schema.describe_columns()["v"] == expected_type
    table = convert_documents([document for documents in partitions for document in documents], schema)
    assert len(table["_rescued"].drop_null()) == rescued_count


def test_colliding_names_are_distinct_and_stable():
    schema = infer_schema([{"id": 1, "ID": 2, "dt": 3, "_rescued": 4, "": 5}], [{"ID_2": 6, "Id": 7}])
    expected_names = ["id", "ID_2", "dt_2", "_rescued_2", "_2", "ID_2_2", "Id_3"]
    assert [field.name for field in schema.fields] == expected_names


def test_top_level_data_keys_are_rescued_and_deep_values_are_json():
    deep_value = 1
    for _ in range(90):
        deep_value = {"a": deep_value}
    documents = [{"deep": deep_value, f"2024-03-{day_of_month:02}": day_of_month} for day_of_month in range(1, 30)]
    table = convert_documents(documents, schema := infer_schema(documents))
    assert table.column_names == ["deep", "_rescued"]
    assert [normalize_value(rebuild_document(row, schema)) for row in table.to_pylist()] == normalize_value(documents)


def test_pins_traverse_arrays_and_report_unmatched_paths():
    object_id = ObjectId()
    documents = [{"items": [{"price": 19.99}, {"price": "free"}], "refs": [object_id, "a"]}]
    schema, unmatched_paths = apply_pins(
        infer_schema(documents), {"items.price": "decimal", "refs[]": "string", "x": "int"}
    )
    assert unmatched_paths == ["x"]
    assert convert_documents(documents, schema).to_pylist() == [
        {
            "items": [{"price": Decimal("19.99")}, {"price": None}],
            "refs": [str(object_id), "a"],
            "_rescued": '{"items[1].price":"free"}',
        }
    ]


@pytest.mark.parametrize("texts", [[b"\xff"], [b"\xc3", b"\xa9"]])
def test_invalid_utf8_error_names_the_field_and_id(texts):
    elements = [b"\2v\0" + (len(text) + 1).to_bytes(4, "little") + text + b"\0" for text in texts]
    raw_documents = b"".join(build_raw_document(b"\x10_id\0\7\0\0\0", element) for element in elements)
    with pytest.raises(XferError, match="Field 'v' of the document with _id 7 is not valid UTF-8"):
        ParquetFormat(infer_schema([{"_id": 1, "v": "a"}])).encode(to_batch(raw_documents))


def test_worker_modules_import_neither_pyarrow_nor_pandas():
    script = "import sys, xfer_assets.datasets.dataset, xfer_assets.formats.arrow_shards; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"pyarrow", "pandas"} & set(modules)
