import gzip
import json
import re
import sys
from dataclasses import replace
from http.server import BaseHTTPRequestHandler

import pytest

from xfer_assets.demo.servers.process import HOST, find_free_port
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.engine.retry import set_retry_deadline
from xfer_assets.errors import NotFoundError, TransientError, XferError
from xfer_assets.stores.objects import parse_location
from xfer_assets_tests.support.http_server import start_http_server


def test_listing_and_range_reads_return_stored_objects(gs):
    gs.put({"a b:c": b"0123456789", "in/nested/x": b"x", "in/empty": b""})
    root = parse_location(gs.url)
    (file_info,), directories = root.list_directory()
    assert (str(file_info.location), file_info.size_bytes, directories) == (f"{gs.url}/a b:c", 10, [root / "in"])
    assert (file_info.read(2, 3), file_info.read(8, 9), file_info.location.read()) == (b"234", b"89", b"0123456789")
    assert sorted(nested_file.read() for nested_file in (root / "in").walk_files()) == [b"", b"x"]
    assert (root / "missing").list_directory() == ([], [])


def test_missing_object_or_bucket_raises_not_found_and_write_is_rejected(gs):
    with pytest.raises(NotFoundError, match=f"{gs.url}/x"):
        (parse_location(gs.url) / "x").read()
    with pytest.raises(NotFoundError, match="gs://no-bucket"):
        parse_location("gs://no-bucket").list_directory()
    with pytest.raises(XferError, match="is read-only"):
        (parse_location(gs.url) / "x").write(b"")


def test_read_requires_the_listed_generation(gs, monkeypatch):
    """The emulator ignores preconditions, so the GCS response is mocked."""
    from google.api_core.exceptions import PreconditionFailed
    from google.cloud.storage import Blob

    gs.put({"x": b"original"})
    (file_info,) = parse_location(gs.url).walk_files()

    def download_as_bytes(blob, if_generation_match, **options):
        if str(if_generation_match) != file_info.version:
            raise PreconditionFailed("conditionNotMet")
        return b"original"

    monkeypatch.setattr(Blob, "download_as_bytes", download_as_bytes)
    assert file_info.read() == b"original"
    with pytest.raises(XferError, match="replaced while it was being read"):
        replace(file_info, version="1").read()


def test_object_with_gzip_content_encoding_loads(db, monkeypatch, run_xfer, write_pipeline_file):
    """The emulator has no transcoding, so this server follows https://cloud.google.com/storage/docs/transcoding."""
    csv_bytes = b"id,name\n" + b"".join(b"%d,member\n" % index for index in range(500))
    compressed_bytes = gzip.compress(csv_bytes)
    object_resource = {
        "name": "members.csv",
        "size": len(compressed_bytes),
        "generation": "1",
        "updated": "2024-03-01T00:00:00.000Z",
    }

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers = 200, {}
            if "alt=media" not in self.path:
                body = json.dumps({"items": [object_resource | {"contentEncoding": "gzip"}]}).encode()
            elif "gzip" not in self.headers.get("Accept-Encoding", ""):
                body = csv_bytes  # decompressive transcoding ignores Range
            else:
                first_offset, last_offset = map(int, re.findall(r"\d+", self.headers["Range"]))
                status, body = 206, compressed_bytes[first_offset : last_offset + 1]
                headers = {
                    "Content-Encoding": "gzip",
                    "Content-Range": f"bytes {first_offset}-{last_offset}/{len(compressed_bytes)}",
                }
            self.send_response(status)
            for header_name, header_value in (headers | {"Content-Length": str(len(body))}).items():
                self.send_header(header_name, header_value)
            self.end_headers()
            self.wfile.write(body)

    source, destination = {"path": "gs://lake/members.csv"}, {"database": db.name, "collection": "members"}
    path = write_pipeline_file(("MongoLoad", {"name": "members", "source": source, "destination": destination}))
    with start_http_server(Handler) as url:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", url)
        (file_info,) = parse_location("gs://lake").walk_files()
        assert file_info.read(20, 30) == compressed_bytes[20:50]
        cli_result = run_xfer("run", path, "--day", DailyPartition.get_today())
    assert (cli_result.exit_code, db.members.count_documents({"name": "member"})) == (0, 500), cli_result.output


def test_unreachable_endpoint_is_not_retryable(monkeypatch):
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"http://{HOST}:{find_free_port()}")
    with pytest.raises(XferError, match="Cannot reach gs://lake") as exc_info:
        parse_location("gs://lake").list_directory()
    assert not isinstance(exc_info.value, TransientError)


@pytest.mark.parametrize(
    ("status", "content_length"), [pytest.param(503, 0, id="unavailable"), pytest.param(200, 10, id="truncated-body")]
)
def test_connection_failure_after_a_failed_response_is_retryable(monkeypatch, status, content_length):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.send_header("Content-Length", str(content_length))
            self.send_header("Connection", "close")
            self.end_headers()

    with set_retry_deadline(0):
        with start_http_server(Handler) as url:
            monkeypatch.setenv("STORAGE_EMULATOR_HOST", url)
            with pytest.raises(TransientError):
                parse_location("gs://lake").list_directory()
        with pytest.raises(TransientError, match="Cannot reach gs://lake"):
            parse_location("gs://lake").list_directory()


def test_missing_gcs_extra_error_names_the_extra(gs, monkeypatch):
    monkeypatch.setitem(sys.modules, "google.cloud.storage.exceptions", None)
    with pytest.raises(XferError, match=r"\[gcs\]"):
        parse_location(gs.url).list_directory()
