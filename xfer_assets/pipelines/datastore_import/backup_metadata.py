"""Parsers for the metadata files that list a Datastore backup's shards and entity counts."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from urllib.parse import unquote

import bson
from google.protobuf.message import DecodeError

from xfer_assets.codec.datastore_entities import EntityConverter
from xfer_assets.engine.documents import EPOCH, NAIVE_CODEC_OPTIONS
from xfer_assets.formats.leveldb import CorruptDataError, iter_records
from xfer_assets.pipelines.datastore_import.proto import get_message_parser

_parse_overall_message, _parse_export_message = get_message_parser("Overall"), get_message_parser("Export")
_MAX_START_MICROSECONDS = 1 << 57  # after `_VALID_YEARS`, and within the range of `datetime`
_VALID_YEARS = range(2008, 2200)  # some emulators write an invalid start timestamp


@dataclass(frozen=True)
class ExportStats:
    """Exported totals of a shard group. `size_bytes` is a lower bound."""

    entity_count: int
    size_bytes: int


@dataclass(frozen=True)
class ExportMetadata:
    """`files_by_kind` lists the shard paths of each kind. The kind is None for shards that contain mixed kinds."""

    name: str
    started_at: datetime | None
    files_by_kind: list[tuple[str | None, list[str]]]


def parse_overall_metadata(content: bytes) -> list[tuple[str, ExportStats | None]]:
    """Return the path and statistics of each listing in `content`, an `.overall_export_metadata` file."""
    with _translate_parse_errors():
        return [
            (
                _normalize_path(output.path.decode()),
                ExportStats(output.entities, output.size) if output.HasField("entities") else None,
            )
            for record in _read_versioned_records(content, b"3")
            for output in _parse_overall_message(record).output
        ]


def parse_export_metadata(content: bytes) -> ExportMetadata:
    """Parse `content`, an `.export_metadata` or `.<Kind>.backup_info` file, which has no checksum."""
    with _translate_parse_errors():
        export = _parse_export_message(content)
        if not export.kind:
            raise CorruptDataError("at its end: it lists no kind")
        files_by_kind = [
            (
                None if kind.name in (b"", b"__all__") else kind.name.decode(),
                [_normalize_path(file.decode()) for file in kind.file],
            )
            for kind in export.kind
        ]
        start_microseconds = min(max(export.info.start, 0), _MAX_START_MICROSECONDS)
        started_at = _normalize_start_time(EPOCH + timedelta(microseconds=start_microseconds))
        return ExportMetadata(export.info.name.decode(), started_at, files_by_kind)


def parse_backup_info(content: bytes) -> ExportMetadata:
    """Parse `content`, the root `.backup_info` file of a Datastore Admin backup."""
    with _translate_parse_errors():
        backup_info, *entities = (
            bson.decode(EntityConverter().convert_record(record)[0], NAIVE_CODEC_OPTIONS)
            for record in _read_versioned_records(content, b"1")
        )
        files_by_kind = {
            unquote(entity["_id"].rpartition("/")[2]): list(map(_normalize_path, entity.get("files") or ()))
            for entity in entities
            if entity["_kind"] == "_AE_Backup_Information_Kind_Files"
        }
        if missing_kinds := set(backup_info.get("kinds") or ()) - set(files_by_kind):
            raise CorruptDataError(f"at its end: it lists no files for the kind {min(missing_kinds)}")
        started_at = _normalize_start_time(backup_info.get("start_time"))
        return ExportMetadata(str(backup_info.get("name")), started_at, list(files_by_kind.items()))


def _read_versioned_records(content: bytes, expected_version: bytes) -> list[bytes]:
    records = [
        record
        for _, record in iter_records(lambda offset, size_bytes: content[offset : offset + size_bytes], 0, len(content))
    ]
    if len(records) < 2:
        raise CorruptDataError(f"at offset {len(content)}: the file is truncated")
    if records[0] != expected_version:
        raise CorruptDataError(f"at offset 0: expected version {expected_version!r}, got {records[0][:10]!r}")
    return records[1:]


def _normalize_start_time(start_time: object) -> datetime | None:
    return (
        start_time.replace(tzinfo=UTC) if isinstance(start_time, datetime) and start_time.year in _VALID_YEARS else None
    )


def _normalize_path(raw_path: str) -> str:
    path = raw_path.replace("\\", "/")  # emulators on Windows write backslashes
    if ".." in path.split("/") or "\0" in path:
        raise CorruptDataError(f"in its file list: {raw_path[:200]!r} is not a path inside the backup")
    return path


@contextmanager
def _translate_parse_errors() -> Iterator[None]:
    try:
        yield
    except DecodeError, ValueError, TypeError, AttributeError:
        raise CorruptDataError("at offset 0: it is not the metadata of a backup") from None
