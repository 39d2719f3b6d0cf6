"""Write modes, reruns, `before`, the error limit and the order of partitions."""

import time
from datetime import UTC, date, datetime

import pytest
from bson import ObjectId, Timestamp

from xfer_assets import load_pipelines
from xfer_assets.orchestration.backfill import BackfillRunner
from xfer_assets.stores.objects import parse_location
from xfer_assets_tests.pipelines.load.conftest import NEXT_PARTITION_KEY, PARTITION_KEY, build_typed_columns

PEOPLE_COLUMNS = build_typed_columns(_id="int", name="string")
NO_ERROR_LIMIT = {"fraction": 1}
RANGE_ARGUMENTS = ("--from", PARTITION_KEY, "--to", NEXT_PARTITION_KEY)


def test_rows_with_blank_key_are_rejected_and_not_merged(run_load):
    stored_documents = run_load("mail,n\n,1\n ,2\na,3\n", write_mode="replace", key="mail", error_limit=NO_ERROR_LIMIT)
    assert stored_documents == [{"mail": "a", "n": "3"}]
    assert [(reject["line"], reject["column"], reject["reason"]) for reject in run_load.read_rejects()] == [
        (2, "mail", "The key is blank"),
        (3, "mail", "The key is blank"),
    ]


@pytest.mark.parametrize("worker_count", [1, 3])
@pytest.mark.parametrize("write_mode", ["replace", "merge"])
def test_last_row_wins_for_duplicate_key(run_load, force_small_shards, worker_count, write_mode):
    run_load.write_source_file("_id,name\n" + "".join(f"{index % 97},a{index}\n" for index in range(600)), "a.csv")
    run_load.write_source_file("_id,name\n5,last\n", "b.csv")
    stored_documents = run_load(columns=PEOPLE_COLUMNS, write_mode=write_mode, speed={"workers": worker_count})
    expected = {index % 97: f"a{index}" for index in range(600)} | {5: "last"}
    assert {document["_id"]: document["name"] for document in stored_documents} == expected
    assert "504 superseded" in run_load.output


def test_numerically_equal_keys_are_duplicates(run_load):
    lines = '{"_id": 1, "v": "a"}\n{"v": "b", "_id": 1.0}\n{"_id": "1", "v": "c"}\n'
    assert [document["v"] for document in run_load(lines, file_name="a.json", write_mode="replace")] == ["b", "c"]


def test_duplicate_key_in_insert_mode_counts_as_reject(run_load):
    run_load.collection.insert_many([{"_id": 1, "name": "stored"}, {"_id": 3, "name": "c"}])
    content = "_id,name\n1,a\n2,b\n2,duplicate\n3,c\n"
    output = run_load.assert_run_fails(content, columns=PEOPLE_COLUMNS, error_limit={"records": 2})
    assert "3 of 4 rows were rejected" in output and "The other 1 row was written" in output
    assert [reject["text"] for reject in run_load.read_rejects()] == ["1,a", "2,duplicate", "3,c"]
    assert [document["name"] for document in run_load.read_documents()] == ["stored", "c", "b"]


def test_duplicate_key_in_file_is_counted_before_any_write(run_load):
    assert "was not changed" in run_load.assert_run_fails("_id,name\n1,a\n1,b\n", columns=PEOPLE_COLUMNS)
    assert run_load.read_documents() == []


def test_insert_on_custom_key_rejects_existing_keys_and_is_idempotent(run_load):
    run_load.collection.insert_one({"_id": 0, "a": "1", "b": "x"})
    for _ in range(2):
        stored_documents = run_load("a,b\n1,x\n1,y\n", key=["a", "b"], error_limit=NO_ERROR_LIMIT)
        assert [document["b"] for document in stored_documents] == ["x", "y"]
        assert [reject["text"] for reject in run_load.read_rejects()] == ["1,x"]


def test_rerun_is_idempotent_and_preserves_identical_rows(run_load, force_small_shards):
    content = "n\n" + "".join(f"{index % 7}\n" for index in range(1500))
    assert len(run_load(content)) == 1500
    run_load.collection.delete_many({"n": "3"})
    run_load.collection.update_many({"n": "4"}, {"$set": {"edited": True}})
    assert len(run_load(content.replace("n\n", "n\nnew\n3\n"))) == 1502
    assert "1,502 rows" in run_load.output


def test_existing_id_counts_as_written_only_on_rerun_of_same_partition(run_load):
    for _ in range(2):
        assert run_load('{"v": 2, "_id": 1}\n', file_name="a.json") == [{"_id": 1, "v": 2}]
    run_load.write_source_file('{"v": 2, "_id": 1}\n', "a.json", NEXT_PARTITION_KEY)
    assert "Duplicate key" in run_load.assert_run_fails(arguments=("--day", NEXT_PARTITION_KEY))


@pytest.mark.parametrize("settings", [{}, {"write_mode": "replace", "key": "n"}])
def test_batch_retried_after_write_concern_error_is_not_duplicated(run_load, settings):
    fail_point = {
        "failCommands": ["insert"],
        "namespace": run_load.collection.full_name,
        "writeConcernError": {"code": 91, "errmsg": "shutting down"},
    }
    admin = run_load.collection.database.client.admin
    state_before = admin.command("configureFailPoint", "failCommand", mode={"times": 1}, data=fail_point)
    assert run_load("n\n1\n2\n", **settings) == [{"n": "1"}, {"n": "2"}]
    state_after = admin.command("configureFailPoint", "failCommand", mode="off")
    assert state_after["count"] == state_before["count"] + 1


def test_replace_overwrites_document_and_merge_preserves_other_fields(run_load):
    existing_document = {"_id": 1, "addr": {"city": "Oslo", "zip": "1"}, "tags": {"a": 1}, "age": 3}
    columns = [*build_typed_columns(_id="int", tags="json"), {"name": "addr.city"}]
    content = '_id,addr.city,tags\n1,Rome,"{""b"":2}"\n2,Bern,\n'
    inserted_document = {"_id": 2, "tags": None, "addr": {"city": "Bern"}}
    run_load.collection.insert_one(existing_document)
    assert run_load(content, columns=columns, write_mode="merge") == [
        {"_id": 1, "addr": {"city": "Rome", "zip": "1"}, "tags": {"b": 2}, "age": 3},
        inserted_document,
    ]
    assert run_load(content, columns=columns, write_mode="replace") == [
        {"_id": 1, "tags": {"b": 2}, "addr": {"city": "Rome"}},
        inserted_document,
    ]


def test_replace_on_compound_key_preserves_stored_id(run_load):
    run_load.collection.insert_many([{"_id": 1, "a": "1", "b": "x"}, {"_id": 2, "a": "1", "b": "y"}])
    stored_documents = run_load("a,b,v\n1,y,new\n2,y,add\n", write_mode="replace", key=["a", "b"])
    assert stored_documents[1:] == [{"_id": 2, "a": "1", "b": "y", "v": "new"}, {"a": "2", "b": "y", "v": "add"}]


def test_key_is_matched_with_collection_collation(run_load, db):
    db.create_collection("members", collation={"locale": "en", "strength": 2})
    run_load.collection.insert_one({"_id": 1, "mail": "ANN"})
    assert run_load("mail\nann\n", write_mode="replace", key="mail") == [{"_id": 1, "mail": "ann"}]


def test_key_index_is_created_only_if_missing(run_load):
    run_load.collection.create_index([("a", 1), ("z", 1)])
    run_load("a,b\n1,2\n", write_mode="replace", key="a")
    run_load(write_mode="replace", key="b")
    assert list(run_load.collection.index_information()) == ["_id_", "a_1_z_1", "xfer_key_b"]


def test_immutable_id_error_includes_hint(run_load):
    run_load.collection.insert_one({"_id": ObjectId(), "name": "a"})
    output = run_load.assert_run_fails("_id,name\n1,a\n", columns=PEOPLE_COLUMNS, write_mode="replace", key="name")
    assert "immutable field '_id' was altered" in output and "Omit _id from `columns`" in output


def test_source_data_is_never_interpreted_as_operator(run_load):
    run_load.collection.insert_one({"_id": 1, "k": 5})
    lines = '{"k": {"$gt": 0}}\n{"$set": {"x": 1}, "k": 5}\n'
    stored_documents = run_load(lines, file_name="a.json", write_mode="replace", key="k", error_limit=NO_ERROR_LIMIT)
    assert stored_documents == [{"_id": 1, "k": 5}, {"k": {"$gt": 0}}]
    assert [reject["column"] for reject in run_load.read_rejects()] == ["$set"]


def test_zero_timestamp_is_not_replaced_by_current_time(run_load):
    line = '{"_id": 1, "at": {"$timestamp": {"t": 0, "i": 0}}}'
    assert run_load(line, file_name="a.json") == [{"_id": 1, "at": Timestamp(0, 0)}]


def test_server_write_error_counts_as_reject_with_original_text(run_load, db):
    db.create_collection("members", validator={"name": {"$ne": "invalid"}})
    output = run_load.assert_run_fails('_id,name\r\n1,a\r\n\r\n2,"invalid"\r\n3,c\r\n', columns=PEOPLE_COLUMNS)
    assert "line 4: MongoDB rejected the document: Document failed validation" in output
    assert [reject["text"] for reject in run_load.read_rejects()] == ['2,"invalid"']
    assert len(run_load.read_documents()) == 2


def test_invalid_row_is_not_written_and_is_reported_once(run_load):
    columns = build_typed_columns(a="int", b="int")
    assert run_load("a,b\nx,y\n1,2\n", columns=columns, error_limit={"fraction": 0.5}) == [{"a": 1, "b": 2}]
    assert run_load.read_rejects() == [
        {
            "file": str(run_load.directory / "in" / PARTITION_KEY / "members.csv"),
            "line": 2,
            "column": "a",
            "reason": "Cannot read 'x' as int: the value is not a number",
            "text": "x,y",
            "header": "a,b",
        }
    ]
    assert "no_rejects: 1 rejected" in run_load.output


def test_field_and_column_count_mismatch_is_reported(run_load, db):
    settings = {"source": {"header": False}, "columns": build_typed_columns(a="Boolean", b="INT")}
    assert run_load("true,1\nfalse\nno,2,3\n", error_limit=NO_ERROR_LIMIT, **settings) == [{"a": True, "b": 1}]
    assert [reject["reason"][:9] for reject in run_load.read_rejects()] == ["Too few f", "Too many "]
    db.source.insert_one({"x": 1})
    source = {"database": db.name, "collection": "source", "fields": ["x"], "date_field": "_id"}
    assert "1 field for 2 `columns`" in run_load.assert_run_fails(source=source, columns=PEOPLE_COLUMNS)


def test_corrected_rejects_file_can_be_loaded(run_load):
    settings = {"columns": PEOPLE_COLUMNS, "error_limit": NO_ERROR_LIMIT}
    run_load('Name;_id\n"a\n;b";one\nc;2\n', **settings)
    run_load.write_source_file(
        run_load.rejects_path.read_text().replace(";one", ";1"), "corrected.ndjson", NEXT_PARTITION_KEY
    )
    stored_documents = run_load(arguments=("--day", NEXT_PARTITION_KEY), columns=PEOPLE_COLUMNS)
    assert stored_documents == [{"_id": 2, "name": "c"}, {"_id": 1, "name": "a\n;b"}]
    run_load("Name;_id\nc;2\n", **settings)
    assert run_load.read_rejects() == []


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (None, "No file matches"),
        (b"_id,name\n1,\xff\n", "source.encoding"),
        ("_id,name\n1,a\nx,b\n", "1 of 2 rows were rejected"),
        ("_id,name\n", "`before: drop` would delete all rows"),
    ],
)
def test_drop_is_skipped_if_source_is_invalid(run_load, content, expected_message):
    run_load.collection.insert_one({"_id": 9})
    assert expected_message in run_load.assert_run_fails(content, columns=PEOPLE_COLUMNS, before="drop")
    assert run_load.read_documents() == [{"_id": 9}]


def test_drop_runs_once_for_all_workers_and_rejects_partition_range(run_load, force_small_shards):
    run_load.collection.insert_one({"_id": -1})
    content = "_id,name\n" + "".join(f"{index},a\n" for index in range(1000))
    stored_documents = run_load(content, columns=PEOPLE_COLUMNS, before="drop", speed={"workers": 3})
    assert sorted(document["_id"] for document in stored_documents) == list(range(1000))
    run_load.write_source_file(content, partition_key=NEXT_PARTITION_KEY)
    assert "a backfill would retain only the last one" in run_load.assert_run_fails(
        arguments=RANGE_ARGUMENTS, before="drop"
    )


def test_remove_deletes_only_documents_matching_partition_filter(run_load):
    run_load.collection.insert_many({"_id": hour, "at": datetime(2024, 2, 29, hour, tzinfo=UTC)} for hour in (14, 15))
    partition_filter = {"at": {"$gte": {"$date": "{day}"}, "$lt": {"$date": "{next_day}"}}}
    stored_documents = run_load(
        "_id,name\n1,a\n", columns=PEOPLE_COLUMNS, before={"remove": partition_filter}, timezone="Asia/Tokyo"
    )
    assert [document["_id"] for document in stored_documents] == [14, 1]
    assert "never matches" in run_load.assert_run_fails(columns=PEOPLE_COLUMNS, before={"remove": {"at": "{day}"}})


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ({"before": {"remove": {}}}, "empty filter"),
        ({"before": {"remove": {"$and": [{}]}}}, "empty filter"),
        ({"before": {"remove": {"d": {"day": None}}}}, 'Quote "{day}"'),
        ({"before": {}}, "before.remove"),
        ({"before": "truncate"}, "`before` must be drop"),
        ({"write_mode": "replace", "columns": build_typed_columns(a="int")}, "not among the `columns`"),
        ({"columns": [{"name": "a"}, {"name": "a.b"}]}, "nests under"),
        ({"columns": [{"name": "a", "type": "date", "format": "YYYY-MM-dd"}]}, "Write yyyy"),
        ({"source": {"delimeter": ";"}}, "Did you mean 'delimiter'"),
        ({"source": {"path": "in/{day:%Y}/*"}}, "include all of %Y, %m and %d"),
    ],
)
def test_invalid_setting_is_rejected_with_reason(run_load, settings, expected_message):
    assert expected_message in run_load.assert_run_fails("a\n1\n", **settings)


def test_replace_with_older_partition_requires_force(run_load):
    settings = {"columns": PEOPLE_COLUMNS, "write_mode": "replace"}
    run_load.write_source_file("_id,name\n1,old\n")
    run_load.write_source_file("_id,name\n1,new\n", partition_key=NEXT_PARTITION_KEY)
    assert run_load(arguments=RANGE_ARGUMENTS, **settings) == [{"_id": 1, "name": "new"}]
    assert "--force" in run_load.assert_run_fails(**settings)
    assert run_load(arguments=("--day", PARTITION_KEY, "--force"), **settings) == [{"_id": 1, "name": "old"}]


def test_partitions_before_missing_partition_load_exactly_once(run_load):
    assert "No file matches" in run_load.assert_run_fails("n\n1\n", arguments=RANGE_ARGUMENTS)
    assert run_load.read_documents() == [{"n": "1"}]
    run_load.write_source_file("n\n2\n", partition_key=NEXT_PARTITION_KEY)
    assert run_load(arguments=(*RANGE_ARGUMENTS, "--missing")) == [{"n": "1"}, {"n": "2"}]
    assert "ok 1 day, 1 row" in run_load.output


def test_rate_limit_applies_across_workers(run_load, force_small_shards):
    run_load.write_source_file("n\n" + "".join(f"{index}\n" for index in range(1500)))
    start_time = time.monotonic()
    assert len(run_load(speed={"workers": 2, "records_per_second": 1000})) == 1500
    assert time.monotonic() - start_time > 1.5


def test_workers_read_small_objects_in_order_and_report_ignored_columns(run_load, s3, force_small_shards):
    for file_index in range(12):
        (parse_location(s3) / f"{PARTITION_KEY}/{file_index:02}.csv").write(
            b"_id,n,x%d\n1,%d,\n" % (file_index % 2, file_index)
        )
    settings = {"columns": build_typed_columns(_id="int", n="int"), "write_mode": "replace"}
    pipeline_file = run_load.write_pipeline_file({"path": s3 + "/{day}"}, **settings)
    partition_date = date.fromisoformat(PARTITION_KEY)
    _, load_result = BackfillRunner(load_pipelines(pipeline_file)).run(partition_date, partition_date, {})
    assert run_load.read_documents() == [{"_id": 1, "n": 11}]
    assert load_result.metadata_by_partition[PARTITION_KEY]["ignored_columns"] == "x0, x1"


def test_rerun_in_another_time_zone_adds_no_rows(run_load):
    assert run_load("n\n1\n") == run_load(timezone="Asia/Tokyo") == [{"n": "1"}]
