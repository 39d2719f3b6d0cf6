"""Decode JSON text to BSON in one pass: the inverse of `ExtendedJsonEncoder`. Lossy conversions are rejected."""

import io
from typing import Any, Final, final

import orjson
from librt.strings import BytesWriter, write_i32_le
from librt.vecs import append, vec
from mypy_extensions import i64, u8

from xfer_assets.codec.bson import (
    MAX_TRAVERSAL_DEPTH,
    TYPE_ARRAY,
    TYPE_BOOLEAN,
    TYPE_CODE_WITH_SCOPE,
    TYPE_DOCUMENT,
    TYPE_NULL,
    TYPE_STRING,
    end_container,
    find_cstring_end,
    find_string_end,
    find_value_end,
    matches_slice,
    set_length,
    start_array_item,
    start_container,
)
from xfer_assets.codec.counters import TRUNCATED_TIMESTAMPS_COUNTER, increment_counter
from xfer_assets.codec.json_encoder import WRAPPER_KEYS
from xfer_assets.codec.json_tokens import (
    PADDING,
    ConversionError,
    JsonSyntaxError,
    skip_delimiter,
    skip_whitespace,
    write_number,
    write_string_content,
)
from xfer_assets.codec.json_wrappers import NO_TYPE, WrapperConverter
from xfer_assets.codec.schema import MAX_DOCUMENT_BYTES
from xfer_assets.codec.shell_json import to_strict_json

MAX_DEPTH: Final = 180  # MongoDB's nesting limit for stored documents
_MAX_WRAPPER_DEPTH: Final = 3  # JSON levels within one wrapper, which are not BSON levels
_MAX_HASHED_KEYS: Final = 128  # per object; the scan of their hashes is quadratic


def split_nonblank_lines(ndjson_data: bytes) -> list[bytes]:
    """Return the stripped, non-blank lines of `ndjson_data`. `readlines` is much faster than `splitlines`."""
    lines = ndjson_data.splitlines() if b"\r" in ndjson_data else io.BytesIO(ndjson_data).readlines()
    return list(filter(None, map(bytes.strip, lines)))


def decode_json_documents(lines: list[bytes], decoder: ExtendedJsonDecoder | None = None) -> list[bytes | str]:
    """Return the BSON document or the error message for each JSON or Extended JSON text in `lines`.

    Key order is preserved, so `_id` is not necessarily first.
    """
    decoder = decoder or ExtendedJsonDecoder()
    documents_or_errors: list[bytes | str] = []
    initial_truncated_date_count = decoder.truncated_date_count
    for line in lines:
        try:
            documents_or_errors.append(decoder.decode_document(line))
        except ConversionError as error:
            documents_or_errors.append(str(error))
    increment_counter(TRUNCATED_TIMESTAMPS_COUNTER, decoder.truncated_date_count - initial_truncated_date_count)
    return documents_or_errors


@final
class ExtendedJsonDecoder:
    """Converts one JSON object to BSON, preserving key order. An instance is not thread-safe.

    Set `is_round_trip` for output of `ExtendedJsonEncoder`: duplicate keys and malformed type wrappers
    were present in the source document and are preserved. `timezone` applies to a `$date` without an offset.

    The `_write` methods append a value to the output, and return its BSON type and the input offset after it.
    """

    def __init__(self, *, has_wrappers: bool = True, is_round_trip: bool = False, timezone: str = "UTC") -> None:
        self._has_wrappers = has_wrappers
        self._is_round_trip = is_round_trip
        self._max_depth: i64 = MAX_TRAVERSAL_DEPTH if is_round_trip else MAX_DEPTH
        self._max_bytes: i64 = 0x7FFFFFFF if is_round_trip else MAX_DOCUMENT_BYTES
        self._wrapper_converter = WrapperConverter(is_round_trip, timezone)
        self._key_hashes = vec[i64]()  # a stack, with a frame for each open object
        self._key_hash_count: i64 = 0
        self._needs_validation = False  # the document may have a duplicate key or too many levels
        self._output = BytesWriter()

    @property
    def truncated_date_count(self) -> int:
        """The number of `$date` values truncated to milliseconds, in the documents decoded so far."""
        return self._wrapper_converter.date_parser.truncated_date_count

    def decode_document(self, line: bytes) -> bytes:
        """Return the BSON encoding of `line`, or raise `ConversionError`."""
        try:
            return self._decode_strict_json(line)
        except (JsonSyntaxError, UnicodeDecodeError) as error:
            return self._decode_shell_json(line, error.args)

    def _decode_shell_json(self, line: bytes, syntax_error_arguments: tuple[Any, ...]) -> bytes:
        try:
            text = line.decode()
        except UnicodeDecodeError as error:
            raise ConversionError(f"is not UTF-8 at byte {error.start + 1}") from None
        # The translation allocates an object per token, so its input size is limited.
        if self._has_wrappers and not self._is_round_trip and len(line) <= MAX_DOCUMENT_BYTES:
            try:
                return self._decode_strict_json(to_strict_json(text).encode())
            except JsonSyntaxError:
                pass
        reason, offset = syntax_error_arguments
        raise ConversionError(f"is not JSON: {reason} at character {len(line[:offset].decode()) + 1}")

    def _decode_strict_json(self, line: bytes) -> bytes:
        buffer, output, initial_truncated_date_count = (
            line + PADDING,
            self._output,
            self._wrapper_converter.date_parser.truncated_date_count,
        )
        output.truncate(0)
        self._key_hash_count, self._needs_validation = 0, False
        try:
            bson_type, end = self._write_value(output, buffer, skip_whitespace(buffer, 0), 1)
            if (end := skip_whitespace(buffer, end)) != len(line):
                raise JsonSyntaxError("Extra data", end)
            if bson_type != TYPE_DOCUMENT:
                raise ConversionError("is not a JSON object")
            self._check_size(output)
            document = output.getvalue()
            if self._needs_validation and not self._is_round_trip:
                _validate_keys_and_depth(document, 0, len(document), False, 1)
        except Exception:
            self._wrapper_converter.date_parser.truncated_date_count = initial_truncated_date_count
            raise
        return document

    def _check_size(self, output: BytesWriter) -> None:
        if len(output) > self._max_bytes:
            raise ConversionError("exceeds the 16 MB document limit", is_field_error=False)

    def _write_value(self, output: BytesWriter, buffer: bytes, start: i64, depth: i64) -> tuple[i64, i64]:
        first_byte = buffer[start]
        if first_byte == 0x22:
            length_offset: i64 = len(output)
            write_i32_le(output, 0)
            end = write_string_content(output, buffer, start)
            output.append(0)
            set_length(output, length_offset, i64(len(output)) - length_offset - 4)
            return TYPE_STRING, end
        if first_byte == 0x7B and self._has_wrappers and (depth > 1 or not self._is_round_trip):
            bson_type, end = self._wrapper_converter.write_common_wrapper(output, buffer, start)
            if bson_type != NO_TYPE:
                return bson_type, end
        if first_byte in (0x7B, 0x5B):
            if depth > self._max_depth:
                self._needs_validation = True
                if depth > self._max_depth + _MAX_WRAPPER_DEPTH:
                    raise _create_depth_error(self._max_depth)
            if first_byte == 0x7B:
                return self._write_object(output, buffer, start, depth)
            return self._write_array(output, buffer, start, depth)
        if first_byte >= 0x66:
            if matches_slice(buffer, start, start + 4, b"null"):
                return TYPE_NULL, start + 4
            if matches_slice(buffer, start, start + 4, b"true"):
                output.append(1)
                return TYPE_BOOLEAN, start + 4
            if matches_slice(buffer, start, start + 5, b"false"):
                output.append(0)
                return TYPE_BOOLEAN, start + 5
        return write_number(output, buffer, start)

    def _write_array(self, output: BytesWriter, buffer: bytes, start: i64, depth: i64) -> tuple[i64, i64]:
        output_start = start_container(output)
        offset = skip_whitespace(buffer, start + 1)
        index: i64 = 0
        while buffer[offset] != 0x5D:
            if index:
                offset = _require_delimiter(buffer, offset, 0x2C)
            type_offset = start_array_item(output, index)
            try:
                bson_type, offset = self._write_value(output, buffer, offset, depth + 1)
            except ConversionError as error:
                error.add_parent(str(index))
                raise
            output[type_offset] = u8(bson_type)
            self._check_size(output)
            offset, index = skip_whitespace(buffer, offset), index + 1
        end_container(output, output_start)
        return TYPE_ARRAY, offset + 1

    def _write_object(self, output: BytesWriter, buffer: bytes, start: i64, depth: i64) -> tuple[i64, i64]:
        output_start = start_container(output)
        offset, frame_start = skip_whitespace(buffer, start + 1), self._key_hash_count
        member_count: i64 = 0
        wrapper_key, scope = b"", b""
        while buffer[offset] != 0x7D:
            key_start = _require_delimiter(buffer, offset, 0x2C) if member_count else offset
            if buffer[key_start] != 0x22:
                raise JsonSyntaxError("Expecting property name enclosed in double quotes", key_start)
            type_offset: i64 = len(output)
            output.append(0)
            key_end = write_string_content(output, buffer, key_start)
            try:
                self._record_key(output, type_offset + 1, frame_start)
                output.append(0)
                value_start: i64 = len(output)
                bson_type, offset = self._write_value(
                    output, buffer, _require_delimiter(buffer, key_end, 0x3A), depth + 1
                )
            except ConversionError as error:
                error.add_parent(orjson.loads(buffer[key_start:key_end]))
                raise
            output[type_offset] = u8(bson_type)
            self._check_size(output)
            if output[type_offset + 1] == 0x24 and self._has_wrappers:
                key = _copy_output(output, type_offset + 1, value_start - 1)
                if key in WRAPPER_KEYS and wrapper_key in (b"", b"$regex"):
                    wrapper_key = key
                if key == b"$scope" and bson_type == TYPE_DOCUMENT and member_count < 2:
                    scope = _copy_output(output, value_start, len(output))
            offset, member_count = skip_whitespace(buffer, offset), member_count + 1
        self._key_hash_count = frame_start
        end_container(output, output_start)
        if wrapper_key and (depth > 1 or not self._is_round_trip):
            wrapper_value = self._wrapper_converter.convert_wrapper(
                buffer[start : offset + 1] if member_count <= 2 else b"{}", wrapper_key, scope
            )
            if wrapper_value is not None:
                output.truncate(output_start)
                output.write(wrapper_value[1])
                return wrapper_value[0], offset + 1
        return TYPE_DOCUMENT, offset + 1

    def _record_key(self, output: BytesWriter, key_start: i64, frame_start: i64) -> None:
        """Push the hash of the key at the end of `output`, and request validation if its object repeats that hash."""
        key_hash: i64 = 0
        for index in range(key_start, i64(len(output))):
            byte = i64(output[index])
            if byte == 0:
                raise ConversionError("has a NUL character in its name")
            key_hash = (key_hash * 257 + byte) & 0x3FFFFFFFFFFFF
        if self._needs_validation or self._is_round_trip:
            return
        hashes, hash_count = self._key_hashes, self._key_hash_count
        for index in range(frame_start, hash_count):
            if hashes[index] == key_hash:
                self._needs_validation = True
        if hash_count - frame_start == _MAX_HASHED_KEYS:
            self._needs_validation = True
        if hash_count == len(hashes):
            self._key_hashes = append(hashes, key_hash)
        else:
            hashes[hash_count] = key_hash
        self._key_hash_count += 1


def _require_delimiter(buffer: bytes, offset: i64, delimiter: i64) -> i64:
    if (end := skip_delimiter(buffer, offset, delimiter)) < 0:
        raise JsonSyntaxError(f"Expecting {chr(delimiter)!r} delimiter", skip_whitespace(buffer, offset))
    return end


def _copy_output(output: BytesWriter, start: i64, end: i64) -> bytes:
    slice_writer = BytesWriter()
    for index in range(start, end):
        slice_writer.append(output[index])
    return slice_writer.getvalue()


def _create_depth_error(max_depth: int) -> ConversionError:
    return ConversionError(f"is nested more than {max_depth} levels deep", is_field_error=False)


def _validate_keys_and_depth(document: bytes, start: i64, end: i64, is_array: bool, depth: i64) -> None:
    if depth > MAX_DEPTH:
        raise _create_depth_error(MAX_DEPTH)
    field_names: set[bytes] = set()
    offset = start + 4
    while offset < end - 1:
        bson_type: i64 = document[offset]
        value_start = find_cstring_end(document, offset + 1, end)
        field_name, offset = (
            document[offset + 1 : value_start - 1],
            find_value_end(document, bson_type, value_start, end),
        )
        try:
            if field_name in field_names:
                raise ConversionError("is a duplicate key")
            if not is_array:
                field_names.add(field_name)
            if bson_type == TYPE_CODE_WITH_SCOPE:
                value_start = find_string_end(document, value_start + 4, offset)
            if bson_type in (TYPE_DOCUMENT, TYPE_ARRAY, TYPE_CODE_WITH_SCOPE):
                _validate_keys_and_depth(document, value_start, offset, bson_type == TYPE_ARRAY, depth + 1)
        except ConversionError as error:
            error.add_parent(field_name.decode())
            raise
