"""The result of each asset of a command, collected from Dagster's run events."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import dagster as dg

from xfer_assets.engine.partitions import DailyPartition, format_date_ranges
from xfer_assets.errors import redact_secrets
from xfer_assets.orchestration.failures import ABORTED_KEY


@dataclass
class AssetRunResult:
    """The result of one asset. The keys of `metadata_by_partition` are partition keys, or "" if unpartitioned."""

    asset_name: str
    metadata_by_partition: dict[str, dict[str, Any]] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    is_blocked: bool = False
    skipped_partition_count: int = 0  # past partitions of an undated source
    expired_partition_count: int = 0
    is_aborted: bool = True  # whether its last failure also applies to the later partitions


def record_run_events(
    instance: dg.DagsterInstance,
    run_result: dg.ExecuteInProcessResult,
    keys_by_step: Mapping[str, dg.AssetKey],
    results_by_asset: Mapping[dg.AssetKey, AssetRunResult],
) -> None:
    for event in run_result.get_asset_materialization_events():
        materialization = event.materialization
        metadata = {metadata_key: entry.value for metadata_key, entry in materialization.metadata.items()}
        results_by_asset[materialization.asset_key].metadata_by_partition[materialization.partition or ""] = metadata
    evaluations: Sequence[Any] = run_result.get_asset_check_evaluations()
    if not run_result.success:  # only the event log has the evaluations of a failed step's committed partitions
        records = instance.get_records_for_run(
            run_result.run_id, of_type=dg.DagsterEventType.ASSET_CHECK_EVALUATION
        ).records
        evaluations = [
            dagster_event.event_specific_data
            for record in records
            if (dagster_event := record.event_log_entry.dagster_event)
        ]
    for key, asset_result in results_by_asset.items():
        asset_result.warnings += _format_warnings(
            [evaluation for evaluation in evaluations if evaluation.asset_key == key and not evaluation.passed]
        )
    for event in run_result.get_step_failure_events():
        if event.step_key and event.step_key in keys_by_step:
            asset_result, failure = results_by_asset[keys_by_step[event.step_key]], event.step_failure_data
            message = format_failure_message(failure)
            asset_result.errors += message.splitlines() if failure.user_failure_data else [message]
            aborted_entry = failure.user_failure_data and failure.user_failure_data.metadata.get(ABORTED_KEY)
            asset_result.is_aborted = not aborted_entry or bool(aborted_entry.value)


def _format_warnings(failed_evaluations: Sequence[dg.AssetCheckEvaluation]) -> list[str]:
    """Return one line per distinct result, with its partitions."""
    partitions_by_message: dict[str, list[DailyPartition]] = {}
    for evaluation in failed_evaluations:
        partitions = partitions_by_message.setdefault(f"{evaluation.check_name}: {evaluation.description}", [])
        partitions += [DailyPartition.from_key(evaluation.partition)] if evaluation.partition else []
    return [
        f"{format_date_ranges(partitions)}: {message}" if partitions else message
        for message, partitions in partitions_by_message.items()
    ]


def format_failure_message(failure: Any) -> str:
    """Return the description of a `dg.Failure`, or the redacted traceback of an unexpected error."""
    if user_failure_data := getattr(failure, "user_failure_data", None):
        return str(user_failure_data.description)
    return redact_secrets(failure.error.to_string() if failure.error else "The run failed")
