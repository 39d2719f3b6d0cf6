"""Parses delimited text in chunks of complete records, so that each chunk can be parsed independently."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Literal, NamedTuple

from xfer_assets.codec.schema import MAX_DOCUMENT_BYTES, RowError
from xfer_assets.errors import XferError

MAX_RECORD_CHARACTERS = 4 * MAX_DOCUMENT_BYTES  # text can be longer than its BSON
MAX_FIELD_COUNT = 100_000
POSTGRES_NULL = "\0"  # the unescaped form of \N; PostgreSQL text cannot contain NUL

_LINE_PATTERN = re.compile(r"[^\r\n]*+(?:\r\n?|\n)|[^\r\n]++")
_ROW_COUNT_FOOTER_PATTERN = re.compile(r"(?:^|\n)\(\d+ rows?\)\s*\Z")
_BACKSLASH_ESCAPE_PATTERN = re.compile(r"\\(.)")
_ESCAPED_CHARACTERS = dict(zip("bfnrtv", "\b\f\n\r\t\v", strict=True))

csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))


@dataclass(frozen=True)
class Dialect:
    """With `has_space_after_delimiter`, a space follows every delimiter and is not part of the field.

    With `has_backslash_escapes`, fields are escaped as in the text format of PostgreSQL's COPY.
    """

    delimiter: str | None = None
    quote: str | None = '"'
    header: bool | Literal["skip"] = True
    has_space_after_delimiter: bool = False
    has_backslash_escapes: bool = False


class CsvRecord(NamedTuple):
    """`line_index` is zero-based. A record with malformed quoting has an `error` and no `fields`."""

    line_index: int
    text: str
    fields: list[str]
    error: str = ""
    is_unclosed: bool = False

    @property
    def is_blank(self) -> bool:
        return not self.error and _is_blank_record(self.fields)


def _is_blank_record(fields: Sequence[str]) -> bool:
    """Return whether all `fields` are blank. A single quoted empty field is a one-column table's empty value."""
    return fields != [""] and not "".join(fields).strip()


def count_lines(text: str) -> int:
    """Return the number of line breaks (LF, CRLF or CR) in `text`."""
    return text.count("\n") + (text.count("\r") - text.count("\r\n") if "\r" in text else 0)


def _create_csv_reader(lines: Iterable[str], dialect: Dialect) -> Iterator[list[str]]:
    return csv.reader(
        lines,
        delimiter=dialect.delimiter or ",",
        quotechar=dialect.quote,
        quoting=csv.QUOTE_MINIMAL if dialect.quote else csv.QUOTE_NONE,
        skipinitialspace=dialect.has_space_after_delimiter,
        strict=True,
    )


def iter_records(text: str, dialect: Dialect) -> Iterator[CsvRecord]:
    """Yield every record of `text` with its source text, including blank records. This is the slow path."""
    consumed_lines: list[str] = []
    is_exhausted = False

    def iter_lines() -> Iterator[str]:
        nonlocal is_exhausted
        for match in _LINE_PATTERN.finditer(text):
            consumed_lines.append(line := match[0])
            yield line
        is_exhausted = True

    reader, line_index = _create_csv_reader(iter_lines(), dialect), 0
    while True:
        try:
            fields, error = next(reader), ""
        except StopIteration:
            return
        except csv.Error:  # the reader requests a line after the last one only inside a quoted field
            fields, error = [], "is never closed" if is_exhausted else "has characters after its closing quote"
        yield CsvRecord(line_index, "".join(consumed_lines), fields, error, is_exhausted)
        line_index += len(consumed_lines)
        consumed_lines.clear()


class MalformedQuoteError(Exception):
    """A malformed quoted field spans line breaks, so the record boundaries cannot be determined."""

    def __init__(self, line_index: int, reason: str) -> None:
        self.line_index, self.reason = line_index, reason

    def to_xfer_error(self, file_name: str, first_line_number: int) -> XferError:
        return XferError(
            f"{file_name}, line {first_line_number + self.line_index}: a quoted field {self.reason}",
            "Fix that line, or set `source.quote: null` if quotes in this file are literal characters.",
        )


def parse_columns(text: str, dialect: Dialect, field_count: int) -> tuple[list[Sequence[str]], dict[int, RowError]]:
    """Return the columns of the valid records, and the errors of the others by index among non-blank records."""
    columns, row_errors = _split_columns(text, dialect, field_count)
    if dialect.has_backslash_escapes and "\\" in text:
        columns = [[_unescape_field(field) if "\\" in field else field for field in column] for column in columns]
    if _ROW_COUNT_FOOTER_PATTERN.search(text, max(0, len(text) - 40)):
        last_index = len(columns[0]) + len(row_errors) - 1
        if last_index not in row_errors:
            columns = [column[:-1] for column in columns]
        row_errors[last_index] = RowError("", "The line is the row count of psql: export with psql --csv")
    return columns, row_errors


def _unescape_field(field: str) -> str:
    if field == "\\N":
        return POSTGRES_NULL
    return _BACKSLASH_ESCAPE_PATTERN.sub(lambda match: _ESCAPED_CHARACTERS.get(match[1], match[1]), field)


def _split_columns(text: str, dialect: Dialect, field_count: int) -> tuple[list[Sequence[str]], dict[int, RowError]]:
    if columns := _try_parse_uniform_columns(text, dialect, field_count):
        return columns, {}
    rows: list[list[str]] = []
    row_errors: dict[int, RowError] = {}
    for record in iter_records(text, dialect):
        if record.is_unclosed or (record.error and count_lines(record.text.rstrip("\r\n"))):
            raise MalformedQuoteError(record.line_index, record.error)
        if record.is_blank:
            continue
        row_index = len(rows) + len(row_errors)
        if record.error:
            row_errors[row_index] = RowError("", f"A quoted field {record.error}")
        elif (actual_count := len(record.fields)) != field_count:
            quantifier = "many" if actual_count > field_count else "few"
            row_errors[row_index] = RowError("", f"Too {quantifier} fields: {actual_count}, expected {field_count}")
        else:
            rows.append(record.fields)
    return list(zip(*rows, strict=True)) or [()] * field_count, row_errors


def _try_parse_uniform_columns(text: str, dialect: Dialect, field_count: int) -> list[Sequence[str]] | None:
    """Return the columns without a Python loop over records, or None if a record is invalid or blank.

    Text without quotes is split in one call, three times faster than the csv module.
    """
    columns: list[Sequence[str]]
    if dialect.has_space_after_delimiter or (dialect.quote and dialect.quote in text):
        try:
            rows = list(filter(None, _create_csv_reader(io.StringIO(text, newline=""), dialect)))
        except csv.Error:
            return None
        if set(map(len, rows)) != {field_count}:
            return None
        columns = list(zip(*rows, strict=True))
    else:
        if "\r" in text:
            text = text.replace("\r\n", "\n").replace("\r", "\n")
        text, delimiter = text.strip("\n"), str(dialect.delimiter)
        row_count = text.count("\n") + 1
        fields = text.replace("\n", f"{delimiter}\n{delimiter}").split(delimiter)
        has_expected_length = len(fields) == row_count * (field_count + 1) - 1
        if not has_expected_length or fields[field_count :: field_count + 1].count("\n") != row_count - 1:
            return None
        columns = [fields[index :: field_count + 1] for index in range(field_count)]
    if not all(map(str.strip, columns[0])):
        blank_row_indexes = (index for index, field in enumerate(columns[0]) if not field.strip())
        if any(not any(column[index].strip() for column in columns) for index in blank_row_indexes):
            return None
    return columns


@cache
def _compile_balanced_quotes_pattern(delimiter: str, quote: str, has_space_after_delimiter: bool) -> re.Pattern[str]:
    """Compile a pattern that matches up to an unclosed quoted field. A quote inside a field is literal."""
    escaped_quote, field_character = re.escape(quote), rf"[^{re.escape(delimiter)}\r\n]"
    non_quotes_regex = f"[^{escaped_quote}]*+"
    field_start_regex = f"(?<!{field_character})" + (
        f"|(?<={re.escape(delimiter)} )" if has_space_after_delimiter else ""
    )
    quoted_field_regex = (
        f"(?:{field_start_regex}){escaped_quote}(?:{non_quotes_regex}{escaped_quote * 2})*+"
        f"{non_quotes_regex}{escaped_quote}"
    )
    return re.compile(
        f"{non_quotes_regex}(?:(?:{quoted_field_regex}|(?!{field_start_regex}){escaped_quote}){non_quotes_regex})*+"
    )


def find_last_record_end(text: str, dialect: Dialect) -> int:
    """Return the end offset of the last complete record in `text`, or 0 if there is none."""
    search_end_offset = len(text) - text.endswith("\r")  # the LF of a CRLF may be in the next chunk
    end_offset = max(text.rfind("\n", 0, search_end_offset), text.rfind("\r", 0, search_end_offset)) + 1
    if not dialect.quote or dialect.quote not in text:
        return end_offset
    pattern = _compile_balanced_quotes_pattern(dialect.delimiter, dialect.quote, dialect.has_space_after_delimiter)
    if pattern.fullmatch(text, 0, end_offset):  # several times as fast as matching each field
        return end_offset
    match = re.compile(rf"(?:{_build_fields_regex(dialect, '*')}(?:\r\n?|\n))*+").match(text, 0, end_offset)
    assert match
    return match.end()


def _build_fields_regex(dialect: Dialect, quantifier: str) -> str:
    """Return the regex of a record without its line break, whose delimiter count satisfies `quantifier`."""
    delimiter = re.escape(dialect.delimiter or ",")
    field_regex = rf"[^{delimiter}\r\n]*+"
    if dialect.quote:
        quote, spaces_regex = re.escape(dialect.quote), " *+" if dialect.has_space_after_delimiter else ""
        field_regex = f"{spaces_regex}(?:{quote}(?:[^{quote}]++|{quote * 2})*+{quote}|(?!{quote})){field_regex}"
    return f"{field_regex}(?:{delimiter}{field_regex}){quantifier}+"


def validate_field_counts(text: str, dialect: Dialect, first_line_number: int) -> None:
    """Raise if a record in `text` has more than `MAX_FIELD_COUNT` fields, without splitting it."""
    if text.count(dialect.delimiter or ",") < MAX_FIELD_COUNT:
        return
    record_regex = _build_fields_regex(dialect, f"{{0,{MAX_FIELD_COUNT - 1}}}")
    match = re.match(rf"(?:{record_regex}(?:\r\n?|\n))*+", text)
    assert match
    if re.compile(_build_fields_regex(dialect, f"{{{MAX_FIELD_COUNT}}}")).match(text, match.end()):
        raise XferError(
            f"The record at line {first_line_number + count_lines(match[0])} has more than {MAX_FIELD_COUNT:,} fields",
            "Check `source.delimiter` and the file's line breaks.",
        )
