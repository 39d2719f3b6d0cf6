"""Reports as CSV for spreadsheets: UTF-8 with a BOM, CRLF, and text escaped against formula injection."""

import csv
import io
from codecs import BOM_UTF8
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import bson

from xfer_assets.codec.csv_encoder import MAX_COLUMNS, CsvEncoder
from xfer_assets.engine.shards import Batch
from xfer_assets.errors import XferError
from xfer_assets.formats.base import FileFormat


@dataclass(frozen=True)
class CsvFormat(FileFormat):
    """If `columns` is empty, uses the columns that a `ColumnInferrer` stored in the read plan's metadata."""

    name = "csv"

    columns: Sequence[str] = field(default_factory=list)
    delimiter: str = ","
    decimal_mark: str = "."
    has_inferred_columns: bool = False

    def to_settings(self) -> dict[str, Any]:
        return {
            "columns": list(self.columns),
            "delimiter": self.delimiter,
            "decimal_mark": self.decimal_mark,
            "has_every_field": self.has_inferred_columns,
        }

    @classmethod
    def from_settings(cls, settings: dict[str, Any]) -> Self:
        return cls(
            columns=settings.get("columns", []),
            delimiter=settings.get("delimiter", ","),
            decimal_mark=settings.get("decimal_mark", "."),
            has_inferred_columns=settings.get("has_every_field", False),
        )

    def resolve_from_metadata(self, metadata: dict[str, Any]) -> Self:
        if self.columns:
            return self
        if metadata["columns"] is None:
            raise XferError(
                f"The rows have over {MAX_COLUMNS:,} distinct fields, which exceeds the column limit of a spreadsheet",
                "Select a subset with `columns`, or reshape the rows with $objectToArray and $unwind.",
            )
        return replace(self, columns=metadata["columns"], has_inferred_columns=True)

    def encode_header(self) -> bytes:
        return BOM_UTF8 + (self._create_encoder().encode_header() if self.columns else b"")

    def encode(self, batch: Batch) -> Batch:
        return Batch(self._create_encoder().encode_rows(batch.data), batch.row_count, batch.counters)

    def _create_encoder(self) -> CsvEncoder:
        return CsvEncoder(self.columns, self.delimiter, self.decimal_mark, self.has_inferred_columns)

    def parse_rows(self, data: bytes) -> Iterator[list[str]]:
        """Return an iterator over the complete rows in `data`, each a list of string fields."""
        csv.field_size_limit(max(csv.field_size_limit(), len(data)))
        return csv.reader(io.StringIO(data.decode(), newline=""), delimiter=self.delimiter)

    def decode(self, data: bytes) -> Batch:
        """Decode `data` into BSON documents. Every field is a string, as in the file; an empty field is null."""
        documents = [
            bson.encode(
                {column_name: field_text or None for column_name, field_text in zip(self.columns, row, strict=False)}
            )
            for row in self.parse_rows(data)
        ]
        return Batch.from_rows(documents)

    def count_rows(self, data: bytes) -> int:
        return b"".join(data.split(b'"')[::2]).count(b"\n")
