"""MongoReport: `collection` -> `csv` -> `mail`."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Literal, Self

import dagster as dg
from pydantic import Field, model_validator

from xfer_assets.datasets.partition_state import PartitionRules
from xfer_assets.datasets.replacement import SOURCE_COUNT_KEY, find_setting_change
from xfer_assets.datasets.retention import PartitionStore
from xfer_assets.datasets.state_store import StateStore
from xfer_assets.engine.date_template import count_date_selection_stages
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.engine.stream import ReadPlan
from xfer_assets.errors import XferError, suggest_names
from xfer_assets.formats import csv
from xfer_assets.io_managers.mongo import CollectionProvider, MongoIOManager
from xfer_assets.io_managers.object_store import ObjectIOManager
from xfer_assets.io_managers.report import ReportIOManager
from xfer_assets.orchestration.config import (
    EnvVarName,
    MongoSourceConfig,
    NonEmptyStr,
    SpeedConfig,
    reject_write_stages,
    to_json_value,
)
from xfer_assets.orchestration.outputs import (
    build_freshness_policy,
)
from xfer_assets.orchestration.pipeline import Pipeline
from xfer_assets.orchestration.reporting import read_upstream
from xfer_assets.pipelines.mongo_report.assets import ReportAssetFactory
from xfer_assets.pipelines.mongo_report.config import MailConfig
from xfer_assets.pipelines.mongo_report.mail import Mailer
from xfer_assets.pipelines.mongo_report.plan import DATE_VARIABLES, Aggregation
from xfer_assets.pipelines.mongo_report.replacement import (
    CollectionValidator,
    build_mail_rules,
    find_csv_setting_change,
    find_source_growth,
)
from xfer_assets.stores.mongo.connection import Namespace
from xfer_assets.stores.mongo.state import MongoStateBackend

_LEASE_COLLECTION_NAME = "_xfer_leases"
_LIVE_SOURCE_HINT = "To report on any other collection, set `source: {database: ..., collection: ...}`."


class MongoReport(Pipeline):
    """Runs an aggregation on MongoDB each day, stores its rows as CSV, and mails them.

    The collection and the CSV are replaced atomically, in constant memory. No report is sent twice.
    """

    example_yaml = """
        source: {database: shop, collection: orders, date_field: created_at}
        pipeline:
          - $group: {_id: $country, revenue: {$sum: $total}}
          - $sort: {revenue: -1}
        destination: s3://lake/reports
    """

    source: NonEmptyStr | MongoSourceConfig = Field(
        description="An upstream asset, as in tracking/entities, or a live collection."
    )
    pipeline: list[dict[str, Any]] = Field([], description="The aggregation's stages.")
    window_days: int = Field(1, ge=1, le=366, description="Window size in days, including the partition's date.")
    database: NonEmptyStr = Field("xfer_reports", description="The database of the daily collections.")
    uri_env: EnvVarName | None = Field(
        None, description="The environment variable with the URI of that database. Defaults to the source's."
    )
    destination: NonEmptyStr = Field(description="A local path or an s3:// URL, for the CSV.")
    columns: list[NonEmptyStr] = Field([], description="The CSV's columns. By default, every field.")
    delimiter: Literal[",", ";", "\t"] = Field(",", description="The CSV field delimiter.")
    decimal_mark: Literal[".", ","] = Field(".", description="The decimal separator of numbers in the CSV.")
    mail: MailConfig | None = Field(None, description="Email delivery settings for the CSV.")
    schedule: NonEmptyStr = Field(
        "30 0 * * *", description="The cron schedule. Unless it is set, a report on an asset runs in that asset's job."
    )
    speed: SpeedConfig = Field(SpeedConfig(), description="Worker count and rate limits.")

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        reject_write_stages(self.pipeline)
        if self.window_days > 1 and not (isinstance(self.source, str) or self.source.date_field):
            raise ValueError(f"`window_days`={self.window_days} requires a `date_field` in `source`")
        if self.delimiter == self.decimal_mark:
            raise ValueError(f'`delimiter` and `decimal_mark` are both {self.delimiter!r}. Set `delimiter: ";"`')
        if len(set(self.columns)) < len(self.columns):
            raise ValueError(f"`columns` contains the duplicate name {max(self.columns, key=self.columns.count)!r}")
        return self

    @property
    def _is_date_partitioned(self) -> bool:
        return isinstance(self.source, str) or self.source.is_date_partitioned or bool(self._selection_stage_count)

    @property
    def _selection_stage_count(self) -> int:
        if isinstance(self.source, str) or self.source.date_field:
            return 0
        return count_date_selection_stages(self.source.pipeline + self.pipeline, DATE_VARIABLES)

    @property
    def _own_schedule(self) -> str | None:
        """The cron schedule, or None if the report runs in its upstream's job."""
        return self.schedule if "schedule" in self.model_fields_set or not self.source_asset else None

    @property
    def _csv_format(self) -> csv.CsvFormat:
        return csv.CsvFormat(self.columns, self.delimiter, self.decimal_mark)

    @property
    def source_asset(self) -> str | None:
        return self.source if isinstance(self.source, str) else None

    @property
    def source_window_days(self) -> int:
        return self.window_days

    def create_partition_stores(self) -> dict[str, PartitionStore]:
        return {
            "collection": self.get_collection_io_manager("collection", self._pipelines_by_name),
            "csv": self.create_dataset(self.destination, "csv"),
        }

    def get_asset_keys(self) -> list[dg.AssetKey]:
        stages = [] if self._own_schedule else ["collection", "csv", *(["mail"] if self.mail else [])]
        return list(map(self.asset_key, stages))

    @property
    def has_dated_source(self) -> bool:
        return self._is_date_partitioned

    def get_partition_rules(self, stage: str) -> PartitionRules:
        rules = PartitionRules(
            is_date_partitioned=self._is_date_partitioned, schedule=self._own_schedule, is_due_only_on_schedule=True
        )
        if stage == "mail":
            return build_mail_rules(rules)
        if stage == "csv":
            return replace(
                rules, is_derived=True, find_source_change=partial(find_csv_setting_change, self._csv_format)
            )
        rules = replace(
            rules,
            find_setting_change=lambda _, write_result: find_setting_change(self._get_source_settings(), write_result),
        )
        if isinstance(source := self.source, str) or not self._is_date_partitioned:
            return rules

        def count_documents(partition: DailyPartition) -> int:
            return self._create_aggregation(partition).count_source_documents(source.create_reader(partition))

        return replace(rules, find_source_change=partial(find_source_growth, count_documents))

    def _get_source_settings(self) -> dict[str, Any]:
        settings = {} if isinstance(self.source, str) else self.source.to_source_settings(self.timezone)
        return settings | {
            "source.pipeline": settings.get("pipeline", []),
            "pipeline": to_json_value(self.pipeline),
            "source": self.source_asset,
            "window_days": self.window_days,
        }

    def _create_aggregation(self, partition: DailyPartition) -> Aggregation:
        window_start = partition - (self.window_days - 1)
        return Aggregation(self.pipeline, window_start, partition, self.speed.to_limits(), self._selection_stage_count)

    def get_collection_io_manager(self, stage: str, pipelines_by_name: Mapping[str, Pipeline]) -> MongoIOManager:
        if stage != "collection":
            raise XferError(f"{self.name}/{stage} is not stored in MongoDB", f"Use {self.name}/collection.")
        if isinstance(self.source, str):
            source_uri_env = self._get_upstream_io_manager(pipelines_by_name).collection_prefix.uri_env
        else:
            source_uri_env = self.source.uri_env
        return ReportIOManager(Namespace(self.uri_env or source_uri_env, self.database, self.name))

    def build_pipeline_definitions(self, pipelines_by_name: Mapping[str, Pipeline]) -> dg.Definitions:
        assets, resources = self._build_assets(pipelines_by_name)
        job = self.build_asset_job(dg.AssetSelection.assets(*assets, *self.get_downstream_keys()))
        schedules = []
        if cron_schedule := self._own_schedule:
            localized_report = self.model_copy(
                update={"timezone": self._get_upstream_chain(pipelines_by_name)[-1].timezone}
            )
            schedules.append(
                localized_report.automation.build_daily_schedule(job, cron_schedule, self._is_date_partitioned)
            )
        return dg.Definitions(assets=assets, jobs=[job], schedules=schedules, resources=resources)

    def _get_upstream_chain(self, pipelines_by_name: Mapping[str, Pipeline]) -> list[Pipeline]:
        """Return this report followed by its transitive upstream pipelines, nearest first."""
        chain: list[Pipeline] = [self]
        while (pipeline := chain[-1]).source_asset:
            upstream_name = pipeline.source_asset.partition("/")[0]
            if upstream_name not in pipelines_by_name:
                raise XferError(
                    f"The source of {pipeline.name} is {pipeline.source_asset}, but that pipeline does not exist",
                    f"{suggest_names(upstream_name, set(pipelines_by_name) - {pipeline.name})} {_LIVE_SOURCE_HINT}",
                )
            if any(member.name == upstream_name for member in chain):
                raise XferError(f"The source of {pipeline.name}, {pipeline.source_asset}, forms a dependency cycle")
            chain.append(pipelines_by_name[upstream_name])
        return chain

    def _get_upstream_io_manager(self, pipelines_by_name: Mapping[str, Pipeline]) -> MongoIOManager:
        upstream_pipeline = self._get_upstream_chain(pipelines_by_name)[1]
        if not isinstance(upstream_pipeline, CollectionProvider):
            raise XferError(f"{self.source} is not stored as daily MongoDB collections", _LIVE_SOURCE_HINT)
        return upstream_pipeline.get_collection_io_manager(str(self.source).partition("/")[2], pipelines_by_name)

    def _build_assets(
        self, pipelines_by_name: Mapping[str, Pipeline]
    ) -> tuple[list[dg.AssetsDefinition], dict[str, Any]]:
        # The assets of a job must have equal partitions, so each report uses the partitions of its root pipeline.
        *_, root_pipeline = upstream_chain = self._get_upstream_chain(pipelines_by_name)
        if "timezone" in self.model_fields_set and self.timezone != root_pipeline.timezone:
            raise XferError(
                f"{self.name} has the time zone {self.timezone}, but uses the "
                f"partitions of {root_pipeline.name}, in {root_pipeline.timezone}",
                "Remove its `timezone`.",
            )
        start_partitions = [DailyPartition(pipeline.start_date, root_pipeline.timezone) for pipeline in upstream_chain]
        upstream_io_manager = self._get_upstream_io_manager(pipelines_by_name) if self.source_asset else None
        collection_io_manager = self.get_collection_io_manager("collection", pipelines_by_name)
        limits, start_partition = self.speed.to_limits(), max(start_partitions)
        file_format = self._csv_format
        cron_schedules = (pipeline._own_schedule for pipeline in upstream_chain if isinstance(pipeline, MongoReport))
        freshness_policy = build_freshness_policy(next(filter(None, cron_schedules), None))
        asset_options: dict[str, Any] = {
            "partitions_def": root_pipeline.partitions,
            "freshness_policy": freshness_policy,
        }
        dated_source = None if isinstance(self.source, str) or not self.source.date_field else self.source
        csv_io_manager = ObjectIOManager(self.create_dataset(self.destination, "csv"), file_format, "none")
        deps: list[Any] = [*self.upstream_keys]
        if isinstance(self.source, str):
            window_mapping = dg.TimeWindowPartitionMapping(
                start_offset=1 - self.window_days, allow_nonexistent_upstream_partitions=True
            )
            deps.append(dg.AssetDep(self.source.split("/"), partition_mapping=window_mapping))

        def plan_aggregation(partition: DailyPartition) -> ReadPlan:
            aggregation = self._create_aggregation(partition)
            if not isinstance(self.source, str):
                reader = self.source.create_reader(partition)
                return aggregation.plan_from_live_collection(reader, self._is_date_partitioned)
            assert upstream_io_manager
            partitions = max(aggregation.first_partition, *start_partitions[1:]).get_range(partition)
            get_upstream_result = partial(
                read_upstream, dg.AssetKey(self.source.split("/")), upstream_io_manager.get_required_write_result
            )
            write_results = {input_partition: get_upstream_result(input_partition) for input_partition in partitions}
            if self.window_days > 1:
                upstream_io_manager.record_reader_window(partition, self.window_days)
            plan = aggregation.plan_from_partitions(
                [
                    (
                        upstream_io_manager.get_namespace(input_partition),
                        upstream_io_manager.get_aggregation_stages(write_results[input_partition]),
                    )
                    for input_partition in partitions
                ]
            )
            plan.metadata[SOURCE_COUNT_KEY] = sum(write_result.row_count for write_result in write_results.values())
            return plan

        def create_read_plan(allow_shrink: bool, partition: DailyPartition) -> ReadPlan:
            validator = CollectionValidator(
                partition,
                start_partition,
                self._get_source_settings(),
                self._is_date_partitioned,
                allow_shrink,
                collection_io_manager.get_write_result,
                csv_io_manager.get_write_result,
            )
            return replace(plan_aggregation(partition), validate_before_commit=validator)

        factory = ReportAssetFactory(self, start_partition, limits, asset_options)
        assets = [
            factory.define_collection_asset(
                create_read_plan, self.database, deps, dated_source, self._is_date_partitioned
            ),
            factory.define_csv_asset(collection_io_manager, file_format),
        ]
        resources: dict[str, Any] = {
            self.get_io_manager_key("collection"): collection_io_manager,
            self.get_io_manager_key("csv"): csv_io_manager,
        }
        if mail := self.mail:
            mailer = resources[self.get_io_manager_key("mail")] = Mailer(
                self.name,
                csv_io_manager.dataset,
                mail.url_env,
                mail.sender,
                mail.to,
                mail.cc,
                mail.subject,
                int(mail.attach_megabytes * 1e6),
                StateStore(
                    MongoStateBackend(collection_io_manager.collection_prefix, _LEASE_COLLECTION_NAME), self.name
                ),
            )
            assets.append(factory.define_mail_asset(mailer))
        return assets, resources
