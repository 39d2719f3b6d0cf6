"""The first rows and columns of a table as text of bounded size, and the types of sampled documents."""

from collections.abc import Iterable, Sequence
from html import escape
from itertools import islice

import orjson

from xfer_assets.codec.bson import TYPE_DOCUMENT, TYPE_NULL, BsonValue, iter_elements
from xfer_assets.codec.json_encoder import ExtendedJsonEncoder
from xfer_assets.codec.scalars import BSON_TYPES_BY_COLUMN_TYPE
from xfer_assets.errors import XferError

_MAX_PREVIEW_ROW_COUNT = 10
_MAX_PREVIEW_DOCUMENT_COUNT = 5
_MAX_TYPED_FIELD_COUNT = 100
_MAX_PREVIEW_COLUMN_COUNT = 12
_MAX_CELL_CHARACTERS = 80
TYPE_NAMES = {bson_type: type_name for type_name, bson_type in BSON_TYPES_BY_COLUMN_TYPE.items()} | {
    TYPE_DOCUMENT: "document",
    TYPE_NULL: "null",
}

type PreviewTable = list[list[str]]


def build_preview(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> PreviewTable:
    """Return `columns` as a header and the first `rows`, truncated to the row, column and cell limits."""
    ellipsis_cells = ["…"] * (len(columns) > _MAX_PREVIEW_COLUMN_COUNT)
    return [
        [*map(_truncate_text, row[:_MAX_PREVIEW_COLUMN_COUNT]), *ellipsis_cells]
        for row in (columns, *islice(rows, _MAX_PREVIEW_ROW_COUNT))
    ]


def _truncate_text(text: str) -> str:
    truncated_text = " ".join(text[:_MAX_CELL_CHARACTERS].split())
    return truncated_text + "…" * (len(text) > _MAX_CELL_CHARACTERS)


def build_document_preview(documents: Sequence[bytes]) -> PreviewTable:
    """Return a column for each top-level field of the first BSON `documents`. Nested values are JSON."""
    rows = [
        {
            field_name: (bson_type, document[start_offset:end_offset])
            for field_name, bson_type, start_offset, end_offset in iter_elements(document)
        }
        for document in documents[:_MAX_PREVIEW_DOCUMENT_COUNT]
    ]
    # The stable sort moves `_op` to the first column, so that the column limit never omits it.
    field_names = sorted(
        {field_name: None for row in rows for field_name in row}, key=lambda field_name: field_name != b"_op"
    )
    cells = (
        [_format_value(row.get(field_name)) for field_name in field_names[:_MAX_PREVIEW_COLUMN_COUNT]] for row in rows
    )
    return build_preview([field_name.decode(errors="replace") for field_name in field_names], cells)


def _format_value(bson_value: BsonValue | None) -> str:
    try:
        json_text = ExtendedJsonEncoder("plain").encode_value(bson_value).decode() if bson_value else ""
    except XferError:
        return "(invalid UTF-8)"
    return str(orjson.loads(json_text)) if json_text.startswith('"') else json_text


def infer_field_types(documents: Iterable[bytes]) -> dict[str, str]:
    """Return the types of each top-level field of the BSON `documents`, as in "long | null"."""
    types_by_name: dict[bytes, dict[str, None]] = {}
    for document in documents:
        for field_name, bson_type, _, _ in islice(iter_elements(document), _MAX_TYPED_FIELD_COUNT):
            types_by_name.setdefault(field_name, {})[TYPE_NAMES.get(bson_type, f"BSON type {bson_type}")] = None
    return {
        _truncate_text(field_name.decode(errors="replace")): " | ".join(type_names)
        for field_name, type_names in islice(types_by_name.items(), _MAX_TYPED_FIELD_COUNT)
    }


def render_html(table: PreviewTable) -> str:
    def render_row(row: list[str], tag: str) -> str:
        style = "border:1px solid #ccc;padding:4px 8px;text-align:left"
        cells = (f'<{tag} style="{style}">{escape(cell)}</{tag}>' for cell in row)
        return f"<tr>{''.join(cells)}</tr>"

    lines = [render_row(table[0], "th"), *(render_row(row, "td") for row in table[1:])]
    return "\n".join(['<table style="border-collapse:collapse">', *lines, "</table>"])
