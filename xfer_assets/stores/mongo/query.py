"""Conversion and validation of MongoDB filters and pipelines written in YAML."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import date, datetime, time
from difflib import SequenceMatcher
from typing import Any
from zoneinfo import ZoneInfo

from bson import json_util
from bson.errors import BSONError, InvalidBSON
from pymongo.collection import Collection

from xfer_assets.engine.documents import Document
from xfer_assets.errors import XferError

_STRING_PATTERNS_BY_TYPE = {
    "date": re.compile(r"\d{4}[-/]\d\d?[-/]\d\d?([T ].*)?"),
    "objectId": re.compile(r"[0-9a-fA-F]{24}"),
    "number": re.compile(r"-?\d+(\.\d+)?"),
    "bool": re.compile(r"true|false", re.IGNORECASE),
}
_EXTENDED_JSON_KEYS = {"date": "$date", "objectId": "$oid"}
_HINTS_BY_TYPE = {
    "string": "Quote the value.",
    "bool": "Write the value without quotes.",
    "number": 'Write the value without quotes or, for a template, as {$numberDecimal: "..."}.',
}
_UNQUOTED_LITERAL_TYPES: dict[str, Any] = {"bool": bool, "number": int | float, "date": datetime}
_COMPARISON_OPERATORS = {"$eq", "$ne", "$gt", "$gte", "$lt", "$lte", "$in", "$nin", "$all", "$not"}
_SAMPLE_LIMIT_STAGE: Document = {"$limit": 1000}
_MIN_NAME_SIMILARITY = 0.8  # above 0.7, the similarity of `created_at` and a possibly absent `deleted_at`
_NAME_SAMPLE_DOCUMENT_COUNT = 100


def to_bson(yaml_value: Any, timezone: str) -> Any:
    """Convert Extended JSON and YAML dates in `yaml_value` to BSON types. Naive datetimes use `timezone`."""
    if isinstance(yaml_value, datetime):
        return yaml_value if yaml_value.tzinfo else yaml_value.replace(tzinfo=ZoneInfo(timezone))
    if isinstance(yaml_value, date):
        return datetime.combine(yaml_value, time(), ZoneInfo(timezone))
    if isinstance(yaml_value, list | tuple):
        return [to_bson(element, timezone) for element in yaml_value]
    if not isinstance(yaml_value, Mapping):
        return yaml_value
    fields = {str(key): to_bson(field_value, timezone) for key, field_value in yaml_value.items()}
    try:
        if list(fields) == ["$date"] and isinstance(date_value := fields["$date"], str | datetime):
            return to_bson(datetime.fromisoformat(date_value) if isinstance(date_value, str) else date_value, timezone)
        if fields == {"$oid": None}:  # the driver would generate a new ObjectId
            raise ValueError("$oid must be a string of 24 hexadecimal digits")
        # As an operator, $regex may have sibling keys, which the conversion would drop.
        return fields if "$regex" in fields else json_util.object_hook(fields)
    except KeyError as error:
        raise XferError(f"{dict(yaml_value)} is not valid Extended JSON: the key {error} is missing") from None
    except (ValueError, TypeError, AttributeError, ArithmeticError, BSONError) as error:
        raise XferError(f"{dict(yaml_value)} is not valid Extended JSON: {error}") from None


def validate_filter_types(
    collection: Collection[Document], match: Document, should_redact_values: bool = False
) -> None:
    """Raise if `match` compares a string with a value of another type, which would silently match nothing."""
    comparisons: dict[tuple[str, str, str], Any] = {}
    for field, operand in _iter_comparisons(match, ""):
        if isinstance(operand, str):
            for bson_type, pattern in _STRING_PATTERNS_BY_TYPE.items():
                if pattern.fullmatch(operand):
                    comparisons.setdefault((field, "string", bson_type), operand)
        elif literal_type := next(
            (
                type_name
                for type_name, python_types in _UNQUOTED_LITERAL_TYPES.items()
                if isinstance(operand, python_types)
            ),
            "",
        ):
            comparisons.setdefault((field, literal_type, "string"), operand)
    for (field, literal_type, stored_type), literal in comparisons.items():
        displayed_value = "***" if should_redact_values else literal
        stored_type_stage = _build_type_stage(field, stored_type)
        if extended_json_key := _EXTENDED_JSON_KEYS.get(stored_type):
            either_type_stage = _build_type_stage(field, [stored_type, literal_type])
            is_mistyped = _has_document(collection, either_type_stage, _SAMPLE_LIMIT_STAGE, stored_type_stage)
            hint = f'Write {{{extended_json_key}: "{displayed_value}"}} instead.'
        else:  # a field often contains both numbers and strings, and then either type is valid
            is_mistyped = (
                (field, stored_type, literal_type) not in comparisons
                and _has_document(collection, _SAMPLE_LIMIT_STAGE, stored_type_stage)
                and not _has_document(collection, _build_type_stage(field, literal_type))
            )
            hint = _HINTS_BY_TYPE[stored_type]
        if is_mistyped:
            literal_description = (
                f"string {displayed_value!r}" if literal_type == "string" else f"{literal_type} {displayed_value}"
            )
            raise XferError(
                f"The filter compares {field!r}, which contains {stored_type} values, with the {literal_description}, "
                "which never matches that type",
                hint,
            )


def validate_field_names(
    collection: Collection[Document], match: Document, projection: Document, pipeline_match: Document
) -> None:
    """Raise if a setting names a field that no document has, but a field with a similar name exists."""
    fields_by_setting = {
        "filter": _iter_filter_fields(match),
        "projection": _iter_projected_fields(projection),
        "pipeline": _iter_filter_fields({} if projection else pipeline_match),  # a projection can add fields
    }
    for setting, fields in fields_by_setting.items():
        for field in dict.fromkeys(fields):
            if suggestion := suggest_field_names(collection, field):
                raise XferError(
                    f"`{setting}` names the field {field!r}, which no document of {collection.full_name} has",
                    f"{suggestion} Correct the field name, or remove it from `{setting}`.",
                )


def suggest_field_names(collection: Collection[Document], field: str) -> str:
    """Return a hint with the stored names that are similar to `field`, or "" if there is none or `field` exists."""
    exists_stage = {"$match": {field: {"$exists": True}}}
    if _has_document(collection, _SAMPLE_LIMIT_STAGE, exists_stage):
        return ""
    stored_paths = {path for document in _iter_sample_documents(collection) for path in _iter_paths(document)}
    path = re.sub(r"\.\d+(?=\.|$)", "", field)  # array indexes
    similar_paths = sorted(stored_path for stored_path in stored_paths if _is_similar_path(path, stored_path))
    if path in stored_paths or not similar_paths or _has_document(collection, exists_stage):
        return ""
    return f"Did you mean {' or '.join(map(repr, similar_paths[:3]))}?"


def _iter_sample_documents(collection: Collection[Document]) -> Iterator[Document]:
    """Yield the first `_NAME_SAMPLE_DOCUMENT_COUNT` documents of `collection`, and a random sample for newer fields."""
    sample_stages: list[Document] = [
        {"$limit": _NAME_SAMPLE_DOCUMENT_COUNT},
        {"$sample": {"size": _NAME_SAMPLE_DOCUMENT_COUNT}},
    ]
    is_view = "viewOn" in collection.options()  # $sample would evaluate the entire view
    for stage in sample_stages[: 1 if is_view else 2]:
        with suppress(InvalidBSON):  # an export copies invalid UTF-8, which the driver cannot decode
            yield from collection.aggregate([stage], batchSize=10)


def _iter_paths(bson_value: Any, prefix: str = "") -> Iterator[str]:
    if isinstance(bson_value, list):
        for element in bson_value:
            yield from _iter_paths(element, prefix)
    elif isinstance(bson_value, dict):
        for field_name, field_value in bson_value.items():
            yield prefix + field_name
            yield from _iter_paths(field_value, f"{prefix}{field_name}.")


def _is_similar_path(path: str, stored_path: str) -> bool:
    components, stored_components = path.lower().split("."), stored_path.lower().split(".")
    return len(components) == len(stored_components) and all(
        map(_is_similar_name, components, stored_components, strict=True)
    )


def _is_similar_name(field_name: str, stored_name: str) -> bool:
    if field_name != stored_name and re.sub(r"\d+", "0", field_name) == re.sub(r"\d+", "0", stored_name):
        return False  # members of a series, such as address1 and address2
    return (
        sorted(field_name) == sorted(stored_name)
        or SequenceMatcher(None, field_name, stored_name).ratio() >= _MIN_NAME_SIMILARITY
    )


def _iter_filter_fields(condition: Any, prefix: str = "") -> Iterator[str]:
    if isinstance(condition, list):
        for subcondition in condition:
            yield from _iter_filter_fields(subcondition, prefix)
    elif isinstance(condition, dict):
        for key, operand in condition.items():
            if key in ("$and", "$or", "$nor", "$not", "$elemMatch"):
                yield from _iter_filter_fields(operand, prefix)
            elif key == "$expr":
                yield from (field for field, _ in _iter_comparisons(operand, ""))
            elif key and not key.startswith("$"):
                yield prefix + key
                yield from _iter_filter_fields(operand, f"{prefix}{key}.")


def _iter_projected_fields(projection: Document, prefix: str = "") -> Iterator[str]:
    """Yield the stored fields that `projection` includes, excludes or copies."""
    for key, expression in projection.items():
        if key.startswith("$"):
            continue
        if isinstance(expression, dict):
            yield from _iter_projected_fields(expression, f"{prefix}{key}.")
        elif isinstance(expression, int | float):
            yield prefix + key
        elif isinstance(expression, str) and re.match(r"\$\w", expression):
            yield expression[1:]


def _has_document(collection: Collection[Document], *stages: Document) -> bool:
    return bool(list(collection.aggregate([*stages, {"$limit": 1}, {"$count": "count"}])))


def _build_type_stage(field: str, bson_type: str | list[str]) -> Document:
    return {"$match": {field: {"$type": bson_type}}}


def _iter_comparisons(condition: Any, field: str) -> Iterator[tuple[str, Any]]:
    if field and not isinstance(condition, list | dict):
        yield field, condition
    elif isinstance(condition, list):
        if len(condition) == 2 and str(condition[0]).startswith("$"):  # operands in $expr
            field = str(condition[0])[1:] if re.match(r"\$\w", str(condition[0])) else ""
        for subcondition in condition:
            yield from _iter_comparisons(subcondition, field)
    elif isinstance(condition, dict):
        for key, operand in condition.items():
            if not key.startswith("$"):
                yield from _iter_comparisons(operand, f"{field}.{key}" if field else key)
            elif key in _COMPARISON_OPERATORS | {"$and", "$or", "$nor", "$elemMatch", "$expr"}:
                yield from _iter_comparisons(operand, field)
