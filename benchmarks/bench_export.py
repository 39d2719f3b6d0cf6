"""Benchmark of exporting a MongoDB partition to uncompressed NDJSON in S3, against mongoexport and rclone."""

import json
import subprocess
from collections.abc import Iterable
from datetime import timedelta
from functools import partial
from pathlib import Path

import orjson

from benchmarks import harness, shapes
from benchmarks.harness import (
    XFER_EXECUTABLE,
    BenchmarkOptions,
    assert_outputs_equal,
    build_mongo_tool_command,
    measure_command,
    print_measurements,
    start_mongo_and_s3,
    write_pipeline_file,
)
from benchmarks.orders import SOURCE_NAMESPACE, SOURCE_SETTINGS
from xfer_assets.demo.servers.process import Server, create_temporary_directory

CASES = {
    "flat": (shapes.build_flat_document, 600_000),
    "nested": (shapes.build_nested_document, 600_000),
    "text": (shapes.build_text_document, 600_000),
    "edge case: 15 MB documents": (shapes.build_large_document, 20),
    "edge case: 2,000 fields": (shapes.build_wide_document, 8000),
    "edge case: all dates": (shapes.build_date_document, 200_000),
    "edge case: deep arrays": (shapes.build_deep_array_document, 100_000),
}


def main(options: BenchmarkOptions) -> None:
    # A small oplog prevents the server from storing a second copy of the input.
    with start_mongo_and_s3("--oplogSize", "200") as servers:
        for case_name, (build_document, default_count) in CASES.items():
            if options.is_case_selected(case_name):
                document_count = options.scale_count(default_count)
                shapes.seed_collection(SOURCE_NAMESPACE, build_document, document_count)
                with create_temporary_directory("bench") as directory:
                    _compare_with_baseline(
                        f"export, {case_name}, {document_count:,} documents", directory, options, servers
                    )
        if options.is_case_selected("rerun"):
            _compare_rerun_with_first_export(options, servers)


def _compare_rerun_with_first_export(options: BenchmarkOptions, servers: list[Server]) -> None:
    build_document, default_count = CASES["flat"]
    document_count, rclone_path = options.scale_count(default_count), harness.configure_rclone(servers[1])
    shapes.seed_collection(SOURCE_NAMESPACE, build_document, document_count)
    measure_runs = partial(measure_command, repeat_count=options.repeat_count, servers=servers)
    with create_temporary_directory("bench") as directory:
        command = [
            XFER_EXECUTABLE,
            "run",
            _write_export_pipeline_file(directory),
            "--day",
            shapes.PARTITION_START.date(),
        ]
        first_export_measurement = measure_runs(
            command, setup=lambda: subprocess.run([rclone_path, "-q", "delete", ":s3:lake"])
        )
        unchanged_rerun_measurement = measure_runs(command)
        # Uniformly distributed deletions are the worst case: every stored block is read twice.
        SOURCE_NAMESPACE.get_collection().delete_many({"$sampleRate": 0.1})
        retaining_rerun_measurement = measure_runs(command)
    print_measurements(
        f"first export and reruns, {document_count:,} documents",
        first_export_measurement,
        rerun=unchanged_rerun_measurement,
        rerun_retaining_a_tenth=retaining_rerun_measurement,
    )


def _write_export_pipeline_file(directory: Path) -> Path:
    return write_pipeline_file(
        directory,
        "MongoExport",
        name="orders",
        source=SOURCE_SETTINGS,
        destination="s3://lake/bench",
        compression="none",
    )


def _compare_with_baseline(title: str, directory: Path, options: BenchmarkOptions, servers: list[Server]) -> None:
    rclone_path = harness.configure_rclone(servers[1])
    pipeline_file = _write_export_pipeline_file(directory)

    def build_mongoexport_command(file_name: str) -> str:
        start_time, end_time = shapes.PARTITION_START, shapes.PARTITION_START + timedelta(days=1)
        query = {"created_at": {"$gte": {"$date": start_time.isoformat()}, "$lt": {"$date": end_time.isoformat()}}}
        return (
            f"{build_mongo_tool_command('mongoexport')} -d bench -c orders "
            f"-q '{json.dumps(query)}' -o {directory}/baseline/{file_name}"
        )

    def delete_outputs() -> None:
        subprocess.run(f"rm -rf {directory}/baseline; {rclone_path} -q delete :s3:lake; sync", shell=True)

    def measure_runs(command: list[object] | str):
        return measure_command(command, repeat_count=options.repeat_count, setup=delete_outputs, servers=servers)

    upload_command = f"{rclone_path} -q copy {directory}/baseline :s3:lake/baseline"
    xfer_measurement = measure_runs([XFER_EXECUTABLE, "run", pipeline_file, "--day", shapes.PARTITION_START.date()])
    verify_measurement = measure_command([XFER_EXECUTABLE, "verify", "s3://lake/bench/orders"], servers=servers)
    ndjson_path = ":s3:lake/bench/orders/ndjson/dt=2024-03-01/orders.ndjson"
    with subprocess.Popen([rclone_path, "-q", "cat", ndjson_path], stdout=subprocess.PIPE) as rclone_process:
        xfer_digest = _compute_digest(rclone_process.stdout)
    raw_path = ":s3:lake/bench/orders/raw/dt=2024-03-01/orders.bson.gz"
    verify_baseline_measurement = measure_command(
        f"{rclone_path} -q cat {raw_path} | tee >(openssl sha256 >&2) | gzip -t & "
        f"{rclone_path} -q cat {ndjson_path} | tee >(openssl sha256 >&2) | wc -l; wait $!",
        servers=servers,
    )
    baseline_measurement = measure_runs(f"{build_mongoexport_command('all')}; {upload_command}")
    with (directory / "baseline/all").open("rb") as lines:
        assert_outputs_equal("documents", xfer_digest, _compute_digest(lines))
    delete_outputs()
    print_measurements(title, xfer_measurement, mongoexport_and_rclone=baseline_measurement)
    print_measurements("  verify, both assets", verify_measurement, rclone_sha256_and_gzip=verify_baseline_measurement)


def _compute_digest(lines: Iterable[bytes]) -> tuple[int, int]:
    """Return the count and hash sum of `lines`, independent of line order and number formatting."""
    document_count = hash_sum = 0
    for line in lines:
        document_count, hash_sum = document_count + 1, hash_sum + hash(orjson.dumps(orjson.loads(line)))
    return document_count, hash_sum
