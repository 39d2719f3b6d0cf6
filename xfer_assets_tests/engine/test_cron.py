from datetime import timedelta

import pytest

from xfer_assets.engine.cron import compute_longest_interval


@pytest.mark.parametrize(
    ("cron", "expected_hours"),
    [
        ("30 0 * * *", 24),
        ("0 * * * *", 1),
        ("0 1,20 * * *", 19),
        ("*/5 9-17 * * 1-5", 63 + 5 / 60),
        ("@monthly", 31 * 24),
    ],
)
def test_longest_interval_covers_nights_weekends_and_months(cron, expected_hours):
    assert compute_longest_interval(cron) == timedelta(hours=expected_hours)
