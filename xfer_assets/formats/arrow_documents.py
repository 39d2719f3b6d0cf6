"""Restore BSON documents from their Arrow columns and `_rescued`. Null fields are omitted."""

import re
import struct
from collections.abc import Callable
from decimal import Decimal
from typing import TYPE_CHECKING, Any

from bson import Decimal128

from xfer_assets.codec import bson
from xfer_assets.codec.bson import BsonValue
from xfer_assets.codec.column_types import DECIMAL, DOUBLE, FINE_DECIMAL, LONG, RESCUED_COLUMN, TEXT, ColumnType
from xfer_assets.codec.json_decoder import ExtendedJsonDecoder, decode_json_documents
from xfer_assets.engine.documents import EPOCH, MILLISECOND
from xfer_assets.errors import XferError

if TYPE_CHECKING:
    import pyarrow as pa

type _Node = BsonValue | dict[str, _Node] | list[_Node]

_PATH_SEGMENT_PATTERN = re.compile(r"\[(\d+)\]|\.((?:\\.|[^\\.\[])*)", re.DOTALL)


def restore_documents(record_batch: pa.RecordBatch, schema: ColumnType) -> bytes:
    documents = []
    for row in record_batch.to_pylist():
        document = _restore_fields(row, schema)
        if rescued_json := row[RESCUED_COLUMN]:
            rescued_document = _decode_json_document(rescued_json)
            for path, bson_type, start_offset, end_offset in bson.iter_elements(rescued_document):
                _set_path(document, path.decode(), (bson_type, rescued_document[start_offset:end_offset]))
        documents.append(_encode_node(document)[1])
    return b"".join(documents)


def _restore_fields(values: dict[str, Any], column_type: ColumnType) -> dict[str, _Node]:
    return {
        field.key: _restore_value(value, field.type)
        for field in column_type.fields
        if (value := values[field.name]) is not None
    }


def _restore_value(arrow_value: Any, column_type: ColumnType) -> _Node:
    if arrow_value is None:
        return bson.TYPE_NULL, b""
    if column_type.item:
        return [_restore_value(element, column_type.item) for element in arrow_value]
    if column_type.fields:
        return _restore_fields(arrow_value, column_type)
    return _ENCODERS_BY_TYPE_NAME.get(column_type.type_name, _decode_json_value)(arrow_value)


def _set_path(document: Any, path: str, bson_value: BsonValue) -> None:
    *parent_segments, last_segment = (
        int(index) if index else re.sub(r"\\(.)", r"\1", key)
        for index, key in _PATH_SEGMENT_PATTERN.findall(f".{path}")
    )
    for segment in parent_segments:
        document = document[segment]
    document[last_segment] = bson_value


def _encode_node(node: _Node) -> BsonValue:
    if isinstance(node, list):
        return bson.encode_array(list(map(_encode_node, node)))
    if isinstance(node, dict):
        elements = (bson.encode_element(key.encode(), _encode_node(child)) for key, child in node.items())
        return bson.TYPE_DOCUMENT, bson.encode_document(b"".join(elements))
    return node


def _decode_json_document(json_text: str) -> bytes:
    [document] = decode_json_documents([json_text.encode()], ExtendedJsonDecoder(is_round_trip=True))
    if isinstance(document, str):
        raise XferError(f"A JSON column cannot be decoded: {document}", "Read the `raw` asset instead.")
    return document


def _decode_json_value(json_text: str) -> BsonValue:
    document = _decode_json_document(f'{{"":{json_text}}}')
    return document[4], document[6:-1]


def _encode_integer(number: int) -> BsonValue:
    is_int32 = -(2**31) <= number < 2**31
    return (bson.TYPE_INT32, struct.pack("<i", number)) if is_int32 else (bson.TYPE_INT64, struct.pack("<q", number))


def _encode_decimal(number: Decimal) -> BsonValue:
    return bson.TYPE_DECIMAL128, Decimal128(f"{number:f}".rstrip("0").rstrip(".")).bid


_ENCODERS_BY_TYPE_NAME: dict[str, Callable[[Any], BsonValue]] = {
    LONG: _encode_integer,
    DOUBLE: lambda number: (bson.TYPE_DOUBLE, struct.pack("<d", number)),
    DECIMAL: _encode_decimal,
    FINE_DECIMAL: _encode_decimal,
    TEXT: bson.encode_string,
    "string": bson.encode_string,
    "bool": lambda boolean: (bson.TYPE_BOOLEAN, bytes([boolean])),
    "bytes": lambda payload: (bson.TYPE_BINARY, bson.encode_binary(payload, 0)),
    "date": lambda timestamp: (bson.TYPE_DATE, struct.pack("<q", (timestamp - EPOCH) // MILLISECOND)),
    "objectid": lambda hex_text: (bson.TYPE_OBJECT_ID, bytes.fromhex(hex_text)),
    "uuid": lambda hex_text: (bson.TYPE_BINARY, bson.encode_binary(bytes.fromhex(hex_text.replace("-", "")), 4)),
}
