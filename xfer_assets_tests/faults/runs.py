"""Runs `xfer run` in a separate process, forked from a server with preloaded imports."""

import multiprocessing
import os
import resource
import sys
import tempfile
import threading
import time
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path

import psutil

_FORKSERVER_CONTEXT = multiprocessing.get_context("forkserver")
_FORKSERVER_CONTEXT.set_forkserver_preload([f"{__package__}.forkserver_preload"])


def _run_xfer(arguments, env, log_path, max_file_bytes):
    from xfer_assets.cli import main

    os.setsid()
    multiprocessing.set_start_method("fork", force=True)  # otherwise the progress bar's semaphore leaks
    os.environ.clear()
    os.environ.update(env)
    tempfile.tempdir = None
    with open(log_path, "w") as log_file:
        for descriptor in (1, 2):
            os.dup2(log_file.fileno(), descriptor)
    if max_file_bytes:
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))
    sys.argv = ["xfer", *arguments]
    main()


class RunProcess:
    """A run that is the leader of a process session containing only itself and its workers."""

    def __init__(self, arguments, env, log_path, max_file_bytes=None):
        self._log_path, self._temporary_directory = log_path, env["TMPDIR"]
        log_path.touch()
        self._process = _FORKSERVER_CONTEXT.Process(target=_run_xfer, args=(arguments, env, log_path, max_file_bytes))
        self._process.start()
        self.pid, self._exit_code_lock = self._process.pid, threading.Lock()

    @property
    def exit_code(self):
        """None while the process is running, and -N if signal N terminated it."""
        with self._exit_code_lock:  # if two threads read the fork server's pipe, one gets EOF and reports 255
            return self._process.exitcode

    @property
    def output(self):
        return self._log_path.read_text()

    def wait_for_exit(self, timeout_seconds):
        wait([self._process.sentinel], timeout_seconds)
        return self.exit_code

    def signal_all_processes(self, signal_number):
        for pid in [self.pid] * (self.exit_code is None) + self.list_worker_pids():
            with suppress(ProcessLookupError):
                os.kill(pid, signal_number)

    def list_worker_pids(self):
        worker_pids = []
        for pid in psutil.pids():
            with suppress(OSError, psutil.Error):
                is_in_session = pid != self.pid and os.getsid(pid) == self.pid
                if is_in_session and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                    worker_pids.append(pid)
        return worker_pids

    def list_busy_worker_pids(self):
        """Return the workers with an unlinked result file open, which is the case only while processing a shard."""
        worker_pids = []
        for pid in self.list_worker_pids():
            with suppress(OSError):
                open_paths = map(os.readlink, Path(f"/proc/{pid}/fd").iterdir())
                if any(path.startswith(self._temporary_directory) and "(deleted)" in path for path in open_paths):
                    worker_pids.append(pid)
        return worker_pids

    def find_orphaned_worker_pids(self, timeout_seconds=20):
        """Return the workers that are still running after `timeout_seconds`."""
        deadline = time.monotonic() + timeout_seconds
        while (worker_pids := self.list_worker_pids()) and time.monotonic() < deadline:
            time.sleep(0.01)
        return worker_pids
