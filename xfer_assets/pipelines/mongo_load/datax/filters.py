"""A reader's `query` and a writer's `preSql`, as filters in Extended JSON.

Variables are substituted after parsing, so their values cannot change the filter's structure.
"""

import re
from datetime import date, datetime
from typing import Any

import orjson

from xfer_assets.codec import scalars
from xfer_assets.codec.json_encoder import ExtendedJsonEncoder
from xfer_assets.codec.schema import Column, Schema
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.errors import XferError
from xfer_assets.pipelines.mongo_load.datax.context import TranslationContext
from xfer_assets.pipelines.mongo_load.datax.document import Node, NumberLiteral

_SAMPLE_PARTITION = DailyPartition(date(2001, 2, 3))
_MAX_NESTING_DEPTH = 100
_COMPARISON_OPERATORS = ("$eq", "$ne", "$gt", "$gte", "$lt", "$lte", "$in", "$nin")
_NUMBER_TYPE_WRAPPERS = {"int": "$numberLong", "long": "$numberLong", "double": "$numberDouble"}
_NUMBER_TYPE_WRAPPERS |= {"decimal": "$numberDecimal"}
_INTEGER_PATTERN = re.compile(r"-?\d{1,19}")
_FLOAT_PATTERN = re.compile(r"-?\d+(\.\d+)?([eE][+-]?\d+)?")
_TYPED_LITERAL_PATTERN = re.compile(r"[-+]?\d[\d\s.:/TZ+-]*|true|false|[0-9a-f]{24}", re.IGNORECASE)


def translate_query(query: Node, context: TranslationContext) -> dict[str, Any]:
    return _translate_fields(query.parse_embedded_json(), context, 1, True)


def _translate_fields(node: Node, context: TranslationContext, depth: int, is_strict: bool) -> dict[str, Any]:
    for key, _ in node.get_fields():
        if "${" in key:
            raise node.build_error(f"has a variable in a field's name: {key[:50]!r}", "Use variables only in values.")
    return {key: _translate_value(child, key, context, depth, is_strict) for key, child in node.get_fields()}


def _translate_value(node: Node, key: str, context: TranslationContext, depth: int, is_strict: bool) -> Any:
    """Translate `node`. `$name` is an undefined variable, except inside `$expr`, where it may be a field path."""
    if depth > _MAX_NESTING_DEPTH:
        raise XferError(f"A filter is nested more than {_MAX_NESTING_DEPTH} levels deep")
    child_arguments = (context, depth + 1, is_strict and key not in ("$expr", "$regex", "$regularExpression"))
    if isinstance(node.value, dict):
        return _translate_fields(node, *child_arguments)
    if isinstance(node.value, list):
        return [_translate_value(element, "", *child_arguments) for element in node.get_items()]
    if not isinstance(node.value, str):
        return node.value
    value_text = node.get_text(child_arguments[2])
    if isinstance(node.value, NumberLiteral):
        return _translate_number(node, value_text)
    if key == "$date":
        _validate_date(node, value_text, context)
    return value_text


def _translate_number(node: Node, value_text: str) -> Any:
    if (
        _INTEGER_PATTERN.fullmatch(rendered_text := _SAMPLE_PARTITION.render_template(value_text))
        and abs(int(rendered_text)) < 1 << 63
    ):
        return int(value_text) if rendered_text == value_text else {"$numberLong": value_text}
    if not _FLOAT_PATTERN.fullmatch(value_text) or value_text.lstrip("-").isdigit():
        raise node.build_error(
            f"is {value_text[:50]!r}, which is not a number that BSON can represent",
            "Quote the value if it is a string.",
        )
    return float(value_text)


def _validate_date(node: Node, value_text: str, context: TranslationContext) -> None:
    try:
        timestamp = datetime.fromisoformat(_SAMPLE_PARTITION.render_template(value_text))
    except ValueError:
        raise node.build_error(
            f"is {value_text[:50]!r}, which is not an ISO 8601 date", "Write it as 2026-12-01T00:00:00+0800."
        ) from None
    if timestamp.tzinfo is None:
        context.get_required_timezone(node)


def translate_pre_sql(pre_sql: Node, columns: list[dict[str, Any]], context: TranslationContext) -> Any:
    pre_sql = pre_sql.parse_embedded_json().reject_unknown_keys("type json item")
    if not pre_sql:
        return None
    if (action := pre_sql["type"].validate_present().get_lowercase()) not in ("drop", "remove"):
        raise pre_sql["type"].build_error(f"must be drop or remove, got {action[:50]!r}")
    if action == "drop":
        return "drop"
    if pre_sql["json"]:
        query_filter = translate_query(pre_sql["json"], context)
    else:
        conditions = [
            _translate_condition(condition_node, columns, context) for condition_node in pre_sql["item"].get_items()
        ]
        query_filter = {"$and": conditions} if conditions else {}
    if not query_filter:
        raise pre_sql.build_error(
            "has no filter in `json` or `item`, and would remove every document",
            "Add a filter, or use the type drop to remove every document.",
        )
    return {"remove": query_filter}


def _translate_condition(
    condition_node: Node, columns: list[dict[str, Any]], context: TranslationContext
) -> dict[str, Any]:
    field_name = condition_node.reject_unknown_keys("name value condition")["name"].get_static_name()
    if (operator := str(condition_node["condition"].value or "$eq").strip().lower()) not in _COMPARISON_OPERATORS:
        raise condition_node["condition"].build_error(
            f"must be one of {', '.join(_COMPARISON_OPERATORS)}, got {operator[:50]!r}",
            "For other operators, write the filter as `json`.",
        )
    if (value_node := condition_node["value"]).value is None:
        raise value_node.build_error("is missing", "To match null, use `json`.")
    column = next((candidate for candidate in columns if candidate["name"] == field_name), None)
    if operator in ("$in", "$nin"):
        return {
            field_name: {
                operator: [
                    _cast_value(element, column, context) for element in value_node.validate_present().get_items()
                ]
            }
        }
    return {field_name: {operator: _cast_value(value_node, column, context)}}


def _cast_value(value_node: Node, column: dict[str, Any] | None, context: TranslationContext) -> Any:
    """Cast `value_node` to the type that the load assigns to `column`, because "100" never matches 100."""
    if isinstance(value_node.value, list | dict) or (column is None and type(value_node.value) is not str):
        return _translate_value(value_node, "", context, 1, True)
    value_text = value_node.get_text(is_strict=True)
    rendered_text = _SAMPLE_PARTITION.render_template(value_text)
    if column is None:
        if _TYPED_LITERAL_PATTERN.fullmatch(rendered_text):
            raise value_node.build_error(
                f"is {value_text[:50]!r}, which has an ambiguous type, "
                "and its field is not a column with a declared type",
                "Write the filter as `json`, where each value retains its JSON type.",
            )
        return value_text
    column_type = (column.get("item_type") if column.get("type") == "array" else column.get("type")) or "string"
    if column_type == "string":
        return value_text
    if rendered_text != value_text and column_type in _NUMBER_TYPE_WRAPPERS and _FLOAT_PATTERN.fullmatch(rendered_text):
        return {_NUMBER_TYPE_WRAPPERS[column_type]: value_text}
    if rendered_text != value_text and column_type == "date":
        _validate_date(value_node, value_text, context)
        return {"$date": value_text}
    typed_column = Column("", column_type, tuple(column.get("format", ())))
    schema = Schema(timezone=context.timezone or "UTC", decimal_separator=".")
    try:
        if rendered_text != value_text or not value_text.strip():
            raise ValueError("the value is blank or contains a date placeholder")
        parsed_value = scalars.FieldParser(typed_column, schema).parse_value(value_text)
    except ValueError as error:
        if column_type == "date" and re.match(r"\d{4}-\d\d-\d\d", value_text):
            _validate_date(value_node, value_text, context)
            return {"$date": value_text}
        raise value_node.build_error(
            f"is {value_text[:50]!r}, which is not a valid {column_type}, the type of its column: {error}"
        ) from None
    return orjson.loads(ExtendedJsonEncoder("canonical").encode_value(parsed_value))
