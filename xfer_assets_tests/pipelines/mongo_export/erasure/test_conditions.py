"""Tests of which documents a `--where` option matches."""

import pickle
from datetime import UTC, datetime
from uuid import UUID

import bson
import pytest
from bson import Binary, DatetimeMS, Decimal128, Int64, ObjectId

from xfer_assets.codec.masking import mask_batch
from xfer_assets.pipelines.mongo_export.erasure.conditions import Conditions
from xfer_assets.pipelines.mongo_export.erasure.matching import ValueSelector, convert_to_plain_json

UUID_TEXT, OBJECT_ID_TEXT = "123e4567-e89b-12d3-a456-426614174000", "65e1a2b3c4d5e6f708192a3b"
NOON = datetime(2024, 3, 1, 12, tzinfo=UTC)


def create_selector(value_text, path="a", is_hashed=False):
    return ValueSelector({path: Conditions({path: [value_text]}).compute_value_hashes(path, is_hashed)})


@pytest.mark.parametrize(
    ("value_text", "matching_values", "other_values"),
    [
        ("é=x", ["é=x", ["y", ["é=x"]]], ["É=x", "é=x ", None, {"é=x": 1}]),
        ("42", ["42", 42, Int64(42), 42.0, Decimal128("42")], ["042", 420, 42.5]),
        ("007", ["007"], [7]),
        ("1", [1], [True]),
        ("true", [True, "true"], [1, False]),
        ("19.99", [19.99, Decimal128("19.99")], [19, 19.9]),
        ("9007199254740993", [9007199254740993], [9007199254740992, 9007199254740992.0]),
        ("9" * 40, ["9" * 40], [1e40]),
        (OBJECT_ID_TEXT.upper(), [ObjectId(OBJECT_ID_TEXT)], [ObjectId("0" * 24)]),
        (UUID_TEXT, [UUID_TEXT, Binary(UUID(UUID_TEXT).bytes, 4), Binary(UUID(UUID_TEXT).bytes, 3)], [b"x"]),
        ("2024-03-01T13:00:00+01:00", [NOON], [NOON.replace(hour=13)]),
        ("2024-03-01", [NOON.replace(hour=0), "2024-03-01"], [NOON]),
        ("0001-01-01T00:00:00+01:00", ["0001-01-01T00:00:00+01:00", DatetimeMS(-62135600400000)], [NOON]),
        ("2024-13-45", ["2024-13-45"], [NOON]),
    ],
)
def test_value_text_matches_each_type_in_bson_hashed_and_plain_json_form(
    value_text, matching_values, other_values, monkeypatch
):
    monkeypatch.setenv("XFER_MASK_KEY", "key")
    documents = [bson.encode({"a": value}) for value in matching_values + other_values]
    expected = [True] * len(matching_values) + [False] * len(other_values)
    assert create_selector(value_text)(documents) == expected
    assert (
        create_selector(value_text, is_hashed=True)([mask_batch(document, {"a": "hash"}) for document in documents])
        == expected
    )
    assert all(create_selector(value_text)(list(map(convert_to_plain_json, documents[: len(matching_values)]))))


def test_path_matches_within_arrays_and_field_names_with_dots():
    documents = [{"a": [{"b": 0}, [{"b": ["secret"]}]]}, {"a.b": "secret"}, {"a": "secret"}, {"a": {"c": "secret"}}]
    selector = create_selector("secret", "a.b")
    assert selector(list(map(bson.encode, documents))) == [True, True, False, False]
    assert b"secret" not in pickle.dumps(selector)
