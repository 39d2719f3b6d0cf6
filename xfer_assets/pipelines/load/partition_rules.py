"""Input and staleness rules for a load's partitions, shared by `xfer status`, `--missing` and the sensors."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from xfer_assets.datasets.replacement import SOURCE_COUNT_KEY
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.engine.retry import retry_transient_errors
from xfer_assets.engine.write_result import WriteResult
from xfer_assets.pipelines.load.collection_source import CollectionRecordSource
from xfer_assets.pipelines.load.file_source import FileRecordSource, compute_files_fingerprint
from xfer_assets.pipelines.load.source import FILES_FINGERPRINT_KEY, RecordSource
from xfer_assets.pipelines.load.state import (
    COLUMNS_FINGERPRINT_KEY,
    OVERWRITTEN_BY_KEY,
    LoadStateStore,
    compute_columns_fingerprint,
)
from xfer_assets.pipelines.load.target import LoadTarget
from xfer_assets.stores.objects import FileInfo, patterns

FILES_CHANGED_REASON = "its files have changed"

type FilesByPartition = dict[DailyPartition, list[FileInfo]]


@dataclass
class SourceInspector:
    """Compares the source with the load state. It lists files once, so create one per command or tick. Thread-safe."""

    source: RecordSource
    target: LoadTarget
    state_store: LoadStateStore
    column_types: dict[str, str]
    first_partition: DailyPartition
    is_date_partitioned: bool
    _files_by_partition: FilesByPartition | None = None
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def get_files_by_partition(self) -> FilesByPartition:
        """Return the files of each partition that may be loaded, oldest first."""
        with self._lock:
            if self._files_by_partition is None:
                self._files_by_partition = self._list_files()
            return self._files_by_partition

    def has_input(self, partition: DailyPartition) -> bool:
        if isinstance(self.source, FileRecordSource):
            return partition in self.get_files_by_partition()
        newest_partition = DailyPartition.get_today(partition.timezone) - self.is_date_partitioned
        return partition >= newest_partition or not self.target.is_dropped_before_load

    def find_source_change(self, partition: DailyPartition, write_result: WriteResult) -> str | None:
        """Return why a rerun would change the target. Return None if `partition` has no input to rerun."""
        if not self.has_input(partition):
            return None
        if isinstance(self.source, FileRecordSource) and not _has_same_files(
            write_result, self.get_files_by_partition()[partition]
        ):
            return FILES_CHANGED_REASON
        if older_partition_key := write_result.metadata.get(OVERWRITTEN_BY_KEY):
            return f"the older partition {older_partition_key} was loaded after it"
        return self._find_type_change(write_result) or self._find_count_change(partition, write_result)

    def _list_files(self) -> FilesByPartition:
        assert isinstance(self.source, FileRecordSource)
        today = DailyPartition.get_today(self.first_partition.timezone)
        listings = [
            patterns.group_files_by_date(pattern, self.source.is_recursive)
            if self.is_date_partitioned
            else {today.date: patterns.find_matching_files(pattern, self.source.is_recursive)}
            for pattern in self.source.patterns
        ]
        files_by_partition = {
            DailyPartition(date, today.timezone): [file_info for listing in listings for file_info in listing[date]]
            for date in sorted(listings[0])
            if self.first_partition.date <= date <= today.date and all(listing.get(date) for listing in listings)
        }
        if (
            files_by_partition
            and not self.is_date_partitioned
            and self._is_loaded_by_earlier_partition(today, files_by_partition[today])
        ):
            return {}
        return dict(list(files_by_partition.items())[-1:]) if self.target.is_dropped_before_load else files_by_partition

    def _is_loaded_by_earlier_partition(self, today: DailyPartition, file_infos: list[FileInfo]) -> bool:
        """Return whether an earlier partition has loaded the undated `file_infos`, which `today` would duplicate."""
        latest_keys = self.state_store.get_latest_partition_keys()
        partition_key = latest_keys.get(self.state_store.pipeline_name) or max(latest_keys.values(), default=today.key)
        write_result = (
            self.state_store.get_write_result(DailyPartition.from_key(partition_key))
            if partition_key < today.key
            else None
        )
        return bool(write_result and _has_same_files(write_result, file_infos) and not self._is_target_empty())

    def _is_target_empty(self) -> bool:
        return retry_transient_errors(self.target.is_empty)()

    def _find_type_change(self, write_result: WriteResult) -> str | None:
        fingerprint = write_result.metadata.get(COLUMNS_FINGERPRINT_KEY)
        if fingerprint in (None, compute_columns_fingerprint(self.column_types)):
            return None
        if (stored_types := self.state_store.get_column_types(str(fingerprint))) is None:
            return "`columns` has changed"
        stored_types = stored_types or dict.fromkeys(self.column_types, "string")  # loaded without `columns`
        for column_name, current_type in self.column_types.items():
            if (stored_type := stored_types.get(column_name, current_type)) != current_type:
                return f"the type of the column {column_name!r} was {stored_type}, and is now {current_type}"
        return None

    def _find_count_change(self, partition: DailyPartition, write_result: WriteResult) -> str | None:
        stored_count = write_result.metadata.get(SOURCE_COUNT_KEY)
        if stored_count is None or not (self.is_date_partitioned and isinstance(self.source, CollectionRecordSource)):
            return None
        reader = self.source.create_reader(partition)
        source_count = retry_transient_errors(reader.count_documents)(reader.build_filter(partition))
        # After expiry in the source, a rerun with `before` would delete what may be the only copy.
        if source_count == stored_count or (source_count < stored_count and self.target.deletes_before_load):
            return None
        return f"the source's document count was {stored_count:,}, and is now {source_count:,}"


type InspectorFactory = Callable[[], SourceInspector]


def _has_same_files(write_result: WriteResult, file_infos: list[FileInfo]) -> bool:
    return write_result.metadata.get(FILES_FINGERPRINT_KEY) == compute_files_fingerprint(file_infos)
