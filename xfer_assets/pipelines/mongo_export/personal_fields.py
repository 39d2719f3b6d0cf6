"""A heuristic for the fields of sampled documents that may contain personal data."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

_SECRET_NAME_PATTERN = re.compile(
    r"(^|_)(password|passwd|pwd|secret|token|api_?key|card|card_?number|credit_?card|cvv|cvc|password_hash)$"
)
_PERSONAL_NAME_PATTERN = re.compile(
    r"(^|_)(e_?mail|phone|telephone|mobile|ssn|passport|iban|tax_id|ip|address|street|dob|birth(_?date|day)?"
    r"|(first|last|full|given|family|sur|user)_?name)(e?s|_number|_?\d)?$"
)
_EMAIL_PATTERN = re.compile(r"[^@\s]{1,64}@[^@\s.]{1,63}\.[^@\s]{2,190}")
_FIELD_NAME_PATTERN = re.compile(r"(?!.*\d{4})[^\W\d][\w -]{0,63}")
_MAX_FIELD_COUNT = 50  # a subdocument with more distinct keys is a map, whose keys are data
_MAX_DEPTH = 8


def find_personal_fields(documents: Iterable[dict[str, Any]], path_prefix: str = "") -> dict[str, str]:
    """Return the suggested mask action by field path of `documents`. No path contains a key that may be data."""
    values_by_field_name: dict[str, list[Any]] = {}
    for document in documents:
        for field_name, value in document.items():
            values_by_field_name.setdefault(field_name, []).extend(_flatten_arrays(value))
    field_names = list(filter(_FIELD_NAME_PATTERN.fullmatch, values_by_field_name))
    actions_by_path: dict[str, str] = {}
    for field_name in field_names:
        path, values = path_prefix + field_name, values_by_field_name[field_name]
        subdocuments = [value for value in values if isinstance(value, dict)]
        snake_case_name = re.sub(r"(?<=[a-z])(?=[A-Z])|[ -]", "_", field_name).lower()
        if path == "_id" or all(isinstance(value, bool) for value in values):
            continue
        if _SECRET_NAME_PATTERN.search(snake_case_name):
            actions_by_path[path] = "drop"
        elif _PERSONAL_NAME_PATTERN.search(snake_case_name) or _has_email_address(values):
            actions_by_path[path] = "drop" if subdocuments else "hash"
        elif subdocuments and path.count(".") < _MAX_DEPTH:
            subdocument_keys = {key for subdocument in subdocuments for key in subdocument}
            nested_actions = find_personal_fields(subdocuments, f"{path}.")
            if len(subdocument_keys) <= _MAX_FIELD_COUNT and not _has_email_address(subdocument_keys):
                actions_by_path |= nested_actions
            elif nested_actions or _has_email_address(subdocument_keys):
                actions_by_path[path] = "drop"
    return actions_by_path


def _has_email_address(values: Iterable[Any]) -> bool:
    return any(isinstance(value, str) and _EMAIL_PATTERN.fullmatch(value) for value in values)


def _flatten_arrays(value: Any) -> Iterator[Any]:
    if isinstance(value, list):
        for element in value:
            yield from _flatten_arrays(element)
    elif value is not None:
        yield value
