"""The units of a stream: picklable shards that yield batches of rows."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Protocol, Self


class Statistics(Protocol):
    """Typed observations of a shard, such as field names or sample rows. They are never stored."""

    def merge(self, other: Self) -> None:
        """Add the observations of `other`, whose rows are later in the partition."""


@dataclass(frozen=True)
class Batch:
    """`row_count` concatenated BSON documents, or their encoded form.

    The writer sums `counters` and merges `statistics` into the partition's `WriteResult`.
    """

    data: bytes
    row_count: int
    counters: dict[str, int] = field(default_factory=dict)
    statistics: Statistics | None = None

    @classmethod
    def from_rows(
        cls, rows: list[bytes], counters: dict[str, int] | None = None, statistics: Statistics | None = None
    ) -> Self:
        return cls(b"".join(rows), len(rows), counters or {}, statistics)


class Shard(Protocol):
    """A subset of a partition. It is picklable, contains no secret, and can be reread from its start."""

    def iter_batches(self) -> Iterator[Batch]: ...
