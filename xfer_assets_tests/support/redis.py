"""A real Redis server."""

import secrets
from contextlib import AbstractContextManager

from xfer_assets.demo.servers.install import install_conda_package
from xfer_assets.demo.servers.process import HOST, Server, find_free_port, run_server


def start_redis() -> AbstractContextManager[Server]:
    port, password = find_free_port(), secrets.token_hex(16)
    command = [install_conda_package("redis-server 8.*") / "bin/redis-server", "--bind", HOST, "--port", port]
    command += ["--requirepass", password, "--save", ""]
    return run_server("redis", command, port, {"REDIS_URL": f"redis://:{password}@{HOST}:{port}/0"})
