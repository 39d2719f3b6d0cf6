"""The fingerprints of an item and a document match if and only if their content is equal."""

import json
from decimal import Decimal
from fractions import Fraction

import orjson
from hypothesis import given
from hypothesis import strategies as st

from xfer_assets.formats.dynamo_json import canonicalize_number, parse_json, to_document, to_json_number
from xfer_assets.pipelines.search_reconcile.fingerprint import (
    MAX_ORDER_HASHES,
    compute_fingerprint,
    is_fingerprint_match,
    normalize_number,
)

coefficients = st.integers(-999, 999) | st.integers(-(10**17), 10**17) | st.integers(-(10**38), 10**38)
numbers = st.builds("{}E{}".format, coefficients, st.integers(-20, 3) | st.integers(-130, 80))
short_strings = st.text(max_size=3)
attribute_values = st.recursive(
    st.one_of(
        st.fixed_dictionaries({"S": short_strings}),
        st.fixed_dictionaries({"N": numbers}),
        st.fixed_dictionaries({"BOOL": st.booleans()}),
        st.just({"NULL": True}),
        st.fixed_dictionaries({"SS": st.lists(short_strings, min_size=1, unique=True)}),
        st.fixed_dictionaries({"NS": st.lists(numbers, min_size=1, unique_by=Fraction)}),
    ),
    lambda children: (
        st.fixed_dictionaries({"L": st.lists(children)})
        | st.fixed_dictionaries({"M": st.dictionaries(short_strings, children)})
    ),
    max_leaves=8,
)


def compute_item_fingerprint(item):
    return compute_fingerprint(to_document(item, normalize_number))


def compute_json_fingerprint(json_text):
    return compute_fingerprint(parse_json(json_text, normalize_number))


def list_number_literals(number_text):
    fixed_point_text = format(Decimal(number_text), "f")
    return [
        number_text,
        number_text.lower(),
        fixed_point_text,
        fixed_point_text + ("0" if "." in fixed_point_text else ".0"),
    ]


def serialize_random_json(attribute_value, rng):
    """Return `attribute_value` as JSON, with random field order, set order and number notation."""
    ((attribute_type, payload),) = attribute_value.items()
    if attribute_type == "N":
        return rng.choice(list_number_literals(payload))
    if attribute_type == "M":
        fields = rng.sample(list(payload), len(payload))
        members = (f"{json.dumps(field)}: {serialize_random_json(payload[field], rng)}" for field in fields)
        return f"{{{','.join(members)}}}"
    if attribute_type in ("SS", "NS"):
        return serialize_random_json(
            {"L": [{attribute_type[0]: element} for element in rng.sample(payload, len(payload))]}, rng
        )
    if attribute_type == "L":
        return f"[{','.join(serialize_random_json(element, rng) for element in payload)}]"
    return json.dumps(None if attribute_type == "NULL" else payload)


@given(st.dictionaries(short_strings, attribute_values, max_size=4), st.randoms())
def test_any_serialization_of_item_matches_its_fingerprint(item, rng):
    assert is_fingerprint_match(
        compute_item_fingerprint(item), compute_json_fingerprint(serialize_random_json({"M": item}, rng))
    )
    assert is_fingerprint_match(
        compute_item_fingerprint(item), compute_json_fingerprint(orjson.dumps(to_document(item, to_json_number)))
    )
    assert not is_fingerprint_match(
        compute_item_fingerprint(item),
        compute_json_fingerprint(serialize_random_json({"M": item | {"extra_field": {"NULL": 1}}}, rng)),
    )


@given(coefficients, st.integers(-130, 80) | st.integers(-20, 3))
def test_number_normalization_preserves_exact_value(coefficient, exponent):
    number_text = f"{coefficient}E{exponent}"
    assert len({orjson.dumps(normalize_number(literal)) for literal in list_number_literals(number_text)}) == 1
    assert len(set(map(canonicalize_number, list_number_literals(number_text)))) == 1
    assert Fraction(canonicalize_number(number_text)) == Fraction(number_text)
    assert orjson.dumps(normalize_number(number_text)) != orjson.dumps(
        normalize_number(f"{coefficient + 1}E{exponent}")
    )


def test_negative_zero_matches_zero():
    assert (
        compute_json_fingerprint('{"n": -0.0}')
        == compute_json_fingerprint('{"n": -0e5}')
        == compute_item_fingerprint({"n": {"N": "0"}})
    )


def test_list_order_is_significant_with_many_arrays_and_a_set():
    list_fields = {f"{index:03}": [1, 2] for index in range(MAX_ORDER_HASHES * 3)}
    item = {field_name: {"L": [{"N": "1"}, {"N": "2"}]} for field_name in list_fields} | {"set": {"NS": ["1", "2"]}}
    assert is_fingerprint_match(
        compute_item_fingerprint(item), compute_json_fingerprint(json.dumps(list_fields | {"set": [2, 1]}))
    )
    assert not is_fingerprint_match(
        compute_item_fingerprint(item),
        compute_json_fingerprint(json.dumps(list_fields | {"set": [2, 1], "070": [2, 1]})),
    )
    assert len(compute_item_fingerprint(item)) == 16 + 8 * MAX_ORDER_HASHES


def test_value_unsupported_by_dynamodb_mismatches_without_error():
    assert not is_fingerprint_match(
        compute_item_fingerprint({"a": {"S": "?"}}), compute_json_fingerprint(r'{"a": "\ud800"}')
    )
    assert not is_fingerprint_match(
        compute_item_fingerprint({"a": {"NULL": True}}), compute_json_fingerprint('{"a": 1e999}')
    )
