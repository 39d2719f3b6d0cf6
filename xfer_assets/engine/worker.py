"""A worker process: runs one shard at a time for its parent, and exits when the parent exits."""

import os
import pickle
import socket
import sys
import threading
import time
import traceback
from importlib import import_module
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import IO

from xfer_assets.engine import spool
from xfer_assets.engine.gc_tuning import raise_gc_threshold
from xfer_assets.engine.progress import batch_callback
from xfer_assets.errors import XferError, redact_secrets

_FLUSH_INTERVAL_SECONDS = 0.1  # each message wakes the parent, which then competes with the workers for a CPU


def serve_requests(parent_connection: Connection) -> None:
    while True:
        with open(recv_handle(parent_connection), "r+b") as spool_file:
            parent_connection.send(_handle_request(parent_connection, spool_file))


def _handle_request(parent_connection: Connection, spool_file: IO[bytes]) -> Exception | None:
    """Run the request in `spool_file`, overwrite it with the results, and return any error."""
    try:
        spool_file.seek(0)
        task, shard, is_throttled = pickle.load(spool_file)
        batch_callback.set(reporter := _ProgressReporter(parent_connection, is_throttled))
        spool.write_results(spool_file, task, shard)
        reporter.flush_progress()
    except (XferError, OSError) as error:
        return error
    except Exception:
        return RuntimeError(redact_secrets(f"Worker process {os.getpid()} failed:\n{traceback.format_exc()}"))
    return None


class _ProgressReporter:
    """Reports batches to the parent's tracker. Under a rate limit, reports each one and waits for its delay."""

    def __init__(self, parent_connection: Connection, is_throttled: bool) -> None:
        self._parent_connection, self._is_throttled = parent_connection, is_throttled
        self._lock = threading.Lock()
        self._row_count = self._size_bytes = 0
        self._last_flush_time = time.monotonic()

    def __call__(self, row_count: int, size_bytes: int) -> float:
        with self._lock:
            self._row_count, self._size_bytes = self._row_count + row_count, self._size_bytes + size_bytes
            is_flush_due = self._is_throttled or time.monotonic() - self._last_flush_time > _FLUSH_INTERVAL_SECONDS
            return self.flush_progress() if is_flush_due else 0

    def flush_progress(self) -> float:
        self._parent_connection.send((self._row_count, self._size_bytes))
        self._row_count, self._size_bytes, self._last_flush_time = 0, 0, time.monotonic()
        return self._parent_connection.recv() if self._is_throttled else 0


def _wait_for_parent_exit() -> None:
    os.read(0, 1)  # the parent never writes to stdin, so this returns when the parent exits, even by SIGKILL
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_wait_for_parent_exit, daemon=True).start()
    with raise_gc_threshold():
        for module_name in sys.argv[2:]:
            import_module(module_name)
        parent_socket = socket.socket(fileno=int(sys.argv[1]))
        try:
            serve_requests(Connection(parent_socket.detach()))
        except EOFError, OSError:
            os._exit(1)
