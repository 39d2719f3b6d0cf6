"""Behavior of S3 and S3-compatible stores that the default MinIO server does not exercise."""

import base64
import hashlib
import os
import re
import threading
import time
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qs, urlsplit

import pytest
import urllib3

from xfer_assets.datasets.dataset import Dataset
from xfer_assets.demo.servers.aws import PASSWORD, USER
from xfer_assets.demo.servers.minio import BUCKET, start_minio
from xfer_assets.engine.progress import ExecutionLimits, ProgressTracker
from xfer_assets.engine.stream import ReadPlan
from xfer_assets.errors import XferError
from xfer_assets.formats.bson import BsonFormat
from xfer_assets.stores.objects import parse_location
from xfer_assets.stores.objects.s3 import MIN_PART_BYTES, S3Path, compute_part_size_bytes
from xfer_assets.stores.opensearch import Index
from xfer_assets.stores.opensearch_http import Cluster
from xfer_assets_tests.io_managers.test_contract import PARTITION
from xfer_assets_tests.support.http_server import start_http_server
from xfer_assets_tests.support.seaweedfs import SEAWEEDFS
from xfer_assets_tests.support.shards import RandomShard


@pytest.fixture
def recorded_requests(s3, s3_server, monkeypatch):
    """The query, headers and body of each request to MinIO, as a forwarding proxy receives them."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def forward_request(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            requests.append((parse_qs(urlsplit(self.path).query), self.headers, body))
            url = s3_server.env["AWS_ENDPOINT_URL"] + self.path
            response = urllib3.request(self.command, url, body=body, headers=dict(self.headers), timeout=30)
            self.send_response(response.status)
            self.send_header("Content-Length", str(len(response.data)))
            self.send_header("ETag", response.headers.get("ETag", ""))
            self.send_header("x-amz-checksum-crc32", response.headers.get("x-amz-checksum-crc32", ""))
            self.end_headers()
            self.wfile.write(response.data)

        do_GET = do_PUT = do_POST = forward_request

    with start_http_server(Handler) as url:
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        yield requests


def write_random_partition(url, size_megabytes, estimated_bytes=0):
    plan, tracker = ReadPlan([RandomShard(size_megabytes)], estimated_bytes), ProgressTracker(ExecutionLimits(1))
    return Dataset(parse_location(url) / "orders" / "raw").write(PARTITION, plan, BsonFormat(), "none", tracker)


@pytest.mark.parametrize(("estimated_bytes", "part_bytes"), [(0, MIN_PART_BYTES), (9 * 10**9, 9 * 10**6)])
def test_upload_parts_have_equal_sizes_except_the_last(s3, recorded_requests, estimated_bytes, part_bytes):
    """Cloudflare R2 rejects the completion of an upload with unequal parts."""
    size_bytes = write_random_partition(s3, 19, estimated_bytes).size_bytes
    part_sizes_bytes = {
        query["partNumber"][0]: len(body) for query, _, body in recorded_requests if "partNumber" in query
    }
    assert part_sizes_bytes == {"1": part_bytes, "2": part_bytes, "3": size_bytes - 2 * part_bytes}


@pytest.mark.parametrize("extra_bytes", [0, 1])
def test_write_larger_than_a_part_is_split(s3, extra_bytes):
    location, content = parse_location(s3) / "large", os.urandom(2 * MIN_PART_BYTES + extra_bytes)
    location.start_upload("id").write_and_commit([content])
    (file_info,) = location.parent.walk_files()
    assert file_info.version.endswith(f'-{2 + extra_bytes}"') and file_info.read() == content


@pytest.mark.parametrize("estimated_bytes", [0, 10**9, 10**11, 5 * 2**40, 10**15])
def test_ten_thousand_parts_exceed_5_tib_within_s3_part_size_limits(estimated_bytes):
    part_sizes_bytes = [compute_part_size_bytes(part_number, estimated_bytes) for part_number in range(1, 10_001)]
    assert sum(part_sizes_bytes) > 5 * 2**40
    assert 5 * 2**20 <= min(part_sizes_bytes) <= max(part_sizes_bytes) <= 5 * 2**30
    assert part_sizes_bytes[0] * part_sizes_bytes.count(part_sizes_bytes[0]) >= min(7.9 * estimated_bytes, 5 * 2**40)


@pytest.mark.parametrize("calculation", ["when_supported", "when_required"])
def test_request_checksum_calculation_selects_crc32_or_md5(s3, recorded_requests, monkeypatch, calculation):
    """Cloud Storage's S3 API rejects the x-amz-checksum headers, and accepts Content-MD5."""
    monkeypatch.setenv("AWS_REQUEST_CHECKSUM_CALCULATION", calculation)
    write_random_partition(s3, 9)
    crc_requests = [
        query
        for query, headers, body in recorded_requests
        if re.search("(?i)crc32|x-amz-trailer", str(headers)) or b"<ChecksumCRC32>" in body
    ]
    assert len(crc_requests) == (0 if calculation == "when_required" else 5)
    md5_requests = [(headers["Content-MD5"], body) for _, headers, body in recorded_requests if headers["Content-MD5"]]
    assert len(md5_requests) == (3 if calculation == "when_required" else 0)  # two parts and the manifest
    assert all(base64.b64decode(digest) == hashlib.md5(body).digest() for digest, body in md5_requests)


@pytest.mark.parametrize("fixture_name", ["s3", SEAWEEDFS])
def test_listing_has_a_multipart_etag_and_upload_id_is_stored(request, fixture_name):
    """`StoredPartition.validate_file_unmodified` relies on the ETag and on the upload id."""
    location = parse_location(request.getfixturevalue(fixture_name)) / "small"
    location.start_upload("id").write_and_commit([b"data"])
    (file_info,) = location.parent.walk_files()
    assert ("-" in file_info.version, location.get_upload_id()) == (True, "id")
    location.write(b"modified")
    (file_info,) = location.parent.walk_files()
    assert ("-" in file_info.version, location.get_upload_id()) == (False, None)


@pytest.mark.parametrize("variable_name", ["AWS_SHARED_CREDENTIALS_FILE", "AWS_CONFIG_FILE"])
def test_rotated_credentials_file_is_reloaded(s3, monkeypatch, tmp_path, variable_name):
    path, location = tmp_path / "credentials", parse_location(s3) / "file"
    location.write(b"data")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv(variable_name, str(path))
    path.write_text("[default]\naws_access_key_id = revoked\naws_secret_access_key = revoked\n")
    with pytest.raises(XferError, match="InvalidAccessKeyId"):
        location.read()
    assert "revoked" in location.create_presigned_url()
    path.write_text(f"[default]\naws_access_key_id = {USER}\naws_secret_access_key = {PASSWORD}\n")
    assert location.read() == urllib3.request("GET", location.create_presigned_url(), timeout=60).data == b"data"
    for partial_text in ("", "[defa", "[default]\naws_access_key_id = next\n"):
        path.write_text(partial_text)
        assert location.read() == b"data"


def test_opensearch_signer_reads_a_rotated_credentials_file(monkeypatch, tmp_path):
    authorizations, path = [], tmp_path / "credentials"

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            authorizations.append(self.headers["Authorization"])
            self.send_response(200)
            self.send_header("Content-Length", "2")
            self.end_headers()
            self.wfile.write(b"{}")

    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(path))
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    with start_http_server(Handler) as url:
        monkeypatch.setenv("OPENSEARCH_URL", url)
        for key_id in ("initial-key", "rotated-key"):
            path.write_text(f"[default]\naws_access_key_id = {key_id}\naws_secret_access_key = secret\n")
            Index(Cluster(sigv4="es"), "products").refresh_index()
            assert f"Credential={key_id}/" in authorizations[-1]


def test_presigned_url_is_signed_for_the_bucket_region(monkeypatch, use_server):
    monkeypatch.setenv("MINIO_SITE_REGION", "eu-west-1")
    with start_minio() as server:
        use_server(server)
        assert server.env["AWS_DEFAULT_REGION"] == "us-east-1"
        location = parse_location(f"s3://{BUCKET}/report.csv")
        location.write(b"total")
        response = urllib3.request("GET", location.create_presigned_url(), timeout=60)
        assert (response.status, response.data, location.get_region()) == (200, b"total", "eu-west-1")


def test_region_defaults_to_the_client_region(s3):
    assert parse_location(s3).get_region() == "us-east-1"


def test_presigned_url_for_amazon_uses_the_regional_endpoint(s3, monkeypatch):
    """Presigning sends no request, and `get_region` is mocked."""
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    monkeypatch.setattr(S3Path, "get_region", lambda self: "af-south-1")
    assert urlsplit(parse_location("s3://lake/a").create_presigned_url()).netloc == "lake.s3.af-south-1.amazonaws.com"


def test_abort_waits_for_the_part_in_flight(s3):
    path, request_started_event, events = parse_location(s3) / "file", threading.Event(), []

    def delay_part(**_):
        request_started_event.set()
        time.sleep(0.2)

    handlers = {
        "before-send.s3.UploadPart": delay_part,
        "after-call.s3.UploadPart": lambda http_response, **_: events.append(http_response.status_code),
        "before-send.s3.AbortMultipartUpload": lambda **_: events.append("abort"),
    }
    emitter = path._get_client().meta.events
    for event_name, handler in handlers.items():
        emitter.register(event_name, handler)
    try:
        upload = path.start_upload("id")
        upload.write(bytes(MIN_PART_BYTES + 1))
        assert request_started_event.wait(10)
        upload.abort_upload()
    finally:
        for event_name, handler in handlers.items():
            emitter.unregister(event_name, handler)
    assert events == [200, "abort"]
