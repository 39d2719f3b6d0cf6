"""Tests of the data that MongoExport writes, and of its Dagster definitions."""

import gzip
import json
import subprocess
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from uuid import UUID

import dagster as dg
import pytest
from bson import Binary, DatetimeMS, DBRef, MaxKey, MinKey, ObjectId, Regex
from dagster_aws.s3 import S3Resource

from xfer_assets import MongoExport, XferError, build_definitions
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.engine.progress import ExecutionLimits
from xfer_assets.engine.shards import Batch
from xfer_assets.stores.mongo.bulk_write import insert_batch
from xfer_assets.stores.mongo.connection import Namespace
from xfer_assets.stores.mongo.reader import CollectionReader
from xfer_assets_tests.support.exports import NOON_UTC, PARTITION_KEY
from xfer_assets_tests.support.snapshots import UNDATED_SOURCE

TODAY_KEY = DailyPartition.get_today().key


def build_orders(document_count, **fields):
    return [{"_id": index, "at": NOON_UTC + timedelta(seconds=index), **fields} for index in range(document_count)]


@pytest.fixture
def assert_matches_mongoexport(export_harness, mongo_tools_directory, mongo_server):
    def assert_exports_match(json_mode="relaxed"):
        command = [mongo_tools_directory / "mongoexport", mongo_server.env["MONGO_URI"], "--quiet"]
        command += ["-d", export_harness.db.name, "-c", "orders", "--jsonFormat", json_mode]
        expected_lines = subprocess.run(command, capture_output=True, check=True).stdout.splitlines()
        actual_lines = export_harness.run_job(TODAY_KEY, source=UNDATED_SOURCE, format=json_mode).read_lines(TODAY_KEY)
        assert sorted(map(normalize_line, actual_lines)) == sorted(map(normalize_line, expected_lines))
        return len(actual_lines)

    def reject_constant(constant):
        raise AssertionError(f"{constant} is not JSON")

    def normalize_double(fields):
        is_double = len(fields) == 1 and fields[0][0] == "$numberDouble"
        return ("double", float(fields[0][1])) if is_double else fields

    def normalize_line(line):
        return repr(json.loads(line, object_pairs_hook=normalize_double, parse_constant=reject_constant))

    return assert_exports_match


@pytest.mark.parametrize("json_mode", ["relaxed", "canonical"])
def test_edge_case_values_match_mongoexport(db, assert_matches_mongoexport, json_mode):
    values = [DatetimeMS(253402300800000), DatetimeMS(-62167219200000), NOON_UTC, 1.0, 2**40]
    values += [float("nan"), float("inf"), DBRef("c", 1), MinKey(), Regex(r"\p{L}")]
    values += [Binary.from_uuid(UUID(int=5))]
    db.orders.insert_many({"value": value} for value in values)
    assert assert_matches_mongoexport(json_mode) == len(values)


@pytest.mark.parametrize("json_mode", ["relaxed", "canonical"])
def test_bson_corpus_matches_mongoexport(db, corpus_directory, assert_matches_mongoexport, json_mode):
    cases = [
        bytes.fromhex(case[bson_key])
        for path in sorted((corpus_directory / "bson").glob("*.json"))
        for case in json.loads(path.read_text()).get("valid", ())
        for bson_key in ("canonical_bson", "degenerate_bson")
        if bson_key in case
    ]
    for case in cases:
        with suppress(XferError):  # the server rejects some cases, such as an invalid BSON column
            insert_batch(Namespace("MONGO_URI", db.name, "orders"), Batch(case, 1))
    assert assert_matches_mongoexport(json_mode) > 700


@pytest.mark.parametrize("file_name", ["countries-small.json", "products.json"])
def test_real_datasets_match_mongoexport(
    db, corpus_directory, mongo_tools_directory, mongo_server, assert_matches_mongoexport, file_name
):
    command = [mongo_tools_directory / "mongoimport", mongo_server.env["MONGO_URI"], "--quiet"]
    subprocess.run([*command, "-d", db.name, "-c", "orders", corpus_directory / "datasets" / file_name], check=True)
    assert assert_matches_mongoexport() == db.orders.count_documents({}) > 0


def test_mongorestore_restores_raw_export_with_indexes_and_options(
    export_harness, db, force_worker_pool, mongo_tools_directory, mongo_server, tmp_path
):
    db.create_collection("orders", validator={"at": {"$type": "date"}})
    db.orders.create_index([("at", -1)], unique=True, name="newest")
    db.orders.insert_many(build_orders(300))
    (tmp_path / "copy.bson.gz").write_bytes(export_harness.run_job().get_partition().data_file.read())
    metadata = json.dumps(export_harness.read_metadata()["metadata"]).encode()
    (tmp_path / "copy.metadata.json.gz").write_bytes(gzip.compress(metadata))
    command = [mongo_tools_directory / "mongorestore", mongo_server.env["MONGO_URI"], "--gzip", "--quiet"]
    subprocess.run([*command, "-d", db.name, "-c", "copy", tmp_path / "copy.bson.gz"], check=True)
    assert list(db.copy.find().sort("_id")) == list(db.orders.find().sort("_id"))
    assert db.copy.index_information() == db.orders.index_information()
    assert db.copy.options() == db.orders.options()


def test_misspelled_collection_error_suggests_similar_names(export_harness, db):
    db.orders.insert_many(build_orders(1))
    export_harness.assert_run_fails("orders/raw, 2024-03-01: .*Did you mean 'orders'", source={"collection": "Order"})


def test_parallel_export_includes_ids_of_every_type(export_harness, db, force_worker_pool):
    id_factories = [int, str, lambda index: ObjectId(), lambda index: Binary.from_uuid(UUID(int=index))]
    id_factories += [lambda index: {"part": index}, lambda index: index + 0.5, lambda index: f"${index}", DatetimeMS]
    ids = [create_id(index) for create_id in id_factories for index in range(40)] + [
        MinKey(),
        MaxKey(),
        None,
        float("nan"),
    ]
    db.orders.insert_many({"_id": document_id, "at": NOON_UTC, "n": index} for index, document_id in enumerate(ids))
    source = CollectionReader(Namespace("MONGO_URI", db.name, "orders"), "at")
    assert len(source.create_read_plan(DailyPartition.from_key(PARTITION_KEY), ExecutionLimits()).shards) > 4
    assert sorted(document["n"] for document in export_harness.run_job().read_documents()) == list(range(len(ids)))


def test_midnight_belongs_to_one_partition_and_dst_partition_has_23_hours(export_harness, db):
    midnight = datetime(2024, 3, 30, 23, tzinfo=UTC)
    db.orders.insert_many({"_id": index, "at": midnight + timedelta(hours=index)} for index in range(-1, 25))
    export_harness.run_job("2024-03-30", "2024-04-01", timezone="Europe/Berlin")
    ids_by_partition = [export_harness.read_ids(key) for key in ("2024-03-30", "2024-03-31", "2024-04-01")]
    assert ids_by_partition == [[-1], list(range(23)), [23, 24]]


def test_date_array_is_partitioned_by_earliest_date(export_harness, db, force_worker_pool):
    db.orders.create_index("at")
    offsets = [timedelta(days=1), timedelta(hours=5), timedelta(0)]
    db.orders.insert_many(
        {**document, "at": [document["at"] + offset for offset in offsets]} for document in build_orders(200)
    )
    export_harness.run_job(PARTITION_KEY, "2024-03-02")
    assert (export_harness.read_ids(), export_harness.read_ids("2024-03-02")) == (list(range(200)), [])


def test_object_id_date_field_partitions_by_its_timestamp(export_harness, db, force_worker_pool):
    timestamps = [NOON_UTC + timedelta(minutes=5 * index) for index in range(-150, 150)]
    db.orders.insert_many({"_id": ObjectId.from_datetime(timestamp), "pad": "x" * 50} for timestamp in timestamps)
    assert len(export_harness.run_job(source={"date_field": "_id"}).read_lines()) == 288


@pytest.mark.parametrize("is_indexed", [True, False])
def test_check_counts_documents_outside_all_partitions(export_harness, db, is_indexed):
    db.orders.insert_many([*build_orders(2), {}, {"at": None}, {"at": PARTITION_KEY}, {"at": datetime(2020, 1, 1)}])
    if is_indexed:
        db.orders.create_index("at")
    check_evaluation = export_harness.run_job().get_check_evaluation("all_documents_dated")
    assert not check_evaluation.passed
    assert (check_evaluation.metadata["undated"].value, check_evaluation.metadata["before_start_date"].value) == (3, 1)
    assert export_harness.read_ids() == [0, 1]


def test_date_field_without_dates_fails_run(export_harness, db):
    db.orders.insert_one({"at": PARTITION_KEY})
    export_harness.assert_run_fails("No document of .* has a date in 'at'")


@pytest.mark.parametrize(
    "condition",
    [
        {"paid": {"$gte": PARTITION_KEY}},
        {"$or": [{"paid": {"$in": [PARTITION_KEY]}}]},
        {"$expr": {"$gte": ["$paid", PARTITION_KEY]}},
    ],
)
def test_filter_comparing_date_with_string_fails_run(export_harness, db, condition):
    db.orders.insert_many(build_orders(2, paid=NOON_UTC))
    export_harness.assert_run_fails(r"Write \{\$date", source={"filter": condition})


@pytest.mark.parametrize(
    "date_value", [date(2024, 3, 1), {"$date": PARTITION_KEY}, {"$date": f"{PARTITION_KEY}T00:00:00Z"}]
)
def test_filter_accepts_yaml_dates_and_extended_json(export_harness, db, date_value):
    db.orders.insert_many([{**document, "paid": NOON_UTC - timedelta(document["_id"])} for document in build_orders(3)])
    assert export_harness.run_job(source={"filter": {"paid": {"$gte": date_value}}}).read_ids() == [0]


def test_missing_null_and_similar_keys_remain_distinct(export_harness, db):
    documents = [{"_id": 1}, {"_id": 2, "x": None}, {"_id": 3, "userId": 1, "user_id": 2}]
    db.orders.insert_many(documents)
    assert export_harness.run_job(TODAY_KEY, source=UNDATED_SOURCE).read_documents(TODAY_KEY) == documents


def test_projection_exports_only_listed_fields(export_harness, db):
    db.orders.insert_many(build_orders(1, addr={"city": "Oslo", "zip": "0150"}))
    documents = export_harness.run_job(source={"projection": ["addr.city"]}).read_documents()
    assert documents == [{"_id": 0, "addr": {"city": "Oslo"}}]


def test_aggregation_pipeline_receives_entire_partition(export_harness, db, force_worker_pool):
    db.orders.insert_many(build_orders(300, parts=[1, 2]))
    unwind_stage, group_stage = {"$unwind": "$parts"}, {"$group": {"_id": "$parts", "n": {"$sum": 1}}}
    assert len(export_harness.run_job(source={"pipeline": [unwind_stage]}).read_lines()) == 600
    export_harness.run_job(source={"pipeline": [unwind_stage, group_stage]}, config={"allow_shrink": True})
    assert [document["n"] for document in export_harness.read_documents()] == [300, 300]


def test_small_partition_of_large_collection_avoids_full_scan(export_harness, db, force_worker_pool):
    db.orders.insert_many({"at": NOON_UTC + timedelta(minutes=10 * index)} for index in range(-5000, 15_000))
    db.orders.create_index("at")
    db.command("profile", 2)
    export_harness.run_job()
    db.command("profile", 0)
    examined_count = sum(
        operation.get("keysExamined", 0) + operation.get("docsExamined", 0) for operation in db.system.profile.find()
    )
    assert len(export_harness.read_lines()) == 144
    assert 144 < examined_count < 2000


@pytest.mark.parametrize(
    "options",
    [
        {"viewOn": "base", "pipeline": [{"$set": {"is_from_view": True}}]},
        {"timeseries": {"timeField": "at"}},
        {"capped": True, "size": 1 << 20},
        {"clusteredIndex": {"key": {"_id": 1}, "unique": True}},
        {"collation": {"locale": "en", "strength": 2}},
    ],
    ids=lambda options: next(iter(options)),
)
def test_every_collection_type_is_exported(export_harness, db, force_worker_pool, options):
    db.create_collection("orders", **options)
    db[options.get("viewOn", "orders")].insert_many(build_orders(300))
    assert (
        export_harness.run_job().read_ids()
        == export_harness.run_job(TODAY_KEY, source=UNDATED_SOURCE).read_ids(TODAY_KEY)
        == list(range(300))
    )


def test_check_counts_documents_with_ambiguous_keys(export_harness, db):
    db.orders.insert_many(build_orders(1, v={"$date": "not a date"}))
    assert export_harness.run_job().read_documents()[0]["v"] == {"$date": "not a date"}
    assert export_harness.get_check_evaluation("no_ambiguous_keys").metadata["documents"].value == 1


def test_unpartitioned_source_rejects_past_partition(export_harness, db):
    db.orders.insert_many(build_orders(1))
    export_harness.assert_run_fails(f"Run today's partition, {TODAY_KEY}", source=UNDATED_SOURCE)


def test_each_partition_of_range_has_own_metadata(export_harness, db):
    db.orders.insert_many({"at": NOON_UTC + timedelta(day_offset)} for day_offset in (0, 1, 1))
    events = export_harness.run_job(PARTITION_KEY, "2024-03-03").result.asset_materializations_for_node(
        "orders__ndjson"
    )
    assert {event.partition: event.metadata["rows"].value for event in events} == {
        PARTITION_KEY: 1,
        "2024-03-02": 2,
        "2024-03-03": 0,
    }
    first_metadata = next(event for event in events if event.partition == PARTITION_KEY).metadata
    assert first_metadata["sha256"].value == export_harness.get_partition("ndjson").manifest.write_result.sha256
    assert first_metadata["location"].value.endswith("orders/ndjson/dt=2024-03-01/orders.ndjson.gz")
    assert export_harness.get_check_evaluation("counts_agree").passed


@pytest.mark.parametrize(("source", "expected_key"), [({}, "2024-03-01"), (UNDATED_SOURCE, "2024-03-02")])
def test_schedule_requests_yesterday_or_today_for_unpartitioned_source(export_harness, source, expected_key):
    definitions = export_harness.create_definitions(source, timezone="Asia/Tokyo")
    context = dg.build_schedule_context(
        scheduled_execution_time=datetime(2024, 3, 1, 15, 30, tzinfo=UTC),
        repository_def=definitions.get_repository_def(),
    )
    tick = definitions.resolve_schedule_def("orders_daily").evaluate_tick(context)
    assert [request.partition_key for request in tick.run_requests] == [expected_key]


def test_dagster_aws_resource_supplies_s3_connection(export_harness, db, s3_server):
    db.orders.insert_many(build_orders(2))
    resource = S3Resource(
        endpoint_url=s3_server.env["AWS_ENDPOINT_URL"],
        region_name="us-east-1",
        aws_access_key_id=s3_server.env["AWS_ACCESS_KEY_ID"],
        aws_secret_access_key=s3_server.env["AWS_SECRET_ACCESS_KEY"],
    )
    pipeline = MongoExport(**export_harness.build_attributes(destination=f"s3://lake/{db.name}"))
    job = build_definitions(pipeline, s3=resource).resolve_job_def("orders_job")
    assert job.execute_in_process(partition_key=PARTITION_KEY).success
    assert len(resource.get_client().list_objects_v2(Bucket="lake", Prefix=db.name)["Contents"]) == 4


def test_closed_aggregate_is_not_replaced_when_source_has_fewer_rows(export_harness, db):
    db.orders.insert_many(build_orders(3))
    source = {"pipeline": [{"$count": "orders"}]}
    export_harness.run_job(source=source)
    db.orders.delete_one({"_id": 0})
    export_harness.assert_run_fails("now has 2 documents.* built from 3.*allow_shrink", source=source)
    assert export_harness.read_documents() == [{"orders": 3}]


@pytest.mark.parametrize(
    ("condition", "expected_hint"),
    [
        ({"zip": 12345}, "Quote the value"),
        ({"day": {"$gte": NOON_UTC}}, "Quote the value"),
        ({"total": {"$gt": "5"}}, "without quotes"),
        ({"paid": "true"}, "without quotes"),
    ],
)
def test_filter_with_mismatched_value_type_is_rejected(export_harness, db, condition, expected_hint):
    fields = {"zip": "12345", "day": "2024-03-02", "total": 9, "paid": True}
    db.orders.insert_one({"at": NOON_UTC, **fields})
    export_harness.assert_run_fails(expected_hint, source={"filter": condition})


def test_filter_on_mixed_type_field_accepts_either_type(export_harness, db):
    db.orders.insert_many({"_id": index, "at": NOON_UTC, "zip": "1" if index else 1} for index in range(2))
    assert export_harness.run_job(source={"filter": {"zip": 1}}).read_ids() == [0]
    assert export_harness.run_job(source={"filter": {"zip": "1"}}, config={"allow_shrink": True}).read_ids() == [1]


def test_long_id_list_is_type_checked_once(export_harness, db):
    ids = [f"{index:024x}" for index in range(300)]
    db.orders.insert_one({"_id": ids[0], "at": NOON_UTC})
    db.command("profile", 2)
    export_harness.run_job(source={"filter": {"_id": {"$in": ids}}})
    db.command("profile", 0)
    assert db.system.profile.count_documents({}) < 30


def test_text_search_pipeline_exports_large_unpartitioned_source(export_harness, db, force_worker_pool):
    db.orders.insert_many({"_id": index, "at": NOON_UTC, "note": f"word{index % 2}"} for index in range(300))
    db.orders.create_index([("note", "text")])
    search_stage = {"$match": {"$text": {"$search": "word1"}}}
    export_harness.run_job(TODAY_KEY, source={**UNDATED_SOURCE, "pipeline": [search_stage]})
    assert export_harness.read_ids(TODAY_KEY) == list(range(1, 300, 2))


@pytest.mark.parametrize("corrupt_manifest", [lambda path: path.delete_file(), lambda path: path.write(b"{")])
def test_closed_partition_without_valid_manifest_requires_allow_shrink(export_harness, db, corrupt_manifest):
    db.orders.insert_many(build_orders(3))
    data_file = export_harness.run_job().get_partition().data_file
    [manifest_file] = [
        file_info for file_info in data_file.location.parent.list_directory()[0] if file_info != data_file
    ]
    corrupt_manifest(manifest_file.location)
    db.orders.delete_many({})
    export_harness.assert_run_fails("manifest is missing or corrupt.*allow_shrink")
    assert data_file.read()
    assert export_harness.run_job(config={"allow_shrink": True}).read_ids() == []
