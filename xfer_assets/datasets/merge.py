"""The streaming merge by `_id`: a stored BSON partition, minus the rows that have the `_id` of a new row.

Workers write the hash of each row's key to temporary files. These are split into buckets of bounded size, and each
bucket is anti-joined in memory. Only the stored shards that have an unmatched row are reread.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass
from itertools import accumulate, compress
from pathlib import Path

import numpy as np

from xfer_assets.codec.bson import build_key_extractor, find_value, normalize_key, split_documents
from xfer_assets.datasets.stored_partition import FileShard, StoredPartition
from xfer_assets.engine.documents import ID_KEY
from xfer_assets.engine.key_hashes import Array, hash_keys, sort_and_group_hashes
from xfer_assets.engine.pool import run_shards
from xfer_assets.engine.progress import ExecutionLimits, ProgressTracker
from xfer_assets.engine.shards import Batch, Shard
from xfer_assets.engine.stream import ReadPlan
from xfer_assets.errors import CorruptPartitionError, format_count

CONTENT_KEY = ()  # the key of a row is all of its bytes
BUCKET_ROW_COUNT = 250_000
_HASH_BYTES = 16
_NEW_ROW_INDEX = np.uint64(2**64 - 1)

# Converts stored documents that no new row replaces to the batch to write. It must be picklable and idempotent.
type UnmatchedRowHandler = Callable[[list[bytes]], Batch]


def extract_keys(documents: list[bytes], key_fields: tuple[str, ...] = ID_KEY) -> list[bytes]:
    """Return the normalized key of each document, which is empty if the document has none of `key_fields`."""
    if key_fields == CONTENT_KEY:
        return documents

    def extract_any_key(document: bytes) -> bytes:  # accepts null and blank values, which a load rejects
        key_values = (find_value(document, [field_name.encode()]) for field_name in key_fields)
        return b"".join(normalize_key(*key_value) for key_value in key_values if key_value)

    keys = build_key_extractor(key_fields)(documents)
    return [
        key if isinstance(key, bytes) else extract_any_key(document)
        for key, document in zip(keys, documents, strict=True)
    ]


@dataclass(frozen=True)
class PartitionMerge:
    """Consume the shards of `track_shards`, then those of `plan_unmatched_rows`. `directory` must outlive both."""

    stored_partition: StoredPartition
    directory: Path
    limits: ExecutionLimits
    key_fields: tuple[str, ...] = ID_KEY

    def track_shards(self, shards: Iterable[Shard]) -> Iterable[Shard]:
        """Wrap `shards` to record their keys, which supersede stored rows with equal keys. Call it at most once."""
        tracked_shards = (
            _TrackedShard(shard, self.directory / f"new-{index}", self.key_fields) for index, shard in enumerate(shards)
        )
        return list(tracked_shards) if isinstance(shards, Sized) else tracked_shards

    def track_partitions(self, partitions: Sequence[StoredPartition]) -> None:
        """Record the keys of `partitions`, which supersede stored rows with equal keys. Call it at most once."""
        for index, partition in enumerate(partitions):
            self._hash_partition(partition, f"new-partition-{index}")

    def plan_unmatched_rows(self, handle_rows: UnmatchedRowHandler, *, is_distinct: bool = False) -> ReadPlan:
        """Return a plan that passes each stored row whose key was in no tracked shard to `handle_rows`.

        If `is_distinct`, it passes only the first row of each key. `expected_row_count` counts the passed rows.
        Raises `CorruptPartitionError` if the stored row count differs from the manifest's, or a row has no key.
        """
        hash_paths, row_counts = self._hash_partition(self.stored_partition, "stored")
        shards = self.stored_partition.create_shards()
        return _plan_unmatched_rows(shards, hash_paths, row_counts, self.directory, handle_rows, is_distinct)

    def _hash_partition(self, partition: StoredPartition, file_prefix: str) -> tuple[list[Path], list[int]]:
        hash_paths, row_counts = _hash_shards(
            partition.create_shards(), self.directory / file_prefix, self.key_fields, self.limits
        )
        if (row_count := sum(row_counts)) != (expected_count := partition.manifest.write_result.row_count):
            raise CorruptPartitionError(
                f"{partition.data_file.location} has {format_count(row_count, 'row')}, "
                f"and its manifest records {expected_count:,}"
            )
        return hash_paths, row_counts


def plan_distinct_rows(shards: Sequence[FileShard], directory: Path, limits: ExecutionLimits) -> ReadPlan:
    """Return a plan of the first row of each `_id` in `shards`. The empty `directory` must outlive it."""
    hash_paths, row_counts = _hash_shards(shards, directory / "stored", ID_KEY, limits)
    return _plan_unmatched_rows(shards, hash_paths, row_counts, directory, Batch.from_rows, is_distinct=True)


def _sum_uncompressed_bytes(shards: Iterable[FileShard]) -> int:
    return sum(block.uncompressed_bytes for shard in shards for block in shard.blocks)


def _hash_shards(
    shards: Sequence[FileShard], path_prefix: Path, key_fields: tuple[str, ...], limits: ExecutionLimits
) -> tuple[list[Path], list[int]]:
    """Write the key hashes of each of `shards` to a file. Return the paths and their row counts."""
    hash_paths = [Path(f"{path_prefix}-{index}") for index in range(len(shards))]
    tasks = [(shard, path, key_fields) for shard, path in zip(shards, hash_paths, strict=True)]
    return hash_paths, list(
        run_shards(_hash_stored_keys, tasks, ProgressTracker(limits), _sum_uncompressed_bytes(shards))
    )


def _plan_unmatched_rows(
    file_shards: Sequence[FileShard],
    hash_paths: list[Path],
    row_counts: list[int],
    directory: Path,
    handle_rows: UnmatchedRowHandler,
    is_distinct: bool,
) -> ReadPlan:
    if not any(row_counts):
        return ReadPlan([], expected_row_count=0)
    mask_path = directory / "unmatched"
    with open(mask_path, "wb") as file:  # on a full disk, a sparse mapped file would raise SIGBUS
        file.writelines(map(bytes, row_counts))
    is_unmatched = np.memmap(mask_path, bool, "r+")
    unmatched_count = 0
    for bucket_path in _split_into_buckets(directory, hash_paths):
        unmatched_indexes = _find_unmatched_indexes(np.fromfile(bucket_path, "<u8").reshape(-1, 3), is_distinct)
        is_unmatched[unmatched_indexes] = True
        unmatched_count += len(unmatched_indexes)
        bucket_path.unlink()
    is_unmatched.flush()
    shards = [
        _UnmatchedShard(shard, mask_path, end_index - shard_row_count, handle_rows)
        for shard, shard_row_count, end_index in zip(file_shards, row_counts, accumulate(row_counts), strict=True)
        if is_unmatched[end_index - shard_row_count : end_index].any()
    ]
    return ReadPlan(shards, _sum_uncompressed_bytes(file_shards) * len(shards) // len(file_shards), unmatched_count)


def _split_into_buckets(directory: Path, stored_paths: list[Path]) -> list[Path]:
    """Write (high, low, stored row index) records to bucket files, those of new rows first."""
    new_paths = list(directory.glob("new-*"))
    bucket_count = sum(path.stat().st_size for path in new_paths + stored_paths) // _HASH_BYTES // BUCKET_ROW_COUNT + 1

    def append_records(hashes: Array, row_indexes: Array) -> None:
        row_buckets = (hashes[:, 1] % np.uint64(bucket_count)).astype(np.min_scalar_type(bucket_count))
        sort_order = np.argsort(row_buckets, kind="stable")
        records = np.column_stack((hashes, row_indexes))[sort_order]
        bucket_indexes, bucket_offsets = np.unique(row_buckets[sort_order], return_index=True)
        for bucket_index, bucket_records in zip(bucket_indexes, np.split(records, bucket_offsets[1:]), strict=True):
            with open(directory / f"bucket-{bucket_index}", "ab") as file:
                file.write(bucket_records.tobytes())

    for hashes in _read_hashes(new_paths):
        append_records(hashes, np.full(len(hashes), _NEW_ROW_INDEX))
    start_index = 0
    for hashes in _read_hashes(stored_paths):
        append_records(hashes, np.arange(start_index, start_index := start_index + len(hashes), dtype=np.uint64))
    return list(directory.glob("bucket-*"))


def _read_hashes(paths: Sequence[Path]) -> Iterator[Array]:
    """Yield the concatenated hashes of `paths` in arrays of up to BUCKET_ROW_COUNT, and delete the files."""
    buffer, max_bytes = b"", BUCKET_ROW_COUNT * _HASH_BYTES
    for path in paths:
        with open(path, "rb") as file:
            while len(buffer := buffer + file.read(max_bytes - len(buffer))) == max_bytes:
                yield np.frombuffer(buffer, "<u8").reshape(-1, 2)
                buffer = b""
        path.unlink()
    if buffer:
        yield np.frombuffer(buffer, "<u8").reshape(-1, 2)


def _find_unmatched_indexes(records: Array, is_distinct: bool) -> Array:
    sort_order, is_group_start = sort_and_group_hashes(records[:, 0], records[:, 1])
    row_indexes = records[sort_order, 2]
    # The sort is stable, so if a group contains a new row, its first row is new.
    is_unmatched_group = row_indexes[is_group_start] != _NEW_ROW_INDEX
    is_unmatched = is_unmatched_group[np.cumsum(is_group_start) - 1]
    unmatched_indexes: Array = row_indexes[is_unmatched & is_group_start if is_distinct else is_unmatched]
    return unmatched_indexes


def _hash_stored_keys(task: tuple[FileShard, Path, tuple[str, ...]]) -> Iterator[int]:
    """Write the key hashes of a stored shard to a file, and yield its row count."""
    shard, path, key_fields = task
    with open(path, "wb") as file:
        for documents in map(split_documents, shard.iter_decompressed_blocks()):
            if not all(keys := extract_keys(documents, key_fields)):
                raise CorruptPartitionError(f"{shard.data_file.location} has a document without `{key_fields[0]}`")
            file.write(hash_keys(keys).tobytes())
        yield file.tell() // _HASH_BYTES


@dataclass(frozen=True)
class _TrackedShard:
    shard: Shard
    hashes_path: Path
    key_fields: tuple[str, ...]

    def iter_batches(self) -> Iterator[Batch]:
        with open(self.hashes_path, "wb") as file:  # a retry discards the hashes of the failed attempt
            for batch in self.shard.iter_batches():
                file.write(hash_keys(extract_keys(split_documents(batch.data), self.key_fields)).tobytes())
                file.flush()  # otherwise closing an abandoned generator could fail on a full disk
                yield batch


@dataclass(frozen=True)
class _UnmatchedShard:
    shard: FileShard
    mask_path: Path
    start_index: int
    handle_rows: UnmatchedRowHandler

    def iter_batches(self) -> Iterator[Batch]:
        with open(self.mask_path, "rb") as mask_file:
            mask_file.seek(self.start_index)
            for documents in map(split_documents, self.shard.iter_decompressed_blocks()):  # exempt from the rate limit
                if unmatched_documents := list(compress(documents, mask_file.read(len(documents)))):
                    yield self.handle_rows(unmatched_documents)
