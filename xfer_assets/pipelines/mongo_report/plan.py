"""Read plans for a report's aggregation and CSV, per partition."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from xfer_assets.datasets.replacement import SOURCE_COUNT_KEY, SOURCE_SETTINGS_KEY
from xfer_assets.engine.documents import Document, are_paths_overlapping
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.engine.progress import ExecutionLimits
from xfer_assets.engine.retry import retry_transient_errors
from xfer_assets.engine.stream import ReadPlan
from xfer_assets.engine.write_result import WriteResult
from xfer_assets.errors import XferError, suggest_names
from xfer_assets.formats import csv
from xfer_assets.stores.mongo.connection import Namespace
from xfer_assets.stores.mongo.query import to_bson
from xfer_assets.stores.mongo.range_shard import RangeShard
from xfer_assets.stores.mongo.reader import CollectionReader

CSV_SETTINGS_KEY = "csv_settings"

DATE_VARIABLES = ("$$day_start", "$$day_end", "$$window_start")
_BATCH_ROWS = 10_000
_ESTIMATED_ROW_BYTES = 200

# A collection and the aggregation stages that produce its rows.
type AggregationInput = tuple[Namespace, list[Document]]


@dataclass(frozen=True)
class Aggregation:
    """The user's `pipeline`, applied to the window from `first_partition` to `partition`.

    A live source's stages precede `pipeline`. The first `selection_stage_count` of the combined stages
    select the window's documents.
    """

    pipeline: list[Document]
    first_partition: DailyPartition
    partition: DailyPartition
    limits: ExecutionLimits
    selection_stage_count: int = 0

    @property
    def stages(self) -> list[Document]:
        variables = {
            "$$day_start": self.partition.start,
            "$$day_end": self.partition.end,
            "$$day_timezone": self.partition.timezone,
            "$$window_start": self.first_partition.start,
        }
        rendered_stages = to_bson(self.partition.render_template(self.pipeline), self.partition.timezone)
        stages: list[Document] = _bind_variables(rendered_stages, variables)
        return stages

    @retry_transient_errors
    def count_source_documents(self, source: CollectionReader) -> int:
        """Count the documents of the live `source` in the window."""
        window_filter = source.build_filter(self.first_partition, self.partition)
        if not self.selection_stage_count:
            return source.count_documents(window_filter)
        selection_reader = replace(source, pipeline=(source.pipeline + self.stages)[: self.selection_stage_count])
        return int(source.aggregate_value([*selection_reader.build_stages(window_filter), {"$count": "value"}]))

    @retry_transient_errors
    def plan_from_live_collection(self, source: CollectionReader, is_date_partitioned: bool) -> ReadPlan:
        reader = replace(source, pipeline=source.pipeline + self.stages)
        reader.collection_info  # noqa: B018 - raises for a missing collection or an invalid filter
        # Call is_partition_closed before the shard's snapshot, so that a closed partition is read completely.
        closed_metadata = {"closed": reader.is_partition_closed(self.partition)} if is_date_partitioned else {}
        window_filter = reader.build_filter(self.first_partition, self.partition)
        plan = self._create_read_plan(
            reader.create_single_shard(window_filter, self._batch_row_count), str(reader.namespace)
        )
        plan.metadata |= closed_metadata
        plan.metadata[SOURCE_COUNT_KEY] = self.count_source_documents(source)
        if reader.date_field and not plan.metadata[SOURCE_COUNT_KEY]:
            reader.validate_date_field(reader.date_field, "date_field")
        return plan

    @retry_transient_errors
    def plan_from_partitions(self, inputs: Sequence[AggregationInput]) -> ReadPlan:
        (namespace, leading_stages), *other_inputs = inputs
        CollectionReader(namespace, pipeline=self.stages).collection_info  # noqa: B018 - validates the query
        union_stages = [
            {"$unionWith": {"coll": input_namespace.collection, "pipeline": input_stages}}
            for input_namespace, input_stages in other_inputs
        ]
        source_label = f"{namespace} to {other_inputs[-1][0]}" if other_inputs else str(namespace)
        shard = RangeShard(
            namespace, [*leading_stages, *union_stages, *self.stages], batch_row_count=self._batch_row_count
        )
        return self._create_read_plan(shard, source_label)

    @property
    def _batch_row_count(self) -> int:
        return self.limits.compute_batch_row_count(_BATCH_ROWS, _ESTIMATED_ROW_BYTES)

    def _create_read_plan(self, shard: RangeShard, source_label: str) -> ReadPlan:
        return ReadPlan([shard], metadata={"source": source_label, "window_start": self.first_partition.key})


def _bind_variables(expression: Any, variables: dict[str, Any], is_query: bool = False) -> Any:
    """Substitute `variables` in `expression`, because the server does not evaluate them in $match outside $expr."""
    if isinstance(expression, list):
        return [_bind_variables(operand, variables, is_query) for operand in expression]
    if isinstance(expression, dict):
        return {
            key: operand
            if key == "$literal"
            else _bind_variables(operand, variables, key == "$match" or (is_query and key != "$expr"))
            for key, operand in expression.items()
        }
    if not isinstance(expression, str):
        return expression
    if is_query and expression not in variables and expression[:2] == "$$" and expression[2:].isidentifier():
        raise XferError(
            f"$match would treat {expression!r} as a string literal and match nothing",
            suggest_names(expression, variables),
        )
    return variables.get(expression, expression)


def plan_csv(collection_plan: ReadPlan, collection_result: WriteResult, file_format: csv.CsvFormat) -> ReadPlan:
    """Return `collection_plan` with CSV metadata: the columns, and the configured columns that no row contains.

    The source count and settings are copied from `collection_result`, to protect the CSV if the collection is dropped.
    """
    csv_settings = get_csv_settings(file_format)
    file_format = file_format.resolve_from_metadata(collection_plan.metadata)
    field_paths = collection_plan.metadata["columns"]
    should_check_columns = field_paths and not file_format.has_inferred_columns
    absent_columns = [
        column
        for column in file_format.columns
        if should_check_columns and not any(are_paths_overlapping(column, path) for path in field_paths)
    ]
    metadata = {
        "columns": list(file_format.columns),
        "absent_columns": [f"{column!r}. {suggest_names(column, field_paths)}" for column in absent_columns] or None,
        CSV_SETTINGS_KEY: csv_settings,
        **{
            metadata_key: metadata_value
            for metadata_key, metadata_value in collection_result.metadata.items()
            if metadata_key in (SOURCE_COUNT_KEY, SOURCE_SETTINGS_KEY)
        },
    }
    return replace(collection_plan, metadata=metadata)


def get_csv_settings(file_format: csv.CsvFormat) -> dict[str, Any]:
    return {
        "columns": list(file_format.columns),
        "delimiter": file_format.delimiter,
        "decimal_mark": file_format.decimal_mark,
    }
