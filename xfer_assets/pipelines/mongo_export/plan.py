"""The read plan of a MongoDB export: its metadata and its consistency guarantee."""

from dataclasses import replace
from typing import Any

import bson
import orjson

from xfer_assets.codec.json_encoder import ExtendedJsonEncoder
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.engine.progress import ExecutionLimits
from xfer_assets.engine.retry import retry_transient_errors
from xfer_assets.engine.stream import ReadPlan, validate_row_count
from xfer_assets.engine.write_result import WriteResult
from xfer_assets.pipelines.mongo_export.masked_metadata import MASK_OMISSIONS_KEY, remove_masked_metadata
from xfer_assets.stores.mongo.range_shard import OFF_SNAPSHOT_COUNTER
from xfer_assets.stores.mongo.reader import CollectionReader

SNAPSHOT_GUARANTEE = "snapshot"
UNCHANGED_ONCE_GUARANTEE = "each unchanged document once"


def plan_export(source: CollectionReader, limits: ExecutionLimits, partition: DailyPartition) -> ReadPlan:
    is_closed = partition.is_closed
    return add_export_metadata(source.create_read_plan(partition, limits), source, partition, is_closed)


def add_export_metadata(
    plan: ReadPlan, source: CollectionReader, partition: DailyPartition, is_closed: bool
) -> ReadPlan:
    collection_metadata = _read_collection_metadata(source)
    metadata = {"closed": is_closed, **plan.metadata, "timezone": partition.timezone, "metadata": collection_metadata}
    if omissions := remove_masked_metadata(collection_metadata, source.mask):
        metadata[MASK_OMISSIONS_KEY] = omissions
    return replace(plan, metadata=metadata, validate_before_commit=_validate_before_commit)


def get_cluster_time(plan_or_result: ReadPlan | WriteResult) -> bson.Timestamp | None:
    """Return the snapshot time in the metadata of `plan_or_result`, or None if it is not a snapshot read."""
    cluster_time = plan_or_result.metadata.get("cluster_time")
    return bson.Timestamp(cluster_time["t"], cluster_time["i"]) if cluster_time else None


@retry_transient_errors
def _read_collection_metadata(source: CollectionReader) -> Any:
    """Return the collection options and indexes of `source`, as in mongodump's `.metadata.json`."""
    collection_metadata = {
        "collectionName": source.namespace.collection,
        "type": source.collection_info["type"],
        "options": source.collection_info["options"],
        "indexes": source.indexes,
    }
    return orjson.loads(ExtendedJsonEncoder("canonical").encode_document(bson.encode(collection_metadata)))


def _validate_before_commit(write_result: WriteResult, previous_result: WriteResult | None) -> None:
    is_snapshot = not write_result.counters.pop(OFF_SNAPSHOT_COUNTER, 0)
    write_result.metadata["guarantee"] = SNAPSHOT_GUARANTEE if is_snapshot else UNCHANGED_ONCE_GUARANTEE
    if is_snapshot:
        validate_row_count(write_result, previous_result)
    else:
        write_result.metadata.pop("cluster_time", None)
