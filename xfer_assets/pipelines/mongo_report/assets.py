"""The asset definitions of a report, and their checks."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import dagster as dg

from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.engine.progress import ExecutionLimits
from xfer_assets.engine.stream import ReadPlan, Stream
from xfer_assets.engine.write_result import WriteResult
from xfer_assets.errors import format_run_option
from xfer_assets.formats import csv
from xfer_assets.io_managers.mongo import MongoIOManager
from xfer_assets.orchestration.checks import ROW_COUNT_CHECK, AssetCheck
from xfer_assets.orchestration.config import (
    MongoSourceConfig,
)
from xfer_assets.orchestration.date_check import ALL_DOCUMENTS_DATED_CHECK, check_document_dates
from xfer_assets.orchestration.failures import PartitionFailures
from xfer_assets.orchestration.outputs import EventIterator, is_backfill, yield_output_and_checks
from xfer_assets.orchestration.pipeline import Pipeline
from xfer_assets.orchestration.reporting import raise_as_dagster_failure, read_upstream
from xfer_assets.pipelines.mongo_report.config import MailRunConfig, ReportRunConfig
from xfer_assets.pipelines.mongo_report.mail import Mailer
from xfer_assets.pipelines.mongo_report.plan import plan_csv

COLUMNS_EXIST_CHECK = AssetCheck("columns_exist", "Each of `columns` exists in at least one row.")
_SKIPPED_REASON = "The partition has expired, or is before the start_date of the report."


@dataclass(frozen=True)
class ReportAssetFactory:
    """Defines the assets of `pipeline`, starting at `start_partition`. Each `dg.asset` receives `asset_options`."""

    pipeline: Pipeline
    start_partition: DailyPartition
    limits: ExecutionLimits
    asset_options: dict[str, Any]

    def define_collection_asset(
        self,
        create_read_plan: Callable[[bool, DailyPartition], ReadPlan],
        database: str,
        deps: list[Any],
        dated_source: MongoSourceConfig | None,
        is_date_partitioned: bool,
    ) -> dg.AssetsDefinition:
        """Define the `collection` asset. `create_read_plan` is called with `allow_shrink` and the partition."""

        @self.pipeline.define_asset(
            "collection",
            description=f"The rows of the aggregation, in `{database}.{self.pipeline.name}_<day>`.",
            kinds={"mongodb"},
            deps=deps,
            checks=[ALL_DOCUMENTS_DATED_CHECK] if dated_source else [],
            output_required=False,
            **self.asset_options,
        )
        def collection(context: dg.AssetExecutionContext, config: ReportRunConfig) -> EventIterator:
            partitions = self._get_buildable_partitions(context, is_date_partitioned)
            if not partitions:
                yield ROW_COUNT_CHECK.build_result(True, _SKIPPED_REASON)
                return
            stream = Stream(partitions, partial(create_read_plan, config.allow_shrink), self.limits)
            yield from yield_output_and_checks(context, stream)
            if dated_source:
                with raise_as_dagster_failure(context.asset_key, partitions[-1]):
                    yield check_document_dates(dated_source.create_reader(partitions[-1]), self.start_partition)

        return collection

    def define_csv_asset(
        self, collection_io_manager: MongoIOManager, file_format: csv.CsvFormat
    ) -> dg.AssetsDefinition:
        checks = [COLUMNS_EXIST_CHECK] if file_format.columns else []

        @self.pipeline.define_asset(
            "csv",
            description="The rows of the collection, in order, as CSV for spreadsheets.",
            kinds={"csv"},
            ins={"rows": dg.AssetIn(self.pipeline.asset_key("collection"))},
            checks=checks,
            output_required=False,
            **self.asset_options,
        )
        def csv_asset(context: dg.AssetExecutionContext, rows: Stream) -> EventIterator:
            partitions = self._get_buildable_partitions(context)
            if not partitions:
                yield from (check.build_result(True, _SKIPPED_REASON) for check in (ROW_COUNT_CHECK, *checks))
                return
            stream = Stream(
                partitions,
                lambda partition: plan_csv(
                    rows.create_read_plan(partition),
                    collection_io_manager.get_required_write_result(partition),
                    file_format,
                ),
                ExecutionLimits(self.limits.worker_count),
            )
            yield from yield_output_and_checks(context, stream, *([_check_columns] if file_format.columns else []))

        return csv_asset

    def define_mail_asset(self, mailer: Mailer) -> dg.AssetsDefinition:
        @self.pipeline.define_asset(
            "mail",
            description=f"The CSV, mailed once to {', '.join([*mailer.to, *mailer.cc])}.",
            kinds={"report"},
            deps=[self.pipeline.asset_key("csv")],
            has_io_manager=False,
            dagster_type=dg.Nothing,
            output_required=False,
            **self.asset_options,
        )
        def mail(context: dg.AssetExecutionContext, config: MailRunConfig) -> EventIterator:
            # The catch-up sensor tags an older partition as a backfill, even the latest one of a weekly report.
            is_catch_up = context.run.tags.get("dagster/sensor_name") == f"{self.pipeline.name}_catch_up"
            rules, failures = self.pipeline.get_partition_rules("mail"), PartitionFailures(context.asset_key)

            def send_report(partition: DailyPartition) -> dict[str, Any]:
                if config.send_mail or not is_backfill(context) or (is_catch_up and rules.is_due(partition)):
                    return read_upstream(self.pipeline.asset_key("csv"), mailer.send_report, partition)
                return {
                    "sent": 0,
                    "summary": f"not sent: a backfill sends no mail. To send it, {format_run_option('send_mail')}",
                }

            partitions = self._get_buildable_partitions(context)
            if not partitions:
                return
            metadata_by_partition_key = {}
            while partitions and not failures.is_aborted:
                partition = partitions.pop(0)
                if metadata := failures.run_partition(partition, partial(send_report, partition)):
                    metadata_by_partition_key[partition.key] = metadata
                    context.add_asset_metadata(metadata, partition_key=partition.key)
            try:
                failures.raise_failure(partitions)
            except Exception:  # Dagster records a range only if every partition succeeds
                for partition_key, metadata in metadata_by_partition_key.items():
                    yield dg.AssetMaterialization(context.asset_key, partition=partition_key, metadata=metadata)
                raise
            yield dg.Output(None)

        return mail

    def _get_buildable_partitions(
        self, context: dg.AssetExecutionContext, is_date_partitioned: bool = True
    ) -> list[DailyPartition]:
        """Return the run's unexpired partitions from `start_partition`. An upstream job may include earlier ones."""
        partitions = self.pipeline.get_run_partitions(context, is_date_partitioned)
        with raise_as_dagster_failure(context.asset_key, partitions[0]):
            first_partition = max(self.start_partition, self.pipeline.find_first_buildable_partition(partitions))
        included_partitions = [partition for partition in partitions if partition >= first_partition]
        for partition in partitions[: -len(included_partitions)]:
            summary = f"not materialized: the report starts on {first_partition}"
            context.add_asset_metadata({"summary": summary}, partition_key=partition.key)
        return included_partitions


def _check_columns(write_result: WriteResult) -> dg.AssetCheckResult:
    absent_columns = write_result.metadata["absent_columns"] or []
    description = " ".join(f"No row has {column}" for column in sorted(absent_columns))
    return COLUMNS_EXIST_CHECK.build_result(not absent_columns, description or "Every column was found.")
