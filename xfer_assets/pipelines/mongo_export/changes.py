"""The `changes` asset of an export: the net difference from the previous stored snapshot, as Parquet."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import dagster as dg

from xfer_assets.codec.column_types import ColumnType, Field
from xfer_assets.datasets.dataset import Dataset
from xfer_assets.datasets.partition_state import ChangeDetector
from xfer_assets.datasets.schema_store import SchemaStore
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.engine.progress import ExecutionLimits
from xfer_assets.engine.stream import ReadPlan, Stream, validate_row_count
from xfer_assets.engine.temporary_directory import create_temporary_directory
from xfer_assets.engine.write_result import WriteResult
from xfer_assets.errors import CorruptPartitionError
from xfer_assets.io_managers.parquet import ParquetIOManager
from xfer_assets.orchestration.outputs import EventIterator
from xfer_assets.orchestration.pipeline import Pipeline
from xfer_assets.orchestration.reporting import read_upstream
from xfer_assets.pipelines.mongo_export.parquet import PARQUET_CHECKS, ParquetOutput, yield_parquet_output

_OPERATION_COLUMN = Field("_op", "_op", ColumnType("string"))


@dataclass(frozen=True)
class ChangesOutput(ParquetOutput):
    """The `changes` asset. It shares `schema_store` with `parquet`, so that both assets have the same columns."""

    raw_dataset: Dataset
    schema_store: SchemaStore

    def define_asset(self, pipeline: Pipeline, raw_key: dg.AssetKey, limits: ExecutionLimits) -> dg.AssetsDefinition:
        @pipeline.define_asset(
            "changes",
            description="The documents that were inserted, updated or deleted since the previous snapshot.",
            kinds={"parquet"},
            ins={"documents": dg.AssetIn(raw_key)},
            checks=PARQUET_CHECKS,
        )
        def changes(context: dg.AssetExecutionContext, documents: Stream) -> EventIterator:
            with create_temporary_directory() as directory:
                create_read_plan = partial(self.create_read_plan, directory=directory, limits=limits)
                stream = Stream(documents.partitions, partial(read_upstream, raw_key, create_read_plan), limits)
                yield from yield_parquet_output(context, stream, self.create_io_manager())

        return changes

    def create_read_plan(self, partition: DailyPartition, directory: Path, limits: ExecutionLimits) -> ReadPlan:
        """Return the changes of `partition`. The plan is valid while the temporary `directory` exists."""
        # These modules import NumPy, which loading the definitions does not require.
        from xfer_assets.datasets.changes import plan_changes
        from xfer_assets.datasets.workspace import Workspace

        current_snapshot = self.raw_dataset.get_partition(partition)
        previous_snapshot = self.raw_dataset.find_latest_partition(partition - 1)
        snapshots = list(filter(None, (current_snapshot, previous_snapshot)))
        for snapshot in snapshots:
            snapshot.validate_file_unmodified()

        def validate_before_commit(write_result: WriteResult, previous_result: WriteResult | None) -> None:
            validate_row_count(write_result, previous_result)
            write_result.display_metadata |= {
                counter_name: write_result.counters.get(counter_name, 0)
                for counter_name in ("inserts", "updates", "deletes")
            }
            if not previous_snapshot:
                write_result.display_metadata["note"] = "No earlier snapshot is stored, so every document is an insert."
            for snapshot in snapshots:  # the rows are read from temporary copies, which may predate an erasure
                snapshot.data_file.read(0, 1)  # raises if the file has been replaced

        plan = plan_changes(current_snapshot, previous_snapshot, Workspace(directory, limits.worker_count))
        previous_result = previous_snapshot and previous_snapshot.manifest.write_result
        plan.validate_before_commit = validate_before_commit
        plan.metadata = current_snapshot.create_read_plan().metadata | {
            "previous_partition": previous_result and previous_result.partition_key,
            "previous_sha256": previous_result and previous_result.sha256,
        }
        return plan

    def create_io_manager(self) -> ParquetIOManager:
        return ParquetIOManager(
            self.dataset,
            schema_pins=self.schema_pins,
            extra_fields=(_OPERATION_COLUMN,),
            shared_schema_store=self.schema_store,
        )

    def create_change_detector(self) -> ChangeDetector:
        find_column_change = super().create_change_detector()

        def find_change(partition: DailyPartition, write_result: WriteResult) -> str | None:
            # The previous snapshot changes if its run ends after midnight. Its expiry does not invalidate `partition`.
            if previous_key := write_result.metadata.get("previous_partition"):
                with suppress(CorruptPartitionError):  # the state of `raw` reports it
                    previous_snapshot = self.raw_dataset.find_partition(
                        DailyPartition.from_key(previous_key, partition.timezone)
                    )
                    if (
                        previous_snapshot
                        and previous_snapshot.manifest.write_result.sha256
                        != write_result.metadata.get("previous_sha256")
                    ):
                        return f"the previous snapshot, {previous_key}, has been rebuilt"
            return find_column_change(partition, write_result)

        return find_change
