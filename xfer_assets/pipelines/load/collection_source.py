"""Record source that reads a MongoDB collection with `CollectionReader`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from xfer_assets.codec.bson import split_documents
from xfer_assets.codec.json_encoder import ExtendedJsonEncoder
from xfer_assets.codec.schema import Column, ConvertedRow, Schema
from xfer_assets.datasets.replacement import SOURCE_COUNT_KEY
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.engine.progress import ExecutionLimits, batch_callback
from xfer_assets.engine.shards import Batch, Shard
from xfer_assets.engine.stream import ReadPlan
from xfer_assets.errors import XferError, format_count
from xfer_assets.pipelines.load.source import RecordBlock, RecordLocation, RecordSource, apply_columns
from xfer_assets.stores.mongo import reader as mongo


@dataclass
class _DocumentBlock(RecordBlock):
    source_name: str
    schema: Schema
    bson_data: bytes

    @property
    def estimated_source_bytes(self) -> int:
        return len(self.bson_data)

    def convert_rows(self) -> Sequence[ConvertedRow]:
        rows = split_documents(self.bson_data)
        return apply_columns(self.schema, rows)

    def get_record_locations(self) -> list[RecordLocation]:
        encoder = ExtendedJsonEncoder("canonical")
        return [
            RecordLocation(self.source_name, None, encoder.encode_document(document).decode())
            for document in split_documents(self.bson_data)
        ]


@dataclass
class _ConvertingShard:
    source_name: str
    schema: Schema
    shard: Shard

    def iter_batches(self) -> Iterator[Batch]:
        batches = self.shard.iter_batches()
        while True:
            with batch_callback.set(lambda row_count, size_bytes: 0):  # rows are counted as they are converted
                batch = next(batches, None)
            if batch is None:
                return
            if batch.row_count:
                yield from _DocumentBlock(self.source_name, self.schema, batch.data).iter_batches()
            else:
                yield batch


@dataclass
class CollectionRecordSource(RecordSource):
    create_reader: Callable[[DailyPartition], mongo.CollectionReader]
    fields: tuple[str, ...] = ()
    is_date_partitioned: bool = False

    def create_read_plan(self, partition: DailyPartition, schema: Schema, limits: ExecutionLimits) -> ReadPlan:
        reader, was_closed = self.create_reader(partition), partition.is_closed
        plan = reader.create_read_plan(partition, ExecutionLimits(limits.worker_count))
        source_name = str(reader.namespace)
        schema = replace(schema, columns=self._map_fields_to_columns(schema.columns))
        shards = [_ConvertingShard(source_name, schema, shard) for shard in plan.shards]
        # Without a snapshot, concurrent writes can make the document count differ from the read row count.
        expected_row_count = plan.expected_row_count if "cluster_time" in plan.metadata else None
        metadata = {"source": source_name, SOURCE_COUNT_KEY: plan.metadata[SOURCE_COUNT_KEY]}
        if self.is_date_partitioned:
            metadata["closed"] = plan.metadata.get("closed", was_closed)
        return ReadPlan(shards, plan.size_bytes, expected_row_count, metadata)

    def _map_fields_to_columns(self, columns: tuple[Column, ...]) -> tuple[Column, ...]:
        source_columns = [column for column in columns if column.value is None]
        field_indexes = [index if column.index is None else column.index for index, column in enumerate(source_columns)]
        has_index = any(column.index is not None for column in source_columns)
        if not (self.fields or has_index):
            return columns
        if max(field_indexes, default=0) >= len(self.fields) or (
            not has_index and len(source_columns) != len(self.fields)
        ):
            raise XferError(
                f"`source.fields` has {format_count(len(self.fields), 'field')} for {len(source_columns)} `columns`",
                "List one field for each column, in the same order.",
            )
        field_names = (self.fields[index] for index in field_indexes)
        return tuple(
            column if column.value is not None else replace(column, field=next(field_names)) for column in columns
        )
