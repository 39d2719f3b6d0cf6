"""Cases with more than one stored partition. They are slow, so only the soak test injects random faults."""

import gzip
import hmac
import io
import os
from itertools import cycle
from pathlib import Path
from unittest import mock

import bson
import pyarrow.parquet as pq
import pymongo
import yaml

from xfer_assets.engine.partitions import DailyPartition
from xfer_assets_tests.faults.cases import MongoReport, PipelineCase, index_by_id, run_xfer_in_process

_MASK_KEY = "a mask key for the fault tests only"


class MongoDatabaseExport(PipelineCase):
    """A masked incremental export with `parquet` and `changes`. The previous snapshot contains only `_id` 0."""

    def __init__(self, environment, pipeline_name, mongo_uri=None):
        self._today = DailyPartition.get_today()
        self.partition_key, self.earlier_partition_keys = self._today.key, ()
        os.environ["XFER_MASK_KEY"] = _MASK_KEY
        super().__init__(environment, pipeline_name, mongo_uri)

    def seed_source(self, version, rows):
        """No-op: `prepare_command` updates the source in place, because replacing it invalidates its change stream."""

    def build_settings(self, version, destination):
        self._selected_version = version
        return {
            "source": {"database": self.name},
            "destination": destination,
            "outputs": ["parquet", "changes"],
            "collections": {"source": {"incremental": True, "mask": {"email": "hash"}}},
        }

    def prepare_command(self, pipeline_file):
        if not self.earlier_partition_keys:
            self.db.source.insert_one({"_id": 0, "text": "deleted", "email": "ann@example.com"})
            yesterday = self._today - 1
            with mock.patch.multiple(DailyPartition, get_today=lambda timezone="UTC": yesterday, is_closed=False):
                run_xfer_in_process("run", pipeline_file)
            self.db.source.delete_many({})
            self.earlier_partition_keys = (yesterday.key,)
        if self._selected_version != self._published_version:
            self._published_version = self._selected_version
            self.db.source.bulk_write(
                [
                    pymongo.UpdateOne(
                        {"_id": row_id}, {"$set": {"text": text, "email": "ann@example.com"}}, upsert=True
                    )
                    for row_id, text in self.rows_by_version[self._published_version].items()
                ]
            )
        return super().prepare_command(pipeline_file)

    def read_outputs(self, files):
        rows_by_asset = {
            asset_name: pq.read_table(io.BytesIO(files[asset_name])).to_pylist()
            for asset_name in ("parquet", "changes")
        }
        rows_by_asset["raw"] = bson.decode_all(gzip.decompress(files["raw"]))
        assert [row["_id"] for row in rows_by_asset["changes"] if row["_op"] != "insert"] == [0]
        rows_by_asset["changes"] = [row for row in rows_by_asset["changes"] if row["_id"]]
        emails = {row["email"] for rows in rows_by_asset.values() for row in rows}
        assert emails == {hmac.new(_MASK_KEY.encode(), b"ann@example.com", "sha256").hexdigest()}
        return {
            asset_name: index_by_id((row["_id"], row["text"]) for row in rows)
            for asset_name, rows in rows_by_asset.items()
        }


class Retention(MongoReport):
    """Each run deletes the collections and files of ten expired partitions, which accounts for most of its requests.

    `_months` alternates, so that `prepare_command` does not delete the resources that a killed run has leaked.
    """

    component_name = "MongoReport"

    def __init__(self, environment, pipeline_name, mongo_uri=None):
        super().__init__(environment, pipeline_name, mongo_uri)
        self._months = cycle(["2024-01", "2024-02"])

    def prepare_command(self, pipeline_file):
        month, path = next(self._months), Path(pipeline_file)
        run_xfer_in_process("run", pipeline_file, "--from", f"{month}-01", "--to", f"{month}-10")
        document = yaml.safe_load(path.read_text())
        document["attributes"]["retention_days"] = 1
        path.write_text(yaml.safe_dump(document, sort_keys=False))
        return super().prepare_command(pipeline_file)

    def list_expired_collections(self):
        return list(self.db.list_collections(filter={"name": {"$regex": f"^{self.name}_20240[12]"}}))

    def read_outputs(self, files):
        for collection in self.list_expired_collections():
            manifest = self.db["_xfer_manifests"].find_one(collection["info"]["uuid"])
            assert manifest, f"{collection['name']} exists without its manifest"
        return super().read_outputs(files)

    def find_leaked_resources(self):
        return super().find_leaked_resources() + [collection["name"] for collection in self.list_expired_collections()]


MULTI_PARTITION_CASES = [MongoDatabaseExport, Retention]
