"""Splits a collection into ranges that contain each document exactly once. Requires only the `read` role."""

from contextlib import suppress
from datetime import datetime, timedelta
from itertools import pairwise
from typing import Any

from bson import ObjectId
from pymongo.collection import Collection
from pymongo.errors import OperationFailure

from xfer_assets.engine.documents import Document

_SAMPLES_PER_RANGE = 20  # with one sample per range, range sizes vary fourfold
_MAX_SAMPLE_COUNT = 100_000
_MAX_SCANNED_DOCUMENT_COUNT = 1_000_000
_SORT_BY_ID_STAGE: Document = {"$sort": {"_id": 1}}
_UNBOUNDED = object()


def build_date_filter(field: str, lower_bound: Any, upper_bound: Any) -> Document:
    """Return a filter for `lower_bound` <= `field` < `upper_bound`. For an array of dates, the earliest is used."""
    return {field: {"$gte": lower_bound, "$lt": upper_bound, "$not": {"$lt": lower_bound}}}


def build_object_id_filter(start_time: datetime, end_time: datetime) -> Document:
    """Return a filter for the ObjectIds in `_id` that were generated in [`start_time`, `end_time`)."""
    return {"_id": {"$gte": get_min_object_id(start_time), "$lt": get_min_object_id(end_time)}}


def get_min_object_id(instant: datetime) -> ObjectId:
    """Return the minimum ObjectId for the second of `instant`."""
    return ObjectId(max(0, min(int(instant.timestamp()), 2**32 - 1)).to_bytes(4) + bytes(8))


def split_by_object_id_time(
    collection: Collection[Document], start_time: datetime, end_time: datetime, range_count: int
) -> list[Document]:
    """Return filters for equal intervals of ObjectId values: a bulk load generates all its ids within seconds."""
    id_filter = build_object_id_filter(start_time, end_time)
    min_id, max_id = (
        int(str(find_boundary_value(collection, id_filter, "_id", direction) or 0), 16) for direction in (1, -1)
    )
    split_points = {
        f"{min_id + (max_id - min_id) * index // range_count:024x}"
        for index in range(1, range_count)
        if min_id and max_id
    }
    bounds = [id_filter["_id"]["$gte"], *map(ObjectId, sorted(split_points)), id_filter["_id"]["$lt"]]
    return [{"_id": {"$gte": lower_bound, "$lt": upper_bound}} for lower_bound, upper_bound in pairwise(bounds)]


def split_by_date(
    collection: Collection[Document], field: str, start_time: datetime, end_time: datetime, range_count: int
) -> list[Document]:
    """Return filters for equal intervals of the indexed `field` that cover [`start_time`, `end_time`).

    The split points are between the minimum and maximum stored values in that range.
    """
    date_filter = build_date_filter(field, start_time, end_time)
    min_time, max_time = (find_boundary_value(collection, date_filter, field, direction) for direction in (1, -1))
    if not (isinstance(min_time, datetime) and isinstance(max_time, datetime)):
        min_time, max_time = start_time, end_time
    duration_milliseconds = (max_time - min_time) // timedelta(milliseconds=1)
    split_times = {
        min_time + timedelta(milliseconds=duration_milliseconds * index // range_count)
        for index in range(1, range_count)
    }
    bounds = sorted(
        {start_time, *(split_time for split_time in split_times if start_time < split_time < end_time), end_time}
    )
    return [build_date_filter(field, lower_bound, upper_bound) for lower_bound, upper_bound in pairwise(bounds)]


def find_boundary_value(collection: Collection[Document], match: Document, field: str, direction: int) -> Any:
    stages: list[Document] = [
        {"$match": match},
        {"$sort": {field: direction}},
        {"$limit": 1},
        {"$project": {"_id": 0, "value": f"${field}"}},
    ]
    return next(collection.aggregate(stages), {}).get("value")


def split_by_id(collection: Collection[Document], range_count: int) -> list[Document]:
    """Return filters for `_id` ranges of any BSON types, split at sampled values sorted by the server."""
    sample_count = min(range_count * _SAMPLES_PER_RANGE, _MAX_SAMPLE_COUNT)
    document_count = collection.estimated_document_count()
    stages: list[Document] = [{"$sample": {"size": sample_count}}, {"$project": {"_id": 1}}, _SORT_BY_ID_STAGE]
    cursor = None
    # $sample rarely selects documents that are not yet on disk, which may be the majority in a small collection.
    if document_count < _MAX_SCANNED_DOCUMENT_COUNT:
        sample_stage = {"$match": {"$sampleRate": min(1, sample_count / max(document_count, 1))}}
        with suppress(OperationFailure):  # DocumentDB has no $sampleRate
            cursor = collection.aggregate([_SORT_BY_ID_STAGE, stages[1], sample_stage], allowDiskUse=True)
    sampled_ids = [document["_id"] for document in cursor or collection.aggregate(stages, allowDiskUse=True)]
    step = max(1, len(sampled_ids) // range_count)
    return [
        _build_id_range_filter(lower_bound, upper_bound)
        for lower_bound, upper_bound in pairwise([_UNBOUNDED, *sampled_ids[step::step], _UNBOUNDED])
    ]


def _build_id_range_filter(lower_bound: Any, upper_bound: Any) -> Document:
    if type(lower_bound) is type(upper_bound) and isinstance(lower_bound, ObjectId | int):
        return {"_id": {"$gte": lower_bound, "$lt": upper_bound}}
    # Query operators match only values of the bound's type; $expr comparisons order all BSON types.
    bounds = [
        {"$expr": {operator: ["$_id", {"$literal": bound}]}}
        for operator, bound in (("$gte", lower_bound), ("$lt", upper_bound))
        if bound is not _UNBOUNDED
    ]
    return {"$and": bounds} if bounds else {}
