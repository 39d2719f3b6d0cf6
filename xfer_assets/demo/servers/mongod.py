"""Launcher of a local MongoDB server."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import pymongo

from xfer_assets.demo.servers.install import install_conda_package
from xfer_assets.demo.servers.process import HOST, Server, find_free_port, run_server

MONGODB_PACKAGE_SPEC = "mongodb 8.0.*"


def start_mongod_process(*arguments: str) -> AbstractContextManager[Server]:
    """Start mongod with extra `arguments`. Without any, it is a standalone server."""
    port = find_free_port()
    command = [install_conda_package(MONGODB_PACKAGE_SPEC) / "bin/mongod", "--dbpath", ".", "--nounixsocket"]
    command += ["--setParameter", "diagnosticDataCollectionEnabled=false"]  # most of an idle server's CPU time
    command += ["--bind_ip", HOST, "--port", str(port), *arguments]
    return run_server("mongod", command, port, {"MONGO_URI": f"mongodb://{HOST}:{port}/"})


@contextmanager
def start_mongod(*arguments: str) -> Iterator[Server]:
    """Start a single-node replica set, which supports snapshot reads."""
    with start_mongod_process("--replSet", "sandbox", *arguments) as server:
        initiate_replica_set("sandbox", [server])
        yield server


def initiate_replica_set(replica_set_name: str, members: list[Server], **settings: Any) -> None:
    """Initiate replica set `replica_set_name` with `members`, and wait until `members[0]` is the primary."""
    member_configs = [{"_id": index, "host": f"{HOST}:{member.port}"} for index, member in enumerate(members)]
    client: pymongo.MongoClient[dict[str, Any]]
    with pymongo.MongoClient(HOST, members[0].port, directConnection=True) as client:
        client.admin.command("replSetInitiate", {"_id": replica_set_name, "members": member_configs, **settings})
        with pymongo.timeout(60):
            while not client.admin.command("hello")["isWritablePrimary"]:
                time.sleep(0.05)
