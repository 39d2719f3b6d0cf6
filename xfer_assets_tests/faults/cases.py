"""One test case per pipeline type. Outputs are read without xfer_assets code."""

import csv
import gzip
import io
import json
import os
import random
from base64 import b64decode
from datetime import UTC, datetime

import bson
import urllib3
from click.testing import CliRunner

from xfer_assets.cli import xfer
from xfer_assets.demo import sample_backups
from xfer_assets.demo.servers.dynamodb import create_table, put_items
from xfer_assets.demo.servers.minio import BUCKET
from xfer_assets_tests.support.simpledb import read_domain_items

PARTITION_KEY, NOON_UTC = "2024-03-01", datetime(2024, 3, 1, 12, tzinfo=UTC)


def index_by_id(pairs):
    """Return the (id, text) `pairs` as a dict. If an id is duplicated, return a dict that equals no version."""
    pairs = list(pairs)
    rows = dict(pairs)
    return rows if len(rows) == len(pairs) else {"duplicate ids": len(pairs) - len(rows)}


def run_xfer_in_process(*arguments):
    """Run an `xfer` command that prepares a trial. It bypasses the fault proxies."""
    cli_result = CliRunner().invoke(xfer, arguments, catch_exceptions=False)
    assert cli_result.exit_code == 0, cli_result.output


class PipelineCase:
    """Seeds source versions 1 and 2 once. `build_settings` selects one of them.

    `read_outputs` returns each output as {id: text}, for comparison with `rows_by_version`. An output is
    replaced atomically, unless it is in `in_place_outputs`, where each row may be of either version.
    """

    component_name = None  # by default, the name of the class
    server_names = ("mongo", "s3")
    in_place_outputs = ()
    supports_local_output = True
    partition_key = PARTITION_KEY
    earlier_partition_keys = ()  # any other stored partition is a leak
    row_count, payload_bytes = 4000, 50

    def __init__(self, environment, pipeline_name, mongo_uri=None):
        self.environment, self.name, self._published_version = environment, pipeline_name, None
        if "mongo" in self.server_names:
            self.db = environment.get_mongo_client(mongo_uri or os.environ["MONGO_URI"])[pipeline_name]
        self.rows_by_version = {version: self._generate_rows(version) for version in (1, 2)}
        for version, rows in self.rows_by_version.items():
            self.seed_source(version, rows)

    def _generate_rows(self, version):
        """Return {id: text} for `version`. One third of the rows are identical in both versions."""
        rngs = random.Random(0), random.Random(version)
        return {
            row_id: rngs[row_id % 3 > 0].randbytes(self.payload_bytes).hex() for row_id in range(1, self.row_count + 1)
        }

    def prepare_command(self, pipeline_file):
        """Return the arguments of the `xfer` command that writes the selected version."""
        return ["run", pipeline_file, "--day", self.partition_key]

    def find_leaked_resources(self):
        """Return leaks in the database. `PipelineUnderTest` checks files, uploads and processes."""
        collection_names = set(self.db.list_collection_names())
        leaks = [name for name in collection_names if name.startswith("_xfer_staging")]
        collection_uuids = [collection["info"].get("uuid") for collection in self.db.list_collections()]
        leaks += [
            f"a manifest of {manifest['name']}"
            for manifest in self.db["_xfer_manifests"].find({"_id": {"$nin": collection_uuids}})
        ]
        records = self.db["_xfer_loads"].find()
        return leaks + _find_held_leases({record["_id"]["record"]: record["text"] for record in records})

    def read_collection(self, collection_name):
        return index_by_id(
            (document.get("n", document["_id"]), document["text"]) for document in self.db[collection_name].find()
        )

    def publish_collection(self, version):
        """Copy `version` to one collection, and return its name. A rerun from another collection is rejected."""
        if version != self._published_version:
            self.db[f"v{version}"].aggregate([{"$out": "source"}])
            self._published_version = version
        return "source"

    def upload_source_file(self, path, content):
        self.environment.get_aws_client("s3").put_object(Bucket=BUCKET, Key=f"in/{self.name}/{path}", Body=content)

    def get_source_url(self, path):
        return f"s3://{BUCKET}/in/{self.name}/{path}"


def _find_held_leases(records):
    lease = json.loads(records.get("lease", "{}"))
    return ["a lease"] * ("token" in lease)


class MongoExport(PipelineCase):
    row_count, payload_bytes = 700, 8000  # each file is a two-part multipart upload

    def seed_source(self, version, rows):
        documents = (
            {"_id": row_id, "at": NOON_UTC, "data": bytes.fromhex(payload)} for row_id, payload in rows.items()
        )
        self.db[f"v{version}"].insert_many(documents)

    def build_settings(self, version, destination):
        source = {"database": self.name, "collection": self.publish_collection(version), "date_field": "at"}
        return {"source": source, "destination": destination}

    def read_outputs(self, files):
        raw_documents = bson.decode_all(gzip.decompress(files["raw"]))
        ndjson_documents = map(json.loads, gzip.decompress(files["ndjson"]).splitlines())
        return {
            "raw": index_by_id((document["_id"], document["data"].hex()) for document in raw_documents),
            "ndjson": index_by_id(
                (document["_id"], b64decode(document["data"]["$binary"]["base64"]).hex())
                for document in ndjson_documents
            ),
        }


class Erasure(MongoExport):
    """`xfer erase` on one stored export. Each new version omits one more of the small rows."""

    component_name = "MongoExport"
    server_names = ("s3",)
    supports_local_output = False  # faults are positioned by request count, and a local erasure sends no request
    small_row_count = 5000

    def __init__(self, environment, pipeline_name, mongo_uri=None):
        environment.start_server("mongo")
        self.environment, self.name, self._published_version = environment, pipeline_name, None
        self.db = environment.get_mongo_client(os.environ["MONGO_URI"])[pipeline_name]
        self._rows = self._generate_rows(1) | {-index: "00" for index in range(self.small_row_count)}
        self._erased_version, self._erased_id, self._is_exported = None, None, False
        self.seed_source(1, self._rows)

    def build_settings(self, version, destination):
        if version != self._erased_version:
            previous_rows, self._erased_version, self._erased_id = dict(self._rows), version, min(self._rows)
            del self._rows[self._erased_id]
            self.rows_by_version = {version: self._rows, 3 - version: previous_rows}
        return super().build_settings(1, destination)

    def prepare_command(self, pipeline_file):
        if not self._is_exported:
            run_xfer_in_process(*super().prepare_command(pipeline_file))
            self._is_exported = True
        return ["erase", pipeline_file, "--where", f"_id={self._erased_id}", "--yes"]


class DatastoreImport(PipelineCase):
    supports_local_output = False

    def seed_source(self, version, rows):
        entities = [
            sample_backups.encode_entity(sample_backups.Key(("Row", row_id)), {"n": row_id, "text": text})
            for row_id, text in rows.items()
        ]
        for path, content in sample_backups.build_managed_export({"Row": entities}, NOON_UTC, shard_count=4).items():
            self.upload_source_file(f"v{version}/{PARTITION_KEY}/{path}", content)

    def build_settings(self, version, destination):
        return {
            "source": self.get_source_url(f"v{version}"),
            "destination": {"database": self.name},
            "indexes": [{"keys": {"n": 1}}],
        }

    def read_outputs(self, files):
        return {"entities": self.read_collection(f"{self.name}_20240301")}


class MongoReport(PipelineCase):
    row_count, payload_bytes = 4000, 150

    def seed_source(self, version, rows):
        self.inbox, self.emailed_rows = self.environment.inbox, {}
        self.db[f"v{version}"].insert_many({"_id": row_id, "at": NOON_UTC, "text": rows[row_id]} for row_id in rows)

    def build_settings(self, version, destination):
        return {
            "source": {"database": self.name, "collection": self.publish_collection(version), "date_field": "at"},
            "pipeline": [{"$project": {"text": 1}}, {"$sort": {"_id": -1}}],
            "database": self.name,
            "destination": destination,
            "mail": {"sender": "reports@example.com", "to": ["finance@example.com"]},
        }

    def _parse_csv(self, content):
        rows = csv.DictReader(io.StringIO(content.decode("utf-8-sig")))
        return index_by_id((int(row["_id"]), row["text"]) for row in rows)

    def read_outputs(self, files):
        for message in self.inbox.fetch_messages():
            self.emailed_rows = self._parse_csv(next(message.iter_attachments()).get_payload(decode=True))
        self.inbox.delete_messages()
        return {
            "collection": self.read_collection(f"{self.name}_20240301"),
            "csv": self._parse_csv(files["csv"]),
            "mail": self.emailed_rows,
        }


class _LoadCase(PipelineCase):
    in_place_outputs = ("target",)
    invalid_row_count = 100

    def seed_source(self, version, rows):
        lines = [f"{row_id},{text}" for row_id, text in rows.items()] + [f"invalid,{rows[1]}"] * self.invalid_row_count
        self.upload_source_file(f"v{version}/{PARTITION_KEY}.csv", "\n".join(["n,text", *lines, ""]).encode())

    def build_settings(self, version, destination):
        return {
            "source": {"path": self.get_source_url(f"v{version}/{{day}}.csv")},
            "columns": [{"name": "n", "type": "int"}, {"name": "text"}],
            "error_limit": {"records": self.invalid_row_count},
            "rejects": destination,
            **self.build_target_settings(),
        }

    def read_outputs(self, files):
        assert files["rejects"].count(b"\n") == self.invalid_row_count, "The rejects file is incomplete"
        return {"target": self.read_loaded_rows()}


class MongoLoad(_LoadCase):
    row_count, payload_bytes = 1000, 200  # a replica set replicates each replaced row separately

    def build_target_settings(self):
        destination = {"database": self.name, "collection": "loaded"}
        return {"destination": destination, "write_mode": "replace", "key": ["n"]}

    def read_loaded_rows(self):
        return self.read_collection("loaded")


class SimpleDbLoad(_LoadCase):
    server_names = ("s3", "simpledb")
    row_count, payload_bytes = 500, 100

    def build_target_settings(self):
        return {"domain": self.name, "item_name": "n"}

    def read_loaded_rows(self):
        items = read_domain_items(self.environment.get_aws_client("sdb"), self.name)
        return {int(item_name): "+".join(item["text"]) for item_name, item in items.items()}

    def find_leaked_resources(self):
        records = read_domain_items(self.environment.get_aws_client("sdb"), "xfer_loads").items()
        return _find_held_leases({name.removeprefix(f"{self.name}/"): item["text"][0] for name, item in records})


class SearchReconcile(PipelineCase):
    server_names = ("s3", "dynamodb", "opensearch")
    in_place_outputs = ("index",)
    row_count, payload_bytes = 200, 20

    @property
    def partition_key(self):
        return str(datetime.now(UTC).date())

    def _generate_rows(self, version):
        """Omit different rows from each `version`, so that a repair inserts, replaces and deletes."""
        return {row_id: text for row_id, text in super()._generate_rows(version).items() if row_id % 20 != version}

    def seed_source(self, version, rows):
        create_table(table := f"{self.name}_v{version}", {"n": "N"})
        put_items(table, ({"n": {"N": str(row_id)}, "text": {"S": text}} for row_id, text in rows.items()))
        if version == 1:
            self._send_request("PUT", "", {"settings": {"number_of_shards": 2, "number_of_replicas": 0}})

    def build_settings(self, version, destination):
        return {
            "table": f"{self.name}_v{version}",
            "index": self.name,
            "destination": destination,
            "repair": True,
            "repair_fields": ["n", "text"],
            "max_write_share": 1,
            "delete_orphans": True,
        }

    def read_outputs(self, files):
        self._send_request("POST", "/_refresh")
        hits = self._send_request("POST", "/_search", {"size": 10_000})["hits"]["hits"]
        return {"index": index_by_id((int(hit["_id"]), hit["_source"]["text"]) for hit in hits)}

    def find_leaked_resources(self):
        return []

    def _send_request(self, method, path, body=None):
        url = f"{os.environ['OPENSEARCH_URL']}/{self.name}{path}"
        response = urllib3.request(method, url, json=body, timeout=60)
        assert response.status == 200, response.data
        return response.json()


PIPELINE_CASES = [MongoExport, Erasure, DatastoreImport, MongoReport, MongoLoad, SimpleDbLoad, SearchReconcile]
