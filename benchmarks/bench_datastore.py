"""Benchmark of a Datastore import against a baseline script, and of the sensor over years of daily backups."""

import random
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from pathlib import Path

import dagster as dg

from benchmarks import google_decoder
from benchmarks.harness import (
    XFER_EXECUTABLE,
    BenchmarkOptions,
    assert_outputs_equal,
    measure_command,
    print_measurements,
    write_pipeline_file,
)
from benchmarks.shapes import PARTITION_START
from xfer_assets import DatastoreImport, build_definitions
from xfer_assets.demo import sample_backups
from xfer_assets.demo.sample_backups import GeoPoint, Key, encode_entity
from xfer_assets.demo.servers.minio import start_minio
from xfer_assets.demo.servers.mongod import start_mongod
from xfer_assets.demo.servers.process import Server, create_temporary_directory, override_environment
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.stores.mongo.connection import get_client
from xfer_assets.stores.objects import parse_location

_MAX_DISTINCT_ENTITIES = 20_000  # keys are unique; property values repeat after this many entities


def build_flat_properties(rng: random.Random) -> dict:
    return {
        "At": PARTITION_START + timedelta(seconds=rng.random() * 86_400),
        "Campaign": f"campaign-{rng.randrange(300)}",
        "Clicks": rng.randrange(50),
        "Converted": rng.random() < 0.1,
        "Cost": rng.random(),
        "Country": rng.choice(["DE", "JP", "BR", "US", "IN"]),
        "Device": rng.choice(["android", "ios", "desktop"]),
        "Impressions": rng.randrange(100_000),
        "Page": f"https://example.com/products/{rng.getrandbits(40):x}",
        "Revenue": rng.randrange(10_000) / 100,
        "Session": f"{rng.getrandbits(128):032x}",
        "User": rng.getrandbits(48),
    }


def build_nested_properties(rng: random.Random) -> dict:
    order_items = [{"sku": f"SKU-{rng.randrange(500)}", "count": rng.randrange(5)} for _ in range(2)]
    return {
        "Revenue": rng.random(),
        "Items": order_items,
        "Device": {"os": "ios", "screen": {"width": 1170, "height": 2532}},
        "Location": GeoPoint(rng.random(), rng.random()),
        "Customer": Key(("Customer", rng.randrange(1, 10_000))),
        "Tags": ["a", "b", "c"][: rng.randrange(4)],
    }


def build_wide_properties(rng: random.Random) -> dict:
    return {"Revenue": 1.0} | {f"field_{index}": rng.randrange(1000) for index in range(2000)}


def build_date_properties(rng: random.Random) -> dict:
    timestamps = (PARTITION_START + timedelta(seconds=rng.random() * 1e7) for _ in range(12))
    return {"Revenue": 1.0} | {f"at_{index}": timestamp for index, timestamp in enumerate(timestamps)}


def build_large_properties(rng: random.Random) -> dict:
    return {"Revenue": 1.0, "Body": rng.randbytes(450_000).hex()}


# Each value is (property factory, default entity count, shard count).
CASES = {
    "flat": (build_flat_properties, 1_000_000, 1),
    "edge case: nested": (build_nested_properties, 100_000, 8),
    "edge case: 2,000 properties": (build_wide_properties, 1500, 1),
    "edge case: all dates": (build_date_properties, 150_000, 1),
    "edge case: 900 KB entities": (build_large_properties, 300, 1),
    "edge case: 10,000 tiny files": (build_flat_properties, 100_000, 10_000),
}


def main(options: BenchmarkOptions) -> None:
    for case_name, (build_properties, default_count, shard_count) in CASES.items():
        if options.is_case_selected(case_name):
            entity_count = options.scale_count(default_count)
            with (
                start_mongod("--oplogSize", "200") as mongo_server,
                override_environment(mongo_server),
                create_temporary_directory("bench") as directory,
            ):
                write_backup(
                    directory / "backups/2024-03-01", build_properties, entity_count, min(shard_count, entity_count)
                )
                _compare_with_baseline(
                    f"datastore, {case_name}, {entity_count:,} entities", directory, options, mongo_server
                )
    if options.is_case_selected("sensor"):
        _measure_sensor_ticks(options.scale_count(5 * 365))


def write_backup(directory: Path, build_properties: Callable, entity_count: int, shard_count: int) -> None:
    rng, size_bytes = random.Random(1), 0
    encoded_properties = [
        sample_backups.encode_properties(build_properties(rng))
        for _ in range(min(entity_count // 10 + 1, _MAX_DISTINCT_ENTITIES))
    ]

    def iter_records(shard_index: int) -> Iterator[bytes]:
        nonlocal size_bytes
        for entity_index in range(
            entity_count * shard_index // shard_count, entity_count * (shard_index + 1) // shard_count
        ):
            # Datastore allocates non-sequential 16-digit ids, and exports in key order.
            key = Key(("Event", 4_503_599_627_370_496 + entity_index * 1_000_003))
            record = encode_entity(key, {}) + encoded_properties[entity_index % len(encoded_properties)]
            size_bytes += len(record)
            yield record

    file_names = [f"output-{shard_index}" for shard_index in range(shard_count)]
    metadata_path = "all_namespaces/kind_Event/all_namespaces_kind_Event.export_metadata"
    (directory / metadata_path).parent.mkdir(parents=True)
    for shard_index, file_name in enumerate(file_names):
        with (directory / metadata_path).with_name(file_name).open("wb") as file:
            file.writelines(sample_backups.iter_log_fragments(iter_records(shard_index)))
    (directory / metadata_path).write_bytes(sample_backups.encode_export_metadata(PARTITION_START, "Event", file_names))
    (directory / "a.overall_export_metadata").write_bytes(
        sample_backups.encode_overall_metadata([(metadata_path, entity_count, size_bytes)])
    )


def _compare_with_baseline(title: str, directory: Path, options: BenchmarkOptions, mongo_server: Server) -> None:
    settings = {"name": "events", "source": "backups", "destination": {"database": "bench"}}
    pipeline_file = write_pipeline_file(directory, "DatastoreImport", **settings)
    database = get_client("MONGO_URI")["bench"]

    def measure_runs(command: list, collection_name: str):
        measurement = measure_command(
            command,
            repeat_count=options.repeat_count,
            setup=lambda: database.client.drop_database(database),
            servers=[mongo_server],
        )
        group_stage = {"_id": 0, "count": {"$sum": 1}, "revenue": {"$sum": {"$toDecimal": "$Revenue"}}}
        totals = database[collection_name].aggregate([{"$group": group_stage}]).next()
        return measurement, (totals["count"], totals["revenue"].to_decimal())

    xfer_measurement, xfer_totals = measure_runs(
        [XFER_EXECUTABLE, "run", pipeline_file, "--day", PARTITION_START.date()], "events_20240301"
    )
    baseline_command = google_decoder.build_command("load", directory / "backups", "bench.baseline")
    baseline_measurement, baseline_totals = measure_runs(baseline_command, "baseline")
    assert_outputs_equal("entity count and revenue sum", xfer_totals, baseline_totals)
    print_measurements(title, xfer_measurement, baseline_script=baseline_measurement)


def _measure_sensor_ticks(partition_count: int) -> None:
    """Measure each tick over a backlog of `partition_count` backups, up to the first tick that requests no run."""
    with start_minio() as s3_server, override_environment(s3_server), dg.DagsterInstance.ephemeral() as instance:
        first_partition = DailyPartition.get_today() - partition_count
        files = sample_backups.build_managed_export(
            {"Event": [encode_entity(Key(("Event", 1)), {})]}, PARTITION_START, shard_count=1
        )
        for partition in first_partition.get_range(first_partition + (partition_count - 1)):
            sample_backups.write_files(parse_location(f"s3://lake/backups/{partition}"), files)
        settings = {"source": "s3://lake/backups", "destination": {"database": "bench"}}
        definitions = build_definitions(DatastoreImport(name="events", start_date=first_partition.date, **settings))
        print(f"datastore, sensor, {partition_count:,} daily backups in S3")
        cursor, run_count = None, None
        while run_count != 0:
            context = dg.build_sensor_context(instance, cursor, definitions=definitions)
            start_time = time.perf_counter()
            tick = definitions.resolve_sensor_def("events_backups").evaluate_tick(context)
            cursor, run_count = tick.cursor, len(tick.run_requests)
            elapsed_seconds = time.perf_counter() - start_time
            print(f"  tick with {run_count:>5,} runs{elapsed_seconds:16.2f} s  cursor {len(cursor):,} bytes")
