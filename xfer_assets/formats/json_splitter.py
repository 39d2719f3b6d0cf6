"""Splits a JSON array, or a sequence of multiline values, into the source text of each value.

Values may be in shell syntax, and may be separated by commas and comments.
"""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice

from xfer_assets.codec.shell_json import COMMENT_REGEX, REGEX_LITERAL_REGEX, STRING_LITERAL_REGEX
from xfer_assets.errors import XferError, suggest_names
from xfer_assets.formats.delimited import MAX_RECORD_CHARACTERS

MAX_RECORD_TOKENS = 2_000_000  # keys and values
_MAX_BRACKET_DEPTH = 1000  # the decoder rejects a record at a lower depth
_MAX_ENVELOPE_KEYS, _MAX_ENVELOPE_DEPTH = 100, 3
_LARGE_RECORD_HINT = "If one object contains all the records, set `source.records_path` to the path of their array."

# Only the end of each value is required, so numbers are not converted.
_scan_json_value = json.JSONDecoder(parse_int=len, parse_float=len, strict=False).raw_decode
_IGNORED_REGEX = rf"(?:[ \t\r\n]++|{COMMENT_REGEX})*+"
_UNESCAPED_STRING_REGEX = r'"[^"]*+(?<!\\)"'  # `re` scans for one character several times as fast as for a set
_LITERAL_REGEX = rf"{_UNESCAPED_STRING_REGEX}|{STRING_LITERAL_REGEX}|{COMMENT_REGEX}|{REGEX_LITERAL_REGEX}"
_match_whitespace = re.compile(r"[ \t\r\n]*+").match
_match_comment = re.compile(COMMENT_REGEX).match
_match_scalar = re.compile(rf"""(?:[^\s"'`,:\[\]{{}}]++|{STRING_LITERAL_REGEX})*+""", re.DOTALL).match
_match_next_bracket = re.compile(rf"""(?:[^"'`/\[\]{{}}]++|{_LITERAL_REGEX})*+([\[\]{{}}])""", re.DOTALL).match
_match_excess_tokens = re.compile(
    rf"""(?:[\s,:\]}}]*+(?:[\[{{]|{_LITERAL_REGEX}|[\w$.+-]++|[^"'`/])){{{MAX_RECORD_TOKENS + 1}}}+""", re.DOTALL
).match
_match_json_start = re.compile(
    rf"""{_IGNORED_REGEX}(?:(?:\[{_IGNORED_REGEX})?\{{\s*+(?:["'}}]|[\w$]++\s*+:)|\[\s*+\]\s*+$)"""
).match
_MULTILINE_OBJECT_PATTERN = re.compile(r"^\{\r?\n[ \t]", re.MULTILINE)


def starts_with_json(head: str) -> bool:
    """Return whether `head` starts with an object, an array of objects or an empty array."""
    return bool(_match_json_start(head))


def is_line_delimited(head: str) -> bool:
    """Return False if `head` starts with an array, a comment or a comma-separated list, or has multiline values."""
    text = head.lstrip()
    first_line, _, remaining_text = text.partition("\n")
    if text.startswith(("[", "/")) or first_line.rstrip().endswith("},") or _MULTILINE_OBJECT_PATTERN.search(text):
        return False
    try:
        return "\n" not in text[: _scan_json_value(text)[1]]
    except ValueError, RecursionError:
        has_continuation_line = first_line.rstrip().endswith((",", "{", "[")) and remaining_text.startswith((" ", "\t"))
        return first_line.strip() != "{" and not has_continuation_line


def validate_token_count(record_text: str, line_number: int) -> None:
    """Raise `XferError` if `record_text` has too many keys and values to parse in bounded memory."""
    if len(record_text) > MAX_RECORD_TOKENS and _match_excess_tokens(record_text):
        raise _build_limit_error(line_number, f"{MAX_RECORD_TOKENS:,} keys and values")


def _build_limit_error(line_number: int, limit_description: str) -> XferError:
    return XferError(f"The record at line {line_number} has more than {limit_description}", _LARGE_RECORD_HINT)


class _JsonScanner:
    def __init__(self, chunks: Iterator[str], line_number: int) -> None:
        self._chunks, self._buffer, self._offset, self.line_number = chunks, "", 0, line_number
        self._is_strict_json = True

    def peek_character(self) -> str:
        """Return the next character outside whitespace and comments, or an empty string at the end of the input."""
        while True:
            self.consume_characters(
                _match_whitespace(self._buffer, self._offset).end() - self._offset  # type: ignore[union-attr]
            )
            character = self._buffer[self._offset : self._offset + 1]
            if character and character != "/":
                return character
            comment = _match_comment(self._buffer, self._offset)
            if (not comment or comment.end() == len(self._buffer)) and self._fill_buffer():
                continue
            if not comment:
                return character
            self.consume_characters(len(comment[0]))

    def consume_characters(self, character_count: int) -> str:
        consumed_text = self._buffer[self._offset : self._offset + character_count]
        self._offset += character_count
        self.line_number += consumed_text.count("\n")
        return consumed_text

    def read_value(self) -> str:
        """Consume and return the value at the current offset. Only its brackets and quotes are validated."""
        if self._buffer[self._offset : self._offset + 1] not in ("{", "["):
            return self.consume_characters(self._measure_scalar())
        # The C scanner is several times as fast, but it builds the value, so its input must be small.
        if self._is_strict_json and len(self._buffer) <= MAX_RECORD_TOKENS:
            try:
                return self.consume_characters(_scan_json_value(self._buffer, self._offset)[1] - self._offset)
            except json.JSONDecodeError as error:
                self._is_strict_json = error.pos > len(self._buffer) - 10 or "Unterminated" in error.msg
            except RecursionError:
                pass
        line_number, value_text = self.line_number, self.consume_characters(self._measure_container())
        validate_token_count(value_text, line_number)
        return value_text

    def iter_members(self) -> Iterator[str]:
        """Yield each key of the object at the current offset, or "" for each item of the array.

        The caller consumes the member's value before it resumes the iteration.
        """
        closing_bracket = "]" if self.consume_characters(1) == "[" else "}"
        while (character := self.peek_character()) != closing_bracket:
            if character:
                yield self._read_key() if closing_bracket == "}" else ""
            if (character := self.peek_character()) == ",":
                self.consume_characters(1)
            elif character != closing_bracket:
                raise self.build_syntax_error(
                    f"expecting , or {closing_bracket}" if character else f"the closing {closing_bracket} is missing"
                )
        self.consume_characters(1)

    def build_syntax_error(self, reason: str) -> XferError:
        return XferError(f"Line {self.line_number} is not valid JSON: {reason}", "Fix the file.")

    def _read_key(self) -> str:
        key_text = self.consume_characters(self._measure_scalar())
        if self.peek_character() != ":":
            raise self.build_syntax_error("expecting : after a key")
        self.consume_characters(1)
        self.peek_character()
        with suppress(ValueError):
            return str(json.loads(key_text))
        return key_text.strip("'")

    def _measure_scalar(self) -> int:
        while True:
            end_offset = _match_scalar(self._buffer, self._offset).end()  # type: ignore[union-attr]
            scalar_length = end_offset - self._offset
            if self._buffer[end_offset : end_offset + 1] not in "\"'`" or not self._fill_buffer():
                if not scalar_length:
                    raise self.build_syntax_error("expecting a value")
                return scalar_length

    def _measure_container(self) -> int:
        container_length = depth = 0
        for _ in range(2 * MAX_RECORD_TOKENS):
            while not (match := _match_next_bracket(self._buffer, self._offset + container_length)):
                if not self._fill_buffer():
                    raise self.build_syntax_error("the value that starts on this line has an unclosed bracket or quote")
            container_length = match.end() - self._offset
            depth += 1 if match[1] in "[{" else -1
            if not depth:
                return container_length
            if depth > _MAX_BRACKET_DEPTH:
                raise self.build_syntax_error(f"it is nested too deeply (over {_MAX_BRACKET_DEPTH:,} levels)")
        raise _build_limit_error(self.line_number, f"{MAX_RECORD_TOKENS:,} keys and values")

    def _fill_buffer(self) -> bool:
        """Double the unconsumed buffer, to limit the rescans of a long value. Return False at end of input."""
        buffered_length = len(self._buffer) - self._offset
        if buffered_length > MAX_RECORD_CHARACTERS:
            raise _build_limit_error(self.line_number, f"{MAX_RECORD_CHARACTERS:,} characters")
        chunks, read_length = [self._buffer[self._offset :]], 0
        min_read_length = min(buffered_length, MAX_RECORD_CHARACTERS - buffered_length)
        while read_length <= min_read_length and (chunk := next(self._chunks, "")):
            chunks.append(chunk)
            read_length += len(chunk)
        if read_length:
            self._buffer, self._offset = "".join(chunks), 0
        return read_length > 0


def iter_json_values(chunks: Iterator[str], line_number: int = 1, path: str = "") -> Iterator[tuple[int, str]]:
    """Yield the line number and text of each array element or top-level value in `chunks`.

    With the dotted `path`, yield the elements of the array at that path in each top-level object.
    """
    scanner = _JsonScanner(chunks, line_number)
    while character := scanner.peek_character():
        if path or character == "[":
            yield from _iter_array_at_path(scanner, path.split(".") if path else [], path)
        else:
            yield scanner.line_number, scanner.read_value()
        if scanner.peek_character() == ",":
            scanner.consume_characters(1)


def _iter_array_at_path(scanner: _JsonScanner, keys: Sequence[str], path: str) -> Iterator[tuple[int, str]]:
    if scanner.peek_character() != ("{" if keys else "["):
        raise XferError(
            f"Line {scanner.line_number} has no {'object' if keys else 'array'} for `source.records_path`={path!r}",
            "Set `source.records_path` to the dotted path of the array of records.",
        )
    sibling_keys, has_key = list[str](), not keys
    for key in scanner.iter_members():
        if not keys:
            yield scanner.line_number, scanner.read_value()
        elif key == keys[0]:
            has_key = True
            yield from _iter_array_at_path(scanner, keys[1:], path)
        else:
            scanner.read_value()
            if len(sibling_keys) < _MAX_ENVELOPE_KEYS:
                sibling_keys.append(key[:200])
    if not has_key:
        raise XferError(
            f"The object has no key {keys[0]!r} for `source.records_path`={path!r}",
            suggest_names(keys[0], sibling_keys),
        )


def _read_members(object_text: str) -> dict[str, str]:
    """Return the source text of the first values of `object_text` by key, or {} if it is not a valid object."""
    scanner = _JsonScanner(iter([object_text]), 1)
    with suppress(XferError):
        if scanner.peek_character() == "{":
            return {key: scanner.read_value() for key in islice(scanner.iter_members(), _MAX_ENVELOPE_KEYS)}
    return {}


def _find_records_path(members: dict[str, str], max_depth: int) -> str | None:
    for key, value_text in sorted(members.items(), key=lambda member: -len(member[1])):
        if value_text.startswith("[") and starts_with_json(value_text):
            return key
        if max_depth > 1 and (path := _find_records_path(_read_members(value_text), max_depth - 1)):
            return f"{key}.{path}"
    return None


def validate_single_record(record_text: str, field_names: Sequence[str]) -> None:
    """Raise if `record_text`, the only value in a file, appears to be a container of records and not a record.

    An object that has an `_id`, or all of `field_names`, is a record.
    """
    members = _read_members(record_text)
    keys = set(map(str.lower, members))
    single_record_hint = "To load the object as one document, set `source.records_path` to a single dot."
    first_row_keys = {next(iter(_read_members(value_text)), None) for value_text in members.values()}
    if first_row_keys == {"0"} or keys == {"columns", "index", "data"}:
        raise XferError(
            "The file is a pandas DataFrame in column or split orientation",
            f"Save it with to_json(orient='records', date_format='iso'). {single_record_hint}",
        )
    if "_id" in keys or (
        field_names and all(field_name.lower().partition(".")[0] in keys for field_name in field_names)
    ):
        return
    if path := _find_records_path(members, _MAX_ENVELOPE_DEPTH):
        raise XferError(
            f"The file is one object with an array at {path[:200]!r}",
            f"To load the array's items, set `source.records_path: {path[:200]}`. {single_record_hint}",
        )
