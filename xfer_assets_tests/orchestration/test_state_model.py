"""A seeded model test: no sequence of source changes, crashes and corruption loses a stored document."""

import gzip
import json
import os
import random
import shutil
from datetime import UTC, datetime, timedelta
from itertools import count

import bson
import bson.json_util
import pytest

from xfer_assets.datasets.dataset import Dataset
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.stores.objects import parse_location
from xfer_assets.stores.objects.local import _LocalUpload

PARTITIONS = (DailyPartition.get_today() - 3).get_range(DailyPartition.get_today() - 1)
RANGE_OPTIONS = ("--from", PARTITIONS[0], "--to", PARTITIONS[-1])


class SimulatedCrashError(Exception):
    """Aborts a write without cleanup, as SIGKILL does. The fault tests kill real processes."""


class ExportModel:
    """Runs an export, and computes each partition's expected documents from the source and the stored files."""

    def __init__(self, rng, db, directory, run_xfer, write_pipeline_file):
        self.rng, self.orders, self.root = rng, db.orders, directory / "orders"
        self._run_xfer, self._write_pipeline_file, self._sequence_numbers = run_xfer, write_pipeline_file, count()
        self.source = {"database": db.name, "collection": "orders", "date_field": "at", "updated_field": "updated"}
        self.attributes = {
            "name": "orders",
            "start_date": PARTITIONS[0].key,
            "source": self.source,
            "destination": str(directory),
        }
        # The last documents of each intact `raw` partition, by _id.
        self.archived_documents = {partition: {} for partition in PARTITIONS}
        self.backups = {}  # the original bytes of corrupted `raw` files, by path
        for _ in range(6):
            self.insert_document()

    def run_command(self, command, *options):
        return self._run_xfer(command, self._write_pipeline_file(("MongoExport", self.attributes)), *options)

    def _choose_id(self):
        return self.rng.choice([document["_id"] for document in self.orders.find()] or [None])

    def _get_update_time(self):
        return datetime.now(UTC) + timedelta(milliseconds=next(self._sequence_numbers))

    def _choose_data_file(self, asset_name):
        return self.rng.choice(sorted(self.root.glob(f"{asset_name}/*/orders.*")) or [None])

    def insert_document(self):
        sequence_number = next(self._sequence_numbers)
        document_id = self.rng.choice(
            [
                sequence_number,
                f"id{sequence_number}",
                {"n": sequence_number},
                bson.ObjectId(sequence_number.to_bytes(12)),
            ]
        )
        self.orders.insert_one(
            {
                "_id": document_id,
                "at": self.rng.choice(PARTITIONS).start,
                "updated": self._get_update_time(),
                "version": 0,
            }
        )

    def edit_document(self):
        self.orders.update_one(
            {"_id": self._choose_id()}, {"$inc": {"version": 1}, "$set": {"updated": self._get_update_time()}}
        )

    def move_document(self):
        self.orders.update_one(
            {"_id": self._choose_id()},
            {"$set": {"at": self.rng.choice(PARTITIONS).start, "updated": self._get_update_time()}},
        )

    def delete_document(self):
        self.orders.delete_one({"_id": self._choose_id()})

    def delete_partition_documents(self):
        self.orders.delete_many({"at": self.rng.choice(PARTITIONS).start})

    def run_with_changed_filter(self):
        """Run with another filter, which must replace no stored partition, then revert the change."""
        stored_partitions = [partition for partition in PARTITIONS if self.archived_documents[partition]]
        self.source["filter"] = {"version": {"$gt": 100}}
        for partition in stored_partitions[:1]:
            assert self.run_command("run", "--day", partition).exit_code == 1
        del self.source["filter"]

    def corrupt_ndjson_file(self):
        if path := self._choose_data_file("ndjson"):
            self.rng.choice([lambda: path.write_bytes(path.read_bytes()[:-1]), lambda: shutil.rmtree(path.parent)])()

    def corrupt_raw_file(self):
        if (path := self._choose_data_file("raw")) and path not in self.backups:
            self.backups[path] = path.read_bytes()
            path.write_bytes(bytes(len(self.backups[path])))

    def restore_raw_files(self):
        while self.backups:
            path, original_bytes = self.backups.popitem()
            assert path.read_bytes() == bytes(len(original_bytes)), "A corrupt raw file was replaced"
            path.write_bytes(original_bytes)

    def run_missing_partitions(self):
        self.run_command("run", *RANGE_OPTIONS, "--missing")

    def rerun_partition(self):
        self.run_command(
            "run", "--day", self.rng.choice(PARTITIONS), "--select", self.rng.choice(["orders", "orders/raw"])
        )

    def crash_during_rerun(self):
        """Raise `SimulatedCrashError` before or after the commit of the data file of `raw` or `ndjson`."""
        suffix, is_after_commit = self.rng.choice([".bson.gz", ".ndjson.gz"]), self.rng.random() < 0.5
        commit, crashed_uploads = _LocalUpload.commit, []

        def commit_and_crash(upload):
            is_target_upload = upload._target.name.endswith(suffix)
            if is_after_commit or not is_target_upload:
                commit(upload)
            if is_target_upload:
                crashed_uploads.append(upload)
                raise SimulatedCrashError

        self.restore_raw_files()
        with pytest.MonkeyPatch.context() as patcher:
            patcher.setattr(_LocalUpload, "commit", commit_and_crash)
            patcher.setattr(_LocalUpload, "abort_upload", lambda upload: None)
            assert self.run_command("run", "--day", self.rng.choice(PARTITIONS)).exit_code == 1
        assert crashed_uploads

    def _read_file(self, asset_name, partition):
        try:
            return gzip.decompress(next(self.root.glob(f"{asset_name}/dt={partition}/orders.*")).read_bytes())
        except StopIteration, EOFError, gzip.BadGzipFile:
            return None

    def _read_retained_count(self, partition):
        write_result = Dataset(parse_location(str(self.root / "raw"))).get_partition(partition).manifest.write_result
        return write_result.counters.get("retained", 0)

    def verify_invariants(self):
        source_documents = {repr(document["_id"]): document for document in self.orders.find()}
        ranges_by_asset = json.loads(self.run_command("status", "--json").stdout)["assets"]
        for partition in PARTITIONS:
            raw_bytes = self._read_file("raw", partition)
            documents = bson.decode_all(raw_bytes or b"", bson.CodecOptions(tz_aware=True))
            stored_documents = {repr(document["_id"]): document for document in documents}
            assert len(stored_documents) == len(documents)
            if raw_bytes is not None:
                # A document may be removed from a partition only if its source date is in another partition.
                for document_id in self.archived_documents[partition].keys() - stored_documents.keys():
                    assert document_id in source_documents and source_documents[document_id]["at"] != partition.start, (
                        f"{document_id} was lost from {partition}"
                    )
                self.archived_documents[partition] = stored_documents
            expected = {
                document_id: document
                for document_id, document in stored_documents.items()
                if document_id not in source_documents
            }
            expected |= {
                document_id: document
                for document_id, document in source_documents.items()
                if document["at"] == partition.start
            }
            is_raw_partition_correct = raw_bytes is not None and stored_documents == expected
            is_raw_partition_correct = is_raw_partition_correct and self._read_retained_count(partition) == len(
                stored_documents.keys() - source_documents.keys()
            )
            assert (get_state(ranges_by_asset["orders/raw"], partition) == "ok") == is_raw_partition_correct, (
                partition,
                ranges_by_asset,
            )
            if get_state(ranges_by_asset["orders/ndjson"], partition) == "ok" and raw_bytes is not None:
                lines = self._read_file("ndjson", partition).splitlines()
                assert [bson.json_util.loads(line, json_options=JSON_OPTIONS) for line in lines] == documents
        return ranges_by_asset


JSON_OPTIONS = bson.json_util.JSONOptions(tz_aware=True)


def get_state(ranges, partition):
    return next(
        state_range["state"] for state_range in ranges if state_range["first"] <= partition.key <= state_range["last"]
    )


ACTION_WEIGHTS = {
    ExportModel.insert_document: 3,
    ExportModel.edit_document: 2,
    ExportModel.move_document: 1,
    ExportModel.delete_document: 2,
    ExportModel.delete_partition_documents: 1,
    ExportModel.run_with_changed_filter: 1,
    ExportModel.corrupt_ndjson_file: 1,
    ExportModel.corrupt_raw_file: 1,
    ExportModel.restore_raw_files: 1,
    ExportModel.run_missing_partitions: 3,
    ExportModel.rerun_partition: 2,
    ExportModel.crash_during_rerun: 2,
}


@pytest.mark.parametrize("seed", range(int(os.environ.get("XFER_MODEL_SEEDS", 3))))
def test_random_actions_lose_no_document_and_status_matches_the_data(seed, db, tmp_path, run_xfer, write_pipeline_file):
    model = ExportModel(random.Random(seed), db, tmp_path / "lake", run_xfer, write_pipeline_file)
    for action in [
        ExportModel.run_missing_partitions,
        *model.rng.choices(list(ACTION_WEIGHTS), ACTION_WEIGHTS.values(), k=30),
    ]:
        print(action.__name__)
        action(model)
        model.verify_invariants()
    model.restore_raw_files()
    model.run_missing_partitions()
    ranges_by_asset = model.verify_invariants()
    assert {get_state(ranges, partition) for ranges in ranges_by_asset.values() for partition in PARTITIONS} == {"ok"}
    assert run_xfer("verify", model.root).exit_code == 0
