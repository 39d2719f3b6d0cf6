"""Tests that data written by commit 109b388 remains readable, and that new data has the same stored keys."""

import base64
import json
import os
import re
import zlib
from types import SimpleNamespace

import pymongo
import pytest
from bson import json_util

from xfer_assets.datasets.manifest import Manifest
from xfer_assets.demo.servers.mailpit import start_mailpit
from xfer_assets.orchestration.outputs import RANGE_START_TAG
from xfer_assets.pipelines.load import sensor
from xfer_assets_tests.compatibility import snapshot
from xfer_assets_tests.compatibility.snapshot import (
    FIXTURE_DIRECTORY,
    NEXT_PARTITION_KEY,
    PARTITION_KEY,
    PIPELINES_FILE,
    RECONCILE_FILE,
    evaluate_sensor,
)

OUTPUT_URL = "s3://lake/version_1/output"
OBJECTS = snapshot.read_directory(FIXTURE_DIRECTORY / "objects")
NEXT_PARTITION_INPUTS = snapshot.read_directory(FIXTURE_DIRECTORY / "next_day")
MANIFESTS = {key: object_bytes for key, object_bytes in OBJECTS.items() if "/_manifest-" in key}
COLLECTIONS = json_util.loads((FIXTURE_DIRECTORY / "mongodb.json").read_text())
DOMAINS = json.loads((FIXTURE_DIRECTORY / "simpledb.json").read_text())
SENSOR_STATES = json.loads((FIXTURE_DIRECTORY / "sensors.json").read_text())
MAIL_RECORD_KEY = f"output/revenue/csv/dt={PARTITION_KEY}/_mail.json"
ADDED_KEYS = {"source_settings", "id_checksum", "retained", "dropped"}  # optional keys that the fixture predates
ADDED_KEYS |= {"read_mode", "documents_read", "collection_uuid", "cluster_id"}
ADDED_KEYS |= {"outputs", "unpartitioned"}
ROW_COUNTS = {
    "orders": {"ndjson": 3, "raw": 3},
    "revenue": {"csv": 2},
    "members": {"rejects": 1},
    "catalog": {"index_keys": 3, "mismatches": 3, "repair": 3, "table_keys": 3},
}


@pytest.fixture(scope="module")
def mail_server():
    with start_mailpit() as server:
        yield server


@pytest.fixture
def stores(mongo_server, s3_server, sdb, mail_server, use_server):
    """Yield clients of servers that are seeded with the fixture data."""
    for server in (mongo_server, s3_server, mail_server):
        use_server(server)
    mail_server.delete_messages()
    bucket = snapshot.get_bucket()
    with pymongo.MongoClient(os.environ["MONGO_URI"]) as client:
        database = client[snapshot.DATABASE]
        snapshot.upload_objects(bucket, OBJECTS)
        snapshot.restore_database(database, COLLECTIONS)
        snapshot.restore_domains(sdb, DOMAINS)
        yield SimpleNamespace(bucket=bucket, database=database, simpledb=sdb, inbox=mail_server)
        client.drop_database(database)
    for object_summary in bucket.objects.filter(Prefix=snapshot.KEY_PREFIX):
        object_summary.delete()
    delete_simpledb_items(sdb)


@pytest.fixture
def run_command(run_xfer):
    def run_checked_command(*arguments):
        cli_result = run_xfer(*arguments)
        assert cli_result.exit_code == 0, cli_result.output
        return cli_result.output

    return run_checked_command


def delete_simpledb_items(client):
    for domain, items in snapshot.dump_domains(client).items():
        for item_name in items:
            client.delete_attributes(DomainName=domain, ItemName=item_name)


def dump_stores(stores):
    return (
        snapshot.dump_objects(stores.bucket),
        snapshot.dump_database(stores.database),
        snapshot.dump_domains(stores.simpledb),
    )


def get_stored_records(objects, collections, domains, partition_key):
    """Return the manifests, mail record and load state of `partition_key`, keyed by partition-independent names."""
    records = {
        re.sub(r"dt=[\d-]+/|-\w{16}", "", key): json.loads(object_bytes)
        for key, object_bytes in objects.items()
        if f"dt={partition_key}/_" in key and not key.startswith("output/catalog/")
    }
    for manifest in collections["_xfer_manifests"]["documents"]:
        pipeline_name, _, suffix = manifest["name"].rpartition("_")
        if suffix == partition_key.replace("-", ""):
            records[pipeline_name] = manifest | {"receipt": json.loads(manifest["receipt"])}
    for document in collections["_xfer_loads"]["documents"]:
        if document["_id"] == {"collection": "members", "record": f"members/{partition_key}"}:
            records["members"] = document | {"text": json.loads(document["text"])}
    [attribute] = domains["xfer_loads"][f"version_1/visits/{partition_key}"]
    records["visits"] = {attribute["Name"]: json.loads(attribute["Value"])}
    for load_state in (records["members"]["text"], records["visits"][attribute["Name"]]):
        load_state["receipt"]["notes"].pop("columns_fingerprint", None)  # an optional key that was added later
    for write_result in (records["revenue"]["receipt"], records["output/revenue/csv/_manifest.json"]):
        for key in ("source_count", "csv_settings", "preview"):  # optional keys that were added or removed later
            write_result["notes"].pop(key, None)
    records["output/orders/ndjson/_manifest.json"]["notes"].pop("source_count", None)  # optional, inherited from raw
    assert len(records) == 9
    return records


def get_schema(json_value):
    """Return the JSON `json_value` with each scalar replaced by its type, and without the keys in ADDED_KEYS."""
    if isinstance(json_value, dict):
        return {key: get_schema(child_value) for key, child_value in json_value.items() if key not in ADDED_KEYS}
    return list(map(get_schema, json_value)) if isinstance(json_value, list) else type(json_value)


def decode_backup_cursor(cursor):
    return json.loads(zlib.decompress(base64.b85decode(cursor)))


def get_requested_partition_keys(tick):
    return [request.partition_key for request in tick.run_requests]


def assert_datasets_are_valid(run_command, partition_keys, pipeline_names=tuple(ROW_COUNTS)):
    for pipeline_name in pipeline_names:
        output = run_command("verify", f"{OUTPUT_URL}/{pipeline_name}")
        assert sorted(re.findall(r"(\w+) (\S+)  ok (\d+) row", output)) == [
            (asset_name, partition_key, str(row_count))
            for asset_name, row_count in ROW_COUNTS[pipeline_name].items()
            for partition_key in partition_keys
        ]


def assert_no_partition_is_missing(run_command):
    for path, asset_count in ((PIPELINES_FILE, 10), (RECONCILE_FILE, 4)):
        output = run_command("run", path, "--day", PARTITION_KEY, "--missing")
        statuses = [line.split(maxsplit=1)[1] for line in output.splitlines()]
        assert statuses == ["nothing to do"] * asset_count, output


def test_manifests_serialize_to_identical_bytes():
    assert len(MANIFESTS) == 8
    for key, object_bytes in MANIFESTS.items():
        assert Manifest.from_json(object_bytes, key).to_json() == object_bytes


def test_stored_data_is_valid_complete_and_restorable(stores, run_command):
    assert_datasets_are_valid(run_command, [PARTITION_KEY])
    assert_no_partition_is_missing(run_command)
    assert dump_stores(stores) == (OBJECTS, COLLECTIONS, DOMAINS)
    assert stores.inbox.fetch_messages() == []
    output = run_command("restore", f"{OUTPUT_URL}/orders", "--day", PARTITION_KEY, "--to", "version_1.restored")
    assert "in no partition (undated, or before start_date): not recorded" in output
    stores.database.restored.delete_one({})
    output = run_command("restore", f"{OUTPUT_URL}/orders", "--all", "--merge", "--to", "version_1.restored")
    assert "1 inserted, 2 already present" in output
    expected = COLLECTIONS["orders"]["documents"][:3]
    assert list(stores.database.restored.find().sort("_id")) == expected


def test_rerun_writes_identical_keys_and_sends_no_mail(stores, run_command):
    assert "already sent" in run_command("run", PIPELINES_FILE, "--day", PARTITION_KEY)
    assert stores.inbox.fetch_messages() == []
    objects, collections, domains = dump_stores(stores)
    actual = get_stored_records(objects, collections, domains, PARTITION_KEY)
    expected = get_stored_records(OBJECTS, COLLECTIONS, DOMAINS, PARTITION_KEY)
    assert get_schema(actual) == get_schema(expected)
    unchanged_names = [name for name in expected if actual[name] == expected[name]]
    assert unchanged_names == ["output/revenue/csv/_mail.json"]
    # Generated ids are deterministic, so the rerun of an insert load adds no duplicates.
    assert collections["members"] == COLLECTIONS["members"]
    assert domains["version_1"] == DOMAINS["version_1"]
    assert_datasets_are_valid(run_command, [PARTITION_KEY])


def test_next_partition_is_added_with_identical_keys(stores, run_command):
    snapshot.upload_objects(stores.bucket, NEXT_PARTITION_INPUTS)
    cursor = SENSOR_STATES["tracking_backups"]["cursor"]
    assert get_requested_partition_keys(evaluate_sensor("tracking_backups", cursor)) == [NEXT_PARTITION_KEY]
    run_command("run", PIPELINES_FILE, "--from", PARTITION_KEY, "--to", NEXT_PARTITION_KEY, "--missing", "--send-mail")
    dumps, expected = dump_stores(stores), get_stored_records(OBJECTS, COLLECTIONS, DOMAINS, PARTITION_KEY)
    assert get_stored_records(*dumps, PARTITION_KEY) == expected
    assert get_schema(get_stored_records(*dumps, NEXT_PARTITION_KEY)) == get_schema(expected)
    subjects = [message["Subject"] for message in stores.inbox.fetch_messages()]
    assert subjects == [f"revenue for {NEXT_PARTITION_KEY}"]
    assert stores.database.members.count_documents({}) == 4
    assert_datasets_are_valid(run_command, [PARTITION_KEY, NEXT_PARTITION_KEY], ["orders", "revenue", "members"])


def test_unknown_keys_are_ignored(stores, run_command):
    unknown_fields = {"future_key": 1}
    for key in [*MANIFESTS, MAIL_RECORD_KEY]:
        record = json.loads(OBJECTS[key]) | unknown_fields
        if key in MANIFESTS:
            record["format"] |= unknown_fields
        snapshot.upload_objects(stores.bucket, {key: json.dumps(record).encode()})
    for manifest in COLLECTIONS["_xfer_manifests"]["documents"]:
        changes = {"receipt": json.dumps(json.loads(manifest["receipt"]) | unknown_fields), **unknown_fields}
        stores.database["_xfer_manifests"].update_one({"_id": manifest["_id"]}, {"$set": changes})
    load_states, query = stores.database["_xfer_loads"], {"_id.record": f"members/{PARTITION_KEY}"}
    load_state = json.loads(load_states.find_one(query)["text"]) | unknown_fields
    load_state["receipt"] |= unknown_fields
    load_states.update_one(query, {"$set": {"text": json.dumps(load_state)}})
    assert_datasets_are_valid(run_command, [PARTITION_KEY])
    assert_no_partition_is_missing(run_command)


def test_backup_sensor_reads_its_cursor_and_repeats_its_run_keys(stores):
    stored_state = SENSOR_STATES["tracking_backups"]
    tick = evaluate_sensor("tracking_backups", stored_state["cursor"])
    assert tick.run_requests == []
    assert decode_backup_cursor(tick.cursor) == decode_backup_cursor(stored_state["cursor"])
    assert evaluate_sensor("tracking_backups").run_requests == []  # the manifest lists the same backups
    stores.database.tracking_20240301.drop()
    tick = evaluate_sensor("tracking_backups")
    assert [request.run_key for request in tick.run_requests] == stored_state["run_keys"]
    actual, expected = map(decode_backup_cursor, (tick.cursor, stored_state["cursor"]))
    assert get_schema(actual) == get_schema(expected)
    del actual["days"][PARTITION_KEY][4], expected["days"][PARTITION_KEY][4]  # the files' modification time
    assert actual == expected


@pytest.mark.parametrize("sensor_name", ["members_new_files", "visits_new_files"])
def test_load_sensor_reads_its_cursor_and_the_load_state(stores, sensor_name, monkeypatch):
    monkeypatch.setattr(sensor, "FILE_STABILITY_SECONDS", 0)
    cursor = SENSOR_STATES[sensor_name]["cursor"]
    tick = evaluate_sensor(sensor_name)
    assert (tick.run_requests, tick.cursor) == ([], cursor)
    stores.database["_xfer_loads"].drop()
    delete_simpledb_items(stores.simpledb)
    assert evaluate_sensor(sensor_name, cursor).run_requests == []
    assert get_requested_partition_keys(evaluate_sensor(sensor_name)) == [PARTITION_KEY]


def test_late_data_sensor_reads_its_cursor_and_the_manifest(stores):
    sensor_name = "orders_late_data"
    cursor = SENSOR_STATES[sensor_name]["cursor"]
    assert evaluate_sensor(sensor_name, cursor).run_requests[0].tags[RANGE_START_TAG] == "2024-03-02"  # first missing
    stores.database.orders.delete_one({"_id": f"{PARTITION_KEY}/0"})
    tick = evaluate_sensor(sensor_name, cursor)
    assert tick.run_requests[0].tags[RANGE_START_TAG] == PARTITION_KEY
    assert json.loads(tick.cursor)["kept"] == []
