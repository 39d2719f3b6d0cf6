"""Arrow record batches from the buffers that workers encode. This module imports pyarrow."""

from collections.abc import Iterator
from dataclasses import replace

import pyarrow as pa

from xfer_assets.codec.column_types import (
    DECIMAL,
    DOUBLE,
    EMPTY_SCHEMA,
    FINE_DECIMAL,
    LONG,
    RESCUED_COLUMN,
    ColumnType,
)
from xfer_assets.codec.type_inference import FieldStatistics, merge_schema
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.engine.stream import ReadPlan, Stream
from xfer_assets.formats.arrow_shards import ArrowShard, profile_plan

# Every other scalar type maps to an Arrow string.
_ARROW_TYPES_BY_NAME = {
    LONG: pa.int64(),
    DOUBLE: pa.float64(),
    DECIMAL: pa.decimal128(38, 9),
    FINE_DECIMAL: pa.decimal128(38, 18),
    "bool": pa.bool_(),
    "bytes": pa.binary(),
    "date": pa.timestamp("ms", "UTC"),
}


def build_arrow_schema(schema: ColumnType) -> pa.Schema:
    return pa.schema([*_build_arrow_fields(schema), pa.field(RESCUED_COLUMN, pa.string())])


def _build_arrow_fields(column_type: ColumnType) -> list[pa.Field]:
    return [pa.field(field.name, _build_arrow_type(field.type)) for field in column_type.fields]


def _build_arrow_type(column_type: ColumnType) -> pa.DataType:
    if column_type.item:
        return pa.list_(pa.field("element", _build_arrow_type(column_type.item)))
    if column_type.fields:
        return pa.struct(_build_arrow_fields(column_type))
    return _ARROW_TYPES_BY_NAME.get(column_type.type_name, pa.string())


def build_record_batch(encoded_buffers: bytes, arrow_schema: pa.Schema) -> pa.RecordBatch:
    """Wrap `encoded_buffers`, from `encode_arrow_buffers`, without a copy."""
    reader = _BufferReader(encoded_buffers)
    return pa.RecordBatch.from_arrays(list(map(reader.read_array, arrow_schema.types)), schema=arrow_schema)


class _BufferReader:
    def __init__(self, encoded_buffers: bytes) -> None:
        self._buffer, self._words, self._word_index = (
            pa.py_buffer(encoded_buffers),
            memoryview(encoded_buffers).cast("q"),
            0,
        )

    def read_array(self, arrow_type: pa.DataType) -> pa.Array:
        array_length = self._words[self._word_index]
        self._word_index += 1
        validity, offsets, values = self._read_buffer() or None, self._read_buffer(), self._read_buffer()
        if children := [self.read_array(arrow_type.field(index).type) for index in range(arrow_type.num_fields)]:
            buffers = [validity, offsets][: arrow_type.num_buffers]
            return pa.Array.from_buffers(arrow_type, array_length, buffers, children=children)
        buffers = [validity, offsets, values] if arrow_type.num_buffers == 3 else [validity, values]
        return pa.Array.from_buffers(arrow_type, array_length, buffers)

    def _read_buffer(self) -> pa.Buffer:
        size_bytes, start_offset = self._words[self._word_index], (self._word_index + 1) * 8
        self._word_index += 1 + (size_bytes + 7) // 8
        return self._buffer.slice(start_offset, size_bytes)


def iter_record_batches(stream: Stream, schema: ColumnType) -> Iterator[pa.RecordBatch]:
    """Convert the documents of `stream` under `schema`."""

    def create_read_plan(partition: DailyPartition) -> ReadPlan:
        plan = stream.create_read_plan(partition)
        return replace(plan, shards=[ArrowShard(shard, schema) for shard in plan.shards])

    arrow_schema = build_arrow_schema(schema)
    for batch in replace(stream, create_read_plan=create_read_plan).batches():
        if batch.row_count:
            yield build_record_batch(batch.data, arrow_schema)


def open_record_batch_reader(stream: Stream) -> pa.RecordBatchReader:
    """Read `stream` once to infer a schema from every document, and return a lazy reader under that schema."""
    statistics = FieldStatistics()
    for partition in stream.partitions:
        statistics.merge(profile_plan(stream.create_read_plan(partition), stream.limits))
    schema = merge_schema(EMPTY_SCHEMA, statistics)
    return pa.RecordBatchReader.from_batches(build_arrow_schema(schema), iter_record_batches(stream, schema))


def add_missing_columns(batch: pa.RecordBatch, arrow_schema: pa.Schema) -> pa.RecordBatch:
    """Return `batch` under `arrow_schema`, which differs only by additional columns, at any depth."""
    if batch.schema == arrow_schema:
        return batch
    return pa.RecordBatch.from_struct_array(batch.to_struct_array().cast(pa.struct(arrow_schema)))
