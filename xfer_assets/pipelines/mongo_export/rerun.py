"""Replacement of a stored `raw` partition without loss: a merge by `_id`, or an error."""

from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from xfer_assets.datasets.dataset import Dataset, MergePlan
from xfer_assets.datasets.replacement import (
    ALLOW_SHRINK_HINT,
    ID_CHECKSUM_KEY,
    SOURCE_SETTINGS_KEY,
    find_setting_change,
    validate_replacement,
    validate_settings,
)
from xfer_assets.datasets.stored_partition import StoredPartition
from xfer_assets.datasets.verification import verify_file
from xfer_assets.engine.documents import ID_KEY
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.engine.progress import ExecutionLimits
from xfer_assets.engine.stream import ReadPlan
from xfer_assets.engine.temporary_directory import create_temporary_directory
from xfer_assets.engine.write_result import RETAINED_COUNTER, WriteResult
from xfer_assets.errors import CorruptPartitionError, XferError, format_count
from xfer_assets.pipelines.mongo_export.plan import get_cluster_time
from xfer_assets.stores.mongo.connection import Namespace

DROPPED_COUNTER = "dropped"
RETAINED_READ_AT_KEY = "retained_read_at"  # the start of the latest read that returned a retained document


@dataclass
class RawReplacement:
    """One write of a `raw` partition.

    Attributes:
        plan: The plan that reads the source.
        key_fields: The fields that identify a row. If empty, the stored rows are not merged.
        derived_datasets: The datasets that are built from `raw`, and are the only copy when it is missing.
        is_id_hashed: Whether `mask` hashes `_id`, so that the stored values cannot be looked up in the source.
    """

    plan: ReadPlan
    partition: DailyPartition
    namespace: Namespace
    settings: Mapping[str, Any]
    key_fields: tuple[str, ...]
    derived_datasets: Sequence[Dataset]
    limits: ExecutionLimits
    is_date_partitioned: bool
    should_retain: bool
    allow_shrink: bool
    is_id_hashed: bool = False
    _is_merged: bool = field(default=False, init=False)

    def create_plan(self) -> MergePlan:
        metadata = {**self.plan.metadata, SOURCE_SETTINGS_KEY: self.settings}
        plan = replace(self.plan, metadata=metadata, validate_before_commit=self._validate_before_commit)
        return MergePlan(**vars(plan), merge_with=self._merge_with)

    def _merge_with(self, stored_partition: StoredPartition) -> Generator[ReadPlan]:
        if not self.allow_shrink:
            validate_settings(self.settings, stored_partition.manifest.write_result)
        if not self.key_fields:
            if not self.allow_shrink:
                try:
                    verify_file(stored_partition, self.limits)
                except CorruptPartitionError as error:
                    raise _create_corruption_error(error) from None
            yield self.plan
            return

        # These modules import NumPy, which a first export does not require.
        from xfer_assets.datasets.merge import PartitionMerge
        from xfer_assets.pipelines.mongo_export.deleted_documents import DeletedDocumentHandler

        # A time series has no index on `_id`, and its documents cannot move to another partition.
        can_look_up_ids = self.key_fields == ID_KEY and not find_setting_change(
            self.settings, stored_partition.manifest.write_result
        )
        should_write = self.should_retain and not self.allow_shrink
        handler = DeletedDocumentHandler(
            self.namespace if can_look_up_ids and not self.is_id_hashed else None,
            get_cluster_time(self.plan),
            RETAINED_COUNTER if should_write else DROPPED_COUNTER,
            should_write,
        )
        with create_temporary_directory() as directory:
            merge = PartitionMerge(stored_partition, directory, self.limits, self.key_fields)
            yield replace(self.plan, shards=merge.track_shards(self.plan.shards))
            try:
                stored_partition.validate_file_unmodified()
                unmatched_plan = merge.plan_unmatched_rows(handler)
            except CorruptPartitionError as error:
                if self.allow_shrink:
                    return
                raise _create_corruption_error(error) from None
            if unmatched_plan.shards and self.is_id_hashed and can_look_up_ids and should_write:
                raise XferError(
                    f"{self.namespace} no longer returns some stored documents of partition {self.partition.key}. "
                    "Because `mask` hashes `_id`, deleted documents, which are retained, "
                    "cannot be distinguished from documents that moved to another partition",
                    f"{ALLOW_SHRINK_HINT} With `on_delete: drop`, every rerun drops them.",
                )
            yield unmatched_plan
        self._is_merged = True

    def _validate_before_commit(self, write_result: WriteResult, previous_result: WriteResult | None) -> None:
        self.plan.validate_before_commit(write_result, previous_result)
        dropped_count = 0
        if not (previous_result and previous_result.sha256):
            if previous_result and not self.allow_shrink:
                raise XferError(
                    "The partition exists, but its manifest is missing or corrupt, or disagrees with the data file. "
                    f"Partition {self.partition.key} may contain documents that were deleted from {self.namespace}",
                    ALLOW_SHRINK_HINT,
                )
            for dataset in self.derived_datasets:
                dropped_count = max(dropped_count, self._validate_derived_partition(dataset, write_result))
        elif not self._is_merged:
            validate_replacement(
                write_result, previous_result, self.allow_shrink, is_date_partitioned=self.is_date_partitioned
            )
            dropped_count = max(0, previous_result.row_count - write_result.row_count)
        if (retained_count := write_result.counters.setdefault(RETAINED_COUNTER, 0)) and previous_result:
            is_unchanged = retained_count == previous_result.counters.get(RETAINED_COUNTER)
            previous_read_time = previous_result.metadata.get(RETAINED_READ_AT_KEY) if is_unchanged else None
            write_result.metadata[RETAINED_READ_AT_KEY] = previous_read_time or previous_result.started_at
        write_result.counters.setdefault(DROPPED_COUNTER, dropped_count)

    def _validate_derived_partition(self, dataset: Dataset, write_result: WriteResult) -> int:
        """Return the number of rows that a rebuild from `write_result` drops from `dataset`.

        Raise if rows would be dropped and neither `allow_shrink` nor `on_delete` permits it.
        """
        try:
            if not (derived_partition := dataset.find_partition(self.partition)):
                return 0
            deleted_count = self._count_deleted_documents(derived_partition, write_result)
        except CorruptPartitionError as error:
            if self.allow_shrink:
                return 0
            raise XferError(
                f"`raw` is missing, and the only copy cannot be compared with the source: {error.message}",
                ALLOW_SHRINK_HINT,
            ) from None
        derived_result = derived_partition.manifest.write_result
        directory = dataset.get_partition_directory(self.partition)
        if self.allow_shrink:
            return max(deleted_count or 0, derived_result.row_count - write_result.row_count)
        if write_result.row_count < derived_result.row_count:
            raise XferError(
                f"`raw` is missing, and the source now returns {format_count(write_result.row_count, 'document')}, "
                f"but {directory} has {derived_result.row_count:,}",
                ALLOW_SHRINK_HINT,
            )
        validate_replacement(write_result, derived_result, False, is_date_partitioned=self.is_date_partitioned)
        if self.should_retain and deleted_count != 0:
            documents_text = format_count(deleted_count, "document") if deleted_count else "some documents"
            cause_text = "could not be found in" if deleted_count else "may have been deleted from"
            raise XferError(
                f"`raw` is missing, and {documents_text} of {directory} {cause_text} the source", ALLOW_SHRINK_HINT
            )
        return deleted_count or 0

    def _count_deleted_documents(self, derived_partition: StoredPartition, write_result: WriteResult) -> int | None:
        """Count the rows of `derived_partition` that the source lacks. Return None if they cannot be looked up."""
        from xfer_assets.pipelines.mongo_export.deleted_documents import DeletedDocumentHandler
        from xfer_assets.pipelines.mongo_export.derived_ids import count_deleted_documents

        derived_result, checksum = derived_partition.manifest.write_result, write_result.metadata.get(ID_CHECKSUM_KEY)
        if (
            not (self.key_fields and derived_result.row_count)
            or derived_result.metadata.get("made_from") == write_result.sha256
        ):
            return 0
        if checksum and derived_result.metadata.get(ID_CHECKSUM_KEY) == checksum:
            return 0
        if self.is_id_hashed or self.key_fields != ID_KEY:  # a time series has no index on `_id`
            return None
        handler = DeletedDocumentHandler(
            self.namespace, get_cluster_time(self.plan), DROPPED_COUNTER, should_write=True
        )
        return count_deleted_documents(derived_partition, handler, self.limits)


def _create_corruption_error(error: XferError) -> XferError:
    return XferError(
        f"The stored partition may be the only copy of its documents, and cannot be read: {error.message}",
        ALLOW_SHRINK_HINT,
    )
