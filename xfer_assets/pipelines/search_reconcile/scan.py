"""Parallel scans of the ids and fingerprints of the table and the index."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import repeat
from typing import Any, Self

from xfer_assets.datasets.stored_partition import StoredPartition
from xfer_assets.engine import pool
from xfer_assets.engine.progress import ExecutionLimits
from xfer_assets.engine.shards import Batch
from xfer_assets.engine.stream import ReadPlan, validate_row_count
from xfer_assets.engine.write_result import WriteResult
from xfer_assets.errors import XferError, format_count, suggest_names
from xfer_assets.formats.dynamo_json import KeySchema, to_document
from xfer_assets.formats.ids import NO_FINGERPRINT, encode_id_rows
from xfer_assets.pipelines.search_reconcile.field_tree import FieldTree, collect_field_tree, merge_trees, remove_paths
from xfer_assets.pipelines.search_reconcile.fingerprint import compute_fingerprint, normalize_number
from xfer_assets.pipelines.search_reconcile.id_template import IdTemplate
from xfer_assets.pipelines.search_reconcile.reconcile_config import ReconcileConfig, select_fields
from xfer_assets.pipelines.search_reconcile.write_scope import MAX_KEY_PREFIXES, find_key_prefixes

MAX_FIELDS = 10_000
PAGE_BYTES = 3 << 20
MAX_PAGE_ROWS = 10_000
_SEGMENT_BYTES = 256 << 20
_MAX_REPORTED_IGNORED_FIELDS = 100


@dataclass
class ScanStatistics:
    """`field_names` are the table's attributes, or the fields of the index that are not compared.

    `field_tree` contains the paths of the compared fields in a table scan, and of all table fields in an index scan.
    """

    field_names: set[str] = field(default_factory=set)
    index_names: set[str] = field(default_factory=set)
    field_tree: FieldTree = field(default_factory=dict)
    key_prefixes: set[str] = field(default_factory=set)

    def merge(self, other_statistics: Self) -> None:
        self.field_tree = merge_trees(self.field_tree, other_statistics.field_tree)
        if len(self.key_prefixes) <= MAX_KEY_PREFIXES:
            self.key_prefixes |= other_statistics.key_prefixes
        self.field_names |= other_statistics.field_names
        self.index_names |= other_statistics.index_names


@dataclass(frozen=True)
class TableSegment:
    config: ReconcileConfig
    key_schema: KeySchema
    segment_index: int
    segment_count: int

    def iter_batches(self) -> Iterator[Batch]:
        config, id_template, field_names = self.config, IdTemplate(self.key_schema, self.config.id_template), set[str]()
        compared_fields = config.get_compared_fields([])
        filter_attribute_names = config.item_filter.allowed_values if config.item_filter else ()
        projection = (
            [] if config.is_content_compared else list(dict.fromkeys([*self.key_schema, *filter_attribute_names]))
        )
        for page in config.table.scan_segment(self.segment_index, self.segment_count, projection):
            items = page["Items"]
            fingerprints: Any = repeat(NO_FINGERPRINT)
            counters = {"counted": page["Count"], "scanned_bytes": page["Bytes"]}
            counters["read_units"] = page["Units"]
            if config.item_filter:
                items = list(filter(config.item_filter.matches_item, items))
                counters["filtered"] = page["Count"] - len(items)
            statistics = ScanStatistics()
            if config.is_content_compared:
                statistics.field_names = set().union(*items) - field_names
                field_names |= statistics.field_names
                _validate_field_count(len(field_names))
                projected_items = map(partial(select_fields, compared_fields), items) if compared_fields else items
                documents = [to_document(item, normalize_number) for item in projected_items]
                documents = remove_paths(documents, config.ignored_tree)
                statistics.field_tree = collect_field_tree(documents)
                fingerprints = map(compute_fingerprint, documents)
            key_values = list(map(id_template.extract_key_values, items))
            batch = encode_id_rows(
                zip(map(id_template.format_id, key_values), fingerprints, key_values, strict=False), counters
            )
            yield replace(batch, statistics=statistics)


def plan_table_scan(config: ReconcileConfig) -> ReadPlan:
    table = config.table
    description = table.fetch_description()
    IdTemplate(description.schema, config.id_template)  # rejects an invalid template before the scan
    size_bytes = description.size_bytes
    if size_bytes < pool.MIN_POOL_BYTES and not table.is_small():
        size_bytes = pool.MIN_POOL_BYTES
    segment_count = (
        max(table.effective_limits.process_count * 2, size_bytes // _SEGMENT_BYTES)
        if size_bytes >= pool.MIN_POOL_BYTES
        else 1
    )
    shards = [
        TableSegment(config, description.schema, segment_index, segment_count) for segment_index in range(segment_count)
    ]
    metadata = {"settings": config.settings, "key": description.schema, "segments": segment_count}
    return ReadPlan(shards, size_bytes, description.item_count or None, metadata, partial(_validate_table_scan, config))


def _validate_table_scan(
    config: ReconcileConfig, write_result: WriteResult, previous_result: WriteResult | None
) -> None:
    write_result.expected_row_count = write_result.counters.pop("counted")
    validate_row_count(write_result, previous_result)
    if config.item_filter and write_result.read_count and not write_result.row_count:
        raise XferError(
            f"item_filter {config.item_filter.allowed_values} matches none of the "
            f"{format_count(write_result.read_count, 'item')}",
            "Check its attribute names, and the types and case of its values.",
        )
    statistics = write_result.get_statistics(ScanStatistics)
    fields = write_result.metadata["fields"] = sorted(statistics.field_names)
    write_result.metadata["table_field_tree"] = statistics.field_tree
    _validate_field_count(len(fields))
    for field_name in sorted(config.get_compared_fields(fields) - set(fields)) if write_result.row_count else ():
        raise XferError(f"`compare` lists {field_name!r}, which no item has", suggest_names(field_name, fields))


def _validate_field_count(field_count: int) -> None:
    if field_count > MAX_FIELDS:
        raise XferError(
            f"The table's items have at least {field_count:,} distinct attribute names; the limit is {MAX_FIELDS:,}",
            "Set compare: keys.",
        )


@dataclass(frozen=True)
class IndexSlice:
    config: ReconcileConfig
    table_fields: frozenset[str]
    compared_fields: frozenset[str]
    page_row_count: int
    slice_index: int
    slice_count: int

    def iter_batches(self) -> Iterator[Batch]:
        config, ignored_fields, is_first_page = self.config, set[str](), True
        parse_number = normalize_number if config.is_content_compared else None
        for hits, total_count in config.index.read_slice(
            self.slice_index, self.slice_count, self.page_row_count, parse_number
        ):
            document_ids = [hit["_id"] for hit in hits]
            statistics = ScanStatistics(index_names={hit["_index"] for hit in hits})
            statistics.key_prefixes = find_key_prefixes(document_ids)
            counters = {"counted": total_count * is_first_page, "routed": sum("_routing" in hit for hit in hits)}
            is_first_page = False
            fingerprints: Any = repeat(NO_FINGERPRINT)
            if config.is_content_compared:
                sources = remove_paths(list(map(config.get_document_source, hits)), config.ignored_tree)
                if len(ignored_fields) < _MAX_REPORTED_IGNORED_FIELDS:
                    ignored_fields |= set().union(*sources) - self.compared_fields
                    statistics.field_names = set(sorted(ignored_fields)[:_MAX_REPORTED_IGNORED_FIELDS])
                sources = [select_fields(self.table_fields, source) for source in sources]
                statistics.field_tree = collect_field_tree(sources)
                if self.compared_fields != self.table_fields:
                    sources = [select_fields(self.compared_fields, source) for source in sources]
                fingerprints = map(compute_fingerprint, sources)
            yield replace(encode_id_rows(zip(document_ids, fingerprints, repeat(())), counters), statistics=statistics)


def plan_index_scan(config: ReconcileConfig, table_keys: StoredPartition, limits: ExecutionLimits) -> ReadPlan:
    """Plan the index scan. Only the fields recorded in `table_keys` are compared."""
    index, fields = config.index, config.get_validated_metadata(table_keys)["fields"]
    index.refresh_index()
    index_stats = index.fetch_stats(config.is_content_compared)
    table_result = table_keys.manifest.write_result
    document_bytes = max(
        index_stats.mean_document_bytes, table_result.counters["scanned_bytes"] // max(table_result.row_count, 1)
    )
    page_row_count = limits.compute_batch_row_count(
        max(1, min(MAX_PAGE_ROWS, PAGE_BYTES // document_bytes)), document_bytes
    )
    size_bytes = index_stats.document_count * document_bytes
    should_slice_scroll = index.has_scroll and size_bytes >= pool.MIN_POOL_BYTES
    slice_count = max(index_stats.shard_count, limits.process_count) if should_slice_scroll else 1
    compared_fields = config.get_compared_fields(fields)
    shards = [
        IndexSlice(config, compared_fields.union(fields), compared_fields, page_row_count, slice_index, slice_count)
        for slice_index in range(slice_count)
    ]
    metadata = {"settings": config.settings, "slices": slice_count, "fields": fields}
    return ReadPlan(
        shards, size_bytes, index_stats.document_count, metadata, partial(_validate_index_scan, index.has_scroll)
    )


def _validate_index_scan(is_snapshot: bool, write_result: WriteResult, previous_result: WriteResult | None) -> None:
    write_result.expected_row_count = write_result.counters.pop("counted")
    if is_snapshot:
        validate_row_count(write_result, previous_result)
    statistics = write_result.get_statistics(ScanStatistics)
    write_result.metadata["indices"] = sorted(statistics.index_names)
    write_result.metadata["ignored_fields"] = sorted(statistics.field_names)[:_MAX_REPORTED_IGNORED_FIELDS]
    write_result.metadata["index_field_tree"] = statistics.field_tree
    is_within_prefix_limit = len(statistics.key_prefixes) <= MAX_KEY_PREFIXES
    write_result.metadata["key_prefixes"] = sorted(statistics.key_prefixes) if is_within_prefix_limit else None
