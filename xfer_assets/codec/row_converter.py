"""Convert text rows or BSON documents to the BSON documents that a `Schema` describes."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial
from struct import Struct
from typing import Any

import orjson

from xfer_assets.codec import scalars
from xfer_assets.codec.bson import (
    TYPE_ARRAY,
    TYPE_DOCUMENT,
    TYPE_INT64,
    TYPE_NULL,
    TYPE_STRING,
    BsonValue,
    encode_array,
    encode_document,
    iter_elements,
)
from xfer_assets.codec.json_encoder import format_json_value
from xfer_assets.codec.row_writer import RowWriter
from xfer_assets.codec.schema import Column, ConvertedRow, RowError, Schema, build_field_tree

_unpack_double = Struct("<d").unpack
_MAX_ERROR_VALUE_CHARACTERS = 60


class _ColumnConverter:
    """Converts the values of one column."""

    def __init__(self, column: Column, schema: Schema) -> None:
        self.column, self.text_parser = column, scalars.FieldParser(column, schema)
        self._formatted_value_parser = scalars.FieldParser(
            column, Schema(timezone=schema.timezone, decimal_separator=".")
        )
        self._item_converter = None
        if column.item_type:
            self._item_converter = _ColumnConverter(replace(column, type=column.item_type, item_type=None), schema)

    def convert_value(self, value: BsonValue | None) -> BsonValue | ValueError:
        try:
            return self._cast_value(value or scalars.BSON_NULL)
        except ValueError as error:
            return error

    def _cast_value(self, value: BsonValue) -> BsonValue:
        (bson_type, value_bytes), target_type = value, self.column.type
        if bson_type == TYPE_STRING:
            return self.text_parser.parse_value(value_bytes[4:-1].decode())
        if bson_type == TYPE_NULL:
            return encode_array([]) if target_type == "array" else value
        if target_type == "json" or (
            target_type != "array" and bson_type == scalars.BSON_TYPES_BY_COLUMN_TYPE[target_type]
        ):
            return value
        if target_type == "array" and bson_type == TYPE_ARRAY:
            if not self._item_converter:
                return value
            return encode_array(
                [
                    self._item_converter._cast_value((element_type, value_bytes[start:end]))
                    for _, element_type, start, end in iter_elements(value_bytes)
                ]
            )
        if target_type == "bytes" or (target_type == "array" and bson_type == TYPE_DOCUMENT):
            raise ValueError(f"the value has the incompatible BSON type 0x{bson_type:02x}")
        converted_value = self._formatted_value_parser.parse_value(_format_value(value))
        is_integer_as_double = bson_type == TYPE_INT64 and target_type == "double"
        if is_integer_as_double and _unpack_double(converted_value[1])[0] != int(_format_value(value)):
            raise ValueError("the integer would be rounded as a double")
        return converted_value

    def build_row_error(self, field: str | BsonValue | None, error: ValueError) -> RowError:
        field_text = field if isinstance(field, str) else _format_value(field or scalars.BSON_NULL)
        excerpt = (
            field_text
            if len(field_text) <= _MAX_ERROR_VALUE_CHARACTERS
            else field_text[:_MAX_ERROR_VALUE_CHARACTERS] + "..."
        )
        return RowError(self.column.name, f"Cannot read {excerpt!r} as {self.column.type}: {error}")


def _format_value(value: BsonValue) -> str:
    """Format `value` as field text: ObjectIds and dates unwrapped, documents and arrays as JSON."""
    bson_type, value_bytes = value
    if bson_type == TYPE_STRING:
        return value_bytes[4:-1].decode(errors="backslashreplace")
    json_text = format_json_value(value, "relaxed" if bson_type in (TYPE_DOCUMENT, TYPE_ARRAY) else "plain")
    return str(orjson.loads(json_text)) if json_text.startswith('"') else json_text


class RowConverter:
    def __init__(self, schema: Schema) -> None:
        self._column_converters = [_ColumnConverter(column, schema) for column in schema.columns]
        self._row_writer = RowWriter(
            build_field_tree(column.name for column in schema.columns),
            [converter.text_parser for converter in self._column_converters],
        )

    def convert_text_columns(self, columns: Sequence[Sequence[str]], row_count: int) -> list[ConvertedRow]:
        """Convert `columns`: `row_count` texts for each column without a constant `value`, in schema order."""
        if not row_count:
            return []
        remaining_columns = iter(columns)
        text_columns = [
            next(remaining_columns) if converter.column.value is None else [str(converter.column.value)] * row_count
            for converter in self._column_converters
        ]
        return self._row_writer.encode_rows(text_columns, row_count, partial(self._build_row_error, text_columns))

    def convert_documents(self, rows: Sequence[ConvertedRow]) -> list[ConvertedRow]:
        """Extract and convert each column's source field from each of `rows`. A missing field becomes null."""
        field_indexes = [_FieldIndex(encode_document(b"") if isinstance(row, RowError) else row) for row in rows]
        source_columns: list[list[Any]] = []
        converted_columns: list[list[Any]] = []
        non_constant_columns = []
        for converter in self._column_converters:
            if converter.column.value is None:
                path = converter.column.source_name.encode()
                source_columns.append([field_index.get_value_by_path(path) for field_index in field_indexes])
                converted_columns.append(list(map(converter.convert_value, source_columns[-1])))
                non_constant_columns.append(source_columns[-1])
            else:
                source_columns.append([str(converter.column.value)] * len(rows))
                converted_columns.append(source_columns[-1])
        converted_rows = self._row_writer.encode_rows(
            converted_columns, len(rows), partial(self._build_row_error, source_columns)
        )
        for row_index, row in enumerate(rows):
            if isinstance(row, RowError):
                converted_rows[row_index] = row
            elif non_constant_columns and not any(column_values[row_index] for column_values in non_constant_columns):
                converted_rows[row_index] = RowError("", "The document has none of the fields listed in `columns`")
        return converted_rows

    def _build_row_error(
        self, columns: Sequence[Sequence[Any]], row_index: int, column_index: int, error: ValueError
    ) -> RowError:
        return self._column_converters[column_index].build_row_error(columns[column_index][row_index], error)


class _FieldIndex:
    """Looks up a document's fields by exact name, then case-insensitively, then as a dotted path."""

    def __init__(self, document: bytes) -> None:
        self._values_by_name = {
            name: (bson_type, document[start:end]) for name, bson_type, start, end in iter_elements(document)
        }

    def get_value_by_path(self, path: bytes) -> BsonValue | None:
        if value := self._get_value_by_name(path):
            return value
        parent_name, dot, child_path = path.partition(b".")
        if dot and (parent := self._get_value_by_name(parent_name)) and parent[0] in (TYPE_DOCUMENT, TYPE_ARRAY):
            return _FieldIndex(parent[1]).get_value_by_path(child_path)
        return None

    def _get_value_by_name(self, name: bytes) -> BsonValue | None:
        if name in self._values_by_name:
            return self._values_by_name[name]
        matching_values = [
            value for field_name, value in self._values_by_name.items() if field_name.lower() == name.lower()
        ]
        return matching_values[0] if len(matching_values) == 1 else None


@lru_cache(16)
def get_row_converter(schema: Schema) -> RowConverter:
    """Return a shared converter for `schema`."""
    return RowConverter(schema)
