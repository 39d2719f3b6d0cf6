"""Tests of `xfer erase --masked-fields`, and of `--where` on masked partitions."""

import shutil

import pytest

from xfer_assets.pipelines.mongo_export.erasure.writer import PartitionWriter
from xfer_assets_tests.datasets.test_dataset import SimulatedCrash
from xfer_assets_tests.pipelines.mongo_export.erasure.conftest import (
    ALICE_EMAIL,
    ALICE_ID,
    BOB_EMAIL,
    CAROL_ID,
    PARTITIONS,
)
from xfer_assets_tests.pipelines.mongo_export.test_mask import MASK_KEY, hash_text

FIRST_MASK = {"buyers.email": "hash", "card.number": "hash"}
MASK = {"buyers.email": "hash", "card": "drop", "phone": "hash"}


@pytest.fixture(autouse=True)
def _set_mask_key(monkeypatch):
    monkeypatch.setenv("XFER_MASK_KEY", MASK_KEY)


def test_extended_mask_produces_the_rows_and_types_of_a_masked_export(harness, monkeypatch):
    shutil.rmtree(harness.get_directory("orders/raw", 0))
    harness.write_pipeline_file(orders={"mask": FIRST_MASK}, customers={"mask": {"email": "hash"}})
    initial_files = harness.read_files()
    assert "shop/orders  5 unmasked documents in 3 of 3 days" in harness.run_command("erase", "--masked-fields")
    assert harness.read_files() == initial_files and "outdated" in harness.get_states()
    harness.run_erase("--masked-fields")
    assert harness.find_files_containing(ALICE_EMAIL, BOB_EMAIL, "card-") == []

    harness.write_pipeline_file(orders={"mask": MASK}, customers={"mask": {"email": "hash"}})
    with monkeypatch.context() as patcher, pytest.raises(SimulatedCrash):
        patcher.setattr(PartitionWriter, "rebuild_partition", raise_crash)
        harness.run_erase("--masked-fields")
    assert "shop/customers  rewrote 0 files" in harness.run_erase("--masked-fields")
    assert harness.find_files_containing("555000", hash_text("card-0")) == []
    assert harness.read_rows("customers/changes", 0)[0]["email"] == hash_text(ALICE_EMAIL)
    for asset in ("orders/ndjson", "orders/parquet"):
        row = harness.read_rows(asset, 0)[0]
        assert (row["buyers"], row["phone"]) == (
            [{"email": hash_text(ALICE_EMAIL)}],
            hash_text('{"$numberInt":"5550000"}'),
        )
        assert "card" not in row and not row.get("_rescued")

    assets = ("orders/raw", "orders/ndjson", "orders/parquet")
    masked_rows = [harness.read_rows(asset, 2) for asset in assets]
    harness.run_command("run", "--select", "shop/orders", "--from", PARTITIONS[0], "--to", PARTITIONS[2])
    assert [harness.read_rows(asset, 2) for asset in assets] == masked_rows
    assert harness.get_states() == {"ok"}


def raise_crash(*arguments):
    raise SimulatedCrash


def test_where_matches_hashed_field_and_rejects_dropped_field(harness, monkeypatch):
    harness.write_pipeline_file(orders={"mask": MASK | {"fone": "drop"}})
    assert "'fone', which no stored document of shop/orders has. Did you mean 'phone'" in harness.run_erase(
        "--masked-fields", exit_code=1
    )
    harness.write_pipeline_file(orders={"mask": MASK})
    harness.run_erase("--masked-fields")
    assert harness.get_states() == {"ok"}
    assert "`mask` has dropped the field 'card.number'" in harness.run_erase(
        "--where", "card.number=card-0", exit_code=1
    )
    for mask_key, expected_message in [("", "XFER_MASK_KEY is not set"), ("other-key", "is not the key that hashed")]:
        monkeypatch.setenv("XFER_MASK_KEY", mask_key)
        for arguments in (["--where", "phone=5550000"], ["--masked-fields"]):
            assert expected_message in harness.run_erase(*arguments, exit_code=1)
    monkeypatch.setenv("XFER_MASK_KEY", MASK_KEY)
    harness.run_erase("--where", "phone=5550000")
    assert harness.read_ids("orders/parquet", 0) == ["1"]
    harness.write_pipeline_file(orders={"mask": MASK | {"card": "hash"}})
    assert "will remain outdated" in harness.run_erase("--masked-fields")


def test_document_versions_match_across_hashed_and_unhashed_ids(harness):
    first_directories = [harness.get_directory(f"customers/{stage}", 0) for stage in ("raw", "parquet", "changes")]
    for directory in first_directories:
        directory.rename(directory.with_name("excluded"))
    harness.write_pipeline_file(customers={"mask": {"_id": "hash"}})
    harness.run_erase("--masked-fields")
    for directory in first_directories:
        directory.with_name("excluded").rename(directory)
    assert "2 other versions" in harness.run_erase("--where", "email=carol@new.example")
    assert harness.find_files_containing(CAROL_ID, "carol@") == [] and harness.find_files_containing(ALICE_ID)
