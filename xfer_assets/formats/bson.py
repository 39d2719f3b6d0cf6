"""BSON documents, concatenated as mongodump writes them. They are never decoded here."""

from collections.abc import Iterator
from dataclasses import dataclass

from xfer_assets.codec.bson import find_document_offsets
from xfer_assets.engine.shards import Batch
from xfer_assets.formats.base import FileFormat


def to_batch(documents: bytes) -> Batch:
    return Batch(documents, len(find_document_offsets(documents)) - 1)


def split_batch(batch: Batch, max_bytes: int, max_row_count: int) -> Iterator[Batch]:
    """Split `batch` at `max_bytes` and `max_row_count`. A document over `max_bytes` is yielded as a separate batch."""
    if len(batch.data) <= max_bytes and batch.row_count <= max_row_count:
        if batch.row_count:
            yield Batch(batch.data, batch.row_count)
        return
    offsets, start_index = find_document_offsets(batch.data), 0
    for end_index in range(1, len(offsets)):
        is_last_document = end_index == len(offsets) - 1
        if (
            is_last_document
            or end_index - start_index == max_row_count
            or offsets[end_index + 1] - offsets[start_index] > max_bytes
        ):
            yield Batch(batch.data[offsets[start_index] : offsets[end_index]], end_index - start_index)
            start_index = end_index


@dataclass(frozen=True)
class BsonFormat(FileFormat):
    name = "bson"

    def encode(self, batch: Batch) -> Batch:
        return batch

    def decode(self, data: bytes) -> Batch:
        return to_batch(data)

    def count_rows(self, data: bytes) -> int:
        return to_batch(data).row_count
