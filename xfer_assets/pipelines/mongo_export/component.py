"""MongoExport: `raw` (BSON) -> `ndjson`, `parquet`, `changes`."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Literal, Self, get_args

import dagster as dg
from pydantic import Field, model_validator

from xfer_assets.codec.json_encoder import JsonMode
from xfer_assets.datasets.partition_state import PartitionRules
from xfer_assets.datasets.replacement import find_setting_change
from xfer_assets.datasets.retention import PartitionStore, Retention
from xfer_assets.datasets.schema_store import SchemaStore
from xfer_assets.engine.documents import are_paths_overlapping
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.engine.progress import ExecutionLimits
from xfer_assets.engine.stream import ReadPlan, Stream
from xfer_assets.engine.write_result import RETAINED_COUNTER, WriteResult
from xfer_assets.errors import XferError, format_count
from xfer_assets.formats import bson, ndjson
from xfer_assets.formats.compression import CompressionName
from xfer_assets.formats.example_id import ExampleId
from xfer_assets.io_managers.object_store import ObjectIOManager
from xfer_assets.orchestration.checks import AssetCheck
from xfer_assets.orchestration.config import NonEmptyStr, SpeedConfig
from xfer_assets.orchestration.date_check import ALL_DOCUMENTS_DATED_CHECK, build_date_check_result
from xfer_assets.orchestration.outputs import EventIterator, yield_output_and_checks
from xfer_assets.orchestration.pipeline import CatchUpOptions, Pipeline
from xfer_assets.orchestration.reporting import raise_as_dagster_failure
from xfer_assets.pipelines.mongo_export.changes import ChangesOutput
from xfer_assets.pipelines.mongo_export.config import (
    ExportRunConfig,
    ExportSourceConfig,
    LateDataConfig,
    MaskConfig,
    OutputName,
    OutputNames,
    SchemaPins,
)
from xfer_assets.pipelines.mongo_export.coverage import CoverageRecorder
from xfer_assets.pipelines.mongo_export.edits import EditDetector
from xfer_assets.pipelines.mongo_export.fingerprint import SourceFingerprinter
from xfer_assets.pipelines.mongo_export.identity import find_key_fields
from xfer_assets.pipelines.mongo_export.mask import add_mask_settings, validate_mask_key, validate_mask_paths
from xfer_assets.pipelines.mongo_export.oplog_check import OPLOG_WINDOW_CHECK, check_oplog_window
from xfer_assets.pipelines.mongo_export.parquet import ParquetOutput
from xfer_assets.pipelines.mongo_export.plan import SNAPSHOT_GUARANTEE
from xfer_assets.pipelines.mongo_export.rerun import RawReplacement
from xfer_assets.pipelines.mongo_export.snapshot import SnapshotExport
from xfer_assets.stores.mongo.reader import CollectionReader

_PARQUET_STAGES = ("parquet", "changes")
NO_RETAINED_DOCUMENTS_CHECK = AssetCheck(
    "no_retained_documents", "Every stored document is still in the source. Deleted documents are retained."
)
NO_AMBIGUOUS_KEYS_CHECK = AssetCheck(
    "no_ambiguous_keys", "No document has a field named like a type wrapper ($date, $oid), which readers would misread."
)


class MongoExport(Pipeline):
    """Exports a MongoDB collection to BSON, and to NDJSON or Parquet: one file of each per daily partition.

    The source is read once, at one snapshot. Each partition is replaced atomically, in constant memory.
    """

    example_yaml = """
        source: {database: shop, collection: orders, date_field: created_at}
        destination: s3://lake/exports
    """

    source: ExportSourceConfig = Field(description="The source collection and query.")
    destination: NonEmptyStr = Field(description="A local path or an s3:// URL.")
    outputs: OutputNames = Field(
        ["ndjson"], description="The assets that are built from `raw`: ndjson, parquet, changes."
    )
    incremental: bool = Field(
        False, description="Read only the documents that changed since the latest stored snapshot."
    )
    schema_pins: SchemaPins = Field({}, alias="schema", description="The Parquet type of a field, by its path.")
    format: JsonMode = Field(
        "relaxed",
        description="Extended JSON as mongoexport writes it (relaxed), with every type "
        "(canonical), or with ids and dates as strings (plain).",
    )
    compression: CompressionName = Field("gzip", description="The NDJSON compression; raw is always gzip.")
    mask: MaskConfig = Field({}, description="The fields to drop, or to hash with XFER_MASK_KEY, by dotted path.")
    on_delete: Literal["retain", "drop"] = Field(
        "retain", description="Whether a rerun retains or drops a stored document that was deleted from the source."
    )
    schedule: NonEmptyStr = Field("30 0 * * *", description="The cron schedule of the daily run.")
    speed: SpeedConfig = Field(SpeedConfig(), description="Worker count and rate limits.")
    late_data: LateDataConfig | None = Field(
        LateDataConfig(), description="The sensor that re-exports changed partitions; null disables it."
    )

    @model_validator(mode="after")
    def _validate_updated_field_unmasked(self) -> Self:
        if (updated_field := self.source.updated_field) and any(
            are_paths_overlapping(updated_field, path) for path in self.mask
        ):
            raise ValueError(
                f"`mask` covers {updated_field!r}, but the manifest records a sum of `source.updated_field`"
            )
        return self

    @model_validator(mode="after")
    def _validate_undated_settings(self) -> Self:
        if self.source.is_date_partitioned and (self.incremental or "changes" in self.outputs):
            setting = "`incremental`" if self.incremental else "`changes` in `outputs`"
            raise ValueError(f"{setting} requires a source without `date_field` or {{day}}: remove one of them")
        return self

    def build_pipeline_definitions(self, pipelines_by_name: Mapping[str, Pipeline]) -> dg.Definitions:
        is_date_partitioned, limits = self.source.is_date_partitioned, self.speed.to_limits()
        raw_checks = [NO_RETAINED_DOCUMENTS_CHECK] if is_date_partitioned else []
        if self.source.date_field:
            raw_checks.append(ALL_DOCUMENTS_DATED_CHECK)
        if self.incremental:
            raw_checks.append(OPLOG_WINDOW_CHECK)

        @self.define_asset(
            "raw",
            description=f"The partition's documents of `{self.source.namespace}`, as gzipped BSON.",
            kinds={"file", "bson"},
            deps=self.upstream_keys,
            checks=raw_checks,
        )
        def raw(context: dg.AssetExecutionContext, config: ExportRunConfig) -> EventIterator:
            partitions = self.get_run_partitions(context, is_date_partitioned)
            with raise_as_dagster_failure(context.asset_key, partitions[0]):
                source = self._create_reader(partitions[0])
                validate_mask_key(
                    self.mask, self.create_dataset(self.destination, "raw"), partitions if config.allow_shrink else ()
                )
                validate_mask_paths(source, partitions[0])
                if "changes" in self.outputs and find_key_fields(source) != ("_id",):
                    raise XferError(
                        f"`changes` requires a unique `_id`, which the exported rows of {source.namespace} may lack",
                        "Remove `changes` from `outputs`, or keep `_id` in `projection`, `pipeline` and `mask`.",
                    )

            coverage_recorder = CoverageRecorder(source, self.first_partition, self.outputs)

            def create_read_plan(partition: DailyPartition) -> ReadPlan:
                reader = self._create_reader(partition)
                is_same_query = (reader.filter, reader.pipeline) == (source.filter, source.pipeline)
                # `source` has cached the collection's metadata.
                return self._plan_raw_partition(
                    source if is_same_query else reader, partition, config.allow_shrink, coverage_recorder
                )

            write_results = yield from yield_output_and_checks(
                context,
                Stream(partitions, create_read_plan, limits),
                *([_check_retained_documents] if is_date_partitioned else []),
                may_drift=lambda write_result: write_result.metadata["guarantee"] != SNAPSHOT_GUARANTEE,
            )
            if self.incremental:
                yield check_oplog_window(write_results[-1], self.schedule)
            if source.date_field:
                with raise_as_dagster_failure(context.asset_key, partitions[-1]):
                    yield build_date_check_result(source, coverage_recorder.get_unpartitioned_counts())

        @self.define_asset(
            "ndjson",
            description=f"The same documents as {self.format} JSON, one per line.",
            kinds={"json"},
            ins={"documents": dg.AssetIn(raw.key)},
            checks=[NO_AMBIGUOUS_KEYS_CHECK],
        )
        def ndjson_asset(context: dg.AssetExecutionContext, documents: Stream) -> EventIterator:
            stream = replace(documents, limits=ExecutionLimits(limits.worker_count))
            yield from yield_output_and_checks(context, stream, _check_ambiguous_keys)

        assets = [raw]
        io_managers = {"raw": ObjectIOManager(self.create_dataset(self.destination, "raw"), bson.BsonFormat())}
        if "ndjson" in self.outputs:
            assets.append(ndjson_asset)
            io_managers["ndjson"] = ObjectIOManager(
                self.create_dataset(self.destination, "ndjson"), ndjson.NdjsonFormat(self.format), self.compression
            )
        for stage in (output_name for output_name in _PARQUET_STAGES if output_name in self.outputs):
            parquet_output = self._create_parquet_output(stage)
            assets.append(parquet_output.define_asset(self, raw.key, ExecutionLimits(limits.worker_count)))
            io_managers[stage] = parquet_output.create_io_manager()

        job = self.build_asset_job(assets)
        return dg.Definitions(
            assets=assets,
            jobs=[job],
            schedules=[self.automation.build_daily_schedule(job, self.schedule, is_date_partitioned)],
            resources={self.get_io_manager_key(stage): io_manager for stage, io_manager in io_managers.items()},
        )

    def _create_parquet_output(self, stage: str) -> ParquetOutput:
        create_dataset = partial(self.create_dataset, self.destination)
        if stage == "parquet":
            return ParquetOutput(create_dataset(stage), self.schema_pins)
        schema_store = SchemaStore(create_dataset("parquet").root)
        return ChangesOutput(create_dataset(stage), self.schema_pins, create_dataset("raw"), schema_store)

    def create_partition_stores(self) -> dict[str, PartitionStore]:
        return {stage: self.create_dataset(self.destination, stage) for stage in ("raw", *self.outputs)}

    def create_disabled_stores(self) -> dict[str, PartitionStore]:
        stages = (stage for stage in get_args(OutputName) if stage not in self.outputs)
        return {stage: self.create_dataset(self.destination, stage) for stage in stages}

    def create_retention(self) -> Retention:
        return replace(super().create_retention(), retains_previous_partition="changes" in self.outputs)

    def get_catch_up_options(self) -> CatchUpOptions | None:
        if not self.late_data:
            return None
        role = "late_data" if self.source.is_date_partitioned else "catch_up"
        return CatchUpOptions(role, self.late_data.every_minutes * 60, self.late_data.lookback_days)

    @property
    def has_dated_source(self) -> bool:
        return self.source.is_date_partitioned

    def get_partition_rules(self, stage: str) -> PartitionRules:
        is_date_partitioned = self.source.is_date_partitioned
        rules = PartitionRules(
            is_date_partitioned=is_date_partitioned, schedule=self.schedule, is_derived=stage != "raw"
        )
        if stage in _PARQUET_STAGES:
            return replace(rules, find_source_change=self._create_parquet_output(stage).create_change_detector())
        if stage == "ndjson":
            return replace(rules, find_source_change=self._find_format_change)
        if stage != "raw":
            return rules
        settings = self._get_source_settings()
        edit_detector = EditDetector(self._create_reader(self.first_partition), self.timezone)
        return replace(
            rules,
            find_setting_change=lambda partition, write_result: find_setting_change(settings, write_result),
            find_source_change=partial(self._find_source_change, edit_detector) if is_date_partitioned else None,
            is_archive=True,
        )

    def _create_reader(self, partition: DailyPartition) -> CollectionReader:
        return replace(self.source.create_reader(partition), mask=self.mask)

    def _get_source_settings(self) -> dict[str, Any]:
        return add_mask_settings(self.source.to_source_settings(self.timezone), self.mask)

    def _find_format_change(self, partition: DailyPartition, write_result: WriteResult) -> str | None:
        stored_mode = ndjson.NdjsonFormat.from_settings(write_result.format_settings).json_mode
        return f"`format` was {stored_mode}, and is now {self.format}" if stored_mode != self.format else None

    def _create_fingerprinter(self, reader: CollectionReader, partition: DailyPartition) -> SourceFingerprinter:
        return SourceFingerprinter(reader, partition, self.source.pipeline, self.source.updated_field)

    def _find_source_change(
        self, edit_detector: EditDetector, partition: DailyPartition, write_result: WriteResult
    ) -> str | None:
        if self.on_delete == "drop" and (retained_count := write_result.counters.get(RETAINED_COUNTER)):
            return f"it retains {format_count(retained_count, 'deleted document')}, and `on_delete` is drop"
        return self._create_fingerprinter(self._create_reader(partition), partition).find_change(
            write_result, edit_detector
        )

    def _plan_raw_partition(
        self,
        reader: CollectionReader,
        partition: DailyPartition,
        allow_shrink: bool,
        coverage_recorder: CoverageRecorder,
    ) -> ReadPlan:
        return SnapshotExport(
            reader,
            partition,
            self.speed.to_limits(),
            self._get_source_settings(),
            lambda plan: self._add_replacement_rules(
                reader, partition, allow_shrink, coverage_recorder.add_to_plan(plan)
            ),
            self.create_dataset(self.destination, "raw") if self.incremental else None,
        ).create_plan()

    def _add_replacement_rules(
        self, reader: CollectionReader, partition: DailyPartition, allow_shrink: bool, plan: ReadPlan
    ) -> ReadPlan:
        limits, is_date_partitioned = self.speed.to_limits(), self.source.is_date_partitioned
        if is_date_partitioned:
            plan = self._create_fingerprinter(reader, partition).add_to_plan(plan)
        else:  # a full copy is complete at any time of the day
            del plan.metadata["closed"]
        return RawReplacement(
            plan,
            partition,
            reader.namespace,
            self._get_source_settings(),
            key_fields=find_key_fields(reader) if is_date_partitioned else (),
            derived_datasets=[
                self.create_dataset(self.destination, output_name)
                for output_name in get_args(OutputName)
                if output_name != "changes"
            ],
            limits=ExecutionLimits(limits.worker_count),
            is_date_partitioned=is_date_partitioned,
            should_retain=self.on_delete == "retain",
            allow_shrink=allow_shrink,
            is_id_hashed="hash" in reader.id_mask_actions,
        ).create_plan()


def _check_retained_documents(write_result: WriteResult) -> dg.AssetCheckResult:
    retained_count = write_result.counters.get(RETAINED_COUNTER, 0)
    description = (
        f"Retained {format_count(retained_count, 'document')} that the source no longer has"
        f"{write_result.get_statistics(ExampleId).format_clause()}."
    )
    return NO_RETAINED_DOCUMENTS_CHECK.build_result(
        not retained_count, description if retained_count else "No document is retained.", retained=retained_count
    )


def _check_ambiguous_keys(write_result: WriteResult) -> dg.AssetCheckResult:
    ambiguous_count = write_result.counters.get(ndjson.AMBIGUOUS_KEYS_COUNTER, 0)
    description = (
        f"{format_count(ambiguous_count, 'document has', 'documents have')} a field named like a type wrapper"
        f"{write_result.get_statistics(ExampleId).format_clause()}."
    )
    return NO_AMBIGUOUS_KEYS_CHECK.build_result(not ambiguous_count, description, documents=ambiguous_count)
