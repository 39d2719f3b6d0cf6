"""Tests of exports from a sharded cluster, a TLS server with authentication and a replica set."""

import pymongo
import trustme

from xfer_assets.demo.servers.mongod import start_mongod_process
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.stores.mongo import connection
from xfer_assets_tests.pipelines.mongo_export.test_export import build_orders
from xfer_assets_tests.support.clusters import start_sharded_cluster
from xfer_assets_tests.support.exports import ExportHarness
from xfer_assets_tests.support.polling import wait_until
from xfer_assets_tests.support.snapshots import UNDATED_SOURCE

TODAY_KEY = DailyPartition.get_today().key


def test_sharded_collection_exports_through_mongos_at_one_snapshot(use_server, tmp_path, force_worker_pool):
    with start_sharded_cluster() as mongos:
        use_server(mongos)
        db = connection.get_client("MONGO_URI").shop
        db.client.admin.command("shardCollection", "shop.orders", key={"_id": "hashed"})
        db.orders.insert_many(build_orders(600))
        db.orders.create_index("at")
        shard_document_counts = [stats["count"] for stats in db.orders.aggregate([{"$collStats": {"count": {}}}])]
        export_harness = ExportHarness(db, tmp_path).run_job().run_job(TODAY_KEY, source=UNDATED_SOURCE)
        db.orders.delete_many({"_id": {"$lt": 100}})
        export_harness.run_job()  # retains the deleted documents
    assert len(shard_document_counts) == 2
    assert min(shard_document_counts) > 0
    assert export_harness.read_ids() == export_harness.read_ids(TODAY_KEY) == list(range(600))
    assert (
        export_harness.read_metadata()["guarantee"]
        == export_harness.read_metadata(TODAY_KEY)["guarantee"]
        == "snapshot"
    )


def test_read_only_user_exports_over_tls(monkeypatch, tmp_path, force_worker_pool):
    certificate_authority, ca_path, key_path = trustme.CA(), tmp_path / "ca.pem", tmp_path / "server.pem"
    certificate_authority.cert_pem.write_to_path(ca_path)
    certificate_authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(key_path)
    tls_options = ["--tlsMode", "requireTLS", "--tlsCertificateKeyFile", key_path, "--tlsCAFile", ca_path]
    with start_mongod_process("--auth", *tls_options, "--tlsAllowConnectionsWithoutCertificates") as server:

        def build_uri(credentials="", options=f"tlsCAFile={ca_path}"):
            return f"mongodb://{credentials}127.0.0.1:{server.port}/?tls=true&{options}"

        with pymongo.MongoClient(build_uri()) as anonymous_client:
            anonymous_client.admin.command("createUser", "root", pwd="root-secret", roles=["root"])
        with pymongo.MongoClient(build_uri("root:root-secret@")) as root_client:
            role = {"role": "read", "db": "shop"}
            root_client.admin.command("createUser", "reader", pwd="read-secret", roles=[role])
            root_client.shop.orders.insert_many(build_orders(600))
            export_harness = ExportHarness(root_client.shop, tmp_path / "out")

        monkeypatch.setenv("MONGO_URI", build_uri("reader:read-secret@"))
        export_harness.run_job().run_job(TODAY_KEY, source=UNDATED_SOURCE)
        assert export_harness.read_ids() == export_harness.read_ids(TODAY_KEY) == list(range(600))
        assert "read-secret" not in str(export_harness.result.all_events) + str(export_harness.read_metadata())
        export_harness.assert_run_fails("not authorized.*roles", source={"database": "other"})

        monkeypatch.setattr(connection, "_INITIAL_PING_TIMEOUT_SECONDS", 1)
        monkeypatch.setenv("MONGO_URI", build_uri("reader:read-secret@", "appname=no_ca_file"))
        export_harness.assert_run_fails("certificate verify failed")


def test_export_uses_read_preference_of_uri(replica_set_server, monkeypatch, tmp_path, force_worker_pool):
    monkeypatch.setenv("MONGO_URI", replica_set_server.env["MONGO_URI"] + "&readPreference=secondary&w=3")
    db = connection.get_client("MONGO_URI").preference
    db.orders.insert_many(build_orders(600))
    # The majority commit point reaches each secondary with a delay.
    for address in db.client.secondaries:
        with pymongo.MongoClient(*address, directConnection=True, readConcernLevel="majority") as member_client:
            wait_until(lambda: member_client.preference.orders.count_documents({}) == 600)
    db.command("profile", 2)  # on the primary
    export_harness = ExportHarness(db, tmp_path).run_job()
    db.command("profile", 0)
    profile = db.system.profile.with_options(read_preference=pymongo.ReadPreference.PRIMARY)
    read_filters = [{f"command.{command_field}": "orders"} for command_field in ("find", "aggregate", "collection")]
    assert list(profile.find({"$or": read_filters})) == []
    assert (export_harness.read_ids(), export_harness.read_metadata()["guarantee"]) == (list(range(600)), "snapshot")
