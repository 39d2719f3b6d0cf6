"""Field statistics and Arrow buffers, computed in worker processes. This module does not import pyarrow."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from xfer_assets.codec.arrow_encoder import MAX_RESCUED_FIELDS, encode_arrow_buffers
from xfer_assets.codec.column_types import ColumnType
from xfer_assets.codec.field_profiler import FieldProfiler
from xfer_assets.codec.type_inference import FieldStatistics
from xfer_assets.engine.batching import batch_by_size
from xfer_assets.engine.pool import run_shards
from xfer_assets.engine.progress import ExecutionLimits, ProgressTracker
from xfer_assets.engine.shards import Batch, Shard
from xfer_assets.engine.stream import ReadPlan
from xfer_assets.formats.base import EncodedBatch
from xfer_assets.formats.bson import split_batch

RESCUED_COUNTER = "rescued"
_MIN_BYTES_PER_COLUMN = 2048  # each column of a batch has a fixed cost
_MAX_BATCH_BYTES = 8 << 20
_MAX_BATCH_VALUE_COUNT = 2_000_000  # the nulls of sparse columns occupy memory too


@dataclass
class ConversionStatistics:
    """`rescued_fields` has, by column path, the count of rescued values and the first `_id` as JSON."""

    fields: FieldStatistics = field(default_factory=FieldStatistics)
    rescued_fields: dict[str, tuple[int, str]] = field(default_factory=dict)

    def merge(self, other: ConversionStatistics) -> None:
        self.fields.merge(other.fields)
        for path, (value_count, id_json) in other.rescued_fields.items():
            if path in self.rescued_fields or len(self.rescued_fields) < MAX_RESCUED_FIELDS:
                total_count, first_id_json = self.rescued_fields.get(path, (0, id_json))
                self.rescued_fields[path] = total_count + value_count, first_id_json


@dataclass(frozen=True)
class ArrowShard:
    """Yields the rows of `shard` as Arrow buffers, then an empty batch with their `ConversionStatistics`."""

    shard: Shard
    schema: ColumnType

    def iter_batches(self) -> Iterator[Batch]:
        profiler, statistics = FieldProfiler(), ConversionStatistics()
        column_count = 1 + sum(1 for _ in self.schema.iter_columns())
        min_bytes = min(column_count * _MIN_BYTES_PER_COLUMN, _MAX_BATCH_BYTES)
        for batch_group in batch_by_size(self.shard.iter_batches(), min_bytes, lambda batch: len(batch.data)):
            yield from (EncodedBatch(b"", 0, batch.counters) for batch in batch_group if batch.counters)
            merged_batch = Batch(
                b"".join(batch.data for batch in batch_group), sum(batch.row_count for batch in batch_group)
            )
            for batch in split_batch(
                merged_batch, 2 * _MAX_BATCH_BYTES, max(1, _MAX_BATCH_VALUE_COUNT // column_count)
            ):
                profiler.add_documents(batch.data)
                buffers, rescued_count, rescued_fields = encode_arrow_buffers(batch.data, self.schema)
                statistics.merge(ConversionStatistics(rescued_fields=rescued_fields))
                yield EncodedBatch(buffers, batch.row_count, {RESCUED_COUNTER: rescued_count})
        statistics.fields = FieldStatistics.from_profiler(profiler)
        yield EncodedBatch(b"", 0, statistics=statistics)


def profile_plan(plan: ReadPlan, limits: ExecutionLimits) -> FieldStatistics:
    """Read every document of `plan`, and return the statistics of their fields."""
    statistics = FieldStatistics()
    for shard_statistics in run_shards(_profile_shard, plan.shards, ProgressTracker(limits), plan.size_bytes):
        statistics.merge(shard_statistics)
    return statistics


def _profile_shard(shard: Shard) -> Iterator[FieldStatistics]:
    profiler = FieldProfiler()
    for batch in shard.iter_batches():
        profiler.add_documents(batch.data)
    yield FieldStatistics.from_profiler(profiler)
