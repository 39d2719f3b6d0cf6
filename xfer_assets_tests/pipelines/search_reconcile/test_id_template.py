import bson
import pytest
from hypothesis import given
from hypothesis import strategies as st

from xfer_assets.formats import ids
from xfer_assets.pipelines.search_reconcile.id_template import IdTemplate

SCHEMA = {"a": "S", "b": "S"}
key_values = st.text("|\\#{x\n", min_size=1, max_size=5)


@given(key_values, key_values, st.sampled_from([None, "{a}#{b}", "{b}{a}", "x}{a}|{b}#{a}{"]))
def test_parsed_keys_include_original_key_and_format_to_same_id(partition_value, sort_value, template):
    id_template = IdTemplate(SCHEMA, template)
    keys = id_template.parse_keys(document_id := id_template.format_id([partition_value, sort_value]))
    assert {"a": partition_value, "b": sort_value} in keys
    assert {id_template.format_id([key["a"], key["b"]]) for key in keys} == {document_id}


@pytest.mark.parametrize(
    ("attribute_type", "document_id"), [("N", "1E+3"), ("N", "01"), ("N", "1" * 39), ("B", "é"), ("B", "AB==")]
)
def test_non_canonical_id_parses_to_no_key(attribute_type, document_id):
    assert IdTemplate({"a": attribute_type}, None).parse_keys(document_id) == []


@given(st.lists(st.tuples(st.text(), st.just("0a__"), st.lists(st.text(), max_size=2))))
def test_id_rows_round_trip(rows):
    ids_format, encoded_rows = ids.IdsFormat(), ids.encode_id_rows(rows, {}).data
    batch = ids_format.decode(encoded_rows)
    assert [tuple(document.values()) for document in bson.decode_all(batch.data)] == rows
    assert ids_format.encode(batch).data == encoded_rows
    assert ids_format.count_rows(encoded_rows) == len(rows)
