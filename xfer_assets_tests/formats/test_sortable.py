from datetime import UTC, datetime
from decimal import Decimal

import pytest
from bson import ObjectId
from hypothesis import given
from hypothesis import strategies as st

from xfer_assets.formats.sortable import decode, encode

boundary_decimals = st.builds(
    lambda sign, power, delta: sign * Decimal(10) ** power + delta,
    st.sampled_from([1, -1]),
    st.sampled_from([0, 18, 19, 20, 21]),
    st.decimals(-2, 2, places=2),
)
decimals = boundary_decimals | st.builds(
    lambda digits, exponent: Decimal(f"{digits}E{exponent}"),
    st.integers(-(10**34) + 1, 10**34 - 1),
    st.integers(-400, 400),
)
STRATEGIES_BY_TYPE = {
    "long": st.integers(-(2**63), 2**63 - 1),
    "double": st.floats(allow_nan=False, allow_infinity=False),
    "decimal": decimals,
    "bool": st.booleans(),
    "objectid": st.binary(min_size=12, max_size=12).map(ObjectId),
    "date": st.datetimes(timezones=st.just(UTC)).map(
        lambda timestamp: timestamp.replace(microsecond=timestamp.microsecond // 1000 * 1000)
    ),
}


@pytest.mark.parametrize("value_type", STRATEGIES_BY_TYPE)
@given(data=st.data())
def test_encoding_preserves_order_and_round_trips(value_type, data):
    values = data.draw(st.lists(STRATEGIES_BY_TYPE[value_type], min_size=2, max_size=12))
    assert [decode(text, value_type) for text in sorted(map(encode, values))] == sorted(values)


@given(st.lists(st.integers(-50, 50) | st.decimals(-50, 50, places=1), min_size=2))
def test_integers_and_decimals_share_one_sort_order(values):
    assert [decode(text, "decimal") for text in sorted(map(encode, values))] == sorted(values)


def test_equal_numbers_have_identical_encoding():
    assert encode(5) == encode(5.0) == encode(Decimal("5.00")) == "10000000000000000005"
    assert encode(-0.0) == encode(0)
    assert encode(10**19) == encode(1e19)
    assert encode(-(10**19)) == encode(-1e19) == "0" * 20


@pytest.mark.parametrize("value", [float("nan"), float("-inf"), Decimal("1E999999"), datetime(2024, 3, 1)])
def test_unorderable_value_is_rejected(value):
    with pytest.raises(ValueError):
        encode(value)


@pytest.mark.parametrize(("text", "value_type"), [("42", "int"), (encode(1.5), "int"), ("1", "bool")])
def test_invalid_encoding_is_rejected(text, value_type):
    with pytest.raises(ValueError):
        decode(text, value_type)
