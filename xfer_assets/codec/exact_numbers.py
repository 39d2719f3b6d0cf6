"""Conversions between BSON number types that return None instead of changing a value.

A double with a fraction equals the shortest decimal that parses to it, as in JSON: 19.99 is the decimal 19.99.
"""

import math
from decimal import Decimal

from librt.strings import read_f64_le, read_i32_le, read_i64_le
from mypy_extensions import i64

from xfer_assets.codec.bson import TYPE_DECIMAL128, TYPE_DOUBLE, TYPE_INT32, TYPE_INT64
from xfer_assets.codec.field_profiler import scale_decimal, scale_decimal128
from xfer_assets.codec.json_encoder import format_decimal128


def convert_to_units(buffer: bytes, bson_type: i64, start: i64, scale: int) -> int | None:
    """Return the number at `start` in units of `10**-scale`, with at most 38 digits."""
    if bson_type == TYPE_DECIMAL128:
        return scale_decimal128(buffer, start, scale)
    if bson_type == TYPE_INT32:
        return scale_decimal(int(read_i32_le(buffer, start)), 0, scale)
    if bson_type == TYPE_INT64:
        return scale_decimal(int(read_i64_le(buffer, start)), 0, scale)
    if bson_type != TYPE_DOUBLE:
        return None
    number = read_f64_le(buffer, start)
    if math.isnan(number) or math.isinf(number):
        return None
    if number.is_integer():
        return scale_decimal(int(number), 0, scale)
    mantissa, _, exponent = repr(number).partition("e")
    integer_digits, _, fraction_digits = mantissa.partition(".")
    return scale_decimal(int(integer_digits + fraction_digits), int(exponent or "0") - len(fraction_digits), scale)


def convert_to_double(buffer: bytes, bson_type: i64, start: i64) -> float | None:
    """Return the long or Decimal128 at `start` as a double."""
    if bson_type == TYPE_INT64:
        integer = int(read_i64_le(buffer, start))
        return float(integer) if int(float(integer)) == integer else None
    if bson_type != TYPE_DECIMAL128:
        return None
    decimal_text = format_decimal128(buffer[start : start + 16]).decode()
    number = float(decimal_text)
    return number if Decimal(number if number.is_integer() else repr(number)) == Decimal(decimal_text) else None
