"""A partition: one calendar day in a time zone."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime, time, timedelta
from itertools import groupby
from typing import Any
from zoneinfo import ZoneInfo

from xfer_assets.engine.date_template import render_date_template


@dataclass(frozen=True, order=True)
class DailyPartition:
    """The instants from `start` up to, and not including, `end`: 23 to 25 hours."""

    date: date
    timezone: str = "UTC"

    @classmethod
    def from_key(cls, key: str, timezone: str = "UTC") -> DailyPartition:
        return cls(date.fromisoformat(key), timezone)

    @classmethod
    def from_datetime(cls, instant: datetime, timezone: str = "UTC") -> DailyPartition:
        return cls(instant.astimezone(ZoneInfo(timezone)).date(), timezone)

    @classmethod
    def get_today(cls, timezone: str = "UTC") -> DailyPartition:
        return cls.from_datetime(datetime.now(UTC), timezone)

    @property
    def key(self) -> str:
        """The partition key, as in 2026-12-01."""
        return self.date.isoformat()

    @property
    def start(self) -> datetime:
        return datetime.combine(self.date, time(), ZoneInfo(self.timezone)).astimezone(UTC)

    @property
    def end(self) -> datetime:
        return (self + 1).start

    @property
    def is_closed(self) -> bool:
        return self.end <= datetime.now(UTC)

    def get_range(self, last_partition: DailyPartition) -> list[DailyPartition]:
        """Return the partitions from this one to `last_partition`, inclusive."""
        return [self + offset_days for offset_days in range((last_partition.date - self.date).days + 1)]

    def render_template(self, template: Any) -> Any:
        return render_date_template(template, self.date)

    def __add__(self, day_count: int) -> DailyPartition:
        return replace(self, date=self.date + timedelta(day_count))

    def __sub__(self, day_count: int) -> DailyPartition:
        return self + -day_count

    def __str__(self) -> str:
        return self.key


def group_consecutive_partitions(partitions: Iterable[DailyPartition]) -> list[list[DailyPartition]]:
    """Sort `partitions`, and group them into ranges of consecutive dates."""
    groups = groupby(
        enumerate(sorted(partitions)),
        key=lambda indexed_partition: indexed_partition[1].date.toordinal() - indexed_partition[0],
    )
    return [[partition for _, partition in group] for _, group in groups]


def format_date_ranges(partitions: Iterable[DailyPartition]) -> str:
    """Format `partitions` as in "2026-12-01 to 2026-12-03, 2026-12-07"."""
    ranges = group_consecutive_partitions(partitions)
    return ", ".join(f"{group[0]} to {group[-1]}" if len(group) > 1 else group[0].key for group in ranges)
