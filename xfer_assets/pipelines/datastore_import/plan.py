"""Import planning: selects the backup for each source, namespace and kind, and validates the result."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from typing import Any

from xfer_assets.codec import datastore_entities
from xfer_assets.codec.counters import TRUNCATED_TIMESTAMPS_COUNTER
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.engine.pool import run_shards
from xfer_assets.engine.progress import ExecutionLimits, ProgressTracker
from xfer_assets.engine.stream import ReadPlan
from xfer_assets.engine.write_result import WriteResult
from xfer_assets.errors import NotFoundError, XferError, suggest_names
from xfer_assets.pipelines.datastore_import import entities
from xfer_assets.pipelines.datastore_import.backups import Backup, CorruptFileError, ShardGroup
from xfer_assets.pipelines.datastore_import.catalog import BackupCatalog
from xfer_assets.pipelines.datastore_import.entities import EntityScope, EntityShard, FileSplit, KindFilter
from xfer_assets.stores.objects import StoragePath

BACKUP_VERSIONS_KEY = "backup_versions"  # metadata key by which the sensor identifies imported backups
_SINGLE_NAMESPACE_PATTERN = re.compile(r"/(default_namespace|namespace_[^/]+)/[^/]+/[^/]+$")
_MAX_KINDS_IN_METADATA = 100
_ESTIMATED_ENTITY_BYTES = 500
_CONVERSION_COUNTERS = (
    TRUNCATED_TIMESTAMPS_COUNTER,
    datastore_entities.RENAMED_PROPERTIES_COUNTER,
    datastore_entities.INVALID_UTF8_COUNTER,
    datastore_entities.SKIPPED_DECOMPRESSION_COUNTER,
)


def plan_import(
    catalog: BackupCatalog, kind_patterns: Sequence[str], limits: ExecutionLimits, partition: DailyPartition
) -> ReadPlan:
    backups = catalog.list_backups(partition.date)
    usable_backups = select_usable_backups(backups)
    if not usable_backups:
        raise _build_missing_backup_error(catalog, partition.date, backups)
    selection = _BackupSelection(tuple(kind_patterns), limits, must_scan_scopes=len(usable_backups) > 1)
    selection.warnings += [f"Skipped: {backup.incomplete_reason}." for backup in backups if backup.incomplete_reason]
    for backup in usable_backups:
        selection.add_backup(backup)
    plan = selection.create_read_plan()
    plan.metadata[BACKUP_VERSIONS_KEY] = " ".join(backup.version for backup in usable_backups)
    return plan


def get_backup_versions(metadata: Mapping[str, Any]) -> set[str]:
    """Return the versions of the backups that a read plan or a stored partition with `metadata` is built from."""
    return set(metadata.get(BACKUP_VERSIONS_KEY, "").split())


def find_new_backup(backups: Sequence[Backup], write_result: WriteResult) -> str | None:
    """Describe the first of `backups` that was added or overwritten since `write_result`. Ignore deleted backups."""
    versions = get_backup_versions(write_result.metadata)
    return next(
        (f"{backup.location} is new or has changed" for backup in backups if backup.version not in versions), None
    )


def select_usable_backups(backups: Sequence[Backup]) -> list[Backup]:
    """Return the complete `backups`, newest first. Partial backups are used only if no full backup exists."""
    complete_backups = [backup for backup in backups if not backup.incomplete_reason]
    full_backups = [backup for backup in complete_backups if not backup.is_partial]
    return sorted(
        full_backups or complete_backups, key=lambda backup: (backup.timestamp, str(backup.location)), reverse=True
    )


def has_matching_kind(backup: Backup, kind_filter: KindFilter) -> bool:
    """Return False if the metadata of `backup` shows that it has none of the kinds of `kind_filter`."""
    kinds = [group.kind for group in backup.shard_groups]
    return (
        bool(backup.corruption_error) or not kinds or any(not kind or kind_filter.matches_kind(kind) for kind in kinds)
    )


def describe_undated_backup(backup: Backup) -> str:
    if reason := backup.incomplete_reason or (backup.corruption_error and backup.corruption_error.message):
        return f"The date of {backup.location} is unknown: {reason}."
    return f"{backup.location} has no start time: move it into a directory named after its date."


def _build_missing_backup_error(catalog: BackupCatalog, partition_date: date, backups: list[Backup]) -> XferError:
    metadata_hint = "If it never had metadata, set `has_metadata: false`." if catalog.has_metadata else ""
    if backups:
        return NotFoundError(
            f"The backup is incomplete: {backups[0].incomplete_reason}",
            f"Wait until the upload completes, or copy it again. {'' if backups[0].metadata_files else metadata_hint}",
        )
    nearest_dates = sorted(
        sorted(filter(None, catalog.candidates_by_date), key=lambda backup_date: abs(backup_date - partition_date))[:3]
    )
    hints = [f"The nearest backup dates are {', '.join(map(str, nearest_dates))}."] if nearest_dates else []
    hints += map(describe_undated_backup, catalog.sample_undated_backups())
    action = "Choose one of those dates, or upload" if nearest_dates else "Check `source`, or upload"
    action += f" the partition's backup and rerun. {'' if hints else metadata_hint}"
    return NotFoundError(
        f"No backup exists for partition {partition_date} in {', '.join(map(str, catalog.sources))}",
        " ".join([*hints, action]),
    )


@dataclass
class _BackupSelection:
    """Accumulates backups from newest to oldest, selecting the scopes that no newer backup of the source contains.

    A scope whose records are identical in two sources is a copy, and is selected once.
    """

    patterns: tuple[str, ...]
    limits: ExecutionLimits
    must_scan_scopes: bool  # scopes are needed only to choose between several backups
    warnings: list[str] = field(default_factory=list)
    _shard_groups: list[ShardGroup] = field(default_factory=list)
    _splits: list[FileSplit] = field(default_factory=list)
    _used_locations: list[str] = field(default_factory=list)
    _kinds: set[str] = field(default_factory=set)
    _skipped_count_by_reason: Counter[str] = field(default_factory=Counter)
    _scopes_by_source: dict[StoragePath | None, set[EntityScope]] = field(default_factory=lambda: defaultdict(set))
    _checksums: set[tuple[EntityScope, int]] = field(default_factory=set)
    # The kinds that a backup of the source exported from all namespaces. None denotes all kinds.
    _exported_kinds: set[tuple[StoragePath | None, str | None]] = field(default_factory=set)

    def add_backup(self, backup: Backup) -> None:
        if backup.corruption_error:
            self._skip_corrupt_data(backup, None, backup.corruption_error)
            return
        scanned_groups, checksums = [], Counter[EntityScope]()
        for group in backup.shard_groups:
            try:
                group_checksums = self._scan_scopes(group)
            except CorruptFileError as error:
                self._skip_corrupt_data(backup, group.kind, error)
                continue
            scanned_groups.append((group, set(group_checksums)))
            checksums.update(group_checksums)
        source_scopes = self._scopes_by_source[backup.source]
        superseded_scopes = frozenset(
            scope
            for scope, checksum in checksums.items()
            if scope in source_scopes or (scope, checksum) in self._checksums
        )
        source_scopes.update(checksums)
        self._checksums.update(checksums.items())
        previous_group_count = len(self._shard_groups)
        for group, scopes in scanned_groups:
            self._add_group(group, scopes, KindFilter(self.patterns, superseded_scopes & scopes))
            if not _SINGLE_NAMESPACE_PATTERN.search(group.name):
                self._exported_kinds.add((backup.source, group.kind))
        if len(self._shard_groups) > previous_group_count:
            self._used_locations.append(str(backup.location))
            if backup.is_partial:
                self.warnings.append(f"{backup.location} is a partial backup, so other kinds may be missing.")

    def _add_group(self, group: ShardGroup, scopes: set[EntityScope], kind_filter: KindFilter) -> None:
        self._kinds |= {group.kind} if group.kind else {scope.kind for scope in scopes}
        skip_reasons = set(map(kind_filter.get_skip_reason, scopes))
        if None in skip_reasons or not skip_reasons:
            group_filter = KindFilter() if skip_reasons == {None} else kind_filter
            self._splits += entities.split_files(group.shards, len(self._shard_groups), group_filter)
            self._shard_groups.append(group)
        elif group.export_stats:
            self._skipped_count_by_reason[max(filter(None, skip_reasons))] += group.export_stats.entity_count

    def _skip_corrupt_data(self, backup: Backup, kind: str | None, error: XferError) -> None:
        """Raise `error` unless it reports corrupt data of `kind` that a newer backup of the source has exported."""
        is_superseded = self._exported_kinds & {(backup.source, None), (backup.source, kind)}
        if not (is_superseded and isinstance(error, CorruptFileError)):
            raise error
        self.warnings.append(f"Skipped an older backup: {error.message}.")

    def _scan_scopes(self, group: ShardGroup) -> Counter[EntityScope]:
        """Return the checksum of each scope in `group`. Without a scan, a scope has only the kind in the metadata."""
        if not self.must_scan_scopes or (group.kind and not KindFilter(self.patterns).matches_kind(group.kind)):
            return Counter([EntityScope(b"", b"", b"", group.kind)] if group.kind else [])
        shards = entities.build_shards(entities.split_files(group.shards))
        tracker, checksums = ProgressTracker(ExecutionLimits(self.limits.worker_count)), Counter[EntityScope]()
        for split_checksums in run_shards(EntityShard.iter_scope_checksums, shards, tracker, group.size_bytes):
            checksums.update(split_checksums)
        return checksums

    def create_read_plan(self) -> ReadPlan:
        entity_counts = [group.export_stats.entity_count for group in self._shard_groups if group.export_stats]
        has_all_entity_counts = len(entity_counts) == len(self._shard_groups)
        return ReadPlan(
            entities.build_shards(self._splits, self.limits.compute_batch_row_count(50_000, _ESTIMATED_ENTITY_BYTES)),
            size_bytes=sum(group.size_bytes for group in self._shard_groups),
            expected_row_count=sum(entity_counts) + self._skipped_count_by_reason.total()
            if has_all_entity_counts
            else None,
            metadata={"backups": self._used_locations, "counts_compared": has_all_entity_counts},
            validate_before_commit=self._validate_before_commit,
        )

    def _validate_before_commit(self, write_result: WriteResult, previous_result: WriteResult | None) -> None:
        statistics = write_result.get_statistics(entities.ImportStatistics)
        read_counts = statistics.read_count_by_group
        for group_index, group in enumerate(self._shard_groups):
            if group.export_stats and group.export_stats.entity_count != read_counts[group_index]:
                end_offsets = [
                    f"{shard.location.name} ends at offset {shard.size_bytes}" for shard in group.shards[:10]
                ]
                raise CorruptFileError(
                    f"Entity count mismatch in {group.name}: expected {group.export_stats.entity_count:,}, "
                    f"read {read_counts[group_index]:,} ({', '.join(end_offsets)})",
                    "The target was not changed. A shard is truncated or stale: copy the backup again.",
                )
        written_counts = statistics.written_count_by_kind
        self._validate_kind_patterns(self._kinds | {*written_counts, *statistics.skipped_kinds})
        write_result.add_batch(0, 0, self._skipped_count_by_reason)
        write_result.metadata["kinds"] = dict(written_counts.most_common(_MAX_KINDS_IN_METADATA))
        write_result.metadata["warnings"] = self.warnings or None
        conversions = [
            f"{value_count:,} {counter_name.replace('_', ' ')}"
            for counter_name in _CONVERSION_COUNTERS
            if (value_count := write_result.counters.get(counter_name))
        ]
        if conversions:
            write_result.metadata["summary"] = f"{write_result.location} ({', '.join(conversions)})"

    def _validate_kind_patterns(self, kinds: set[str]) -> None:
        unmatched_patterns = [
            pattern for pattern in self.patterns if not any(map(KindFilter((pattern,)).matches_kind, kinds))
        ]
        if not kinds and not any(group.export_stats for group in self._shard_groups):
            raise XferError(
                f"No entities exist in {', '.join(self._used_locations) or 'the backup'}",
                "Check that its shards were copied.",
            )
        if kinds and len(unmatched_patterns) == len(self.patterns):
            raise XferError(
                f"No kind in the backup matches {', '.join(map(repr, unmatched_patterns))}",
                suggest_names(unmatched_patterns[0], kinds),
            )
        self.warnings += [
            f"No kind matches {pattern!r}. {suggest_names(pattern, kinds)}" for pattern in unmatched_patterns
        ]
