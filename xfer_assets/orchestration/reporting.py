"""Conversion of write results, progress and errors to Dagster metadata, logs and failures."""

import errno
import logging
import re
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import dagster as dg

from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.engine.progress import ProgressTracker
from xfer_assets.engine.write_result import WriteResult
from xfer_assets.errors import MissingPartitionError, NotFoundError, TransientError, XferError, format_count
from xfer_assets.formats.preview import build_document_preview, infer_field_types

# `xfer run` draws its progress bar from this logger's records.
PROGRESS_LOGGER = logging.getLogger("xfer_assets.progress")
PROGRESS_LOGGER.propagate = False
PROGRESS_LOGGER.addHandler(logging.NullHandler())
_PROGRESS_LOG_INTERVAL_SECONDS = 10
HEARTBEAT_INTERVAL_SECONDS = 60
COLUMN_TYPES_KEY = "column_types"  # in `WriteResult.metadata`: the type name of each column by path
_COLUMN_SCHEMA_KEY = "dagster/column_schema"
# Manifest keys that only later runs read. They are omitted, because they would displace the other keys in the UI.
_INTERNAL_KEY_PATTERN = re.compile(
    r"metadata|made_from|previous_sha256|cluster_id|collection_uuid|crc32|numbered|outputs|unpartitioned|"
    r"recent_updates|backup_versions|key_prefixes|(\w+_)?(settings|checksum|fingerprint|field_tree)"
)


def build_partition_metadata(write_result: WriteResult) -> dict[str, Any]:
    """Return the Dagster metadata of `write_result`. Numbers stay numeric so that the UI can plot them."""
    duration_seconds = max(write_result.duration_seconds, 0.001)
    metadata: dict[str, Any] = {
        key: dg.MetadataValue.md(value) if key == "preview" and isinstance(value, str) else value
        for key, value in (write_result.metadata | write_result.display_metadata).items()
        if value is not None and not _INTERNAL_KEY_PATTERN.fullmatch(key)
    }
    if cluster_time := metadata.get("cluster_time"):
        metadata["cluster_time"] = dg.MetadataValue.timestamp(float(cluster_time["t"]))
    if metadata.get("closed") is False:
        metadata["note"] = "Incomplete: the partition was read before the day ended."
    if column_types := metadata.pop(COLUMN_TYPES_KEY, None):
        metadata[_COLUMN_SCHEMA_KEY] = dg.TableSchema.from_name_type_dict(column_types)
    return {
        # The UI shows the first entries without scrolling.
        **{key: metadata.pop(key) for key in ("summary", "note") if key in metadata},
        "rows": write_result.row_count,
        "bytes": write_result.size_bytes,
        "location": dg.MetadataValue.path(write_result.location),
        **({"preview": metadata.pop("preview")} if "preview" in metadata else {}),
        "seconds": round(duration_seconds, 3),
        "rows_per_second": round(write_result.row_count / duration_seconds),
        "megabytes_per_second": round(write_result.size_bytes / 1e6 / duration_seconds, 2),
        **({"sha256": write_result.sha256} if write_result.sha256 else {}),
        **write_result.counters,
        # Scalars first: a nested value occupies many lines of the UI's table.
        **dict(sorted(metadata.items(), key=lambda entry: isinstance(entry[1], dict | list))),
        "dagster/partition_row_count": write_result.row_count,
    }


def build_preview_metadata(documents: list[bytes], row_count: int) -> dict[str, Any]:
    """Return the preview and column schema of `documents`, the first rows of a partition of `row_count` rows.

    The UI shows the cells of a table as text, whereas it would render the URLs in escaped Markdown as links.
    """
    header, *rows = build_document_preview(documents)
    if not header:
        return {}
    column_description = f"In the first {format_count(len(documents), 'row')}" if len(documents) < row_count else None
    columns_by_name = {
        column_name: dg.TableColumn(column_name, type_name, column_description)
        for column_name, type_name in infer_field_types(documents).items()
    }
    records = [dg.TableRecord(dict(zip(header, row, strict=True))) for row in rows]
    preview_columns = [
        columns_by_name.get(column_name, dg.TableColumn(column_name)) for column_name in dict.fromkeys(header)
    ]
    return {
        "preview": dg.MetadataValue.table(records, dg.TableSchema(preview_columns)),
        _COLUMN_SCHEMA_KEY: dg.TableSchema(list(columns_by_name.values())),
    }


def create_progress_callback(
    log: logging.Logger, label: str, total_row_count: int | None
) -> Callable[[ProgressTracker], None]:
    """Return a callback that updates the progress bar on each call and writes to `log` periodically."""
    start_time = last_log_time = time.monotonic()

    def report_progress(tracker: ProgressTracker) -> None:
        nonlocal last_log_time
        PROGRESS_LOGGER.info("%s: %s of %s rows", label, tracker.row_count, total_row_count)
        if (now := time.monotonic()) - last_log_time >= _PROGRESS_LOG_INTERVAL_SECONDS:
            last_log_time = now
            total_suffix = f" of {total_row_count:,}" if total_row_count else ""
            log.info(
                f"{label}: {tracker.row_count:,}{total_suffix} rows, {tracker.row_count / (now - start_time):,.0f}/s"
            )

    return report_progress


@contextmanager
def log_heartbeat(log: logging.Logger) -> Iterator[None]:
    """Log periodically, so that sensors can distinguish a long-running query from a killed run."""
    stop_event = threading.Event()

    def run_heartbeat() -> None:
        while not stop_event.wait(HEARTBEAT_INTERVAL_SECONDS):
            log.debug("The step is running.")

    threading.Thread(target=run_heartbeat, daemon=True).start()
    try:
        yield
    finally:
        stop_event.set()


@contextmanager
def translate_disk_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise XferError(
            f"Insufficient disk space for temporary files in {tempfile.gettempdir()}",
            "Free disk space, or set TMPDIR to a directory on a larger disk.",
        ) from None


def read_upstream[R](
    asset_key: dg.AssetKey, read_partition: Callable[[DailyPartition], R], partition: DailyPartition
) -> R:
    """Return `read_partition(partition)`. The error for a missing partition names `asset_key`."""
    try:
        return read_partition(partition)
    except MissingPartitionError as error:
        asset_name = asset_key.to_user_string()
        raise NotFoundError(
            f"The upstream asset {asset_name} is missing. {error.message}",
            f"Materialize {asset_name} for {partition} first.",
        ) from None


@contextmanager
def raise_as_dagster_failure(asset_key: dg.AssetKey, partition: object) -> Iterator[None]:
    """Convert `XferError` and disk-full errors to a `dg.Failure` that names `asset_key` and `partition`."""
    try:
        with translate_disk_errors():
            yield
    except XferError as error:
        raise dg.Failure(
            f"{asset_key.to_user_string()}, {partition}: {error}", allow_retries=isinstance(error, TransientError)
        ) from None
