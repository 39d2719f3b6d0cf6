"""Read-only Google Cloud Storage backend. Requires the `gcs` extra."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from http.client import HTTPException
from typing import Any, Self

from xfer_assets.engine.retry import get_connection_error_type, mark_endpoint_reachable, retry_transient_errors
from xfer_assets.errors import NotFoundError, TransientError, XferError, import_extra
from xfer_assets.stores.objects.base import BucketPath, FileInfo, create_concurrent_modification_error

_REQUEST_OPTIONS = {"timeout": (5, 60), "retry": None}  # (connect, read); `retry_transient_errors` retries
_CREDENTIALS_HINT = "Check GOOGLE_APPLICATION_CREDENTIALS, and its permission to list and read the bucket."


@cache
def _get_client(emulator_host: str | None, credentials_file: str | None) -> Any:
    """Return a client, cached per `emulator_host` and `credentials_file`. An emulator receives no credentials."""
    client = import_extra("google.cloud.storage", "gcs").Client(project=None)
    # The hook of the `requests` session runs for every response, including errors and each page of a listing.
    client._http.hooks["response"].append(lambda *_, **__: mark_endpoint_reachable((emulator_host, credentials_file)))
    return client


class GcsPath(BucketPath):
    def __str__(self) -> str:
        return f"gs://{self.path}"

    @contextmanager
    def _open_bucket(self) -> Iterator[Any]:
        """Yield the bucket, and translate errors raised in the block to `XferError`."""
        storage_errors = import_extra("google.cloud.storage.exceptions", "gcs")
        from google.api_core.exceptions import GoogleAPICallError
        from google.auth.exceptions import GoogleAuthError, TransportError
        from urllib3.exceptions import HTTPError, MaxRetryError

        variable_names = ("STORAGE_EMULATOR_HOST", "GOOGLE_APPLICATION_CREDENTIALS")
        client_key = tuple(map(os.environ.get, variable_names))
        try:
            yield _get_client(*client_key).bucket(self._bucket_name)
        except GoogleAPICallError as error:
            raise self._create_request_error(int(error.code or 500), error.message) from None
        except (OSError, HTTPError, HTTPException, TransportError, storage_errors.DataCorruption) as error:
            is_connect_failure = isinstance(error.__context__, MaxRetryError)
            error_type = get_connection_error_type(client_key) if is_connect_failure else TransientError
            raise error_type(f"Cannot reach {self}: {error}", "Check the network.") from None
        except GoogleAuthError as error:
            raise XferError(f"Cannot authenticate to read {self}: {error}", _CREDENTIALS_HINT) from None
        except (ValueError, IndexError) as error:
            raise XferError(f"Cannot use {self}: {error}", "Check the URL.") from None

    def _create_request_error(self, status: int, message: str) -> XferError:
        if status == 404:
            return NotFoundError(f"Bucket or object {self} does not exist", "Check the URL.")
        if status in (412, 416):
            return create_concurrent_modification_error(self)
        error_message = f"Reading {self} failed with status {status}: {message[:600]}"
        if status >= 500 or status in (408, 429):
            return TransientError(error_message, "Rerun the partition when the service is available.")
        return XferError(error_message, _CREDENTIALS_HINT if status in (401, 403) else "")

    @retry_transient_errors
    def _list_blobs(self, delimiter: str | None, name_prefix: str = "") -> tuple[list[FileInfo], list[Self]]:
        with self._open_bucket() as bucket:
            prefix = f"{self._key}/{name_prefix}".removeprefix("/") or None
            blobs = bucket.list_blobs(prefix=prefix, delimiter=delimiter, **_REQUEST_OPTIONS)
            files = [
                FileInfo(self._replace_key(blob.name), blob.size, blob.updated, str(blob.generation))
                for blob in blobs
                if not blob.name.endswith("/")
            ]
            return files, [self._replace_key(directory_prefix[:-1]) for directory_prefix in sorted(blobs.prefixes)]

    def list_directory(self, name_prefix: str = "") -> tuple[list[FileInfo], list[Self]]:
        return self._list_blobs("/", name_prefix)

    def walk_files(self) -> Iterator[FileInfo]:
        return iter(self._list_blobs(None)[0])

    @retry_transient_errors
    def _download_blob(self, **options: Any) -> bytes:
        with self._open_bucket() as bucket:
            content: bytes = bucket.blob(self._key).download_as_bytes(**options, **_REQUEST_OPTIONS)
            return content

    def read(self) -> bytes:
        return self._download_blob()

    def read_range(self, offset: int, size_bytes: int, version: str) -> bytes:
        # The listed size and the range refer to the stored bytes, so `Content-Encoding: gzip` must not be decoded.
        return self._download_blob(
            start=offset,
            end=offset + size_bytes - 1,
            if_generation_match=int(version),
            checksum=None,
            raw_download=True,
        )
