"""Concurrent I/O for small partitions and files, whose duration is dominated by request latency."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from typing import Self

SMALL_OBJECT_BYTES = 1 << 20
_MAX_CONCURRENT_PARTITIONS = 4
_MAX_CONCURRENT_CALLS = 16


def map_concurrently[T, R](function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Yield `function(item)` for `items` in order, prefetching results in threads that share the caller's context."""
    executor, context = ThreadPoolExecutor(_MAX_CONCURRENT_CALLS), copy_context()
    try:
        yield from executor.map(
            lambda item: context.copy().run(function, item), items, buffersize=_MAX_CONCURRENT_CALLS
        )
    finally:
        executor.shutdown(wait=False, cancel_futures=True)


class ConcurrentPartitionWriter[R]:
    """Runs small writes concurrently, and passes each result to `on_result` in order, in the caller's thread."""

    def __init__(self, on_result: Callable[[R], None]) -> None:
        self._on_result = on_result
        self._executor = ThreadPoolExecutor(_MAX_CONCURRENT_PARTITIONS)
        self._pending_writes: deque[Future[R]] = deque()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: type[BaseException] | None, *_: object) -> None:
        try:
            if not exception_type or issubclass(exception_type, Exception):  # an interrupt skips pending writes
                self._wait_for_writes(0)
        finally:
            self._executor.shutdown(wait=False)

    def submit_write(self, write_partition: Callable[[], R], is_concurrent: bool) -> None:
        self._wait_for_writes(_MAX_CONCURRENT_PARTITIONS - 1 if is_concurrent else 0)
        if is_concurrent:
            self._pending_writes.append(self._executor.submit(write_partition))
        else:
            self._on_result(write_partition())

    def _wait_for_writes(self, max_pending_count: int) -> None:
        while len(self._pending_writes) > max_pending_count:
            self._on_result(self._pending_writes.popleft().result())
