"""Parse the fields of a date column. The `java_dates` parsers are slow, so they run once per distinct day."""

from functools import lru_cache
from typing import Final, final

from librt.strings import BytesWriter
from mypy_extensions import i64

from xfer_assets.codec.counters import TRUNCATED_TIMESTAMPS_COUNTER, increment_counter
from xfer_assets.codec.java_dates import SubMillisecondError, build_date_parser
from xfer_assets.codec.text_parsers import parse_digits, parse_fraction, skip_digits
from xfer_assets.codec.text_writers import write_slice

_MAX_CACHE_ENTRIES: Final = 50_000
_MAX_CACHED_TEXT_BYTES: Final = 100


@final
class DateFieldParser:
    """Parses text with the first of `formats` that matches. Digits below a millisecond are truncated and counted."""

    def __init__(self, formats: tuple[str, ...], timezone: str) -> None:
        patterns: list[str | None] = [*formats] or [None]
        self._parsers = [build_date_parser(pattern, timezone) for pattern in patterns]
        self._day_start_cache: dict[bytes, int | None] = {}  # keyed by the text with its time set to zero
        self._value_cache: dict[str, int] = {}  # for texts that `_day_start_cache` cannot resolve

    def parse_milliseconds(self, text: str) -> i64:
        utf8_text = text.encode()
        end: i64 = len(utf8_text)
        colon_offset: i64 = 0
        while colon_offset < end and utf8_text[colon_offset] != 0x3A:
            colon_offset += 1
        if 2 <= colon_offset <= end - 3 and end <= _MAX_CACHED_TEXT_BYTES:
            time_start, time_end = colon_offset - 2, colon_offset + 3
            hour, minute = parse_digits(utf8_text, time_start, 2, end), parse_digits(utf8_text, time_start + 3, 2, end)
            second: i64 = 0
            if time_end + 3 <= end and utf8_text[time_end] == 0x3A:
                second, time_end = parse_digits(utf8_text, time_end + 1, 2, end), time_end + 3
            fraction_ms: i64 = 0
            is_truncated = False
            if time_start + 8 == time_end < end and utf8_text[time_end] == 0x2E:
                time_end = skip_digits(utf8_text, time_end + 1, end)
                fraction_ms, is_truncated = parse_fraction(utf8_text, time_start + 9, time_end)
            if 0 <= hour <= 23 and 0 <= minute <= 59 and 0 <= second <= 59:
                day_start_ms = self._get_day_start_ms(utf8_text, time_start, time_end)
                if day_start_ms is not None:
                    if is_truncated:
                        increment_counter(TRUNCATED_TIMESTAMPS_COUNTER)
                    return i64(day_start_ms) + ((hour * 60 + minute) * 60 + second) * 1000 + fraction_ms
        cached_ms = self._value_cache.get(text)
        return self._parse_uncached_text(text) if cached_ms is None else cached_ms

    def _get_day_start_ms(self, utf8_text: bytes, time_start: i64, time_end: i64) -> int | None:
        """Return the epoch milliseconds of `utf8_text` with its time set to midnight.

        Return None unless adding the time of day to that value is exact for every time on that date.
        """
        midnight_text = _replace_time(utf8_text, time_start, time_end, b"00:00:00.0")
        day_start_ms = self._day_start_cache.get(midnight_text)
        if day_start_ms is not None or midnight_text in self._day_start_cache:
            return day_start_ms
        # The probe's distinct digits verify the field order; its span from midnight verifies a constant UTC offset.
        probe_text = _replace_time(utf8_text, time_start, time_end, b"23:59:58.1")
        time_length = time_end - time_start
        expected_span_ms = 86_340_000 + (58_000 if time_length >= 8 else 0) + (100 if time_length >= 10 else 0)
        try:
            day_start_ms, probe_ms = self._parsers[0](midnight_text.decode()), self._parsers[0](probe_text.decode())
            if probe_ms - day_start_ms != expected_span_ms:
                day_start_ms = None
        except ValueError:
            day_start_ms = None
        if len(self._day_start_cache) >= _MAX_CACHE_ENTRIES:
            self._day_start_cache.clear()
        self._day_start_cache[midnight_text] = day_start_ms
        return day_start_ms

    def _parse_uncached_text(self, text: str) -> int:
        reasons = []
        for parse_date in self._parsers:
            try:
                milliseconds: int = parse_date(text)
            except SubMillisecondError as error:
                increment_counter(TRUNCATED_TIMESTAMPS_COUNTER)
                return int(error.epoch_ms)
            except ValueError as error:
                reasons.append(str(error))
                continue
            if len(self._value_cache) >= _MAX_CACHE_ENTRIES:
                self._value_cache.clear()
            if len(text) <= _MAX_CACHED_TEXT_BYTES:
                self._value_cache[text] = milliseconds
            return milliseconds
        raise ValueError("; ".join(reasons))


def _replace_time(utf8_text: bytes, start: i64, end: i64, time_text: bytes) -> bytes:
    """Overwrite `utf8_text[start:end]` with `time_text`, truncated or padded with zeros."""
    output = BytesWriter()
    write_slice(output, utf8_text, 0, start)
    for index in range(end - start):
        output.append(time_text[index] if index < len(time_text) else 0x30)
    if end < len(utf8_text):
        write_slice(output, utf8_text, end, len(utf8_text))
    return output.getvalue()


get_date_field_parser: Final = lru_cache(16)(DateFieldParser)  # columns with equal settings share the caches
