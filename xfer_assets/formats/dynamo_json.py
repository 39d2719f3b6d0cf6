"""Converts DynamoDB's typed JSON to untyped documents, with no loss of numeric precision."""

import json
import re
from collections.abc import Callable
from decimal import MAX_EMAX, MAX_PREC, MIN_EMIN, Context, Decimal
from typing import Any

from orjson import Fragment

type DynamoItem = dict[str, dict[str, Any]]
# The partition key, then any sort key, each with its type: S, N or B.
type KeySchema = dict[str, str]
type ItemKey = dict[str, str]  # numbers are in canonical form, and binary is base64

type NumberParser = Callable[[str], Any]

_EXACT_CONTEXT = Context(prec=MAX_PREC, Emax=MAX_EMAX, Emin=MIN_EMIN, traps=[])
_is_canonical_number = re.compile(r"-?[1-9][0-9]*(\.[0-9]*[1-9])?|0").fullmatch


def parse_normalized_decimal(number_text: str) -> Decimal:
    """Parse `number_text` as a Decimal with no trailing zeros and no negative zero."""
    return _EXACT_CONTEXT.normalize(_EXACT_CONTEXT.create_decimal(number_text)) or Decimal(0)


def canonicalize_number(number_text: str) -> str:
    """Return the canonical form of DynamoDB's `number_text`: 1E+3 and 1000.0 both become 1000."""
    return number_text if _is_canonical_number(number_text) else format(parse_normalized_decimal(number_text), "f")


def to_json_number(number_text: str) -> Fragment:
    """Return `number_text` as a fragment that orjson writes at full precision."""
    return Fragment(canonicalize_number(number_text))


def to_document(item: DynamoItem, parse_number: NumberParser) -> dict[str, Any]:
    """Convert `item`: a set becomes a tuple, binary remains base64, and numbers are parsed by `parse_number`."""
    return {
        attribute_name: attribute_value["S"]
        if "S" in attribute_value
        else _convert_attribute_value(attribute_value, parse_number)
        for attribute_name, attribute_value in item.items()
    }


def _convert_attribute_value(attribute_value: dict[str, Any], parse_number: NumberParser) -> Any:
    ((type_code, payload),) = attribute_value.items()
    if type_code == "N":
        return parse_number(payload)
    if type_code == "M":
        return to_document(payload, parse_number)
    if type_code == "L":
        return [_convert_attribute_value(element, parse_number) for element in payload]
    if type_code in ("SS", "BS"):
        return tuple(payload)
    if type_code == "NS":
        return tuple(map(parse_number, payload))
    return None if type_code == "NULL" else payload


def parse_json(json_text: bytes, parse_number: NumberParser) -> Any:
    """Parse `json_text` with `parse_number`, because orjson would round its numbers to floats."""
    return json.loads(json_text, parse_int=parse_number, parse_float=parse_number)
