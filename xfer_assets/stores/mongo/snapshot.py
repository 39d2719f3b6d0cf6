"""Selects the point in time at which a collection is read, and rejects one that is stale."""

import time
from dataclasses import dataclass
from datetime import UTC, datetime

from bson import Timestamp
from pymongo import ReadPreference
from pymongo.errors import ExecutionTimeout, OperationFailure

from xfer_assets.engine.documents import Document
from xfer_assets.errors import XferError
from xfer_assets.stores.mongo.connection import REPLICATION_HINT, TRANSIENT_CODES, Namespace

_CATCH_UP_TIMEOUT_SECONDS = 30.0  # an idle primary advances the cluster time every 10 to 20 seconds
_MONGOS_READ_TIMEOUT_MILLISECONDS = 300_000


@dataclass(frozen=True)
class ReadPoint:
    """Reads see every write up to `timestamp`. If `is_snapshot`, they can use it as `atClusterTime`."""

    timestamp: Timestamp
    is_snapshot: bool

    @property
    def cluster_time(self) -> Timestamp | None:
        return self.timestamp if self.is_snapshot else None


def get_last_write_time(namespace: Namespace) -> Timestamp | None:
    """Return the time of the primary's last write, or None on a standalone server or a mongos."""
    response = namespace.db.command("isMaster", read_preference=ReadPreference.PRIMARY_PREFERRED)
    timestamp = response.get("lastWrite", {}).get("opTime", {}).get("ts")
    return timestamp if isinstance(timestamp, Timestamp) else None


def wait_for_read_point(
    namespace: Namespace, partition_end: datetime | None, last_write_time: Timestamp | None
) -> ReadPoint:
    """Return a read point at or after `partition_end` and `last_write_time`, or raise after a timeout.

    A member that lags behind `last_write_time` is accepted if it advances in the second half of the timeout.
    """
    deadline, delay_seconds = time.monotonic() + _CATCH_UP_TIMEOUT_SECONDS, 0.005
    min_time = Timestamp(partition_end or 0, 0)
    required_time = max(min_time, last_write_time or min_time)
    read_point, midpoint_time = _get_read_point(namespace), None
    while read_point.timestamp < required_time and time.monotonic() < deadline:
        if time.monotonic() > deadline - _CATCH_UP_TIMEOUT_SECONDS / 2:
            midpoint_time = midpoint_time or read_point.timestamp
        time.sleep(delay_seconds := min(2 * delay_seconds, 0.5))
        read_point = _get_read_point(namespace)
    is_advancing = midpoint_time is not None and read_point.timestamp > midpoint_time
    if read_point.timestamp >= (min_time if is_advancing else required_time):
        return read_point
    is_before_partition_end = read_point.timestamp < min_time
    required_event = "the partition's end" if is_before_partition_end else "the primary's last write"
    raise XferError(
        f"The readable data of {namespace} is stale: after {_CATCH_UP_TIMEOUT_SECONDS:g} s its time is "
        f"{_format_time(read_point.timestamp)}, which is before {required_event}, "
        f"{_format_time(min_time if is_before_partition_end else required_time)}",
        REPLICATION_HINT
        + (" If the members are healthy, check the clocks of both hosts." if is_before_partition_end else ""),
    )


def _format_time(timestamp: Timestamp) -> str:
    return f"{timestamp.as_datetime():%Y-%m-%d %H:%M:%S} UTC"


def _get_read_point(namespace: Namespace) -> ReadPoint:
    database = namespace.db
    # Only a mongos selects a time that a member must wait for. The limit also has to allow for a slow view.
    options: Document = {"maxTimeMS": _MONGOS_READ_TIMEOUT_MILLISECONDS} if namespace.is_mongos else {}
    try:
        # Unlike `find`, `aggregate` also returns `atClusterTime` if the collection is newer than the snapshot.
        response = database.command(
            "aggregate",
            namespace.collection,
            pipeline=[{"$limit": 1}, {"$project": {"_id": 1}}],
            cursor={},
            readConcern={"level": "snapshot"},
            read_preference=database.read_preference,
            **options,
        )
        if cluster_time := response["cursor"].get("atClusterTime"):
            return ReadPoint(cluster_time, True)
    except ExecutionTimeout:
        raise XferError(f"A snapshot read of {namespace} timed out", REPLICATION_HINT) from None
    except OperationFailure as error:  # a standalone server, a server before 5.0, or a capped collection before 8.0
        if error.code in TRANSIENT_CODES:
            raise
    member_status = database.command("isMaster", read_preference=database.read_preference)
    if member_status.get("secondary") and "lastWrite" in member_status:
        return ReadPoint(member_status["lastWrite"]["opTime"]["ts"], False)
    return ReadPoint(Timestamp(member_status.get("localTime") or datetime.now(UTC), 2**32 - 1), False)
