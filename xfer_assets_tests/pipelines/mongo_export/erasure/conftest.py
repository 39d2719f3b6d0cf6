"""A database export that is stored once, and copied for each test."""

import gzip
import json
import secrets
import shutil
from datetime import timedelta

import bson
import pyarrow.parquet as pq
import pytest
import yaml
from bson import Decimal128, ObjectId
from click.testing import CliRunner

from xfer_assets.cli import xfer
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.stores.mongo import connection

ALICE_EMAIL, ALICE_NEW_EMAIL, BOB_EMAIL, BOB_OLD_EMAIL = (
    "alice@example.com",
    "alice@new.example",
    "bob@example.com",
    "bob@old.example",
)
ALICE_ID, BOB_ID, CAROL_ID = (ObjectId(digit * 24) for digit in "abc")
PARTITIONS = [DailyPartition.get_today() - day_count for day_count in (3, 2, 1)]
COLLECTIONS = {
    "orders": {"date_field": "at", "filter": {"phone": {"$ne": 0}}, "format": "plain", "schema": {"total": "double"}},
    "customers": {"incremental": True, "outputs": ["parquet", "changes"]},
}


class ErasureHarness:
    """Runs commands on the pipeline file under `directory`, and reads the files of its destination."""

    def __init__(self, directory, database_name):
        self.pipeline_file, self.root, self.database_name = (
            directory / "shop.yaml",
            directory / "lake" / "shop",
            database_name,
        )

    def write_pipeline_file(self, *other_pipelines, **collections):
        """Write the pipeline file. Each of `collections` updates a collection's settings, or is None to skip it."""
        settings = {
            collection_name: None
            if (overrides := collections.get(collection_name, {})) is None
            else defaults | overrides
            for collection_name, defaults in COLLECTIONS.items()
        }
        attributes = {"name": "shop", "start_date": PARTITIONS[0].key, "source": {"database": self.database_name}}
        attributes |= {"destination": "lake", "outputs": ["ndjson", "parquet"], "speed": {"workers": 2}}
        document = {"type": "xfer_assets.MongoDatabaseExport", "attributes": attributes | {"collections": settings}}
        self.pipeline_file.write_text(yaml.safe_dump_all([document, *other_pipelines]))

    def run_command(self, command, *arguments, exit_code=0, **options):
        arguments = [command, self.root if command == "verify" else self.pipeline_file, *arguments]
        cli_result = CliRunner().invoke(xfer, list(map(str, arguments)), catch_exceptions=False, **options)
        assert cli_result.exit_code == exit_code, cli_result.output
        return cli_result.output

    def run_erase(self, *arguments, **options):
        """Run `xfer erase --yes` without MONGO_URI."""
        return self.run_command("erase", *arguments, "--yes", env={"MONGO_URI": None}, **options)

    def get_directory(self, asset, day_index):
        return self.root / asset / f"dt={PARTITIONS[0] + day_index}"

    def get_data_path(self, asset, day_index):
        [path] = self.get_directory(asset, day_index).glob("[!_]*")
        return path

    def read_manifest(self, asset, day_index):
        [path] = self.get_directory(asset, day_index).glob("_manifest*")
        return json.loads(path.read_text())

    def read_rows(self, asset, day_index):
        path = self.get_data_path(asset, day_index)
        if path.suffix == ".parquet":
            return pq.ParquetFile(path).read().to_pylist()
        file_bytes = gzip.decompress(path.read_bytes())
        return bson.decode_all(file_bytes) if ".bson" in path.name else list(map(json.loads, file_bytes.splitlines()))

    def read_ids(self, asset, day_index):
        return sorted(str(row["_id"]) for row in self.read_rows(asset, day_index))

    def read_files(self):
        return {path: path.read_bytes() for path in self.root.rglob("*") if path.is_file()}

    def find_files_containing(self, *values):
        """Return the files that contain any of the strings or ObjectIds in `values`, in any encoding."""
        patterns = [str(value).encode() for value in values]
        patterns += [value.binary for value in values if isinstance(value, ObjectId)]
        paths = []
        for path, file_bytes in self.read_files().items():
            if file_bytes.startswith(b"PAR1"):
                file_bytes += str(pq.ParquetFile(path).read().to_pylist()).encode()
            elif file_bytes.startswith(b"\x1f\x8b"):
                file_bytes = gzip.decompress(file_bytes)
            paths += [str(path.relative_to(self.root))] * any(pattern in file_bytes for pattern in patterns)
        return paths

    def get_states(self):
        """Return the states of the stored partitions."""
        cli_result = CliRunner().invoke(xfer, ["status", str(self.pipeline_file), "--json"], catch_exceptions=False)
        ranges_by_asset = json.loads(cli_result.stdout)["assets"]
        return {state_range["state"] for ranges in ranges_by_asset.values() for state_range in ranges} - {"missing"}


@pytest.fixture(scope="session")
def stored_harness(mongo_server, tmp_path_factory):
    """Three partitions of orders and three snapshots of customers. Two customers' emails change in the second."""
    with pytest.MonkeyPatch.context() as patcher:
        patcher.setenv("MONGO_URI", mongo_server.env["MONGO_URI"])
        db = connection.get_client("MONGO_URI")[f"test_{secrets.token_hex(4)}"]
        harness = ErasureHarness(tmp_path_factory.mktemp("lake"), db.name)
        harness.write_pipeline_file()
        db.orders.insert_many(
            {
                "_id": index,
                "at": PARTITIONS[day_index].start + timedelta(hours=index),
                "buyers": [{"email": email}],
                "phone": 5550000 + index,
                "card": {"number": f"card-{index}"},
                "total": index,
                "price": Decimal128("1.10"),
            }
            for index, (day_index, email) in enumerate(
                [(0, ALICE_EMAIL), (0, BOB_EMAIL), (1, BOB_EMAIL), (2, ALICE_EMAIL), (2, BOB_EMAIL)]
            )
        )
        harness.run_command("run", "--select", "shop/orders", "--from", PARTITIONS[0], "--to", PARTITIONS[-1])
        emails_by_partition = [
            {ALICE_ID: ALICE_EMAIL, BOB_ID: BOB_OLD_EMAIL, CAROL_ID: "carol@example.com"},
            {ALICE_ID: ALICE_NEW_EMAIL, BOB_ID: BOB_EMAIL, CAROL_ID: "carol@example.com"},
            {BOB_ID: BOB_EMAIL, CAROL_ID: "carol@new.example"},
        ]
        for partition, emails in zip(PARTITIONS, emails_by_partition, strict=True):
            db.customers.delete_many({})
            db.customers.insert_many({"_id": customer_id, "email": email} for customer_id, email in emails.items())
            patcher.setattr(DailyPartition, "get_today", lambda timezone="UTC", partition=partition: partition)
            harness.run_command("run", "--select", "shop/customers", "--day", partition)
    yield harness
    db.client.drop_database(db)


@pytest.fixture
def harness(stored_harness, mongo_server, use_server, tmp_path):
    """A copy of the stored files. Tests must not change their source database."""
    use_server(mongo_server)
    shutil.copytree(stored_harness.pipeline_file.parent, tmp_path, dirs_exist_ok=True)
    return ErasureHarness(tmp_path, stored_harness.database_name)


@pytest.fixture
def empty_harness(db, tmp_path):
    return ErasureHarness(tmp_path, db.name)
