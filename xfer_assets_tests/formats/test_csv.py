import math
import re
from datetime import datetime
from decimal import Decimal
from uuid import UUID

import bson
import pytest
from bson import Binary, DatetimeMS, Decimal128, Int64, ObjectId
from hypothesis import given
from hypothesis import strategies as st

from xfer_assets.codec.csv_encoder import ColumnInferrer
from xfer_assets.engine.shards import Batch
from xfer_assets.errors import XferError
from xfer_assets.formats import csv

TEXT_STRATEGY = st.text(" a0=-+@,;\"'\r\n\t\0é\uff1d\u2028", max_size=4)


def encode_rows(rows, **settings):
    encoded_rows, inferrer = b"".join(map(bson.encode, rows)), ColumnInferrer()
    inferrer.add_documents(encoded_rows)
    file_format = csv.CsvFormat(**settings).resolve_from_metadata({"columns": inferrer.get_columns()})
    return file_format, file_format.encode(Batch(encoded_rows, len(rows))).data


def encode_lines(*rows, **settings):
    file_format, encoded_rows = encode_rows(rows, **settings)
    return (file_format.encode_header() + encoded_rows).decode("utf-8-sig").split("\r\n")[:-1]


@pytest.mark.parametrize("character", [*'",;\t\r\n\\é'])
def test_special_character_is_quoted_at_every_offset(character):
    texts = ["x" * length + character + "y" * (length % 3) for length in range(1, 20)]
    _, encoded_rows = encode_rows([{"a": text, "b": "padding"} for text in texts])
    fields = [text if character in "\\é" else '"' + text.replace('"', '""') + '"' for text in texts]
    assert encoded_rows.decode() == "".join(f"{field},padding\r\n" for field in fields)


@given(st.datetimes().map(lambda timestamp: timestamp.replace(microsecond=timestamp.microsecond // 1000 * 1000)))
def test_date_matches_the_standard_library(timestamp):
    expected = timestamp.isoformat(timespec="milliseconds" if timestamp.microsecond else "seconds") + "Z"
    assert encode_lines({"v": timestamp}) == ["v", expected]


@pytest.mark.parametrize(
    ("valid_text", "columns", "field"),
    [(b"text", [], "a.name"), (b"text", ["a"], "a"), (b"item", ["b.0"], "b.0"), (b"name", [], r"a.\xffame")],
)
def test_invalid_utf8_error_names_document_and_field(valid_text, columns, field):
    row = bson.encode({"_id": 7, "a": {"name": "text"}, "b": ["item"]})
    batch, inferrer = Batch(row.replace(valid_text, b"\xff" + valid_text[1:]), 1), ColumnInferrer()
    with pytest.raises(XferError, match=re.escape(f"Field {field!r} of the document with _id 7 is not valid UTF-8")):
        inferrer.add_documents(batch.data)
        csv.CsvFormat(columns).resolve_from_metadata({"columns": inferrer.get_columns()}).encode(batch)


@given(st.lists(st.dictionaries(st.sampled_from("abc"), TEXT_STRATEGY), min_size=1), st.sampled_from(",;\t"))
def test_text_round_trips_with_formula_prefixes_escaped(rows, delimiter):
    file_format, encoded_rows = encode_rows(rows, delimiter=delimiter)
    actual = bson.decode_all(file_format.decode(encoded_rows).data)
    assert len(actual) == file_format.count_rows(encoded_rows) == len(rows)
    for row, decoded_row in zip(rows, actual, strict=True):
        for field_name, text in row.items():
            has_formula_prefix = text.lstrip(" ").startswith((*"=+-@\t\r\n\uff1d",))
            assert (decoded_row[field_name] or "") == "'" * has_formula_prefix + text


@given(st.floats(allow_nan=False, allow_infinity=False))
def test_double_is_formatted_losslessly_without_exponent(number):
    _, text = encode_lines({"v": number})
    assert float(text) == number
    assert set(text) <= set("-.0123456789")


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (Decimal128(Decimal("-1.50E+3")), "-1500"),
        (-math.inf, "'-Infinity"),
        (datetime(2024, 3, 1, 0, 0, 0, 250_000), "2024-03-01T00:00:00.250Z"),
        (DatetimeMS(253_402_300_800_000), "'+010000-01-01T00:00:00.000Z"),
        (Binary.from_uuid(UUID(int=1)), "00000000-0000-0000-0000-000000000001"),
        (b"\xf8\x00", "'+AA="),
        ([ObjectId(bytes(12)), math.nan], '"[""000000000000000000000000"",""NaN""]"'),
        ({}, "{}"),
        (Decimal128("-Infinity"), "'-Infinity"),
        (math.nan, "NaN"),
        (Int64(-5), "-5"),
        (False, "false"),
        (bson.DBRef("c", 1), '"{""$ref"":""c"",""$id"":1}"'),
        (None, '""'),
    ],
)
def test_bson_value_is_formatted_as_text(value, expected):
    assert encode_lines({"v": value}) == ["v", expected]


def test_field_with_mixed_scalar_and_document_values_is_preserved():
    rows = {"a": None, "b": 1}, {"a": {"x": 2}, "b": {"y": 3}}, {"a.x": 4}
    assert encode_lines(*rows) == ["a.x,b,b.y", ",1,", "2,,3", "4,,"]
    with pytest.raises(XferError, match=r"both be the column 'a\.x'"):
        encode_lines({"a": {"x": 1}, "a.x": 2})


def test_selected_columns_resolve_nested_and_array_paths():
    row = {"a": {"b": 1.5}, "items": [{"n": 1}, {"n": 2}], "x.y": 3}
    columns = ["a", "a.b", "items.1.n", "items.n", "items.9", "x.y"]
    actual = encode_lines(row, columns=columns, delimiter=";", decimal_mark=",")
    assert actual[1] == '"{""b"":1.5}";1,5;2;"[1,2]";;3'


def test_exceeding_max_columns_requires_explicit_columns():
    row = {f"f{index}": index for index in range(csv.MAX_COLUMNS + 1)}
    with pytest.raises(XferError, match="Select a subset with `columns`"):
        encode_lines(row)
    assert encode_lines(row, columns=["f7"]) == ["f7", "7"]
