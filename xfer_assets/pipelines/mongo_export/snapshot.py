"""Selects how a `raw` snapshot is produced: by one read, by patching a long read, or by patching a stored snapshot."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from bson import Timestamp

from xfer_assets.datasets.dataset import Dataset
from xfer_assets.datasets.replacement import SOURCE_COUNT_KEY, find_setting_change
from xfer_assets.datasets.stored_partition import StoredPartition
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.engine.progress import ExecutionLimits, ProgressTracker
from xfer_assets.engine.stream import MultiPassPlan, PlanWriter, ReadPlan
from xfer_assets.engine.temporary_directory import create_temporary_directory
from xfer_assets.engine.write_result import WriteResult, get_utc_timestamp
from xfer_assets.errors import CorruptPartitionError, XferError
from xfer_assets.pipelines.mongo_export.identity import find_unpatchable_reason
from xfer_assets.pipelines.mongo_export.plan import (
    SNAPSHOT_GUARANTEE,
    add_export_metadata,
    get_cluster_time,
    plan_export,
)
from xfer_assets.stores.mongo import change_stream
from xfer_assets.stores.mongo.change_stream import ChangeStreamError, HistoryLostError
from xfer_assets.stores.mongo.range_shard import RangeShard, SnapshotExpiredError
from xfer_assets.stores.mongo.reader import CollectionReader

READ_MODE_KEY = "read_mode"
FULL_READ_REASON_KEY = "full_read_reason"
OPLOG_WINDOW_KEY = "oplog_window_hours"
_DOCUMENTS_READ_KEY = "documents_read"


@dataclass
class SnapshotExport:
    """One export of `partition`.

    Attributes:
        settings: The source settings, as a manifest stores them.
        finalize_plan: Adds the replacement rules to a plan, immediately before the plan is written.
        base_dataset: With `incremental`, the dataset whose latest snapshot is patched.
    """

    reader: CollectionReader
    partition: DailyPartition
    limits: ExecutionLimits
    settings: Mapping[str, Any]
    finalize_plan: Callable[[ReadPlan], ReadPlan]
    base_dataset: Dataset | None = None
    _metadata: dict[str, Any] = field(default_factory=dict, init=False)

    def create_plan(self) -> MultiPassPlan:
        if self.base_dataset:
            return MultiPassPlan([], run_passes=partial(self._write_incremental_read, self.base_dataset))
        plan = plan_export(self.reader, self.limits, self.partition)
        return MultiPassPlan(**vars(plan), run_passes=partial(self._write_full_read, plan))

    def _write_incremental_read(
        self, dataset: Dataset, write_plan: PlanWriter, tracker: ProgressTracker
    ) -> WriteResult:
        started_at = get_utc_timestamp()
        try:
            if reason := find_unpatchable_reason(self.reader) or change_stream.find_unavailable_reason(
                self.reader.namespace
            ):
                raise ChangeStreamError(reason)
            window_seconds = change_stream.measure_oplog_window(self.reader.namespace)
            self._metadata[OPLOG_WINDOW_KEY] = window_seconds and round(window_seconds / 3600, 4)
            base_partition, base_time = self._find_base_partition(dataset)
            self._metadata["base_partition"] = base_partition.manifest.write_result.partition_key
            plan = ReadPlan([], metadata={"source": str(self.reader.namespace)}, started_at=started_at)
            plan = add_export_metadata(plan, self.reader, self.partition, self.partition.is_closed)
            return self._write_patched_snapshot(plan, base_partition, base_time, write_plan, tracker)
        except ChangeStreamError as error:
            self._metadata[FULL_READ_REASON_KEY] = error.message
        except CorruptPartitionError as error:
            self._metadata[FULL_READ_REASON_KEY] = f"the stored snapshot is corrupt: {error.message}"
        self._metadata.pop("base_partition", None)
        return self._write_full_read(plan_export(self.reader, self.limits, self.partition), write_plan, tracker)

    def _find_base_partition(self, dataset: Dataset) -> tuple[StoredPartition, Timestamp]:
        """Return the latest snapshot in `dataset` and its time. Raise if its patch could differ from a full read."""
        if not (base_partition := dataset.find_latest_partition(self.partition)):
            raise ChangeStreamError("no snapshot is stored")
        write_result, history_identifiers = base_partition.manifest.write_result, self._get_history_identifiers()
        cluster_time = get_cluster_time(write_result)
        if not (cluster_time and history_identifiers.keys() <= write_result.metadata.keys()):
            raise ChangeStreamError(f"partition {write_result.partition_key} records no change stream position")
        if setting_change := find_setting_change(self.settings, write_result):
            raise ChangeStreamError(f"the source settings have changed: {setting_change}")
        is_in_future = cluster_time > change_stream.get_latest_cluster_time(self.reader.namespace)
        if write_result.metadata["cluster_id"] != history_identifiers["cluster_id"] or is_in_future:
            raise ChangeStreamError(
                f"partition {write_result.partition_key} is of another cluster, or the cluster's hosts have changed"
            )
        if write_result.metadata["collection_uuid"] != history_identifiers["collection_uuid"]:
            raise ChangeStreamError(
                f"{self.reader.namespace} has another UUID: it was dropped, renamed, replaced or resharded"
            )
        base_partition.validate_file_unmodified()
        return base_partition, cluster_time

    def _write_full_read(self, plan: ReadPlan, write_plan: PlanWriter, tracker: ProgressTracker) -> WriteResult:
        cluster_time, shards = get_cluster_time(plan), [shard for shard in plan.shards if isinstance(shard, RangeShard)]
        reason = find_unpatchable_reason(self.reader) if cluster_time else change_stream.NO_SNAPSHOT_REASON
        if cluster_time and self.reader.collection_info["type"] == "collection":
            match = self.reader.build_filter(self.partition)
            change_stream.wait_for_prepared_transactions(self.reader.namespace, match, cluster_time)
        if cluster_time and not reason:
            try:
                strict_shards = [replace(shard, is_snapshot_required=True) for shard in shards]
                return self._write_partition(replace(plan, shards=strict_shards), write_plan, "full")
            except SnapshotExpiredError:  # the upload cannot be read back, so the read starts again
                tracker.row_count = 0
            if not (reason := change_stream.find_unavailable_reason(self.reader.namespace)):
                base_shards = [shard.remove_snapshot(cluster_time) for shard in shards]
                try:
                    return self._write_patched_snapshot(
                        plan, ReadPlan(base_shards, plan.size_bytes), cluster_time, write_plan, tracker
                    )
                except ChangeStreamError as error:
                    raise self._create_patch_error(error) from None
        return self._write_partition(plan, write_plan, "full", reason=reason)

    def _write_patched_snapshot(
        self,
        plan: ReadPlan,
        base_rows: StoredPartition | ReadPlan,
        base_time: Timestamp,
        write_plan: PlanWriter,
        tracker: ProgressTracker,
    ) -> WriteResult:
        """Patch `base_rows`, read at or after `base_time`, and write them as a snapshot with the metadata of `plan`."""
        # These modules import NumPy, which an unpatched read does not require.
        from xfer_assets.datasets.workspace import Workspace
        from xfer_assets.pipelines.mongo_export.patch import SnapshotPatch

        with create_temporary_directory() as directory:
            workspace, read_mode, read_count = Workspace(directory, self.limits.worker_count), "incremental", 0
            if isinstance(base_rows, ReadPlan):
                base_rows = workspace.spool_rows(base_rows, tracker)
                read_mode, read_count = "patched", base_rows.manifest.write_result.row_count
            patch = SnapshotPatch(self.reader, self.reader.build_filter(self.partition), base_time, workspace, tracker)
            snapshot_plan = patch.plan_rows(base_rows)
            metadata = plan.metadata | {
                "cluster_time": {"t": patch.cluster_time.time, "i": patch.cluster_time.inc},
                SOURCE_COUNT_KEY: snapshot_plan.expected_row_count
                if patch.source_count is None
                else patch.source_count,
                _DOCUMENTS_READ_KEY: read_count + patch.reread_count,
            }
            snapshot_plan = replace(
                snapshot_plan,
                metadata=metadata,
                validate_before_commit=plan.validate_before_commit,
                started_at=plan.started_at,
            )
            return self._write_partition(snapshot_plan, write_plan, read_mode)

    def _write_partition(
        self, plan: ReadPlan, write_plan: PlanWriter, read_mode: str, reason: str | None = None
    ) -> WriteResult:
        def record_read_metadata(write_result: WriteResult, previous_result: WriteResult | None) -> None:
            plan.validate_before_commit(write_result, previous_result)
            write_result.metadata.setdefault(_DOCUMENTS_READ_KEY, write_result.read_count)
            is_snapshot = write_result.metadata["guarantee"] == SNAPSHOT_GUARANTEE
            write_result.metadata |= self._get_history_identifiers() if is_snapshot else {"guarantee_reason": reason}

        metadata = {**plan.metadata, READ_MODE_KEY: read_mode, **self._metadata}
        return write_plan(
            self.finalize_plan(replace(plan, metadata=metadata, validate_before_commit=record_read_metadata))
        )

    def _get_history_identifiers(self) -> dict[str, Any]:
        """Return the collection UUID and cluster ID, which identify the change stream of a stored `cluster_time`."""
        return {
            "collection_uuid": change_stream.get_collection_uuid(self.reader.collection_info),
            "cluster_id": change_stream.get_cluster_id(self.reader.namespace),
        }

    def _create_patch_error(self, cause: ChangeStreamError) -> XferError:
        hint = (
            "If the error recurs, increase the server's `minSnapshotHistoryWindowInSeconds`, or the limits in `speed`."
        )
        if isinstance(cause, HistoryLostError):
            hint = "Enlarge the oplog (replSetResizeOplog) to cover the read, or increase the limits in `speed`."
        return XferError(
            f"The read of {self.reader.namespace} exceeded the snapshot history window, and cannot be patched: "
            f"{cause.message}",
            f"Nothing was committed. Rerun the partition. {hint}",
        )
