"""Intermediate results of a multi-pass read: temporary BSON partitions, and set differences between partitions."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from xfer_assets.datasets.dataset import Dataset
from xfer_assets.datasets.merge import PartitionMerge, UnmatchedRowHandler
from xfer_assets.datasets.stored_partition import StoredPartition
from xfer_assets.engine.documents import ID_KEY
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.engine.progress import ExecutionLimits, ProgressTracker
from xfer_assets.engine.shards import Batch
from xfer_assets.engine.stream import ReadPlan
from xfer_assets.formats.bson import BsonFormat
from xfer_assets.stores.objects import parse_location

_SPOOL_PARTITION = DailyPartition.from_key("2000-01-01")  # arbitrary: each spool has its own directory


@dataclass(frozen=True)
class Workspace:
    """Creates temporary partitions and plans, which are valid while `directory` exists. Memory use is constant."""

    directory: Path
    worker_count: int | None

    def spool_rows(self, plan: ReadPlan, tracker: ProgressTracker | None = None) -> StoredPartition:
        """Write the shards of `plan` to a temporary partition. Without `tracker`, no rate limit applies."""
        dataset = Dataset(parse_location(str(self._create_subdirectory())) / "spool" / "rows")
        tracker = tracker or ProgressTracker(ExecutionLimits(self.worker_count))
        dataset.write(_SPOOL_PARTITION, ReadPlan(plan.shards, plan.size_bytes), BsonFormat(), "gzip", tracker)
        return dataset.get_partition(_SPOOL_PARTITION)

    def plan_difference(
        self,
        partition: StoredPartition,
        excluded_partitions: Sequence[StoredPartition],
        *,
        key_fields: tuple[str, ...] = ID_KEY,
        handle_rows: UnmatchedRowHandler = Batch.from_rows,
        is_distinct: bool = False,
    ) -> ReadPlan:
        """Return a plan, with its row count, for the rows of `partition` whose key is not in `excluded_partitions`."""
        merge = PartitionMerge(partition, self._create_subdirectory(), ExecutionLimits(self.worker_count), key_fields)
        merge.track_partitions(excluded_partitions)
        return merge.plan_unmatched_rows(handle_rows, is_distinct=is_distinct)

    def _create_subdirectory(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.directory))


def concatenate_plans(plans: Sequence[ReadPlan]) -> ReadPlan:
    """Return one plan that has the shards of all `plans`, which are results of `plan_difference`."""
    return ReadPlan(
        [shard for plan in plans for shard in plan.shards],
        sum(plan.size_bytes for plan in plans),
        sum(plan.expected_row_count or 0 for plan in plans),
    )
