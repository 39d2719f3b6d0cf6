"""Converts rows that were read at or after one cluster time into an exact snapshot at a later cluster time.

The documents with a change event between the two times are reread at the later time, and their earlier rows are
replaced or removed. Rereading an unchanged document does not affect the result. If the snapshot expires during a
reread, another round patches the reread rows in the same way.
"""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import compress

from bson import Timestamp
from pymongo.errors import OperationFailure

from xfer_assets.codec.bson import split_documents
from xfer_assets.datasets.merge import extract_keys
from xfer_assets.datasets.stored_partition import StoredPartition
from xfer_assets.datasets.workspace import Workspace, concatenate_plans
from xfer_assets.engine.batching import batch_by_size
from xfer_assets.engine.documents import Document
from xfer_assets.engine.progress import ProgressTracker
from xfer_assets.engine.retry import retry_transient_errors
from xfer_assets.engine.shards import Batch, Shard
from xfer_assets.engine.stream import ReadPlan
from xfer_assets.errors import TransientError, format_count
from xfer_assets.stores.mongo import change_stream
from xfer_assets.stores.mongo.change_stream import ChangedIdShard, ChangeStreamError, get_latest_cluster_time
from xfer_assets.stores.mongo.connection import translate_errors
from xfer_assets.stores.mongo.range_shard import (
    BATCH_BYTES,
    OFF_SNAPSHOT_COUNTER,
    SNAPSHOT_EXPIRED_CODES,
    RangeShard,
    build_read_concern,
)
from xfer_assets.stores.mongo.reader import DEFAULT_DOCUMENT_BYTES, CollectionReader
from xfer_assets.stores.mongo.snapshot import get_last_write_time, wait_for_read_point
from xfer_assets.stores.mongo.stable_scan import has_search_operator

MAX_ROUNDS = 8


@dataclass
class _LookupShard:
    """Runs `query`, whose first stage is a $match, on the documents whose `_id` is in `id_shard`."""

    id_shard: Shard
    query: RangeShard
    has_collation: bool

    def iter_batches(self) -> Iterator[Batch]:
        for id_batch in self.id_shard.iter_batches():
            for ids in batch_by_size(split_documents(id_batch.data), change_stream.ID_BATCH_BYTES, len):
                yield from self._read_documents(ids)

    def _read_documents(self, ids: list[bytes]) -> Iterator[Batch]:
        match = {"$and": [change_stream.build_id_filter(ids), self.query.stages[0]["$match"]]}
        shard = replace(self.query, stages=[{"$match": match}, *self.query.stages[1:]])
        keys = set(extract_keys(ids)) if self.has_collation else None
        try:
            for batch in shard.iter_batches():
                if keys and batch.row_count:  # under a collation, "a" also matches "A", which has its own lookup
                    documents = split_documents(batch.data)
                    yield Batch.from_rows(list(compress(documents, map(keys.__contains__, extract_keys(documents)))))
                else:
                    yield batch
        except TransientError:
            if self.query.cluster_time and not shard.cluster_time:  # the snapshot has expired
                self.query = self.query.remove_snapshot(self.query.cluster_time)
            raise


@dataclass
class SnapshotPatch:
    """One patch of the documents of `reader` that `match` selects.

    Attributes:
        cluster_time: The time at or after which the base rows were read. `plan_rows` advances it to the
            time of the snapshot.
        source_count: The server's count of `match` at the snapshot, or None if the count timed out or the snapshot
            expired.
        reread_count: The number of documents that the server returned.
    """

    reader: CollectionReader
    match: Document
    cluster_time: Timestamp
    workspace: Workspace
    tracker: ProgressTracker
    source_count: int | None = field(default=None, init=False)
    reread_count: int = field(default=0, init=False)
    _expected_row_count: int | None = field(default=None, init=False)
    _snapshot_start_time: float = field(default=0, init=False)
    _scan_timeout_seconds: float | None = field(default=None, init=False)

    def plan_rows(self, base_partition: StoredPartition) -> ReadPlan:
        """Return a plan that reads the rows of the snapshot from local files and `base_partition`.

        Raise `ChangeStreamError` if an exact snapshot cannot be produced.
        """
        layers, id_layers, previous_id_count = [base_partition], list[StoredPartition](), None
        document_bytes = base_partition.uncompressed_bytes // max(1, base_partition.manifest.write_result.row_count)
        for _ in range(MAX_ROUNDS):
            id_layers.append(self.workspace.spool_rows(ReadPlan(self._iter_id_shards())))
            id_plan = self.workspace.plan_difference(id_layers[-1], [], is_distinct=True)
            id_count = id_plan.expected_row_count or 0
            # Under a rate limit that is near the rate of changes, the snapshot of every round would expire.
            is_converging = previous_id_count is None or id_count <= previous_id_count // 2
            lookup_plan = self._plan_lookup(id_plan, document_bytes or DEFAULT_DOCUMENT_BYTES)
            layers.append(self.workspace.spool_rows(lookup_plan, self.tracker if is_converging else None))
            write_result = layers[-1].manifest.write_result
            self.reread_count += write_result.row_count
            if not write_result.counters.get(OFF_SNAPSHOT_COUNTER):
                return self._merge_layers(layers, id_layers)
            previous_id_count = id_count
            # Limit the scans, so that most of the next snapshot's lifetime remains for the reread.
            timeout_seconds = max(1, (time.monotonic() - self._snapshot_start_time) / 4)
            self._scan_timeout_seconds = min(self._scan_timeout_seconds or timeout_seconds, timeout_seconds)
        raise ChangeStreamError(
            f"{MAX_ROUNDS} rereads of the changed documents each exceeded `minSnapshotHistoryWindowInSeconds`"
        )

    def _iter_id_shards(self) -> Iterator[Shard]:
        """Yield shards of the ids that changed since `cluster_time`, and advance `cluster_time`.

        The caller must read each shard completely before it requests the next.
        """
        namespace = self.reader.namespace
        # The long scan precedes the selection of the snapshot, so that it consumes none of the snapshot's lifetime.
        scanned_time = max(self.cluster_time, get_latest_cluster_time(namespace))
        yield ChangedIdShard(namespace, self.cluster_time, scanned_time)
        self.cluster_time, self._snapshot_start_time = self._select_snapshot_time(), time.monotonic()
        change_stream.wait_for_prepared_transactions(
            namespace, self.match, self.cluster_time, self._scan_timeout_seconds
        )
        self.source_count = self._expected_row_count = self._count_documents([{"$match": self.match}])
        if any(stage.keys() & {"$match", "$redact"} for stage in self.reader.pipeline):
            self._expected_row_count = self._count_documents(self.reader.build_stages(self.match))
        # A cross-shard transaction is visible before the time of its events. Each one that is visible in the
        # snapshot has committed by now, so its events are not later than the current time.
        yield ChangedIdShard(namespace, scanned_time, max(self.cluster_time, get_latest_cluster_time(namespace)))

    @retry_transient_errors
    def _select_snapshot_time(self) -> Timestamp:
        namespace = self.reader.namespace
        with translate_errors(namespace):
            min_time = max(self.cluster_time, get_last_write_time(namespace) or self.cluster_time)
            cluster_time = wait_for_read_point(namespace, None, min_time).cluster_time
        if not cluster_time or cluster_time < self.cluster_time:
            raise ChangeStreamError(
                f"the server has no snapshot at or after the rows' cluster time {self.cluster_time}"
            )
        return cluster_time

    @retry_transient_errors
    def _count_documents(self, stages: list[Document]) -> int | None:
        namespace, options = self.reader.namespace, build_read_concern(self.cluster_time)
        if self._scan_timeout_seconds:
            options["maxTimeMS"] = int(1000 * self._scan_timeout_seconds)
        with translate_errors(namespace):
            try:
                cursor = namespace.get_collection().aggregate([*stages, {"$count": "count"}], **options)
                return int(next(cursor, {"count": 0})["count"])
            except OperationFailure as error:
                if error.code in SNAPSHOT_EXPIRED_CODES or error.timeout:
                    return None
                raise

    def _plan_lookup(self, id_plan: ReadPlan, document_bytes: int) -> ReadPlan:
        reader, options = self.reader, self.reader.collection_info["options"]
        stages = reader.build_stages({"$and": [self.match]})
        query = RangeShard(
            reader.namespace,
            stages,
            self.cluster_time,
            self.tracker.limits.compute_batch_row_count(max(2, BATCH_BYTES // document_bytes), document_bytes),
            {} if "clusteredIndex" in options or has_search_operator(stages) else {"hint": {"_id": 1}},
            mask=reader.mask,
        )
        shards = [_LookupShard(shard, query, "collation" in options) for shard in id_plan.shards]
        return ReadPlan(shards, (id_plan.expected_row_count or 0) * document_bytes)

    def _merge_layers(self, layers: list[StoredPartition], id_layers: list[StoredPartition]) -> ReadPlan:
        """Return a plan of the rows of each of `layers` whose `_id` is in no later round of `id_layers`."""
        collection_info = retry_transient_errors(self.reader.namespace.get_collection_info)()
        if change_stream.get_collection_uuid(collection_info) != change_stream.get_collection_uuid(
            self.reader.collection_info
        ):
            raise ChangeStreamError(f"the collection {self.reader.namespace} was replaced during the read")
        plan = concatenate_plans(
            [self.workspace.plan_difference(layer, id_layers[index:]) for index, layer in enumerate(layers)]
        )
        if self._expected_row_count not in (None, plan.expected_row_count):
            raise ChangeStreamError(
                f"the server counts {format_count(self._expected_row_count, 'document')}, "
                f"and the patched snapshot has {plan.expected_row_count:,}"
            )
        return plan
