"""Atomic collection replacement: rows are loaded into a staging collection, which is then renamed to the target.

A manifest is stored under the collection's UUID, which the rename preserves. It is written before
the rename, so it always matches the data, and it marks a collection as managed.
"""

import secrets
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import bson
import orjson
import pymongo
from pymongo.collection import Collection
from pymongo.errors import CollectionInvalid, OperationFailure, PyMongoError

from xfer_assets.datasets.managed_collections import (
    MANIFEST_COLLECTION,
    delete_orphaned_manifests,
    drop_staging_collections,
    find_write_result,
    get_collection_uuid,
    get_manifest_collection,
    get_manifest_collection_uuid,
    get_staging_prefix,
)
from xfer_assets.datasets.manifest import (
    FORMAT_VERSION,
)
from xfer_assets.engine.documents import CODEC_OPTIONS, Document
from xfer_assets.engine.pool import run_shards
from xfer_assets.engine.progress import ProgressTracker
from xfer_assets.engine.retry import retry_transient_errors
from xfer_assets.engine.shards import Batch, Shard, Statistics
from xfer_assets.engine.stream import ReadPlan
from xfer_assets.engine.write_result import WriteResult, get_utc_timestamp
from xfer_assets.errors import XferError, create_concurrent_write_error, format_count
from xfer_assets.stores.mongo.bulk_write import (
    BYPASS_EMPTY_TIMESTAMP_OPTION,
    DUPLICATE_KEY_CODE,
    EMPTY_TIMESTAMP_PATTERN,
    insert_batch,
)
from xfer_assets.stores.mongo.connection import Namespace, translate_errors

NOOP_WRITE_COMMAND = {"update": MANIFEST_COLLECTION, "updates": [{"q": {"_id": None}, "u": {"$set": {"name": None}}}]}
_UNKNOWN_FIELD_CODE = 40415


@dataclass
class StagingCollection:
    """A collection being loaded. `previous_result` describes the collection that it will replace."""

    target: Namespace
    namespace: Namespace
    previous_result: WriteResult | None
    uuid: Any
    replaced_uuid: Any
    insert_options: Document

    def insert_batch(self, batch: Batch, should_replicate: bool) -> list[Document]:
        """Insert `batch` from this process, and return the write errors.

        The last insert must set `should_replicate`: its write concern covers the earlier inserts too, and
        `commit` detects any that a failover rolled back before it.
        """
        options = {} if should_replicate else {"writeConcern": {"w": 1}}
        return validate_and_insert_batch(self.namespace, self.insert_options | options, batch)

    def insert_shards(
        self, plan: ReadPlan, write_result: WriteResult, tracker: ProgressTracker, **options: Any
    ) -> None:
        """Insert the rows of `plan` in parallel, and count them in `write_result`."""
        task = partial(_insert_shard, self.namespace, self.insert_options | options)
        with closing(run_shards(task, plan.shards, tracker, plan.size_bytes)) as batch_results:
            for batch_result in batch_results:
                write_result.add_batch(*batch_result)

    @retry_transient_errors
    def count_documents(self) -> int:
        with translate_errors(self.target):
            document_count = self.collection.count_documents({})
        self._verify_ownership()
        return document_count

    @retry_transient_errors
    def create_indexes(self, indexes: list[Document]) -> None:
        """Build `indexes`, a list of `createIndexes` specifications."""
        if indexes:
            self.namespace.create_indexes(indexes)

    def commit(self, write_result: WriteResult) -> None:
        """Rename the collection to `target` if its document count equals `write_result.row_count`."""
        document_count = self.count_documents()
        if document_count != write_result.row_count:
            raise XferError(
                f"{format_count(write_result.row_count, 'document was', 'documents were')} sent to {self.target}, "
                f"but it contains {document_count:,}",
                "The target was not changed. Check the source for duplicate _id values.",
            )
        write_result.finished_at = get_utc_timestamp()
        self.rename_to_target(partial(self._write_manifest, write_result))

    @property
    def collection(self) -> Collection[Document]:
        return self.namespace.pin_to_primary().get_collection()

    def _verify_ownership(self) -> None:
        if retry_transient_errors(get_collection_uuid)(self.namespace) != self.uuid:
            raise create_concurrent_write_error(self.target)

    @retry_transient_errors
    def rename_to_target(self, before_rename: Callable[[], None]) -> None:
        """Rename the collection to `target`. `before_rename` runs first, and may raise to abort."""
        with translate_errors(self.target):
            target_uuid = get_collection_uuid(self.target)
            if target_uuid != self.uuid:  # else an earlier attempt succeeded, and its reply was lost
                self._verify_ownership()
                before_rename()
                self.collection.rename(self.target.collection, dropTarget=target_uuid is not None)
            delete_orphaned_manifests(self.target)

    def _write_manifest(self, write_result: WriteResult) -> None:
        if get_collection_uuid(self.target) not in (None, self.replaced_uuid) and not find_write_result(self.target):
            raise _build_unmanaged_collection_error(self.target)
        manifest = {
            "name": self.target.collection,
            "format_version": FORMAT_VERSION,
            "receipt": orjson.dumps(write_result.to_dict()).decode(),
        }
        if self.target.is_mongos:
            manifest["manifest_collection_uuid"] = get_manifest_collection_uuid(self.target)
        get_manifest_collection(self.target).replace_one({"_id": self.uuid}, manifest, upsert=True)


@contextmanager
def create_staging_collection(
    target: Namespace, options: Document | None = None, allow_unmanaged_target: bool = False
) -> Iterator[StagingCollection]:
    """Yield a staging collection created with `options`, and drop it unless it is committed.

    Earlier staging collections of `target` are dropped first, so a concurrent run fails at its commit.
    """
    namespace = replace(target, collection=get_staging_prefix(target) + secrets.token_hex(4))
    staging = _initialize_staging(target, namespace, options or {}, allow_unmanaged_target)
    try:
        yield staging
    finally:
        with suppress(PyMongoError), pymongo.timeout(5):  # else the next run drops it
            namespace.get_collection().drop()


@retry_transient_errors
def _initialize_staging(
    target: Namespace, namespace: Namespace, options: Document, allow_unmanaged_target: bool
) -> StagingCollection:
    target_uuid, previous_result = get_collection_uuid(target), find_write_result(target)
    if target_uuid and not previous_result and not allow_unmanaged_target:
        raise _build_unmanaged_collection_error(target)
    database = target.db
    with translate_errors(target):
        drop_staging_collections(target)
        if target.is_mongos and not get_manifest_collection_uuid(target):  # manifests record its UUID
            with suppress(CollectionInvalid):
                database.create_collection(MANIFEST_COLLECTION)
    namespace.run_write_command({"create": namespace.collection, **options})
    return StagingCollection(
        target, namespace, previous_result, get_collection_uuid(namespace), target_uuid, get_insert_options(target)
    )


def get_insert_options(target: Namespace) -> Document:
    """Return the option that preserves Timestamp(0, 0), if the server supports it."""
    with translate_errors(target):
        try:
            target.db.command({**NOOP_WRITE_COMMAND, "writeConcern": {"w": 1}, BYPASS_EMPTY_TIMESTAMP_OPTION: True})
        except OperationFailure as error:
            if error.code != _UNKNOWN_FIELD_CODE:
                raise
            return {}
    return {BYPASS_EMPTY_TIMESTAMP_OPTION: True}


def validate_and_insert_batch(namespace: Namespace, options: Document, batch: Batch) -> list[Document]:
    if BYPASS_EMPTY_TIMESTAMP_OPTION not in options and EMPTY_TIMESTAMP_PATTERN.search(batch.data):
        for document in bson.decode_all(batch.data, CODEC_OPTIONS):
            for field_name, field_value in document.items():
                if field_name != "_id" and field_value == bson.Timestamp(0, 0):
                    raise XferError(
                        f"Field {field_name!r:.200} of the document with _id {document.get('_id')!r:.200} is "
                        "Timestamp(0, 0), which this server would replace with the current time",
                        "The document was not inserted. Upgrade MongoDB to its latest patch release.",
                    )
    return insert_batch(namespace, batch, **options)


def _build_unmanaged_collection_error(target: Namespace) -> XferError:
    return XferError(
        f"The collection {target} exists, and xfer-assets did not create it",
        "Rename or drop it, or change the pipeline's name or database.",
    )


def _insert_shard(
    namespace: Namespace, options: Document, shard: Shard
) -> Iterator[tuple[int, int, dict[str, int], Statistics | None]]:
    for batch in shard.iter_batches():
        # A retried shard reinserts its documents. The final count detects duplicates in the source.
        for write_error in validate_and_insert_batch(namespace, options, batch):
            if write_error["code"] != DUPLICATE_KEY_CODE:
                raise XferError(f"MongoDB rejected a document: {write_error['errmsg'][:600]}")
        yield batch.row_count, len(batch.data), batch.counters, batch.statistics
