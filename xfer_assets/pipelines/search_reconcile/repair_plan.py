"""The plan of a repair: its validation before the first write, and the scope of its writes."""

from collections.abc import Iterator
from contextlib import closing
from functools import partial
from itertools import accumulate
from typing import Any

from xfer_assets.datasets.stored_partition import StoredPartition
from xfer_assets.engine.pool import run_shards
from xfer_assets.engine.progress import ProgressTracker
from xfer_assets.engine.retry import retry_transient_errors
from xfer_assets.engine.stream import ReadPlan, validate_row_count
from xfer_assets.engine.write_result import WriteResult
from xfer_assets.errors import XferError, format_count
from xfer_assets.formats.dynamo_json import KeySchema
from xfer_assets.pipelines.search_reconcile.field_tree import (
    FieldTree,
    collect_field_tree,
    get_subtree,
    merge_trees,
    parse_field_tree,
)
from xfer_assets.pipelines.search_reconcile.id_template import IdTemplate
from xfer_assets.pipelines.search_reconcile.reconcile_config import ReconcileConfig
from xfer_assets.pipelines.search_reconcile.repair import RepairPolicy, RepairShard
from xfer_assets.pipelines.search_reconcile.samples import RowSamples
from xfer_assets.pipelines.search_reconcile.scan import PAGE_BYTES
from xfer_assets.pipelines.search_reconcile.write_scope import WriteScope
from xfer_assets.stores.opensearch import Hit, Index

REPAIR_OUTCOMES = ("indexed", "deleted", "superseded", "kept", "rejected")
MIN_DISJOINT_ID_COUNT = 100  # if table and index each have this many ids and share none, `id` is invalid
_MISMATCH_COST_BYTES = 1000  # repairing one mismatch takes about as long as reading this many bytes
_MAX_SAMPLE_DOCUMENTS, _MAX_SAMPLE_ITEMS = 1000, 200


def plan_repair(config: ReconcileConfig, policy: RepairPolicy, mismatches: StoredPartition) -> ReadPlan:
    metadata, comparison_result = config.get_validated_metadata(mismatches), mismatches.manifest.write_result
    orphan_count, document_count = comparison_result.counters["orphaned"], metadata["documents"]
    if policy.delete_orphans and orphan_count and orphan_count / document_count > policy.max_orphan_fraction:
        raise XferError(
            f"{orphan_count:,} of the index's {format_count(document_count, 'document')} "
            f"{'is an orphan' if orphan_count == 1 else 'are orphans'}, which exceeds "
            f"max_orphan_share ({policy.max_orphan_fraction:g}), so nothing was repaired",
            "Check `table`, `index` and `id`. If they are correct, increase max_orphan_share.",
        )
    may_delete_all_documents = policy.delete_orphans and policy.max_orphan_fraction == 1
    if (
        orphan_count == document_count
        and min(document_count, metadata["items"]) >= MIN_DISJOINT_ID_COUNT
        and not may_delete_all_documents
    ):
        raise XferError(
            f"None of the {format_count(document_count, 'document id')} in the index matches an item "
            f"(`index`={config.index.name!r}, `id`={config.id_template!r}), so a repair would duplicate every item",
            "Compare `id` with the samples in the `mismatches` asset. To rebuild the index, delete its documents.",
        )
    if metadata["routed"] and comparison_result.row_count:
        raise XferError(
            f"{format_count(metadata['routed'], 'document has', 'documents have')} custom routing, "
            "which a repair does not support",
            f"Set repair: false for {config.index}.",
        )
    if (key_schema := config.table.fetch_description().schema) != metadata["key"]:
        raise XferError(
            f"The key schema of {config.table} changed from {metadata['key']} to {key_schema}",
            "Rerun the whole pipeline.",
        )
    if "table_field_tree" not in metadata or "index_field_tree" not in metadata:
        raise XferError(
            f"{mismatches.data_file.location} is based on scans of an earlier release, which recorded no field paths",
            "Rerun the whole pipeline.",
        )
    missing_count = comparison_result.counters["missing"]
    if missing_count and not document_count and not policy.repair_fields:
        raise XferError(
            f"No document exists in {config.index}, so the fields that it may expose are unknown",
            'To populate it, set max_write_share: 1, and list the fields in repair_fields ("*" for all).',
        )
    scope = _build_write_scope(config, policy, metadata, comparison_result.counters)
    shards = [
        RepairShard(config, policy, scope, metadata["key"], metadata["fields"], shard)
        for shard in mismatches.create_shards()
    ]
    _validate_write_count(config, policy, shards, comparison_result)
    return ReadPlan(
        shards,
        comparison_result.row_count * _MISMATCH_COST_BYTES,
        comparison_result.row_count,
        {"made_from": comparison_result.sha256},
        partial(_validate_before_commit, config),
    )


def _validate_write_count(
    config: ReconcileConfig, policy: RepairPolicy, shards: list[RepairShard], comparison_result: WriteResult
) -> None:
    """Raise if the repair would index more than `policy.max_write_fraction` of the items."""
    counters, item_count = comparison_result.counters, comparison_result.metadata["items"]

    def exceeds_write_limit(write_count: int) -> bool:
        return write_count / max(item_count, 1) > policy.max_write_fraction

    if not exceeds_write_limit(counters["missing"] + counters["stale"]):
        return
    if not exceeds_write_limit(counters["missing"]):
        # A document that differs only in fields that the feed omits or adds is stale, but needs no write.
        tracker = ProgressTracker(config.table.effective_limits)
        size_bytes = comparison_result.row_count * _MISMATCH_COST_BYTES
        with closing(run_shards(RepairShard.iter_write_counts, shards, tracker, size_bytes)) as write_counts:
            if not any(map(exceeds_write_limit, accumulate(write_counts))):
                return
    raise XferError(
        f"Of {format_count(item_count, 'item')}, {format_count(counters['missing'], 'is', 'are')} missing "
        f"and {format_count(counters['stale'], 'is', 'are')} stale, which "
        f"exceeds max_write_share ({policy.max_write_fraction:g}), so nothing was repaired",
        "If the feed excludes items, set item_filter. If it converts fields, list them in ignore_fields. "
        "Otherwise increase max_write_share.",
    )


def _build_write_scope(
    config: ReconcileConfig, policy: RepairPolicy, metadata: dict[str, Any], counters: dict[str, int]
) -> WriteScope:
    listed_fields, index_fields = parse_field_tree(policy.repair_fields), metadata["index_field_tree"]
    if isinstance(config.compare_mode, list):
        index_fields = dict.fromkeys(config.compare_mode, True) | index_fields
    indexed_attributes = None
    should_check_item_types = metadata["documents"] and not config.item_filter
    if counters["missing"] and (not config.is_content_compared or set(metadata["fields"]) - set(index_fields)):
        hits = _fetch_sample_documents(config.index)
        if not config.is_content_compared:  # the scan read no _source
            index_fields = collect_field_tree([hit.get("_source") for hit in hits])
        if should_check_item_types:
            read_attribute_names = partial(_iter_attribute_names, config, metadata["key"])
            sample_ids = [hit["_id"] for hit in hits[:_MAX_SAMPLE_ITEMS]]
            tracker = ProgressTracker(config.table.effective_limits)
            indexed_attributes = frozenset(run_shards(read_attribute_names, [sample_ids], tracker, 0))
    may_replace_documents = config.is_content_compared and (counters["missing"] or counters["stale"])
    unreadable_fields = config.index.fetch_unreadable_fields() if may_replace_documents else []
    return WriteScope(
        merge_trees(index_fields, listed_fields),
        merge_trees(metadata["table_field_tree"], _select_table_fields(listed_fields, config, metadata)),
        [pattern for pattern in unreadable_fields if not _is_supplied_by_table(pattern, policy, metadata)],
        indexed_attributes,
        metadata["key_prefixes"] if should_check_item_types else None,
    )


def _select_table_fields(listed_fields: FieldTree, config: ReconcileConfig, metadata: dict[str, Any]) -> FieldTree:
    """Return the subtrees of `listed_fields` that are compared, which a repair replaces as a whole."""
    field_names = config.get_compared_fields(metadata["fields"]) - {
        path.partition(".")[0] for path in config.ignore_fields
    }
    return {
        field_name: subtree
        for field_name in field_names
        if (subtree := get_subtree(listed_fields, field_name)) is not None
    }


def _is_supplied_by_table(path: str, policy: RepairPolicy, metadata: dict[str, Any]) -> bool:
    """Return whether a replacement writes `path` from the item, so that it need not be read from the index."""
    subtree = metadata["table_field_tree"]
    for field_name in path.split("."):
        if (subtree := get_subtree(subtree, field_name)) is None:
            return False
    return path in policy.repair_fields


@retry_transient_errors
def _fetch_sample_documents(index: Index) -> list[Hit]:
    document_bytes = max(1, index.fetch_stats(should_fetch_source=True).mean_document_bytes)
    page_row_count = max(1, min(_MAX_SAMPLE_DOCUMENTS, PAGE_BYTES // document_bytes))
    with closing(index.read_slice(0, 1, page_row_count, float)) as pages:
        return next(pages)[0]


def _iter_attribute_names(config: ReconcileConfig, key_schema: KeySchema, document_ids: list[str]) -> Iterator[str]:
    """Yield the attribute names of the items that have the ids `document_ids`."""
    id_template = IdTemplate(key_schema, config.id_template)
    keys = [
        key
        for document_id in document_ids
        for key in id_template.parse_keys(document_id)
        if len(key) == len(key_schema)
    ]
    yield from set().union(*config.table.get_items(key_schema, keys))


def _validate_before_commit(
    config: ReconcileConfig, write_result: WriteResult, previous_result: WriteResult | None
) -> None:
    # Every mismatch has a row in the file, regardless of its outcome: these counters are not skipped rows.
    outcome_counts = {outcome: write_result.counters.pop(outcome, 0) for outcome in REPAIR_OUTCOMES}
    validate_row_count(write_result, previous_result)
    if outcome_counts["indexed"] or outcome_counts["deleted"]:
        config.index.refresh_index()
    summary = ", ".join(
        f"{outcome_counts[outcome]:,} {outcome}"
        for outcome in ("indexed", "deleted", "kept")
        if outcome_counts[outcome]
    )
    write_result.metadata |= {**outcome_counts, "summary": summary or "nothing changed"}
    write_result.display_metadata["preview"] = write_result.get_statistics(RowSamples).to_markdown()
