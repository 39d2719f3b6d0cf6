"""The sensor that loads new and changed files: one run at a time, oldest partition first."""

import json
import time
from datetime import UTC, datetime
from typing import Any

import dagster as dg

from xfer_assets.datasets.lease import is_lease_held
from xfer_assets.engine.concurrency import map_concurrently
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.orchestration.outputs import RANGE_END_TAG, RANGE_START_TAG
from xfer_assets.orchestration.pipeline import Pipeline
from xfer_assets.orchestration.runs import has_active_run
from xfer_assets.pipelines.load.file_source import FileRecordSource, compute_files_fingerprint
from xfer_assets.pipelines.load.partition_rules import (
    FILES_CHANGED_REASON,
    FilesByPartition,
    InspectorFactory,
    SourceInspector,
)

FILE_STABILITY_SECONDS = 2.0  # minimum time without modification, since a copy may be in progress
_UNDATED_CURSOR_KEY = "undated"


def build_new_files_sensor(
    pipeline: Pipeline, job: Any, source: FileRecordSource, create_inspector: InspectorFactory
) -> dg.SensorDefinition:
    """Build a sensor whose cursor stores a signature of each partition's input at its last run request.

    The sensor therefore requests a failed partition again only after that input changes.
    """
    max_partitions = 1 if pipeline.distributed else pipeline.days_per_run

    def find_pending_partitions(inspector: SourceInspector, signatures: dict[str, str]) -> dict[DailyPartition, str]:
        """Return the signatures of the oldest partition to load and of the consecutive pending partitions after it."""
        partitions, pending_signatures = list(inspector.get_files_by_partition()), dict[DailyPartition, str]()
        partition_states = map_concurrently(lambda partition: _inspect_partition(inspector, partition), partitions)
        for partition, (signature, is_input_loaded) in zip(partitions, partition_states, strict=True):
            if is_input_loaded:
                signatures[_get_cursor_key(inspector, partition)] = signature
            elif signature != signatures.get(_get_cursor_key(inspector, partition)):
                if pending_signatures and (
                    partition - 1 not in pending_signatures or len(pending_signatures) == max_partitions
                ):
                    break
                pending_signatures[partition] = signature
        return pending_signatures

    @pipeline.automation.define_sensor(
        "new_files", job, 30, "Loads the partitions whose files are new or that are stale, oldest first."
    )
    def evaluate_tick(context: dg.SensorEvaluationContext) -> dg.RunRequest | dg.SkipReason:
        if has_active_run(context.instance, pipeline.job_name):  # the run may not have acquired the lease yet
            return dg.SkipReason("A load is in progress.")
        signatures: dict[str, str] = json.loads(context.cursor or "{}").get("seen", {})
        if not (files_by_partition := (inspector := create_inspector()).get_files_by_partition()):
            paths = " and ".join(map(str, source.patterns))
            return dg.SkipReason(f"No partition from start_date to today has files to load at {paths}.")
        pending_signatures = find_pending_partitions(inspector, signatures)
        if pending_signatures and is_lease_held(inspector.state_store):
            return dg.SkipReason("A load is in progress.")
        if pending_signatures and _has_recently_modified_files(
            {partition: files_by_partition[partition] for partition in pending_signatures}
        ):
            time.sleep(FILE_STABILITY_SECONDS)
            if find_pending_partitions(create_inspector(), signatures) != pending_signatures:
                return dg.SkipReason("Files are still being modified.")
        # The run may fail at its first partition, so only that partition is recorded as requested.
        if pending_signatures:
            signatures[_get_cursor_key(inspector, min(pending_signatures))] = pending_signatures[
                min(pending_signatures)
            ]
        context.update_cursor(json.dumps({"format_version": 1, "seen": signatures}))
        if not pending_signatures:
            return dg.SkipReason("No new or changed files.")
        if len(pending_signatures) == 1:
            return dg.RunRequest(partition_key=min(pending_signatures).key)
        return dg.RunRequest(
            tags={RANGE_START_TAG: min(pending_signatures).key, RANGE_END_TAG: max(pending_signatures).key}
        )

    return evaluate_tick


def _get_cursor_key(inspector: SourceInspector, partition: DailyPartition) -> str:
    return partition.key if inspector.is_date_partitioned else _UNDATED_CURSOR_KEY


def _inspect_partition(inspector: SourceInspector, partition: DailyPartition) -> tuple[str, bool]:
    """Return the signature of the partition's input, and whether that input has been loaded."""
    fingerprint = compute_files_fingerprint(inspector.get_files_by_partition()[partition])
    write_result = inspector.state_store.get_write_result(partition)
    stale_reason = write_result and inspector.find_source_change(partition, write_result)
    if write_result and stale_reason and stale_reason != FILES_CHANGED_REASON:
        return f"{fingerprint} {write_result.finished_at} {stale_reason}", False
    return fingerprint, bool(write_result and not stale_reason)


def _has_recently_modified_files(files_by_partition: FilesByPartition) -> bool:
    last_modified_at = max(
        file_info.modified_at for file_infos in files_by_partition.values() for file_info in file_infos
    )
    return (datetime.now(UTC) - last_modified_at).total_seconds() < FILE_STABILITY_SECONDS
