"""The sensor that requests a run for each partition with a new complete backup."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import dagster as dg

from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.errors import XferError
from xfer_assets.io_managers.mongo import MongoIOManager
from xfer_assets.orchestration.outputs import BACKFILL_TAG
from xfer_assets.orchestration.pipeline import Pipeline
from xfer_assets.pipelines.datastore_import.plan import find_new_backup
from xfer_assets.pipelines.datastore_import.poller import BackupPoller, ImportRequest

_MAX_SENSOR_MESSAGES = 20


def build_backup_sensor(
    pipeline: Pipeline,
    job: Any,
    interval_seconds: int,
    create_poller: Callable[[str | None], BackupPoller],
    io_manager: MongoIOManager,
) -> dg.SensorDefinition:
    @pipeline.automation.define_sensor(
        "backups", job, interval_seconds, "Materializes a partition and its reports when a new backup is complete."
    )
    def evaluate_tick(context: dg.SensorEvaluationContext) -> dg.SensorResult:
        poller = create_poller(context.cursor)
        poller.poll_backups(pipeline.first_partition)
        message = " ".join(poller.messages[-_MAX_SENSOR_MESSAGES:])
        first_retained_date = pipeline.create_retention().get_first_retained_partition().date
        retained_requests = [
            request for request in poller.import_requests if request.partition_date >= first_retained_date
        ]
        pending_requests = _exclude_imported_requests(retained_requests, io_manager, pipeline.timezone)
        if message and pending_requests:
            context.log.warning(message)
        return dg.SensorResult(
            run_requests=[
                dg.RunRequest(
                    run_key=request.run_key,
                    partition_key=str(request.partition_date),
                    tags={BACKFILL_TAG: "true"} if request.is_backfill else {},
                )
                for request in pending_requests
            ],
            skip_reason=None if pending_requests else f"No new backup. {message}".strip(),
            asset_events=[_build_backup_materialization(pipeline, request) for request in poller.import_requests],
            cursor=poller.cursor,
        )

    return evaluate_tick


def _exclude_imported_requests(
    requests: list[ImportRequest], io_manager: MongoIOManager, timezone: str
) -> list[ImportRequest]:
    """Drop the backfill `requests` whose backups are in the manifest. Reports have their own catch-up sensors."""
    imported_dates = set()
    with suppress(XferError):  # the requested runs report the error
        for request in (request for request in requests if request.is_backfill):
            write_result = io_manager.get_write_result(DailyPartition(request.partition_date, timezone))
            if write_result and not find_new_backup(request.backups, write_result):
                imported_dates.add(request.partition_date)
    return [request for request in requests if request.partition_date not in imported_dates]


def _build_backup_materialization(pipeline: Pipeline, request: ImportRequest) -> dg.AssetMaterialization:
    files = [file for backup in request.backups for file in backup.files]
    metadata: dict[str, Any] = {
        "backups": [str(backup.location) for backup in request.backups],
        "files": len(files),
        "bytes": sum(file.size_bytes for file in files),
    }
    return dg.AssetMaterialization(
        pipeline.asset_key("backup"), partition=str(request.partition_date), metadata=metadata
    )
