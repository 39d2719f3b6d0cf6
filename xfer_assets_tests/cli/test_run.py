"""Tests of `xfer run`: partition ranges, failures and common configuration errors."""

import os
import shutil
import signal
import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path

import dagster as dg
import psutil
import pytest

from xfer_assets_tests.support.exports import NOON_UTC, PARTITION_KEY, ExportHarness
from xfer_assets_tests.support.polling import wait_until

RANGE_OPTIONS = ("--from", PARTITION_KEY, "--to", "2024-03-05")
SECRET = "hunter2-secret"


@pytest.fixture
def export_harness(db, tmp_path):
    db.orders.insert_many({"_id": index, "at": NOON_UTC + timedelta(index // 2), "zip": "12345"} for index in range(10))
    return ExportHarness(db, tmp_path / "exports")


@pytest.fixture
def pipeline_file(export_harness, write_pipeline_file):
    return write_pipeline_file(("MongoExport", export_harness.build_attributes()))


def test_range_is_inclusive_and_prints_one_line_per_asset(run_xfer, pipeline_file):
    command_result = run_xfer("run", pipeline_file, *RANGE_OPTIONS)
    assert command_result.exit_code == 0
    assert [line.split()[:6] for line in command_result.output.splitlines()] == [
        ["orders/raw", "ok", "5", "days,", "10", "rows,"],
        ["orders/ndjson", "ok", "5", "days,", "10", "rows,"],
    ]


def test_pipelines_run_in_file_order_after_their_deps(run_xfer, export_harness, db, write_pipeline_file):
    db.orders.insert_one({"at": NOON_UTC})
    deps = {"c": [], "a": ["d/ndjson"], "b": [], "d": []}
    pipeline_file = write_pipeline_file(
        *(
            ("MongoExport", export_harness.build_attributes(name=pipeline_name, deps=upstream_keys))
            for pipeline_name, upstream_keys in deps.items()
        )
    )
    lines = run_xfer("run", pipeline_file, "--day", PARTITION_KEY).output.splitlines()
    assert "".join(line[0] for line in lines) == "ccddaabb"


def test_relative_destination_resolves_against_pipeline_file(run_xfer, export_harness, write_pipeline_file, tmp_path):
    run_xfer(
        "run",
        write_pipeline_file(("MongoExport", export_harness.build_attributes(destination="relative"))),
        "--day",
        PARTITION_KEY,
    )
    assert (tmp_path / f"relative/orders/ndjson/dt={PARTITION_KEY}/orders.ndjson.gz").exists()


def test_failed_partition_does_not_abort_other_partitions_or_their_downstream_assets(
    run_xfer, pipeline_file, export_harness, db, tmp_path, monkeypatch
):
    run_xfer("run", pipeline_file, "--day", "2024-03-03", "--select", "orders/raw")
    next((tmp_path / "exports/orders/raw/dt=2024-03-03").glob("_manifest-*")).unlink()
    monkeypatch.setenv("DAGSTER_HOME", str(tmp_path))
    command_result = run_xfer("run", pipeline_file, *RANGE_OPTIONS)
    assert command_result.exit_code == 1
    assert command_result.output.count("Error:") == 1 and "Error: orders/raw, 2024-03-03: " in command_result.output
    with dg.DagsterInstance.get() as instance:
        partitions_def = dg.DailyPartitionsDefinition("2024-01-01")
        partition_keys = [f"2024-03-0{day_of_month}" for day_of_month in range(1, 6)]
        for asset_name in ("raw", "ndjson"):
            statuses = instance.get_status_by_partition(
                dg.AssetKey(["orders", asset_name]), partition_keys, partitions_def
            )
            assert [statuses[key].value for key in partition_keys] == ["MATERIALIZED"] * 2 + ["FAILED"] + [
                "MATERIALIZED"
            ] * 2
    assert export_harness.read_ids("2024-03-05") == [8, 9]

    shutil.rmtree(tmp_path / "exports/orders/raw/dt=2024-03-03")
    command_result = run_xfer("run", pipeline_file, *RANGE_OPTIONS, "--missing")
    assert [line.split()[2] for line in command_result.output.splitlines()] == ["1", "1"]
    assert run_xfer("run", pipeline_file, *RANGE_OPTIONS, "--missing").output.count("nothing to do") == 2


def test_missing_option_rematerializes_partition_older_than_upstream(run_xfer, pipeline_file, export_harness, db):
    run_xfer("run", pipeline_file, "--day", PARTITION_KEY)
    db.orders.insert_one({"_id": 99, "at": NOON_UTC})
    run_xfer("run", pipeline_file, "--day", PARTITION_KEY, "--select", "orders/raw")
    run_xfer("run", pipeline_file, "--day", PARTITION_KEY, "--missing")
    assert export_harness.read_ids() == [0, 1, 99]


def test_numeric_strings_are_preserved_and_templates_expand(run_xfer, export_harness, write_pipeline_file, monkeypatch):
    monkeypatch.setenv("ZIP", "12345")
    source = {"filter": {"$and": [{"zip": "12345"}, {"zip": "{{ env.ZIP }}"}]}}
    run_xfer(
        "run", write_pipeline_file(("MongoExport", export_harness.build_attributes(source))), "--day", PARTITION_KEY
    )
    assert export_harness.read_ids() == [0, 1]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_windows_encoded_yaml_with_unquoted_date_runs(run_xfer, pipeline_file, encoding):
    yaml_text = pipeline_file.read_text().replace("'2024-01-01'", "2024-01-01")
    pipeline_file.write_text(yaml_text, encoding=encoding, newline="\r\n")
    assert run_xfer("run", pipeline_file, "--day", PARTITION_KEY).exit_code == 0


def get_single_error_message(command_result):
    assert command_result.exit_code == 1
    assert "Traceback" not in command_result.output
    assert SECRET not in command_result.output
    [message] = [line for line in command_result.output.splitlines() if line.startswith("Error: ")]
    return message


@pytest.mark.parametrize(
    ("original_text", "replacement_text", "message"),
    [
        ("date_field", "datefield", "Unknown setting `source.datefield`. Did you mean 'date_field'"),
        ("destination", "destinaton", "Did you mean 'destination'?"),
        ("MongoExport", "MongoExprot", "Did you mean 'xfer_assets.MongoExport'"),
        ("attributes", "attribute", "Did you mean 'attributes'?"),
        ("  name: orders\n", "", "`name` is missing"),
        ("  name: orders\n", "  name: a\n  name: b\n", "'name' is duplicated"),
        ("  name: orders", "\tname: orders", "Invalid YAML"),
        ("'2024-01-01'", "01/02/2024", "year-month-day"),
        ("'2024-01-01'", "'2024-03-02'", "before the start_date of orders"),
        ("'2024-01-01'", "2024-13-01", ": Invalid YAML: month must be in 1..12"),
        ("date_field: at", "date_field: {{ env.FIELD }}", "single-quote strings"),
        ("date_field: at", "date_field: 2024", "`source.date_field` must be a string"),
        ("name: orders", "name: orders\n  late_data: false", "mapping with keys from: lookback_days"),
        ("date_field: at", f"uri_env: mongodb://ada:{SECRET}@db", "not its value"),
        ("name: orders", "name:", "`name` has no value"),
        ("workers: 2", "workers: 0", "`speed.workers`"),
        ("name: orders", "name: orders\n  timezone: CEST", "IANA"),
        ("name: orders", "name: orders\n  schedule: daily at 5", "cron"),
        ("date_field: at", f"uri: mongodb://ada:{SECRET}@db", "Unknown setting `source.uri`"),
        ("date_field: at", "date_field: '{{ env.NO_SUCH }}'", "NO_SUCH"),
        ("date_field: at", "date_field: at\n    filter: {$bad: 1}", "$bad"),
    ],
)
def test_invalid_pipeline_file_prints_single_error(run_xfer, pipeline_file, original_text, replacement_text, message):
    pipeline_file.write_text(pipeline_file.read_text().replace(original_text, replacement_text))
    assert message in get_single_error_message(run_xfer("run", pipeline_file, "--day", PARTITION_KEY))


@pytest.mark.parametrize("command", ["run", "status"])
@pytest.mark.parametrize(
    ("settings", "message"),
    [({"schedule": "daily at 5"}, "invalid cron schedule"), ({"deps": "orders/ndjson"}, "contain a cycle: orders/")],
)
def test_invalid_definition_prints_single_error(
    run_xfer, export_harness, write_pipeline_file, command, settings, message
):
    pipeline_file = write_pipeline_file(("MongoExport", export_harness.build_attributes(**settings)))
    assert message in get_single_error_message(run_xfer(command, pipeline_file))


@pytest.mark.parametrize("command", ["run", "status"])
def test_dependency_cycle_between_pipelines_prints_single_error(run_xfer, export_harness, write_pipeline_file, command):
    pipeline_file = write_pipeline_file(
        ("MongoExport", export_harness.build_attributes(name="a", deps="b/raw")),
        ("MongoExport", export_harness.build_attributes(name="b", deps="a/raw")),
    )
    assert "contain a cycle" in get_single_error_message(run_xfer(command, pipeline_file))


def test_invalid_dagster_yaml_prints_single_error(run_xfer, pipeline_file, tmp_path, monkeypatch):
    (tmp_path / "dagster.yaml").write_text(f"password: [{SECRET}\n")
    monkeypatch.setenv("DAGSTER_HOME", str(tmp_path))
    assert "dagster.yaml is not valid YAML" in get_single_error_message(run_xfer("run", pipeline_file))


def test_unreadable_directory_prints_single_error(run_xfer, tmp_path, monkeypatch):
    def raise_permission_error(directory):  # `chmod` has no effect if the test runs as root
        raise PermissionError(13, "Permission denied", str(directory))

    with monkeypatch.context() as patcher:
        patcher.setattr(Path, "iterdir", raise_permission_error)
        command_result = run_xfer("status", tmp_path)
    assert f"Cannot read {tmp_path}: Permission denied" in get_single_error_message(command_result)


@pytest.mark.parametrize(
    ("env_name", "env_value", "message"),
    [
        ("MONGO_URI", "", "MONGO_URI is not set"),
        ("MONGO_URI", "127.0.0.1:{port}", "not a valid MongoDB URI"),
        ("MONGO_URI", f"mongodb://ada:{SECRET}@x@127.0.0.1:{{port}}", "percent-encoded"),
        ("MONGO_URI", f"mongodb://ada:{SECRET}@127.0.0.1:{{port}}", "Authentication failed"),
        ("MONGO_URI", f"mongodb://ada:{SECRET}@127.0.0.1:1", "Connection refused"),
        ("AWS_SECRET_ACCESS_KEY", SECRET, "Check the AWS credentials"),
        ("AWS_ENDPOINT_URL", "http://127.0.0.1:1", "Cannot reach s3://lake"),
    ],
)
def test_invalid_connection_prints_single_error_without_secret(
    run_xfer, export_harness, s3, write_pipeline_file, mongo_server, monkeypatch, env_name, env_value, message
):
    monkeypatch.setenv(env_name, env_value.format(port=mongo_server.port))
    pipeline_file = write_pipeline_file(("MongoExport", export_harness.build_attributes(destination=s3)))
    assert message in get_single_error_message(run_xfer("run", pipeline_file, "--day", PARTITION_KEY))


@pytest.mark.parametrize(
    ("destination", "message"),
    [
        ("s3:/lake/exports", "Specify a local path, or an s3:// or gs:// URL"),
        ("C:\\exports", "Specify a local path, or an s3:// or gs:// URL"),
        ("$HOME/exports", "{{ env.NAME }}"),
        ("s3://$BUCKET/exports", "{{ env.NAME }}"),
        ("s3://My Lake/exports", "'My Lake' is not a valid bucket name"),
        ("gs://lake/exports", "is read-only"),
    ],
)
def test_invalid_destination_creates_no_directory(run_xfer, export_harness, write_pipeline_file, destination, message):
    pipeline_file = write_pipeline_file(("MongoExport", export_harness.build_attributes(destination=destination)))
    initial_paths = set(pipeline_file.parent.iterdir())
    assert message in get_single_error_message(run_xfer("run", pipeline_file, "--day", PARTITION_KEY))
    assert set(pipeline_file.parent.iterdir()) == initial_paths


def test_missing_bucket_error_names_bucket(run_xfer, export_harness, s3, write_pipeline_file):
    pipeline_file = write_pipeline_file(
        ("MongoExport", export_harness.build_attributes(destination="s3://missing-bucket/exports"))
    )
    assert "Bucket 'missing-bucket' does not exist" in get_single_error_message(
        run_xfer("run", pipeline_file, "--day", PARTITION_KEY)
    )


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_interrupted_rerun_preserves_previous_partition_and_terminates_workers(
    run_xfer, pipeline_file, export_harness, db, write_pipeline_file, tmp_path, signal_number
):
    run_xfer("run", pipeline_file, "--day", PARTITION_KEY)
    db.orders.insert_many({"at": NOON_UTC, "pad": "x" * 20_000} for _ in range(2000))
    throttled_attributes = export_harness.build_attributes(speed={"workers": 2, "records_per_second": 20})
    command = [sys.executable, "-m", "xfer_assets", "run", write_pipeline_file(("MongoExport", throttled_attributes))]
    process = subprocess.Popen(
        [*command, "--day", PARTITION_KEY],
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_IGN),  # as in a shell background job
    )
    partition_directory = tmp_path / f"exports/orders/raw/dt={PARTITION_KEY}"
    wait_until(lambda: process.poll() is not None or list(partition_directory.glob("_upload-*")))
    assert process.poll() is None

    def find_started_workers():
        workers = psutil.Process(process.pid).children()
        # A worker shares the parent's process group between fork and setpgid.
        return len(workers) >= 2 and all(os.getpgid(worker.pid) != process.pid for worker in workers) and workers

    workers = wait_until(find_started_workers)
    time.sleep(0.3)  # time for the workers to start reading their shards
    process_group_ids = {os.getpgid(worker.pid) for worker in workers}
    (os.killpg if signal_number == signal.SIGINT else os.kill)(process.pid, signal_number)
    stderr = process.communicate(timeout=30)[1]  # returns only after the workers also close stderr

    assert workers
    assert process.pid not in process_group_ids  # so that Ctrl-C cannot interrupt a worker's startup
    assert process.returncode == (-9 if signal_number == signal.SIGKILL else 130)
    assert "Traceback" not in stderr
    assert run_xfer("verify", tmp_path / "exports/orders").output.count("ok 2 rows") == 2
    assert (
        run_xfer(
            "run", write_pipeline_file(("MongoExport", export_harness.build_attributes())), "--day", PARTITION_KEY
        ).exit_code
        == 0
    )
    assert len(list(partition_directory.iterdir())) == 2
