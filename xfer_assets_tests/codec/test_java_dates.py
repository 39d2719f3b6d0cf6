from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st

from xfer_assets.codec.java_dates import build_date_parser
from xfer_assets.errors import XferError

DATETIME_PATTERN = "yyyy-MM-dd HH:mm:ss"


def convert_to_epoch_ms(timestamp):
    return (timestamp - datetime(1970, 1, 1, tzinfo=UTC)) // timedelta(milliseconds=1)


@pytest.mark.parametrize(
    ("pattern", "zone_name", "date_text", "expected_utc"),
    [
        (None, "UTC", "2024-03-01", "2024-03-01T00:00"),
        (None, "Asia/Shanghai", "2024-03-01 08:00:00", "2024-03-01T00:00"),
        (None, "Asia/Shanghai", "2024-03-01T08:00:00Z", "2024-03-01T08:00"),
        (None, "UTC", " 2024/3/1 8:00:00,250000 +05:30 ", "2024-03-01T02:30:00.250"),
        (None, "UTC", "2024-03-01t08:00-0130", "2024-03-01T09:30"),
        (DATETIME_PATTERN, "Europe/Paris", "2024-03-31 03:00:00", "2024-03-31T01:00"),
        (DATETIME_PATTERN, "UTC", "2024-3-1 8:05:00", "2024-03-01T08:05"),
        ("yyyyMMddHHmmssSSS", "UTC", "20240301080500007", "2024-03-01T08:05:00.007"),
        ("M/d/yyyy h:mm a", "UTC", "3/1/2024 12:05 am", "2024-03-01T00:05"),
        ("M/d/yyyy h:mm a", "UTC", "3/1/2024 12:05 PM", "2024-03-01T12:05"),
        ("EEE, d MMM yyyy HH:mm Z", "UTC", "Fri, 1 MAR 2024 08:00 +0800", "2024-03-01T00:00"),
        ("yyyy-MM-dd HH:mm z", "UTC", "2024-03-01 12:00 EST", "2024-03-01T17:00"),
        ("yyyy-MM-dd HH:mm z", "UTC", "2024-03-01 12:00 GMT+8", "2024-03-01T04:00"),
        ("yyyy-MM-dd HH:mm z", "Asia/Shanghai", "2024-03-01 12:00 CST", "2024-03-01T04:00"),
        ("yyyy-MM-dd HH:mm z", "America/Chicago", "2024-11-03 01:30 CST", "2024-11-03T07:30"),
        ("yyyy-MM-dd HH:mm VV", "UTC", "2024-03-01 12:00 Asia/Tokyo", "2024-03-01T03:00"),
        ("yyyy年M月d日 H 'o''clock'", "UTC", "2024年3月1日 8 o'clock", "2024-03-01T08:00"),
        ("yyyy-DDD", "UTC", "2024-366", "2024-12-31T00:00"),
        ("yyyy-MM", "UTC", "2024-03", "2024-03-01T00:00"),
        ("epoch_seconds", "Asia/Tokyo", "86400", "1970-01-02T00:00"),
        ("epoch_seconds", "UTC", "-1.5", "1969-12-31T23:59:58.500"),
        ("epoch_millis", "UTC", "1500.0", "1970-01-01T00:00:01.500"),
    ],
)
def test_valid_date_parses_to_epoch_milliseconds(pattern, zone_name, date_text, expected_utc):
    assert build_date_parser(pattern, zone_name)(date_text) == convert_to_epoch_ms(
        datetime.fromisoformat(expected_utc + "Z")
    )


@pytest.mark.parametrize(
    ("pattern", "date_text", "expected_reason"),
    [
        (None, "01/03/2024", "`format`"),
        (None, "2024-13-01", "month"),
        (None, "2023-02-29 00:00:00", "day"),
        (None, "2024-03-01T24:00:00", "time of day"),
        (None, "2024-03-01T00:00:00.0001", "sub-millisecond"),
        (None, "2024-03-01T00:00+25:00", "offset"),
        (DATETIME_PATTERN, "2024-03-31 02:30:00", "does not exist"),
        (DATETIME_PATTERN, "2024-10-27 02:30:00", "local time is ambiguous"),
        (DATETIME_PATTERN, "2024-03-01 12:00:00 EST", "does not match"),
        (DATETIME_PATTERN, "2024-03-01T12:00:00", "does not match"),
        ("yyyy-MM-dd", "24-03-01", "does not match"),
        ("yyyyMMdd", "2024111", "does not match"),
        ("yyyy-DDD", "2023-366", "out of range"),
        ("yyyy-MM-dd HH:mm z", "2024-03-01 12:00 CST", "CST is ambiguous"),
        ("yyyy-MM-dd hh a", "2024-03-01 13 PM", "time of day"),
        ("EEE yyyy-MM-dd", "Mon 2024-03-01", "not a Mon"),
        ("epoch_seconds", "1709251200000", "outside the years"),
        ("epoch_seconds", "1_000", "not a number"),
        ("epoch_millis", "1.5", "sub-millisecond"),
    ],
)
def test_invalid_or_ambiguous_date_is_rejected(pattern, date_text, expected_reason):
    with pytest.raises(ValueError, match=expected_reason):
        build_date_parser(pattern, "Europe/Paris")(date_text)


@pytest.mark.parametrize(
    ("pattern", "expected_hint"),
    [
        ("YYYY-MM-dd", "Write yyyy"),
        ("yyyy-MM-DD", "Write dd"),
        ("yyyy-MM-dd hh:mm", "HH .0 to 23. does not allow"),
        ("yyyy-MM-dd HH:mm a", "HH .0 to 23. does not allow"),
        ("yyyy-mm-dd", "MM is the month"),
        ("yyyy-MM-dd HH:MM", "month field twice"),
        ("yyyy-MM-dd HH:mm:SS", "ss the second"),
        ("dd/MM/yy", "century"),
        ("HH:mm:ss", "no year"),
        ("%Y-%m-%d", "strftime"),
        ("yyyy-MM-ddTHH", "quotes"),
        ("yyyy 'at", "not closed"),
    ],
)
def test_invalid_pattern_is_rejected_when_the_parser_is_built(pattern, expected_hint):
    with pytest.raises(XferError, match=expected_hint):
        build_date_parser(pattern, "UTC")


@given(
    st.datetimes(datetime(1900, 1, 1), datetime(2100, 1, 1))
    | st.datetimes(datetime(2024, 10, 5, 23), datetime(2024, 10, 6, 4))
    | st.datetimes(datetime(2024, 10, 27), datetime(2024, 10, 27, 4)),
    st.sampled_from(["UTC", "Europe/Paris", "Australia/Lord_Howe", "America/Sao_Paulo"]),
)
def test_local_time_matches_zoneinfo(timestamp, zone_name):
    timestamp = timestamp.replace(microsecond=0, tzinfo=ZoneInfo(zone_name), fold=0)
    for pattern, strftime_format in [
        (None, "%FT%T"),
        (DATETIME_PATTERN, "%F %T"),
        ("dd.MM.yyyy HHmmss", "%d.%m.%Y %H%M%S"),
    ]:
        parse_date, date_text = build_date_parser(pattern, zone_name), timestamp.strftime(strftime_format)
        if timestamp.utcoffset() == timestamp.replace(fold=1).utcoffset():
            assert parse_date(date_text) == convert_to_epoch_ms(timestamp)
        else:
            with pytest.raises(ValueError, match=r"the local time (does not exist|is ambiguous)"):
                parse_date(date_text)
