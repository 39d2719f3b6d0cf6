"""Operator workflows in the demo UI. The tests share one demo, and each uses its own partitions."""

import os
import re
import subprocess
import sys
import time
from contextlib import ExitStack
from datetime import timedelta

import dagster as dg
import psutil
import pytest
from playwright.sync_api import expect

from xfer_assets.demo.environment import Demo
from xfer_assets.demo.servers.mongod import start_mongod
from xfer_assets.demo.servers.process import find_free_port
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.orchestration.backfill import BackfillRunner
from xfer_assets.orchestration.outputs import RANGE_END_TAG, RANGE_START_TAG
from xfer_assets.stores.mongo.connection import Namespace
from xfer_assets_tests.ui import code_location
from xfer_assets_tests.ui.browsing import DagsterUi, assert_visible, take_screenshot, wait_until

TODAY = DailyPartition.get_today()


@pytest.fixture(scope="module")
def demo():
    with Demo() as demo, dg.DagsterInstance.get() as demo.instance, ExitStack() as demo.unstable_server_stack:
        for scenario in demo.scenarios:
            assert not any(run_result.errors for run_result in demo.run_scenario(scenario))
        unstable_server = demo.unstable_server_stack.enter_context(start_mongod())
        os.environ[code_location.UNSTABLE_URI_ENV] = unstable_server.env["MONGO_URI"]
        insert_documents("unstable", [1], code_location.UNSTABLE_URI_ENV)
        run_export(code_location.build_unstable_export(), TODAY - 1, TODAY - 1)
        demo.url = demo.start_ui(find_free_port(), code_location.__name__)
        sensor_names = [
            "tracking_backups",
            "members_new_files",
            "orders_late_data",
            "shop_catch_up",
            "revenue_catch_up",
        ]
        wait_until(
            lambda: all(f"Sensor {sensor_name} skipped" in read_logs(demo) for sensor_name in sensor_names),
            timeout_seconds=300,
        )
        wait_until(lambda: all(run.is_finished for run in demo.instance.get_runs()), timeout_seconds=300)
        yield demo


def insert_documents(collection_name, day_offsets, uri_env="MONGO_URI", **fields):
    documents = [{"at": (TODAY - day_offset).start, **fields} for day_offset in day_offsets]
    Namespace(uri_env, "shop", collection_name).get_collection().insert_many(documents)


def run_export(export, first_partition, last_partition):
    run_results = BackfillRunner([export]).run(first_partition.date, last_partition.date, {})
    assert not any(run_result.errors for run_result in run_results)


def assert_run_fails(ui, get_new_runs, message_pattern, run_count=1):
    run = wait_for_finished_runs(get_new_runs, run_count)[-1]
    assert run.status == dg.DagsterRunStatus.FAILURE
    ui.open_page(f"/runs/{run.run_id}")
    assert_visible(ui.page, re.compile(message_pattern))


@pytest.fixture
def ui(demo, page):
    return DagsterUi(page, demo.url)


@pytest.fixture
def get_new_runs(demo):
    """Return a function that lists the runs created since the test started, oldest first."""
    existing_run_ids = set(demo.instance.get_run_ids())
    return lambda: [run for run in demo.instance.get_runs()[::-1] if run.run_id not in existing_run_ids]


def wait_for_finished_runs(get_new_runs, run_count=1):
    wait_until(lambda: sum(run.is_finished for run in get_new_runs()) >= run_count)
    return get_new_runs()


def get_order_count_text(partition):
    orders_collection = Namespace("MONGO_URI", "shop", "orders").get_collection()
    return str(orders_collection.count_documents({"created_at": {"$gte": partition.start, "$lt": partition.end}}))


def fetch_mail_subjects(demo, page):
    inbox = page.request.get(f"{demo.env['MAILPIT_URL']}/api/v1/messages").json()
    return [message["Subject"] for message in inbox["messages"]]


def read_logs(demo):
    return "".join(path.read_text() for path in demo.dagster_home.glob("*.log"))


def wait_for_skipped_tick(demo, sensor_name):
    skip_message = f"Sensor {sensor_name} skipped"
    initial_skip_count = read_logs(demo).count(skip_message)
    wait_until(lambda: read_logs(demo).count(skip_message) > initial_skip_count)


def list_worker_processes():
    """Return the workers of runs launched from the UI, excluding this process's own workers."""
    return [
        process
        for child_process in psutil.Process().children()
        for process in child_process.children(recursive=True)
        if "xfer_assets.engine.worker" in process.as_dict(["cmdline"], [])["cmdline"]
    ]


def test_sensors_after_demo_request_only_missing_partitions(demo, ui, page):
    runs = [run for run in demo.instance.get_runs() if run.remote_job_origin]
    assert all(run.is_success for run in runs)
    assert {run.job_name for run in runs} == {"orders_job", "shop_job", "revenue_job"}
    assert all(run.tags[RANGE_END_TAG] < (TODAY - 3).key for run in runs if RANGE_END_TAG in run.tags)
    assert fetch_mail_subjects(demo, page) == [f"revenue for {TODAY - 1}"]
    assert re.findall(".*(?:WARNING|ERROR|PreviewWarning|BetaWarning).*", read_logs(demo)) == []
    ui.open_page("/automation")
    assert_visible(page, "tracking_backups")


def test_materialized_partition_shows_metadata_and_checks(ui, page, get_new_runs):
    partition = TODAY - 4
    ui.materialize_group("orders", partition)
    (run,) = wait_for_finished_runs(get_new_runs)
    assert run.is_success
    ui.assert_partition_metadata("orders/ndjson", partition, rows=get_order_count_text(partition))
    take_screenshot(page, "day")
    ui.open_page("/assets/orders/raw?view=checks")
    page.get_by_text("counts_agree").first.click()
    assert_visible(page, f"{int(get_order_count_text(partition)):,} read")
    take_screenshot(page, "checks")
    ui.open_page("/assets/orders/raw")
    assert_visible(page, "Passing")  # the freshness status
    assert_visible(page, "bson")  # the asset kind tag
    assert_visible(page, "objectid")  # the column schema
    for asset_path, preview_pattern in (("tracking/entities", "Customer 1"), ("revenue/collection", "purchases")):
        ui.assert_partition_metadata(asset_path, TODAY - 2, preview=re.compile(preview_pattern))


def test_backfill_batches_partitions_and_reports_row_count_per_partition(ui, page, get_new_runs):
    first_partition, last_partition = TODAY - 32, TODAY - 1
    ui.materialize_group("orders", first_partition, last_partition)
    runs = wait_for_finished_runs(get_new_runs, 2)
    assert all(run.is_success for run in runs)
    partition_ranges = sorted((run.tags[RANGE_START_TAG], run.tags[RANGE_END_TAG]) for run in runs)
    assert partition_ranges == [
        (first_partition.key, (last_partition - 1).key),
        (last_partition.key, last_partition.key),
    ]
    for partition in (TODAY - 20, TODAY - 9, TODAY - 8):
        ui.assert_partition_metadata("orders/raw", partition, rows=get_order_count_text(partition))
    ui.open_page("/assets/orders/raw")
    page.get_by_role("button", name="Plots").click()
    expect(page.locator("canvas").first).to_be_visible()


def test_report_backfill_sends_no_mail(demo, ui, page, get_new_runs):
    initial_subjects = fetch_mail_subjects(demo, page)
    ui.materialize_group("revenue", TODAY - 3, TODAY - 1)
    (run,) = wait_for_finished_runs(get_new_runs)
    assert run.is_success
    ui.assert_partition_metadata("revenue/mail", TODAY - 2, sent="0", summary=re.compile("not sent: a backfill"))
    assert fetch_mail_subjects(demo, page) == initial_subjects
    ui.assert_partition_metadata("revenue/csv", TODAY - 2, rows="3")


def test_new_backup_is_imported_and_report_is_sent_once(demo, ui, page, get_new_runs):
    wait_for_skipped_tick(demo, "tracking_backups")
    subprocess.run([sys.executable, "-m", "xfer_assets.demo.scenarios.tracking"], check=True)
    (run,) = wait_for_finished_runs(get_new_runs)
    assert run.is_success
    ui.open_page("/runs")
    assert_visible(page, "tracking_backups")
    ui.assert_partition_metadata("revenue/mail", TODAY, sent="1")
    wait_for_skipped_tick(demo, "tracking_backups")
    assert len(get_new_runs()) == 1

    ui.materialize_group("revenue", TODAY)
    assert wait_for_finished_runs(get_new_runs, 2)[-1].is_success
    ui.assert_partition_metadata("revenue/mail", TODAY, summary=re.compile("already sent"))
    assert fetch_mail_subjects(demo, page).count(f"revenue for {TODAY}") == 1

    subprocess.run([sys.executable, "-m", "xfer_assets.demo.scenarios.tracking"], check=True)
    wait_until(lambda: f"Correction: revenue for {TODAY}" in fetch_mail_subjects(demo, page))
    wait_for_finished_runs(get_new_runs, 3)
    page.goto(demo.env["MAILPIT_URL"])
    page.get_by_text(f"Correction: revenue for {TODAY}").first.click()
    assert_visible(page, f"revenue_{TODAY}.csv")


@pytest.mark.parametrize(
    ("group_name", "message_pattern"),
    [
        ("tracking", "tracking/entities, {day}: No backup exists .* upload the partition's backup"),
        ("members", "members/files, {day}: No file matches .* Upload the partition's files"),
        ("revenue", "revenue/collection, {day}: .* Materialize tracking/entities for {day} first"),
    ],
    ids=["missing_backup", "missing_files", "missing_upstream"],
)
def test_run_with_missing_input_shows_asset_cause_and_hint(ui, get_new_runs, group_name, message_pattern):
    ui.materialize_group(group_name, TODAY - 9)
    assert_run_fails(ui, get_new_runs, message_pattern.format(day=TODAY - 9))


def test_backfill_shows_previews_as_text_and_one_check_result_per_partition(ui, page, get_new_runs):
    markup = "<b>![x](http://127.0.0.1:1/x.png)</b>"
    insert_documents("comments", range(1, 5), card="4111-secret", text=markup)
    insert_documents("comments", [3], _id="ambiguous", payload={"$date": 1})
    ui.materialize_group("comments", TODAY - 4, TODAY - 1)
    assert all(run.is_success for run in wait_for_finished_runs(get_new_runs))
    ui.assert_partition_metadata("comments/parquet", TODAY - 2, preview=re.compile(re.escape(markup)))
    expect(page.get_by_text("4111-secret")).to_have_count(0)
    take_screenshot(page, "preview")
    ui.open_check_partitions("comments/ndjson", "no_ambiguous_keys")
    for expected_text in ("Failed (1)", "Passed (3)", "Skipped (0)"):
        assert_visible(page, expected_text)
    page.get_by_text((TODAY - 3).key).first.click()
    assert_visible(page, re.compile('1 document has .* such as _id .?"ambiguous"'))


def test_rejected_rerun_error_names_launchpad_option(ui, page, get_new_runs):
    partition = TODAY - 5
    insert_documents("clicks", [5], page="x")
    run_export(code_location.build_export("clicks", mask={"page": "drop"}), partition, partition)
    ui.materialize_group("clicks", partition)
    assert_run_fails(ui, get_new_runs, "`allow_shrink: true` in the launchpad", run_count=2)
    ui.open_page(f"/locations/{code_location.__name__}/jobs/clicks_job/playground")
    assert_visible(page, "allow_shrink")
    assert_visible(page, "No errors")
    page.get_by_role("button", name="Launch Run").click()
    page.get_by_role("button", name="Confirm").click()
    assert_run_fails(ui, get_new_runs, "the run has no partition", run_count=3)


def test_expired_partition_is_shown_as_missing(ui, page, get_new_runs):
    insert_documents("logins", range(1, 5))
    run_export(code_location.build_export("logins"), TODAY - 4, TODAY - 1)
    run_export(code_location.build_export("logins", retention_days=2), TODAY - 1, TODAY - 1)
    ui.assert_partition_metadata("logins/raw", TODAY - 4, summary=re.compile("expired"))
    assert_visible(page, "Materialized (2)")


def test_terminated_run_stops_workers_and_preserves_previous_partition(demo, ui, page, get_new_runs):
    partition, export = TODAY - 1, code_location.build_export("clicks")
    clicks_collection = Namespace("MONGO_URI", "shop", "clicks").get_collection()
    clicks_collection.create_index("at")
    clicks_collection.insert_many(
        {"at": partition.start + timedelta(seconds=index), "page": "x" * 1000} for index in range(40_000)
    )
    run_export(export, partition, partition)
    dataset = export.create_dataset(export.destination, "raw")
    previous_partition = dataset.get_partition(partition)
    previous_content = previous_partition.data_file.read()

    ui.materialize_group("clicks", partition)
    run = wait_until(lambda: [new_run for new_run in get_new_runs() if not new_run.is_finished])[0]
    ui.open_page(f"/runs/{run.run_id}")
    assert_visible(page, re.compile(rf"clicks/raw {partition}: [\d,]+ of 40,000 rows"))
    take_screenshot(page, "progress")
    worker_processes = list_worker_processes()
    assert len(worker_processes) == 2

    page.get_by_role("button", name="Terminate").click()
    page.get_by_role("button", name="Terminate 1 run").click()
    termination_time = time.monotonic()
    wait_until(lambda: demo.instance.get_run_by_id(run.run_id).status == dg.DagsterRunStatus.CANCELED)
    wait_until(lambda: not any(worker.is_running() for worker in worker_processes))
    print(f"Stopped in {time.monotonic() - termination_time:.1f} s")
    assert time.monotonic() - termination_time < 15
    assert dataset.get_partition(partition).manifest == previous_partition.manifest
    assert dataset.get_partition(partition).data_file.read() == previous_content
    page.reload()
    assert_visible(page, "Canceled")


def test_sensor_tick_fails_when_mongodb_is_stopped(demo, ui, page):
    demo.unstable_server_stack.close()
    wait_until(lambda: "unstable: Cannot connect to MongoDB" in read_logs(demo), timeout_seconds=240)
    ui.open_page(f"/locations/{code_location.__name__}/sensors/unstable_late_data")
    expect(page.get_by_text("Failure", exact=True).first).to_be_visible()
