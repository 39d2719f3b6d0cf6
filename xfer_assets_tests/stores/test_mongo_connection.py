"""Tests of client creation. No test resolves a real host name."""

import signal
import socket
import threading

import dns.resolver
import pymongo
import pytest

from xfer_assets.demo.servers.mongod import start_mongod_process
from xfer_assets.engine.retry import set_retry_deadline
from xfer_assets.errors import TransientError, XferError
from xfer_assets.stores.mongo import connection

pytestmark = pytest.mark.xdist_group("mongo_connection")


@pytest.fixture(scope="module")
def server():
    with start_mongod_process() as server:
        yield server


@pytest.fixture
def connect_client(monkeypatch):
    clients = {}
    monkeypatch.setattr(connection, "_clients", clients)

    def connect_to_uri(uri):
        monkeypatch.setenv("MONGO_URI", uri)
        return connection.get_client("MONGO_URI")

    yield connect_to_uri
    for client in clients.values():
        client.close()


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("", {"w": "majority", "wtimeout": 60_000}),
        ("w=1&wtimeoutMS=5", {"w": 1, "wtimeout": 5}),
        ("w=0", {"w": 1, "wtimeout": 60_000}),
    ],
)
def test_write_concern_defaults_to_majority(server, connect_client, query, expected):
    assert connect_client(f"{server.env['MONGO_URI']}?{query}").write_concern.document == expected


@pytest.mark.parametrize("host", ["db.cluster-1.us-east-1.docdb.amazonaws.com", "db.mongo.cosmos.azure.com"])
def test_documentdb_and_cosmos_hosts_connect(server, connect_client, monkeypatch, host):
    original_getaddrinfo = socket.getaddrinfo
    monkeypatch.setattr(
        socket, "getaddrinfo", lambda _, *args, **kwargs: original_getaddrinfo("127.0.0.1", *args, **kwargs)
    )
    client = connect_client(f"mongodb://{host}:{server.port}/")
    assert client.admin.command("ping")["ok"]
    client.close()  # while the resolver is patched


@pytest.mark.parametrize(
    ("dns_error", "is_retried"),
    [(dns.resolver.LifetimeTimeout(timeout=1, errors=[]), True), (dns.resolver.NXDOMAIN(), False)],
)
def test_srv_lookup_failure_is_reported_and_only_a_timeout_is_retried(
    connect_client, monkeypatch, dns_error, is_retried
):
    lookups = []

    def fail_lookup(*args, **kwargs):
        lookups.append(args)
        raise dns_error

    monkeypatch.setattr(dns.resolver, "resolve", fail_lookup)
    with set_retry_deadline(1), pytest.raises(XferError, match="DNS lookup") as exc_info:
        connect_client("mongodb+srv://cluster.example.invalid/")
    assert isinstance(exc_info.value, TransientError) == (len(lookups) > 1) == is_retried


def test_uri_timeout_overrides_initial_ping_timeout(server, connect_client, monkeypatch):
    monkeypatch.setattr(connection, "_INITIAL_PING_TIMEOUT_SECONDS", 0.2)
    server.process.send_signal(signal.SIGSTOP)
    try:
        with pytest.raises(XferError, match="Cannot connect"):
            connect_client(server.env["MONGO_URI"])
    finally:
        resume_timer = threading.Timer(1, server.process.send_signal, [signal.SIGCONT])
        resume_timer.start()
    try:
        assert connect_client(server.env["MONGO_URI"] + "?serverSelectionTimeoutMS=60000").admin.command("ping")["ok"]
    finally:
        resume_timer.join()


def test_authentication_failure_hint_mentions_auth_source(server, connect_client):
    with pymongo.MongoClient(server.env["MONGO_URI"]) as client:
        client.admin.command("createUser", "reader", pwd="read-secret", roles=[])
    uri = f"mongodb://reader:read-secret@127.0.0.1:{server.port}/shop"
    with pytest.raises(XferError, match="authSource=admin"):
        connect_client(uri)
    assert connect_client(uri + "?authSource=admin").admin.command("ping")["ok"]
