"""Benchmark of exporting a MongoDB partition to Parquet in S3, `raw` included, against PyMongoArrow and dlt."""

import subprocess
import sys
from pathlib import Path

import duckdb

from benchmarks import harness, shapes
from benchmarks.harness import XFER_EXECUTABLE, BenchmarkOptions, Measurement, start_mongo_and_s3
from benchmarks.orders import SOURCE_NAMESPACE, SOURCE_SETTINGS
from xfer_assets.demo.servers.process import Server, create_temporary_directory

DOCUMENT_COUNT = 2_000_000
# Each value is (document factory, baseline name). The case "memory" has no baseline, so it can run at any scale.
CASES = {
    "flat": (shapes.build_flat_document, "pymongoarrow"),
    "nested": (shapes.build_nested_document, "pymongoarrow"),
    "text": (shapes.build_text_document, "pymongoarrow"),
    "dlt": (shapes.build_nested_document, "dlt"),
    "memory": (shapes.build_nested_document, None),
}
_BASELINE_SCRIPT = Path(__file__).with_name("parquet_baselines.py")


def main(options: BenchmarkOptions) -> None:
    with start_mongo_and_s3("--oplogSize", "200") as servers, create_temporary_directory("bench") as directory:
        # A separate environment, because PyMongoArrow requires an older pyarrow.
        python_path = directory / "venv/bin/python"
        subprocess.run(["uv", "venv", "-q", "-p", sys.executable, directory / "venv"], check=True)
        packages = ["pymongoarrow", "dlt[s3,parquet]"]
        subprocess.run(["uv", "pip", "install", "-q", "--compile-bytecode", "-p", python_path, *packages], check=True)
        for case_name in filter(options.is_case_selected, CASES):
            _run_case(case_name, directory, f"{python_path} -P {_BASELINE_SCRIPT}", options, servers)


def _run_case(
    case_name: str, directory: Path, baseline_command: str, options: BenchmarkOptions, servers: list[Server]
) -> None:
    (build_document, baseline_name), document_count = CASES[case_name], options.scale_count(DOCUMENT_COUNT)
    shapes.seed_collection(SOURCE_NAMESPACE, build_document, document_count)
    rclone_path, work_directory = harness.configure_rclone(servers[1]), directory / "work"

    def delete_outputs() -> None:
        subprocess.run(f"rm -rf {work_directory}; mkdir {work_directory}; {rclone_path} -q delete :s3:lake", shell=True)

    def measure_export(command: list[object] | str, prefix: str) -> Measurement:
        """Measure `command`, and verify the row counts of the Parquet files that it has written under `prefix`."""
        measurement = harness.measure_command(
            command, repeat_count=options.repeat_count, setup=delete_outputs, servers=servers
        )
        subprocess.run([rclone_path, "-q", "copy", f":s3:lake/{prefix}", work_directory / "output"], check=True)
        query = "SELECT count(*), count(DISTINCT _id) FROM read_parquet(?)"
        row_and_id_counts = duckdb.execute(query, [f"{work_directory}/output/**/*.parquet"]).fetchall()
        harness.assert_outputs_equal(
            f"row and id counts of {prefix}", row_and_id_counts, [(document_count, document_count)]
        )
        return measurement

    pipeline_file = harness.write_pipeline_file(
        directory,
        "MongoExport",
        name="orders",
        source=SOURCE_SETTINGS,
        destination="s3://lake/bench",
        outputs=["parquet"],
    )
    xfer_command = [XFER_EXECUTABLE, "run", pipeline_file, "--day", shapes.PARTITION_START.date()]
    xfer_measurement, baseline_measurements = measure_export(xfer_command, "bench/orders/parquet"), {}
    if baseline_name == "dlt":
        baseline_measurements["dlt"] = measure_export(f"{baseline_command} dlt {work_directory}", "dlt/bench/orders")
    for parallelism in ("off", "threads", "processes") if baseline_name == "pymongoarrow" else ():
        parquet_path = work_directory / "orders.parquet"
        command = f"{baseline_command} pymongoarrow {parallelism} {parquet_path}; "
        command += f"{rclone_path} -q copy {parquet_path} :s3:lake/baseline"
        baseline_measurements[f"pymongoarrow_{parallelism}"] = measure_export(command, "baseline")
    harness.print_measurements(
        f"parquet, {case_name}, {document_count:,} documents", xfer_measurement, **baseline_measurements
    )
