"""Tests of `incremental` and of the `changes` asset."""

import json
from datetime import UTC, datetime
from pathlib import Path
from random import Random

import duckdb
import pymongo
import pytest
from bson import Binary, Decimal128, MinKey, ObjectId

from xfer_assets import MongoExport
from xfer_assets.datasets import dataset, merge
from xfer_assets.demo.servers.mongod import start_mongod_process
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.errors import XferError
from xfer_assets.stores.mongo import connection
from xfer_assets_tests.support.clusters import start_replica_set, step_up_member
from xfer_assets_tests.support.docs import extract_code_blocks
from xfer_assets_tests.support.exports import ExportHarness
from xfer_assets_tests.support.snapshots import UNDATED_SOURCE, assert_equals_source, roll_over_oplog

FIRST_PARTITION = DailyPartition.from_key("2024-03-01")
[MERGE_STATEMENT] = extract_code_blocks("docs/incremental-export.md", "sql")


@pytest.fixture
def run_partition(monkeypatch):
    """Return a function that runs an incremental export as if today were `day_index` days after FIRST_PARTITION."""

    def run_export(export, day_index, source=(), **settings):
        partition = FIRST_PARTITION + day_index
        monkeypatch.setattr(DailyPartition, "get_today", lambda timezone="UTC": partition)
        settings = {"incremental": True, "outputs": [], **settings}
        return export.run_job(partition.key, source=UNDATED_SOURCE | dict(source), **settings).read_metadata(
            partition.key
        )

    return run_export


def insert_orders(db, order_count=20):
    db.orders.insert_many(
        {"_id": index, "total": index, "email": f"{index}@example.com"} for index in range(order_count)
    )


def get_returned_document_count(db):
    return db.command("serverStatus")["metrics"]["document"]["returned"]


def get_file_path(export, asset, day_index):
    return str(export.get_partition(asset, (FIRST_PARTITION + day_index).key).data_file.location)


def test_only_changed_documents_are_read(db, destination, run_partition, force_worker_pool, monkeypatch):
    monkeypatch.setattr(merge, "BUCKET_ROW_COUNT", 100)
    monkeypatch.setattr(dataset, "_BLOCK_BYTES", 500)
    export = ExportHarness(db, destination)
    insert_orders(db, 500)
    assert run_partition(export, 0)["full_read_reason"] == "no snapshot is stored"
    for _ in range(3):
        db.orders.update_many({"_id": {"$lt": 5}}, {"$inc": {"total": 1}})
    db.orders.delete_one({"_id": 7})
    initial_returned_count = get_returned_document_count(db)
    metadata = run_partition(export, 2)
    assert get_returned_document_count(db) - initial_returned_count < 100
    assert [metadata[key] for key in ("read_mode", "documents_read", "base_partition")] == [
        "incremental",
        5,
        "2024-03-01",
    ]
    assert_equals_source(export, "2024-03-03")
    assert export.get_check_evaluation("oplog_covers_schedule").passed
    metadata = run_partition(export, 2)
    assert (metadata["documents_read"], metadata["base_partition"]) == (0, "2024-03-03")
    assert_equals_source(export, "2024-03-03")


def test_ids_of_any_type_are_patched(export_harness, db, run_partition):
    ids = [None, "", 1.5, 2, ObjectId(), {"a": 1, "b": [2]}, Binary(b"x" * 16, 4), MinKey(), datetime.now(UTC), "b"]
    db.create_collection("orders", collation={"locale": "en", "strength": 2})
    db.orders.insert_many({"_id": document_id} for document_id in ids)
    run_partition(export_harness, 0)
    db.orders.update_many({}, {"$set": {"edited": True}})
    db.orders.delete_many({"_id": {"$in": [2, "b"]}})
    db.orders.insert_many([{"_id": Decimal128("2.0")}, {"_id": "B"}])
    assert run_partition(export_harness, 1)["read_mode"] == "incremental"
    assert_equals_source(export_harness, "2024-03-02")


def test_query_and_mask_are_applied_to_changed_documents(export_harness, db, run_partition):
    insert_orders(db)
    stages = [{"$match": {"total": {"$lt": 100}}}, {"$set": {"double": {"$multiply": ["$total", 2]}}}]
    settings = {"source": {"filter": {"total": {"$gte": 5}}, "pipeline": stages}, "mask": {"email": "drop"}}
    run_partition(export_harness, 0, **settings)
    for order_id, total in [(0, 50), (10, 0), (11, 500), (12, 13)]:
        db.orders.update_one({"_id": order_id}, {"$set": {"total": total}})
    assert run_partition(export_harness, 1, **settings)["documents_read"] == 2
    assert_equals_source(
        export_harness, "2024-03-02", [{"$match": {"total": {"$gte": 5}}}, *stages, {"$unset": "email"}]
    )


def edit_manifest(export, **metadata):
    path = Path(str(export.get_partition().manifest_file.location))
    manifest = json.loads(path.read_text())
    manifest["notes"] = {key: value for key, value in (manifest["notes"] | metadata).items() if value is not None}
    path.write_text(json.dumps(manifest))


def skip_insert_event(export):
    with export.db.client.start_session() as session:
        export.db.orders.insert_one({"_id": "skipped"}, session=session)
        edit_manifest(export, cluster_time={"t": session.operation_time.time, "i": session.operation_time.inc})


def corrupt_data_file(export):
    path = Path(get_file_path(export, "raw", 0))
    path.write_bytes(path.read_bytes()[:30] + bytes(10) + path.read_bytes()[40:])


@pytest.mark.parametrize(
    ("inject_fault", "expected_reason"),
    [
        (lambda export: export.db.orders.aggregate([{"$out": "orders"}]), "another UUID"),
        (lambda export: (export.db.orders.drop(), insert_orders(export.db, 15)), "another UUID"),
        (lambda export: export.db.orders.rename("other") and export.db.other.rename("orders"), "`rename` event"),
        (lambda export: edit_manifest(export, cluster_id="other"), "another cluster"),
        (lambda export: edit_manifest(export, collection_uuid=None), "no change stream position"),
        (lambda export: edit_manifest(export, source_settings={"filter": {"a": 1}}), "`filter` was"),
        (skip_insert_event, "counts 21 documents, and the patched snapshot has 20"),
        (corrupt_data_file, "is corrupt"),
    ],
)
def test_unusable_base_causes_one_full_read(export_harness, db, run_partition, inject_fault, expected_reason):
    insert_orders(db)
    run_partition(export_harness, 0)
    inject_fault(export_harness)
    metadata = run_partition(export_harness, 1)
    assert metadata["read_mode"] == "full"
    assert expected_reason in metadata["full_read_reason"]
    assert_equals_source(export_harness, "2024-03-02")
    assert run_partition(export_harness, 1)["read_mode"] == "incremental"


@pytest.mark.parametrize(
    ("settings", "expected_reason"),
    [
        ({"source": {"filter": {"$expr": {"$lt": ["$total", "$$NOW"]}}}}, "$$NOW"),
        ({"source": {"pipeline": [{"$sort": {"total": -1}}]}}, "$sort"),
        ({"source": {"pipeline": [{"$group": {"_id": "$total"}}]}}, "one row per `_id`"),
        ({"mask": {"_id": "drop"}}, "`mask` covers `_id`"),
    ],
)
def test_query_that_cannot_be_patched_is_read_fully(export_harness, db, run_partition, settings, expected_reason):
    insert_orders(db)
    assert expected_reason in run_partition(export_harness, 0, **settings)["full_read_reason"]


def test_standalone_server_is_read_fully(use_server, tmp_path, run_partition):
    with start_mongod_process() as server:
        use_server(server)
        export = ExportHarness(connection.get_client("MONGO_URI").shop, tmp_path)
        insert_orders(export.db)
        assert "standalone" in run_partition(export, 0)["full_read_reason"]


@pytest.mark.parametrize("settings", [{"incremental": True}, {"outputs": ["changes"]}])
def test_dated_source_is_rejected(export_harness, settings):
    with pytest.raises(XferError, match="requires a source without `date_field`"):
        MongoExport(**export_harness.build_attributes(**settings))


def test_changes_has_one_row_per_changed_id(export_harness, db, run_partition):
    insert_orders(db)
    settings = {"incremental": False, "outputs": ["parquet", "changes"]}
    run_partition(export_harness, 0, **settings)
    for order_id, amount in [(1, 5), (2, 5), (2, -5)]:
        db.orders.update_one({"_id": order_id}, {"$inc": {"total": amount}})
    db.orders.insert_many([{"_id": 30, "total": 1}, {"_id": 31}])
    db.orders.delete_many({"_id": {"$in": [3, 31]}})
    run_partition(export_harness, 2, **settings)
    query = "SELECT _op, _id, total FROM read_parquet(?) ORDER BY _id"
    first_rows, rows = (
        duckdb.execute(query, [get_file_path(export_harness, "changes", day_index)]).fetchall() for day_index in (0, 2)
    )
    assert first_rows == [("insert", index, index) for index in range(20)]
    assert rows == [("update", 1, 6), ("delete", 3, None), ("insert", 30, 1)]

    pipeline = MongoExport(**export_harness.build_attributes(UNDATED_SOURCE, **settings))
    write_result = export_harness.get_partition("changes", "2024-03-03").manifest.write_result
    assert not pipeline.get_partition_rules("changes").find_source_change(FIRST_PARTITION + 2, write_result)
    run_partition(export_harness, 0, **settings)
    assert "has been rebuilt" in pipeline.get_partition_rules("changes").find_source_change(
        FIRST_PARTITION + 2, write_result
    )


@pytest.mark.parametrize(
    ("stage", "expected_message"),
    [({"$set": {"_op": 1}}, "has the field `_op`"), ({"$unset": "_id"}, "requires a unique `_id`")],
)
def test_changes_rejects_ambiguous_rows(export_harness, db, stage, expected_message):
    insert_orders(db)
    source = UNDATED_SOURCE | {"pipeline": [stage]}
    export_harness.assert_run_fails(
        expected_message, DailyPartition.get_today().key, source=source, outputs=["changes"]
    )


def apply_random_writes(orders, rng):
    for _ in range(rng.choice([0, 5, 20])):
        match, fields = {"_id": rng.randrange(60)}, {"total": rng.randrange(100), "open": rng.random() < 0.8}
        match rng.randrange(4):
            case 0:
                orders.update_one(match, {"$set": fields}, upsert=True)
            case 1:
                orders.replace_one(match, fields, upsert=True)
            case 2:
                orders.update_many({"total": {"$lt": fields["total"] // 4}}, {"$inc": {"total": 9}})
            case 3:
                orders.delete_one(match)


def test_thirty_days_of_writes_and_faults_produce_exact_snapshots_and_changes(monkeypatch, tmp_path, run_partition):
    rng, duckdb_connection, read_modes = Random(7), duckdb.connect(), []
    settings = {"source": {"filter": {"open": True}}, "outputs": ["parquet", "changes"]}
    with start_replica_set("--oplogSize", "1", "--syncdelay", "1") as server:
        monkeypatch.setenv("MONGO_URI", server.env["MONGO_URI"] + "&w=3&heartbeatFrequencyMS=500")
        client = connection.get_client("MONGO_URI")
        export = ExportHarness(client.shop, tmp_path)
        export.db.orders.insert_many({"_id": index, "total": index, "open": True} for index in range(40))
        for day_index in range(30):
            apply_random_writes(export.db.orders, rng)
            if day_index in (5, 19):
                with pymongo.MongoClient(*min(client.secondaries), directConnection=True) as secondary:
                    step_up_member(secondary)
            if day_index in (8, 22):  # the run fails after it writes the manifest, before it commits the data
                with monkeypatch.context() as patcher, pytest.raises(Exception, match="terminated"):
                    patcher.setattr(dataset, "_upload_batches", inject_commit_failure(dataset._upload_batches))
                    run_partition(export, day_index, **settings)
                apply_random_writes(export.db.orders, rng)
            if day_index == 12:
                roll_over_oplog(client)
            if day_index in (10, 26):  # the cursor is killed
                fail_point = {"failCommands": ["getMore"], "errorCode": 43}
                client.admin.command("configureFailPoint", "failCommand", mode={"times": 3}, data=fail_point)
                export.db.orders.update_many({}, {"$inc": {"total": 1}})
            metadata = run_partition(export, day_index, **settings)
            read_modes.append(metadata.get("full_read_reason", metadata["read_mode"]))
            if day_index < 19:  # each member truncates its own oplog, and the next primary may not have done so yet
                assert export.get_check_evaluation("oplog_covers_schedule").passed == (day_index < 12)
            assert_equals_source(export, (FIRST_PARTITION + day_index).key, [{"$match": {"open": True}}])

            snapshot_query = (
                f"SELECT * FROM read_parquet('{get_file_path(export, 'parquet', day_index)}', hive_partitioning=false)"
            )
            duckdb_connection.execute(f"CREATE TABLE IF NOT EXISTS customers AS {snapshot_query} LIMIT 0")
            duckdb_connection.execute(f"SET VARIABLE changes_file = '{get_file_path(export, 'changes', day_index)}'")
            duckdb_connection.execute(MERGE_STATEMENT)
            assert (
                duckdb_connection.sql("FROM customers ORDER BY _id").fetchall()
                == duckdb_connection.sql(f"{snapshot_query} ORDER BY _id").fetchall()
            )
    assert {day_index: mode for day_index, mode in enumerate(read_modes) if mode != "incremental"} == {
        0: "no snapshot is stored",
        12: "the oplog no longer has all changes since the rows were read",
    }


def inject_commit_failure(upload_batches):
    def terminate_run():
        raise XferError("terminated")

    def upload_without_commit(header, batches, upload, write_result, *arguments):
        if "cluster_time" in write_result.metadata:
            upload.commit = terminate_run
        return upload_batches(header, batches, upload, write_result, *arguments)

    return upload_without_commit
