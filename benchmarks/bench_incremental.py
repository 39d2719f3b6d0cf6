"""Benchmark of an incremental `raw` export, against a full export of the same collection."""

import gzip
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

import orjson

from benchmarks import shapes
from benchmarks.harness import (
    XFER_EXECUTABLE,
    BenchmarkOptions,
    Measurement,
    assert_outputs_equal,
    measure_command,
    print_measurements,
    run_setup_command,
    write_pipeline_file,
)
from xfer_assets.demo.servers.mongod import start_mongod
from xfer_assets.demo.servers.process import Server, create_temporary_directory, override_environment
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.stores.mongo.connection import Namespace

DOCUMENT_COUNT = 5_000_000
# Each value is (fraction of changed documents, `speed` setting).
CASES = {
    "1% changed": (0.01, {}),
    "1% changed, 10 MB/s": (0.01, {"megabytes_per_second": 10}),
    "all changed": (1, {}),
}
SOURCE_NAMESPACE = Namespace("MONGO_URI", "bench", "customers")


def main(options: BenchmarkOptions) -> None:
    cases = {case_name: settings for case_name, settings in CASES.items() if options.is_case_selected(case_name)}
    if not cases:
        return
    document_count = options.scale_count(DOCUMENT_COUNT)
    # The oplog must have capacity for one update of every document.
    with start_mongod("--oplogSize", str(200 + document_count // 3000)) as server, override_environment(server):
        shapes.seed_collection(SOURCE_NAMESPACE, shapes.build_flat_document, document_count)
        for case_name, (changed_fraction, speed_settings) in cases.items():
            with create_temporary_directory("bench") as directory:
                title = f"incremental export, {case_name}, {document_count:,} documents"
                _compare_with_full_export(title, directory, server, changed_fraction, speed_settings)


def _compare_with_full_export(
    title: str, directory: Path, server: Server, changed_fraction: float, speed_settings: dict
) -> None:
    def build_command(pipeline_name: str, **settings: object) -> list[object]:
        source = {"database": SOURCE_NAMESPACE.database, "collection": SOURCE_NAMESPACE.collection}
        pipeline_file = write_pipeline_file(
            directory,
            "MongoExport",
            name=pipeline_name,
            source=source,
            destination=str(directory),
            outputs=[],
            **settings,
        )
        return [XFER_EXECUTABLE, "run", pipeline_file]

    run_setup_command(build_command("incremental", incremental=True))
    _move_partition_to_yesterday(directory / "incremental/raw")
    SOURCE_NAMESPACE.get_collection().update_many({"$sampleRate": changed_fraction}, {"$inc": {"revision": 1}})
    SOURCE_NAMESPACE.db.client.admin.command("fsync")
    measure_run = partial(measure_command, servers=[server])
    incremental_measurement, returned_document_count = _count_returned_documents(
        partial(measure_run, build_command("incremental", incremental=True, speed=speed_settings))
    )
    full_measurement = measure_run(build_command("full", speed=speed_settings))
    partition_directories = [
        directory / pipeline_name / f"raw/dt={DailyPartition.get_today()}" for pipeline_name in ("incremental", "full")
    ]
    manifest = orjson.loads(next(partition_directories[0].glob("_manifest-*")).read_bytes())
    assert_outputs_equal("read_mode", manifest["notes"]["read_mode"], "incremental")
    assert_outputs_equal(
        "documents", *(_compute_digest(next(path.glob("*.bson.gz"))) for path in partition_directories)
    )
    print_measurements(title, incremental_measurement, full_export=full_measurement)
    returned_fraction = returned_document_count / manifest["rows"]
    print(f"  MongoDB returned {returned_document_count:,} documents and events, {returned_fraction:.1%}")


def _move_partition_to_yesterday(dataset_directory: Path) -> None:
    today = DailyPartition.get_today()
    partition_directory = Path(shutil.move(dataset_directory / f"dt={today}", dataset_directory / f"dt={today - 1}"))
    manifest_path = next(partition_directory.glob("_manifest-*"))
    manifest_path.write_bytes(orjson.dumps(orjson.loads(manifest_path.read_bytes()) | {"day": (today - 1).key}))


def _count_returned_documents(measure_run: Callable[[], Measurement]) -> tuple[Measurement, int]:
    def get_returned_document_count() -> int:
        return SOURCE_NAMESPACE.db.client.admin.command("serverStatus")["metrics"]["document"]["returned"]

    initial_document_count = get_returned_document_count()
    return measure_run(), get_returned_document_count() - initial_document_count


def _compute_digest(path: Path) -> int:
    """Return a hash of the BSON documents in `path` that is independent of their order."""
    hash_sum = 0
    with gzip.open(path) as file:
        while length_prefix := file.read(4):
            hash_sum += hash(file.read(int.from_bytes(length_prefix, "little") - 4))
    return hash_sum
