"""The IO manager base class, which writes a run's partition range and commits each partition separately."""

import sys
import warnings
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, get_args

import dagster as dg

from xfer_assets.codec.bson import split_documents
from xfer_assets.engine.concurrency import SMALL_OBJECT_BYTES, ConcurrentPartitionWriter
from xfer_assets.engine.gc_tuning import raise_gc_threshold
from xfer_assets.engine.partitions import DailyPartition, format_date_ranges
from xfer_assets.engine.progress import ProgressTracker
from xfer_assets.engine.stream import ReadPlan, Stream
from xfer_assets.engine.write_result import WriteResult
from xfer_assets.errors import XferError
from xfer_assets.orchestration.failures import PartitionFailures
from xfer_assets.orchestration.reporting import (
    build_partition_metadata,
    build_preview_metadata,
    create_progress_callback,
    log_heartbeat,
    raise_as_dagster_failure,
    read_upstream,
)
from xfer_assets.stores.mongo.stable_scan import retry_in_id_order

if TYPE_CHECKING:
    import pyarrow as pa

SAMPLE_ROW_COUNT = 100


class PartitionIOManager(dg.IOManager):
    """Stores one asset. Subclasses implement the write, read and lookup of a single partition."""

    supports_concurrent_writes: ClassVar[bool] = False  # whether `write` may run for small partitions concurrently
    is_ordered: ClassVar[bool] = False  # whether a failed partition aborts the later partitions

    @abstractmethod
    def write(self, partition: DailyPartition, plan: ReadPlan, tracker: ProgressTracker) -> WriteResult:
        """Write the rows of `plan`, and commit `partition` after `plan.validate_before_commit` succeeds."""

    @abstractmethod
    def read(self, partition: DailyPartition) -> ReadPlan: ...

    @abstractmethod
    def get_write_result(self, partition: DailyPartition) -> WriteResult | None:
        """Return the `WriteResult` of `partition`, or None if it is not stored.

        Raise `CorruptPartitionError` if an inexpensive check shows that the data disagrees with its manifest.
        """

    def create_bulk_reader(self) -> Callable[[DailyPartition], WriteResult | None]:
        """Return a thread-safe `get_write_result` for many partitions, which may read from a cached listing."""
        return self.get_write_result

    def read_sample(self, partition: DailyPartition, write_result: WriteResult) -> bytes:
        """Return approximately the first `SAMPLE_ROW_COUNT` rows of `partition` as BSON, or b"" for no preview."""
        return b""

    def _add_preview(self, partition: DailyPartition, write_result: WriteResult) -> None:
        """Add a preview to `write_result`. The rows are read from the committed `partition`, so its mask applies."""
        if write_result.row_count and "preview" not in write_result.display_metadata:
            with suppress(XferError):  # the partition is committed regardless
                documents = split_documents(self.read_sample(partition, write_result))[:SAMPLE_ROW_COUNT]
                write_result.display_metadata |= build_preview_metadata(documents, write_result.row_count)

    def handle_output(  # type: ignore[override]
        self, context: dg.OutputContext, obj: Stream
    ) -> Iterator[dict[str, Any]]:
        """Write `obj.partitions`. If some fail, the others are still committed and recorded as materialized."""
        asset_key, write_results = context.asset_key, list[WriteResult]()
        failures = PartitionFailures(asset_key, self.is_ordered)

        def record_commit(write_result: WriteResult | None) -> None:
            if write_result:
                write_results.append(write_result)
                if obj.on_commit:
                    obj.on_commit(write_result)

        def write_partition(partition: DailyPartition, plan: ReadPlan) -> WriteResult | None:
            on_progress = create_progress_callback(
                context.log, f"{asset_key.to_user_string()} {partition}", plan.expected_row_count
            )

            def write_plan(plan: ReadPlan) -> WriteResult:
                write_result = self.write(partition, plan, ProgressTracker(obj.limits, on_progress))
                if obj.has_previews:
                    self._add_preview(partition, write_result)
                return write_result

            recreate_plan = partial(obj.create_read_plan, partition)
            return failures.run_partition(partition, partial(retry_in_id_order, write_plan, plan, recreate_plan))

        allow_concurrency = self.supports_concurrent_writes and len(obj.partitions) > 1 and not obj.limits.is_throttled
        remaining_partitions = deque(obj.partitions)
        try:
            with raise_gc_threshold(), log_heartbeat(context.log), ConcurrentPartitionWriter(record_commit) as writer:
                while remaining_partitions and not failures.is_aborted:
                    partition = remaining_partitions.popleft()
                    if plan := failures.run_partition(partition, partial(obj.create_read_plan, partition)):
                        is_small_partition = 0 < plan.size_bytes < SMALL_OBJECT_BYTES or plan.expected_row_count == 0
                        writer.submit_write(
                            partial(write_partition, partition, plan), allow_concurrency and is_small_partition
                        )
            failures.raise_failure(list(remaining_partitions))
        except Exception, dg.DagsterExecutionInterruptedError:
            # Dagster records the materializations of a range only if every partition succeeds.
            for write_result in write_results:
                metadata = build_partition_metadata(write_result)
                context.log_event(
                    dg.AssetMaterialization(asset_key, partition=write_result.partition_key, metadata=metadata)
                )
            if obj.on_failure:
                obj.on_failure(write_results)
            with warnings.catch_warnings(action="ignore", category=dg.BetaWarning):
                yield {}  # Dagster emits the logged events only when the step yields
            raise

    def open_record_batch_reader(self, stream: Stream) -> pa.RecordBatchReader:
        """Return the rows of `stream`, which reads this asset, as Arrow under one schema."""
        from xfer_assets.formats.arrow_batches import open_record_batch_reader

        return open_record_batch_reader(stream)

    def load_input(self, context: dg.InputContext) -> Any:
        """Return the stored partitions as a lazy `Stream`, or as the pandas or Arrow type of the annotation."""
        partitions_def = context.asset_partitions_def
        assert isinstance(partitions_def, dg.TimeWindowPartitionsDefinition)
        partitions = [DailyPartition.from_key(key, partitions_def.timezone) for key in context.asset_partition_keys]

        read_partition = partial(read_upstream, context.asset_key, self.read)
        stream = Stream(
            partitions, read_partition, translate_errors=partial(raise_as_dagster_failure, context.asset_key)
        )
        is_annotated_as = partial(_matches_annotation, context.dagster_type.typing_type)
        with raise_as_dagster_failure(context.asset_key, format_date_ranges(partitions)):
            if is_annotated_as("pandas", "DataFrame"):
                return stream.frame()
            if is_annotated_as("pyarrow", "Table"):
                return self.open_record_batch_reader(stream).read_all()
            if is_annotated_as("pyarrow", "RecordBatchReader"):
                return self.open_record_batch_reader(stream)
        return stream


def _matches_annotation(annotation: Any, module_name: str, class_name: str) -> bool:
    module = sys.modules.get(module_name)  # such an annotation implies that the module is imported
    return module is not None and getattr(module, class_name) in (annotation, *get_args(annotation))
