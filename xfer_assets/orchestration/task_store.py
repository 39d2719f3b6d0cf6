"""The stages of a partition, split into tasks for hosts that share only an object store."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from xfer_assets.engine.concurrency import map_concurrently
from xfer_assets.engine.pool import run_shards
from xfer_assets.engine.progress import ExecutionLimits, ProgressTracker
from xfer_assets.engine.stages import MultiStageJob, ShardTask, Stage
from xfer_assets.engine.write_result import WriteResult
from xfer_assets.errors import NotFoundError, XferError
from xfer_assets.stores.objects import StoragePath
from xfer_assets.stores.objects.serialization import PathResolver, deserialize_value, serialize_value


@dataclass(frozen=True)
class TaskStore:
    """One run's directory in the object store. Each method can be retried after a host failure.

    Each step creates `job` from the pipeline's settings; only its state is stored.
    """

    directory: StoragePath
    job: MultiStageJob
    resolve_path: PathResolver

    def assign_shards(self, stage_name: str, load_stage_input: Callable[[], Any], max_task_count: int) -> int:
        """Plan `stage_name` from `load_stage_input()`, store its shards, and return the task count. Idempotent."""
        if not self._has_object(stage_name):  # planning a stage may modify the target, so it must not be repeated
            stage: Stage = getattr(self.job, stage_name)(load_stage_input())
            shard_count = 0
            for shard_count, shard in enumerate(stage.shards, 1):
                self._write_object(f"{stage_name}-shard-{shard_count - 1}", shard)
            task_count = max(1, min(1 if stage.is_serial else max_task_count, shard_count))
            self._write_object(
                stage_name, (self.job.export_state(), replace(stage, shards=()), shard_count, task_count)
            )
        return self._restore_stage(stage_name)[2]

    def run_task(
        self, stage_name: str, task_index: int, limits: ExecutionLimits, on_progress: Callable[[ProgressTracker], None]
    ) -> int:
        """Run the shards of `task_index` on this host, with its fraction of `limits`. Return the row count."""
        (stage, shard_count, task_count), start_marker = (
            self._restore_stage(stage_name),
            f"{stage_name}-begun-{task_index}",
        )
        task = self.job.create_task(stage_name, is_resumed=self._has_object(start_marker))
        self._write_object(start_marker, None)
        shards = (
            self._read_object(f"{stage_name}-shard-{shard_index}")
            for shard_index in range(task_index, shard_count, task_count)
        )
        tracker = ProgressTracker(stage.get_task_limits(limits, task_count), on_progress)
        size_bytes = stage.size_bytes // task_count
        with closing(run_shards(partial(_collect_shard_results, task), shards, tracker, size_bytes)) as shard_results:
            self._write_object(f"{stage_name}-results-{task_index}", list(shard_results))
        return tracker.row_count

    def collect_results(self, stage_name: str) -> list[Any]:
        """Restore the job's state at stage `stage_name`, and return the results of all its tasks, in shard order."""
        _, shard_count, task_count = self._restore_stage(stage_name)
        task_results = [self._read_object(f"{stage_name}-results-{task_index}") for task_index in range(task_count)]
        result_indexes = (divmod(shard_index, task_count) for shard_index in range(shard_count))
        return [
            shard_result for offset, task_index in result_indexes for shard_result in task_results[task_index][offset]
        ]

    def finalize_job(self) -> WriteResult:
        """Finalize the job with the results of its last stage, and delete the run's files."""
        stage_results = self.collect_results(self.job.stage_names[-1])
        try:
            return self.job.finalize(stage_results)
        finally:
            delete_work_files(self.directory)

    def _restore_stage(self, stage_name: str) -> tuple[Stage, int, int]:
        """Restore the job's state, and return the stage without its shards, its shard count and its task count."""
        job_state, stage, shard_count, task_count = self._read_object(stage_name)
        self.job.restore_state(job_state)
        return stage, shard_count, task_count

    def _has_object(self, object_name: str) -> bool:
        try:
            (self.directory / object_name).read()
        except NotFoundError:
            return False
        return True

    def _write_object(self, object_name: str, value: Any) -> None:
        (self.directory / object_name).write(serialize_value(value, self.directory))

    def _read_object(self, object_name: str) -> Any:
        try:
            return deserialize_value((self.directory / object_name).read(), self.directory, self.resolve_path)
        except NotFoundError:
            raise XferError(
                f"{self.directory / object_name} is missing: a later run deleted it, "
                "or the hosts do not share that directory",
                "Check that `work` is an s3:// URL, and rerun the partition.",
            ) from None


def delete_work_files(directory: StoragePath) -> None:
    list(map_concurrently(lambda file_info: file_info.location.delete_file(), list(directory.walk_files())))


def _collect_shard_results(task: ShardTask, shard: Any) -> Iterator[list[Any]]:
    yield list(task(shard))
