"""Asset checks, and their results per partition."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import batched
from typing import Any, get_args, get_type_hints

import dagster as dg

from xfer_assets.engine.write_result import RETAINED_COUNTER, UNWRITTEN_ROW_COUNTERS, WriteResult

# Called for each committed partition, in order.
type CheckEvaluator = Callable[[WriteResult], dg.AssetCheckResult]

_MAX_PARTITIONS_PER_QUERY = 500


@dataclass(frozen=True)
class AssetCheck:
    """An asset check. A failure has the severity ERROR if `is_blocking`, and WARN otherwise.

    Unless `is_partitioned`, the check covers the entire source, so its latest result replaces the earlier results.
    """

    name: str
    description: str
    is_blocking: bool = False
    is_partitioned: bool = True

    def build_spec(self, asset_key: dg.AssetKey, partitions_def: dg.PartitionsDefinition) -> dg.AssetCheckSpec:
        with warnings.catch_warnings(action="ignore", category=dg.PreviewWarning):
            return dg.AssetCheckSpec(
                self.name,
                asset=asset_key,
                description=self.description,
                blocking=self.is_blocking,
                partitions_def=partitions_def if self.is_partitioned else None,
            )

    def build_result(
        self, passed: bool, description: str, *, is_warning: bool = False, **metadata: Any
    ) -> dg.AssetCheckResult:
        severity_enum = dg.AssetCheckSeverity
        return dg.AssetCheckResult(
            check_name=self.name,
            passed=passed,
            # The UI renders `description` as Markdown. Quoted source data must not render as a link or an image.
            description=" ".join(description.splitlines()).replace("](", "] ("),
            metadata=metadata,
            severity=severity_enum.ERROR if self.is_blocking and not is_warning else severity_enum.WARN,
        )


ROW_COUNT_CHECK = AssetCheck(
    "counts_agree", "Every row that the source counts was written, rejected, superseded or filtered.", is_blocking=True
)


def check_row_count(write_result: WriteResult, may_drift: bool = False) -> dg.AssetCheckResult:
    """Evaluate ROW_COUNT_CHECK for `write_result`.

    With `may_drift`, the source may have changed during the read, so a mismatch is only a warning.
    """
    row_counts: dict[str, Any] = {"read": write_result.read_count, "written": write_result.row_count}
    row_counts |= {
        counter_name: write_result.counters.get(counter_name, 0)
        for counter_name in (RETAINED_COUNTER, *UNWRITTEN_ROW_COUNTERS)
    }
    description = (
        ", ".join(f"{row_count:,} {counter_name}" for counter_name, row_count in row_counts.items() if row_count)
        or "no rows"
    )
    if not (passed := write_result.row_counts_match):
        description = f"the source counted {write_result.expected_row_count:,}, {write_result.read_count:,} read"
    return ROW_COUNT_CHECK.build_result(passed, description, is_warning=may_drift and not passed, **row_counts)


def build_partition_evaluations(
    instance: dg.DagsterInstance, asset_key: dg.AssetKey, check_results: Sequence[tuple[str, dg.AssetCheckResult]]
) -> Iterator[dg.AssetCheckEvaluation]:
    """Convert each (partition key, result) in `check_results` to an evaluation of the latest materialization.

    In a run of a partition range, Dagster accepts one `AssetCheckResult` per check, and assigns it no partition.
    """
    # The UI ignores an evaluation without a target. Dagster exports the target's type only as this annotation.
    target_type = get_args(get_type_hints(dg.AssetCheckEvaluation)["target_materialization_data"])[0]
    targets_by_partition: dict[str | None, Any] = {}
    for partition_keys in batched(dict(check_results), _MAX_PARTITIONS_PER_QUERY, strict=False):
        records_filter = dg.AssetRecordsFilter(asset_key, asset_partitions=list(partition_keys))
        for record in instance.fetch_materializations(records_filter, len(partition_keys), ascending=False).records:
            target = target_type(storage_id=record.storage_id, run_id=record.run_id, timestamp=record.timestamp)
            targets_by_partition.setdefault(record.partition_key, target)
    for partition_key, check_result in check_results:
        yield dg.AssetCheckEvaluation(
            asset_key=asset_key,
            check_name=str(check_result.check_name),
            passed=check_result.passed,
            metadata=check_result.metadata,
            target_materialization_data=targets_by_partition.get(partition_key),
            severity=check_result.severity,
            description=check_result.description,
            blocking=check_result.check_name == ROW_COUNT_CHECK.name,
            partition=partition_key,
        )
