"""Garbage collector tuning: decoded documents have no cycles, and cycle detection can dominate run time."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def raise_gc_threshold(object_count: int = 100_000) -> Iterator[None]:
    """Raise the garbage collection threshold to at least `object_count` within the block."""
    previous_thresholds = gc.get_threshold()
    gc.set_threshold(previous_thresholds[0] and max(previous_thresholds[0], object_count))
    try:
        yield
    finally:
        gc.set_threshold(*previous_thresholds)
