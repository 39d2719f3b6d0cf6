"""The stored partitions that a restore reads, their order by read time, and their coverage of the source."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Self

from xfer_assets.codec.bson import split_documents
from xfer_assets.datasets.coverage import UNPARTITIONED_KEY, UnpartitionedCounts
from xfer_assets.datasets.dataset import Dataset
from xfer_assets.datasets.manifest import Block
from xfer_assets.datasets.replacement import SOURCE_SETTINGS_KEY
from xfer_assets.datasets.stored_partition import (
    PREVIOUS_FILE_NAME,
    FileShard,
    StoredPartition,
    is_data_file,
    resolve_partition,
)
from xfer_assets.engine.concurrency import map_concurrently
from xfer_assets.engine.partitions import DailyPartition, format_date_ranges
from xfer_assets.engine.stream import ReadPlan
from xfer_assets.engine.write_result import RETAINED_COUNTER, WriteResult
from xfer_assets.errors import NotFoundError, format_count
from xfer_assets.pipelines.mongo_export.rerun import RETAINED_READ_AT_KEY
from xfer_assets.stores.objects import FileInfo, StoragePath


@dataclass(frozen=True)
class RawExport:
    """A `raw` dataset. `files_by_partition` lists the partitions that have a data file, in date order."""

    dataset: Dataset
    files_by_partition: dict[DailyPartition, list[FileInfo]]

    @classmethod
    def from_location(cls, location: StoragePath) -> Self:
        """Return the export at `location`, which is `<destination>/<name>` or one of its asset directories."""
        directories = location.list_directory()[1]
        is_asset_directory = any(directory.name.startswith("dt=") for directory in directories)
        dataset = Dataset((location.parent if is_asset_directory else location) / "raw")
        files_by_partition = {
            DailyPartition.from_key(partition_key): files
            for partition_key, files in sorted(dataset.list_files_by_partition().items())
            if any(is_data_file(file_info) or file_info.location.name == PREVIOUS_FILE_NAME for file_info in files)
        }
        if not files_by_partition:
            raise NotFoundError(
                f"No raw export exists under {location}",
                "Specify <destination>/<name> of a MongoExport, as in s3://lake/exports/orders, "
                "or <destination>/<name>/<collection> of a MongoDatabaseExport.",
            )
        return cls(dataset, files_by_partition)

    def select_range(self, partitions: Sequence[DailyPartition]) -> RestoreSelection:
        def find_partition(partition: DailyPartition) -> StoredPartition | None:
            return resolve_partition(self.files_by_partition.get(partition, []), partition)

        stored_partitions = list(map_concurrently(find_partition, partitions))
        if missing_partitions := [
            partition
            for partition, stored_partition in zip(partitions, stored_partitions, strict=True)
            if not stored_partition
        ]:
            raise NotFoundError(
                f"{self.dataset.root} has no committed export of {format_date_ranges(missing_partitions)}",
                f"The stored partitions are {format_date_ranges(self.files_by_partition)}. --all restores them.",
            )
        return RestoreSelection(list(filter(None, stored_partitions)), self.files_by_partition.keys() - set(partitions))

    def select_latest(self) -> RestoreSelection:
        return self.select_range([max(self.files_by_partition)])

    def select_all(self, *, include_earlier_snapshots: bool) -> RestoreSelection:
        """Select every stored partition, or only the latest snapshot unless `include_earlier_snapshots` is set.

        The latest snapshot contains the whole collection. Earlier snapshots would add the deleted documents.
        """
        latest_selection = self.select_latest()
        if not (include_earlier_snapshots or _is_date_partitioned(latest_selection.write_results[0])):
            return latest_selection
        return self.select_range(list(self.files_by_partition))


@dataclass(frozen=True)
class RestoreSelection:
    """The `partitions` to restore, in date order. `omitted_partitions` are the export's other stored partitions."""

    partitions: Sequence[StoredPartition]
    omitted_partitions: set[DailyPartition]

    @cached_property
    def write_results(self) -> list[WriteResult]:
        return [stored_partition.manifest.write_result for stored_partition in self.partitions]

    @property
    def row_count(self) -> int:
        return sum(write_result.row_count for write_result in self.write_results)

    def plan_newest_first(self) -> list[ReadPlan]:
        """Return plans of all rows, ordered so that the first row of an `_id` is its newest version.

        The newest version is the one that was read last. It may not be in the latest partition, because a document can
        move to an earlier one. The retained rows are at the end of their file, and were read before its other rows.
        """
        time_plan_pairs = []
        for stored_partition, write_result in zip(self.partitions, self.write_results, strict=True):
            retained_start_index = max(0, write_result.row_count - write_result.counters.get(RETAINED_COUNTER, 0))
            retained_read_time = write_result.metadata.get(RETAINED_READ_AT_KEY, write_result.started_at)
            for read_time, row_range in (
                (write_result.started_at, range(retained_start_index)),
                (retained_read_time, range(retained_start_index, write_result.row_count)),
            ):
                if row_range:
                    size_bytes = stored_partition.uncompressed_bytes * len(row_range) // write_result.row_count
                    plan = ReadPlan(list(_iter_row_range_shards(stored_partition, row_range)), size_bytes)
                    time_plan_pairs.append((datetime.fromisoformat(read_time), plan))
        return [plan for _, plan in sorted(time_plan_pairs, key=lambda entry: entry[0], reverse=True)]

    def describe_coverage(self, *, include_gaps: bool) -> Iterator[str]:
        """Yield a sentence for each way in which the selected documents differ from the source's."""
        latest_result = max(
            self.write_results, key=lambda write_result: datetime.fromisoformat(write_result.started_at)
        )
        partitions = [DailyPartition.from_key(write_result.partition_key) for write_result in self.write_results]
        if _is_date_partitioned(latest_result):
            yield from self._describe_dated_coverage(latest_result, partitions, include_gaps)
        else:
            yield f"Source documents in no partition: 0. The snapshot was read at {_format_read_time(latest_result)}."
            if len(partitions) > 1:
                yield "Several snapshots are restored, so documents that were deleted between them are included."
            if self.omitted_partitions:
                yield (
                    f"Snapshots that are not restored: {format_date_ranges(self.omitted_partitions)}. "
                    "To restore documents that exist only in them, pass --day, or --all --keep-newest."
                )
        settings = latest_result.metadata.get(SOURCE_SETTINGS_KEY, {})
        if setting_names := [
            f"`{setting_name}`" for setting_name in ("filter", "pipeline") if settings.get(setting_name)
        ]:
            yield f"The export has a {' and a '.join(setting_names)}: excluded documents are not stored or counted."

    def _describe_dated_coverage(
        self, latest_result: WriteResult, partitions: list[DailyPartition], include_gaps: bool
    ) -> Iterator[str]:
        first_partition = partitions[0]
        if stored_counts := latest_result.metadata.get(UNPARTITIONED_KEY):
            counts = UnpartitionedCounts.from_dict(stored_counts)
            first_partition = min(first_partition, DailyPartition.from_key(counts.start_date))
            qualifier = "at least " * counts.is_truncated
            yield (
                f"Source documents in no partition: {qualifier}{counts.undated_count + counts.before_start_count:,} "
                f"({counts.undated_count:,} undated, {qualifier}{counts.before_start_count:,} before start_date "
                f"{counts.start_date}), as of {_format_read_time(latest_result)}."
            )
        else:
            yield "Source documents in no partition (undated, or before start_date): not recorded."
        if self.omitted_partitions:
            yield f"Stored days that are not restored: {format_date_ranges(self.omitted_partitions)}."
        yesterday = DailyPartition((DailyPartition.get_today(latest_result.metadata.get("timezone", "UTC")) - 1).date)
        if include_gaps and (
            missing_partitions := set(first_partition.get_range(max(partitions[-1], yesterday))) - set(partitions)
        ):
            yield f"Days with no stored partition (not exported, or expired): {format_date_ranges(missing_partitions)}."
        partition_result_pairs = zip(partitions, self.write_results, strict=True)
        if open_partitions := [
            partition
            for partition, write_result in partition_result_pairs
            if write_result.metadata.get("closed") is False
        ]:
            date_ranges = format_date_ranges(open_partitions)
            yield f"Open days, read before they ended, so later documents are absent: {date_ranges}."
        if retained_count := sum(write_result.counters.get(RETAINED_COUNTER, 0) for write_result in self.write_results):
            yield f"Included: {format_count(retained_count, 'retained document')}, deleted from the source."


def _is_date_partitioned(write_result: WriteResult) -> bool:
    return "closed" in write_result.metadata


def _format_read_time(write_result: WriteResult) -> str:
    return f"{datetime.fromisoformat(write_result.started_at):%Y-%m-%d %H:%M %Z}"


@dataclass(frozen=True)
class _RowRangeShard(FileShard):
    """The rows of a BSON shard from `start_index` up to `stop_index`."""

    start_index: int
    stop_index: int

    def _iter_blocks(self) -> Iterator[tuple[Block, bytes]]:
        row_offset = 0
        for block, block_data in super()._iter_blocks():
            rows = split_documents(block_data)[
                max(0, self.start_index - row_offset) : max(0, self.stop_index - row_offset)
            ]
            row_offset += block.row_count
            yield block._replace(row_count=len(rows)), b"".join(rows)


def _iter_row_range_shards(stored_partition: StoredPartition, row_range: range) -> Iterator[FileShard]:
    start_index = 0
    for shard in stored_partition.create_shards():
        stop_index = start_index + sum(block.row_count for block in shard.blocks)
        if row_range.start <= start_index and stop_index <= row_range.stop:
            yield shard
        elif row_range.start < stop_index and start_index < row_range.stop:
            yield _RowRangeShard(
                **vars(shard), start_index=row_range.start - start_index, stop_index=row_range.stop - start_index
            )
        start_index = stop_index
