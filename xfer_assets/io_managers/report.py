"""Storage of a report's rows in MongoDB."""

from dataclasses import dataclass

from xfer_assets.codec.csv_encoder import ColumnInferrer
from xfer_assets.datasets import ordered_collection
from xfer_assets.datasets.staging import create_staging_collection
from xfer_assets.engine.documents import Document
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.engine.progress import ProgressTracker
from xfer_assets.engine.retry import retry_transient_errors
from xfer_assets.engine.stream import ReadPlan
from xfer_assets.engine.write_result import WriteResult
from xfer_assets.io_managers.mongo import MongoIOManager


@dataclass(eq=False)
class ReportIOManager(MongoIOManager):
    """One collection per partition that preserves row order. The manifest lists the columns."""

    def write(self, partition: DailyPartition, plan: ReadPlan, tracker: ProgressTracker) -> WriteResult:
        try:
            return self._write_collection(partition, plan, tracker, use_row_numbers=False)
        except ordered_collection.UnusableIdsError:
            return self._write_collection(partition, plan, tracker, use_row_numbers=True)

    @retry_transient_errors
    def _write_collection(
        self, partition: DailyPartition, plan: ReadPlan, tracker: ProgressTracker, use_row_numbers: bool
    ) -> WriteResult:
        target, inferrer = self.get_namespace(partition), ColumnInferrer()
        write_result, tracker.row_count = plan.create_write_result(partition, str(target)), 0
        with create_staging_collection(target) as staging:
            ordered_collection.insert_ordered_rows(
                staging, plan, write_result, tracker, use_row_numbers, lambda batch: inferrer.add_documents(batch.data)
            )
            write_result.metadata["columns"] = inferrer.get_columns()
            plan.validate_before_commit(write_result, staging.previous_result)
            staging.commit(write_result)
        return write_result

    def read(self, partition: DailyPartition) -> ReadPlan:
        write_result = self.get_required_write_result(partition)
        shards = ordered_collection.OrderedShards(self.get_namespace(partition), write_result)
        return ReadPlan(
            shards, write_result.size_bytes, write_result.row_count, {"columns": write_result.metadata["columns"]}
        )

    def get_aggregation_stages(self, write_result: WriteResult) -> list[Document]:
        return ordered_collection.RESTORE_SOURCE_ID_STAGES if write_result.metadata["numbered"] else []
