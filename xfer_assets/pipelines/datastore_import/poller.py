"""Detects the partitions that have a new complete backup. State persists between ticks in the sensor cursor."""

import base64
import time
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import date
from typing import Any, Self

import orjson

from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.errors import XferError, format_count
from xfer_assets.pipelines.datastore_import.backups import Backup, compute_digest
from xfer_assets.pipelines.datastore_import.catalog import BackupCatalog
from xfer_assets.pipelines.datastore_import.entities import KindFilter
from xfer_assets.pipelines.datastore_import.plan import (
    describe_undated_backup,
    has_matching_kind,
    select_usable_backups,
)

# A tick inspects new, recent and pending partitions first, then rescans the others round-robin.
PRIORITY_SCAN_SECONDS, RESCAN_SECONDS = 20.0, 2.0
_RECENT_PARTITION_COUNT = 3
_PENDING_WINDOW_SECONDS = 86_400
_CURSOR_VERSION = 1


@dataclass(frozen=True)
class ImportRequest:
    """A partition to import. `run_key` is unique per set of backup versions and import count."""

    partition_date: date
    run_key: str
    is_backfill: bool
    backups: list[Backup]


@dataclass
class _PartitionState:
    """The cursor state of one partition."""

    is_backfill: bool = False  # the backup existed before the first tick, or before start_date
    candidates_hash: str = ""
    imported_versions: list[str] = field(default_factory=list)  # the `Backup.version` of each imported backup
    import_count: int = 0
    newest_file_timestamp: float = 0  # the latest modification time of an imported file
    pending_state_hash: str = ""  # hash of the file versions that are not ready for import
    pending_since_timestamp: int = 0

    def to_list(self) -> list[Any]:
        """Serialize for the cursor. The order of the values is part of the cursor format: only append."""
        return [
            self.is_backfill,
            self.candidates_hash,
            self.imported_versions,
            self.import_count,
            self.newest_file_timestamp,
            self.pending_state_hash,
            self.pending_since_timestamp,
        ]

    @classmethod
    def from_list(cls, values: list[Any]) -> Self:
        """Deserialize `values`, a result of `to_list`. Additional trailing values are ignored."""
        return cls(
            is_backfill=values[0],
            candidates_hash=values[1],
            imported_versions=values[2],
            import_count=values[3],
            newest_file_timestamp=values[4],
            pending_state_hash=values[5],
            pending_since_timestamp=values[6],
        )


class BackupPoller:
    """Evaluates one sensor tick. The results are `import_requests`, `messages` and `cursor`."""

    def __init__(
        self, catalog: BackupCatalog, kind_patterns: Sequence[str], settle_seconds: float, cursor: str | None
    ) -> None:
        self._catalog, self._kind_filter, self._settle_seconds = catalog, KindFilter((*kind_patterns,)), settle_seconds
        self._is_first_tick = not cursor
        cursor_state = _decode_cursor(cursor) if cursor else {}
        serialized_states = cursor_state.get("days", {})
        self._partition_states = {
            date.fromisoformat(partition_key): _PartitionState.from_list(serialized_state)
            for partition_key, serialized_state in serialized_states.items()
        }
        self._last_rescanned_key: str = cursor_state.get("swept", "")
        if cursor_state.get("timezone", catalog.timezone) == catalog.timezone:  # the cached dates depend on it
            catalog.start_dates_by_hash = cursor_state.get("start_days", {})
        self.import_requests: list[ImportRequest] = []
        self.messages: list[str] = []

    @property
    def cursor(self) -> str:
        cursor_state = {
            "version": _CURSOR_VERSION,
            "days": {
                str(partition_date): partition_state.to_list()
                for partition_date, partition_state in sorted(self._partition_states.items())
            },
            "start_days": self._catalog.start_dates_by_hash,
            "swept": self._last_rescanned_key,
        }
        if self._catalog.start_dates_by_hash:
            cursor_state["timezone"] = self._catalog.timezone
        return base64.b85encode(zlib.compress(orjson.dumps(cursor_state))).decode()

    def poll_backups(self, first_partition: DailyPartition) -> None:
        today = DailyPartition.get_today(first_partition.timezone).date
        backup_dates = sorted(filter(None, self._catalog.candidates_by_date))
        in_range_dates = [
            partition_date for partition_date in backup_dates if first_partition.date <= partition_date <= today
        ]
        self._report_out_of_range_dates(
            "before start_date",
            [partition_date for partition_date in backup_dates if partition_date < first_partition.date],
        )
        self._report_out_of_range_dates(
            "in the future", [partition_date for partition_date in backup_dates if partition_date > today]
        )
        self.messages += map(describe_undated_backup, self._catalog.sample_undated_backups())
        for partition_date in backup_dates:
            is_backfill = partition_date < first_partition.date or (self._is_first_tick and partition_date <= today)
            self._partition_states.setdefault(partition_date, _PartitionState(is_backfill))
        priority_dates = {
            partition_date
            for partition_date in in_range_dates[:-_RECENT_PARTITION_COUNT]
            if self._is_high_priority(partition_date)
        }
        for partition_date in _iter_dates_until_deadline(
            PRIORITY_SCAN_SECONDS, [*in_range_dates[-_RECENT_PARTITION_COUNT:], *sorted(priority_dates)]
        ):
            self._inspect_partition(partition_date)
        rescan_dates = [
            partition_date
            for partition_date in in_range_dates[:-_RECENT_PARTITION_COUNT]
            if partition_date not in priority_dates
        ]
        for partition_date in _iter_dates_until_deadline(
            RESCAN_SECONDS,
            sorted(rescan_dates, key=lambda partition_date: str(partition_date) <= self._last_rescanned_key),
        ):
            self._inspect_partition(partition_date)
            self._last_rescanned_key = str(partition_date)
        self.import_requests.sort(key=lambda request: request.partition_date)

    def _report_out_of_range_dates(self, reason: str, dates: list[date]) -> None:
        if dates:
            suffix = f" and {format_count(len(dates) - 3, 'earlier day')}" if len(dates) > 3 else ""
            self.messages.append(f"Not imported, {reason}: {', '.join(map(str, dates[-3:]))}{suffix}.")

    def _hash_candidates(self, partition_date: date) -> str:
        return compute_digest(
            [candidate.version_hash for candidate in self._catalog.candidates_by_date[partition_date]]
        )[:4]

    def _is_high_priority(self, partition_date: date) -> bool:
        partition_state = self._partition_states[partition_date]
        return (
            partition_state.candidates_hash != self._hash_candidates(partition_date)
            or time.time() - partition_state.pending_since_timestamp < _PENDING_WINDOW_SECONDS
        )

    def _inspect_partition(self, partition_date: date) -> None:
        partition_state = self._partition_states[partition_date]
        try:
            backups = self._catalog.list_backups(partition_date)
        except XferError as error:  # an error in one partition must not block the others
            self.messages.append(f"{partition_date}: {error}")
            return
        partition_state.candidates_hash = self._hash_candidates(partition_date)
        full_backups = [
            backup
            for backup in select_usable_backups(backups)
            if not backup.is_partial and self._has_matching_kind(backup)
        ]
        new_backups = [backup for backup in full_backups if backup.version not in partition_state.imported_versions]
        incomplete_backups = [backup for backup in backups if backup.incomplete_reason or backup.is_partial]
        state_hash = compute_digest([backup.version for backup in backups])
        is_state_unchanged = state_hash == partition_state.pending_state_hash
        if not is_state_unchanged:
            partition_state.pending_state_hash, partition_state.pending_since_timestamp = state_hash, int(time.time())
        for backup in incomplete_backups[:1]:
            reason = backup.incomplete_reason or f"{backup.location} has no root metadata file"
            self.messages.append(f"{partition_date} is incomplete: {reason}.")
        if not new_backups:
            partition_state.is_backfill = False
        elif reason := self._get_wait_reason(new_backups, partition_state, is_state_unchanged):
            self.messages.append(f"{partition_date}: {reason}.")
            return
        else:
            partition_state.imported_versions = [backup.version for backup in full_backups]
            partition_state.newest_file_timestamp = max(
                file.modified_at for backup in full_backups for file in backup.files
            ).timestamp()
            run_key = (
                f"{partition_date}:{compute_digest(partition_state.imported_versions)}:{partition_state.import_count}"
            )
            self.import_requests.append(
                ImportRequest(partition_date, run_key, partition_state.is_backfill, full_backups)
            )
            partition_state.import_count, partition_state.is_backfill = partition_state.import_count + 1, False
        if backups and not incomplete_backups:
            partition_state.pending_state_hash, partition_state.pending_since_timestamp = "", 0

    def _has_matching_kind(self, backup: Backup) -> bool:
        if has_matching_kind(backup, self._kind_filter):
            return True
        self.messages.append(f"{backup.location} has none of the `kinds`.")
        return False

    def _get_wait_reason(
        self, new_backups: list[Backup], partition_state: _PartitionState, is_state_unchanged: bool
    ) -> str:
        """Return the reason to defer the import of `new_backups`, or "" if their upload appears complete.

        A backup that remains corrupt for `settle_seconds` is not deferred, so that its run reports the error.
        """
        for backup in new_backups:
            if (
                self._catalog.may_be_uploading(backup)
                and time.time() - partition_state.pending_since_timestamp < self._settle_seconds
            ):
                return f"waiting until {backup.location} is unchanged for {self._settle_seconds:g} s"
            is_newer_flags = {
                file.modified_at.timestamp() > partition_state.newest_file_timestamp for file in backup.files
            }
            if len(is_newer_flags) == 2 and not is_state_unchanged:
                return f"waiting for the next tick, because only some files of {backup.location} were replaced"
        return ""


def _iter_dates_until_deadline(timeout_seconds: float, dates: list[date]) -> Iterator[date]:
    """Yield `dates` until `timeout_seconds` have elapsed, and always the first one."""
    deadline = time.monotonic() + timeout_seconds
    for partition_date in dates:
        yield partition_date
        if time.monotonic() > deadline:
            return


def _decode_cursor(cursor: str) -> dict[str, Any]:
    try:
        cursor_state: dict[str, Any] = orjson.loads(zlib.decompress(base64.b85decode(cursor)))
    except ValueError, zlib.error:
        cursor_state = {}
    if cursor_state.get("version") != _CURSOR_VERSION:
        raise XferError(
            "The sensor's cursor is corrupt or has an unsupported version: "
            f"expected version {_CURSOR_VERSION}, got {cursor_state.get('version')!r}",
            "Reset it in the UI.",
        )
    return cursor_state
