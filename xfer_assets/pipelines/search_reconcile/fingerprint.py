"""Content fingerprints that match for a table item and its indexed document.

An index stores a set as an array in any order, and does not record which arrays were sets. So a
fingerprint is a hash of the content with its arrays of scalars sorted, followed by a hash of
the order of each such array. A table fingerprint has underscores (SQL wildcards) for the order of a set,
so it is a pattern: the contents are equal if `index_fingerprint LIKE table_fingerprint`.
"""

from hashlib import blake2b
from typing import Any
from zlib import crc32

from orjson import OPT_SORT_KEYS, Fragment, JSONEncodeError, dumps

from xfer_assets.formats.dynamo_json import parse_normalized_decimal

MAX_ORDER_HASHES = 32  # further arrays share these hashes, which bounds a fingerprint's length
_ORDER_WILDCARD = "_" * 8
_CONTAINER_TYPES = frozenset((dict, list, tuple))
_MAX_EXACT_FLOAT_DIGITS = 15  # up to this precision, distinct numbers map to distinct floats


def normalize_number(literal: str) -> float | Fragment:
    """Return the canonical value of the number `literal`. Two results are equal only if the numbers are equal."""
    if len(literal) <= _MAX_EXACT_FLOAT_DIGITS and "e" not in literal and "E" not in literal:
        return float(literal) + 0.0  # fast path, five times as fast
    number = parse_normalized_decimal(literal)
    if len(number.as_tuple().digits) <= _MAX_EXACT_FLOAT_DIGITS and abs(number.adjusted()) < 300:
        return float(number)
    return Fragment(f"#{number}")


def compute_fingerprint(document: dict[str, Any]) -> str:
    """Return the fingerprint of `document`, whose numbers are `normalize_number` results and sets are tuples."""
    array_orders: list[bytes | None] = []
    try:
        content = dumps(_normalize_array_order(document, array_orders), option=OPT_SORT_KEYS)
    except JSONEncodeError, RecursionError:  # invalid Unicode, or nesting beyond DynamoDB's limit
        return "unreadable"
    fingerprint = blake2b(content, digest_size=8).hexdigest()
    if len(array_orders) > MAX_ORDER_HASHES:
        order_groups: list[Any] = [array_orders[offset::MAX_ORDER_HASHES] for offset in range(MAX_ORDER_HASHES)]
        array_orders = [None if None in group else b"\n".join(group) for group in order_groups]
    for array_order in array_orders:
        fingerprint += _ORDER_WILDCARD if array_order is None else f"{crc32(array_order):08x}"
    return fingerprint


def is_fingerprint_match(table_fingerprint: str, index_fingerprint: str) -> bool:
    """Evaluate SQL's `index_fingerprint LIKE table_fingerprint`."""
    return len(table_fingerprint) == len(index_fingerprint) and all(
        expected in (actual, "_") for expected, actual in zip(table_fingerprint, index_fingerprint, strict=True)
    )


def _normalize_array_order(container: Any, array_orders: list[bytes | None]) -> Any:
    if type(container) is dict:
        if nested_field_names := [
            field_name for field_name, element in container.items() if type(element) in _CONTAINER_TYPES
        ]:
            container = container.copy()
            for field_name in sorted(nested_field_names):
                container[field_name] = _normalize_array_order(container[field_name], array_orders)
        return container
    if not _CONTAINER_TYPES.isdisjoint(map(type, container)):
        return [
            _normalize_array_order(element, array_orders) if type(element) in _CONTAINER_TYPES else element
            for element in container
        ]
    if len(container) < 2:
        return container
    encoded_elements = list(map(dumps, container))
    array_orders.append(b",".join(encoded_elements) if type(container) is list else None)
    return Fragment(b"[%b]" % b",".join(sorted(encoded_elements)))
