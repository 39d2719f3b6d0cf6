"""Reads a daily partition of a collection in parallel ranges, at one snapshot if the server supports it."""

import math
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from typing import Any

import bson
from bson import ObjectId, Timestamp
from pymongo import ReadPreference
from pymongo.errors import OperationFailure

from xfer_assets.codec.masking import Mask
from xfer_assets.engine.documents import Document
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.engine.progress import ExecutionLimits
from xfer_assets.engine.retry import retry_transient_errors
from xfer_assets.engine.stream import ReadPlan
from xfer_assets.engine.write_result import get_utc_timestamp
from xfer_assets.errors import XferError
from xfer_assets.stores.mongo import ranges
from xfer_assets.stores.mongo.connection import TRANSIENT_CODES, Namespace, translate_errors
from xfer_assets.stores.mongo.date_formats import MIN_DATE, DateField, DateFormat, EpochDateField, create_date_field
from xfer_assets.stores.mongo.query import suggest_field_names, validate_field_names, validate_filter_types
from xfer_assets.stores.mongo.range_shard import (
    BATCH_BYTES,
    SNAPSHOT_EXPIRED_CODES,
    RangeShard,
    build_read_concern,
)
from xfer_assets.stores.mongo.snapshot import ReadPoint, get_last_write_time, wait_for_read_point
from xfer_assets.stores.mongo.stable_scan import ScanGuard, has_search_operator, is_id_order_required

SHARD_BYTES = 16 << 20
# Without a snapshot, a partition with at least this fraction of the collection is read in `_id` ranges.
_MIN_ID_SCAN_FRACTION = 0.25
_MAX_SHARD_COUNT = 5000
_MIN_OBJECT_ID = ObjectId(bytes(12))
DEFAULT_DOCUMENT_BYTES = 1000
# Stages whose output for a document does not depend on the other documents in the range.
_COUNT_PRESERVING_STAGES = {"$addFields", "$set", "$unset", "$project", "$replaceRoot", "$replaceWith"}
_PER_DOCUMENT_STAGES = _COUNT_PRESERVING_STAGES | {"$match", "$unwind", "$redact", "$lookup", "$graphLookup"}


@dataclass
class CollectionReader:
    """Reads the documents of `namespace` that match `filter`. It caches metadata, so create one instance per run."""

    namespace: Namespace
    date_field: str | None = None
    filter: Document = field(default_factory=dict)
    projection: Document = field(default_factory=dict)
    pipeline: list[Document] = field(default_factory=list)
    date_format: DateFormat | None = None
    mask: Mask = field(default_factory=dict)
    _date_fields_by_name: dict[str, DateField] = field(default_factory=dict, init=False)
    _validated_date_fields: set[str] = field(default_factory=set, init=False)
    _last_write_time: Timestamp | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        if self.mask:
            self.namespace = replace(self.namespace, has_masked_fields=True)

    @property
    def id_mask_actions(self) -> set[str]:
        """The actions of `mask` on `_id` or on its fields."""
        return {action for path, action in self.mask.items() if path.partition(".")[0] == "_id"}

    @cached_property
    def collection_info(self) -> Document:
        """Return the collection's type and options.

        Raise if the collection is missing, or if a setting has a mismatched type or a misspelt field name.
        """
        collection_info = self.namespace.get_collection_info()
        leading_match = self.pipeline[0].get("$match", {}) if self.pipeline else {}
        with translate_errors(self.namespace):
            collection = self.namespace.get_collection()
            validate_filter_types(
                collection, {"$and": [self.filter, leading_match]}, should_redact_values=bool(self.mask)
            )
            validate_field_names(collection, self.filter, self.projection, leading_match)
        return collection_info

    @cached_property
    def indexes(self) -> list[Document]:
        if self.collection_info["type"] == "view":
            return []
        with translate_errors(self.namespace):
            return [dict(index) for index in self.namespace.get_collection().list_indexes()]

    @cached_property
    def is_date_indexed(self) -> bool:
        options = self.collection_info["options"]
        if self.date_field in ("_id", options.get("timeseries", {}).get("timeField")):
            return True
        return self._date_index_name is not None

    @cached_property
    def _date_index_name(self) -> str | None:
        date_indexes = [
            index
            for index in self.indexes
            if next(iter(index["key"].items())) in ((self.date_field, 1), (self.date_field, -1))
            and not (index.get("hidden") or index.get("partialFilterExpression"))
        ]
        return min(date_indexes, key=lambda index: len(index["key"]))["name"] if date_indexes else None

    @cached_property
    def _has_object_id_dates(self) -> bool:
        """Return whether `date_field` is an `_id` of ObjectIds, as opposed to dates."""
        if self.date_field != "_id" or self.date_format:
            return False
        has_date_ids = self.count_documents({"_id": {"$gte": MIN_DATE}}, limit=1)
        return not has_date_ids or bool(self.count_documents({"_id": {"$gte": _MIN_OBJECT_ID}}, limit=1))

    def build_filter(self, first_partition: DailyPartition, last_partition: DailyPartition | None = None) -> Document:
        """Return the filter for `first_partition`, or for the inclusive range up to `last_partition`."""
        if not self.date_field:
            return self.filter
        start_time, end_time = first_partition.start, (last_partition or first_partition).end
        if self._has_object_id_dates:
            return self._combine_with_filter(ranges.build_object_id_filter(start_time, end_time))
        date_field = self.get_date_field(self.date_field)
        return self._combine_with_filter(date_field.build_range_filter(start_time, end_time, first_partition.timezone))

    @retry_transient_errors
    def get_date_field(self, field_name: str) -> DateField:
        """Return the `DateField` for `field_name` in `date_format`. Raise if its numbers are in another unit."""
        if field_name not in self._date_fields_by_name:
            date_field = create_date_field(field_name, self.date_format)
            if isinstance(date_field, EpochDateField) and self.count_documents(
                self._combine_with_filter(date_field.build_other_unit_filter()), limit=1
            ):
                other_format = "epoch_millis" if self.date_format == "epoch_seconds" else "epoch_seconds"
                raise XferError(
                    f"`date_format` is {self.date_format}, but {field_name!r} of {self.namespace} has numbers "
                    f"with the magnitude of {other_format}",
                    f"Set `date_format: {other_format}`. If the field has both units, correct those documents, "
                    "or exclude them with `filter`.",
                )
            self._date_fields_by_name[field_name] = date_field
        return self._date_fields_by_name[field_name]

    def build_stages(self, match: Document) -> list[Document]:
        """Return the complete aggregation pipeline for the documents selected by `match`."""
        projection_stages = [{"$project": self.projection}] if self.projection else []
        remaining_stages = self.pipeline
        # $text must be in the first stage.
        if remaining_stages and has_search_operator(remaining_stages[0].get("$match")):
            match, remaining_stages = {"$and": [match, remaining_stages[0]["$match"]]}, remaining_stages[1:]
        return [*([{"$match": match}] if match else []), *projection_stages, *remaining_stages]

    @retry_transient_errors
    def is_partition_closed(self, partition: DailyPartition) -> bool:
        """Return whether subsequent reads include all of `partition`. Raise if it has ended but the server lags."""
        if is_closed := partition.is_closed:
            self._wait_for_read_point(partition.end)
        return is_closed

    @retry_transient_errors
    def create_read_plan(self, partition: DailyPartition, limits: ExecutionLimits) -> ReadPlan:
        """Return the read plan of `partition`. With a `date_field`, `metadata["closed"]` is `is_partition_closed`."""
        started_at, is_closed = get_utc_timestamp(), partition.is_closed
        with translate_errors(self.namespace):
            match, guard = self.build_filter(partition), self._create_scan_guard()
            cluster_time = self._wait_for_read_point(partition.end if is_closed else None).cluster_time
            document_count = self.count_documents(match, cluster_time)
            if not document_count and self.date_field:
                self.validate_date_field(self.date_field, "date_field")
            estimated_bytes = int(document_count * self._mean_document_bytes)
            range_count = min(math.ceil(estimated_bytes / SHARD_BYTES), _MAX_SHARD_COUNT)
            shards = self._split_into_shards(partition, range_count, document_count, cluster_time, guard)
        max_row_count = max(2, int(BATCH_BYTES / self._mean_document_bytes))
        batch_row_count = limits.compute_batch_row_count(max_row_count, self._mean_document_bytes)
        shards = [
            replace(shard, cluster_time=cluster_time, batch_row_count=batch_row_count, mask=self.mask)
            for shard in shards
        ]
        metadata: Document = {"source": str(self.namespace), "source_count": document_count}
        if self.date_field:
            metadata["closed"] = is_closed
        if cluster_time:
            metadata["cluster_time"] = {"t": cluster_time.time, "i": cluster_time.inc}
        expected_row_count = document_count if self._stage_names <= _COUNT_PRESERVING_STAGES else None
        return ReadPlan(shards, estimated_bytes, expected_row_count, metadata, started_at=started_at)

    @retry_transient_errors
    def create_single_shard(self, match: Document, batch_row_count: int) -> RangeShard:
        """Return a shard that runs the pipeline on the documents of `match`, and reads each of them once."""
        guard, cluster_time = self._create_scan_guard(), self._wait_for_read_point(None).cluster_time
        return RangeShard(
            self.namespace, self.build_stages(match), cluster_time, batch_row_count, guard=guard, mask=self.mask
        )

    def _create_scan_guard(self) -> ScanGuard | None:
        """Return the `guard` for a `RangeShard` of this source. It detects subsequent key changes."""
        if has_search_operator([self.filter, self.pipeline[:1]]):
            return None
        index_name = None if self.date_field == "_id" else self._date_index_name
        with translate_errors(self.namespace):
            guard = ScanGuard.create_for_collection(self.namespace, self.collection_info, index_name)
            return guard and guard.record_baseline()

    def count_documents(self, match: Document, cluster_time: Timestamp | None = None, limit: int = 0) -> int:
        stages: list[Document] = [{"$match": match}, *([{"$limit": limit}] if limit else [])]
        return int(self.aggregate_value([*stages, {"$count": "value"}], cluster_time))

    def aggregate_value(self, stages: list[Document], cluster_time: Timestamp | None = None) -> Any:
        """Return the `value` field of the single result of `stages`, or 0. An expired `cluster_time` is ignored."""
        with translate_errors(self.namespace):
            try:
                cursor = self.namespace.get_collection().aggregate(stages, **build_read_concern(cluster_time))
            except OperationFailure as error:
                if cluster_time and error.code in SNAPSHOT_EXPIRED_CODES:  # the range shards report the expiry
                    return self.aggregate_value(stages)
                raise
            return next(cursor, {"value": 0})["value"]

    def validate_date_field(self, field_name: str, setting_name: str) -> None:
        """Raise if the collection is not empty and no document has a date in `field_name`."""
        if field_name in self._validated_date_fields:
            return
        is_object_id = field_name == "_id" and (self.date_field != "_id" or self._has_object_id_dates)
        match = (
            {field_name: {"$gte": _MIN_OBJECT_ID}}
            if is_object_id
            else self.get_date_field(field_name).build_dated_filter()
        )
        if not self.count_documents(match, limit=1) and self.count_documents({}, limit=1):
            expected_type = "an ObjectId or a date" if field_name == "_id" else "a date"
            with translate_errors(self.namespace):
                suggestion = suggest_field_names(self.namespace.get_collection(), field_name)
            format_hint = (
                f", and `date_format`, which is {self.date_format}."
                if self.date_format
                else ". For dates stored as text or numbers, set `date_format` to iso, epoch_seconds or epoch_millis."
            )
            raise XferError(
                f"No document of {self.namespace} has {expected_type} in {field_name!r}",
                f"Check `{setting_name}`{format_hint} {suggestion}".rstrip(),
            )
        self._validated_date_fields.add(field_name)

    @retry_transient_errors
    def count_documents_without_date(self) -> int:
        """Count the documents that match `filter` but have no date in `date_field`."""
        return sum(map(self.count_documents, self.build_undated_filters()))

    def build_undated_filters(self) -> list[Document]:
        filters = self.get_date_field(str(self.date_field)).build_undated_filters()
        if self._has_object_id_dates:
            filters = [{"_id": {"$not": {"$gte": _MIN_OBJECT_ID}}}]
        return list(map(self._combine_with_filter, filters))

    @retry_transient_errors
    def count_documents_before(self, partition: DailyPartition, limit: int) -> int:
        match = self.get_date_field(str(self.date_field)).build_range_filter(None, partition.start, partition.timezone)
        if self._has_object_id_dates:
            match = {"_id": {"$lt": ranges.get_min_object_id(partition.start)}}
        return self.count_documents(self._combine_with_filter(match), limit=limit)

    @property
    def _stage_names(self) -> set[str]:
        return {stage_name for stage in self.pipeline for stage_name in stage}

    def _combine_with_filter(self, match: Document) -> Document:
        return {"$and": [match, self.filter]} if match and self.filter else match or self.filter

    @cached_property
    def _mean_document_bytes(self) -> float:
        """Return the mean size of the first 200 documents, or a default for a view."""
        if self.collection_info["type"] == "view":  # its pipeline may be expensive
            return DEFAULT_DOCUMENT_BYTES
        stages: list[Document] = [{"$limit": 200}, {"$group": {"_id": None, "mean": {"$avg": {"$bsonSize": "$$ROOT"}}}}]
        collection = self.namespace.get_collection()
        try:
            sizes_bytes = [group["mean"] for group in collection.aggregate(stages)]
        except OperationFailure as error:  # DocumentDB has no $bsonSize
            if error.code in TRANSIENT_CODES:
                raise
            sizes_bytes = [
                len(bson.encode(document, codec_options=collection.codec_options))
                for document in collection.find(limit=20)
            ]
        return sum(sizes_bytes) / len(sizes_bytes) if sizes_bytes else DEFAULT_DOCUMENT_BYTES

    def _wait_for_read_point(self, partition_end: datetime | None) -> ReadPoint:
        self.collection_info  # noqa: B018 - a missing collection is an error, not a missing snapshot
        with translate_errors(self.namespace):
            # A backfill waits for a lagging secondary once, not once per partition.
            if not self._last_write_time or self.namespace.db.read_preference == ReadPreference.PRIMARY:
                self._last_write_time = get_last_write_time(self.namespace)
            return wait_for_read_point(self.namespace, partition_end, self._last_write_time)

    def _split_into_shards(
        self,
        partition: DailyPartition,
        range_count: int,
        document_count: int,
        cluster_time: Timestamp | None,
        guard: ScanGuard | None,
    ) -> list[RangeShard]:
        """Return about `range_count` shards. Unlike `_id` ranges, date ranges are disjoint only at a snapshot."""
        collection_type, options = self.collection_info["type"], self.collection_info["options"]
        collection, match = self.namespace.get_collection(), self.build_filter(partition)
        single_shard = RangeShard(self.namespace, self.build_stages(match), guard=guard)
        requires_single_shard = options.get("capped") or not self._stage_names <= _PER_DOCUMENT_STAGES
        if range_count < 2 or collection_type == "view" or requires_single_shard:
            return [single_shard]
        if self.id_mask_actions:  # `_id` bounds would be written unmasked to the shard's temporary file
            return [single_shard]
        if self.date_field and self.is_date_indexed:
            is_date_immutable = self.date_field == "_id" or collection_type == "timeseries"
            if is_date_immutable or (cluster_time and not is_id_order_required.get()):
                date_filters = (
                    ranges.split_by_object_id_time(collection, partition.start, partition.end, range_count)
                    if self._has_object_id_dates
                    else self.get_date_field(self.date_field).split_range(
                        collection, partition.start, partition.end, partition.timezone, range_count
                    )
                )
                return [
                    replace(
                        single_shard,
                        stages=self.build_stages(self._combine_with_filter(date_filter)),
                        is_date_range=not is_date_immutable,
                    )
                    for date_filter in date_filters
                ]
            if not cluster_time and document_count < _MIN_ID_SCAN_FRACTION * collection.estimated_document_count():
                return [single_shard]
        if not guard:
            return [single_shard]
        # Without a hint, the server might fully scan another index once per range.
        hint = {} if "clusteredIndex" in options else {"hint": guard.stable_hint}
        range_guard = None if hint else guard
        return [
            RangeShard(
                self.namespace, self.build_stages({"$and": [range_filter, match]}), options=hint, guard=range_guard
            )
            for range_filter in ranges.split_by_id(collection, range_count)
        ]
