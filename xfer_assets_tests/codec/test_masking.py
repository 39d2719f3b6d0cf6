"""Compare `mask_batch` with a reference implementation on decoded documents."""

import hmac
import json
import os
from datetime import datetime
from unittest.mock import patch

import bson
import pytest
from bson import Decimal128, Int64, ObjectId, json_util
from hypothesis import given
from hypothesis import strategies as st

from xfer_assets.codec.masking import mask_batch
from xfer_assets.errors import XferError

FIELD_NAMES = st.sampled_from(["a", "b", "ab", "a.b", "0"])
SCALARS = st.sampled_from([None, True, 1, Int64(1), 1.5, "", "é", Decimal128("1.0"), ObjectId(bytes(12)), b"x"])
VALUES = st.recursive(
    SCALARS | st.just(datetime(2024, 3, 1)),
    lambda values: st.lists(values, max_size=3) | st.dictionaries(FIELD_NAMES, values, max_size=3),
    max_leaves=12,
)
MASKS = st.sampled_from([["a"], ["a.b"], ["a.b", "a.a", "b"], ["a.b.a", "ab"]]).flatmap(
    lambda paths: st.fixed_dictionaries(dict.fromkeys(paths, st.sampled_from(["drop", "hash"])))
)


def mask_value(value, mask, mask_key, path=""):
    if isinstance(value, list):
        return [mask_value(item, mask, mask_key, path) for item in value]
    if mask.get(path) == "hash" and value is not None:
        if not isinstance(value, str):
            canonical_json = json.loads(json_util.dumps(value, json_options=json_util.CANONICAL_JSON_OPTIONS))
            value = json.dumps(canonical_json, separators=(",", ":"), ensure_ascii=False)
        return hmac.new(mask_key.encode(), value.encode(), "sha256").hexdigest()
    if not isinstance(value, dict):
        return value
    paths_by_name = {field_name: f"{path}.{field_name}".lstrip(".") for field_name in value}
    return {
        field_name: mask_value(value[field_name], mask, mask_key, paths_by_name[field_name])
        for field_name in value
        if mask.get(paths_by_name[field_name]) != "drop"
    }


@given(st.lists(st.dictionaries(FIELD_NAMES, VALUES), max_size=4), MASKS, st.sampled_from(["ключ", "k" * 64, "k" * 65]))
def test_mask_batch_matches_the_reference_implementation(documents, mask, mask_key):
    with patch.dict(os.environ, XFER_MASK_KEY=mask_key):
        masked_data = mask_batch(b"".join(map(bson.encode, documents)), mask)
    assert masked_data == b"".join(bson.encode(mask_value(document, mask, mask_key)) for document in documents)


def test_mask_key_is_required_only_for_the_hash_action(monkeypatch):
    monkeypatch.delenv("XFER_MASK_KEY", raising=False)
    assert mask_batch(bson.encode({"a": 1}), {"a": "drop"}) == bson.encode({})
    with pytest.raises(XferError, match="XFER_MASK_KEY is not set"):
        mask_batch(bson.encode({"a": 1}), {"a": "hash"})


def test_invalid_utf8_error_does_not_quote_the_value(monkeypatch):
    monkeypatch.setenv("XFER_MASK_KEY", "key")
    with pytest.raises(XferError, match="A value of 'a' contains invalid UTF-8") as error:
        mask_batch(bson.encode({"a": {"alice": "?"}}).replace(b"?", b"\xff"), {"a": "hash"})
    assert "alice" not in str(error.value)
    assert error.value.__context__ is None
