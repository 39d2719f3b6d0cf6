"""Tests of late data that only the change stream detects."""

from datetime import timedelta

import pytest
from bson import ObjectId

from xfer_assets import MongoExport
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.pipelines.mongo_export import edits, fingerprint
from xfer_assets.stores.mongo import change_stream
from xfer_assets_tests.support.exports import NOON_UTC

PARTITION_KEYS = ["2024-03-01", "2024-03-02", "2024-03-03"]


@pytest.fixture(autouse=True)
def _extend_scan_timeout(monkeypatch):
    monkeypatch.setattr(edits, "SCAN_TIMEOUT_SECONDS", 60)


def find_stale_partition_keys(export_harness, source=()):
    rules = MongoExport(**export_harness.build_attributes(source)).get_partition_rules("raw")
    write_results = {
        partition_key: export_harness.get_partition("raw", partition_key).manifest.write_result
        for partition_key in PARTITION_KEYS
    }
    return [
        partition_key
        for partition_key in PARTITION_KEYS
        if rules.find_source_change(DailyPartition.from_key(partition_key), write_results[partition_key])
    ]


def export_partitions(export_harness, convert_date=lambda date: date, source=()):
    for index in range(3):
        date = NOON_UTC + timedelta(days=index)
        export_harness.db.orders.insert_one(
            {"_id": ObjectId.from_datetime(date), "index": index, "at": convert_date(date)}
        )
    export_harness.run_job(PARTITION_KEYS[0], PARTITION_KEYS[-1], source=source, outputs=[])


@pytest.mark.parametrize(
    ("convert_date", "source"),
    [
        (lambda date: [date + timedelta(days=1), date], {}),
        (lambda date: None, {"date_field": "_id"}),
        (lambda date: date.isoformat(), {"date_format": "iso"}),
        (lambda date: date.timestamp(), {"date_format": "epoch_seconds"}),
    ],
)
def test_edit_makes_only_its_partition_stale_until_rerun(export_harness, db, convert_date, source):
    export_partitions(export_harness, convert_date, source)
    db.orders.insert_one({"at": "no date"})
    assert find_stale_partition_keys(export_harness, source) == []
    db.orders.update_one({"index": 1}, {"$set": {"paid": True}})
    assert find_stale_partition_keys(export_harness, source) == [PARTITION_KEYS[1]]
    export_harness.run_job(PARTITION_KEYS[1], source=source, outputs=[])
    assert find_stale_partition_keys(export_harness, source) == []


def test_equal_insert_and_delete_counts_are_detected_without_checksum(export_harness, db, monkeypatch):
    monkeypatch.setattr(fingerprint, "MAX_CHECKSUM_ROWS", 0)
    export_partitions(export_harness)
    db.orders.delete_one({"index": 0})
    db.orders.insert_one({"at": NOON_UTC})
    assert find_stale_partition_keys(export_harness) == PARTITION_KEYS[:1]


def test_edit_outside_filter_is_ignored(export_harness, db):
    source = {"filter": {"index": {"$lt": 9}}}
    export_partitions(export_harness, source=source)
    db.orders.insert_one({"at": NOON_UTC, "index": 9})
    assert find_stale_partition_keys(export_harness, source) == []


def test_scan_timeout_falls_back_to_counts_without_retry(export_harness, db, monkeypatch):
    export_partitions(export_harness)
    db.orders.update_many({}, {"$set": {"paid": True}})
    db.orders.insert_one({"at": NOON_UTC})
    monkeypatch.setattr(edits, "SCAN_TIMEOUT_SECONDS", 0.5)
    scan_calls, iter_changes = [], change_stream.iter_changes

    def iter_blocked_changes(*arguments):
        scan_calls.append(arguments)
        fail_point = {"failCommands": ["aggregate"], "blockConnection": True, "blockTimeMS": 1000}
        db.client.admin.command("configureFailPoint", "failCommand", mode={"times": 1}, data=fail_point)
        return iter_changes(*arguments)

    monkeypatch.setattr(change_stream, "iter_changes", iter_blocked_changes)
    assert find_stale_partition_keys(export_harness) == PARTITION_KEYS[:1]
    assert len(scan_calls) == 1
