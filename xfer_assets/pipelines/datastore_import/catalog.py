"""Discovery of backups under the source locations, and their assignment to partition dates."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import date
from functools import cached_property

from xfer_assets.engine.concurrency import map_concurrently
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.errors import NotFoundError
from xfer_assets.pipelines.datastore_import import backups
from xfer_assets.pipelines.datastore_import.backups import (
    EXPORT_METADATA_SUFFIX,
    LEGACY_METADATA_SUFFIX,
    OVERALL_METADATA_SUFFIX,
    Backup,
    FileIndex,
)
from xfer_assets.stores.objects import FileInfo, StoragePath

_DATE_PATTERN = re.compile(r"(?<!\d)(20\d\d)([-_]?)(\d\d)\2(\d\d)(?=\D|$|\d{4}(\d\d)?(\D|$))")
_NAMESPACE_DIRECTORY_PATTERN = re.compile("all_namespaces|default_namespace|namespace_.+")


def extract_date(path_name: str) -> date | None:
    for match in _DATE_PATTERN.finditer(path_name):
        with suppress(ValueError):
            return date(int(match[1]), int(match[3]), int(match[4]))
    return None


@dataclass(frozen=True)
class BackupCandidate:
    """A directory whose files are not listed yet or, if `root_metadata_file` is set, the backup of that file."""

    source: StoragePath
    directory: StoragePath
    root_metadata_file: FileInfo | None = None

    def __str__(self) -> str:
        return str(self.root_metadata_file.location if self.root_metadata_file else self.directory)

    @property
    def version_hash(self) -> str:
        return backups.compute_digest(str(self), self.root_metadata_file.version if self.root_metadata_file else None)


@dataclass
class BackupCatalog:
    """Backups by date. A directory with a date in its name is listed only when that date is requested.

    `start_dates_by_hash` caches the dates of backups in undated directories by `version_hash`, to avoid rereading
    their metadata.
    """

    sources: Sequence[StoragePath]
    timezone: str
    has_metadata: bool = True
    start_dates_by_hash: dict[str, str] = field(default_factory=dict)

    @cached_property
    def candidates_by_date(self) -> dict[date | None, list[BackupCandidate]]:
        """Return the candidates grouped by date. Undated candidates have the key None."""
        candidates_by_date = defaultdict(list)
        candidates = list(dict.fromkeys(self._discover_candidates()))
        undated_candidates = [candidate for candidate in candidates if not extract_date(candidate.directory.name)]
        start_dates = {
            candidate: date.fromisoformat(cached_date)
            if (cached_date := self.start_dates_by_hash.get(candidate.version_hash))
            else None
            for candidate in undated_candidates
        }
        uncached_candidates = [candidate for candidate, start_date in start_dates.items() if not start_date]
        start_dates.update(
            zip(uncached_candidates, map_concurrently(self._resolve_start_date, uncached_candidates), strict=True)
        )
        self.start_dates_by_hash = {
            candidate.version_hash: start_date.isoformat()
            for candidate, start_date in start_dates.items()
            if start_date
        }
        for candidate in candidates:
            candidates_by_date[extract_date(candidate.directory.name) or start_dates[candidate]].append(candidate)
        return dict(candidates_by_date)

    def list_backups(self, partition_date: date) -> list[Backup]:
        """Return the current backups of `partition_date`, including incomplete ones."""
        return [
            replace(backup, source=candidate.source)
            for candidate in self.candidates_by_date.get(partition_date, ())
            for backup in self._open_backups(candidate)
        ]

    def may_be_uploading(self, backup: Backup) -> bool:
        """Return True if all files of `backup` exist, but its metadata does not prove that they are complete."""
        return bool(backup.corruption_error) or backup.is_truncated or not self.has_metadata

    def sample_undated_backups(self) -> list[Backup]:
        """Return the backups of up to three undated candidates."""
        return [
            backup
            for candidate in self.candidates_by_date.get(None, [])[:3]
            for backup in self._open_backups(candidate)
        ]

    def _discover_candidates(self) -> Iterator[BackupCandidate]:
        pending_candidates = [BackupCandidate(source, source) for source in self.sources]
        while pending_candidates:
            listings = zip(pending_candidates, map_concurrently(_list_directory, pending_candidates), strict=True)
            pending_candidates = []
            for candidate, (files, directories) in listings:
                file_names = [file.location.name for file in files]
                if self.has_metadata:
                    yield from (
                        BackupCandidate(candidate.source, candidate.directory, file_info)
                        for file_info in _find_root_metadata_files(candidate, files)
                    )
                elif extract_date(candidate.directory.name) or any(
                    map(backups.SHARD_NAME_PATTERN.fullmatch, file_names)
                ):
                    yield candidate
                    continue
                for directory in directories:
                    if not self._is_backup_subdirectory(directory.name, file_names):
                        child_candidate = BackupCandidate(candidate.source, directory)
                        if extract_date(directory.name):
                            yield child_candidate
                        else:
                            pending_candidates.append(child_candidate)

    def _is_backup_subdirectory(self, directory_name: str, sibling_names: list[str]) -> bool:
        """Return True if `directory_name` is temporary or belongs to a backup described in `sibling_names`."""
        if self.has_metadata and directory_name.startswith("datastore_backup_"):
            return any(sibling_name.endswith(LEGACY_METADATA_SUFFIX) for sibling_name in sibling_names)
        if self.has_metadata and _NAMESPACE_DIRECTORY_PATTERN.fullmatch(directory_name):
            return any(sibling_name.endswith(OVERALL_METADATA_SUFFIX) for sibling_name in sibling_names)
        return directory_name == backups.TEMPORARY_DIRECTORY_NAME

    def _resolve_start_date(self, candidate: BackupCandidate) -> date | None:
        if candidate.root_metadata_file:
            try:
                first_listing = next(backups.iter_listings(candidate.root_metadata_file, FileIndex()), None)
            except NotFoundError, backups.CorruptFileError:
                first_listing = None
            if first_listing and first_listing[1].started_at:
                return DailyPartition.from_datetime(first_listing[1].started_at, self.timezone).date
            if partition_date := extract_date(
                first_listing[1].name if first_listing else candidate.root_metadata_file.location.name
            ):
                return partition_date
        return extract_date(candidate.source.name)

    def _open_backups(self, candidate: BackupCandidate) -> list[Backup]:
        if candidate.root_metadata_file:
            return [backups.open_backup(candidate.root_metadata_file, FileIndex())]
        file_infos = [
            file_info
            for file_info in candidate.directory.walk_files()
            if f"/{backups.TEMPORARY_DIRECTORY_NAME}/" not in file_info.location.path[len(candidate.directory.path) :]
        ]
        if not self.has_metadata:
            return [backups.open_backup_without_metadata(candidate.directory, file_infos)]
        file_index = FileIndex(file_infos)
        if opened_backups := [
            backups.open_backup(root_file, file_index) for root_file in _find_root_metadata_files(candidate, file_infos)
        ]:
            return opened_backups
        if any(backups.SHARD_NAME_PATTERN.search(file_info.location.name) for file_info in file_infos):
            reason = (
                f"{candidate.directory} has shards, but no {OVERALL_METADATA_SUFFIX} or {LEGACY_METADATA_SUFFIX} file"
            )
            return [Backup(candidate.directory, incomplete_reason=reason)]
        return []


def _list_directory(candidate: BackupCandidate) -> tuple[list[FileInfo], Sequence[StoragePath]]:
    return candidate.directory.list_directory()


def _find_root_metadata_files(candidate: BackupCandidate, file_infos: Iterable[FileInfo]) -> list[FileInfo]:
    """Return the metadata files in `file_infos` that are not part of the backup of another metadata file."""
    metadata_files = {
        file_info.location: file_info
        for file_info in file_infos
        if file_info.location.name.endswith((OVERALL_METADATA_SUFFIX, EXPORT_METADATA_SUFFIX, LEGACY_METADATA_SUFFIX))
        and not file_info.location.name.startswith(".")
    }
    export_prefixes = tuple(
        f"{path.parent.path}/" for path in metadata_files if path.name.endswith(OVERALL_METADATA_SUFFIX)
    )

    def has_parent_metadata(location: StoragePath) -> bool:
        if location.name.endswith(EXPORT_METADATA_SUFFIX):
            # A file in a namespace directory belongs to an export, which may be incomplete.
            namespace_directory = location.parent.parent
            is_inside_source = namespace_directory.path.startswith(f"{candidate.source.path}/")
            is_export_member = is_inside_source and bool(
                _NAMESPACE_DIRECTORY_PATTERN.fullmatch(namespace_directory.name)
            )
            return is_export_member or location.path.startswith(export_prefixes)
        root_path = location.parent / (location.name.partition(".")[0] + LEGACY_METADATA_SUFFIX)
        return backups.is_kind_metadata_file(location.name) and root_path in metadata_files

    return [file_info for location, file_info in metadata_files.items() if not has_parent_metadata(location)]
