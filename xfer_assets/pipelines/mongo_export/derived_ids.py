"""Comparison of a derived partition's `_id` values with the source, used when `raw` is missing."""

import re
from collections.abc import Iterator
from functools import partial

from xfer_assets.codec.bson import (
    TYPE_BINARY,
    TYPE_OBJECT_ID,
    TYPE_STRING,
    encode_binary,
    encode_document,
    encode_element,
    find_value,
    split_documents,
)
from xfer_assets.datasets.stored_partition import StoredPartition
from xfer_assets.engine.pool import run_shards
from xfer_assets.engine.progress import ExecutionLimits, ProgressTracker
from xfer_assets.engine.shards import Shard
from xfer_assets.pipelines.mongo_export.deleted_documents import DeletedDocumentHandler

_OBJECT_ID_PATTERN = re.compile(rb"[0-9a-f]{24}")
_UUID_PATTERN = re.compile(rb"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_UUID_SUBTYPE = 4


def count_deleted_documents(
    stored_partition: StoredPartition, handler: DeletedDocumentHandler, limits: ExecutionLimits
) -> int:
    """Count the rows of `stored_partition` whose `_id` is not in the source. `handler.should_write` must be True."""
    plan = stored_partition.create_read_plan()
    return sum(
        run_shards(partial(_count_deleted_in_shard, handler), plan.shards, ProgressTracker(limits), plan.size_bytes)
    )


def _count_deleted_in_shard(handler: DeletedDocumentHandler, shard: Shard) -> Iterator[int]:
    for batch in shard.iter_batches():
        if unmatched_documents := split_documents(handler(split_documents(batch.data)).data):
            yield handler(list(map(_restore_id_type, unmatched_documents))).row_count


def _restore_id_type(document: bytes) -> bytes:
    """Convert the `_id` of `document` back to an ObjectId or a UUID, which plain JSON and Parquet store as strings."""
    id_value = find_value(document, [b"_id"])
    id_text = id_value[1][4:-1] if id_value and id_value[0] == TYPE_STRING else b""
    if _OBJECT_ID_PATTERN.fullmatch(id_text):
        return encode_document(encode_element(b"_id", (TYPE_OBJECT_ID, bytes.fromhex(id_text.decode()))))
    if _UUID_PATTERN.fullmatch(id_text):
        uuid_bytes = bytes.fromhex(id_text.decode().replace("-", ""))
        return encode_document(encode_element(b"_id", (TYPE_BINARY, encode_binary(uuid_bytes, _UUID_SUBTYPE))))
    return document
