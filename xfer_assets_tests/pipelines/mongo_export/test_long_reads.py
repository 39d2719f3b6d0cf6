"""Tests of exports whose duration exceeds the server's snapshot window."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from datetime import timedelta
from functools import partial
from unittest import mock

import bson
import pymongo
import pytest

from xfer_assets.datasets.workspace import Workspace
from xfer_assets.demo.servers.mongod import initiate_replica_set, start_mongod_process
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.pipelines.mongo_export import patch
from xfer_assets.stores.mongo import change_stream, range_shard
from xfer_assets_tests.support.clusters import build_key_file_options, start_sharded_cluster
from xfer_assets_tests.support.exports import NOON_UTC, PARTITION_KEY, ExportHarness
from xfer_assets_tests.support.polling import wait_until
from xfer_assets_tests.support.snapshots import UNDATED_SOURCE, read_raw_documents, read_source_documents, run_transfers

TODAY_KEY = DailyPartition.get_today().key
ACCOUNT_COUNT = 2000
INCREMENTAL_SETTINGS = {"source": UNDATED_SOURCE, "incremental": True, "outputs": []}
THROTTLED_SETTINGS = {"source": UNDATED_SOURCE, "speed": {"workers": 2, "records_per_second": 550}, "outputs": []}


def create_users(server):
    """Return a client of the user `root`, and the URI of a user that has only the `read` role."""
    address = f"127.0.0.1:{server.port}"
    with pymongo.MongoClient(address, directConnection=True) as client:
        client.admin.command("createUser", "root", pwd="root-secret", roles=["root"])
    root_client = pymongo.MongoClient(f"mongodb://root:root-secret@{address}/?w=majority")
    root_client.admin.command("createUser", "reader", pwd="read-secret", roles=[{"role": "read", "db": "shop"}])
    return root_client, f"mongodb://reader:read-secret@{address}/"


@pytest.fixture(scope="module")
def authenticated_server(tmp_path_factory):
    options = build_key_file_options(tmp_path_factory.mktemp("key"))
    with start_mongod_process("--replSet", "bank", *options) as server:
        initiate_replica_set("bank", [server])
        root_client, reader_uri = create_users(server)
        with root_client:
            yield root_client, reader_uri


@pytest.fixture
def export(authenticated_server, monkeypatch, tmp_path):
    root_client, reader_uri = authenticated_server
    monkeypatch.setenv("MONGO_URI", reader_uri)
    root_client.drop_database("shop")
    root_client.admin.command("setParameter", 1, minSnapshotHistoryWindowInSeconds=1)
    root_client.shop.orders.insert_many({"_id": index, "at": NOON_UTC, "balance": 100} for index in range(40))
    return ExportHarness(root_client.shop, tmp_path)


@pytest.fixture
def interrupt_reads(export, monkeypatch):
    """Return a function that runs `actions[n]` in the first batch of read attempt `n`, then expires its snapshot."""

    def install_actions(actions):
        read_batches, attempts = range_shard.RangeShard._read_batches, []

        def read_with_action(shard, options):
            shard.batch_row_count = 2
            action = actions.get(len(attempts))
            attempts.append(shard)
            for batch in read_batches(shard, options):
                yield batch
                if action:
                    action()
                    action = None
                    if shard.cluster_time:
                        wait_until(lambda: is_snapshot_expired(shard.cluster_time))

        monkeypatch.setattr(range_shard.RangeShard, "_read_batches", read_with_action)
        return attempts

    def is_snapshot_expired(cluster_time):
        export.db.clock.insert_one({})
        return not export.db.command("find", "orders", check=False, **range_shard.build_read_concern(cluster_time))[
            "ok"
        ]

    return install_actions


def run_noop():
    pass


def assert_exact_total(export, read_mode):
    accounts, metadata = list(map(bson.decode, read_raw_documents(export, TODAY_KEY))), export.read_metadata(TODAY_KEY)
    assert (metadata["guarantee"], metadata["read_mode"]) == ("snapshot", read_mode)
    assert sorted(account["_id"] for account in accounts) == list(range(ACCOUNT_COUNT))
    assert sum(account["balance"] for account in accounts) == 100 * ACCOUNT_COUNT
    assert sum(account["balance"] != 100 for account in accounts) > 10


def test_throttled_export_has_exact_total_during_transfers(export):
    export.db.client.admin.command("setParameter", 1, minSnapshotHistoryWindowInSeconds=2)
    export.db.orders.insert_many({"_id": index, "balance": 100} for index in range(40, ACCOUNT_COUNT))
    with run_transfers(export.db.orders, ACCOUNT_COUNT):
        export.run_job(TODAY_KEY, **THROTTLED_SETTINGS)
    assert_exact_total(export, "patched")


def schedule_action_in_base_read(monkeypatch, action):
    """Run `action` once, between the two halves of the ranges that the next patched export reads without a snapshot."""
    spool_rows = Workspace.spool_rows

    def iter_shards_with_action(shards):
        middle_index = len(shards) // 2
        assert middle_index > 0
        yield from shards[:middle_index]
        action()
        yield from shards[middle_index:]

    def spool_rows_with_action(workspace, plan, tracker):
        monkeypatch.setattr(Workspace, "spool_rows", spool_rows)
        return spool_rows(workspace, replace(plan, shards=iter_shards_with_action(plan.shards)), tracker)

    monkeypatch.setattr(Workspace, "spool_rows", spool_rows_with_action)


def test_sharded_export_has_exact_total_during_transfers_and_migration(monkeypatch, tmp_path, force_worker_pool):
    window_options = ["--setParameter", "minSnapshotHistoryWindowInSeconds=2", "--setParameter", "enableTestCommands=1"]
    with start_sharded_cluster(
        *window_options, common_options=build_key_file_options(tmp_path), add_shards=False
    ) as mongos:
        root_client, reader_uri = create_users(mongos)
        monkeypatch.setenv("MONGO_URI", reader_uri)
        admin, export = root_client.admin, ExportHarness(root_client.shop, tmp_path / "out")
        for address in mongos.env["SHARDS"].split():
            admin.command("addShard", address)
        admin.command("enableSharding", "shop", primaryShard="one")
        admin.command("shardCollection", "shop.orders", key={"region": 1})
        admin.command("moveRange", "shop.orders", min={"region": 2}, max={"region": bson.MaxKey()}, toShard="two")
        export.db.orders.insert_many(
            {"_id": index, "region": index % 4, "balance": 100} for index in range(ACCOUNT_COUNT)
        )
        chunk_bounds = {"min": {"region": 1}, "max": {"region": 2}}
        migrate_chunk = partial(admin.command, "moveRange", "shop.orders", toShard="two", **chunk_bounds)
        schedule_action_in_base_read(monkeypatch, migrate_chunk)
        with run_transfers(export.db.orders, ACCOUNT_COUNT):
            export.run_job(TODAY_KEY, **THROTTLED_SETTINGS)
            assert root_client.config.chunks.find_one(chunk_bounds)["shard"] == "two"
            assert_exact_total(export, "patched")
            monkeypatch.undo()  # disable the forced worker pool, the small ranges and the migration
            monkeypatch.setenv("MONGO_URI", reader_uri)
            export.run_job(TODAY_KEY, **INCREMENTAL_SETTINGS)
            assert_exact_total(export, "incremental")
        coordinator_address = mongos.env["SHARDS"].split()[0].partition("/")[2]
        with root_client, pymongo.MongoClient(coordinator_address, directConnection=True) as coordinator:
            coordinator.admin.command("createUser", "root", pwd="root-secret", roles=["root"])
            for read_mode in ("incremental", "full"):
                assert_prepared_transaction_is_exported(export, coordinator_address, read_mode)


def assert_prepared_transaction_is_exported(export, coordinator_address, read_mode):
    """Assert that an export contains both writes of a prepared cross-shard transaction.

    The commit time of the transaction is before the snapshot, and its change events are after the snapshot.
    """
    orders, client = export.db.orders, export.db.client
    coordinator = pymongo.MongoClient(
        coordinator_address, directConnection=True, username="root", password="root-secret"
    )
    set_fail_point = partial(coordinator.admin.command, "configureFailPoint", "hangBeforeSendingCommit")
    with coordinator, client.start_session() as session, ThreadPoolExecutor(1) as executor, ExitStack() as stack:
        entry_count = set_fail_point(mode="alwaysOn")["count"]
        session.start_transaction()
        for account_id in (1000, 1002):
            orders.update_one(
                {"_id": account_id, "region": account_id % 4}, {"$set": {"marker": read_mode}}, session=session
            )
        commit_future = executor.submit(session.commit_transaction)
        stack.callback(set_fail_point, mode="off")
        coordinator.admin.command(
            "waitForFailPoint", "hangBeforeSendingCommit", timesEntered=entry_count + 1, maxTimeMS=30_000
        )
        export.db.clock.insert_one({})
        wait_for_transactions = change_stream.wait_for_prepared_transactions

        def unblock_commit_while_waiting(*arguments):
            unblock_timer = threading.Timer(0.5, set_fail_point, kwargs={"mode": "off"})
            unblock_timer.start()
            stack.callback(unblock_timer.join)
            wait_for_transactions(*arguments)

        with mock.patch.object(change_stream, "wait_for_prepared_transactions", unblock_commit_while_waiting):
            export.run_job(TODAY_KEY, **INCREMENTAL_SETTINGS | {"incremental": read_mode == "incremental"})
        commit_future.result()
    assert export.read_metadata(TODAY_KEY)["guarantee"] == "snapshot"
    assert (export.read_metadata(TODAY_KEY)["read_mode"] == "incremental") == (read_mode == "incremental")
    assert sum(read_mode.encode() in document for document in read_raw_documents(export, TODAY_KEY)) == 2


def test_long_rerun_applies_changes_and_retains_deleted_documents(export, interrupt_reads):
    orders = export.db.orders
    export.run_job()

    def change_documents():
        orders.delete_one({"_id": 0})
        orders.update_one({"_id": 1}, {"$set": {"at": NOON_UTC + timedelta(days=1)}})
        orders.insert_one({"_id": -1, "at": NOON_UTC})

    interrupt_reads({0: run_noop, 1: change_documents})
    export.run_job()
    write_result = export.get_partition().manifest.write_result
    assert export.read_ids() == [-1, 0, *range(2, 40)]
    assert (
        write_result.metadata["read_mode"],
        write_result.metadata["source_count"],
        write_result.counters["retained"],
    ) == (
        "patched",
        39,
        1,
    )


def test_reread_is_repeated_after_snapshot_expiry(export, interrupt_reads):
    orders = export.db.orders
    attempts = interrupt_reads(
        {
            0: run_noop,
            1: lambda: orders.update_many({}, {"$inc": {"balance": 1}}),
            2: run_noop,
            3: lambda: orders.update_many({"_id": {"$lt": 5}}, {"$inc": {"balance": 1}}),
        }
    )
    export.run_job()
    assert [bool(shard.cluster_time) for shard in attempts] == [True, False, False, False, True]
    assert read_raw_documents(export, PARTITION_KEY) == read_source_documents(orders)


def test_export_fails_after_max_reread_rounds(export, interrupt_reads, monkeypatch):
    monkeypatch.setattr(patch, "MAX_ROUNDS", 1)
    interrupt_reads({0: run_noop, 1: lambda: export.db.orders.update_many({}, {"$set": {"a": 1}}), 2: run_noop})
    export.assert_run_fails("cannot be patched: 1 rereads.*Nothing was committed")


def test_drop_during_long_read_fails(export, interrupt_reads):
    replace_collection = lambda: export.db.orders.aggregate([{"$out": "orders"}])  # noqa: E731
    interrupt_reads({0: run_noop, 1: replace_collection})
    export.assert_run_fails("cannot be patched: the change stream has a `(drop|rename)` event")


def test_long_read_of_view_records_weaker_guarantee(export, interrupt_reads):
    export.db.command("create", "view", viewOn="orders", pipeline=[])
    interrupt_reads({0: run_noop})
    metadata = export.run_job(source={"collection": "view"}).read_metadata()
    assert (metadata["guarantee"], metadata["guarantee_reason"]) == (
        "each unchanged document once",
        "a view has no change stream",
    )


def test_user_without_change_stream_privilege_falls_back_to_full_read(export, monkeypatch, authenticated_server):
    resource, actions = {"db": "shop", "collection": ""}, ["find", "listCollections", "listIndexes"]
    admin = export.db.client.admin
    admin.command("createRole", "finder", privileges=[{"resource": resource, "actions": actions}], roles=[])
    admin.command("createUser", "finder", pwd="read-secret", roles=["finder"])
    monkeypatch.setenv("MONGO_URI", authenticated_server[1].replace("reader", "finder"))
    metadata = export.run_job(TODAY_KEY, source=UNDATED_SOURCE, incremental=True).read_metadata(TODAY_KEY)
    assert metadata["full_read_reason"] == "the change stream failed with error 13 (Unauthorized)"
    assert not export.get_check_evaluation("oplog_covers_schedule").passed
