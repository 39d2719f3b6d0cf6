"""Tests of what a rerun of MongoExport retains, drops and rejects, and of the changes that make a partition stale."""

import gzip
import shutil
from datetime import UTC, datetime, timedelta
from pathlib import Path
from uuid import UUID

import pytest
from bson import Binary, DatetimeMS, DBRef, Decimal128, Int64, MaxKey, MinKey, ObjectId, Timestamp

from xfer_assets import MongoExport
from xfer_assets.codec.bson import split_documents
from xfer_assets.datasets import merge
from xfer_assets.datasets.partition_state import get_partition_status
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets_tests.support.exports import NOON_UTC, PARTITION_KEY

PARTITION = DailyPartition.from_key(PARTITION_KEY)
TODAY_KEY = DailyPartition.get_today().key
ALLOW_SHRINK = {"allow_shrink": True}
DAY_FILTER = {"at": {"$gte": {"$date": "{day}"}, "$lt": {"$date": "{next_day}"}}}
COUNT_SOURCE = {"pipeline": [{"$count": "orders"}]}


@pytest.fixture
def get_state(export_harness):
    def get_raw_state(source=(), **settings):
        rules = MongoExport(**export_harness.build_attributes(source, **settings)).get_partition_rules("raw")
        write_result = export_harness.get_partition().manifest.write_result
        return get_partition_status(PARTITION, lambda partition: write_result, rules).state

    return get_raw_state


def insert_orders(db, ids, **fields):
    db.orders.insert_many({"_id": order_id, "at": NOON_UTC, **fields} for order_id in ids)


def get_retained_and_dropped_counts(export_harness, partition_key=PARTITION_KEY):
    events = export_harness.result.asset_materializations_for_node("orders__raw")
    [metadata] = [event.metadata for event in events if event.partition == partition_key]
    return metadata["retained"].value, metadata["dropped"].value


def get_raw_path(export_harness):
    return Path(export_harness.destination, f"orders/raw/dt={PARTITION_KEY}/orders.bson.gz")


def test_expired_documents_are_retained_and_late_documents_are_added(
    export_harness, db, force_worker_pool, monkeypatch, get_state
):
    monkeypatch.setattr(merge, "BUCKET_ROW_COUNT", 70)
    insert_orders(db, range(1000))
    assert export_harness.run_job().get_check_evaluation("no_retained_documents").passed
    assert get_retained_and_dropped_counts(export_harness) == (0, 0)
    db.orders.delete_many({"_id": {"$lt": 400}})
    insert_orders(db, range(1000, 1401))
    assert get_state() == "stale"
    for _ in range(2):
        assert export_harness.run_job().read_ids() == list(range(1401))
        assert get_retained_and_dropped_counts(export_harness) == (400, 0)
        assert get_state() == "ok"
    check_evaluation = export_harness.get_check_evaluation("no_retained_documents")
    assert (check_evaluation.passed, check_evaluation.severity.value, check_evaluation.metadata["retained"].value) == (
        False,
        "WARN",
        400,
    )
    check_evaluation = export_harness.get_check_evaluation("counts_agree")
    assert (check_evaluation.passed, check_evaluation.description) == (True, "1,001 read, 1,401 written, 400 retained")


def test_rerun_applies_edits_and_removes_moved_or_filtered_documents(export_harness, db):
    source = {"filter": {"status": "paid"}}
    insert_orders(db, range(5), status="paid", total=1)
    export_harness.run_job(source=source)
    db.orders.delete_one({"_id": 0})
    for order_id, fields in enumerate([{"total": 2}, {"at": NOON_UTC + timedelta(1)}, {"status": "void"}], 1):
        db.orders.update_one({"_id": order_id}, {"$set": fields})
    documents = export_harness.run_job(source=source).read_documents()
    assert sorted((document["_id"], document["total"]) for document in documents) == [(0, 1), (1, 2), (4, 1)]
    assert get_retained_and_dropped_counts(export_harness) == (1, 0)


def test_merge_matches_ids_of_every_type(export_harness, db):
    ids = [None, "", " ", "$a", MinKey(), MaxKey(), float("nan"), -1, 2**40, 0.5, Decimal128("1.25"), True, {}]
    ids += [ObjectId(), Binary.from_uuid(UUID(int=1)), DatetimeMS(2**62), Timestamp(1, 1), DBRef("c", 1), {"a": [1]}]
    insert_orders(db, ids)

    def export_documents():
        return sorted(split_documents(gzip.decompress(export_harness.run_job().get_partition().data_file.read())))

    expected_documents = export_documents()
    assert len(expected_documents) == len(ids)
    assert export_documents() == expected_documents
    db.orders.delete_many({})
    assert export_documents() == expected_documents
    insert_orders(db, ids, at=NOON_UTC + timedelta(1))
    assert export_documents() == []


def test_equal_numbers_of_different_types_are_one_id(export_harness, db):
    insert_orders(db, [1, 2, {"a": 3}])
    export_harness.run_job()
    db.orders.delete_many({})
    insert_orders(db, [1.0, Int64(2), {"a": Decimal128("3")}])
    assert len(export_harness.run_job().read_lines()) == 3


def test_time_series_retains_documents_that_share_an_id(export_harness, db):
    db.create_collection("orders", timeseries={"timeField": "at"})
    db.orders.insert_many({"_id": 1, "at": NOON_UTC + timedelta(hours=index), "n": index} for index in range(3))
    export_harness.run_job()
    db.orders.delete_many({"n": {"$lt": 2}})
    assert sorted(document["n"] for document in export_harness.run_job().read_documents()) == [0, 1, 2]


def test_partition_exported_while_open_retains_documents(export_harness, db):
    insert_orders(db, range(3), at=datetime.now(UTC))
    assert export_harness.run_job(TODAY_KEY).read_metadata(TODAY_KEY)["closed"] is False
    db.orders.delete_many({})
    assert export_harness.run_job(TODAY_KEY).read_ids(TODAY_KEY) == [0, 1, 2]


@pytest.mark.parametrize("options", [{"config": ALLOW_SHRINK}, {"on_delete": "drop"}], ids=["run", "setting"])
def test_dropped_documents_are_counted_per_partition(export_harness, db, options):
    insert_orders(db, range(4))
    insert_orders(db, [4], at=NOON_UTC + timedelta(1))
    export_harness.run_job(PARTITION_KEY, "2024-03-02")
    db.orders.delete_many({"_id": {"$lt": 2}})
    db.orders.update_one({"_id": 2}, {"$set": {"at": NOON_UTC + timedelta(1)}})
    insert_orders(db, range(5, 10))
    assert export_harness.run_job(PARTITION_KEY, "2024-03-02", **options).read_ids() == [3, 5, 6, 7, 8, 9]
    assert [get_retained_and_dropped_counts(export_harness, key) for key in (PARTITION_KEY, "2024-03-02")] == [
        (0, 2),
        (0, 0),
    ]


def test_changed_setting_is_rejected_with_both_values(export_harness, db, get_state):
    insert_orders(db, range(2), paid=NOON_UTC)
    db.other.insert_many({"at": NOON_UTC} for _ in range(3))
    stored_sha256 = export_harness.run_job().get_partition().manifest.write_result.sha256
    for arguments, expected_message in [
        ({"source": {"date_field": "paid"}}, '`date_field` was "at", and is now "paid"'),
        ({"source": {"filter": {"_id": {"$gte": 0}}}}, "`filter` was {}, and is now {"),
        ({"source": {"projection": ["at"]}}, '`projection` was {}, and is now {"at":1}'),
        ({"source": COUNT_SOURCE}, r"`pipeline` was \[\], and is now \[{"),
        ({"timezone": "Asia/Tokyo"}, '`timezone` was "UTC", and is now "Asia/Tokyo"'),
        ({"source": {"collection": "other"}}, r'`namespace` was "\w+.orders", and is now "\w+.other"'),
    ]:
        export_harness.assert_run_fails(f"{expected_message}.*--allow-shrink.*allow_shrink", **arguments)
        assert get_state(**arguments) == "outdated"
    assert export_harness.get_partition().manifest.write_result.sha256 == stored_sha256
    assert len(export_harness.run_job(config=ALLOW_SHRINK, **arguments).read_lines()) == 3
    assert get_retained_and_dropped_counts(export_harness) == (0, 2)


@pytest.mark.parametrize(
    "source",
    [{"projection": {"_id": 0}}, {"pipeline": [{"$set": {"_id": "$at"}}]}, {"collection": "grouped"}],
    ids=["projection", "pipeline", "view"],
)
def test_shrinking_partition_without_row_identity_requires_allow_shrink(export_harness, db, source, get_state):
    db.create_collection("grouped", viewOn="orders", pipeline=[{"$unset": "_id"}])
    insert_orders(db, range(3))
    export_harness.run_job(source=source)
    db.orders.delete_one({"_id": 0})
    assert get_state(source) == "ok"
    export_harness.assert_run_fails("now has 2 documents.* built from 3", source=source)
    assert len(export_harness.run_job(source=source, config=ALLOW_SHRINK).read_lines()) == 2
    assert get_retained_and_dropped_counts(export_harness) == (0, 1)


def test_undated_export_that_shrinks_by_more_than_half_is_rejected(export_harness, db):
    source = {"date_field": None}
    insert_orders(db, range(4))
    export_harness.run_job(TODAY_KEY, source=source)
    db.orders.delete_many({"_id": {"$lt": 2}})
    assert export_harness.run_job(TODAY_KEY, source=source).read_ids(TODAY_KEY) == [2, 3]
    db.orders.delete_many({})
    export_harness.assert_run_fails("now has 0 documents.* built from 2", TODAY_KEY, source=source)
    assert export_harness.read_ids(TODAY_KEY) == [2, 3]


def test_missing_raw_is_not_rebuilt_with_fewer_rows_than_ndjson(export_harness, db):
    insert_orders(db, range(3))
    shutil.rmtree(get_raw_path(export_harness.run_job()).parent)
    assert export_harness.run_job().read_ids() == [0, 1, 2]
    shutil.rmtree(get_raw_path(export_harness).parent)
    db.orders.delete_many({})
    export_harness.assert_run_fails("`raw` is missing.* 0 documents, but .*ndjson.* has 3")
    assert (export_harness.read_ids(), get_raw_path(export_harness).exists()) == ([0, 1, 2], False)
    assert export_harness.run_job(config=ALLOW_SHRINK).read_ids() == []
    assert get_retained_and_dropped_counts(export_harness) == (0, 3)


@pytest.mark.parametrize("json_mode", ["relaxed", "plain"])
def test_missing_raw_is_rebuilt_only_if_the_source_has_every_derived_id(export_harness, db, json_mode):
    ids = [ObjectId(), Binary.from_uuid(UUID(int=1)), "a" * 24, 1]
    insert_orders(db, ids)
    shutil.rmtree(get_raw_path(export_harness.run_job(format=json_mode)).parent)
    insert_orders(db, [2])
    assert len(export_harness.run_job(format=json_mode).read_lines()) == 5
    shutil.rmtree(get_raw_path(export_harness).parent)
    db.orders.delete_many({"_id": {"$in": ids[:2]}})
    insert_orders(db, range(3, 6))
    export_harness.assert_run_fails("`raw` is missing.* 2 documents of .*ndjson", format=json_mode)
    assert (len(export_harness.read_lines()), get_raw_path(export_harness).exists()) == (5, False)
    assert len(export_harness.run_job(format=json_mode, config=ALLOW_SHRINK).read_lines()) == 6
    assert get_retained_and_dropped_counts(export_harness) == (0, 2)


def test_missing_raw_is_compared_with_the_ids_of_parquet(export_harness, db):
    ids = [ObjectId() for _ in range(5)]
    for new_ids in (ids[:2], ids[2:3]):
        insert_orders(db, new_ids)
        shutil.rmtree(get_raw_path(export_harness.run_job(outputs=["parquet"])).parent)
    db.orders.delete_one({"_id": ids[0]})
    insert_orders(db, ids[3:])
    export_harness.assert_run_fails("`raw` is missing.* 1 document of .*parquet", outputs=["parquet"])


def test_missing_raw_is_compared_with_the_source_count_and_settings_of_ndjson(export_harness, db):
    insert_orders(db, range(3))
    shutil.rmtree(get_raw_path(export_harness.run_job(source=COUNT_SOURCE)).parent)
    export_harness.assert_run_fails("`timezone` was", source=COUNT_SOURCE, timezone="Asia/Tokyo")
    db.orders.delete_one({"_id": 0})
    export_harness.assert_run_fails("now has 2 documents.* built from 3", source=COUNT_SOURCE)
    assert export_harness.read_documents() == [{"orders": 3}]


def test_missing_raw_of_a_time_series_is_rebuilt_only_with_the_same_ids(export_harness, db):
    db.create_collection("orders", timeseries={"timeField": "at"})
    insert_orders(db, range(3))
    for _ in range(2):
        shutil.rmtree(get_raw_path(export_harness.run_job()).parent)
    db.orders.delete_many({"_id": 0})
    insert_orders(db, [3])
    export_harness.assert_run_fails("`raw` is missing.*ndjson")


@pytest.mark.parametrize("source", [{}, COUNT_SOURCE], ids=["merged", "not merged"])
@pytest.mark.parametrize(
    "corrupt_bytes",
    [lambda file_bytes: b"", lambda file_bytes: file_bytes[:20] + bytes([file_bytes[20] ^ 1]) + file_bytes[21:]],
    ids=["empty", "bit flip"],
)
def test_corrupt_raw_requires_allow_shrink(export_harness, db, source, corrupt_bytes):
    insert_orders(db, range(3))
    expected_lines = export_harness.run_job(source=source).read_lines()
    path = get_raw_path(export_harness)
    path.write_bytes(corrupt_data := corrupt_bytes(path.read_bytes()))
    export_harness.assert_run_fails("allow_shrink", source=source)
    assert path.read_bytes() == corrupt_data
    assert export_harness.run_job(source=source, config=ALLOW_SHRINK).read_lines() == expected_lines


@pytest.mark.parametrize("query", [{"filter": DAY_FILTER}, {"pipeline": [{"$match": DAY_FILTER}]}], ids=str)
def test_date_placeholders_partition_the_source(export_harness, db, query, get_state):
    source = {"date_field": None, **query}
    db.orders.insert_many({"_id": index, "at": NOON_UTC + timedelta(index)} for index in range(3))
    export_harness.run_job(PARTITION_KEY, "2024-03-02", source=source)
    assert (export_harness.read_ids(), export_harness.read_ids("2024-03-02")) == ([0], [1])
    insert_orders(db, [3], at=NOON_UTC + timedelta(1))
    assert get_state(source) == "ok"
    db.orders.delete_one({"_id": 0})
    insert_orders(db, [4])
    assert get_state(source) == "stale"
    assert export_harness.run_job(source=source).read_ids() == [0, 4]


def test_each_source_change_makes_partition_stale_until_rerun(export_harness, db, get_state):
    source = {"updated_field": "updated"}
    insert_orders(db, range(3), updated=NOON_UTC)
    export_harness.run_job(source=source)
    for change_source in [
        lambda: db.orders.delete_one({"_id": 0}),
        lambda: (db.orders.delete_one({"_id": 1}), insert_orders(db, [3])),
        lambda: db.orders.update_one({"_id": 2}, {"$currentDate": {"updated": True}}),
    ]:
        assert get_state(source) == "ok"
        change_source()
        assert get_state(source) == "stale"
        export_harness.run_job(source=source)
    assert (get_state(source), get_state(source, on_delete="drop")) == ("ok", "stale")
    assert export_harness.read_ids() == [0, 1, 2, 3]
