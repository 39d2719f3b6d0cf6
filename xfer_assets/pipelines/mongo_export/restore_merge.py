"""`xfer restore --merge`: inserts the exported documents whose `_id` a live collection lacks, and modifies none."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import batched, chain
from typing import NamedTuple, cast

from bson import DatetimeMS

from xfer_assets.codec.bson import TYPE_NULL, find_value, split_documents
from xfer_assets.codec.json_encoder import ExtendedJsonEncoder
from xfer_assets.datasets.merge import plan_distinct_rows
from xfer_assets.datasets.replacement import SOURCE_SETTINGS_KEY
from xfer_assets.datasets.staging import NOOP_WRITE_COMMAND, get_insert_options, validate_and_insert_batch
from xfer_assets.datasets.stored_partition import FileShard
from xfer_assets.engine.documents import Document, is_path_within
from xfer_assets.engine.pool import run_shards
from xfer_assets.engine.progress import ProgressTracker, record_batch
from xfer_assets.engine.retry import retry_transient_errors
from xfer_assets.engine.shards import Batch, Shard
from xfer_assets.engine.temporary_directory import create_temporary_directory
from xfer_assets.engine.write_result import WriteResult
from xfer_assets.errors import CorruptPartitionError, NotFoundError, XferError
from xfer_assets.pipelines.mongo_export.deleted_documents import DeletedDocumentHandler
from xfer_assets.pipelines.mongo_export.mask import get_stored_mask
from xfer_assets.pipelines.mongo_export.restore import TTL_OPTION, verify_partitions
from xfer_assets.pipelines.mongo_export.restore_selection import RestoreSelection
from xfer_assets.stores.mongo.change_stream import build_id_filter
from xfer_assets.stores.mongo.connection import Namespace, translate_errors
from xfer_assets.stores.mongo.ranges import get_min_object_id

BATCH_ROW_COUNT = 5000  # bounds the size of the `_id` lookup and of the write errors
_NEW_COLLECTION_HINT = "Restore into a new collection, without --merge."


class TtlIndex(NamedTuple):
    """A TTL index of the target. For the TTL of a clustered collection, `field_name` is `_id`."""

    name: str
    field_name: str
    expire_after_seconds: int
    partial_filter: Document

    def build_expired_filter(self) -> Document:
        cutoff_seconds = time.time() - self.expire_after_seconds
        bounds: list[object] = [DatetimeMS(int(cutoff_seconds * 1000))]
        if self.field_name == "_id":
            bounds.append(get_min_object_id(datetime.fromtimestamp(max(0, cutoff_seconds), UTC)))
        return {"$and": [{"$or": [{self.field_name: {"$lt": bound}} for bound in bounds]}, self.partial_filter]}


class RejectedDocument(NamedTuple):
    id_json: str
    reason: str


@dataclass
class MergeCounts:
    """The document counts of a merge.

    `expired_counts` maps the name of each TTL index to the number of inserted documents that it will delete at its next
    pass.
    """

    inserted_count: int = 0
    present_count: int = 0
    rejected_count: int = 0
    expired_counts: Counter[str] = field(default_factory=Counter)

    def add_counts(self, other_counts: MergeCounts) -> None:
        self.inserted_count += other_counts.inserted_count
        self.present_count += other_counts.present_count
        self.rejected_count += other_counts.rejected_count
        self.expired_counts.update(other_counts.expired_counts)


@dataclass
class MergeJob:
    """Merges `selection` into `target`. Each document is inserted independently, so a rerun converges."""

    selection: RestoreSelection
    target: Namespace
    allow_transformed: bool = False

    def __post_init__(self) -> None:
        for write_result in self.selection.write_results:
            self._validate_source(write_result)
        self.target = self.target.pin_to_primary()
        self._options, self.ttl_indexes = self._inspect_target()

    def run_merge(self, tracker: ProgressTracker, report_reject: Callable[[RejectedDocument], None]) -> MergeCounts:
        verify_partitions(self.selection.partitions)
        shards = chain.from_iterable(plan.shards for plan in self.selection.plan_newest_first())
        insert_options, total_counts = retry_transient_errors(get_insert_options)(self.target), MergeCounts()
        inserter = _MissingDocumentInserter(self.target, insert_options, "collation" in self._options, self.ttl_indexes)
        with create_temporary_directory() as directory:
            try:
                plan = plan_distinct_rows(cast(list[FileShard], list(shards)), directory, tracker.limits)
            except CorruptPartitionError as error:  # the files match their manifests, so `_id` was not exported
                raise XferError(f"Cannot merge by `_id`: {error.message}", _NEW_COLLECTION_HINT) from None
            try:
                with closing(run_shards(inserter.merge_shard, plan.shards, tracker, plan.size_bytes)) as shard_results:
                    for batch_counts, rejects in shard_results:
                        total_counts.add_counts(batch_counts)
                        for reject in rejects:
                            report_reject(reject)
                self._wait_for_replication()
            except XferError as error:
                hint = f"{error.hint} The inserted documents remain; rerun the command to insert the remainder."
                raise XferError(error.message, hint.lstrip()) from None
        return total_counts

    def _validate_source(self, write_result: WriteResult) -> None:
        mask, settings = get_stored_mask(write_result), write_result.metadata.get(SOURCE_SETTINGS_KEY, {})
        if any(is_path_within(path, "_id") for path in mask):
            raise XferError(
                f"`mask` covers `_id` in partition {write_result.partition_key}, "
                f"so no document would match a document of {self.target}",
                _NEW_COLLECTION_HINT,
            )
        transformations = [f"`mask` {path} ({action})" for path, action in mask.items()]
        transformations += ["`projection`"] * bool(settings.get("projection"))
        transformations += ["`pipeline`"] * any(
            set(stage) - {"$match", "$sort"} for stage in settings.get("pipeline") or ()
        )
        transformations += ["a view"] * (write_result.metadata["metadata"]["type"] == "view")
        if transformations and not self.allow_transformed:
            raise XferError(
                f"The documents of partition {write_result.partition_key} are not the originals, because of "
                f"{', '.join(transformations)}, so --merge would insert hashed, changed or incomplete documents "
                f"into {self.target}",
                f"Nothing was inserted. {_NEW_COLLECTION_HINT} To insert them as stored, pass --allow-transformed.",
            )
        if write_result.metadata["metadata"]["type"] == "timeseries":
            raise XferError(
                f"--merge requires a unique `_id`, but partition {write_result.partition_key} is of a time series",
                _NEW_COLLECTION_HINT,
            )

    @retry_transient_errors
    def _inspect_target(self) -> tuple[Document, list[TtlIndex]]:
        """Return the target's options and TTL indexes. Raise unless it is a regular, uncapped collection."""
        try:
            collection_info = self.target.get_collection_info()
        except NotFoundError as error:
            hint = f"{error.hint} To create it with its indexes, omit --merge."
            raise NotFoundError(error.message, hint) from None
        options = collection_info["options"]
        if collection_info["type"] != "collection":
            raise XferError(
                f"{self.target} is a {collection_info['type']}, which has no unique `_id` index", _NEW_COLLECTION_HINT
            )
        if options.get("capped"):
            raise XferError(f"{self.target} is capped, so an insert can delete another document", _NEW_COLLECTION_HINT)
        with translate_errors(self.target):
            indexes = [dict(index) for index in self.target.get_collection().list_indexes()]
        if TTL_OPTION in options:
            indexes = [
                index | {TTL_OPTION: options[TTL_OPTION]} if index.get("clustered") else index for index in indexes
            ]
        return options, [
            TtlIndex(
                index["name"],
                next(iter(index["key"])),
                int(index[TTL_OPTION]),
                index.get("partialFilterExpression", {}),
            )
            for index in indexes
            if TTL_OPTION in index
        ]

    @retry_transient_errors
    def _wait_for_replication(self) -> None:
        """Wait, with a no-op write, until all earlier writes to the target are replicated.

        A document that was counted as present may be an unreplicated insert of a failed run.
        """
        self.target.run_write_command(NOOP_WRITE_COMMAND)


@dataclass(frozen=True)
class _MissingDocumentInserter:
    target: Namespace
    insert_options: Document
    has_collation: bool
    ttl_indexes: list[TtlIndex]

    def merge_shard(self, shard: Shard) -> Iterator[tuple[MergeCounts, list[RejectedDocument]]]:
        for batch in shard.iter_batches():
            record_batch(batch.row_count, len(batch.data))
            for documents in batched(split_documents(batch.data), BATCH_ROW_COUNT, strict=False):
                yield self._merge_documents(list(documents))

    def _merge_documents(self, documents: list[bytes]) -> tuple[MergeCounts, list[RejectedDocument]]:
        """Insert the `documents` that the target lacks, and return the counts and the rejected documents.

        A lookup precedes the insert, because the `_id` index of a sharded collection is unique only within a shard.
        """
        missing_documents, attempt_count = self._find_missing_documents(documents), 0

        @retry_transient_errors
        def insert_missing_documents() -> dict[bytes, Document]:
            nonlocal attempt_count
            attempt_count += 1
            write_errors = validate_and_insert_batch(
                self.target, self.insert_options, Batch.from_rows(missing_documents)
            )
            return {missing_documents[error["index"]]: error for error in write_errors}

        errors_by_document = insert_missing_documents()
        # A write error does not show whether the `_id` exists: the server reports only one violation per document,
        # and a duplicate key may belong to another index.
        rejected_documents = dict.fromkeys(self._find_missing_documents(list(errors_by_document)))
        # A failed document that now exists was inserted by an earlier attempt if there was one, else by another writer.
        failed_documents = rejected_documents if attempt_count > 1 else errors_by_document
        inserted_documents = [document for document in missing_documents if document not in failed_documents]
        expired_counts = Counter(
            {
                ttl_index.name: self._count_expired_documents(inserted_documents, ttl_index)
                for ttl_index in self.ttl_indexes
            }
        )
        counts = MergeCounts(
            len(inserted_documents),
            len(documents) - len(inserted_documents) - len(rejected_documents),
            len(rejected_documents),
            expired_counts,
        )
        return counts, [_create_reject(document, errors_by_document[document]) for document in rejected_documents]

    @retry_transient_errors
    def _find_missing_documents(self, documents: list[bytes]) -> list[bytes]:
        if not documents:
            return []
        missing_documents = split_documents(
            DeletedDocumentHandler(self.target, None, "", should_write=True)(documents).data
        )
        return self._omit_collation_matches(missing_documents) if self.has_collation else missing_documents

    def _omit_collation_matches(self, documents: list[bytes]) -> list[bytes]:
        """Return the `documents` whose `_id` equals none in the target under the target's collation.

        Only the server can compare values under a collation, so `documents` is bisected with lookups.
        """
        with translate_errors(self.target):
            if not documents or not self.target.get_collection().count_documents(build_id_filter(documents), limit=1):
                return documents
        if not (middle_index := len(documents) // 2):
            return []
        return self._omit_collation_matches(documents[:middle_index]) + self._omit_collation_matches(
            documents[middle_index:]
        )

    @retry_transient_errors
    def _count_expired_documents(self, documents: list[bytes], ttl_index: TtlIndex) -> int:
        """Return the number of `documents` that have expired under `ttl_index`.

        The unexpired documents are counted and subtracted, because the server may have deleted the expired ones.
        """
        if not documents:
            return 0
        query = build_id_filter(documents) | {"$nor": [ttl_index.build_expired_filter()]}
        with translate_errors(self.target):
            return len(documents) - self.target.get_collection().count_documents(query)


def _create_reject(document: bytes, write_error: Document) -> RejectedDocument:
    id_json = ExtendedJsonEncoder("relaxed").encode_value(find_value(document, [b"_id"]) or (TYPE_NULL, b"")).decode()
    reason = write_error.get("errmsg") or f"error {write_error['code']}"
    if details := write_error.get("errInfo", {}).get("details"):
        reason += f": {details}"
    return RejectedDocument(id_json, " ".join(reason.split())[:500])
