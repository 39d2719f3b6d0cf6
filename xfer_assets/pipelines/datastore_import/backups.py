"""A Datastore backup in an object store: its metadata files and the shards that they list."""

import hashlib
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime

from xfer_assets.errors import NotFoundError, XferError
from xfer_assets.formats.leveldb import CorruptDataError
from xfer_assets.pipelines.datastore_import import backup_metadata as metadata
from xfer_assets.pipelines.datastore_import.backup_metadata import ExportMetadata, ExportStats
from xfer_assets.stores.objects import FileInfo, StoragePath

OVERALL_METADATA_SUFFIX = ".overall_export_metadata"
EXPORT_METADATA_SUFFIX = ".export_metadata"
LEGACY_METADATA_SUFFIX = ".backup_info"
SHARD_NAME_PATTERN = re.compile(r"output-\d+")
TEMPORARY_DIRECTORY_NAME = "gae_mr_tmp"
_MAX_METADATA_BYTES = 64 << 20
_LEGACY_PATH_DEPTH = 3  # <backup and kind>/<job>/output-N


class CorruptFileError(XferError):
    """A backup file is corrupt."""


@contextmanager
def translate_corruption_errors(file: FileInfo) -> Iterator[None]:
    """Convert `CorruptDataError` to a `CorruptFileError` that names `file`."""
    try:
        yield
    except CorruptDataError as error:
        raise CorruptFileError(
            f"{file.location} is corrupt {error.message}",
            "The target was not changed. Copy the backup again, or remove it.",
        ) from None


def compute_digest(*hash_inputs: str | list[str] | list[tuple[str, str]] | None) -> str:
    """Hash the `repr` of `hash_inputs`, for cursors, run keys and manifests.

    Pass built-in types only: the `repr` of a class instance contains its class and field names.
    """
    return hashlib.sha256(repr(hash_inputs).encode(errors="surrogateescape")).hexdigest()[:10]


@dataclass(frozen=True)
class ShardGroup:
    """The shards of one kind, or of mixed kinds if `kind` is None."""

    name: str
    kind: str | None
    shards: list[FileInfo]
    export_stats: ExportStats | None = None

    @property
    def size_bytes(self) -> int:
        return sum(shard.size_bytes for shard in self.shards)


@dataclass
class Backup:
    """A backup and its state. `corruption_error` is set if its metadata is unusable.

    `is_partial` is True if it has the metadata file of a kind, but no root metadata file.
    """

    location: StoragePath
    started_at: datetime | None = None
    shard_groups: list[ShardGroup] = field(default_factory=list)
    metadata_files: list[FileInfo] = field(default_factory=list)
    incomplete_reason: str = ""
    corruption_error: XferError | None = None
    is_partial: bool = False
    source: StoragePath | None = None  # the entry of the `source` setting that contains the backup

    @property
    def files(self) -> list[FileInfo]:
        return [*self.metadata_files, *(shard for group in self.shard_groups for shard in group.shards)]

    @property
    def timestamp(self) -> datetime:
        return self.started_at or max(file.modified_at for file in self.files)

    @property
    def version(self) -> str:
        """Return a digest of the location and version of every file in `files`."""
        return compute_digest([(str(file.location), file.version) for file in self.files])

    @property
    def is_truncated(self) -> bool:
        """Return True if a shard group is smaller than its metadata declares."""
        return any(
            group.export_stats and group.size_bytes < group.export_stats.size_bytes for group in self.shard_groups
        )


class FileIndex:
    """File lookup in `file_infos` or, if that is None, in one cached listing per directory."""

    def __init__(self, file_infos: Iterable[FileInfo] | None = None) -> None:
        self._files_by_location = {file_info.location: file_info for file_info in file_infos or ()}
        self._listed_directories: set[StoragePath] | None = set() if file_infos is None else None

    def find_file(self, location: StoragePath) -> FileInfo | None:
        if self._listed_directories is not None and location.parent not in self._listed_directories:
            self._listed_directories.add(location.parent)
            self._files_by_location |= {
                file_info.location: file_info for file_info in location.parent.list_directory()[0]
            }
        return self._files_by_location.get(location)

    def get_file(self, location: StoragePath, *fallback_locations: StoragePath) -> FileInfo:
        if file_info := next(filter(None, map(self.find_file, [location, *fallback_locations])), None):
            return file_info
        raise NotFoundError(f"{location} is missing")


def is_kind_metadata_file(file_name: str) -> bool:
    """Return True if `file_name` is the metadata file of a single kind."""
    return file_name.endswith(EXPORT_METADATA_SUFFIX) or (
        file_name.endswith(LEGACY_METADATA_SUFFIX) and file_name.count(".") > 1
    )


def open_backup(root_metadata_file: FileInfo, file_index: FileIndex) -> Backup:
    """Return the backup that `root_metadata_file` describes, without reading shards."""
    backup = Backup(
        root_metadata_file.location,
        metadata_files=[root_metadata_file],
        is_partial=is_kind_metadata_file(root_metadata_file.location.name),
    )
    try:
        for file, listing, export_stats in iter_listings(root_metadata_file, file_index):
            backup.started_at = backup.started_at or listing.started_at
            backup.metadata_files += [file] if file != root_metadata_file else []
            if export_stats and len(listing.files_by_kind) > 1:  # the count covers all kinds
                listing.files_by_kind[:] = [(None, [path for _, paths in listing.files_by_kind for path in paths])]
            for kind, paths in listing.files_by_kind:
                shards = [file_index.get_file(*_get_candidate_paths(file.location.parent, path)) for path in paths]
                backup.shard_groups.append(ShardGroup(str(file.location), kind, shards, export_stats))
    except NotFoundError as error:
        backup.incomplete_reason = error.message
    except CorruptFileError as error:
        backup.corruption_error = error
    return backup


def iter_listings(
    root_metadata_file: FileInfo, file_index: FileIndex
) -> Iterator[tuple[FileInfo, ExportMetadata, ExportStats | None]]:
    file_name = root_metadata_file.location.name
    if not file_name.endswith(OVERALL_METADATA_SUFFIX):
        parse_metadata = (
            metadata.parse_export_metadata if is_kind_metadata_file(file_name) else metadata.parse_backup_info
        )
        with translate_corruption_errors(root_metadata_file):
            yield root_metadata_file, parse_metadata(_read_metadata_file(root_metadata_file)), None
        return
    with translate_corruption_errors(root_metadata_file):
        outputs = metadata.parse_overall_metadata(_read_metadata_file(root_metadata_file))
    for path, export_stats in outputs:
        file = file_index.get_file(root_metadata_file.location.parent / path)
        with translate_corruption_errors(file):
            yield file, metadata.parse_export_metadata(_read_metadata_file(file)), export_stats


def open_backup_without_metadata(directory: StoragePath, file_infos: Iterable[FileInfo]) -> Backup:
    """Return a backup of every `output-N` file in `file_infos`."""
    backup, shards = Backup(directory), []
    for file_info in file_infos:
        file_name = file_info.location.name
        if SHARD_NAME_PATTERN.fullmatch(file_name):
            shards.append(file_info)
        elif re.search(r"output-\d+-(attempt|retry)-\d+$", file_name):
            backup.metadata_files = [file_info]
            backup.corruption_error = XferError(
                f"{file_info.location} is one attempt of a shard, and only metadata identifies the valid attempt",
                "Rename the last attempt of each shard to output-N, and remove the others.",
            )
    backup.shard_groups = [ShardGroup(str(directory), None, shards)]
    backup.incomplete_reason = "" if backup.files else f"{directory} contains no output-N file"
    return backup


def _read_metadata_file(file: FileInfo) -> bytes:
    if file.size_bytes > _MAX_METADATA_BYTES:
        raise CorruptDataError(
            f"at its end: its size, {file.size_bytes:,} bytes, exceeds {_MAX_METADATA_BYTES >> 20} MiB"
        )
    return file.read()


def _get_candidate_paths(directory: StoragePath, path: str) -> list[StoragePath]:
    """Return the candidate paths of a shard. A legacy `path` is absolute, and the backup may have moved."""
    if not path.startswith("/"):
        return [directory / path]
    segments = path.split("/")[1:]
    # Many jobs have an output-0, so that name is not unique.
    min_depth = 2 if SHARD_NAME_PATTERN.fullmatch(segments[-1]) else 1
    depths = dict.fromkeys([_LEGACY_PATH_DEPTH if min_depth == 2 else 1, *range(min_depth, len(segments))])
    return [directory / "/".join(segments[-depth:]) for depth in depths]
