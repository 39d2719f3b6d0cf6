"""Queries for the Dagster runs that may be writing an asset."""

import json
import time
from collections.abc import Collection
from datetime import UTC, datetime

import dagster as dg

from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.orchestration.reporting import HEARTBEAT_INTERVAL_SECONDS

INSPECTED_AT_KEY = "inspected_at"  # in the cursor of a catch-up sensor
_INACTIVITY_TIMEOUT_SECONDS = 10 * HEARTBEAT_INTERVAL_SECONDS
_ACTIVE_STATUSES = [dg.DagsterRunStatus[name] for name in ("QUEUED", "NOT_STARTED", "STARTING", "STARTED", "CANCELING")]
_MAX_BACKFILL_COUNT = 50
_FAILURE_LOOKBACK_SECONDS = 600


def find_active_runs(
    instance: dg.DagsterInstance, job_name: str, asset_keys: Collection[dg.AssetKey]
) -> list[dg.DagsterRun]:
    """Return the unfinished runs of `job_name`, and those of any job that materialize one of `asset_keys`.

    A killed run remains STARTED, so a run with no log event for ten minutes is excluded.
    """
    planned_run_ids = {record.asset_entry.last_run_id for record in instance.get_asset_records(list(asset_keys))}

    def is_run_active(record: dg.RunRecord) -> bool:
        events = instance.get_records_for_run(record.dagster_run.run_id, limit=1, ascending=False).records
        last_event_time = events[0].timestamp if events else record.update_timestamp.timestamp()
        is_queued = record.dagster_run.status == dg.DagsterRunStatus.QUEUED
        return is_queued or time.time() - last_event_time < _INACTIVITY_TIMEOUT_SECONDS

    return [
        run
        for record in instance.get_run_records(dg.RunsFilter(statuses=_ACTIVE_STATUSES))
        if (run := record.dagster_run).job_name == job_name
        or run.run_id in planned_run_ids
        or not set(asset_keys).isdisjoint(run.asset_selection or ())
        if is_run_active(record)
    ]


def has_active_run(instance: dg.DagsterInstance, job_name: str, asset_keys: Collection[dg.AssetKey] = ()) -> bool:
    """Return whether a run or a backfill may write one of `asset_keys`. A backfill can be between two runs."""
    return bool(find_active_runs(instance, job_name, asset_keys)) or any(
        backfill.status.value == "REQUESTED"
        and (backfill.job_name == job_name or not set(asset_keys).isdisjoint(backfill.asset_selection or ()))
        for backfill in instance.get_backfills(limit=_MAX_BACKFILL_COUNT)
    )


def is_inspection_due(
    context: dg.SensorEvaluationContext, job_name: str, key_prefix: str, interval_seconds: int
) -> bool:
    """Return True until an inspection succeeds in each interval, and shortly after a run of the pipeline has failed.

    Dagster skips the downstream steps of a range in which one partition failed. The next tick requests them.
    """
    # A failed tick does not update the cursor, so the next ticks inspect again and fail instead of being skipped.
    now, inspected_at = time.time(), json.loads(context.cursor or "{}").get(INSPECTED_AT_KEY, 0)
    if not context.last_tick_completion_time or now // interval_seconds != inspected_at // interval_seconds:
        return True
    updated_after = datetime.fromtimestamp(now - _FAILURE_LOOKBACK_SECONDS, UTC)
    return any(
        run.job_name == job_name or any(key.path[0] == key_prefix for key in run.asset_selection or ())
        for run in context.instance.get_runs(
            dg.RunsFilter(statuses=[dg.DagsterRunStatus.FAILURE], updated_after=updated_after)
        )
    )


def get_run_start_partition(context: dg.AssetExecutionContext, today: DailyPartition) -> DailyPartition:
    """Return the partition in which the run started, or `today` if its start time is not recorded."""
    record = context.instance.get_run_record_by_id(context.run.run_id)
    if not (record and record.start_time):
        return today
    return DailyPartition.from_datetime(datetime.fromtimestamp(record.start_time, UTC), today.timezone)
