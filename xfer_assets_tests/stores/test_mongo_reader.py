"""MongoDB reads under concurrent writes and injected server failures."""

import time
from dataclasses import replace

import bson
import pytest

from xfer_assets.datasets.dataset import Dataset
from xfer_assets.demo.servers.mongod import start_mongod, start_mongod_process
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.engine.progress import ExecutionLimits, ProgressTracker
from xfer_assets.formats import bson as bson_format
from xfer_assets.pipelines.mongo_export.plan import SNAPSHOT_GUARANTEE, UNCHANGED_ONCE_GUARANTEE, plan_export
from xfer_assets.stores.mongo.connection import Namespace
from xfer_assets.stores.mongo.reader import CollectionReader
from xfer_assets.stores.objects import parse_location

PARTITION, LIMITS = DailyPartition.get_today(), ExecutionLimits(worker_count=2)
ACCOUNT_IDS = [*range(150), *(f"id-{index}" for index in range(150))]


@pytest.fixture
def export_with_hook(tmp_path, force_worker_pool):
    """Return a function that plans an export of 300 accounts, calls `after_plan`, then reads in parallel."""

    def run_export(database, after_plan):
        namespace = Namespace("MONGO_URI", database, "accounts")
        accounts = namespace.get_collection()
        accounts.insert_many({"_id": account_id, "balance": 100} for account_id in ACCOUNT_IDS)
        plan = plan_export(CollectionReader(namespace), LIMITS, PARTITION)
        assert len(plan.shards) > 3
        plan.shards = [replace(shard, batch_row_count=5) for shard in plan.shards]
        after_plan(accounts)
        dataset = Dataset(parse_location(f"{tmp_path}/accounts/raw"))
        write_result = dataset.write(PARTITION, plan, bson_format.BsonFormat(), "none", ProgressTracker(LIMITS))
        return bson.decode_all(dataset.get_partition(PARTITION).data_file.read()), write_result.metadata["guarantee"]

    return run_export


def get_ids(documents):
    return [document["_id"] for document in documents]


def delete_ten_accounts(accounts):
    accounts.delete_many({"_id": {"$in": ACCOUNT_IDS[::30]}})


def test_snapshot_read_excludes_concurrent_update(db, export_with_hook):
    def decrement_balance(accounts):
        accounts.update_one({"_id": 0}, {"$inc": {"balance": -40}})

    documents, guarantee = export_with_hook(db.name, decrement_balance)
    assert (sum(document["balance"] for document in documents), guarantee) == (30_000, SNAPSHOT_GUARANTEE)


def test_snapshot_read_includes_concurrently_deleted_documents(db, export_with_hook):
    assert sorted(get_ids(export_with_hook(db.name, delete_ten_accounts)[0]), key=str) == sorted(ACCOUNT_IDS, key=str)


@pytest.mark.parametrize("fail_point_options", [{"errorCode": 43}, {"closeConnection": True}])
def test_killed_cursor_resumes_without_missing_or_duplicate_documents(db, export_with_hook, fail_point_options):
    def inject_get_more_failures(accounts):
        fail_point_data = {"failCommands": ["getMore"], **fail_point_options}
        db.client.admin.command("configureFailPoint", "failCommand", mode={"times": 3}, data=fail_point_data)

    documents, guarantee = export_with_hook(db.name, inject_get_more_failures)
    assert (sorted(get_ids(documents), key=str), guarantee) == (sorted(ACCOUNT_IDS, key=str), SNAPSHOT_GUARANTEE)


def test_standalone_server_returns_each_unchanged_document_once(use_server, export_with_hook):
    with start_mongod_process() as server:
        use_server(server)
        documents, guarantee = export_with_hook("bank", delete_ten_accounts)
    assert sorted(get_ids(documents), key=str) == sorted(set(ACCOUNT_IDS) - set(ACCOUNT_IDS[::30]), key=str)
    assert guarantee == UNCHANGED_ONCE_GUARANTEE


def test_expired_snapshot_read_completes_with_weaker_guarantee(use_server, export_with_hook):
    def expire_snapshot(accounts):
        for _ in range(3):
            time.sleep(1)
            accounts.database.clock.insert_one({})
        delete_ten_accounts(accounts)

    with start_mongod("--setParameter", "minSnapshotHistoryWindowInSeconds=1") as server:
        use_server(server)
        documents, guarantee = export_with_hook("bank", expire_snapshot)
    assert sorted(get_ids(documents), key=str) == sorted(set(ACCOUNT_IDS) - set(ACCOUNT_IDS[::30]), key=str)
    assert guarantee == UNCHANGED_ONCE_GUARANTEE
