"""Tests of `distributed: true`, with the steps in one process. test_deploy.py runs them on separate workers."""

import os
import pickle
import time
from datetime import UTC, datetime

import dagster as dg
import pandas as pd
import pytest

from xfer_assets import build_definitions, load_pipelines
from xfer_assets.datasets import lease
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.errors import XferError
from xfer_assets.orchestration import task_store
from xfer_assets.orchestration.outputs import RANGE_END_TAG, RANGE_START_TAG
from xfer_assets.pipelines.load import spill
from xfer_assets.pipelines.load.state import LoadStateStore
from xfer_assets.stores.objects import parse_location
from xfer_assets.stores.objects.serialization import serialize_value
from xfer_assets_tests.pipelines.load.conftest import NEXT_PARTITION_KEY, PARTITION_KEY, build_typed_columns

CSV_TEXT = "_id,n\n" + "".join(f"{index % 700},{'invalid' if index % 250 == 3 else index}\n" for index in range(1000))
SETTINGS = {"columns": build_typed_columns(_id="int", n="int"), "write_mode": "replace"}


@pytest.fixture
def build_job(run_load, s3, force_small_shards):
    def build_distributed_job(**settings):
        pipeline_file = run_load.write_pipeline_file(
            **{**SETTINGS, "distributed": True, "work": s3, "steps": 3, **settings}
        )
        return build_definitions(*load_pipelines(pipeline_file)).resolve_job_def("members_job")

    run_load.write_source_file(CSV_TEXT)
    return build_distributed_job


def read_sorted_documents(harness):
    return sorted(harness.read_documents(), key=lambda document: document["_id"])


def test_distributed_load_matches_single_step_load_and_deletes_work_files(run_load, build_job, s3):
    run_result = build_job(error_limit={"records": 4}).execute_in_process(partition_key=PARTITION_KEY)
    distributed_output = read_sorted_documents(run_load), run_load.read_rejects()
    run_load.collection.drop()
    run_load(**SETTINGS, error_limit={"records": 4})
    assert distributed_output == (read_sorted_documents(run_load), run_load.read_rejects())

    step_keys = [event.step_key for event in run_result.get_step_success_events()]
    assert sum("write_share" in step_key for step_key in step_keys) == 3
    metadata = run_result.get_asset_materialization_events()[-1].materialization.metadata
    assert [metadata[key].value for key in ("rows", "rejected", "superseded")] == [699, 4, 297]
    checks = {check.check_name: check.passed for check in run_result.get_asset_check_evaluations()}
    assert checks == {"counts_agree": True, "no_rejects": False}
    assert list(parse_location(s3).walk_files()) == []


def test_error_limit_applies_to_total_of_all_steps(run_load, build_job):
    with pytest.raises(dg.Failure, match=r"4 of 1,000 rows were rejected.*was not changed"):
        build_job(error_limit={"records": 3}).execute_in_process(partition_key=PARTITION_KEY)
    assert (run_load.read_documents(), len(run_load.read_rejects())) == ([], 4)
    assert len(run_load(**SETTINGS, error_limit={"records": 4})) == 699  # the lease is released immediately


def test_rate_limit_is_divided_among_steps(build_job):
    throttled_job = build_job(error_limit={"records": 4}, speed={"records_per_second": 3000})
    start_time = time.monotonic()
    run_result = throttled_job.execute_in_process(partition_key=PARTITION_KEY)
    write_events = [event for event in run_result.get_step_success_events() if "write_share" in event.step_key]
    write_seconds = sum(event.step_success_data.duration_ms for event in write_events) / 1000
    assert time.monotonic() - start_time > write_seconds > 699 / (3000 / 3)


def test_partition_range_is_rejected_in_one_run_but_accepted_by_cli(run_load, build_job):
    run_load.write_source_file(CSV_TEXT, partition_key=NEXT_PARTITION_KEY)
    with pytest.raises(dg.Failure, match="requires a single partition"):
        build_job().execute_in_process(tags={RANGE_START_TAG: PARTITION_KEY, RANGE_END_TAG: NEXT_PARTITION_KEY})
    arguments, error_limit = ("--from", PARTITION_KEY, "--to", NEXT_PARTITION_KEY), {"records": 4}
    assert len(run_load(**SETTINGS, arguments=arguments, distributed=True, error_limit=error_limit)) == 699


def test_partition_waits_for_run_of_earlier_partition(run_load, build_job, monkeypatch):
    run_load.write_source_file("_id,n\n1,1\n", partition_key=NEXT_PARTITION_KEY)
    monkeypatch.setattr("xfer_assets.orchestration.distributed._STEP_RETRY_DELAY_SECONDS", 0)
    monkeypatch.setattr("xfer_assets.orchestration.distributed._MAX_STEP_RETRY_COUNT", 2)
    with dg.DagsterInstance.ephemeral() as instance:
        earlier_run = instance.add_run(dg.DagsterRun("members_job", tags={"dagster/partition": PARTITION_KEY}))
        options = {"partition_key": NEXT_PARTITION_KEY, "instance": instance, "raise_on_error": False}
        assert not build_job().execute_in_process(**options).success
        assert run_load.read_documents() == []
        instance.report_run_canceled(earlier_run)
        assert build_job().execute_in_process(**options).success


def test_work_files_contain_no_pickle_and_no_secret(run_load, s3, tmp_path, monkeypatch):
    from dagster_aws.s3 import S3Resource

    monkeypatch.setattr(task_store, "delete_work_files", lambda directory: None)
    (parse_location(s3) / f"{PARTITION_KEY}.csv").write(CSV_TEXT.encode())
    secret = os.environ["AWS_SECRET_ACCESS_KEY"]
    resource = S3Resource(aws_access_key_id=os.environ["AWS_ACCESS_KEY_ID"], aws_secret_access_key=secret)
    settings = {**SETTINGS, "distributed": True, "error_limit": {"records": 4}}
    pipelines = load_pipelines(run_load.write_pipeline_file({"path": s3 + "/{day}.csv"}, **settings))
    job = build_definitions(*pipelines, s3=resource).resolve_job_def("members_job")
    assert job.execute_in_process(partition_key=PARTITION_KEY).success
    contents_by_name = {
        path.name: path.read_bytes() for path in (tmp_path / "out/members/_work").rglob("*") if path.is_file()
    }
    assert {"convert", "convert-shard-0", "0-0.rows", "0-0.blocks", "write-results-0"} <= set(contents_by_name)
    assert not [
        file_name
        for file_name, content in contents_by_name.items()
        if secret.encode() in content or b"\x80\x05\x95" in content
    ]


@pytest.mark.parametrize(
    "build_content",
    [
        lambda directory: pickle.dumps((0, [])),
        lambda directory: serialize_value((0, parse_location(str(directory / "other.csv"))), parse_location("/")),
    ],
    ids=["pickle", "local path outside the pipeline's locations"],
)
def test_replaced_work_file_is_rejected(run_load, build_job, tmp_path, monkeypatch, build_content):
    run_task = task_store.TaskStore.run_task

    def replace_shard_and_run(store, *arguments):
        (store.directory / "convert-shard-0").write(build_content(tmp_path))
        return run_task(store, *arguments)

    monkeypatch.setattr(task_store.TaskStore, "run_task", replace_shard_and_run)
    with pytest.raises(dg.Failure, match=r"A work file in .* is invalid"):
        build_job().execute_in_process(partition_key=PARTITION_KEY)
    assert run_load.read_documents() == []


def test_collection_source_with_typed_filter_runs_as_steps(run_load, build_job, db):
    timestamp = datetime(2024, 3, 1, 5, tzinfo=UTC)
    db.source.insert_many([{"_id": 1, "n": 1, "at": timestamp}, {"_id": 2, "n": "x", "at": timestamp}, {"_id": 3}])
    source = {"database": db.name, "collection": "source", "date_field": "at"}
    source["filter"] = {"_id": {"$lt": {"$numberLong": "9"}}}
    run_result = build_job(source=source, error_limit={"records": 1}).execute_in_process(partition_key=PARTITION_KEY)
    assert (run_load.read_documents(), len(run_load.read_rejects())) == ([{"_id": 1, "n": 1}], 1)
    assert {check.check_name: check.passed for check in run_result.get_asset_check_evaluations()} == {
        "counts_agree": True,
        "no_rejects": False,
        "all_documents_dated": False,
    }


def test_lease_is_not_acquired_until_siblings_of_failed_step_have_stopped(run_load, build_job, monkeypatch):
    monkeypatch.setattr(lease, "LEASE_TIMEOUT_SECONDS", 2)
    [pipeline], sibling_leases = load_pipelines(run_load.write_pipeline_file(**SETTINGS)), []
    store = LoadStateStore(pipeline.create_target().create_state_backend(), "members")
    partition = DailyPartition.from_key(PARTITION_KEY)

    def start_sibling_and_fail(*arguments):
        sibling_leases.append(lease.Lease(store, partition, store.get_state("lease")[1]["token"]).resume())
        sibling_leases[0].stop_heartbeat()  # the sibling step has not detected the failure yet
        raise XferError("The write failed")

    monkeypatch.setattr(spill, "load_spill_file", start_sibling_and_fail)
    with pytest.raises(dg.Failure, match="The write failed"):
        build_job(error_limit={"records": 4}, speed={"workers": 1}).execute_in_process(partition_key=PARTITION_KEY)
    with lease.Lease(store, partition).acquire(print), pytest.raises(XferError, match="expired"):
        sibling_leases[0].verify_held()


def test_distributed_load_requires_work_directory(run_load):
    assert "`distributed` needs `work`" in run_load.assert_run_fails(CSV_TEXT, distributed=True, rejects=None)


def test_json_and_parquet_rows_are_loaded_and_rejected_in_steps(run_load, build_job):
    pd.DataFrame({"_id": [1001, 1002], "n": ["1", "x"]}).to_parquet(run_load.write_source_file("", "a.parquet"))
    run_load.write_source_file('[{"_id": 1003, "n": 1},\n{"_id": 1004, "n": "x"}]', "b.json")
    assert build_job(error_limit={"records": 6}, steps=1).execute_in_process(partition_key=PARTITION_KEY).success
    assert (len(run_load.read_documents()), len(run_load.read_rejects())) == (701, 6)


def test_simpledb_load_runs_as_steps(sdb, tmp_path, write_pipeline_file):
    (tmp_path / f"{PARTITION_KEY}.csv").write_text("id,n\na,1\n")
    attributes = {"name": "items", "source": {"path": "{day}.csv"}, "domain": sdb.domain, "item_name": "id"}
    attributes |= {"columns": build_typed_columns(id="string", n="string"), "distributed": True, "work": "work"}
    definitions = build_definitions(*load_pipelines(write_pipeline_file(("SimpleDbLoad", attributes))))
    assert definitions.resolve_job_def("items_job").execute_in_process(partition_key=PARTITION_KEY).success
    item = sdb.get_attributes(DomainName=sdb.domain, ItemName="a", ConsistentRead=True)
    assert item["Attributes"] == [{"Name": "n", "Value": "1"}]
