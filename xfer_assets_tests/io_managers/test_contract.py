"""Contract tests for every IO manager that owns its target."""

import threading

import pytest

from xfer_assets.datasets.dataset import Dataset
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.engine.progress import ExecutionLimits, ProgressTracker
from xfer_assets.engine.stream import ReadPlan, Stream
from xfer_assets.errors import NotFoundError, XferError
from xfer_assets.formats import bson as bson_format
from xfer_assets.io_managers.mongo import MongoIOManager
from xfer_assets.io_managers.object_store import ObjectIOManager
from xfer_assets.io_managers.report import ReportIOManager
from xfer_assets.stores.mongo.connection import Namespace
from xfer_assets.stores.objects import parse_location
from xfer_assets_tests.support.seaweedfs import SEAWEEDFS
from xfer_assets_tests.support.shards import IdRangeShard

PARTITION = DailyPartition.from_key("2024-03-01")


def raise_source_error():
    raise XferError("The source failed")


@pytest.fixture(params=["directory", "s3", SEAWEEDFS, "mongo", "report"])
def io_manager(request, tmp_path):
    if io_manager_class := {"mongo": MongoIOManager, "report": ReportIOManager}.get(request.param):
        return io_manager_class(Namespace("MONGO_URI", request.getfixturevalue("db").name, "orders"))
    url = str(tmp_path) if request.param == "directory" else request.getfixturevalue(request.param)
    return ObjectIOManager(Dataset(parse_location(url) / "orders" / "raw"), bson_format.BsonFormat())


def write_partition(io_manager, *shards, **plan_options):
    return io_manager.write(
        PARTITION, ReadPlan(shards, size_bytes=1, **plan_options), ProgressTracker(ExecutionLimits(worker_count=2))
    )


def read_stored_ids(io_manager):
    return sorted(document["_id"] for document in Stream([PARTITION], io_manager.read))


def test_partition_written_by_workers_round_trips_with_its_write_result(io_manager, force_worker_pool):
    write_result = write_partition(
        io_manager, *(IdRangeShard(range(index, index + 100)) for index in range(0, 1000, 100))
    )
    assert read_stored_ids(io_manager) == list(range(1000))
    assert write_result.row_count == 1000
    assert io_manager.get_write_result(PARTITION) == write_result


def test_missing_partition_raises_and_empty_partition_does_not(io_manager):
    assert io_manager.get_write_result(PARTITION) is None
    with pytest.raises(NotFoundError):
        io_manager.read(PARTITION)
    write_partition(io_manager)
    assert read_stored_ids(io_manager) == []


def test_rerun_replaces_the_partition(io_manager):
    write_partition(io_manager, IdRangeShard(range(5)))
    write_partition(io_manager, IdRangeShard(range(10, 12)))
    assert read_stored_ids(io_manager) == [10, 11]


def test_failed_rerun_preserves_the_previous_partition(io_manager):
    previous_result = write_partition(io_manager, IdRangeShard(range(5)))
    with pytest.raises(XferError, match="source failed"):
        write_partition(
            io_manager, IdRangeShard(range(10, 20)), IdRangeShard(range(20, 30), on_exhausted=raise_source_error)
        )
    assert read_stored_ids(io_manager) == list(range(5))
    assert io_manager.get_write_result(PARTITION) == previous_result


def test_row_count_mismatch_prevents_commit(io_manager):
    with pytest.raises(XferError, match="expected 6, read 5"):
        write_partition(io_manager, IdRangeShard(range(5)), expected_row_count=6)
    assert io_manager.get_write_result(PARTITION) is None


def test_concurrent_run_supersedes_the_active_writer(io_manager):
    def write_concurrently():
        thread = threading.Thread(target=write_partition, args=(io_manager, IdRangeShard(range(100, 103))))
        thread.start()
        thread.join()

    with pytest.raises(XferError, match="A concurrent run is writing"):
        write_partition(io_manager, IdRangeShard(range(5), on_exhausted=write_concurrently), IdRangeShard(range(5, 9)))
    assert read_stored_ids(io_manager) == [100, 101, 102]
    assert io_manager.get_write_result(PARTITION).row_count == 3
