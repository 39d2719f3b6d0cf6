"""Tests the examples in docs/alerts.md."""

import json
import subprocess
import sys
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import dagster as dg

from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.pipelines.mongo_export import component
from xfer_assets_tests.support.docs import extract_code_blocks
from xfer_assets_tests.support.http_server import start_http_server

YESTERDAY = DailyPartition.get_today() - 1


def write_export_pipeline_file(db, write_pipeline_file, start_date):
    source = {"database": db.name, "collection": "orders", "date_field": "at"}
    attributes = {"name": "orders", "start_date": start_date.key, "source": source, "destination": "lake"}
    return write_pipeline_file(("MongoExport", attributes | {"outputs": [], "schedule": "0 0 * * *"}))


def test_sensor_posts_asset_partition_and_cause_of_each_failed_run(
    db, run_xfer, write_pipeline_file, tmp_path, monkeypatch
):
    messages, namespace = [], {}

    class WebhookHandler(BaseHTTPRequestHandler):
        def do_POST(self):
            messages.append(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["text"])
            self.send_response(204)
            self.end_headers()

    def raise_unexpected_error(*arguments):
        raise ValueError("cannot use mongodb://user:hunter22@host")

    [code] = extract_code_blocks("docs/alerts.md", "python")
    exec(code, namespace)
    sensor, pipeline_file = (
        namespace["alert_on_run_failure"],
        write_export_pipeline_file(db, write_pipeline_file, YESTERDAY - 1),
    )
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("DAGSTER_HOME", str(tmp_path / "home"))
    with start_http_server(WebhookHandler) as url, dg.DagsterInstance.get() as instance:
        monkeypatch.setenv("ALERT_WEBHOOK_URL", url)

        def evaluate_sensor(cursor):
            definitions = dg.Definitions(sensors=[sensor])
            return sensor.evaluate_tick(dg.build_sensor_context(instance, cursor, definitions=definitions)).cursor

        cursor = evaluate_sensor(None)
        assert run_xfer("run", pipeline_file, "--day", YESTERDAY).exit_code == 1
        monkeypatch.setattr(component, "validate_mask_key", raise_unexpected_error)
        assert run_xfer("run", pipeline_file, "--from", YESTERDAY - 1, "--to", YESTERDAY).exit_code == 1
        evaluate_sensor(evaluate_sensor(cursor))
    xfer_error_lines, unexpected_error_lines = (message.splitlines() for message in messages)
    assert xfer_error_lines[0].startswith(f"orders_job failed for {YESTERDAY} (run ")
    assert xfer_error_lines[1].startswith(f"orders/raw, {YESTERDAY}: Collection {db.name}.orders does not exist")
    assert unexpected_error_lines[0].startswith(f"orders_job failed for {YESTERDAY - 1} to {YESTERDAY} (run ")
    assert unexpected_error_lines[1] == "orders/raw: ValueError: cannot use mongodb://user:***@host"


def test_cron_command_prints_only_on_failure(db, mongo_server, run_xfer, write_pipeline_file, tmp_path):
    db.orders.insert_one({"at": YESTERDAY.start})
    pipeline_file = write_export_pipeline_file(db, write_pipeline_file, YESTERDAY - 1).rename(tmp_path / "shop.yaml")
    (tmp_path / ".env").write_text(f"MONGO_URI={mongo_server.env['MONGO_URI']}\n")
    [script], [crontab] = (extract_code_blocks("docs/alerts.md", language) for language in ("sh", "crontab"))
    (tmp_path / "check-status.sh").write_text(script.replace("/srv/shop", str(tmp_path)))
    command = crontab.splitlines()[-1].split(maxsplit=5)[5].replace("/srv/shop", str(tmp_path))

    def run_cron_command():
        environment = {"PATH": "/usr/bin:/bin", "HOME": "/", "PYTHONPATH": str(Path(__file__).parents[1])}
        process = subprocess.run(["/bin/sh", "-c", command], cwd="/", env=environment, capture_output=True, text=True)
        return process.returncode, process.stdout + process.stderr

    exit_code, output = run_cron_command()
    assert exit_code == 127 and "exited with 127" in output and ".venv/bin/xfer" in output
    (tmp_path / ".venv").symlink_to(sys.prefix)
    exit_code, output = run_cron_command()
    assert exit_code == 1 and f"orders/raw\n  missing   {YESTERDAY - 1}" in output
    assert run_xfer("run", pipeline_file, "--from", YESTERDAY - 1, "--to", YESTERDAY).exit_code == 0
    assert run_cron_command() == (0, "")
