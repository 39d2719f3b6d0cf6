"""Tests of dates stored as text or numbers, on a real MongoDB server."""

from datetime import UTC, date, datetime, timedelta, timezone
from zoneinfo import ZoneInfo

import bson
import pytest
from bson import Decimal128, Int64

from xfer_assets import MongoExport
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.engine.progress import ExecutionLimits
from xfer_assets.errors import XferError
from xfer_assets.stores.mongo.connection import Namespace
from xfer_assets.stores.mongo.date_formats import create_date_field
from xfer_assets.stores.mongo.reader import CollectionReader
from xfer_assets_tests.support.exports import NOON_UTC, PARTITION_KEY, ExportHarness

PARTITION = DailyPartition(date(2024, 3, 10), "America/New_York")  # 23 hours
INSTANTS = [PARTITION.start + timedelta(minutes=30 * index) for index in range(-60, 110)]
INSTANTS += [boundary - timedelta(microseconds=1) for boundary in (PARTITION.start, PARTITION.end)]
LOCAL_ZONE = ZoneInfo(PARTITION.timezone)
ENCODERS_BY_FORMAT = {
    "iso": [
        lambda instant: instant.isoformat().replace("+00:00", "Z"),
        lambda instant: instant.strftime("%Y-%m-%dT%H:%M:%S.%f999Z"),
        lambda instant: instant.astimezone(timezone(timedelta(hours=14))).isoformat(),
        lambda instant: instant.astimezone(timezone(timedelta(hours=-12))).strftime("%Y-%m-%d %H:%M:%S-12"),
        lambda instant: instant.astimezone(timezone(timedelta(hours=5.5))).strftime("%Y-%m-%d %H:%M:%S %z"),
        lambda instant: instant.astimezone(LOCAL_ZONE).strftime("%Y-%m-%d %H:%M"),
        lambda instant: instant.astimezone(LOCAL_ZONE).date().isoformat(),
        lambda instant: ["", (instant + timedelta(hours=20)).isoformat(), instant.isoformat()],
    ],
    "epoch_seconds": [
        lambda instant: int(instant.timestamp()),
        lambda instant: instant.timestamp(),
        lambda instant: Decimal128(str(instant.timestamp())),
        lambda instant: [instant.timestamp() + 70_000, instant.timestamp()],
    ],
    "epoch_millis": [
        lambda instant: Int64(instant.timestamp() * 1000),
        lambda instant: instant.timestamp() * 1000,
    ],
}
UNDATED_VALUES = [None, True, "", "n/a", "2024-02-30", "2023-02-29", "2024-03-10T25:00", "2024-03-10 noon"]
UNDATED_VALUES += ["2024-03-10\n", "03/10/2024", float("nan"), float("inf"), 1.71e18, {"day": "2024-03-10"}, []]


def create_reader(db, date_format, field="at"):
    return CollectionReader(Namespace("MONGO_URI", db.name, "orders"), field, date_format=date_format)


def read_ids(reader, partition):
    shards = reader.create_read_plan(partition, ExecutionLimits()).shards
    batches = (batch for shard in shards for batch in shard.iter_batches())
    return sorted(document["_id"] for batch in batches for document in bson.decode_all(batch.data))


@pytest.mark.parametrize("date_format", ENCODERS_BY_FORMAT)
def test_each_document_is_in_its_partition_or_is_counted_as_undated(db, date_format):
    encoders = [*ENCODERS_BY_FORMAT[date_format], lambda instant: instant]
    dated_values = [(instant, encode_date(instant)) for instant in INSTANTS for encode_date in encoders]
    db.orders.insert_many({"_id": index, "at": stored_value} for index, (_, stored_value) in enumerate(dated_values))
    db.orders.insert_many([{}, *({"at": stored_value} for stored_value in UNDATED_VALUES)])
    db.orders.create_index("at")
    reader = create_reader(db, date_format)
    for partition in (PARTITION - 1).get_range(PARTITION + 1):
        expected = [
            index for index, (instant, _) in enumerate(dated_values) if partition.start <= instant < partition.end
        ]
        assert read_ids(reader, partition) == expected
        date_field = reader.get_date_field("at")
        filters = date_field.split_range(db.orders, partition.start, partition.end, partition.timezone, 5)
        assert sorted(document["_id"] for match in filters for document in db.orders.find(match)) == expected
    assert reader.count_documents_without_date() == len(UNDATED_VALUES) + 1
    assert reader.count_documents_before(PARTITION, 0) == sum(instant < PARTITION.start for instant, _ in dated_values)


@pytest.mark.parametrize("date_format", ENCODERS_BY_FORMAT)
def test_date_queries_use_the_index(db, date_format):
    encode_date = ENCODERS_BY_FORMAT[date_format][0]
    db.orders.insert_many({"at": encode_date(PARTITION.start + timedelta(hours=hours))} for hours in range(-500, 500))
    db.orders.create_index("at")
    date_field = create_date_field("at", date_format)

    def count_examined_documents(match):
        return db.orders.find(match).explain()["executionStats"]["totalDocsExamined"]

    range_arguments = (PARTITION.start, PARTITION.end, PARTITION.timezone)
    assert 23 <= count_examined_documents(date_field.build_range_filter(*range_arguments)) <= 96
    assert sum(map(count_examined_documents, date_field.build_undated_filters())) == 0
    filters = date_field.split_range(db.orders, *range_arguments, 4)
    assert sum(map(count_examined_documents, filters)) <= 96
    assert sorted(map(db.orders.count_documents, filters)) == [0, 5, 6, 6, 6]


def test_earliest_iso_date_in_nested_arrays_selects_the_partition(db):
    db.orders.insert_one({"_id": 1, "events": [{"at": ["2024-03-12", "2024-03-10"]}, {"at": "2024-03-11"}]})
    reader = create_reader(db, "iso", "events.at")
    assert (read_ids(reader, PARTITION), read_ids(reader, PARTITION + 1)) == ([1], [])


@pytest.mark.parametrize(
    ("date_format", "stored_value", "expected_message"),
    [
        ("epoch_seconds", 1_710_000_000_000, "Set `date_format: epoch_millis`"),
        ("epoch_millis", 1_710_000_000, "Set `date_format: epoch_seconds`"),
        ("iso", 1_710_000_000, "No document .* `date_format`, which is iso"),
        (None, "2024-03-10", "No document .* set `date_format` to iso"),
    ],
)
def test_mismatched_date_format_is_rejected(db, date_format, stored_value, expected_message):
    db.orders.insert_one({"at": stored_value})
    with pytest.raises(XferError, match=expected_message):
        read_ids(create_reader(db, date_format), PARTITION)


@pytest.mark.parametrize("date_format", ["iso", "epoch_seconds"])
def test_export_detects_updates_and_a_changed_date_format(db, tmp_path, date_format):
    encode_date, now = ENCODERS_BY_FORMAT[date_format][0], datetime.now(UTC)
    db.orders.insert_one({"_id": 1, "at": encode_date(NOON_UTC), "updated": encode_date(now)})
    db.orders.insert_one({"_id": 2, "at": NOON_UTC})
    source = {"date_format": date_format, "updated_field": "updated"}
    harness = ExportHarness(db, tmp_path).run_job(source=source)
    assert harness.read_ids() == [1, 2]
    rules = MongoExport(**harness.build_attributes(source)).get_partition_rules("raw")
    arguments = (DailyPartition.from_key(PARTITION_KEY), harness.get_partition().manifest.write_result)
    assert rules.find_source_change(*arguments) is None
    db.orders.update_one({"_id": 1}, {"$set": {"updated": encode_date(now + timedelta(seconds=1))}})
    assert rules.find_source_change(*arguments) == "documents have a newer `updated`"
    harness.assert_run_fails(f'`date_format` was "{date_format}", and is now null')
    del arguments[1].metadata["source_settings"]["date_format"]
    assert rules.find_setting_change(*arguments) == f'`date_format` was null, and is now "{date_format}"'


def test_report_and_load_read_text_dates(db, tmp_path, run_xfer, write_pipeline_file):
    db.orders.insert_many([{"_id": 1, "at": "2024-03-02T01:00+02:00"}, {"_id": 2, "at": "2024-03-01T01:00+02:00"}])
    db.orders.create_index("at")
    source = {"database": db.name, "collection": "orders", "date_field": "at", "date_format": "iso"}
    report_settings = {"name": "ids", "pipeline": [{"$project": {"_id": 1}}], "database": db.name, "destination": "out"}
    load_settings = {"name": "copy", "destination": {"database": db.name, "collection": "copy"}}
    path = write_pipeline_file(
        ("MongoReport", report_settings | {"source": source}), ("MongoLoad", load_settings | {"source": source})
    )
    cli_result = run_xfer("run", path, "--day", PARTITION_KEY)
    assert cli_result.exit_code == 0, cli_result.output
    assert (tmp_path / f"out/ids/csv/dt={PARTITION_KEY}/ids.csv").read_text("utf-8-sig").split() == ["_id", "1"]
    assert db.copy.distinct("_id") == [1]
