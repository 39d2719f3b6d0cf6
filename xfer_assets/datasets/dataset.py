"""A dataset in an object store: one data file per partition, with a consistent manifest.

A partition's directory is `<destination>/<name>/<asset>/dt=<day>/`. The manifest is named after the upload id
and written before the data is committed, so every visible data file has one. Older manifests are deleted afterwards.
"""

import hashlib
import re
import secrets
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import partial

from xfer_assets.datasets.manifest import Block, Manifest
from xfer_assets.datasets.stored_partition import (
    MANIFEST_NAME_PATTERN,
    PREVIOUS_FILE_NAME,
    StoredPartition,
    get_validated_write_result,
    is_data_file,
    resolve_partition,
)
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.engine.pool import run_shards
from xfer_assets.engine.progress import ProgressTracker
from xfer_assets.engine.shards import Batch, Shard
from xfer_assets.engine.stream import ReadPlan
from xfer_assets.engine.write_result import WriteResult, get_utc_timestamp
from xfer_assets.errors import CorruptPartitionError, MissingPartitionError
from xfer_assets.formats.base import EncodedBatch, FileFormat
from xfer_assets.formats.compression import COMPRESSION_CODECS
from xfer_assets.formats.parquet import ParquetFormat
from xfer_assets.stores.objects import FileInfo, StoragePath, Upload

DELIVERY_LOG_FILE_NAME = "_mail.json"
_HIDDEN_FILE_PATTERN = re.compile(
    rf"{MANIFEST_NAME_PATTERN.pattern}|{PREVIOUS_FILE_NAME}|{re.escape(DELIVERY_LOG_FILE_NAME)}|_upload-\w+"
)
_BLOCK_BYTES = 1 << 20


@dataclass
class MergePlan(ReadPlan):
    """A plan that depends on the partition that it replaces.

    If that partition exists, `Dataset.write` writes the shards of each plan that `merge_with` yields, instead of
    `shards`. It consumes each plan completely before it requests the next.
    """

    merge_with: Callable[[StoredPartition], Generator[ReadPlan]] = field(kw_only=True)


@dataclass(frozen=True)
class Dataset:
    """`root` is `<destination>/<name>/<asset>`; data files are named `<name>.<extension>`."""

    root: StoragePath

    def get_partition_directory(self, partition: DailyPartition) -> StoragePath:
        return self.root / f"dt={partition}"

    def list_partition_keys(self) -> list[str]:
        """Return the keys of the partitions that have a directory."""
        directory_names = (directory.name for directory in self.root.list_directory()[1])
        return [directory_name[3:] for directory_name in directory_names if _is_partition_directory(directory_name)]

    def find_partition(self, partition: DailyPartition) -> StoredPartition | None:
        """Return the committed partition, or None. Raise `CorruptPartitionError` as `resolve_partition` does."""
        return resolve_partition(self.get_partition_directory(partition).list_directory()[0], partition)

    def find_latest_partition(self, last_partition: DailyPartition) -> StoredPartition | None:
        """Return the newest committed partition up to `last_partition`. Raise `CorruptPartitionError` if corrupt."""
        partition_keys = sorted((key for key in self.list_partition_keys() if key <= last_partition.key), reverse=True)
        partitions = (DailyPartition.from_key(key, last_partition.timezone) for key in partition_keys)
        return next(filter(None, map(self.find_partition, partitions)), None)

    def list_files_by_partition(self) -> dict[str, list[FileInfo]]:
        """Return the dataset's files by partition key, from one recursive listing (one request per 1,000 files)."""
        files_by_key: dict[str, list[FileInfo]] = {}
        for file_info in self.root.walk_files():
            directory = file_info.location.parent
            if directory.parent == self.root and _is_partition_directory(directory.name):
                files_by_key.setdefault(directory.name[3:], []).append(file_info)
        return files_by_key

    def get_partition(self, partition: DailyPartition) -> StoredPartition:
        if stored_partition := self.find_partition(partition):
            return stored_partition
        raise MissingPartitionError(
            f"Partition {partition} has no committed manifest in {self.get_partition_directory(partition)}",
            "Materialize it first.",
        )

    def get_write_result(self, partition: DailyPartition) -> WriteResult | None:
        return get_validated_write_result(self.find_partition(partition))

    def get_reader_window_days(self) -> int:
        return 1  # reports read only collections

    def delete_partition(self, partition: DailyPartition) -> bool:
        """Delete the data file of `partition`, then its hidden files. Return whether a data file existed.

        Files of other programs are not deleted. Raise `CorruptPartitionError`, and delete nothing, if no manifest
        matches the data file.
        """
        directory, data_file_prefix = self.get_partition_directory(partition), f"{self.root.parent.name}."
        files = directory.list_directory()[0]
        hidden_files = [file_info for file_info in files if _HIDDEN_FILE_PATTERN.fullmatch(file_info.location.name)]
        data_files = [file_info for file_info in files if file_info.location.name.startswith(data_file_prefix)]
        if stored_partition := resolve_partition(hidden_files + data_files, partition):
            stored_partition.validate_file_unmodified()
            directory.abort_pending_uploads()
            stored_partition.data_file.location.delete_file()
        for file_info in hidden_files:
            file_info.location.delete_file()
        directory.delete_empty_directory()
        return bool(stored_partition)

    def write(
        self,
        partition: DailyPartition,
        plan: ReadPlan,
        file_format: FileFormat,
        compression: str,
        tracker: ProgressTracker,
    ) -> WriteResult:
        """Replace `partition` atomically. A crash at any point preserves the last committed copy.

        Other pending uploads are aborted: a crashed run's are deleted, and an active run fails at its next write.
        A manifest that was listed before the abort can therefore never become current. The abort follows the start of
        this upload, so of two writers that read the same stored version, at most one commits.
        """
        file_format = file_format.resolve_from_metadata(plan.metadata)
        base_name = f"{self.root.parent.name}.{file_format.name}"
        target_path = self.get_partition_directory(partition) / (base_name + COMPRESSION_CODECS[compression].suffix)
        existing_files = target_path.parent.list_directory()[0]
        previous_result = stored_partition = None
        if any(map(is_data_file, existing_files)):
            previous_result = WriteResult(partition.key, str(target_path))  # with no hash, unless a manifest is found
        with suppress(CorruptPartitionError):
            if stored_partition := resolve_partition(existing_files, partition):
                previous_result = stored_partition.manifest.write_result

        upload_id = secrets.token_hex(8)
        write_result = plan.create_write_result(partition, str(target_path))
        encode_shard = partial(_encode_shard, file_format, compression)
        upload = target_path.start_upload(
            upload_id, plan.size_bytes + sum(file_info.size_bytes for file_info in existing_files)
        )
        try:
            upload.abort_other_uploads()
            with closing(_run_plan(encode_shard, plan, stored_partition, tracker)) as batches:
                header = _compress_batch(Batch(file_format.encode_header(), 0), compression)
                max_merged_bytes = 0 if isinstance(file_format, ParquetFormat) else _BLOCK_BYTES
                blocks = _upload_batches(
                    header, file_format.assemble_file(batches), upload, write_result, max_merged_bytes
                )
            plan.validate_before_commit(write_result, previous_result)
            upload.flush_data()
            write_result.finished_at = get_utc_timestamp()
            manifest = Manifest(write_result, target_path.name, file_format, compression, blocks)
            (target_path.parent / f"_manifest-{upload_id}.json").write(manifest.to_json())
            # The file name depends on `compression`. A listing must never have both files, nor a crash lose both.
            other_codec_file_names = {base_name + codec.suffix for codec in COMPRESSION_CODECS.values()} - {
                target_path.name
            }
            superseded_paths = [
                file_info.location for file_info in existing_files if file_info.location.name in other_codec_file_names
            ]
            for superseded_path in superseded_paths:
                superseded_path.move_file(target_path.parent / PREVIOUS_FILE_NAME)
            upload.commit()
        except BaseException:
            upload.abort_upload()
            raise

        file_names = {file_info.location.name for file_info in existing_files} | (
            {PREVIOUS_FILE_NAME} if superseded_paths else set()
        )
        for file_name in sorted(file_names):
            if file_name == PREVIOUS_FILE_NAME or MANIFEST_NAME_PATTERN.fullmatch(file_name):
                (target_path.parent / file_name).delete_file()
        return write_result


def _is_partition_directory(directory_name: str) -> bool:
    with suppress(ValueError):
        return directory_name == f"dt={DailyPartition.from_key(directory_name[3:])}"
    return False


_CompressedBatch = tuple[Batch, int]  # compressed rows, and their size before compression


def _compress_batch(batch: Batch, compression: str) -> _CompressedBatch:
    compressed_data = COMPRESSION_CODECS[compression].compress(batch.data)
    return replace(batch, data=compressed_data), len(batch.data)


def _encode_shard(file_format: FileFormat, compression: str, shard: Shard) -> Iterator[_CompressedBatch]:
    for batch in shard.iter_batches():
        encoded_batch = batch if isinstance(batch, EncodedBatch) else file_format.encode(batch)
        yield _compress_batch(
            replace(encoded_batch, statistics=batch.statistics or encoded_batch.statistics), compression
        )


def _run_plan[R](
    task: Callable[[Shard], Iterable[R]],
    plan: ReadPlan,
    stored_partition: StoredPartition | None,
    tracker: ProgressTracker,
) -> Generator[R]:
    if not (stored_partition and isinstance(plan, MergePlan)):
        yield from run_shards(task, plan.shards, tracker, plan.size_bytes)
        return
    with closing(plan.merge_with(stored_partition)) as merge_plans:
        for merge_plan in merge_plans:
            yield from run_shards(task, merge_plan.shards, tracker, merge_plan.size_bytes)


def _upload_batches(
    header: _CompressedBatch,
    batches: Iterable[_CompressedBatch],
    upload: Upload,
    write_result: WriteResult,
    max_merged_bytes: int,
) -> list[Block]:
    """Upload `batches` and update `write_result`. Batches are merged into blocks of up to `max_merged_bytes`."""
    digest, blocks = hashlib.sha256(), list[Block]()

    def upload_batch(batch: Batch, uncompressed_bytes: int) -> None:
        upload.write(batch.data)
        digest.update(batch.data)
        write_result.add_batch(batch.row_count, len(batch.data), batch.counters, batch.statistics)
        block = Block(len(batch.data), uncompressed_bytes, batch.row_count)
        if blocks and blocks[-1].row_count and blocks[-1].uncompressed_bytes + uncompressed_bytes <= max_merged_bytes:
            block = Block(*map(sum, zip(blocks.pop(), block, strict=True)))
        blocks.append(block)

    if header[1]:
        upload_batch(*header)
    for batch, uncompressed_bytes in batches:
        if uncompressed_bytes:
            upload_batch(batch, uncompressed_bytes)
        else:
            write_result.add_batch(batch.row_count, 0, batch.counters, batch.statistics)
    if not blocks:
        upload_batch(*header)  # an empty partition is still a valid gzip or zstd file
    write_result.sha256 = digest.hexdigest()
    return blocks
