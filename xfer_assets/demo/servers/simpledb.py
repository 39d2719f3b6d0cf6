"""Launcher of the fake SimpleDB server. SimpleDB itself cannot run locally."""

import json
import sys
from contextlib import AbstractContextManager
from http.client import HTTPConnection
from typing import Any

from xfer_assets.demo.servers.aws import ENV, PASSWORD
from xfer_assets.demo.servers.process import HOST, Server, find_free_port, run_server


def start_simpledb() -> AbstractContextManager[Server]:
    port = find_free_port()
    client_env = {**ENV, "AWS_ENDPOINT_URL_SIMPLEDB": f"http://{HOST}:{port}"}
    command = [sys.executable, "-m", "xfer_assets.demo.servers.simpledb_server", port]
    return run_server("simpledb", command, port, client_env, env={"SECRET": PASSWORD})


def configure_faults(server: Server, **faults: float) -> dict[str, Any]:
    """Set the `FaultConfig` of `server` from `faults`, and return and reset its counters."""
    connection = HTTPConnection(HOST, server.port, timeout=10)
    try:
        connection.request("PUT", "/", json.dumps(faults))
        counters: dict[str, Any] = json.load(connection.getresponse())
        return counters
    finally:
        connection.close()
