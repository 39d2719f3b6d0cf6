import pytest

from xfer_assets import MongoExport, build_definitions


@pytest.mark.parametrize(
    ("cron_schedule", "expected_hours"),
    [("30 0 * * *", (26, 50)), ("*/5 * * * *", (26, 50)), ("0 6 * * 1", (170, 338)), ("0 6 * * 1-5", (74, 146))],
)
def test_freshness_matches_longest_schedule_interval(tmp_path, cron_schedule, expected_hours):
    source = {"database": "shop", "collection": "orders", "date_field": "at"}
    export = MongoExport(
        name="orders", start_date="2024-01-01", source=source, destination=str(tmp_path), schedule=cron_schedule
    )
    (spec,) = build_definitions(export).resolve_assets_def(export.asset_key("raw")).specs
    windows = spec.freshness_policy.warn_window, spec.freshness_policy.fail_window
    assert tuple(window.to_timedelta().total_seconds() / 3600 for window in windows) == expected_hours
