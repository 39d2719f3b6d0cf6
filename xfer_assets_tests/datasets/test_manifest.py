"""Edited manifests: every edit produces a result or an `XferError`."""

import copy
import pickle
import shutil
from contextlib import suppress
from pathlib import Path

import orjson
import pytest

from xfer_assets.datasets.dataset import Dataset
from xfer_assets.datasets.managed_collections import MANIFEST_COLLECTION
from xfer_assets.datasets.manifest import CorruptManifestError, Manifest
from xfer_assets.datasets.replacement import find_setting_change
from xfer_assets.datasets.verification import verify_file
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.engine.progress import ExecutionLimits
from xfer_assets.errors import XferError
from xfer_assets.io_managers.mongo import MongoIOManager
from xfer_assets.pipelines.mongo_export.restore import CollectionSpec
from xfer_assets.stores.mongo.connection import Namespace
from xfer_assets.stores.objects import parse_location
from xfer_assets_tests.io_managers.test_contract import PARTITION, write_partition
from xfer_assets_tests.support.shards import IdRangeShard

MANIFEST_PATHS = sorted((Path(__file__).parents[1] / "compatibility").rglob("_manifest-*.json"))
DELETION_MARKER = object()
REPLACEMENTS = [DELETION_MARKER, None, True, -1, 1.5, 2**63, "", "text", [], [None], {}, {"a": None}]


def iter_edits(json_value):
    """Yield each copy of `json_value` in which one nested value is replaced or deleted."""
    if isinstance(json_value, dict | list):
        for key in json_value if isinstance(json_value, dict) else range(len(json_value)):
            for replacement in [*REPLACEMENTS, *iter_edits(json_value[key])]:
                edited_value = copy.copy(json_value)
                edited_value[key] = replacement
                if replacement is DELETION_MARKER:
                    del edited_value[key]
                yield edited_value


def read_raw_manifest():
    return orjson.loads(next(path for path in MANIFEST_PATHS if "orders/raw" in str(path)).read_bytes())


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"rows": "3"}, "`rows` is '3', expected a non-negative integer"),
        ({"format_version": "1"}, "`format_version` is '1'"),
        ({"file": ["a"]}, "`file`"),
        ({"sha256": None}, "`sha256`"),
        ({"finished_at": "2024-03-01T00:00:00"}, "`finished_at`.*UTC offset"),
        ({"format": {"name": "ndjson", "flavor": "strict"}}, "`format.flavor`"),
        ({"counts": {"rejected": "1"}}, "`counts.rejected`"),
        ({"notes": {"source_count": None}}, "`notes.source_count`"),
        ({"blocks": []}, "expected row count 3, got 0"),
        ({"blocks": [[-1, 246, 3]]}, "`blocks.0`"),
        ({"blocks": [[10**12, 246, 3]]}, "`blocks` exceeds `bytes`"),
    ],
)
def test_error_names_the_edited_key(edit, message):
    with pytest.raises(CorruptManifestError, match=f"m.json is corrupt .*{message}"):
        Manifest.from_json(orjson.dumps(read_raw_manifest() | edit), "m.json")


@pytest.mark.parametrize("write_result_json", [None, "{", "[]", '{"day": "2024-03-01", "location": "a", "rows": "3"}'])
def test_edited_collection_manifest_is_reported(db, write_result_json):
    io_manager = MongoIOManager(Namespace("MONGO_URI", db.name, "orders"))
    write_partition(io_manager, IdRangeShard(range(3)))
    assert db[MANIFEST_COLLECTION].update_many({}, {"$set": {"receipt": write_result_json}}).modified_count == 1
    with pytest.raises(CorruptManifestError, match=r"The manifest of orders.* is corrupt .*drop the collection"):
        io_manager.get_write_result(PARTITION)


def test_missing_metadata_key_raises_on_access_after_pickling():
    manifest = pickle.loads(pickle.dumps(Manifest.from_json(orjson.dumps(read_raw_manifest()), "m.json")))
    with pytest.raises(CorruptManifestError, match=r"^The manifest m.json .*'absent' is missing"):
        manifest.write_result.metadata["cluster_time"]["absent"]


@pytest.mark.parametrize("dataset_path", ["orders/raw", "orders/ndjson", "revenue/csv"])
def test_any_edit_is_readable_or_raises_xfer_error(tmp_path, dataset_path):
    source_path = next(path for path in MANIFEST_PATHS if dataset_path in str(path))
    directory = tmp_path / dataset_path / source_path.parent.name
    shutil.copytree(source_path.parent, directory)
    partition, error_count = DailyPartition.from_key(directory.name[3:]), 0
    for edited_manifest in iter_edits(orjson.loads(source_path.read_bytes())):
        (directory / source_path.name).write_bytes(orjson.dumps(edited_manifest))
        error_count += 1
        with suppress(XferError):
            stored_partition = Dataset(parse_location(str(directory.parent))).get_partition(partition)
            verify_file(stored_partition, ExecutionLimits(1))
            write_result = stored_partition.manifest.write_result
            assert isinstance(write_result.duration_seconds, float) and write_result.read_count > 0
            if dataset_path == "orders/raw":
                find_setting_change({"namespace": "shop.orders"}, write_result)
                CollectionSpec.from_partition(stored_partition, with_indexes=True, masks=[])
            error_count -= 1
    assert error_count > 100
