"""The local filesystem backend of the object store interface."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Self

from xfer_assets.errors import NotFoundError, XferError, create_concurrent_write_error
from xfer_assets.stores.objects.base import FileInfo, StoragePath, Upload, create_concurrent_modification_error

_STAGING_FILE_PREFIX = "_upload-"
_LINK_FILE_PREFIX = "_link-"


def _format_file_version(stat_result: os.stat_result) -> str:
    return f"{stat_result.st_size}-{stat_result.st_mtime_ns}"


def _sync_directory(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def _translate_errors(location: StoragePath) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise NotFoundError(f"File {location} does not exist", "Check the path.") from None
    except OSError as error:
        raise XferError(
            f"Cannot use {location}: {error.strerror}",
            "Check the path, its permissions and the free space on its disk.",
        ) from None


class LocalPath(StoragePath):
    def __str__(self) -> str:
        return self.path

    def list_directory(self, name_prefix: str = "") -> tuple[list[FileInfo], list[Self]]:
        files, directories = [], []
        with _translate_errors(self), suppress(FileNotFoundError, NotADirectoryError):
            matching_entries = (entry for entry in os.scandir(self.path) if entry.name.startswith(name_prefix))
            for entry in sorted(matching_entries, key=lambda entry: entry.name):
                if entry.is_dir():
                    directories.append(self / entry.name)
                    continue
                with suppress(FileNotFoundError):  # deleted since it was listed
                    stat_result = entry.stat()
                    modified_at = datetime.fromtimestamp(stat_result.st_mtime, UTC)
                    files.append(
                        FileInfo(self / entry.name, stat_result.st_size, modified_at, _format_file_version(stat_result))
                    )
        return files, directories

    def read(self) -> bytes:
        with _translate_errors(self):
            return Path(self.path).read_bytes()

    def read_range(self, offset: int, size_bytes: int, version: str) -> bytes:
        with _translate_errors(self), open(self.path, "rb") as file:
            file.seek(offset)
            content = file.read(size_bytes)
            if _format_file_version(os.fstat(file.fileno())) != version:
                raise create_concurrent_modification_error(self)
            return content

    def write(self, content: bytes) -> None:
        self.start_upload(secrets.token_hex(8)).write_and_commit([content])

    def write_if_absent(self, content: bytes) -> bool:
        staging_file = self.parent / (_LINK_FILE_PREFIX + secrets.token_hex(8))
        staging_file.write(content)
        try:
            with _translate_errors(self), suppress(FileExistsError):
                os.link(staging_file.path, self.path)
                _sync_directory(self.parent.path)
                return True
        finally:
            staging_file.delete_file()
        return False

    def start_upload(self, upload_id: str, estimated_bytes: int = 0) -> Upload:
        return _LocalUpload(self, Path(self.path).with_name(_STAGING_FILE_PREFIX + upload_id))

    def abort_pending_uploads(self) -> list[Self]:
        for file_info in self.walk_files():
            if file_info.location.name.startswith((_STAGING_FILE_PREFIX, _LINK_FILE_PREFIX)):
                file_info.location.delete_file()
        return []

    def move_file(self, target: Self) -> None:
        with _translate_errors(self):
            os.replace(self.path, target.path)

    def delete_file(self) -> None:
        with _translate_errors(self):
            Path(self.path).unlink(missing_ok=True)

    def delete_empty_directory(self) -> None:
        with suppress(OSError):
            os.rmdir(self.path)


class _LocalUpload(Upload):
    def __init__(self, target: LocalPath, staging_path: Path) -> None:
        self._target, self._staging_path = target, staging_path
        with _translate_errors(target):
            staging_path.parent.mkdir(parents=True, exist_ok=True)
            self._file = staging_path.open("xb")

    def write(self, chunk: bytes) -> None:
        with _translate_errors(self._target):
            self._file.write(chunk)

    def flush_data(self) -> None:
        with _translate_errors(self._target), self._file:
            self._file.flush()
            os.fsync(self._file.fileno())

    def commit(self) -> None:
        with _translate_errors(self._target):
            try:
                self._staging_path.replace(self._target.path)
            except FileNotFoundError:
                raise create_concurrent_write_error(self._target) from None
            _sync_directory(self._target.parent.path)

    def abort_other_uploads(self) -> None:
        with _translate_errors(self._target):
            for staging_path in self._staging_path.parent.glob(f"{_STAGING_FILE_PREFIX}*"):
                if staging_path != self._staging_path:
                    staging_path.unlink(missing_ok=True)

    def abort_upload(self) -> None:
        self._staging_path.unlink(missing_ok=True)
        with suppress(OSError):  # on a full disk, `close` fails with the same error as `write`
            self._file.close()
