"""Reruns, schedules and partition states of reports."""

from datetime import timedelta
from types import SimpleNamespace

import dagster as dg
import pytest

from xfer_assets import build_definitions
from xfer_assets.demo.servers.mailpit import start_mailpit
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.orchestration import catch_up
from xfer_assets.orchestration.loader import load_pipelines
from xfer_assets_tests.support.states import read_unhealthy_ranges, run_catch_up_tick

TODAY = DailyPartition.get_today()
FIRST_PARTITION, MIDDLE_PARTITION, LAST_PARTITION = PARTITIONS = (TODAY - 3).get_range(TODAY - 1)
RANGE_OPTIONS = ["--from", FIRST_PARTITION, "--to", LAST_PARTITION]
MAIL_SETTINGS = {"sender": "reports@example.com", "to": ["finance@example.com"]}
SUM_STAGE = {"$group": {"_id": "all", "n": {"$sum": "$n"}}}
WEEKLY_REPORT_SETTINGS = {"name": "week", "source": "daily/collection", "window_days": 7}


@pytest.fixture(scope="module")
def mail_server():
    with start_mailpit("--smtp-max-recipients", 50) as server:
        yield server


@pytest.fixture
def project(db, tmp_path, write_pipeline_file, run_xfer, mail_server, use_server, monkeypatch):
    """A report `daily` on three partitions with two orders each. `configure_reports` rewrites the pipeline file."""
    monkeypatch.setattr("xfer_assets.datasets.partition_state._SCHEDULE_GRACE_PERIOD", timedelta(hours=-1))
    use_server(mail_server).delete_messages()
    db.orders.insert_many({"at": partition.start, "day": partition.key, "n": 8} for partition in PARTITIONS * 2)
    source = {"database": db.name, "collection": "orders"}
    shared_settings = {
        "start_date": FIRST_PARTITION.key,
        "database": db.name,
        "destination": str(tmp_path),
        "pipeline": [SUM_STAGE],
    }

    def configure_reports(*other_reports, **overrides):
        daily_settings = {"name": "daily", "source": source | {"date_field": "at"}} | overrides
        return write_pipeline_file(
            *(("MongoReport", shared_settings | report) for report in (daily_settings, *other_reports))
        )

    def run_pipelines(*options, expected_exit_code=0):
        cli_result = run_xfer("run", pipeline_file, *options)
        assert cli_result.exit_code == expected_exit_code, cli_result.output
        return cli_result.output

    def get_csv_path(partition, report_name="daily"):
        return tmp_path / report_name / "csv" / f"dt={partition}" / f"{report_name}.csv"

    pipeline_file = configure_reports()
    return SimpleNamespace(
        pipeline_file=pipeline_file,
        source=source,
        configure_reports=configure_reports,
        run_pipelines=run_pipelines,
        get_csv_path=get_csv_path,
        read_csv_lines=lambda *arguments: get_csv_path(*arguments).read_text("utf-8-sig").splitlines(),
        read_unhealthy_ranges=lambda: read_unhealthy_ranges(run_xfer, pipeline_file),
        list_subjects=lambda: [message["Subject"] for message in mail_server.fetch_messages()],
    )


def request_scheduled_partition(project, report_name):
    definitions = build_definitions(*load_pipelines(project.pipeline_file))
    context = dg.build_schedule_context(
        scheduled_execution_time=TODAY.start + timedelta(hours=6), repository_def=definitions.get_repository_def()
    )
    return definitions.resolve_schedule_def(f"{report_name}_daily").evaluate_tick(context).run_requests[0].partition_key


def test_rerun_after_expiry_is_rejected_and_allow_shrink_preserves_header(project, db):
    project.configure_reports(mail=MAIL_SETTINGS, start_date=LAST_PARTITION.key)
    project.run_pipelines("--day", LAST_PARTITION)
    db.orders.delete_many({"day": LAST_PARTITION.key})
    assert project.read_unhealthy_ranges() == set()
    assert "now has 0 documents, and the stored partition was built from 2" in project.run_pipelines(
        "--day", LAST_PARTITION, expected_exit_code=1
    )
    assert db[f"daily_{LAST_PARTITION.date:%Y%m%d}"].find_one()["n"] == 16
    db[f"daily_{LAST_PARTITION.date:%Y%m%d}"].drop()
    assert "--allow-shrink" in project.run_pipelines("--day", LAST_PARTITION, "--missing", expected_exit_code=1)
    assert (project.read_csv_lines(LAST_PARTITION), len(project.list_subjects())) == (["_id,n", "all,16"], 1)
    project.run_pipelines("--day", LAST_PARTITION, "--allow-shrink")
    assert project.read_csv_lines(LAST_PARTITION) == ["_id,n"]


def test_empty_partitions_inherit_previous_header(project, db):
    db.orders.delete_many({"day": {"$ne": FIRST_PARTITION.key}})
    project.run_pipelines(*RANGE_OPTIONS)
    assert project.read_csv_lines(MIDDLE_PARTITION) == project.read_csv_lines(LAST_PARTITION) == ["_id,n"]


def test_changed_pipeline_is_outdated_and_changed_columns_are_stale(project):
    project.run_pipelines(*RANGE_OPTIONS)
    for overrides, expected_text in [
        ({"pipeline": [SUM_STAGE, {"$set": {"x": 1}}]}, "`pipeline` was"),
        ({"source": project.source | {"date_field": "at", "filter": {"n": 8}}}, '`filter` was {}, and is now {"n":8}'),
        ({"window_days": 2}, "`window_days` was 1, and is now 2"),
    ]:
        project.configure_reports(**overrides)
        assert project.read_unhealthy_ranges() == {
            ("daily/collection", "outdated", FIRST_PARTITION.key, LAST_PARTITION.key)
        }
        assert expected_text in project.run_pipelines("--day", LAST_PARTITION, expected_exit_code=1)
    project.configure_reports(columns=["n"])
    assert project.read_unhealthy_ranges() == {("daily/csv", "stale", FIRST_PARTITION.key, LAST_PARTITION.key)}
    project.run_pipelines(*RANGE_OPTIONS, "--missing")
    assert (project.read_csv_lines(LAST_PARTITION), project.read_unhealthy_ranges()) == (["n", "16"], set())


@pytest.mark.parametrize(
    ("source_settings", "stages"),
    [
        ({"filter": {"day": "{day}"}}, []),
        ({}, [{"$match": {"at": {"$gte": "$$day_start", "$lt": "$$day_end"}}}]),
    ],
)
def test_date_filter_without_date_field_is_date_partitioned(project, db, source_settings, stages):
    project.configure_reports(source=project.source | source_settings, pipeline=[*stages, SUM_STAGE])
    assert request_scheduled_partition(project, "daily") == LAST_PARTITION.key
    project.run_pipelines(*RANGE_OPTIONS)
    assert project.read_csv_lines(MIDDLE_PARTITION) == ["_id,n", "all,16"]
    db.orders.insert_one({"at": MIDDLE_PARTITION.start, "day": MIDDLE_PARTITION.key, "n": 1})
    assert project.read_unhealthy_ranges() == {
        (f"daily/{stage}", "stale", MIDDLE_PARTITION.key, MIDDLE_PARTITION.key) for stage in ("collection", "csv")
    }


def test_document_with_string_date_fails_check(project, db):
    db.orders.insert_one({"at": LAST_PARTITION.key, "n": 1})
    assert "all_documents_dated: 1 document" in project.run_pipelines("--day", LAST_PARTITION)


def test_scheduled_report_is_excluded_from_upstream_job_and_is_due_only_on_schedule(project):
    cron_schedule = f"0 6 * * {MIDDLE_PARTITION.date.isoweekday() % 7}"  # its latest tick is for FIRST_PARTITION
    project.configure_reports(
        WEEKLY_REPORT_SETTINGS | {"schedule": cron_schedule, "mail": MAIL_SETTINGS},
        {"name": "summary", "source": "week/collection"},
    )
    definitions = build_definitions(*load_pipelines(project.pipeline_file))
    for report_name, expected_names in (("daily", {"daily"}), ("week", {"week", "summary"})):
        asset_keys = definitions.resolve_job_def(f"{report_name}_job").asset_layer.executable_asset_keys
        assert {asset_key.path[0] for asset_key in asset_keys} == expected_names
    assert definitions.resolve_schedule_def("week_daily").cron_schedule == cron_schedule
    assert request_scheduled_partition(project, "week") == LAST_PARTITION.key
    (spec,) = definitions.resolve_assets_def(dg.AssetKey(["summary", "csv"])).specs
    assert spec.freshness_policy.warn_window.to_timedelta() == timedelta(days=7, hours=2)
    project.run_pipelines(*RANGE_OPTIONS, "--select", "daily")
    assert {unhealthy_range[1:] for unhealthy_range in project.read_unhealthy_ranges()} == {
        ("missing", FIRST_PARTITION.key, FIRST_PARTITION.key)
    }
    run_catch_up_tick(project.pipeline_file, "week")
    assert project.list_subjects() == [f"week for {FIRST_PARTITION}"]


@pytest.mark.parametrize("use_sensor", [False, True])
def test_rebuilt_upstream_partition_makes_window_stale(project, db, use_sensor):
    project.configure_reports(WEEKLY_REPORT_SETTINGS)
    project.run_pipelines(*RANGE_OPTIONS)
    assert (project.read_csv_lines(LAST_PARTITION, "week")[1], project.read_unhealthy_ranges()) == ("all,48", set())
    db.orders.insert_one({"at": MIDDLE_PARTITION.start, "n": 1000})
    project.run_pipelines("--day", MIDDLE_PARTITION, "--select", "daily")
    assert project.read_unhealthy_ranges() == {
        (f"week/{stage}", "stale", MIDDLE_PARTITION.key, LAST_PARTITION.key) for stage in ("collection", "csv")
    }
    if use_sensor:
        run_catch_up_tick(project.pipeline_file, "week")
    else:
        project.run_pipelines(*RANGE_OPTIONS, "--missing")
    assert (project.read_csv_lines(LAST_PARTITION, "week")[1], project.read_unhealthy_ranges()) == ("all,1048", set())


def test_catch_up_retries_of_rejected_stale_report_are_bounded(project, db, monkeypatch):
    monkeypatch.setattr(catch_up, "RETRY_DELAYS_SECONDS", [-1])
    project.configure_reports(
        WEEKLY_REPORT_SETTINGS | {"start_date": LAST_PARTITION.key}, start_date=LAST_PARTITION.key
    )
    project.run_pipelines("--day", LAST_PARTITION)
    db.orders.delete_many({"day": LAST_PARTITION.key})
    project.run_pipelines("--day", LAST_PARTITION, "--select", "daily", "--allow-shrink")
    cursor, request_counts = None, []
    for _ in range(3):
        tick = run_catch_up_tick(project.pipeline_file, "week", cursor)
        cursor = tick.cursor
        request_counts.append(len(tick.run_requests))
    assert (request_counts, project.read_csv_lines(LAST_PARTITION, "week")[1]) == ([1, 1, 0], "all,16")


def test_mail_is_due_only_for_latest_partition(project):
    project.configure_reports(mail=MAIL_SETTINGS)
    project.run_pipelines(*RANGE_OPTIONS)
    assert project.read_unhealthy_ranges() == {("daily/mail", "missing", LAST_PARTITION.key, LAST_PARTITION.key)}
    run_catch_up_tick(project.pipeline_file, "daily")
    assert (project.list_subjects(), project.read_unhealthy_ranges()) == ([f"daily for {LAST_PARTITION}"], set())


def test_failed_partition_does_not_block_mail_of_other_partitions(project, db):
    project.configure_reports(mail=MAIL_SETTINGS, pipeline=[{"$set": {"n": {"$divide": [8, "$n"]}}}, SUM_STAGE])
    db.orders.update_one({"day": FIRST_PARTITION.key}, {"$set": {"n": 0}})
    assert "divide" in project.run_pipelines(*RANGE_OPTIONS, "--send-mail", expected_exit_code=1)
    assert project.list_subjects() == [f"daily for {partition}" for partition in (MIDDLE_PARTITION, LAST_PARTITION)]


def test_failed_mail_does_not_block_mail_of_other_partitions(project):
    project.configure_reports(mail=MAIL_SETTINGS)
    project.run_pipelines(*RANGE_OPTIONS)
    project.get_csv_path(MIDDLE_PARTITION).with_name("_mail.json").write_text("invalid")
    output = project.run_pipelines(*RANGE_OPTIONS, "--send-mail", "--select", "daily/mail", expected_exit_code=1)
    assert "_mail.json is corrupt" in output and "2 days" in output
    assert project.list_subjects() == [f"daily for {partition}" for partition in (FIRST_PARTITION, LAST_PARTITION)]


def test_corrupt_delivery_log_does_not_block_catch_up_of_other_partitions(project):
    project.configure_reports(mail=MAIL_SETTINGS)
    project.run_pipelines(*RANGE_OPTIONS)
    project.get_csv_path(FIRST_PARTITION).with_name("_mail.json").write_text("invalid")
    run_catch_up_tick(project.pipeline_file, "daily")
    assert project.list_subjects() == [f"daily for {LAST_PARTITION}"]
    assert project.read_unhealthy_ranges() == {("daily/mail", "corrupt", FIRST_PARTITION.key, FIRST_PARTITION.key)}


def test_past_csv_of_undated_report_is_rebuilt_from_its_collection(project, monkeypatch):
    project.configure_reports(source=project.source)
    with monkeypatch.context() as patch:
        patch.setattr(DailyPartition, "get_today", lambda timezone="UTC": LAST_PARTITION)
        project.run_pipelines("--day", LAST_PARTITION)
    project.run_pipelines("--day", TODAY)
    project.get_csv_path(LAST_PARTITION).write_bytes(b"")
    run_catch_up_tick(project.pipeline_file, "daily")
    assert (project.read_csv_lines(LAST_PARTITION), project.read_unhealthy_ranges()) == (["_id,n", "all,48"], set())


def test_51_recipients_are_split_into_two_envelopes(project):
    project.configure_reports(mail=MAIL_SETTINGS | {"cc": [f"user{index}@example.com" for index in range(50)]})
    assert "sent to 51 recipients" in project.run_pipelines("--day", LAST_PARTITION)
    assert "already sent" in project.run_pipelines("--day", LAST_PARTITION)
    assert len(project.list_subjects()) == 2
