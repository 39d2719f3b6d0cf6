"""Detection of edits to the documents of exported partitions, from the recent events of the change stream."""

import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cached_property
from itertools import batched

import pymongo
from bson import Timestamp

from xfer_assets.engine.documents import EPOCH, Document
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.errors import XferError
from xfer_assets.stores.mongo import change_stream
from xfer_assets.stores.mongo.connection import translate_errors
from xfer_assets.stores.mongo.reader import CollectionReader

SCAN_TIMEOUT_SECONDS = 2.0
_FIRST_INTERVAL_SECONDS = 600
_IDS_PER_LOOKUP = 2000
_MAX_ID_COUNT = 200_000


@dataclass
class EditDetector:
    """Scans the change stream once for all partitions, newest interval first, for SCAN_TIMEOUT_SECONDS in total.

    An edit before the scanned intervals is not reported. Thread-safe. Create one instance per command or sensor tick.
    """

    reader: CollectionReader
    timezone: str
    _edit_times: dict[str, dict[bytes, Timestamp]] = field(default_factory=lambda: defaultdict(dict), init=False)
    _scanned_start_time: Timestamp | None = field(default=None, init=False)
    _interval_seconds: int = field(default=_FIRST_INTERVAL_SECONDS, init=False)
    _growth_factor: int = field(default=4, init=False)
    _elapsed_seconds: float = field(default=0, init=False)
    _id_count: int = field(default=0, init=False)
    _is_finished: bool = field(default=False, init=False)
    _lock: threading.Lock = field(default_factory=threading.Lock, init=False)

    def get_collection_uuid(self) -> str | None:
        with self._lock:
            return self._collection_uuid

    @cached_property
    def _collection_uuid(self) -> str | None:
        return change_stream.get_collection_uuid(self.reader.namespace.find_collection_info() or {})

    def has_edit(self, partition: DailyPartition, match: Document, snapshot_time: Timestamp) -> bool:
        """Return whether a document of `partition` that currently satisfies `match` changed after `snapshot_time`."""
        with self._lock:
            self._extend_scan(snapshot_time)
            edit_times = self._edit_times[partition.key]
            ids = [id_document for id_document, edit_time in edit_times.items() if edit_time > snapshot_time]
        return any(
            self.reader.count_documents({"$and": [change_stream.build_id_filter(list(id_batch)), match]}, limit=1)
            for id_batch in batched(ids, _IDS_PER_LOOKUP, strict=False)
        )

    def _extend_scan(self, min_time: Timestamp) -> None:
        if self._is_finished or (self._scanned_start_time and self._scanned_start_time <= min_time):
            return
        scan_start_time, self._is_finished = time.monotonic(), True
        remaining_seconds = SCAN_TIMEOUT_SECONDS - self._elapsed_seconds
        # After a timeout or without a change stream, only counts and checksums detect a change.
        with suppress(XferError), pymongo.timeout(max(remaining_seconds, 0.001)):
            end_time = self._scanned_start_time or change_stream.get_latest_cluster_time(self.reader.namespace)
            while end_time > min_time and self._interval_seconds and self._id_count < _MAX_ID_COUNT:
                start_time = Timestamp(max(1, end_time.time - self._interval_seconds), 0)
                try:
                    self._scan_interval(max(start_time, min_time), end_time)
                except change_stream.HistoryLostError:  # bisect towards the start of the oplog
                    self._interval_seconds = min(self._interval_seconds, end_time.time - min_time.time) // 2
                    self._growth_factor = 1
                    continue
                end_time = max(start_time, min_time)
                self._interval_seconds = min(self._interval_seconds * self._growth_factor, end_time.time)
            self._scanned_start_time, self._is_finished = end_time, end_time > min_time
        self._elapsed_seconds += time.monotonic() - scan_start_time

    def _scan_interval(self, start_time: Timestamp, end_time: Timestamp) -> None:
        changes = change_stream.iter_changes(self.reader.namespace, start_time, end_time)
        for change_batch in batched(changes, _IDS_PER_LOOKUP, strict=False):
            batch_edit_times = dict(change_batch)
            for id_document, partition in self._iter_current_partitions(list(batch_edit_times)):
                edit_times = self._edit_times[partition.key]
                self._id_count += id_document not in edit_times
                edit_times[id_document] = max(
                    batch_edit_times.get(id_document, start_time), edit_times.get(id_document, start_time)
                )
            if self._id_count >= _MAX_ID_COUNT:
                return

    def _iter_current_partitions(self, ids: list[bytes]) -> Iterator[tuple[bytes, DailyPartition]]:
        """Yield each of `ids` whose document exists and has a date, with the partition of that date."""
        reader, field_name = self.reader, str(self.reader.date_field)
        match = change_stream.build_id_filter(ids)
        # The earliest date of an array, or the time of an ObjectId.
        milliseconds = {"$toLong": {"$convert": {"input": {"$min": f"${field_name}"}, "to": "date", "onError": None}}}
        if reader.date_format:
            date_field = reader.get_date_field(field_name)
            match = {"$and": [match, date_field.build_dated_filter()]}
            milliseconds = date_field.build_milliseconds_expression(self.timezone)
        with translate_errors(reader.namespace):
            collection = change_stream.get_raw_collection(reader.namespace)
            rows = list(
                collection.aggregate(
                    [{"$match": match}, {"$project": {"key._id": "$_id", "time": milliseconds}}, {"$unset": "_id"}]
                )
            )
        for row in rows:
            with suppress(TypeError, ValueError, OverflowError):  # the date is missing or out of range
                instant = EPOCH + timedelta(milliseconds=row.get("time"))
                yield bytes(row["key"].raw), DailyPartition.from_datetime(instant, self.timezone)
