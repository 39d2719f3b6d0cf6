"""Production MongoDB topologies: replica sets with three members or an arbiter, and a sharded cluster."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import pymongo

from xfer_assets.demo.servers.install import install_conda_package
from xfer_assets.demo.servers.mongod import MONGODB_PACKAGE_SPEC, initiate_replica_set, start_mongod_process
from xfer_assets.demo.servers.process import HOST, Server, find_free_port, run_server
from xfer_assets_tests.support.polling import wait_until


@contextmanager
def start_replica_set(*mongod_options: str) -> Iterator[Server]:
    """Yield the first of three members, with a `MONGO_URI` that lists all of them."""
    with ExitStack() as stack:
        options = ["--replSet", "three", "--setParameter", "enableTestCommands=1", *mongod_options]
        members = [stack.enter_context(start_mongod_process(*options)) for _ in range(3)]
        initiate_replica_set("three", members, settings={"electionTimeoutMillis": 2000})
        hosts = ",".join(f"{HOST}:{member.port}" for member in members)
        yield replace(members[0], env={"MONGO_URI": f"mongodb://{hosts}/?replicaSet=three"})


@contextmanager
def start_arbiter_replica_set() -> Iterator[Server]:
    """Yield the primary of a primary, a secondary and an arbiter. Such a set's default write concern is 1."""
    with ExitStack() as stack:
        options = ["--replSet", "arbiter", "--setParameter", "enableTestCommands=1"]
        members = [stack.enter_context(start_mongod_process(*options)) for _ in range(3)]
        hosts = [f"{HOST}:{member.port}" for member in members]
        config = {
            "_id": "arbiter",
            "members": [{"_id": index, "host": host, "arbiterOnly": index == 2} for index, host in enumerate(hosts)],
            "settings": {"electionTimeoutMillis": 60_000, "heartbeatIntervalMillis": 200, "catchUpTimeoutMillis": 0},
        }
        with pymongo.MongoClient(hosts[0], directConnection=True) as client:
            client.admin.command("replSetInitiate", config)
            step_up_member(client)
        uri = f"mongodb://{hosts[0]},{hosts[1]}/?replicaSet=arbiter"
        with pymongo.MongoClient(uri, w=2, wTimeoutMS=60_000) as client:
            client.setup.barrier.insert_one({})
            wait_until(lambda: client.secondaries)
        yield replace(members[0], env={"MONGO_URI": uri})


def build_key_file_options(directory: Path) -> list[str]:
    """Return the options that enable authentication in a cluster, with a key file in `directory`."""
    (path := directory / "cluster.key").write_text("testclusterkey")
    path.chmod(0o600)
    return ["--keyFile", str(path)]


def step_up_member(member: pymongo.MongoClient[Any]) -> None:
    """Call elections until `member`, a direct connection, is the primary."""
    wait_until(lambda: member.admin.command("replSetStepUp", check=False)["ok"])


@contextmanager
def pause_replication(client: pymongo.MongoClient[Any]) -> Iterator[pymongo.MongoClient[Any]]:
    """Stop the only secondary of `client` from fetching writes, and yield a direct connection to it."""
    wait_until(lambda: client.secondaries)
    (address,) = client.secondaries
    with pymongo.MongoClient(*address, directConnection=True) as secondary:
        secondary.admin.command("configureFailPoint", "stopReplProducer", mode="alwaysOn")
        try:
            yield secondary
        finally:
            secondary.admin.command("configureFailPoint", "stopReplProducer", mode="off")


@contextmanager
def start_sharded_cluster(
    *mongod_options: str, common_options: Sequence[str] = (), add_shards: bool = True
) -> Iterator[Server]:
    """Yield a mongos for the shards `one` and `two`, whose addresses are in `env["SHARDS"]`."""
    with ExitStack() as stack:
        addresses = {}
        for replica_set_name, role in [("config", "--configsvr"), ("one", "--shardsvr"), ("two", "--shardsvr")]:
            member = stack.enter_context(
                start_mongod_process("--replSet", replica_set_name, role, *mongod_options, *common_options)
            )
            initiate_replica_set(replica_set_name, [member])
            addresses[replica_set_name] = f"{replica_set_name}/{HOST}:{member.port}"
        port = find_free_port()
        command = [install_conda_package(MONGODB_PACKAGE_SPEC) / "bin/mongos", "--configdb", addresses.pop("config")]
        command += ["--bind_ip", HOST, "--port", str(port), "--nounixsocket", *common_options]
        env = {"MONGO_URI": f"mongodb://{HOST}:{port}/", "SHARDS": " ".join(addresses.values())}
        mongos = stack.enter_context(run_server("mongos", command, port, env))
        client: pymongo.MongoClient[dict[str, Any]]
        with pymongo.MongoClient(HOST, port) as client:
            for address in addresses.values() if add_shards else ():
                client.admin.command("addShard", address)
        yield mongos
