"""Validation before a report replaces a stored partition, and detection of changes since it was built."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from xfer_assets.datasets.partition_state import PartitionRules
from xfer_assets.datasets.replacement import (
    SOURCE_COUNT_KEY,
    SOURCE_SETTINGS_KEY,
    describe_changed_settings,
    validate_replacement,
)
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.engine.write_result import WriteResult
from xfer_assets.errors import CorruptPartitionError, format_count
from xfer_assets.formats.csv import CsvFormat
from xfer_assets.pipelines.mongo_report.plan import CSV_SETTINGS_KEY, get_csv_settings

_MAX_LOOKBACK_DAYS = 366


@dataclass(frozen=True)
class CollectionValidator:
    """The `validate_before_commit` callback for the collection of `partition`."""

    partition: DailyPartition
    first_partition: DailyPartition
    settings: dict[str, Any]
    is_date_partitioned: bool
    allow_shrink: bool
    get_collection_result: Callable[[DailyPartition], WriteResult | None]
    get_csv_result: Callable[[DailyPartition], WriteResult | None]

    def __call__(self, write_result: WriteResult, previous_result: WriteResult | None) -> None:
        write_result.metadata[SOURCE_SETTINGS_KEY] = self.settings
        if not previous_result:  # the CSV may be the only copy
            with suppress(CorruptPartitionError):
                previous_result = self.get_csv_result(self.partition)
        is_closed = self.is_date_partitioned and self.partition.is_closed
        validate_replacement(write_result, previous_result, self.allow_shrink, is_date_partitioned=is_closed)
        if not write_result.row_count:
            stored_columns = previous_result and previous_result.metadata.get("columns")
            write_result.metadata["columns"] = stored_columns or self._find_previous_columns()

    def _find_previous_columns(self) -> Sequence[str]:
        """Return the columns of the nearest earlier partition, which has inherited them if it is empty."""
        first_partition = max(self.first_partition, self.partition - _MAX_LOOKBACK_DAYS)
        for partition in reversed(first_partition.get_range(self.partition - 1)):
            with suppress(CorruptPartitionError):
                if write_result := self.get_collection_result(partition):
                    return write_result.metadata["columns"] or []
        return []


def find_source_growth(
    count_documents: Callable[[DailyPartition], int], partition: DailyPartition, write_result: WriteResult
) -> str | None:
    """Describe an increase of the source count of `partition` since `write_result`, or return None.

    A decrease is ignored, because the rerun would fail.
    """
    stored_count = write_result.metadata.get(SOURCE_COUNT_KEY)
    if stored_count is None or (source_count := count_documents(partition)) <= stored_count:
        return None
    return f"the source has {format_count(source_count, 'document')}, and had {stored_count:,}"


def find_csv_setting_change(file_format: CsvFormat, partition: DailyPartition, write_result: WriteResult) -> str | None:
    return describe_changed_settings(write_result.metadata.get(CSV_SETTINGS_KEY, {}), get_csv_settings(file_format))


def build_mail_rules(rules: PartitionRules) -> PartitionRules:
    """Restrict `rules` to their latest due partition, since backfilled partitions are not mailed."""

    @cache
    def find_latest_due_partition(timezone: str) -> DailyPartition | None:
        today = DailyPartition.get_today(timezone)
        return next(filter(rules.is_due, (today - day_offset for day_offset in range(_MAX_LOOKBACK_DAYS + 2))), None)

    return replace(rules, has_input=lambda partition: partition == find_latest_due_partition(partition.timezone))
