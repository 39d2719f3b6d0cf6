"""Tests of masked exports: absence of leaks, validation of the key and paths, reruns and restores."""

import gzip
import hmac
import os
import subprocess
import sys
import zlib
from datetime import timedelta

import pyarrow.parquet as pq
import pytest

from xfer_assets import MongoExport
from xfer_assets.engine import spool
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.errors import XferError
from xfer_assets_tests.support.exports import NOON_UTC, PARTITION_KEY, ExportHarness

MASK_KEY = "key-7c1f09e2"
MARKER = "private-4be1"  # in every masked value
MASK = {"customer.email": "hash", "cards.number": "drop"}
NEXT_PARTITION_KEY = "2024-03-02"
ALLOW_SHRINK = {"allow_shrink": True}


def hash_text(text, mask_key=MASK_KEY):
    return hmac.new(mask_key.encode(), text.encode(), "sha256").hexdigest()


@pytest.fixture
def harness(db, tmp_path, monkeypatch):
    monkeypatch.setenv("XFER_MASK_KEY", MASK_KEY)
    db.create_collection("orders", validator={"customer.email": {"$regex": MARKER}})
    db.orders.insert_many(
        {
            "_id": index,
            "at": NOON_UTC + timedelta(seconds=index),
            "customer": {"email": f"{MARKER}-{index}"},
            "cards": [{"number": f"{MARKER}-card-{index}", "brand": "visa"}],
        }
        for index in range(40)
    )
    db.orders.create_index("customer.email", unique=True, name="email")
    db.orders.create_index("cards.number", unique=True, name="card")
    db.orders.create_index("at", name="partial", partialFilterExpression={"customer.email": f"{MARKER}-1"})
    return ExportHarness(db, tmp_path / "out")


def read_file_contents(path):
    if path.suffix == ".parquet":
        return path.read_bytes() + str(pq.read_table(path).to_pylist()).encode()
    return gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()


def test_no_file_or_log_has_a_masked_value_after_successful_and_failed_runs(harness, tmp_path, write_pipeline_file):
    directories = {"DAGSTER_HOME": tmp_path / "dagster", "TMPDIR": tmp_path / "temporary"}
    for directory in directories.values():
        directory.mkdir()
    (directories["DAGSTER_HOME"] / "dagster.yaml").write_text("telemetry: {enabled: false}")
    sources_by_name = {
        "orders": {"filter": {"customer.email": {"$ne": f"{MARKER}-0"}}},
        "failing": {"pipeline": [{"$set": {"number": {"$toInt": "$customer.email"}}}]},
    }
    attributes = [
        harness.build_attributes(source, name=name, mask=MASK, outputs=["ndjson", "parquet"])
        for name, source in sources_by_name.items()
    ]
    path = write_pipeline_file(*(("MongoExport", settings) for settings in attributes))
    process = subprocess.run(
        [sys.executable, "-m", "xfer_assets", "run", path, "--day", PARTITION_KEY],
        env=os.environ | {name: str(directory) for name, directory in directories.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    assert process.returncode == 1
    assert b"ConversionFailure" in process.stdout
    assert len(harness.read_ids()) == 39
    contents_by_path = {
        file_path: read_file_contents(file_path)
        for file_path in tmp_path.rglob("*")
        if file_path.is_file() and file_path != path
    }
    assert any(
        b"ConversionFailure" in file_bytes
        for file_path, file_bytes in contents_by_path.items()
        if "dagster" in file_path.parts
    )
    assert any(file_path.suffix == ".parquet" for file_path in contents_by_path)
    contents_by_path["output"] = process.stdout
    assert [
        name
        for name, file_bytes in contents_by_path.items()
        if MARKER.encode() in file_bytes or MASK_KEY.encode() in file_bytes
    ] == []


@pytest.mark.usefixtures("force_worker_pool")
def test_worker_results_are_masked_before_they_are_spooled(harness, monkeypatch):
    read_results, spool_contents = spool.read_results, []

    def record_results(spool_file, *arguments):
        spool_file.seek(0)
        spool_contents.append(spool_file.read())
        return read_results(spool_file, *arguments)

    monkeypatch.setattr(spool, "read_results", record_results)
    documents = sorted(harness.run_job(mask=MASK).read_documents(), key=lambda document: document["_id"])
    assert [(document["customer"], document["cards"]) for document in documents] == [
        ({"email": hash_text(f"{MARKER}-{index}")}, [{"brand": "visa"}]) for index in range(40)
    ]
    gzip_members = [part for file_bytes in spool_contents for part in file_bytes.split(b"\x1f\x8b\x08")[1:]]
    decompressed_bytes = b"".join(
        [*spool_contents, *(zlib.decompressobj(31).decompress(b"\x1f\x8b\x08" + part) for part in gzip_members)]
    )
    assert len(spool_contents) > 2
    assert b"visa" in decompressed_bytes
    assert MARKER.encode() not in decompressed_bytes


def test_unset_key_misspelled_path_and_mistyped_filter_are_errors(harness, monkeypatch):
    harness.assert_run_fails("'customer.emial', which no document .* 'customer.email'", mask={"customer.emial": "drop"})
    harness.assert_run_fails("after `projection`", mask=MASK, source={"projection": ["at"]})
    harness.assert_run_fails(r"with the number \*\*\*,", mask=MASK, source={"filter": {"cards.number": 4111}})
    monkeypatch.delenv("XFER_MASK_KEY")
    harness.assert_run_fails("XFER_MASK_KEY is not set", mask=MASK)
    assert not os.path.exists(harness.destination)


def test_changed_mask_key_is_rejected_unless_all_partitions_are_rerun(harness, monkeypatch):
    harness.run_job(PARTITION_KEY, NEXT_PARTITION_KEY, mask=MASK)
    monkeypatch.setenv("XFER_MASK_KEY", "other")
    expected_message = "XFER_MASK_KEY is not the key that hashed"
    harness.assert_run_fails(f"{expected_message} 2024-03-01 to 2024-03-02", "2024-03-03", mask=MASK)
    harness.assert_run_fails(f"{expected_message} 2024-03-02", mask=MASK, config=ALLOW_SHRINK)
    harness.run_job(PARTITION_KEY, NEXT_PARTITION_KEY, mask=MASK, config=ALLOW_SHRINK)
    assert {"email": hash_text(f"{MARKER}-0", "other")} in [row["customer"] for row in harness.read_documents()]


def test_unmasked_partition_is_outdated_and_is_never_merged(harness):
    source = {"filter": {"customer.email": {"$ne": f"{MARKER}-0"}}}
    write_result = harness.run_job(source=source).get_partition().manifest.write_result
    del write_result.metadata["source_settings"]["mask"]
    rules = MongoExport(**harness.build_attributes(source, mask=MASK)).get_partition_rules("raw")
    change_reason = rules.find_setting_change(DailyPartition.from_key(PARTITION_KEY), write_result)
    assert change_reason.startswith("`filter` differs; `mask` was {}, and is now")
    harness.db.orders.delete_one({"_id": 1})
    harness.assert_run_fails("`mask` was {}", source=source, mask=MASK)
    assert harness.run_job(source=source, mask=MASK, config=ALLOW_SHRINK).read_ids() == list(range(2, 40))


def test_rerun_with_a_masked_date_field_retains_deleted_documents_without_hashing_again(harness):
    mask = MASK | {"at": "drop"}
    expected = [row for row in harness.run_job(mask=mask).read_documents() if row["_id"] != 1]
    harness.db.orders.delete_one({"_id": 0})
    harness.db.orders.update_one({"_id": 1}, {"$set": {"at": NOON_UTC + timedelta(days=1)}})
    assert sorted(harness.run_job(mask=mask).read_documents(), key=lambda row: row["_id"]) == expected


def test_rerun_with_a_hashed_id_is_rejected_only_if_a_stored_document_is_unmatched(harness):
    mask = {"_id": "hash"}
    assert len(harness.run_job(mask=mask).run_job(mask=mask).read_ids()) == 40
    assert "id_checksum" not in harness.read_metadata()
    harness.db.orders.delete_one({"_id": 0})
    harness.db.orders.insert_one({"_id": 40, "at": NOON_UTC, "customer": {"email": MARKER}})
    harness.assert_run_fails("Because `mask` hashes `_id`", mask=mask)
    expected = sorted(hash_text(f'{{"$numberInt":"{index}"}}') for index in range(1, 41))
    assert harness.run_job(mask=mask, on_delete="drop").read_ids() == expected


@pytest.mark.parametrize("has_unmasked_partition", [False, True])
def test_restore_reports_the_mask_and_the_omitted_constraints(harness, run_xfer, has_unmasked_partition):
    harness.run_job(mask=MASK).run_job(NEXT_PARTITION_KEY, mask={} if has_unmasked_partition else MASK)
    range_options = ("--from", PARTITION_KEY, "--through", NEXT_PARTITION_KEY)
    cli_result = run_xfer("restore", f"{harness.destination}/orders", *range_options, "--to", f"{harness.db.name}.copy")
    assert cli_result.exit_code == 0, cli_result.output
    assert f"masked in {2 - has_unmasked_partition} of 2 days" in cli_result.output
    assert "customer.email (hash), cards.number (drop)" in cli_result.output
    assert "the validator, the unique constraint of the index 'card', the index 'partial'" in cli_result.output
    indexes = harness.db.copy.index_information()
    assert {name: index.get("unique") for name, index in indexes.items()} == {"_id_": None, "email": True, "card": None}
    assert (harness.db.copy.options(), harness.db.copy.count_documents({})) == ({}, 40)


@pytest.mark.parametrize(
    ("mask", "expected_message"),
    [
        ({"cards.0": "drop"}, "without array indexes"),
        ({"a": "hash", "a.b": "drop"}, "overlap"),
        ({"a": "redact"}, "'drop' or 'hash'"),
        ({"updated": "drop"}, "updated_field"),
    ],
)
def test_invalid_mask_is_rejected(mask, expected_message):
    source = {"database": "shop", "collection": "orders", "date_field": "at", "updated_field": "updated"}
    with pytest.raises(XferError, match=expected_message):
        MongoExport(name="orders", start_date="2024-01-01", source=source, destination="out", mask=mask)
