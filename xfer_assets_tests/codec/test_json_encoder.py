import json
import re
import struct
from contextlib import suppress
from datetime import datetime
from itertools import product

import bson
import numpy
import orjson
import pytest
from bson import Binary, Code, DatetimeMS, DBRef, Decimal128, Int64, MinKey, ObjectId, Regex, json_util
from hypothesis import assume, given
from hypothesis import strategies as st

from xfer_assets.codec.bson import build_key_extractor, normalize_key, split_documents
from xfer_assets.codec.json_encoder import encode_json_lines, format_iso_datetime
from xfer_assets.errors import XferError
from xfer_assets.formats.bson import split_batch, to_batch

OBJECT_ID = ObjectId("0123456789abcdef01234567")
field_names = st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=4)
common_values = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-(2**63), 2**63 - 1),
    st.integers(-9, 9).map(Int64),
    st.floats(),
    st.text(st.characters(codec="utf-8"), max_size=8),
    st.binary(max_size=5),
    st.binary(min_size=12, max_size=12).map(ObjectId),
    st.integers(-(2**44), 2**44).map(DatetimeMS),
    st.integers(0, 2**32).map(lambda decisecond_count: DatetimeMS(decisecond_count * 100)),
    st.decimals(-1000, 1000, places=3).map(Decimal128),
)
rare_values = st.one_of(
    st.integers(-(2**63), 2**63 - 1).map(DatetimeMS),
    st.sampled_from([MinKey(), Code("f"), Code("g", {"a": 1}), Regex("a", "im"), DBRef("c", 1)]),
    st.sampled_from([2, 3, 4, 128]).map(lambda subtype: Binary(bytes(16), subtype)),
)


def build_raw_document_strategy(values):
    nested_values = st.recursive(
        values, lambda children: st.lists(children) | st.dictionaries(field_names, children), max_leaves=6
    )
    return st.dictionaries(field_names, nested_values, max_size=5).map(bson.encode)


def build_raw_document(*elements):
    body = b"".join(elements) + b"\0"
    return struct.pack("<i", len(body) + 4) + body


@given(st.lists(build_raw_document_strategy(common_values | rare_values), max_size=3))
def test_relaxed_json_matches_pymongo(raw_documents):
    def normalize_object(fields):
        is_iso_date = list(fields) == ["$date"] and isinstance(fields["$date"], str)
        return datetime.fromisoformat(fields["$date"]) if is_iso_date else list(fields.items())

    options = json_util.RELAXED_JSON_OPTIONS.with_options(datetime_conversion=bson.DatetimeConversion.DATETIME_AUTO)
    ndjson_data, ambiguous_document_count = encode_json_lines(b"".join(raw_documents), "relaxed")
    assume(not ambiguous_document_count)
    expected = [
        json_util.dumps(bson.decode(raw_document, options), json_options=options) for raw_document in raw_documents
    ]
    assert [repr(json.loads(line, object_hook=normalize_object)) for line in ndjson_data.splitlines()] == [
        repr(json.loads(line, object_hook=normalize_object)) for line in expected
    ]


@pytest.mark.parametrize("character", ["", '"', "\\", "\0", "\x1f", " ", "\x7f", "é", "😀"])
def test_string_is_escaped_at_every_offset(character):
    for prefix_length, suffix_length in product([*range(18), 255, 256], [0, 1, 7, 8]):
        text = "x" * prefix_length + character + "y" * suffix_length
        document = {"first": text, text.replace("\0", ""): 1, "last": text}
        assert encode_json_lines(bson.encode(document), "relaxed")[0] == orjson.dumps(document) + b"\n"


def test_integer_boundaries_are_exact():
    magnitudes = [10**exponent + delta for exponent in range(19) for delta in (-1, 0, 1)]
    document = {"a": [*magnitudes, *(-number for number in magnitudes), -(2**63), 2**63 - 1, -113]}
    assert encode_json_lines(bson.encode(document), "relaxed")[0] == orjson.dumps(document) + b"\n"


@given(st.integers(-(2**63), 2**63 - 1) | st.integers(-(2**48), 2**48))
def test_iso_datetime_matches_numpy(milliseconds):
    assume(milliseconds != -(2**63))  # NumPy's NaT
    year, remainder = re.fullmatch(r"(-?\d+)(-.*)", str(numpy.datetime64(milliseconds, "ms"))).groups()
    year_format = "04d" if 0 <= int(year) <= 9999 else "+07d"
    assert format_iso_datetime(milliseconds).decode() == f"{int(year):{year_format}}{remainder}Z"


@given(build_raw_document_strategy(common_values))
def test_canonical_json_round_trips_to_identical_bson(document):
    options = json_util.JSONOptions(datetime_conversion=bson.DatetimeConversion.DATETIME_MS)
    line, ambiguous_document_count = encode_json_lines(document, "canonical")
    assume(not ambiguous_document_count)
    round_tripped_document = bson.encode(json_util.loads(line, json_options=options))
    assert round_tripped_document == document or b'"NaN"' in line  # JSON does not preserve the sign or payload of a NaN


@pytest.mark.parametrize(
    ("document", "expected_line"),
    [
        (build_raw_document(b"\x10a\0\1\0\0\0", b"\x10a\0\2\0\0\0"), '{"a":1,"a":2}'),
        (build_raw_document(b"\x0ea\0\2\0\0\0x\0"), '{"a":{"$symbol":"x"}}'),
        (build_raw_document(b"\x06a\0"), '{"a":{"$undefined":true}}'),
        (build_raw_document(b"\x01a\0\1\2\3\4\5\6\xf7\xff"), '{"a":{"$numberDouble":"NaN"}}'),
        (build_raw_document(b"\x0ba\0x\0qi\0"), '{"a":{"$regularExpression":{"pattern":"x","options":"iq"}}}'),
        (bson.encode({"a": {"$id": 1, "$ref": "c"}}), '{"a":{"$id":1,"$ref":"c"}}'),
    ],
)
def test_elements_that_pymongo_decodes_lossily_are_preserved(document, expected_line):
    assert encode_json_lines(document, "relaxed")[0].decode() == expected_line + "\n"


def test_plain_mode_encodes_ids_dates_and_decimals_as_strings():
    document = {
        "_id": OBJECT_ID,
        "at": [datetime(2024, 3, 1), DatetimeMS(-1), DatetimeMS(253402300800000)],
        "price": Decimal128("1.10"),
        "uuid": Binary(bytes(16), 4),
        "infinite": float("inf"),
    }
    assert json.loads(encode_json_lines(bson.encode(document), "plain")[0]) == {
        "_id": str(OBJECT_ID),
        "at": ["2024-03-01T00:00:00.000Z", "1969-12-31T23:59:59.999Z", "+010000-01-01T00:00:00.000Z"],
        "price": "1.10",
        "uuid": "00000000-0000-0000-0000-000000000000",
        "infinite": "Infinity",
    }


def test_invalid_utf8_error_names_document_and_field():
    document = build_raw_document(b"\x10_id\0\7\0\0\0", b"\x03a\0", build_raw_document(b"\x02b\0\2\0\0\0\xff\0"))
    with pytest.raises(XferError, match=r"'a\.b' of the document with _id 7 is not valid UTF-8"):
        encode_json_lines(document, "relaxed")


def test_documents_with_a_wrapper_key_are_counted():
    documents = [{"v": {"$date": "invalid"}}, {"v": "$date"}, {"$oid": 1, "w": {"$oid": 2}}, {"$other": 1}]
    assert encode_json_lines(b"".join(map(bson.encode, documents)), "relaxed")[1] == 2


@given(st.lists(build_raw_document_strategy(st.integers(0, 9)), max_size=12), st.integers(1, 99), st.integers(1, 5))
def test_split_batch_preserves_documents_and_respects_limits(raw_documents, max_bytes, max_rows):
    batches = list(split_batch(to_batch(b"".join(raw_documents)), max_bytes, max_rows))
    assert [document for batch in batches for document in split_documents(batch.data)] == raw_documents
    for batch in batches:
        assert batch.row_count == len(split_documents(batch.data)) <= max_rows
        assert batch.row_count == 1 or len(batch.data) <= max_bytes


def test_encoder_conforms_to_bson_corpus(corpus_directory):
    def parse_normalized_json(text):
        def normalize_object(fields):
            is_double = list(fields) == ["$numberDouble"]
            return repr(float(fields["$numberDouble"])) if is_double else list(fields.items())

        return json.loads(text, object_hook=normalize_object)

    checked_case_count = 0
    for path in (corpus_directory / "bson").glob("*.json"):
        for case in json.loads(path.read_text()).get("valid", ()):
            for json_mode in ("canonical", "relaxed"):
                if expected := case.get(f"{json_mode}_extjson"):
                    line = encode_json_lines(bytes.fromhex(case["canonical_bson"]), json_mode)[0]
                    assert parse_normalized_json(line) == parse_normalized_json(expected), case["description"]
                    checked_case_count += 1
    assert checked_case_count > 700


def test_invalid_bson_in_corpus_raises_xfer_error(corpus_directory):
    paths = (corpus_directory / "bson").glob("*.json")
    cases = [case for path in paths for case in json.loads(path.read_text()).get("decodeErrors", ())]
    assert len(cases) > 60
    for case in cases:
        with pytest.raises(XferError, match=r"corrupt|UTF-8"):
            encode_json_lines(bytes.fromhex(case["bson"]), "relaxed")


def test_every_single_byte_corruption_raises_or_encodes_valid_json():
    values = ["text", 1, 1.5, True, OBJECT_ID, Binary(b"ab", 2), Code("g", {"a": 1}), Regex("a", "i"), {"a": [None]}]
    document, error_count = bson.encode({"_id": {"a": 1}, "values": values}), 0
    for index, byte in product(range(len(document)), [0, 1, 3, 5, 12, 15, 0x7F, 0x80, 0xFF]):
        corrupt_document = document[:index] + bytes([byte]) + document[index + 1 :]
        with suppress(XferError):
            build_key_extractor(("_id", "values.a"))([corrupt_document])
        try:
            orjson.loads(encode_json_lines(corrupt_document, "relaxed")[0])
        except XferError:
            error_count += 1
    assert error_count > len(document)


def test_excessive_nesting_raises_instead_of_overflowing_the_stack():
    depth = 200_000
    prefixes = (struct.pack("<i", 5 + 8 * level) + b"\3a\0" for level in range(depth, 0, -1))
    document = b"".join(prefixes) + b"\5\0\0\0" + bytes(depth + 1)
    with pytest.raises(XferError, match="nesting levels"):
        encode_json_lines(document, "relaxed")
    with pytest.raises(XferError, match="nesting levels"):
        normalize_key(3, document)
