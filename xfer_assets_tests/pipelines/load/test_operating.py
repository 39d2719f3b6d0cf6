"""Collection and S3 sources, the sensor, leases, killed runs, and the documented examples."""

import os
import subprocess
import sys
import tempfile
import threading
from datetime import UTC, datetime
from pathlib import Path

import dagster as dg
import pytest
import yaml

from xfer_assets import MongoLoad, XferError, build_definitions
from xfer_assets.datasets.lease import Lease
from xfer_assets.demo.scenarios.members import SCENARIO
from xfer_assets.demo.servers.minio import BUCKET
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.orchestration.loader import load_pipelines
from xfer_assets.orchestration.outputs import RANGE_END_TAG, RANGE_START_TAG
from xfer_assets.pipelines.load import sensor, state
from xfer_assets.pipelines.mongo_load.target import MongoTarget
from xfer_assets.stores.mongo.connection import Namespace
from xfer_assets.stores.objects import parse_location
from xfer_assets_tests.pipelines.load.conftest import NEXT_PARTITION_KEY, PARTITION_KEY, build_typed_columns
from xfer_assets_tests.support.docs import extract_code_blocks
from xfer_assets_tests.support.polling import wait_until


def test_collection_source_is_copied_by_partition_or_mapped_by_position(run_load, db, force_worker_pool):
    timestamp = datetime(2024, 3, 1, 5, tzinfo=UTC)
    documents = [{"_id": index, "at": timestamp, "a": {"n": str(index)}} for index in range(200)]
    db.source.insert_many([*documents, {"_id": "later", "at": datetime(2024, 3, 2)}])
    source = {"database": db.name, "collection": "source", "date_field": "at"}
    assert sorted(run_load(source=source), key=lambda document: document["_id"]) == documents

    db.source.update_one({"_id": 7}, {"$set": {"a.n": "seven"}})
    stored_documents = run_load(
        source=source | {"fields": ["a.n", "missing"]},
        columns=[*build_typed_columns(_id="int", other="string"), {"name": "day", "value": "{day}"}],
        before="drop",
        error_limit={"records": 1},
    )
    assert len(stored_documents) == 199 and {"_id": 8, "other": None, "day": PARTITION_KEY} in stored_documents
    assert '"seven"' in run_load.read_rejects()[0]["text"]


def test_path_without_date_placeholder_loads_only_current_partition(run_load):
    source = {"path": str(run_load.write_source_file("n\n1\n"))}
    assert "Run today's partition" in run_load.assert_run_fails(source=source)
    assert run_load(source=source, arguments=("--day", DailyPartition.get_today())) == [{"n": "1"}]


def test_downstream_asset_reads_collection(run_load):
    run_load.write_source_file("n\n1\n")
    [pipeline], received_values = load_pipelines(run_load.write_pipeline_file()), []

    @dg.asset(partitions_def=pipeline.partitions, ins={"rows": dg.AssetIn(["members", "collection"])})
    def collect_rows(rows):
        received_values.extend(row["n"] for row in rows)

    definitions = build_definitions(pipeline)
    dg.materialize([*definitions.assets, collect_rows], resources=definitions.resources, partition_key=PARTITION_KEY)
    assert received_values == ["1"]


def test_sensor_requests_new_and_changed_partitions_oldest_first(run_load, state_store, monkeypatch):
    monkeypatch.setattr(sensor, "FILE_STABILITY_SECONDS", 0)
    definitions = build_definitions(*load_pipelines(run_load.write_pipeline_file()))
    instance, cursor = dg.DagsterInstance.ephemeral(), None

    def evaluate_tick():
        nonlocal cursor
        context = dg.build_sensor_context(instance, cursor, definitions=definitions)
        tick_result = definitions.resolve_sensor_def("members_new_files").evaluate_tick(context)
        cursor = tick_result.cursor
        return [
            request.partition_key or (request.tags[RANGE_START_TAG], request.tags[RANGE_END_TAG])
            for request in tick_result.run_requests
        ]

    assert evaluate_tick() == []
    for partition_key in ("2024-03-09", NEXT_PARTITION_KEY, PARTITION_KEY, "2023-01-01", "2999-01-01", "2024-03-20"):
        run_load.write_source_file("n\n1\n", partition_key=partition_key)
    run_load(arguments=("--day", "2024-03-20"))
    with Lease(state_store, DailyPartition.from_key(PARTITION_KEY)).acquire(print):
        assert evaluate_tick() == []
    assert evaluate_tick() == [(PARTITION_KEY, NEXT_PARTITION_KEY)]
    # That run materialized neither partition. The older one is not requested until its files change; the newer one is.
    assert [evaluate_tick(), evaluate_tick(), evaluate_tick()] == [[NEXT_PARTITION_KEY], ["2024-03-09"], []]

    run_load.write_source_file("n\n2\n", "late.csv")
    active_run = dg.DagsterRun("members_job", status=dg.DagsterRunStatus.STARTED)
    instance.add_run(active_run)
    assert evaluate_tick() == []
    instance.report_run_failed(active_run)
    assert [evaluate_tick(), evaluate_tick()] == [[PARTITION_KEY], []]


@pytest.fixture
def state_store(db):
    return state.LoadStateStore(
        MongoTarget((), Namespace("MONGO_URI", db.name, "members")).create_state_backend(), "members"
    )


def test_queued_loads_acquire_lease_oldest_partition_first(state_store):
    acquisition_order, queued_semaphore = [], threading.Semaphore(0)

    def acquire_lease(partition_key):
        with Lease(state_store, DailyPartition.from_key(partition_key)).acquire(
            lambda message: queued_semaphore.release()
        ):
            acquisition_order.append(partition_key)

    threads = [
        threading.Thread(target=acquire_lease, args=[partition_key])
        for partition_key in ("2024-03-09", NEXT_PARTITION_KEY)
    ]
    with Lease(state_store, DailyPartition.from_key(PARTITION_KEY)).acquire(print):
        for thread in threads:
            thread.start()
            assert queued_semaphore.acquire(timeout=30)
        assert acquisition_order == []
    for thread in threads:
        thread.join()
    assert acquisition_order == [NEXT_PARTITION_KEY, "2024-03-09"]


def test_expired_remote_lease_is_acquired_and_previous_holder_fails(state_store, monkeypatch):
    monkeypatch.setattr("xfer_assets.datasets.lease.LEASE_TIMEOUT_SECONDS", 0.5)
    remote_lease = {"token": "t", "pipeline": "other", "machine": "remote-host/1", "pid": 1}
    with Lease(state_store, DailyPartition.from_key(PARTITION_KEY)).acquire(print) as lease:
        wait_until(lambda: state_store.compare_and_set("lease", state_store.get_state("lease")[0], remote_lease))
        messages = []
        with (
            Lease(state_store, DailyPartition.from_key(PARTITION_KEY)).acquire(messages.append),
            pytest.raises(XferError, match=r"lease on .*members expired"),
        ):
            lease.verify_held()
    assert "Waiting for other on remote-host" in messages[0]


def test_lease_of_terminated_run_is_acquired_only_after_its_last_step_stops(state_store, monkeypatch):
    monkeypatch.setattr("xfer_assets.datasets.lease.LEASE_TIMEOUT_SECONDS", 5)
    partition, events = DailyPartition.from_key(PARTITION_KEY), []
    step_lease = Lease(state_store, partition, "ended").acquire(print)

    def stop_step(message):
        step_lease.stop_heartbeat()
        events.append("step stopped")

    with Lease(state_store, partition, "next").acquire(stop_step, has_run_terminated=lambda run_id: True):
        assert events == ["step stopped"]


def test_rerun_after_kill_acquires_lease_immediately_and_completes(run_load, tmp_path, monkeypatch):
    temporary_directory = tmp_path / "tmp"
    temporary_directory.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary_directory))
    run_load.write_source_file("n\n" + "".join(f"{index % 900}\n" for index in range(3000)))
    pipeline_file = run_load.write_pipeline_file(speed={"records_per_second": 500})
    command = [sys.executable, "-m", "xfer_assets", "run", pipeline_file, "--day", PARTITION_KEY]
    with subprocess.Popen(command, env=os.environ | {"TMPDIR": str(temporary_directory)}) as process:
        try:
            wait_until(lambda: process.poll() is not None or run_load.collection.find_one(), interval_seconds=0.02)
        finally:
            process.kill()
    assert 0 < len(run_load.read_documents()) < 3000 and list(temporary_directory.glob("xfer-scratch-*"))
    monkeypatch.setattr("xfer_assets.datasets.lease.LEASE_TIMEOUT_SECONDS", 3600)
    assert sorted(int(document["n"]) for document in run_load()) == sorted(index % 900 for index in range(3000))
    assert not list(temporary_directory.glob("xfer-scratch-*"))


def test_demo_loads_valid_rows_and_rejects_invalid_rows(db, s3, run_xfer, tmp_path):
    attributes = yaml.safe_load(SCENARIO.definitions_path.read_text())["attributes"] | {"start_date": PARTITION_KEY}
    attributes["destination"]["database"] = db.name
    pipeline_file = tmp_path / "members.yaml"
    pipeline_file.write_text(yaml.safe_dump({"type": "xfer_assets.MongoLoad", "attributes": attributes}))
    SCENARIO.seed_data([DailyPartition.from_key(PARTITION_KEY)])
    assert "3 rejected" in run_xfer("run", pipeline_file, "--day", PARTITION_KEY).output
    assert db.members.count_documents({"address.zip": {"$type": "string"}}) == 1997
    rejects_path = parse_location(f"s3://{BUCKET}/rejects/members/rejects/dt={PARTITION_KEY}/members.ndjson")
    assert rejects_path.read().count(b"\n") == 3


def test_documented_examples_run(db, run_xfer, tmp_path):
    (tmp_path / "inbox" / PARTITION_KEY).mkdir(parents=True)
    [csv_text] = extract_code_blocks("docs/mongo-load.md", "csv")
    (tmp_path / "inbox" / PARTITION_KEY / "members.csv").write_text(csv_text)
    yaml_text = "---\n".join(extract_code_blocks("docs/mongo-load.md"))
    pipeline_file = tmp_path / "loads.yaml"
    pipeline_file.write_text(yaml_text.replace("2026-12-01", PARTITION_KEY).replace("crm", db.name))
    for pipeline_name in ("members", "joiners"):
        cli_result = run_xfer("run", pipeline_file, "--day", PARTITION_KEY, "--select", pipeline_name)
        assert cli_result.exit_code == 0, cli_result.output
    assert db.members.find_one()["address"] == {"zip": "01234"}
    assert [document["hobbies"] for document in db.joiners.find()] == [["chess", "choir"]]


def test_scaffolded_example_defines_assets():
    pipeline = MongoLoad.from_attributes(MongoLoad.build_example_attributes("members"), Path())
    keys = build_definitions(pipeline).resolve_asset_graph().toposorted_asset_keys
    assert [key.to_user_string() for key in keys] == ["members/files", "members/collection"]
