import math
import subprocess
import sys
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal

import bson
import dagster as dg
import pandas as pd
import pytest
from bson import Binary, Code, DatetimeMS, DBRef, Decimal128, Int64, MinKey, ObjectId, Regex, Timestamp
from hypothesis import given
from hypothesis import strategies as st

from xfer_assets import MongoExport, MongoReport, build_definitions
from xfer_assets.codec.transposition import transpose_documents
from xfer_assets.engine.columns import Table
from xfer_assets.engine.documents import CODEC_OPTIONS
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.engine.shards import Batch
from xfer_assets.engine.stream import ReadPlan, Stream
from xfer_assets.stores.objects import parse_location
from xfer_assets_tests.support.docs import extract_code_blocks

NOON = datetime(2024, 3, 1, 12, tzinfo=UTC)
MAX_INT64 = 2**63 - 1
RARE_VALUES = [Code("f", {}), Regex("a", "i"), MinKey(), Timestamp(0, 0), Binary(b"", 5), DBRef("a", 1)]
VALUE_STRATEGY_SAMPLER = st.sampled_from(
    [
        st.none(),
        st.booleans(),
        st.integers(-(2**63), MAX_INT64),
        st.integers(-9, 9).map(Int64),
        st.floats(),
        st.binary(min_size=12, max_size=12).map(ObjectId),
        st.sampled_from(RARE_VALUES),
        st.text("ab1", max_size=2),
        st.integers(-(2**46), 2**48).map(DatetimeMS),
        st.lists(st.integers(0, 1), min_size=2, max_size=2),
    ]
)


@dataclass
class DocumentShard:
    documents: list

    def iter_batches(self):
        yield Batch(b"".join(map(bson.encode, self.documents)), len(self.documents))


def build_stream(documents, shard_row_count):
    start_offsets = range(0, len(documents), shard_row_count)
    shards = [DocumentShard(documents[offset : offset + shard_row_count]) for offset in start_offsets]
    return Stream([DailyPartition.get_today()], lambda partition: ReadPlan(shards))


def build_column(*values):
    return build_stream([{"v": value} for value in values], 2).frame()["v"]


@given(st.lists(st.dictionaries(st.sampled_from(["a", "ab", "", "é"]), st.text("xy", max_size=2)), min_size=1))
def test_fields_in_any_order_are_transposed_to_their_columns(documents):
    frame = build_stream(documents, 100).frame()
    assert len(frame) == len(documents)
    assert list(frame) == list(dict.fromkeys(field_name for document in documents for field_name in document))
    for field_name in frame:
        actual = [None if pd.isna(value) else value for value in frame[field_name]]
        assert actual == [document.get(field_name) for document in documents]


def test_last_value_of_duplicate_key_is_used():
    bson_bytes = bson.encode({"a": "first", "b": 1}).replace(b"b\0", b"a\0") + bson.encode({"a": 2})
    assert Table.from_bson(transpose_documents(bson_bytes)).columns["a"].values.tolist() == [1, 2]


@pytest.mark.parametrize("milliseconds", [-(2**63), -62_135_596_800_001, 253_402_300_800_000])
def test_date_outside_datetime_range_is_preserved(milliseconds):
    assert build_column(DatetimeMS(milliseconds), None).tolist() == [DatetimeMS(milliseconds), None]


@given(
    st.lists(VALUE_STRATEGY_SAMPLER, min_size=1, max_size=3).flatmap(
        lambda strategies: st.lists(st.one_of(strategies), min_size=1)
    )
)
def test_dataframe_conversion_preserves_values(values):
    for value, actual in zip(values, build_column(*values).tolist(), strict=True):
        if value is None:
            assert pd.isna(actual)
        elif isinstance(value, DatetimeMS) and not isinstance(actual, DatetimeMS):
            assert actual == value.as_datetime(CODEC_OPTIONS)
        else:
            assert actual == value or (math.isnan(actual) and math.isnan(value))
            assert isinstance(actual, bool) == isinstance(value, bool)


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([1, MAX_INT64], "int64"),
        ([None, MAX_INT64], "Int64"),
        ([1, 0.5], "float64"),
        ([None, 0.5], "Float64"),
        ([None, math.nan], "object"),
        ([2**53 + 1, 0.5], "object"),
        ([True, None], "boolean"),
        ([True, 1], "object"),
        ([NOON, None, None, None, datetime(1, 1, 1)], "datetime64[ms, UTC]"),
        ([NOON, "2024-03-01"], "object"),
    ],
)
def test_column_has_the_narrowest_lossless_dtype(values, dtype):
    assert str(build_column(*values).dtype) == dtype


@pytest.mark.parametrize("value", [[NOON], {"at": NOON}, NOON])
def test_datetime_is_timezone_aware_in_mixed_and_nested_values(value):
    assert build_column("text", value).tolist() == ["text", value]


@pytest.mark.parametrize("shard_row_count", [7, 300, 2000])
def test_concatenated_chunks_equal_the_full_frame_with_sparse_fields(shard_row_count):
    documents = [{"on": NOON, **({f"at_{index}": index} if index in (0, 700, 1299) else {})} for index in range(1300)]
    stream = build_stream(documents, shard_row_count)
    full_frame, chunks = stream.frame(), list(stream.frames(600))
    assert [len(chunk) for chunk in chunks] == [600, 600, 100]
    pd.testing.assert_frame_equal(pd.concat(chunks).astype(full_frame.dtypes), full_frame)
    assert full_frame["at_700"].dropna().to_dict() == {700: 700}
    assert build_stream([], 1).frame().empty


def test_every_dataset_format_loads_as_a_dataframe(db, tmp_path):
    ids = [ObjectId(), ObjectId()]
    db.orders.insert_one({"_id": ids[0], "at": NOON, "n": MAX_INT64, "sum": Decimal128("0.10")})
    db.orders.insert_one({"_id": ids[1], "at": NOON})
    source = {"database": db.name, "collection": "orders", "date_field": "at"}
    common_settings = {"start_date": "2024-03-01", "source": source, "destination": str(tmp_path)}
    export = MongoExport(name="orders", **common_settings)
    report = MongoReport(name="report", database=db.name, **common_settings)
    asset_keys = [*map(export.asset_key, ["raw", "ndjson"]), *map(report.asset_key, ["collection", "csv"])]
    frames = []

    @dg.asset(partitions_def=export.partitions, ins={key.path[1]: dg.AssetIn(key) for key in asset_keys})
    def collect_frames(
        raw: pd.DataFrame, ndjson: pd.DataFrame, collection: pd.DataFrame | None, csv: pd.DataFrame
    ) -> None:
        frames.extend([raw, ndjson, collection, csv])

    definitions = build_definitions(export, report)
    dg.materialize([*definitions.assets, collect_frames], resources=definitions.resources, partition_key="2024-03-01")
    *typed_frames, csv_frame = frames
    for actual in typed_frames:
        assert actual.to_dict("list") == {
            "_id": ids,
            "at": [NOON, NOON],
            "n": [MAX_INT64, None],
            "sum": [Decimal("0.10"), None],
        }
    assert csv_frame.iloc[0].tolist() == [str(ids[0]), "2024-03-01T12:00:00Z", str(MAX_INT64), "0.10"]
    with pytest.raises(dg.Failure, match="has no committed manifest"):
        assets = [*definitions.assets, collect_frames]
        dg.materialize(assets, resources=definitions.resources, partition_key="2024-03-02", selection=[collect_frames])


def test_pandas_is_imported_lazily():
    script = "import sys; from xfer_assets import *; sys.exit('pandas' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.filterwarnings("error:.*varying BackfillPolicies")
def test_documented_examples_run(db, s3):
    partition = DailyPartition.get_today() - 1
    db.orders.insert_many({"created_at": partition.start, "total": total} for total in (50, 150.5))
    code = "\n".join(extract_code_blocks("docs/python.md", "python")).replace("2026-12-01", partition.key)
    namespace = {}
    exec(code.replace('"shop"', repr(db.name)).replace("s3://lake", s3), namespace)
    run_result = namespace["defs"].resolve_job_def("everything").execute_in_process(partition_key=partition.key)
    step_keys = [event.step_key for event in run_result.get_step_success_events()]
    assert step_keys[:2] == ["settled", "orders__raw"]
    assert (run_result.output_for_node("revenue"), run_result.output_for_node("large_orders")) == (200.5, 1)
    assert (parse_location(s3) / f"exports/orders/raw/dt={partition}").list_directory()[0]
