"""The ids of the documents that changed in an interval of cluster time. Requires only the `read` role."""

import hashlib
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pymongo
from bson import Timestamp
from bson.raw_bson import RawBSONDocument
from pymongo.errors import OperationFailure, PyMongoError

from xfer_assets.codec.bson import encode_array, encode_document, encode_element, find_value
from xfer_assets.engine.batching import batch_by_size
from xfer_assets.engine.documents import Document
from xfer_assets.engine.retry import retry_transient_errors
from xfer_assets.engine.shards import Batch
from xfer_assets.errors import XferError
from xfer_assets.stores.mongo.connection import REPLICATION_HINT, TRANSIENT_CODES, Namespace, translate_errors
from xfer_assets.stores.mongo.range_shard import SNAPSHOT_EXPIRED_CODES, build_read_concern
from xfer_assets.stores.mongo.snapshot import wait_for_read_point

MAX_OPLOG_WINDOW_SECONDS = 400 * 86_400
NO_SNAPSHOT_REASON = "the source has no snapshot reads: a standalone server, or MongoDB before 5.0"
ID_BATCH_BYTES = 128 << 10
_HISTORY_LOST_CODE = 286
# A `documentKey` also has the shard key, which may be a masked value.
_PROJECTION_STAGE = {"$project": {"documentKey._id": 1, "clusterTime": 1, "operationType": 1}}
_EVENTS_PER_BATCH = 10_000
_AWAIT_MILLISECONDS = 20
_INITIAL_REOPEN_DELAY_SECONDS = 0.1
_STALL_TIMEOUT_SECONDS = 600
_PROBE_TIMEOUT_SECONDS = 0.5
_WINDOW_PRECISION_FACTOR = 1.1


class ChangeStreamError(XferError):
    """The change stream cannot report every change in an interval. The error is not retryable."""


class HistoryLostError(ChangeStreamError):
    """The oplog no longer contains the start of the interval."""


def get_cluster_id(namespace: Namespace) -> str:
    """Return a digest of the replica set's members or of the mongos addresses, without a request."""
    servers = namespace.db.client.topology_description.server_descriptions()
    members = {(server.replica_set_name, host) for server in servers.values() for host in server.all_hosts}
    return hashlib.sha256(repr(sorted(map(str, members or servers))).encode()).hexdigest()[:16]


def get_collection_uuid(collection_info: Document) -> str | None:
    uuid = collection_info.get("info", {}).get("uuid")
    return uuid and bytes(getattr(uuid, "bytes", uuid)).hex()


@retry_transient_errors
def get_latest_cluster_time(namespace: Namespace) -> Timestamp:
    """Return a cluster time at or after that of every earlier majority-committed read from any member."""
    with translate_errors(namespace):
        cluster_time = wait_for_read_point(namespace.pin_to_primary(), None, None).cluster_time
    if not cluster_time:
        raise ChangeStreamError(NO_SNAPSHOT_REASON)
    return cluster_time


@retry_transient_errors
def wait_for_prepared_transactions(
    namespace: Namespace, match: Document, cluster_time: Timestamp, timeout_seconds: float | None = None
) -> None:
    """Wait for the cross-shard transactions on documents of `match` that may commit at or before `cluster_time`.

    Through a mongos, an aggregation does not wait for them, but the first batch of a `find` does. So this function
    runs a `find` that examines every document and returns none. It returns early after `timeout_seconds`,
    or when the snapshot expires.
    """
    if not namespace.is_mongos:
        return
    options, database = build_read_concern(cluster_time), namespace.db
    options["filter"] = {"$and": [match, {"$expr": {"$lt": [{"$bsonSize": "$$ROOT"}, 0]}}]}
    if timeout_seconds:
        options["maxTimeMS"] = int(1000 * timeout_seconds)
    with translate_errors(namespace):
        try:
            database.command("find", namespace.collection, read_preference=database.read_preference, **options)
        except OperationFailure as error:
            if error.code not in SNAPSHOT_EXPIRED_CODES and not error.timeout:
                raise


def build_id_filter(documents: list[bytes]) -> Document:
    """Match the `_id` of `documents`. They are never decoded: a round trip modifies some BSON values."""
    raw_ids = list(filter(None, (find_value(document, [b"_id"]) for document in documents)))
    return {"_id": RawBSONDocument(encode_document(encode_element(b"$in", encode_array(raw_ids))))}


def get_raw_collection(namespace: Namespace) -> Any:
    collection: Any = namespace.get_collection()
    return collection.with_options(collection.codec_options.with_options(document_class=RawBSONDocument))


@retry_transient_errors
def find_unavailable_reason(namespace: Namespace) -> str | None:
    """Return why no change stream can be opened, such as a standalone server or a missing privilege, or None."""
    try:
        get_latest_cluster_time(namespace)
        with _translate_stream_errors(namespace):
            namespace.get_collection().watch([_PROJECTION_STAGE]).close()
    except ChangeStreamError as error:
        return error.message
    return None


@contextmanager
def _translate_stream_errors(namespace: Namespace) -> Iterator[None]:
    with translate_errors(namespace):
        try:
            yield
        except OperationFailure as error:
            if error.code == _HISTORY_LOST_CODE:
                raise HistoryLostError("the oplog no longer has all changes since the rows were read") from None
            if error.code in TRANSIENT_CODES or error.timeout:
                raise
            code_name = (error.details or {}).get("codeName", "unnamed")
            raise ChangeStreamError(f"the change stream failed with error {error.code} ({code_name})") from None


def iter_changes(namespace: Namespace, start_time: Timestamp, end_time: Timestamp) -> Iterator[tuple[bytes, Timestamp]]:
    """Yield the document `{_id}` and the time of each event in (`start_time`, `end_time`].

    Raise `ChangeStreamError` if the stream cannot report every change.
    """
    with _translate_stream_errors(namespace):
        for event in _iter_events(namespace, start_time, end_time):
            if "documentKey" not in event:
                raise ChangeStreamError(f"the change stream has a `{event['operationType']}` event")
            yield bytes(event["documentKey"].raw), event["clusterTime"]


def _iter_events(
    namespace: Namespace, start_time: Timestamp, end_time: Timestamp, batch_event_count: int = _EVENTS_PER_BATCH
) -> Iterator[Any]:
    if start_time >= end_time:
        return
    collection = get_raw_collection(namespace)
    resume_options: Document = {
        "start_at_operation_time": Timestamp(start_time.time, min(start_time.inc + 1, 2**32 - 1))
    }
    reopen_delay_seconds, is_mongos = _INITIAL_REOPEN_DELAY_SECONDS, namespace.is_mongos
    scanned_time, last_progress_time = start_time, time.monotonic()
    with collection.database.client.start_session(causal_consistency=True) as session:
        session.advance_operation_time(end_time)
        while True:
            with collection.watch(
                [_PROJECTION_STAGE],
                batch_size=batch_event_count,
                max_await_time_ms=_AWAIT_MILLISECONDS,
                session=session,
                **resume_options,
            ) as stream:
                reopen_time = time.monotonic() + reopen_delay_seconds
                while True:
                    while event := stream.try_next():
                        if event["clusterTime"] > end_time:
                            return
                        yield event
                    token_time = _get_token_time(stream.resume_token)
                    # A mongos withholds one shard's events at `end_time` until all other shards pass `end_time`.
                    if token_time > end_time or (token_time == end_time and not is_mongos):
                        return
                    if token_time > scanned_time:
                        scanned_time, last_progress_time = token_time, time.monotonic()
                    if time.monotonic() - last_progress_time > _STALL_TIMEOUT_SECONDS:
                        raise XferError(
                            f"The change stream of {namespace} did not advance for {_STALL_TIMEOUT_SECONDS} s",
                            REPLICATION_HINT,
                        )
                    if is_mongos and time.monotonic() > reopen_time:
                        break
                resume_options = {"resume_after": stream.resume_token}
            # An idle shard advances every 10 s, or immediately when a stream is opened with a later `afterClusterTime`.
            session.advance_operation_time(session.cluster_time["clusterTime"])
            reopen_delay_seconds *= 2


def _get_token_time(resume_token: Any) -> Timestamp:
    """Return the time up to which the stream has been scanned. An empty batch reports it only in its token."""
    token_hex = resume_token["_data"]
    if not (isinstance(token_hex, str) and token_hex.startswith("82")):  # the KeyString type of a timestamp
        raise ChangeStreamError(
            f"the server's resume tokens have an unknown format: `_data` is a {type(token_hex).__name__} "
            "that does not start with '82'"
        )
    return Timestamp(int(token_hex[2:10], 16), int(token_hex[10:18], 16))


@dataclass(frozen=True)
class ChangedIdShard:
    """Yields the document `{_id}` of each event in (`start_time`, `end_time`]. An id can occur several times."""

    namespace: Namespace
    start_time: Timestamp
    end_time: Timestamp

    def iter_batches(self) -> Iterator[Batch]:
        id_documents = (id_document for id_document, _ in iter_changes(self.namespace, self.start_time, self.end_time))
        for documents in batch_by_size(id_documents, ID_BATCH_BYTES, len):
            yield Batch.from_rows(documents)


def measure_oplog_window(namespace: Namespace) -> int | None:
    """Return the seconds of history in the oplog, or None if it covers at least `MAX_OPLOG_WINDOW_SECONDS`.

    The `read` role cannot query the oplog, so this bisects the start time of a change stream.
    """
    latest_time = get_latest_cluster_time(namespace)

    @retry_transient_errors
    def has_history(age_seconds: float) -> bool:
        start_seconds = latest_time.time - int(age_seconds)
        with translate_errors(namespace):
            try:
                with pymongo.timeout(_PROBE_TIMEOUT_SECONDS):
                    next(_iter_events(namespace, Timestamp(start_seconds, 0), Timestamp(start_seconds, 2), 1), None)
            except PyMongoError as error:
                if getattr(error, "code", None) == _HISTORY_LOST_CODE:
                    return False
                if not error.timeout:  # lost history is reported at the first oplog entry, before a long scan
                    raise
        return True

    min_age_seconds, max_age_seconds = 1.0, float(MAX_OPLOG_WINDOW_SECONDS)
    if has_history(max_age_seconds):
        return None
    while max_age_seconds > min_age_seconds * _WINDOW_PRECISION_FACTOR:
        middle_age_seconds = (min_age_seconds * max_age_seconds) ** 0.5
        if has_history(middle_age_seconds):
            min_age_seconds = middle_age_seconds
        else:
            max_age_seconds = middle_age_seconds
    return int(min_age_seconds)
