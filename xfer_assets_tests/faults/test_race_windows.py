"""Race windows that are too short for random fault injection to trigger reliably."""

import socket
import subprocess
import sys
import threading
from itertools import count

import pytest

from xfer_assets.datasets.lease import Lease
from xfer_assets.datasets.managed_collections import MANIFEST_COLLECTION, find_write_result
from xfer_assets.datasets.staging import create_staging_collection
from xfer_assets.datasets.state_store import StateStore
from xfer_assets.demo.servers.aws import ENV
from xfer_assets.demo.servers.process import HOST
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.engine.write_result import WriteResult
from xfer_assets.stores.mongo import connection
from xfer_assets.stores.mongo.state import MongoStateBackend
from xfer_assets.stores.objects import parse_location
from xfer_assets_tests.support.proxy import start_fault_proxy

HANDSHAKE_REQUEST_COUNT = 3  # the monitor's hello, the pooled connection's hello, and the ping

KILL_DURING_SEND_SCRIPT = """
import os, sys
from xfer_assets.pipelines.mongo_report.mail import Mailer
from xfer_assets.cli import main
Mailer._send_message = lambda *_: os.kill(os.getpid(), 9)
main()
"""


@pytest.mark.parametrize("fault_index", range(HANDSHAKE_REQUEST_COUNT))
def test_disconnect_during_mongodb_handshake_is_retried(mongo_server, monkeypatch, fault_index):
    request_indexes = count()
    with start_fault_proxy(
        mongo_server.port, lambda: {fault_index: "drop response"}.get(next(request_indexes))
    ) as port:
        # A streaming monitor would add requests at nondeterministic indexes.
        options = "directConnection=true&serverMonitoringMode=poll"
        monkeypatch.setenv("MONGO_URI", f"mongodb://{HOST}:{port}/?{options}")
        monkeypatch.setattr(connection, "_clients", {})
        with connection.get_client("MONGO_URI"):
            assert next(request_indexes) > HANDSHAKE_REQUEST_COUNT, "No request was retried"


def test_stale_manifest_is_deleted_by_next_commit(db):
    target = connection.Namespace("MONGO_URI", db.name, "items")

    def replace_partition():
        with create_staging_collection(target) as staging:
            staging.commit(WriteResult("2024-03-01", str(target)))
        return list(db[MANIFEST_COLLECTION].find())

    (stale_manifest,) = replace_partition()
    replace_partition()
    db[MANIFEST_COLLECTION].insert_one(stale_manifest)  # simulates a run that was killed after its rename
    assert len(replace_partition()) == 1
    assert find_write_result(target)


def test_mail_lease_of_killed_run_is_acquired_immediately(db, tmp_path, write_pipeline_file):
    db.orders.insert_one({"total": 1})
    source = {"database": db.name, "collection": "orders"}
    mail = {"sender": "reports@example.com", "to": "team@example.com"}
    attributes = {"name": "revenue", "source": source, "database": db.name, "destination": str(tmp_path), "mail": mail}
    today = DailyPartition.get_today()
    command = ["run", write_pipeline_file(("MongoReport", attributes)), "--day", today.key]
    assert subprocess.run([sys.executable, "-c", KILL_DURING_SEND_SCRIPT, *command]).returncode == -9
    store = StateStore(
        MongoStateBackend(connection.Namespace("MONGO_URI", db.name, "revenue"), "_xfer_leases"), "revenue"
    )
    assert store.get_state("lease")[1]["pipeline"] == "revenue"
    with Lease(store, today).acquire(pytest.fail) as lease:
        lease.verify_held()


def test_response_truncated_in_headers_is_retried(monkeypatch):
    def serve_responses():
        for response_suffix in (b"Serv", b"Content-Length: 4\r\n\r\ndata"):
            with listener.accept()[0] as client:
                client.recv(1 << 16)
                client.sendall(b"HTTP/1.1 200 OK\r\n" + response_suffix)

    with socket.create_server((HOST, 0)) as listener:
        endpoint = f"http://{HOST}:{listener.getsockname()[1]}"
        for variable_name, value in {**ENV, "AWS_ENDPOINT_URL": endpoint}.items():
            monkeypatch.setenv(variable_name, value)
        server_thread = threading.Thread(target=serve_responses, daemon=True)
        server_thread.start()
        assert parse_location("s3://lake/file").read() == b"data"
        server_thread.join()
