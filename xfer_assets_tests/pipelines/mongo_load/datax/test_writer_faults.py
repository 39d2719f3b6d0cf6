"""Known defects of DataX's MongoDB writer, which MongoLoad must not reproduce."""

from datetime import UTC, datetime

import pytest
from bson import Int64, ObjectId

from xfer_assets.pipelines.load import file_source

REPLACE_MODE = {"isReplace": "true", "replaceKey": "k"}


def build_error_limit(max_records):
    return {"errorLimit": {"record": str(max_records)}}


def test_invalid_row_counts_as_one_reject_and_is_not_written(write_job_file, run_job, read_people):
    output = run_job(write_job_file(["a:int", "b:int", "c:int"], "1,2,3\n4,x,y\n", setting=build_error_limit(1)))
    assert "1 rejected" in output
    assert read_people() == [{"a": 1, "b": 2, "c": 3}]


def test_invalid_row_without_error_limit_fails_job_before_pre_sql(write_job_file, run_failing_job, db, read_people):
    db.people.insert_one({"a": 0})
    assert "line 2, column a" in run_failing_job(write_job_file(["a:int"], "1\nx\n", preSql={"type": "drop"}))
    assert read_people() == [{"a": 0}]


@pytest.mark.parametrize("pre_sql", ['{"type": "drop"}', {"type": "remove", "json": "{k: {$gte: 0}}"}])
def test_pre_sql_runs_once_with_multiple_channels(write_job_file, run_job, db, force_worker_pool, monkeypatch, pre_sql):
    monkeypatch.setattr(file_source, "BLOCK_CHARACTERS", 500)
    monkeypatch.setattr(file_source, "SOURCE_BYTES_PER_SHARD", 500)
    db.people.insert_one({"k": 5000})
    rows = "".join(f"{index}\n" for index in range(1000))
    run_job(write_job_file(["k:int"], rows, setting={"speed": {"channel": 4}}, preSql=pre_sql))
    assert sorted(db.people.distinct("k")) == list(range(1000))


def test_two_conditions_on_one_field_both_apply_with_cast_values(write_job_file, run_job, db):
    db.people.insert_many({"k": index} for index in (50, 100, 150, 200))
    conditions = [{"name": "k", "value": "100", "condition": "$gte"}, {"name": "k", "value": "200", "condition": "$lt"}]
    run_job(write_job_file(["k:int"], "7\n", preSql={"type": "remove", "item": conditions}))
    assert sorted(db.people.distinct("k")) == [7, 50, 200]


@pytest.mark.parametrize(
    ("pre_sql", "expected_message"),
    [
        ({"item": []}, "would remove every document"),
        ({}, "would remove every document"),
        ({"json": "{}"}, "would remove every document"),
        ({"json": "{k: {$gt: 1}, k: {$lt: 5}}"}, "'k' is duplicated"),
        ({"json": "{s: {$gt: '$start'}}"}, "$start, which has no value"),
        ({"json": "{'a.${f}': {$ne: 1}}"}, "variable in a field's name"),
        ({"item": [{"name": "k"}]}, "value` is missing"),
        ({"item": [{"name": "k", "value": "x"}]}, "is not a valid int"),
        ({"item": [{"name": "other", "value": "100"}]}, "has an ambiguous type"),
        ({"type": "truncate"}, "must be drop or remove"),
    ],
)
def test_empty_or_ambiguous_remove_filter_is_rejected(write_job_file, run_failing_job, db, pre_sql, expected_message):
    db.people.insert_one({"k": 2})
    assert expected_message in run_failing_job(write_job_file(["k:int"], "7\n", preSql={"type": "remove", **pre_sql}))
    assert db.people.distinct("k") == [2]


@pytest.mark.parametrize("date_text", ["01/03/2024", "2024-03-01T00:00:00", "${yyyy-mm-dd}"])
def test_condition_date_uses_job_time_zone(write_job_file, run_job, db, tmp_path, date_text):
    midnight = datetime(2024, 2, 29, 16, tzinfo=UTC)
    db.people.insert_many([{"d": midnight}, {"d": midnight.replace(hour=15)}])
    (tmp_path / "20240301.csv").write_text("")
    column = {"name": "d", "type": "date", "format": "dd/MM/yyyy"}
    pre_sql = {"type": "remove", "item": [{"name": "d", "value": date_text, "condition": "$gte"}]}
    job_file = write_job_file([column], reader=("txtfile", {"path": "${bizdate}.csv"}), preSql=pre_sql)
    run_job(job_file, "--day", "2024-03-01", "--timezone", "Asia/Shanghai", "--force")  # the file has no rows
    assert [document["d"].hour for document in db.people.find()] == [15]


def test_text_is_converted_with_declared_type_and_format(write_job_file, run_job, read_people):
    date_column = {"name": "d", "type": "Date", "format": "dd/MM/yyyy HH:mm"}
    job_file = write_job_file(["a:LONG", "b:double", "c:bool", date_column], "1,2,true,01/03/2024 08:00\n")
    run_job(job_file, "--timezone", "Asia/Shanghai")
    [document] = read_people()
    assert document == {"a": 1, "b": 2, "c": True, "d": datetime(2024, 3, 1, tzinfo=UTC)}
    assert [type(document[field]) for field in "abc"] == [Int64, float, bool]


def test_number_declared_as_string_and_native_boolean_are_accepted(write_job_file, run_job, read_people):
    reader_columns = [{"type": "long", "value": 42}, {"type": "bool", "value": True}]
    run_job(
        write_job_file(["a:string", "b:boolean"], reader=("stream", {"column": reader_columns, "sliceRecordCount": 1}))
    )
    assert read_people() == [{"a": "42", "b": True}]


@pytest.mark.parametrize(("splitter", "field_text"), [("|", "a|b||"), (".", "a.b.."), ("\\|", "a|b||")])
def test_splitter_is_literal_and_preserves_trailing_empty_items(
    write_job_file, run_job, read_people, splitter, field_text
):
    run_job(write_job_file(["k:int", {"name": "v", "type": "Array", "splitter": splitter}], f"1,{field_text}\n2,\n"))
    assert read_people() == [{"k": 1, "v": ["a", "b", "", ""]}, {"k": 2, "v": []}]


def test_invalid_bool_literal_is_rejected(write_job_file, run_job, read_people):
    column = {"name": "v", "type": "array", "splitter": " ", "itemtype": "bool"}
    assert "1 rejected" in run_job(write_job_file([column], "TRUE false\ntrue invalid\n", setting=build_error_limit(1)))
    assert read_people() == [{"v": [True, False]}]


@pytest.mark.parametrize(
    "writer_parameters",
    [{"upsertInfo": {"isUpsert": "true", "upsertKey": "k"}}, {"writeMode": REPLACE_MODE}, {"writeMode": "update(k)"}],
)
def test_each_replace_syntax_creates_index_and_last_row_wins(
    write_job_file, run_job, db, read_people, writer_parameters
):
    db.people.insert_one({"k": 1, "obsolete": True})
    run_job(write_job_file(["k:int", "v:string"], "1,a\n1,b\n", **writer_parameters))
    assert read_people() == [{"k": 1, "v": "b"}]
    assert [("k", 1)] in [index["key"] for index in db.people.index_information().values()]


def test_rows_without_key_are_rejected_and_overwrite_nothing(write_job_file, run_job, db, read_people):
    db.people.insert_one({"v": "keyless"})
    job_file = write_job_file(["k:int", "v:string"], ",a\n,b\n", setting=build_error_limit(2), writeMode=REPLACE_MODE)
    assert "2 rejected" in run_job(job_file)
    assert read_people() == [{"v": "keyless"}]


def test_duplicate_key_counts_toward_error_limit(write_job_file, run_job, db):
    db.people.insert_one({"_id": 1, "v": "existing"})
    assert "1 rejected" in run_job(write_job_file(["_id:int", "v:string"], "1,a\n2,b\n", setting=build_error_limit(1)))
    assert [document["v"] for document in db.people.find().sort("_id")] == ["existing", "b"]


def test_replace_on_custom_key_with_id_column_reports_immutable_id(write_job_file, run_failing_job, db):
    db.people.insert_one({"k": 1})
    output = run_failing_job(write_job_file(["_id:objectid", "k:int"], f"{ObjectId()},1\n", writeMode=REPLACE_MODE))
    assert "immutable" in output and "key" in output


@pytest.mark.parametrize("column_count", [1, 3])
def test_reader_and_writer_column_count_mismatch_is_rejected(write_job_file, run_failing_job, column_count):
    reader = ("txtfile", {"path": "rows.csv", "column": [{"index": index} for index in range(column_count)]})
    assert "paired by index" in run_failing_job(write_job_file(["a:int", "b:int"], "1,2,3\n", reader))
