"""Synchronizes mismatched documents with the current table items.

Each document is read before its item, and written only if it has not changed since. So every
write is at least as new as the document it replaces, and live replication writes take precedence.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import orjson

from xfer_assets.datasets.stored_partition import FileShard
from xfer_assets.engine.progress import record_batch
from xfer_assets.engine.shards import Batch
from xfer_assets.formats.dynamo_json import (
    DynamoItem,
    ItemKey,
    KeySchema,
    canonicalize_number,
    to_document,
    to_json_number,
)
from xfer_assets.pipelines.search_reconcile.field_tree import remove_paths
from xfer_assets.pipelines.search_reconcile.id_template import IdTemplate
from xfer_assets.pipelines.search_reconcile.reconcile_config import ReconcileConfig, select_fields
from xfer_assets.pipelines.search_reconcile.samples import encode_sampled_batch
from xfer_assets.pipelines.search_reconcile.write_scope import UnsafeWriteError, WriteScope, is_content_equal
from xfer_assets.stores.opensearch import MAX_ID_BYTES, Hit, get_version
from xfer_assets.stores.opensearch_bulk import BulkAction, parse_conflict_version

_INITIAL_BATCH_ROWS, _MAX_BATCH_ROWS = 20, 2000  # the number of mismatches in memory at a time
_BATCH_BYTES = 4 << 20

type MismatchRow = dict[str, Any]


class SkippedWrite(NamedTuple):
    outcome: str
    reason: str


_CONCURRENT_CHANGE = SkippedWrite("superseded", "The document changed during the repair")


@dataclass(frozen=True)
class RepairPolicy:
    delete_orphans: bool
    max_orphan_fraction: float
    max_write_fraction: float
    max_bulk_bytes: int
    repair_fields: list[str]


@dataclass(frozen=True)
class RepairShard:
    """A shard of the mismatches. Idempotent: on a rerun, repaired rows have the outcome `superseded`."""

    config: ReconcileConfig
    policy: RepairPolicy
    scope: WriteScope
    key_schema: KeySchema
    table_fields: list[str]
    mismatches: FileShard

    @cached_property
    def _id_template(self) -> IdTemplate:
        return IdTemplate(self.key_schema, self.config.id_template)

    @cached_property
    def _compared_fields(self) -> frozenset[str]:
        return self.config.get_compared_fields(self.table_fields)

    def iter_batches(self) -> Iterator[Batch]:
        for rows in self._iter_repaired_rows(is_dry_run=False):
            yield encode_sampled_batch(rows, "outcome", Counter(row["outcome"] for row in rows))

    def iter_write_counts(self) -> Iterator[int]:
        """Yield the number of documents that each batch would index, without writing."""
        for rows in self._iter_repaired_rows(is_dry_run=True):
            yield sum(row["outcome"] == "indexed" for row in rows)

    def _iter_repaired_rows(self, is_dry_run: bool) -> Iterator[list[MismatchRow]]:
        max_rows = _INITIAL_BATCH_ROWS
        for block in self.mismatches.iter_decompressed_blocks():
            lines = block.splitlines()
            while lines:
                row_count = self.config.table.limits.compute_batch_row_count(max_rows, 0)
                rows, lines = list(map(orjson.loads, lines[:row_count])), lines[row_count:]
                record_batch(len(rows), 0)
                writes, size_bytes = self._plan_writes(rows, {})
                if not is_dry_run:
                    self._apply_writes(rows, writes)
                max_rows = max(1, min(_MAX_BATCH_ROWS, max_rows * 10, _BATCH_BYTES * len(rows) // (size_bytes + 1)))
                yield rows

    def _apply_writes(self, rows: list[MismatchRow], writes: list[BulkAction]) -> None:
        """Send `writes`. The creation of a recently deleted document conflicts, and is retried at that version."""
        rows_by_id = {row["id"]: row for row in rows}
        created_ids = {write.id for write in writes if write.version is None}
        deleted_versions = {}
        for document_id, (status_code, reason) in self.config.index.write_bulk(
            writes, self.policy.max_bulk_bytes
        ).items():
            if (
                status_code == 409
                and document_id in created_ids
                and (version := parse_conflict_version(reason)) is not None
            ):
                deleted_versions[document_id] = version
                del rows_by_id[document_id]["outcome"]
            elif status_code in (404, 409):
                rows_by_id[document_id].update(_CONCURRENT_CHANGE._asdict())
            else:
                rows_by_id[document_id].update(outcome="rejected", reason=reason)
        if retry_rows := [rows_by_id[document_id] for document_id in deleted_versions]:
            self._apply_writes(retry_rows, self._plan_writes(retry_rows, deleted_versions)[0])

    def _plan_writes(self, rows: list[MismatchRow], deleted_versions: dict[str, int]) -> tuple[list[BulkAction], int]:
        """Set the outcome of each of `rows`. Return the writes, and max(fetched bytes, bytes to write)."""
        for row in rows:
            if (id_bytes := len(row["id"].encode())) > MAX_ID_BYTES:
                row.update(outcome="rejected", reason=f"The id has {id_bytes} bytes; the limit is {MAX_ID_BYTES}")
            elif row["kind"] == "orphaned" and not self.policy.delete_orphans:
                row.update(outcome="kept", reason="delete_orphans is off")
        pending_rows = {row["id"]: row for row in rows if "outcome" not in row}
        documents_by_id, fetched_bytes = self.config.index.get_documents(list(pending_rows))
        keys_by_id = {
            document_id: self._get_candidate_keys(row, documents_by_id.get(document_id))
            for document_id, row in pending_rows.items()
        }
        complete_keys = [
            key for candidate_keys in keys_by_id.values() for key in candidate_keys if len(key) == len(self.key_schema)
        ]
        id_template = self._id_template
        items_by_id = {
            id_template.format_id(id_template.extract_key_values(item)): item
            for item in self.config.table.get_items(self.key_schema, complete_keys)
        }

        writes = []
        for document_id, row in pending_rows.items():
            document, item = documents_by_id.get(document_id), items_by_id.get(document_id)
            action: BulkAction | SkippedWrite
            if document and document_id in deleted_versions:
                action = _CONCURRENT_CHANGE
            elif item and self.config.item_filter and not self.config.item_filter.matches_item(item):
                action = SkippedWrite("kept", "The table has the item, but item_filter excludes it")
            elif row["kind"] == "orphaned":
                action = self._plan_deletion(document_id, document, item, keys_by_id[document_id])
            elif not item:
                action = SkippedWrite("superseded", "The item was deleted after the scan")
            else:
                try:
                    action = (
                        self._plan_replacement(document, item)
                        if document
                        else self._plan_creation(row, item, deleted_versions.get(document_id))
                    )
                except UnsafeWriteError as error:
                    action = SkippedWrite("rejected", str(error))
                except (orjson.JSONEncodeError, RecursionError) as error:
                    action = SkippedWrite("rejected", f"A field of the feed cannot be preserved: {error}")
            if isinstance(action, BulkAction):
                writes.append(action)
                row["outcome"] = "indexed" if action.source else "deleted"
            else:
                row.update(action._asdict())
        return writes, max(fetched_bytes, sum(len(write.source or b"") for write in writes))

    def _get_candidate_keys(self, row: MismatchRow, document: Hit | None) -> list[ItemKey]:
        """Return the candidate item keys of `row`. For an orphan, they are parsed from its id."""
        if "key" in row:
            return [row["key"]]
        keys = self._id_template.parse_keys(row["id"]) if document else []
        partition_key_name = next(iter(self.key_schema))
        if document and keys and partition_key_name not in keys[0]:
            key_value = document.get("_source", {}).get(partition_key_name)
            if isinstance(key_value, orjson.Fragment):
                key_value = canonicalize_number(orjson.dumps(key_value).decode())
            if isinstance(key_value, str) and self._id_template.is_valid_key_value(partition_key_name, key_value):
                return [{partition_key_name: key_value, **key} for key in keys]
        return keys

    def _plan_creation(self, row: MismatchRow, item: DynamoItem, deleted_version: int | None) -> BulkAction:
        self.scope.validate_item_type(row["id"], row["key"], item)
        expected = remove_paths(to_document(item, to_json_number), self.config.ignored_tree)
        return BulkAction(row["id"], deleted_version, orjson.dumps(self.scope.build_source(expected, None)))

    def _plan_replacement(self, document: Hit, item: DynamoItem) -> BulkAction | SkippedWrite:
        up_to_date_skip = SkippedWrite("superseded", "The document is already up to date")
        if not self.config.is_content_compared:
            return up_to_date_skip
        actual, ignored_tree = self.config.get_document_source(document), self.config.ignored_tree
        expected = remove_paths(to_document(select_fields(self._compared_fields, item), to_json_number), ignored_tree)
        if is_content_equal(expected, remove_paths(select_fields(self._compared_fields, actual), ignored_tree)):
            return up_to_date_skip
        source = self.scope.build_source(expected, actual)
        encoded_source = orjson.dumps(source)
        if is_content_equal(source, actual):
            reason = "The document differs only in fields that the feed omits or adds. List them in ignore_fields"
            return SkippedWrite("kept", reason)
        self.scope.validate_replacement()
        return BulkAction(document["_id"], get_version(document), encoded_source)

    def _plan_deletion(
        self, document_id: str, document: Hit | None, item: DynamoItem | None, keys: list[ItemKey]
    ) -> BulkAction | SkippedWrite:
        if not document:
            return SkippedWrite("superseded", "The document was deleted after the scan")
        partition_key_name, attribute_type = next(iter(self.key_schema.items()))
        if any(partition_key_name not in key for key in keys):
            reason = f"Neither the id nor the document contains {partition_key_name!r}, which the item lookup requires"
            return SkippedWrite("rejected", reason)
        partition_key_values = (key[partition_key_name] for key in keys if len(key) < len(self.key_schema))
        if item or any(
            self.config.table.has_partition(partition_key_name, attribute_type, key_value)
            for key_value in partition_key_values
        ):
            return SkippedWrite("superseded", "The table now has the item")
        return BulkAction(document_id, get_version(document), None)
