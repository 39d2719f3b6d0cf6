"""Benchmark of restoring an exported partition into MongoDB, against mongorestore on the same file."""

import gzip
import shutil
from pathlib import Path

import orjson

from benchmarks import shapes
from benchmarks.harness import (
    XFER_EXECUTABLE,
    BenchmarkOptions,
    assert_outputs_equal,
    build_mongo_tool_command,
    measure_command,
    print_measurements,
    run_setup_command,
)
from benchmarks.orders import SOURCE_NAMESPACE, build_run_command, run_cases
from xfer_assets.datasets.dataset import Dataset
from xfer_assets.demo.servers.process import Server
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.stores.mongo.connection import Namespace
from xfer_assets.stores.objects import parse_location

CASES = {
    "flat": (shapes.build_flat_document, 600_000),
    "nested": (shapes.build_nested_document, 600_000),
    "edge case: 15 MB documents": (shapes.build_large_document, 20),
    "edge case: 2,000 fields": (shapes.build_wide_document, 8000),
}
TARGET_NAMESPACE = Namespace("MONGO_URI", "bench", "restored")


def main(options: BenchmarkOptions) -> None:
    run_cases(CASES, options, _compare_with_baseline)


def _compare_with_baseline(title: str, directory: Path, options: BenchmarkOptions, mongo_server: Server) -> None:
    partition = DailyPartition(shapes.PARTITION_START.date())
    run_setup_command([*build_run_command("MongoExport", directory), "--select", "day/raw"])
    stored_partition = Dataset(parse_location(str(directory / "day/raw"))).get_partition(partition)
    shutil.copy(str(stored_partition.data_file.location), directory / "restored.bson.gz")
    metadata_json = orjson.dumps(stored_partition.manifest.write_result.metadata["metadata"])
    (directory / "restored.metadata.json.gz").write_bytes(gzip.compress(metadata_json))

    def drop_target() -> None:
        TARGET_NAMESPACE.get_collection().drop()
        TARGET_NAMESPACE.db.client.admin.command("fsync")

    def measure_runs(command: list[object] | str):
        measurement = measure_command(
            command, repeat_count=options.repeat_count, setup=drop_target, servers=[mongo_server]
        )
        hashes_by_collection = TARGET_NAMESPACE.db.command("dbHash")["collections"]
        assert_outputs_equal("documents", hashes_by_collection["restored"], hashes_by_collection["orders"])
        assert_outputs_equal(
            "indexes",
            *(namespace.get_collection().index_information() for namespace in (TARGET_NAMESPACE, SOURCE_NAMESPACE)),
        )
        return measurement

    xfer_measurement = measure_runs(
        [XFER_EXECUTABLE, "restore", directory / "day", "--day", partition, "--to", TARGET_NAMESPACE]
    )
    baseline_command = f"{build_mongo_tool_command('mongorestore')} --gzip"
    baseline_command += f" -d bench -c restored {directory}/restored.bson.gz"
    parallel_baseline_measurement = measure_runs(f"{baseline_command} --numInsertionWorkersPerCollection 2")
    print_measurements(
        f"restore, {title}",
        xfer_measurement,
        mongorestore=measure_runs(baseline_command),
        mongorestore_with_2_workers=parallel_baseline_measurement,
    )
    drop_target()
