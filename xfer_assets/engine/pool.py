"""Runs shards inline or in worker processes, and yields their results in order.

The workers are started with `subprocess`. Unlike those of `multiprocessing`, they never import the
caller's main module (which imports Dagster), and a daemonic process can start them.
"""

import os
import pickle
import socket
import subprocess
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sized
from concurrent.futures import Future, ThreadPoolExecutor, wait
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
from typing import IO, Any

from xfer_assets.engine import spool
from xfer_assets.engine.progress import ProgressTracker, batch_callback, count_available_cpus
from xfer_assets.errors import XferError, get_env_overrides

MIN_POOL_BYTES = 8 << 20  # below this input size, worker startup time exceeds the parallel speedup
_MIN_WARM_POOL_BYTES = 2 << 20  # the threshold when idle workers exist
_MAX_PENDING_SHARDS_PER_WORKER = 3  # bounds the results that are buffered on disk
_REPORT_INTERVAL_SECONDS = 0.2
# By default glibc maps each batch-sized buffer separately, and the page faults are a sixth of the run time.
# These settings retain such buffers, and use huge pages for larger ones.
_MALLOC_TUNING_ENV = {
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
    "MALLOC_MMAP_THRESHOLD_": str(12 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(16 << 20),
}


def run_shards[S, R](
    task: Callable[[S], Iterable[R]], shards: Iterable[S], tracker: ProgressTracker, size_bytes: int
) -> Generator[R]:
    """Yield the results of `task` for each shard, in shard order, in constant memory.

    A `TransientError` restarts the shard, and only the last attempt is yielded, so `task` must be idempotent.
    `task`, `shards` and results must be picklable. `size_bytes` estimates the total input size.
    Closing the iterator kills the busy workers.
    """
    is_single_shard = isinstance(shards, Sized) and len(shards) < 2
    is_small_input = size_bytes < MIN_POOL_BYTES and not (_idle_workers and size_bytes >= _MIN_WARM_POOL_BYTES)
    if is_single_shard or is_small_input or tracker.limits.process_count == 1:
        return _run_shards_inline(task, shards, tracker)
    return _WorkerPool(task, tracker).run(shards)


def _run_shards_inline[S, R](
    task: Callable[[S], Iterable[R]], shards: Iterable[S], tracker: ProgressTracker
) -> Generator[R]:
    def count_batch(row_count: int, size_bytes: int) -> float:
        delay_seconds = tracker.add_batch(row_count, size_bytes)
        tracker.report_progress()
        return delay_seconds

    for shard in shards:
        with tempfile.SpooledTemporaryFile(MIN_POOL_BYTES) as spool_file:
            with batch_callback.set(count_batch):
                spool.write_results(spool_file, task, shard)
            yield from spool.read_results(spool_file)


def _get_worker_environment() -> tuple[dict[str, str], str]:
    return {**os.environ, **get_env_overrides(), "PYTHONPATH": os.pathsep.join(sys.path)}, os.getcwd()


class _Worker:
    """The parent's handle to one worker process."""

    def __init__(self, *modules: str) -> None:
        self.environment = _get_worker_environment()
        parent_socket, child_socket = socket.socketpair()
        command = [sys.executable, "-P", "-m", "xfer_assets.engine.worker"]
        with child_socket:
            self._process = subprocess.Popen(
                [*command, str(child_socket.fileno()), *modules],
                stdin=subprocess.PIPE,
                pass_fds=[child_socket.fileno()],
                process_group=0,  # Ctrl-C would print a traceback in a worker that is still starting
                env=_MALLOC_TUNING_ENV | self.environment[0],
            )
        self._connection = Connection(parent_socket.detach())

    @property
    def is_reusable(self) -> bool:
        return self._process.poll() is None and self.environment == _get_worker_environment()

    def run_task(self, spool_file: IO[bytes], tracker: ProgressTracker) -> None:
        """Run the request in `spool_file`, which the worker overwrites with the results."""
        try:
            send_handle(self._connection, spool_file.fileno(), self._process.pid)
            while isinstance(message := self._connection.recv(), tuple):
                delay_seconds = tracker.add_batch(*message)
                if tracker.limits.is_throttled:
                    self._connection.send(delay_seconds)
        except EOFError, OSError, RuntimeError:  # `send_handle` raises RuntimeError if it is not acknowledged
            self.kill_process()
            raise XferError(
                f"A worker process ended unexpectedly (exit code {self._process.returncode})",
                "Check whether the host ran out of memory, and rerun the partition.",
            ) from None
        if message is not None:
            raise message

    def kill_process(self) -> None:
        self._process.kill()
        self._process.wait()
        if self._process.stdin:
            self._process.stdin.close()


_idle_workers: deque[_Worker] = deque()  # reused by the next asset or partition of this process


def prestart_workers(*modules: str) -> None:
    """Start up to 4 workers, which import `modules` while the caller runs single-threaded code."""
    if (cpu_count := count_available_cpus()) > 1:
        _idle_workers.extend(_Worker(*modules) for _ in range(min(cpu_count, 4) - len(_idle_workers)))


def _acquire_worker() -> _Worker:
    while True:
        try:
            worker = _idle_workers.pop()
        except IndexError:
            return _Worker()
        if worker.is_reusable:
            return worker
        worker.kill_process()


class _WorkerPool:
    """Runs one thread per worker, which sends it shards and forwards its progress to the tracker."""

    def __init__(self, task: Callable[[Any], Iterable[Any]], tracker: ProgressTracker) -> None:
        self._task, self._tracker = task, tracker
        self._workers: dict[int, _Worker] = {}
        self._lock = threading.Lock()
        self._is_stopped = False
        self._spool_pool = spool.SpoolFilePool()

    def run(self, shards: Iterable[Any]) -> Generator[Any]:
        process_count = self._tracker.limits.process_count
        executor = ThreadPoolExecutor(process_count)
        pending_futures: deque[Future[IO[bytes]]] = deque()
        try:
            for shard in shards:
                pending_futures.append(executor.submit(self._run_request, self._write_request(shard)))
                if len(pending_futures) >= process_count * _MAX_PENDING_SHARDS_PER_WORKER:
                    yield from self._iter_next_results(pending_futures)
            while pending_futures:
                yield from self._iter_next_results(pending_futures)
        except BaseException:
            with self._lock:
                self._is_stopped = True
                for worker in self._workers.values():
                    worker.kill_process()
            raise
        finally:
            executor.shutdown(cancel_futures=True)
            self._spool_pool.close()
        _idle_workers.extend(self._workers.values())

    def _iter_next_results(self, pending_futures: deque[Future[IO[bytes]]]) -> Iterator[Any]:
        while not wait([pending_futures[0]], _REPORT_INTERVAL_SECONDS).done:
            self._tracker.report_progress()
            for future in pending_futures:
                if future.done():
                    future.result()  # raise a later shard's error immediately
        self._tracker.report_progress()
        spool_file = pending_futures.popleft().result()
        # A separate reader, whose buffer has no stale data from the file's earlier use.
        with open(spool_file.fileno(), "rb", closefd=False) as reader:
            yield from spool.read_results(reader)
        self._spool_pool.release_file(spool_file)

    def _write_request(self, shard: Any) -> IO[bytes]:
        """Pickle the request for `shard` to a file: it may contain megabytes, and a file is faster than a socket."""
        spool_file = self._spool_pool.acquire_file()
        pickle.dump((self._task, shard, self._tracker.limits.is_throttled), spool_file, pickle.HIGHEST_PROTOCOL)
        spool_file.flush()
        return spool_file

    def _run_request(self, spool_file: IO[bytes]) -> IO[bytes]:
        thread_id = threading.get_ident()
        with self._lock:
            if self._is_stopped:
                raise InterruptedError
            if thread_id not in self._workers:
                self._workers[thread_id] = _acquire_worker()
        self._workers[thread_id].run_task(spool_file, self._tracker)
        return spool_file
