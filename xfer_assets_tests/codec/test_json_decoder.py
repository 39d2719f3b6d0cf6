import json
import tracemalloc
from datetime import UTC, datetime, timedelta, timezone
from itertools import product

import bson
import pytest
from bson import Binary, Code, Decimal128, Int64, MaxKey, MinKey, ObjectId, Regex, Timestamp, json_util
from bson.datetime_ms import DatetimeMS
from hypothesis import given, settings
from hypothesis import strategies as st

from xfer_assets.codec import IS_COMPILED
from xfer_assets.codec.counters import TRUNCATED_TIMESTAMPS_COUNTER, collect_counters
from xfer_assets.codec.json_decoder import ExtendedJsonDecoder, decode_json_documents
from xfer_assets.codec.json_encoder import ExtendedJsonEncoder
from xfer_assets.engine.shards import Batch
from xfer_assets.errors import XferError
from xfer_assets.formats import ndjson

OBJECT_ID_HEX = "56e1fc72e0c917e9c4714161"


def encode_bson(document):
    """Encode `document`. Unlike `bson.encode`, do not move `_id` to the first position."""
    return bson.encode({"": document})[6:-1]


def decode_line(json_text):
    return decode_json_documents([json_text.encode() if isinstance(json_text, str) else json_text])[0]


def build_nested_json(depth):
    return '{"a":' * depth + "1" + "}" * depth


field_names = st.text(st.characters(codec="utf-8", exclude_characters="\0$"), max_size=4)
common_values = st.one_of(
    st.none(),
    st.booleans(),
    st.text(max_size=8),
    st.integers(-(2**63), 2**63 - 1),
    st.floats(allow_nan=False),
    st.binary(min_size=12, max_size=12).map(ObjectId),
    st.integers(-(2**63), 2**63 - 1).map(DatetimeMS),
    st.uuids().map(Binary.from_uuid),
    st.integers(0, 2**42).map(DatetimeMS),
    st.decimals(-(10**9), 10**9, places=3).map(Decimal128),
)
rare_values = st.one_of(
    st.builds(Binary, st.binary(max_size=8), st.sampled_from([0, 2, 5, 128])),
    st.builds(Timestamp, st.integers(0, 2**32 - 1), st.integers(0, 2**32 - 1)),
    st.builds(Regex, field_names, st.sampled_from(["", "im"])),
    st.builds(Code, field_names, st.none() | st.just({"a": 1})),
    st.sampled_from([MinKey(), MaxKey(), float("nan")]),
)


def build_documents_strategy(values):
    nested_values = st.recursive(
        values,
        lambda children: st.lists(children, max_size=3) | st.dictionaries(field_names, children, max_size=3),
        max_leaves=8,
    )
    return st.lists(st.dictionaries(field_names | st.just("_id"), nested_values, max_size=4), max_size=3)


@given(
    build_documents_strategy(common_values) | build_documents_strategy(common_values | rare_values),
    st.sampled_from(["relaxed", "canonical"]),
)
def test_encoder_output_round_trips_to_identical_bson(documents, json_mode):
    raw_documents = [encode_bson(document) for document in documents]
    lines = [ExtendedJsonEncoder(json_mode).encode_document(raw_document) for raw_document in raw_documents]
    assert decode_json_documents(lines) == raw_documents
    assert ndjson.NdjsonFormat(json_mode).decode(b"\n".join(lines)).data == b"".join(raw_documents)


edge_case_keys = st.sampled_from(
    ["a", "b", "_id", "$oid", "$date", "$numberLong", r"\u0024oid", r"$\u006fid", r"\u0002", ":"]
)
edge_case_values = st.sampled_from(
    [
        *["1", "-0", "1.0", "1e400", "1e-400", "0e-400", "9223372036854775808", "18446744073709551616", "NaN"],
        *[r"-9223372036854775809", r'"\u003a"', r'"\ud800"', r'"\u0001dt"', r'"\u0001object"', r'"5"', r"null"],
        str(int.from_bytes(b"\4\0\0\0\1dt\0", "little")),
        f'{{"$oid":"{OBJECT_ID_HEX}"}}',
        '{"$date": "2024-03-01T10:00:00.5Z" }',
        '{"$date":{"$numberLong":"-5"}}',
        '{"$numberInt":"2147483648"}',
        '{"$numberInt":"1999999999"}',
        '-{"$numberInt":"7"}',
        '{"$numberLong":"7"}',
        '{"$numberDouble":"-0.0"}',
    ]
)


def build_objects_strategy(values):
    fields = st.lists(st.tuples(edge_case_keys, st.sampled_from([":", " : "]), values), max_size=3)
    return fields.map(lambda members: "{" + ",".join('"{}"{}{}'.format(*member) for member in members) + "}")


@settings(max_examples=400)
@given(
    st.lists(build_objects_strategy(st.recursive(edge_case_values, build_objects_strategy, max_leaves=3)), max_size=2)
)
def test_escaping_the_keys_does_not_change_the_result(json_texts):
    """An escape in a key makes the decoder fall back from `write_common_wrapper` to `convert_wrapper`."""
    escaped_lines = [json_text.replace('"$', r'"\u0024').encode() for json_text in json_texts]
    for actual, expected in zip(decode_json_documents(escaped_lines), map(decode_line, json_texts), strict=True):
        assert actual == expected or type(actual) is type(expected) is str


@given(build_documents_strategy(common_values), st.sampled_from([None, 1]), st.booleans())
def test_pymongo_canonical_json_decodes_to_identical_bson(documents, indent, ensure_ascii):
    options = json_util.CANONICAL_JSON_OPTIONS
    for document in documents:
        json_text = json_util.dumps(document, json_options=options, indent=indent, ensure_ascii=ensure_ascii)
        assert decode_line(json_text) == encode_bson(document)


@given(st.from_regex(r"-?(0|[1-9][0-9]{0,17})\.[0-9]{1,18}([eE][+-]?[0-9]{1,2})?", fullmatch=True))
def test_double_is_correctly_rounded(json_text):
    assert decode_line(f'{{"a":{json_text}}}') == encode_bson({"a": float(json_text)})


@given(st.datetimes(), st.integers(-1439, 1439))
def test_date_matches_the_standard_library(local_time, offset_minutes):
    aware_time = local_time.replace(tzinfo=timezone(timedelta(minutes=offset_minutes)))
    milliseconds = (aware_time - datetime(1970, 1, 1, tzinfo=UTC)) // timedelta(milliseconds=1)
    assert decode_line(f'{{"a":{{"$date":"{aware_time.isoformat()}"}}}}') == encode_bson(
        {"a": DatetimeMS(milliseconds)}
    )


def test_single_byte_edits_decode_as_in_the_standard_library():
    line = rb'{"a":[1,-0.5e+3,true,false,null,{}],"b\n":"x\u00e9\\","c":{"d":[]}}'
    decoder = ExtendedJsonDecoder(has_wrappers=False)
    for index, replacement in product(range(len(line)), [b"", *(bytes([byte]) for byte in b'\0\t ",.01:[\\]e{}\xff')]):
        for edited_line in (line[:index] + replacement + line[index + 1 :], line[:index] + replacement):
            [actual] = decode_json_documents([edited_line], decoder)
            try:
                expected = json.loads(edited_line.decode())
            except ValueError:
                expected = None
            assert actual == encode_bson(expected) if isinstance(expected, dict) else isinstance(actual, str), (
                edited_line
            )


@pytest.mark.parametrize(("zone_name", "utc_hour"), [("UTC", 10), ("Europe/Berlin", 9)])
def test_date_with_microseconds_is_truncated_and_counted(zone_name, utc_hour):
    decoder = ExtendedJsonDecoder(timezone=zone_name)
    lines = [
        b'{"a":{"$date":"2026-12-01 10:00:00.123456"}}',
        b'{"a":{"$date":"2026-12-01 10:00:00.123000"}}',
        b'{"a":{"$date":"2026-12-01 10:00:00.123999"},,}',
    ]
    with collect_counters() as counters:
        *documents, error_message = decode_json_documents(lines, decoder)
    assert documents == [encode_bson({"a": datetime(2026, 12, 1, utc_hour, 0, 0, 123_000)})] * 2
    assert "not JSON" in error_message
    assert counters == {TRUNCATED_TIMESTAMPS_COUNTER: 1}


def test_local_time_after_year_9999_is_rejected():
    lines = [b'{"a":{"$date":"9999-12-31T24:00:00"}}']
    [error_message] = decode_json_documents(lines, ExtendedJsonDecoder(timezone="Europe/Berlin"))
    assert "outside the years 1 to 9999" in error_message


@pytest.mark.skipif(not IS_COMPILED, reason="this test runs for 10 s with the interpreted codec")
def test_60_megabyte_line_is_rejected_in_bounded_memory():
    lines = [b'{"a":[%b{}]}' % (b"{}," * 20_000_000), b"{}," * 20_000_000]
    tracemalloc.start()
    try:
        size_message, syntax_message = decode_json_documents(lines)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert size_message == "the record exceeds the 16 MB document limit"
    assert "Extra data at character 3" in syntax_message
    assert peak_bytes < 200e6


def test_common_wrappers_are_decoded():
    line = (
        f'{{"n": 1.50, "_id": {{"$oid": "{OBJECT_ID_HEX}"}}, "price": "$5", "at": [{{"$date": '
        '"2024-03-01T01:00:00+01:00"}], "i": {"$numberInt": "7"}, "l": {"$numberLong": "7"}, '
        '"u": {"$binary": {"base64": "AAAAAAAAAAAAAAAAAAAAAA==", "subType": "04"}}}'
    )
    document = {"n": 1.5, "_id": ObjectId(OBJECT_ID_HEX), "price": "$5", "at": [datetime(2024, 3, 1)]}
    expected = encode_bson(document | {"i": 7, "l": Int64(7), "u": Binary(bytes(16), 4)})
    assert decode_json_documents([line.encode()] * 12) == [expected] * 12


@pytest.mark.parametrize(
    ("json_text", "expected_reason"),
    [
        ('{"a": {"b": [1, 18446744073709551616]}}', "field 'a.b.1' is an integer that exceeds 64"),
        ('{"a":9223372036854775808}', "exceeds 64 bits"),
        ('{"a":-9223372036854775809}', "exceeds 64 bits"),
        pytest.param('{"a":' + "9" * 5000 + "}", "exceeds 64 bits", id="5000_digits"),
        ('{"a":1e999}', "range of a double"),
        ('{"a":1e-999}', "range of a double"),
        ('{"a":{"$numberDouble":"1e999"}}', "range of a double"),
        ('{"a":1,"a":1}', "'a' is a duplicate key"),
        (r'{"a":1,"a":"\u003a"}', "duplicate key"),
        (r'{"a":"\ud800"}', "surrogate"),
        (r'{"a\u0000":1}', "NUL"),
        ('{"a":{"$date":"2024-03-01T00:00:00+24:00"}}', "ISO 8601"),
        ('{"a":{"$date":"2024-03-01T00:60:00Z"}}', "out of range"),
        ('{"a":{"$oid":"' + OBJECT_ID_HEX + '","b":1}}', "not a valid $oid"),
        pytest.param(
            "{" + "".join(f'"k{index}":1,' for index in range(300)) + '"k299":1}',
            "duplicate",
            id="duplicate_after_300_keys",
        ),
        ('{"a":{"$code":"","$scope":{"b":1,"b":2}}}', "'a.b' is a duplicate key"),
        ('{"a":[{"b":{"c":1},"b":2}]}', "'a.0.b' is a duplicate key"),
        ('{"a":{"$date":"2024-02-30T00:00:00Z"}}', "not a valid $date"),
        ('{"a":{"$oid":"12"}}', "not a valid $oid"),
        ('{"a":{"$numberInt":"2147483648"}}', "32-bit integer"),
        ('{"a":{"$binary":{"base64":"!","subType":"00"}}}', "not a valid $binary"),
        pytest.param(build_nested_json(181), "180 levels", id="depth_181"),
        pytest.param(build_nested_json(100_000), "180 levels", id="depth_100000"),
        pytest.param('{"a":"' + "x" * (16 << 20) + '"}', "16 MB", id="over_16_mib"),
        ("[1]", "not a JSON object"),
        (f'{{"$oid":"{OBJECT_ID_HEX}"}}', "not a JSON object"),
        ('{"a":1} {"a":2}', "not JSON"),
        ('{"a":1}\0{"a":2}', "not JSON"),
        ("", "not JSON"),
        (b'{"a":"\xe9"}', "not UTF-8"),
    ],
)
def test_lossy_or_invalid_line_is_rejected_without_affecting_adjacent_lines(json_text, expected_reason):
    line = json_text.encode() if isinstance(json_text, str) else json_text
    previous_document, error_message, next_document = decode_json_documents([b'{"a":1}', line, b'{"a":2}'])
    assert expected_reason in error_message
    assert (previous_document, next_document) == (encode_bson({"a": 1}), encode_bson({"a": 2}))


def test_document_at_max_nesting_depth_is_decoded():
    assert isinstance(decode_line(build_nested_json(180).replace("1", '{"$timestamp":{"t":1,"i":2}}')), bytes)
    assert decode_line(build_nested_json(180)) == encode_bson(json.loads(build_nested_json(180)))


@pytest.mark.parametrize(
    ("json_text", "expected"),
    [
        ('{"$date": 1000}', datetime(1970, 1, 1, 0, 0, 1)),
        ('{"$date": "1970-01-01T08:00:00.000000+0800"}', datetime(1970, 1, 1)),
        ('{"$binary": "AQ==", "$type": "80"}', Binary(b"\1", 128)),
        ('{"$regex": "^a", "$options": "mi"}', Regex("^a", "im")),
        ('{"$regex": "^a"}', {"$regex": "^a"}),
        ("-Infinity", float("-inf")),
        (f"ObjectId('{OBJECT_ID_HEX}')", ObjectId(OBJECT_ID_HEX)),
        ("[{b: 1, // comment\n}, /* comment */ ]", [{"b": 1}]),
        ("new Date(0)", datetime(1970, 1, 1)),
        ('ISODate("2024-03-01")', datetime(2024, 3, 1)),
        ("[NumberLong(5), NumberInt('6'), MinKey]", [Int64(5), 6, MinKey()]),
        ("{b: 'it\\'s \"x: ObjectId(1)\"', $gt: 1e3}", {"b": 'it\'s "x: ObjectId(1)"', "$gt": 1e3}),
        ("[Timestamp(1, 2), BinData(0, 'AQ=='), /a'b/i]", [Timestamp(1, 2), b"\1", Regex("a'b", "i")]),
    ],
)
def test_legacy_and_shell_syntax_is_decoded(json_text, expected):
    assert decode_line(f'{{"a": {json_text}}}') == encode_bson({"a": expected})


@pytest.mark.parametrize(
    "subdocument",
    [
        {"$date": "invalid"},
        {"$date": "2026-12-01 10:00:00"},
        {"$date": "2026-12-01T10:00:00.1234Z"},
        {"$date": 5},
        {"$regex": "a", "$options": ""},
        {"$oid": 1, "b": 2},
    ],
)
def test_dollar_key_that_is_not_a_wrapper_round_trips(subdocument):
    batch = Batch(encode_bson({"v": subdocument, "id": ObjectId(OBJECT_ID_HEX)}), 1)
    assert ndjson.NdjsonFormat().decode(ndjson.NdjsonFormat().encode(batch).data) == batch


def test_plain_mode_does_not_decode_wrappers():
    line = b'{"a":{"$numberLong":"1"}}\n'
    assert ndjson.NdjsonFormat("plain").decode(line).data == encode_bson({"a": {"$numberLong": "1"}})


def test_corrupt_stored_line_raises_xfer_error():
    with pytest.raises(XferError, match="corrupt"):
        ndjson.NdjsonFormat().decode(b'{"a":\n')


def test_decoder_conforms_to_bson_corpus(corpus_directory):
    checked_case_count = 0
    for path in (corpus_directory / "bson").glob("*.json"):
        suite = json.loads(path.read_text())
        for case in suite.get("valid", []):
            for json_key in ("canonical_extjson", "degenerate_extjson"):
                if json_key in case and not case.get("lossy"):
                    raw_document = bytes.fromhex(case["canonical_bson"])
                    assert decode_line(case[json_key]) == raw_document, case
                    checked_case_count += 1
            if relaxed_json := case.get("relaxed_extjson"):
                assert json.loads(
                    ExtendedJsonEncoder("relaxed").encode_document(decode_line(relaxed_json))
                ) == json.loads(ExtendedJsonEncoder("relaxed").encode_document(bytes.fromhex(case["canonical_bson"])))
        for case in suite.get("parseErrors", []):
            json_text = case["string"]
            if "decimal" in path.name:
                json_text = json.dumps({"d": {"$numberDecimal": json_text}})
            if json_text != '{"a" : {"$date" : 42}}':  # a legacy form
                assert isinstance(decode_line(json_text), str), case
    assert checked_case_count > 900
