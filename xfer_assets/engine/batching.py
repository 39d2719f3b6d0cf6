"""Batching of items by size, for shards, blocks and requests."""

from collections.abc import Callable, Iterable, Iterator


def batch_by_size[T](items: Iterable[T], min_size: int, get_size: Callable[[T], int]) -> Iterator[list[T]]:
    """Yield consecutive batches of `items`. A batch ends when the sum of `get_size(item)` reaches `min_size`."""
    batch: list[T] = []
    batch_size = 0
    for item in items:
        batch.append(item)
        if (batch_size := batch_size + get_size(item)) >= min_size:
            yield batch
            batch, batch_size = [], 0
    if batch:
        yield batch
