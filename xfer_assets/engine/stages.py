"""A partition's job as stages of shards, which run identically on one host or several."""

from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

from xfer_assets.engine.pool import run_shards
from xfer_assets.engine.progress import ExecutionLimits, ProgressTracker
from xfer_assets.engine.write_result import WriteResult

type ShardTask = Callable[[Any], Iterable[Any]]


@dataclass
class Stage:
    """The shards of a stage. With `is_serial`, they run one at a time and in order."""

    shards: Iterable[Any]
    size_bytes: int
    is_throttled: bool = False
    is_serial: bool = False

    def get_task_limits(self, limits: ExecutionLimits, task_count: int = 1) -> ExecutionLimits:
        """Return `limits` for one of `task_count` equal tasks of this stage."""
        worker_count = 1 if self.is_serial else limits.worker_count
        if not self.is_throttled:
            return ExecutionLimits(worker_count)
        rates = (limits.megabytes_per_second, limits.records_per_second)
        return ExecutionLimits(worker_count, *(rate and rate / task_count for rate in rates))


class MultiStageJob(Protocol):
    """A job whose stages may run on different hosts, each of which creates it and restores its state.

    Each of `stage_names` is a method that receives the previous stage's results in shard order
    (the first receives the source) and returns a `Stage`. `finalize` receives the last stage's results.
    """

    stage_names: ClassVar[tuple[str, ...]]

    def create_task(self, stage_name: str, is_resumed: bool = False) -> ShardTask:
        """Return the task of a planned stage. With `is_resumed`, a failed host may have processed some shards."""

    def export_state(self) -> dict[str, Any]:
        """Return the state that the planned stages have computed. It must be serializable and contain no secret."""

    def restore_state(self, state: dict[str, Any]) -> None: ...

    def finalize(self, results: Iterable[Any]) -> WriteResult: ...


def run_stages(
    job: MultiStageJob, source: Any, tracker: ProgressTracker, check_lease: Callable[[], None]
) -> WriteResult:
    """Run all stages of `job` locally. `check_lease` is called periodically, and raises to abort."""

    def report_progress(stage_tracker: ProgressTracker) -> None:
        check_lease()
        if stage_tracker.row_count:  # each stage counts its rows from zero
            tracker.row_count = stage_tracker.row_count
            tracker.report_progress()

    stage_results = source
    for stage_name in job.stage_names:
        check_lease()
        stage: Stage = getattr(job, stage_name)(stage_results)
        stage_tracker = ProgressTracker(stage.get_task_limits(tracker.limits), report_progress)
        with closing(
            run_shards(job.create_task(stage_name), stage.shards, stage_tracker, stage.size_bytes)
        ) as result_iterator:
            stage_results = list(result_iterator)
    check_lease()
    return job.finalize(stage_results)
