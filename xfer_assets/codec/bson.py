"""Locate fields in BSON without decoding it, and normalize keys by MongoDB's equality rules.

Every length is validated before use, so corrupt input raises `XferError`. Throughout the codec, `start` and `end`
are the byte offsets of a value in a buffer, and `limit` is the offset that a read must not exceed.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Final

from bson import Decimal128
from librt.strings import BytesWriter, read_f64_le, read_i32_le, read_i64_le, write_i32_le, write_i64_le
from mypy_extensions import i64, u8

from xfer_assets.codec.schema import RowError
from xfer_assets.codec.text_writers import write_integer
from xfer_assets.errors import XferError

TYPE_DOUBLE: Final = 1
TYPE_STRING: Final = 2
TYPE_DOCUMENT: Final = 3
TYPE_ARRAY: Final = 4
TYPE_BINARY: Final = 5
TYPE_UNDEFINED: Final = 6
TYPE_OBJECT_ID: Final = 7
TYPE_BOOLEAN: Final = 8
TYPE_DATE: Final = 9
TYPE_NULL: Final = 10
TYPE_REGEX: Final = 11
TYPE_DB_POINTER: Final = 12
TYPE_CODE: Final = 13
TYPE_SYMBOL: Final = 14
TYPE_CODE_WITH_SCOPE: Final = 15
TYPE_INT32: Final = 16
TYPE_TIMESTAMP: Final = 17
TYPE_INT64: Final = 18
TYPE_DECIMAL128: Final = 19
TYPE_MAX_KEY: Final = 127
TYPE_MIN_KEY: Final = 255
OBJECT_ID_ELEMENT_PREFIX: Final = b"\x07_id\0"
MAX_TRAVERSAL_DEPTH: Final = 256  # above MongoDB's limit of 200; compiled recursion has no other bound

YEAR_1_MS: Final = -62_135_596_800_000
YEAR_10000_MS: Final = 253_402_300_800_000
_EMPTY_DOCUMENT_BYTES: Final = 5

type BsonValue = tuple[int, bytes]  # BSON type code and the bytes that follow the field name


def create_corrupt_bson_error(reason: str, offset: i64) -> Exception:
    return XferError(f"The BSON is corrupt: {reason} at byte {offset:,}", "Read the data from its source again.")


def check_depth(depth: i64, offset: i64) -> None:
    if depth > MAX_TRAVERSAL_DEPTH:
        raise create_corrupt_bson_error(f"more than {MAX_TRAVERSAL_DEPTH} nesting levels", offset)


def find_document_offsets(bson_data: bytes) -> list[int]:
    """Return the offset of each document in `bson_data`, followed by `len(bson_data)`."""
    offsets = [0]
    offset: i64 = 0
    while offset < len(bson_data):
        size_bytes = i64(read_i32_le(bson_data, offset)) if offset + 4 <= len(bson_data) else 0
        offset += size_bytes
        if size_bytes < _EMPTY_DOCUMENT_BYTES or offset > len(bson_data):
            raise XferError(
                f"The BSON is corrupt after {len(offsets) - 1:,} documents: "
                f"invalid document length {size_bytes:,} at byte {offsets[-1]:,} of {len(bson_data):,}"
            )
        offsets.append(offset)
    return offsets


def split_documents(bson_data: bytes) -> list[bytes]:
    offsets = find_document_offsets(bson_data)
    return [bson_data[offsets[index] : offsets[index + 1]] for index in range(len(offsets) - 1)]


def find_cstring_end(buffer: bytes, offset: i64, limit: i64) -> i64:
    """Return the offset after the first NUL in `buffer[offset:limit]`, or raise `XferError` if there is none."""
    while offset < limit:
        if buffer[offset] == 0:
            return offset + 1
        offset += 1
    raise create_corrupt_bson_error("an unterminated field name", offset)


def _read_length(buffer: bytes, offset: i64, min_length: i64, limit: i64) -> i64:
    length = i64(read_i32_le(buffer, offset)) if offset + 4 <= limit else -1
    if length < min_length:
        raise create_corrupt_bson_error("an invalid length", offset)
    return length


def _check_terminator(buffer: bytes, end: i64, limit: i64) -> i64:
    if end > limit or buffer[end - 1] != 0:
        raise create_corrupt_bson_error("an unterminated value", end)
    return end


def find_document_end(buffer: bytes, start: i64, limit: i64) -> i64:
    """Return the offset after the document at `start`, which must not exceed `limit`."""
    return _check_terminator(buffer, start + _read_length(buffer, start, _EMPTY_DOCUMENT_BYTES, limit), limit)


def find_string_end(buffer: bytes, start: i64, limit: i64) -> i64:
    return _check_terminator(buffer, start + 4 + _read_length(buffer, start, 1, limit), limit)


def find_value_end(buffer: bytes, bson_type: i64, start: i64, limit: i64) -> i64:
    """Return the offset after the value at `start`, which must not exceed `limit`."""
    if bson_type in (TYPE_STRING, TYPE_CODE, TYPE_SYMBOL):
        return find_string_end(buffer, start, limit)
    if bson_type in (TYPE_DOCUMENT, TYPE_ARRAY, TYPE_CODE_WITH_SCOPE):
        return find_document_end(buffer, start, limit)
    if bson_type == TYPE_INT32:
        end = start + 4
    elif bson_type in (TYPE_DOUBLE, TYPE_DATE, TYPE_INT64, TYPE_TIMESTAMP):
        end = start + 8
    elif bson_type == TYPE_OBJECT_ID:
        end = start + 12
    elif bson_type == TYPE_BOOLEAN:
        end = start + 1
    elif bson_type in (TYPE_NULL, TYPE_UNDEFINED, TYPE_MIN_KEY, TYPE_MAX_KEY):
        end = start
    elif bson_type == TYPE_DECIMAL128:
        end = start + 16
    elif bson_type == TYPE_BINARY:
        end = start + 5 + _read_length(buffer, start, 0, limit)
    elif bson_type == TYPE_REGEX:
        end = find_cstring_end(buffer, find_cstring_end(buffer, start, limit), limit)
    elif bson_type == TYPE_DB_POINTER:
        end = find_string_end(buffer, start, limit) + 12
    else:
        raise create_corrupt_bson_error(f"the unknown type {bson_type}", start)
    if end > limit:
        raise create_corrupt_bson_error("a truncated value", start)
    return end


def matches_slice(buffer: bytes, start: i64, end: i64, expected: bytes) -> bool:
    """Return `buffer[start:end] == expected`, without copying the slice."""
    if end - start != len(expected) or end > len(buffer):
        return False
    index: i64 = 0
    while start + index < end and buffer[start + index] == expected[index]:
        index += 1
    return start + index == end


def is_supported_date(milliseconds: i64) -> bool:
    """Return whether `milliseconds` is in the years 1 to 9999. `datetime` and Parquet readers reject some others."""
    return YEAR_1_MS <= milliseconds < YEAR_10000_MS


def is_uuid(buffer: bytes, start: i64, end: i64) -> bool:
    """Return whether the binary value at `start` has subtype 4 and 16 bytes."""
    return end - start == 21 and buffer[start + 4] == 4


def matches_key(buffer: bytes, offset: i64, limit: i64, key: bytes) -> bool:
    """Return whether the NUL-terminated name at `offset` equals `key`."""
    key_length: i64 = len(key)
    if offset + key_length >= limit or buffer[offset + key_length] != 0:
        return False
    index: i64 = 0
    while index + 8 <= key_length:
        if read_i64_le(buffer, offset + index) != read_i64_le(key, index):
            return False
        index += 8
    while index < key_length:
        if buffer[offset + index] != key[index]:
            return False
        index += 1
    return True


def iter_elements(document: bytes) -> Iterator[tuple[bytes, int, int, int]]:
    """Yield the name, BSON type, value start offset and value end offset of each top-level field."""
    offset: i64 = 4
    limit = find_document_end(document, 0, len(document)) - 1
    while offset < limit:
        start = find_cstring_end(document, offset + 1, limit)
        end = find_value_end(document, document[offset], start, limit)
        yield document[offset + 1 : start - 1], document[offset], start, end
        offset = end


def find_value(document: bytes, path: Sequence[bytes]) -> BsonValue | None:
    """Return the value at `path`, traversing embedded documents, or None if it is missing."""
    bson_type: i64 = TYPE_DOCUMENT
    start: i64 = 0
    end = find_document_end(document, 0, len(document))
    for field_name in path:
        if bson_type != TYPE_DOCUMENT:
            return None
        offset, limit = start + 4, end - 1
        while True:
            if offset == limit:
                return None
            bson_type = document[offset]
            start = find_cstring_end(document, offset + 1, limit)
            end = find_value_end(document, bson_type, start, limit)
            if matches_slice(document, offset + 1, start - 1, field_name):
                break
            offset = end
    return int(bson_type), document[start:end]


def move_id_first(document: bytes) -> bytes:
    """Return `document` with `_id` as its first field, the order in which MongoDB stores it."""
    if document[5:9] != b"_id\0" and b"_id\0" in document:
        for field_name, _, start, end in iter_elements(document):
            if field_name == b"_id":
                element_start = start - len(b"\0_id\0")
                return document[:4] + document[element_start:end] + document[4:element_start] + document[end:]
    return document


def encode_element(field_name: bytes, value: BsonValue) -> bytes:
    output = BytesWriter()
    output.append(value[0])
    output.write(field_name)
    output.append(0)
    output.write(value[1])
    return output.getvalue()


def encode_document(body: bytes) -> bytes:
    """Add the length prefix and terminator to `body`, a concatenation of encoded elements."""
    return b"".join([(len(body) + 5).to_bytes(4, "little"), body, b"\0"])


def encode_string(text: str) -> BsonValue:
    return encode_utf8_string(text.encode())


def encode_utf8_string(utf8_text: bytes) -> BsonValue:
    output = BytesWriter()
    write_i32_le(output, len(utf8_text) + 1)
    output.write(utf8_text)
    output.append(0)
    return TYPE_STRING, output.getvalue()


def encode_array(items: list[BsonValue]) -> BsonValue:
    elements = [encode_element(str(index).encode(), item) for index, item in enumerate(items)]
    return TYPE_ARRAY, encode_document(b"".join(elements))


def encode_binary(content: bytes, subtype: int) -> bytes:
    output = BytesWriter()
    write_i32_le(output, len(content) + (4 if subtype == 2 else 0))
    output.append(subtype)
    if subtype == 2:  # this subtype repeats the length
        write_i32_le(output, len(content))
    output.write(content)
    return output.getvalue()


def set_length(output: BytesWriter, offset: i64, length: i64) -> None:
    """Overwrite the 4 bytes of `output` at `offset` with `length`."""
    output[offset] = u8(length & 255)
    output[offset + 1] = u8(length >> 8 & 255)
    output[offset + 2] = u8(length >> 16 & 255)
    output[offset + 3] = u8(length >> 24 & 255)


def start_container(output: BytesWriter) -> i64:
    """Reserve the length prefix of a document or an array, and return its offset."""
    write_i32_le(output, 0)
    return i64(len(output)) - 4


def start_array_item(output: BytesWriter, index: i64) -> i64:
    """Write the element header for array index `index` with `TYPE_NULL`, and return the offset of its type byte."""
    type_offset: i64 = len(output)
    output.append(TYPE_NULL)
    write_integer(output, index)
    output.append(0)
    return type_offset


def end_container(output: BytesWriter, start: i64) -> None:
    """Terminate the document or array at `start`, the offset returned by `start_container`, and set its length."""
    output.append(0)
    set_length(output, start, i64(len(output)) - start)


def normalize_key(bson_type: int, value_bytes: bytes) -> bytes:
    """Return the canonical form of `value_bytes`: equal for values equal in MongoDB, such as int 1, long 1 and 1.0."""
    find_value_end(value_bytes, bson_type, 0, len(value_bytes))
    return _normalize_value(bson_type, value_bytes, 1)


def _normalize_value(bson_type: int, value_bytes: bytes, depth: i64) -> bytes:
    output = BytesWriter()
    if bson_type == TYPE_INT32:
        output.append(TYPE_INT64)
        write_i64_le(output, i64(read_i32_le(value_bytes, 0)))
    elif bson_type in (TYPE_DOUBLE, TYPE_DECIMAL128):
        number = (
            read_f64_le(value_bytes, 0) if bson_type == TYPE_DOUBLE else Decimal128.from_bid(value_bytes).to_decimal()
        )
        try:
            numerator, denominator = number.as_integer_ratio()
        except ValueError, OverflowError:
            return f"\x01{float(str(number).replace('sNaN', 'NaN'))!r};".encode()
        if denominator != 1 or not -(2**63) <= numerator < 2**63:
            return f"\x01{numerator:x}/{denominator:x};".encode()
        output.append(TYPE_INT64)
        write_i64_le(output, numerator)
    elif bson_type in (TYPE_DOCUMENT, TYPE_ARRAY):
        check_depth(depth, 0)
        normalized_fields = [
            field_name + b"\0" + _normalize_value(element_type, value_bytes[start:end], depth + 1)
            for field_name, element_type, start, end in iter_elements(value_bytes)
        ]
        output.append(bson_type)
        output.write(encode_document(b"".join(normalized_fields)))
    else:
        output.append(bson_type)
        output.write(value_bytes)
    return output.getvalue()


def build_key_extractor(key: tuple[str, ...]) -> Callable[[list[bytes]], list[bytes | RowError]]:
    """Return a function that maps each document to its normalized `key` value, or to a `RowError`."""
    return partial(_extract_keys, [(field_name, field_name.encode().split(b".")) for field_name in key])


def _extract_keys(paths: list[tuple[str, list[bytes]]], documents: list[bytes]) -> list[bytes | RowError]:
    return [_extract_key(paths, document) for document in documents]


def _extract_key(paths: list[tuple[str, list[bytes]]], document: bytes) -> bytes | RowError:
    compound_key = b""
    for field_name, path in paths:
        value = find_value(document, path)
        if value is None:
            return RowError(field_name, "The key is blank")
        bson_type, value_bytes = value
        if bson_type in (TYPE_NULL, TYPE_UNDEFINED) or (bson_type == TYPE_STRING and not value_bytes[4:-1].strip()):
            return RowError(field_name, "The key is blank")
        if bson_type == TYPE_ARRAY:
            return RowError(field_name, "A key cannot be an array")
        normalized_key = _normalize_value(bson_type, value_bytes, 1)
        compound_key = compound_key + normalized_key if compound_key else normalized_key
    return compound_key
