"""A real PostgreSQL server."""

import secrets
import signal
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from xfer_assets.demo.servers.install import install_conda_package, prepare_unprivileged_options
from xfer_assets.demo.servers.process import HOST, Server, create_temporary_directory, find_free_port, run_process
from xfer_assets.errors import XferError


@contextmanager
def start_postgres() -> Iterator[Server]:
    """Yield a server whose `env["POSTGRES_URL"]` connects to an empty database as the superuser."""
    bin_directory = install_conda_package("postgresql 17.*", unprivileged=True) / "bin"
    port, password = find_free_port(), secrets.token_hex(16)

    def is_ready() -> bool:
        probe_command = [bin_directory / "pg_isready", "-q", "-h", HOST, "-p", str(port), "-U", "sandbox"]
        return subprocess.run(list(map(str, probe_command))).returncode == 0

    with create_temporary_directory("postgres") as directory:
        (directory / "password").write_text(password)
        user_options = prepare_unprivileged_options(directory)
        initdb_command = [str(bin_directory / "initdb"), "-D", "data", "-U", "sandbox", "--pwfile=password"]
        initdb_command += ["--auth=scram-sha-256", "--encoding=UTF8", "--no-locale", "--no-sync"]
        initdb_command += ["--set", "scram_iterations=1"]  # Dagster opens a connection for each event
        initdb_process = subprocess.run(initdb_command, cwd=directory, capture_output=True, text=True, **user_options)
        if initdb_process.returncode:
            raise XferError(f"initdb failed with exit code {initdb_process.returncode}:\n{initdb_process.stderr}")
        command = [bin_directory / "postgres", "-D", "data", "-h", HOST, "-p", port, "-k", "", "-F"]
        with run_process(command, directory, is_ready, **user_options) as process:
            url = f"postgresql://sandbox:{password}@{HOST}:{port}/postgres"
            try:
                yield Server(port, process, {"POSTGRES_URL": url})
            finally:
                process.send_signal(signal.SIGQUIT)  # a SIGKILL would leak its shared memory
                with suppress(subprocess.TimeoutExpired):
                    process.wait(10)
