"""Comparison of table keys with index keys. Every engine runs the same SQL."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from orjson import loads

from xfer_assets.datasets.stored_partition import StoredPartition
from xfer_assets.engine.progress import record_batch
from xfer_assets.engine.shards import Batch
from xfer_assets.engine.stream import ReadPlan, validate_row_count
from xfer_assets.engine.write_result import WriteResult
from xfer_assets.errors import XferError, format_count
from xfer_assets.pipelines.search_reconcile.id_template import IdTemplate
from xfer_assets.pipelines.search_reconcile.reconcile_config import ReconcileConfig
from xfer_assets.pipelines.search_reconcile.samples import RowSamples, encode_sampled_batch
from xfer_assets.stores.sql import KeyFile, Session, Warehouse

MISMATCH_TYPES = ("missing", "stale", "orphaned")

# The fingerprint module explains the LIKE. The inequality before it skips the pattern match for most rows.
_COMPARE_SQL = """
    CREATE TEMP TABLE mismatches AS
    SELECT
        CASE WHEN index_keys.id IS NULL THEN 'missing' WHEN table_keys.id IS NULL THEN 'orphaned' ELSE 'stale' END
            AS mismatch_type,
        COALESCE(table_keys.id, index_keys.id) AS id,
        table_keys.item_key
    FROM table_keys FULL JOIN index_keys ON table_keys.id = index_keys.id
    WHERE table_keys.id IS NULL OR index_keys.id IS NULL
        OR (index_keys.fingerprint <> table_keys.fingerprint AND index_keys.fingerprint NOT LIKE table_keys.fingerprint)
"""


@dataclass(frozen=True)
class ComparisonShard:
    warehouse: Warehouse
    table_keys: StoredPartition
    index_keys: StoredPartition
    id_template: IdTemplate

    def iter_batches(self) -> Iterator[Batch]:
        with self.warehouse.open_session() as session:
            _load_keys(session, "table_keys", self.table_keys)
            _load_keys(session, "index_keys", self.index_keys)
            self._validate_unique_ids(session)
            session.execute(_COMPARE_SQL)
            mismatch_counts = dict(
                session.fetch_rows("SELECT mismatch_type, COUNT(*) FROM mismatches GROUP BY mismatch_type")
            )
            yield Batch(
                b"", 0, {mismatch_type: mismatch_counts.get(mismatch_type, 0) for mismatch_type in MISMATCH_TYPES}
            )
            for page in session.iter_pages(
                "SELECT mismatch_type, id, item_key FROM mismatches ORDER BY mismatch_type, id"
            ):
                record_batch(len(page), 0)
                yield encode_sampled_batch([self._build_mismatch_row(*row) for row in page], "kind", {})

    def _build_mismatch_row(self, mismatch_type: str, document_id_json: str, key_json: str | None) -> dict[str, Any]:
        row = {"kind": mismatch_type, "id": loads(document_id_json)}
        if key_json:
            row["key"] = dict(zip(self.id_template.key_schema, loads(key_json), strict=True))
        return row

    def _validate_unique_ids(self, session: Session) -> None:
        if self.id_template.is_collision_possible and (document_id := _find_duplicate_id(session, "table_keys")):
            colliding_keys = session.fetch_rows(
                f"SELECT item_key FROM table_keys WHERE id = ({_DUPLICATE_ID_SQL % 'table_keys'}) "
                "ORDER BY item_key LIMIT 2"
            )
            raise XferError(
                f"The id template maps the items {colliding_keys[0][0]} and {colliding_keys[1][0]} "
                f"to the same id, {document_id}",
                "In the feed and in `id`, use every key attribute, with a separator that occurs in no key value.",
            )
        index_result = self.index_keys.manifest.write_result
        may_have_duplicates = index_result.counters["routed"] or len(index_result.metadata["indices"]) > 1
        if may_have_duplicates and (document_id := _find_duplicate_id(session, "index_keys")):
            raise XferError(
                f"Several documents have the id {document_id}, in different indices or by custom routing",
                "Delete the duplicates, or set `index` to a single index.",
            )


_DUPLICATE_ID_SQL = "SELECT MIN(id) FROM (SELECT id FROM %s GROUP BY id HAVING COUNT(*) > 1) duplicate_ids"


def _find_duplicate_id(session: Session, table_name: str) -> Any:
    return session.fetch_rows(_DUPLICATE_ID_SQL % table_name)[0][0]


def _load_keys(session: Session, table_name: str, key_partition: StoredPartition) -> None:
    chunks = (chunk for shard in key_partition.create_shards() for chunk in shard.iter_decompressed_blocks())
    session.load_keys(table_name, KeyFile(key_partition.data_file.location, chunks))
    expected_count = key_partition.manifest.write_result.row_count
    loaded_count = session.fetch_rows(f"SELECT COUNT(*) FROM {table_name}")[0][0]
    if loaded_count != expected_count:
        raise XferError(
            f"{key_partition.data_file.location} should contain {format_count(expected_count, 'id')}, "
            f"but the warehouse loaded {loaded_count:,}",
            "Rerun the whole pipeline.",
        )


def plan_comparison(
    config: ReconcileConfig, warehouse: Warehouse, table_keys: StoredPartition, index_keys: StoredPartition
) -> ReadPlan:
    table_metadata = config.get_validated_metadata(table_keys)
    index_metadata = config.get_validated_metadata(index_keys)
    if table_metadata["fields"] != index_metadata["fields"]:
        changed_fields = sorted(set(table_metadata["fields"]) ^ set(index_metadata["fields"]))
        raise XferError(
            f"The fields of {config.table} changed after index_keys was materialized: {changed_fields!r:.200}",
            "Rematerialize index_keys.",
        )
    metadata = {
        "settings": config.settings,
        "key": table_metadata["key"],
        "fields": table_metadata["fields"],
        "engine": warehouse.engine,
        "items": table_keys.manifest.write_result.row_count,
        "documents": index_keys.manifest.write_result.row_count,
        "routed": index_keys.manifest.write_result.counters["routed"],
    }
    # Partitions of earlier releases lack these keys.
    metadata |= {
        metadata_key: metadata_value
        for metadata_key, metadata_value in (table_metadata | index_metadata).items()
        if metadata_key in ("table_field_tree", "index_field_tree", "key_prefixes")
    }
    comparison = ComparisonShard(
        warehouse, table_keys, index_keys, IdTemplate(table_metadata["key"], config.id_template)
    )
    return ReadPlan([comparison], metadata=metadata, validate_before_commit=_validate_before_commit)


def _validate_before_commit(write_result: WriteResult, previous_result: WriteResult | None) -> None:
    counters, metadata = write_result.counters, write_result.metadata
    write_result.expected_row_count = sum(counters[mismatch_type] for mismatch_type in MISMATCH_TYPES)
    validate_row_count(write_result, previous_result)
    metadata["in_sync"] = metadata["items"] - counters["missing"] - counters["stale"]
    metadata["summary"] = ", ".join(f"{counters[mismatch_type]:,} {mismatch_type}" for mismatch_type in MISMATCH_TYPES)
    write_result.display_metadata["preview"] = write_result.get_statistics(RowSamples).to_markdown()
