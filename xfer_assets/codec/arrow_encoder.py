"""Encode BSON documents as Arrow buffers under a given schema, in one pass and without pyarrow.

The output has, for each column in preorder, its length and its validity, offsets and values buffers. Each buffer has
a 64-bit size prefix and is padded to 8 bytes. `formats.arrow_batches` wraps them in arrays without a copy.
"""

from typing import Final, final

from librt.strings import BytesWriter, read_i32_le, read_i64_le, write_f64_le, write_i32_le, write_i64_le
from mypy_extensions import i32, i64, u8

from xfer_assets.codec.bson import (
    TYPE_ARRAY,
    TYPE_BINARY,
    TYPE_BOOLEAN,
    TYPE_DATE,
    TYPE_DOCUMENT,
    TYPE_DOUBLE,
    TYPE_INT32,
    TYPE_INT64,
    TYPE_NULL,
    TYPE_OBJECT_ID,
    TYPE_STRING,
    find_cstring_end,
    find_document_end,
    find_value,
    find_value_end,
    is_supported_date,
    is_uuid,
    matches_key,
)
from xfer_assets.codec.column_types import ColumnType, escape_key
from xfer_assets.codec.exact_numbers import convert_to_double, convert_to_units
from xfer_assets.codec.json_encoder import ExtendedJsonEncoder, encode_json_lines, format_json_value
from xfer_assets.codec.text_writers import write_hex, write_json_string, write_slice, write_uuid

# The types up to _NULL have an offsets buffer.
_STRING: Final = 0
_TEXT: Final = 1
_OBJECT_ID: Final = 2
_UUID: Final = 3
_JSON: Final = 4
_EMPTY_STRUCT: Final = 5
_BYTES: Final = 6
_NULL: Final = 7
_LONG: Final = 8
_DOUBLE: Final = 9
_DATE: Final = 10
_DECIMAL: Final = 11
_FINE_DECIMAL: Final = 12
_BOOL: Final = 13
_STRUCT: Final = 14
_ARRAY: Final = 15
_TYPE_NAMES: Final = [
    *["string", "text", "objectid", "uuid", "json", "", "bytes", "null", "long", "double", "date"],
    *["decimal(38,9)", "decimal(38,18)", "bool", "struct", "array"],
]
MAX_RESCUED_FIELDS: Final = 20


@final
class _RescuedValue:
    """A value that its column's type cannot represent. Each enclosing column prepends its segment to both paths."""

    def __init__(self, json_text: bytes) -> None:
        self.json_text = json_text
        self.path = ""
        self.column_path = ""  # without array indexes


@final
class _ColumnBuilder:
    def __init__(self, key: bytes, column_type: ColumnType, rescued_values: list[_RescuedValue]) -> None:
        self.key = key
        self.length: i64 = 0
        self.values = BytesWriter()
        self._type_code: i64 = _TYPE_NAMES.index(column_type.type_name)
        self._children = [
            _ColumnBuilder(field.key.encode(), field.type, rescued_values) for field in column_type.fields
        ]
        self._child_indexes = {child.key: index for index, child in enumerate(self._children)}
        if self._type_code == _ARRAY:
            assert column_type.item is not None
            self._children.append(_ColumnBuilder(b"", column_type.item, rescued_values))
        elif self._type_code == _STRUCT and not self._children:
            self._type_code = _EMPTY_STRUCT
        self._rescued_values = rescued_values
        self._json_encoder = ExtendedJsonEncoder("relaxed")
        self._null_indexes = BytesWriter()
        self._offsets = BytesWriter()
        write_i32_le(self._offsets, 0)

    def pad_nulls(self, length: i64) -> None:
        type_code = self._type_code
        while self.length < length:
            write_i32_le(self._null_indexes, i32(self.length))
            self.length += 1
            if type_code <= _NULL:
                write_i32_le(self._offsets, i32(len(self.values)))
            elif type_code <= _FINE_DECIMAL:
                write_i64_le(self.values, 0)
                if type_code >= _DECIMAL:
                    write_i64_le(self.values, 0)
            elif type_code == _BOOL:
                self.values.append(0)
            elif type_code == _ARRAY:
                write_i32_le(self._offsets, i32(self._children[0].length))

    def append_value(self, bson_data: bytes, bson_type: i64, start: i64, end: i64) -> None:
        type_code, values = self._type_code, self.values
        if bson_type == TYPE_STRING and type_code <= _TEXT:
            if bson_data[start + 4] & 0xC0 == 0x80:  # `write_buffers` validates only the concatenated strings
                bson_data[start + 4 : end].decode()
            write_slice(values, bson_data, start + 4, end - 1)
        elif bson_type == TYPE_INT32 and type_code == _LONG:
            write_i64_le(values, i64(read_i32_le(bson_data, start)))
        elif (bson_type == TYPE_DOUBLE and type_code == _DOUBLE) or (bson_type == TYPE_INT64 and type_code == _LONG):
            write_i64_le(values, read_i64_le(bson_data, start))
        elif bson_type == TYPE_DOCUMENT and type_code == _STRUCT:
            self.append_fields(bson_data, start + 4, end - 1)
        elif bson_type == TYPE_ARRAY and type_code == _ARRAY:
            self._append_items(bson_data, start + 4, end - 1)
        elif bson_type == TYPE_NULL or not self._write_scalar(bson_data, bson_type, start, end):
            if bson_type != TYPE_NULL:
                self._rescue_value(bson_data, bson_type, start, end)
            self.pad_nulls(self.length + 1)
            return
        if type_code <= _NULL:
            write_i32_le(self._offsets, i32(len(values)))
        self.length += 1

    def _write_scalar(self, bson_data: bytes, bson_type: i64, start: i64, end: i64) -> bool:
        """Append `bson_data[start:end]` to `values`, or return False if the column's type cannot represent it."""
        type_code, values = self._type_code, self.values
        if bson_type == TYPE_DATE and type_code == _DATE and is_supported_date(read_i64_le(bson_data, start)):
            write_i64_le(values, read_i64_le(bson_data, start))
        elif bson_type == TYPE_OBJECT_ID and type_code in (_OBJECT_ID, _TEXT):
            write_hex(values, bson_data, start, end)
        elif bson_type == TYPE_BOOLEAN and type_code == _BOOL and bson_data[start] <= 1:
            values.append(bson_data[start])
        elif bson_type == TYPE_INT32 and type_code == _DOUBLE:
            write_f64_le(values, float(int(read_i32_le(bson_data, start))))
        elif type_code == _JSON or (bson_type == TYPE_DOCUMENT and type_code == _EMPTY_STRUCT):
            self._json_encoder.write_value(values, bson_data, bson_type, start, end, 0)
        elif bson_type == TYPE_BINARY and type_code in (_UUID, _TEXT) and is_uuid(bson_data, start, end):
            write_uuid(values, bson_data, start + 5)
        elif bson_type == TYPE_BINARY and type_code == _BYTES and bson_data[start + 4] == 0:
            write_slice(values, bson_data, start + 5, end)
        elif type_code == _DOUBLE:
            number = convert_to_double(bson_data, bson_type, start)
            if number is None:
                return False
            write_f64_le(values, number)
        elif type_code in (_LONG, _DECIMAL, _FINE_DECIMAL):
            units = convert_to_units(
                bson_data, bson_type, start, 0 if type_code == _LONG else 9 if type_code == _DECIMAL else 18
            )
            if units is None or (type_code == _LONG and not -(2**63) <= units < 2**63):
                return False
            values.write(units.to_bytes(8 if type_code == _LONG else 16, "little", signed=True))
        else:
            return False
        return True

    def append_fields(self, bson_data: bytes, offset: i64, limit: i64) -> None:
        children, rescued_values = self._children, self._rescued_values
        index: i64 = 0  # the predicted child index: documents usually have the same field order
        while offset < limit:
            if index < len(children) and matches_key(bson_data, offset + 1, limit, children[index].key):
                start = offset + 2 + len(children[index].key)
            else:
                start = find_cstring_end(bson_data, offset + 1, limit)
                index = self._child_indexes.get(bson_data[offset + 1 : start - 1], -1)
            bson_type: i64 = bson_data[offset]
            end = find_value_end(bson_data, bson_type, start, limit)
            rescued_value_count: i64 = len(rescued_values)
            if index >= 0 and children[index].length <= self.length:
                child = children[index]
                if child.length < self.length:
                    child.pad_nulls(self.length)
                child.append_value(bson_data, bson_type, start, end)
            elif bson_type != TYPE_NULL:  # a key without a column, or a duplicate key
                self._rescue_value(bson_data, bson_type, start, end)
            if len(rescued_values) > rescued_value_count:
                segment: str = "." + escape_key(bson_data[offset + 1 : start - 1].decode())
                self._prepend_segment(rescued_value_count, segment, segment)
            offset = end
            index += 1

    def _append_items(self, bson_data: bytes, offset: i64, limit: i64) -> None:
        item_builder, rescued_values = self._children[0], self._rescued_values
        first_index = item_builder.length
        while offset < limit:
            bson_type: i64 = bson_data[offset]
            start = find_cstring_end(bson_data, offset + 1, limit)
            offset = find_value_end(bson_data, bson_type, start, limit)
            rescued_value_count: i64 = len(rescued_values)
            item_builder.append_value(bson_data, bson_type, start, offset)
            if len(rescued_values) > rescued_value_count:
                self._prepend_segment(rescued_value_count, f"[{item_builder.length - 1 - first_index}]", "[]")
        write_i32_le(self._offsets, i32(item_builder.length))

    def _rescue_value(self, bson_data: bytes, bson_type: i64, start: i64, end: i64) -> None:
        output = BytesWriter()
        self._json_encoder.write_value(output, bson_data, bson_type, start, end, 0)
        self._rescued_values.append(_RescuedValue(output.getvalue()))

    def _prepend_segment(self, first_index: i64, segment: str, column_segment: str) -> None:
        for rescued_value in self._rescued_values[first_index:]:
            rescued_value.path, rescued_value.column_path = (
                segment + rescued_value.path,
                column_segment + rescued_value.column_path,
            )

    def end_text_value(self) -> None:
        """Record the end offset of the string that the caller has written to `values`."""
        write_i32_le(self._offsets, i32(len(self.values)))
        self.length += 1

    def write_buffers(self, output: list[bytes], length: i64) -> None:
        self.pad_nulls(length)
        values = self.values.getvalue()
        if self._type_code <= _TEXT and not values.isascii():
            values.decode()
        output.append(int(length).to_bytes(8, "little"))
        _append_buffer(output, _build_validity_bitmap(self._null_indexes.getvalue(), length))
        _append_buffer(output, self._offsets.getvalue())
        _append_buffer(output, _pack_booleans(values) if self._type_code == _BOOL else values)
        self.write_child_buffers(output)

    def write_child_buffers(self, output: list[bytes]) -> None:
        for child in self._children:
            child.write_buffers(output, child.length if self._type_code == _ARRAY else self.length)


def _append_buffer(output: list[bytes], buffer: bytes) -> None:
    output.extend([len(buffer).to_bytes(8, "little"), buffer, bytes(-len(buffer) % 8)])


def _build_validity_bitmap(null_indexes: bytes, length: i64) -> bytes:
    bitmap = BytesWriter()
    if null_indexes:
        bitmap.write(b"\xff" * int((length + 7) // 8))
    for offset in range(i64(0), i64(len(null_indexes)), 4):
        index = i64(read_i32_le(null_indexes, offset))
        bitmap[index >> 3] ^= u8(1 << (index & 7))
    return bitmap.getvalue()


def _pack_booleans(flags: bytes) -> bytes:
    bitmap = BytesWriter()
    bitmap.write(bytes((len(flags) + 7) // 8))
    for index in range(i64(len(flags))):
        if flags[index]:
            bitmap[index >> 3] |= u8(1 << (index & 7))
    return bitmap.getvalue()


def encode_arrow_buffers(bson_data: bytes, schema: ColumnType) -> tuple[bytes, int, dict[str, tuple[int, str]]]:
    """Encode the documents in `bson_data`. Return the Arrow buffers, the rescued value count, and the rescued fields.

    The buffers are those of the fields of `schema`, then of the `_rescued` column. The rescued fields map the first
    `MAX_RESCUED_FIELDS` column paths with rescued values to their value count and the first document's `_id` as JSON.
    """
    rescued_values: list[_RescuedValue] = []
    root, rescued_column = (
        _ColumnBuilder(b"", schema, rescued_values),
        _ColumnBuilder(b"", ColumnType("json"), rescued_values),
    )
    rescued_value_count = 0
    rescued_fields: dict[str, tuple[int, str]] = {}
    output: list[bytes] = []
    offset: i64 = 0
    try:
        while offset < len(bson_data):
            end = find_document_end(bson_data, offset, len(bson_data))
            root.append_fields(bson_data, offset + 4, end - 1)
            if rescued_values:
                rescued_column.pad_nulls(root.length)
                _write_rescued_values(rescued_column, rescued_values)
                _count_rescued_fields(rescued_fields, rescued_values, bson_data[offset:end])
                rescued_value_count += len(rescued_values)
                rescued_values.clear()
            root.length += 1
            offset = end
        root.write_child_buffers(output)
    except UnicodeDecodeError:
        encode_json_lines(bson_data, "relaxed")  # raises the error that names the field and the `_id`
        raise
    rescued_column.write_buffers(output, root.length)
    return b"".join(output), rescued_value_count, rescued_fields


def _write_rescued_values(column: _ColumnBuilder, rescued_values: list[_RescuedValue]) -> None:
    for index, rescued_value in enumerate(rescued_values):
        path = rescued_value.path[1:].encode()
        column.values.append(0x2C if index else 0x7B)
        write_json_string(column.values, path, 0, len(path))
        column.values.append(0x3A)
        column.values.write(rescued_value.json_text)
    column.values.append(0x7D)
    column.end_text_value()


def _count_rescued_fields(
    rescued_fields: dict[str, tuple[int, str]], rescued_values: list[_RescuedValue], document: bytes
) -> None:
    for rescued_value in rescued_values:
        path = rescued_value.column_path[1:]
        if path in rescued_fields:
            rescued_fields[path] = rescued_fields[path][0] + 1, rescued_fields[path][1]
        elif len(rescued_fields) < MAX_RESCUED_FIELDS:
            id_value = find_value(document, [b"_id"])
            rescued_fields[path] = 1, "" if id_value is None else format_json_value(id_value)
