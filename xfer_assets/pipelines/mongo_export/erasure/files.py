"""The stored files of one export: its committed partitions, and their superseded files."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from xfer_assets.datasets.dataset import Dataset
from xfer_assets.datasets.stored_partition import (
    MANIFEST_NAME_PATTERN,
    PREVIOUS_FILE_NAME,
    StoredPartition,
    is_data_file,
    resolve_partition,
)
from xfer_assets.engine.concurrency import map_concurrently
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.engine.write_result import WriteResult
from xfer_assets.errors import CorruptPartitionError, create_concurrent_write_error
from xfer_assets.stores.objects import FileInfo, StoragePath

RAW, CHANGES = "raw", "changes"
STAGES = (RAW, "ndjson", "parquet", CHANGES)


class FileKey(NamedTuple):
    stage: str
    partition: DailyPartition


@dataclass
class ExportFiles:
    """The files that are stored under `root`, regardless of the pipeline's current settings.

    Attributes:
        partitions: The committed partitions, including those in `errors` that have a manifest.
        errors: The error message of each partition that cannot be erased.
        undeleted_upload_paths: The targets of the aborted uploads whose parts the store has not deleted.
    """

    root: StoragePath
    partitions: dict[FileKey, StoredPartition] = field(default_factory=dict, init=False)
    errors: dict[FileKey, str] = field(default_factory=dict, init=False)
    undeleted_upload_paths: list[StoragePath] = field(default_factory=list, init=False)
    _raw_file_keys: list[FileKey] = field(default_factory=list, init=False)
    _files_by_key: dict[FileKey, list[FileInfo]] = field(default_factory=dict, init=False)

    def get_dataset(self, stage: str) -> Dataset:
        return Dataset(self.root / stage)

    def get_write_result(self, file_key: FileKey) -> WriteResult:
        return self.partitions[file_key].manifest.write_result

    def list_readable_keys(self) -> list[FileKey]:
        return sorted(self.partitions.keys() - self.errors.keys())

    def read_manifests(self) -> None:
        """List the files, and resolve the partitions that have changed since the last call."""
        self._files_by_key = self._list_files()
        for file_key in (self.partitions.keys() | self.errors.keys()) - self._files_by_key.keys():
            self.partitions.pop(file_key, None)
            self.errors.pop(file_key, None)
        list(map_concurrently(self._resolve_partition, self._files_by_key))
        self._raw_file_keys = sorted(file_key for file_key in {*self.partitions, *self.errors} if file_key.stage == RAW)

    def find_previous_raw_key(self, partition: DailyPartition) -> FileKey | None:
        index = bisect_left(self._raw_file_keys, FileKey(RAW, partition))
        return self._raw_file_keys[index - 1] if index else None

    def record_commit(self, file_key: FileKey, write_result: WriteResult) -> None:
        self.partitions[file_key] = self.get_dataset(file_key.stage).get_partition(file_key.partition)
        if self.get_write_result(file_key).sha256 != write_result.sha256:
            raise create_concurrent_write_error(write_result.location)

    def delete_superseded_files(self) -> bool:
        """Delete pending uploads and superseded files. Return False if another run has committed a partition.

        A run that read a replaced partition has committed by now, or its upload is aborted. A manifest that was
        listed before the uploads were aborted, and is not current afterwards, cannot become current.
        """
        cached_partitions, previous_files_by_key = dict(self.partitions), self._list_files()
        self.undeleted_upload_paths = self.root.abort_pending_uploads()
        self.read_manifests()
        for file_key, files in previous_files_by_key.items():
            stored_partition = self.partitions.get(file_key)
            if file_key in self.errors or (not stored_partition and PREVIOUS_FILE_NAME in _get_file_names(files)):
                continue
            current_names = _get_file_names(
                [stored_partition.data_file, stored_partition.manifest_file] if stored_partition else []
            )
            for file_name in _get_file_names(files) - current_names:
                if file_name == PREVIOUS_FILE_NAME or MANIFEST_NAME_PATTERN.fullmatch(file_name):
                    (files[0].location.parent / file_name).delete_file()
        return all(
            file_key in cached_partitions
            and stored_partition.manifest_file.location == cached_partitions[file_key].manifest_file.location
            for file_key, stored_partition in self.partitions.items()
        )

    def iter_unmanaged_files(self) -> Iterator[StoragePath]:
        """Yield the data files in partition directories that no manifest describes."""
        for file_key, files in self._files_by_key.items():
            stored_partition = self.partitions.get(file_key)
            for file_info in files if file_key not in self.errors else ():
                file_name = file_info.location.name
                is_unmanaged = (
                    stored_partition and is_data_file(file_info) and file_name != stored_partition.manifest.file_name
                )
                if is_unmanaged or (not stored_partition and file_name == PREVIOUS_FILE_NAME):
                    yield file_info.location

    def _list_files(self) -> dict[FileKey, list[FileInfo]]:
        return {
            FileKey(stage, DailyPartition.from_key(partition_key)): files
            for stage in STAGES
            for partition_key, files in self.get_dataset(stage).list_files_by_partition().items()
        }

    def _resolve_partition(self, file_key: FileKey) -> None:
        files, cached_partition = self._files_by_key[file_key], self.partitions.pop(file_key, None)
        if cached_partition and {cached_partition.data_file, cached_partition.manifest_file} == set(files):
            self.partitions[file_key] = cached_partition
            return
        error_message = self.errors.pop(file_key, None)
        try:
            # Two manifests match if a rewrite changed no byte. Prefer the newer, because the rewrite deletes the older.
            sorted_files = sorted(files, key=lambda file_info: file_info.modified_at, reverse=True)
            if stored_partition := resolve_partition(sorted_files, file_key.partition):
                self.partitions[file_key] = stored_partition
                stored_partition.validate_file_unmodified()
                if error_message and cached_partition and cached_partition.data_file == stored_partition.data_file:
                    self.errors[file_key] = error_message  # preserve the error that a scan detected
        except CorruptPartitionError as error:
            self.errors[file_key] = error.message


def _get_file_names(files: list[FileInfo]) -> set[str]:
    return {file_info.location.name for file_info in files}
