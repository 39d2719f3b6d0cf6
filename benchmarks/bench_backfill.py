"""Benchmark of a backfill of small partitions against one partition, and of sensor ticks after the backfill."""

import time
from datetime import timedelta
from pathlib import Path

import dagster as dg

from benchmarks import shapes
from benchmarks.harness import (
    XFER_EXECUTABLE,
    BenchmarkOptions,
    assert_outputs_equal,
    measure_command,
    print_measurements,
    start_mongo_and_s3,
    write_pipeline_file,
)
from benchmarks.orders import SOURCE_NAMESPACE, SOURCE_SETTINGS
from xfer_assets import build_definitions, load_pipelines
from xfer_assets.datasets.dataset import Dataset
from xfer_assets.demo.servers.process import create_temporary_directory
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.stores.objects import parse_location

ROWS_PER_PARTITION = 200


def seed_small_partitions(options: BenchmarkOptions, directory: Path) -> tuple[list[DailyPartition], Path]:
    """Insert 300 partitions of orders, scaled by `options`. Return them and their pipeline file in `directory`."""
    last_partition = DailyPartition.get_today() - 1
    partitions = (last_partition - (options.scale_count(300) - 1)).get_range(last_partition)
    orders_collection = SOURCE_NAMESPACE.get_collection()
    orders_collection.insert_many(
        {"created_at": partition.start + timedelta(minutes=row_index), **shapes.build_flat_document()}
        for partition in partitions
        for row_index in range(ROWS_PER_PARTITION)
    )
    orders_collection.create_index("created_at")
    settings = {"source": SOURCE_SETTINGS, "destination": "s3://lake/bench", "start_date": partitions[0].key}
    return partitions, write_pipeline_file(directory, "MongoExport", name="orders", **settings)


def main(options: BenchmarkOptions) -> None:
    with start_mongo_and_s3() as servers, create_temporary_directory("bench") as directory:
        partitions, pipeline_file = seed_small_partitions(options, directory)
        orders_collection, first_partition, last_partition = (
            SOURCE_NAMESPACE.get_collection(),
            partitions[0],
            partitions[-1],
        )

        def measure_runs(*command: object):
            return measure_command(command, repeat_count=options.repeat_count, servers=servers)

        single_partition_measurement = measure_runs(XFER_EXECUTABLE, "run", pipeline_file, "--day", first_partition)
        range_arguments = ("--from", first_partition, "--to", last_partition)
        range_measurement = measure_runs(XFER_EXECUTABLE, "run", pipeline_file, *range_arguments)
        dataset = Dataset(parse_location("s3://lake/bench/orders/ndjson"))
        row_counts = {dataset.get_partition(partition).manifest.write_result.row_count for partition in partitions}
        assert_outputs_equal("rows per partition", row_counts, {ROWS_PER_PARTITION})
        print_measurements(
            f"backfill: one partition of {ROWS_PER_PARTITION} documents",
            single_partition_measurement,
            **{f"{len(partitions)} partitions": range_measurement},
        )
        print_measurements(
            "  the same range with --missing, all stored",
            measure_runs(XFER_EXECUTABLE, "run", pipeline_file, *range_arguments, "--missing"),
        )
        print_measurements("  status", measure_runs(XFER_EXECUTABLE, "status", pipeline_file))
        print_measurements("  verify", measure_runs(XFER_EXECUTABLE, "verify", "s3://lake/bench/orders"))
        print_measurements("  xfer --help", measure_runs(XFER_EXECUTABLE, "--help"))
        _measure_sensor_ticks(pipeline_file, "orders_late_data")

        for partition in partitions:
            csv_rows = "".join(f"{partition}-{row_index},{row_index}\n" for row_index in range(ROWS_PER_PARTITION))
            parse_location(f"s3://lake/inbox/{partition}.csv").write(f"_id,n\n{csv_rows}".encode())
        pipeline_file = write_pipeline_file(
            directory,
            "MongoLoad",
            name="members",
            start_date=first_partition.key,
            source={"path": "s3://lake/inbox/{day}.csv"},
            destination={"database": "bench", "collection": "members"},
        )
        single_partition_measurement = measure_runs(XFER_EXECUTABLE, "run", pipeline_file, "--day", first_partition)
        range_measurement = measure_runs(XFER_EXECUTABLE, "run", pipeline_file, *range_arguments)
        assert_outputs_equal(
            "row count", orders_collection.database.members.count_documents({}), ROWS_PER_PARTITION * len(partitions)
        )
        print_measurements(
            f"backfill: a load of one partition of {ROWS_PER_PARTITION} rows",
            single_partition_measurement,
            **{f"{len(partitions)} partitions": range_measurement},
        )
        _measure_sensor_ticks(pipeline_file, "members_new_files")


def _measure_sensor_ticks(pipeline_file: Path, sensor_name: str) -> None:
    definitions, cursor = build_definitions(*load_pipelines(pipeline_file)), None
    with dg.DagsterInstance.ephemeral() as instance:
        for tick_label in ("first", "second"):
            context = dg.build_sensor_context(instance, cursor, definitions=definitions)
            start_time = time.perf_counter()
            tick = definitions.resolve_sensor_def(sensor_name).evaluate_tick(context)
            assert_outputs_equal(f"run requests of {sensor_name}", tick.run_requests, [])
            print(f"  {sensor_name}, {tick_label} tick: {time.perf_counter() - start_time:.2f} s")
            cursor = tick.cursor
