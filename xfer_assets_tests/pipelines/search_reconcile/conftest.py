import json
import secrets
from contextlib import ExitStack
from decimal import Decimal
from types import SimpleNamespace
from urllib.parse import quote

import pytest
import tenacity
import urllib3
from boto3.dynamodb.types import TypeSerializer

from xfer_assets.datasets.dataset import Dataset
from xfer_assets.demo.servers.dynamodb import create_table, put_items, start_moto
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.stores import aws
from xfer_assets.stores.objects import parse_location
from xfer_assets_tests.pipelines.search_reconcile.http_proxy import REQUEST_TIMEOUT_SECONDS, run_http_proxy
from xfer_assets_tests.support.postgres import start_postgres

SELECT_REPAIR = ("--select", "catalog/repair")
UNRESTRICTED_REPAIR = {"repair": True, "max_write_share": 1, "repair_fields": ["*"]}


@pytest.fixture(scope="package")
def search_server(opensearch_server):
    return opensearch_server


@pytest.fixture(scope="session")
def dynamodb_server():
    with start_moto() as server:
        yield server


@pytest.fixture(scope="session")
def postgres_server():
    with start_postgres() as server:
        yield server


@pytest.fixture
def warehouse_env(postgres_server, monkeypatch):
    monkeypatch.setenv("WAREHOUSE_URL", postgres_server.env["POSTGRES_URL"])


@pytest.fixture
def retry_delays_seconds(monkeypatch):
    """Disable retry sleeps, and return the list that records each requested delay."""
    delays_seconds = []
    monkeypatch.setattr(tenacity.nap, "time", SimpleNamespace(sleep=delays_seconds.append))
    return delays_seconds


@pytest.fixture
def intercept_requests(search_server, dynamodb_server, monkeypatch):
    """Yield a function that proxies `target` ("table" or "index") and returns the list of recorded requests."""
    servers = {"table": (dynamodb_server, "AWS_ENDPOINT_URL_DYNAMODB"), "index": (search_server, "OPENSEARCH_URL")}

    def start_proxy(target, handle_request=lambda request: None, tls_context=None, userinfo=""):
        server, env_variable = servers[target]
        url, requests = stack.enter_context(run_http_proxy(server.port, handle_request, tls_context))
        monkeypatch.setenv(env_variable, url.replace("://", f"://{userinfo}"))
        return requests

    with ExitStack() as stack:
        yield start_proxy


class ReconcileHarness:
    """A table and an index with the same name, populated independently of the pipeline's code."""

    def __init__(self, url, run_pipeline, destination):
        self.name, self.destination = f"t{secrets.token_hex(4)}", str(destination)
        self._search_url, self._run_pipeline, self._dynamodb_client = url, run_pipeline, aws.get_client("dynamodb")

    def create_table_and_index(self, key_schema=None, mappings=None, **settings):
        create_table(self.name, key_schema or {"sku": "S"})
        settings = {"number_of_shards": 3, "number_of_replicas": 0, **settings}
        # An unmapped field is stored in _source, regardless of its type.
        body = {"settings": settings, "mappings": {"dynamic": False, **(mappings or {})}}
        self.send_request("PUT", "", body)
        return self

    def send_request(self, method, path, body=None):
        body_text = body if body is None or isinstance(body, str) else json.dumps(body)
        url, headers = f"{self._search_url}/{self.name}{path}", {"Content-Type": "application/json"}
        response = urllib3.request(
            method, url, body=body_text and body_text.encode(), headers=headers, timeout=REQUEST_TIMEOUT_SECONDS
        )
        assert response.status < 300 or method in ("GET", "DELETE"), response.data
        return json.loads(response.data, parse_float=Decimal)

    def put_table_items(self, *items):
        put_items(self.name, (TypeSerializer().serialize(item)["M"] for item in items))

    def delete_table_item(self, sku):
        self._dynamodb_client.delete_item(TableName=self.name, Key={"sku": {"S": sku}})

    def index_documents(self, documents):
        """Index `documents`, a mapping from id to a dict or JSON text."""
        rows = (
            row for document_id, document in documents.items() for row in ({"index": {"_id": document_id}}, document)
        )
        lines = (f"{row if isinstance(row, str) else json.dumps(row)}\n" for row in rows)
        assert not self.send_request("POST", "/_bulk", "".join(lines))["errors"]

    def seed_table_and_index(self, item_count):
        """Write `item_count` items (s0, s1, ...) and their matching documents."""
        self.put_table_items(*({"sku": f"s{index}", "n": index} for index in range(item_count)))
        self.index_documents({f"s{index}": {"sku": f"s{index}", "n": index} for index in range(item_count)})

    def get_document(self, document_id):
        return self.send_request("GET", f"/_doc/{quote(document_id, safe='')}").get("_source")

    def run_pipeline(self, *arguments, **settings):
        attributes = {"name": "catalog", "table": self.name, "index": self.name}
        return self._run_pipeline({**attributes, "destination": self.destination, **settings}, arguments)

    def assert_run_succeeds(self, *arguments, **settings):
        cli_result = self.run_pipeline(*arguments, **settings)
        assert cli_result.exit_code == 0, cli_result.output
        return cli_result.output

    def assert_run_fails(self, *arguments, **settings):
        cli_result = self.run_pipeline(*arguments, **settings)
        assert cli_result.exit_code == 1, cli_result.output
        assert "Traceback" not in cli_result.output
        return cli_result.output

    def find_partition(self, stage):
        return Dataset(parse_location(self.destination) / "catalog" / stage).find_partition(DailyPartition.get_today())

    def get_write_result(self, stage):
        return self.find_partition(stage).manifest.write_result

    def read_rows(self, stage):
        blocks = (
            block for shard in self.find_partition(stage).create_shards() for block in shard.iter_decompressed_blocks()
        )
        return [json.loads(line) for block in blocks for line in block.splitlines()]

    def read_mismatches(self):
        return {row["id"]: row["kind"] for row in self.read_rows("mismatches")}

    def read_repair_outcomes(self):
        return {row["id"]: row["outcome"] for row in self.read_rows("repair")}


@pytest.fixture
def catalog(search_server, dynamodb_server, use_server, run_xfer, write_pipeline_file, tmp_path):
    use_server(dynamodb_server)

    def run_pipeline(attributes, arguments):
        day_arguments = () if "--day" in arguments else ("--day", DailyPartition.get_today())
        return run_xfer("run", write_pipeline_file(("SearchReconcile", attributes)), *day_arguments, *arguments)

    harness = ReconcileHarness(use_server(search_server).env["OPENSEARCH_URL"], run_pipeline, tmp_path / "out")
    yield harness
    harness.send_request("DELETE", "")
