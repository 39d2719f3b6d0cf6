"""The steps that `DocumentErasure` and `MaskErasure` share, for one export.

No journal is stored. `raw` is rewritten first, so a derived partition is pending if its `made_from` differs from the
SHA-256 of a `raw` partition that records an erasure. A derived partition that may differ from its `raw` partition is
searched in the same way as `raw`.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from xfer_assets.codec.column_types import ColumnType
from xfer_assets.codec.masking import MASK_KEY_ENV, Mask, read_mask_key
from xfer_assets.codec.type_inference import FieldStatistics
from xfer_assets.engine.concurrency import SMALL_OBJECT_BYTES, ConcurrentPartitionWriter
from xfer_assets.engine.partitions import DailyPartition, format_date_ranges
from xfer_assets.engine.pool import run_shards
from xfer_assets.engine.progress import ExecutionLimits, ProgressTracker
from xfer_assets.errors import CorruptPartitionError, XferError
from xfer_assets.formats.arrow_shards import profile_plan
from xfer_assets.formats.parquet import ParquetFormat
from xfer_assets.pipelines.mongo_export.erasure.files import RAW, ExportFiles, FileKey
from xfer_assets.pipelines.mongo_export.erasure.matching import ScanResult, ScanTask
from xfer_assets.pipelines.mongo_export.erasure.rows import RowTransform, plan_rewrite
from xfer_assets.pipelines.mongo_export.erasure.writer import PartitionWriter
from xfer_assets.pipelines.mongo_export.mask import has_other_mask_key
from xfer_assets.stores.objects import StoragePath

_MAX_PASS_COUNT = 3


@dataclass(frozen=True)
class ErasureTarget:
    """The export under `root`. `schema_pins` and `source_settings` are None if no pipeline exports it."""

    name: str
    root: StoragePath
    mask: Mask
    limits: ExecutionLimits
    schema_pins: Mapping[str, str] | None = None
    source_settings: Mapping[str, Any] | None = None


@dataclass
class Erasure(ABC):
    """The erasure of one export. Call `scan_export`, which modifies no file, and then `rewrite_export`.

    Attributes:
        source_file_keys: The partitions that were searched: all except those that are current copies of their `raw`.
        match_counts: The number of affected rows of each partition that is rewritten from its own rows.
        found_paths: The searched paths that any stored document has.
    """

    target: ErasureTarget
    source_file_keys: list[FileKey] = field(default_factory=list, init=False)
    match_counts: dict[FileKey, int] = field(default_factory=dict, init=False)
    found_paths: set[str] = field(default_factory=set, init=False)
    rewritten_file_keys: set[FileKey] = field(default_factory=set, init=False)

    def __post_init__(self) -> None:
        self.files = ExportFiles(self.target.root)
        self.writer = PartitionWriter(self.files, self.target.schema_pins, self.target.limits, self.target.mask)

    @abstractmethod
    def scan_export(self) -> None:
        """Read the manifests and the rows, and set `match_counts` and `found_paths`."""

    @abstractmethod
    def iter_steps(self) -> Iterator[dict[FileKey, RowTransform]]:
        """Yield the rewrites of partitions from their own rows. Each step ends before the next starts."""

    @abstractmethod
    def update_metadata(self, metadata: dict[str, Any]) -> None:
        """Modify in place the `metadata` of a partition whose rows are erased. It must be idempotent."""

    @abstractmethod
    def update_schema(self, schema: ColumnType) -> ColumnType:
        """Return the Parquet `schema` of the erased rows. It must be idempotent."""

    def list_warnings(self) -> list[str]:
        return []

    def list_failures(self) -> list[str]:
        """Describe each part of the export that may still contain the data after `rewrite_export`."""
        return [
            *(
                f"{self.target.name}/{file_key.stage} {file_key.partition}: {message}. Rebuild or delete the partition"
                for file_key, message in sorted(self.files.errors.items())
            ),
            *(f"{path} is in no manifest, so it was not read. Delete it" for path in self.files.iter_unmanaged_files()),
        ]

    def count_documents(self) -> dict[DailyPartition, int]:
        """Return the match count by affected partition: that of `raw`, or else the maximum of the derived assets."""
        counts_by_partition: dict[DailyPartition, int] = {}
        for file_key, match_count in self.match_counts.items():
            raw_count = self.match_counts.get(FileKey(RAW, file_key.partition))
            counts_by_partition[file_key.partition] = raw_count or max(
                match_count, counts_by_partition.get(file_key.partition, 0)
            )
        return counts_by_partition

    def rewrite_export(self) -> None:
        for _ in range(_MAX_PASS_COUNT):
            for step in self.iter_steps():
                file_keys = [file_key for file_key in step if not self.is_rebuild_pending(file_key)]
                self._run_tasks(
                    {file_key: partial(self._rewrite_rows, file_key, step[file_key]) for file_key in file_keys}
                )
            self._update_derived_partitions()
            if self.files.delete_superseded_files():
                return
            self.scan_export()
        raise XferError(
            f"Concurrent runs committed partitions under {self.target.root} during each of {_MAX_PASS_COUNT} passes"
        )

    def is_metadata_outdated(self, file_key: FileKey) -> bool:
        metadata = self.files.get_write_result(file_key).metadata
        return self._get_updated_metadata(metadata) != metadata

    def validate_mask_key(self) -> None:
        mask_key = read_mask_key()
        file_keys = self.files.list_readable_keys()
        if conflicting_partitions := {
            file_key.partition
            for file_key in file_keys
            if has_other_mask_key(self.files.get_write_result(file_key), mask_key)
        }:
            raise XferError(
                f"{MASK_KEY_ENV} is not the key that hashed {format_date_ranges(conflicting_partitions)} "
                f"of {self.target.root}",
                f"Set {MASK_KEY_ENV} to the key that those partitions were exported with.",
            )

    def scan_sources(self, create_task: Callable[[FileKey], ScanTask | None]) -> dict[FileKey, ScanResult]:
        """Set `source_file_keys`, and return the scan result of each.

        `raw` is scanned first, because the derived partitions of a corrupt `raw` partition must be scanned too.
        """
        scan_results = self.scan_partitions(
            [file_key for file_key in self.files.list_readable_keys() if file_key.stage == RAW], create_task
        )
        derived_keys = [
            file_key
            for file_key in self.files.list_readable_keys()
            if file_key.stage != RAW and not self._is_current_copy(file_key)
        ]
        scan_results |= self.scan_partitions(derived_keys, create_task)
        self.source_file_keys = sorted(scan_results)
        self.found_paths = {path for scan_result in scan_results.values() for path in scan_result.found_paths}
        return scan_results

    def scan_partitions(
        self, file_keys: Iterable[FileKey], create_task: Callable[[FileKey], ScanTask | None]
    ) -> dict[FileKey, ScanResult]:
        """Return the scan result of each readable partition in `file_keys`.

        A partition for which `create_task` returns None is not read, and has an empty result.
        """
        scan_results: dict[FileKey, ScanResult] = {}

        def scan_partition(file_key: FileKey) -> None:
            stored_partition, scan_result = self.files.partitions[file_key], ScanResult()
            try:
                if task := create_task(file_key):
                    if stored_partition.manifest.compression != "gzip":  # gzip has its own checksum
                        stored_partition.validate_checksum()
                    tracker = ProgressTracker(self.target.limits)
                    for shard_result in run_shards(
                        task, stored_partition.create_shards(), tracker, stored_partition.uncompressed_bytes
                    ):
                        scan_result.add_result(shard_result)
                scan_results[file_key] = scan_result
            except CorruptPartitionError as error:
                self.files.errors[file_key] = error.message

        self._run_tasks({file_key: partial(scan_partition, file_key) for file_key in file_keys})
        return scan_results

    def profile_sources(self) -> FieldStatistics:
        """Return the field statistics of the stored rows, except those that a rebuild will replace."""
        statistics = FieldStatistics()
        for file_key in self.source_file_keys:
            if file_key not in self.files.errors and not self.is_rebuild_pending(file_key):
                with suppress(CorruptPartitionError):
                    statistics.merge(
                        profile_plan(self.files.partitions[file_key].create_read_plan(), self.target.limits)
                    )
        return statistics

    def _is_current_copy(self, file_key: FileKey) -> bool:
        return self.writer.can_rebuild(file_key) and not self.writer.find_changed_inputs(file_key)

    def is_rebuild_pending(self, file_key: FileKey) -> bool:
        return bool(self.writer.find_erased_inputs(file_key)) and self.writer.can_rebuild(file_key)

    def _update_derived_partitions(self) -> None:
        self.writer.schema_store.rewrite_versions(self.update_schema)
        tasks: dict[FileKey, Callable[[], None]] = {}
        for file_key in self.files.list_readable_keys():
            file_format = self.files.partitions[file_key].manifest.format
            input_checksums = self.writer.find_erased_inputs(file_key)
            schema = file_format.schema if isinstance(file_format, ParquetFormat) else None
            if not (
                input_checksums
                or self.is_metadata_outdated(file_key)
                or (schema and self.update_schema(schema) != schema)
            ):
                continue
            if self.is_rebuild_pending(file_key) or self._is_current_copy(file_key):
                tasks[file_key] = partial(self._rebuild_partition, file_key)
            else:  # its rows are erased already
                tasks[file_key] = partial(self._rewrite_rows, file_key, list, input_checksums)
        self._run_tasks(tasks)

    def _rebuild_partition(self, file_key: FileKey) -> None:
        self.writer.rebuild_partition(file_key)
        self.rewritten_file_keys.add(file_key)

    def _rewrite_rows(
        self, file_key: FileKey, transform: RowTransform, input_checksums: Mapping[str, Any] | None = None
    ) -> None:
        plan = plan_rewrite(self.files.partitions[file_key], transform)
        plan.metadata = self._get_updated_metadata(plan.metadata) | dict(input_checksums or {})
        self.record_erasure(plan.metadata)
        self.writer.write_partition(file_key, plan)
        self.rewritten_file_keys.add(file_key)

    def record_erasure(self, metadata: dict[str, Any]) -> None:  # noqa: B027
        """Add to the `metadata` of a rewritten partition the entries that a later erasure requires."""

    def _get_updated_metadata(self, metadata: dict[str, Any]) -> dict[str, Any]:
        self.update_metadata(metadata := copy.deepcopy(metadata))
        return metadata

    def _run_tasks(self, tasks: Mapping[FileKey, Callable[[], None]]) -> None:
        """Run the `tasks` of small partitions concurrently. The task of each larger partition uses the worker pool."""
        with ConcurrentPartitionWriter[None](lambda _: None) as executor:
            for file_key, task in tasks.items():
                partitions = filter(
                    None, map(self.files.partitions.get, [file_key, *self.writer.get_inputs(file_key).values()])
                )
                executor.submit_write(
                    task,
                    all(stored_partition.uncompressed_bytes < SMALL_OBJECT_BYTES for stored_partition in partitions),
                )
