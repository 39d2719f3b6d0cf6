"""SearchReconcile: `table_keys` and `index_keys` -> `mismatches` -> `repair`."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import dagster as dg
from pydantic import Field, field_validator, model_validator

from xfer_assets.datasets.partition_state import PartitionRules
from xfer_assets.datasets.retention import PartitionStore
from xfer_assets.datasets.stored_partition import StoredPartition
from xfer_assets.engine.documents import are_paths_overlapping
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.engine.stream import ReadPlan, Stream
from xfer_assets.engine.write_result import WriteResult
from xfer_assets.errors import format_count, import_extra
from xfer_assets.formats import ids, ndjson
from xfer_assets.io_managers.object_store import ObjectIOManager
from xfer_assets.orchestration.checks import AssetCheck
from xfer_assets.orchestration.config import NonEmptyStr, SpeedConfig, StrList
from xfer_assets.orchestration.outputs import EventIterator, yield_output_and_checks
from xfer_assets.orchestration.pipeline import Pipeline
from xfer_assets.orchestration.reporting import read_upstream
from xfer_assets.pipelines.search_reconcile.compare import MISMATCH_TYPES, plan_comparison
from xfer_assets.pipelines.search_reconcile.config import SearchConfig, WarehouseConfig
from xfer_assets.pipelines.search_reconcile.id_template import PLACEHOLDER_PATTERN
from xfer_assets.pipelines.search_reconcile.item_filter import ItemFilter
from xfer_assets.pipelines.search_reconcile.reconcile_config import ReconcileConfig
from xfer_assets.pipelines.search_reconcile.repair import RepairPolicy
from xfer_assets.pipelines.search_reconcile.repair_plan import plan_repair
from xfer_assets.pipelines.search_reconcile.scan import plan_index_scan, plan_table_scan
from xfer_assets.stores.dynamodb import Table
from xfer_assets.stores.opensearch import Index
from xfer_assets.stores.opensearch_http import Cluster
from xfer_assets.stores.sql import Warehouse

NO_DRIFT_CHECK = AssetCheck("no_drift", "The fraction of missing, stale and orphaned ids is at most max_drift.")
NO_REJECTS_CHECK = AssetCheck("no_rejects", "Neither the repair nor the index rejected a write.")


class SearchReconcile(Pipeline):
    """Finds the missing, stale and orphaned documents of an index that is replicated from DynamoDB.

    If `repair` is set, it synchronizes them with the table, and never overwrites a newer replicated write.
    """

    example_yaml = """
        table: products
        index: products
        destination: s3://lake/reconcile
        repair: false
    """

    table: NonEmptyStr = Field(description="The DynamoDB table's name or ARN.")
    index: NonEmptyStr = Field(description="The index, or its alias.")
    id: NonEmptyStr | None = Field(
        None,
        description="How a document's _id is derived from the item's key, as in {sku}#{date}. "
        "By default the partition key, then | and the sort key if there is one.",
    )
    compare: Annotated[list[NonEmptyStr], Field(min_length=1)] | Literal["document", "keys"] = Field(
        "document", description="The whole document, only the keys, or a list of top-level fields."
    )
    item_filter: dict[str, Any] = Field(
        {}, description="Selects the indexed items. Maps each attribute to a value, a prefix followed by *, or a list."
    )
    ignore_fields: StrList = Field([], description="Dotted paths that are neither compared nor written.")
    destination: NonEmptyStr = Field(description="A local path or an s3:// URL.")
    max_drift: float = Field(0, ge=0, le=1, description="The maximum fraction of mismatched ids for `no_drift`.")
    repair: bool = Field(False, description="Whether to repair the index, or only to report.")
    repair_fields: StrList = Field([], description="Dotted paths that a repair writes even if no document has them.")
    max_write_share: float = Field(
        0.1, ge=0, le=1, description="The maximum fraction of the items that a repair may index."
    )
    delete_orphans: bool = Field(False, description="Whether a repair deletes the documents that have no item.")
    max_orphan_share: float = Field(
        0.1, ge=0, le=1, description="The maximum fraction of the index that a repair may delete."
    )
    bulk_megabytes: float = Field(5, gt=0, le=100, description="The maximum size of a bulk request.")
    read_units_per_second: float | None = Field(
        None, gt=0, description="The maximum read capacity, across all workers."
    )
    search: SearchConfig = Field(SearchConfig(), description="The cluster's connection settings.")
    warehouse: WarehouseConfig = Field(WarehouseConfig(), description="The SQL engine.")
    schedule: NonEmptyStr = Field("0 2 * * *", description="The cron expression of the daily run.")
    speed: SpeedConfig = Field(SpeedConfig(), description="Worker count and rate limits.")

    @field_validator("id", mode="before")
    @classmethod
    def _validate_id_template(cls, template: Any) -> Any:
        if template is not None and not (isinstance(template, str) and PLACEHOLDER_PATTERN.search(template)):
            raise ValueError(
                f'Expected key attributes in braces, within quotes, as in "{{sku}}#{{date}}", got {template!r:.100}'
            )
        return template

    @field_validator("compare", mode="before")
    @classmethod
    def _validate_compare_mode(cls, compare: Any) -> Any:
        if not (isinstance(compare, list) and compare) and compare not in ("document", "keys"):
            raise ValueError(
                f"Expected document, keys, or a list of fields such as [title, price], got {compare!r:.100}"
            )
        return compare

    @field_validator("item_filter")
    @classmethod
    def _normalize_item_filter(cls, item_filter: dict[str, Any]) -> dict[str, Any]:
        values_by_name = {
            attribute_name: filter_value if isinstance(filter_value, list) else [filter_value]
            for attribute_name, filter_value in item_filter.items()
        }
        for attribute_name, filter_values in values_by_name.items():
            if not filter_values or not all(
                isinstance(filter_value, str | int | float) for filter_value in filter_values
            ):
                raise ValueError(
                    f"Set {attribute_name!r} to a quoted string, a number, a boolean, or a list of those, "
                    f"not {item_filter[attribute_name]!r:.100}"
                )
        return values_by_name

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        if self.delete_orphans and not self.repair:
            raise ValueError("`delete_orphans` requires `repair: true`")
        for ignored_path in self.ignore_fields:
            if "*" in ignored_path:
                raise ValueError(f"`ignore_fields` accepts only exact paths, not the pattern {ignored_path!r}")
            for path in self.repair_fields:
                if are_paths_overlapping(ignored_path, path):
                    raise ValueError(
                        f"{path!r} in `repair_fields` overlaps {ignored_path!r} in `ignore_fields`. Remove one"
                    )
        if self.warehouse.engine == "redshift" and not self.destination.startswith("s3://"):
            raise ValueError(f"Redshift loads from S3, so `destination` must be an s3:// URL, not {self.destination!r}")
        return self

    def _build_reconcile_config(self) -> ReconcileConfig:
        search = self.search
        ca_file = search.ca_file and str(self.resolve_location(search.ca_file))
        return ReconcileConfig(
            Table(self.table, self.speed.to_limits(), self.read_units_per_second),
            Index(Cluster(search.url_env, search.sigv4, ca_file), self.index),
            self.id,
            self.compare,
            ItemFilter(self.item_filter) if self.item_filter else None,
            self.ignore_fields,
        )

    @property
    def has_dated_source(self) -> bool:
        return False

    def get_partition_rules(self, stage: str) -> PartitionRules:
        return PartitionRules(is_date_partitioned=False, schedule=self.schedule, is_due_only_on_schedule=True)

    def create_partition_stores(self) -> dict[str, PartitionStore]:
        stages = ["table_keys", "index_keys", "mismatches", *(["repair"] if self.repair else [])]
        return {stage: self.create_dataset(self.destination, stage) for stage in stages}

    def create_disabled_stores(self) -> dict[str, PartitionStore]:
        return {} if self.repair else {"repair": self.create_dataset(self.destination, "repair")}

    def _get_stored_partition(self, stage: str, partition: DailyPartition) -> StoredPartition:
        return read_upstream(
            self.asset_key(stage), self.create_dataset(self.destination, stage).get_partition, partition
        )

    def build_pipeline_definitions(self, pipelines_by_name: Mapping[str, Pipeline]) -> dg.Definitions:
        config, limits = self._build_reconcile_config(), self.speed.to_limits()
        warehouse = Warehouse(**self.warehouse.model_dump())
        policy = RepairPolicy(
            self.delete_orphans,
            self.max_orphan_share,
            self.max_write_share,
            round(self.bulk_megabytes * 1e6),
            self.repair_fields,
        )

        def plan_table_keys(partition: DailyPartition) -> ReadPlan:
            # Validate the prerequisites of later stages before the long scan.
            import_extra("duckdb" if warehouse.engine == "duckdb" else "psycopg", "search")
            config.index.fetch_stats(should_fetch_source=False)
            return plan_table_scan(config)

        @self.define_asset(
            "table_keys",
            description=f"The id and fingerprint of each item in the table `{self.table}`.",
            kinds={"aws"},
            deps=self.upstream_keys,
        )
        def table_keys(context: dg.AssetExecutionContext) -> EventIterator:
            partitions = self.get_run_partitions(context, is_date_partitioned=False)
            yield from yield_output_and_checks(
                context, Stream(partitions, plan_table_keys, config.table.effective_limits)
            )

        @self.define_asset(
            "index_keys",
            description=f"The id and fingerprint of each document in the index `{self.index}`, "
            "without the fields that no item has.",
            kinds={"elasticsearch"},
            deps=[table_keys],
        )
        def index_keys(context: dg.AssetExecutionContext) -> EventIterator:
            def create_plan(partition: DailyPartition) -> ReadPlan:
                return plan_index_scan(config, self._get_stored_partition("table_keys", partition), limits)

            stream = Stream(self.get_run_partitions(context, is_date_partitioned=False), create_plan, limits)
            yield from yield_output_and_checks(context, stream, may_drift=lambda _: not config.index.has_scroll)

        @self.define_asset(
            "mismatches",
            description="The ids of the missing, stale and orphaned documents.",
            kinds={warehouse.engine},
            deps=[table_keys, index_keys],
            checks=[NO_DRIFT_CHECK],
        )
        def mismatches(context: dg.AssetExecutionContext) -> EventIterator:
            def create_plan(partition: DailyPartition) -> ReadPlan:
                key_partitions = (
                    self._get_stored_partition("table_keys", partition),
                    self._get_stored_partition("index_keys", partition),
                )
                return plan_comparison(config, warehouse, *key_partitions)

            stream = Stream(self.get_run_partitions(context), create_plan)
            yield from yield_output_and_checks(context, stream, self._check_drift)

        @self.define_asset(
            "repair",
            description="The repair outcome of each mismatch.",
            kinds={"elasticsearch"},
            deps=[mismatches],
            checks=[NO_REJECTS_CHECK],
        )
        def repair(context: dg.AssetExecutionContext) -> EventIterator:
            def create_plan(partition: DailyPartition) -> ReadPlan:
                return plan_repair(config, policy, self._get_stored_partition("mismatches", partition))

            stream = Stream(
                self.get_run_partitions(context, is_date_partitioned=False), create_plan, config.table.effective_limits
            )
            yield from yield_output_and_checks(context, stream, _check_rejects)

        assets = [table_keys, index_keys, mismatches, *([repair] if self.repair else [])]
        job = self.build_asset_job(assets)
        return dg.Definitions(
            assets=assets,
            jobs=[job],
            schedules=[self.automation.build_daily_schedule(job, self.schedule, is_date_partitioned=False)],
            resources={
                self.get_io_manager_key(stage): ObjectIOManager(
                    self.create_dataset(self.destination, stage),
                    ids.IdsFormat() if stage.endswith("_keys") else ndjson.NdjsonFormat("plain"),
                )
                for stage in (asset.key.path[-1] for asset in assets)
            },
        )

    def _check_drift(self, write_result: WriteResult) -> dg.AssetCheckResult:
        id_count = write_result.metadata["items"] + write_result.counters["orphaned"]
        drift_fraction = write_result.row_count / max(id_count, 1)
        mismatch_counts: dict[str, Any] = {
            mismatch_type: write_result.counters[mismatch_type] for mismatch_type in MISMATCH_TYPES
        }
        return NO_DRIFT_CHECK.build_result(
            drift_fraction <= self.max_drift,
            f"{write_result.metadata['summary']}, of {format_count(id_count, 'id')}.",
            drift=drift_fraction,
            **mismatch_counts,
        )


def _check_rejects(write_result: WriteResult) -> dg.AssetCheckResult:
    rejected_count = write_result.metadata["rejected"]
    location_hint = f" {write_result.location} lists the reasons." if rejected_count else ""
    return NO_REJECTS_CHECK.build_result(
        not rejected_count, f"{rejected_count:,} rejected.{location_hint}", rejected=rejected_count
    )
