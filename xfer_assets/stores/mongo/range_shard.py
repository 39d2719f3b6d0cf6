"""The shard that reads one range of a collection."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from bson import Timestamp
from pymongo.errors import OperationFailure

from xfer_assets.codec.masking import Mask, mask_batch
from xfer_assets.engine.documents import Document
from xfer_assets.engine.progress import record_batch
from xfer_assets.engine.shards import Batch
from xfer_assets.errors import TransientError, XferError
from xfer_assets.formats.bson import split_batch, to_batch
from xfer_assets.stores.mongo.connection import Namespace, translate_errors
from xfer_assets.stores.mongo.stable_scan import ScanGuard, UnstableScanError

OFF_SNAPSHOT_COUNTER = "ranges_off_snapshot"
BATCH_BYTES = 1 << 20
SNAPSHOT_EXPIRED_CODES = {239, 246, 250}  # SnapshotTooOld, SnapshotUnavailable, StaleChunkHistory


class SnapshotExpiredError(XferError):
    """The snapshot of a shard with `is_snapshot_required` expired before the read completed."""


def build_read_concern(cluster_time: Timestamp | None) -> Document:
    return {"readConcern": {"level": "snapshot", "atClusterTime": cluster_time}} if cluster_time else {}


@dataclass
class RangeShard:
    """A shard that runs the aggregation `stages` at the snapshot `cluster_time`.

    If the snapshot expires, the retry reads without a snapshot, unless `is_snapshot_required` is set. `guard` validates
    such a read. `is_date_range` means that an update can move a document to another shard.
    `mask` is applied to each batch before it is yielded.
    """

    namespace: Namespace
    stages: list[Document]
    cluster_time: Timestamp | None = None
    batch_row_count: int = 1000
    options: Document = field(default_factory=dict)
    guard: ScanGuard | None = None
    is_date_range: bool = False
    mask: Mask = field(default_factory=dict)
    is_snapshot_required: bool = False

    def remove_snapshot(self, min_cluster_time: Timestamp) -> RangeShard:
        """Return a copy that reads majority-committed data at or after `min_cluster_time`, with no time limit.

        It can return a document more than once if that document changes during the read.
        """
        options = {**self.options, "readConcern": {"level": "majority", "afterClusterTime": min_cluster_time}}
        return replace(self, cluster_time=None, guard=None, options=options)

    def iter_batches(self) -> Iterator[Batch]:
        with translate_errors(self.namespace):
            if not self.cluster_time:
                yield from self._read_without_snapshot()
                yield Batch(b"", 0, {OFF_SNAPSHOT_COUNTER: 1})
                return
            try:
                yield from self._read_batches(self.options)
            except OperationFailure as error:
                if error.code not in SNAPSHOT_EXPIRED_CODES:
                    raise
                if self.is_snapshot_required:
                    raise SnapshotExpiredError(
                        f"The snapshot of {self.namespace} at {self.cluster_time} has expired"
                    ) from None
                self.cluster_time = None
                raise TransientError(
                    f"The snapshot of {self.namespace} has expired from the server's history"
                ) from None

    def _read_without_snapshot(self) -> Iterator[Batch]:
        if self.guard and not self.guard.is_unchanged():
            self._switch_to_stable_order(self.guard)
        index_name = self.guard and self.guard.index_name
        yield from self._read_batches({"hint": index_name} if index_name else self.options)
        if self.guard and not self.guard.is_unchanged():
            self._switch_to_stable_order(self.guard)
            raise TransientError(f"Indexed fields of {self.namespace} changed during a read without a snapshot")

    def _switch_to_stable_order(self, guard: ScanGuard) -> None:
        if self.is_date_range:
            raise UnstableScanError(
                f"The snapshot of {self.namespace} expired during the read, and dates may have changed concurrently",
                "Rerun the partition, or increase the server's minSnapshotHistoryWindowInSeconds.",
            )
        self.options, self.guard = {"hint": guard.stable_hint}, None

    def _read_batches(self, options: Document) -> Iterator[Batch]:
        with self.namespace.get_collection().aggregate_raw_batches(
            self.stages,
            batchSize=self.batch_row_count,
            allowDiskUse=True,
            **options,
            **build_read_concern(self.cluster_time),
        ) as cursor:
            for raw_batch in cursor:
                for batch in split_batch(to_batch(raw_batch), 2 * BATCH_BYTES, self.batch_row_count):  # type: ignore[arg-type]
                    record_batch(batch.row_count, len(batch.data))
                    yield replace(batch, data=mask_batch(batch.data, self.mask)) if self.mask else batch
