"""Crash recovery at each commit step, and corruption detection by `verify`."""

import gzip
from itertools import count
from pathlib import Path

import pytest

from xfer_assets.datasets.dataset import Dataset
from xfer_assets.engine.progress import ExecutionLimits, ProgressTracker
from xfer_assets.engine.stream import ReadPlan, Stream
from xfer_assets.errors import XferError
from xfer_assets.formats import ndjson
from xfer_assets.stores.objects import parse_location, s3
from xfer_assets_tests.io_managers.test_contract import PARTITION
from xfer_assets_tests.support.seaweedfs import SEAWEEDFS
from xfer_assets_tests.support.shards import IdRangeShard, RandomShard


class SimulatedCrash(BaseException):
    pass


@pytest.fixture(params=["directory", "s3", SEAWEEDFS])
def destination(request, tmp_path):
    return str(tmp_path / "out") if request.param == "directory" else request.getfixturevalue(request.param)


@pytest.fixture
def dataset(destination):
    return Dataset(parse_location(destination) / "orders" / "ndjson")


def write_partition(dataset, ids, compression="gzip"):
    plan = ReadPlan([IdRangeShard(ids)])
    return dataset.write(PARTITION, plan, ndjson.NdjsonFormat(), compression, ProgressTracker(ExecutionLimits()))


def list_file_names(dataset):
    return [file_info.location.name for file_info in dataset.get_partition_directory(PARTITION).list_directory()[0]]


def read_stored_ids(dataset):
    return [
        document["_id"]
        for document in Stream([PARTITION], lambda partition: dataset.get_partition(partition).create_read_plan())
    ]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="Requires /dev/full")
@pytest.mark.parametrize("file_index", [0, 1], ids=["data", "manifest"])
def test_enospc_is_reported_and_preserves_the_stored_partition(tmp_path, monkeypatch, file_index):
    """Every write to /dev/full fails with ENOSPC, so the test requires no privilege to mount tmpfs."""
    dataset = Dataset(parse_location(str(tmp_path)) / "orders" / "ndjson")
    write_partition(dataset, range(3))
    expected_names, open_path, file_indexes = list_file_names(dataset), Path.open, count()

    def open_on_full_disk(path, mode="r", *arguments, **options):
        if mode == "xb" and next(file_indexes) == file_index:
            path.touch()
            path, mode = Path("/dev/full"), "wb"
        return open_path(path, mode, *arguments, **options)

    monkeypatch.setattr(Path, "open", open_on_full_disk)
    with pytest.raises(XferError, match=r"(?s)No space left on device.*free space"):
        write_partition(dataset, range(5, 8))
    assert (read_stored_ids(dataset), list_file_names(dataset)) == ([0, 1, 2], expected_names)


@pytest.mark.parametrize("compression", ["gzip", "zstd"])
@pytest.mark.parametrize("step", ["flush_data", "write", "move_file", "commit", "delete_file"])
def test_crash_at_any_commit_step_results_in_one_complete_partition(dataset, monkeypatch, step, compression):
    write_partition(dataset, range(3))
    upload = (dataset.root / "probe").start_upload("probe")
    upload.abort_upload()
    with monkeypatch.context() as patch:
        patched_class = type(upload if step in ("flush_data", "commit") else dataset.root)
        original_method = getattr(patched_class, step)

        def raise_crash(self, *arguments):
            # A local manifest is written through an upload too; only the data file's upload must crash.
            if patched_class is type(upload) and self._target.name.startswith("_manifest"):
                return original_method(self, *arguments)
            raise SimulatedCrash

        patch.setattr(patched_class, step, raise_crash)
        patch.setattr(type(upload), "abort_upload", lambda self: None)
        if (step, compression) == ("move_file", "gzip"):  # the file name is unchanged, so `move_file` is not called
            write_partition(dataset, range(5, 8), compression)
            is_committed = True
        else:
            with pytest.raises(SimulatedCrash):
                write_partition(dataset, range(5, 8), compression)
            is_committed = step == "delete_file" and "orders.ndjson.gz" not in list_file_names(dataset)
            is_committed |= step == "delete_file" and compression == "gzip"

    assert read_stored_ids(dataset) == ([5, 6, 7] if is_committed else [0, 1, 2])
    assert len([file_name for file_name in list_file_names(dataset) if not file_name.startswith("_")]) <= 1
    write_partition(dataset, range(9, 10), compression)
    assert read_stored_ids(dataset) == [9]
    assert len(list_file_names(dataset)) == 2


def test_later_upload_aborts_concurrent_upload(dataset, monkeypatch):
    path_class, concurrent_uploads = type(dataset.root), []
    start_upload = path_class.start_upload

    def start_upload_after_concurrent_upload(path, *arguments):
        if not concurrent_uploads:
            concurrent_uploads.append(start_upload(path, "other"))
        return start_upload(path, *arguments)

    monkeypatch.setattr(path_class, "start_upload", start_upload_after_concurrent_upload)
    write_partition(dataset, range(3))
    with pytest.raises(XferError, match="A concurrent run is writing"):
        concurrent_uploads[0].write_and_commit([b"other"])
    assert read_stored_ids(dataset) == [0, 1, 2]


def test_pending_uploads_are_aborted_only_under_the_directory(dataset):
    paths = [dataset.get_partition_directory(PARTITION) / "orders.ndjson", dataset.root.parent / "ndjson2" / "file"]
    inner_upload, outer_upload = (path.start_upload("pending") for path in paths)
    dataset.root.abort_pending_uploads()
    outer_upload.write_and_commit([b"data"])
    with pytest.raises(XferError, match="A concurrent run is writing"):
        inner_upload.write_and_commit([b"data"])


def test_changing_compression_replaces_the_data_file(dataset):
    for compression, suffix in [("gzip", ".gz"), ("none", ""), ("zstd", ".zst")]:
        write_partition(dataset, range(3), compression)
        assert list_file_names(dataset)[1:] == [f"orders.ndjson{suffix}"]
        assert read_stored_ids(dataset) == [0, 1, 2]


def test_empty_partition_is_a_valid_gzip_file(dataset):
    write_result = write_partition(dataset, range(0))
    assert write_result.size_bytes > 0
    assert gzip.decompress(parse_location(write_result.location).read()) == b""


def test_multipart_file_passes_verification(dataset, destination, run_xfer):
    write_result = dataset.write(
        PARTITION, ReadPlan([RandomShard()]), ndjson.NdjsonFormat(), "none", ProgressTracker(ExecutionLimits())
    )
    assert write_result.size_bytes > 3 * s3.MIN_PART_BYTES
    assert "ok 26 rows" in run_xfer("verify", f"{destination}/orders").output


@pytest.mark.parametrize("max_request_bytes", [s3.MAX_REQUEST_BYTES, 9 << 20], ids=["copied", "streamed"])
def test_changing_compression_of_a_multipart_file_preserves_its_content(dataset, monkeypatch, max_request_bytes):
    monkeypatch.setattr(s3, "MAX_REQUEST_BYTES", max_request_bytes)
    plan, tracker = ReadPlan([RandomShard(14)]), ProgressTracker(ExecutionLimits())
    location = parse_location(dataset.write(PARTITION, plan, ndjson.NdjsonFormat(), "none", tracker).location)
    original_content, move_file, moved_contents = location.read(), type(location).move_file, []

    def move_and_read_file(source, target):
        move_file(source, target)
        moved_contents.append(target.read())

    monkeypatch.setattr(type(location), "move_file", move_and_read_file)
    write_partition(dataset, range(3), "zstd")
    assert len(original_content) > 14e6 and moved_contents == [original_content]
    assert (list_file_names(dataset)[1:], read_stored_ids(dataset)) == (["orders.ndjson.zst"], [0, 1, 2])


def test_file_replaced_during_read_raises(dataset):
    write_partition(dataset, range(3))
    plan = dataset.get_partition(PARTITION).create_read_plan()
    write_partition(dataset, range(50))
    with pytest.raises(XferError, match="replaced while"):
        list(plan.shards[0].iter_batches())


def modify_data_bytes(data_path, manifest_path):
    data_path.write_bytes(data_path.read_bytes().replace(b"1", b"7"))


@pytest.mark.parametrize(
    ("corrupt_files", "message"),
    [
        (modify_data_bytes, "SHA-256"),
        (lambda data_path, manifest_path: data_path.write_bytes(data_path.read_bytes()[:-3]), "bytes"),
        (lambda data_path, manifest_path: data_path.unlink(), "the data file is missing"),
        (lambda data_path, manifest_path: manifest_path.unlink(), "No manifest"),
        (lambda data_path, manifest_path: manifest_path.write_text("{"), "is corrupt"),
        (lambda data_path, manifest_path: data_path.with_name("copy.ndjson").touch(), "copy.ndjson"),
        (
            lambda _, manifest_path: manifest_path.write_text(
                manifest_path.read_text().replace('"rows":3', '"rows":4')
            ),
            "expected row count 4, got 3",
        ),
        (
            lambda _, manifest_path: manifest_path.write_text(
                manifest_path.read_text().replace('version":1', 'version":9')
            ),
            "Upgrade",
        ),
    ],
)
def test_verify_reports_corruption(tmp_path, run_xfer, corrupt_files, message):
    data_path = Path(write_partition(Dataset(parse_location(f"{tmp_path}/orders/ndjson")), range(3), "none").location)
    assert run_xfer("verify", tmp_path / "orders").exit_code == 0
    corrupt_files(data_path, next(data_path.parent.glob("_manifest*")))
    cli_result = run_xfer("verify", tmp_path / "orders")
    assert cli_result.exit_code == 1
    assert message in cli_result.output


def test_verify_fails_without_stored_partitions(destination, run_xfer):
    cli_result = run_xfer("verify", f"{destination}/orders")
    assert cli_result.exit_code == 1
    assert "No stored partition" in cli_result.output
