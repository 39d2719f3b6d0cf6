import re
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import bson
import pytest
from bson import Code, DatetimeMS, Decimal128, Int64, MinKey, Regex, Timestamp
from bson.raw_bson import RawBSONDocument

from xfer_assets.datasets import staging
from xfer_assets.datasets.dataset import Dataset
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.engine.progress import ExecutionLimits, ProgressTracker
from xfer_assets.formats import bson as bson_format
from xfer_assets.pipelines.mongo_export import restore as restore_module
from xfer_assets.pipelines.mongo_export.plan import plan_export
from xfer_assets.stores.mongo.connection import Namespace
from xfer_assets.stores.mongo.reader import CollectionReader
from xfer_assets.stores.objects import parse_location
from xfer_assets_tests.support.docs import extract_code_blocks

PARTITION = DailyPartition.from_key("2024-03-01")
NOON_UTC = datetime(2024, 3, 1, 12, tzinfo=UTC)
RANGE_OPTIONS = ["--from", PARTITION, "--through", PARTITION + 1]


@pytest.fixture
def export_partition(db, tmp_path):
    def export_partition(partition=PARTITION, collection="orders", destination=tmp_path):
        plan = plan_export(
            CollectionReader(Namespace("MONGO_URI", db.name, collection), "at"), ExecutionLimits(), partition
        )
        dataset = Dataset(parse_location(str(destination)) / "orders/raw")
        dataset.write(partition, plan, bson_format.BsonFormat(), "gzip", ProgressTracker(ExecutionLimits(1)))

    return export_partition


@pytest.fixture
def run_restore(db, run_xfer, tmp_path):
    def run_restore(*arguments, expect_success=True):
        day_options = [] if "--from" in arguments else ["--day", PARTITION]
        command_result = run_xfer(
            "restore", tmp_path / "orders", *day_options, "--to", f"{db.name}.restored", *arguments
        )
        assert (command_result.exit_code == 0) == expect_success, command_result.output
        assert not [collection_name for collection_name in db.list_collection_names() if "_xfer" in collection_name]
        return command_result.output

    return run_restore


def insert_orders(db, ids, day_offset=0, **fields):
    db.orders.insert_many({"_id": document_id, "at": NOON_UTC + timedelta(day_offset), **fields} for document_id in ids)


def read_raw_documents(collection):
    return [document.raw for document in collection.with_options(bson.CodecOptions(RawBSONDocument)).find()]


def get_options_and_indexes(collection):
    indexes = sorted(map(dict, collection.list_indexes()), key=lambda index: index["name"])
    return collection.options(), indexes


def test_restored_documents_are_byte_identical(db, export_partition, run_restore, force_worker_pool):
    edge_case_fields = {"v": {"$date": "soon"}, "t": Timestamp(0, 0), "a.b": Int64(1), "nan": float("nan")}
    edge_case_fields |= {"max_date": DatetimeMS(2**62), "d": Decimal128("1.10"), "k": MinKey(), "c": Code("f", {})}
    documents = [{"_id": index, "at": NOON_UTC, **edge_case_fields} for index in range(500)]
    db.command({"insert": "orders", "documents": documents, "bypassEmptyTsReplacement": True})
    export_partition()
    assert "ok 1 day, 500 rows" in run_restore("--workers", 2)
    assert sorted(read_raw_documents(db.restored)) == sorted(map(bson.encode, documents))


def test_restore_fails_if_server_would_replace_empty_timestamp(db, export_partition, run_restore, monkeypatch):
    document = {"_id": 7, "at": NOON_UTC, "t": Timestamp(0, 0)}
    db.command({"insert": "orders", "documents": [document], "bypassEmptyTsReplacement": True})
    export_partition()
    monkeypatch.setattr(staging, "BYPASS_EMPTY_TIMESTAMP_OPTION", "unsupportedOption")
    assert "Field 't' of the document with _id 7 is Timestamp(0, 0)" in run_restore(expect_success=False)
    assert "restored" not in db.list_collection_names()


def test_restore_recreates_options_and_indexes(db, export_partition, run_restore):
    db.create_collection("orders", collation={"locale": "de", "strength": 2})
    insert_orders(db, range(3), name="old")
    validator = {"name": {"$regex": "^new", "$ne": "newt"}, "x": {"$not": Regex("a", "i")}}
    db.command("collMod", "orders", validator=validator | {"n": {"$type": "long", "$gt": Int64(1)}})
    db.orders.create_index([("name", 1), ("at", -1)], hidden=True)
    db.orders.create_index("sku", unique=True, partialFilterExpression={"at": {"$lt": NOON_UTC}})
    for keys in ("code", [("name", "text")], [("location", "2dsphere")], "extra.$**"):
        db.orders.create_index(keys, collation={"locale": "simple"})
    export_partition()
    run_restore()
    assert get_options_and_indexes(db.restored) == get_options_and_indexes(db.orders)
    assert read_raw_documents(db.restored) == read_raw_documents(db.orders)
    run_restore("--replace", "--no-indexes")
    assert list(db.restored.index_information()) == ["_id_"]


@pytest.mark.parametrize("is_clustered", [False, True])
def test_ttl_rule_is_restored_only_with_keep_ttl(db, export_partition, run_restore, is_clustered):
    ttl_option = {"expireAfterSeconds": 10**9}
    if is_clustered:
        db.create_collection("orders", clusteredIndex={"key": {"_id": 1}, "unique": True}, **ttl_option)
    else:
        db.orders.create_index("at", **ttl_option)
    insert_orders(db, range(3))
    export_partition()
    output = run_restore()
    assert "expireAfterSeconds" not in str(get_options_and_indexes(db.restored))
    db.command(bson.json_util.loads(output.partition("runCommand(")[2].splitlines()[0][:-1]))
    assert get_options_and_indexes(db.restored) == get_options_and_indexes(db.orders)
    assert "Warning" not in run_restore("--replace", "--keep-ttl")
    assert get_options_and_indexes(db.restored) == get_options_and_indexes(db.orders)


def test_capped_collection_preserves_order_and_rejects_overflow(db, export_partition, run_restore, force_worker_pool):
    db.create_collection("orders", capped=True, size=10**6, max=300)
    insert_orders(db, range(300, 0, -1))
    export_partition()
    run_restore()
    assert (read_raw_documents(db.restored), get_options_and_indexes(db.restored)) == (
        read_raw_documents(db.orders),
        get_options_and_indexes(db.orders),
    )
    insert_orders(db, [301], day_offset=1)
    export_partition(PARTITION + 1)
    assert "exceed the capped size" in run_restore(*RANGE_OPTIONS, "--replace", expect_success=False)


@pytest.mark.parametrize("extra_options", [{}, {"collation": {"locale": "de"}}])
def test_time_series_is_restored_as_time_series(db, export_partition, run_restore, extra_options):
    timeseries_options = {"timeField": "at", "metaField": "sensor", "granularity": "hours"}
    db.create_collection("orders", timeseries=timeseries_options, expireAfterSeconds=10**9, **extra_options)
    insert_orders(db, [1, 1, 2], sensor="a", v=1.5)
    empty_timestamp_documents = [{"_id": 3, "at": NOON_UTC, "t": Timestamp(0, 0)}]
    db.command({"insert": "orders", "documents": empty_timestamp_documents, "bypassEmptyTsReplacement": True})
    db.orders.create_index("v")
    export_partition()
    run_restore("--keep-ttl")
    assert "is not empty. Restore under another name, pass --merge" in run_restore(expect_success=False)
    run_restore("--keep-ttl", "--replace")
    assert list(db.restored.find().sort("_id")) == list(db.orders.find().sort("_id"))
    assert get_options_and_indexes(db.restored) == get_options_and_indexes(db.orders)
    db.restored.drop()
    db.restored.insert_one({})
    assert "different `timeseries` options" in run_restore("--replace", expect_success=False)


def test_view_is_restored_as_collection(db, export_partition, run_restore):
    insert_orders(db, range(4))
    db.create_collection("filtered", viewOn="orders", pipeline=[{"$match": {"_id": {"$gt": 1}}}])
    export_partition(collection="filtered")
    run_restore()
    assert (db.restored.options(), read_raw_documents(db.restored)) == ({}, read_raw_documents(db.filtered))


def test_non_empty_collection_is_replaced_only_with_replace_option(db, export_partition, run_restore, monkeypatch):
    insert_orders(db, range(3))
    export_partition()
    db.create_collection("restored")
    run_restore()
    db.restored.insert_one({"_id": "existing"})
    assert "pass --replace" in run_restore(expect_success=False)
    assert db.restored.count_documents({}) == 4
    output = run_restore("--replace", expect_success=False)
    assert f"discard the 4 documents of {db.name}.restored, and restore 3" in output
    assert db.restored.count_documents({}) == 4
    assert "--replace discards 4 documents" in run_restore("--replace", "--allow-shrink")
    assert read_raw_documents(db.restored) == read_raw_documents(db.orders)
    assert "--replace discards 3 documents" in run_restore("--replace")

    db.restored.drop()
    monkeypatch.setattr(restore_module, "verify_partition", lambda *_: db.restored.insert_one({"_id": "concurrent"}))
    assert "is not empty" in run_restore(expect_success=False)
    assert list(db.restored.find()) == [{"_id": "concurrent"}]


def test_range_restore_requires_all_partitions_and_unique_ids(db, export_partition, run_restore):
    insert_orders(db, [1, 2], v="old")
    export_partition()
    assert "no committed export of 2024-03-02" in run_restore(*RANGE_OPTIONS, expect_success=False)
    db.orders.delete_one({"_id": 2})
    insert_orders(db, [2, 3], day_offset=1, v="new")
    export_partition(PARTITION + 1)
    assert "Pass --keep-newest" in run_restore(*RANGE_OPTIONS, expect_success=False)
    assert "1 superseded" in run_restore(*RANGE_OPTIONS, "--keep-newest")
    assert {document["_id"]: document["v"] for document in db.restored.find()} == {1: "old", 2: "new", 3: "new"}
    db.restored.insert_one({"_id": 4})
    assert "and restore 3" in run_restore(*RANGE_OPTIONS, "--keep-newest", "--replace", expect_success=False)


def test_restore_writes_nothing_to_stderr(db, export_partition, tmp_path):
    insert_orders(db, [1])
    export_partition()
    arguments = [tmp_path / "orders", "--day", PARTITION.key, "--to", f"{db.name}.restored"]
    process = subprocess.run([sys.executable, "-m", "xfer_assets", "restore", *arguments], capture_output=True)
    assert (process.returncode, process.stderr) == (0, b"")


def test_corrupt_file_does_not_modify_target(db, export_partition, run_restore, tmp_path):
    insert_orders(db, range(50))
    export_partition()
    db.restored.insert_one({"_id": "existing"})
    data_path = tmp_path / f"orders/raw/dt={PARTITION}/orders.bson.gz"
    content = bytearray(data_path.read_bytes())
    content[len(content) // 2] ^= 1
    data_path.write_bytes(content)
    assert "corrupt" in run_restore("--replace", expect_success=False)
    assert list(db.restored.find()) == [{"_id": "existing"}]


@pytest.mark.parametrize("manifest_key", ["sha256", "rows"])
def test_manifest_mismatch_does_not_modify_target(db, export_partition, run_restore, tmp_path, manifest_key):
    insert_orders(db, range(50))
    export_partition()
    [manifest_path] = (tmp_path / f"orders/raw/dt={PARTITION}").glob("_manifest-*.json")
    incorrect_value = '"' + "0" * 64 + '"' if manifest_key == "sha256" else 49
    manifest_text, replacement_count = re.subn(
        rf'"{manifest_key}": ?("\w+"|\d+)', f'"{manifest_key}": {incorrect_value}', manifest_path.read_text()
    )
    assert replacement_count == 1
    manifest_path.write_text(manifest_text)
    assert "corrupt" in run_restore(expect_success=False)
    assert "restored" not in db.list_collection_names()


def test_killed_restore_does_not_modify_target_and_rerun_drops_staging(db, export_partition, run_restore, tmp_path):
    insert_orders(db, range(50))
    export_partition()
    db.restored.insert_one({"_id": "existing"})
    fail_point = {"failCommands": ["insert"], "blockConnection": True, "blockTimeMS": 1000}
    fail_point |= {"errorCode": 8, "appName": "xfer-assets"}
    admin = db.client.admin
    initial_entry_count = admin.command("configureFailPoint", "failCommand", mode={"times": 1}, data=fail_point)[
        "count"
    ]
    arguments = [tmp_path / "orders", "--day", PARTITION.key, "--to", f"{db.name}.restored", "--replace"]
    with subprocess.Popen([sys.executable, "-m", "xfer_assets", "restore", *arguments]) as process:
        wait_options = {"timesEntered": initial_entry_count + 1, "maxTimeMS": 60_000}
        admin.command("waitForFailPoint", "failCommand", **wait_options)
        process.kill()
    assert list(db.restored.find()) == [{"_id": "existing"}]
    assert any("_xfer_staging" in name for name in db.list_collection_names())
    run_restore("--replace")
    assert read_raw_documents(db.restored) == read_raw_documents(db.orders)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--day", PARTITION, "--to", "orders"], "such as shop.orders"),
        (["--from", PARTITION, "--to", PARTITION, "--to", "a.b"], "--through"),
        (["--all", "--day", PARTITION, "--to", "a.b"], "Specify one of"),
        (["--to", "a.b"], "Specify one of"),
        (["--latest", "--merge", "--replace", "--to", "a.b"], "omit --replace"),
        (["--latest", "--allow-transformed", "--to", "a.b"], "requires --merge"),
        (["--day", PARTITION, "--to", "a.b"], "No raw export exists under"),
    ],
)
def test_invalid_arguments_print_error_message(run_xfer, tmp_path, arguments, message):
    command_result = run_xfer("restore", tmp_path, *arguments)
    assert command_result.exit_code != 0
    assert message in command_result.output


def test_documented_examples_succeed(db, export_partition, s3, run_xfer):
    for day_offset in range(7):
        insert_orders(db, [day_offset], day_offset=day_offset)
        export_partition(PARTITION + day_offset, destination=f"{s3}/exports")
    db.orders.delete_one({"_id": 3})
    script = "".join(extract_code_blocks("docs/restore.md", "sh")).replace("2026-12", "2024-03")
    for line in script.replace("s3://lake", s3).replace("shop.", f"{db.name}.").splitlines():
        command_result = run_xfer(*line.split()[1:])
        assert command_result.exit_code == 0, command_result.output
    document_counts = [db[name].count_documents({}) for name in ("orders_1201", "orders_week", "orders_copy", "orders")]
    assert document_counts == [1, 7, 7, 7]
