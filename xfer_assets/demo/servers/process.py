"""Loopback server processes that terminate when the parent process exits, even on SIGKILL."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from xfer_assets.errors import XferError

HOST = "127.0.0.1"


@dataclass
class Server:
    """A running server. `env` contains the environment variables that clients need to connect to it."""

    port: int
    process: subprocess.Popen[bytes]
    env: dict[str, str] = field(default_factory=dict)


def find_free_port(preferred_port: int = 0) -> int:
    """Return `preferred_port` if it is nonzero and unused, or else a reserved ephemeral port."""
    if preferred_port:
        with socket.socket() as probe, suppress(OSError):
            probe.bind((HOST, preferred_port))
            return preferred_port
    return _reserve_port()


def _reserve_port() -> int:
    """Return a port in TIME_WAIT, so that no other process is assigned it before a server binds.

    Linux skips the port in `bind(0)` and `connect` for 60 seconds. A server that sets
    SO_REUSEADDR can bind it immediately.
    """
    with socket.create_server((HOST, 0)) as listener:
        port = int(listener.getsockname()[1])
        with socket.create_connection((HOST, port)):
            listener.accept()[0].close()  # the side that closes first enters TIME_WAIT
        return port


def is_port_open(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


@contextmanager
def _run_on_parent_exit(script: str, argument: object) -> Iterator[None]:
    """Run `script` with `argument` as $1 if this process terminates inside the context (detected by pipe EOF)."""
    watchdog = subprocess.Popen(
        ["sh", "-c", f"read -r _; {script}", "sh", str(argument)],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    try:
        yield
    finally:
        watchdog.kill()
        watchdog.communicate()


@contextmanager
def create_temporary_directory(server_name: str) -> Iterator[Path]:
    directory = tempfile.mkdtemp(prefix=f"xfer-{server_name}-")
    with _run_on_parent_exit('sleep 1; rm -rf "$1"', directory):
        try:
            yield Path(directory)
        finally:
            shutil.rmtree(directory, ignore_errors=True)


@contextmanager
def run_process(
    command: Sequence[object],
    directory: Path,
    is_ready: Callable[[], object],
    *,
    env: Mapping[str, str] | None = None,
    timeout_seconds: float = 120,
    **options: Any,
) -> Iterator[subprocess.Popen[bytes]]:
    """Start `command` in `directory`, wait until `is_ready()` is true, and kill its process group on exit."""
    program_name = Path(str(command[0])).name
    log_path = directory / f"{program_name}.log"
    with log_path.open("ab") as log_file:
        process = subprocess.Popen(
            [str(argument) for argument in command],
            cwd=directory,
            env={**os.environ, **(env or {})},
            stdin=subprocess.DEVNULL,
            stdout=log_file,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            **options,
        )
    with _run_on_parent_exit('kill -s KILL -- "-$1"', process.pid):
        try:
            deadline = time.monotonic() + timeout_seconds
            while not is_ready():
                if process.poll() is not None or time.monotonic() > deadline:
                    log_tail = log_path.read_text(errors="replace")[-2000:]
                    raise XferError(f"{program_name} did not start. End of its log:\n{log_tail}")
                time.sleep(0.05)
            yield process
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


@contextmanager
def run_server(
    server_name: str, command: Sequence[object], port: int, client_env: dict[str, str], **options: Any
) -> Iterator[Server]:
    """Run `command` in a temporary directory, and yield the server once `port` accepts connections."""
    with (
        create_temporary_directory(server_name) as directory,
        run_process(command, directory, lambda: is_port_open(port), **options) as process,
    ):
        yield Server(port, process, client_env)


@contextmanager
def override_environment(*servers: Server) -> Iterator[None]:
    """Unset all AWS_* variables and set the `env` of `servers`. Restore `os.environ` on exit."""
    original_env = dict(os.environ)
    for variable_name in original_env:
        if variable_name.startswith("AWS_"):
            del os.environ[variable_name]
    for server in servers:
        os.environ.update(server.env)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(original_env)
