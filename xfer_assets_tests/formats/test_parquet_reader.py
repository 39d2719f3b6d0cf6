import io

import bson
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from xfer_assets.formats.parquet_reader import convert_batch, iter_serialized_batches


@pytest.mark.parametrize(
    ("key", "key_type"),
    [
        ({"a": 1}, pa.struct([("a", pa.int32())])),
        ([1], pa.list_(pa.field("element", pa.int32()))),
        (b"\xff", pa.binary()),
    ],
    ids=["struct", "list", "binary"],
)
def test_unconvertible_map_key_error_names_column_and_type(key, key_type):
    parquet_file, map_array = io.BytesIO(), pa.array([[(key, 2)], [], None], pa.map_(key_type, pa.int32()))
    pq.write_table(pa.table({"id": [1, 2, 3], "prices": map_array}), parquet_file)
    [(_, ipc_stream)] = iter_serialized_batches(parquet_file, [])
    row_error, *documents = convert_batch(ipc_stream, "UTC")
    assert row_error.column == "prices"
    assert f"map<{key_type}, int32" in row_error.reason
    assert list(map(bson.decode, documents)) == [{"id": 2, "prices": {}}, {"id": 3, "prices": None}]


@pytest.mark.parametrize(
    "array",
    [
        pa.UnionArray.from_sparse(pa.array([0], pa.int8()), [pa.array([1])]),
        pa.RunEndEncodedArray.from_arrays([1], [1]),
        pa.array([(1, 2, 3)], pa.month_day_nano_interval()),
    ],
    ids=["union", "run_end_encoded", "interval"],
)
def test_unsupported_arrow_type_error_names_column_and_type(array):
    batch, sink = pa.record_batch({"id": [1], "v": array}), io.BytesIO()
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch)
    [row_error] = convert_batch(sink.getvalue(), "UTC")
    assert row_error.column == "v"
    assert str(array.type) in row_error.reason and "no BSON equivalent" in row_error.reason
