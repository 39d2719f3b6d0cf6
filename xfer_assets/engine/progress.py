"""Progress tracking and rate limiting, shared by all workers of a partition."""

import os
import threading
import time
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass

_THROTTLED_BATCHES_PER_SECOND = 20  # small batches keep rate-limited throughput uniform
_MAX_BURST_SECONDS = 0.25  # maximum idle time credited to a rate-limited burst


@dataclass(frozen=True)
class ExecutionLimits:
    """Worker count and rate limits. The rates apply to all workers combined."""

    worker_count: int | None = None
    megabytes_per_second: float | None = None
    records_per_second: float | None = None

    @property
    def process_count(self) -> int:
        return self.worker_count or count_available_cpus()

    @property
    def is_throttled(self) -> bool:
        return bool(self.megabytes_per_second or self.records_per_second)

    def compute_min_duration_seconds(self, row_count: float, size_bytes: float) -> float:
        """Return the minimum duration that the rate limits allow for `row_count` and `size_bytes`."""
        return max(
            row_count / self.records_per_second if self.records_per_second else 0,
            size_bytes / 1e6 / self.megabytes_per_second if self.megabytes_per_second else 0,
        )

    def compute_batch_row_count(self, max_row_count: int, row_bytes: float) -> int:
        """Return `max_row_count`, or fewer if a rate limit requires smaller batches."""
        if not self.is_throttled:
            return max_row_count
        row_duration_seconds = self.compute_min_duration_seconds(1, max(row_bytes, 1))
        return max(1, min(max_row_count, int(1 / _THROTTLED_BATCHES_PER_SECOND / row_duration_seconds)))


def count_available_cpus() -> int:
    """Return the CPU count available to this process, respecting the cgroup quota."""
    cpu_count = os.process_cpu_count() or 1
    try:
        with open("/sys/fs/cgroup/cpu.max") as quota_file:
            quota, period = map(int, quota_file.read().split())
    except OSError, ValueError:  # the file does not exist, or the quota is "max"
        return cpu_count
    return max(1, min(cpu_count, round(quota / period)))


class ProgressTracker:
    """Counts processed rows and enforces the rate limits. Thread-safe."""

    def __init__(self, limits: ExecutionLimits, on_progress: Callable[[ProgressTracker], None] | None = None) -> None:
        self.limits = limits
        self.row_count = 0
        self._on_progress = on_progress
        self._lock = threading.Lock()
        self._next_allowed_time: float | None = None

    def add_batch(self, row_count: int, size_bytes: int) -> float:
        """Count a batch, and return the delay in seconds before transferring it."""
        with self._lock:
            self.row_count += row_count
            if not self.limits.is_throttled:
                return 0
            now = time.monotonic()
            self._next_allowed_time = max(self._next_allowed_time or now, now - _MAX_BURST_SECONDS)
            self._next_allowed_time += self.limits.compute_min_duration_seconds(row_count, size_bytes)
            return max(0, self._next_allowed_time - now)

    def report_progress(self) -> None:
        if self._on_progress:
            self._on_progress(self)


batch_callback: ContextVar[Callable[[int, int], float]] = ContextVar(
    "batch_callback", default=lambda row_count, size_bytes: 0
)


def record_batch(row_count: int, size_bytes: int) -> None:
    """Count a batch and sleep for the rate limit. Shard code calls this once per batch, in any process."""
    if delay_seconds := batch_callback.get()(row_count, size_bytes):
        time.sleep(delay_seconds)
