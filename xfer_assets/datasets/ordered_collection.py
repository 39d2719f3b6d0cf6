"""A collection that preserves the row order of a query, regardless of `_id`.

Rows are inserted sequentially and read in natural order; a CRC-32 verifies their content and order.
If a row's `_id` is missing, duplicated or of a type that MongoDB rejects, each row is assigned its row number
as `_id`, and the original value is stored in `_source_id`.
"""

import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain, pairwise

import pymongo
from isal.isal_zlib import crc32

from xfer_assets.codec.bson import move_id_first, split_documents
from xfer_assets.datasets.staging import StagingCollection
from xfer_assets.engine.documents import Document
from xfer_assets.engine.progress import ProgressTracker, record_batch
from xfer_assets.engine.retry import retry_transient_errors
from xfer_assets.engine.shards import Batch
from xfer_assets.engine.stream import ReadPlan
from xfer_assets.engine.write_result import WriteResult
from xfer_assets.errors import CorruptPartitionError, TransientError, XferError
from xfer_assets.formats.bson import to_batch
from xfer_assets.stores.mongo.connection import Namespace, translate_errors

# Restores the original `_id` of numbered documents, on the server.
RESTORE_SOURCE_ID_STAGES: list[Document] = [{"$set": {"_id": "$_source_id"}}, {"$unset": "_source_id"}]

_ID_CSTRING, _SOURCE_ID_CSTRING = b"_id\0", b"_source_id\0"
_ROW_NUMBER_END_OFFSET = 17  # the length, and an int64 element named _id
_READ_BATCH_BYTES = 1 << 20
_MAX_PENDING_BYTES = 16 << 20  # one query reply, which the server inserts while it computes the next
# Inserts are sequential, so the server is idle while an insert waits for the journal and the secondaries.
_MAX_UNREPLICATED_BYTES = 64 << 20


class UnusableIdsError(XferError):
    """The rows' `_id` values are unusable, so the rows must be rewritten with row numbers."""


def insert_ordered_rows(
    staging: StagingCollection,
    plan: ReadPlan,
    write_result: WriteResult,
    tracker: ProgressTracker,
    is_numbered: bool,
    on_batch: Callable[[Batch], None],
) -> None:
    """Insert the rows of `plan` in order. Call `on_batch` with each batch while the server inserts it."""
    checksum, unreplicated_bytes, pending_inserts = 0, 0, deque[tuple[int, Future[list[Document]]]]()

    def wait_for_inserts(max_pending_bytes: int) -> None:
        while sum(size_bytes for size_bytes, _ in pending_inserts) > max_pending_bytes:
            if write_errors := pending_inserts.popleft()[1].result():
                error_type = XferError if is_numbered else UnusableIdsError
                raise error_type(f"MongoDB rejected a row: {write_errors[0]['errmsg'][:600]}")

    with ExitStack() as stack:
        executor = ThreadPoolExecutor(1)
        stack.callback(executor.shutdown, cancel_futures=True)
        batches = (batch for shard in plan.shards for batch in shard.iter_batches() if batch.row_count)
        for batch, next_batch in pairwise(chain(batches, [None])):
            assert batch
            rows = split_documents(batch.data)
            if not _has_leading_ids(rows):
                rows = list(map(move_id_first, rows))
                batch = Batch(b"".join(rows), batch.row_count)
                if write_result.row_count and not (is_numbered or _has_leading_ids(rows)):
                    raise UnusableIdsError(f"A row after row {write_result.row_count:,} has no `_id`")
                is_numbered = is_numbered or not _has_leading_ids(rows)
            encoded_rows = _assign_row_numbers(rows, write_result.row_count + 1) if is_numbered else batch.data
            time.sleep(tracker.add_batch(batch.row_count, len(encoded_rows)))
            tracker.report_progress()
            wait_for_inserts(_MAX_PENDING_BYTES)
            unreplicated_bytes += len(encoded_rows)
            if should_replicate := next_batch is None or unreplicated_bytes >= _MAX_UNREPLICATED_BYTES:
                unreplicated_bytes = 0
            future = executor.submit(staging.insert_batch, Batch(encoded_rows, batch.row_count), should_replicate)
            pending_inserts.append((len(encoded_rows), future))
            on_batch(batch)
            checksum = crc32(encoded_rows, checksum)
            write_result.add_batch(batch.row_count, len(encoded_rows), {})
        wait_for_inserts(0)
    write_result.metadata |= {"numbered": is_numbered, "crc32": f"{checksum:08x}"}


def _has_leading_ids(rows: list[bytes]) -> bool:
    return all(row[5:9] == _ID_CSTRING for row in rows)


def _assign_row_numbers(rows: list[bytes], first_row_number: int) -> bytes:
    documents = []
    for row_number, row in enumerate(rows, first_row_number):
        if row.startswith(_SOURCE_ID_CSTRING, 5):
            raise XferError(f"Row {row_number:,} has the reserved field `_source_id`", "Rename that field.")
        body = row[4:5] + _SOURCE_ID_CSTRING + row[9:] if row[5:9] == _ID_CSTRING else row[4:]
        length_prefix = (_ROW_NUMBER_END_OFFSET + len(body)).to_bytes(4, "little")
        documents.append(b"%b\x12_id\0%b%b" % (length_prefix, row_number.to_bytes(8, "little"), body))
    return b"".join(documents)


@dataclass(frozen=True)
class FetchedShard:
    """A shard of documents that are already in memory. If `is_numbered`, their original `_id` is restored."""

    data: bytes
    is_numbered: bool

    def iter_batches(self) -> Iterator[Batch]:
        batch = self._restore_source_ids() if self.is_numbered else to_batch(self.data)
        record_batch(batch.row_count, len(batch.data))
        yield batch

    def _restore_source_ids(self) -> Batch:
        encoded_rows, offset, documents = self.data, 0, []
        while offset < len(encoded_rows):
            body_offset = offset + _ROW_NUMBER_END_OFFSET
            offset += int.from_bytes(encoded_rows[offset : offset + 4], "little")
            if encoded_rows.startswith(_SOURCE_ID_CSTRING, body_offset + 1, offset):
                body = (
                    encoded_rows[body_offset : body_offset + 1]
                    + encoded_rows[body_offset + 1 + len(b"_source") : offset]
                )
            else:
                body = encoded_rows[body_offset:offset]
            documents.append((len(body) + 4).to_bytes(4, "little") + body)
        return Batch.from_rows(documents)


@dataclass(frozen=True)
class OrderedShards:
    """The shards of a stored partition, fetched by one cursor: fetching is faster than processing."""

    namespace: Namespace
    write_result: WriteResult

    def __iter__(self) -> Iterator[FetchedShard]:
        checksum, reader = 0, _ResumableReader(self.namespace, self._batch_row_count)
        try:
            while raw_batch := reader.read():
                checksum = crc32(raw_batch, checksum)
                yield FetchedShard(raw_batch, self.write_result.metadata["numbered"])
        finally:
            reader.close()
        if f"{checksum:08x}" != self.write_result.metadata["crc32"]:
            raise CorruptPartitionError(
                f"{self.namespace} does not match the CRC-32 in its manifest "
                f"(expected {self.write_result.metadata['crc32']}, got {checksum:08x}): "
                "it was edited or replaced, or another server has become primary",
                "Rematerialize the partition.",
            )

    @property
    def _batch_row_count(self) -> int:
        return max(2, _READ_BATCH_BYTES * self.write_result.row_count // max(self.write_result.size_bytes, 1))


class _ResumableReader:
    """Restarts the query after losing its cursor, and skips the bytes already returned."""

    def __init__(self, namespace: Namespace, batch_row_count: int) -> None:
        self._namespace, self._batch_row_count = namespace, batch_row_count
        self._cursor: pymongo.cursor.RawBatchCursor[Document] | None = None
        self._returned_bytes = self._fetched_bytes = 0

    @retry_transient_errors
    def read(self) -> bytes:
        try:
            with translate_errors(self._namespace):
                return self._fetch_next_batch()
        except TransientError:
            self._cursor = None
            raise

    def _fetch_next_batch(self) -> bytes:
        if self._cursor is None:
            collection = self._namespace.pin_to_primary().get_collection()
            self._cursor = collection.find_raw_batches(batch_size=self._batch_row_count)
            self._fetched_bytes = 0
        raw_batch: bytes
        for raw_batch in self._cursor:  # type: ignore[assignment]
            self._fetched_bytes += len(raw_batch)
            if (unread_bytes := self._fetched_bytes - self._returned_bytes) > 0:
                self._returned_bytes = self._fetched_bytes
                return raw_batch[-unread_bytes:]
        return b""

    def close(self) -> None:
        if self._cursor is not None:
            self._cursor.close()
