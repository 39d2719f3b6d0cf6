"""Tests deploy/ with real Redis, PostgreSQL and Celery workers that share no directory."""

import os
import shutil
import sys
import time
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path

import dagster as dg
import pytest

from xfer_assets.demo.servers.process import run_process
from xfer_assets.stores.objects import parse_location
from xfer_assets_tests.support.docs import REPOSITORY_ROOT
from xfer_assets_tests.support.exports import NOON_UTC, PARTITION_KEY, ExportHarness
from xfer_assets_tests.support.polling import wait_until
from xfer_assets_tests.support.postgres import start_postgres
from xfer_assets_tests.support.redis import start_redis

ROW_COUNT, RECORDS_PER_SECOND = 6000, 1500
STEP_SECONDS = 8


class Cluster(ExitStack):
    def __init__(self, directory):
        super().__init__()
        self.directory, self.workers = directory, {}

    def create_host(self, host_name):
        """Return the home directory and environment of a simulated host with its own DAGSTER_HOME and TMPDIR."""
        home_directory = self.directory / host_name
        (home_directory / "tmp").mkdir(parents=True)
        shutil.copy(REPOSITORY_ROOT / "deploy/dagster.yaml", home_directory)
        return home_directory, {"DAGSTER_HOME": str(home_directory), "TMPDIR": str(home_directory / "tmp")}

    def start_worker(self, worker_name):
        home_directory, env = self.create_host(worker_name)
        command = [REPOSITORY_ROOT / "deploy/worker.sh", "--hostname", worker_name, "--without-mingle"]

        def is_ready():
            return "ready." in (home_directory / "worker.sh.log").read_text()

        self.workers[f"celery@{worker_name}"] = self.enter_context(
            run_process(command, home_directory, is_ready, env=env)
        )

    def launch_job(self, job_name):
        home_directory, env = self.create_host(job_name)
        command = [sys.executable, "-m", "dagster", "job", "execute", "-j", job_name]
        command += ["-f", REPOSITORY_ROOT / "deploy/definitions.py", "-a", "defs"]
        command += ["--tags", f'{{"dagster/partition": "{PARTITION_KEY}"}}']
        return home_directory, self.enter_context(run_process(command, home_directory, lambda: True, env=env))


@pytest.fixture
def cluster(tmp_path, use_server, monkeypatch):
    with Cluster(tmp_path) as cluster:
        use_server(cluster.enter_context(start_redis()))
        postgres_url = cluster.enter_context(start_postgres()).env["POSTGRES_URL"]
        monkeypatch.setenv("DAGSTER_POSTGRES_URL", postgres_url.replace("://", "+psycopg2://"))
        monkeypatch.setenv("XFER_STEP_SECONDS", str(STEP_SECONDS))
        monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
        home_directory = cluster.create_host("observer")[0]
        cluster.instance = cluster.enter_context(dg.DagsterInstance.from_config(str(home_directory)))
        yield cluster


def test_distributed_load_with_killed_worker_matches_single_host_load(
    cluster, db, s3, run_xfer, write_pipeline_file, monkeypatch
):
    rows = (f"{'invalid' if index % 2000 == 7 else index % 5000},{'x' * 1000}\n" for index in range(ROW_COUNT))
    parse_location(f"{s3}/in/{PARTITION_KEY}.csv").write(f"n,pad\n{''.join(rows)}".encode())
    db.orders.insert_many({"_id": index, "at": NOON_UTC + timedelta(seconds=index)} for index in range(100))
    export_harness = ExportHarness(db, s3)
    load_attributes = {
        "name": "members",
        "source": {"path": f"{s3}/in/{{day}}.csv"},
        "columns": [{"name": "n", "type": "int"}, {"name": "pad"}],
        "destination": {"database": db.name, "collection": "members"},
        "error_limit": {"records": 3},
        "rejects": s3,
        "distributed": True,
    }
    assert run_xfer("run", write_pipeline_file(("MongoLoad", load_attributes)), "--day", PARTITION_KEY).exit_code == 0
    rejects_file = parse_location(f"{s3}/members/rejects/dt={PARTITION_KEY}/members.ndjson")
    expected = list(db.members.find().sort("_id")), rejects_file.read()
    db.members.drop(), db["_xfer_loads"].drop(), rejects_file.delete_file()

    throttled_attributes = load_attributes | {"speed": {"records_per_second": RECORDS_PER_SECOND}}
    pipeline_file = write_pipeline_file(
        ("MongoLoad", throttled_attributes), ("MongoExport", export_harness.build_attributes(distributed=True))
    )
    monkeypatch.setenv("XFER_PIPELINES", str(pipeline_file))
    cluster.start_worker("a"), cluster.start_worker("b")
    home_directory, job_process = cluster.launch_job("members_job")

    def list_write_workers():
        """Return the Celery worker name of each attempt of a `write_share` step."""
        [dagster_run] = cluster.instance.get_runs(dg.RunsFilter(job_name="members_job"))
        events = cluster.instance.all_logs(dagster_run.run_id, dg.DagsterEventType.ENGINE_EVENT)
        event_metadata = [
            event.dagster_event.engine_event_data.metadata for event in events if "write_share" in str(event.step_key)
        ]
        return [metadata["Celery worker"].value for metadata in event_metadata if "Celery worker" in metadata]

    wait_until(lambda: db.members.estimated_document_count() or job_process.poll() is not None)
    start_time = time.monotonic()
    wait_until(lambda: db.members.estimated_document_count() > ROW_COUNT / 3 or job_process.poll() is not None)
    assert job_process.poll() is None, (home_directory / "python.log").read_text()[-5000:]
    cluster.workers[list_write_workers()[0]].kill()
    written_row_count = db.members.estimated_document_count()
    assert written_row_count < min(ROW_COUNT - 3, RECORDS_PER_SECOND * (time.monotonic() - start_time + 0.5))

    time.sleep(STEP_SECONDS)
    cluster.start_worker("c")  # a worker requeues unacknowledged steps at startup and every 100 s
    assert job_process.wait(180) == 0, (home_directory / "python.log").read_text()[-5000:]
    assert (list(db.members.find().sort("_id")), rejects_file.read()) == expected
    assert len(list_write_workers()) > 2 and {"celery@a", "celery@b"} <= set(list_write_workers())
    assert list(parse_location(f"{s3}/members/_work").walk_files()) == []

    home_directory, job_process = cluster.launch_job("orders_job")
    assert job_process.wait(120) == 0, (home_directory / "python.log").read_text()[-5000:]
    assert export_harness.read_ids() == list(range(100))
    assert "in celery worker" in (home_directory / "python.log").read_text() + "".join(
        path.read_text() for path in cluster.directory.glob("*/worker.sh.log")
    )
    # Steps use the launcher's directory as their instance directory, and must write only logs to it.
    for job_name in ("members_job", "orders_job"):
        files = [path for path in (cluster.directory / job_name).glob("storage/**/*") if path.is_file()]
        assert [path for path in files if "compute_logs" not in path.parts] == []
