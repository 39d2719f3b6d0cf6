"""`RecordBlock` implementations for delimited text, JSON and Parquet."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from xfer_assets.codec import json_decoder
from xfer_assets.codec.json_encoder import ExtendedJsonEncoder
from xfer_assets.codec.row_converter import get_row_converter
from xfer_assets.codec.schema import ConvertedRow, RowError, Schema
from xfer_assets.engine.batching import batch_by_size
from xfer_assets.engine.shards import Batch
from xfer_assets.formats import delimited
from xfer_assets.formats.csv_layout import CsvLayout
from xfer_assets.pipelines.load.source import RecordBlock, RecordLocation, apply_columns

_JSON_BLOCK_CHARACTERS = 128 << 10


@dataclass
class BufferedShard:
    """Blocks that the planning process has already read."""

    blocks: Sequence[RecordBlock]

    def iter_batches(self) -> Iterator[Batch]:
        for block in self.blocks:
            yield from block.iter_batches()


@dataclass
class TextBlock(RecordBlock):
    file_name: str
    layout: CsvLayout
    first_line_number: int | None
    csv_text: str

    @property
    def estimated_source_bytes(self) -> int:
        return len(self.csv_text)

    @property
    def ignored_columns(self) -> tuple[str, ...]:
        return self.layout.ignored_columns

    def convert_rows(self) -> list[ConvertedRow]:
        layout = self.layout
        try:
            columns, row_errors = delimited.parse_columns(self.csv_text, layout.dialect, layout.field_count)
        except delimited.MalformedQuoteError as error:
            raise error.to_xfer_error(self.file_name, self.first_line_number or 1) from None
        selected_columns = [columns[index] for index in layout.column_indexes]
        rows = get_row_converter(layout.schema).convert_text_columns(selected_columns, len(columns[0]))
        for field_index in layout.unnamed_indexes:
            for row_index, field_text in enumerate(columns[field_index]):
                if field_text.strip():
                    rows[row_index] = self._build_unnamed_column_error(field_index)
        if not row_errors:
            return rows
        valid_rows = iter(rows)
        return [row_errors.get(index) or next(valid_rows) for index in range(len(rows) + len(row_errors))]

    def _build_unnamed_column_error(self, field_index: int) -> RowError:
        if self.layout.dialect.header is not True:
            return RowError("", f"Too many fields: field {field_index + 1} belongs to no column")
        hint = "add a name to the header, or list the `columns` to load" + (
            "" if field_index else "; in pandas, save with index=False"
        )
        return RowError("", f"Column {field_index + 1} has no name in the header: {hint}")

    def get_record_locations(self) -> list[RecordLocation]:
        header = self.layout.header_line
        return [
            RecordLocation(
                self.file_name,
                self.first_line_number and self.first_line_number + record.line_index,
                record.text.rstrip("\r\n"),
                header,
            )
            for record in delimited.iter_records(self.csv_text, self.layout.dialect)
            if not record.is_blank
        ]


@dataclass
class JsonBlock(RecordBlock):
    """JSON records, in one of two forms.

    `ndjson_data` is UTF-8 with one record per line, starting at `first_line_number`. `numbered_records` contains
    (line number, JSON text) pairs.
    """

    file_name: str
    schema: Schema
    first_line_number: int = 1
    ndjson_data: bytes = b""
    numbered_records: list[tuple[int | None, str]] = field(default_factory=list)

    @classmethod
    def batch_records(
        cls, file_name: str, schema: Schema, records: Iterable[tuple[int, str]], omit_line_numbers: bool = False
    ) -> Iterator[JsonBlock]:
        """Yield blocks of `records`. Set `omit_line_numbers` if the line numbers do not refer to `file_name`."""
        numbered_records = (
            (None if omit_line_numbers else line_number, json_text) for line_number, json_text in records
        )
        for batch in batch_by_size(numbered_records, _JSON_BLOCK_CHARACTERS, lambda record: len(record[1])):
            yield cls(file_name, schema, numbered_records=batch)

    @property
    def estimated_source_bytes(self) -> int:
        return len(self.ndjson_data) + sum(len(json_text) for _, json_text in self.numbered_records)

    def split_records(self) -> list[bytes]:
        return [json_text.encode() for _, json_text in self.numbered_records] or json_decoder.split_nonblank_lines(
            self.ndjson_data
        )

    def convert_rows(self) -> Sequence[ConvertedRow]:
        decoder = json_decoder.ExtendedJsonDecoder(timezone=self.schema.timezone)
        rows = [
            RowError("", decoded_record[:1].upper() + decoded_record[1:])
            if isinstance(decoded_record, str)
            else decoded_record
            for decoded_record in json_decoder.decode_json_documents(self.split_records(), decoder)
        ]
        return apply_columns(self.schema, rows)

    def get_record_locations(self) -> list[RecordLocation]:
        lines = enumerate(self.ndjson_data.splitlines(), self.first_line_number)
        records = self.numbered_records or [(line_number, line.decode()) for line_number, line in lines if line.strip()]
        return [RecordLocation(self.file_name, line_number, json_text) for line_number, json_text in records]


@dataclass
class ParquetBlock(RecordBlock):
    """`arrow_data` is an Arrow IPC stream. A row's number in the file is reported as its line number."""

    file_name: str
    schema: Schema
    first_row_number: int
    arrow_data: bytes

    @property
    def estimated_source_bytes(self) -> int:
        return len(self.arrow_data)

    def convert_rows(self) -> Sequence[ConvertedRow]:
        from xfer_assets.formats import parquet_reader

        rows = parquet_reader.convert_batch(self.arrow_data, self.schema.timezone)
        return apply_columns(self.schema, rows)

    def get_record_locations(self) -> list[RecordLocation]:
        from xfer_assets.formats import parquet_reader

        encoder = ExtendedJsonEncoder("canonical")
        json_texts = (
            encoder.encode_document(row).decode()
            if isinstance(row, bytes)
            else parquet_reader.format_row(self.arrow_data, index)
            for index, row in enumerate(parquet_reader.convert_batch(self.arrow_data, self.schema.timezone))
        )
        return [
            RecordLocation(self.file_name, row_number, json_text)
            for row_number, json_text in enumerate(json_texts, self.first_row_number)
        ]


type FileBlock = TextBlock | JsonBlock | ParquetBlock
