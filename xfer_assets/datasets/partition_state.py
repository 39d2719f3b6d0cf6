"""The state of a stored partition, for `xfer status`, `xfer verify`, `--missing` and the sensors."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, time, timedelta
from enum import StrEnum
from functools import partial
from zoneinfo import ZoneInfo

from croniter import croniter

from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.engine.write_result import WriteResult
from xfer_assets.errors import CorruptPartitionError

# Returns the reason, as a clause such as "the source has 7 documents, and had 5", or None.
type ChangeDetector = Callable[[DailyPartition, WriteResult], str | None]

_SCHEDULE_GRACE_PERIOD = timedelta(minutes=10)  # the maximum expected delay between a schedule tick and its run


class PartitionState(StrEnum):
    OK = "ok"
    MISSING = "missing"
    OPEN = "open"
    STALE = "stale"
    OUTDATED = "outdated"
    CORRUPT = "corrupt"
    EXPIRED = "expired"


@dataclass(frozen=True)
class PartitionStatus:
    state: PartitionState
    reason: str = ""
    write_result: WriteResult | None = None
    requires_build: bool = False

    @property
    def is_deleted(self) -> bool:
        return self.state == PartitionState.EXPIRED and not self.write_result


@dataclass(frozen=True)
class PartitionRules:
    """A pipeline's rules for the partition states of one asset. The callables must be thread-safe.

    Attributes:
        find_setting_change: Names a source setting that differs from the stored one, with both values.
        find_source_change: Describes a change in the external source that a rerun would apply.
        has_input: Whether the external input of a partition exists. If it does not, the partition is not due.
        is_date_partitioned: If False, the source has only its current state, so only today can be built.
        is_derived: The asset is built only from stored partitions, so it can be built for any date that has them.
        is_archive: The partition may be the only copy of its rows, so it is not rebuilt when corrupt.
        schedule: The cron expression after whose tick a partition is due.
        is_due_only_on_schedule: Days without a tick of `schedule` are never due, as for a weekly report.
        first_retained_partition: The oldest partition within `retention_days`. Earlier partitions have expired.
    """

    find_setting_change: ChangeDetector | None = None
    find_source_change: ChangeDetector | None = None
    has_input: Callable[[DailyPartition], bool] | None = None
    is_date_partitioned: bool = True
    is_derived: bool = False
    is_archive: bool = False
    schedule: str | None = None
    is_due_only_on_schedule: bool = False
    first_retained_partition: DailyPartition | None = None

    def is_due(self, partition: DailyPartition) -> bool:
        """Return whether `partition` should exist at the current time."""
        if not (partition.is_closed if self.is_date_partitioned else self.is_derived or _is_today(partition)):
            return False
        if self.schedule:
            run_partition = partition + self.is_date_partitioned
            tick = _get_first_tick(self.schedule, run_partition)
            if tick + _SCHEDULE_GRACE_PERIOD > datetime.now(UTC) or (
                self.is_due_only_on_schedule and tick >= run_partition.end
            ):
                return False
        return not self.has_input or self.has_input(partition)


def _get_first_tick(cron: str, partition: DailyPartition) -> datetime:
    """Return the first tick from the start of `partition`, no earlier than Dagster would run it.

    A skipped or repeated local time has two interpretations, and Dagster can choose the later one.
    """
    local_time = croniter(cron, datetime.combine(partition.date, time()) - timedelta(seconds=1)).get_next(datetime)
    return max(local_time.replace(tzinfo=ZoneInfo(partition.timezone), fold=fold).astimezone(UTC) for fold in (0, 1))


def _is_today(partition: DailyPartition) -> bool:
    return partition == DailyPartition.get_today(partition.timezone)


def get_partition_status(
    partition: DailyPartition,
    get_write_result: Callable[[DailyPartition], WriteResult | None],
    rules: PartitionRules,
    upstream: Sequence[tuple[str, PartitionStatus]] = (),
) -> PartitionStatus:
    """Classify `partition` under `rules`. `upstream` has the label and status of each partition that it is built from.

    `get_write_result` raises `CorruptPartitionError` if the data does not match its manifest.
    """
    if rules.first_retained_partition and partition < rules.first_retained_partition:
        with suppress(CorruptPartitionError):
            if write_result := get_write_result(partition):
                return PartitionStatus(PartitionState.EXPIRED, f"{partition} is still stored", write_result)
        return PartitionStatus(PartitionState.EXPIRED)
    if any(status.is_deleted for _, status in upstream):
        is_buildable = False
    elif rules.is_derived:
        is_buildable = all(status.write_result or status.requires_build for _, status in upstream)
    else:
        is_buildable = rules.is_date_partitioned or _is_today(partition)
    try:
        return _classify_result(partition, get_write_result(partition), rules, upstream, is_buildable)
    except CorruptPartitionError as error:  # also raised by a rule that reads a missing manifest key
        return PartitionStatus(PartitionState.CORRUPT, error.message, None, is_buildable and not rules.is_archive)


def _classify_result(
    partition: DailyPartition,
    write_result: WriteResult | None,
    rules: PartitionRules,
    upstream: Sequence[tuple[str, PartitionStatus]],
    is_buildable: bool,
) -> PartitionStatus:
    if not write_result:
        if any(status.is_deleted for _, status in upstream):
            return PartitionStatus(PartitionState.EXPIRED, "an input has expired")
        return PartitionStatus(PartitionState.MISSING, requires_build=is_buildable)

    create_status = partial(PartitionStatus, write_result=write_result)
    if rules.find_setting_change and (reason := rules.find_setting_change(partition, write_result)):
        return create_status(PartitionState.OUTDATED, reason)
    if write_result.metadata.get("closed") is False and rules.is_date_partitioned:
        return create_status(
            PartitionState.OPEN, "it was read before the day ended", requires_build=partition.is_closed and is_buildable
        )
    for label, status in upstream:
        if reason := _find_upstream_change(write_result, label, status):
            return create_status(PartitionState.STALE, reason, requires_build=is_buildable)
    should_check_source = is_buildable or rules.is_derived
    if (
        should_check_source
        and rules.find_source_change
        and (reason := rules.find_source_change(partition, write_result))
    ):
        return create_status(PartitionState.STALE, reason, requires_build=is_buildable)
    return create_status(PartitionState.OK)


def _find_upstream_change(
    write_result: WriteResult, upstream_label: str, upstream_status: PartitionStatus
) -> str | None:
    if upstream_status.requires_build and upstream_status.state != PartitionState.MISSING:
        return f"{upstream_label} is {upstream_status.state}"
    if not (upstream_result := upstream_status.write_result):
        return None
    if (source_sha256 := write_result.metadata.get("made_from")) and upstream_result.sha256:
        has_upstream_changed = source_sha256 != upstream_result.sha256
    else:
        has_upstream_changed = upstream_result.finished_at > write_result.started_at
    return f"{upstream_label} has been rebuilt" if has_upstream_changed else None
