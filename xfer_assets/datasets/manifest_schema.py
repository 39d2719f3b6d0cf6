"""Validation of a manifest's JSON values, which a user or another tool may have edited."""

import re
import reprlib
from collections.abc import Callable
from datetime import datetime
from typing import Any, NamedTuple

from xfer_assets.formats.compression import COMPRESSION_CODECS


class _Rule(NamedTuple):
    description: str
    is_valid: Callable[[Any], object]


class _RequiredKeys(dict[str, Any]):
    """The schema of an object that must have all of these keys."""


def _create_choice_rule(*choices: str) -> _Rule:
    return _Rule(f"one of {', '.join(map(repr, choices))}", lambda value: value in choices)


def _allow_null(rule: _Rule) -> _Rule:
    return _Rule(f"{rule.description} or null", lambda value: value is None or rule.is_valid(value))


def _is_valid_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 1 << 63


def _is_timestamp(value: Any) -> bool:
    try:
        timestamp = datetime.fromisoformat(value)
    except ValueError, TypeError:
        return False
    return timestamp.tzinfo is not None and 1970 <= timestamp.year < 9999


_COUNT = _Rule("a non-negative integer", _is_valid_count)
_STRING = _Rule("a string", lambda value: isinstance(value, str))
_STRINGS = _Rule("an array of strings", lambda value: isinstance(value, list) and all(map(_STRING.is_valid, value)))
_BOOLEAN = _Rule("true or false", lambda value: isinstance(value, bool))
_TIMESTAMP = _Rule("an ISO 8601 timestamp with a UTC offset", _is_timestamp)
_DATE = _Rule("a date", lambda value: re.fullmatch(r"\d{4}-\d\d-\d\d", str(value)))
_SHA256 = _Rule("64 hexadecimal digits", lambda value: isinstance(value, str) and re.fullmatch("[0-9a-f]{64}", value))
_BLOCK = _Rule(
    "three non-negative integers",
    lambda value: isinstance(value, list) and len(value) == 3 and all(map(_is_valid_count, value)),
)

# A dict is an object, whose keys are all optional; the key "*" matches any other key. A list is an array.
_MANIFEST_SCHEMA = {
    "file": _STRING,
    "format": {
        "name": _STRING,
        "flavor": _create_choice_rule("relaxed", "canonical", "plain"),
        "delimiter": _create_choice_rule(",", ";", "\t"),
        "decimal_mark": _create_choice_rule(".", ","),
        "columns": _STRINGS,
        "has_every_field": _BOOLEAN,
    },
    "compression": _create_choice_rule(*COMPRESSION_CODECS),
    "day": _STRING,
    "location": _STRING,
    "rows": _COUNT,
    "bytes": _COUNT,
    "sha256": _allow_null(_SHA256),
    "expected": _allow_null(_COUNT),
    "counts": {"*": _Rule("a non-negative number", lambda value: type(value) in (int, float) and value >= 0)},
    "started_at": _TIMESTAMP,
    "finished_at": _TIMESTAMP,
    "blocks": [_BLOCK],
    "notes": {  # only the keys whose values affect a reader's logic
        "closed": _allow_null(_BOOLEAN),
        "cluster_time": {"t": _COUNT, "i": _COUNT},
        "column_types": {"*": _STRING},
        "columns": _allow_null(_STRINGS),
        "documents": _COUNT,
        "erased_by": _STRINGS,
        "erased_rows": _COUNT,
        "fields": _allow_null(_STRINGS),
        "id_checksum": _allow_null(_STRING),
        "indices": _STRINGS,
        "items": _COUNT,
        "key": {"*": _STRING},
        "mask_omissions": _STRINGS,
        "metadata": _RequiredKeys(type=_STRING, options={}, indexes=[_RequiredKeys(name=_STRING, key={})]),
        "outputs": _STRINGS,
        "previous_partition": _allow_null(_DATE),
        "recent_updates": {"field": _STRING, "since": _TIMESTAMP, "sum": _STRING},
        "retained_read_at": _TIMESTAMP,
        "routed": _COUNT,
        "settings": {},
        "source_count": _COUNT,
        "source_settings": {"mask": {"*": _create_choice_rule("drop", "hash")}},
        "unpartitioned": _RequiredKeys(undated=_COUNT, before_start_date=_COUNT, truncated=_BOOLEAN, start_date=_DATE),
    },
}


def validate_manifest_fields(fields: Any) -> None:
    """Raise `ValueError`, naming the key, if a known key of `fields` has an invalid value."""
    _validate_value(fields, _MANIFEST_SCHEMA, "")


def _validate_value(value: Any, schema: Any, path: str) -> None:
    if isinstance(schema, _Rule):
        if schema.is_valid(value):
            return
        expected = schema.description
    elif not isinstance(value, dict if isinstance(schema, dict) else list):
        expected = "an object" if isinstance(schema, dict) else "an array"
    elif isinstance(schema, _RequiredKeys) and set(schema) - set(value):
        expected = f"an object with the keys {', '.join(schema)}"
    else:
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            child_schema = schema.get(key, schema.get("*")) if isinstance(schema, dict) else schema[0]
            if child_schema is not None:
                _validate_value(child, child_schema, f"{path}.{key}")
        return
    raise ValueError(f"`{path[1:]}` is {reprlib.repr(value)}, expected {expected}")
