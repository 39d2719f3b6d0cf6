"""Regroups text chunks at record boundaries, in linear time and bounded memory."""

import re
from collections.abc import Callable, Iterator

from xfer_assets.errors import XferError
from xfer_assets.formats import delimited

_LINE_BREAK_PATTERN = re.compile(r"\r\n?|\n")
_UNQUOTED_DIALECT = delimited.Dialect(quote=None)


def read_head(chunks: Iterator[str], skip_line_count: int) -> tuple[str, int]:
    """Return the first text of `chunks` after `skip_line_count` lines, and its line number.

    The text is empty if all remaining lines are blank.
    """
    blank_prefix, prefix_length, line_number, ends_with_cr = list[str](), 0, 1, False
    for chunk in chunks:
        offset = int(ends_with_cr and chunk.startswith("\n"))
        ends_with_cr = chunk.endswith("\r")
        while line_number <= skip_line_count and (match := _LINE_BREAK_PATTERN.search(chunk, offset)):
            offset, line_number = match.end(), line_number + 1
        if line_number <= skip_line_count:
            continue
        text = chunk[offset:]
        if text.strip():
            return "".join([*blank_prefix, text, next(chunks, "")]), line_number
        if end_offset := max(text.rfind("\n"), text.rfind("\r")) + 1:
            blank_prefix, prefix_length, line_number = [], 0, line_number + delimited.count_lines(text)
        blank_prefix.append(text[end_offset:])
        prefix_length += len(text) - end_offset
        _validate_record_length(prefix_length, line_number)
    return "", line_number


def find_last_line_end(text: str) -> int:
    return delimited.find_last_record_end(text, _UNQUOTED_DIALECT)


def iter_record_chunks(
    chunks: Iterator[str],
    line_number: int,
    find_record_end: Callable[[str], int] = find_last_line_end,
    min_characters: int = 0,
) -> Iterator[tuple[int, str]]:
    """Yield the first line number and the text of each chunk of complete records."""
    buffer, buffered_length, remainder_length, has_line_break = list[str](), 0, 0, False
    for chunk in chunks:
        buffer.append(chunk)
        buffered_length += len(chunk)
        has_line_break = has_line_break or "\n" in chunk or "\r" in chunk
        # Geometric growth, so that a long record is searched only a few times.
        min_length = min(max(min_characters, remainder_length * 5 // 4), delimited.MAX_RECORD_CHARACTERS)
        if has_line_break and buffered_length >= min_length:
            text = "".join(buffer)
            end_offset = find_record_end(text)
            buffer, text = [text[end_offset:]], text[:end_offset]
            buffered_length = remainder_length = len(buffer[0])
            has_line_break = chunk.endswith("\r")
            if text:
                yield line_number, text
                line_number += delimited.count_lines(text)
        _validate_record_length(buffered_length, line_number)
    text = "".join(buffer)
    buffer.clear()
    if text:
        yield line_number, text


def _validate_record_length(character_count: int, line_number: int) -> None:
    if character_count > delimited.MAX_RECORD_CHARACTERS:
        raise XferError(
            f"The record at line {line_number} is longer than {delimited.MAX_RECORD_CHARACTERS:,} characters",
            "Check that line for an unclosed quote. If one JSON object contains all the records, "
            "set `source.records_path` to the path of their array.",
        )
