"""Write one BSON value as a CSV field for spreadsheets, with text escaped against formula injection."""

import math
from decimal import Decimal
from typing import Final

from librt.strings import BytesWriter, read_f64_le, read_i32_le, read_i64_le, read_u64_le
from mypy_extensions import i64, u64
from orjson import dumps

from xfer_assets.codec.bson import (
    TYPE_BOOLEAN,
    TYPE_DATE,
    TYPE_DECIMAL128,
    TYPE_DOUBLE,
    TYPE_INT32,
    TYPE_INT64,
    TYPE_NULL,
    TYPE_OBJECT_ID,
    TYPE_STRING,
    TYPE_SYMBOL,
    TYPE_UNDEFINED,
    is_supported_date,
)
from xfer_assets.codec.json_encoder import ExtendedJsonEncoder, format_decimal128
from xfer_assets.codec.text_writers import (
    flag_equal_bytes,
    flag_json_special_bytes,
    flag_non_ascii_bytes,
    write_fraction,
    write_hex,
    write_integer,
    write_iso_seconds,
    write_slice,
)

_ASCII_FORMULA_PREFIXES: Final = b"=+-@\t\r\n"
_FULL_WIDTH_FORMULA_PREFIXES: Final = tuple(sign.encode() for sign in "\uff1d\uff0b\uff0d\uff20")
_SPECIAL_BYTES: Final = b'",;\t\r\n'  # every separator, since a spreadsheet may not split on `delimiter`


def write_text_field(output: BytesWriter, buffer: bytes, start: i64, end: i64) -> None:
    """Write the text `buffer[start:end]`. Raise UnicodeDecodeError if it is not UTF-8."""
    has_formula_prefix = _has_formula_prefix(buffer, start, end)
    if not has_formula_prefix and _is_unquoted_ascii(buffer, start, end):
        write_slice(output, buffer, start, end)
        return
    text = buffer[start:end]
    if not text.isascii():
        text.decode()  # validates UTF-8
    needs_quotes = any(byte in text for byte in _SPECIAL_BYTES)
    if needs_quotes:
        output.append(0x22)
    if has_formula_prefix:
        output.append(0x27)
    output.write(text.replace(b'"', b'""') if needs_quotes else text)
    if needs_quotes:
        output.append(0x22)


def _has_formula_prefix(buffer: bytes, start: i64, end: i64) -> bool:
    while start < end and buffer[start] == 0x20:
        start += 1
    if start == end or 0x40 < buffer[start] < 0xEF:
        return False
    return buffer[start] in _ASCII_FORMULA_PREFIXES or (
        buffer[start] == 0xEF and buffer[start : start + 3] in _FULL_WIDTH_FORMULA_PREFIXES
    )


def _is_unquoted_ascii(buffer: bytes, start: i64, end: i64) -> bool:
    """Return True only if `buffer[start:end]` is ASCII without `_SPECIAL_BYTES`. False negatives are possible."""
    if end + 8 > len(buffer):
        return False
    flags: u64 = 0
    while start < end and not flags:
        word = read_u64_le(buffer, start)
        flags = (
            flag_json_special_bytes(word)
            | flag_non_ascii_bytes(word)
            | flag_equal_bytes(word, 0x2C)
            | flag_equal_bytes(word, 0x3B)
        )
        if end - start < 8:
            flags &= (u64(1) << u64((end - start) * 8)) - 1
        start += 8
    return not flags


def write_field(
    output: BytesWriter, buffer: bytes, bson_type: i64, start: i64, end: i64, has_decimal_comma: bool
) -> None:
    """Write `buffer[start:end]`, with `end` from `find_value_end`. Raise UnicodeDecodeError for invalid UTF-8."""
    if bson_type in (TYPE_STRING, TYPE_SYMBOL):
        write_text_field(output, buffer, start + 4, end - 1)
    elif bson_type == TYPE_INT32:
        write_integer(output, i64(read_i32_le(buffer, start)))
    elif bson_type == TYPE_INT64:
        write_integer(output, read_i64_le(buffer, start))
    elif bson_type == TYPE_DOUBLE and not (math.isnan(number := read_f64_le(buffer, start)) or math.isinf(number)):
        text: bytes = dumps(number)
        _write_number(output, text, has_decimal_comma)
    elif bson_type == TYPE_DECIMAL128 and buffer[end - 1] & 0x78 != 0x78:  # neither NaN nor infinite
        _write_number(output, format_decimal128(buffer[start:end]), has_decimal_comma)
    elif bson_type == TYPE_OBJECT_ID:
        write_hex(output, buffer, start, end)
    elif bson_type == TYPE_DATE and is_supported_date(read_i64_le(buffer, start)):
        if fraction_ms := write_iso_seconds(output, read_i64_le(buffer, start)):
            write_fraction(output, fraction_ms)
        output.append(0x5A)
    elif bson_type == TYPE_BOOLEAN:
        output.write(b"true" if buffer[start] else b"false")
    elif bson_type not in (TYPE_NULL, TYPE_UNDEFINED):
        json_output = BytesWriter()
        ExtendedJsonEncoder("plain").write_value(json_output, buffer, bson_type, start, end, 0)
        text = json_output.getvalue()
        quote_length: i64 = 1 if text[0] == 0x22 else 0  # these strings (base64, NaN) have no escapes
        write_text_field(output, text, quote_length, len(text) - quote_length)


def _write_number(output: BytesWriter, number_text: bytes, has_decimal_comma: bool) -> None:
    if 0x65 in number_text or 0x45 in number_text:  # "e" or "E": exponent notation
        number_text = format(Decimal(number_text.decode()), "f").encode()
    output.write(number_text.replace(b".", b",") if has_decimal_comma else number_text)
