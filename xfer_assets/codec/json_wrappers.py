"""Convert Extended JSON type wrappers, such as {"$oid": "..."}, to BSON values."""

from typing import Any, Final, final

from librt.base64 import b64decode, b64encode
from librt.strings import BytesWriter, write_f64_le, write_i32_le, write_i64_le
from mypy_extensions import i32, i64

from xfer_assets.codec import json_rare_wrappers
from xfer_assets.codec.bson import (
    TYPE_BINARY,
    TYPE_CODE,
    TYPE_DATE,
    TYPE_DECIMAL128,
    TYPE_DOUBLE,
    TYPE_INT32,
    TYPE_INT64,
    TYPE_OBJECT_ID,
    TYPE_SYMBOL,
    encode_binary,
    matches_slice,
)
from xfer_assets.codec.json_tokens import (
    ConversionError,
    skip_delimiter,
    skip_unescaped_string,
    skip_whitespace,
)
from xfer_assets.codec.text_parsers import (
    IsoDateParser,
    parse_double,
    parse_integer,
    write_decimal128,
    write_object_id,
)
from xfer_assets.codec.text_writers import write_slice

NO_TYPE: Final = 0
_TYPES_BY_WRAPPER_KEY: Final = {
    b"$numberInt": TYPE_INT32,
    b"$numberLong": TYPE_INT64,
    b"$numberDouble": TYPE_DOUBLE,
    b"$numberDecimal": TYPE_DECIMAL128,
    b"$code": TYPE_CODE,
    b"$symbol": TYPE_SYMBOL,
}


@final
class WrapperConverter:
    """With `is_round_trip`, converts only the wrappers that the encoder emits; any other object is a document."""

    def __init__(self, is_round_trip: bool, timezone: str) -> None:
        self.date_parser = IsoDateParser(None if is_round_trip else timezone)
        self._is_round_trip = is_round_trip

    def write_common_wrapper(self, output: BytesWriter, buffer: bytes, start: i64) -> tuple[i64, i64]:
        """Write the object at `start` if it is a valid string wrapper, `$date` or `$binary` without escapes.

        Return its BSON type and the offset after it, or `NO_TYPE` and `start` for any other object.
        """
        key_start = skip_whitespace(buffer, start + 1)
        if buffer[key_start + 1] != 0x24:
            return NO_TYPE, start
        key_end = skip_unescaped_string(buffer, key_start)
        value_start = skip_delimiter(buffer, key_end, 0x3A)
        value_end = skip_unescaped_string(buffer, value_start)
        output_start: i64 = len(output)
        bson_type: i64 = NO_TYPE
        try:
            if value_end >= 0:
                if skip_delimiter(buffer, value_end, 0x7D) >= 0:
                    bson_type = _find_string_wrapper_type(buffer, key_start + 1, key_end - 1)
                    self._write_wrapped_text(output, bson_type, buffer, value_start + 1, value_end - 1)
            elif matches_slice(buffer, key_start, key_end, b'"$date"'):
                text_start = _skip_member_key(buffer, value_start, 0x7B, b'"$numberLong"')
                text_end = skip_unescaped_string(buffer, text_start)
                if (value_end := skip_delimiter(buffer, text_end, 0x7D)) >= 0:
                    write_i64_le(output, parse_integer(buffer, text_start + 1, text_end - 1, 64))
                    bson_type = TYPE_DATE
            elif matches_slice(buffer, key_start, key_end, b'"$binary"'):
                bson_type, value_end = _write_binary(output, buffer, value_start)
        except ValueError:  # `convert_wrapper` reports it
            bson_type = NO_TYPE
        end = skip_delimiter(buffer, value_end, 0x7D)
        if bson_type == NO_TYPE or end < 0:
            output.truncate(output_start)
            return NO_TYPE, start
        return bson_type, end

    def _write_wrapped_text(self, output: BytesWriter, bson_type: i64, buffer: bytes, start: i64, end: i64) -> None:
        if bson_type == TYPE_OBJECT_ID:
            write_object_id(output, buffer, start, end)
        elif bson_type == TYPE_DATE:
            write_i64_le(output, self.date_parser.parse_milliseconds(buffer, start, end))
        elif bson_type == TYPE_INT32:
            write_i32_le(output, i32(parse_integer(buffer, start, end, 32)))
        elif bson_type == TYPE_INT64:
            write_i64_le(output, parse_integer(buffer, start, end, 64))
        elif bson_type == TYPE_DOUBLE:
            write_f64_le(output, parse_double(buffer, start, end))
        elif bson_type == TYPE_DECIMAL128:
            write_decimal128(output, buffer, start, end)
        elif bson_type != NO_TYPE:
            buffer[start:end].decode()  # validates UTF-8
            write_i32_le(output, i32(end - start + 1))
            write_slice(output, buffer, start, end)
            output.append(0)

    def convert_wrapper(self, object_json: bytes, wrapper_key: bytes, scope: bytes) -> tuple[int, bytes] | None:
        """Convert `object_json`, valid JSON that contains `wrapper_key`. Return None if it is not a wrapper."""
        members: tuple[Any, ...] = json_rare_wrappers.parse_members(object_json)
        output = BytesWriter()
        reason = "the keys or value types do not match the Extended JSON specification"
        try:
            if len(members) == 2:
                bson_type, content = _find_string_wrapper_type(wrapper_key, 0, len(wrapper_key)), members[1]
                if bson_type == TYPE_DATE and isinstance(content, tuple) and content[::2] == ("$numberLong",):
                    if isinstance(content[1], str):
                        write_i64_le(output, parse_integer(content[1].encode(), 0, len(content[1]), 64))
                        return TYPE_DATE, output.getvalue()
                elif bson_type != NO_TYPE and isinstance(content, str):
                    utf8_content = content.encode()
                    self._write_wrapped_text(output, bson_type, utf8_content, 0, len(utf8_content))
                    return int(bson_type), output.getvalue()
            wrapper_value: tuple[int, bytes] | None = json_rare_wrappers.encode_v2_wrapper(members, scope)
            if wrapper_value is None and not self._is_round_trip:
                wrapper_value = json_rare_wrappers.encode_legacy_wrapper(members)
            if wrapper_value is not None or wrapper_key == b"$regex":  # `$regex` is also a query operator
                return wrapper_value
        except ValueError as error:
            reason = str(error)
        if self._is_round_trip:
            return None
        raise ConversionError(f"is not a valid {wrapper_key.decode()}: {reason}")


def _find_string_wrapper_type(buffer: bytes, start: i64, end: i64) -> i64:
    if matches_slice(buffer, start, end, b"$oid"):
        return TYPE_OBJECT_ID
    if matches_slice(buffer, start, end, b"$date"):
        return TYPE_DATE
    return _TYPES_BY_WRAPPER_KEY.get(buffer[start:end], NO_TYPE)


def _skip_member_key(buffer: bytes, offset: i64, delimiter: i64, quoted_key: bytes) -> i64:
    """Return the offset of the value after `delimiter`, `quoted_key` and a colon, or -1."""
    start = skip_delimiter(buffer, offset, delimiter)
    end = start + len(quoted_key)
    return skip_delimiter(buffer, end, 0x3A) if start >= 0 and matches_slice(buffer, start, end, quoted_key) else -1


def _write_binary(output: BytesWriter, buffer: bytes, start: i64) -> tuple[i64, i64]:
    """Write the content of a `$binary` wrapper, if its subtype is 00 or 04 and it is in canonical form."""
    text_start = _skip_member_key(buffer, start, 0x7B, b'"base64"')
    text_end = skip_unescaped_string(buffer, text_start)
    subtype_start = _skip_member_key(buffer, text_end, 0x2C, b'"subType"')
    if subtype_start < 0 or buffer[subtype_start : subtype_start + 4] not in (b'"00"', b'"04"'):
        return NO_TYPE, -1
    base64_text = buffer[text_start + 1 : text_end - 1]
    content = b64decode(base64_text)
    output.write(encode_binary(content, buffer[subtype_start + 2] - 0x30))
    # `b64decode` skips invalid characters, so the content is re-encoded to detect them.
    return TYPE_BINARY if b64encode(content) == base64_text else NO_TYPE, skip_delimiter(
        buffer, subtype_start + 4, 0x7D
    )
