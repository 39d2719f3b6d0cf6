"""The `parquet` asset of an export, and its checks."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache

import dagster as dg

from xfer_assets.codec.column_types import RESCUED_COLUMN, ColumnType, apply_pins, find_type_changes
from xfer_assets.codec.type_inference import merge_schema
from xfer_assets.datasets.dataset import Dataset
from xfer_assets.datasets.partition_state import ChangeDetector
from xfer_assets.engine.partitions import format_date_ranges
from xfer_assets.engine.progress import ExecutionLimits
from xfer_assets.engine.stream import Stream
from xfer_assets.engine.write_result import WriteResult
from xfer_assets.formats.arrow_shards import RESCUED_COUNTER, ConversionStatistics
from xfer_assets.formats.example_id import ExampleId
from xfer_assets.io_managers.parquet import ParquetIOManager, find_column_change
from xfer_assets.orchestration.checks import AssetCheck
from xfer_assets.orchestration.outputs import EventIterator, yield_output_and_checks
from xfer_assets.orchestration.pipeline import Pipeline
from xfer_assets.orchestration.reporting import raise_as_dagster_failure

NO_RESCUED_VALUES_CHECK = AssetCheck(
    "no_rescued_values",
    f"Every value matches its column's type. A mismatch is null in its column, and is stored in `{RESCUED_COLUMN}`.",
)
NO_SCHEMA_DRIFT_CHECK = AssetCheck(
    "no_schema_drift", "The partition added no column and changed no type, and each path in `schema` matches a column."
)
PARQUET_CHECKS = (NO_RESCUED_VALUES_CHECK, NO_SCHEMA_DRIFT_CHECK)
_MAX_LISTED_DESCRIPTION_COUNT = 5


@dataclass(frozen=True)
class ParquetOutput:
    dataset: Dataset
    schema_pins: Mapping[str, str]

    def define_asset(self, pipeline: Pipeline, raw_key: dg.AssetKey, limits: ExecutionLimits) -> dg.AssetsDefinition:
        @pipeline.define_asset(
            "parquet",
            description="The same documents as typed columns, under one schema for all partitions.",
            kinds={"parquet"},
            ins={"documents": dg.AssetIn(raw_key)},
            checks=PARQUET_CHECKS,
        )
        def parquet(context: dg.AssetExecutionContext, documents: Stream) -> EventIterator:
            yield from yield_parquet_output(context, replace(documents, limits=limits), self.create_io_manager())

        return parquet

    def create_io_manager(self) -> ParquetIOManager:
        return ParquetIOManager(self.dataset, schema_pins=self.schema_pins)

    def create_change_detector(self) -> ChangeDetector:
        column_types = self.create_io_manager().read_file_schema().describe_columns()
        return lambda partition, write_result: find_column_change(write_result, column_types)


def yield_parquet_output(
    context: dg.AssetExecutionContext, stream: Stream, io_manager: ParquetIOManager
) -> EventIterator:
    """Yield `stream` as the output of an asset that `io_manager` stores, then the results of `PARQUET_CHECKS`."""

    @raise_as_dagster_failure(context.asset_key, format_date_ranges(list(stream.partitions)))
    def read_schema() -> ColumnType:
        return io_manager.schema_store.read_schema()

    schema, read_final_schema = read_schema(), cache(read_schema)

    def describe_columns(schema: ColumnType) -> dict[str, str]:
        return apply_pins(schema, io_manager.schema_pins)[0].describe_columns()

    def check_schema_drift(write_result: WriteResult) -> dg.AssetCheckResult:
        """Replay the run's schema changes, so that each is reported by the first partition that requires it."""
        nonlocal schema
        previous_types = describe_columns(schema)
        if schema.fields and schema != read_final_schema():  # the columns of a first run are not a change
            schema = merge_schema(schema, write_result.get_statistics(ConversionStatistics).fields)
        pinned_schema, unmatched_paths = apply_pins(read_final_schema(), io_manager.schema_pins)
        return _check_schema_drift(
            previous_types, describe_columns(schema), unmatched_paths if pinned_schema.fields else []
        )

    yield from yield_output_and_checks(context, stream, _check_rescued_values, check_schema_drift)


def _check_rescued_values(write_result: WriteResult) -> dg.AssetCheckResult:
    rescued_count = write_result.counters.get(RESCUED_COUNTER, 0)
    rescued_fields = write_result.get_statistics(ConversionStatistics).rescued_fields
    examples = [
        f"{value_count:,} in `{path}`{ExampleId(id_json).format_clause()}"
        for path, (value_count, id_json) in sorted(rescued_fields.items(), key=lambda entry: -entry[1][0])
    ]
    description = f"Values that do not match their column's type are in `{RESCUED_COLUMN}`: {_format_list(examples)}."
    return NO_RESCUED_VALUES_CHECK.build_result(
        not rescued_count,
        description if rescued_count else "Every value matches its column's type.",
        rescued=rescued_count,
    )


def _check_schema_drift(
    previous_types: Mapping[str, str], current_types: Mapping[str, str], unmatched_paths: list[str]
) -> dg.AssetCheckResult:
    messages = []
    if type_changes := find_type_changes(previous_types, current_types):
        messages.append(
            f"{_format_list(type_changes)}. Other partitions are stale: the sensor or --missing rebuilds them."
        )
    if added_paths := [f"`{path}`" for path in current_types if previous_types and path not in previous_types]:
        messages.append(f"New columns: {_format_list(added_paths)}.")
    if unmatched_paths:
        messages.append(f"`schema` paths that match no column: {_format_list(unmatched_paths)}.")
    return NO_SCHEMA_DRIFT_CHECK.build_result(
        not messages, " ".join(messages) or "No column was changed.", changed=len(type_changes), added=len(added_paths)
    )


def _format_list(descriptions: list[str]) -> str:
    omitted_count = len(descriptions) - _MAX_LISTED_DESCRIPTION_COUNT
    return "; ".join(descriptions[:_MAX_LISTED_DESCRIPTION_COUNT]) + (
        f"; and {omitted_count:,} more" if omitted_count > 0 else ""
    )
