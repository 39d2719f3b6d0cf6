import json

from hypothesis import given, settings
from hypothesis import strategies as st

from xfer_assets.formats import delimited, json_splitter
from xfer_assets.formats.delimited import Dialect

COMMA_DIALECT = Dialect(",")
CSV_TEXT_STRATEGY = st.lists(st.sampled_from(["a", ",", ",", '"', '""', "\n", "\n", "\r\n", "\r", " "])).map("".join)


@settings(max_examples=500)
@given(CSV_TEXT_STRATEGY, st.integers(1, 3))
def test_parse_columns_matches_iter_records(text, column_count):
    rows = [record for record in delimited.iter_records(text, COMMA_DIALECT) if not record.is_blank]
    try:
        columns, row_errors = delimited.parse_columns(text, COMMA_DIALECT, column_count)
    except delimited.MalformedQuoteError:
        assert any(record.error for record in rows)
        return
    assert set(row_errors) == {index for index, record in enumerate(rows) if len(record.fields) != column_count}
    valid_rows = [list(row) for row in zip(*columns, strict=True)]
    assert valid_rows == [record.fields for record in rows if len(record.fields) == column_count]


@settings(max_examples=500)
@given(CSV_TEXT_STRATEGY, st.integers(0, 30))
def test_find_last_record_end_returns_a_record_boundary(text, chunk_length):
    def parse_records(chunk):
        return [(record.text, record.error) for record in delimited.iter_records(chunk, COMMA_DIALECT)]

    if not any(error for _, error in parse_records(text)):
        end_offset = delimited.find_last_record_end(text[:chunk_length], COMMA_DIALECT)
        assert parse_records(text[:end_offset]) + parse_records(text[end_offset:]) == parse_records(text)


JSON_VALUE_STRATEGY = st.recursive(
    st.none() | st.integers() | st.floats() | st.text('a"\\]\n😀'),
    lambda child_strategy: (
        st.lists(child_strategy, max_size=3) | st.dictionaries(st.text("k}"), child_strategy, max_size=3)
    ),
    max_leaves=6,
)


@given(st.lists(JSON_VALUE_STRATEGY, max_size=4), st.integers(1, 20), st.sampled_from([None, 2]))
def test_json_array_values_are_independent_of_chunk_size(values, chunk_length, indent):
    text = json.dumps(values, indent=indent)
    chunks = (text[index : index + chunk_length] for index in range(0, len(text), chunk_length))
    actual = list(json_splitter.iter_json_values(chunks))
    assert json.dumps([json.loads(value_text) for _, value_text in actual]) == json.dumps(values)
    assert all(value_text.split("\n")[0] in text.split("\n")[line_number - 1] for line_number, value_text in actual)
