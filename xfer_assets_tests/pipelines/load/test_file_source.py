"""Parsing of source files in common dialects, encodings and compression formats. Requires no database."""

import bz2
import gzip
import io
import json
import lzma
import os
import pickle
import sys
import zipfile
from collections import Counter
from compression import zstd
from datetime import date

import bson
import pytest
from hypothesis import given
from hypothesis import strategies as st

from xfer_assets.codec.schema import Column, Schema
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.engine.progress import ExecutionLimits
from xfer_assets.engine.temporary_directory import create_temporary_directory
from xfer_assets.errors import XferError
from xfer_assets.formats import delimited
from xfer_assets.formats.delimited import Dialect
from xfer_assets.pipelines.load import deduplication, file_source
from xfer_assets.stores.objects import parse_location, patterns
from xfer_assets.stores.objects.temporary import TemporaryPath
from xfer_assets_tests.pipelines.load.conftest import read_rows

PARTITION = DailyPartition(date(2024, 3, 1))
CANONICAL_CSV = "id,name,price\n1,Ann,2.5\n2,Bö,10.25\n"
COLUMNS = (Column("id", "int"), Column("name"), Column("price", "double"))
TYPED_ROWS = [{"id": 1, "name": "Ann", "price": 2.5}, {"id": 2, "name": "Bö", "price": 10.25}]
STRING_ROWS = [{field: str(field_value) for field, field_value in row.items()} for row in TYPED_ROWS]


def compress_zip(content):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("__MACOSX/._rows.csv", b"\0\5")
        archive.writestr("rows.csv", content)
    return file.getvalue()


COMPRESSORS = [gzip.compress, zstd.compress, bz2.compress, lzma.compress, compress_zip]


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + CANONICAL_CSV,
        CANONICAL_CSV.rstrip(),
        *(CANONICAL_CSV.replace("\n", newline) for newline in ("\r\n", "\r", "\n\n", "\n,,\n", ",\n", "\n \n")),
        *(CANONICAL_CSV.replace(",", delimiter) for delimiter in ";\t|"),
        CANONICAL_CSV.replace(",", ", ").replace("Ann", '"Ann"').replace(" Bö", '"Bö"'),
        CANONICAL_CSV.replace("\n", ",\n\n"),
        "\n\n" + CANONICAL_CSV,
        "sep=:\n" + CANONICAL_CSV.replace(",", ":"),
        "Prices, March\n\n" + CANONICAL_CSV,
        "Prices,,\n" + CANONICAL_CSV,
        '"id"," name ","price"\n"1","Ann","2.5"\n2,Bö,10.25\n',
        *(compress(CANONICAL_CSV.encode()) for compress in COMPRESSORS),
        zstd.compress(CANONICAL_CSV[:20].encode()) + zstd.compress(CANONICAL_CSV[20:].encode()),
    ],
)
def test_common_csv_variant_parses_like_canonical_csv(parse_content, content):
    assert parse_content(content, COLUMNS) == TYPED_ROWS
    assert parse_content(content) == STRING_ROWS


@pytest.mark.parametrize(
    ("content", "settings"),
    [
        ("Price list\n" + CANONICAL_CSV, {}),
        ("PRICE,extra,Id,NAME\n2.5,x,1,Ann\n10.25,y,2,Bö\n", {}),
        (CANONICAL_CSV.replace(",", ";").replace(".", ","), {}),
        (CANONICAL_CSV.encode("utf-16"), {"encoding": "utf-16"}),
        ("a;b;c\n1;Ann;2.5\n2;Bö;10.25", {"header": "skip"}),
        ("one\ntwo\n1 Ann 2.5\n2 Bö 10.25", {"header": False, "delimiter": " ", "skip_lines": 2}),
        ("\ufeff" + "\r\n\r\n".join(map(json.dumps, STRING_ROWS)), {}),
        ("\r".join(map(json.dumps, TYPED_ROWS)), {}),
        (json.dumps(TYPED_ROWS), {}),
        ("\n".join(json.dumps(row, indent=2) for row in TYPED_ROWS), {}),
    ],
)
def test_columns_are_resolved_in_each_layout(parse_content, content, settings):
    assert parse_content(content, COLUMNS, **settings) == TYPED_ROWS


def test_column_reads_index_or_constant_value(parse_content):
    columns = (Column("c", "int", value="7"), Column("n", index=2))
    assert parse_content("a,b,c\n", columns, header=False) == [{"c": 7, "n": "c"}]


@pytest.mark.parametrize(
    ("content", "columns", "expected_message"),
    [
        (CANONICAL_CSV.encode("cp1252"), (), "source.encoding"),
        (CANONICAL_CSV.encode("utf-16"), (), "source.encoding"),
        ("a,b\n".encode("utf-16-le"), (), "source.encoding"),
        ("Price list\n" + CANONICAL_CSV, (), "source.skip_lines"),
        ("a,b;c\n1,2;3\n", (), "source.delimiter"),
        ("a,a\n1,2\n", (), "duplicate column name"),
        ("id,name,prise\n", COLUMNS, "Did you mean 'prise'"),
        ("1,Ann,2.5\n", COLUMNS, "source.header"),
        ('a,b\n1,2\n3,"open\n4,5\n', (), "line 3: a quoted field is never closed"),
        ('[{"a": 1},\n{"a": 2}', (), "Line 2 is not valid JSON"),
        *((compress(CANONICAL_CSV.encode())[:-6], (), "cannot be decompressed") for compress in COMPRESSORS),
    ],
)
def test_ambiguous_or_corrupt_file_error_includes_file_and_reason(parse_content, content, columns, expected_message):
    with pytest.raises(XferError, match=r"rows\.txt") as error:
        parse_content(content, columns)
    assert expected_message in str(error.value)


def test_invalid_rows_are_rejected_with_line_numbers_across_blocks(parse_content, monkeypatch):
    monkeypatch.setattr(file_source, "BLOCK_CHARACTERS", 7)
    assert parse_content('a,b\n"x\r\ny",5" disk\n1,2,3\n\n1\n"p"q,1\n2,3\n') == [
        {"a": "x\r\ny", "b": '5" disk'},
        (4, "Too many fields: 3, expected 2"),
        (6, "Too few fields: 1, expected 2"),
        (7, "A quoted field has characters after its closing quote"),
        {"a": "2", "b": "3"},
    ]
    rows = parse_content('{"a": 1}\n\n{"a": \n{"v": {"$date": "invalid"}}\n3\n{"a": 2}\n')
    assert [row[0] if isinstance(row, tuple) else row for row in rows] == [{"a": 1}, 3, 4, 5, {"a": 2}]


def test_rows_before_blank_line_are_not_skipped_as_title(parse_content):
    assert parse_content("a,b\n1,2\n\n1,2,3\n")[0] == {"a": "1", "b": "2"}


def test_empty_file_has_no_rows_unless_header_is_required(tmp_path):
    (tmp_path / "a.ndjson").touch()
    assert read_rows(tmp_path) == []
    (tmp_path / "b.csv").touch()
    with pytest.raises(XferError, match=r"is empty, but `source\.header` requires a header"):
        read_rows(tmp_path)


def test_record_over_max_length_raises_error(parse_content, monkeypatch):
    monkeypatch.setattr(file_source, "BLOCK_CHARACTERS", 50)
    monkeypatch.setattr(delimited, "MAX_RECORD_CHARACTERS", 500)
    with pytest.raises(XferError, match="record at line 3"):
        parse_content('a,b\n1,2\n3,"' + "x\n" * 1000)
    assert parse_content(json.dumps(TYPED_ROWS * 100)) == TYPED_ROWS * 100  # an array on one line is many records


def encode_rejects(record_texts, **fields):
    reject = {"file": "a", "line": 1, "column": None, "reason": "invalid"}
    return "".join(json.dumps({**reject, "text": record_text, **fields}) + "\n" for record_text in record_texts)


@pytest.mark.parametrize("columns", [(), (Column("a"),)])
@pytest.mark.parametrize("invalid_text", ['{"a": ', 'x{"a": "1"}', "3"])
def test_uncorrected_json_reject_does_not_affect_other_records(parse_content, columns, invalid_text):
    [(_, reason), row] = parse_content(encode_rejects([invalid_text, '{\n"a": "2"}']), columns)
    assert "JSON" in reason and row == {"a": "2"}


def test_reject_without_header_is_csv_only_if_columns_are_configured(parse_content):
    content = encode_rejects(["1,2"])
    assert parse_content(content, (Column("a"), Column("b")), header=False) == [{"a": "1", "b": "2"}]
    [(_, reason)] = parse_content(content)
    assert "JSON" in reason


@pytest.mark.parametrize(("record_text", "header"), [(None, "n"), ({"n": 1}, "n"), ("1", ["n"])])
def test_reject_with_non_string_text_or_header_raises_error(parse_content, record_text, header):
    with pytest.raises(XferError, match="a string"):
        parse_content(encode_rejects(["1"], header="n") + encode_rejects([record_text], header=header))


@pytest.mark.skipif(sys.platform != "linux", reason="other systems reject the file name")
def test_non_utf8_file_name_has_fingerprint_and_raises_error_on_load(tmp_path):
    (tmp_path / os.fsdecode(b"caf\xe9.csv")).write_text("a\n1\n")
    assert file_source.compute_files_fingerprint(parse_location(str(tmp_path)).list_directory()[0])
    with pytest.raises(XferError, match=r"caf\\xe9\.csv is not valid UTF-8"):
        read_rows(tmp_path)


def test_many_small_files_are_read_in_order(destination):
    directory, file_indexes = parse_location(destination), range(40)
    for file_index in file_indexes:
        (directory / f"{file_index:02}.csv.gz").write(gzip.compress(b"n\n%d\n" % file_index))
    assert read_rows(directory) == [{"n": str(file_index)} for file_index in file_indexes]


def test_wide_file_is_split_into_picklable_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(file_source, "_MIN_CHARACTERS_PER_COLUMN", 400)
    column_names = [f"c{index}" for index in range(1000)]
    rows = [[str(row_index * column_index) for column_index in range(1000)] for row_index in range(200)]
    (tmp_path / "a.csv").write_text("\n".join(map(",".join, [column_names, *rows])))
    source = file_source.FileRecordSource([parse_location(str(tmp_path))], None, Dialect())
    schema = Schema(tuple(Column(column_name, "int") for column_name in column_names))
    shards = pickle.loads(pickle.dumps(list(source.create_read_plan(PARTITION, schema, ExecutionLimits()).shards)))
    rows_by_block = [batch.rows for shard in shards for batch in shard.iter_batches()]
    assert len(rows_by_block) > 1 and min(map(len, rows_by_block[:-1])) > 50
    actual = [list(bson.decode(row).values()) for block_rows in rows_by_block for row in block_rows]
    assert actual == [list(map(int, row)) for row in rows]


def test_patterns_match_files_and_group_them_by_date(destination):
    root = parse_location(destination)
    relative_paths = ["2024/03/01/a.csv", "2024/03/01/sub/b.csv", "2024/03/02/a.csv", "2024/03/02/_SUCCESS"]
    for relative_path in [*relative_paths, "2024/13/01/a.csv"]:
        (root / relative_path).write(b"a")

    def get_relative_paths(file_infos):
        return [file_info.location.path.removeprefix(root.path + "/") for file_info in file_infos]

    assert get_relative_paths(patterns.find_matching_files(root / "2024/03/**/?.csv")) == relative_paths[:3]
    assert (
        get_relative_paths(
            patterns.find_matching_files(patterns.render_path_pattern(root / "{day:%Y/%m/%d}", PARTITION.date))
        )
        == relative_paths[:1]
    )
    files_by_date = patterns.group_files_by_date(root / "{day:%Y/%m/%d}/*")
    assert {date_key.day: get_relative_paths(file_infos) for date_key, file_infos in files_by_date.items()} == {
        1: relative_paths[:1],
        2: relative_paths[2:3],
    }


@given(st.lists(st.lists(st.integers(1, 6), max_size=6), min_size=1, max_size=4), st.booleans())
def test_deduplication_matches_reference_counter(keys_by_file, last_write_wins):
    """Odd numbers represent keys; even numbers represent the content of rows without a key."""
    with create_temporary_directory() as directory:
        work_directory = TemporaryPath(str(directory))
        hash_tables = [
            deduplication.KeyHashTable.from_keys([b"%d" % key for key in file_keys], [key % 2 for key in file_keys], 0)
            for file_keys in keys_by_file
        ]
        for index, hash_table in enumerate(hash_tables):
            (work_directory / str(index)).write(hash_table.table.tobytes())
        table_lengths = [len(hash_table.table) for hash_table in hash_tables]
        slices = list(
            map(
                deduplication.TableSlice,
                work_directory.list_directory()[0],
                [0] * len(table_lengths),
                table_lengths,
                strict=True,
            )
        )
        [duplicate_count] = deduplication.find_bucket_duplicates(
            deduplication.HashBucket(slices, work_directory / "ranks")
        )
        ranks_file = next(iter(work_directory.list_directory()[0][len(keys_by_file) :]), None)
        deduplication_results = [
            hash_table.find_duplicates(
                [deduplication.TableSlice(ranks_file, sum(table_lengths[:index]), table_lengths[index])],
                last_write_wins,
            )
            for index, hash_table in enumerate(hash_tables)
        ]
    total_counts, occurrence_counts = Counter(key for file_keys in keys_by_file for key in file_keys), Counter()
    for file_keys, deduplication_result in zip(keys_by_file, deduplication_results, strict=True):
        for index, key in enumerate(file_keys):
            occurrence_counts[key] += 1
            assert (index in deduplication_result.retained_indexes) == (
                key % 2 == 0 or occurrence_counts[key] == (total_counts[key] if last_write_wins else 1)
            )
    row_ids = [
        deduplication_result.row_ids[offset : offset + 8]
        for deduplication_result in deduplication_results
        for offset in range(0, len(deduplication_result.row_ids), 8)
    ]
    assert len(set(row_ids)) == len(row_ids) == total_counts.total() - duplicate_count


def test_csv_spectrum_files_parse_to_expected_rows(corpus_directory, parse_content):
    paths = sorted((corpus_directory / "csv-spectrum/csvs").iterdir())
    assert paths
    for path in paths:
        expected = (corpus_directory / "csv-spectrum/json" / f"{path.stem}.json").read_text()
        content = path.read_bytes()
        if path.stem.endswith("_crlf") and b"\r" not in content:  # git has normalized the line endings of this copy
            content = content.replace(b"\n", b"\r\n")
        assert parse_content(content) == json.loads(expected), path.name


def test_mongoimport_files_load_or_raise_descriptive_error(corpus_directory):
    paths = sorted((corpus_directory / "mongoimport").iterdir())
    assert paths
    for path in paths:
        content = path.read_text("utf-8-sig")
        if ".string()" in content:
            with pytest.raises(XferError, match="declares types in mongoimport syntax"):
                read_rows(path)
        elif path.suffix == ".json":
            array_json = content if content.startswith("[") else f"[{','.join(content.splitlines())}]"
            assert read_rows(path) == json.loads(array_json)
        else:
            rows = read_rows(path, tuple(map(Column, "abc")), header=False)
            lines = content.replace("\t", ",").splitlines()
            assert [",".join(row.values()) for row in rows] == lines
