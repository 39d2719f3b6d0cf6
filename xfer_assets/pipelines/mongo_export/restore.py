"""Restore of exported partitions to one collection: verify, load a staging collection, and rename it."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any

import bson
import orjson
from pymongo import ReadPreference

from xfer_assets.codec.masking import Mask
from xfer_assets.datasets.staging import StagingCollection, create_staging_collection
from xfer_assets.datasets.stored_partition import StoredPartition, validate_manifest_value
from xfer_assets.engine.concurrency import map_concurrently
from xfer_assets.engine.documents import CODEC_OPTIONS, Document
from xfer_assets.engine.progress import ProgressTracker
from xfer_assets.engine.retry import retry_transient_errors
from xfer_assets.engine.write_result import WriteResult
from xfer_assets.errors import XferError
from xfer_assets.formats import ndjson
from xfer_assets.pipelines.mongo_export.mask import get_stored_mask
from xfer_assets.pipelines.mongo_export.masked_metadata import MASK_OMISSIONS_KEY, remove_masked_metadata
from xfer_assets.pipelines.mongo_export.restore_selection import RestoreSelection
from xfer_assets.stores.mongo.bulk_write import DUPLICATE_KEY_CODE
from xfer_assets.stores.mongo.connection import Namespace, translate_errors
from xfer_assets.stores.mongo.sharding import copy_shard_key

TTL_OPTION = "expireAfterSeconds"


def verify_partitions(partitions: Sequence[StoredPartition]) -> None:
    list(map_concurrently(verify_partition, partitions))


def verify_partition(stored_partition: StoredPartition) -> None:
    """Compare the SHA-256 and row count of `stored_partition` with its manifest, without decompressing the file.

    The row count of each block is verified later, when the block is read.
    """
    manifest = stored_partition.manifest
    stored_partition.validate_sha256()
    row_count = sum(block.row_count for block in manifest.blocks)
    validate_manifest_value("row count", stored_partition.data_file, row_count, manifest.write_result.row_count)


@dataclass
class CollectionSpec:
    """Options and indexes for recreating the collection. `ttl_rules` are separate, in `collMod` format.

    TTL rules would delete an old partition's documents within a minute of the restore.
    `mask_omissions` describes the options and indexes that are omitted because of a mask.
    """

    options: Document
    indexes: list[Document]
    ttl_rules: list[Document] = field(default_factory=list)
    mask_omissions: list[str] = field(default_factory=list)

    @classmethod
    def from_partition(
        cls, stored_partition: StoredPartition, with_indexes: bool, masks: Sequence[Mask]
    ) -> CollectionSpec:
        """Return the options and indexes in the manifest of `stored_partition`, without those that `masks` exclude.

        `masks` are the masks of all restored partitions, which may differ from the mask of `stored_partition`.
        """
        manifest_metadata = stored_partition.manifest.write_result.metadata
        json_metadata = deepcopy(manifest_metadata["metadata"])
        omissions = list(manifest_metadata.get(MASK_OMISSIONS_KEY, []))
        for mask in masks:
            omissions += remove_masked_metadata(json_metadata, mask)
        metadata = bson.decode(ndjson.NdjsonFormat("canonical").decode(orjson.dumps(json_metadata)).data, CODEC_OPTIONS)
        options = metadata["options"]
        if "encryptedFields" in options:
            raise XferError(
                "The export has the option `encryptedFields` (Queryable Encryption), which cannot be restored"
            )
        if metadata["type"] == "view":
            del options["viewOn"], options["pipeline"]
        collection_spec = cls(options, [], mask_omissions=omissions)
        if TTL_OPTION in options:
            collection_spec.ttl_rules.append({TTL_OPTION: options.pop(TTL_OPTION)})
        for index in metadata["indexes"] if with_indexes else ():
            if index["name"] == "_id_" or index.get("clustered"):
                continue
            index.pop("ns", None)
            if "collation" in options:  # otherwise an index without a collation would inherit the collection's
                index.setdefault("collation", {"locale": "simple"})
            if TTL_OPTION in index:
                index_rule = {"name": index["name"], TTL_OPTION: index.pop(TTL_OPTION)}
                collection_spec.ttl_rules.append({"index": index_rule})
            collection_spec.indexes.append(index)
        return collection_spec


@dataclass
class RestoreJob:
    """Restores `selection` to `target`. A failure before the rename leaves `target` unchanged.

    `is_full_restore` implies `keep_newest`, unless the collection is capped or a time series.
    """

    selection: RestoreSelection
    target: Namespace
    may_replace: bool = False
    allow_shrink: bool = False
    keep_newest: bool = False
    keep_ttl: bool = False
    with_indexes: bool = True
    is_full_restore: bool = False

    def __post_init__(self) -> None:
        masks = list(filter(None, map(get_stored_mask, self.selection.write_results)))
        self.collection_spec = CollectionSpec.from_partition(self.selection.partitions[-1], self.with_indexes, masks)
        can_deduplicate = {"capped", "timeseries"}.isdisjoint(self.collection_spec.options)
        if self.keep_newest and not can_deduplicate:
            collection_type = "capped" if "capped" in self.collection_spec.options else "time series"
            raise XferError(f"--keep-newest is not supported, because the export is of a {collection_type} collection")
        self.keep_newest |= self.is_full_restore and can_deduplicate

    def run_restore(
        self, tracker: ProgressTracker, report_discard: Callable[[int], None] = lambda _: None
    ) -> WriteResult:
        """Restore the partitions. If the target is not empty, first pass its document count to `report_discard`."""
        options = self.collection_spec.options
        write_result = WriteResult(self.selection.write_results[-1].partition_key, str(self.target))
        if existing_count := self._validate_target_replaceable(self.selection.row_count):
            report_discard(existing_count)
        verify_partitions(self.selection.partitions)
        if options.get("capped"):  # a capped collection must preserve insertion order
            tracker.limits = replace(tracker.limits, worker_count=1)
        # Documents may predate the validator, or have bypassed it.
        insert_options = {"bypassDocumentValidation": True} if options.get("validator") else {}
        with create_staging_collection(self.target, options, allow_unmanaged_target=True) as staging:
            # For a duplicate _id, the first inserted document is kept.
            plans = [stored_partition.create_read_plan() for stored_partition in self.selection.partitions]
            for plan in self.selection.plan_newest_first() if self.keep_newest else plans:
                staging.insert_shards(plan, write_result, tracker, **insert_options)
            self._validate_row_count(staging, write_result)

            def validate_target() -> None:
                self._validate_target_replaceable(write_result.row_count)

            if "timeseries" in options:
                validate_target()
                self._replace_time_series(staging)
            else:
                self._create_indexes(staging)
                copy_shard_key(self.target, staging.namespace)
                staging.rename_to_target(validate_target)
        for ttl_rule in self.collection_spec.ttl_rules if self.keep_ttl else ():
            self._run_post_restore_command("collMod", **ttl_rule)
        return write_result

    @retry_transient_errors
    def _validate_target_replaceable(self, row_count: int) -> int:
        """Return the target's document count. Raise unless `row_count` documents may replace them."""
        if not (collection_info := self.target.find_collection_info()):
            return 0
        timeseries_options = self.collection_spec.options.get("timeseries")
        if collection_info["type"] == "view" or collection_info["options"].get("timeseries") != timeseries_options:
            raise XferError(
                f"{self.target} is a view or has different `timeseries` options than the export "
                f"({timeseries_options}), so MongoDB cannot replace it atomically",
                "Drop it, or restore under another name.",
            )
        primary_collection = self.target.get_collection().with_options(read_preference=ReadPreference.PRIMARY)
        with translate_errors(self.target):
            existing_count = (
                primary_collection.count_documents({})
                if self.may_replace
                else primary_collection.count_documents({}, limit=1)
            )
        if existing_count and not self.may_replace:
            raise XferError(
                f"{self.target} is not empty",
                "Restore under another name, pass --merge to insert only the missing documents, "
                "or pass --replace to discard its documents.",
            )
        if row_count < existing_count and not self.allow_shrink:
            raise XferError(
                f"--replace would discard the {existing_count:,} documents of {self.target}, and restore {row_count:,}",
                "The target was not changed. Restore under another name, or pass --allow-shrink.",
            )
        return existing_count

    def _validate_row_count(self, staging: StagingCollection, write_result: WriteResult) -> None:
        actual_count, expected_count = staging.count_documents(), write_result.row_count
        if actual_count == expected_count:
            return
        if actual_count < expected_count and self.keep_newest:
            write_result.row_count, write_result.counters["superseded"] = actual_count, expected_count - actual_count
            return
        if actual_count > expected_count:
            hint = "A batch was sent twice after a lost connection. Rerun the restore."
        elif self.collection_spec.options.get("capped"):
            hint = "The documents exceed the capped size or have duplicate _id values. Restore fewer partitions."
        else:
            hint = "Some documents have duplicate _id values. Pass --keep-newest to keep the newest version of each."
        raise XferError(
            f"The export has {expected_count:,} documents, but {self.target} would contain {actual_count:,}",
            f"The target was not changed. {hint}",
        )

    def _create_indexes(self, staging: StagingCollection) -> None:
        try:
            staging.create_indexes(self.collection_spec.indexes)
        except XferError as error:
            if f"E{DUPLICATE_KEY_CODE}" not in error.message:
                raise
            raise XferError(
                error.message,
                "The target was not changed. A deleted or older document can have the unique key of a newer one: "
                "pass --no-indexes, or restore fewer partitions.",
            ) from None

    def _replace_time_series(self, staging: StagingCollection) -> None:
        """Replace the target atomically with $out, because a time series collection cannot be renamed."""
        options = self.collection_spec.options
        output_namespace = {"db": self.target.database, "coll": self.target.collection}
        with translate_errors(self.target):
            if len(options) > 1 and not self.target.find_collection_info():  # $out keeps a target's options
                self.target.db.command("create", self.target.collection, **options)
            stages = [{"$out": {**output_namespace, "timeseries": options["timeseries"]}}]
            staging.collection.aggregate(stages)
        if self.collection_spec.indexes:
            self._run_post_restore_command("createIndexes", indexes=self.collection_spec.indexes)

    def _run_post_restore_command(self, command_name: str, **arguments: Any) -> None:
        @retry_transient_errors
        def run_command() -> None:
            self.target.run_write_command({command_name: self.target.collection, **arguments})

        try:
            run_command()
        except XferError as error:
            message = f"The documents are restored, but {command_name} did not run. {error.message}"
            raise XferError(message, error.hint) from None
