"""Detection of the keyless rows that an earlier run of a partition wrote, and that its source no longer contains.

The id of such a row is the hash of its content, seeded by pipeline and partition, plus its rank among identical
rows. Rehashing a stored row therefore proves that the partition wrote it, and that it is unmodified.
"""

from collections.abc import Iterator
from itertools import batched

from xfer_assets.engine.key_hashes import hash_keys
from xfer_assets.pipelines.load.deduplication import HashBucket, count_keyless_rows
from xfer_assets.pipelines.load.target import KeylessRowStore

_MAX_RANK = 1 << 32
_BATCH_ROWS = 100  # small, because one row may be 16 MiB


def iter_obsolete_row_ids(
    store: KeylessRowStore, bucket: HashBucket, prefix_range: tuple[int, int], seed: int
) -> Iterator[int]:
    """Yield the ids of the stored rows in `prefix_range` that exceed the count of identical rows in `bucket`."""
    source_row_counts = count_keyless_rows(bucket)
    first_id, last_id = prefix_range[0] << 56, (prefix_range[1] << 56) - 1
    for rows in batched(store.iter_rows(first_id, last_id), _BATCH_ROWS, strict=False):
        row_ids, documents = zip(*rows, strict=True)
        for row_id, content_hash in zip(row_ids, hash_keys(list(documents), seed)[:, 0].tolist(), strict=True):
            if source_row_counts[content_hash] <= row_id - content_hash < _MAX_RANK:
                yield row_id
