"""The stages of loading one partition: convert and count, rank the keys, write, and finalize.

Each stage is a task over serializable shards that contain no secrets. Stages exchange data only through
`work_directory`, which may be any `StoragePath`. The target is first modified by `prepare_writer`, after
the rejected row count has been checked against the error limit.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, fields
from fractions import Fraction
from functools import cached_property, partial
from itertools import batched, pairwise
from textwrap import indent, wrap
from typing import Any, ClassVar

from xxhash import xxh3_64_intdigest

from xfer_assets.datasets.dataset import Dataset
from xfer_assets.datasets.replacement import SOURCE_COUNT_KEY
from xfer_assets.engine.documents import Document
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.engine.progress import ExecutionLimits, ProgressTracker
from xfer_assets.engine.retry import retry_transient_errors
from xfer_assets.engine.shards import Batch
from xfer_assets.engine.stages import ShardTask, Stage
from xfer_assets.engine.stream import ReadPlan
from xfer_assets.engine.write_result import WriteResult, get_utc_timestamp
from xfer_assets.errors import XferError, format_count, format_run_option
from xfer_assets.formats import ndjson
from xfer_assets.pipelines.load import spill
from xfer_assets.pipelines.load.deduplication import HASH_PREFIX_COUNT, HashBucket, TableSlice, find_bucket_duplicates
from xfer_assets.pipelines.load.obsolete_rows import iter_obsolete_row_ids
from xfer_assets.pipelines.load.partition_order import PartitionOrder
from xfer_assets.pipelines.load.source import FILES_FINGERPRINT_KEY
from xfer_assets.pipelines.load.spill import MAX_PREVIEW_REJECTS, RejectsShard, SpillFile
from xfer_assets.pipelines.load.state import COLUMNS_FINGERPRINT_KEY, LoadStateStore
from xfer_assets.pipelines.load.target import LoadTarget, TargetWriter
from xfer_assets.stores.mongo.range_shard import OFF_SNAPSHOT_COUNTER
from xfer_assets.stores.objects import FileInfo, StoragePath

ROWS_PER_BUCKET = 200_000
_DELETE_BATCH_ROWS = 10_000
_STORED_METADATA_KEYS = (FILES_FINGERPRINT_KEY, SOURCE_COUNT_KEY, "closed")


@dataclass(frozen=True)
class ErrorLimit:
    """Limits on rejected rows. If `max_records` and `max_fraction` are both set, the lower limit applies."""

    max_records: int | None = 0
    max_fraction: float | None = None

    def get_max_rejected_rows(self, read_count: int) -> int:
        max_by_fraction = (
            read_count if self.max_fraction is None else math.floor(Fraction(str(self.max_fraction)) * read_count)
        )
        return max_by_fraction if self.max_records is None else min(max_by_fraction, self.max_records)


@dataclass(frozen=True)
class _SourceSummary:
    """The fields of the source's `ReadPlan` that later stages use."""

    size_bytes: int = 0
    expected_row_count: int | None = None
    metadata: dict[str, Any] = field(default_factory=dict)
    force: bool = False


@dataclass
class PartitionLoadJob:
    """A `MultiStageJob` that loads `partition` into `target`. The caller holds the target's lease.

    The public fields are derived from the pipeline's settings. The private fields are the job's state.
    """

    stage_names: ClassVar[tuple[str, ...]] = ("convert", "rank", "write")

    partition: DailyPartition
    target: LoadTarget
    state_store: LoadStateStore
    work_directory: StoragePath
    limits: ExecutionLimits
    error_limit: ErrorLimit
    rejects_dataset: Dataset | None
    column_types: dict[str, str]
    _started_at: str = field(default_factory=get_utc_timestamp)
    _source_plan: _SourceSummary = field(default_factory=_SourceSummary)
    _spill_files: list[SpillFile] = field(default_factory=list)
    _conversion_counters: Counter[str] = field(default_factory=Counter)
    _was_empty: bool = False
    _writer: TargetWriter | None = None  # remains None if the error limit is exceeded

    def export_state(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self) if field.name.startswith("_")}

    def restore_state(self, state: dict[str, Any]) -> None:
        for attribute_name in self.export_state():
            setattr(self, attribute_name, state[attribute_name])

    def create_task(self, stage_name: str, is_resumed: bool = False) -> ShardTask:
        if stage_name == "convert":
            overlap_detector = self._partition_order.create_overlap_detector()
            validator = retry_transient_errors(self.target.create_row_validator)(self.partition)
            return partial(spill.spill_shard, self.target, self.work_directory, self._seed, overlap_detector, validator)
        if stage_name == "rank":
            return find_bucket_duplicates
        writer = self._writer.create_resumed_writer() if self._writer and is_resumed else self._writer
        return partial(spill.load_spill_file, self.target, writer, self.work_directory, self.limits)

    def convert(self, source_plan: ReadPlan) -> Stage:
        self._source_plan = _SourceSummary(
            source_plan.size_bytes, source_plan.expected_row_count, source_plan.metadata, source_plan.force
        )
        self._was_empty = retry_transient_errors(self.target.is_empty)()
        self._find_overwritten_pipelines()  # fail before the conversion if possible
        if self.rejects_dataset:
            # Fail before the load if the `rejects` location is inaccessible.
            self.rejects_dataset.get_partition_directory(self.partition).list_directory()
        return Stage(enumerate(source_plan.shards), source_plan.size_bytes)

    def rank(self, conversion_output: Iterable[SpillFile | Batch]) -> Stage:
        """Return the stage that finds duplicate keys. Its results are duplicate row counts."""
        conversion_results = list(conversion_output)
        self._spill_files = [
            conversion_result for conversion_result in conversion_results if isinstance(conversion_result, SpillFile)
        ]
        for conversion_result in conversion_results:
            if isinstance(conversion_result, Batch):
                self._conversion_counters.update(conversion_result.counters)
        is_snapshot = self._conversion_counters.pop(OFF_SNAPSHOT_COUNTER, None) is None
        if is_snapshot and self._source_plan.expected_row_count not in (None, self._read_count):
            raise XferError(
                f"Row count mismatch in partition {self.partition}: "
                f"expected {self._source_plan.expected_row_count:,}, read {self._read_count:,}",
                "The target was not changed. Rerun the partition.",
            )
        return Stage(self._iter_buckets(self._bucket_ranges), self._size_bytes)

    def write(self, duplicate_counts: Iterable[int]) -> Stage:
        """Return the write stage. If the error limit is exceeded, it only collects rejects, and `finalize` raises."""
        target = self.target
        rejected_count = sum(spill_file.rejected_count for spill_file in self._spill_files)
        rejected_count += 0 if target.last_write_wins else sum(duplicate_counts)
        if rejected_count <= self.error_limit.get_max_rejected_rows(self._read_count):
            self._prepare_target(has_rows=rejected_count < self._read_count)
        is_serial = retry_transient_errors(target.requires_serial_writes)()
        return Stage(self._iter_write_shards(), self._size_bytes, is_throttled=True, is_serial=is_serial)

    def finalize(self, spill_results: Iterable[spill.SpillWriteResult]) -> WriteResult:
        target, reject_shards = self.target, []
        write_result = WriteResult(self.partition.key, str(target), started_at=self._started_at)
        write_result.expected_row_count, write_result.metadata = self._read_count, dict(self._source_plan.metadata)
        if ignored_columns := dict.fromkeys(
            column_name for spill_file in self._spill_files for column_name in spill_file.ignored_columns
        ):
            write_result.metadata["ignored_columns"] = ", ".join(ignored_columns)[:200]
        write_result.add_batch(0, 0, {"rejected": 0, "superseded": 0, **self._conversion_counters})
        for spill_result in spill_results:
            write_result.add_batch(
                spill_result.written_count, spill_result.size_bytes, {"superseded": spill_result.superseded_count}
            )
            if spill_result.rejects:
                write_result.counters["rejected"] += spill_result.rejects.row_count
                reject_shards.append(spill_result.rejects)
        written_status = (
            f"The other {format_count(write_result.row_count, 'row was', 'rows were')} written to {target}."
        )
        self._enforce_error_limit(
            write_result, reject_shards, written_status if self._writer else f"{target} was not changed."
        )
        write_result.finished_at = get_utc_timestamp()
        metadata = {key: write_result.metadata[key] for key in _STORED_METADATA_KEYS if key in write_result.metadata}
        metadata[COLUMNS_FINGERPRINT_KEY] = self.state_store.store_column_types(
            self.column_types, target.max_state_bytes
        )
        self.state_store.mark_finished(self.partition, write_result, metadata)
        return write_result

    @property
    def _read_count(self) -> int:
        return sum(spill_file.read_count for spill_file in self._spill_files)

    @property
    def _size_bytes(self) -> int:
        return max(self._source_plan.size_bytes, sum(spill_file.size_bytes for spill_file in self._spill_files))

    @property
    def _seed(self) -> int:
        return xxh3_64_intdigest(f"{self.state_store.pipeline_name}/{self.partition}".encode())

    @property
    def _partition_order(self) -> PartitionOrder:
        return PartitionOrder(self.partition, self.target, self.state_store)

    @property
    def _overlapping_pipelines(self) -> set[str]:
        return {pipeline_name for spill_file in self._spill_files for pipeline_name in spill_file.overlapping_pipelines}

    def _find_overwritten_pipelines(self) -> list[str]:
        if self._was_empty:  # the rows of all later partitions were deleted
            return list(self._partition_order.get_newer_partition_keys())
        return self._partition_order.find_overwritten_pipelines(self._overlapping_pipelines, self._source_plan.force)

    def _prepare_target(self, has_rows: bool) -> None:
        """Run the checks that `force` overrides, record the start, and make the first change to the target."""
        target, partition, force = self.target, self.partition, self._source_plan.force
        overwritten_pipelines, is_retry = self._find_overwritten_pipelines(), self.state_store.has_started(partition)
        if not (has_rows or force) and retry_transient_errors(target.has_rows_to_delete)(partition):
            consequence = (
                "`before: drop` would delete all rows of"
                if target.is_dropped_before_load
                else "`before.remove` would delete the matching rows of"
            )
            raise XferError(
                f"The source has no row to load, so {consequence} {target}",
                f"Check the source. If the partition is intentionally empty, {format_run_option('force')}.",
            )
        may_have_obsolete_rows = is_retry and not (self._was_empty or target.deletes_before_load)
        if (
            may_have_obsolete_rows
            and not force
            and (obsolete_count := self._process_obsolete_rows(should_delete=False))
        ):
            raise XferError(
                f"An earlier run of {partition} wrote rows without a key to {target}, and {obsolete_count:,} of them "
                "no longer match the source: a row or a column's type has changed, or a file was removed",
                f"The target was not changed. To replace those rows, {format_run_option('force')}. "
                "To update rows on every run, set `key` and `write_mode: replace`.",
            )
        self.state_store.mark_started(partition, overwritten_pipelines)
        key_samples = (spill_file.key_sample for spill_file in self._spill_files)
        self.state_store.add_key_samples(key_samples, self._overlapping_pipelines, target.key_sample_size)
        if may_have_obsolete_rows and force:
            self._process_obsolete_rows(should_delete=True)
        self._writer = retry_transient_errors(target.prepare_writer)(partition, is_retry)

    @retry_transient_errors
    def _process_obsolete_rows(self, should_delete: bool) -> int:
        """Return the count of stored keyless rows that the source no longer contains. `should_delete` deletes them."""
        if not (store := self.target.open_keyless_rows(self.partition)):
            return 0
        row_count, prefix_ranges = 0, self._bucket_ranges or [(0, HASH_PREFIX_COUNT)]
        for prefix_range, bucket in zip(prefix_ranges, self._iter_buckets(prefix_ranges), strict=True):
            obsolete_ids = iter_obsolete_row_ids(store, bucket, prefix_range, self._seed)
            for row_ids in batched(obsolete_ids, _DELETE_BATCH_ROWS, strict=False):
                row_count += len(row_ids)
                if should_delete:
                    store.delete_rows(row_ids)
        return row_count

    def _list_work_files(self) -> dict[str, FileInfo]:
        return {file_info.location.name: file_info for file_info in self.work_directory.list_directory()[0]}

    def _iter_buckets(self, prefix_ranges: list[tuple[int, int]]) -> Iterator[HashBucket]:
        file_infos_by_name = self._list_work_files()
        tables = [
            (file_infos_by_name[f"{spill_file.name}.keys"], memoryview(spill_file.bucket_offsets).cast("I"))
            for spill_file in self._spill_files
        ]
        for start_prefix, end_prefix in prefix_ranges:
            slices = [
                TableSlice(file_info, offsets[start_prefix], offsets[end_prefix] - offsets[start_prefix])
                for file_info, offsets in tables
            ]
            yield HashBucket(slices, self.work_directory / f"{start_prefix}.ranks")

    @cached_property
    def _bucket_ranges(self) -> list[tuple[int, int]]:
        """The half-open range of hash prefixes of each bucket."""
        bucket_count = min(HASH_PREFIX_COUNT, math.ceil(self._read_count / ROWS_PER_BUCKET))
        return list(
            pairwise([*(HASH_PREFIX_COUNT * index // bucket_count for index in range(bucket_count)), HASH_PREFIX_COUNT])
        )

    def _iter_write_shards(self) -> Iterator[tuple[str, list[TableSlice]]]:
        file_infos_by_name = self._list_work_files()
        next_offsets = dict.fromkeys(self._bucket_ranges, 0)
        for spill_file in self._spill_files:
            offsets, slices = memoryview(spill_file.bucket_offsets).cast("I"), []
            for (start_prefix, end_prefix), start_index in next_offsets.items():
                slices.append(
                    TableSlice(
                        file_infos_by_name.get(f"{start_prefix}.ranks"),
                        start_index,
                        offsets[end_prefix] - offsets[start_prefix],
                    )
                )
                next_offsets[start_prefix, end_prefix] += slices[-1].record_count
            yield spill_file.name, slices

    def _enforce_error_limit(
        self, write_result: WriteResult, reject_shards: list[RejectsShard], target_status: str
    ) -> None:
        """Store `reject_shards`, replacing an earlier run's, and raise if their row count exceeds `error_limit`."""
        rejected_count, read_count = write_result.counters["rejected"], write_result.expected_row_count or 0
        preview_rejects = [reject for shard in reject_shards for reject in shard.preview_rows][:MAX_PREVIEW_REJECTS]
        location_hint = "Set `rejects` to store all rejected rows."
        if self.rejects_dataset:
            plan = ReadPlan(reject_shards, expected_row_count=rejected_count)
            tracker = ProgressTracker(ExecutionLimits())
            rejects_result = self.rejects_dataset.write(
                self.partition, plan, ndjson.NdjsonFormat("plain"), "none", tracker
            )
            write_result.metadata["rejects"] = rejects_result.location
            location_hint = f"The rejected rows are in {rejects_result.location}."
        if rejected_count > (max_rejected_count := self.error_limit.get_max_rejected_rows(read_count)):
            raise XferError(
                f"{rejected_count:,} of {format_count(read_count, 'row was', 'rows were')} rejected, "
                f"and `error_limit` allows {max_rejected_count:,}. "
                + " ".join(map(format_reject, preview_rejects[:3])),
                f"{target_status} Fix the rejected rows, or increase `error_limit`. {location_hint}",
            )
        if preview_rejects:
            write_result.metadata["first_reject"] = format_reject(preview_rejects[0])
            # A Markdown code block displays the values literally, but the UI does not wrap its lines.
            wrapped_rejects = (wrap(format_reject(reject), 50, break_on_hyphens=False) for reject in preview_rejects)
            preview_text = "\n\n".join(indent("\n".join(wrapped_lines), "    ") for wrapped_lines in wrapped_rejects)
            write_result.display_metadata["preview"] = f"The first rejected rows:\n\n{preview_text}"


def format_reject(reject: Document) -> str:
    location_parts = [reject["file"], reject["line"] and f"line {reject['line']}"]
    location_parts.append(reject["column"] and f"column {reject['column']}")
    description = f"{', '.join(filter(None, location_parts))}: {reject['reason'].rstrip('.')}."
    return " ".join(description.splitlines())
