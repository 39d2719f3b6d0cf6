"""The README's examples, in the order in which a new user follows them."""

import shlex
from datetime import timedelta
from pathlib import Path

import duckdb
import pymongo
import pytest

from xfer_assets.demo import sample_backups
from xfer_assets.demo.servers.mailpit import start_mailpit
from xfer_assets.demo.servers.mongod import start_mongod
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.stores.objects import parse_location
from xfer_assets_tests.support.clusters import build_key_file_options
from xfer_assets_tests.support.docs import extract_code_blocks

TODAY = DailyPartition.get_today()
FIRST_PARTITION, MIDDLE_PARTITION, YESTERDAY = (TODAY - 3).get_range(TODAY - 1)
EMAILS = ["ann@example.com", "bob@example.com"]


@pytest.fixture
def uri_by_user(tmp_path):
    """A replica set that requires authentication, with the users `root` and `reader`."""
    with start_mongod(*build_key_file_options(tmp_path)) as server:
        uri = server.env["MONGO_URI"]
        uris = {user: uri.replace("//", f"//{user}:secret@") for user in ("root", "reader")}
        with pymongo.MongoClient(uri) as client:
            client.admin.command("createUser", "root", pwd="secret", roles=["root"])
        with pymongo.MongoClient(uris["root"]) as client:
            client.admin.command("createUser", "reader", pwd="secret", roles=[{"role": "read", "db": "shop"}])
        yield uris


def test_lake_is_exported_queried_backfilled_erased_restored_and_expired(uri_by_user, run_xfer, tmp_path, monkeypatch):
    scripts = [script.replace("2026-12-01", FIRST_PARTITION.key) for script in extract_code_blocks("README.md", "sh")]
    (
        discover_command,
        export_command,
        query_command,
        status_command,
        backfill_command,
        erase_command,
        restore_command,
    ) = map(shlex.split, "".join(scripts).splitlines())

    def run_command(command, exit_code=0):
        assert command[0] == "xfer"
        cli_result = run_xfer(*command[1:])
        assert cli_result.exit_code == exit_code, cli_result.output
        return cli_result.stdout

    def query_totals():
        assert query_command[:-1] == ["duckdb", "-c"]
        with duckdb.connect() as connection:
            return dict(connection.sql(query_command[-1]).fetchall())

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MONGO_URI", uri_by_user["reader"])
    with pymongo.MongoClient(uri_by_user["root"]) as client:
        shop = client.shop
        shop.customers.insert_many({"email": email} for email in EMAILS)
        shop.orders.create_index("created_at")
        shop.orders.insert_many(
            {"created_at": partition.start, "email": email, "total": total}
            for partition in (FIRST_PARTITION, MIDDLE_PARTITION, YESTERDAY)
            for email, total in zip(EMAILS, (50, 150.5), strict=True)
        )
        assert discover_command[-2] == ">"
        (pipeline_file := Path(discover_command[-1])).write_text(run_command(discover_command[:-2]))
        run_command(export_command)
        assert query_totals() == {YESTERDAY.date: 200.5}

        assert f"missing   {FIRST_PARTITION} to {MIDDLE_PARTITION}\n" in run_command(status_command, exit_code=1)
        run_command(backfill_command)
        run_command(status_command)
        assert query_totals() == dict.fromkeys([FIRST_PARTITION.date, MIDDLE_PARTITION.date, YESTERDAY.date], 200.5)

        for collection in (shop.orders, shop.customers):
            collection.delete_many({"email": EMAILS[0]})
        run_command(erase_command)
        assert list(query_totals().values()) == [150.5] * 3
        assert duckdb.sql("SELECT email FROM 'lake/shop/customers/parquet/*/*.parquet'").fetchall() == [(EMAILS[1],)]

        orders = list(shop.orders.find(sort=[("_id", 1)]))
        shop.orders.delete_one({"created_at": MIDDLE_PARTITION.start})
        monkeypatch.setenv("MONGO_URI", uri_by_user["root"])
        assert "1 inserted, 2 already present" in run_command(restore_command)
        assert list(shop.orders.find(sort=[("_id", 1)])) == orders

    monkeypatch.setenv("MONGO_URI", uri_by_user["reader"])
    pipeline_file.write_text(pipeline_file.read_text().replace("attributes:\n", "attributes:\n  retention_days: 1\n"))
    run_command(export_command)
    assert query_totals() == {YESTERDAY.date: 150.5}
    assert f"expired   {FIRST_PARTITION} to {MIDDLE_PARTITION}" in run_command(status_command)


def test_backup_is_imported_and_its_report_is_mailed(db, s3, run_xfer, use_server, tmp_path):
    properties = {"Country": "DE", "Revenue": 21}
    entities = [sample_backups.encode_entity(sample_backups.Key(("Purchase", index)), properties) for index in (1, 2)]
    files = sample_backups.build_managed_export({"Purchase": entities}, YESTERDAY.start + timedelta(hours=1))
    sample_backups.write_files(parse_location(f"{s3}/backups/tracking/{YESTERDAY}"), files)
    [pipeline_yaml] = extract_code_blocks("README.md")
    (tmp_path / "report.yaml").write_text(pipeline_yaml.replace("s3:/", s3).replace("reporting", db.name))
    with start_mailpit() as mail_server:
        use_server(mail_server)
        cli_result = run_xfer("run", tmp_path / "report.yaml")
        db.client.drop_database("xfer_reports")
        assert cli_result.exit_code == 0, cli_result.output
        [message] = mail_server.fetch_messages()
    assert next(message.iter_attachments()).get_payload(decode=True).decode("utf-8-sig").split() == [
        "_id,revenue",
        "DE,42",
    ]
