import re
import struct
from datetime import UTC, datetime

import bson
import pytest
from bson import Decimal128, Int64, ObjectId
from hypothesis import given, settings
from hypothesis import strategies as st

from xfer_assets.codec.bson import build_key_extractor
from xfer_assets.codec.counters import collect_counters
from xfer_assets.codec.date_fields import DateFieldParser
from xfer_assets.codec.java_dates import SubMillisecondError, build_date_parser
from xfer_assets.codec.row_converter import RowConverter
from xfer_assets.codec.schema import Column, RowError, Schema
from xfer_assets.engine.documents import CODEC_OPTIONS

OBJECT_ID_HEX = "0123456789abcdef01234567"
NOON_UTC = datetime(2026, 3, 1, 12, tzinfo=UTC)


def convert_value(source_value, column_type, schema_settings=None, **column_settings):
    """Convert `source_value` (a text field or a document) and return the column's value or a `RowError`."""
    converter = RowConverter(Schema((Column("v", column_type, **column_settings),), **(schema_settings or {})))
    if isinstance(source_value, dict):
        [row] = converter.convert_documents([bson.encode(source_value)])
    else:
        [row] = converter.convert_text_columns([[source_value]], 1)
    return row if isinstance(row, RowError) else bson.decode(row, CODEC_OPTIONS)["v"]


@pytest.mark.parametrize(
    ("source_value", "column_type", "column_settings", "expected"),
    [
        *[(field_text, "string", {}, field_text) for field_text in ("01234", "Nan", "NA", "1" * 20, "", " a ")],
        *[(" ", type_name, {}, None) for type_name in ("int", "double", "date", "bool", "objectid", "json")],
        ("", "array", {"splitter": ","}, []),
        (" +007 ", "int", {}, 7),
        ("12.0", "long", {}, Int64(12)),
        ("1,234,567", "int", {}, 1234567),
        ("1e3", "double", {}, 1000.0),
        ("-Infinity", "double", {}, float("-inf")),
        ("1.10", "decimal", {}, Decimal128("1.10")),
        ("YES", "bool", {}, True),
        (f'ObjectId("{OBJECT_ID_HEX}")', "objectid", {}, ObjectId(OBJECT_ID_HEX)),
        ("AAE=", "bytes", {}, b"\0\1"),
        ('[{"a": {"$numberLong": "1"}}]', "json", {}, [{"a": Int64(1)}]),
        ("a|b.c||", "array", {"splitter": "|"}, ["a", "b.c", "", ""]),
        ("1.2", "array", {"splitter": ".", "item_type": "int"}, [1, 2]),
        ("2026-03-01 12:00:00", "date", {}, NOON_UTC),
        ("2026-03-01T13:00:00+01:00", "date", {}, NOON_UTC),
        ("1772366400", "date", {"formats": ("yyyy-MM-dd", "epoch_seconds")}, NOON_UTC),
        ("2026-03-01 07:00 EST", "date", {"formats": ("yyyy-MM-dd HH:mm z",)}, NOON_UTC),
        ({"v": 12}, "string", {}, "12"),
        ({"V": 12.0}, "int", {}, 12),
        ({"v": True}, "bool", {}, True),
        ({"v": ObjectId(OBJECT_ID_HEX)}, "string", {}, OBJECT_ID_HEX),
        ({"v": {"a": [1]}}, "string", {}, '{"a":[1]}'),
        ({"v": Int64(1772366400000)}, "date", {"formats": ("epoch_millis",)}, NOON_UTC),
        ({"v": ["1", 2]}, "array", {"item_type": "long"}, [Int64(1), Int64(2)]),
        ({"a": {"b": "1.5"}}, "double", {"field": "a.b"}, 1.5),
    ],
)
def test_value_is_converted_to_column_type(source_value, column_type, column_settings, expected):
    assert bson.encode({"v": convert_value(source_value, column_type, **column_settings)}) == bson.encode(
        {"v": expected}
    )


@pytest.mark.parametrize(
    ("source_value", "column_type", "column_settings", "expected_reason"),
    [
        ("2147483648", "int", {}, "use the type long"),
        ("1_000", "int", {}, "not a number"),
        ("1.5", "long", {}, "not an integer"),
        ("1.000", "int", {}, "decimal_separator"),
        ("1,234", "double", {}, "decimal_separator"),
        ("1e999", "double", {}, "range"),
        ("1e-999", "double", {}, "range"),
        ("1." + "1" * 34, "decimal", {}, "rounded"),
        ("true invalid", "array", {"splitter": " ", "item_type": "bool"}, "item 2"),
        ("a", "array", {}, "splitter"),
        ("2026-13-01", "date", {}, "month"),
        ('1, "x": 2', "json", {}, "more than one"),
        ("é", "bytes", {}, "base64"),
        ({"v": 2**53 + 1}, "double", {}, "rounded"),
        ({"v": 1.5}, "int", {}, "not an integer"),
        ({"w": 1}, "int", {}, "none of the fields"),
    ],
)
def test_invalid_or_lossy_value_returns_row_error(source_value, column_type, column_settings, expected_reason):
    assert expected_reason in convert_value(source_value, column_type, **column_settings).reason


def test_schema_timezone_decimal_separator_and_null_marker_are_applied():
    assert convert_value("2026-03-01 21:00:00", "date", {"timezone": "Asia/Tokyo"}) == NOON_UTC
    assert convert_value("1.234,5", "double", {"decimal_separator": ","}) == 1234.5
    assert convert_value("\\N", "string", {"null_markers": ("\\N",)}) is None


NUMERALS = (
    st.text("0123456789", min_size=1, max_size=20)
    | st.text("-+.0159e_", min_size=1, max_size=7)
    | st.sampled_from(["1.2.", "1..", "1.", "-", "."])
)


@settings(max_examples=300)
@given(NUMERALS | st.floats().map(repr) | st.floats(-1e6, 1e6).map("{:.9f}".format), st.sampled_from(".,"))
def test_double_matches_the_standard_library(number_text, separator):
    actual = convert_value(number_text.replace(".", separator), "double", {"decimal_separator": separator})
    try:
        expected = float(number_text.replace("_", "invalid"))
    except ValueError:
        assert isinstance(actual, RowError)
        return
    if isinstance(actual, RowError):
        assert "outside the range" in actual.reason and abs(expected) in (0, float("inf"))
    else:
        assert struct.pack("d", actual) == struct.pack("d", expected)


@pytest.mark.parametrize(("column_type", "bit_count"), [("int", 32), ("long", 64)])
@given(
    number_text=NUMERALS
    | st.sampled_from(
        [sign * 2**bit_count - delta for sign in (1, -1) for bit_count in (31, 63) for delta in (0, 1)]
    ).map(str)
)
def test_integer_matches_the_standard_library(column_type, bit_count, number_text):
    actual = convert_value(number_text, column_type, {"decimal_separator": "."})
    match = re.fullmatch(r"([+-]?\d+)(?:\.0+)?", number_text)
    if match and -(2 ** (bit_count - 1)) <= int(match[1]) < 2 ** (bit_count - 1):
        assert actual == int(match[1])
    else:
        assert isinstance(actual, RowError)


@pytest.mark.parametrize(
    ("pattern", "strftime_formats"),
    [
        (
            None,
            [
                "%F %T",
                "%F",
                "%FT%TZ",
                "%F %T.%f",
                "%F %T.5+01:00",
                "%F %T.",
                "%F %R",
                "%F %R-01:00",
                "%F %R:",
                "%F 24:%M:%S",
                "%T",
            ],
        ),
        ("dd.MM.yyyy HH:mm:ss.SSS", ["%d.%m.%Y %T.120", "%d.%m.%Y %T.12"]),
        ("yyyy-MM-dd HH:ss:mm", ["%F %T"]),
        ("yyyy-MM-dd hh:mm:ss a", ["%F %I:%M:%S %p"]),
        ("yyyy-MM-dd kk:mm:ss", ["%F %T"]),
        ("MM/dd HH:mm:ss.yyyy z", ["%m/%d %T.%Y CEST"]),
    ],
)
@given(hypothesis_data=st.data())
def test_date_cache_does_not_change_the_result(pattern, strftime_formats, hypothesis_data):
    timestamps = st.datetimes(datetime(2026, 3, 28), datetime(2026, 3, 30)) | st.datetimes()
    parser = DateFieldParser((pattern,) if pattern else (), "Europe/Berlin")
    for timestamp in hypothesis_data.draw(st.lists(timestamps, min_size=1, max_size=3)) * 2:
        date_text = timestamp.strftime(hypothesis_data.draw(st.sampled_from(strftime_formats)))
        try:
            expected = build_date_parser(pattern, "Europe/Berlin")(date_text), 0
        except SubMillisecondError as error:
            expected = error.epoch_ms, 1
        except ValueError as error:
            with pytest.raises(ValueError, match=re.escape(str(error))):
                parser.parse_milliseconds(date_text)
            continue
        with collect_counters() as counters:
            assert (parser.parse_milliseconds(date_text), counters.total()) == expected


@given(st.from_regex(r"[+-]?[0-9]{1,17}(\.[0-9]{0,17})?", fullmatch=True))
def test_decimal_matches_pymongo(number_text):
    assert convert_value(number_text, "decimal").bid == Decimal128(number_text).bid


def test_row_error_names_the_first_invalid_column_and_other_rows_are_converted():
    converter = RowConverter(Schema((Column("a.x", "int"), Column("b", "double", value="1.5"), Column("_id", "long"))))
    error, row = converter.convert_text_columns([("x", "1"), ("y", "2")], 2)
    assert error == RowError("a.x", "Cannot read 'x' as int: the value is not a number")
    assert row == bson.encode({"_id": Int64(2), "a": {"x": 1}, "b": 1.5})


NUMBERS = st.integers(-3, 3) | st.sampled_from([0.5, -0.0, 2**53 + 1, 2.0**53, 2.0**63])


@given(st.lists(NUMBERS, min_size=2, max_size=2), st.sampled_from([int, Int64, float, Decimal128]))
def test_keys_are_equal_only_for_numerically_equal_values(numbers, number_type):
    first_number, second_number = numbers
    if isinstance(second_number, int) and abs(second_number) < 4:
        numbers = [first_number, number_type(str(second_number))]
    for build_document in (lambda key: {"_id": key}, lambda key: {"x": 1, "_id": {"n": [key]}}):
        first_key, second_key = build_key_extractor(("_id",))(
            [bson.encode(build_document(number)) for number in numbers]
        )
        assert (first_key == second_key) == (first_number == second_number)


@given(
    st.binary(min_size=12, max_size=12).map(ObjectId)
    | st.integers(-9, 2**62).map(Int64)
    | st.integers(-(2**31), 2**31 - 1)
)
def test_id_key_is_independent_of_field_position(id_value):
    id_first_document, id_last_document = (
        bson.encode({"_id": id_value}),
        bson.encode({"a": {"x": 1, "_id": id_value}})[7:-1],
    )
    first_key, second_key = build_key_extractor(("_id",))([id_first_document, id_last_document])
    assert first_key == second_key
