"""Parse scalars from a slice of UTF-8 bytes without loss, or raise ValueError with the reason."""

import math
import re
import string
from decimal import DecimalException
from typing import Final, final

from bson import Decimal128
from librt.strings import BytesWriter, write_i64_le
from mypy_extensions import i64, u8

from xfer_assets.codec.java_dates import get_timezone

_FLOAT_PATTERN: Final = re.compile(
    rb"[+-]?(?:(?:[0-9]++\.?[0-9]*+|\.[0-9]++)(?:e[+-]?[0-9]++)?|inf|infinity|nan)", re.IGNORECASE
)
_NONZERO_MANTISSA_PATTERN: Final = re.compile(rb"[^eE1-9]*+[1-9]")
_MAX_EXACT_DOUBLE_DIGITS: Final = 15
_MAX_SAFE_INT64_DIGITS: Final = 18
_DAYS_BY_MONTH: Final = bytes([0, 31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31])
_DECIMAL128_EXPONENT_BIAS: Final = 6176
_HEX_DIGIT_VALUES: Final = bytes([int(chr(byte), 16) if chr(byte) in string.hexdigits else 16 for byte in range(256)])
_DAY_MS: Final = 86_400_000
_ISO_FORMAT_REASON: Final = "a date must be ISO 8601, as in 2026-12-01T10:00:00Z"


def skip_digits(buffer: bytes, offset: i64, end: i64) -> i64:
    while offset < end and 0x30 <= buffer[offset] <= 0x39:
        offset += 1
    return offset


def parse_digits(buffer: bytes, start: i64, digit_count: i64, end: i64) -> i64:
    """Return the value of the `digit_count` (at most 18) digits at `start`, or -1 if there are fewer before `end`."""
    if start + digit_count > end:
        return -1
    number: i64 = 0
    offset = start
    while offset < start + digit_count:
        digit = i64(buffer[offset]) - 0x30
        if not 0 <= digit <= 9:
            return -1
        number = number * 10 + digit
        offset += 1
    return number


def skip_sign(buffer: bytes, start: i64, end: i64) -> i64:
    return start + 1 if start < end and buffer[start] in (0x2B, 0x2D) else start


def parse_integer(buffer: bytes, start: i64, end: i64, bit_count: i64) -> i64:
    """Parse an optional sign and digits as a signed integer. `bit_count` is 32 or 64."""
    digits_start = skip_sign(buffer, start, end)
    digit_count = end - digits_start
    if 0 < digit_count <= _MAX_SAFE_INT64_DIGITS:
        magnitude = parse_digits(buffer, digits_start, digit_count, end)
        number = -magnitude if buffer[start] == 0x2D else magnitude
        if magnitude >= 0 and (bit_count == 64 or -0x80000000 <= number <= 0x7FFFFFFF):
            return number
    elif 0 < digit_count <= 40 and skip_digits(buffer, digits_start, end) == end:
        wide_number, magnitude_limit = int(buffer[start:end]), 1 << int(bit_count - 1)
        if -magnitude_limit <= wide_number < magnitude_limit:
            return wide_number
    raise ValueError(f"the value is not a {bit_count}-bit integer")


def _parse_short_decimal(buffer: bytes, start: i64, end: i64, max_length: i64) -> tuple[i64, i64]:
    """Return the unsigned coefficient and the fraction digit count, such as (1250, 2) for -12.50.

    The coefficient is -1 unless `buffer[start:end]` is a decimal literal of at most `max_length` characters
    after the sign.
    """
    digits_start = skip_sign(buffer, start, end)
    fraction_start = end
    coefficient: i64 = 0
    if end - digits_start > max_length:
        return -1, 0
    for offset in range(digits_start, end):
        digit = i64(buffer[offset]) - 0x30
        if 0 <= digit <= 9:
            coefficient = coefficient * 10 + digit
        elif buffer[offset] == 0x2E and fraction_start == end and offset > digits_start:
            fraction_start = offset + 1 if offset + 1 < end else -1
        else:
            return -1, 0
    return coefficient if end > digits_start and fraction_start >= 0 else -1, end - fraction_start


def parse_double(buffer: bytes, start: i64, end: i64) -> float:
    coefficient, fraction_digit_count = _parse_short_decimal(buffer, start, end, _MAX_EXACT_DOUBLE_DIGITS)
    if coefficient >= 0:  # both operands are exact doubles, so their quotient is correctly rounded
        scale = 1.0
        for _ in range(fraction_digit_count):
            scale *= 10.0
        return float(coefficient) / (-scale if buffer[start] == 0x2D else scale)
    text, digits_start = buffer[start:end], skip_sign(buffer, start, end)
    integer_end = skip_digits(buffer, digits_start, end)
    is_decimal_literal = (
        digits_start < integer_end < end
        and buffer[integer_end] == 0x2E
        and skip_digits(buffer, integer_end + 1, end) == end
    )
    if not (is_decimal_literal or _FLOAT_PATTERN.fullmatch(text)):
        raise ValueError("the value is not a number")
    number = float(text)
    if (number == 0 or math.isinf(number)) and _NONZERO_MANTISSA_PATTERN.match(text):
        raise ValueError("the value is outside the range of a double")
    return number


def write_decimal128(output: BytesWriter, buffer: bytes, start: i64, end: i64) -> None:
    coefficient, fraction_digit_count = _parse_short_decimal(buffer, start, end, _MAX_SAFE_INT64_DIGITS)
    if coefficient >= 0:
        high_bits = _DECIMAL128_EXPONENT_BIAS - fraction_digit_count << 49
        write_i64_le(output, coefficient)
        write_i64_le(output, high_bits - 0x7FFFFFFFFFFFFFFF - 1 if buffer[start] == 0x2D else high_bits)
        return
    text = buffer[start:end]
    if not _FLOAT_PATTERN.fullmatch(text):
        raise ValueError("the value is not a number")
    try:
        value_bytes: bytes = Decimal128(text.decode()).bid
    except DecimalException:
        raise ValueError("the value would be rounded to Decimal128's 34-digit precision or exponent range") from None
    output.write(value_bytes)


def write_object_id(output: BytesWriter, buffer: bytes, start: i64, end: i64) -> None:
    is_valid, digit_values = end - start == 24, _HEX_DIGIT_VALUES
    while is_valid and start < end:
        high_nibble, low_nibble = digit_values[i64(buffer[start])], digit_values[i64(buffer[start + 1])]
        is_valid = i64(high_nibble) | i64(low_nibble) < 16
        output.append(u8((i64(high_nibble) << 4 | i64(low_nibble)) & 255))
        start += 2
    if not is_valid:
        raise ValueError("an ObjectId must be 24 hexadecimal digits")


def count_epoch_days(year: i64, month: i64, day: i64) -> i64:
    """Return the day count since 1970-01-01. The algorithm is Hinnant's `days_from_civil`."""
    has_leap_day = month == 2 and year % 4 == 0 and (year % 100 != 0 or year % 400 == 0)
    if year < 1 or not 1 <= month <= 12 or not 1 <= day <= (29 if has_leap_day else i64(_DAYS_BY_MONTH[month])):
        raise ValueError(f"the year, month or day of {year:04d}-{month:02d}-{day:02d} is out of range")
    if month <= 2:
        year -= 1
    return year * 365 + year // 4 - year // 100 + year // 400 + (153 * ((month + 9) % 12) + 2) // 5 + day - 719_469


def parse_fraction(buffer: bytes, start: i64, end: i64) -> tuple[i64, bool]:
    """Return the milliseconds of the fraction digits `buffer[start:end]`, and whether they are truncated."""
    milliseconds: i64 = 0
    weight_ms: i64 = 100
    for offset in range(start, end):
        digit = i64(buffer[offset]) - 0x30
        if weight_ms == 0 and digit != 0:
            return milliseconds, True
        milliseconds, weight_ms = milliseconds + digit * weight_ms, weight_ms // 10
    return milliseconds, False


def _parse_prefixed_two_digits(buffer: bytes, offset: i64, end: i64, prefix: i64) -> i64:
    """Return the 2-digit number after the byte `prefix` at `offset`, or -1."""
    return parse_digits(buffer, offset + 1, 2, end) if offset < end and i64(buffer[offset]) == prefix else -1


@final
class IsoDateParser:
    """Parses the text of a `$date`. A date without a time is UTC; a time without an offset is in `timezone`.

    Digits below a millisecond are truncated and counted. If `timezone` is None, such digits and a time without an
    offset are errors.
    """

    def __init__(self, timezone: str | None) -> None:
        self.truncated_date_count = 0
        self._timezone = timezone

    def parse_milliseconds(self, buffer: bytes, start: i64, end: i64) -> i64:
        year = parse_digits(buffer, start, 4, end)
        month, day = (
            _parse_prefixed_two_digits(buffer, start + 4, end, 0x2D),
            _parse_prefixed_two_digits(buffer, start + 7, end, 0x2D),
        )
        if year | month | day < 0:
            raise ValueError(_ISO_FORMAT_REASON)
        day_start_ms = count_epoch_days(year, month, day) * _DAY_MS
        if end == start + 10:
            return day_start_ms
        hour = _parse_prefixed_two_digits(buffer, start + 10, end, 0x20 if buffer[start + 10] == 0x20 else 0x54)
        minute = _parse_prefixed_two_digits(buffer, start + 13, end, 0x3A)
        second = _parse_prefixed_two_digits(buffer, start + 16, end, 0x3A)
        time_ms, offset, is_truncated = (hour * 60 + minute) * 60_000, start + 16, False
        if second >= 0:
            time_ms, offset = time_ms + second * 1000, start + 19
            if offset < end and buffer[offset] == 0x2E and parse_digits(buffer, offset + 1, 1, end) >= 0:
                offset = skip_digits(buffer, offset + 1, end)
                fraction_ms, is_truncated = parse_fraction(buffer, start + 20, offset)
                time_ms += fraction_ms
        if hour | minute < 0 or (self._timezone is None and (is_truncated or offset == end)):
            raise ValueError(_ISO_FORMAT_REASON)
        if minute > 59 or second > 59 or time_ms > _DAY_MS:
            raise ValueError(
                f"the hour, minute or second of {buffer[start:end][:40].decode(errors='replace')!r} is out of range"
            )
        milliseconds = day_start_ms + time_ms - _parse_utc_offset_minutes(buffer, offset, end) * 60_000
        if offset == end and self._timezone != "UTC":
            milliseconds = get_timezone(self._timezone or "UTC").to_epoch_ms(milliseconds)
        if is_truncated:
            self.truncated_date_count += 1
        return milliseconds


def _parse_utc_offset_minutes(buffer: bytes, start: i64, end: i64) -> i64:
    """Parse `buffer[start:end]`, which is empty or has the form `Z`, `+01`, `+0100` or `+01:00`."""
    if start == end or (start + 1 == end and buffer[start] == 0x5A):
        return 0
    hours = parse_digits(buffer, start + 1, 2, end) if buffer[start] in (0x2B, 0x2D) else -1
    minutes: i64 = 0 if end == start + 3 else -1
    if end == start + 5 or (end == start + 6 and buffer[start + 3] == 0x3A):
        minutes = parse_digits(buffer, end - 2, 2, end)
    if not (0 <= hours <= 23 and 0 <= minutes <= 59):
        raise ValueError(_ISO_FORMAT_REASON)
    return -(hours * 60 + minutes) if buffer[start] == 0x2D else hours * 60 + minutes
