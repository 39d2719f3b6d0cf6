"""A dataset as a lazy, re-openable stream: partitions -> picklable shards -> batches of BSON."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from operator import methodcaller
from typing import TYPE_CHECKING, Any

import bson

from xfer_assets.engine.documents import CODEC_OPTIONS, Document
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.engine.pool import run_shards
from xfer_assets.engine.progress import ExecutionLimits, ProgressTracker
from xfer_assets.engine.shards import Batch, Shard
from xfer_assets.engine.write_result import WriteResult, get_utc_timestamp
from xfer_assets.errors import XferError

if TYPE_CHECKING:
    import pandas as pd


def validate_row_count(write_result: WriteResult, previous_result: WriteResult | None) -> None:
    if not write_result.row_counts_match:
        raise XferError(
            f"Row count mismatch in partition {write_result.partition_key}: "
            f"expected {write_result.expected_row_count:,}, read {write_result.read_count:,}",
            "The partition was not committed. Check that the source is complete, and rerun the partition.",
        )


@dataclass
class ReadPlan:
    """The shards, size estimate and validation for reading one partition.

    The estimate `size_bytes` selects inline or pooled reading. `metadata` is stored in the manifest.
    `validate_before_commit` receives the new and previous results; it may add metadata, or raise to
    preserve the stored partition.
    """

    shards: Iterable[Shard]
    size_bytes: int = 0
    expected_row_count: int | None = None
    metadata: dict[str, Any] = field(default_factory=dict)
    validate_before_commit: Callable[[WriteResult, WriteResult | None], None] = validate_row_count
    started_at: str = field(default_factory=get_utc_timestamp)
    force: bool = False  # the run may overwrite newer data

    def create_write_result(self, partition: DailyPartition, location: str) -> WriteResult:
        """Return an empty `WriteResult` for the writer to populate."""
        return WriteResult(
            partition.key,
            location,
            expected_row_count=self.expected_row_count,
            metadata=dict(self.metadata),
            started_at=self.started_at,
        )


type PlanWriter = Callable[[ReadPlan], WriteResult]


@dataclass
class MultiPassPlan(ReadPlan):
    """A plan that may require retries or temporary files. `run_passes` passes the final plan to the writer."""

    run_passes: Callable[[PlanWriter, ProgressTracker], WriteResult] = field(kw_only=True)


@dataclass
class Stream:
    """A lazy, re-iterable sequence of the rows of `partitions`.

    Memory use is constant: one batch at a time. `on_commit` is called for each committed partition, and `on_failure`
    with all committed partitions if another partition has failed. If `has_previews`, the IO manager rereads the first
    rows of each partition. Iteration reads each partition inside `translate_errors`.
    """

    partitions: Sequence[DailyPartition]
    create_read_plan: Callable[[DailyPartition], ReadPlan]
    limits: ExecutionLimits = field(default_factory=ExecutionLimits)
    on_commit: Callable[[WriteResult], None] | None = None
    translate_errors: Callable[[DailyPartition], AbstractContextManager[object]] = nullcontext
    on_failure: Callable[[Sequence[WriteResult]], None] | None = None
    has_previews: bool = False

    def batches(self) -> Iterator[Batch]:
        return self._map_shards(methodcaller("iter_batches"))

    def _map_shards[R](self, task: Callable[[Shard], Iterable[R]]) -> Iterator[R]:
        for partition in self.partitions:
            with self.translate_errors(partition):
                plan = self.create_read_plan(partition)
                yield from run_shards(task, plan.shards, ProgressTracker(self.limits), plan.size_bytes)

    def __iter__(self) -> Iterator[Document]:
        for batch in self.batches():
            yield from bson.decode_all(batch.data, CODEC_OPTIONS)

    def frame(self) -> pd.DataFrame:
        """Return all rows as one DataFrame, losslessly."""
        from xfer_assets.engine import columns, dataframes

        return dataframes.build_dataframe(map(columns.Table.from_bson, self._map_shards(columns.iter_bson_tables)))

    def frames(self, rows: int = 50_000) -> Iterator[pd.DataFrame]:
        """Yield DataFrames of up to `rows` rows, in constant memory."""
        from xfer_assets.engine import columns, dataframes

        return dataframes.iter_dataframes(
            map(columns.Table.from_bson, self._map_shards(columns.iter_bson_tables)), rows
        )
