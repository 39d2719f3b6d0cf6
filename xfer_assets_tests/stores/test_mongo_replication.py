"""Tests on a primary, a secondary and an arbiter, with the secondary lagging."""

import secrets
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import bson
import pymongo
import pytest

from xfer_assets.datasets.dataset import Dataset
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.engine.progress import ExecutionLimits, ProgressTracker
from xfer_assets.engine.retry import retry_transient_errors
from xfer_assets.errors import XferError
from xfer_assets.formats.bson import BsonFormat
from xfer_assets.io_managers.mongo import MongoIOManager
from xfer_assets.pipelines.mongo_export.plan import plan_export
from xfer_assets.pipelines.mongo_load.target import MongoTarget
from xfer_assets.stores.mongo import connection, snapshot
from xfer_assets.stores.mongo.connection import Namespace
from xfer_assets.stores.mongo.reader import CollectionReader
from xfer_assets.stores.objects import parse_location
from xfer_assets_tests.support.clusters import pause_replication, start_arbiter_replica_set, step_up_member
from xfer_assets_tests.support.polling import wait_until

pytestmark = pytest.mark.xdist_group("mongo_arbiter")
PARTITION = DailyPartition.from_key("2024-03-01")
ROWS = [bson.encode({"_id": index}) for index in range(100)]


@pytest.fixture(scope="module")
def server():
    with start_arbiter_replica_set() as server:
        yield server


@pytest.fixture
def create_namespace(server, monkeypatch):
    database = f"test_{secrets.token_hex(4)}"

    def create_namespace_with_options(uri_options=""):
        monkeypatch.setenv("MONGO_URI", server.env["MONGO_URI"] + uri_options)
        return Namespace("MONGO_URI", database, "orders")

    return create_namespace_with_options


def insert_orders(namespace, row_count, write_concern):
    collection = namespace.get_collection().with_options(write_concern=pymongo.WriteConcern(write_concern))
    collection.insert_many({"at": PARTITION.start} for _ in range(row_count))


def test_unreplicated_write_times_out_unless_uri_sets_w(create_namespace, monkeypatch):
    monkeypatch.setitem(connection._DEFAULT_CLIENT_OPTIONS, "wTimeoutMS", 300)
    target = MongoTarget((), create_namespace("&appname=timeout"))
    writer = target.prepare_writer(PARTITION, False)
    with pause_replication(target.namespace.db.client):
        with pytest.raises(XferError, match=r"not replicated.*wTimeoutMS.*down or lagging"):
            writer.write(ROWS[:50], bytes(400))
        with pytest.raises(XferError, match="not replicated"):
            target.create_state_backend().compare_and_set("lease", "text", None)
        create_namespace("&w=1")
        assert writer.write(ROWS[50:], bytes(400)) == {}


def test_merge_does_not_accept_unreplicated_documents_as_present(create_namespace, run_xfer, tmp_path):
    namespace = create_namespace()
    insert_orders(namespace, 3, 2)
    plan = plan_export(CollectionReader(namespace, "at"), ExecutionLimits(), PARTITION)
    dataset = Dataset(parse_location(str(tmp_path / "raw")))
    dataset.write(PARTITION, plan, BsonFormat(), "gzip", ProgressTracker(ExecutionLimits(1)))
    collection, arguments = namespace.get_collection(), ["restore", tmp_path, "--all", "--merge", "--to", namespace]
    collection.delete_many({})
    create_namespace("&wTimeoutMS=300")
    with pause_replication(collection.database.client):
        for _ in range(2):  # the second run finds every document on the primary
            assert "not replicated" in run_xfer(*arguments).output
            assert collection.count_documents({}) == 3
    create_namespace()
    assert "ok 1 day, 0 inserted, 3 already present" in run_xfer(*arguments).output


@pytest.mark.parametrize(
    ("uri_options", "replicated_row_count"),
    [("", 100), ("&readPreference=secondary", 100), pytest.param("", 0, id="collection-newer-than-snapshot")],
)
def test_stale_snapshot_is_rejected_or_awaited(create_namespace, monkeypatch, uri_options, replicated_row_count):
    namespace = create_namespace(uri_options)
    if replicated_row_count:
        insert_orders(namespace, replicated_row_count, 2)
    # The commit point lags behind `w=2`. If it advanced during the timeout, the snapshot would be accepted.
    assert snapshot.wait_for_read_point(namespace, None, snapshot.get_last_write_time(namespace)).is_snapshot
    with pause_replication(namespace.db.client), monkeypatch.context() as patch:
        patch.setattr(snapshot, "_CATCH_UP_TIMEOUT_SECONDS", 0.6)
        insert_orders(namespace, 2000 - replicated_row_count, 1)
        with pytest.raises(XferError, match=r"stale.*primary's last write"):
            CollectionReader(namespace, "at").create_read_plan(PARTITION, ExecutionLimits())
        with pytest.raises(XferError, match="stale"):
            CollectionReader(namespace, "at").is_partition_closed(PARTITION)
    plan = CollectionReader(namespace, "at").create_read_plan(PARTITION, ExecutionLimits())
    assert (plan.expected_row_count, plan.metadata["closed"]) == (2000, True)
    assert "cluster_time" in plan.metadata


def test_partition_is_not_closed_before_cluster_time_passes_its_end(create_namespace, monkeypatch):
    namespace, today = create_namespace(), DailyPartition.get_today()
    insert_orders(namespace, 1, 2)
    reader = CollectionReader(namespace, "at")
    assert reader.create_read_plan(today, ExecutionLimits()).metadata["closed"] is False
    monkeypatch.setattr(snapshot, "_CATCH_UP_TIMEOUT_SECONDS", 0.2)
    monkeypatch.setattr(DailyPartition, "is_closed", True)  # the local clock is ahead
    monkeypatch.setattr(DailyPartition, "end", datetime.now(UTC) + timedelta(minutes=5))
    with pytest.raises(XferError, match="before the partition's end"):
        reader.is_partition_closed(today)


def test_manifests_and_daily_collections_are_read_from_primary(create_namespace):
    source = create_namespace("&readPreference=secondary&w=1")
    insert_orders(source, 100, 2)
    plan = CollectionReader(source).create_read_plan(PARTITION, ExecutionLimits())
    io_manager = MongoIOManager(Namespace("MONGO_URI", source.database, "daily"))
    with pause_replication(source.db.client) as secondary:
        for _ in range(2):
            io_manager.write(PARTITION, plan, ProgressTracker(ExecutionLimits()))
        assert secondary[source.database].list_collection_names() == ["orders"]
        assert io_manager.get_write_result(PARTITION).row_count == 100
        assert io_manager.get_namespace(PARTITION).get_collection().count_documents({}) == 100


def test_rows_rolled_back_by_failover_are_rewritten(create_namespace):
    namespace = create_namespace()
    insert_orders(Namespace("MONGO_URI", namespace.database, "barrier"), 1, 2)
    client, collection = namespace.db.client, namespace.get_collection()
    writer = MongoTarget((), namespace).prepare_writer(PARTITION, False)
    with ThreadPoolExecutor(1) as executor, pymongo.MongoClient(*client.primary, directConnection=True) as primary:
        rollback_id = primary.admin.command("replSetGetRBID")["rbid"]
        with pause_replication(client) as secondary:
            future = executor.submit(retry_transient_errors(writer.write), ROWS, bytes(800))
            wait_until(lambda: collection.count_documents({}) == 100)
            primary.admin.command("replSetStepDown", 60, force=True)
            step_up_member(secondary)
        assert future.result() == {}
        assert collection.count_documents({}) == 100
        assert primary.admin.command("replSetGetRBID")["rbid"] != rollback_id
