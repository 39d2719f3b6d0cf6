"""The base component of loads: the `files` asset, the target asset and a sensor for new files."""

import re
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Self

import dagster as dg
from pydantic import Field, model_validator

from xfer_assets.codec.row_converter import get_row_converter
from xfer_assets.codec.schema import Schema, build_field_tree
from xfer_assets.datasets.partition_state import PartitionRules
from xfer_assets.datasets.retention import PartitionStore
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.engine.stream import ReadPlan, Stream
from xfer_assets.engine.write_result import WriteResult
from xfer_assets.errors import XferError
from xfer_assets.orchestration.checks import AssetCheck
from xfer_assets.orchestration.config import NonEmptyStr, SpeedConfig
from xfer_assets.orchestration.date_check import ALL_DOCUMENTS_DATED_CHECK, check_document_dates
from xfer_assets.orchestration.distributed import DistributedAssetBuilder
from xfer_assets.orchestration.outputs import EventIterator, is_backfill, yield_output_and_checks
from xfer_assets.orchestration.pipeline import Pipeline, create_undated_source_error
from xfer_assets.orchestration.reporting import raise_as_dagster_failure
from xfer_assets.pipelines.load.config import (
    CollectionSourceConfig,
    ColumnConfig,
    ErrorLimitConfig,
    FileSourceConfig,
    LoadRunConfig,
    LoadSourceConfig,
)
from xfer_assets.pipelines.load.dry_run import DryRunReport, simulate_load
from xfer_assets.pipelines.load.file_source import FileRecordSource
from xfer_assets.pipelines.load.io_manager import LoadIOManager
from xfer_assets.pipelines.load.job import ErrorLimit
from xfer_assets.pipelines.load.partition_rules import SourceInspector
from xfer_assets.pipelines.load.sensor import build_new_files_sensor
from xfer_assets.pipelines.load.state import LoadStateStore
from xfer_assets.pipelines.load.target import LoadTarget
from xfer_assets.stores.objects import StoragePath
from xfer_assets.stores.objects.local import LocalPath

NO_REJECTS_CHECK = AssetCheck("no_rejects", "No row was rejected. Exceeding `error_limit` fails the partition.")
_MAX_PREVIEW_FILES = 20


class LoadPipeline(Pipeline):
    """A typed bulk load. A subclass sets `stage_name` and `asset_kind`, and implements `create_target`."""

    stage_name: ClassVar[str]  # the last part of the loaded asset's key
    asset_kind: ClassVar[str]  # the Dagster kind of the loaded asset, which selects its icon
    has_expiring_assets = False

    days_per_run: int | None = Field(
        None, ge=1, description="The maximum number of partitions per run of a UI backfill; by default all."
    )
    source: LoadSourceConfig = Field(description="Files (`path`), or a MongoDB collection.")
    columns: list[ColumnConfig] = Field(
        [], description="The fields to write. If omitted, CSV fields load as strings and JSON loads unchanged."
    )
    error_limit: ErrorLimitConfig = Field(
        ErrorLimitConfig(records=0), description="The limit on rejected rows per partition."
    )
    rejects: NonEmptyStr | None = Field(
        None, description="A local path or an s3:// URL under which rejected rows are stored."
    )
    schedule: NonEmptyStr = Field("30 0 * * *", description="The cron schedule for sources other than files.")
    speed: SpeedConfig = Field(SpeedConfig(), description="Worker count and rate limits.")
    steps: int = Field(2, ge=1, le=256, description="If distributed: the number of steps per stage.")
    work: NonEmptyStr | None = Field(
        None, description="If distributed: the s3:// URL for intermediate files. By default, `rejects`."
    )

    @abstractmethod
    def create_target(self) -> LoadTarget:
        """Return the load target without performing I/O."""

    @model_validator(mode="after")
    def _validate_columns(self) -> Self:
        build_field_tree(column.name for column in self.columns)
        try:
            get_row_converter(self.build_row_schema(self.first_partition))
        except XferError as error:
            raise ValueError(str(error)) from None
        return self

    def build_row_schema(self, partition: DailyPartition) -> Schema:
        columns = tuple(
            replace(column, value=partition.render_template(column.value)) if column.value else column
            for column in (column.to_column() for column in self.columns)
        )
        if isinstance(source := self.source, FileSourceConfig):
            return Schema(columns, self.timezone, source.decimal_separator, tuple(source.null_marker or ()))
        return Schema(columns, self.timezone)

    @model_validator(mode="after")
    def _validate_distributed_config(self) -> Self:
        if self.distributed and not (self.work or self.rejects):
            raise ValueError("`distributed` needs `work`: an s3:// URL that all hosts can access")
        return self

    @model_validator(mode="after")
    def _validate_retention(self) -> Self:
        if self.retention_days and not self.rejects:
            raise ValueError(
                f"`retention_days`={self.retention_days} deletes only the files in `rejects`, never loaded rows. "
                "Set `rejects`"
            )
        return self

    def create_partition_stores(self) -> dict[str, PartitionStore]:
        return {"rejects": self.create_dataset(self.rejects, "rejects")} if self.rejects else {}

    @property
    def asset_options(self) -> dict[str, Any]:
        backfill_options = {"backfill_policy": dg.BackfillPolicy.multi_run(1)} if self.distributed else {}
        return super().asset_options | backfill_options

    @property
    def _error_limit(self) -> ErrorLimit:
        return ErrorLimit(self.error_limit.records, self.error_limit.fraction)

    @property
    def _column_types(self) -> dict[str, str]:
        return {column.name: " of ".join(filter(None, [column.type, column.item_type])) for column in self.columns}

    @property
    def _dated_collection(self) -> CollectionSourceConfig | None:
        return self.source if isinstance(self.source, CollectionSourceConfig) and self.source.date_field else None

    def _create_inspector(self) -> SourceInspector:
        target, source = self.create_target(), self.source.create_record_source(self)
        state_store = LoadStateStore(target.create_state_backend(), self.name)
        return SourceInspector(
            source, target, state_store, self._column_types, self.first_partition, self.source.is_date_partitioned
        )

    @property
    def has_dated_source(self) -> bool:
        return self.source.is_date_partitioned

    def get_partition_rules(self, stage: str) -> PartitionRules:
        inspector = self._create_inspector()
        return PartitionRules(
            find_source_change=inspector.find_source_change,
            has_input=inspector.has_input,
            is_date_partitioned=self.source.is_date_partitioned,
            schedule=None if isinstance(self.source, FileSourceConfig) else self.schedule,
        )

    def build_pipeline_definitions(self, pipelines_by_name: Mapping[str, Pipeline]) -> dg.Definitions:
        target, is_date_partitioned = self.create_target(), self.source.is_date_partitioned
        record_source = self.source.create_record_source(self) if isinstance(self.source, FileSourceConfig) else None
        file_assets = [self._build_files_asset(record_source)] if isinstance(record_source, FileRecordSource) else []
        rejects_dataset = self.create_dataset(self.rejects, "rejects") if self.rejects else None
        state_store = LoadStateStore(target.create_state_backend(), self.name)
        io_manager = LoadIOManager(
            target, state_store, self._error_limit, rejects_dataset, self.distributed, self._column_types
        )
        asset_arguments: dict[str, Any] = {
            "description": f"The partition's rows, converted, counted and then written to `{target}`.",
            "kinds": {self.asset_kind},
            "deps": [asset.key for asset in file_assets] or self.upstream_keys,
            "checks": [NO_REJECTS_CHECK, *([ALL_DOCUMENTS_DATED_CHECK] if self._dated_collection else [])],
        }
        load_definitions = (
            self._build_distributed_definitions(io_manager, asset_arguments)
            if self.distributed
            else self._build_single_step_definitions(asset_arguments)
        )

        asset_keys = [*(asset.key for asset in file_assets), self.asset_key(self.stage_name)]
        job = self.build_asset_job(dg.AssetSelection.assets(*asset_keys))
        automation_arguments: dict[str, Any] = (
            {"sensors": [build_new_files_sensor(self, job, record_source, self._create_inspector)]}
            if isinstance(record_source, FileRecordSource)
            else {"schedules": [self.automation.build_daily_schedule(job, self.schedule, is_date_partitioned)]}
        )
        resources = {self.get_io_manager_key(self.stage_name): io_manager}
        shared_definitions = dg.Definitions(assets=file_assets, jobs=[job], resources=resources, **automation_arguments)
        return dg.Definitions.merge(load_definitions, shared_definitions)

    def validate_range(self, is_range: bool) -> None:
        if is_range and (target := self.create_target()).is_dropped_before_load:
            raise XferError(
                f"`before: drop` empties {target} for each partition, so a backfill would retain only the last one",
                "Load one partition, or use a `before.remove` filter that contains {day}.",
            )

    def simulate_partition(self, partition: DailyPartition) -> DryRunReport:
        """Convert and deduplicate `partition` without accessing the target or applying rate limits."""
        if partition.is_closed and not self.has_dated_source:
            raise create_undated_source_error(DailyPartition.get_today(self.timezone))
        source, limits = self.source.create_record_source(self), self.speed.to_limits()
        plan = source.create_read_plan(partition, self.build_row_schema(partition), limits)
        return simulate_load(partition, plan, self.create_target(), self._error_limit, limits.worker_count)

    def _create_stream(self, context: dg.AssetExecutionContext, config: LoadRunConfig) -> Stream:
        partitions = self.get_run_partitions(context, self.source.is_date_partitioned)
        with raise_as_dagster_failure(self.asset_key(self.stage_name), partitions[0]):
            self.validate_range(is_backfill(context))
            source, limits = self.source.create_record_source(self), self.speed.to_limits()

        def create_read_plan(partition: DailyPartition) -> ReadPlan:
            return replace(
                source.create_read_plan(partition, self.build_row_schema(partition), limits), force=config.force
            )

        return Stream(partitions, create_read_plan, limits)

    def _yield_output(self, context: dg.AssetExecutionContext, stream: Stream) -> EventIterator:
        yield from yield_output_and_checks(context, stream, _check_rejects)
        if source := self._dated_collection:
            partition = self.get_run_partitions(context)[-1]
            with raise_as_dagster_failure(self.asset_key(self.stage_name), partition):
                check_result = check_document_dates(source.create_reader(partition), self.first_partition)
            yield check_result

    def _resolve_stored_path(self, work_directory: StoragePath, url: str) -> StoragePath:
        """Resolve `url`, read from a work file. A local path must be under `work_directory` or a source prefix."""
        source_paths = self.source.path if isinstance(self.source, FileSourceConfig) else []
        prefixes = [re.split("[*?{]", str(self.resolve_location(path)))[0] for path in source_paths]
        location = self.resolve_location(url)
        if isinstance(location, LocalPath) and not str(location).startswith((f"{work_directory}/", *prefixes)):
            raise ValueError(f"the path {location} is outside `work` ({work_directory}) and `source.path`")
        return location

    def _build_single_step_definitions(self, asset_arguments: dict[str, Any]) -> dg.Definitions:
        @self.define_asset(self.stage_name, **asset_arguments)
        def load_partitions(context: dg.AssetExecutionContext, config: LoadRunConfig) -> EventIterator:
            yield from self._yield_output(context, self._create_stream(context, config))

        return dg.Definitions(assets=[load_partitions])

    def _build_distributed_definitions(
        self, io_manager: LoadIOManager, asset_arguments: dict[str, Any]
    ) -> dg.Definitions:
        work_directory = self.resolve_location(self.work or str(self.rejects)).ensure_writable() / self.name / "_work"
        builder = DistributedAssetBuilder(
            self,
            self.stage_name,
            io_manager,
            work_directory,
            partial(self._resolve_stored_path, work_directory),
            self.steps,
            self.speed.to_limits(),
            LoadRunConfig,
            self._create_stream,
            self._yield_output,
        )
        return builder.build_asset_definitions(**asset_arguments)

    def _build_files_asset(self, source: FileRecordSource) -> dg.AssetsDefinition:
        @self.define_asset(
            "files",
            has_io_manager=False,
            description=f"The partition's files at {', '.join(f'`{pattern}`' for pattern in source.patterns)}.",
            kinds={"file"},
            deps=self.upstream_keys,
        )
        def list_source_files(context: dg.AssetExecutionContext) -> EventIterator:
            metadata_by_partition: dict[str, dict[str, Any]] = {}
            try:
                for partition in self.get_run_partitions(context, self.source.is_date_partitioned):
                    with raise_as_dagster_failure(context.asset_key, partition):
                        metadata_by_partition[partition.key] = _build_file_listing_metadata(source, partition)
            except dg.Failure:  # the partitions that precede the failed partition can still be loaded
                for partition_key, metadata in metadata_by_partition.items():
                    yield dg.AssetMaterialization(context.asset_key, None, metadata, partition_key)
                raise
            for partition_key, metadata in metadata_by_partition.items():
                context.add_asset_metadata(metadata, partition_key=partition_key)
            yield dg.MaterializeResult()

        return list_source_files


def _check_rejects(write_result: WriteResult) -> dg.AssetCheckResult:
    rejected_count, first_reject = write_result.counters.get("rejected", 0), write_result.metadata.get("first_reject")
    description = (
        f"{rejected_count:,} rejected. First reject: {first_reject}" if rejected_count else "No row was rejected."
    )
    return NO_REJECTS_CHECK.build_result(not rejected_count, description, rejected=rejected_count)


def _build_file_listing_metadata(source: FileRecordSource, partition: DailyPartition) -> dict[str, Any]:
    file_infos = source.list_files(partition)
    lines = [
        f"    {file_info.location}  ({file_info.size_bytes:,} bytes)" for file_info in file_infos[:_MAX_PREVIEW_FILES]
    ]
    suffix = f" and {len(file_infos) - 1:,} more" if len(file_infos) > 1 else ""
    return {
        "files": len(file_infos),
        "bytes": sum(file_info.size_bytes for file_info in file_infos),
        "summary": f"{file_infos[0].location}{suffix}",
        "preview": dg.MetadataValue.md("\n".join(" ".join(line.splitlines()) for line in lines)),
    }
