"""Ranks each row among the partition's rows with the same key, without loading the partition into memory.

Each spill file has a sorted table of 128-bit key hashes. A bucket (a range of hashes) reads its slice of every
table and computes how often each key occurs in earlier spill files and whether it occurs in a later one.
The rows therefore stay in file order, which is the fastest order to write.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from xfer_assets.engine.key_hashes import Array, hash_keys, sort_and_group_hashes
from xfer_assets.stores.objects import FileInfo, StoragePath

HASH_PREFIX_COUNT = 256  # the prefix is a hash's first byte; a bucket is a range of prefixes
_KEY_DTYPE = np.dtype([("high", "<u8"), ("low", "<u8"), ("row_count", "<i8")])
_RANK_DTYPE = np.dtype([("earlier_count", "<i8"), ("has_later_duplicate", "?")])


class TableSlice(NamedTuple):
    """A range of records in a table file. If `file` is None, all records are zero."""

    file: FileInfo | None
    start_index: int
    record_count: int

    def read_records(self, dtype: np.dtype[Any]) -> Array:
        if not self.file:
            return np.zeros(self.record_count, dtype)
        record_data = self.file.read(self.start_index * dtype.itemsize, self.record_count * dtype.itemsize)
        return np.frombuffer(record_data, dtype)


class DeduplicationResult(NamedTuple):
    """`retained_indexes` selects the rows to write, and `row_ids` contains an 8-byte id for each of them."""

    retained_indexes: list[int]
    duplicate_indexes: list[int]
    row_ids: bytes


@dataclass
class KeyHashTable:
    """The key hashes of one spill file, and each row's key index and rank within that file."""

    table: Array
    row_key_indexes: Array
    row_ranks: Array

    @classmethod
    def from_keys(cls, keys: list[bytes], has_key: list[bool], seed: int) -> KeyHashTable:
        """Build the table from `keys`. A row without a key is identified by its content; its `low` hash is 0."""
        high_hashes, low_hashes = hash_keys(keys, seed).T
        low_hashes = (low_hashes | np.uint64(1)) * np.array(has_key, bool)
        sort_order, is_group_start = sort_and_group_hashes(high_hashes, low_hashes)
        group_start_indexes, group_indexes = np.flatnonzero(is_group_start), np.cumsum(is_group_start) - 1
        table = np.empty(len(group_start_indexes), _KEY_DTYPE)
        table["high"] = high_hashes[sort_order[group_start_indexes]]
        table["low"] = low_hashes[sort_order[group_start_indexes]]
        table["row_count"] = np.diff(group_start_indexes, append=len(sort_order))
        row_key_indexes, row_ranks = np.empty((2, len(sort_order)), np.int32)
        row_key_indexes[sort_order] = group_indexes
        row_ranks[sort_order] = np.arange(len(sort_order)) - group_start_indexes[group_indexes]
        return cls(table, row_key_indexes, row_ranks)

    def compute_bucket_offsets(self) -> bytes:
        """Return the table offset of each hash prefix, followed by the table length, as 32-bit integers."""
        hash_prefixes = self.table["high"] >> np.uint64(56)
        return np.searchsorted(hash_prefixes, np.arange(HASH_PREFIX_COUNT + 1)).astype("I").tobytes()

    def find_duplicates(self, rank_slices: Sequence[TableSlice], last_write_wins: bool) -> DeduplicationResult:
        key_ranks = np.concatenate([table_slice.read_records(_RANK_DTYPE) for table_slice in rank_slices])
        ranks, key_records = key_ranks[self.row_key_indexes], self.table[self.row_key_indexes]
        earlier_counts = ranks["earlier_count"] + self.row_ranks
        has_key = key_records["low"] != 0
        has_later_duplicate = ranks["has_later_duplicate"] | (self.row_ranks < key_records["row_count"] - 1)
        is_duplicate = has_key & (has_later_duplicate if last_write_wins else earlier_counts > 0)
        row_ids = key_records["high"] + (earlier_counts * ~has_key).astype(np.uint64)
        return DeduplicationResult(
            np.flatnonzero(~is_duplicate).tolist(),
            np.flatnonzero(is_duplicate).tolist(),
            row_ids[~is_duplicate].astype(">u8").tobytes(),
        )


@dataclass
class HashBucket:
    """A slice of every spill file's table, in file order. Ranks are written to `output_path` in that order."""

    slices: list[TableSlice]
    output_path: StoragePath


def count_keyless_rows(bucket: HashBucket) -> Counter[int]:
    """Return the number of rows without a key in `bucket`, by the high half of their content hash."""
    row_counts = Counter[int]()
    for table_slice in bucket.slices:
        for high_hash, low_hash, row_count in table_slice.read_records(_KEY_DTYPE).tolist():
            if not low_hash:
                row_counts[high_hash] += row_count
    return row_counts


def find_bucket_duplicates(bucket: HashBucket) -> Iterator[int]:
    """Yield the number of duplicate rows in `bucket`. Write ranks only if a hash occurs in several tables."""
    key_records = np.concatenate([table_slice.read_records(_KEY_DTYPE) for table_slice in bucket.slices])
    sort_order, is_group_start = sort_and_group_hashes(key_records["high"], key_records["low"])
    row_counts = key_records["row_count"][sort_order]
    if not is_group_start.all():
        preceding_counts = np.cumsum(row_counts) - row_counts
        ranks = np.empty(len(key_records), _RANK_DTYPE)
        ranks["earlier_count"][sort_order] = (
            preceding_counts - preceding_counts[is_group_start][np.cumsum(is_group_start) - 1]
        )
        ranks["has_later_duplicate"][sort_order] = np.append(~is_group_start[1:], False)
        bucket.output_path.write(ranks.tobytes())
    yield int((row_counts - is_group_start)[key_records["low"][sort_order] != 0].sum())
