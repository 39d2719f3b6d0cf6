"""Removal of the spaces and tabs around the fields of delimited text. Quoted text is unchanged."""

import re
from collections.abc import Iterator
from functools import partial

from xfer_assets.formats.delimited import Dialect, find_last_record_end
from xfer_assets.formats.text_chunks import find_last_line_end, iter_record_chunks


def trim_fields(chunks: Iterator[str], dialect: Dialect, line_number: int) -> Iterator[str]:
    """Yield the text of `chunks`, which starts at `line_number`, with its fields trimmed. Line breaks are kept."""
    delimiter = str(dialect.delimiter)
    padding_characters = " \t".replace(delimiter, "")
    padding_regex, unquoted_character_regex = f"[{padding_characters}]*+", rf"[^{re.escape(delimiter)}\r\n]"
    escaped_quote = re.escape(dialect.quote) if dialect.quote else ""
    quoted_field_regex = (
        f"{escaped_quote}(?:[^{escaped_quote}]++|{escaped_quote * 2})*+{escaped_quote}" if escaped_quote else "(?!)"
    )
    field_pattern = re.compile(f"{padding_regex}({quoted_field_regex}){padding_regex}|{unquoted_character_regex}++")
    field_regex = f"{padding_regex}(?:{quoted_field_regex}|(?!{escaped_quote or '(?!)'})){unquoted_character_regex}*+"
    records_pattern = re.compile(rf"(?:{field_regex}(?:{re.escape(delimiter)}{field_regex})*+(?:\r\n?|\n))*+")
    padded_boundaries = [
        boundary
        for character in padding_characters
        for separator in f"{delimiter}\r\n"
        for boundary in (character + separator, separator + character)
    ]

    def find_record_end(text: str) -> int:
        if not (escaped_quote and any(f"{character}{dialect.quote}" in text for character in padding_characters)):
            return find_last_record_end(text, dialect)
        match = records_pattern.match(text, 0, find_last_line_end(text))
        return match.end() if match else 0

    trim_text = partial(field_pattern.sub, lambda match: match[1] or match[0].strip(padding_characters))
    for _, text in iter_record_chunks(chunks, line_number, find_record_end):
        has_padding = (
            text[0] in padding_characters
            or text[-1] in padding_characters
            or any(boundary in text for boundary in padded_boundaries)
        )
        yield trim_text(text) if has_padding else text
