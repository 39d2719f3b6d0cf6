"""The manifest of a stored partition: its write result, file format and block layout."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import orjson

from xfer_assets.datasets.manifest_schema import validate_manifest_fields
from xfer_assets.engine.write_result import WriteResult
from xfer_assets.errors import CorruptPartitionError, XferError
from xfer_assets.formats.base import FileFormat
from xfer_assets.formats.registry import deserialize_format, serialize_format

FORMAT_VERSION = 1


class Block(NamedTuple):
    """Complete rows that can be fetched and decompressed independently."""

    compressed_bytes: int
    uncompressed_bytes: int
    row_count: int


@dataclass(frozen=True)
class Manifest:
    write_result: WriteResult
    file_name: str
    format: FileFormat
    compression: str
    blocks: list[Block]

    def to_json(self) -> bytes:
        fields = {
            "format_version": FORMAT_VERSION,
            "file": self.file_name,
            "format": serialize_format(self.format),
            "compression": self.compression,
            **self.write_result.to_dict(),
            "blocks": [[block.compressed_bytes, block.uncompressed_bytes, block.row_count] for block in self.blocks],
        }
        return orjson.dumps(fields, option=orjson.OPT_APPEND_NEWLINE)

    @classmethod
    def from_json(cls, manifest_json: bytes, manifest_label: object) -> Manifest:
        with translate_manifest_errors(manifest_label, "Rerun the partition."):
            fields = orjson.loads(manifest_json)
            if not isinstance(fields, dict):
                raise ValueError(f"expected a JSON object, got {type(fields).__name__}")
            validate_format_version(fields["format_version"], manifest_label)
            write_result = parse_write_result(fields, manifest_label)
            blocks = [Block(*block) for block in fields["blocks"]]
            if (row_count := sum(block.row_count for block in blocks)) != fields["rows"]:
                raise ValueError(f"expected row count {fields['rows']}, got {row_count} in `blocks`")
            if (total_bytes := sum(block.compressed_bytes for block in blocks)) > fields["bytes"]:
                raise ValueError(f"`blocks` exceeds `bytes`: {total_bytes} > {fields['bytes']}")
            if not write_result.sha256:
                raise ValueError("`sha256` is null or missing")
            file_format = deserialize_format(fields["format"])
            write_result.format_settings = file_format.to_settings()
            return cls(write_result, fields["file"], file_format, fields["compression"], blocks)


def parse_write_result(fields: dict[str, Any], manifest_label: object) -> WriteResult:
    """Validate `fields`, and return their `WriteResult`. Call it inside `translate_manifest_errors`."""
    validate_manifest_fields(fields)
    write_result = WriteResult.from_dict(fields)
    if not write_result.finished_at:
        raise KeyError("finished_at")
    write_result.metadata = _StoredObject.wrap_objects(write_result.metadata, str(manifest_label))
    return write_result


@contextmanager
def translate_manifest_errors(manifest_label: object, hint: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        reason = f"the key {error} is missing" if isinstance(error, KeyError) else error
        raise CorruptManifestError(f"The manifest {manifest_label} is corrupt ({reason})", hint) from None


class CorruptManifestError(CorruptPartitionError):
    """A manifest cannot be read. Its partition is unverifiable, but can be rewritten."""


class _MissingKeyError(CorruptManifestError, KeyError):
    """A manifest lacks a key of `notes` that a reader requires."""


class _StoredObject(dict[str, Any]):
    """A JSON object under `notes`. Its required keys depend on the pipeline, so they are checked on access."""

    manifest_label = ""

    @classmethod
    def wrap_objects(cls, json_value: Any, manifest_label: str) -> Any:
        if isinstance(json_value, list):
            return [cls.wrap_objects(child, manifest_label) for child in json_value]
        if isinstance(json_value, dict):
            json_value = cls((key, cls.wrap_objects(child, manifest_label)) for key, child in json_value.items())
            json_value.manifest_label = manifest_label
        return json_value

    def __missing__(self, key: str) -> NoReturn:
        raise _MissingKeyError(
            f"The manifest {self.manifest_label} is corrupt (the key {key!r} is missing from `notes`)",
            "Restore the manifest, or delete it and rerun the partition.",
        )


def validate_format_version(format_version: object, manifest_label: object) -> None:
    if type(format_version) is not int:
        raise CorruptManifestError(
            f"{manifest_label} is corrupt (`format_version` is {format_version!r:.50}, expected an integer)",
            "Rerun the partition.",
        )
    if format_version > FORMAT_VERSION:
        raise XferError(
            f"{manifest_label} has format version {format_version}, and this release reads up to {FORMAT_VERSION}",
            "Upgrade xfer-assets.",
        )
