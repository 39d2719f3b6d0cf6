"""Parse text to epoch milliseconds using a Java date pattern, an epoch unit or ISO 8601.

Parsing is strict where Java is lenient: month 13 is rejected, and no value is rounded. A local time
that is nonexistent or ambiguous because of a UTC offset transition is rejected.
"""

import re
from collections.abc import Callable
from datetime import date, datetime, timedelta
from functools import lru_cache
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from xfer_assets.codec.bson import YEAR_1_MS, YEAR_10000_MS
from xfer_assets.errors import XferError

type DateParser = Callable[[str], int]

_EPOCH = datetime(1970, 1, 1)
_EPOCH_ORDINAL = _EPOCH.toordinal()
_MILLISECOND = timedelta(milliseconds=1)
_HOUR_MS, _DAY_MS = 3_600_000, 86_400_000

_MONTH_NAMES = "january february march april may june july august september october november december"
_WEEKDAY_NAMES = "monday tuesday wednesday thursday friday saturday sunday"
_OFFSET_REGEX = r"(?:Z|(?:GMT|UTC)?[+-]\d\d?(?::?\d\d)?)"
_ZONE_REGEX = rf"(?P<zone>{_OFFSET_REGEX}|[A-Z]+(?:/[\w+-]+){{1,2}}|[A-Z]{{2,5}})"
_match_offset = re.compile(r"(?:GMT|UTC)?([+-])(\d\d?):?(\d\d)??", re.IGNORECASE).fullmatch
# Other abbreviations, such as CST and IST, are ambiguous and valid only if the configured zone uses them.
_ZONE_OFFSET_HOURS = {"Z": 0, "UT": 0, "UTC": 0, "GMT": 0, "EST": -5, "EDT": -4, "MDT": -6, "PDT": -7}
_ZONE_OFFSET_HOURS |= {"MST": -7, "PST": -8, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3, "JST": 9}
_ISO_REGEX = (
    r"(?P<year>\d{4})(?P<dash>[-/])(?P<month>\d\d?)(?P=dash)(?P<day>\d\d?)"
    r"(?:[T ](?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,](?P<fraction>\d+))?)?"
    rf"(?: ?(?P<zone>{_OFFSET_REGEX}|UTC|GMT))?)?"
)
_match_epoch_number = re.compile(r"([+-]?)([0-9]{1,18})(?:\.([0-9]+))?").fullmatch

_TOKEN_PATTERN = re.compile(r"([A-Za-z])\1*|'(?:[^']|'')*'|.", re.DOTALL)
_NUMERIC_FIELDS_BY_LETTER = {"M": "month", "L": "month", "d": "day", "H": "hour", "h": "hour", "k": "hour"}
_NUMERIC_FIELDS_BY_LETTER |= {"K": "hour", "m": "minute", "s": "second"}
_PATTERN_LETTER_HINTS = {
    "Y": "Y is the week-based year, which differs from the calendar year around January 1. Write yyyy",
    "D": "D is the day of the year. Write dd for the day of the month",
    "%": "% indicates a strftime format. Write a Java pattern, as in yyyy-MM-dd HH:mm:ss",
}


class SubMillisecondError(ValueError):
    """A valid date is more precise than BSON. `epoch_ms` is its value truncated to milliseconds."""

    def __init__(self, epoch_ms: int) -> None:
        super().__init__("the value has sub-millisecond precision")
        self.epoch_ms = epoch_ms


def build_date_parser(pattern: str | None, timezone: str) -> DateParser:
    """Return a function that parses text to epoch milliseconds and raises ValueError for invalid input.

    `pattern` is a Java pattern, `epoch_seconds`, `epoch_millis`, or None for ISO 8601. Text without
    a time zone is interpreted in `timezone`.
    """
    if pattern in ("epoch_seconds", "epoch_millis"):
        return _build_epoch_parser(3 if pattern == "epoch_seconds" else 0)
    try:
        zone = _TimeZone(timezone)
    except ValueError:
        raise XferError(f"Unknown time zone {timezone!r}", "Use an IANA name such as Europe/Paris.") from None
    return _build_regex_parser(pattern, zone)


def has_timezone(pattern: str | None) -> bool:
    """Return True if `pattern` is an epoch unit or has a zone field, so it needs no default time zone."""
    return pattern is not None and (pattern.startswith("epoch_") or "<zone>" in _translate_pattern(pattern)[0])


class _TimeZone:
    def __init__(self, zone_name: str) -> None:
        try:
            self.zone_info = ZoneInfo(zone_name)
        except ZoneInfoNotFoundError, ValueError, OSError:
            raise ValueError(f"unknown time zone {zone_name!r}") from None
        self._get_cached_day_offset_ms = lru_cache(1 << 15)(self._compute_day_offset_ms)

    def to_epoch_ms(self, local_ms: int, abbreviation: str | None = None) -> int:
        """Convert `local_ms` to epoch milliseconds. `abbreviation`, such as CEST, resolves an ambiguous time."""
        if abbreviation is None and (offset_ms := self._get_cached_day_offset_ms(local_ms // _DAY_MS)) is not None:
            return local_ms - offset_ms
        candidates = self._get_fold_candidates(local_ms)
        first_offset_ms, second_offset_ms = map(_get_utc_offset_ms, candidates)
        if abbreviation is not None:
            for candidate in candidates:
                if candidate.tzname() == abbreviation and first_offset_ms >= second_offset_ms:
                    return local_ms - _get_utc_offset_ms(candidate)
            if abbreviation in _ZONE_OFFSET_HOURS:
                return local_ms - _ZONE_OFFSET_HOURS[abbreviation] * _HOUR_MS
            raise ValueError(
                f"the abbreviation {abbreviation} is ambiguous and does not match {self.zone_info} at that time: "
                "set `timezone` to the intended time zone, or use a UTC offset"
            )
        if first_offset_ms < second_offset_ms:
            raise ValueError(f"the local time does not exist in {self.zone_info}")
        if first_offset_ms > second_offset_ms:
            raise ValueError(f"the local time is ambiguous in {self.zone_info}: add a UTC offset")
        return local_ms - first_offset_ms

    def _get_fold_candidates(self, local_ms: int) -> tuple[datetime, datetime]:
        try:
            local_time = (_EPOCH + local_ms * _MILLISECOND).replace(tzinfo=self.zone_info)
        except OverflowError:
            raise ValueError(f"the local time in {self.zone_info} is outside the years 1 to 9999") from None
        return local_time, local_time.replace(fold=1)

    def _compute_day_offset_ms(self, epoch_day: int) -> int | None:
        """Return the UTC offset of `epoch_day`, or None if the offset changes during that day."""
        boundaries = (
            *self._get_fold_candidates(epoch_day * _DAY_MS),
            *self._get_fold_candidates((epoch_day + 1) * _DAY_MS - 1),
        )
        offsets_ms = set(map(_get_utc_offset_ms, boundaries))
        return offsets_ms.pop() if len(offsets_ms) == 1 else None


get_timezone = lru_cache(64)(_TimeZone)


def _get_utc_offset_ms(local_time: datetime) -> int:
    return (local_time.utcoffset() or timedelta()) // _MILLISECOND


def _parse_fraction_ms(fraction: str, digit_count: int = 3) -> int:
    return int(fraction[:digit_count].ljust(digit_count, "0") or 0)


def _build_epoch_parser(fraction_digit_count: int) -> DateParser:
    unit_ms: int = 10**fraction_digit_count
    unit_name = "seconds" if fraction_digit_count else "milliseconds"

    def parse_epoch(text: str) -> int:
        is_truncated = False
        if len(text) < 19 and text.isdigit() and text.isascii():
            epoch_ms = int(text) * unit_ms
        elif match := _match_epoch_number(text.strip()):
            epoch_ms = int(match[2]) * unit_ms + _parse_fraction_ms(match[3] or "", fraction_digit_count)
            is_truncated = bool((match[3] or "")[fraction_digit_count:].strip("0"))
            epoch_ms = -epoch_ms - int(is_truncated) if match[1] == "-" else epoch_ms
        else:
            raise ValueError(f"the value is not a number of {unit_name} since 1970")
        if not YEAR_1_MS <= epoch_ms < YEAR_10000_MS:
            raise ValueError(f"as {unit_name} since 1970 the value is outside the years 1 to 9999")
        if is_truncated:
            raise SubMillisecondError(epoch_ms)
        return epoch_ms

    return parse_epoch


def _build_name_lookup(names: str) -> dict[str, int]:
    return {name[:end]: number for number, name in enumerate(names.split(), 1) for end in (3, None)}


_MONTH_NUMBERS, _WEEKDAY_NUMBERS = _build_name_lookup(_MONTH_NAMES) | {"sept": 9}, _build_name_lookup(_WEEKDAY_NAMES)


@lru_cache(1 << 15)
def _parse_day_start_ms(year: str, month: str | None, day: str | None, weekday: str | None) -> int:
    if month is None:
        parsed_date = date.fromordinal(max(1, date(int(year), 1, 1).toordinal() + int(day or 1) - 1))
        if parsed_date.year != int(year) or int(day or 1) == 0:
            raise ValueError(f"day {day} is out of range for year {year}")
    else:
        parsed_date = date(int(year), _MONTH_NUMBERS.get(month.lower()) or int(month), int(day or 1))
    if weekday and _WEEKDAY_NUMBERS[weekday.lower()] != parsed_date.isoweekday():
        raise ValueError(f"{parsed_date} is not a {weekday}")
    return (parsed_date.toordinal() - _EPOCH_ORDINAL) * _DAY_MS


@lru_cache(256)
def _parse_fixed_offset_ms(zone_name: str) -> int | None:
    if match := _match_offset(zone_name):
        hours, minutes = int(match[2]), int(match[3] or 0)
        if hours > 18 or minutes > 59:
            raise ValueError(f"{zone_name} is not a valid UTC offset")
        return (hours * 60 + minutes) * (-60_000 if match[1] == "-" else 60_000)
    return 0 if _ZONE_OFFSET_HOURS.get(zone_name.upper()) == 0 else None


def _build_regex_parser(pattern: str | None, zone: _TimeZone) -> DateParser:
    regex, hour_letter = (_ISO_REGEX, "H") if pattern is None else _translate_pattern(pattern)
    group_names = ["year", "month", "day", "weekday", "hour", "minute", "second", "fraction", "meridiem", "zone"]
    regex += "".join(f"(?P<{group_name}>(?!))?" for group_name in group_names if f"<{group_name}>" not in regex)
    compiled_regex = re.compile(regex, re.ASCII | re.IGNORECASE)
    match_text, group_indexes = (
        compiled_regex.fullmatch,
        [compiled_regex.groupindex[group_name] for group_name in group_names],
    )
    min_hour, hour_count = int(hour_letter in "hk"), 12 if hour_letter in "hK" else 24
    expected_format = pattern or "ISO 8601, as in 2026-12-01 08:30:00; set `format` for any other date format"

    def parse_date(text: str) -> int:
        if not (match := match_text(text.strip())):
            raise ValueError(f"the value does not match {expected_format}")
        year, month, day, weekday, hour_text, minute_text, second_text, fraction, meridiem, zone_name = match.group(
            *group_indexes
        )
        local_ms = _parse_day_start_ms(year, month, day, weekday)
        if hour_text is not None:
            hour, minute, second = int(hour_text), int(minute_text or 0), int(second_text or 0)
            if not 0 <= hour - min_hour < hour_count or minute > 59 or second > 59:
                raise ValueError(f"the time of day {hour:02}:{minute:02}:{second:02} is out of range")
            hour = hour % hour_count + (12 if meridiem and meridiem[0] in "pP" else 0)
            local_ms += hour * _HOUR_MS + minute * 60_000 + second * 1000
            if fraction:
                local_ms += _parse_fraction_ms(fraction)
        if zone_name is None:
            epoch_ms = zone.to_epoch_ms(local_ms)
        elif (offset_ms := _parse_fixed_offset_ms(zone_name)) is not None:
            epoch_ms = local_ms - offset_ms
        elif "/" in zone_name:
            epoch_ms = get_timezone(zone_name).to_epoch_ms(local_ms)
        else:
            epoch_ms = zone.to_epoch_ms(local_ms, zone_name.upper())
        if fraction and fraction[3:].strip("0"):
            raise SubMillisecondError(epoch_ms)
        return epoch_ms

    return parse_date


def _translate_pattern(pattern: str) -> tuple[str, str]:
    """Return `pattern` as a regular expression with named groups, and its hour pattern letter."""
    tokens = [match[0] for match in _TOKEN_PATTERN.finditer(pattern)]
    letters = [token[0] for token in tokens if token[0] != "'" or len(token) == 1]
    numeric_flags = [token[0] in "yuDSdHhkKms" or token in ("M", "MM", "L", "LL") for token in tokens]
    fixed_width_flags = [
        any(numeric_flags[max(index - 1, 0) : index] + numeric_flags[index + 1 : index + 2])
        for index in range(len(tokens))
    ]
    try:
        regex = "".join(map(_translate_token, tokens, fixed_width_flags, strict=True))
        _validate_pattern_fields(re.findall(r"\(\?P<(\w+)>", regex), set(letters))
    except ValueError as error:
        raise XferError(f"The date format {pattern!r} is invalid", f"{error}.") from None
    return regex, next((letter for letter in letters if letter in "HhkK"), "H")


def _translate_token(token: str, is_fixed_width: bool) -> str:
    """Return the regex for `token`. A numeric field has a fixed width only if it is adjacent to another."""
    letter, letter_count = token[0], len(token)
    if letter in "Y%" and token != "%%":
        raise ValueError(_PATTERN_LETTER_HINTS[letter])
    if token == "'":
        raise ValueError("A quote is not closed")
    if letter == "'":
        return re.escape(token[1:-1].replace("''", "'") or "'")
    if not (letter.isascii() and letter.isalpha()):
        return " +" if token == " " else re.escape(token)
    if letter in "yu":
        if letter_count == 2:
            raise ValueError(f"The two-digit year {token} has an ambiguous century. Write yyyy")
        return r"(?P<year>\d{4})"
    if letter in "ML" and letter_count > 2:
        return f"(?P<month>{'|'.join(_MONTH_NUMBERS)})"
    if letter in _NUMERIC_FIELDS_BY_LETTER:
        return rf"(?P<{_NUMERIC_FIELDS_BY_LETTER[letter]}>\d{{{2 if is_fixed_width else 1},2}})"
    if letter == "D":
        return rf"(?P<day>\d{{{3 if is_fixed_width else 1},3}})"
    if letter == "S":  # Java's two parsers disagree on the value of ".5", so the width must match exactly
        return rf"(?P<fraction>\d{{{letter_count}}})"
    if letter == "E":
        return f"(?P<weekday>{'|'.join(_WEEKDAY_NUMBERS)})"
    if letter == "a":
        return "(?P<meridiem>[AP]M)"
    if letter in "zZXxVO":
        return _ZONE_REGEX
    raise ValueError(
        f"The letter {letter} is not supported. Enclose literal text in quotes, as in 'T'; "
        "for a Unix timestamp write epoch_seconds or epoch_millis"
    )


def _validate_pattern_fields(fields: list[str], letters: set[str]) -> None:
    if "D" in letters and "month" in fields:
        raise ValueError(_PATTERN_LETTER_HINTS["D"])
    for field in fields:
        if fields.count(field) > 1:
            raise ValueError(f"The pattern contains the {field} field twice. MM is the month and mm the minute")
    if "year" not in fields:
        raise ValueError("The pattern has no year (yyyy)")
    prerequisites = {"minute": "hour", "second": "minute", "fraction": "second", "hour": "day"}
    prerequisites |= {"weekday": "day"} | ({} if "D" in letters else {"day": "month"})
    for field, required_field in prerequisites.items():
        if field in fields and required_field not in fields:
            raise ValueError(
                f"The pattern has a {field} and no {required_field}. "
                "MM is the month, mm the minute, ss the second and SSS the millisecond"
            )
    if ("a" in letters) != bool(letters & {"h", "K"}):
        raise ValueError("hh (1 to 12) requires the AM/PM marker a. HH (0 to 23) does not allow it")
