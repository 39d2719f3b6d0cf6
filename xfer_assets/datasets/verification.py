"""`xfer verify`: the partition states of stored datasets, with every file read in full."""

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from xfer_assets.datasets.coverage import OUTPUTS_KEY
from xfer_assets.datasets.dataset import Dataset
from xfer_assets.datasets.partition_state import PartitionRules, PartitionState, PartitionStatus, get_partition_status
from xfer_assets.datasets.stored_partition import (
    MANIFEST_NAME_PATTERN,
    FileShard,
    StoredPartition,
    is_data_file,
    resolve_partition,
    validate_manifest_value,
)
from xfer_assets.engine.concurrency import SMALL_OBJECT_BYTES, map_concurrently
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.engine.pool import run_shards
from xfer_assets.engine.progress import ExecutionLimits, ProgressTracker
from xfer_assets.engine.write_result import WriteResult
from xfer_assets.errors import CorruptPartitionError, NotFoundError
from xfer_assets.stores.objects import FileInfo, StoragePath

_SOURCE_ASSET = "raw"  # the other assets of an export are derived from it
_DERIVED_ASSETS = ("ndjson", "parquet")
_EXPORT_OUTPUTS = (*_DERIVED_ASSETS, "changes")


class _NoPartitionError(NotFoundError):
    """A root directory contains no stored partition."""


def verify_partitions(
    root: StoragePath, partition: DailyPartition | None = None, *, may_have_members: bool = True
) -> Iterator[tuple[str, DailyPartition, PartitionStatus]]:
    """Yield the asset name, partition and status of each partition under `root`, or only of `partition`.

    `root` is `<destination>/<name>` or the directory of one asset. If `may_have_members`, it may also be a database
    export, which has a subdirectory for each collection.

    The assets of an export must have the same partitions and, if it is dated, no gap between them. An output may
    have been added or removed, so it is checked from its own first partition to its last, and wherever the manifest
    of `raw` lists it.
    """
    directories = root.list_directory()[1]
    if any(directory.name.startswith("dt=") for directory in directories):
        directories = [root]
    listings = {
        directory.name: {
            key: files
            for key, files in Dataset(directory).list_files_by_partition().items()
            if _has_data_file_or_manifest(files)
        }
        for directory in sorted(directories, key=lambda directory: directory.name != _SOURCE_ASSET)
        if not directory.name.startswith("_")
    }
    stored_keys = {key for listing in listings.values() for key in listing}
    if not stored_keys and may_have_members and directories != [root]:
        has_partitions = False
        for member_name in listings:  # the collections of a database export
            with suppress(_NoPartitionError):
                for asset_name, member_partition, status in verify_partitions(
                    root / member_name, partition, may_have_members=False
                ):
                    has_partitions = True
                    yield f"{member_name}/{asset_name}", member_partition, status
        if has_partitions:
            return
    if not stored_keys or (partition and partition.key not in stored_keys):
        raise _NoPartitionError(
            f"No stored partition{f' {partition}' if partition else ''} exists under {root}",
            "Specify <destination>/<name>, as in s3://lake/exports/orders.",
        )
    is_export = _SOURCE_ASSET in listings or (
        directories != [root]
        and any(_is_derived_dataset(listings.get(asset_name, {})) for asset_name in _DERIVED_ASSETS)
    )
    if is_export:
        listings = {_SOURCE_ASSET: {}} | listings
    source_statuses: dict[DailyPartition, PartitionStatus] = {}
    for asset_name in dict.fromkeys([*listings, *(_EXPORT_OUTPUTS if is_export and directories != [root] else ())]):
        listing = listings.get(asset_name, {})
        partition_keys = stored_keys if is_export else set(listing)
        if asset_name != _SOURCE_ASSET:
            first_key, last_key = min(listing, default=""), max(listing, default="")
            partition_keys = {key for key in partition_keys if first_key <= key <= last_key}
            partition_keys |= _find_expected_keys(asset_name, bool(listing), source_statuses)
        partition_keys = partition_keys & {partition.key} if partition else partition_keys
        if not partition_keys:
            continue
        partitions = list(map(DailyPartition.from_key, sorted(partition_keys)))
        statuses = dict(zip(partitions, _verify_dataset(listing, partitions, source_statuses), strict=True))
        if asset_name == _SOURCE_ASSET:
            source_statuses = statuses
        # Only dated exports record "closed". A past date has no snapshot to export, and a report may be weekly.
        if any(status.write_result and "closed" in status.write_result.metadata for status in source_statuses.values()):
            partitions = partitions[0].get_range(partitions[-1])
        for checked_partition in partitions:
            yield (
                asset_name,
                checked_partition,
                statuses.get(checked_partition, PartitionStatus(PartitionState.MISSING)),
            )


def _find_expected_keys(
    output_name: str, has_partitions: bool, source_statuses: dict[DailyPartition, PartitionStatus]
) -> set[str]:
    """Return the keys whose `raw` manifest lists `output_name`, unless it was removed from `outputs` and deleted."""
    source_results = [status.write_result for status in source_statuses.values() if status.write_result]
    results_with_output = [
        write_result for write_result in source_results if output_name in write_result.metadata.get(OUTPUTS_KEY, ())
    ]
    is_output_configured = (
        bool(source_results)
        and max(source_results, key=lambda write_result: write_result.started_at) in results_with_output
    )
    return {
        write_result.partition_key for write_result in results_with_output if has_partitions or is_output_configured
    }


def _is_derived_dataset(listing: dict[str, list[FileInfo]]) -> bool:
    for key, files in listing.items():
        with suppress(CorruptPartitionError):
            if stored_partition := resolve_partition(files, DailyPartition.from_key(key)):
                return "made_from" in stored_partition.manifest.write_result.metadata
    return False


def _has_data_file_or_manifest(files: list[FileInfo]) -> bool:
    """Return False for the `files` of an uncommitted first write, which creates only hidden files."""
    return any(
        is_data_file(file_info) or MANIFEST_NAME_PATTERN.fullmatch(file_info.location.name) for file_info in files
    )


def _verify_dataset(
    listing: dict[str, list[FileInfo]],
    partitions: list[DailyPartition],
    source_statuses: dict[DailyPartition, PartitionStatus],
) -> Iterator[PartitionStatus]:
    def get_status(partition: DailyPartition, limits: ExecutionLimits) -> PartitionStatus:
        source_status = source_statuses.get(partition)
        # A missing or corrupt source is reported separately, and the derived file is then the only valid copy.
        upstream = (
            [(_SOURCE_ASSET, PartitionStatus(PartitionState.OK, "", source_status.write_result))]
            if source_status
            else []
        )
        get_write_result = partial(_verify_partition, listing.get(partition.key, []), limits)
        return get_partition_status(partition, get_write_result, PartitionRules(), upstream)

    def get_status_if_small(partition: DailyPartition) -> PartitionStatus | None:
        """Return None unless `partition` is under `SMALL_OBJECT_BYTES`, where request latency dominates."""
        size_bytes = sum(file_info.size_bytes for file_info in listing.get(partition.key, []))
        return get_status(partition, ExecutionLimits(1)) if size_bytes < SMALL_OBJECT_BYTES else None

    for partition, status in zip(partitions, map_concurrently(get_status_if_small, partitions), strict=True):
        yield status or get_status(partition, ExecutionLimits())


def _verify_partition(files: list[FileInfo], limits: ExecutionLimits, partition: DailyPartition) -> WriteResult | None:
    if not (stored_partition := resolve_partition(files, partition)):
        return None
    data_file_names = [file_info.location.name for file_info in files if is_data_file(file_info)]
    if data_file_names != [stored_partition.manifest.file_name]:
        raise CorruptPartitionError(
            f"Expected only {stored_partition.manifest.file_name}, but found {data_file_names or 'no file'}"
        )
    verify_file(stored_partition, limits)
    return stored_partition.manifest.write_result


def verify_file(stored_partition: StoredPartition, limits: ExecutionLimits) -> None:
    """Raise `CorruptPartitionError` unless the file's SHA-256 and row count match its manifest."""
    write_result = stored_partition.manifest.write_result
    digest, row_count = hashlib.sha256(), 0
    for compressed_block, block_row_count in run_shards(
        _count_block_rows,
        stored_partition.create_shards(),
        ProgressTracker(limits),
        stored_partition.uncompressed_bytes,
    ):
        digest.update(compressed_block)
        row_count += block_row_count
    validate_manifest_value("SHA-256", stored_partition.data_file, digest.hexdigest(), write_result.sha256)
    validate_manifest_value("row count", stored_partition.data_file, row_count, write_result.row_count)


def _count_block_rows(shard: FileShard) -> Iterator[tuple[bytes, int]]:
    for block, compressed_block in shard.iter_compressed_blocks():
        yield compressed_block, shard.count_block_rows(block, compressed_block)
