"""Worker tasks: convert a shard to spill files in the work directory, and load a spill file into the target.

Both tasks are idempotent and communicate only through that directory.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import compress, islice
from typing import Any

import bson

from xfer_assets.codec.schema import RowError
from xfer_assets.engine.documents import Document
from xfer_assets.engine.progress import ExecutionLimits, record_batch
from xfer_assets.engine.retry import retry_transient_errors
from xfer_assets.engine.shards import Batch, Shard
from xfer_assets.pipelines.load.deduplication import KeyHashTable, TableSlice
from xfer_assets.pipelines.load.key_overlap import KeyOverlapDetector
from xfer_assets.pipelines.load.source import ConvertedBatch, RecordBlock
from xfer_assets.pipelines.load.target import LoadTarget, TargetWriter
from xfer_assets.stores.objects import StoragePath
from xfer_assets.stores.objects.serialization import read_value, write_value

MAX_PREVIEW_REJECTS = 10
_MAX_REPORTED_COLUMNS = 30
_SPILL_FILE_BYTES = 4 << 20
_ROW_OVERHEAD_BYTES = 100  # Python object overhead per row, in addition to its BSON
_BATCH_BYTES = 2 << 20


@dataclass(frozen=True)
class SpillFile:
    """A file of converted rows. `bucket_offsets` contains the offset of each hash prefix in its key table."""

    name: str
    read_count: int
    rejected_count: int
    size_bytes: int
    bucket_offsets: bytes
    ignored_columns: tuple[str, ...]
    key_sample: bytes
    overlapping_pipelines: set[str]


@dataclass
class _ConvertedRows:
    """`record_indexes` contains the source record index of each document. `row_errors` is keyed by that index."""

    documents: list[bytes] = field(default_factory=list)
    record_indexes: list[int] = field(default_factory=list)
    row_errors: dict[int, RowError] = field(default_factory=dict)


@dataclass
class _SpillWriter:
    target: LoadTarget
    work_directory: StoragePath
    rows: _ConvertedRows = field(default_factory=_ConvertedRows)
    blocks: list[tuple[int, RecordBlock]] = field(default_factory=list)  # (record count, block)
    keys: list[bytes] = field(default_factory=list)
    has_key: list[bool] = field(default_factory=list)
    ignored_columns: dict[str, None] = field(default_factory=dict)
    read_count: int = 0
    size_bytes: int = 0
    estimated_bytes: int = 0

    def add_batch(self, batch: ConvertedBatch) -> None:
        converted_rows, block = batch.rows, batch.block
        self.ignored_columns |= dict.fromkeys(block.ignored_columns)
        documents: list[Any] = list(converted_rows)
        record_indexes = list(range(self.read_count, self.read_count + len(documents)))
        record_indexes, documents = self._filter_valid_rows(documents, record_indexes, documents)
        keys: list[Any] = list(self.target.extract_keys(documents))
        record_indexes, documents, keys = self._filter_valid_rows(keys, record_indexes, documents, keys)
        self.rows.documents += documents
        self.rows.record_indexes += record_indexes
        self.keys += [key or document for key, document in zip(keys, documents, strict=True)]
        self.has_key += map(bool, keys)
        self.blocks.append((len(converted_rows), block))
        size_bytes = sum(map(len, documents))
        self.read_count += len(converted_rows)
        self.size_bytes += size_bytes
        self.estimated_bytes += max(size_bytes, block.estimated_source_bytes) + _ROW_OVERHEAD_BYTES * len(
            converted_rows
        )
        record_batch(len(converted_rows), size_bytes)

    def _filter_valid_rows(self, row_results: list[Any], *parallel_lists: list[Any]) -> list[list[Any]]:
        """Record each `RowError` in `row_results`, and return `parallel_lists` without the entries of those rows.

        `parallel_lists[0]` contains the record indexes.
        """
        if RowError not in set(map(type, row_results)):
            return list(parallel_lists)
        error_indexes = {index for index, row_result in enumerate(row_results) if isinstance(row_result, RowError)}
        self.rows.row_errors |= {parallel_lists[0][index]: row_results[index] for index in error_indexes}
        return [
            [element for index, element in enumerate(elements) if index not in error_indexes]
            for elements in parallel_lists
        ]

    def write_spill_file(self, spill_name: str, seed: int, overlap_detector: KeyOverlapDetector) -> SpillFile:
        work_directory = self.work_directory
        keys, documents = (list(compress(elements, self.has_key)) for elements in (self.keys, self.rows.documents))
        key_table = KeyHashTable.from_keys(self.keys, self.has_key, seed)
        write_value(work_directory / f"{spill_name}.rows", (self.rows, key_table))
        (work_directory / f"{spill_name}.keys").write(key_table.table.tobytes())
        write_value(work_directory / f"{spill_name}.blocks", self.blocks)
        ignored_columns = tuple(islice(self.ignored_columns, _MAX_REPORTED_COLUMNS))
        return SpillFile(
            spill_name,
            self.read_count,
            len(self.rows.row_errors),
            self.size_bytes,
            key_table.compute_bucket_offsets(),
            ignored_columns,
            *overlap_detector.inspect_keys(self.target, keys, documents),
        )


def spill_shard(
    target: LoadTarget,
    work_directory: StoragePath,
    seed: int,
    overlap_detector: KeyOverlapDetector,
    validate_rows: Callable[[list[bytes]], None] | None,
    indexed_shard: tuple[int, Shard],
) -> Iterator[SpillFile | Batch]:
    """Write the shard's rows to spill files. A batch that has only counters is passed through."""
    (shard_index, shard), spill_writer, file_count = indexed_shard, _SpillWriter(target, work_directory), 0
    for batch in shard.iter_batches():
        if not isinstance(batch, ConvertedBatch):
            yield batch
            continue
        if batch.counters:
            yield Batch(b"", 0, batch.counters)
        start_index = len(spill_writer.rows.documents)
        spill_writer.add_batch(batch)
        if validate_rows:
            validate_rows(spill_writer.rows.documents[start_index:])
        if spill_writer.estimated_bytes >= _SPILL_FILE_BYTES:
            yield spill_writer.write_spill_file(f"{shard_index}-{file_count}", seed, overlap_detector)
            spill_writer, file_count = _SpillWriter(target, work_directory), file_count + 1
    if spill_writer.read_count:
        yield spill_writer.write_spill_file(f"{shard_index}-{file_count}", seed, overlap_detector)


@dataclass
class RejectsShard:
    """The rejected rows of a spill file as BSON: one shard of the rejects dataset."""

    path: StoragePath
    row_count: int
    preview_rows: list[Document]

    def iter_batches(self) -> Iterator[Batch]:
        yield Batch(self.path.read(), self.row_count)


@dataclass
class SpillWriteResult:
    written_count: int = 0
    size_bytes: int = 0
    superseded_count: int = 0
    rejects: RejectsShard | None = None


def load_spill_file(
    target: LoadTarget,
    writer: TargetWriter | None,
    work_directory: StoragePath,
    limits: ExecutionLimits,
    shard: tuple[str, list[TableSlice]],
) -> Iterator[SpillWriteResult]:
    """Write a spill file's rows to `target` and store its rejects. If `writer` is None, only store the rejects."""
    spill_name, rank_slices = shard
    rows: _ConvertedRows
    rows, key_table = read_value(work_directory / f"{spill_name}.rows")
    retained_indexes, duplicate_indexes, row_ids = key_table.find_duplicates(rank_slices, target.last_write_wins)
    write_result = SpillWriteResult()
    if target.last_write_wins:
        write_result.superseded_count = len(duplicate_indexes)
    else:
        duplicate_error = RowError(
            ", ".join(target.key_fields) or "_id", "Duplicate key: an earlier row has the same key"
        )
        rows.row_errors |= {rows.record_indexes[index]: duplicate_error for index in duplicate_indexes}

    if writer and retained_indexes:
        documents = [rows.documents[index] for index in retained_indexes] if duplicate_indexes else rows.documents
        mean_row_bytes = sum(map(len, documents)) / len(documents)
        batch_row_count = limits.compute_batch_row_count(
            min(target.max_batch_row_count, 1 + int(_BATCH_BYTES / mean_row_bytes)), mean_row_bytes
        )
        for start_index in range(0, len(documents), batch_row_count):
            batch = documents[start_index : start_index + batch_row_count]
            size_bytes = sum(map(len, batch))
            batch_row_ids = row_ids[8 * start_index : 8 * (start_index + batch_row_count)]
            write_errors = _write_batch(writer, batch, batch_row_ids, size_bytes)
            rows.row_errors |= {
                rows.record_indexes[retained_indexes[start_index + index]]: row_error
                for index, row_error in write_errors.items()
            }
            write_result.written_count += len(batch) - len(write_errors)
            write_result.size_bytes += size_bytes - sum(len(batch[index]) for index in write_errors)

    if rows.row_errors:
        rejects = list(_iter_reject_documents(work_directory / f"{spill_name}.blocks", rows.row_errors))
        rejects_path = work_directory / f"{spill_name}.rejects"
        rejects_path.write(b"".join(map(bson.encode, rejects)))
        preview_rows = [{**reject, "text": "", "header": ""} for reject in rejects[:MAX_PREVIEW_REJECTS]]
        write_result.rejects = RejectsShard(rejects_path, len(rejects), preview_rows)
    yield write_result


@retry_transient_errors
def _write_batch(writer: TargetWriter, documents: list[bytes], row_ids: bytes, size_bytes: int) -> dict[int, RowError]:
    record_batch(len(documents), size_bytes)  # also verifies the lease, before each attempt
    return writer.write(documents, row_ids)


def _iter_reject_documents(blocks_path: StoragePath, row_errors: dict[int, RowError]) -> Iterator[Document]:
    # Deserialization imports nothing, and a worker may not have converted a block yet.
    from xfer_assets.pipelines.load import collection_source, file_source, generated_source  # noqa: F401

    start_index = 0
    for record_count, block in read_value(blocks_path):
        if error_indexes := [index for index in range(record_count) if start_index + index in row_errors]:
            locations = block.get_record_locations()
            for index in error_indexes:
                (file_name, line_number, record_text, header), (column, reason) = (
                    locations[index],
                    row_errors[start_index + index],
                )
                reject = {"file": file_name, "line": line_number, "column": column or None, "reason": reason}
                yield reject | {"text": record_text} | ({"header": header} if header else {})
        start_index += record_count
