"""The `retention` asset, which deletes a pipeline's expired partitions after its other assets have succeeded."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import dagster as dg

from xfer_assets.datasets.retention import Retention
from xfer_assets.engine.partitions import DailyPartition, format_date_ranges
from xfer_assets.orchestration.checks import build_partition_evaluations
from xfer_assets.orchestration.inspection import InspectedAsset, PartitionInspector
from xfer_assets.orchestration.reporting import raise_as_dagster_failure

RETENTION_STAGE = "retention"
_CHECK_NAME = "expired_deleted"
_MAX_ERROR_COUNT = 5


def define_retention_asset(
    key: dg.AssetKey,
    retention: Retention,
    assets: Sequence[dg.AssetsDefinition],
    describe_project_assets: Callable[[], list[InspectedAsset]],
    resource_keys: set[str],
) -> dg.AssetsDefinition:
    """Define the asset `key`, which applies `retention` after `assets`, the pipeline's other assets.

    `describe_project_assets` returns the assets of all pipelines if a report depends on this one, otherwise none.
    """
    specs = [spec for asset in assets for spec in asset.specs if spec.key.path[:-1] == key.path[:-1]]
    check_specs = [check_spec for asset in assets for check_spec in asset.check_specs if check_spec.partitions_def]

    @dg.asset(
        key=key,
        group_name=key.path[0],
        description=f"Deletes the partitions that are older than {retention.retention_days} days.",
        deps=[spec.key for spec in specs],  # on all partitions, so an asset backfill runs this asset last
        check_specs=[dg.AssetCheckSpec(_CHECK_NAME, asset=key, description="Every expired partition is deleted.")],
        required_resource_keys=resource_keys,
    )
    def delete_expired_partitions(context: dg.AssetExecutionContext) -> Iterator[Any]:
        with raise_as_dagster_failure(key, f"before {retention.get_first_retained_partition()}"):
            partitions_by_stage = retention.list_partitions_by_stage()
            cutoff_partition, warnings = retention.find_deletion_cutoff(partitions_by_stage), []
            stored_partitions = partitions_by_stage[retention.first_stage]
            if pending_report := _find_pending_report(
                stored_partitions, cutoff_partition, key, describe_project_assets
            ):
                cutoff_partition, report_label = pending_report
                warnings.append(f"The partitions from {cutoff_partition} are retained until {report_label} is built.")
            deletion_result = retention.delete_partitions_before(cutoff_partition, partitions_by_stage)
            warnings += [f"Not deleted: {error}." for error in sorted(deletion_result.errors)[:_MAX_ERROR_COUNT]]
            for spec in specs:
                if store := retention.stores.get(spec.key.path[-1]):
                    stored_keys = store.list_partition_keys()  # listed again: a deletion may have been partial
                    yield from _report_deleted_partitions(
                        context.instance, spec, check_specs, cutoff_partition, stored_keys
                    )
        deleted_ranges = format_date_ranges(deletion_result.deleted_partitions) or "nothing"
        metadata: dict[str, Any] = {
            "summary": f"deleted {deleted_ranges}; retains {cutoff_partition} and later",
            "deleted_partitions": len(deletion_result.deleted_partitions),
        }
        check_result = dg.AssetCheckResult(
            passed=not warnings, description=" ".join(warnings) or None, severity=dg.AssetCheckSeverity.WARN
        )
        yield dg.MaterializeResult(metadata=metadata, check_results=[check_result])

    return delete_expired_partitions


def _find_pending_report(
    stored_partitions: Sequence[DailyPartition],
    cutoff_partition: DailyPartition,
    key: dg.AssetKey,
    describe_project_assets: Callable[[], list[InspectedAsset]],
) -> tuple[DailyPartition, str] | None:
    """Return the oldest input before `cutoff_partition` of a pending report partition, and that partition's label."""
    if not stored_partitions or stored_partitions[0] >= cutoff_partition:
        return None
    inspector, pending_reports = PartitionInspector(assets := describe_project_assets(), 0), []
    for asset in assets:
        for upstream_key, window_days in asset.window_days_by_upstream.items():
            if upstream_key.path[:-1] != key.path[:-1] or asset.key.path[:-1] == key.path[:-1]:
                continue
            partitions = max(stored_partitions[0], asset.first_partition).get_range(
                cutoff_partition + (window_days - 2)
            )
            for partition, status in zip(partitions, inspector.iter_statuses(asset.key, partitions), strict=True):
                if status.requires_build and inspector.is_due(asset.key, partition):
                    first_input_partition = max(partition - (window_days - 1), stored_partitions[0])
                    pending_reports.append((first_input_partition, f"{asset.name} {partition}"))
    return min(pending_reports, default=None)


def _report_deleted_partitions(
    instance: dg.DagsterInstance,
    spec: dg.AssetSpec,
    check_specs: Sequence[dg.AssetCheckSpec],
    cutoff_partition: DailyPartition,
    stored_keys: Collection[str],
) -> Iterator[dg.AssetObservation | dg.AssetCheckEvaluation]:
    """Make the UI show the deleted partitions as missing, with an observation that states the reason.

    Open-source Dagster cannot wipe a partition, so they are removed from the status cache that the UI reads.
    Dagster rebuilds that cache when the partitions definition changes, and the next run removes them again.
    """
    partitions_def = spec.partitions_def
    assert partitions_def
    absent_keys = [
        partition_key
        for partition_key in partitions_def.get_partition_keys()
        if partition_key < cutoff_partition.key and partition_key not in stored_keys
    ]
    # This call also refreshes the status cache.
    statuses = instance.get_status_by_partition(spec.key, absent_keys, partitions_def) or {}
    deleted_keys = [
        partition_key for partition_key, status in statuses.items() if status and status.value == "MATERIALIZED"
    ]
    if not (deleted_keys and instance.event_log_storage.can_write_asset_status_cache()):
        return
    [record] = instance.get_asset_records([spec.key])
    cached_status = record.asset_entry.cached_status
    assert cached_status
    materialized_subset = cached_status.deserialize_materialized_partition_subsets(partitions_def)
    materialized_subset -= partitions_def.subset_with_partition_keys(deleted_keys)
    cached_status = cached_status._replace(serialized_materialized_partition_subset=materialized_subset.serialize())
    instance.update_asset_cached_status_data(spec.key, cached_status)
    message = "expired: deleted by retention_days"
    for partition_key in deleted_keys:
        yield dg.AssetObservation(spec.key, message, {"summary": message}, partition_key)
    # No rerun can clear the warning of a deleted partition.
    check_results = [
        (partition_key, dg.AssetCheckResult(passed=True, check_name=check_spec.name, description=message))
        for partition_key in deleted_keys
        for check_spec in check_specs
        if check_spec.asset_key == spec.key
    ]
    yield from build_partition_evaluations(instance, spec.key, check_results)
