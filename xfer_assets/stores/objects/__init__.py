"""A common interface for local files and object stores. Each backend is registered in `_PATH_CLASSES`."""

import os
import re
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from xfer_assets.errors import XferError
from xfer_assets.stores.objects.base import FileInfo, StoragePath, Upload, prefetch_files

__all__ = ["FileInfo", "StoragePath", "Upload", "parse_location", "prefetch_files"]

# The class of each URL scheme is imported on first use, because the cloud SDKs are slow to import.
_PATH_CLASSES = {"file": "local:LocalPath", "gs": "gcs:GcsPath", "s3": "s3:S3Path"}
_URL_PATTERN = re.compile(r"([A-Za-z][A-Za-z0-9]*)://(.*)", re.DOTALL)
_MALFORMED_URL_PATTERN = re.compile(r"\s*[A-Za-z][\w+.-]*:[/\\]|[^/]*://")  # s3:/lake, C:\exports, s3+http://lake


def parse_location(
    url: str, base_directory: Path | None = None, options_by_scheme: dict[str, Any] | None = None
) -> StoragePath:
    """Parse `url`, a URL or a local path, into a `StoragePath`.

    A relative path is resolved against `base_directory`. `options_by_scheme` contains the client options.
    """
    url_match = _URL_PATTERN.fullmatch(url)
    scheme, path = (url_match[1].lower(), url_match[2]) if url_match else ("file", url)
    # An unexpanded variable or a malformed URL would otherwise silently create a local directory of that name.
    if path.startswith("$"):
        raise XferError(f"{url!r} starts with a shell variable", "In YAML, write it as '{{ env.NAME }}'.")
    is_malformed = not url_match and _MALFORMED_URL_PATTERN.match(url)
    if is_malformed or "\0" in url or scheme not in _PATH_CLASSES:
        raise XferError(f"Unsupported or malformed URL {url!r}", "Specify a local path, or an s3:// or gs:// URL.")
    if scheme == "file":
        try:
            path = os.path.abspath((base_directory or Path()) / Path(path).expanduser())
        except RuntimeError:
            raise XferError(f"The home directory in {url!r} is unknown", "Specify an absolute path.") from None
    path_class = resolve_name(f"{__name__}.{_PATH_CLASSES[scheme]}")
    location: StoragePath = path_class(path.rstrip("/") or "/", (options_by_scheme or {}).get(scheme, {}))
    return location
