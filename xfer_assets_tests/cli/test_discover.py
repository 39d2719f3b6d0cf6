"""Tests of `xfer discover`."""

from datetime import UTC, datetime, timedelta

import pymongo
import yaml

from xfer_assets import load_pipelines
from xfer_assets.demo.servers.mongod import start_mongod_process
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.pipelines.mongo_export import discover
from xfer_assets.pipelines.mongo_export.personal_fields import find_personal_fields

FIRST_PARTITION = DailyPartition.get_today() - 5
NOON = FIRST_PARTITION.start + timedelta(hours=12)


def discover_attributes(run_xfer, database, tmp_path):
    command_result = run_xfer("discover", database, "--destination", tmp_path / "lake")
    assert command_result.exit_code == 0, command_result.output
    (tmp_path / "shop.yaml").write_text(command_result.output)
    return command_result.output, yaml.safe_load(command_result.output)["attributes"]


def test_output_runs_with_only_the_read_role(run_xfer, tmp_path, monkeypatch):
    with start_mongod_process("--auth") as server:
        address = f"127.0.0.1:{server.port}"
        with pymongo.MongoClient(address) as client:
            client.admin.command("createUser", "root", pwd="root-password", roles=["root"])
        with pymongo.MongoClient(f"mongodb://root:root-password@{address}") as client:
            client.shop.command("createUser", "reader", pwd="reader-password", roles=["read"])
            client.shop.orders.insert_one({"created_at": NOON, "buyer": {"contact": "ada@example.com"}})
            client.shop.orders.create_index("created_at")
            client.shop.customers.insert_one({"firstName": "Lovelace", "password": "opensesame"})
            client.shop.create_collection("recent", viewOn="orders", pipeline=[])
        monkeypatch.setenv("MONGO_URI", f"mongodb://reader:reader-password@{address}/shop")
        yaml_text, attributes = discover_attributes(run_xfer, "shop", tmp_path)
        assert attributes["start_date"] == FIRST_PARTITION.key
        assert attributes["collections"] == {
            "customers": {"date_field": None},
            "orders": {"date_field": "created_at"},
            "recent": None,
        }
        assert "# mask: {buyer.contact: hash}" in yaml_text and "# mask: {firstName: hash, password: drop}" in yaml_text
        assert not any(
            sensitive_value in yaml_text for sensitive_value in ("ada@", "Lovelace", "opensesame", "reader-password")
        )
        monkeypatch.setenv("XFER_MASK_KEY", "0123456789abcdef" * 4)
        (tmp_path / "shop.yaml").write_text(yaml_text.replace("# mask:", "mask:"))
        command_result = run_xfer("run", tmp_path / "shop.yaml", "--from", FIRST_PARTITION, "--to", "today")
        assert command_result.exit_code == 0 and "Warning" not in command_result.output, command_result.output
        assert (tmp_path / f"lake/shop/orders/parquet/dt={FIRST_PARTITION}/orders.parquet").exists()
        assert "Check the user's roles" in run_xfer("discover", "other", "--destination", "lake").output


def test_incremental_is_proposed_for_undated_collection_with_change_stream(db, run_xfer, tmp_path):
    db.create_collection("log", capped=True, size=4096)
    db.customers.insert_one({})
    db.orders.insert_one({"created_at": NOON})
    db.orders.create_index("created_at")
    collections = discover_attributes(run_xfer, db.name, tmp_path)[1]["collections"]
    assert [collection_name for collection_name, settings in collections.items() if settings.get("incremental")] == [
        "customers"
    ]


def test_date_field_is_proposed_only_if_verified(db, run_xfer, tmp_path):
    last_values = {
        "text": "1 December 2026",
        "null": None,
        "array": [NOON, NOON],
        "unix_epoch": datetime(1970, 1, 1, tzinfo=UTC),
    }
    last_values |= {"future": NOON + timedelta(30), "valid": NOON}
    for collection_name, last_value in last_values.items():
        db[collection_name].insert_many([{"at": NOON}, {"at": last_value}])
        db[collection_name].create_index("at")
    for collection_name in ("unindexed", "partial", "sparse", "mutable"):
        db[collection_name].insert_one({"at": NOON, "updated_at": NOON})
    db.sparse.insert_one({})
    db.sparse.create_index("at", sparse=True)
    db.partial.create_index("at", partialFilterExpression={"paid": True})
    db.mutable.create_index("updated_at")
    db.create_collection("empty").create_index("at")
    db.create_collection("series", timeseries={"timeField": "at"}).insert_one({"at": NOON})
    yaml_text, attributes = discover_attributes(run_xfer, db.name, tmp_path)
    assert len(attributes["collections"]) == 12
    assert {
        collection_name for collection_name, settings in attributes["collections"].items() if settings["date_field"]
    } == {
        "valid",
        "series",
    }
    assert yaml_text.count("at is indexed, but is not a date in every document") == 3


def test_date_field_is_not_proposed_after_query_timeout(db, run_xfer, tmp_path, monkeypatch):
    db.orders.insert_one({"at": NOON})
    db.orders.create_index("at")
    monkeypatch.setattr(discover, "QUERY_TIMEOUT_SECONDS", 1e-6)
    assert (
        "date_field: null  # a daily snapshot: at was not verified"
        in discover_attributes(run_xfer, db.name, tmp_path)[0]
    )


def test_special_characters_in_names_are_quoted(db, run_xfer, tmp_path):
    collection_names = [
        "no",
        "010",
        "null",
        "<<",
        "a: b #c",
        "a\nb",
        "a-b",
        "a.b",
        "a_b",
        "A_b",
        "注文",
        "filter",
        "{{ env.HOME }}",
    ]
    field_name = "{{ env }}{% raw %}\n: x"
    database = db.client[db.name + "{{1}}"]
    try:
        for collection_name in collection_names:
            database[collection_name].insert_one({field_name: NOON})
        database.filter.create_index(field_name)
        discover_attributes(run_xfer, database.name, tmp_path)
    finally:
        db.client.drop_database(database)
    [pipeline] = load_pipelines(tmp_path / "shop.yaml")
    sources = {member.source.collection: member.source for member in pipeline.get_members()}
    assert set(sources) == set(collection_names)
    assert (sources["filter"].database, sources["filter"].date_field) == (database.name, field_name)


def test_missing_database_is_an_error(db, run_xfer):
    db.orders.insert_one({})
    command_result = run_xfer("discover", db.name + "x", "--destination", "lake")
    assert command_result.exit_code == 1 and f"Did you mean '{db.name}'" in command_result.output


def test_personal_field_paths_contain_no_data_keys():
    documents = [
        {"shares": {"ada@example.com": 1}, "users": {f"u{index}": {"phone": "1"}}, "has_email": True, "name": "pen"}
        | {"contacts": [{"email": "x"}]}
        for index in range(60)
    ]
    assert find_personal_fields(documents) == {"shares": "drop", "users": "drop", "contacts.email": "hash"}


def test_date_format_is_proposed_for_text_and_epoch_numbers(db, run_xfer, tmp_path):
    epoch_seconds = int(NOON.timestamp())
    values_by_collection = {
        "iso": [NOON.isoformat(), f"{FIRST_PARTITION}T01:00:00+09:00", NOON],
        "epoch_seconds": [epoch_seconds, epoch_seconds + 0.5],
        "epoch_millis": [epoch_seconds * 1000],
        "both_units": [epoch_seconds, epoch_seconds * 1000],
        "invalid_text": [NOON.isoformat(), "2026-02-30"],
        "small_numbers": [1, 2],
    }
    for collection_name, date_values in values_by_collection.items():
        db[collection_name].insert_many({"createdAt": date_value} for date_value in date_values)
        db[collection_name].create_index("createdAt")
    db.phone_numbers.insert_one({"phone": epoch_seconds})
    db.phone_numbers.create_index("phone")
    attributes = discover_attributes(run_xfer, db.name, tmp_path)[1]
    collections = attributes["collections"]
    assert {
        collection_name: settings["date_format"]
        for collection_name, settings in collections.items()
        if settings["date_field"]
    } == {collection_name: collection_name for collection_name in ("iso", "epoch_seconds", "epoch_millis")}
    assert attributes["start_date"] == (FIRST_PARTITION - 1).key
    assert len(load_pipelines(tmp_path / "shop.yaml")) == 1
