"""Record source for files. One reader splits them into blocks of complete records, which workers convert."""

import hashlib
import io
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, groupby, islice
from operator import attrgetter

import orjson

from xfer_assets.codec.schema import Schema
from xfer_assets.engine.batching import batch_by_size
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.engine.progress import ExecutionLimits
from xfer_assets.engine.shards import Batch, Shard
from xfer_assets.engine.stream import ReadPlan
from xfer_assets.errors import NotFoundError, XferError, suggest_names
from xfer_assets.formats import delimited, json_splitter
from xfer_assets.formats.csv_layout import CsvLayout, detect_layout
from xfer_assets.formats.delimited import Dialect, count_lines
from xfer_assets.formats.field_trimming import trim_fields
from xfer_assets.formats.text_chunks import find_last_line_end, iter_record_chunks, read_head
from xfer_assets.pipelines.load.blocks import BufferedShard, FileBlock, JsonBlock, ParquetBlock, TextBlock
from xfer_assets.pipelines.load.source import FILES_FINGERPRINT_KEY, RecordSource
from xfer_assets.stores.objects import FileInfo, StoragePath, patterns, prefetch_files
from xfer_assets.stores.objects.text import iter_file_contents

BLOCK_CHARACTERS = 128 << 10  # a converted block of this size fits in the CPU cache
SOURCE_BYTES_PER_SHARD = 1 << 20
_MAX_HEADER_CHARACTERS = 2 << 20
_MIN_CHARACTERS_PER_COLUMN = 40  # each column of a block has a fixed cost, so a wide block needs several rows
_COMPRESSED_SUFFIX_PATTERN = re.compile(r"\.(gz|gzip|zst|zstd|bz2|xz|zip|parquet)$", re.IGNORECASE)
_DELIMITED_EXTENSIONS = ("csv", "tsv")
_LINE_DELIMITED_EXTENSIONS = ("ndjson", "jsonl")
_ROOT_PATH = "."  # the `records_path` under which each top-level value is a record
_POSTGRES_NULL_PATTERN = re.compile(r"\t\\N[\t\n]|(?:^|\n)\\N\t")
_ESTIMATED_COMPRESSION_RATIO = 5
_REQUEST_COST_BYTES = 8 << 10  # a request costs about as much as converting this many bytes
_REJECT_RECORD_PATTERN = re.compile(
    r"\s*\{"
    + "".join(rf'\s*"{key}":\s*(?:"(?:[^"\\]|\\.)*+"|\w+),' for key in ("file", "line", "column", "reason"))
    + r'\s*"text":'
)


def _escape_path(location: StoragePath) -> str:
    """Return `location` as text, with a backslash escape for each byte that is not valid UTF-8."""
    return str(location).encode(errors="surrogateescape").decode(errors="backslashreplace")


def compute_files_fingerprint(file_infos: Iterable[FileInfo]) -> str:
    """Return a hash of `file_infos` that changes when a file is added, removed or replaced."""
    versions = sorted({(_escape_path(file_info.location), file_info.version) for file_info in file_infos})
    return hashlib.sha256(orjson.dumps(versions)).hexdigest()[:16]


@dataclass
class FileRecordSource(RecordSource):
    patterns: list[StoragePath]
    format_name: str | None
    dialect: Dialect
    encoding: str = "utf-8"
    skip_line_count: int = 0
    records_path: str | None = None
    is_recursive: bool = False
    should_trim: bool = False

    def list_files(self, partition: DailyPartition) -> list[FileInfo]:
        """Return the files of `partition` in load order: by pattern, then by path."""
        file_infos: dict[str, FileInfo] = {}
        for template in self.patterns:
            pattern = patterns.render_path_pattern(template, partition.date)
            if not (matches := patterns.find_matching_files(pattern, self.is_recursive)):
                raise NotFoundError(f"No file matches {pattern}", _build_missing_files_hint(template, pattern))
            file_infos |= {str(file_info.location): file_info for file_info in matches}
        for path, file_info in file_infos.items():
            if (escaped_path := _escape_path(file_info.location)) != path:
                raise XferError(f"The path {escaped_path} is not valid UTF-8", "Rename the file or its directory.")
        return list(file_infos.values())

    def create_read_plan(self, partition: DailyPartition, schema: Schema, limits: ExecutionLimits) -> ReadPlan:
        file_infos = self.list_files(partition)
        size_bytes = sum(
            file_info.size_bytes
            * (_ESTIMATED_COMPRESSION_RATIO if _COMPRESSED_SUFFIX_PATTERN.search(file_info.location.name) else 1)
            for file_info in file_infos
        )
        size_bytes += _REQUEST_COST_BYTES * sum(file_info.is_small_object for file_info in file_infos)
        metadata = {"files": len(file_infos), FILES_FINGERPRINT_KEY: compute_files_fingerprint(file_infos)}
        return ReadPlan(self._iter_shards(file_infos, schema), size_bytes, metadata=metadata)

    def _iter_shards(self, file_infos: list[FileInfo], schema: Schema) -> Iterator[Shard]:
        for is_small_object, consecutive_files in groupby(file_infos, attrgetter("is_small_object")):
            if is_small_object:
                groups = batch_by_size(
                    consecutive_files,
                    SOURCE_BYTES_PER_SHARD,
                    lambda file_info: file_info.size_bytes + _REQUEST_COST_BYTES,
                )
                yield from (_SmallObjectShard(self, group, schema) for group in groups)
            else:
                blocks = self.iter_blocks(list(consecutive_files), schema)
                yield from map(
                    BufferedShard, batch_by_size(blocks, SOURCE_BYTES_PER_SHARD, attrgetter("estimated_source_bytes"))
                )

    def iter_blocks(self, file_infos: list[FileInfo], schema: Schema) -> Iterator[FileBlock]:
        return chain.from_iterable(
            self._iter_file_blocks(file_info, schema) for file_info in prefetch_files(file_infos)
        )

    def _iter_file_blocks(self, file_info: FileInfo, schema: Schema) -> Iterator[FileBlock]:
        file_name = str(file_info.location)
        try:
            for file_name, content in iter_file_contents(file_info, self.encoding, BLOCK_CHARACTERS):
                if isinstance(content, io.RawIOBase):
                    yield from _read_parquet_blocks(file_name, content, schema)
                else:
                    yield from self._read_text_blocks(file_name, content, schema)
        except XferError as error:
            raise type(error)(f"{file_name}: {error.message}", error.hint) from None

    def _read_text_blocks(self, file_name: str, chunks: Iterator[str], schema: Schema) -> Iterator[FileBlock]:
        format_name = self.format_name
        head, line_number = read_head(chunks, self.skip_line_count)
        if not head:
            is_delimited = format_name == "csv" or (
                not format_name and _get_extension(file_name) in _DELIMITED_EXTENSIONS
            )
            if is_delimited and self.dialect.header:
                raise XferError(
                    "The file is empty, but `source.header` requires a header", "Check the program that wrote the file."
                )
            return
        if "\0" in head[:100] and head[:100].count("\0") > len(head[:100]) // 4:
            raise XferError(
                f"The file is not {self.encoding} text: it contains NUL characters",
                "Set `source.encoding` to the file's encoding, such as utf-16-le.",
            )
        format_name, chunks = format_name or _detect_format(file_name, head), chain([head], chunks)
        if format_name == "rejects":
            yield from self._read_reject_blocks(file_name, chunks, schema)
        elif format_name in ("csv", "postgres_text"):
            yield from self._read_delimited_blocks(file_name, chunks, schema, line_number)
        else:
            is_line_delimited = format_name == "ndjson" and not head.lstrip().startswith("[")
            blocks = self._read_json_blocks(file_name, chunks, schema, line_number, is_line_delimited)
            is_declared_ndjson = self.format_name == "ndjson" or _get_extension(file_name) in _LINE_DELIMITED_EXTENSIONS
            if self.records_path or is_declared_ndjson or head.lstrip().startswith("["):
                yield from blocks
            else:
                yield from _reject_record_container(blocks, schema)

    def _read_json_blocks(
        self, file_name: str, chunks: Iterator[str], schema: Schema, line_number: int, is_line_delimited: bool
    ) -> Iterator[JsonBlock]:
        _reject_column_indexes(schema, "JSON")
        records_path = "" if self.records_path == _ROOT_PATH else self.records_path or ""
        if records_path or not is_line_delimited:
            yield from JsonBlock.batch_records(
                file_name, schema, json_splitter.iter_json_values(chunks, line_number, records_path)
            )
            return
        for first_line_number, block_text in iter_record_chunks(chunks, line_number):
            _validate_token_counts(block_text, first_line_number)
            yield JsonBlock(file_name, schema, first_line_number, block_text.encode())

    def _read_delimited_blocks(
        self, file_name: str, chunks: Iterator[str], schema: Schema, line_number: int
    ) -> Iterator[TextBlock]:
        if not schema.columns and self.dialect.header is not True:
            raise XferError(
                f"`columns` is required with `source.header`={str(self.dialect.header).lower()}",
                "List the `columns`, or set `source.header` to true.",
            )
        if self.should_trim:
            chunks = trim_fields(chunks, self.dialect, line_number)
        line_chunks = (block_text for _, block_text in iter_record_chunks(chunks, line_number))
        head = "".join(islice(line_chunks, 2))
        layout, data_offset = self._detect_layout(head, schema, line_number)
        chunks, line_number = chain([head[data_offset:]], line_chunks), line_number + count_lines(head[:data_offset])
        del head
        find_record_end = partial(delimited.find_last_record_end, dialect=layout.dialect)
        min_characters = min(layout.field_count * _MIN_CHARACTERS_PER_COLUMN, SOURCE_BYTES_PER_SHARD)
        for first_line_number, block_text in iter_record_chunks(chunks, line_number, find_record_end, min_characters):
            if len(block_text) > _MAX_HEADER_CHARACTERS:  # `convert_rows` validates the field counts of a shorter block
                delimited.validate_field_counts(block_text, layout.dialect, first_line_number)
            yield TextBlock(file_name, layout, first_line_number, block_text)

    def _detect_layout(self, head: str, schema: Schema, line_number: int) -> tuple[CsvLayout, int]:
        if len(head) > _MAX_HEADER_CHARACTERS:
            head = head[:_MAX_HEADER_CHARACTERS]
            head = head[: find_last_line_end(head)] or head
            if self.dialect.header and not count_lines(head):
                raise XferError(
                    f"The header at line {line_number} is longer than {_MAX_HEADER_CHARACTERS:,} characters",
                    "Check `source.format` and the file's line breaks.",
                )
        if not (self.format_name or schema.null_markers) and _POSTGRES_NULL_PATTERN.search(head):
            raise XferError(
                "The file contains \\N between tabs, which represents null in the text format of PostgreSQL's COPY",
                "Set `source.format` to postgres_text, or to csv if backslashes are literal characters.",
            )
        return detect_layout(head, self.dialect, schema)

    def _read_reject_blocks(self, file_name: str, chunks: Iterator[str], schema: Schema) -> Iterator[FileBlock]:
        """Yield the blocks of a corrected rejects file, parsing each `text` with its original `header`."""
        for _, chunk in iter_record_chunks(chunks, 1):
            for header, rejects in groupby(_parse_rejects(chunk), key=lambda reject: reject[0]):
                record_texts = [record_text for _, record_text in rejects if record_text.strip()]
                if not record_texts:
                    continue
                if not header and self._has_json_records(record_texts, schema):
                    for record_number, record_text in enumerate(record_texts, 1):
                        json_splitter.validate_token_count(record_text, record_number)
                    yield from JsonBlock.batch_records(
                        file_name, schema, enumerate(record_texts), omit_line_numbers=True
                    )
                else:
                    records_text = "".join(f"{record_text}\n" for record_text in record_texts)
                    dialect = replace(self.dialect, header=bool(header) and self.dialect.header)
                    csv_text = f"{header}\n{records_text}" if header else records_text
                    layout, data_offset = detect_layout(csv_text, dialect, schema)
                    yield TextBlock(file_name, layout, None, csv_text[data_offset:])

    def _has_json_records(self, record_texts: list[str], schema: Schema) -> bool:
        """Return whether `record_texts`, of rejects without a `header`, are JSON. Some of them may be malformed."""
        sample_texts = record_texts if self.dialect.header else record_texts[:1]  # a CSV field may start with {
        return not schema.columns or any(record_text.lstrip().startswith("{") for record_text in sample_texts)


@dataclass
class _SmallObjectShard:
    """Small objects in a bucket. Request latency dominates, so the worker also downloads them."""

    source: FileRecordSource
    file_infos: list[FileInfo]
    schema: Schema

    def iter_batches(self) -> Iterator[Batch]:
        for block in self.source.iter_blocks(self.file_infos, self.schema):
            yield from block.iter_batches()


def _validate_token_counts(ndjson_text: str, first_line_number: int) -> None:
    if len(ndjson_text) > json_splitter.MAX_RECORD_TOKENS:
        for index, line in enumerate(
            re.split(r"\r\n?|\n", ndjson_text) if "\r" in ndjson_text else ndjson_text.split("\n")
        ):
            json_splitter.validate_token_count(line, first_line_number + index)


def _get_field_names(schema: Schema) -> list[str]:
    return [column.source_name for column in schema.input_columns]


def _reject_column_indexes(schema: Schema, format_name: str) -> None:
    for column in schema.columns:
        if column.index is not None:
            raise XferError(
                f"`index`={column.index} of the column {column.name!r} is not supported for {format_name}",
                "Set `field` instead.",
            )


def _read_parquet_blocks(file_name: str, file: io.RawIOBase, schema: Schema) -> Iterator[ParquetBlock]:
    from xfer_assets.formats import parquet_reader  # pyarrow is slow to import

    _reject_column_indexes(schema, "Parquet")
    for first_row_number, arrow_data in parquet_reader.iter_serialized_batches(file, _get_field_names(schema)):
        yield ParquetBlock(file_name, schema, first_row_number, arrow_data)


def _reject_record_container(blocks: Iterator[JsonBlock], schema: Schema) -> Iterator[JsonBlock]:
    """Yield `blocks`, but raise if the only record is an object that appears to contain the records."""
    first_blocks = deque(islice(blocks, 2))
    records = list(islice(chain.from_iterable(map(JsonBlock.split_records, first_blocks)), 2))
    if len(records) == 1:
        json_splitter.validate_single_record(records[0].decode(), _get_field_names(schema))
    del records
    while first_blocks:  # a block can be large, so it is not retained
        yield first_blocks.popleft()
    yield from blocks


def _parse_rejects(ndjson_text: str) -> Sequence[tuple[str | None, str]]:
    with suppress(ValueError, KeyError, AttributeError):
        rejects = [orjson.loads(line) for line in ndjson_text.split("\n") if line.strip()]
        if all(isinstance(reject.get("header"), str | None) and isinstance(reject["text"], str) for reject in rejects):
            return [(reject.get("header"), reject["text"]) for reject in rejects]
    raise XferError(
        "A line of the rejects file is not a JSON object with a `text` field",
        "Correct or remove that line. Its `text`, and its `header` if any, must each be a string.",
    )


def _get_extension(file_name: str) -> str:
    return _COMPRESSED_SUFFIX_PATTERN.sub("", file_name).rpartition(".")[2].lower()


def _detect_format(file_name: str, head: str) -> str:
    if _REJECT_RECORD_PATTERN.match(head):
        return "rejects"
    extension = _get_extension(file_name)
    is_json = extension in ("json", *_LINE_DELIMITED_EXTENSIONS) or (
        extension not in _DELIMITED_EXTENSIONS and json_splitter.starts_with_json(head)
    )
    return "csv" if not is_json else "ndjson" if json_splitter.is_line_delimited(head) else "json"


def _build_missing_files_hint(template: StoragePath, pattern: StoragePath) -> str:
    if str(template) != str(pattern):  # a similar name would belong to another partition
        return (
            "Upload the partition's files and rerun it, or select another partition. "
            f"If no partition has files, check `source.path`, which is {template}."
        )
    sibling_names = [file_info.location.name for file_info in pattern.parent.list_directory()[0]]
    return suggest_names(pattern.name, sibling_names) if sibling_names else "Upload the files, or check `source.path`."
