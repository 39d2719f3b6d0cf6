"""Record source of random rows. The seed derives from the partition, so a rerun generates the same rows."""

import random
import string
from base64 import b64encode
from dataclasses import dataclass

import orjson

from xfer_assets.codec.json_encoder import format_iso_datetime
from xfer_assets.codec.row_converter import get_row_converter
from xfer_assets.codec.schema import ConvertedRow, Schema
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.engine.progress import ExecutionLimits
from xfer_assets.engine.stream import ReadPlan
from xfer_assets.errors import XferError, format_count
from xfer_assets.pipelines.load.source import RecordBlock, RecordLocation, RecordSource

_BLOCK_BYTES = 1 << 20
_ESTIMATED_FIELD_BYTES = 24
_ALPHANUMERIC_CHARACTERS = string.ascii_letters + string.digits


@dataclass(frozen=True)
class RandomField:
    """`low` and `high` bound a number, a date's epoch milliseconds or a string's length.

    For a bool, they are the weights of false and true.
    """

    type: str
    low: int
    high: int

    def generate_text(self, rng: random.Random) -> str:
        if self.type == "bool":
            return str(rng.uniform(0, self.low + self.high or 1) > self.low)
        if self.type == "double":
            return repr(rng.uniform(self.low, self.high))
        number = rng.randint(self.low, self.high)
        if self.type in ("long", "date"):
            return str(number) if self.type == "long" else format_iso_datetime(number).decode()
        random_string = "".join(rng.choices(_ALPHANUMERIC_CHARACTERS, k=number))
        return random_string if self.type == "string" else b64encode(random_string.encode()).decode()


@dataclass(frozen=True)
class _GeneratedBlock(RecordBlock):
    partition: DailyPartition
    schema: Schema
    random_fields: tuple[RandomField, ...]
    row_indexes: range

    def _generate_columns(self) -> list[list[str]]:
        rng = random.Random(f"{self.partition}/{self.row_indexes.start}")
        return [[random_field.generate_text(rng) for _ in self.row_indexes] for random_field in self.random_fields]

    def convert_rows(self) -> list[ConvertedRow]:
        return get_row_converter(self.schema).convert_text_columns(self._generate_columns(), len(self.row_indexes))

    def get_record_locations(self) -> list[RecordLocation]:
        rows = zip(self.row_indexes, *self._generate_columns(), strict=True)
        return [
            RecordLocation("the generated rows", row_index + 1, orjson.dumps(field_texts).decode())
            for row_index, *field_texts in rows
        ]


@dataclass
class GeneratedRecordSource(RecordSource):
    row_count: int
    random_fields: tuple[RandomField, ...]

    def create_read_plan(self, partition: DailyPartition, schema: Schema, limits: ExecutionLimits) -> ReadPlan:
        random_column_count = sum(column.value is None for column in schema.columns)
        if not schema.columns or random_column_count != len(self.random_fields):
            raise XferError(
                f"`source.random` has {format_count(len(self.random_fields), 'entry', 'entries')} for "
                f"{random_column_count} `columns`",
                "List the columns, and set either a `value` or a `source.random` entry for each.",
            )
        row_bytes = sum(_ESTIMATED_FIELD_BYTES + len(column.value or "") for column in schema.columns)
        row_bytes += sum(
            random_field.high for random_field in self.random_fields if random_field.type in ("string", "bytes")
        )
        rows_per_block, row_indexes = 1 + _BLOCK_BYTES // row_bytes, range(self.row_count)
        blocks = (
            _GeneratedBlock(partition, schema, self.random_fields, row_indexes[index : index + rows_per_block])
            for index in row_indexes[::rows_per_block]
        )
        return ReadPlan(blocks, row_bytes * self.row_count, self.row_count)
