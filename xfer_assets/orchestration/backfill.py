"""Materialization of pipelines over a partition range, without a daemon."""

from collections.abc import Callable, Mapping, Sequence
from datetime import date
from functools import cache
from typing import Any, Literal

import dagster as dg

from xfer_assets.datasets.partition_state import PartitionState
from xfer_assets.datasets.retention import create_expired_error
from xfer_assets.engine.partitions import DailyPartition, format_date_ranges
from xfer_assets.errors import NotFoundError, XferError
from xfer_assets.orchestration.asset_selection import select_assets, sort_assets_topologically
from xfer_assets.orchestration.component import translate_definition_errors
from xfer_assets.orchestration.definitions import build_definitions
from xfer_assets.orchestration.inspection import PartitionInspector
from xfer_assets.orchestration.instance import open_instance
from xfer_assets.orchestration.outputs import BACKFILL_TAG, NO_UI_TAG, RANGE_END_TAG, RANGE_START_TAG
from xfer_assets.orchestration.pipeline import Pipeline, describe_all_assets
from xfer_assets.orchestration.retention import RETENTION_STAGE
from xfer_assets.orchestration.run_results import AssetRunResult, format_failure_message, record_run_events

# "today" and "yesterday" are resolved in each pipeline's time zone.
# None selects the partition that the pipeline's schedule would request now.
type DaySelector = date | Literal["today", "yesterday"] | None

_CRITICAL_LOG_LEVEL_CONFIG = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}


class BackfillRunner:
    """Executes each range of consecutive partitions with the same pending assets as one Dagster run.

    A failed partition blocks only its own downstream partitions, except in loads, which are ordered.
    """

    def __init__(self, pipelines: Sequence[Pipeline], selectors: Sequence[str] = ()) -> None:
        # The backfill runs on one host, so shards need not be distributed as steps.
        pipelines = [pipeline.model_copy(update={"distributed": False}) for pipeline in pipelines]
        self._pipelines_by_name = {pipeline.name: pipeline for pipeline in pipelines}
        self._pipelines_by_prefix = {
            owner.key_prefix: owner for pipeline in pipelines for owner in (pipeline, *pipeline.get_members())
        }
        with translate_definition_errors():
            # No asset stores data in the default IO manager. Dagster's filesystem manager takes 0.1 s to import.
            default_resources = dg.Definitions(resources={"io_manager": dg.mem_io_manager})
            self._definitions = dg.Definitions.merge(build_definitions(*pipelines), default_resources)
            self._asset_graph = self._definitions.resolve_asset_graph()
            asset_keys = sort_assets_topologically(self._asset_graph, self._pipelines_by_prefix)
        asset_keys = select_assets([key for key in asset_keys if self._asset_graph.get(key).is_executable], selectors)
        self.asset_keys = [key for key in asset_keys if key.path[-1] != RETENTION_STAGE]
        self._results_by_asset = {key: AssetRunResult(key.to_user_string()) for key in asset_keys}
        self._pending_dates: dict[dg.AssetKey, set[date]] = {}

    def _get_pipeline(self, key: dg.AssetKey) -> Pipeline:
        """Return the pipeline, or the member of one, that defines `key`."""
        return self._pipelines_by_prefix[tuple(key.path[:-1])]

    def _has_dated_source(self, key: dg.AssetKey) -> bool:
        pipeline = self._get_pipeline(key)
        if pipeline.source_asset:
            return self._has_dated_source(dg.AssetKey.from_user_string(pipeline.source_asset))
        return pipeline.has_dated_source

    def run(
        self, first_day: DaySelector, last_day: DaySelector, options: Mapping[str, Any], only_missing: bool = False
    ) -> list[AssetRunResult]:
        """Materialize the partitions from `first_day` to `last_day`, inclusive.

        Each entry of `options` is passed to the assets whose config has a field of that name.
        """
        partitions_by_asset = {key: self.get_partitions(key, first_day, last_day) for key in self.asset_keys}
        partition_count = max(map(len, partitions_by_asset.values()), default=0)
        if first_day and partitions_by_asset and not partition_count:
            raise _create_start_date_error(first_day, self._get_pipeline(self.asset_keys[0]))

        @cache
        def get_inspector() -> PartitionInspector:
            return PartitionInspector(
                describe_all_assets(self._pipelines_by_name, self._pipelines_by_name), partition_count
            )

        if not only_missing:  # with `only_missing`, the partition states exclude expired partitions
            self._skip_expired_partitions(partitions_by_asset, is_single_day=first_day == last_day)
        # A single past day of an undated source is an error, unless its pipeline has dated members to run.
        dated_pipeline_names = {self._get_pipeline(key).name for key in self.asset_keys if self._has_dated_source(key)}
        for key, partitions in partitions_by_asset.items():
            may_skip_past_partitions = first_day != last_day or self._get_pipeline(key).name in dated_pipeline_names
            if may_skip_past_partitions and not self._has_dated_source(key):
                partitions = self._skip_past_partitions(get_inspector, key, partitions, only_missing)
            self._pending_dates[key] = (
                self._find_dates_to_build(get_inspector(), key, partitions)
                if only_missing
                else {partition.date for partition in partitions}
            )
        self._validate_connections()
        run_tags = {BACKFILL_TAG: "true"} if first_day != last_day else {}
        with open_instance() as instance:
            while next_run := self._plan_next_run():
                self._execute_run(instance, *next_run, options, run_tags)
            self._delete_expired_partitions(instance)
        return list(self._results_by_asset.values())

    def get_partitions(self, key: dg.AssetKey, first_day: DaySelector, last_day: DaySelector) -> list[DailyPartition]:
        """Return the partitions of `key` from `first_day` to `last_day`, omitting those before its `start_date`.

        The `start_date` of a downstream pipeline may be later than the first partition of its partitions definition.
        """
        pipeline, partitions_def = self._get_pipeline(key), self._asset_graph.get(key).partitions_def
        assert isinstance(partitions_def, dg.TimeWindowPartitionsDefinition)
        timezone, start_date = partitions_def.timezone, max(pipeline.start_date, partitions_def.start.date())
        today = DailyPartition.get_today(timezone)
        offset_days_by_selector = {"today": 0, "yesterday": 1, None: int(self._has_dated_source(key))}
        first_date, last_date = (
            selector if isinstance(selector, date) else (today - offset_days_by_selector[selector]).date
            for selector in (first_day, last_day)
        )
        if first_day and first_date < partitions_def.start.date():
            raise _create_start_date_error(first_date, pipeline, start_date)
        if last_date > today.date:
            raise XferError(
                f"{last_date} is in the future: in {timezone}, the time zone of {pipeline.name}, today is {today}"
            )
        if last_date < first_date:
            raise XferError(f"The end date {last_date} is before the start date {first_date}", "Check --from and --to.")
        return DailyPartition(max(first_date, start_date), timezone).get_range(DailyPartition(last_date, timezone))

    def _skip_expired_partitions(
        self, partitions_by_asset: dict[dg.AssetKey, list[DailyPartition]], is_single_day: bool
    ) -> None:
        """Remove the expired partitions from `partitions_by_asset`. If `is_single_day`, raise if all expired."""
        first_buildable_partition_by_prefix: dict[tuple[str, ...], DailyPartition] = {}
        expired_error = None
        for key, partitions in partitions_by_asset.items():
            if not partitions:
                continue
            pipeline = self._get_pipeline(key)
            if pipeline.key_prefix not in first_buildable_partition_by_prefix:
                first_buildable_partition_by_prefix[pipeline.key_prefix] = pipeline.find_first_buildable_partition(
                    partitions, will_build_upstream=True
                )
            if (first_buildable_partition := first_buildable_partition_by_prefix[pipeline.key_prefix]) > partitions[0]:
                partitions_by_asset[key] = first_buildable_partition.get_range(partitions[-1])
                self._results_by_asset[key].expired_partition_count = len(partitions) - len(partitions_by_asset[key])
                expired_error = expired_error or create_expired_error(partitions[0], first_buildable_partition)
        if expired_error and is_single_day and not any(partitions_by_asset.values()):
            raise expired_error

    def _delete_expired_partitions(self, instance: dg.DagsterInstance) -> None:
        """Run the retention asset of each pipeline, or member of one, that has no failed or blocked asset."""
        results_by_asset = self._results_by_asset
        failed_prefixes = {
            tuple(key.path[:-1])
            for key, asset_result in results_by_asset.items()
            if asset_result.errors or asset_result.is_blocked
        }
        for pipeline in self._pipelines_by_name.values():
            retention_keys = [key for key in pipeline.get_retention_keys() if key in results_by_asset]
            for key in retention_keys:
                results_by_asset[key].is_blocked = tuple(key.path[:-1]) in failed_prefixes
            if retention_keys := [key for key in retention_keys if not results_by_asset[key].is_blocked]:
                self._execute_run(instance, retention_keys, [], {}, {})

    def _skip_past_partitions(
        self,
        get_inspector: Callable[[], PartitionInspector],
        key: dg.AssetKey,
        partitions: list[DailyPartition],
        only_missing: bool,
    ) -> list[DailyPartition]:
        """Return the buildable `partitions` of an undated source: today's, and those with a stored upstream."""
        parent_keys = self._asset_graph.get(key).parent_keys
        may_derive_from_upstream = parent_keys and (only_missing or parent_keys.isdisjoint(self._results_by_asset))

        def has_stored_upstream(partition: DailyPartition) -> bool:
            inspector = get_inspector()
            dependencies = inspector.get_upstream_partitions(key, partition) if key in inspector.assets else []
            return bool(dependencies) and all(
                inspector.get_status(*dependency).write_result for dependency in dependencies
            )

        selected_partitions = [
            partition
            for partition in partitions
            if not partition.is_closed or (may_derive_from_upstream and has_stored_upstream(partition))
        ]
        self._results_by_asset[key].skipped_partition_count = len(partitions) - len(selected_partitions)
        return selected_partitions

    def _validate_connections(self) -> None:
        """Report a pipeline's connection failure once, and block its pending assets."""
        for pipeline_name, pipeline in self._pipelines_by_name.items():
            pending_keys = [
                key
                for key, dates in self._pending_dates.items()
                if dates and self._get_pipeline(key).name == pipeline_name
            ]
            try:
                pipeline.validate_connection(pending_keys)
            except XferError as error:
                self._results_by_asset[pending_keys[0]].errors.append(f"{pipeline_name}: {error}")
                for key in pending_keys:
                    self._block_downstream_assets(key, self._pending_dates[key])
                    self._pending_dates[key], self._results_by_asset[key].is_blocked = set(), True

    def _find_dates_to_build(
        self, inspector: PartitionInspector, key: dg.AssetKey, partitions: list[DailyPartition]
    ) -> set[date]:
        """Return the dates of `partitions` that require a build. Warn about those that require manual review."""
        parent_keys = self._asset_graph.get(key).parent_keys
        dates = {
            partition.date
            for partition in partitions
            if any(partition.date in self._pending_dates.get(parent_key, ()) for parent_key in parent_keys)
        }
        if key not in inspector.assets:  # the asset stores no partitions
            return dates
        partitions_by_warning: dict[str, list[DailyPartition]] = {}
        try:
            statuses = list(inspector.iter_statuses(key, partitions))
        except NotFoundError as error:  # a dropped collection must not block the other collections
            asset_result = self._results_by_asset[key]
            asset_result.is_blocked = True
            if not any(
                parent_result.is_blocked
                for parent_key in parent_keys
                if (parent_result := self._results_by_asset.get(parent_key))
            ):
                asset_result.errors.append(f"{asset_result.asset_name}: {error}")
            return set()
        for partition, status in zip(partitions, statuses, strict=True):
            if status.requires_build:
                dates.add(partition.date)
            elif status.state in (PartitionState.OUTDATED, PartitionState.CORRUPT):
                partitions_by_warning.setdefault(f"{status.state}, and not replaced: {status.reason}", []).append(
                    partition
                )
        self._results_by_asset[key].warnings += [
            f"{format_date_ranges(warned_partitions)}: {warning}"
            for warning, warned_partitions in partitions_by_warning.items()
        ]
        return dates

    def _plan_next_run(self) -> tuple[list[dg.AssetKey], list[date]] | None:
        """Return the asset keys and earliest consecutive pending dates of the first pending pipeline, or None."""
        pending_keys = [key for key in self.asset_keys if self._pending_dates[key]]
        if not pending_keys:
            return None
        job_name, ready_keys, deferred_keys = self._get_pipeline(pending_keys[0]).job_name, [], set[dg.AssetKey]()
        for key in pending_keys:
            is_ready = deferred_keys.isdisjoint(self._asset_graph.get(key).parent_keys)
            if is_ready and self._get_pipeline(key).job_name == job_name:
                ready_keys.append(key)
            else:
                deferred_keys.add(key)
        dates = sorted(set().union(*(self._pending_dates[key] for key in ready_keys)))

        def get_pending_keys(partition_date: date) -> list[dg.AssetKey]:
            return [key for key in ready_keys if partition_date in self._pending_dates[key]]

        date_range = dates[:1]
        for partition_date in dates[1:]:
            if (partition_date - date_range[-1]).days > 1 or get_pending_keys(partition_date) != get_pending_keys(
                date_range[0]
            ):
                break
            date_range.append(partition_date)
        return get_pending_keys(date_range[0]), date_range

    def _execute_run(
        self,
        instance: dg.DagsterInstance,
        asset_keys: list[dg.AssetKey],
        dates: list[date],
        options: Mapping[str, Any],
        tags: dict[str, str],
    ) -> None:
        job = self._definitions.resolve_job_def(self._get_pipeline(asset_keys[0]).job_name)
        keys_by_step = {self._asset_graph.get(key).assets_def.op.name: key for key in asset_keys}
        config_by_step = {
            step_name: {"config": self._build_op_config(key, options)} for step_name, key in keys_by_step.items()
        }
        range_tags = {RANGE_START_TAG: str(dates[0]), RANGE_END_TAG: str(dates[-1])} if len(dates) > 1 else {}
        run_result = job.execute_in_process(
            run_config={
                **_CRITICAL_LOG_LEVEL_CONFIG,
                "ops": {step_name: op_config for step_name, op_config in config_by_step.items() if op_config["config"]},
            },
            instance=instance,
            asset_selection=asset_keys,
            partition_key=str(dates[0]) if len(dates) == 1 else None,
            tags=tags | range_tags | ({NO_UI_TAG: "true"} if instance.is_ephemeral else {}),
            raise_on_error=False,
        )
        record_run_events(instance, run_result, keys_by_step, self._results_by_asset)
        failed_keys = [
            keys_by_step[step_name] for step_name in run_result.get_failed_step_keys() if step_name in keys_by_step
        ]
        if not run_result.success:
            failure_events = [event for event in run_result.all_events if event.is_run_failure]
            failure_data: Any = failure_events[0].event_specific_data if failure_events else None
            if not failure_data or (failure_data.error and "Interrupt" in failure_data.error.cls_name):
                raise KeyboardInterrupt
            if not failed_keys:
                raise XferError(format_failure_message(failure_data))
        if not dates:  # the assets are not partitioned
            return
        check_failed_keys = {
            evaluation.asset_key
            for evaluation in run_result.get_asset_check_evaluations()
            if not evaluation.passed and evaluation.severity == dg.AssetCheckSeverity.ERROR
        }
        for key in asset_keys:
            materialized_dates = {
                partition_date
                for partition_date in dates
                if str(partition_date) in self._results_by_asset[key].metadata_by_partition
            }
            self._pending_dates[key] -= materialized_dates if failed_keys else set(dates)
        for key in failed_keys:
            # After an abort, or a failure without abort metadata, the remaining partitions are not attempted.
            remaining_dates = self._pending_dates[key] if self._results_by_asset[key].is_aborted else set()
            failed_dates = set(dates) if key in check_failed_keys else self._pending_dates[key] & set(dates)
            self._block_downstream_assets(key, failed_dates | remaining_dates)
            self._pending_dates[key] -= set(dates) | remaining_dates

    def _build_op_config(self, key: dg.AssetKey, options: Mapping[str, Any]) -> dict[str, Any]:
        config_type = self._asset_graph.get(key).assets_def.op.config_schema.config_type
        return {
            option_name: option_value
            for option_name, option_value in options.items()
            if option_name in getattr(config_type, "fields", ())
        }

    def _block_downstream_assets(self, key: dg.AssetKey, dates: set[date]) -> None:
        for child_key in self._asset_graph.get(key).child_keys:
            if self._pending_dates.get(child_key, set()) & dates:
                self._pending_dates[child_key] -= dates
                self._results_by_asset[child_key].is_blocked = True
            self._block_downstream_assets(child_key, dates)


def _create_start_date_error(selector: DaySelector, pipeline: Pipeline, start_date: date | None = None) -> XferError:
    return XferError(
        f"{selector} is before the start_date of {'/'.join(pipeline.key_prefix)}, {start_date or pipeline.start_date}",
        "Choose a later partition, or set an earlier start_date.",
    )
