"""Maps the stored name of each file format to its class."""

from pkgutil import resolve_name
from typing import Any

from xfer_assets.formats.base import FileFormat

# Imported on first use, so that a worker loads only the codecs that it uses.
FORMAT_CLASSES = {
    "bson": "xfer_assets.formats.bson:BsonFormat",
    "csv": "xfer_assets.formats.csv:CsvFormat",
    "ids": "xfer_assets.formats.ids:IdsFormat",
    "ndjson": "xfer_assets.formats.ndjson:NdjsonFormat",
    "parquet": "xfer_assets.formats.parquet:ParquetFormat",
}


def serialize_format(file_format: FileFormat) -> dict[str, Any]:
    """Return the value of a manifest's "format" key. Raise `ValueError` if `file_format` is not registered."""
    _get_format_class(file_format.name)
    return {"name": file_format.name, **file_format.to_settings()}


def deserialize_format(settings: dict[str, Any]) -> FileFormat:
    """Build a format from the output of `serialize_format`. Ignore unknown keys."""
    return _get_format_class(settings["name"]).from_settings(settings)


def _get_format_class(format_name: str) -> type[FileFormat]:
    if format_name not in FORMAT_CLASSES:
        raise ValueError(f"unknown format {format_name!r}, expected one of {', '.join(FORMAT_CLASSES)}")
    format_class: type[FileFormat] = resolve_name(FORMAT_CLASSES[format_name])
    return format_class
