"""Count the value classes of every field of BSON documents in one pass. `type_inference` derives the schema."""

import math
from typing import Final, final

from librt.strings import read_f64_le, read_i64_le, read_u64_le
from mypy_extensions import i64

from xfer_assets.codec.bson import (
    TYPE_ARRAY,
    TYPE_BINARY,
    TYPE_BOOLEAN,
    TYPE_DATE,
    TYPE_DECIMAL128,
    TYPE_DOCUMENT,
    TYPE_DOUBLE,
    TYPE_INT32,
    TYPE_INT64,
    TYPE_NULL,
    TYPE_OBJECT_ID,
    TYPE_STRING,
    find_cstring_end,
    find_document_end,
    find_value_end,
    is_supported_date,
    is_uuid,
    matches_key,
)

# A value class is a set of values with the same compatible column types. The names are stored in schema files.
VALUE_CLASS_NAMES: Final = (
    "other",
    "bool",
    "integer",
    "large_integer",  # above 2**53
    "short_double",  # at most 15 digits, of which 0, 3, 6 or 9 are after the decimal point
    "double",
    "decimal",
    "fine_decimal",  # 10 to 18 digits after the decimal point
    "large_decimal",  # 21 to 29 digits before the decimal point
    "date",
    "string",
    "objectid",
    "uuid",
    "document",
    "array",
)
_OTHER: Final = 0
_BOOL: Final = 1
_INTEGER: Final = 2
_LARGE_INTEGER: Final = 3
_SHORT_DOUBLE: Final = 4
_DOUBLE: Final = 5
_DECIMAL: Final = 6
_HIGH_SCALE_DECIMAL: Final = 7
_LARGE_DECIMAL: Final = 8
_DATE: Final = 9
_STRING: Final = 10
_OBJECT_ID: Final = 11
_UUID: Final = 12
_DOCUMENT: Final = 13
_ARRAY: Final = 14

MAX_COLUMN_DEPTH: Final = 16  # query engines limit the nesting of a schema
MAX_TOP_LEVEL_FIELDS: Final = 4096
MAX_NESTED_FIELDS: Final = 500
MAX_SAFE_INTEGER: Final = 2**53
_DECIMAL_UNITS_LIMIT: Final = 10**38
_POWERS_OF_TEN: Final = [10**exponent for exponent in range(39)]


def scale_decimal(coefficient: int, exponent: int, scale: int) -> int | None:
    """Return `coefficient * 10**exponent` in units of `10**-scale`, or None if it is inexact in 38 digits."""
    shift = exponent + scale
    if not -38 <= shift <= 38:
        return None if coefficient else 0
    if shift >= 0:
        units = coefficient * _POWERS_OF_TEN[shift]
    elif coefficient % _POWERS_OF_TEN[-shift]:
        return None
    else:
        units = coefficient // _POWERS_OF_TEN[-shift]
    return units if abs(units) < _DECIMAL_UNITS_LIMIT else None


def scale_decimal128(buffer: bytes, start: i64, scale: int) -> int | None:
    """Apply `scale_decimal` to the Decimal128 at `start`. Return None for NaN, infinity and noncanonical values."""
    high_bits, coefficient = read_i64_le(buffer, start + 8), int(read_u64_le(buffer, start))
    if high_bits >> 61 & 3 == 3:
        return None
    if high_bits & 0x1FFFFFFFFFFFF:
        coefficient += int(high_bits & 0x1FFFFFFFFFFFF) << 64
        if coefficient >= _POWERS_OF_TEN[34]:
            return None
    return scale_decimal(-coefficient if high_bits < 0 else coefficient, int(high_bits >> 49 & 0x3FFF) - 6176, scale)


def _is_short_double(number: float) -> bool:
    magnitude = math.fabs(number)
    if not magnitude < 1e15:
        return False
    factor = 1e9 if magnitude < 1e6 else 1e6 if magnitude < 1e9 else 1e3 if magnitude < 1e12 else 1.0
    return float(math.floor(magnitude * factor + 0.5)) / factor == magnitude


def _classify_scalar(buffer: bytes, bson_type: i64, start: i64, end: i64) -> i64:
    if bson_type == TYPE_STRING:
        return _STRING
    if bson_type == TYPE_INT32:
        return _INTEGER
    if bson_type == TYPE_DOUBLE:
        return _SHORT_DOUBLE if _is_short_double(read_f64_le(buffer, start)) else _DOUBLE
    if bson_type == TYPE_OBJECT_ID:
        return _OBJECT_ID
    if bson_type == TYPE_DATE:
        return _DATE if is_supported_date(read_i64_le(buffer, start)) else _OTHER
    if bson_type == TYPE_INT64:
        return _INTEGER if -MAX_SAFE_INTEGER <= read_i64_le(buffer, start) <= MAX_SAFE_INTEGER else _LARGE_INTEGER
    if bson_type == TYPE_BOOLEAN:
        return _BOOL
    if bson_type == TYPE_DECIMAL128:
        units = scale_decimal128(buffer, start, 9)
        if units is None:
            return _OTHER if scale_decimal128(buffer, start, 18) is None else _HIGH_SCALE_DECIMAL
        return _DECIMAL if abs(units) < _POWERS_OF_TEN[29] else _LARGE_DECIMAL
    return _UUID if bson_type == TYPE_BINARY and is_uuid(buffer, start, end) else _OTHER


@final
class FieldProfiler:
    """Counts the value classes of one field, or of top-level documents if `depth` is 0.

    It records at most one field more than `MAX_TOP_LEVEL_FIELDS` or `MAX_NESTED_FIELDS`, so an excess is detectable.
    """

    def __init__(self, key: bytes = b"", depth: i64 = 0) -> None:
        self.key = key
        self.fields: list[FieldProfiler] = []
        self.item: FieldProfiler | None = None
        self._depth = depth
        self._field_indexes: dict[bytes, int] = {}
        self._value_counts = [0] * len(VALUE_CLASS_NAMES)
        # Consecutive values of one class are counted in a native integer.
        self._run_class: i64 = _OTHER
        self._run_length: i64 = 0

    def add_documents(self, bson_data: bytes) -> None:
        offset: i64 = 0
        while offset < len(bson_data):
            end = find_document_end(bson_data, offset, len(bson_data))
            self._add_value(bson_data, TYPE_DOCUMENT, offset, end)
            offset = end

    def get_value_counts(self) -> dict[str, int]:
        """Return the count of non-null values by class name."""
        self._end_run()
        return {
            VALUE_CLASS_NAMES[index]: value_count for index, value_count in enumerate(self._value_counts) if value_count
        }

    def _end_run(self) -> None:
        self._value_counts[self._run_class] += int(self._run_length)
        self._run_length = 0

    def _add_value(self, buffer: bytes, bson_type: i64, start: i64, end: i64) -> None:
        value_class: i64
        if bson_type == TYPE_NULL:
            return
        if bson_type == TYPE_DOCUMENT and self._depth < MAX_COLUMN_DEPTH:
            value_class = _DOCUMENT
            self._add_fields(buffer, start + 4, end - 1)
        elif bson_type == TYPE_ARRAY and self._depth < MAX_COLUMN_DEPTH:
            value_class = _ARRAY
            self._add_items(buffer, start + 4, end - 1)
        else:
            value_class = _classify_scalar(buffer, bson_type, start, end)
        if value_class != self._run_class:
            self._end_run()
            self._run_class = value_class
        self._run_length += 1

    def _add_fields(self, buffer: bytes, offset: i64, limit: i64) -> None:
        fields = self.fields
        index: i64 = 0  # the predicted field index: documents usually have the same field order
        while offset < limit:
            if index < len(fields) and matches_key(buffer, offset + 1, limit, fields[index].key):
                start = offset + 2 + len(fields[index].key)
            else:
                start = find_cstring_end(buffer, offset + 1, limit)
                index = self._find_or_add_field(buffer[offset + 1 : start - 1])
            bson_type: i64 = buffer[offset]
            offset = find_value_end(buffer, bson_type, start, limit)
            if index >= 0:
                fields[index]._add_value(buffer, bson_type, start, offset)
            index += 1

    def _find_or_add_field(self, key: bytes) -> i64:
        index = self._field_indexes.get(key, -1)
        if index < 0 and len(self.fields) <= (MAX_NESTED_FIELDS if self._depth else MAX_TOP_LEVEL_FIELDS):
            index = self._field_indexes[key] = len(self.fields)
            self.fields.append(FieldProfiler(key, self._depth + 1))
        return index

    def _add_items(self, buffer: bytes, offset: i64, limit: i64) -> None:
        item_profiler = self.item
        if item_profiler is None:
            item_profiler = self.item = FieldProfiler(b"", self._depth + 1)
        while offset < limit:
            bson_type: i64 = buffer[offset]
            start = find_cstring_end(buffer, offset + 1, limit)
            offset = find_value_end(buffer, bson_type, start, limit)
            item_profiler._add_value(buffer, bson_type, start, offset)
