"""Tests of reads without a snapshot during concurrent date updates, and of source validation."""

import secrets
import time
from datetime import timedelta

import pytest
from pymongo.collection import Collection
from pymongo.errors import OperationFailure

from xfer_assets.demo.servers.mongod import start_mongod, start_mongod_process
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.engine.progress import ExecutionLimits, ProgressTracker
from xfer_assets.engine.stream import ReadPlan, Stream
from xfer_assets.errors import CorruptPartitionError, XferError
from xfer_assets.io_managers.mongo import MongoIOManager
from xfer_assets.io_managers.report import ReportIOManager
from xfer_assets.stores.mongo import range_shard, ranges, reader
from xfer_assets.stores.mongo.connection import Namespace
from xfer_assets.stores.mongo.reader import CollectionReader
from xfer_assets_tests.support.exports import PARTITION_KEY, ExportHarness

pytestmark = pytest.mark.xdist_group("mongo_scans")
PARTITION = DailyPartition.from_key(PARTITION_KEY)
LIMITS = ExecutionLimits(worker_count=1)


@pytest.fixture(scope="module")
def standalone_server():
    with start_mongod_process() as server:
        yield server


@pytest.fixture
def orders(standalone_server, use_server, monkeypatch):
    use_server(standalone_server)
    monkeypatch.setattr(reader, "SHARD_BYTES", 2000)
    monkeypatch.setattr(reader, "BATCH_BYTES", 500)
    return Namespace("MONGO_URI", f"test_{secrets.token_hex(4)}", "orders")


def insert_orders(namespace, earlier_order_count=0):
    """Insert 200 orders of `PARTITION` and `earlier_order_count` orders before it, and index their date field `at`."""
    collection = namespace.get_collection()
    minutes = [*range(100, 300), *range(-earlier_order_count, 0)]
    collection.insert_many(
        {"_id": index, "at": PARTITION.start + timedelta(minutes=minute)} for index, minute in enumerate(minutes)
    )
    collection.create_index("at")
    return collection


def read_ids(source):
    return sorted(
        document["_id"]
        for document in Stream([PARTITION], lambda partition: source.create_read_plan(partition, LIMITS), LIMITS)
    )


def swap_dates_after_first_batch(monkeypatch, collection, after_swap=lambda: None):
    """After the first batch, move the first order to the end of the date index and the last order to its start.

    Then call `after_swap`. Return a list to which the row count of each batch is appended.
    """
    batch_row_counts = []

    def record_batch(row_count, size_bytes):
        batch_row_counts.append(row_count)
        if len(batch_row_counts) == 1:
            collection.update_one({"_id": 0}, {"$set": {"at": PARTITION.start + timedelta(hours=23)}})
            collection.update_one({"_id": 199}, {"$set": {"at": PARTITION.start}})
            after_swap()

    monkeypatch.setattr(range_shard, "record_batch", record_batch)
    return batch_row_counts


@pytest.mark.parametrize("earlier_order_count", [0, 2000])
@pytest.mark.parametrize("source_type", ["collection", "view", "filter"])
def test_concurrent_date_updates_neither_duplicate_nor_omit_a_document(
    orders, monkeypatch, earlier_order_count, source_type
):
    collection = insert_orders(orders, earlier_order_count)
    source = CollectionReader(orders, "at")
    if source_type == "view":
        orders.db.command("create", "view", viewOn="orders", pipeline=[])
        source = CollectionReader(Namespace("MONGO_URI", orders.database, "view"), "at")
    elif source_type == "filter":
        source = CollectionReader(orders, filter={"at": {"$gte": PARTITION.start}})
    batch_row_counts = swap_dates_after_first_batch(monkeypatch, collection)
    assert read_ids(source) == list(range(200))
    assert len(batch_row_counts) > 1


def test_concurrent_insert_does_not_cause_a_collection_scan(orders, monkeypatch):
    collection = insert_orders(orders, 2000)
    plan = CollectionReader(orders, "at").create_read_plan(PARTITION, LIMITS)
    collection.insert_one({"at": PARTITION.end})
    orders.db.command("profile", 2)
    assert len(list(Stream([PARTITION], lambda _: plan, LIMITS))) == 200
    orders.db.command("profile", 0)
    assert sum(entry.get("docsExamined", 0) for entry in orders.db.system.profile.find()) == 200


def test_export_restarts_in_id_order_if_dates_change_and_snapshot_expires(use_server, monkeypatch, tmp_path):
    monkeypatch.setattr(reader, "SHARD_BYTES", 2000)
    with start_mongod("--setParameter", "minSnapshotHistoryWindowInSeconds=0") as server:
        use_server(server)
        collection = insert_orders(Namespace("MONGO_URI", "shop", "orders"))

        def expire_snapshot():
            for _ in range(2):
                time.sleep(0.6)
                collection.database.clock.insert_one({})

        batch_row_counts = swap_dates_after_first_batch(monkeypatch, collection, expire_snapshot)
        export = ExportHarness(collection.database, tmp_path).run_job(speed={"workers": 1})
    assert export.read_ids() == list(range(200))
    assert sum(batch_row_counts) > 200


def test_clustered_collection_with_date_ids_is_read(orders):
    orders.db.create_collection("orders", clusteredIndex={"key": {"_id": 1}, "unique": True})
    dates = [PARTITION.start + timedelta(minutes=minute) for minute in range(-5, 300)]
    orders.get_collection().insert_many({"_id": date} for date in dates)
    source = CollectionReader(orders, "_id")
    assert read_ids(source) == dates[5:]
    assert (source.count_documents_without_date(), source.count_documents_before(PARTITION, 10)) == (0, 5)


def test_object_id_ranges_stay_within_the_partition_after_a_concurrent_delete(orders, monkeypatch):
    collection, original_find_boundary_value = orders.get_collection(), ranges.find_boundary_value
    partition_id = ranges.get_min_object_id(PARTITION.start + timedelta(hours=1))
    collection.insert_many(
        [{"_id": partition_id}, {"_id": ranges.get_min_object_id(PARTITION.start - timedelta(7000))}]
    )

    def find_boundary_and_delete(*arguments):
        boundary_value = original_find_boundary_value(*arguments)
        collection.delete_one({"_id": partition_id})
        return boundary_value

    monkeypatch.setattr(ranges, "find_boundary_value", find_boundary_and_delete)
    filters = ranges.split_by_object_id_time(collection, PARTITION.start, PARTITION.end, 4)
    assert sum(map(collection.count_documents, filters)) == 0


def test_server_without_bson_size_and_sample_rate_is_read(orders, monkeypatch):
    insert_orders(orders)
    original_aggregate, rejected_operators = Collection.aggregate, set()

    def reject_operators(collection, stages, **options):
        if operators := {
            operator for operator in ("$bsonSize", "$sampleRate", "$collStats") if operator in str(stages)
        }:
            rejected_operators.update(operators)
            raise OperationFailure("Feature not supported", 303)
        return original_aggregate(collection, stages, **options)

    monkeypatch.setattr(Collection, "aggregate", reject_operators)
    assert read_ids(CollectionReader(orders, "at")) == list(range(200))
    assert len(rejected_operators) == 3


@pytest.fixture
def customers(orders):
    document = {"status": "paid", "email": "a", "created_at": PARTITION.start, "items": [{"price": 1}], "line1": ""}
    orders.get_collection().insert_one({"_id": 1, **document})
    return orders


@pytest.mark.parametrize(
    ("settings", "expected_name"),
    [
        ({"filter": {"stauts": "paid"}}, "status"),
        ({"filter": {"$or": [{"Status": {"$exists": True}}]}}, "status"),
        ({"filter": {"$expr": {"$eq": ["$stauts", "paid"]}}}, "status"),
        ({"filter": {"items": {"$elemMatch": {"prcie": 1}}}}, "items.price"),
        ({"projection": {"emial": 0}}, "email"),
        ({"projection": {"itmes": {"price": 0}}}, "items.price"),
        ({"pipeline": [{"$match": {"stauts": "paid"}}]}, "status"),
        ({"date_field": "createdAt"}, "created_at"),
    ],
)
def test_misspelt_field_is_rejected_with_similar_name(customers, settings, expected_name):
    with pytest.raises(XferError, match=f"Did you mean '{expected_name}'"):
        read_ids(CollectionReader(customers, **settings))


@pytest.mark.parametrize(
    "settings",
    [
        {"filter": {"deleted_at": None, "line2": None, "items.0.price": 1, "items.3.price": None}},
        {"projection": {"password": 0}},
        {"projection": {"state": "$status"}, "pipeline": [{"$match": {"state": "paid"}}]},
    ],
)
def test_absent_field_without_similar_name_is_accepted(customers, settings):
    assert read_ids(CollectionReader(customers, **settings)) == [1]


def test_rare_field_with_similar_name_is_accepted(orders):
    orders.get_collection().insert_many([*({"status": 1} for _ in range(1100)), {"_id": 1, "statuses": 1}])
    assert read_ids(CollectionReader(orders, filter={"statuses": 1})) == [1]


@pytest.mark.parametrize("io_manager_type", [MongoIOManager, ReportIOManager])
def test_daily_collection_with_mismatched_row_count_is_corrupt_and_rebuildable(orders, io_manager_type):
    insert_orders(orders)
    io_manager = io_manager_type(Namespace("MONGO_URI", orders.database, "daily"))
    plan = CollectionReader(orders).create_read_plan(PARTITION, LIMITS)
    io_manager.write(PARTITION, plan, ProgressTracker(LIMITS))
    io_manager.get_namespace(PARTITION).get_collection().delete_one({})
    for method in (io_manager.get_write_result, io_manager.read):
        with pytest.raises(CorruptPartitionError, match=r"199 documents.*records 200"):
            method(PARTITION)
    io_manager.write(PARTITION, plan, ProgressTracker(LIMITS))
    assert io_manager.get_write_result(PARTITION).row_count == 200


def test_single_shard_aggregates_each_document_once(orders, monkeypatch):
    source = CollectionReader(orders, "at", pipeline=[{"$project": {"_id": 1}}])
    swap_dates_after_first_batch(monkeypatch, insert_orders(orders))
    plan = ReadPlan([source.create_single_shard(source.build_filter(PARTITION), 10)])
    assert sorted(row["_id"] for row in Stream([PARTITION], lambda _: plan, LIMITS)) == list(range(200))
