"""Partition storage in MongoDB."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import date
from typing import Protocol, runtime_checkable

from xfer_assets.datasets.managed_collections import (
    drop_managed_collection,
    find_reader_window,
    find_verified_write_result,
    list_managed_names,
    record_reader_window,
)
from xfer_assets.datasets.staging import StagingCollection, create_staging_collection
from xfer_assets.engine.documents import Document
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.engine.progress import ExecutionLimits, ProgressTracker
from xfer_assets.engine.stream import ReadPlan
from xfer_assets.engine.write_result import WriteResult
from xfer_assets.errors import MissingPartitionError
from xfer_assets.io_managers.base import SAMPLE_ROW_COUNT, PartitionIOManager
from xfer_assets.orchestration.pipeline import Pipeline
from xfer_assets.stores.mongo.connection import Namespace, translate_errors
from xfer_assets.stores.mongo.reader import CollectionReader


@runtime_checkable
class CollectionProvider(Protocol):
    """A pipeline with an asset in daily collections, which a report can aggregate."""

    def get_collection_io_manager(self, stage: str, pipelines_by_name: Mapping[str, Pipeline]) -> MongoIOManager: ...


@dataclass(eq=False)
class MongoIOManager(PartitionIOManager):
    """One collection per partition, `<collection_prefix>_20261201`, staged and then renamed atomically.

    `indexes` are `createIndexes` specifications, built before the rename.
    """

    collection_prefix: Namespace
    indexes: list[Document] = field(default_factory=list)

    def get_namespace(self, partition: DailyPartition) -> Namespace:
        collection = f"{self.collection_prefix.collection}_{partition.date:%Y%m%d}"
        return replace(self.collection_prefix, collection=collection).pin_to_primary()

    def write(self, partition: DailyPartition, plan: ReadPlan, tracker: ProgressTracker) -> WriteResult:
        target = self.get_namespace(partition)
        write_result = plan.create_write_result(partition, str(target))
        with create_staging_collection(target) as staging:
            staging.insert_shards(plan, write_result, tracker)
            plan.validate_before_commit(write_result, staging.previous_result)
            self.validate_staging(staging, plan)
            staging.create_indexes(self.indexes)
            staging.commit(write_result)
        return write_result

    def validate_staging(self, staging: StagingCollection, plan: ReadPlan) -> None:
        """Raise if the loaded `staging` collection must not replace its target."""

    def read(self, partition: DailyPartition) -> ReadPlan:
        row_count = self.get_required_write_result(partition).row_count
        return replace(
            CollectionReader(self.get_namespace(partition)).create_read_plan(partition, ExecutionLimits()),
            expected_row_count=row_count,
            metadata={},
        )

    def read_sample(self, partition: DailyPartition, write_result: WriteResult) -> bytes:
        namespace = self.get_namespace(partition)
        stages = [{"$limit": SAMPLE_ROW_COUNT}, *self.get_aggregation_stages(write_result)]
        with translate_errors(namespace), namespace.get_collection().aggregate_raw_batches(stages) as cursor:
            return next(filter(None, cursor), b"")  # type: ignore[return-value]

    def get_required_write_result(self, partition: DailyPartition) -> WriteResult:
        if write_result := self.get_write_result(partition):
            return write_result
        raise MissingPartitionError(
            f"Partition {partition} has no committed manifest in {self.get_namespace(partition)}",
            "Materialize it first.",
        )

    def get_aggregation_stages(self, write_result: WriteResult) -> list[Document]:
        """Return the aggregation stages that produce the rows of the partition's collection."""
        return []

    def get_write_result(self, partition: DailyPartition) -> WriteResult | None:
        return find_verified_write_result(self.get_namespace(partition))

    @property
    def _name_pattern(self) -> str:
        return rf"^{self.collection_prefix.collection}_\d{{8}}$"

    def list_partition_keys(self) -> list[str]:
        collection_names = list_managed_names(self.collection_prefix, self._name_pattern)
        return [date.fromisoformat(collection_name[-8:]).isoformat() for collection_name in collection_names]

    def delete_partition(self, partition: DailyPartition) -> bool:
        return drop_managed_collection(self.get_namespace(partition))

    def record_reader_window(self, partition: DailyPartition, window_days: int) -> None:
        """Record a report's window, for a retention run that does not load that report's definition."""
        record_reader_window(self.get_namespace(partition), window_days)

    def get_reader_window_days(self) -> int:
        return find_reader_window(self.collection_prefix, self._name_pattern)
