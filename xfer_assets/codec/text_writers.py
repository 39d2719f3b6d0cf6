"""Append the text of BSON scalars to a `BytesWriter`, without intermediate Python objects."""

from typing import Final

from librt.strings import BytesWriter, read_u64_le, write_u16_le, write_u64_le
from mypy_extensions import i64, u8, u16, u64
from orjson import dumps

_DAY_MS: Final = 86_400_000
_MAX_WORD_COPY_BYTES: Final = 256  # for a longer slice, the library call is faster than the loop
_HEX_DIGITS: Final = b"0123456789abcdef"
_LOW_BITS: Final = 0x0101010101010101


def write_slice(output: BytesWriter, buffer: bytes, start: i64, end: i64) -> None:
    if end - start > _MAX_WORD_COPY_BYTES or end + 8 > len(buffer):
        output.write(buffer[start:end])
        return
    while start < end:
        write_u64_le(output, read_u64_le(buffer, start))
        start += 8
    output.truncate(i64(len(output)) - (start - end))


def flag_equal_bytes(word: u64, byte: u64) -> u64:
    """Set the high bit of the first byte of `word` that equals the ASCII `byte`, and possibly of later bytes."""
    return (word ^ byte * _LOW_BITS) - _LOW_BITS & flag_non_ascii_bytes(~word)


def flag_json_special_bytes(word: u64) -> u64:
    """Set the high bit of the first control character, quote or backslash in `word`, and possibly of later bytes."""
    control_flags = word - 0x20 * _LOW_BITS & flag_non_ascii_bytes(~word)
    return control_flags | flag_equal_bytes(word, 0x22) | flag_equal_bytes(word, 0x5C)


def flag_non_ascii_bytes(word: u64) -> u64:
    return word & u64(_LOW_BITS) << 7


def write_json_string(output: BytesWriter, buffer: bytes, start: i64, end: i64) -> None:
    """Write `buffer[start:end]` quoted and escaped. Raise UnicodeDecodeError if it is not UTF-8."""
    if end - start <= _MAX_WORD_COPY_BYTES and end + 8 <= len(buffer):
        initial_length: i64 = len(output)
        output.append(0x22)
        offset = start
        flags: u64 = 0
        while offset < end and not flags:
            word = read_u64_le(buffer, offset)
            write_u64_le(output, word)
            flags = flag_json_special_bytes(word) | flag_non_ascii_bytes(word)
            if end - offset < 8:
                flags &= (u64(1) << u64((end - offset) * 8)) - 1
            offset += 8
        if not flags:
            output.truncate(initial_length + 1 + end - start)
            output.append(0x22)
            return
        output.truncate(initial_length)
    json_text: bytes = dumps(buffer[start:end].decode())
    output.write(json_text)


def write_double(output: BytesWriter, number: float) -> None:
    """Write the shortest text that parses to the finite `number`."""
    json_text: bytes = dumps(number)
    output.write(json_text)


def write_integer(output: BytesWriter, number: i64) -> None:
    if number < 0:
        output.append(0x2D)
        if number <= -10:  # the last digit is written separately, because -2**63 has no positive counterpart
            write_integer(output, -(number + 10) // 10 + 1)
        output.append(u8(0x30 + (10 - number % 10) % 10))
        return
    if number >= 100:
        write_integer(output, number // 100)
        _write_two_digits(output, number % 100)
    elif number >= 10:
        _write_two_digits(output, number)
    else:
        output.append(u8(0x30 + number))


def _write_two_digits(output: BytesWriter, number: i64) -> None:
    digits = u64(number)
    write_u16_le(output, u16(0x3030 + digits // 10 + (digits % 10 << 8)))


def write_hex(output: BytesWriter, buffer: bytes, start: i64, end: i64) -> None:
    digits = _HEX_DIGITS
    while start < end:
        byte: i64 = buffer[start]
        write_u16_le(output, u16(digits[byte >> 4] | digits[byte & 15] << 8))
        start += 1


def write_uuid(output: BytesWriter, buffer: bytes, start: i64) -> None:
    """Write the 16 bytes at `start` in groups of 8, 4, 4, 4 and 12 hexadecimal digits."""
    write_hex(output, buffer, start, start + 4)
    for offset in range(start + 4, start + 12, 2):
        output.append(0x2D)
        write_hex(output, buffer, offset, start + 16 if offset == start + 10 else offset + 2)


def write_iso_seconds(output: BytesWriter, milliseconds: i64) -> i64:
    """Write `milliseconds` as ISO 8601 in UTC up to the seconds, and return the remaining milliseconds.

    A year outside 0 to 9999 has a sign and at least 6 digits. The algorithm is Hinnant's `civil_from_days`.
    """
    day_count, time_of_day_ms = milliseconds // _DAY_MS + 719_468, milliseconds % _DAY_MS
    era, day = day_count // 146_097, day_count % 146_097
    year = (day - day // 1460 + day // 36_524 - day // 146_096) // 365
    day -= 365 * year + year // 4 - year // 100
    month = (5 * day + 2) // 153
    day -= (153 * month + 2) // 5 - 1
    year += era * 400 + (month + 2) // 12
    if 0 <= year <= 9999:
        _write_two_digits(output, year // 100)
        _write_two_digits(output, year % 100)
    else:
        output.write(format(year, "+07d").encode())
    _write_date_part(output, 0x2D, (month + 2) % 12 + 1)
    _write_date_part(output, 0x2D, day)
    _write_date_part(output, 0x54, time_of_day_ms // 3_600_000)
    _write_date_part(output, 0x3A, time_of_day_ms // 60_000 % 60)
    _write_date_part(output, 0x3A, time_of_day_ms // 1000 % 60)
    return time_of_day_ms % 1000


def _write_date_part(output: BytesWriter, separator: u8, number: i64) -> None:
    output.append(separator)
    _write_two_digits(output, number)


def write_fraction(output: BytesWriter, milliseconds: i64) -> None:
    """Write a decimal point and the 3 digits of `milliseconds`."""
    _write_date_part(output, 0x2E, milliseconds // 10)
    output.append(u8(0x30 + milliseconds % 10))
