"""Tests of `xfer restore --merge`, `--all` and `--latest`."""

import subprocess
import sys
from datetime import UTC, datetime, timedelta

import pytest
from bson import ObjectId, Timestamp, encode

from xfer_assets import MongoExport
from xfer_assets.datasets.dataset import Dataset
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.engine.progress import ExecutionLimits, ProgressTracker
from xfer_assets.errors import TransientError
from xfer_assets.formats.bson import BsonFormat
from xfer_assets.pipelines.mongo_export import coverage, restore_merge
from xfer_assets.stores.objects import parse_location

FIRST_PARTITION = DailyPartition.get_today() - 4


def get_noon_time(day_index):
    return (FIRST_PARTITION + day_index).start + timedelta(hours=12)


@pytest.fixture
def export_partitions(db, tmp_path):
    """Return a function that writes `raw` partitions as MongoExport does, without the cost of a Dagster run."""

    def export_partitions(*day_indexes, mask=None, **source):
        source = {"database": db.name, "collection": "orders", "date_field": "at"} | source
        export = MongoExport(
            name="orders", start_date=FIRST_PARTITION.key, source=source, destination="lake", mask=mask or {}
        )
        for partition in (FIRST_PARTITION + index for index in day_indexes):
            reader = export._create_reader(partition)
            plan = export._plan_raw_partition(
                reader, partition, False, coverage.CoverageRecorder(reader, FIRST_PARTITION, [])
            )
            dataset = Dataset(parse_location(str(tmp_path / "orders/raw")))
            tracker = ProgressTracker(ExecutionLimits(1))
            plan.run_passes(lambda plan: dataset.write(partition, plan, BsonFormat(), "gzip", tracker), tracker)  # noqa: B023

    return export_partitions


@pytest.fixture
def run_restore(db, run_xfer, tmp_path):
    def run_restore(*arguments, target="orders", exit_code=0):
        command_result = run_xfer("restore", tmp_path / "orders", "--to", f"{db.name}.{target}", *arguments)
        assert command_result.exit_code == exit_code, command_result.output
        return command_result.output

    return run_restore


def read_versions(collection):
    return {document["_id"]: document["version"] for document in collection.find()}


def test_merge_inserts_only_missing_documents(db, export_partitions, run_restore, force_worker_pool):
    document_ids = [*range(100), None, "", {"a": 1}, ObjectId(), 2.5]
    documents = [
        {"_id": document_id, "at": get_noon_time(index % 2), "t": Timestamp(0, 0)}
        for index, document_id in enumerate(document_ids)
    ]
    db.command({"insert": "orders", "documents": documents, "bypassEmptyTsReplacement": True})
    db.orders.create_index("at")
    export_partitions(0, 1)
    db.orders.delete_many({"_id": {"$nin": [0, 1, None]}})
    db.orders.drop_index("at_1")
    live_documents = [{"_id": 2.0, "is_edited": True}, {"_id": "new"}]
    db.orders.insert_many(live_documents)
    collection_info = list(db.list_collections())
    assert "ok 2 days, 101 inserted, 4 already present," in run_restore("--all", "--merge", "--workers", 2)
    assert sorted(map(encode, db.orders.find())) == sorted(map(encode, documents[:2] + documents[3:] + live_documents))
    assert (list(db.list_collections()), list(db.orders.index_information())) == (collection_info, ["_id_"])
    assert "0 inserted, 105 already present," in run_restore("--all", "--merge", "--workers", 1)


def test_constraint_violations_are_rejected_by_id(db, export_partitions, run_restore):
    db.create_collection("orders", collation={"locale": "en", "strength": 2})
    db.orders.insert_many(
        {"_id": document_id, "at": get_noon_time(0), "sku": document_id, "total": 1} for document_id in "abcd"
    )
    db.orders.insert_many(
        {"_id": document_id, "at": get_noon_time(0), "sku": document_id, "total": -1} for document_id in "ef"
    )
    export_partitions(0)
    db.orders.delete_many({"_id": {"$ne": "f"}})
    db.orders.insert_many([{"_id": "other", "sku": "a"}, {"_id": "B", "sku": "b"}])
    db.orders.create_index("sku", unique=True)
    db.command("collMod", "orders", validator={"total": {"$gt": 0}})
    output = run_restore("--latest", "--merge", exit_code=1)
    assert "FAILED 1 day, 2 inserted, 2 already present, 2 rejected" in output
    duplicate_key_line, validation_line = (line for line in output.splitlines() if line.startswith("Rejected"))
    assert duplicate_key_line.startswith('Rejected _id "a": E11000') and "sku_1" in duplicate_key_line
    assert validation_line.startswith('Rejected _id "e": Document failed validation') and "total" in validation_line
    assert sorted(db.orders.distinct("_id")) == ["B", "c", "d", "f", "other"]


def test_duplicate_id_is_restored_from_the_most_recently_read_version(db, export_partitions, run_restore):
    def move_document(document_id, day_index):
        db.orders.update_one({"_id": document_id}, {"$set": {"at": get_noon_time(day_index)}, "$inc": {"version": 1}})

    day_indexes_by_id = {"later": 0, "earlier": 3, "retained": 0, "unchanged": 0}
    db.orders.insert_many(
        {"_id": document_id, "at": get_noon_time(day_index), "version": 1}
        for document_id, day_index in day_indexes_by_id.items()
    )
    db.orders.insert_many([{"_id": "undated"}, *({"at": get_noon_time(-1)} for _ in range(2))])
    export_partitions(0, 3)
    for document_id, day_index in ("later", 4), ("earlier", 1), ("retained", 1):
        move_document(document_id, day_index)
    export_partitions(1)
    db.orders.delete_one({"_id": "retained"})
    export_partitions(0, 4)  # day 0 now retains version 1, and was read after day 1, which has version 2
    expected = {"later": 2, "earlier": 2, "retained": 2, "unchanged": 1}

    output = run_restore("--all", target="copy")
    assert read_versions(db.copy) == expected
    assert "2 superseded" in output and "Included: 1 retained document," in output
    assert f"in no partition: 3 (1 undated, 2 before start_date {FIRST_PARTITION})" in output
    assert (
        f"(not exported, or expired): {FIRST_PARTITION + 2}.\n" in output
        and f"are absent: {FIRST_PARTITION + 4}.\n" in output
    )

    db.create_collection("live", validator={"$or": [{"_id": {"$ne": "earlier"}}, {"version": 1}]})
    output = run_restore("--all", "--merge", target="live", exit_code=1)
    assert "3 inserted, 0 already present, 1 rejected, 2 superseded" in output
    assert read_versions(db.live) == {"later": 2, "retained": 2, "unchanged": 1}

    output = run_restore("--latest", target="latest")
    assert read_versions(db.latest) == {"later": 2}
    assert (
        f"Stored days that are not restored: {FIRST_PARTITION} to {FIRST_PARTITION + 1}, {FIRST_PARTITION + 3}.\n"
        in output
    )


def test_unique_index_violation_by_retained_document_reports_hint(db, export_partitions, run_restore):
    db.orders.create_index("sku", unique=True)
    for _ in range(2):
        db.orders.delete_many({})
        db.orders.insert_one({"at": get_noon_time(0), "sku": "a"})
        export_partitions(0)
    assert "pass --no-indexes" in run_restore("--all", target="copy", exit_code=1)
    assert "ok 1 day, 2 rows" in run_restore("--all", "--no-indexes", target="copy")


def test_truncated_count_is_a_lower_bound(db, export_partitions, run_restore, monkeypatch):
    monkeypatch.setattr(coverage, "MAX_DOCUMENT_COUNT", 2)
    db.orders.insert_many({"at": get_noon_time(-1), "total": 1} for _ in range(3))
    export_partitions(1, filter={"total": 1})
    output = run_restore("--all", "--merge")
    assert "at least 2 (0 undated, at least 2 before" in output and "The export has a `filter`" in output
    assert f"expired): {FIRST_PARTITION}, {FIRST_PARTITION + 2} to {FIRST_PARTITION + 3}." in output


def test_all_reads_earlier_snapshots_only_with_keep_newest(db, export_partitions, run_restore):
    db.orders.insert_many([{"_id": "deleted", "version": 1}, {"_id": "edited", "version": 1}])
    export_partitions(0, date_field=None)
    db.orders.delete_one({"_id": "deleted"})
    db.orders.update_many({}, {"$inc": {"version": 1}})
    export_partitions(2, date_field=None)
    db.orders.delete_many({})
    output = run_restore("--all", "--merge")
    assert read_versions(db.orders) == {"edited": 2}
    assert f"Snapshots that are not restored: {FIRST_PARTITION}." in output and "in no partition: 0" in output
    assert "deleted between them" in run_restore("--all", "--keep-newest", target="union")
    assert read_versions(db.union) == {"deleted": 1, "edited": 2}


def test_merge_warning_names_each_ttl_index_and_its_expired_count(db, export_partitions, run_restore):
    now = datetime.now(UTC)
    db.orders.insert_many(
        {"_id": ObjectId.from_datetime(seen_at), "at": get_noon_time(0), "seen_at": seen_at, "is_guest": is_guest}
        for seen_at, is_guest in [(get_noon_time(0), True), (get_noon_time(1), False), (now, True)]
    )
    export_partitions(0)
    db.live.create_index("seen_at", expireAfterSeconds=3600, partialFilterExpression={"is_guest": True})
    db.live.create_index("at", expireAfterSeconds=10**8)
    output = run_restore("--all", "--merge", target="live")
    assert "'seen_at_1' (seen_at, expireAfterSeconds 3600) deletes 1 of the inserted" in output
    assert "'at_1' (at, expireAfterSeconds 100000000) applies" in output
    db.create_collection("clustered", clusteredIndex={"key": {"_id": 1}, "unique": True}, expireAfterSeconds=3600)
    assert "3600) deletes 2 of the inserted" in run_restore("--all", "--merge", target="clustered")


@pytest.mark.parametrize(
    ("settings", "message", "is_allowed"),
    [
        ({"mask": {"email": "hash"}}, "`mask` email (hash)", True),
        ({"projection": ["at"]}, "`projection`", True),
        ({"pipeline": [{"$unset": "email"}]}, "`pipeline`", True),
        ({"mask": {"_id": "hash"}}, "`mask` covers `_id`", False),
        ({"projection": {"_id": 0}}, "`projection`", False),
    ],
)
def test_transformed_documents_are_rejected(
    db, export_partitions, run_restore, monkeypatch, settings, message, is_allowed
):
    monkeypatch.setenv("XFER_MASK_KEY", "0123456789abcdef" * 4)
    db.orders.insert_one({"at": get_noon_time(0), "email": "ada@example.com"})
    export_partitions(0, **settings)
    db.orders.delete_many({})
    assert message in run_restore("--all", "--merge", exit_code=1)
    assert db.orders.count_documents({}) == 0
    run_restore("--all", "--merge", "--allow-transformed", exit_code=int(not is_allowed))
    assert db.orders.count_documents({}) == is_allowed


def test_unsupported_target_or_corrupt_file_inserts_nothing(db, export_partitions, run_restore, tmp_path):
    db.orders.insert_many({"at": get_noon_time(index)} for index in range(2))
    export_partitions(0, 1)
    db.create_collection("capped", capped=True, size=4096)
    db.create_collection("series", timeseries={"timeField": "at"})
    db.create_collection("live")
    path = tmp_path / f"orders/raw/dt={FIRST_PARTITION}/orders.bson.gz"
    path.write_bytes(path.read_bytes()[::-1])
    messages = {"capped": "is capped", "series": "is a timeseries", "order": "omit --merge", "live": "is corrupt"}
    for target, message in messages.items():
        assert message in run_restore("--all", "--merge", target=target, exit_code=1)
        assert db[target].count_documents({}) == 0


def test_counts_are_exact_after_lost_reply_and_concurrent_insert(db, export_partitions, run_restore, monkeypatch):
    db.orders.insert_many({"_id": index, "at": get_noon_time(0)} for index in range(4))
    export_partitions(0)
    db.orders.delete_many({})
    insert_batch, row_counts = restore_merge.validate_and_insert_batch, []

    def insert_with_faults(namespace, options, batch):
        row_counts.append(batch.row_count)
        if len(row_counts) == 3:
            db.orders.insert_one({"_id": 3, "is_concurrent": True})
        write_errors = insert_batch(namespace, options, batch)
        if len(row_counts) == 1:
            raise TransientError("The reply was lost")
        return write_errors

    monkeypatch.setattr(restore_merge, "BATCH_ROW_COUNT", 2)
    monkeypatch.setattr(restore_merge, "validate_and_insert_batch", insert_with_faults)
    assert "ok 1 day, 3 inserted, 1 already present" in run_restore("--all", "--merge")
    assert row_counts == [2, 2, 2] and db.orders.find_one(3)["is_concurrent"]


def test_killed_merge_of_database_collection_converges(db, run_xfer, write_pipeline_file, tmp_path):
    db.orders.insert_many([*({"_id": index, "at": get_noon_time(index % 2)} for index in range(6)), {"_id": "undated"}])
    attributes = {
        "name": "shop",
        "start_date": FIRST_PARTITION.key,
        "source": {"database": db.name},
        "destination": "lake",
    }
    path = write_pipeline_file(("MongoDatabaseExport", attributes | {"collections": {"orders": {"date_field": "at"}}}))
    assert (
        run_xfer(
            "run", path, "--from", FIRST_PARTITION, "--to", FIRST_PARTITION + 1, "--select", "shop/orders/raw"
        ).exit_code
        == 0
    )
    expected = list(db.orders.find({"at": {"$exists": True}}))
    db.orders.delete_many({})
    arguments = ["restore", tmp_path / "lake/shop/orders", "--all", "--merge", "--to", f"{db.name}.orders"]
    fail_point = {"failCommands": ["insert"], "blockConnection": True, "blockTimeMS": 1000, "errorCode": 8}
    admin = db.client.admin
    entry_count = admin.command("configureFailPoint", "failCommand", mode={"skip": 1}, data=fail_point)["count"]
    try:
        with subprocess.Popen([sys.executable, "-m", "xfer_assets", *arguments]) as process:
            admin.command("waitForFailPoint", "failCommand", timesEntered=entry_count + 1, maxTimeMS=60_000)
            process.kill()
    finally:
        admin.command("configureFailPoint", "failCommand", mode="off")
    assert db.orders.count_documents({}) == 3
    output = run_xfer(*arguments).output
    assert "ok 2 days, 3 inserted, 3 already present" in output and "1 (1 undated, 0 before" in output
    assert list(db.orders.find().sort("_id")) == expected
