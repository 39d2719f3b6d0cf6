"""An order-preserving text encoding of values, for a store that compares all values lexicographically.

All numbers share one encoding, so that integers and fractional numbers compare with each other.
"""

import decimal
import re
from base64 import b64decode, b64encode
from collections.abc import Callable
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

from bson import ObjectId, json_util

_OFFSET_EXPONENT = 19
_OFFSET: int = 10**_OFFSET_EXPONENT  # exceeds any int64, and keeps a positive number's digits readable
_MAX_DIGITS = 9999
_EXACT_CONTEXT = decimal.Context(prec=3 * _MAX_DIGITS, traps=[decimal.Inexact])
_ENCODED_NUMBER_PATTERN = re.compile(r"(?:([01][0-9]{19})|([-2])([0-9]{4})([0-9]{20,}))(\.[0-9]*[1-9])?")


def encode(value: bool | int | float | Decimal | datetime | ObjectId | bytes | str) -> str:
    """Return the text that a load stores for `value`, for use in queries. Raise `ValueError` if it is unencodable."""
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, int | float | Decimal):
        return encode_number(value)
    if isinstance(value, datetime):
        if value.tzinfo is None or value.microsecond % 1000:
            raise ValueError(f"The date {value.isoformat()} must have a time zone and at most millisecond precision")
        return value.astimezone(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
    return b64encode(value).decode() if isinstance(value, bytes) else str(value)


def decode(text: str, type: str) -> Any:
    """Return the value of the stored `text`, given its column's `type` (an array's `item_type`)."""
    if type not in _DECODERS:
        raise ValueError(f"`type` must be one of {', '.join(_DECODERS)}, got {type!r}")
    return _DECODERS[type](text)


def encode_number(number: int | float | Decimal) -> str:
    """Return `number` plus 10^19, zero-padded to 20 digits before the decimal point.

    A value of 10^19 or more starts with `2` and its digit count. A value below -10^19 starts with `-`
    and 9999 minus its digit count, and has the next power of ten added.
    """
    if isinstance(number, int) and -_OFFSET <= number < _OFFSET:
        return f"{number + _OFFSET:020}"
    decimal_value = Decimal(repr(number) if isinstance(number, float) else number)
    if not decimal_value.is_finite():
        raise ValueError(f"{number} is not finite, so it has no sortable encoding")
    digit_count = decimal_value.adjusted() + 1
    if decimal_value and abs(digit_count) > _MAX_DIGITS:
        raise ValueError(f"The number has {abs(digit_count):,} digits, over the limit of {_MAX_DIGITS:,}")
    if -_OFFSET <= decimal_value < _OFFSET:
        return _format_zero_padded(_EXACT_CONTEXT.add(decimal_value, _OFFSET), _OFFSET_EXPONENT + 1)
    if decimal_value > 0:
        return f"2{digit_count:04}{_format_zero_padded(decimal_value, digit_count)}"
    complement = _EXACT_CONTEXT.add(decimal_value, 10**digit_count)
    return f"-{_MAX_DIGITS - digit_count:04}{_format_zero_padded(complement, digit_count)}"


def _format_zero_padded(number: Decimal, width: int) -> str:
    integer_part, point, fraction = format(_EXACT_CONTEXT.normalize(number), "f").partition(".")
    return integer_part.zfill(width) + point + fraction


def _decode_decimal(encoded_number: str) -> Decimal:
    if not (match := _ENCODED_NUMBER_PATTERN.fullmatch(encoded_number)):
        raise ValueError(f"{encoded_number[:50]!r} is not an encoded number")
    in_range_digits, sign, _, digits, fraction = match.groups("")
    offset = _OFFSET if in_range_digits else 10 ** len(digits) if sign == "-" else 0
    return _EXACT_CONTEXT.subtract(Decimal((in_range_digits or digits) + fraction), offset)


def _decode_integer(encoded_number: str) -> int:
    if "." in encoded_number:
        raise ValueError(f"{encoded_number[:50]!r} is not an integer")
    return int(_decode_decimal(encoded_number))


_DECODERS: dict[str, Callable[[str], Any]] = {
    "string": str,
    "int": _decode_integer,
    "long": _decode_integer,
    "double": lambda text: float(_decode_decimal(text)),
    "decimal": _decode_decimal,
    "bool": lambda text: bool(("false", "true").index(text)),
    "date": datetime.fromisoformat,
    "objectid": ObjectId,
    "bytes": b64decode,
    "json": json_util.loads,
}
