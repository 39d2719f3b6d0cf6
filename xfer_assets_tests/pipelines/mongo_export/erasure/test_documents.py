"""Tests of `xfer erase --where`."""

import gzip
import json
import os
import shutil
import tempfile
from itertools import count

import boto3
import pytest
import urllib3

from xfer_assets.datasets import dataset
from xfer_assets.engine import pool
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.errors import XferError
from xfer_assets.pipelines.mongo_export.erasure.base import Erasure
from xfer_assets.pipelines.mongo_export.erasure.files import ExportFiles
from xfer_assets.stores.objects import local, parse_location
from xfer_assets_tests.compatibility.snapshot import FIXTURE_DIRECTORY
from xfer_assets_tests.datasets.test_dataset import SimulatedCrash
from xfer_assets_tests.pipelines.mongo_export.erasure.conftest import (
    ALICE_EMAIL,
    ALICE_ID,
    ALICE_NEW_EMAIL,
    BOB_EMAIL,
    BOB_ID,
    BOB_OLD_EMAIL,
    CAROL_ID,
    PARTITIONS,
)

WHERE_ALICE_ARGUMENTS = ("--where", f"buyers.email={ALICE_EMAIL}")
RUN_ORDERS_ARGUMENTS = ("run", "--select", "shop/orders", "--day")


def test_erasure_counts_and_removes_matches_without_making_partitions_stale(harness, db, run_xfer):
    report_attributes = {"name": "revenue", "start_date": "2024-01-01", "destination": "reports"}
    report_attributes["source"] = {"database": "shop", "collection": "orders"}
    harness.write_pipeline_file({"type": "xfer_assets.MongoReport", "attributes": report_attributes})
    initial_files = harness.read_files()
    output = harness.run_command("erase", "--where", "buyers.email=-", input=f"{ALICE_EMAIL}\r\nnobody@example.com\n")
    assert f"shop/orders  2 matching documents in 2 of 3 days: {PARTITIONS[0]}, {PARTITIONS[2]}\n" in output
    assert "shop/customers  skipped" in output
    assert all(
        expected_text in output
        for expected_text in ("add --yes", "revenue (MongoReport)", "Sent mail", "event log", "MongoDB")
    )
    assert harness.read_files() == initial_files

    output += harness.run_erase(*WHERE_ALICE_ARGUMENTS)
    assert "shop/orders  rewrote 6 files" in output and ALICE_EMAIL not in output and "versioned" not in output
    assert [path for path in harness.find_files_containing(ALICE_EMAIL) if path.startswith("orders")] == []
    for asset in ("orders/raw", "orders/ndjson", "orders/parquet"):
        assert [harness.read_ids(asset, day_index) for day_index in range(3)] == [["1"], ["2"], ["4"]]
    assert {path.parent.name for path, _ in initial_files.items() - harness.read_files().items()} == {
        f"dt={PARTITIONS[0]}",
        f"dt={PARTITIONS[2]}",
    }
    harness.write_pipeline_file()
    harness.run_command("verify")
    assert harness.get_states() == {"ok"}
    assert run_xfer("restore", harness.root / "orders", "--all", "--to", f"{db.name}.orders").exit_code == 0
    assert db.orders.distinct("_id") == [1, 2, 4]
    harness.run_command(*RUN_ORDERS_ARGUMENTS, PARTITIONS[0])  # the source still has the document
    assert harness.read_ids("orders/ndjson", 0) == ["0", "1"]


def test_unmatched_values_and_similar_documents_are_reported(harness):
    stdin_text = f'\ufeff{ALICE_EMAIL} \r\n\t\r\n"{BOB_EMAIL}"\r\n{BOB_EMAIL.title()}\r\n'
    output = harness.run_command("erase", "--where", "buyers.email=-", input=stdin_text)
    assert "shop/orders  2 matching documents" in output and BOB_EMAIL not in output.lower()
    assert f"shop/orders  NOT matched: documents of {PARTITIONS[0]} to {PARTITIONS[2]} whose value differs" in output
    assert "No document matches 2 of the 3 values of 'buyers.email'. Their positions: 2, 3." in output
    output = harness.run_command("erase", *WHERE_ALICE_ARGUMENTS, "--where", f"buyers.email={BOB_EMAIL}")
    assert "NOT matched" not in output and "No document matches" not in output


def test_pipeline_name_does_not_select_a_collection_of_that_name(harness):
    shutil.copytree(harness.root / "orders", harness.root.parent / "orders")
    export_attributes = {"name": "orders", "start_date": "2024-01-01", "destination": "lake"}
    export_attributes["source"] = {"database": "archive", "collection": "orders"}
    harness.write_pipeline_file({"type": "xfer_assets.MongoExport", "attributes": export_attributes})
    initial_files = harness.read_files()
    assert harness.run_erase(*WHERE_ALICE_ARGUMENTS, "--select", "orders").startswith("orders  2 matching documents")
    assert harness.read_files() == initial_files


def test_document_matches_if_every_field_has_one_of_its_values(harness):
    output = harness.run_command(
        "erase", "--where", f"buyers.email={BOB_EMAIL}", "--where", "_id=0", "--where", "_id=1", "--where", "_id=2"
    )
    assert "shop/orders  2 matching documents" in output


def test_partitions_excluded_by_current_settings_are_erased_without_rebuild(harness):
    shutil.rmtree(harness.get_directory("orders/raw", 0))
    expected_line = gzip.decompress(harness.get_data_path("orders/ndjson", 0).read_bytes()).splitlines(keepends=True)[1]
    expected_row = harness.read_rows("orders/parquet", 0)[1]
    column_types = harness.read_manifest("orders/parquet", 0)["notes"]["column_types"]
    harness.write_pipeline_file(orders=None)
    harness.run_erase(*WHERE_ALICE_ARGUMENTS, "--select", "orders")
    assert gzip.decompress(harness.get_data_path("orders/ndjson", 0).read_bytes()) == expected_line
    assert harness.read_rows("orders/parquet", 0) == [expected_row]
    assert all(
        harness.read_manifest("orders/parquet", index)["notes"]["column_types"] == column_types for index in (0, 2)
    )
    assert [path for path in harness.find_files_containing(ALICE_EMAIL) if path.startswith("orders")] == []

    harness.write_pipeline_file(orders={"start_date": PARTITIONS[2].key, "outputs": []})
    harness.run_erase("--where", f"at={PARTITIONS[0]}T01:00:00Z")
    assert harness.read_rows("orders/ndjson", 0) == harness.read_rows("orders/parquet", 0) == []


@pytest.mark.parametrize("has_first_raw_partition", [True, False])
def test_rerun_after_a_crash_erases_every_version_and_change(harness, monkeypatch, has_first_raw_partition):
    """Each attempt commits one file. It crashes before the next commit, or before the old manifest is deleted."""
    if not has_first_raw_partition:
        shutil.rmtree(harness.get_directory("customers/raw", 0))
    arguments, commit = ("--where", f"email={ALICE_EMAIL}", "--where", f"email={BOB_EMAIL}"), local._LocalUpload.commit
    monkeypatch.setattr(local._LocalUpload, "abort_upload", lambda upload: None)
    monkeypatch.setattr("xfer_assets.pipelines.mongo_export.erasure.base.SMALL_OBJECT_BYTES", 0)

    def commit_upload_or_crash(upload):
        is_data_file = upload._target.name.startswith("customers.")
        commit_index = next(commit_indexes) if is_data_file else None
        if (crash_count % 2, commit_index) == (0, 1):
            raise SimulatedCrash
        commit(upload)
        if (crash_count % 2, commit_index) == (1, 0):
            raise SimulatedCrash

    monkeypatch.setattr(local._LocalUpload, "commit", commit_upload_or_crash)
    crash_count = 0
    while crash_count < 19:
        commit_indexes = count()
        try:
            harness.run_erase(*arguments)
            break
        except SimulatedCrash:
            crash_count += 1
    assert 8 <= crash_count < 19
    assert [
        path
        for path in harness.find_files_containing(ALICE_ID, BOB_ID, ALICE_NEW_EMAIL, BOB_OLD_EMAIL)
        if "orders" not in path
    ] == []
    changes = [
        [(row["_id"], row["_op"]) for row in harness.read_rows("customers/changes", index)] for index in range(3)
    ]
    assert changes == [[(str(CAROL_ID), "insert")], [], [(str(CAROL_ID), "update")]]
    assert [harness.read_manifest("customers/changes", index)["counts"].get("inserts", 0) for index in range(3)] == [
        1,
        0,
        0,
    ]
    assert all(len(list(directory.iterdir())) == 2 for directory in harness.root.glob("*/*/dt=*"))
    assert harness.get_states() == {"ok"}


def test_export_succeeds_after_source_deletion_and_erasure(empty_harness, db):
    harness, today = empty_harness, DailyPartition.get_today()
    db.customers.insert_many({"_id": index, "tenant": min(index, 1)} for index in range(5))
    db.orders.insert_many({"_id": index, "at": PARTITIONS[0].start, "tenant": index} for index in range(3))
    harness.write_pipeline_file(orders={"outputs": []}, customers={"outputs": ["changes"]})
    harness.run_command(*RUN_ORDERS_ARGUMENTS, PARTITIONS[0])
    db.orders.delete_many({"tenant": {"$gt": 0}})
    harness.run_command(*RUN_ORDERS_ARGUMENTS, PARTITIONS[0])
    harness.run_command("run", "--select", "shop/customers", "--day", today)
    db.customers.delete_many({"tenant": 1})

    harness.run_erase("--where", "tenant=1")
    manifest = harness.read_manifest("orders/raw", 0)
    assert (manifest["rows"], manifest["expected"], manifest["counts"]["retained"]) == (2, 1, 1)
    assert harness.get_states() == {"ok"}
    harness.run_command("run", "--select", "shop/customers", "--day", today)  # four of five documents were deleted
    assert harness.read_manifest("customers/raw", 3)["notes"]["read_mode"] == "incremental"
    assert harness.read_ids("customers/changes", 3) == ["0"]


@pytest.mark.parametrize(
    ("pipeline", "expected_ids"), [([], []), ([{"$group": {"_id": "$_id", "email": {"$last": "$email"}}}], ["1"])]
)
def test_erasing_earlier_version_of_moved_document_requires_row_identity(empty_harness, db, pipeline, expected_ids):
    empty_harness.write_pipeline_file(orders={"pipeline": pipeline, "outputs": [], "schema": {}}, customers=None)
    for partition, email in [(PARTITIONS[0], ALICE_EMAIL), (PARTITIONS[1], ALICE_NEW_EMAIL)]:
        db.orders.replace_one({"_id": 1}, {"at": partition.start, "email": email}, upsert=True)
        empty_harness.run_command(*RUN_ORDERS_ARGUMENTS, partition)
    output = empty_harness.run_erase("--where", f"email={ALICE_NEW_EMAIL}")
    assert [empty_harness.read_ids("orders/raw", index) for index in (0, 1)] == [expected_ids, []]
    assert ("are not searched for" in output) == bool(pipeline)
    db.orders.delete_many({})
    empty_harness.run_command(*RUN_ORDERS_ARGUMENTS, PARTITIONS[1])  # the source has shrunk only by the erased document


def test_value_is_removed_from_schemas_filters_and_validators(empty_harness, db):
    harness = empty_harness
    db.create_collection("orders", validator={"blocked": {"$ne": ALICE_EMAIL}})
    db.orders.insert_many(
        [
            {
                "_id": 0,
                "at": PARTITIONS[0].start,
                "email": ALICE_EMAIL,
                "roles": {ALICE_EMAIL: 1, "owner": 1, "guest": 1},
            },
            {"_id": 1, "at": PARTITIONS[1].start, "roles": {"owner": 2}},
        ]
    )
    harness.write_pipeline_file(orders={"filter": {"blocked": {"$ne": ALICE_EMAIL}}, "schema": {}}, customers=None)
    harness.run_command("run", "--from", PARTITIONS[0], "--to", PARTITIONS[1])
    assert {"orders/parquet/_schema-1.json", f"orders/parquet/dt={PARTITIONS[1]}/orders.parquet"} < set(
        harness.find_files_containing(ALICE_EMAIL)
    )
    assert "6 manifests quote the value" in harness.run_erase("--where", f"email={ALICE_EMAIL}")
    assert harness.find_files_containing(ALICE_EMAIL) == []
    assert harness.read_rows("orders/parquet", 1)[0]["roles"] == {"owner": 2, "guest": None}
    assert harness.get_states() == {"ok"}
    # No document has `email` any longer.
    assert "rewrote 0 files" in harness.run_erase("--where", f"email={ALICE_EMAIL}")
    assert "rewrote 0 files" in harness.run_erase("--where", "_id=owner")  # a column that is in use


def test_erasure_deletes_superseded_files_and_continues_after_corrupt_partition(harness, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (tmp_path / "xfer-scratch-killed").mkdir()
    superseded_paths = [
        harness.get_directory("orders/raw", 1) / name for name in ("_replaced", "_upload-1", "_manifest-1.json")
    ]
    superseded_paths.append(harness.get_directory("orders/raw", 3) / "_upload-2")
    for path in superseded_paths:
        path.parent.mkdir(exist_ok=True)
        path.write_text(ALICE_EMAIL)
    corrupt_path = harness.get_data_path("orders/raw", 0)
    stat_result = corrupt_path.stat()
    corrupt_path.write_bytes(corrupt_path.read_bytes()[:-8] + bytes(8))
    os.utime(corrupt_path, ns=(stat_result.st_atime_ns, stat_result.st_mtime_ns))
    shutil.copy(harness.get_data_path("orders/ndjson", 1), harness.get_directory("orders/ndjson", 1) / "copy.gz")
    output = harness.run_erase(*WHERE_ALICE_ARGUMENTS, exit_code=1)
    assert f"shop/orders/raw {PARTITIONS[0]}: Cannot read" in output and "copy.gz is in no manifest" in output
    assert (harness.read_ids("orders/parquet", 0), harness.read_ids("orders/raw", 2)) == (["1"], ["4"])
    assert [path for path in (*superseded_paths, *tmp_path.glob("xfer-scratch-*")) if path.exists()] == []


@pytest.mark.parametrize("method_name", ["rewrite_export", "delete_superseded_files"])
def test_concurrently_committed_partition_is_erased_without_lost_update(harness, monkeypatch, method_name):
    patched_class = Erasure if method_name == "rewrite_export" else ExportFiles
    original_method = getattr(patched_class, method_name)

    def run_export_before_method(instance):
        monkeypatch.setattr(patched_class, method_name, original_method)
        harness.run_command(*RUN_ORDERS_ARGUMENTS, PARTITIONS[0], env={"MONGO_URI": uri})
        return original_method(instance)

    uri = os.environ["MONGO_URI"]
    monkeypatch.setattr(patched_class, method_name, run_export_before_method)
    if method_name == "rewrite_export":
        assert "was replaced while it was being read. Rerun the same command." in harness.run_erase(
            *WHERE_ALICE_ARGUMENTS, exit_code=1
        )
        assert harness.read_ids("orders/raw", 0) == ["0", "1"]
    harness.run_erase(*WHERE_ALICE_ARGUMENTS)
    assert getattr(patched_class, method_name) is original_method
    assert harness.read_ids("orders/raw", 0) == harness.read_ids("orders/ndjson", 0) == ["1"]


def test_concurrently_committed_document_version_is_erased(harness, monkeypatch):
    directory, delete_superseded_files = harness.get_directory("customers/raw", 1), ExportFiles.delete_superseded_files
    directory.rename(directory.with_name("uncommitted"))

    def commit_partition_before_deletion(export_files):
        if not directory.exists():
            directory.with_name("uncommitted").rename(directory)
        return delete_superseded_files(export_files)

    monkeypatch.setattr(ExportFiles, "delete_superseded_files", commit_partition_before_deletion)
    harness.run_erase("--where", f"email={ALICE_EMAIL}")
    assert directory.exists() and harness.find_files_containing(ALICE_ID, ALICE_NEW_EMAIL) == []
    assert harness.get_states() == {"ok"}


def test_changes_computed_before_erasure_are_not_committed(harness, monkeypatch):
    write = dataset.Dataset.write

    def run_erasure_before_write(instance, *arguments):
        if instance.root.name == "changes":
            monkeypatch.setattr(dataset.Dataset, "write", write)
            harness.run_erase("--where", f"email={ALICE_NEW_EMAIL}")
        return write(instance, *arguments)

    monkeypatch.setattr(dataset.Dataset, "write", run_erasure_before_write)
    output = harness.run_command("run", "--select", "shop/customers/changes", "--day", PARTITIONS[1], exit_code=1)
    assert "was replaced while it was being read" in output
    assert harness.find_files_containing(ALICE_ID, ALICE_NEW_EMAIL) == []


@pytest.mark.usefixtures("force_worker_pool")
def test_versioned_bucket_is_reported_and_workers_receive_no_value(db, s3, run_xfer, write_pipeline_file, monkeypatch):
    client, bucket = boto3.Session().client("s3"), db.name.replace("_", "-")
    client.create_bucket(Bucket=bucket)
    client.put_bucket_versioning(Bucket=bucket, VersioningConfiguration={"Status": "Enabled"})
    monkeypatch.setattr(dataset, "_BLOCK_BYTES", 500)
    db.orders.insert_many({"_id": index, "email": BOB_EMAIL if index % 2 else ALICE_EMAIL} for index in range(200))
    attributes = {"source": {"database": db.name, "collection": "orders"}, "speed": {"workers": 2}}
    path = write_pipeline_file(("MongoExport", attributes | {"name": "orders", "destination": f"s3://{bucket}"}))
    assert run_xfer("run", path).exit_code == 0
    upload = parse_location(f"s3://{bucket}/orders/raw/dt=2024-01-01/orders.bson.gz").start_upload("pending")
    write_request, requests = pool._WorkerPool._write_request, []

    def record_request(*arguments):
        request_file = write_request(*arguments)
        requests.append(os.pread(request_file.fileno(), 1 << 20, 0))
        return request_file

    monkeypatch.setattr(pool._WorkerPool, "_write_request", record_request)
    cli_result = run_xfer("erase", path, "--where", f"email={ALICE_EMAIL}", "--yes")
    assert cli_result.exit_code == 0 and f"the bucket {bucket!r} is versioned" in cli_result.output
    assert "aborted upload" not in cli_result.output
    assert any(b"_TransformedShard" in request for request in requests) and ALICE_EMAIL.encode() not in b"".join(
        requests
    )
    assert run_xfer("verify", f"s3://{bucket}/orders").output.count("ok 100 rows") == 2
    with pytest.raises(XferError, match="A concurrent run"):
        upload.write_and_commit([b"data"])


def test_retained_part_of_aborted_minio_upload_is_reported(db, s3, run_xfer, write_pipeline_file):
    db.orders.insert_one({"email": ALICE_EMAIL})
    attributes = {"name": "orders", "source": {"database": db.name, "collection": "orders"}, "destination": s3}
    path = write_pipeline_file(("MongoExport", attributes))
    assert run_xfer("run", path).exit_code == 0
    target = parse_location(f"{s3}/orders/raw/dt={DailyPartition.get_today()}/orders.bson.gz")
    client, (bucket, _, key) = boto3.Session().client("s3"), target.path.partition("/")
    upload_arguments = {"Bucket": bucket, "Key": key}
    upload_arguments["UploadId"] = client.create_multipart_upload(**upload_arguments)["UploadId"]
    chunk = bytes(32 << 20)  # exceeds the socket buffers, so MinIO has accepted the request before the abort

    def iter_chunks_and_abort():
        yield chunk
        client.abort_multipart_upload(**upload_arguments)
        yield b"x"

    url = client.generate_presigned_url("upload_part", upload_arguments | {"PartNumber": 1})
    headers = {"Content-Length": str(len(chunk) + 1)}
    assert urllib3.request("PUT", url, body=iter_chunks_and_abort(), headers=headers, timeout=60).status == 200
    cli_result = run_xfer("erase", path, "--where", f"email={ALICE_EMAIL}", "--yes")
    assert cli_result.exit_code == 0 and f"Parts of an aborted upload of {target}, which" in cli_result.output


def test_version_1_partition_is_erased_and_masked(tmp_path, run_xfer, write_pipeline_file):
    shutil.copytree(FIXTURE_DIRECTORY / "objects/output/orders", tmp_path / "orders")
    attributes = {"name": "orders", "destination": str(tmp_path), "mask": {"total": "drop"}}
    attributes["source"] = {"database": "version_1", "collection": "orders", "date_field": "created_at"}
    path = write_pipeline_file(("MongoExport", attributes))
    for arguments in (["--where", "_id=2024-03-01/1"], ["--masked-fields"]):
        assert "rewrote 2 files" in run_xfer("erase", path, *arguments, "--yes").output
    assert run_xfer("verify", tmp_path / "orders").output.count("ok 2 rows") == 2
    manifest = json.loads(next(tmp_path.glob("orders/raw/*/_manifest*")).read_text())
    assert manifest["notes"]["source_settings"] == {
        "namespace": "version_1.orders",
        "timezone": "UTC",
        "mask": {"total": "drop"},
    }


@pytest.mark.parametrize(
    ("arguments", "exit_code", "expected_message"),
    [
        (["--where", f"emial={ALICE_EMAIL}"], 1, "has a value in the field 'emial'. Did you mean 'email'"),
        (["--where", f"buyers={ALICE_EMAIL}"], 1, "Did you mean 'buyers.email'"),
        (["--where", f"email={ALICE_EMAIL}", "--where", "phone=1"], 1, "run one command per field"),
        (["--where", f"email={ALICE_EMAIL}", "--select", "shop/orders/raw"], 1, "Did you mean 'shop/orders'"),
        (["--where", "email= "], 2, "empty VALUE"),
        (["--where", "email=-"], 2, "empty VALUE"),
        (["--where", ALICE_EMAIL], 2, "must be FIELD=VALUE"),
        (["--where", "name=Alice", ALICE_EMAIL], 2, "Quote a --where option"),
        (["--where", f"email={ALICE_EMAIL}\udce9"], 2, "not valid UTF-8"),
        ([], 2, "either --where or --masked-fields"),
        (["--masked-fields"], 1, "no selected export has one"),
    ],
)
def test_invalid_arguments_change_nothing_and_do_not_print_the_value(harness, arguments, exit_code, expected_message):
    initial_files, output = harness.read_files(), harness.run_erase(*arguments, exit_code=exit_code)
    assert expected_message in output and ALICE_EMAIL not in output and harness.read_files() == initial_files


def test_file_without_an_export_or_without_stored_partitions_is_an_error(empty_harness, run_xfer, write_pipeline_file):
    empty_harness.write_pipeline_file()
    assert "No stored partition exists" in empty_harness.run_erase(*WHERE_ALICE_ARGUMENTS, exit_code=1)
    attributes = {"name": "revenue", "source": {"database": "shop", "collection": "orders"}, "destination": "reports"}
    cli_result = run_xfer("erase", write_pipeline_file(("MongoReport", attributes)), *WHERE_ALICE_ARGUMENTS)
    assert cli_result.exit_code == 1 and "defines no MongoExport" in cli_result.output
