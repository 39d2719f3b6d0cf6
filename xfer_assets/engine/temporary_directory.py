"""Temporary directories, for operations that require named files."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from xfer_assets.errors import XferError

_DIRECTORY_PREFIX = "xfer-scratch-"


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    """Lock `directory`. The kernel releases the lock when the process terminates."""
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        directory.stat()  # it may have been deleted before the lock was acquired
        yield
    finally:
        os.close(descriptor)


def _create_directory() -> Path:
    try:
        for stale_directory in Path(tempfile.gettempdir()).glob(f"{_DIRECTORY_PREFIX}*"):
            with suppress(OSError), _lock_directory(stale_directory):
                shutil.rmtree(stale_directory)
        return Path(tempfile.mkdtemp(prefix=_DIRECTORY_PREFIX))
    except OSError as error:
        raise XferError(
            f"Cannot create a temporary directory in TMPDIR={os.environ.get('TMPDIR', '')!r}: {error.strerror}",
            "Free disk space, or set TMPDIR to a directory on a larger disk.",
        ) from None


@contextmanager
def create_temporary_directory() -> Iterator[Path]:
    """Yield a private, locked directory under TMPDIR, after deleting those of terminated runs."""
    with ExitStack() as stack:
        while True:
            directory = _create_directory()
            # Until it is locked, another run may delete it as stale.
            with suppress(BlockingIOError, FileNotFoundError):
                stack.enter_context(_lock_directory(directory))
                break
        stack.callback(shutil.rmtree, directory, ignore_errors=True)
        yield directory
