import json
import os
from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from xfer_assets import MongoLoad
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.pipelines.mongo_load.datax.document import parse_lenient_json
from xfer_assets_tests.support.docs import extract_code_blocks

PARTITION_KEY, DOC_PATH = "2024-03-01", "docs/job-files.md"
SECRET = "hunter2-very-secret"


def build_load(path, **attributes):
    return MongoLoad(name="j", start_date=PARTITION_KEY, job=str(path), **attributes)


def build_stream_reader(*reader_columns, row_count=1):
    return "stream", {"column": list(reader_columns), "sliceRecordCount": row_count}


@pytest.fixture
def documented_job(db, mongo_server, monkeypatch, tmp_path):
    """Write the documented job and one partition of rows, set its data source's URI, and return the job's path."""
    host = f"127.0.0.1:{mongo_server.port}"
    monkeypatch.setenv("MONGO_URI_CRM", f"mongodb://{host}/{db.name}?directConnection=true")
    (tmp_path / "inbox").mkdir()
    (tmp_path / "inbox/members_20240301.csv").write_text("a,b,c\n7,go|chess,2024-03-01 08:00:00\n")
    (path := tmp_path / "members.json").write_text(extract_code_blocks(DOC_PATH, "json")[0])
    return path


EXPECTED_MEMBER = {"card": 7, "clubs": ["go", "chess"], "joined": datetime(2024, 3, 1, tzinfo=UTC)}


def test_documented_job_runs_from_cli(documented_job, run_job, db):
    run_job(documented_job, "--day", PARTITION_KEY, "--timezone", "Asia/Shanghai")
    assert list(db.members.find({}, {"_id": 0})) == [EXPECTED_MEMBER]


def test_documented_pipeline_runs(documented_job, run_job, db):
    content = extract_code_blocks(DOC_PATH)[0].replace("2026-12-01", PARTITION_KEY).replace(": crm,", f": {db.name},")
    (pipeline_file := documented_job.with_suffix(".yaml")).write_text(content)
    run_job(pipeline_file, "--day", PARTITION_KEY)
    assert list(db.members.find({}, {"_id": 0})) == [EXPECTED_MEMBER]


@pytest.mark.parametrize(
    "encode_variant",
    [
        lambda job_text: job_text.encode("utf-8-sig"),
        lambda job_text: job_text.replace("\n", "\r\n").encode("utf-16"),
        lambda job_text: job_text.replace("\n", "\r").encode(),
        lambda job_text: f"/* 会员 */\n{job_text}".replace('"card"}\n', '"card",}, // x\n').encode(),
        lambda job_text: job_text.replace("collectionName", "CollectionName").replace("long", "Long").encode(),
        lambda job_text: job_text.replace('"true"', "true").replace(": 2}", ': "2"}').encode(),
    ],
)
def test_job_encoding_and_syntax_variants_yield_same_settings(documented_job, encode_variant):
    expected = build_load(documented_job, timezone="UTC")
    documented_job.write_bytes(encode_variant(documented_job.read_text()))
    assert build_load(documented_job, timezone="UTC").model_dump() == expected.model_dump()


STRING_STRATEGY = st.text(st.sampled_from('/*,]}"\\$a\n'))


@given(
    st.recursive(
        STRING_STRATEGY,
        lambda children: st.lists(children) | st.dictionaries(STRING_STRATEGY.filter(bool), children),
        max_leaves=5,
    )
)
def test_comments_and_commas_inside_strings_are_preserved(json_value):
    assert parse_lenient_json(f"/* \" */ [{json.dumps(json_value)}, // '\n]") == [json_value]


def test_dated_job_requires_day_and_naive_dates_require_time_zone(documented_job, run_failing_job):
    assert "GMT+8" in run_failing_job(documented_job, "--day", PARTITION_KEY)
    assert "--day" in run_failing_job(documented_job, "--timezone", "UTC")


def test_undated_job_runs_only_for_today_and_is_idempotent(write_job_file, run_job, run_failing_job, read_people):
    job_file = write_job_file(["k:int"], "1\n")
    assert str(DailyPartition.get_today()) in run_failing_job(job_file, "--day", PARTITION_KEY)
    run_job(job_file)
    run_job(job_file)
    assert read_people() == [{"k": 1}]


def test_job_with_date_only_in_pre_sql_requires_day(write_job_file, run_failing_job):
    pre_sql = {"type": "remove", "json": "{dt: '${bizdate}'}"}
    assert "--day" in run_failing_job(write_job_file(["k:int"], "1\n", preSql=pre_sql))


def test_editor_template_job_requires_source_and_uses_mongo_uri(
    documented_job, run_job, run_failing_job, db, monkeypatch
):
    monkeypatch.setenv("MONGO_URI", os.environ["MONGO_URI_CRM"])
    template_job = parse_lenient_json(documented_job.read_text().replace('"crm"', '""'))
    template_job["steps"][0] |= {"stepType": "stream", "parameter": {}}
    template_job["steps"].append({"category": "processor", "stepType": None, "parameter": {"nodes": []}})
    documented_job.write_text(json.dumps(template_job))
    assert "reads nothing" in run_failing_job(documented_job, "--timezone", "UTC")
    (rows_path := documented_job.with_name("rows.csv")).write_text("Joined;Card;Clubs\n2024-03-01 00:00:00;7;go|chess")
    run_job(documented_job, "--timezone", "UTC", "--source", rows_path)
    assert list(db.members.find({}, {"_id": 0})) == [EXPECTED_MEMBER]


def test_job_attribute_is_optional():
    destination = {"database": "d", "collection": "c"}
    assert MongoLoad(name="j", start_date=PARTITION_KEY, source={"path": "a"}, destination=destination).job is None


def test_job_time_zone_setting_is_applied(write_job_file):
    assert build_load(write_job_file(["d:date"], setting={"timeZone": "GMT+8"})).timezone == "Etc/GMT-8"


def test_each_partition_renders_paths_constants_and_remove_filter(write_job_file, run_job, db, read_people, tmp_path):
    db.people.insert_many([{"k": 8, "dt": 20240301}, {"k": 9, "dt": 20240229}])
    for day_of_month in (1, 2):
        (tmp_path / f"eu_2024030{day_of_month}.csv").write_text(f"x;{day_of_month}\n")
    reader_columns = [{"index": 1, "type": "long"}, {"value": "${bizdate}", "type": "string"}]
    reader = ("txtfile", {"path": "${region}_$bizdate.csv", "fieldDelimiter": ";", "column": reader_columns})
    pre_sql = {"type": "remove", "item": [{"name": "dt", "value": "${bizdate}"}]}
    job_file = write_job_file(["k:int", "dt:int"], reader=reader, preSql=pre_sql)
    run_job(job_file, "--from", PARTITION_KEY, "--to", "2024-03-02", "--var", "region=eu")
    assert [tuple(document.values()) for document in read_people()] == [(1, 20240301), (2, 20240302), (9, 20240229)]


@pytest.mark.parametrize("overrides", [{}, {"source": {"path": "people.csv"}}])
@pytest.mark.parametrize(
    ("column_settings", "expected_value"),
    [
        ({}, "20240301"),
        ({"type": "long"}, {"$numberLong": "20240301"}),
        ({"type": "date", "format": "yyyyMMdd"}, {"$date": {"$numberLong": "1709251200000"}}),
    ],
)
def test_condition_is_cast_to_type_of_overriding_column(write_job_file, overrides, column_settings, expected_value):
    job_file = write_job_file(["k:int"], preSql={"type": "remove", "item": [{"name": "k", "value": "20240301"}]})
    load = build_load(job_file, columns=[{"name": "k", **column_settings}], **overrides)
    assert load.before.remove == {"$and": [{"k": {"$eq": expected_value}}]}


def test_filter_variable_is_substituted_as_literal_value(write_job_file):
    pre_sql = {"type": "remove", "json": "{'s': '${s}', n: ${n}, d: {$gt: ISODate('${d}T00:00+0800')}}"}
    variables = {"s": "x', k: {$ne: '", "n": 5, "d": "{day}"}
    assert build_load(write_job_file(["k:int"], preSql=pre_sql), variables=variables).before.remove == {
        "s": "x', k: {$ne: '",
        "n": 5,
        "d": {"$gt": {"$date": "{day}T00:00+0800"}},
    }


def test_mongodb_reader_maps_by_position_and_renders_date_in_query(write_job_file, run_job, db, read_people):
    timestamps = [datetime(2024, 3, day_of_month, 5, tzinfo=UTC) for day_of_month in (1, 2)]
    db.source.insert_many({"at": timestamp, "a": {"b": timestamp.day}, "tags": ["x,y", 1]} for timestamp in timestamps)
    reader_parameters = {
        "address": ["host.invalid:27017"],
        "dbName": db.name,
        "collectionName": "source",
        "useSplitVector": False,
        "query": "{at: {$gte: ISODate('${a}T00:00:00Z'), $lt: ISODate('${b}T00:00:00Z')}}",
        "column": [
            {"name": "a.b", "type": "document.int"},
            {"name": "at", "type": "date"},
            {"name": "tags", "type": "Array", "splitter": ","},
            {"name": "missing", "type": "string"},
        ],
    }
    columns = ["x.y:document.long", "when:date", "list:array", "none:string"]
    job_file = write_job_file(columns, reader=("mongodb", reader_parameters))
    run_job(job_file, "--day", PARTITION_KEY, "--var", "a={day}", "--var", "b={next_day}")
    assert read_people() == [{"x": {"y": 1}, "when": timestamps[0], "list": ["x,y", 1], "none": None}]


def test_reader_on_another_server_uses_separate_env_variable(write_job_file):
    reader_parameters = {"address": ["other.invalid:1"], "dbName": "d", "collectionName": "c"}
    load = build_load(write_job_file(["k:int"], reader=("mongodb", reader_parameters | {"column": ["k"]})))
    assert (load.source.uri_env, load.destination.uri_env) == ("MONGO_URI_SOURCE", "MONGO_URI")


def test_stream_reader_multiplies_row_count_by_channel_count_and_is_idempotent(write_job_file, run_job, read_people):
    reader = build_stream_reader(
        {"type": "long", "random": "5, 9"},
        {"type": "string", "random": "3,3"},
        {"type": "date", "random": "2024-03-01 00:00:00, 2024-03-02 00:00:00"},
        {"type": "bool", "random": "0, 1"},
        {"type": "bytes", "value": "abcd"},
        row_count=10,
    )
    columns = ["n:int", "s:string", "d:date", "t:bool", "b:bytes"]
    job_file = write_job_file(columns, reader=reader, setting={"speed": {"channel": "3"}})
    for _ in range(2):
        run_job(job_file, "--timezone", "UTC")
    assert len(read_people()) == 30
    assert {document["n"] for document in read_people()} <= {5, 6, 7, 8, 9}
    actual = {(len(document["s"]), document["d"].day, document["t"], document["b"]) for document in read_people()}
    assert actual == {(3, 1, True, b"abcd")}


@pytest.mark.parametrize(
    ("path", "expected"),
    [("in", "abcd"), ("in/", "abcd"), ("in/*", "abcd"), ("in/*.csv", "abd"), ("i?/a?.csv", "a"), ("in/a.csv", "a")],
)
def test_txtfile_path_matches_all_descendants(write_job_file, run_job, read_people, tmp_path, path, expected):
    files = {"in/a.csv": "a", "in/x/b.csv": "b", "in/x/y.csv/.c": "c", "in/_d.csv": "d", "inbox/e.csv": "e"}
    for relative_path, content in files.items():
        (tmp_path / relative_path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / relative_path).write_text(content)
    run_job(write_job_file(["k:string"], reader=("txtfile", {"path": path, "column": ["*"]})))
    assert "".join(document["k"] for document in read_people()) == expected


def test_dated_txtfile_path_is_due_if_only_subdirectory_has_files(write_job_file, tmp_path):
    (tmp_path / "in/20240301/x").mkdir(parents=True)
    (tmp_path / "in/20240301/x/_a.csv").write_text("a")
    load = build_load(write_job_file(["k:string"], reader=("txtfile", {"path": "in/${bizdate}"})))
    partition, rules = DailyPartition.from_key(PARTITION_KEY), load.get_partition_rules("collection")
    assert [rules.is_due(partition), rules.is_due(partition + 1)] == [True, False]


@pytest.mark.parametrize("first_line", ["Members export,,", "", '"unclosed'])
def test_skip_header_skips_exactly_one_line(write_job_file, run_job, read_people, first_line):
    reader = ("txtfile", {"path": "rows.csv", "skipHeader": True})
    run_job(write_job_file(["a:int", "b:int", "c:int"], f"{first_line}\n1,2,3\n4,5,6\n", reader))
    assert [document["a"] for document in read_people()] == [1, 4]


@pytest.mark.parametrize(
    ("reader_parameters", "rows", "expected"),
    [
        (
            {},
            ' A1  ,\tx y \r\n"B1 ", " a ,\n ""b"" " \nC1,a "b',
            [("A1", "x y"), ("B1 ", ' a ,\n "b" '), ("C1", 'a "b')],
        ),
        ({"fieldDelimiter": "\t"}, "A1 \t\n", [("A1", "")]),
        ({"csvReaderConfig": {"useTextQualifier": False}}, '" A1 " , x', [('" A1 "', "x")]),
        ({"csvReaderConfig": {"trimWhitespace": False}}, " A1  ,x \n", [(" A1  ", "x ")]),
    ],
)
def test_unquoted_whitespace_is_trimmed_by_default(
    write_job_file, run_job, read_people, reader_parameters, rows, expected
):
    run_job(write_job_file(["k:string", "v:string"], rows, ("txtfile", {"path": "rows.csv", **reader_parameters})))
    assert [tuple(document.values()) for document in read_people()] == expected


def test_time_zone_hint_suggests_fixed_offset(write_job_file, run_job, run_failing_job, read_people):
    job_file = write_job_file(["d:date"], "1988-07-01 08:00:00")
    assert "Etc/GMT-8 is GMT+8" in run_failing_job(job_file)
    run_job(job_file, "--timezone", "Etc/GMT-8")
    assert read_people() == [{"d": datetime(1988, 7, 1, tzinfo=UTC)}]


def test_mongo_is_accepted_as_plugin_name(write_job_file):
    path = write_job_file(["k:int"], reader=("mongo", {"dbName": "d", "collectionName": "c", "column": ["k"]}))
    path.write_text(path.read_text().replace("mongodbwriter", "mongowriter"))
    load = build_load(path)
    assert (load.source.collection, load.destination.collection) == ("c", "people")


def test_txtfile_reader_dialect_is_applied(write_job_file, run_job, read_people, tmp_path):
    reader_parameters = {"path": "gbk.txt", "encoding": "GBK", "fieldDelimiter": "\\u0001"}
    reader_parameters |= {"nullFormat": "\\N", "csvReaderConfig": {"useTextQualifier": False}}
    reader_parameters["column"] = [{"index": 0}, {"index": 1}, {"index": 2, "type": "long"}]
    (tmp_path / "gbk.txt").write_bytes('"会员\1\\N\x011000\n'.encode("gbk"))
    run_job(write_job_file(["a:string", "b:string", "c:date"], reader=("txtfile", reader_parameters)))
    assert read_people() == [{"a": '"会员', "b": None, "c": datetime.fromtimestamp(1, UTC)}]


@pytest.mark.parametrize(
    ("setting", "attribute_name", "expected"),
    [
        ({"speed": {"throttle": True, "mbps": "5", "concurrent": 1}}, "speed", (1, 5, None)),
        ({"speed": {"throttle": "false", "mbps": 5, "jvmOption": "-Xmx1g"}}, "speed", (None,) * 3),
        ({"speed": {"byte": 500_000, "record": 100}}, "speed", (None, 0.5, 100)),
        ({"speed": {"byte": -1}, "jvmOption": "-Xmx1g"}, "speed", (None,) * 3),
        ({"errorLimit": {"percentage": 0.02}}, "error_limit", (None, 0.02)),
        ({"errorLimit": {"record": "3", "percentage": 0.02}}, "error_limit", (3, None)),
        ({"errorLimit": {"record": ""}}, "error_limit", (0, None)),
    ],
)
def test_speed_and_error_limit_are_translated(write_job_file, setting, attribute_name, expected):
    actual = getattr(build_load(write_job_file(["k:int"], setting=setting)), attribute_name)
    assert tuple(actual.model_dump().values()) == expected


def test_unsupported_reader_is_rejected_unless_source_overrides_it(
    write_job_file, run_job, run_failing_job, read_people
):
    job_file = write_job_file(["k:int"], "x,K\n1,2\n", ("mysql", {"password": "${unset}", "table": "t"}))
    assert "'mysql' is not supported" in run_failing_job(job_file)
    run_job(job_file, "--source", job_file.with_name("rows.csv"))
    assert read_people() == [{"k": 2}]


@pytest.mark.parametrize(
    ("writer", "expected_message"),
    [
        ({"writeMod": {"isReplace": True}}, "Did you mean 'writeMode'"),
        ({"writeMode": {"isReplace": "yes", "replaceKey": "k"}}, "true or false"),
        ({"writeMode": {"isReplace": True}}, "replaceKey` is missing"),
        ({"writeMode": "insert", "upsertInfo": {"isUpsert": True, "upsertKey": "k"}}, "conflicts with"),
        ({"collectionName": "c_${bizdate}"}, "cannot depend on the partition date"),
        ({"collectionName": "${name}"}, "--var"),
        ({"column": [{"name": "k", "type": "lnog"}]}, "Did you mean 'long'"),
        ({"column": [{"name": "k", "type": "array"}]}, "splitter` is missing"),
        ({"column": [{"name": "k", "type": "array", "splitter": "\\s+"}]}, "regular expression"),
        ({"column": [{"name": "k", "type": "date", "format": "YYYY-MM-dd"}]}, "Write yyyy"),
        ({"column": ["k"]}, "must be an object"),
        ({"dbName": "", "datasource": "crm-eu"}, "MONGO_URI_CRM_EU"),
        ({"userPassword": [SECRET], "passwd": SECRET}, "passwd` is not supported"),
    ],
)
def test_invalid_writer_error_includes_reason_and_omits_password(
    write_job_file, run_failing_job, writer, expected_message
):
    output = run_failing_job(write_job_file(["k:int"], **{"userPassword": SECRET} | writer))
    assert expected_message in output
    assert SECRET not in output


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (f'{{"job":\n{{"password": "{SECRET}" "a": 1}}}}', "line 2"),
        ("[" * 100_000, "too deeply"),
        (" " * (2 << 20), "over 1 MiB"),
        ('{"name": "x"}', "is not a valid job"),
        ('{"steps": [{"category": "writer", "stepType": "mysql"}]}', "writer 'mysql'"),
        ('{"job": {"content": [{"transformer": [{}]}]}}', "transformer` is not supported"),
    ],
    ids=lambda argument: argument[:12],
)
def test_invalid_or_unsupported_job_file_is_rejected(run_failing_job, tmp_path, content, expected_message):
    (job_file := tmp_path / "job.json").write_text(content)
    output = run_failing_job(job_file)
    assert expected_message in output
    assert SECRET not in output


def test_credentials_and_address_are_absent_from_settings_and_run_storage(
    write_job_file, run_job, tmp_path, monkeypatch
):
    (home := tmp_path / "home").mkdir()
    monkeypatch.setenv("DAGSTER_HOME", str(home))
    job_file = write_job_file(["k:int"], "1\n", userName="root-user", userPassword=SECRET)
    recorded_data = (run_job(job_file) + repr(build_load(job_file))).encode()
    recorded_data += b"".join(path.read_bytes() for path in home.rglob("*") if path.is_file())
    assert b"job/collection" in recorded_data
    assert not any(
        sensitive_value.encode() in recorded_data for sensitive_value in (SECRET, "root-user", "host.invalid")
    )


def test_job_options_are_rejected_for_pipeline_file(run_failing_job, write_pipeline_file):
    assert "job files" in run_failing_job(write_pipeline_file(), "--day", PARTITION_KEY, "--timezone", "UTC")


@pytest.mark.parametrize(
    ("file_prefix", "expected"),
    [
        ("01", "'odps' is not supported"),
        ("02", "'odps' is not supported"),
        ("03", "'sequoiadb' is not supported"),
        ("04", "'oracle' is not supported"),
        ("05", ("tag_per_data", "tag_data", 1)),
        ("07", ("my_database", "addax_writer", 10)),
    ],
)
def test_corpus_jobs_run_or_are_rejected_with_reason(
    corpus_directory, run_job, run_failing_job, db, file_prefix, expected
):
    [job_file] = (corpus_directory / "datax-jobs").glob(f"{file_prefix}_*")
    if isinstance(expected, str):
        assert expected in run_failing_job(job_file)
        return
    database, collection, row_count = expected
    run_job(job_file)
    documents = list(db.client[database][collection].find())
    db.client.drop_database(database)
    assert [(document["taglist"], document["scorea"]) for document in documents] == [
        (["tag1", "tag2", "tag3"], 1984)
    ] * row_count
