"""A committed partition in an object store: its resolution from a listing, its validation and its shards."""

import hashlib
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING

from xfer_assets.datasets.manifest import Block, CorruptManifestError, Manifest
from xfer_assets.datasets.replacement import INHERITED_KEYS
from xfer_assets.engine.batching import batch_by_size
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.engine.progress import record_batch
from xfer_assets.engine.shards import Batch
from xfer_assets.engine.stream import ReadPlan
from xfer_assets.engine.write_result import WriteResult
from xfer_assets.errors import CorruptPartitionError, NotFoundError, XferError
from xfer_assets.formats.base import FileFormat
from xfer_assets.formats.compression import COMPRESSION_CODECS
from xfer_assets.formats.parquet import ParquetFormat, read_row_group
from xfer_assets.stores.objects import FileInfo
from xfer_assets.stores.objects.base import BucketPath

if TYPE_CHECKING:
    import pyarrow as pa

MANIFEST_NAME_PATTERN = re.compile(r"_manifest-(\w+)\.json")
PREVIOUS_FILE_NAME = "_replaced"
_DECODED_BATCH_BYTES = 1 << 20
_SHARD_BYTES = 8 << 20
_MIN_SHARD_COUNT = 16
_COMMIT_DELAY = timedelta(seconds=2)


@dataclass(frozen=True)
class FileShard:
    """A shard of a stored partition: consecutive blocks of its file."""

    data_file: FileInfo
    format: FileFormat
    compression: str
    start_offset: int
    blocks: list[Block]

    def iter_compressed_blocks(self) -> Iterator[tuple[Block, bytes]]:
        compressed_range = self.data_file.read(self.start_offset, sum(block.compressed_bytes for block in self.blocks))
        offset = 0
        for block in self.blocks:
            yield block, compressed_range[offset : (offset := offset + block.compressed_bytes)]

    def iter_decompressed_blocks(self) -> Iterator[bytes]:
        """Yield the rows of each block, decompressed and still in the file's format."""
        for _, decompressed_block in self._iter_blocks():
            yield decompressed_block

    def iter_batches(self) -> Iterator[Batch]:
        for block, decompressed_block in self._iter_blocks():
            batch = self._apply_decoder(self.format.decode, decompressed_block)
            validate_manifest_value("block row count", self.data_file, batch.row_count, block.row_count)
            record_batch(batch.row_count, len(batch.data))
            yield batch

    def count_block_rows(self, block: Block, compressed_block: bytes) -> int:
        """Decompress `block`, from `iter_compressed_blocks`, and return its actual row count."""
        decompressed_block = self._apply_decoder(COMPRESSION_CODECS[self.compression].decompress, compressed_block)
        return self._apply_decoder(self.format.count_rows, decompressed_block) if block.row_count else 0

    def _iter_blocks(self) -> Iterator[tuple[Block, bytes]]:
        for block, compressed_block in self.iter_compressed_blocks():
            if block.row_count:
                decompressed_block = self._apply_decoder(
                    COMPRESSION_CODECS[self.compression].decompress, compressed_block
                )
                validate_manifest_value(
                    "uncompressed block size", self.data_file, len(decompressed_block), block.uncompressed_bytes
                )
                yield block, decompressed_block

    def _apply_decoder[T](self, decoder: Callable[[bytes], T], encoded_data: bytes) -> T:
        with self._translate_decoding_errors():
            return decoder(encoded_data)

    @contextmanager
    def _translate_decoding_errors(self) -> Iterator[None]:
        try:
            yield
        except XferError as error:
            raise CorruptPartitionError(
                f"Cannot read {self.data_file.location}: {error.message}", error.hint or "Rerun the partition."
            ) from None


@dataclass(frozen=True)
class RowGroupShard(FileShard):
    """One block of a Parquet file: a row group, which is decoded with the file's footer."""

    format: ParquetFormat
    row_group_index: int
    footer_bytes: int

    def iter_record_batches(self) -> Iterator[pa.RecordBatch]:
        for block, compressed_block in self.iter_compressed_blocks():
            yield from self._decode_row_group(block, compressed_block)

    def iter_batches(self) -> Iterator[Batch]:
        for batch in map(self.format.restore_documents, self.iter_record_batches()):
            record_batch(batch.row_count, len(batch.data))
            yield batch

    def count_block_rows(self, block: Block, compressed_block: bytes) -> int:
        return sum(map(len, self._decode_row_group(block, compressed_block)))

    def _decode_row_group(self, block: Block, compressed_block: bytes) -> Iterator[pa.RecordBatch]:
        if not block.row_count:
            return
        footer, row_count = self.data_file.read(self.data_file.size_bytes - self.footer_bytes), 0
        batch_row_count = 1 + block.row_count * _DECODED_BATCH_BYTES // max(
            _DECODED_BATCH_BYTES, block.uncompressed_bytes
        )
        with self._translate_decoding_errors():
            for batch in read_row_group(
                footer, self.row_group_index, compressed_block, self.start_offset, batch_row_count
            ):
                row_count += len(batch)
                yield batch
        validate_manifest_value("block row count", self.data_file, row_count, block.row_count)


@dataclass(frozen=True)
class StoredPartition:
    manifest: Manifest
    data_file: FileInfo
    manifest_file: FileInfo

    def validate_file_unmodified(self) -> None:
        """Compare the SHA-256 with the manifest, if the listing suggests that the file was rewritten."""
        is_in_bucket = isinstance(self.data_file.location, BucketPath)
        modification_delay = self.data_file.modified_at - self.manifest_file.modified_at
        # Data files are multipart uploads, whose ETag ends in "-<part count>", completed just after the manifest.
        if modification_delay > _COMMIT_DELAY * is_in_bucket or (is_in_bucket and "-" not in self.data_file.version):
            self.validate_checksum()

    def validate_checksum(self) -> None:
        """Hash the file, unless the store confirms that it is the upload that the manifest is named after."""
        if f"_manifest-{self.data_file.location.get_upload_id()}.json" != self.manifest_file.location.name:
            self.validate_sha256()

    def validate_sha256(self) -> None:
        expected = self.manifest.write_result.sha256
        validate_manifest_value("SHA-256", self.data_file, _compute_sha256(self.data_file), expected)

    def create_shards(self) -> list[FileShard]:
        manifest, start_offset, shards = self.manifest, 0, list[FileShard]()
        if isinstance(manifest.format, ParquetFormat):
            for block_index, block in enumerate(manifest.blocks):
                footer_bytes = manifest.blocks[-1].compressed_bytes
                shards.append(
                    RowGroupShard(
                        self.data_file,
                        manifest.format,
                        manifest.compression,
                        start_offset,
                        [block],
                        block_index,
                        footer_bytes,
                    )
                )
                start_offset += block.compressed_bytes
            return shards
        shard_bytes = min(_SHARD_BYTES, self.uncompressed_bytes // _MIN_SHARD_COUNT)
        for blocks in batch_by_size(manifest.blocks, shard_bytes, lambda block: block.uncompressed_bytes):
            shards.append(FileShard(self.data_file, manifest.format, manifest.compression, start_offset, blocks))
            start_offset += sum(block.compressed_bytes for block in blocks)
        return shards

    @property
    def uncompressed_bytes(self) -> int:
        return sum(block.uncompressed_bytes for block in self.manifest.blocks)

    def create_read_plan(self) -> ReadPlan:
        write_result = self.manifest.write_result
        metadata = {key: value for key, value in write_result.metadata.items() if key in INHERITED_KEYS}
        metadata["made_from"] = write_result.sha256
        return ReadPlan(
            self.create_shards(), self.uncompressed_bytes, expected_row_count=write_result.row_count, metadata=metadata
        )


def resolve_partition(files: list[FileInfo], partition: DailyPartition) -> StoredPartition | None:
    """Return the committed data file in `files` with its manifest, or None if there is no data file.

    Raise `CorruptPartitionError` if no manifest has the file's size and the key of `partition`.
    """
    files_by_name = {file_info.location.name: file_info for file_info in files}
    manifests = []
    corruption_error: CorruptPartitionError | None = None
    for file_name, file_info in files_by_name.items():
        if MANIFEST_NAME_PATTERN.fullmatch(file_name):
            try:
                manifests.append((Manifest.from_json(file_info.location.read(), file_info.location), file_info))
            except NotFoundError:  # superseded since it was listed
                return resolve_partition(file_info.location.parent.list_directory()[0], partition)
            except CorruptManifestError as error:
                corruption_error = error
    data_files = [file_info for file_info in files if is_data_file(file_info)]
    candidates = [
        StoredPartition(manifest, files_by_name[file_name], manifest_file)
        for manifest, manifest_file in manifests
        if (file_name := manifest.file_name if data_files else PREVIOUS_FILE_NAME) in files_by_name
    ]
    for stored_partition in candidates:
        try:
            write_result = stored_partition.manifest.write_result
            validate_manifest_value(
                "file size in bytes",
                stored_partition.data_file,
                stored_partition.data_file.size_bytes,
                write_result.size_bytes,
            )
            validate_manifest_value("partition", stored_partition.data_file, write_result.partition_key, partition.key)
            if len(manifests) > 1 or corruption_error:  # only after a crash or a race
                stored_partition.validate_checksum()
            return stored_partition
        except CorruptPartitionError as error:
            corruption_error = corruption_error or error
    if corruption_error:
        raise corruption_error
    if data_files:
        raise CorruptPartitionError(f"No manifest matches {data_files[0].location}", "Rerun the partition.")
    return None


def get_validated_write_result(stored_partition: StoredPartition | None) -> WriteResult | None:
    if not stored_partition:
        return None
    stored_partition.validate_file_unmodified()
    return stored_partition.manifest.write_result


def is_data_file(file_info: FileInfo) -> bool:
    return not file_info.location.name.startswith(("_", "."))


def validate_manifest_value(field_name: str, data_file: FileInfo, actual: object, expected: object) -> None:
    if actual != expected:
        raise CorruptPartitionError(
            f"{data_file.location} is corrupt: expected {field_name} {expected}, got {actual}", "Rerun the partition."
        )


def _compute_sha256(file_info: FileInfo) -> str:
    digest = hashlib.sha256()
    for start_offset in range(0, file_info.size_bytes, _SHARD_BYTES):
        digest.update(file_info.read(start_offset, _SHARD_BYTES))
    return digest.hexdigest()
