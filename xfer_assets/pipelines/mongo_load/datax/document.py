"""A job file as a tree whose values are read on demand, with their variables substituted.

Passwords and user names are never read, so no message or setting can contain them.
"""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from xfer_assets.codec.shell_json import to_strict_json
from xfer_assets.errors import XferError, suggest_names

_MAX_JOB_FILE_BYTES = 1 << 20
# The business date of DataWorks is the partition date.
DATE_VARIABLES = {
    "bizdate": "{day:%Y%m%d}",
    "bdp.system.bizdate": "{day:%Y%m%d}",
    "yyyymmdd": "{day:%Y%m%d}",
    "yyyy-mm-dd": "{day}",
}
_VARIABLE_PATTERN = re.compile(r"\$\{([^{}]*)\}|\$([A-Za-z_]\w*)|\$\[(?:yyyy|hh24|add_months)[^\]]*\]")
_WHITESPACE_OR_COMMENT_REGEX = r"(?:\s|//[^\r\n]*+|/\*.*?\*/)"
_LENIENT_TOKEN_PATTERN = re.compile(
    rf'"(?:[^"\\]|\\.)*+"?|(?P<ignored>//[^\r\n]*|/\*.*?(?:\*/|\Z)|,(?={_WHITESPACE_OR_COMMENT_REGEX}*+[\]}}]))'
    r"|(?P<variable>\$\{[\w.-]*+\}|\$\w+)",
    re.DOTALL,
)


class NumberLiteral(str):
    """The source text of a number or of an unquoted variable."""


def parse_lenient_json(json_text: str) -> Any:
    """Parse `json_text`, allowing comments, trailing commas and unquoted variables. Raise ValueError if invalid."""

    def normalize_token(match: re.Match[str]) -> str:
        if match["variable"]:
            return f'{{"": "{match[0]}"}}'
        return re.sub(r"[^\n]", " ", match[0]) if match["ignored"] else match[0]

    try:
        return json.loads(
            _LENIENT_TOKEN_PATTERN.sub(normalize_token, json_text),
            object_pairs_hook=_build_mapping,
            parse_int=NumberLiteral,
            parse_float=NumberLiteral,
            strict=False,
        )
    except json.JSONDecodeError as error:
        raise ValueError(f"{error.msg.removesuffix(' at')} at line {error.lineno}") from None
    except RecursionError:
        raise ValueError("The JSON is nested too deeply") from None


def _build_mapping(fields: list[tuple[str, Any]]) -> Any:
    if len(fields) == 1 and fields[0][0] == "" and isinstance(fields[0][1], str):
        return NumberLiteral(fields[0][1])
    mapping: dict[str, Any] = {}
    for key, value in fields:
        if key in mapping:
            raise ValueError(f"The key {key[:100]!r} is duplicated")
        mapping[key] = value
    return mapping


def read_job(path: Path, variables: Mapping[str, str]) -> Node:
    try:
        if (size_bytes := path.stat().st_size) > _MAX_JOB_FILE_BYTES:
            raise XferError(
                f"The job file has {size_bytes:,} bytes, which is over 1 MiB", "Specify the job file, not a data file."
            )
        file_content = path.read_bytes()
        root_value = parse_lenient_json(file_content.decode(json.detect_encoding(file_content)))
    except OSError as error:
        raise XferError(f"Cannot read the job file: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise XferError(
            f"The job file is not UTF-8 or UTF-16 text: invalid byte at offset {error.start}", "Save it as UTF-8."
        ) from None
    except ValueError as error:
        raise XferError(f"The job file is not valid JSON: {error}") from None
    return Node(root_value, "", DATE_VARIABLES | dict(variables))


@dataclass(frozen=True, repr=False)
class Node:
    """A JSON value and its path in the job file. A missing, null or empty value is falsy."""

    value: Any
    path: str
    variables: Mapping[str, str]

    def __bool__(self) -> bool:
        return self.value not in (None, "", [], {})

    def __getitem__(self, key_names: str) -> Node:
        """Return the field that matches any of the space-separated `key_names`, case-insensitively."""
        lowercase_names = key_names.lower().split()
        fields = self._get_mapping()
        matching_keys = [key for key in fields if key.strip().lower() in lowercase_names]
        nonempty_keys = [key for key in matching_keys if self._create_child(fields[key], key)]
        if len(nonempty_keys) > 1 and fields[nonempty_keys[0]] != fields[nonempty_keys[1]]:
            raise self.build_error(
                f"has both `{nonempty_keys[0]}` and `{nonempty_keys[1]}`", "Remove one of the two keys."
            )
        key = (nonempty_keys or matching_keys or key_names.split())[0]
        return self._create_child(fields.get(key), key)

    def build_error(self, reason: str, hint: str = "") -> XferError:
        return XferError(f"`{self.path}` {reason}" if self.path else f"The job file {reason}", hint)

    def reject_unknown_keys(self, key_names: str) -> Node:
        """Raise for a non-empty key that is not in `key_names`: ignoring a misspelled key would change the load."""
        known_keys = key_names.split()
        for key, value in self._get_mapping().items():
            child = self._create_child(value, key[:100])
            if child and key.strip().lower() not in key_names.lower().split():
                raise child.build_error("is not supported", suggest_names(key, known_keys))
        return self

    def validate_present(self) -> Node:
        if not self:
            raise self.build_error("is missing")
        return self

    def get_items(self) -> list[Node]:
        """Return the items of a list. Any other non-empty value is treated as a one-item list."""
        if not isinstance(self.value, list):
            return [self] if self else []
        return [self._create_child(element, str(index)) for index, element in enumerate(self.value)]

    def get_text(self, is_strict: bool = False) -> str:
        """Return the value with variables substituted. An undefined `$name` is retained, or raises if `is_strict`."""
        if isinstance(self.value, list | dict):
            raise self.build_error(f"must be a string, got {'a list' if isinstance(self.value, list) else 'an object'}")
        if not isinstance(self.value, str):
            return "" if self.value is None else json.dumps(self.value)

        def substitute_variable(match: re.Match[str]) -> str:
            variable_name = match[1] or match[2]
            if variable_name in self.variables:
                return self.variables[variable_name]
            if match[2] and not is_strict:
                return match[0]
            raise self.build_error(
                f"uses the variable {match[0]}, which has no value",
                "Set it with --var NAME=VALUE or in `variables`, where {day} is the partition date. "
                f"The partition date is also {_format_variable_names(DATE_VARIABLES)}.",
            )

        return _VARIABLE_PATTERN.sub(substitute_variable, self.value)

    def get_lowercase(self) -> str:
        return self.get_text().strip().lower()

    def get_static_name(self) -> str:
        """Return a database, collection or field name, which must not depend on the partition date."""
        if re.search(r"\{(next_)?day", static_name := self.validate_present().get_text(is_strict=True)):
            raise self.build_error(
                f"cannot depend on the partition date, got {static_name[:50]!r}", "Set its variable to a constant."
            )
        return static_name

    def get_bool(self) -> bool:
        if self.get_lowercase() not in ("", "true", "false"):
            raise self.build_error(f"must be true or false, got {self.get_text()[:50]!r}")
        return self.get_lowercase() == "true"

    def get_float(self) -> float | None:
        if self and not re.fullmatch(r"-?\d{1,18}(\.\d+)?(e[+-]?\d\d?)?", self.get_lowercase()):
            raise self.build_error(f"must be a number, got {self.get_text()[:50]!r}")
        return float(self.get_lowercase()) if self else None

    def get_int(self) -> int | None:
        if (number := self.get_float()) is not None and number % 1:
            raise self.build_error(f"must be an integer, got {number}")
        return None if number is None else int(number)

    def parse_embedded_json(self) -> Node:
        """Return this node, with a string value parsed as JSON in mongo shell syntax."""
        if not (self and isinstance(self.value, str)):
            return self
        try:
            return replace(self, value=parse_lenient_json(to_strict_json(self.value)))
        except ValueError as error:
            raise self.build_error(f"is not valid JSON: {error}") from None

    def get_fields(self) -> list[tuple[str, Node]]:
        return [(key, self._create_child(value, key)) for key, value in self._get_mapping().items()]

    def _get_mapping(self) -> dict[str, Any]:
        if self and not isinstance(self.value, dict):
            raise self.build_error(f"must be an object, got {'a list' if isinstance(self.value, list) else 'a scalar'}")
        return self.value or {}

    def _create_child(self, value: Any, key: str) -> Node:
        return Node(value, f"{self.path}.{key}" if self.path else key, self.variables)


def _format_variable_names(variable_names: Iterable[str]) -> str:
    return ", ".join(f"${{{variable_name}}}" for variable_name in variable_names)
