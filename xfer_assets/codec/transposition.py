"""Transpose BSON documents to columns. A column is a concatenation of BSON elements with empty names, one per row."""

from typing import Final, final

from librt.strings import BytesWriter, read_i32_le, read_i64_le, write_i64_le
from mypy_extensions import i64

from xfer_assets.codec.bson import (
    TYPE_DATE,
    TYPE_DOUBLE,
    TYPE_INT32,
    TYPE_INT64,
    TYPE_NULL,
    find_cstring_end,
    find_document_end,
    find_value_end,
    is_supported_date,
    matches_slice,
)

NAT_VALUE: Final = -(2**63)  # NumPy's NaT
_ELEMENT_HEADER_BYTES: Final = 2


@final
class _ColumnWriter:
    def __init__(self, field_name: bytes) -> None:
        self.name = field_name
        self.output = BytesWriter()
        self.row_count: i64 = 0
        self.last_element_offset: i64 = 0
        self.next_column: _ColumnWriter | None = None  # the predicted next field; avoids a dict lookup

    def resize(self, row_count: i64) -> None:
        """Append nulls up to `row_count`, or remove the last element so that a duplicate key overwrites it."""
        if self.row_count > row_count:
            self.output.truncate(self.last_element_offset)
        while self.row_count < row_count:
            self.output.write(b"\x0a\0")
            self.row_count += 1
        self.row_count = row_count


def transpose_documents(bson_data: bytes) -> tuple[int, dict[str, bytes]]:
    """Return the row count, and a column per top-level field in order of first appearance. Missing fields are null."""
    columns: dict[bytes, _ColumnWriter] = {}
    root = _ColumnWriter(b"")
    row_count: i64 = 0
    offset: i64 = 0
    while offset < len(bson_data):
        limit = find_document_end(bson_data, offset, len(bson_data)) - 1
        offset, previous_column = offset + 4, root
        while offset < limit:
            start = find_cstring_end(bson_data, offset + 1, limit)
            end = find_value_end(bson_data, bson_data[offset], start, limit)
            column = previous_column.next_column
            if column is None or not matches_slice(bson_data, offset + 1, start - 1, column.name):
                field_name = bson_data[offset + 1 : start - 1]
                if field_name not in columns:
                    columns[field_name] = _ColumnWriter(field_name)
                previous_column.next_column = column = columns[field_name]
            column.resize(row_count)
            output = column.output
            column.last_element_offset, column.row_count = len(output), row_count + 1
            output.append(bson_data[offset])
            output.append(0)
            output.write(bson_data[start:end])
            offset, previous_column = end, column
        offset, row_count = limit + 1, row_count + 1
    for column in columns.values():
        column.resize(row_count)
        column.next_column = None  # breaks reference cycles
    return row_count, {field_name.decode(): column.output.getvalue() for field_name, column in columns.items()}


def pack_column(column: bytes) -> tuple[int, bool, bytes]:
    """Return the BSON type of `column`, whether it has nulls, and its values as 8 little-endian bytes each.

    The type is TYPE_INT64 or TYPE_DOUBLE without nulls, or TYPE_DATE within the range of `datetime`, with
    `NAT_VALUE` for null. For any other column it is 0.
    """
    output = BytesWriter()
    column_type: i64 = 0
    offset: i64 = 0
    has_nulls = False
    while offset < len(column):
        bson_type: i64 = column[offset]
        offset += _ELEMENT_HEADER_BYTES
        if bson_type == TYPE_NULL:
            has_nulls = True
            write_i64_le(output, NAT_VALUE)
            continue
        if bson_type == TYPE_INT32:
            packed_value, offset, bson_type = i64(read_i32_le(column, offset)), offset + 4, TYPE_INT64
        elif bson_type in (TYPE_INT64, TYPE_DOUBLE, TYPE_DATE):
            packed_value, offset = read_i64_le(column, offset), offset + 8
        else:
            return 0, False, b""
        is_valid = bson_type != TYPE_DATE or is_supported_date(packed_value)
        if not is_valid or (column_type and column_type != bson_type):
            return 0, False, b""
        column_type = bson_type
        write_i64_le(output, packed_value)
    if has_nulls and column_type != TYPE_DATE:
        return 0, False, b""
    return column_type, has_nulls, output.getvalue()
