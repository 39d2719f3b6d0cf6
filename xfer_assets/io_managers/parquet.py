"""Partition storage as Parquet, under one schema for the dataset. It accepts any `Stream` of BSON."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import dagster as dg

from xfer_assets.codec.column_types import ColumnType, Field, apply_pins, find_type_changes
from xfer_assets.codec.type_inference import FieldStatistics, merge_schema
from xfer_assets.datasets.schema_store import SchemaStore
from xfer_assets.datasets.stored_partition import RowGroupShard
from xfer_assets.engine.concurrency import SMALL_OBJECT_BYTES
from xfer_assets.engine.partitions import DailyPartition, format_date_ranges
from xfer_assets.engine.progress import ProgressTracker
from xfer_assets.engine.stream import ReadPlan, Stream
from xfer_assets.engine.write_result import WriteResult
from xfer_assets.formats.arrow_shards import ArrowShard, ConversionStatistics, profile_plan
from xfer_assets.formats.base import FileFormat
from xfer_assets.formats.parquet import ParquetFormat
from xfer_assets.io_managers.object_store import ObjectIOManager
from xfer_assets.orchestration.reporting import COLUMN_TYPES_KEY, raise_as_dagster_failure

if TYPE_CHECKING:
    import pyarrow as pa


class _SchemaMismatchError(Exception):
    """The partition was converted under a schema that differs from the one inferred from its documents."""


@dataclass(eq=False)
class ParquetIOManager(ObjectIOManager):
    """`schema_pins` maps field paths to type names. `extra_fields`, such as `_op`, are columns that are not inferred.

    The schema is stored in `dataset`, or in `shared_schema_store` to share the columns of another dataset.
    """

    format: FileFormat = field(default_factory=ParquetFormat, init=False)
    compression: str = field(default="none", init=False)
    schema_pins: Mapping[str, str] = field(default_factory=dict)
    extra_fields: tuple[Field, ...] = ()
    shared_schema_store: SchemaStore | None = None

    @property
    def schema_store(self) -> SchemaStore:
        return self.shared_schema_store or SchemaStore(self.dataset.root)

    def read_file_schema(self) -> ColumnType:
        """Return the current stored schema, with `schema_pins` and `extra_fields` applied."""
        return self._build_file_schema(self.schema_store.read_schema())

    def _build_file_schema(self, schema: ColumnType) -> ColumnType:
        return replace(schema, fields=apply_pins(schema, self.schema_pins)[0].fields + self.extra_fields)

    def _exclude_extra_fields(self, statistics: FieldStatistics) -> FieldStatistics:
        for extra_field in self.extra_fields:
            statistics.fields.pop(extra_field.key.encode(), None)
        return statistics

    def write(self, partition: DailyPartition, plan: ReadPlan, tracker: ProgressTracker) -> WriteResult:
        """Convert and profile `plan` under a predicted schema, and reconvert it if the inferred schema differs."""
        shards, schema = list(plan.shards), self.schema_store.read_schema()
        if not schema.fields:
            statistics = profile_plan(ReadPlan(shards[:1]), tracker.limits)
            schema = merge_schema(schema, self._exclude_extra_fields(statistics))
        file_schema = self._build_file_schema(schema)

        def validate_before_commit(write_result: WriteResult, previous_result: WriteResult | None) -> None:
            nonlocal file_schema
            plan.validate_before_commit(write_result, previous_result)
            statistics = self._exclude_extra_fields(write_result.get_statistics(ConversionStatistics).fields)
            written_keys = _list_field_keys(file_schema)
            column_types = write_result.metadata[COLUMN_TYPES_KEY] = file_schema.describe_columns()
            file_schema = self._build_file_schema(self.schema_store.merge_statistics(statistics))
            if (column_types, written_keys) != (file_schema.describe_columns(), _list_field_keys(file_schema)):
                raise _SchemaMismatchError

        while True:  # the loop terminates, because a schema only grows and is bounded
            arrow_shards = [ArrowShard(shard, file_schema) for shard in shards]
            arrow_plan = replace(plan, shards=arrow_shards, validate_before_commit=validate_before_commit)
            try:
                return self.dataset.write(partition, arrow_plan, ParquetFormat(file_schema), self.compression, tracker)
            except _SchemaMismatchError:
                tracker.row_count = 0

    def handle_output(  # type: ignore[override]
        self, context: dg.OutputContext, obj: Stream
    ) -> Iterator[dict[str, Any]]:
        """Write `obj.partitions`, then rewrite those whose column types a later partition has changed."""
        results_by_partition: dict[str, WriteResult] = {}

        def create_read_plan(partition: DailyPartition) -> ReadPlan:
            plan = obj.create_read_plan(partition)
            # Small partitions are written concurrently. Merging here, in order, makes the schema deterministic.
            if 0 < plan.size_bytes < SMALL_OBJECT_BYTES and partition.key not in results_by_partition:
                plan = replace(plan, shards=list(plan.shards))
                self.schema_store.merge_statistics(self._exclude_extra_fields(profile_plan(plan, obj.limits)))
            return plan

        partitions = obj.partitions
        while partitions:
            stream = replace(
                obj,
                partitions=partitions,
                create_read_plan=create_read_plan,
                on_commit=lambda write_result: results_by_partition.update({write_result.partition_key: write_result}),
            )
            yield from super().handle_output(context, stream)
            with raise_as_dagster_failure(context.asset_key, format_date_ranges(list(partitions))):
                column_types = self.read_file_schema().describe_columns()
            partitions = [
                written_partition
                for written_partition in obj.partitions
                if find_column_change(results_by_partition[written_partition.key], column_types)
            ]
        if obj.on_commit:
            for write_result in results_by_partition.values():
                obj.on_commit(write_result)

    def open_record_batch_reader(self, stream: Stream) -> pa.RecordBatchReader:
        """Read `stream` under the dataset's current schema. Only a stale partition is converted again."""
        import pyarrow as pa

        from xfer_assets.formats.arrow_batches import add_missing_columns, build_arrow_schema, iter_record_batches

        if not (schema := self.read_file_schema()).fields:
            return super().open_record_batch_reader(stream)
        arrow_schema, column_types = build_arrow_schema(schema), schema.describe_columns()
        stored_partitions = list(map(self.dataset.get_partition, stream.partitions))

        def iter_batches() -> Iterator[pa.RecordBatch]:
            for partition, stored_partition in zip(stream.partitions, stored_partitions, strict=True):
                if stored_partition.manifest.write_result.metadata[COLUMN_TYPES_KEY].items() <= column_types.items():
                    for shard in stored_partition.create_shards():
                        assert isinstance(shard, RowGroupShard)
                        yield from (add_missing_columns(batch, arrow_schema) for batch in shard.iter_record_batches())
                else:
                    yield from iter_record_batches(replace(stream, partitions=[partition]), schema)

        return pa.RecordBatchReader.from_batches(arrow_schema, iter_batches())


def find_column_change(write_result: WriteResult, column_types: Mapping[str, str]) -> str | None:
    """Describe the first column of `write_result` whose type differs in `column_types`, or return None."""
    changes = find_type_changes(write_result.metadata[COLUMN_TYPES_KEY], column_types)
    return f"the type of column {changes[0]}" if changes else None


def _list_field_keys(schema: ColumnType) -> list[str]:
    return [field.key for column in (schema, *dict(schema.iter_columns()).values()) for field in column.fields]
