"""Tests of loads, restores and daily collections on a sharded cluster."""

import secrets

import bson
import pytest

from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.engine.progress import ExecutionLimits, ProgressTracker
from xfer_assets.errors import XferError
from xfer_assets.io_managers.mongo import MongoIOManager
from xfer_assets.pipelines.mongo_load.target import MongoTarget
from xfer_assets.stores.mongo.connection import Namespace
from xfer_assets.stores.mongo.reader import CollectionReader
from xfer_assets_tests.support.clusters import start_sharded_cluster
from xfer_assets_tests.support.exports import NOON_UTC, PARTITION_KEY, ExportHarness

pytestmark = pytest.mark.xdist_group("mongo_sharded")
PARTITION = DailyPartition.from_key(PARTITION_KEY)


@pytest.fixture(scope="module")
def server():
    with start_sharded_cluster() as server:
        yield server


def create_sharded_collection(namespace):
    """Shard `namespace` on `region`, with `eu` and `us` on different shards."""
    admin = namespace.db.client.admin
    admin.command("enableSharding", namespace.database, primaryShard="one")
    admin.command("shardCollection", str(namespace), key={"region": 1})
    admin.command("moveRange", str(namespace), min={"region": "m"}, toShard="two")


@pytest.fixture
def members(server, use_server):
    use_server(server)
    namespace = Namespace("MONGO_URI", "crm", "members")
    if not namespace.find_collection_info():
        create_sharded_collection(namespace)
    namespace.get_collection().delete_many({})
    namespace.get_collection().insert_one({"_id": "A", "region": "eu", "email": "a@example.com"})
    return namespace


def write_rows(target, *rows):
    writer = target.prepare_writer(PARTITION, False)
    return writer.write(list(map(bson.encode, rows)), secrets.token_bytes(8 * len(rows)))


def get_shard_key(namespace):
    return namespace.db.client.config.collections.find_one({"_id": str(namespace)})["key"]


@pytest.mark.parametrize(
    ("mode", "key_fields"),
    [("insert", ()), ("insert", ("email",)), ("replace", ("email",)), ("merge", ("email", "region"))],
)
def test_id_stored_on_another_shard_is_rejected(members, mode, key_fields):
    rows = [{"_id": member_id, "region": "us", "email": f"new-{member_id}@example.com"} for member_id in "AB"]
    row_errors = write_rows(MongoTarget(key_fields, members, mode), *rows)
    assert {index: error.column for index, error in row_errors.items()} == {0: "_id"}
    assert sorted(document["_id"] for document in members.get_collection().find()) == ["A", "B"]


@pytest.mark.parametrize("key_fields", [("_id",), ("email",)])
@pytest.mark.parametrize("mode", ["replace", "merge"])
def test_upsert_changes_shard_key(members, mode, key_fields):
    members.get_collection().insert_one({"_id": "B", "region": "eu", "email": "b@example.com"})
    rows = [
        {"_id": "A", "region": "us", "email": "a@example.com"},
        {"_id": "B", "region": "fr", "email": "b@example.com"},
        {"_id": "C", "region": "us", "email": "c@example.com"},
    ]
    for _ in range(2):
        assert write_rows(MongoTarget(key_fields, members, mode), *rows) == {}
        assert list(members.get_collection().find().sort("_id")) == rows


def test_load_with_drop_preserves_the_shard_key(members):
    row = {"_id": "B", "region": "us"}
    assert write_rows(MongoTarget((), members, should_drop=True), row) == {}
    assert (list(members.get_collection().find()), get_shard_key(members)) == ([row], {"region": 1})


def test_restore_preserves_the_shard_key(members, tmp_path, run_xfer):
    members.db.orders.insert_many({"_id": index, "region": "us", "at": NOON_UTC} for index in range(5))
    ExportHarness(members.db, tmp_path).run_job()
    target = Namespace("MONGO_URI", "crm", "restored")
    members.db.client.admin.command("shardCollection", str(target), key={"region": 1})
    cli_result = run_xfer("restore", tmp_path / "orders", "--day", PARTITION_KEY, "--to", target)
    assert cli_result.exit_code == 0, cli_result.output
    assert (target.get_collection().count_documents({}), get_shard_key(target)) == (5, {"region": 1})

    members.get_collection().insert_one({"_id": 0, "region": "eu"})  # the exported document belongs to the other shard
    cli_result = run_xfer("restore", tmp_path / "orders", "--latest", "--merge", "--to", members)
    assert "4 inserted, 1 already present" in cli_result.output
    assert list(members.get_collection().find({"_id": 0})) == [{"_id": 0, "region": "eu"}]


def test_daily_collection_is_recognized_after_move_primary(members):
    admin, io_manager = members.db.client.admin, MongoIOManager(Namespace("MONGO_URI", "moved", "daily"))
    admin.command("enableSharding", "moved", primaryShard="one")
    target = io_manager.get_namespace(PARTITION)

    def write_partition():
        plan = CollectionReader(members).create_read_plan(PARTITION, ExecutionLimits())
        io_manager.write(PARTITION, plan, ProgressTracker(ExecutionLimits()))

    write_partition()
    uuid = target.get_collection_info()["info"]["uuid"]
    admin.command("movePrimary", "moved", to="two")
    assert target.get_collection_info()["info"]["uuid"] != uuid
    assert io_manager.read(PARTITION).expected_row_count == 1
    write_partition()

    target.get_collection().drop()
    target.get_collection().insert_one({"owner": "another_application"})
    with pytest.raises(XferError, match="did not create it"):
        write_partition()
