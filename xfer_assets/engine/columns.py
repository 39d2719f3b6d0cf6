"""Conversion of documents to columns. Workers transpose the BSON, and the parent decodes each value once."""

from array import array
from collections.abc import Iterator, Sequence
from datetime import datetime
from types import NoneType
from typing import Any, NamedTuple

import bson
from bson import Int64

from xfer_assets.codec.bson import TYPE_ARRAY, TYPE_DATE, TYPE_DOUBLE, TYPE_INT64, encode_document, encode_element
from xfer_assets.codec.transposition import NAT_VALUE, pack_column, transpose_documents
from xfer_assets.engine.batching import batch_by_size
from xfer_assets.engine.documents import CODEC_OPTIONS, EPOCH, MILLISECOND
from xfer_assets.engine.shards import Shard

_PACKED_TYPES: dict[int, type] = {TYPE_INT64: int, TYPE_DOUBLE: float, TYPE_DATE: datetime}
# Each column of a table has a fixed cost, so batches are merged until they have about 200 rows or 4 MiB.
_TABLE_BYTES = 4 << 20
_ROW_COST_BYTES = _TABLE_BYTES // 200

type BsonTable = tuple[int, dict[str, bytes]]  # the result of `transpose_documents`


class Column(NamedTuple):
    """A column's values and their types. A column of datetimes is packed as milliseconds."""

    value_types: set[type]
    packed_values: Sequence[Any]

    @classmethod
    def from_bson(cls, elements: bytes) -> Column:
        bson_type, has_nulls, packed_values = pack_column(elements)
        if value_type := _PACKED_TYPES.get(bson_type):
            value_types = {value_type, NoneType} if has_nulls else {value_type}
            return cls(value_types, array("d" if value_type is float else "q", packed_values))
        document = encode_document(encode_element(b"values", (TYPE_ARRAY, encode_document(elements))))
        return cls.from_values(bson.decode(document, CODEC_OPTIONS)["values"])

    @classmethod
    def from_values(cls, values: Sequence[Any]) -> Column:
        value_types = set(map(type, values))
        if value_types - {NoneType} == {datetime}:
            timestamps_ms = [(value - EPOCH) // MILLISECOND if value else NAT_VALUE for value in values]
            return cls(value_types, array("q", timestamps_ms))
        if Int64 in value_types:
            values = [int(value) if type(value) is Int64 else value for value in values]
            value_types = value_types - {Int64} | {int}
        return cls(value_types, values)

    @property
    def values(self) -> Sequence[Any]:
        if self.value_types - {NoneType} == {datetime}:
            return [None if value == NAT_VALUE else EPOCH + value * MILLISECOND for value in self.packed_values]
        return self.packed_values


class Table(NamedTuple):
    """A column for each top-level field, in the order of their first appearance."""

    row_count: int
    columns: dict[str, Column]

    @classmethod
    def from_bson(cls, table: BsonTable) -> Table:
        row_count, columns = table
        return cls(row_count, {column_name: Column.from_bson(elements) for column_name, elements in columns.items()})

    def slice_rows(self, row_slice: slice) -> Table:
        columns = {
            column_name: Column.from_values(column._replace(packed_values=column.packed_values[row_slice]).values)
            for column_name, column in self.columns.items()
        }
        return Table(len(range(self.row_count)[row_slice]), columns)


def iter_bson_tables(shard: Shard) -> Iterator[BsonTable]:
    batches = (batch for batch in shard.iter_batches() if batch.row_count)
    for batch_group in batch_by_size(
        batches, _TABLE_BYTES, lambda batch: len(batch.data) + batch.row_count * _ROW_COST_BYTES
    ):
        yield transpose_documents(b"".join(batch.data for batch in batch_group))
