"""Convert a Datastore `EntityProto` to a BSON document."""

import zlib
from collections import Counter
from typing import Any, Final, final

from librt.strings import BytesWriter, write_i64_le
from mypy_extensions import i64, u8

from xfer_assets.codec.bson import (
    TYPE_ARRAY,
    TYPE_BINARY,
    TYPE_BOOLEAN,
    TYPE_DATE,
    TYPE_DOCUMENT,
    TYPE_DOUBLE,
    TYPE_INT64,
    TYPE_NULL,
    BsonValue,
    encode_binary,
    encode_utf8_string,
    end_container,
    start_array_item,
    start_container,
)
from xfer_assets.codec.counters import TRUNCATED_TIMESTAMPS_COUNTER
from xfer_assets.codec.datastore_names import MAX_DEPTH, convert_field_name, nest_dotted_fields, parse_key
from xfer_assets.codec.protobuf_wire import (
    WIRE_BYTES,
    WIRE_FIXED64,
    WIRE_GROUP,
    WIRE_VARINT,
    WireFormatError,
    WireReader,
)
from xfer_assets.codec.schema import MAX_DOCUMENT_BYTES

# Counters of names and values that the mapping cannot convert exactly.
RENAMED_PROPERTIES_COUNTER: Final = "properties_renamed"
INVALID_UTF8_COUNTER: Final = "texts_kept_as_binary"
SKIPPED_DECOMPRESSION_COUNTER: Final = "values_left_compressed"

MAX_KEY_BYTES: Final = 64 << 10  # Datastore allows 6 KiB
_MAX_DECOMPRESSED_BYTES: Final = 12 << 20  # per entity, so that its document stays below the 16 MiB limit

_MEANING_TIMESTAMP: Final = 7
_MEANING_BLOB: Final = 14
_MEANING_BYTE_STRING: Final = 16
_MEANING_INDEX_VALUE: Final = 18
_MEANING_ENTITY: Final = 19
_MEANING_EMPTY_LIST: Final = 24

# EntityProto
_KEY_TAG: Final = 13 << 3 | WIRE_BYTES
_INDEXED_TAG: Final = 14 << 3 | WIRE_BYTES
_UNINDEXED_TAG: Final = 15 << 3 | WIRE_BYTES
# Property
_MEANING_TAG: Final = 1 << 3 | WIRE_VARINT
_MEANING_URI_TAG: Final = 2 << 3 | WIRE_BYTES
_NAME_TAG: Final = 3 << 3 | WIRE_BYTES
_MULTIPLE_TAG: Final = 4 << 3 | WIRE_VARINT
_VALUE_TAG: Final = 5 << 3 | WIRE_BYTES
# PropertyValue
_INTEGER_TAG: Final = 1 << 3 | WIRE_VARINT
_BOOLEAN_TAG: Final = 2 << 3 | WIRE_VARINT
_TEXT_TAG: Final = 3 << 3 | WIRE_BYTES
_DOUBLE_TAG: Final = 4 << 3 | WIRE_FIXED64
_POINT_TAG: Final = 5 << 3 | WIRE_GROUP
_LATITUDE_TAG: Final = 6 << 3 | WIRE_FIXED64
_LONGITUDE_TAG: Final = 7 << 3 | WIRE_FIXED64
_USER_TAG: Final = 8 << 3 | WIRE_GROUP
_REFERENCE_TAG: Final = 12 << 3 | WIRE_GROUP
_USER_FIELDS_BY_TAG: Final = {
    9 << 3 | WIRE_BYTES: b"email",
    10 << 3 | WIRE_BYTES: b"auth_domain",
    11 << 3 | WIRE_BYTES: b"nickname",
    18 << 3 | WIRE_VARINT: b"gaia_id",
    19 << 3 | WIRE_BYTES: b"user_id",
    21 << 3 | WIRE_BYTES: b"federated_identity",
    22 << 3 | WIRE_BYTES: b"federated_provider",
}


@final
class EntityConverter:
    """Converts serialized entities to BSON. For any input, `convert_record` returns a document or raises ValueError.

    Properties are collected as a `BsonValue`, or a list or dict of them, because an array's items need not be adjacent.
    """

    def __init__(self) -> None:
        self.counters: Counter[str] = Counter()
        self._remaining_decompressed_bytes = 0
        self._output = BytesWriter()

    def convert_record(self, record: bytes) -> tuple[bytes, str]:
        """Return the BSON document of `record`, and its kind."""
        self._remaining_decompressed_bytes = _MAX_DECOMPRESSED_BYTES
        try:
            fields = self._read_entity(WireReader(record, 0, len(record)), 0)
        except WireFormatError:
            raise ValueError(f"a record is not a Datastore entity: invalid protobuf, {len(record):,} bytes") from None
        if b"_id" not in fields:
            raise ValueError("a record is not a Datastore entity: its key is incomplete")
        self._output.truncate(0)
        _write_node(
            self._output, nest_dotted_fields(fields) if any(0x2E in field_name for field_name in fields) else fields
        )
        if len(self._output) > MAX_DOCUMENT_BYTES:
            raise ValueError(
                f"{_describe_entity(fields, True)} exceeds MongoDB's 16 MiB limit: {len(self._output):,} bytes"
            )
        return self._output.getvalue(), _decode_string(fields[b"_kind"])

    def _read_entity(self, entity_reader: WireReader, depth: i64) -> dict[bytes, Any]:
        if depth > MAX_DEPTH:
            raise ValueError(f"entities exceed the maximum nesting depth of {MAX_DEPTH}")
        fields: dict[bytes, Any] = {}
        indexed_readers: list[WireReader] = []
        unindexed_readers: list[WireReader] = []
        while entity_reader.read_field():
            if entity_reader.tag == _INDEXED_TAG:
                indexed_readers.append(entity_reader.open_content())
            elif entity_reader.tag == _UNINDEXED_TAG:
                unindexed_readers.append(entity_reader.open_content())
            elif entity_reader.tag == _KEY_TAG:
                fields = _read_key_fields(entity_reader)
        has_key = len(fields) > 0
        for property_reader in indexed_readers + unindexed_readers:
            self._add_property(fields, property_reader, has_key, depth)
        return fields

    def _add_property(self, fields: dict[bytes, Any], reader: WireReader, has_key: bool, depth: i64) -> None:
        meaning: i64 = 0
        property_name: bytes | None = None
        value_reader: WireReader | None = None
        is_multiple = is_compressed = False
        while reader.read_field():
            if reader.tag == _NAME_TAG:
                property_name = reader.copy_content()
            elif reader.tag == _MULTIPLE_TAG:
                is_multiple = reader.integer != 0
            elif reader.tag == _MEANING_TAG:
                meaning = reader.integer
            elif reader.tag == _MEANING_URI_TAG:
                is_compressed = reader.copy_content() == b"ZLIB"
            elif reader.tag == _VALUE_TAG:
                if value_reader is not None:
                    raise WireFormatError
                value_reader = reader.open_content()
        if property_name is None:
            raise ValueError(f"a property of {_describe_entity(fields, has_key)} has no name")
        field_name = convert_field_name(property_name, has_key)
        if field_name != property_name:
            self.counters[RENAMED_PROPERTIES_COUNTER] += 1
        value: Any = None
        while value_reader is not None and value_reader.read_field():
            member_value = self._convert_member(value_reader, meaning, is_compressed, depth)
            if member_value is not None:
                if value is not None:
                    raise ValueError(
                        f"the property {property_name[:100]!r} of {_describe_entity(fields, has_key)} "
                        "has multiple values"
                    )
                value = member_value
        if value is None:
            value = (TYPE_ARRAY, b"\5\0\0\0\0") if meaning == _MEANING_EMPTY_LIST else (TYPE_NULL, b"")
        existing_value = fields.get(field_name)
        if existing_value is None:
            fields[field_name] = [value] if is_multiple else value
        elif is_multiple and isinstance(existing_value, list):  # an array is encoded as a repeated name
            existing_value.append(value)
        else:
            raise ValueError(
                f"{_describe_entity(fields, has_key)} has the property {field_name.decode()[:100]!r} twice"
            )

    def _convert_member(self, reader: WireReader, meaning: i64, is_compressed: bool, depth: i64) -> Any:
        """Convert the current field of `reader`, a `PropertyValue` message. Return None if its tag is unknown."""
        tag = reader.tag
        if tag == _TEXT_TAG:
            if meaning == _MEANING_ENTITY:
                return self._read_entity(reader.open_content(), depth + 1)
            content = reader.copy_content()
            if meaning in (_MEANING_BLOB, _MEANING_BYTE_STRING, _MEANING_INDEX_VALUE):
                return TYPE_BINARY, encode_binary(self._decompress_value(content) if is_compressed else content, 0)
            return self._convert_text(content)
        if tag == _INTEGER_TAG:
            if meaning != _MEANING_TIMESTAMP:
                return TYPE_INT64, _encode_int64(reader.integer)
            if reader.integer % 1000:
                self.counters[TRUNCATED_TIMESTAMPS_COUNTER] += 1
            return TYPE_DATE, _encode_int64(reader.integer // 1000)
        if tag == _DOUBLE_TAG:
            return TYPE_DOUBLE, reader.copy_content()
        if tag == _BOOLEAN_TAG:
            return TYPE_BOOLEAN, b"\1" if reader.integer else b"\0"
        if tag == _REFERENCE_TAG:
            return encode_utf8_string(parse_key(reader.open_content(), True)[0])
        if tag == _POINT_TAG:
            return _read_point(reader.open_content())
        return self._read_user(reader.open_content()) if tag == _USER_TAG else None

    def _read_user(self, reader: WireReader) -> dict[bytes, Any]:
        values_by_tag: dict[int, BsonValue] = {}
        while reader.read_field():
            if reader.tag not in _USER_FIELDS_BY_TAG:
                continue
            if reader.tag & 7 == WIRE_VARINT and reader.integer:
                values_by_tag[reader.tag] = TYPE_INT64, _encode_int64(reader.integer)
            elif reader.tag & 7 == WIRE_BYTES and reader.start < reader.end:
                values_by_tag[reader.tag] = self._convert_text(reader.copy_content())
        return {
            field_name: values_by_tag[tag] for tag, field_name in _USER_FIELDS_BY_TAG.items() if tag in values_by_tag
        }

    def _convert_text(self, content: bytes) -> BsonValue:
        try:
            content.decode()
        except UnicodeDecodeError:
            self.counters[INVALID_UTF8_COUNTER] += 1
            return TYPE_BINARY, encode_binary(content, 0)
        return encode_utf8_string(content)

    def _decompress_value(self, compressed_content: bytes) -> bytes:
        decompressor = zlib.decompressobj()
        try:
            decompressed_content = decompressor.decompress(compressed_content, self._remaining_decompressed_bytes + 1)
        except zlib.error:
            decompressed_content, self._remaining_decompressed_bytes = b"", 0
        self._remaining_decompressed_bytes = max(0, self._remaining_decompressed_bytes - len(decompressed_content))
        if decompressor.eof and not decompressor.unused_data:
            return decompressed_content
        self.counters[SKIPPED_DECOMPRESSION_COUNTER] += 1
        return compressed_content


def _read_key_fields(entity_reader: WireReader) -> dict[bytes, Any]:
    """Return `_id` and `_kind` from the current field of `entity_reader`.

    An embedded entity may have no key, or a key with only a kind.
    """
    if entity_reader.end - entity_reader.start > MAX_KEY_BYTES:
        raise ValueError(
            f"a key of {entity_reader.end - entity_reader.start:,} bytes exceeds {MAX_KEY_BYTES >> 10} KiB"
        )
    key_text, kind, is_complete = parse_key(entity_reader.open_content(), False)
    fields: dict[bytes, Any] = {b"_id": encode_utf8_string(key_text)} if is_complete else {}
    if kind is not None:
        fields[b"_kind"] = encode_utf8_string(kind.decode("utf-8", "backslashreplace").encode())
    return fields


def _read_point(reader: WireReader) -> dict[bytes, Any]:
    coordinates = [(TYPE_DOUBLE, bytes(8))] * 2
    while reader.read_field():
        if reader.tag in (_LONGITUDE_TAG, _LATITUDE_TAG):
            coordinates[int(reader.tag == _LATITUDE_TAG)] = TYPE_DOUBLE, reader.copy_content()
    return {b"type": encode_utf8_string(b"Point"), b"coordinates": coordinates}


def _encode_int64(number: i64) -> bytes:
    output = BytesWriter()
    write_i64_le(output, number)
    return output.getvalue()


def _decode_string(value: BsonValue) -> str:
    return value[1][4:-1].decode()


def _describe_entity(fields: dict[bytes, Any], has_key: bool) -> str:
    return _decode_string(fields[b"_id"]) if has_key and b"_id" in fields else "an entity"


def _write_node(output: BytesWriter, node: Any) -> i64:
    """Write `node`, a `BsonValue` or a list or dict of nodes, and return its BSON type."""
    if isinstance(node, tuple):
        value: BsonValue = node
        output.write(value[1])
        return value[0]
    start = start_container(output)
    if isinstance(node, dict):
        for field_name, child in node.items():
            type_offset: i64 = len(output)
            output.append(0)
            encoded_name: bytes = field_name
            output.write(encoded_name)
            output.append(0)
            output[type_offset] = u8(_write_node(output, child))
    else:
        for index, child in enumerate(node):
            type_offset = start_array_item(output, index)
            output[type_offset] = u8(_write_node(output, child))
    end_container(output, start)
    return TYPE_DOCUMENT if isinstance(node, dict) else TYPE_ARRAY
