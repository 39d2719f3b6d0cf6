"""DatastoreImport: `backup` (external) -> `entities` (one MongoDB collection per partition)."""

import time
from collections.abc import Mapping
from functools import cache, partial

import dagster as dg
from pydantic import Field

from xfer_assets.datasets.partition_state import PartitionRules
from xfer_assets.datasets.replacement import SOURCE_SETTINGS_KEY, find_setting_change
from xfer_assets.datasets.retention import PartitionStore
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.engine.stream import ReadPlan, Stream
from xfer_assets.engine.write_result import WriteResult
from xfer_assets.errors import XferError, suggest_names
from xfer_assets.io_managers.mongo import MongoIOManager
from xfer_assets.orchestration.checks import AssetCheck
from xfer_assets.orchestration.config import MongoDatabaseConfig, SpeedConfig, StrList
from xfer_assets.orchestration.outputs import EventIterator, yield_output_and_checks
from xfer_assets.orchestration.pipeline import Pipeline
from xfer_assets.orchestration.reporting import raise_as_dagster_failure
from xfer_assets.pipelines.datastore_import.backups import Backup
from xfer_assets.pipelines.datastore_import.catalog import BackupCatalog
from xfer_assets.pipelines.datastore_import.config import ImportRunConfig, IndexConfig
from xfer_assets.pipelines.datastore_import.entities import KindFilter
from xfer_assets.pipelines.datastore_import.io_manager import EntityIOManager
from xfer_assets.pipelines.datastore_import.plan import (
    find_new_backup,
    has_matching_kind,
    plan_import,
    select_usable_backups,
)
from xfer_assets.pipelines.datastore_import.poller import BackupPoller
from xfer_assets.pipelines.datastore_import.sensor import build_backup_sensor
from xfer_assets.stores.mongo.connection import Namespace

ALL_FOUND_CHECK = AssetCheck("all_found", "Each of `kinds` matches a kind, and no backup of the partition was skipped.")


class DatastoreImport(Pipeline):
    """Loads Datastore and Firestore backups into MongoDB, one collection per partition.

    Every checksum is verified. Each partition is replaced atomically, in constant memory.
    """

    example_yaml = """
        source: s3://backups/tracking
        destination: {database: reporting}
    """

    source: StrList = Field(min_length=1, description="The backup locations: local paths, s3:// or gs:// URLs.")
    destination: MongoDatabaseConfig = Field(description="The database of the daily collections.")
    kinds: StrList = Field(["*"], min_length=1, description="The kinds to load, as names or globs.")
    has_metadata: bool = Field(True, description="False for directories of output-N files without metadata.")
    poll_seconds: int = Field(60, ge=1, description="The interval between sensor ticks, in seconds.")
    settle_seconds: float = Field(
        300, ge=0, description="Seconds that a possibly incomplete backup must be unchanged before import."
    )
    indexes: list[IndexConfig] = Field(
        [], description="The indexes to build on each staging collection before its rename."
    )
    speed: SpeedConfig = Field(SpeedConfig(), description="Worker count and rate limits.")

    def get_collection_io_manager(self, stage: str, pipelines_by_name: Mapping[str, Pipeline]) -> MongoIOManager:
        """Return the I/O manager that stores the partitions of `stage`."""
        if stage != "entities":
            raise XferError(f"{self.name}/{stage} is not stored in MongoDB", suggest_names(stage, ["entities"]))
        indexes = [
            {
                "key": index.keys,
                "name": "_".join(f"{field}_{direction}" for field, direction in index.keys.items()),
                "unique": index.unique,
            }
            for index in self.indexes
        ]
        collection_prefix = Namespace(self.destination.uri_env, self.destination.database, self.name)
        return EntityIOManager(collection_prefix, indexes)

    def create_partition_stores(self) -> dict[str, PartitionStore]:
        return {"entities": self.get_collection_io_manager("entities", {})}

    def get_partition_rules(self, stage: str) -> PartitionRules:
        catalog, kind_filter = self.create_catalog(), KindFilter(tuple(self.kinds))
        catalog.candidates_by_date  # noqa: B018 - listed once, before threads share the catalog

        def is_backup_ready(backup: Backup) -> bool:
            if backup.is_partial or not has_matching_kind(backup, kind_filter):
                return False
            age_seconds = time.time() - max(file.modified_at for file in backup.files).timestamp()
            return age_seconds >= self.settle_seconds or not catalog.may_be_uploading(backup)

        @cache
        def list_ready_backups(partition: DailyPartition) -> list[Backup]:
            return list(filter(is_backup_ready, select_usable_backups(catalog.list_backups(partition.date))))

        return PartitionRules(
            find_setting_change=lambda _, write_result: find_setting_change(self._source_settings, write_result),
            find_source_change=lambda partition, write_result: find_new_backup(
                list_ready_backups(partition), write_result
            ),
            has_input=lambda partition: bool(list_ready_backups(partition)),
        )

    @property
    def _source_settings(self) -> dict[str, list[str]]:
        return {"kinds": sorted(self.kinds)}

    def _plan_partition(self, catalog: BackupCatalog, allow_shrink: bool, partition: DailyPartition) -> ReadPlan:
        plan = plan_import(catalog, self.kinds, self.speed.to_limits(), partition)
        plan.metadata[SOURCE_SETTINGS_KEY], plan.force = self._source_settings, allow_shrink
        return plan

    def build_pipeline_definitions(self, pipelines_by_name: Mapping[str, Pipeline]) -> dg.Definitions:
        limits = self.speed.to_limits()
        backup = dg.AssetSpec(
            self.asset_key("backup"),
            description=f"Datastore backups in {', '.join(self.source)}.",
            group_name=self.name,
            kinds={"googlecloud"},
            partitions_def=self.partitions,
            deps=self.upstream_keys,
        )

        @self.define_asset(
            "entities",
            description=f"The entities, in `{self.destination.database}.{self.name}_<day>`.",
            kinds={"mongodb"},
            deps=[backup],
            checks=[ALL_FOUND_CHECK],
        )
        def entities(context: dg.AssetExecutionContext, config: ImportRunConfig) -> EventIterator:
            partitions = self.get_run_partitions(context)
            with raise_as_dagster_failure(context.asset_key, partitions[0]):
                create_read_plan = partial(self._plan_partition, self.create_catalog(), config.allow_shrink)
            yield from yield_output_and_checks(context, Stream(partitions, create_read_plan, limits), _check_all_found)

        def create_poller(cursor: str | None) -> BackupPoller:
            return BackupPoller(self.create_catalog(), self.kinds, self.settle_seconds, cursor)

        io_manager = self.get_collection_io_manager("entities", pipelines_by_name)
        job = self.build_asset_job(dg.AssetSelection.assets(entities, *self.get_downstream_keys()))
        return dg.Definitions(
            assets=[backup, entities],
            jobs=[job],
            sensors=[build_backup_sensor(self, job, self.poll_seconds, create_poller, io_manager)],
            resources={self.get_io_manager_key("entities"): io_manager},
        )

    def create_catalog(self) -> BackupCatalog:
        return BackupCatalog(list(map(self.resolve_location, self.source)), self.timezone, self.has_metadata)


def _check_all_found(write_result: WriteResult) -> dg.AssetCheckResult:
    warnings = write_result.metadata["warnings"] or []
    return ALL_FOUND_CHECK.build_result(not warnings, " ".join(warnings[:10]) or "No kind or backup is missing.")
