"""Starts worker processes by forking, so that they inherit the imports of a preloaded process."""

import multiprocessing
import os
import runpy
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

from xfer_assets.engine import pool


class _ForkedProcess:
    """The subset of `subprocess.Popen` that the pool uses, for a `python -m` command."""

    def __init__(self, command, pass_fds, **options):
        read_descriptor, write_descriptor = os.pipe()
        self.stdin = open(write_descriptor, "wb")  # noqa: SIM115
        arguments = (command[command.index("-m") + 1 :], read_descriptor, *pass_fds)
        self._process = multiprocessing.get_context("fork").Process(target=_run_module, args=arguments)
        self._process.start()
        os.close(read_descriptor)
        self.pid, self.kill, self.wait = self._process.pid, self._process.kill, self._process.join

    def poll(self):
        return self._process.exitcode

    returncode = property(poll)


def _run_module(arguments, stdin_descriptor, socket_descriptor):
    os.setpgid(0, 0)
    os.dup2(stdin_descriptor, 0)
    os.closerange(3, socket_descriptor)
    os.closerange(socket_descriptor + 1, os.sysconf("SC_OPEN_MAX"))
    sys.argv = arguments
    runpy.run_module(arguments[0], run_name="__main__")


def fork_prestarted_workers():
    """Make `prestart_workers` fork: the run has no threads or connections yet. Later workers are not forked."""
    forking_subprocess = SimpleNamespace(**vars(subprocess) | {"Popen": _ForkedProcess})
    pool.prestart_workers = mock.patch.object(pool, "subprocess", forking_subprocess)(pool.prestart_workers)
