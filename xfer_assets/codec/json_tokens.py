"""Scan JSON tokens. `buffer` must end with `PADDING`, which stops every scan and permits 8-byte reads."""

import json
from typing import Final

import orjson
from librt.strings import BytesWriter, read_u64_le, write_f64_le, write_i32_le, write_i64_le
from mypy_extensions import i32, i64, u64

from xfer_assets.codec.bson import TYPE_DOUBLE, TYPE_INT32, TYPE_INT64
from xfer_assets.codec.text_parsers import parse_double, parse_integer, skip_digits
from xfer_assets.codec.text_writers import flag_json_special_bytes, flag_non_ascii_bytes, write_slice

PADDING: Final = bytes(16)


class ConversionError(ValueError):
    """A value cannot be converted to BSON. `path` is appended to as the exception propagates."""

    def __init__(self, reason: str, is_field_error: bool = True) -> None:
        self.reason = reason
        self.path: list[str] = []
        self._is_field_error = is_field_error

    def add_parent(self, field_name: str) -> None:
        if self._is_field_error:
            self.path.append(field_name)

    def __str__(self) -> str:
        field_path = ".".join(reversed(self.path))
        return f"field {field_path[:200]!r} {self.reason}" if self.path else f"the record {self.reason}"


class JsonSyntaxError(Exception):
    """The input is not valid JSON. `args` are the reason and the byte offset."""


def skip_whitespace(buffer: bytes, offset: i64) -> i64:
    while buffer[offset] <= 0x20 and buffer[offset] in (0x20, 0x0A, 0x0D, 0x09):
        offset += 1
    return offset


def skip_delimiter(buffer: bytes, offset: i64, delimiter: i64) -> i64:
    """Return the offset of the token after `delimiter`, or -1 if `delimiter` is not next or `offset` is -1."""
    if offset < 0:
        return -1
    offset = skip_whitespace(buffer, offset)
    return skip_whitespace(buffer, offset + 1) if i64(buffer[offset]) == delimiter else -1


def _find_special_byte(buffer: bytes, offset: i64) -> i64:
    """Return the offset of the next quote, backslash or control character."""
    while not (flags := flag_json_special_bytes(read_u64_le(buffer, offset))):
        offset += 8
    preceding_byte_mask = ((flags ^ flags - 1) >> 8) & u64(0x0101010101010101)  # one bit per byte before the flag
    return offset + i64(preceding_byte_mask * u64(0x0101010101010101) >> 56 & 7)


def skip_unescaped_string(buffer: bytes, offset: i64) -> i64:
    """Return the offset after the string at `offset`, or -1 if there is none or it has an escape."""
    if offset < 0 or buffer[offset] != 0x22:
        return -1
    end = _find_special_byte(buffer, offset + 1)
    return end + 1 if buffer[end] == 0x22 else -1


def _has_non_ascii_bytes(buffer: bytes, start: i64, end: i64) -> bool:
    """Return whether `buffer[start:end]` has a non-ASCII byte. Up to 7 bytes after `end` can cause a false positive."""
    bits: u64 = 0
    while start < end:
        bits |= read_u64_le(buffer, start)
        start += 8
    return flag_non_ascii_bytes(bits) != 0


def write_string_content(output: BytesWriter, buffer: bytes, start: i64) -> i64:
    """Write the UTF-8 of the string token at `start`, and return the offset after it."""
    end = _find_special_byte(buffer, start + 1)
    if buffer[end] == 0x22:
        if _has_non_ascii_bytes(buffer, start + 1, end):
            buffer[start + 1 : end].decode()  # validates UTF-8
        write_slice(output, buffer, start + 1, end)
        return end + 1
    while buffer[end] == 0x5C:
        end = _find_special_byte(buffer, end + 2)
    if end >= len(buffer) - len(PADDING):
        raise JsonSyntaxError("Unterminated string starting", start)
    if buffer[end] != 0x22:
        raise JsonSyntaxError("Invalid control character", end)
    output.write(_unescape_string(buffer[start : end + 1], start))
    return end + 1


def _unescape_string(token: bytes, offset: i64) -> bytes:
    try:
        text: str = orjson.loads(token)
    except ValueError:
        try:
            json.loads(token.decode())  # unlike orjson, it accepts an unpaired surrogate
        except json.JSONDecodeError:
            raise JsonSyntaxError("Invalid escape in the string starting", offset) from None
        raise ConversionError("contains an unpaired surrogate, which is not valid Unicode") from None
    return text.encode()


def write_number(output: BytesWriter, buffer: bytes, start: i64) -> tuple[i64, i64]:
    """Write the number token at `start`. Return its BSON type and the offset after it."""
    limit: i64 = len(buffer)
    digits_start = start + 1 if buffer[start] == 0x2D else start
    integer_end = digits_start + 1 if buffer[digits_start] == 0x30 else skip_digits(buffer, digits_start, limit)
    end = integer_end
    if end == digits_start:
        if buffer[digits_start : digits_start + 8] == b"Infinity":
            end += 8
        elif buffer[start : start + 3] == b"NaN":
            end += 3
        else:
            raise JsonSyntaxError("Expecting value", start)
    else:
        if buffer[end] == 0x2E and 0x30 <= buffer[end + 1] <= 0x39:
            end = skip_digits(buffer, end + 1, limit)
        if buffer[end] in (0x45, 0x65):
            exponent_start = end + 2 if buffer[end + 1] in (0x2B, 0x2D) else end + 1
            if 0x30 <= buffer[exponent_start] <= 0x39:
                end = skip_digits(buffer, exponent_start, limit)
    try:
        if end != integer_end:
            write_f64_le(output, parse_double(buffer, start, end))
            return TYPE_DOUBLE, end
        number = parse_integer(buffer, start, end, 64)
    except ValueError:
        if end != integer_end:
            raise ConversionError("is a number outside the range of a double") from None
        raise ConversionError("is an integer that exceeds 64 bits: use a string or $numberDecimal") from None
    if -0x80000000 <= number <= 0x7FFFFFFF:
        write_i32_le(output, i32(number))
        return TYPE_INT32, end
    write_i64_le(output, number)
    return TYPE_INT64, end
