"""Throttling, server failures and authentication."""

import json
import os
import ssl
import subprocess
import sys
import time
from base64 import b64encode
from itertools import count

import pytest
import trustme

from xfer_assets.demo.servers.process import HOST, find_free_port
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.pipelines.search_reconcile import scan
from xfer_assets.stores.opensearch import Index
from xfer_assets.stores.opensearch_http import Cluster
from xfer_assets_tests.pipelines.search_reconcile.conftest import UNRESTRICTED_REPAIR
from xfer_assets_tests.pipelines.search_reconcile.sigv4_verifier import is_signature_valid

THROTTLED_RESPONSE = 400, {"__type": "ProvisionedThroughputExceededException", "message": "Throughput exceeded"}


@pytest.fixture
def seeded_mismatches(catalog, monkeypatch):
    """Seed 30 items, omit m0 to m14 from the index, and return the mismatches. Index pages contain 4 documents."""
    monkeypatch.setattr(scan, "MAX_PAGE_ROWS", 4)
    catalog.create_table_and_index().seed_table_and_index(15)
    catalog.put_table_items(*({"sku": f"m{index}"} for index in range(15)))
    return {f"m{index}": "missing" for index in range(15)}


def is_index_complete(catalog):
    return catalog.send_request("GET", "/_count")["count"] == 30


def test_throttling_empty_pages_and_unprocessed_keys_lose_no_items(
    catalog, seeded_mismatches, intercept_requests, retry_delays_seconds
):
    request_counter = count()

    def throttle_or_truncate_response(request):
        request_body = request.json_body
        if (cycle_index := next(request_counter) % 3) == 0:
            return THROTTLED_RESPONSE
        if request.operation == "Scan" and cycle_index == 1 and "ExclusiveStartKey" in request_body:
            return 200, {"Items": [], "Count": 0, "LastEvaluatedKey": request_body["ExclusiveStartKey"]}
        if request.operation == "Scan":
            return request.forward_request(request_body | {"Limit": 7})
        if request.operation == "BatchGetItem":
            table_request = request_body["RequestItems"][catalog.name]
            assert table_request["ConsistentRead"]
            remaining_keys, table_request["Keys"] = table_request["Keys"][1:], table_request["Keys"][:1]
            unprocessed_keys = {catalog.name: {"Keys": remaining_keys}} if remaining_keys else {}
            return 200, json.loads(request.forward_request(request_body)[1]) | {"UnprocessedKeys": unprocessed_keys}
        return None

    intercept_requests("table", throttle_or_truncate_response)
    catalog.assert_run_succeeds(**UNRESTRICTED_REPAIR)
    assert catalog.read_mismatches() == seeded_mismatches
    assert is_index_complete(catalog)
    assert max(retry_delays_seconds) > 1


def test_persistently_unprocessed_keys_are_not_treated_as_deleted(catalog, intercept_requests, retry_delays_seconds):
    catalog.create_table_and_index().index_documents({"a": {}})

    def return_unprocessed_keys(request):
        if request.operation == "BatchGetItem":
            return 200, {"Responses": {}, "UnprocessedKeys": request.json_body["RequestItems"]}
        return None

    intercept_requests("table", return_unprocessed_keys)
    output = catalog.assert_run_fails(repair=True, delete_orphans=True, max_orphan_share=1)
    assert "repeatedly returned unprocessed keys" in output
    assert catalog.get_document("a") == {}


def test_rate_limit_bounds_read_units(catalog, seeded_mismatches, intercept_requests):
    def report_one_unit_per_item(request):
        if request.operation != "Scan":
            return None
        page = json.loads(request.forward_request()[1])
        return 200, page | {"ConsumedCapacity": {"CapacityUnits": page["Count"]}}

    requests = intercept_requests("table", report_one_unit_per_item)
    catalog.assert_run_succeeds("--select", "catalog/table_keys", read_units_per_second=40)
    assert catalog.get_write_result("table_keys").duration_seconds >= 30 / 40
    assert [request.json_body["Limit"] for request in requests if b"Segment" in request.body][:3] == [10, 2, 2]


def test_only_throttled_bulk_items_are_retried(catalog, seeded_mismatches, intercept_requests, retry_delays_seconds):
    request_counter, throttled_item = count(), {"index": {"status": 429, "error": {"type": "rejected_execution"}}}

    def throttle_bulk_request(request):
        if request.operation != "_bulk":
            return None
        if (request_index := next(request_counter)) < 2:
            return [(429, {}), (403, {"message": "Request throttled"})][request_index]
        lines = request.body.splitlines(keepends=True)
        processed_items = json.loads(request.forward_request(b"".join(lines[:12]))[1])["items"]
        return 200, {"items": processed_items + [throttled_item] * (len(lines) // 2 - len(processed_items))}

    requests = intercept_requests("index", throttle_bulk_request)
    assert "15 indexed" in catalog.assert_run_succeeds(**UNRESTRICTED_REPAIR)
    assert [request.body.count(b"_id") for request in requests if request.operation == "_bulk"] == [15, 15, 15, 9, 3]
    assert len(retry_delays_seconds) == 4
    assert is_index_complete(catalog)


def test_unavailable_shard_fails_run(catalog, search_server, retry_delays_seconds):
    catalog.create_table_and_index().put_table_items({"sku": "a"})
    catalog.send_request("DELETE", "")
    settings = {"number_of_shards": 3, "routing.allocation.total_shards_per_node": 2}
    catalog.send_request("PUT", "?timeout=500ms", {"settings": settings})
    assert "1 of its shards failed" in catalog.assert_run_fails(**UNRESTRICTED_REPAIR)
    assert catalog.find_partition("mismatches") is None


@pytest.mark.parametrize(
    ("response_override", "message"),
    [
        ({"_shards": {"total": 3, "successful": 2, "failed": 1}}, "1 of its shards failed"),
        ({"timed_out": True}, "the search timed out"),
        ({"hits": {"total": {"value": 15}, "hits": []}}, "ended after 4 of 15 documents"),
    ],
)
def test_partial_page_is_not_treated_as_end_of_scroll(
    catalog, seeded_mismatches, intercept_requests, retry_delays_seconds, response_override, message
):
    remaining_failure_count = 1

    def return_partial_page(request):
        nonlocal remaining_failure_count
        if (request.method, request.operation) == ("POST", "scroll") and remaining_failure_count:
            remaining_failure_count -= 1
            return 200, json.loads(request.forward_request()[1]) | response_override
        return None

    intercept_requests("index", return_partial_page)
    catalog.assert_run_succeeds()
    assert catalog.read_mismatches() == seeded_mismatches
    previous_result, remaining_failure_count = catalog.get_write_result("index_keys"), 100
    assert message in catalog.assert_run_fails()
    assert catalog.get_write_result("index_keys") == previous_result
    assert catalog.send_request("GET", "/_stats/search")["_all"]["total"]["search"]["scroll_current"] == 0


def test_rerun_completes_killed_repair(catalog, seeded_mismatches, intercept_requests, tmp_path):
    settings = {**UNRESTRICTED_REPAIR, "bulk_megabytes": 0.0002}
    catalog.assert_run_succeeds("--select", "catalog/table_keys", **settings)  # this writes the YAML file
    request_counter = count()

    def kill_process_on_second_bulk_request(request):
        if request.operation == "_bulk" and next(request_counter) == 1:
            process.kill()

    intercept_requests("index", kill_process_on_second_bulk_request)
    partition_key = str(DailyPartition.get_today())
    command = [sys.executable, "-m", "xfer_assets", "run", tmp_path / "pipelines.yaml"]
    process = subprocess.Popen([*command, "--day", partition_key])
    assert process.wait(60) == -9
    assert catalog.find_partition("repair") is None
    catalog.assert_run_succeeds("--missing", **settings)
    assert set(catalog.read_repair_outcomes().values()) == {"superseded", "indexed"}
    assert is_index_complete(catalog)
    assert len(list(tmp_path.glob("out/catalog/repair/*/*"))) == 2


def test_unreachable_cluster_fails_without_retry(catalog, monkeypatch, retry_delays_seconds):
    monkeypatch.setenv("OPENSEARCH_URL", f"http://ann:hunter22@{HOST}:{find_free_port()}")
    output = catalog.assert_run_fails()
    assert "Cannot reach http://127.0.0.1" in output
    assert "hunter22" not in output
    assert not retry_delays_seconds
    monkeypatch.setenv("OPENSEARCH_URL", f"{HOST}:1")
    assert "is not an http:// or https:// URL" in catalog.assert_run_fails()


def test_basic_auth_requires_trusted_certificate_and_valid_password(
    catalog, seeded_mismatches, intercept_requests, tmp_path
):
    certificate_authority, tls_context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    certificate_authority.issue_cert(HOST).configure_cert(tls_context)
    certificate_authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    expected_authorization = "Basic " + b64encode("ann:p@ss/wörd".encode()).decode()

    def check_authorization(request):
        return None if request.headers["authorization"] == expected_authorization else (401, b"Unauthorized")

    requests = intercept_requests("index", check_authorization, tls_context, "ann:p%40ss%2Fw%C3%B6rd@")
    assert "is not trusted" in catalog.assert_run_fails()
    assert not requests
    catalog.assert_run_succeeds(search={"ca_file": "ca.pem"})
    assert catalog.read_mismatches() == seeded_mismatches
    intercept_requests("index", check_authorization, tls_context, "ann:wrong-password@")
    output = catalog.assert_run_fails(search={"ca_file": "ca.pem"})
    assert "Check the user and password in OPENSEARCH_URL" in output
    assert "wrong-password" not in output


@pytest.mark.parametrize("service", ["es", "aoss"])
def test_sigv4_signature_matches_received_request(catalog, seeded_mismatches, intercept_requests, service):
    def check_authorization(request):
        signing_arguments = os.environ["AWS_SECRET_ACCESS_KEY"], "us-east-1", service
        if not is_signature_valid(request.method, request.path, request.headers, request.body, *signing_arguments):
            return 403, {"message": "The signature does not match"}
        is_unsupported = service == "aoss" and ("scroll" in request.path or "_refresh" in request.path)
        return (404, b"") if is_unsupported else None

    catalog.send_request("POST", "/_refresh")
    intercept_requests("index", check_authorization)
    catalog.assert_run_succeeds(search={"sigv4": service}, index=f"{catalog.name}*")
    assert "15 indexed" in catalog.assert_run_succeeds(search={"sigv4": service}, **UNRESTRICTED_REPAIR)
    assert catalog.read_mismatches() == seeded_mismatches


def test_sigv4_verifier_accepts_only_signature_from_aws_test_suite():
    """The case get-vanilla-query-order-key-case of AWS's Signature Version 4 test suite."""
    authorization = (
        "AWS4-HMAC-SHA256 Credential=AKIDEXAMPLE/20150830/us-east-1/service/aws4_request, "
        "SignedHeaders=host;x-amz-date, Signature=b97d918cfa904a5beff61c982a1b6f458b799221646efd99d3219ec94cdf2500"
    )
    headers = {"Host": "example.amazonaws.com", "X-Amz-Date": "20150830T123600Z", "Authorization": authorization}
    arguments = headers, b"", "wJalrXUtnFEMI/K7MDENG+bPxRfiCYEXAMPLEKEY", "us-east-1", "service"
    assert is_signature_valid("GET", "/?Param2=value2&Param1=value1", *arguments)
    assert not is_signature_valid("GET", "/?Param2=value2&Param1=other", *arguments)


def test_expiring_credentials_are_refreshed(catalog, intercept_requests, monkeypatch, tmp_path):
    catalog.create_table_and_index()
    expiration = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + 120))
    credentials_path = tmp_path / "issued.json"
    (tmp_path / "config").write_text(f"[default]\ncredential_process = cat {credentials_path}\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    requests = intercept_requests("index")
    for token in ("first", "second"):
        credentials = {"AccessKeyId": "id", "SecretAccessKey": "key", "SessionToken": token}
        credentials_path.write_text(json.dumps({"Version": 1, "Expiration": expiration, **credentials}))
        Index(Cluster(sigv4="es"), catalog.name).refresh_index()
    assert [request.headers["X-Amz-Security-Token"] for request in requests] == ["first", "second"]
