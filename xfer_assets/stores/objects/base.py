"""The abstract interface of the object store backends."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any, Self

from xfer_assets.engine.concurrency import SMALL_OBJECT_BYTES, map_concurrently
from xfer_assets.errors import XferError


@dataclass(frozen=True)
class FileInfo:
    """Metadata of a file at listing time. `version` changes whenever the file is replaced."""

    location: StoragePath
    size_bytes: int
    modified_at: datetime
    version: str

    @property
    def is_small_object(self) -> bool:
        """Return whether this is a bucket object below `SMALL_OBJECT_BYTES`, so latency dominates its read time."""
        return self.size_bytes < SMALL_OBJECT_BYTES and isinstance(self.location, BucketPath)

    def read(self, offset: int = 0, size_bytes: int | None = None) -> bytes:
        """Read up to `size_bytes` at `offset` from this `version`. Raise if the file has been replaced."""
        size_bytes = self.size_bytes - offset if size_bytes is None else min(size_bytes, self.size_bytes - offset)
        return self.location.read_range(offset, size_bytes, self.version) if size_bytes > 0 else b""


@dataclass(frozen=True)
class _PrefetchedFile(FileInfo):
    content: bytes

    def read(self, offset: int = 0, size_bytes: int | None = None) -> bytes:
        return self.content[offset:][:size_bytes]


def prefetch_files(file_infos: Sequence[FileInfo]) -> Iterator[FileInfo]:
    """Yield `file_infos` in order, prefetching small bucket objects concurrently."""

    def fetch_file(file_info: FileInfo) -> FileInfo:
        return _PrefetchedFile(**vars(file_info), content=file_info.read()) if file_info.is_small_object else file_info

    has_multiple_small_objects = sum(file_info.is_small_object for file_info in file_infos) > 1
    return map_concurrently(fetch_file, file_infos) if has_multiple_small_objects else iter(file_infos)


class Upload(ABC):
    """An upload in progress. Its data is invisible to readers until `commit`, which is atomic."""

    @abstractmethod
    def write(self, chunk: bytes) -> None: ...

    @abstractmethod
    def flush_data(self) -> None:
        """Make the written data durable without committing it."""

    @abstractmethod
    def commit(self) -> None: ...

    @abstractmethod
    def abort_upload(self) -> None: ...

    @abstractmethod
    def abort_other_uploads(self) -> None:
        """Abort the other pending uploads in the target's directory, so that none can commit."""

    def write_and_commit(self, chunks: Iterable[bytes]) -> None:
        """Write `chunks` and commit. Abort the upload on any error."""
        try:
            for chunk in chunks:
                self.write(chunk)
            self.flush_data()
            self.commit()
        except BaseException:
            self.abort_upload()
            raise


@dataclass(frozen=True)
class StoragePath(ABC):
    """A picklable path of a file or directory in a store. Read-only backends do not override the write methods."""

    path: str
    client_options: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)

    def __truediv__(self, relative_path: str) -> Self:
        return type(self)(f"{self.path.rstrip('/')}/{relative_path}", self.client_options)

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> Self:
        return replace(self, path=self.path.rpartition("/")[0] or "/")

    @abstractmethod
    def __str__(self) -> str:
        """Return the URL or the absolute path."""

    @abstractmethod
    def list_directory(self, name_prefix: str = "") -> tuple[list[FileInfo], list[Self]]:
        """Return the files and subdirectories of this directory, sorted by name; empty lists if it is missing.

        Only names that start with `name_prefix` are returned; object stores apply this filter on the server.
        """

    @abstractmethod
    def read(self) -> bytes:
        """Return the entire content of a small file. Raise `NotFoundError` if it does not exist."""

    @abstractmethod
    def read_range(self, offset: int, size_bytes: int, version: str) -> bytes: ...

    def walk_files(self) -> Iterator[FileInfo]:
        """Yield every file under this directory, recursively."""
        files, directories = self.list_directory()
        yield from files
        for directory in directories:
            yield from directory.walk_files()

    def ensure_writable(self) -> Self:
        """Return `self`, or raise if the backend is read-only. Performs no I/O."""
        if type(self).write is StoragePath.write:
            raise self._create_read_only_error()
        return self

    def write(self, content: bytes) -> None:
        """Write `content` to a small file atomically."""
        raise self._create_read_only_error()

    def write_if_absent(self, content: bytes) -> bool:
        """Create a small file with `content` atomically. Return False, without modifying it, if it exists."""
        raise self._create_read_only_error()

    def start_upload(self, upload_id: str, estimated_bytes: int = 0) -> Upload:
        """Start an upload of any size. `upload_id` must be unique; `estimated_bytes` selects the part size."""
        raise self._create_read_only_error()

    def get_upload_id(self) -> str | None:
        """Return the id of the upload that created this file, or None if the backend does not store it."""
        return None

    def create_presigned_url(self) -> str | None:
        """Return a presigned download URL valid for up to 7 days, or None if the backend does not support it."""
        return None

    def is_versioned(self) -> bool:
        """Return whether the store may retain previous versions of a replaced or deleted file."""
        return False

    def abort_pending_uploads(self) -> list[Self]:
        """Abort the pending uploads at any depth under this directory. Return the targets of those not deleted."""
        raise self._create_read_only_error()

    def move_file(self, target: Self) -> None:
        raise self._create_read_only_error()

    def delete_file(self) -> None:
        """Delete this file if it exists."""
        raise self._create_read_only_error()

    def delete_empty_directory(self) -> None:  # noqa: B027 - a bucket has no directories
        """Delete this directory if it exists and is empty."""

    def _create_read_only_error(self) -> XferError:
        return XferError(f"{self} is read-only", "Write to a local path or an s3:// URL.")


class BucketPath(StoragePath):
    """A storage path of the form `bucket/key`."""

    @property
    def _bucket_name(self) -> str:
        return self.path.partition("/")[0]

    @property
    def _key(self) -> str:
        return self.path.partition("/")[2]

    def _replace_key(self, key: str) -> Self:
        return replace(self, path=f"{self._bucket_name}/{key}")


def create_concurrent_modification_error(location: StoragePath) -> XferError:
    return XferError(f"{location} was replaced while it was being read", "Rerun the partition.")
