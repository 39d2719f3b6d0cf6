"""Asset outputs passed to IO managers, and the asset checks reported after the commit."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from typing import Any

import dagster as dg
from croniter import croniter

from xfer_assets.engine.cron import compute_longest_interval
from xfer_assets.engine.stream import Stream
from xfer_assets.engine.write_result import WriteResult
from xfer_assets.orchestration.checks import CheckEvaluator, build_partition_evaluations, check_row_count
from xfer_assets.orchestration.reporting import build_partition_metadata

EventIterator = Iterator[Any]

# Tags that define the partition range of one run, as in a backfill.
RANGE_START_TAG = "dagster/asset_partition_range_start"
RANGE_END_TAG = "dagster/asset_partition_range_end"
# Marks a run that belongs to a backfill, even if it covers a single partition.
BACKFILL_TAG = "xfer/backfill"
# Marks a run that no UI will show. Such a run omits previews and, for a range, the passed check results.
NO_UI_TAG = "xfer/no_ui"
_FRESHNESS_MARGIN = timedelta(hours=2)


def build_freshness_policy(cron_schedule: str | None) -> dg.FreshnessPolicy:
    """Return a policy that warns after one missed run and fails after two.

    The interval between runs is the longest interval of `cron_schedule`, and at least one day.
    """
    interval = timedelta(days=1)
    if cron_schedule and croniter.is_valid(cron_schedule):  # the schedule definition reports an invalid expression
        interval = max(interval, compute_longest_interval(cron_schedule))
    return dg.FreshnessPolicy.time_window(
        warn_window=interval + _FRESHNESS_MARGIN, fail_window=2 * interval + _FRESHNESS_MARGIN
    )


def yield_output_and_checks(
    context: dg.AssetExecutionContext,
    stream: Stream,
    *evaluators: CheckEvaluator,
    may_drift: Callable[[WriteResult], bool] = lambda write_result: False,
) -> Generator[Any, None, list[WriteResult]]:
    """Yield `stream` as the output, then each partition's row count check and `evaluators`. Return the write results.

    Each partition has its own metadata and check results, even if another partition fails. A row count mismatch
    is a warning instead of an error if `may_drift` returns True.
    """
    write_results: list[WriteResult] = []
    evaluators = (lambda write_result: check_row_count(write_result, may_drift(write_result)), *evaluators)

    def record_commit(write_result: WriteResult) -> None:
        write_results.append(write_result)
        context.add_asset_metadata(build_partition_metadata(write_result), partition_key=write_result.partition_key)

    def evaluate_partitions(committed_results: Sequence[WriteResult]) -> Iterator[dg.AssetCheckEvaluation]:
        check_results = [
            (write_result.partition_key, evaluate(write_result))
            for write_result in committed_results
            for evaluate in evaluators
        ]
        return build_partition_evaluations(
            context.instance, context.asset_key, [entry for entry in check_results if has_ui or not entry[1].passed]
        )

    def log_evaluations(committed_results: Sequence[WriteResult]) -> None:
        with suppress(dg.Failure):  # an evaluation error must not replace the step's error
            for evaluation in evaluate_partitions(committed_results):
                context.log_event(evaluation)

    has_ui = NO_UI_TAG not in context.run.tags
    yield dg.Output(replace(stream, on_commit=record_commit, on_failure=log_evaluations, has_previews=has_ui))
    if context.has_partition_key:
        yield from (evaluate(write_results[0]) for evaluate in evaluators)
    else:
        for check_spec in context.assets_def.check_specs:  # the outputs that an `AssetCheckResult` would produce
            if check_spec.partitions_def and check_spec.key in context.selected_asset_check_keys:
                yield dg.Output(None, check_spec.get_python_identifier())
        yield from evaluate_partitions(write_results)
    return write_results


def validate_run_has_partition(context: dg.AssetExecutionContext | dg.OpExecutionContext) -> None:
    if not (context.has_partition_key or context.has_partition_key_range):
        raise dg.Failure(
            "The asset is partitioned by day, but the run has no partition. "
            "In the UI, use Materialize and select a day. "
            "With `dg launch`, pass --partition; in a RunRequest, set `partition_key`.",
            allow_retries=False,
        )


def is_backfill(context: dg.AssetExecutionContext) -> bool:
    """Return True if the run covers several partitions or has a backfill tag."""
    has_backfill_tag = not {BACKFILL_TAG, "dagster/backfill"}.isdisjoint(context.run.tags)
    return has_backfill_tag or len(context.partition_keys) > 1
