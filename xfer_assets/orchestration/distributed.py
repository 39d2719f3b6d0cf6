"""Assets that materialize a partition as a graph of Dagster steps, which an executor can distribute across hosts.

For each stage, one step assigns the shards and several steps run them. A final step commits the partition.
Steps exchange no data through Dagster: all state is in the run's directory in an object store.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Protocol

import dagster as dg

from xfer_assets.datasets.lease import Lease
from xfer_assets.datasets.state_store import StateStore
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.engine.progress import ExecutionLimits, ProgressTracker
from xfer_assets.engine.stages import MultiStageJob
from xfer_assets.engine.stream import ReadPlan, Stream
from xfer_assets.errors import XferError
from xfer_assets.orchestration.checks import ROW_COUNT_CHECK, AssetCheck
from xfer_assets.orchestration.outputs import RANGE_START_TAG, validate_run_has_partition
from xfer_assets.orchestration.pipeline import Pipeline
from xfer_assets.orchestration.reporting import (
    create_progress_callback,
    raise_as_dagster_failure,
)
from xfer_assets.orchestration.runs import find_active_runs
from xfer_assets.orchestration.task_store import TaskStore, delete_work_files
from xfer_assets.stores.objects import StoragePath
from xfer_assets.stores.objects.serialization import PathResolver

_STEP_RETRY_DELAY_SECONDS = 10
_MAX_STEP_RETRY_COUNT = 100_000


def _create_retry_request() -> dg.RetryRequested:
    """Return the exception that reschedules a waiting step. Blocking would occupy an executor slot."""
    return dg.RetryRequested(max_retries=_MAX_STEP_RETRY_COUNT, seconds_to_wait=_STEP_RETRY_DELAY_SECONDS)


class _NoOpIOManager(dg.IOManager):
    def handle_output(self, context: dg.OutputContext, obj: Any) -> None:
        """Discard the output: the edges between steps only define their order."""

    def load_input(self, context: dg.InputContext) -> None:
        return None


class MultiStageIOManager(Protocol):
    """An IO manager that writes a partition as a `MultiStageJob`, and accepts a `StagedPlan`."""

    stage_names: ClassVar[tuple[str, ...]]

    @property
    def state_store(self) -> StateStore: ...

    def create_job(
        self, partition: DailyPartition, work_directory: StoragePath, limits: ExecutionLimits
    ) -> MultiStageJob: ...


@dataclass(kw_only=True)
class StagedPlan(ReadPlan):
    """A partition whose stages have all run. The IO manager commits it and releases the run's lease."""

    task_store: TaskStore


@dataclass
class DistributedAssetBuilder:
    """Builds a graph asset that runs the stages of `io_manager` as steps.

    `create_stream` returns the same stream as the single-step asset, from the run's `config_class`.
    `yield_output` yields a stream and its check results.
    """

    pipeline: Pipeline
    asset_name: str
    io_manager: MultiStageIOManager
    work_directory: StoragePath
    resolve_path: PathResolver
    max_task_count: int
    limits: ExecutionLimits
    config_class: type[dg.Config]
    create_stream: Callable[[Any, Any], Stream]
    yield_output: Callable[[Any, Stream], Iterator[Any]]

    def build_asset_definitions(
        self, *, deps: Sequence[dg.AssetKey], checks: Sequence[AssetCheck], **asset_arguments: Any
    ) -> dg.Definitions:
        asset_key, checks = self.pipeline.asset_key(self.asset_name), [ROW_COUNT_CHECK, *checks]
        check_specs = [check.build_spec(asset_key, self.pipeline.partitions) for check in checks]
        check_names = [check_spec.get_python_identifier() for check_spec in check_specs]
        upstream_keys_by_input = {f"upstream_{index}": upstream_key for index, upstream_key in enumerate(deps)}

        def compose_graph(**inputs: Any) -> dict[str, Any]:
            stage_outputs = None
            for index, stage_name in enumerate(self.io_manager.stage_names):
                assign_shards = (
                    self._build_assign_shards_op(index)
                    if index
                    else self._build_first_stage_op(list(upstream_keys_by_input))
                )
                task_outputs = assign_shards(stage_outputs) if index else assign_shards(**inputs)
                stage_outputs = task_outputs.map(self._build_task_op(stage_name)).collect()
            outputs = self._build_finalize_op(check_names)(stage_outputs)
            return dict(zip(["result", *check_names], outputs, strict=True))

        asset_options = self.pipeline.asset_options
        freshness_policy = asset_options.pop("freshness_policy")  # graph_asset has no such parameter
        asset = dg.graph_asset(
            key=asset_key,
            ins={
                input_name: dg.AssetIn(upstream_key, dagster_type=dg.Nothing)
                for input_name, upstream_key in upstream_keys_by_input.items()
            },
            check_specs=check_specs,
            **asset_options,
            **asset_arguments,
        )(compose_graph)
        asset = asset.map_asset_specs(
            lambda asset_spec: asset_spec.replace_attributes(freshness_policy=freshness_policy)
        )
        return dg.Definitions(assets=[asset], resources={self._step_io_manager_key: _NoOpIOManager()})

    @property
    def _step_io_manager_key(self) -> str:
        return self.pipeline.get_io_manager_key(f"{self.asset_name}_steps")

    def _get_op_name(self, step_name: str) -> str:
        return f"{self.pipeline.name}__{step_name}"

    @contextmanager
    def _enter_step(
        self, context: dg.OpExecutionContext, is_first_step: bool = False, has_concurrent_writers: bool = False
    ) -> Iterator[tuple[DailyPartition, TaskStore, Lease]]:
        """Hold the run's lease during a step. The first step acquires it, and a failed step releases it.

        With `has_concurrent_writers`, a failed step revokes the lease instead, so that no other run starts
        before the concurrent steps of this run have stopped writing.
        """

        def has_run_ended(run_id: str) -> bool:
            run = context.instance.get_run_by_id(run_id)
            if run and not run.is_finished:
                raise _create_retry_request()
            return bool(run)

        validate_run_has_partition(context)
        first_key, last_key = context.partition_key_range
        partition = DailyPartition.from_key(first_key, self.pipeline.timezone)
        with raise_as_dagster_failure(self.pipeline.asset_key(self.asset_name), partition), ExitStack() as stack:
            if first_key != last_key:
                raise XferError(
                    f"A distributed run requires a single partition, not {first_key} to {last_key}",
                    "Launch a backfill instead.",
                )
            if is_first_step and self._has_earlier_active_run(context, partition):
                raise _create_retry_request()
            lease = Lease(self.io_manager.state_store, partition, context.run.run_id)
            stack.enter_context(lease.acquire(context.log.warning, has_run_ended) if is_first_step else lease.resume())
            if has_concurrent_writers:
                stack.callback(lease.revoke)
            yield partition, self._open_task_store(context.run.run_id, partition), lease
            stack.pop_all()
            lease.stop_heartbeat()

    def _open_task_store(self, run_id: str, partition: DailyPartition) -> TaskStore:
        job = self.io_manager.create_job(partition, self.work_directory / run_id / "work", self.limits)
        return TaskStore(self.work_directory / run_id, job, self.resolve_path)

    def _has_earlier_active_run(self, context: dg.OpExecutionContext, partition: DailyPartition) -> bool:
        """Return True if a run of a partition before `partition` is queued or running, as in a backfill."""
        key = self.pipeline.asset_key(self.asset_name)
        return any(
            run.tags.get("dagster/partition", run.tags.get(RANGE_START_TAG, partition.key)) < partition.key
            for run in find_active_runs(context.instance, self.pipeline.job_name, [key])
        )

    def _yield_task_outputs(
        self, task_store: TaskStore, stage_name: str, load_stage_input: Callable[[], Any]
    ) -> Iterator[Any]:
        for task_index in range(task_store.assign_shards(stage_name, load_stage_input, self.max_task_count)):
            yield dg.DynamicOutput(None, str(task_index))

    def _build_first_stage_op(self, input_names: list[str]) -> dg.OpDefinition:
        @dg.op(
            name=self._get_op_name(self.io_manager.stage_names[0]),
            ins={input_name: dg.In(dg.Nothing) for input_name in input_names},
            out=dg.DynamicOut(io_manager_key=self._step_io_manager_key),
            config_schema=self.config_class.to_fields_dict(),
        )
        def start_first_stage(context: dg.OpExecutionContext) -> Iterator[Any]:
            with self._enter_step(context, is_first_step=True) as (partition, task_store, _):
                delete_work_files(self.work_directory)  # the files of crashed runs
                stream = self.create_stream(context, self.config_class(**context.op_config))
                create_plan = partial(stream.create_read_plan, partition)
                outputs = list(self._yield_task_outputs(task_store, self.io_manager.stage_names[0], create_plan))
            yield from outputs

        return start_first_stage

    def _build_assign_shards_op(self, stage_index: int) -> dg.OpDefinition:
        previous_stage_name, stage_name = self.io_manager.stage_names[stage_index - 1 : stage_index + 1]

        @dg.op(name=self._get_op_name(stage_name), out=dg.DynamicOut(io_manager_key=self._step_io_manager_key))
        def assign_shards(context: dg.OpExecutionContext, task_row_counts: list[Any]) -> Iterator[Any]:
            with self._enter_step(context) as (_, task_store, _):
                outputs = list(
                    self._yield_task_outputs(
                        task_store, stage_name, partial(task_store.collect_results, previous_stage_name)
                    )
                )
            yield from outputs

        return assign_shards

    def _build_task_op(self, stage_name: str) -> dg.OpDefinition:
        @dg.op(name=self._get_op_name(f"{stage_name}_share"), out=dg.Out(io_manager_key=self._step_io_manager_key))
        def run_task(context: dg.OpExecutionContext, task_output: Any) -> int:
            task_index = int(str(context.get_mapping_key()))
            is_last_stage = stage_name == self.io_manager.stage_names[-1]
            with self._enter_step(context, has_concurrent_writers=is_last_stage) as (partition, task_store, lease):
                log_progress = create_progress_callback(
                    context.log, f"{partition}, {stage_name}, task {task_index}", None
                )

                def report_progress(tracker: ProgressTracker) -> None:
                    lease.verify_held()
                    log_progress(tracker)

                row_count = task_store.run_task(stage_name, task_index, self.limits, report_progress)
            context.add_output_metadata({"rows": row_count})
            return row_count

        return run_task

    def _build_finalize_op(self, check_names: list[str]) -> dg.OpDefinition:
        outputs = {"result": dg.Out(io_manager_key=self.pipeline.get_io_manager_key(self.asset_name))}
        outputs |= {check_name: dg.Out(dg.Nothing) for check_name in check_names}

        @dg.op(name=self._get_op_name("settle"), out=outputs)
        def finalize(context: dg.AssetExecutionContext, task_row_counts: list[Any]) -> Iterator[Any]:
            stream = Stream(
                self.pipeline.get_run_partitions(context),
                lambda partition: StagedPlan([], task_store=self._open_task_store(context.run.run_id, partition)),
            )
            yield from self.yield_output(context, stream)

        return finalize
