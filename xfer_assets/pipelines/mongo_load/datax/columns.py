"""Translates the writer's columns, each paired by index with a field of the reader."""

import re
from base64 import b64encode
from dataclasses import dataclass, field
from typing import Any

from xfer_assets.codec.java_dates import has_timezone
from xfer_assets.errors import XferError, format_count, suggest_names
from xfer_assets.pipelines.mongo_load.datax.context import TranslationContext
from xfer_assets.pipelines.mongo_load.datax.document import Node

DATE_FORMATS = ["yyyy-MM-dd HH:mm:ss", "yyyy-MM-dd", "yyyyMMdd"]  # DataX's defaults, in its order
INSTANT_FORMATS = ["yyyy-MM-dd'T'HH:mm:ss.SSSXXX", "yyyy-MM-dd'T'HH:mm:ssXXX"]

_SCALAR_TYPES = {
    type_name: type_name
    for type_name in ["objectid", "string", "int", "long", "double", "decimal", "bool", "date", "bytes"]
}
_SCALAR_TYPES |= {"boolean": "bool", "integer": "int", "float": "double", "decimal128": "decimal"}
_COLUMN_TYPES = _SCALAR_TYPES | {"array": "array", "json": "json", "document": "json"}
_ESCAPE_SEQUENCES = {"t": "\t", "n": "\n", "r": "\r"}
_ESCAPE_PATTERN = re.compile(r"\\(u[0-9a-fA-F]{4}|[tnr]|[^A-Za-z0-9])")
_REGEX_SYNTAX_PATTERN = re.compile(r"\\[A-Za-z]|\[.+\]|.[+*]$")


@dataclass(frozen=True)
class ReaderField:
    """The reader's input to one column. `selector` contains the column's `index` or `value`."""

    type: str = "string"
    date_formats: list[str] = field(default_factory=list)
    selector: dict[str, Any] = field(default_factory=dict)
    is_joined_array: bool = False  # an array that DataX's reader would join into text


def unescape_text(escaped_text: str) -> str:
    def decode_escape(match: re.Match[str]) -> str:
        return chr(int(match[1][1:], 16)) if match[1][1:] else _ESCAPE_SEQUENCES.get(match[1], match[1])

    return _ESCAPE_PATTERN.sub(decode_escape, escaped_text)


def is_wildcard(columns: Node) -> bool:
    return [column.value for column in columns.get_items()] == ["*"]


def translate_columns(
    writer: Node, reader_fields: list[ReaderField] | None, context: TranslationContext
) -> list[dict[str, Any]]:
    """Return the settings of each `writer` column. `reader_fields` is None if the reader lists no columns."""
    columns_node = writer["column"].validate_present()
    if is_wildcard(columns_node):
        if reader_fields is not None:
            raise columns_node.build_error("is *, but the reader lists columns", "List the writer's columns too.")
        return []
    if reader_fields is not None and len(reader_fields) != len(columns_node.get_items()):
        raise columns_node.build_error(
            f"has {format_count(len(columns_node.get_items()), 'entry', 'entries')}, "
            f"and the reader has {format_count(len(reader_fields), 'column')}",
            "Columns are paired by index, so list the same number in both.",
        )
    return [
        _translate_column(column, reader_fields[index] if reader_fields else ReaderField(), context)
        for index, column in enumerate(columns_node.get_items())
    ]


def _translate_column(column: Node, reader_field: ReaderField, context: TranslationContext) -> dict[str, Any]:
    column.reject_unknown_keys("name type splitter itemtype format dateFormat")
    column_type = _translate_type(column["type"].validate_present(), _COLUMN_TYPES)
    settings = {"name": column["name"].get_static_name(), "type": column_type, **reader_field.selector}
    if column_type == "array":
        if column["splitter"] or not reader_field.type.startswith("array"):
            settings["splitter"] = _translate_splitter(column["splitter"].validate_present())
        if column["itemtype"]:
            settings["item_type"] = _translate_type(column["itemtype"], _SCALAR_TYPES)
    elif reader_field.is_joined_array and column_type == "string":
        raise column.build_error(
            "would contain the reader's array joined into text, which is not supported",
            "Set its `type` to array, or remove the reader's `splitter` to store JSON text.",
        )
    if column_type == "bytes" and "value" in settings:
        settings["value"] = b64encode(settings["value"].encode()).decode()
    if "date" in (column_type, settings.get("item_type")):
        settings["format"] = _resolve_date_formats(column, reader_field, context)
    return settings


def _translate_type(type_node: Node, known_types: dict[str, str]) -> str:
    if (type_name := type_node.get_lowercase().removeprefix("document.")) not in known_types:
        raise type_node.build_error(
            f"is {type_name[:50]!r}, which is not a supported type", suggest_names(type_name, known_types)
        )
    return known_types[type_name]


def _translate_splitter(splitter: Node) -> str:
    """Return `splitter` unescaped. DataX expects a regular expression, so a valid job has `\\|` for `|`."""
    splitter_text = splitter.get_text()
    if _REGEX_SYNTAX_PATTERN.search(_ESCAPE_PATTERN.sub("_", splitter_text)) and len(set(splitter_text)) > 1:
        raise splitter.build_error(
            f"is {splitter_text[:50]!r}, which contains regular expression syntax", "Specify the literal separator."
        )
    return unescape_text(splitter_text)


def _resolve_date_formats(column: Node, reader_field: ReaderField, context: TranslationContext) -> list[str]:
    format_node = column["format dateFormat"]
    default_formats = ["epoch_millis"] if reader_field.type == "long" else DATE_FORMATS
    formats = reader_field.date_formats or ([format_node.get_text()] if format_node else default_formats)
    try:
        all_have_timezone = all(map(has_timezone, formats))
    except XferError as error:
        raise column.build_error(f"is a date. {error.message}", error.hint) from None
    if not all_have_timezone:
        context.get_required_timezone(column)
    return formats
