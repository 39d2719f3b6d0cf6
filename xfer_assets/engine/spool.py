"""Buffering of a shard's results in an unnamed file, so that a failed attempt can be discarded."""

import pickle
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import IO, Any

from xfer_assets.engine.retry import retry_transient_errors


class SpoolFilePool:
    """Unnamed temporary files, pooled for reuse: overwriting a file is twice as fast as extending one.

    An acquired file has stale content, so the caller must truncate it after writing.
    """

    def __init__(self) -> None:
        self._free_files: deque[IO[bytes]] = deque()
        self._all_files: list[IO[bytes]] = []

    def acquire_file(self) -> IO[bytes]:
        try:
            file = self._free_files.pop()
        except IndexError:
            self._all_files.append(file := tempfile.TemporaryFile())  # noqa: SIM115
        file.seek(0)
        return file

    def release_file(self, file: IO[bytes]) -> None:
        self._free_files.append(file)

    def close(self) -> None:
        for file in self._all_files:
            with suppress(OSError):  # on a full disk, closing fails as the write did
                file.close()


@retry_transient_errors
def write_results(spool_file: IO[bytes], task: Callable[[Any], Iterable[Any]], shard: Any) -> None:
    """Write the results of `task(shard)` to `spool_file`, restarting after a transient error."""
    spool_file.seek(0)
    for task_result in task(shard):
        pickle.dump(task_result, spool_file, pickle.HIGHEST_PROTOCOL)
    spool_file.truncate()
    spool_file.flush()


def read_results(spool_file: IO[bytes]) -> Iterator[Any]:
    """Yield the results that `write_results` wrote to `spool_file`."""
    end_offset = spool_file.seek(0, 2)
    spool_file.seek(0)
    while spool_file.tell() < end_offset:
        yield pickle.load(spool_file)
