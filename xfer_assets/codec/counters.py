"""Counters that value converters increment, and that the caller of a batch conversion collects."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

TRUNCATED_TIMESTAMPS_COUNTER = "timestamps_cut_to_milliseconds"

_active_counters: ContextVar[Counter[str] | None] = ContextVar("active_counters", default=None)


def increment_counter(counter_name: str, increment: int = 1) -> None:
    """Add `increment` to `counter_name` in the innermost `collect_counters` block, if there is one."""
    if increment and (counters := _active_counters.get()) is not None:
        counters[counter_name] += increment


@contextmanager
def collect_counters() -> Iterator[Counter[str]]:
    with _active_counters.set(counters := Counter[str]()):
        yield counters
