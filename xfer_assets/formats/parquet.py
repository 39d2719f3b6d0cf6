"""Parquet: workers encode Arrow buffers, and one writer assembles them into row groups, which are the blocks.

pyarrow is imported on first use, because workers that only encode do not use it.
"""

import io
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

from xfer_assets.codec.arrow_encoder import encode_arrow_buffers
from xfer_assets.codec.column_types import EMPTY_SCHEMA, ColumnType
from xfer_assets.engine.shards import Batch
from xfer_assets.errors import XferError
from xfer_assets.formats.base import FileFormat

if TYPE_CHECKING:
    import pyarrow as pa

ROW_GROUP_BYTES = 32 << 20  # the size of a row group's Arrow buffers: about 100,000 typical rows
_MAX_ROW_GROUP_ROW_COUNT = 1 << 20
_MAGIC = b"PAR1"


@dataclass(frozen=True)
class ParquetFormat(FileFormat):
    """Encoded rows are the buffers of `encode_arrow_buffers`. The file compresses its own pages."""

    name = "parquet"

    schema: ColumnType = EMPTY_SCHEMA

    def to_settings(self) -> dict[str, Any]:
        return {"schema": self.schema.to_dict()}

    @classmethod
    def from_settings(cls, settings: dict[str, Any]) -> Self:
        return cls(ColumnType.from_dict(settings["schema"]))

    def encode(self, batch: Batch) -> Batch:
        return replace(batch, data=encode_arrow_buffers(batch.data, self.schema)[0])

    def decode(self, data: bytes) -> Batch:
        from xfer_assets.formats.arrow_batches import build_arrow_schema, build_record_batch

        return self.restore_documents(build_record_batch(data, build_arrow_schema(self.schema)))

    def count_rows(self, data: bytes) -> int:
        return int.from_bytes(data[:8], "little")  # the length of the first column

    def restore_documents(self, record_batch: pa.RecordBatch) -> Batch:
        from xfer_assets.formats.arrow_documents import restore_documents

        return Batch(restore_documents(record_batch, self.schema), record_batch.num_rows)

    def assemble_file(self, batches: Iterable[tuple[Batch, int]]) -> Iterator[tuple[Batch, int]]:
        import pyarrow as pa
        import pyarrow.parquet as pq

        from xfer_assets.formats.arrow_batches import build_arrow_schema, build_record_batch

        arrow_schema, sink = build_arrow_schema(self.schema), _ChunkSink()
        pending_batches: list[pa.RecordBatch] = []
        row_count = size_bytes = 0

        def write_row_group() -> tuple[Batch, int]:
            writer.write_table(pa.Table.from_batches(pending_batches), row_group_size=row_count)
            pending_batches.clear()
            return Batch(sink.pop_data(), row_count), size_bytes

        memory_pool = pa.system_memory_pool()  # the default pool retains freed memory
        with pq.ParquetWriter(
            sink, arrow_schema, compression="zstd", write_page_checksum=True, memory_pool=memory_pool
        ) as writer:
            for batch, _ in batches:
                yield Batch(b"", 0, batch.counters, batch.statistics), 0
                if batch.row_count:
                    pending_batches.append(build_record_batch(batch.data, arrow_schema))
                    row_count, size_bytes = row_count + batch.row_count, size_bytes + len(batch.data)
                if size_bytes >= ROW_GROUP_BYTES or row_count >= _MAX_ROW_GROUP_ROW_COUNT:
                    yield write_row_group()
                    row_count = size_bytes = 0
            if row_count:
                yield write_row_group()
        footer = sink.pop_data()
        yield Batch(footer, 0), len(footer)


def read_row_group(
    footer: bytes, row_group_index: int, row_group_data: bytes, start_offset: int, batch_row_count: int
) -> Iterator[pa.RecordBatch]:
    """Decode a row group from `row_group_data`, the file's bytes at `start_offset`, and verify its page checksums."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        metadata = pq.read_metadata(pa.BufferReader(_MAGIC + footer))
        file_range = _FileRange(row_group_data, start_offset)
        parquet_file = pq.ParquetFile(file_range, metadata=metadata, pre_buffer=False, page_checksum_verification=True)
        yield from parquet_file.iter_batches(batch_row_count, [row_group_index], use_threads=False)
    except (pa.ArrowException, OSError, ValueError) as error:
        raise XferError(
            f"The Parquet data is corrupt (row group {row_group_index}: {' '.join(str(error).split())})"
        ) from None


class _ChunkSink(io.RawIOBase):
    """A file that buffers written data until `pop_data`."""

    def __init__(self) -> None:
        self._buffer = io.BytesIO()

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        return self._buffer.write(data)

    def pop_data(self) -> bytes:
        buffer, self._buffer = self._buffer, io.BytesIO()
        return buffer.getvalue()


class _FileRange(io.BytesIO):
    """The bytes of a file from `start_offset`, addressed by the offsets of the whole file."""

    def __init__(self, data: bytes, start_offset: int) -> None:
        super().__init__(data)
        self._start_offset = start_offset

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        super().seek(max(0, offset - self._start_offset) if whence == io.SEEK_SET else offset, whence)
        return self.tell()

    def tell(self) -> int:
        return super().tell() + self._start_offset
