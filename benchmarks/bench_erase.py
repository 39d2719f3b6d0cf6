"""Benchmark of erasing one document from each of many small partitions, against exporting them."""

from benchmarks.bench_backfill import ROWS_PER_PARTITION, seed_small_partitions
from benchmarks.harness import (
    XFER_EXECUTABLE,
    BenchmarkOptions,
    assert_outputs_equal,
    measure_command,
    print_measurements,
    run_setup_command,
    start_mongo_and_s3,
)
from benchmarks.orders import SOURCE_NAMESPACE
from xfer_assets.datasets.dataset import Dataset
from xfer_assets.demo.servers.process import create_temporary_directory
from xfer_assets.stores.objects import parse_location

ERASED_EMAIL = "erased@example.com"
MAX_TIME_RATIO = 2


def main(options: BenchmarkOptions) -> None:
    with start_mongo_and_s3() as servers, create_temporary_directory("bench") as directory:
        partitions, pipeline_file = seed_small_partitions(options, directory)
        first_order_filter = {"created_at": {"$in": [partition.start for partition in partitions]}}
        SOURCE_NAMESPACE.get_collection().update_many(first_order_filter, {"$set": {"email": ERASED_EMAIL}})
        export_command = [XFER_EXECUTABLE, "run", pipeline_file, "--from", partitions[0], "--to", partitions[-1]]
        erase_command = [XFER_EXECUTABLE, "erase", pipeline_file, "--where", f"email={ERASED_EMAIL}", "--yes"]
        export_measurement = measure_command(export_command, servers=servers)  # once, because a rerun would merge
        erase_measurements = []
        for repeat_index in range(options.repeat_count):
            if repeat_index:
                run_setup_command(export_command)
            erase_measurements.append(measure_command(erase_command, servers=servers))
        erase_measurement = sorted(erase_measurements)[len(erase_measurements) // 2]

        for asset_name in ("raw", "ndjson"):
            dataset = Dataset(parse_location(f"s3://lake/bench/orders/{asset_name}"))
            row_counts = {dataset.get_partition(partition).manifest.write_result.row_count for partition in partitions}
            assert_outputs_equal(f"rows per partition of {asset_name}", row_counts, {ROWS_PER_PARTITION - 1})
        title = f"erase: one document from each of {len(partitions)} partitions"
        print_measurements(title, erase_measurement, export=export_measurement)
        if erase_measurement.elapsed_seconds > MAX_TIME_RATIO * export_measurement.elapsed_seconds:
            raise SystemExit(
                f"The erasure took {erase_measurement.elapsed_seconds:.1f} s, which exceeds "
                f"MAX_TIME_RATIO={MAX_TIME_RATIO} times the export's {export_measurement.elapsed_seconds:.1f} s"
            )
