"""The IO manager of a load, which writes to a user-owned store."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from threading import get_ident
from typing import Any, ClassVar

import dagster as dg

from xfer_assets.datasets.dataset import Dataset
from xfer_assets.datasets.lease import Lease
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.engine.progress import ExecutionLimits, ProgressTracker
from xfer_assets.engine.stages import run_stages
from xfer_assets.engine.stream import ReadPlan, Stream
from xfer_assets.engine.temporary_directory import create_temporary_directory
from xfer_assets.engine.write_result import WriteResult
from xfer_assets.io_managers.base import PartitionIOManager
from xfer_assets.orchestration.distributed import StagedPlan
from xfer_assets.orchestration.reporting import PROGRESS_LOGGER, raise_as_dagster_failure
from xfer_assets.pipelines.load.job import ErrorLimit, PartitionLoadJob
from xfer_assets.pipelines.load.state import LoadStateStore
from xfer_assets.pipelines.load.target import LoadTarget
from xfer_assets.stores.objects import StoragePath
from xfer_assets.stores.objects.temporary import TemporaryPath


@dataclass(eq=False)
class LoadIOManager(PartitionIOManager):
    """Loads a run's partitions in order, while holding one lease. A rerun converges on the same rows.

    With `is_distributed`, earlier steps have run the stages of `create_job`, and `write` commits them.
    """

    is_ordered = True
    stage_names: ClassVar[tuple[str, ...]] = PartitionLoadJob.stage_names

    target: LoadTarget
    state_store: LoadStateStore
    error_limit: ErrorLimit
    rejects_dataset: Dataset | None
    is_distributed: bool
    column_types: dict[str, str]
    _leases_by_thread: dict[int, Lease] = field(default_factory=dict)

    def handle_output(self, context: dg.OutputContext, obj: Stream) -> Iterator[dict[str, Any]]:  # type: ignore[override]
        def log_wait(message: str) -> None:
            context.log.warning(message)
            PROGRESS_LOGGER.warning(message)

        with ExitStack() as stack:
            with raise_as_dagster_failure(context.asset_key, obj.partitions[0]):
                lease = Lease(self.state_store, obj.partitions[0], context.run_id if self.is_distributed else None)
                stack.enter_context(lease.resume() if self.is_distributed else lease.acquire(log_wait))
            self._leases_by_thread[get_ident()] = lease
            stack.callback(self._leases_by_thread.pop, get_ident())
            yield from super().handle_output(context, obj)

    def write(self, partition: DailyPartition, plan: ReadPlan, tracker: ProgressTracker) -> WriteResult:
        if isinstance(plan, StagedPlan):
            return plan.task_store.finalize_job()
        with create_temporary_directory() as directory:
            job = self.create_job(partition, TemporaryPath(str(directory)), tracker.limits)
            return run_stages(job, plan, tracker, self._leases_by_thread[get_ident()].verify_held)

    def create_job(
        self, partition: DailyPartition, work_directory: StoragePath, limits: ExecutionLimits
    ) -> PartitionLoadJob:
        return PartitionLoadJob(
            partition,
            self.target,
            self.state_store,
            work_directory,
            limits,
            self.error_limit,
            self.rejects_dataset,
            self.column_types,
        )

    def read(self, partition: DailyPartition) -> ReadPlan:
        return self.target.create_read_plan(partition)

    def get_write_result(self, partition: DailyPartition) -> WriteResult | None:
        """Return None if `partition` has not been loaded, or if the target has been emptied since the load."""
        write_result = self.state_store.get_write_result(partition)
        return None if write_result and write_result.row_count and self.target.is_empty() else write_result
