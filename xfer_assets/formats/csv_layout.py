"""Detects the delimiter, header and columns of a delimited file from its first lines."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from xfer_assets.codec import scalars
from xfer_assets.codec.schema import AMBIGUOUS_SEPARATOR, Column, Schema, build_field_tree, parse_field_paths
from xfer_assets.errors import XferError, format_count, suggest_names
from xfer_assets.formats.delimited import POSTGRES_NULL, CsvRecord, Dialect, iter_records, validate_field_counts

_CANDIDATE_DELIMITERS = ",;\t|"
_SAMPLE_RECORD_COUNT = 200
_MAX_PREAMBLE_RECORDS = 30
_NUMBER_PATTERN = re.compile(r"\s*+[+-]?\d[\d.,:/ -]*+")
_DOTTED_INDEX_PATTERN = re.compile(r"(?<=[^\W\d])\.(\d+)(?=\.|$)")  # tags.0, as Studio 3T writes it
_PSQL_TABLE_PATTERN = re.compile(r"\s[^\r\n]*+\r?\n-++(?:\+-++)*+\r?\n|-\[ RECORD 1 \]")
_SEPARATOR_LINE_PATTERN = re.compile(r'"?sep=([^\r\n])"?(?:\r\n|\n|\r)', re.IGNORECASE)  # written by Excel
_TYPED_HEADER_PATTERN = re.compile(r".+\.(?:auto|string|int32|int64|double|decimal|boolean|binary|date\w*)\(.*\)")


@dataclass(frozen=True)
class CsvLayout:
    """`column_indexes` are the indexes of the fields that the schema's columns read, in column order.

    The fields at `unnamed_indexes` map to no column, so they must be blank.
    """

    dialect: Dialect
    schema: Schema
    field_count: int
    column_indexes: tuple[int, ...]
    unnamed_indexes: tuple[int, ...] = ()
    ignored_columns: tuple[str, ...] = ()
    header_line: str | None = None


def detect_layout(head: str, dialect: Dialect, schema: Schema) -> tuple[CsvLayout, int]:
    """Return the layout of a file that starts with the complete lines `head`, and the offset of its first row."""
    if _PSQL_TABLE_PATTERN.match(head):
        raise XferError("The file is a table in the aligned format of psql", "Export it with psql --csv.")
    offset = 0
    if match := _SEPARATOR_LINE_PATTERN.match(head):
        offset, dialect = match.end(), replace(dialect, delimiter=dialect.delimiter or match[1])
        if dialect.delimiter == dialect.quote:
            raise XferError(f"The sep= line names the quote character {dialect.quote}", "Set `source.delimiter`.")
    if not head[offset:].strip():
        raise XferError("The file has no header and no row", "Check the program that wrote the file.")
    dialects = {
        candidate_delimiter: replace(
            dialect,
            delimiter=candidate_delimiter,
            has_space_after_delimiter=not dialect.has_backslash_escapes
            and _has_space_after_delimiter(head[offset:], candidate_delimiter, dialect.quote),
        )
        for candidate_delimiter in dialect.delimiter or _CANDIDATE_DELIMITERS.replace(dialect.quote or "\n", "")
    }
    if not any(record.text.strip() for record in islice(iter_records(head[offset:], dialect), _SAMPLE_RECORD_COUNT)):
        raise XferError(f"The first {_SAMPLE_RECORD_COUNT:,} rows are blank", "Set `source.skip_lines` to skip them.")

    def read_sample(delimiter: str, record_count: int = _SAMPLE_RECORD_COUNT) -> list[CsvRecord]:
        return list(islice(iter_records(head[offset:], dialects[delimiter]), record_count))

    column_names = [column.source_name for column in schema.input_columns if column.index is None]
    if dialect.header is True and column_names:
        delimiter, header_index = _find_header_by_names(read_sample, list(dialects), column_names)
        sample = read_sample(delimiter)
    else:
        samples = {delimiter: read_sample(delimiter) for delimiter in dialects}
        sample = samples[delimiter := _detect_delimiter(samples)]
        header_index = _find_header_by_field_count(sample, dialect, column_names) if dialect.header else -1
    dialect = dialects[delimiter]
    validate_field_counts("".join(record.text for record in sample[: max(header_index + 1, 1)]), dialect, 1)
    offset += sum(len(record.text) for record in sample[: header_index + 1])
    rows = [record for record in sample[header_index + 1 :] if record.fields and not record.is_blank]

    if dialect.header is True:
        layout = _build_layout_by_name(sample[header_index].fields, dialect, schema)
    else:
        layout = _build_layout_by_index(
            len(sample[header_index].fields) if header_index >= 0 else _get_modal_field_count(rows), dialect, schema
        )
    header_line = sample[header_index].text.rstrip("\r\n") if header_index >= 0 else None
    schema = _infer_decimal_separator(layout, rows)
    if dialect.has_backslash_escapes:
        schema = replace(schema, null_markers=(*schema.null_markers, POSTGRES_NULL))
    return replace(layout, header_line=header_line, schema=schema), offset


def _has_space_after_delimiter(head: str, delimiter: str, quote: str | None) -> bool:
    unquoted_text = "".join(head.split(quote)[::2]) if quote else head
    escaped_delimiter = re.escape(delimiter)
    return (
        f"{delimiter} " in unquoted_text
        and delimiter != " "
        and not re.search(rf"{escaped_delimiter}[^\s{escaped_delimiter}]", unquoted_text)
    )


def _normalize_name(name: str) -> str:
    return name.strip().casefold()


def _find_header_by_names(
    read_sample: Callable[[str, int], list[CsvRecord]], delimiters: list[str], column_names: list[str]
) -> tuple[str, int]:
    """Return the delimiter and index of the first record with all `column_names`. Earlier records are a preamble."""
    expected_names = set(map(_normalize_name, column_names))
    for record_count in (1, _MAX_PREAMBLE_RECORDS):
        samples = {delimiter: read_sample(delimiter, record_count) for delimiter in delimiters}
        missing_name_count, _, _, delimiter, record_index = min(
            (
                len(expected_names - set(map(_normalize_name, record.fields))),
                record.line_index,
                -len(record.fields),
                delimiter,
                record_index,
            )
            for delimiter, sample in samples.items()
            for record_index, record in enumerate(sample)
        )
        if not missing_name_count:
            break
    header = [field.strip() for field in samples[delimiter][record_index].fields]
    header_names = set(map(_normalize_name, header))
    missing_names = [name for name in column_names if _normalize_name(name) not in header_names]
    if len(missing_names) == len(column_names):
        first_line = next((record.text for record in samples[delimiter] if record.text.strip()), "").strip()
        raise XferError(
            f"No header names any of the columns {column_names!r:.200}; the first line is {first_line[:200]!r}",
            "Check the names in `columns`, or set `source.delimiter`. To match by position, set "
            "`source.header` to false if there is no header, and to skip if there is one.",
        )
    if missing_names:
        raise XferError(f"The header has no column {missing_names[0]!r}", suggest_names(missing_names[0], header))
    return delimiter, record_index


def _get_modal_field_count(sample: list[CsvRecord]) -> int:
    """Return the most common field count in `sample`. In a tie, the earliest is returned."""
    field_counts = Counter(len(record.fields) for record in sample if record.fields and not record.is_blank)
    return field_counts.most_common(1)[0][0] if field_counts else 0


def _skip_preamble(sample: list[CsvRecord]) -> list[CsvRecord]:
    """Return `sample` without its first records, if a blank row separates them from a table with more fields."""
    for index, record in enumerate(sample[:_MAX_PREAMBLE_RECORDS]):
        if record.is_blank:
            preamble, table = (
                [record for record in rows if _count_trimmed_fields(record)]
                for rows in (sample[:index], sample[index:])
            )
            starts_with_data_row = table and _NUMBER_PATTERN.fullmatch(table[0].fields[0])
            has_longer_table = len(table) >= max(2, len(preamble)) and preamble and not starts_with_data_row
            if has_longer_table and max(map(_count_trimmed_fields, preamble)) < min(
                _count_trimmed_fields(table[0]), _get_modal_field_count(table)
            ):
                return sample[index:]
    return sample


def _count_trimmed_fields(record: CsvRecord) -> int:
    return max((index for index, field in enumerate(record.fields, 1) if field.strip()), default=0)


def _detect_delimiter(samples: dict[str, list[CsvRecord]]) -> str:
    """Return the delimiter that splits the largest fraction of records into the same number of fields."""
    scores = {}
    for delimiter, sample in samples.items():
        rows = [record for record in _skip_preamble(sample) if not record.is_blank]
        if (field_count := _get_modal_field_count(rows)) > 1:
            scores[delimiter] = sum(len(record.fields) == field_count for record in rows) / len(rows)
    best_delimiters = [delimiter for delimiter, score in scores.items() if score == max(scores.values())]
    if len(best_delimiters) > 1:
        raise XferError(f"The delimiter could be {' or '.join(map(repr, best_delimiters))}", "Set `source.delimiter`.")
    if best_delimiters:
        return best_delimiters[0]
    first_field_counts = {
        delimiter: len(next((row.fields for row in rows if row.fields), ())) for delimiter, rows in samples.items()
    }
    return max(first_field_counts, key=first_field_counts.__getitem__)


def _is_title(record: CsvRecord, next_record: CsvRecord | None, dialect: Dialect, column_names: list[str]) -> bool:
    """Return whether `record` is a title that a spreadsheet padded with delimiters, and not a header.

    `next_record` is the first later record with several values, which is the header if `record` is a title.
    """
    if _count_trimmed_fields(record) > 1 or len(record.fields) <= 2 or next_record is None:
        return False
    if dialect.header == "skip":
        return bool(column_names) and set(map(_normalize_name, column_names)) <= set(
            map(_normalize_name, next_record.fields)
        )
    return not _NUMBER_PATTERN.fullmatch(next_record.fields[0])


def _find_header_by_field_count(sample: list[CsvRecord], dialect: Dialect, column_names: list[str]) -> int:
    table_records = _skip_preamble(sample)
    field_count = _get_modal_field_count(table_records)
    for index, record in enumerate(table_records, len(sample) - len(table_records)):
        later_records = sample[index + 1 :]
        next_record = next((candidate for candidate in later_records if _count_trimmed_fields(candidate) > 1), None)
        if record.is_blank or _is_title(record, next_record, dialect, column_names):
            continue
        if record.error:
            raise XferError(f"In the header, a quoted field {record.error}: {record.text[:200]!r}", "Fix that line.")
        if len(record.fields) == 1 < field_count or len(record.fields) < field_count - 1:
            raise XferError(
                f"The line {record.text.strip()[:200]!r} has fewer fields than the rows below it "
                f"({len(record.fields):,}, expected {field_count:,}), so it may be a title and not the header",
                "Skip a title with `source.skip_lines`, list the `columns`, or set `source.delimiter`.",
            )
        return index
    raise XferError("The file has no header", "Check `source.delimiter` and `source.skip_lines`.")


def _build_layout_by_name(header: list[str], dialect: Dialect, schema: Schema) -> CsvLayout:
    header_names = [field.strip() for field in header]
    if not schema.columns:
        schema = replace(schema, columns=_build_string_columns(header_names))
        column_indexes = tuple(index for index, name in enumerate(header_names) if name)
        unnamed_indexes = tuple(index for index, name in enumerate(header_names) if not name)
        return CsvLayout(dialect, schema, len(header_names), column_indexes, unnamed_indexes)
    indexes_by_name: dict[str, list[int]] = {}
    for index, name in enumerate(header_names):
        indexes_by_name.setdefault(_normalize_name(name), []).append(index)

    def find_column_index(column: Column) -> int:
        if column.index is not None:
            return _validate_column_index(column.index, column, len(header_names))
        candidate_indexes = indexes_by_name[_normalize_name(column.source_name)]
        matching_indexes = (
            candidate_indexes
            if len(candidate_indexes) == 1
            else [index for index in candidate_indexes if header_names[index] == column.source_name]
        )
        if len(matching_indexes) != 1:
            raise XferError(
                f"The header has {column.source_name!r} {len(candidate_indexes)} times",
                "Set the column's `index` to select one.",
            )
        return matching_indexes[0]

    column_indexes = tuple(map(find_column_index, schema.input_columns))
    unused_indexes = sorted(set(range(len(header_names))) - set(column_indexes))
    ignored_columns = tuple(header_names[index] for index in unused_indexes if header_names[index])
    return CsvLayout(dialect, schema, len(header_names), column_indexes, ignored_columns=ignored_columns)


def _build_string_columns(header_names: list[str]) -> tuple[Column, ...]:
    if typed_name := next(filter(_TYPED_HEADER_PATTERN.fullmatch, header_names), None):
        raise XferError(
            f"The header declares types in mongoimport syntax, as in {typed_name!r}",
            "List the types in `columns`, and set `source.header: skip`.",
        )
    header_names = list(filter(None, header_names))
    array_names = {name[: match.start()] for name in header_names for match in re.finditer(r"\.0(?=\.|$)", name[:1000])}
    indexed_names = [
        _DOTTED_INDEX_PATTERN.sub(
            lambda match: f"[{match[1]}]" if match.string[: match.start()] in array_names else match[0], name
        )
        if array_names and len(name) <= 1000
        else name
        for name in header_names
    ]
    try:
        paths = parse_field_paths(indexed_names)
        header_names = [
            indexed_name if len(path) > 1 else name
            for name, indexed_name, path in zip(header_names, indexed_names, paths, strict=True)
        ]
        build_field_tree(header_names)
    except ValueError as error:
        raise XferError(f"In the header, {error}", "List the `columns`, with a `field` or `index` for each.") from None
    return tuple(map(Column, header_names))


def _build_layout_by_index(field_count: int, dialect: Dialect, schema: Schema) -> CsvLayout:
    input_columns = schema.input_columns
    if all(column.index is None for column in input_columns):
        # Rows with another field count are rejected individually; an empty last field is a trailing delimiter.
        unnamed_indexes = (len(input_columns),) if field_count == len(input_columns) + 1 else ()
        return CsvLayout(
            dialect,
            schema,
            len(input_columns) + len(unnamed_indexes),
            tuple(range(len(input_columns))),
            unnamed_indexes,
        )
    column_indexes = [
        _validate_column_index(index if column.index is None else column.index, column, field_count)
        for index, column in enumerate(input_columns)
    ]
    return CsvLayout(dialect, schema, field_count, tuple(column_indexes))


def _validate_column_index(column_index: int, column: Column, field_count: int) -> int:
    if column_index >= field_count:
        raise XferError(
            f"The column {column.name!r} reads index {column_index}, "
            f"but rows have {format_count(field_count, 'field')}",
            "`index` is zero-based. Check `source.delimiter` too.",
        )
    return column_index


def _infer_decimal_separator(layout: CsvLayout, rows: list[CsvRecord]) -> Schema:
    """Return the schema, with a decimal comma if its numeric columns have numbers such as 12,5 and none such as 12.5.

    If those columns are inconclusive, and another column or the delimiter suggests a decimal comma, 1.234 is ambiguous.
    """
    schema = layout.schema
    numeric_indexes = [
        index
        for index, column in zip(layout.column_indexes, schema.input_columns, strict=True)
        if column.type in scalars.NUMERIC_TYPES
    ]
    if schema.decimal_separator or not numeric_indexes:
        return schema
    complete_rows = [row.fields for row in rows if len(row.fields) == layout.field_count]

    def detect_separators(indexes: Sequence[int]) -> set[str | None]:
        fields = {field for row in complete_rows for index in indexes if "," in (field := row[index]) or "." in field}
        return set(map(scalars.detect_decimal_separator, fields)) - {None}

    separators = detect_separators(numeric_indexes)
    if separators == {","}:
        return replace(schema, decimal_separator=",")
    separators = separators or detect_separators(range(layout.field_count))
    if "," in separators or (not separators and layout.dialect.delimiter == ";"):
        return replace(schema, decimal_separator=AMBIGUOUS_SEPARATOR)
    return schema
