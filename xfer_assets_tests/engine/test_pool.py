import os
import signal
import subprocess
import sys
import time
from functools import partial

import psutil
import pytest

from xfer_assets.engine.pool import MIN_POOL_BYTES, run_shards
from xfer_assets.engine.progress import ExecutionLimits, ProgressTracker, record_batch
from xfer_assets.errors import TransientError, XferError
from xfer_assets_tests.support.docs import REPOSITORY_ROOT
from xfer_assets_tests.support.polling import wait_until


def run_task(task, shards, size_bytes=MIN_POOL_BYTES, tracker=None):
    return run_shards(task, shards, tracker or ProgressTracker(ExecutionLimits(worker_count=2)), size_bytes)


def delay_first_shard(shard_index):
    time.sleep(0.2 if shard_index == 0 else 0)
    return [bytes([shard_index]) * (shard_index * 7919 % 5000), os.getpid()]


def fail_first_attempt(directory, shard_index):
    yield shard_index
    if not (marker_path := directory / str(shard_index)).exists():
        marker_path.touch()
        yield "from the failed attempt"
        raise TransientError("Transient failure")


def perform_action(action):
    if action == "sleep":
        time.sleep(60)
    if action == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if action == "raise":
        raise XferError("Shard failed", "Rerun the partition.")
    yield "dagster" in sys.modules


def record_rows(row_count):
    for _ in range(row_count // 10):
        record_batch(10, 0)
    return []


def test_results_from_two_workers_are_in_shard_order():
    results = list(run_task(delay_first_shard, range(40)))
    assert results[::2] == [bytes([index]) * (index * 7919 % 5000) for index in range(40)]
    assert len(set(results[1::2]) - {os.getpid()}) == 2


def test_small_job_runs_inline():
    assert set(list(run_task(delay_first_shard, [1, 2], size_bytes=1))[1::2]) == {os.getpid()}


@pytest.mark.parametrize("size_bytes", [1, MIN_POOL_BYTES])
def test_retried_shard_yields_only_last_attempt(tmp_path, size_bytes):
    assert list(run_task(partial(fail_first_attempt, tmp_path), range(4), size_bytes)) == [0, 1, 2, 3]


def test_workers_do_not_import_dagster():
    assert list(run_task(perform_action, ["report", "report"])) == [False, False]


@pytest.mark.parametrize(
    ("action", "message"), [("raise", "Shard failed. Rerun the partition."), ("kill", "exit code -9")]
)
def test_shard_failure_cancels_other_shards(action, message):
    with pytest.raises(XferError, match=message):
        list(run_task(perform_action, ["sleep", action]))
    assert list(run_task(perform_action, ["report", "report"])) == [False, False]


@pytest.mark.parametrize("size_bytes", [1, MIN_POOL_BYTES])
def test_rate_limit_is_shared_by_all_workers(size_bytes):
    tracker, start_time = ProgressTracker(ExecutionLimits(2, records_per_second=1000)), time.monotonic()
    list(run_task(record_rows, [150] * 4, size_bytes, tracker))
    assert tracker.row_count == 600
    assert time.monotonic() - start_time >= 0.6


def test_workers_exit_when_parent_is_killed():
    script = f"from {__name__} import *; list(run_task(perform_action, ['sleep', 'sleep']))"
    parent = psutil.Process(subprocess.Popen([sys.executable, "-c", script], cwd=REPOSITORY_ROOT).pid)
    wait_until(lambda: len(parent.children()) == 2)
    workers = parent.children()
    parent.kill()
    _, running_workers = psutil.wait_procs(workers, timeout=20)
    assert [worker for worker in running_workers if worker.status() != psutil.STATUS_ZOMBIE] == []
