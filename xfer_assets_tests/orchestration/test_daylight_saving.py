"""Schedules, `is_due` and freshness policies, evaluated at Dagster's tick times across daylight-saving transitions."""

from datetime import UTC, date, datetime, timedelta
from itertools import pairwise

import dagster as dg
import pytest

from xfer_assets import (
    MongoDatabaseExport,
    MongoExport,
    MongoLoad,
    MongoReport,
    SearchReconcile,
    SimpleDbLoad,
    build_definitions,
)
from xfer_assets.datasets import partition_state
from xfer_assets.datasets.partition_state import PartitionRules
from xfer_assets.engine import partitions
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.orchestration.outputs import build_freshness_policy

# The time zone, the Sunday of the transition, and a cron time in the skipped or repeated hour.
DST_TRANSITIONS = [
    ("Europe/Berlin", "2026-03-29", "30 2"),
    ("Europe/Berlin", "2026-10-25", "30 2"),
    ("America/Santiago", "2026-09-06", "30 0"),
    ("America/Santiago", "2026-04-05", "30 23"),
    ("America/Havana", "2026-11-01", "30 0"),
]
RUN_DURATION = timedelta(minutes=45)
DATED_SOURCE = {"database": "shop", "collection": "orders", "date_field": "at"}
UNDATED_SOURCE = {"database": "shop", "collection": "customers"}


def list_partitions(timezone, transition_date, radius_days=2):
    transition_partition = DailyPartition(date.fromisoformat(transition_date), timezone)
    partitions = (transition_partition - radius_days).get_range(transition_partition + radius_days)
    assert sum(partition.end - partition.start != timedelta(days=1) for partition in partitions) == 1
    return partitions


def list_tick_times(cron_schedule, partitions):
    """Return the tick times of `cron_schedule` in `partitions`. Dagster's scheduler uses the same cron iterator."""
    windows = dg.TimeWindowPartitionsDefinition(
        start=partitions[0].key, fmt="%Y-%m-%d", cron_schedule=cron_schedule, timezone=partitions[0].timezone
    )
    start_times = [windows.get_first_partition_window().start]
    last_timestamp = partitions[-1].end.timestamp()
    while (end_time := windows.get_next_partition_window(start_times[-1]).end).timestamp() < last_timestamp:
        start_times.append(end_time)
    return [start_time.astimezone(UTC) for start_time in start_times]


@pytest.fixture
def set_time(monkeypatch):
    """Return a function that sets the current time of the partition state modules."""

    class FixedDatetime(datetime):
        @classmethod
        def now(cls, tz=None):
            return cls.current_time.astimezone(tz)

    for module in (partitions, partition_state):
        monkeypatch.setattr(module, "datetime", FixedDatetime)
    return lambda current_time: setattr(FixedDatetime, "current_time", current_time)


def create_pipelines(**settings):
    """Return a pipeline of each scheduled type. Those named `dated_*` request yesterday."""
    settings["start_date"], destination_settings = "2026-03-01", {"destination": "s3://lake/out"}
    collections = {"orders": {"date_field": "at"}, "customers": {}}
    return [
        MongoExport(name="dated_export", source=DATED_SOURCE, **destination_settings, **settings),
        MongoExport(name="export", source=UNDATED_SOURCE, **destination_settings, **settings),
        MongoDatabaseExport(
            name="database", source={"database": "shop"}, collections=collections, **destination_settings, **settings
        ),
        MongoReport(name="dated_report", source=DATED_SOURCE, **destination_settings, **settings),
        MongoLoad(name="dated_load", source=DATED_SOURCE, destination=UNDATED_SOURCE, **settings),
        SimpleDbLoad(name="items", source=UNDATED_SOURCE, domain="items", item_name="_id", **settings),
        SearchReconcile(name="reconcile", table="products", index="products", **destination_settings, **settings),
    ]


@pytest.mark.parametrize(("timezone", "transition_date", "cron_time"), DST_TRANSITIONS)
def test_every_schedule_requests_each_partition_once(timezone, transition_date, cron_time):
    partitions = list_partitions(timezone, transition_date)
    pipelines = create_pipelines(timezone=timezone, schedule=f"{cron_time} * * *")
    repository = build_definitions(*pipelines).get_repository_def()
    today_keys = [partition.key for partition in partitions]
    yesterday_keys = [(partition - 1).key for partition in partitions]
    assert len(repository.schedule_defs) == len(pipelines)
    for schedule in repository.schedule_defs:
        assert schedule.execution_timezone == timezone
        requested_keys = [
            request.partition_key
            for tick_time in list_tick_times(schedule.cron_schedule, partitions)
            for request in schedule.evaluate_tick(
                dg.build_schedule_context(scheduled_execution_time=tick_time, repository_def=repository)
            ).run_requests
        ]
        expected = {"dated": yesterday_keys, "database": sorted(yesterday_keys + today_keys)}.get(
            schedule.name.split("_")[0], today_keys
        )
        assert sorted(requested_keys) == expected, schedule.name


@pytest.mark.parametrize("is_due_only_on_schedule", [False, True])
@pytest.mark.parametrize(("timezone", "transition_date", "cron_time"), DST_TRANSITIONS)
def test_partition_is_due_only_after_its_scheduled_run_starts(
    timezone, transition_date, cron_time, is_due_only_on_schedule, set_time
):
    partitions = list_partitions(timezone, transition_date)
    for cron_schedule in (f"{cron_time} * * *", "0 0 * * *", "0 6 * * *"):
        rules = PartitionRules(schedule=cron_schedule, is_due_only_on_schedule=is_due_only_on_schedule)
        for partition, tick_time in zip(partitions, list_tick_times(cron_schedule, partitions), strict=True):
            for delay_minutes, expected in ((-1, False), (9, False), (71, True)):
                set_time(tick_time + timedelta(minutes=delay_minutes))
                assert rules.is_due(partition - 1) == expected, (cron_schedule, partition, delay_minutes)


@pytest.mark.parametrize(("timezone", "transition_date", "cron_time"), DST_TRANSITIONS[:3])
def test_snapshot_and_weekly_report_are_due_only_for_the_scheduled_partition(
    timezone, transition_date, cron_time, set_time
):
    partitions = list_partitions(timezone, transition_date)
    sunday, cron_schedule = partitions[2], f"{cron_time} * * 0"
    [tick_time] = list_tick_times(cron_schedule, partitions)
    snapshot_rules = PartitionRules(is_date_partitioned=False, schedule=f"{cron_time} * * *")
    weekly_rules = PartitionRules(schedule=cron_schedule, is_due_only_on_schedule=True)
    for current_time, is_due in ((tick_time, False), (sunday.end - timedelta(seconds=1), True)):
        set_time(current_time)
        assert list(filter(snapshot_rules.is_due, partitions)) == [sunday] * is_due
        assert list(filter(weekly_rules.is_due, partitions)) == [sunday - 1] * is_due


@pytest.mark.parametrize(("timezone", "transition_date", "cron_time"), DST_TRANSITIONS)
def test_freshness_warns_only_after_a_missed_run(timezone, transition_date, cron_time):
    """Dagster compares the age of the latest materialization with `warn_window` and `fail_window`."""
    for weekday, radius_days in (("*", 2), ("0", 15), ("6", 15)):
        cron_schedule = f"{cron_time} * * {weekday}"
        policy = build_freshness_policy(cron_schedule)
        tick_times = list_tick_times(cron_schedule, list_partitions(timezone, transition_date, radius_days))
        warn_window, fail_window = policy.warn_window.to_timedelta(), policy.fail_window.to_timedelta()
        assert (
            max(next_tick_time + RUN_DURATION - tick_time for tick_time, next_tick_time in pairwise(tick_times))
            < warn_window
        )
        for tick_time, second_next_tick_time in zip(tick_times, tick_times[2:], strict=False):  # one run is missed
            assert warn_window < second_next_tick_time + RUN_DURATION - tick_time < fail_window
