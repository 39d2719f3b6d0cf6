"""The record source interface: a `ReadPlan` whose shards convert blocks of records."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from xfer_assets.codec.counters import collect_counters
from xfer_assets.codec.row_converter import get_row_converter
from xfer_assets.codec.schema import ConvertedRow, Schema
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.engine.progress import ExecutionLimits
from xfer_assets.engine.shards import Batch
from xfer_assets.engine.stream import ReadPlan

FILES_FINGERPRINT_KEY = "files_fingerprint"  # metadata key for the hash of file paths and versions


def apply_columns(schema: Schema, rows: Sequence[ConvertedRow]) -> Sequence[ConvertedRow]:
    """Convert the documents in `rows` to the columns of `schema`. Without columns, return `rows` unchanged."""
    return get_row_converter(schema).convert_documents(rows) if schema.columns else rows


class RecordLocation(NamedTuple):
    """The source position and text of a record. `header` is the file's header line, if any."""

    file_name: str
    line_number: int | None
    text: str
    header: str | None = None


class RecordBlock(ABC):
    """A shard of a few hundred kilobytes of records. It is retained until its rows are written."""

    @property
    def ignored_columns(self) -> tuple[str, ...]:
        """The header names that no configured column reads."""
        return ()

    @property
    def estimated_source_bytes(self) -> int:
        """The size of the block's source data. Decoded text is estimated at one byte per character."""
        return 0

    @abstractmethod
    def convert_rows(self) -> Sequence[ConvertedRow]:
        """Return a BSON document or an error for each record."""

    @abstractmethod
    def get_record_locations(self) -> Sequence[RecordLocation]:
        """Return the location of each record. Called only if the block has a rejected record."""

    def iter_batches(self) -> Iterator[ConvertedBatch]:
        with collect_counters() as counters:
            rows = self.convert_rows()
        documents = [row for row in rows if isinstance(row, bytes)]
        yield ConvertedBatch(b"".join(documents), len(documents), dict(counters), rows=rows, block=self)


@dataclass(frozen=True, kw_only=True)
class ConvertedBatch(Batch):
    """The valid documents of `block`. `rows` has one entry per record, errors included."""

    rows: Sequence[ConvertedRow]
    block: RecordBlock


class RecordSource(ABC):
    @abstractmethod
    def create_read_plan(self, partition: DailyPartition, schema: Schema, limits: ExecutionLimits) -> ReadPlan:
        """Return the read plan of `partition`. Raise if a file or the collection is missing."""
