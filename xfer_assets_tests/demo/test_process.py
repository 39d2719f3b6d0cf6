import subprocess
import sys

import psutil
import pytest

from xfer_assets.demo.servers.process import HOST, find_free_port, is_port_open
from xfer_assets_tests.support.polling import wait_until

START_SERVER_SCRIPT = """
import time
from xfer_assets.demo.servers.minio import start_minio
with start_minio() as server:
    print(server.port, flush=True)
    time.sleep(60)
"""


def test_servers_listen_on_loopback_only(mongo_server, s3_server):
    for server in (mongo_server, s3_server):
        connections = psutil.Process(server.process.pid).net_connections()
        assert {connection.laddr.ip for connection in connections if connection.status == "LISTEN"} - {"::1"} == {HOST}


@pytest.mark.skipif(sys.platform != "linux", reason="Port reservation relies on Linux's TIME_WAIT")
def test_find_free_port_returns_unique_ports():
    """Without the reservation, 500 ephemeral ports almost certainly include a duplicate."""
    ports = [find_free_port() for _ in range(500)]
    assert len(set(ports)) == len(ports)


def test_server_exits_when_parent_is_killed():
    with subprocess.Popen([sys.executable, "-c", START_SERVER_SCRIPT], stdout=subprocess.PIPE) as parent:
        port = int(parent.stdout.readline())
        assert is_port_open(port)
        parent.kill()
    wait_until(lambda: not is_port_open(port), timeout_seconds=20)
