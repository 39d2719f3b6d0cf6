"""Conversion of BSON documents to SimpleDB items, within the service's limits. Values are never truncated."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from struct import Struct
from typing import NamedTuple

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
    iter_elements,
)
from xfer_assets.codec.json_encoder import (
    format_decimal128,
    format_iso_datetime,
    format_json_value,
)
from xfer_assets.codec.schema import Column, RowError
from xfer_assets.errors import XferError
from xfer_assets.formats import sortable

MAX_TEXT_BYTES = 1024
MAX_ATTRIBUTE_PAIRS = 256

_unpack_double = Struct("<d").unpack
_find_invalid_xml_character = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]").search


class SimpleDbItem(NamedTuple):
    """`null_attributes` are the attributes for which the row has no value."""

    name: str
    attribute_pairs: list[tuple[str, str]]
    null_attributes: list[str]


def _encode_date(payload: bytes) -> str:
    iso_text = format_iso_datetime(int.from_bytes(payload, "little", signed=True)).decode()
    if iso_text.startswith(("+", "-", "0000")):
        raise ValueError(f"The date {iso_text} is outside the years 1 to 9999, so it has no sortable encoding")
    return iso_text


def _encode_integer(payload: bytes) -> str:
    return sortable.encode_number(int.from_bytes(payload, "little", signed=True))


_NUMBER_ENCODERS: dict[int, Callable[[bytes], str]] = {
    TYPE_DOUBLE: lambda payload: sortable.encode_number(_unpack_double(payload)[0]),
    TYPE_INT32: _encode_integer,
    TYPE_INT64: _encode_integer,
    TYPE_DECIMAL128: lambda payload: sortable.encode_number(Decimal(format_decimal128(payload).decode())),
}
_SCALAR_ENCODERS: dict[int, Callable[[bytes], str]] = _NUMBER_ENCODERS | {
    TYPE_STRING: lambda payload: payload[4:-1].decode(),
    TYPE_OBJECT_ID: lambda payload: payload.hex(),
    TYPE_BOOLEAN: lambda payload: "true" if payload[0] else "false",
    TYPE_DATE: _encode_date,
}


def _encode_value(bson_type: int, payload: bytes) -> str:
    if bson_type in _SCALAR_ENCODERS:
        return _SCALAR_ENCODERS[bson_type](payload)
    return (
        sortable.encode(payload[5:])
        if bson_type == TYPE_BINARY and payload[4] == 0
        else format_json_value((bson_type, payload))
    )


def _validate_text(text: str, label: str) -> str:
    if len(text) * 4 > MAX_TEXT_BYTES and (size_bytes := len(text.encode())) > MAX_TEXT_BYTES:
        raise ValueError(f"The {label} is {size_bytes:,} bytes, over SimpleDB's limit of {MAX_TEXT_BYTES:,}")
    if not text.isprintable() and (match := _find_invalid_xml_character(text)):
        raise ValueError(
            f"The {label} contains the character U+{ord(match[0]):04X}, which SimpleDB would return corrupted"
        )
    return text


def _encode_item_name(bson_type: int, payload: bytes) -> str:
    """Encode an item name. Names are matched by equality, not sorted, so a number is in decimal notation."""
    if bson_type in (TYPE_ARRAY, TYPE_DOCUMENT):
        raise ValueError(
            f"An item name must be a scalar value, got {'an array' if bson_type == TYPE_ARRAY else 'a document'}"
        )
    item_name = "" if bson_type == TYPE_NULL else _encode_value(bson_type, payload)
    if bson_type in _NUMBER_ENCODERS:
        item_name = format(sortable.decode(item_name, "decimal"), "f")
    if not item_name.strip():
        raise ValueError("The item name is blank")
    return _validate_text(item_name, "item name")


def _encode_attribute_values(bson_type: int, payload: bytes) -> list[str]:
    if bson_type != TYPE_ARRAY:
        return [] if bson_type == TYPE_NULL else [_encode_value(bson_type, payload)]
    values = []
    for element_key, element_type, start_offset, end_offset in iter_elements(payload):
        if element_type == TYPE_NULL:
            raise ValueError(
                f"The array has a null item at index {element_key.decode()}, which an attribute cannot store"
            )
        values.append(_encode_value(element_type, payload[start_offset:end_offset]))
    if len(set(values)) < len(values):
        raise ValueError("The array has a duplicate value, which an attribute would store only once")
    return values


@dataclass(frozen=True)
class ItemMapping:
    """Maps each column except `item_name` to an attribute, or each top-level field if `columns` is empty."""

    item_name: str
    columns: tuple[Column, ...] = ()

    @cached_property
    def _parent_paths(self) -> set[str]:
        """The paths of the subdocuments that dotted column names traverse."""
        field_paths = [self.item_name, *(column.name for column in self.columns)]
        return {
            field_path[:index]
            for field_path in field_paths
            for index, character in enumerate(field_path)
            if character == "."
        }

    @cached_property
    def _json_columns(self) -> set[str]:
        return {column.name for column in self.columns if column.type == "json"}

    def convert_document(self, document: bytes) -> SimpleDbItem | RowError:
        item_name, field_path, attribute_pairs, null_attributes = None, "", [], []
        try:
            for field_path, bson_type, payload in self._iter_fields(document, ""):
                if field_path == self.item_name:
                    item_name = _encode_item_name(bson_type, payload)
                    continue
                if not _validate_text(field_path, "attribute name"):
                    raise ValueError("The attribute name is empty")
                is_json_value = field_path in self._json_columns and bson_type != TYPE_NULL
                if (
                    values := [format_json_value((bson_type, payload))]
                    if is_json_value
                    else _encode_attribute_values(bson_type, payload)
                ):
                    attribute_pairs += [(field_path, _validate_text(value, "value")) for value in values]
                else:
                    null_attributes.append(field_path)
        except UnicodeDecodeError, XferError:
            return RowError(field_path, "The value is not valid UTF-8")
        except ValueError as error:
            return RowError(field_path, str(error))
        if item_name is None:
            return RowError(self.item_name, "The item name is missing")
        if not attribute_pairs:
            return RowError("", "The row has only its item name, and an item requires at least one attribute")
        if len(attribute_pairs) > MAX_ATTRIBUTE_PAIRS:
            return RowError(
                "", f"The row has {len(attribute_pairs):,} values, over the item limit of {MAX_ATTRIBUTE_PAIRS}"
            )
        return SimpleDbItem(item_name, attribute_pairs, null_attributes)

    def _iter_fields(self, document: bytes, prefix: str) -> Iterator[tuple[str, int, bytes]]:
        for key, bson_type, start_offset, end_offset in iter_elements(document):
            field_path = prefix + key.decode()
            if bson_type == TYPE_DOCUMENT and field_path in self._parent_paths:
                yield from self._iter_fields(document[start_offset:end_offset], field_path + ".")
            else:
                yield field_path, bson_type, document[start_offset:end_offset]
