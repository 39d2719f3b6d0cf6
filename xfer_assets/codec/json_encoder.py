"""Encode BSON as JSON text in one pass over the bytes, preserving every type, key and key order.

`relaxed` and `canonical` are MongoDB's Extended JSON v2. `plain` is relaxed with ObjectIds, dates,
decimals, binary and non-finite numbers as unwrapped strings.
"""

import math
from decimal import Decimal
from typing import Final, Literal, final

from librt.base64 import b64encode
from librt.strings import BytesWriter, read_f64_le, read_i32_le, read_i64_le, read_u32_le
from mypy_extensions import i64

from xfer_assets.codec.bson import (
    TYPE_ARRAY,
    TYPE_BINARY,
    TYPE_BOOLEAN,
    TYPE_CODE,
    TYPE_CODE_WITH_SCOPE,
    TYPE_DATE,
    TYPE_DB_POINTER,
    TYPE_DECIMAL128,
    TYPE_DOCUMENT,
    TYPE_DOUBLE,
    TYPE_INT32,
    TYPE_INT64,
    TYPE_MAX_KEY,
    TYPE_MIN_KEY,
    TYPE_NULL,
    TYPE_OBJECT_ID,
    TYPE_REGEX,
    TYPE_STRING,
    TYPE_SYMBOL,
    TYPE_TIMESTAMP,
    TYPE_UNDEFINED,
    YEAR_10000_MS,
    BsonValue,
    check_depth,
    create_corrupt_bson_error,
    find_cstring_end,
    find_document_end,
    find_string_end,
    find_value,
    find_value_end,
    is_uuid,
)
from xfer_assets.codec.text_writers import (
    write_double,
    write_fraction,
    write_hex,
    write_integer,
    write_iso_seconds,
    write_json_string,
    write_uuid,
)
from xfer_assets.errors import XferError

JsonMode = Literal["relaxed", "canonical", "plain"]

# Extended JSON parsers interpret a field with one of these names as a type wrapper.
WRAPPER_KEYS: Final = frozenset(
    b"$" + name
    for name in b"oid date numberInt numberLong numberDouble numberDecimal binary uuid code scope "
    b"symbol timestamp regularExpression regex dbPointer minKey maxKey undefined".split()
)

_JSON_LITERALS_BY_TYPE: Final = {
    TYPE_UNDEFINED: b'{"$undefined":true}',
    TYPE_MAX_KEY: b'{"$maxKey":1}',
    TYPE_MIN_KEY: b'{"$minKey":1}',
}


def format_iso_datetime(milliseconds: int) -> bytes:
    """Format `milliseconds` as ISO 8601 in UTC with 3 fraction digits. A year outside 0 to 9999 has a sign."""
    output = BytesWriter()
    write_fraction(output, write_iso_seconds(output, milliseconds))
    return output.getvalue() + b"Z"


def format_decimal128(value_bytes: bytes) -> bytes:
    """Format the Decimal128 `value_bytes` as text. PyMongo's conversion raises on some valid values."""
    bits = int.from_bytes(value_bytes, "little")
    sign, combination = bits >> 127, bits >> 122 & 0x1F
    if combination == 0x1F:
        return b"NaN"
    if combination == 0x1E:
        return b"-Infinity" if sign else b"Infinity"
    if combination >> 3 == 0b11:
        exponent, coefficient = bits >> 111 & 0x3FFF, 0
    else:
        exponent, coefficient = bits >> 113 & 0x3FFF, bits & (1 << 113) - 1
    if coefficient >= 10**34:  # IEEE 754 treats an out-of-range coefficient as zero
        coefficient = 0
    return str(Decimal(f"{'-' * sign}{coefficient}E{exponent - 6176}")).encode()


def encode_json_lines(bson_data: bytes, mode: JsonMode) -> tuple[bytes, int]:
    """Return one JSON line per document in `bson_data`, and the count of documents with a key such as `$date`."""
    encoder, output = ExtendedJsonEncoder(mode), BytesWriter()
    offset: i64 = 0
    while offset < len(bson_data):
        offset = encoder.write_document(output, bson_data, offset)
        output.append(0x0A)
    return output.getvalue(), encoder.ambiguous_document_count


def format_json_value(value: BsonValue, mode: JsonMode = "relaxed") -> str:
    return ExtendedJsonEncoder(mode).encode_value(value).decode()


def create_invalid_utf8_error(document: bytes, field_name: str, format_name: str) -> Exception:
    id_value = find_value(document, [b"_id"])
    try:
        id_text = "" if id_value is None else f" with _id {format_json_value(id_value)}"
    except XferError:
        id_text = ""
    return XferError(
        f"Field {field_name!r} of the document{id_text} is not valid UTF-8, so it cannot be encoded as {format_name}",
        "Fix the value in the source, or exclude it with `filter`, `projection` or a $project stage.",
    )


@final
class ExtendedJsonEncoder:
    """Encodes documents as JSON, and counts those that have a field name in `WRAPPER_KEYS`."""

    def __init__(self, mode: JsonMode) -> None:
        self.ambiguous_document_count = 0
        self._is_canonical = mode == "canonical"
        self._is_plain = mode == "plain"
        self._is_ambiguous = False
        self._error_path: list[bytes] = []  # innermost name first; appended to as UnicodeDecodeError propagates

    def encode_document(self, document: bytes) -> bytes:
        output = BytesWriter()
        end = self.write_document(output, document, 0)
        if end != len(document):
            raise create_corrupt_bson_error("data after the document", end)
        return output.getvalue()

    def encode_value(self, value: BsonValue) -> bytes:
        output = BytesWriter()
        bson_type, value_bytes = value
        try:
            self.write_value(
                output, value_bytes, bson_type, 0, find_value_end(value_bytes, bson_type, 0, len(value_bytes)), 0
            )
        except UnicodeDecodeError:
            raise create_invalid_utf8_error(b"\5\0\0\0\0", self._pop_error_path(), "JSON") from None
        return output.getvalue()

    def write_document(self, output: BytesWriter, buffer: bytes, start: i64) -> i64:
        """Write the top-level document at `start`, and return the offset after it."""
        end = find_document_end(buffer, start, len(buffer))
        self._is_ambiguous = False
        try:
            self._write_container(output, buffer, start, end, False, 1)
        except UnicodeDecodeError:
            raise create_invalid_utf8_error(buffer[start:end], self._pop_error_path(), "JSON") from None
        if self._is_ambiguous:
            self.ambiguous_document_count += 1
        return end

    def _pop_error_path(self) -> str:
        field_names, self._error_path = self._error_path, []
        return b".".join(reversed(field_names)).decode(errors="backslashreplace")

    def _write_container(
        self, output: BytesWriter, buffer: bytes, start: i64, end: i64, is_array: bool, depth: i64
    ) -> None:
        check_depth(depth, start)
        output.append(0x5B if is_array else 0x7B)
        offset, limit = start + 4, end - 1
        while offset < limit:
            if offset != start + 4:
                output.append(0x2C)
            bson_type: i64 = buffer[offset]
            value_start = find_cstring_end(buffer, offset + 1, limit)
            value_end = find_value_end(buffer, bson_type, value_start, limit)
            try:
                if not is_array:
                    if buffer[offset + 1] == 0x24 and buffer[offset + 1 : value_start - 1] in WRAPPER_KEYS:
                        self._is_ambiguous = True
                    write_json_string(output, buffer, offset + 1, value_start - 1)
                    output.append(0x3A)
                self.write_value(output, buffer, bson_type, value_start, value_end, depth)
            except UnicodeDecodeError:
                self._error_path.append(buffer[offset + 1 : value_start - 1])
                raise
            offset = value_end
        output.append(0x5D if is_array else 0x7D)

    def write_value(self, output: BytesWriter, buffer: bytes, bson_type: i64, start: i64, end: i64, depth: i64) -> None:
        """Write `buffer[start:end]`, with `end` from `find_value_end`. Raise UnicodeDecodeError for invalid UTF-8."""
        if bson_type == TYPE_STRING:
            write_json_string(output, buffer, start + 4, end - 1)
        elif bson_type in (TYPE_INT32, TYPE_INT64):
            if self._is_canonical:
                output.write(b'{"$numberInt":"' if bson_type == TYPE_INT32 else b'{"$numberLong":"')
            write_integer(
                output, i64(read_i32_le(buffer, start)) if bson_type == TYPE_INT32 else read_i64_le(buffer, start)
            )
            if self._is_canonical:
                output.write(b'"}')
        elif bson_type == TYPE_DOUBLE:
            self._write_double(output, read_f64_le(buffer, start))
        elif bson_type in (TYPE_DOCUMENT, TYPE_ARRAY):
            self._write_container(output, buffer, start, end, bson_type == TYPE_ARRAY, depth + 1)
        elif bson_type == TYPE_OBJECT_ID:
            self._open_wrapper(output, b'{"$oid":"')
            write_hex(output, buffer, start, end)
            self._close_wrapper(output)
        elif bson_type == TYPE_DATE:
            self._write_date(output, read_i64_le(buffer, start))
        elif bson_type == TYPE_BOOLEAN:
            if buffer[start] > 1:
                raise create_corrupt_bson_error("an invalid boolean", start)
            output.write(b"true" if buffer[start] else b"false")
        elif bson_type == TYPE_NULL:
            output.write(b"null")
        elif bson_type == TYPE_DECIMAL128:
            self._open_wrapper(output, b'{"$numberDecimal":"')
            output.write(format_decimal128(buffer[start:end]))
            self._close_wrapper(output)
        elif bson_type == TYPE_BINARY:
            self._write_binary(output, buffer, start, end)
        else:
            self._write_rare_value(output, buffer, bson_type, start, end, depth)

    def _open_wrapper(self, output: BytesWriter, wrapper_prefix: bytes) -> None:
        output.write(b'"' if self._is_plain else wrapper_prefix)

    def _close_wrapper(self, output: BytesWriter) -> None:
        output.append(0x22)
        if not self._is_plain:
            output.append(0x7D)

    def _write_double(self, output: BytesWriter, number: float) -> None:
        is_finite = not (math.isnan(number) or math.isinf(number))
        if is_finite and not self._is_canonical:
            write_double(output, number)
            return
        self._open_wrapper(output, b'{"$numberDouble":"')
        if is_finite:
            write_double(output, number)
        else:
            output.write(b"NaN" if math.isnan(number) else b"Infinity" if number > 0 else b"-Infinity")
        self._close_wrapper(output)

    def _write_date(self, output: BytesWriter, milliseconds: i64) -> None:
        if not self._is_plain and (self._is_canonical or not 0 <= milliseconds < YEAR_10000_MS):
            output.write(b'{"$date":{"$numberLong":"')
            write_integer(output, milliseconds)
            output.write(b'"}}')
            return
        self._open_wrapper(output, b'{"$date":"')
        fraction_ms = write_iso_seconds(output, milliseconds)
        if fraction_ms or self._is_plain:
            write_fraction(output, fraction_ms)
            while not self._is_plain and fraction_ms % 10 == 0:  # mongoexport omits trailing zeros
                output.truncate(len(output) - 1)
                fraction_ms //= 10
        output.append(0x5A)
        self._close_wrapper(output)

    def _write_binary(self, output: BytesWriter, buffer: bytes, start: i64, end: i64) -> None:
        subtype, payload_start = buffer[start + 4], start + 5
        if subtype == 2:  # this subtype repeats the length
            payload_start += 4
            if payload_start > end or i64(read_i32_le(buffer, start + 5)) != end - payload_start:
                raise create_corrupt_bson_error("an invalid length", start + 5)
        self._open_wrapper(output, b'{"$binary":{"base64":"')
        if self._is_plain and is_uuid(buffer, start, end):
            write_uuid(output, buffer, payload_start)
        else:
            output.write(b64encode(buffer[payload_start:end]))
        if not self._is_plain:
            output.write(b'","subType":"')
            write_hex(output, buffer, start + 4, start + 5)
        output.write(b'"' if self._is_plain else b'"}}')

    def _write_rare_value(
        self, output: BytesWriter, buffer: bytes, bson_type: i64, start: i64, end: i64, depth: i64
    ) -> None:
        if bson_type == TYPE_TIMESTAMP:
            seconds, increment = read_u32_le(buffer, start + 4), read_u32_le(buffer, start)
            output.write(f'{{"$timestamp":{{"t":{seconds},"i":{increment}}}}}'.encode())
        elif bson_type == TYPE_REGEX:
            options_start = find_cstring_end(buffer, start, end)
            options = "".join(sorted(buffer[options_start : end - 1].decode())).encode()
            output.write(b'{"$regularExpression":{"pattern":')
            write_json_string(output, buffer, start, options_start - 1)
            output.write(b',"options":')
            write_json_string(output, options, 0, len(options))
            output.write(b"}}")
        elif bson_type == TYPE_DB_POINTER:
            output.write(b'{"$dbPointer":{"$ref":')
            write_json_string(output, buffer, start + 4, end - 13)
            output.write(b',"$id":')
            self.write_value(output, buffer, TYPE_OBJECT_ID, end - 12, end, depth)
            output.write(b"}}")
        elif bson_type in (TYPE_CODE, TYPE_SYMBOL):
            output.write(b'{"$code":' if bson_type == TYPE_CODE else b'{"$symbol":')
            write_json_string(output, buffer, start + 4, end - 1)
            output.append(0x7D)
        elif bson_type == TYPE_CODE_WITH_SCOPE:
            scope_start = find_string_end(buffer, start + 4, end)
            if find_document_end(buffer, scope_start, end) != end:
                raise create_corrupt_bson_error("an invalid length", start)
            output.write(b'{"$code":')
            write_json_string(output, buffer, start + 8, scope_start - 1)
            output.write(b',"$scope":')
            self._write_container(output, buffer, scope_start, end, False, depth + 1)
            output.append(0x7D)
        else:
            output.write(_JSON_LITERALS_BY_TYPE[bson_type])
