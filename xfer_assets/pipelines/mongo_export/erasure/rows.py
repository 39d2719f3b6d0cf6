"""The worker code of an erasure's rewrite: filters or masks the rows of a stored partition."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, compress

from xfer_assets.codec.bson import encode_string, find_value, split_documents
from xfer_assets.codec.masking import Mask, mask_batch
from xfer_assets.datasets.changes import OPERATION_FIELD
from xfer_assets.datasets.replacement import ERASED_COUNT_KEY
from xfer_assets.datasets.stored_partition import FileShard, StoredPartition
from xfer_assets.engine.shards import Batch
from xfer_assets.engine.stream import ReadPlan
from xfer_assets.engine.write_result import RETAINED_COUNTER, WriteResult
from xfer_assets.formats.base import EncodedBatch
from xfer_assets.formats.ndjson import NdjsonFormat
from xfer_assets.pipelines.mongo_export.erasure.matching import DocumentSelector

_OPERATIONS = ("insert", "update", "delete")

# Returns the new version of each document, or b"" to remove it.
type RowTransform = Callable[[list[bytes]], list[bytes]]


def remove_rows(selector: DocumentSelector, documents: list[bytes]) -> list[bytes]:
    return [
        b"" if is_selected else document for is_selected, document in zip(selector(documents), documents, strict=True)
    ]


def mask_rows(mask: Mask, documents: list[bytes]) -> list[bytes]:
    return split_documents(mask_batch(b"".join(documents), mask))


def plan_rewrite(stored_partition: StoredPartition, transform: RowTransform) -> ReadPlan:
    """Return a plan for the rows of `stored_partition` after `transform`, with the source metadata of its manifest."""
    stored_result, shards = stored_partition.manifest.write_result, stored_partition.create_shards()
    source_row_count = stored_result.row_count - stored_result.counters.get(RETAINED_COUNTER, 0)
    start_indexes = accumulate((sum(block.row_count for block in shard.blocks) for shard in shards), initial=0)
    has_operations = "previous_partition" in stored_result.metadata

    def validate_before_commit(write_result: WriteResult, previous_result: WriteResult | None) -> None:
        # This raises if the file has been replaced. It is required for an empty file, which has no block to read.
        stored_partition.data_file.read(0, 1)
        write_result.counters = stored_result.counters | write_result.counters
        erased_count = stored_result.row_count - write_result.row_count
        write_result.metadata[ERASED_COUNT_KEY] = stored_result.metadata.get(ERASED_COUNT_KEY, 0) + erased_count
        if stored_result.expected_row_count is not None:
            read_count_change = write_result.read_count - stored_result.read_count
            write_result.expected_row_count = max(0, stored_result.expected_row_count + read_count_change)

    return ReadPlan(
        [
            _TransformedShard(shard, transform, source_row_count - start_index, has_operations)
            for shard, start_index in zip(shards, start_indexes, strict=False)
        ],
        stored_partition.uncompressed_bytes,
        metadata=stored_result.metadata,
        validate_before_commit=validate_before_commit,
        started_at=stored_result.started_at,  # the detection of late data compares it with the source
    )


@dataclass(frozen=True)
class _TransformedShard:
    """The rows of `shard` after `transform`.

    The retained rows are at the end of a partition. They start at row `retained_index` of `shard`, which is negative if
    they start in an earlier shard.
    """

    shard: FileShard
    transform: RowTransform
    retained_index: int
    has_operations: bool

    def iter_batches(self) -> Iterator[Batch]:
        retained_index, stored_blocks = self.retained_index, self.shard.iter_decompressed_blocks()
        for batch in self.shard.iter_batches():
            documents = split_documents(batch.data)
            transformed_documents = self.transform(documents)
            batch_data, counters = b"".join(transformed_documents), self._count_operations(transformed_documents)
            if retained_documents := transformed_documents[max(0, retained_index) :]:
                counters[RETAINED_COUNTER] = sum(map(bool, retained_documents))
            retained_index -= len(documents)
            row_count = sum(map(bool, transformed_documents))
            if isinstance(self.shard.format, NdjsonFormat):
                lines = self._encode_lines(next(stored_blocks), documents, transformed_documents)
                yield EncodedBatch(b"".join(compress(lines, transformed_documents)), row_count, counters)
            else:
                yield replace(batch, data=batch_data, row_count=row_count, counters=counters)

    def _count_operations(self, documents: list[bytes]) -> dict[str, int]:
        if not self.has_operations:
            return {}
        operation_values = [find_value(document, [OPERATION_FIELD.encode()]) for document in documents if document]
        return {f"{operation}s": operation_values.count(encode_string(operation)) for operation in _OPERATIONS}

    def _encode_lines(
        self, stored_data: bytes, documents: list[bytes], transformed_documents: list[bytes]
    ) -> Iterator[bytes]:
        """Yield one NDJSON line for each of `transformed_documents`.

        An unchanged document reuses its line of `stored_data`, which decoding and encoding could alter.
        """
        for line, document, transformed_document in zip(
            stored_data.splitlines(keepends=True), documents, transformed_documents, strict=True
        ):
            yield (
                line
                if transformed_document in (document, b"")
                else self.shard.format.encode(Batch(transformed_document, 1)).data
            )
