"""The check that the oplog window is longer than the interval between two incremental exports."""

import dagster as dg

from xfer_assets.engine.cron import compute_longest_interval
from xfer_assets.engine.write_result import WriteResult
from xfer_assets.orchestration.checks import AssetCheck
from xfer_assets.pipelines.mongo_export.snapshot import FULL_READ_REASON_KEY, OPLOG_WINDOW_KEY

OPLOG_WINDOW_CHECK = AssetCheck(
    "oplog_covers_schedule",
    "The oplog covers at least twice the schedule's interval, so the next run is incremental.",
    is_partitioned=False,
)


def check_oplog_window(write_result: WriteResult, cron_schedule: str) -> dg.AssetCheckResult:
    metadata = write_result.metadata
    if OPLOG_WINDOW_KEY not in metadata:
        return OPLOG_WINDOW_CHECK.build_result(False, f"Every run is a full read: {metadata[FULL_READ_REASON_KEY]}.")
    if (window_hours := metadata[OPLOG_WINDOW_KEY]) is None:
        return OPLOG_WINDOW_CHECK.build_result(True, "The oplog has not discarded any recent history.")
    interval_hours = compute_longest_interval(cron_schedule).total_seconds() / 3600
    description = (
        f"The oplog covers {window_hours:,.1f} hours, and the longest `schedule` interval is {interval_hours:,.1f}."
    )
    if not (has_passed := window_hours >= 2 * interval_hours):
        description += (
            " Enlarge the oplog (replSetResizeOplog) or shorten the interval, or a delayed run is a full read."
        )
    return OPLOG_WINDOW_CHECK.build_result(has_passed, description, oplog_window_hours=window_hours)
