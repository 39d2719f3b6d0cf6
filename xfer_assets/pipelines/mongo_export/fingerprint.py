"""Detection of source changes after a partition's export, by counts and checksums that the server computes."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Any

from bson import Timestamp

from xfer_assets.datasets.replacement import ID_CHECKSUM_KEY, SOURCE_COUNT_KEY
from xfer_assets.engine.date_template import count_date_selection_stages
from xfer_assets.engine.documents import Document
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.engine.retry import retry_transient_errors
from xfer_assets.engine.stream import ReadPlan
from xfer_assets.engine.write_result import WriteResult
from xfer_assets.errors import TransientError, XferError, format_count
from xfer_assets.pipelines.mongo_export.edits import EditDetector
from xfer_assets.pipelines.mongo_export.identity import find_key_fields
from xfer_assets.pipelines.mongo_export.plan import get_cluster_time
from xfer_assets.stores.mongo.reader import CollectionReader

RECENT_UPDATES_KEY = "recent_updates"
# The server computes the checksum in about 2.4 microseconds per document. Above this row count, it is computed only
# for a collection with a TTL index.
MAX_CHECKSUM_ROWS = 100_000
# A writer's clock may lag this host's, and a write may commit long after its timestamp was generated.
_CLOCK_SKEW_MARGIN = timedelta(hours=1)
# The modulus keeps the sum within 64 bits, where it is exact and independent of the order of documents.
_ID_HASH_EXPRESSION = {"$mod": [{"$toHashedIndexKey": "$_id"}, 2**31 - 1]}


@dataclass(frozen=True)
class SourceFingerprinter:
    """Summarizes the source documents of `partition`. `pipeline_template` is the unrendered `source.pipeline`."""

    source: CollectionReader
    partition: DailyPartition
    pipeline_template: list[Document]
    updated_field: str | None

    @retry_transient_errors
    def add_to_plan(self, plan: ReadPlan) -> ReadPlan:
        """Return `plan`, extended to record the values that `find_change` compares.

        The recorded values never reflect a later state of the source than the read does.
        """
        cluster_time, metadata = get_cluster_time(plan), dict(plan.metadata)
        if count_date_selection_stages(self.pipeline_template):
            metadata[SOURCE_COUNT_KEY] = self._count_documents(cluster_time)
        if updated_field := self.updated_field:
            self.source.validate_date_field(updated_field, "updated_field")
            min_update_time = datetime.fromisoformat(plan.started_at) - _CLOCK_SKEW_MARGIN
            update_sum = self._sum_update_times(updated_field, min_update_time, cluster_time)
            metadata[RECENT_UPDATES_KEY] = {
                "field": updated_field,
                "since": min_update_time.isoformat(),
                "sum": update_sum,
            }
        has_ttl_index = any("expireAfterSeconds" in index for index in self.source.indexes)
        if not self._has_unmasked_identity() or (metadata[SOURCE_COUNT_KEY] > MAX_CHECKSUM_ROWS and not has_ttl_index):
            return replace(plan, metadata=metadata)

        # The checksum scans the partition. At a snapshot it can do so concurrently with the read.
        executor = ThreadPoolExecutor(1)
        checksum_future = executor.submit(self._find_id_checksum, cluster_time)
        executor.shutdown(wait=not cluster_time)

        def record_checksum(write_result: WriteResult, previous_result: WriteResult | None) -> None:
            plan.validate_before_commit(write_result, previous_result)
            write_result.metadata[ID_CHECKSUM_KEY] = checksum_future.result()

        return replace(plan, metadata=metadata, validate_before_commit=record_checksum)

    @retry_transient_errors
    def find_change(self, write_result: WriteResult, edit_detector: EditDetector) -> str | None:
        """Describe a change since `write_result` that a rerun would apply, or return None."""
        metadata = write_result.metadata
        if metadata.get("closed") is False:
            return None
        source_count, stored_count = self._count_documents(), metadata[SOURCE_COUNT_KEY]
        # A rerun distinguishes deleted from moved documents, and records the new count. It fails without row identity.
        if source_count < stored_count and not self._has_unmasked_identity():
            return None
        if source_count != stored_count:
            return f"the source has {format_count(source_count, 'document')}, and had {stored_count:,}"
        if (
            source_count
            and (stored_checksum := metadata.get(ID_CHECKSUM_KEY))
            and self._find_id_checksum() not in (None, stored_checksum)
        ):
            return "the `_id` checksum of the source has changed, although its document count has not"
        if (
            source_count
            and (updated_field := self.updated_field)
            and self._has_newer_updates(updated_field, write_result)
        ):
            return f"documents have a newer `{updated_field}`"
        if not (source_count and self.source.date_field and (snapshot_time := get_cluster_time(write_result))):
            return None
        # In a collection that was restored or migrated since, every document has a later write.
        if metadata.get("collection_uuid", "") != edit_detector.get_collection_uuid():
            return None
        is_edited = edit_detector.has_edit(self.partition, self.source.build_filter(self.partition), snapshot_time)
        return "the change stream has later writes to its documents" if is_edited else None

    def _has_newer_updates(self, updated_field: str, write_result: WriteResult) -> bool:
        recent_updates = write_result.metadata.get(RECENT_UPDATES_KEY, {})
        if recent_updates.get("field") != updated_field:  # the export predates this `updated_field` setting
            recent_updates = {"since": write_result.started_at, "sum": "0"}
        return bool(
            self._sum_update_times(updated_field, datetime.fromisoformat(recent_updates["since"]))
            != recent_updates["sum"]
        )

    def _has_unmasked_identity(self) -> bool:
        """Return whether rows have key fields and `mask` does not cover `_id`.

        A masked `_id` cannot be looked up in the source, and its unkeyed checksum must not be stored.
        """
        return bool(find_key_fields(self.source)) and not self.source.id_mask_actions

    def _aggregate_partition(self, stage: Document, cluster_time: Timestamp | None) -> Any:
        match = self.source.build_filter(self.partition)
        stages = [{"$match": match}]
        if stage_count := count_date_selection_stages(self.pipeline_template):
            stages = replace(self.source, pipeline=self.source.pipeline[:stage_count]).build_stages(match)
        return self.source.aggregate_value([*stages, stage], cluster_time)

    def _count_documents(self, cluster_time: Timestamp | None = None) -> int:
        return int(self._aggregate_partition({"$count": "value"}, cluster_time))

    @retry_transient_errors
    def _find_id_checksum(self, cluster_time: Timestamp | None = None) -> str | None:
        """Return the sum of the hashes of `_id` at `cluster_time`, or None if the server has no $toHashedIndexKey."""
        stage = {"$group": {"_id": None, "value": {"$sum": _ID_HASH_EXPRESSION}}}
        try:
            return str(int(self._aggregate_partition(stage, cluster_time)))
        except TransientError:
            raise
        except XferError:
            return None

    def _sum_update_times(
        self, updated_field: str, min_update_time: datetime, cluster_time: Timestamp | None = None
    ) -> str:
        """Return the sum of the `updated_field` timestamps after `min_update_time`. Any later update changes it."""
        date_field, timezone = self.source.get_date_field(updated_field), self.partition.timezone
        milliseconds = {"$toDecimal": date_field.build_milliseconds_expression(timezone)}
        recent_filter = date_field.build_range_filter(min_update_time + timedelta(milliseconds=1), None, timezone)
        stages: list[Document] = [
            {"$match": {"$and": [self.source.build_filter(self.partition), recent_filter]}},
            {"$group": {"_id": None, "value": {"$sum": milliseconds}}},
        ]
        return str(self.source.aggregate_value(stages, cluster_time))
