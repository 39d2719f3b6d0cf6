"""Tests of source files exported by spreadsheets, dataframes, PostgreSQL and MongoDB clients."""

import gzip
import io
import json
import subprocess
import sys
import tarfile
import uuid
import zipfile
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path

import bson
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from bson import Binary, DBRef, Decimal128, Int64, MinKey, ObjectId, Regex, Timestamp

from xfer_assets.codec.java_dates import build_date_parser
from xfer_assets.codec.schema import Column, Schema
from xfer_assets.errors import XferError
from xfer_assets.formats.delimited import Dialect
from xfer_assets.pipelines.load import file_source
from xfer_assets.stores.objects import parse_location
from xfer_assets_tests.pipelines.load.conftest import PARTITION_KEY, build_typed_columns, read_rows

OBJECT_ID = ObjectId("0123456789abcdef01234567")
DATA_FRAME = pd.DataFrame({"id": [1, 2], "name": ["a", "b"]})


def encode_parquet(columns, **options):
    pq.write_table(pa.table(columns), file := io.BytesIO(), **options)
    return file.getvalue()


def encode_zip(*member_names):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for member_name in member_names:
            archive.writestr(member_name, "x")
    return file.getvalue()


@pytest.mark.parametrize("content", ["qty;price\n1.234;8,92\n", 'qty,price\n1.234,"8,92"\n', "qty;price\n1.234;x\n"])
def test_point_before_three_digits_is_ambiguous_with_decimal_comma_or_semicolon(parse_content, content):
    [(_, reason)] = parse_content(content, (Column("qty", "double"), Column("price")))
    assert "ambiguous" in reason and "source.decimal_separator" in reason


@pytest.mark.parametrize("content", ["qty;price\n1.234;8.92\n", "qty,price\n1.234,x\n"])
def test_point_is_decimal_separator_if_no_decimal_comma_is_detected(parse_content, content):
    assert parse_content(content, (Column("qty", "double"),)) == [{"qty": 1.234}]


@pytest.mark.parametrize("space", [" ", "\xa0", "\u202f"])
def test_spaces_between_thousands_are_accepted(parse_content, space):
    columns = (Column("n", "int"), Column("price", "double"))
    assert parse_content(f"n;price\n1{space}000;1{space}234,5\n", columns) == [{"n": 1000, "price": 1234.5}]


@pytest.mark.parametrize("splitter", [None, ","])
def test_postgres_array_literal_is_split_without_its_braces(parse_content, splitter):
    columns = (Column("tags", "array", splitter=splitter),)
    assert parse_content('tags\n"{a,""b,c""}"\n{}\n', columns) == [{"tags": ["a", "b,c"]}, {"tags": []}]


@pytest.mark.parametrize("header", ["id,,\n", "id,,\n\n", "Title,,\na,b,c\n"])
def test_skipped_header_with_blank_names_preserves_all_rows(parse_content, header):
    rows = parse_content(header + "1,x,y\n2,z,w\n", tuple(map(Column, "abc")), header="skip")
    assert [row["a"] for row in rows] == ["1", "2"]


@pytest.mark.parametrize(
    ("content", "expected_row"),
    [
        (
            "pH 7.5,St. Code,PM2.5,No.,a.b\n1,2,3,4,5\n",
            {"pH 7.5": "1", "St. Code": "2", "PM2.5": "3", "No.": "4", "a": {"b": "5"}},
        ),
        ("id,tags[0],tags[1]\n1,x,y\n", {"id": "1", "tags": ["x", "y"]}),
        ("id,tags.1,tags.0\n1,y,x\n", {"id": "1", "tags": ["x", "y"]}),
        ("t[0],t[1],t[2],u[0]\n,x,,\n", {"t": ["", "x"], "u": []}),
        ("a[0].b,a[0].c[0],a[1].b,a[1].c[0]\n1,2,,\n", {"a": [{"b": "1", "c": ["2"]}]}),
        ("x[1],x[2],m[kg],v1.0,v1.1\n1,2,3,4,5\n", {"x[1]": "1", "x[2]": "2", "m[kg]": "3", "v1.0": "4", "v1.1": "5"}),
    ],
)
def test_only_identifiers_and_consecutive_indexes_nest(parse_content, content, expected_row):
    assert parse_content(content) == [expected_row]


@pytest.mark.parametrize(
    ("content", "expected_reason"),
    [
        (DATA_FRAME.to_csv(), "Column 1 has no name"),
        ("id,,\n1,a,b\n", "Column 3 has no name"),
        ("id|name\n1|a\n2|b\n(2 rows)\n", "psql"),
        ("id\n1\n(1 row)\n", "psql"),
    ],
)
def test_reject_reason_identifies_cause(parse_content, content, expected_reason):
    assert expected_reason in parse_content(content)[-1][1]


MONGOSH_DOCUMENT = r"""{
  _id: ObjectId('0123456789abcdef01234567'),
  at: ISODate('2026-12-01T10:00:00.000Z'),
  'long text': 'a}\n' +
    `it's "b"\x1B`,
  numbers: [ Long('5'), Decimal128('1.50'), Int32(1), Double(2), ],
  ts: Timestamp({ t: 1, i: 2 }), // a comment with a ]
  data: Binary.createFromBase64('AQI=', 0),
  ref: DBRef('c', ObjectId('0123456789abcdef01234567')),
  pattern: /[/"]\}/i,
  low: MinKey()
}"""
MONGOSH_ROW = {
    "_id": OBJECT_ID,
    "at": datetime(2026, 12, 1, 10),
    "long text": 'a}\nit\'s "b"\x1b',
    "numbers": [Int64(5), Decimal128("1.50"), 1, 2.0],
    "ts": Timestamp(1, 2),
    "data": b"\1\2",
    "ref": DBRef("c", OBJECT_ID),
    "pattern": Regex('[/"]\\}', "i"),
    "low": MinKey(),
}
GUI_DOCUMENT = '{\r\n    "_id" : ObjectId("0123456789abcdef01234567"),\r\n    "n" : NumberInt(1)\r\n}'


@pytest.mark.parametrize("block_characters", [23, 128 << 10])
@pytest.mark.parametrize("template", ["{0}\n{0}\n", "[\n{0},\n{0}\n]\n", "/* 1 */\n{0}\n\n/* 2 */\n{0}", "{0},\n{0}"])
def test_multiline_shell_documents_load(parse_content, monkeypatch, template, block_characters):
    monkeypatch.setattr(file_source, "BLOCK_CHARACTERS", block_characters)
    rows = parse_content(template.format(MONGOSH_DOCUMENT))
    assert list(map(bson.encode, rows)) == [bson.encode(MONGOSH_ROW)] * 2
    assert parse_content(template.format(GUI_DOCUMENT)) == [{"_id": OBJECT_ID, "n": 1}] * 2


def test_single_object_with_id_or_all_columns_is_a_record(parse_content):
    assert parse_content('{"_id": 1, "a": [{"b": 1}]}') == [{"_id": 1, "a": [{"b": 1}]}]
    assert parse_content('{"n": 1, "a": [{"b": 1}]}', (Column("n", "int"),)) == [{"n": 1}]


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ('{"data": [{"a": 1}]}', "source.records_path: data`"),
        (json.dumps({"n": 1, "result": {"rows": [{"a": 1}]}}, indent=2), "source.records_path: result.rows`"),
        (DATA_FRAME.to_json(orient="table"), "source.records_path: "),
        (DATA_FRAME.to_json(), "orient='records'"),
        (DATA_FRAME.to_json(orient="split"), "orient='records'"),
        (" id | name \n----+------\n  1 | a\n(1 row)\n", "psql --csv"),
        ("1\t\\N\n2\tb\n", "postgres_text"),
        (b"PGCOPY\n\xff\r\n\0", "binary format of PostgreSQL"),
        (encode_zip("[Content_Types].xml"), ".xlsx"),
        (encode_zip("mimetype", "content.xml"), ".ods"),
        (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1", "Excel 97"),
        (bson.encode({"_id": 1}), "BSON"),
        (gzip.compress(tarfile.TarInfo("a.csv").tobuf()), "tar archive"),
        (gzip.compress(encode_parquet({"a": [1]})), "Parquet inside"),
        (encode_parquet({"a": [1]})[:-9], "Parquet file cannot be read"),
    ],
    ids=lambda argument: argument if isinstance(argument, str) and len(argument) < 30 else "",
)
def test_unloadable_file_error_identifies_cause(parse_content, content, expected_message):
    with pytest.raises(XferError) as error:
        parse_content(content)
    assert expected_message in str(error.value)


def test_parquet_values_preserve_their_types(parse_content):
    arrays_and_values = {
        "int": (pa.array([1, None], pa.int16()), 1),
        "long": (pa.array([1, None], pa.uint32()), Int64(1)),
        "unsigned": (pa.array([2**64 - 1, None], pa.uint64()), Decimal128(str(2**64 - 1))),
        "float": (pa.array([0.5, None], pa.float32()), 0.5),
        "bool": (pa.array([True, None]), True),
        "decimal": (pa.array([Decimal("1.50"), None]), Decimal128("1.50")),
        "category": (pa.array(["é", None]).dictionary_encode(), "é"),
        "bytes": (pa.array([b"\0", None]), b"\0"),
        "uuid": (pa.array([uuid.UUID(int=1).bytes, None], pa.uuid()), Binary.from_uuid(uuid.UUID(int=1))),
        "at": (pa.array([-1, None], pa.timestamp("ns", "UTC")), datetime(1969, 12, 31, 23, 59, 59, 999000)),
        "day": (pa.array([date(2026, 12, 1), None]), datetime(2026, 12, 1)),
        "time": (pa.array([time(8, 30), None]), "08:30:00.000000"),
        "duration": (pa.array([timedelta(seconds=1.5), None]), Decimal128("1.500000")),
        "list": (pa.array([[{"a": [1.5]}, None], None]), [{"a": [1.5]}, None]),
        "map": (pa.array([[(1, "x")], None], pa.map_(pa.int8(), pa.string())), {"1": "x"}),
        "null": (pa.nulls(2), None),
    }
    rows = parse_content(encode_parquet({column_name: array for column_name, (array, _) in arrays_and_values.items()}))
    expected_row = {column_name: expected_value for column_name, (_, expected_value) in arrays_and_values.items()}
    assert rows == [expected_row, dict.fromkeys(expected_row)]
    assert bson.encode(rows[0]) == bson.encode(expected_row)


def test_parquet_is_read_in_bounded_blocks_and_rejects_single_rows(tmp_path):
    amounts = [Decimal("1" * 38 if index == 1500 else index) for index in range(3000)]
    columns = {
        "n": range(3000),
        "amount": amounts,
        "map": pa.array([[("k", 1)]] * 3000, pa.map_(pa.string(), pa.int8())),
    }
    (path := tmp_path / "a.parquet").write_bytes(encode_parquet(columns))
    rows = read_rows(path)
    assert rows[1500][0] == 1501 and "34-digit" in rows[1500][1]
    assert rows[1501] == {"n": 1501, "amount": Decimal128("1501"), "map": {"k": 1}}
    assert read_rows(path, (Column("N", "string"),)) == [{"N": str(index)} for index in range(3000)]
    source = file_source.FileRecordSource([], None, Dialect())
    blocks = source.iter_blocks(file_source.patterns.find_matching_files(parse_location(str(path))), Schema())
    assert [len(block.convert_rows()) for block in blocks] == [1024, 1024, 952]


def test_parquet_block_size_accounts_for_dictionary_encoding(tmp_path):
    (tmp_path / "a.parquet").write_bytes(encode_parquet({"text": ["x" * 50_000] * 200}))
    file_infos = parse_location(str(tmp_path)).list_directory()[0]
    blocks = list(file_source.FileRecordSource([], None, Dialect()).iter_blocks(file_infos, Schema()))
    assert sum(len(block.convert_rows()) for block in blocks) == 200
    assert max(block.estimated_source_bytes for block in blocks) < 2 << 20


def test_sub_millisecond_dates_are_truncated_and_counted(run_load):
    timestamp = datetime(2026, 12, 1, 10, 0, 0, 123456)
    run_load.write_source_file(encode_parquet({"at": [timestamp]}), "b.parquet")
    content = f"at\n{timestamp}\n{timestamp}+00\n2026-12-01 10:00:00.123000\n"
    documents = run_load(content, columns=build_typed_columns(at="date"))
    assert [document["at"].replace(tzinfo=UTC) for document in documents] == [
        timestamp.replace(microsecond=123000, tzinfo=UTC)
    ] * 4
    state_text = " ".join(map(str, run_load.collection.database["_xfer_loads"].find())).replace(" ", "")
    assert '"timestamps_cut_to_milliseconds":3' in state_text


def test_postgres_copy_text_loads_with_escapes_nulls_arrays_and_bytea(run_load):
    content = 'a\\tb\\\\N\\n\t\\N\t{x,"y \\\\"z",NULL}\t\\\\x0102\tt\n'
    columns = build_typed_columns(text="string", missing="string", tags="array", data="bytes", flag="bool")
    documents = run_load(content, source={"format": "postgres_text", "header": False}, columns=columns)
    assert documents == [
        {"text": "a\tb\\N\n", "missing": None, "tags": ["x", 'y "z', None], "data": b"\1\2", "flag": True}
    ]


def test_null_marker_accepts_a_list(run_load):
    documents = run_load("a,b,c\nN/A,NULL,x\n", source={"null_marker": ["N/A", "NULL"]})
    assert documents == [{"a": None, "b": None, "c": "x"}]


def test_records_path_selects_the_array(run_load):
    content = '{"meta": {"rows": [0]}, "result": {"n": 2, "rows": [{"a": 1}, {"a": 2}]}, "next": null}'
    output = run_load.assert_run_fails(content, file_name="a.json", source={"records_path": "result.row"})
    assert "Did you mean 'rows'" in output
    assert run_load(source={"records_path": "result.rows"}) == [{"a": 1}, {"a": 2}]


def test_merge_does_not_nest_a_literal_dotted_name(run_load):
    columns = [{"name": "_id"}, {"name": "pH 7.5"}]
    assert "pH 7.5" in run_load.assert_run_fails("_id,pH 7.5\n1,2\n", columns=columns, write_mode="merge")


@pytest.mark.parametrize(
    ("setting", "expected_message"),
    [
        ("null_marker: -999", ":7: `source.null_marker.0` must be a string, not a number"),
        ("delimiter: [a]", ":7: `source.delimiter` must be a string, not a list"),
        ("null_marker:\n      - N/A\n      - NULL", ":9: The setting `source.null_marker.1` has no value. Quote NULL"),
    ],
)
def test_invalid_setting_type_error_includes_type_and_line(tmp_path, run_xfer, setting, expected_message):
    (path := tmp_path / "load.yaml").write_text(
        "type: xfer_assets.MongoLoad\nattributes:\n  name: a\n  start_date: '2024-01-01'\n"
        f"  source:\n    path: a.csv\n    {setting}\n  destination: {{database: a, collection: b}}\n"
    )
    assert expected_message in run_xfer("run", path, "--day", PARTITION_KEY).output


def test_unknown_time_zone_error_preserves_case():
    with pytest.raises(XferError, match="'Europe/Pariss'"):
        build_date_parser(None, "Europe/Pariss")


MEASUREMENT_SCRIPT = """
import sys, time
from xfer_assets.codec.schema import Schema
from xfer_assets.errors import XferError
from xfer_assets.formats.delimited import Dialect
from xfer_assets.pipelines.load.file_source import FileRecordSource
from xfer_assets.stores.objects import parse_location
start_cpu_seconds = time.process_time()
file_infos = parse_location(sys.argv[1]).list_directory()[0]
try:
    for block in FileRecordSource([], None, Dialect()).iter_blocks(file_infos, Schema()):
        block.convert_rows()
except XferError as error:
    print(error)
print(time.process_time() - start_cpu_seconds, open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory from /proc")
@pytest.mark.parametrize(
    ("prefix", "repeated_bytes", "size_megabytes", "expected_message"),
    [
        (b"", b"{},", 60, "keys and values"),
        (b'[{"a": [', b"{},", 60, "keys and values"),
        (b"", b",", 60, "header at line 1 is longer"),
        (b"a,b\n", b",", 60, "line 2 has more than 100,000 fields"),
        (b"", b" ", 128, "line 1 is longer"),
        (b'a,b\n"', b'\n","', 2, "line 2 has more than 100,000 fields"),
    ],
)
def test_oversized_record_is_rejected_quickly_in_bounded_memory(
    tmp_path, prefix, repeated_bytes, size_megabytes, expected_message
):
    (tmp_path / "a.gz").write_bytes(
        gzip.compress(prefix) + gzip.compress(repeated_bytes * ((1 << 20) // len(repeated_bytes))) * size_megabytes
    )
    command = [sys.executable, "-c", MEASUREMENT_SCRIPT, tmp_path]
    output = subprocess.check_output(command, text=True, cwd=Path(__file__).parents[3], timeout=120)
    cpu_seconds, peak_kilobytes = map(float, output.split()[-2:])
    assert expected_message in output and cpu_seconds < 10 and peak_kilobytes < 500_000
