"""Row counts, size, checksum and timestamps of one written partition."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Self

from xfer_assets.engine.shards import Statistics

UNWRITTEN_ROW_COUNTERS = ("rejected", "superseded", "filtered")
RETAINED_COUNTER = "retained"  # written rows that were read from the replaced partition, not from the source


def get_utc_timestamp() -> str:
    """Return the current UTC time as a sortable ISO 8601 string."""
    return datetime.now(UTC).isoformat(timespec="microseconds")


@dataclass
class WriteResult:
    """The outcome of writing one partition.

    `expected_row_count` is the source's count, if any. `counters` has the unwritten rows
    (`UNWRITTEN_ROW_COUNTERS`) and any other shard counters. `metadata` is JSON-serializable.
    """

    partition_key: str
    location: str
    row_count: int = 0
    size_bytes: int = 0
    sha256: str | None = None
    expected_row_count: int | None = None
    counters: dict[str, int] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)
    started_at: str = field(default_factory=get_utc_timestamp)
    finished_at: str = ""
    statistics: Statistics | None = None
    display_metadata: dict[str, Any] = field(default_factory=dict, compare=False)  # for the UI; never stored
    format_settings: dict[str, Any] = field(default_factory=dict, compare=False)  # set when a manifest is read

    def to_dict(self) -> dict[str, Any]:
        """Serialize to the stored keys of format version 1, which must not be renamed."""
        return {
            "day": self.partition_key,
            "location": self.location,
            "rows": self.row_count,
            "bytes": self.size_bytes,
            "sha256": self.sha256,
            "expected": self.expected_row_count,
            "counts": self.counters,
            "notes": self.metadata,
            "started_at": self.started_at,
            "finished_at": self.finished_at,
        }

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Self:
        """The inverse of `to_dict`. Requires "day" and "location", and ignores unknown keys."""
        return cls(
            partition_key=fields["day"],
            location=fields["location"],
            row_count=fields.get("rows", 0),
            size_bytes=fields.get("bytes", 0),
            sha256=fields.get("sha256"),
            expected_row_count=fields.get("expected"),
            counters=fields.get("counts", {}),
            metadata=fields.get("notes", {}),
            started_at=fields.get("started_at", get_utc_timestamp()),
            finished_at=fields.get("finished_at", ""),
        )

    def add_batch(
        self, row_count: int, size_bytes: int, counters: dict[str, int], statistics: Statistics | None = None
    ) -> None:
        self.row_count += row_count
        self.size_bytes += size_bytes
        for counter_name, increment in counters.items():
            self.counters[counter_name] = self.counters.get(counter_name, 0) + increment
        if self.statistics and statistics:
            self.statistics.merge(statistics)
        self.statistics = self.statistics or statistics

    def get_statistics[S: Statistics](self, statistics_type: type[S]) -> S:
        """Return the merged statistics of all batches, or empty ones if no batch had any."""
        return self.statistics if isinstance(self.statistics, statistics_type) else statistics_type()

    @property
    def read_count(self) -> int:
        unwritten_count = sum(self.counters.get(counter_name, 0) for counter_name in UNWRITTEN_ROW_COUNTERS)
        return self.row_count + unwritten_count - self.counters.get(RETAINED_COUNTER, 0)

    @property
    def row_counts_match(self) -> bool:
        return self.expected_row_count in (None, self.read_count)

    @property
    def duration_seconds(self) -> float:
        start_time, end_time = map(datetime.fromisoformat, (self.started_at, self.finished_at))
        return (end_time - start_time).total_seconds()
