"""Tests of MongoDatabaseExport: settings, commands, the schedule and the sensor."""

import json
import shutil
from datetime import timedelta

import dagster as dg
import pytest

from xfer_assets import MongoDatabaseExport, MongoExport, XferError, build_definitions
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets_tests.support.docs import extract_code_blocks

TODAY_PARTITION = DailyPartition.get_today()
FIRST_PARTITION = TODAY_PARTITION - 3
COLLECTIONS = {"orders": {"date_field": "at"}, "customers": {}, "sessions": None}


def build_attributes(database="shop", destination="lake", **settings):
    attributes = {"name": "shop", "start_date": FIRST_PARTITION.key, "source": {"database": database}}
    return attributes | {"destination": str(destination), "collections": COLLECTIONS} | settings


@pytest.fixture
def attributes(db, tmp_path):
    db.orders.insert_many(
        {"_id": age_days, "at": (TODAY_PARTITION - age_days).start + timedelta(hours=1)} for age_days in (1, 2, 3)
    )
    db.customers.insert_many([{"_id": 1}, {"_id": 2}])
    db.sessions.insert_one({})
    return build_attributes(db.name, tmp_path / "lake")


def list_data_files(tmp_path, stage="ndjson"):
    root = tmp_path / "lake/shop"
    return sorted(str(path.relative_to(root)) for path in root.glob(f"*/{stage}/dt=*/[!_]*"))


def get_asset_selections(requests):
    return {request.partition_key: {key.to_user_string() for key in request.asset_selection} for request in requests}


def test_run_status_verify_and_restore_handle_every_collection(attributes, db, tmp_path, run_xfer, write_pipeline_file):
    db.invoices.insert_one({})
    pipeline_file = write_pipeline_file(("MongoDatabaseExport", attributes))
    cli_result = run_xfer("run", pipeline_file)
    assert cli_result.exit_code == 0, cli_result.output
    assert "all_collections_listed: Not exported: 'invoices'. " in cli_result.output
    assert list_data_files(tmp_path) == [
        f"customers/ndjson/dt={TODAY_PARTITION}/customers.ndjson.gz",
        f"orders/ndjson/dt={TODAY_PARTITION - 1}/orders.ndjson.gz",
    ]
    assert run_xfer("status", pipeline_file).exit_code == 1

    cli_result = run_xfer("run", pipeline_file, "--from", FIRST_PARTITION, "--to", "yesterday", "--missing")
    assert cli_result.exit_code == 0, cli_result.output
    assert cli_result.output.count("ok 2 days") == cli_result.output.count("skipped 3 past days") == 2
    status = json.loads(run_xfer("status", tmp_path, "--json").output)
    assert status["ok"] and len(status["assets"]) == 4

    assert (
        run_xfer(
            "restore", tmp_path / "lake/shop/orders", "--day", FIRST_PARTITION, "--to", f"{db.name}.copy"
        ).exit_code
        == 0
    )
    assert db.copy.distinct("_id") == [3]
    assert run_xfer("verify", tmp_path / "lake/shop").output.count("  ok ") == 8
    assert run_xfer("verify", tmp_path / "lake/shop", "--day", FIRST_PARTITION).output.count("  ok ") == 2
    shutil.rmtree(tmp_path / f"lake/shop/orders/raw/dt={TODAY_PARTITION - 2}")
    cli_result = run_xfer("verify", tmp_path / "lake/shop")
    assert cli_result.exit_code == 1 and f"orders/raw {TODAY_PARTITION - 2}  BAD missing" in cli_result.output


@pytest.mark.parametrize(("selector", "asset_count"), [("shop", 5), ("shop/orders", 2), ("shop/orders/raw", 1)])
def test_select_accepts_each_key_prefix(attributes, run_xfer, write_pipeline_file, selector, asset_count):
    pipeline_file = write_pipeline_file(("MongoDatabaseExport", attributes))
    cli_result = run_xfer("run", pipeline_file, "--select", selector, "--day", "yesterday")
    assert cli_result.exit_code == 0, cli_result.output
    assert [line.startswith(selector) for line in cli_result.output.splitlines()] == [True] * asset_count


def test_one_run_exports_collections_with_unsafe_names_despite_failed_collections(
    db, tmp_path, run_xfer, write_pipeline_file, monkeypatch
):
    collection_names = ["a.b", "a-b", "a_b", "a b", "/x", "a/b", "注文", "_hidden", "raw", "{{ env.HOME }}"]
    for index, collection_name in enumerate(collection_names):
        db[collection_name].insert_one({"_id": index})
    collections = {collection_name: {} for collection_name in ["absent", "../..", *collection_names]}
    attributes = build_attributes(db.name, tmp_path / "lake", collections=collections)
    monkeypatch.setenv("DAGSTER_HOME", str(tmp_path))
    cli_result = run_xfer("run", write_pipeline_file(("MongoDatabaseExport", attributes | {"outputs": []})))
    assert cli_result.exit_code == 1 and cli_result.output.count("Error: ") == 2, cli_result.output
    assert "Error: shop/absent/raw" in cli_result.output and "Traceback" not in cli_result.output
    assert len(list_data_files(tmp_path, "raw")) == len(collection_names)
    assert run_xfer("verify", tmp_path / "lake/shop").output.count("ok 1 row") == len(collection_names)
    with dg.DagsterInstance.get() as instance:
        assert instance.get_runs_count() == 1


def test_connection_failure_is_reported_once(run_xfer, write_pipeline_file):
    cli_result = run_xfer("run", write_pipeline_file(("MongoDatabaseExport", build_attributes())))
    assert cli_result.exit_code == 1 and cli_result.output.count("MONGO_URI is not set") == 1


def test_schedule_requests_yesterday_and_today_without_a_connection():
    collections = COLLECTIONS | {"future": {"start_date": (TODAY_PARTITION + 1).key}}
    definitions = build_definitions(MongoDatabaseExport(**build_attributes(collections=collections)))
    dg.Definitions.validate_loadable(definitions)
    [schedule], [_], [_] = definitions.schedules, definitions.jobs, definitions.sensors
    context = dg.build_schedule_context(
        scheduled_execution_time=TODAY_PARTITION.start, repository_def=definitions.get_repository_def()
    )
    assert get_asset_selections(
        definitions.resolve_schedule_def(schedule.name).evaluate_tick(context).run_requests
    ) == {
        (TODAY_PARTITION - 1).key: {"shop/_collections", "shop/orders/raw", "shop/orders/ndjson"},
        TODAY_PARTITION.key: {"shop/customers/raw", "shop/customers/ndjson"},
    }


def test_sensor_merges_requests_and_continues_after_a_failed_collection(attributes, db, run_xfer, write_pipeline_file):
    for collection_name in ("dropped", "refunds", "ignored"):
        db[collection_name].insert_many(db.orders.find())
    attributes |= {"start_date": (TODAY_PARTITION - 2).key, "source": {"database": db.name, "date_field": "at"}}
    attributes["collections"] = {"dropped": {}, "orders": {}, "refunds": {}, "ignored": {"late_data": None}}
    pipeline_file = write_pipeline_file(("MongoDatabaseExport", attributes))
    assert run_xfer("run", pipeline_file, "--from", TODAY_PARTITION - 2, "--to", "yesterday").exit_code == 0
    db.dropped.drop()
    for collection_name in ("orders", "refunds", "ignored"):
        db[collection_name].insert_one({"at": (TODAY_PARTITION - 2).start})
    definitions = build_definitions(MongoDatabaseExport(**attributes))
    sensor = definitions.resolve_sensor_def("shop_catch_up")
    with dg.DagsterInstance.ephemeral() as instance:
        tick = sensor.evaluate_tick(dg.build_sensor_context(instance, definitions=definitions))
        expected_keys = {
            f"shop/{collection_name}/{stage}"
            for collection_name in ("orders", "refunds")
            for stage in ("raw", "ndjson")
        }
        assert get_asset_selections(tick.run_requests) == {(TODAY_PARTITION - 2).key: expected_keys}
        # The second tick repeats no request.
        with pytest.raises(dg.DagsterError, match=r"dropped: Collection .* does not exist"):
            sensor.evaluate_tick(dg.build_sensor_context(instance, tick.cursor, definitions=definitions))

    cli_result = run_xfer("run", pipeline_file, "--day", TODAY_PARTITION - 2, "--missing")
    assert (
        cli_result.exit_code == 1
        and cli_result.output.count("Error: ") == 1
        and cli_result.output.count("ok 1 day") == 6
    )
    states_by_asset = json.loads(run_xfer("status", pipeline_file, "--json").stdout)["assets"]
    assert [
        states_by_asset[f"shop/{collection_name}/raw"][0]["state"] for collection_name in ("dropped", "orders")
    ] == ["unknown", "ok"]


def test_documented_example_runs(db, s3, run_xfer, tmp_path):
    for collection_name in ("orders", "customers", "order-items"):
        db[collection_name].insert_one({"created_at": (TODAY_PARTITION - 1).start})
    [example] = extract_code_blocks("docs/database-export.md")
    example = example.replace("database: shop", f"database: {db.name}").replace("s3://lake/exports", s3)
    (tmp_path / "shop.yaml").write_text(example)
    assert run_xfer("run", tmp_path / "shop.yaml").output.count("ok 1 day, 1 row,") == 6
    assert run_xfer("verify", f"{s3}/shop").output.count("ok 1 row") == 6


def test_collection_settings_override_the_defaults():
    collections = {"a": {}, "b-c": {"name": "bc", "compression": "gzip", "date_field": None}}
    source = {"database": "shop", "date_field": "at"}
    database_export = MongoDatabaseExport(
        **build_attributes(compression="zstd", source=source, collections=collections)
    )
    assert [
        (member.key_prefix, member.compression, member.source.date_field) for member in database_export.get_members()
    ] == [
        (("shop", "a"), "zstd", "at"),
        (("shop", "bc"), "gzip", None),
    ]
    assert set(MongoDatabaseExport.model_fields) == {*MongoExport.model_fields, "collections"}


@pytest.mark.parametrize(
    ("collections", "expected_message"),
    [
        ({"a": {"datefield": "at"}}, "Unknown setting `collections.a.datefield`. Did you mean 'date_field'"),
        ({"a": {"timezone": "Asia/Tokyo"}}, "`collections.a.timezone` cannot differ"),
        ({"a": {"compression": "rar"}}, "Collection 'a': `compression`"),
        ({"a": {"mask": {"Email": "hide"}}}, "Collection 'a': `mask.Email`"),
        ({"a": {"start_date": "2020-01-01"}}, "2020-01-01 is before that of the database"),
        ({"a": {"name": "../b"}}, "`collections.a.name` is '../b'"),
        ({"a": {}, "A": {}}, "'a' and 'A' would share the directory"),
        ({"a": True}, "must be a mapping or null"),
        ({"a": None}, "exports no collection"),
        (["a"], "`collections` must be a mapping"),
    ],
)
def test_invalid_collections_are_rejected(collections, expected_message):
    with pytest.raises(XferError, match=expected_message):
        MongoDatabaseExport(**build_attributes(collections=collections))


def test_collection_mask_is_added_to_the_default():
    collections = {"a": {}, "b": {"mask": {"card": "drop"}}, "c": {"mask": {}}}
    database_export = MongoDatabaseExport(**build_attributes(mask={"email": "hash"}, collections=collections))
    expected_masks = [{"email": "hash"}, {"email": "hash", "card": "drop"}, {}]
    assert [member.mask for member in database_export.get_members()] == expected_masks
