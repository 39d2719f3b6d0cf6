"""Benchmark of MongoLoad against mongoimport with typed columns. mongorestore shows the server's maximum throughput."""

import csv
import random
import subprocess
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import orjson

from benchmarks import harness, shapes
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
from xfer_assets.codec.bson import split_documents
from xfer_assets.codec.json_encoder import encode_json_lines
from xfer_assets.demo.servers.minio import start_minio
from xfer_assets.demo.servers.mongod import start_mongod
from xfer_assets.demo.servers.process import Server, create_temporary_directory, override_environment
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.pipelines.load.state import LoadStateStore
from xfer_assets.pipelines.mongo_load.target import STATE_COLLECTION_NAME, MongoTarget
from xfer_assets.stores.mongo.connection import Namespace

TARGET_NAMESPACE = Namespace("MONGO_URI", "bench", "members")
PARTITION = DailyPartition(shapes.PARTITION_START.date())
# mongoimport has no type for an ObjectId or an array, so no column has either type.
COLUMN_TYPES = {"_id": "long", "name": "string", "mail": "string", "zip": "string", "visits": "int"}
COLUMN_TYPES |= {"balance": "double", "active": "bool", "joined": "date"}
MONGOIMPORT_TYPES = {"long": "int64()", "int": "int32()", "double": "double()", "bool": "boolean()"}
MONGOIMPORT_TYPES |= {"string": "string()", "date": "date_go(2006-01-02 15:04:05)"}

InputWriter = Callable[[Path, int], None]


def create_members_csv_writer(seed: int = 1, has_id: bool = True, quoting: int = csv.QUOTE_MINIMAL) -> InputWriter:
    def write_input(directory: Path, input_count: int) -> None:
        rng = random.Random(seed)
        words = [f"{rng.getrandbits(rng.randint(16, 36)):x}" for _ in range(20_000)]
        dates = [f"{shapes.PARTITION_START - timedelta(day_offset):%Y-%m-%d}" for day_offset in range(3650)]
        times_of_day = [f"{second // 3600:02}:{second // 60 % 60:02}:{second % 60:02}" for second in range(86_400)]
        with (directory / "rows.csv").open("w", newline="") as file:
            writer = csv.writer(file, lineterminator="\n", quoting=quoting)
            for row_index in range(input_count):
                random_bits = rng.getrandbits(96)
                first_name, last_name = words[random_bits % 19_997], words[(random_bits >> 20) % 19_993]
                row = [row_index, f"{first_name} {last_name}", f"{first_name}.{row_index}@example.com"]
                row += [f"{random_bits % 99_991:05}", random_bits % 997, random_bits % 9_999_991 / 100]
                row += ["true" if random_bits & 1 else "false"]
                row += [f"{dates[(random_bits >> 40) % 3650]} {times_of_day[(random_bits >> 60) % 86_400]}"]
                writer.writerow(row if has_id else row[1:])

    return write_input


def create_ndjson_writer(build_document: Callable[[], Any]) -> InputWriter:
    def write_input(directory: Path, input_count: int) -> None:
        with (directory / "rows.json").open("wb") as file:
            for batch in shapes.generate_batches(build_document, input_count):
                file.write(encode_json_lines(batch.data, "relaxed")[0])

    return write_input


def write_json_array(directory: Path, input_count: int) -> None:
    with (directory / "rows.json").open("wb") as file:
        for batch_index, batch in enumerate(shapes.generate_batches(shapes.build_nested_document, input_count)):
            lines = encode_json_lines(batch.data, "relaxed")[0].rstrip().replace(b"\n", b",\n")
            file.write((b"," if batch_index else b"[") + lines)
        file.write(b"]")


def write_wide_csv(directory: Path, input_count: int) -> None:
    with (directory / "rows.csv").open("w") as file:
        for row_index in range(input_count):
            file.write(",".join(map(str, range(row_index, row_index + 2000))) + "\n")


def write_small_files(directory: Path, file_count: int) -> None:
    for file_index in range(file_count):
        lines = (orjson.dumps({"_id": file_index * 10 + index, "n": index}) + b"\n" for index in range(10))
        (directory / f"rows{file_index:06}.json").write_bytes(b"".join(lines))


@dataclass
class LoadCase:
    write_input: InputWriter
    default_count: int
    column_types: dict[str, str] = field(default_factory=dict)
    write_mode: str = "insert"
    write_previous_input: InputWriter | None = None  # loaded into the collection before the measured run
    mongoimport_options: str = ""


COLUMN_TYPES_WITHOUT_ID = {
    column_name: column_type for column_name, column_type in COLUMN_TYPES.items() if column_name != "_id"
}
WIDE_COLUMN_TYPES = dict.fromkeys(["_id", *(f"f{index}" for index in range(1999))], "int")
CASES = {
    "csv, insert": LoadCase(create_members_csv_writer(), 1_000_000, COLUMN_TYPES),
    "csv, replace, new collection": LoadCase(create_members_csv_writer(), 1_000_000, COLUMN_TYPES, "replace"),
    "csv, replace, over equal rows": LoadCase(
        create_members_csv_writer(), 1_000_000, COLUMN_TYPES, "replace", create_members_csv_writer()
    ),
    "csv, replace, over changed rows": LoadCase(
        create_members_csv_writer(), 1_000_000, COLUMN_TYPES, "replace", create_members_csv_writer(2)
    ),
    "ndjson, nested": LoadCase(create_ndjson_writer(shapes.build_nested_document), 1_000_000),
    "edge case: no _id": LoadCase(create_members_csv_writer(has_id=False), 1_000_000, COLUMN_TYPES_WITHOUT_ID),
    "edge case: all quoted": LoadCase(create_members_csv_writer(quoting=csv.QUOTE_ALL), 1_000_000, COLUMN_TYPES),
    "edge case: 2,000 columns": LoadCase(write_wide_csv, 10_000, WIDE_COLUMN_TYPES),
    "edge case: one JSON array": LoadCase(write_json_array, 300_000, mongoimport_options="--jsonArray"),
    "edge case: 15 MB documents": LoadCase(create_ndjson_writer(shapes.build_large_document), 20),
    "edge case: 10,000 tiny files": LoadCase(write_small_files, 10_000),
}
RATE_LIMITS = {"records_per_second": 20_000, "megabytes_per_second": 3}


def main(options: BenchmarkOptions) -> None:
    with start_mongod("--oplogSize", "200") as mongo_server, override_environment(mongo_server):
        for case_name, case in CASES.items():
            if options.is_case_selected(case_name):
                with create_temporary_directory("bench") as directory:
                    _compare_with_baseline(case_name, case, directory, options, mongo_server)
        if options.is_case_selected(case_name := "edge case: 10,000 tiny objects in S3"):
            with (
                start_minio() as s3_server,
                override_environment(s3_server),
                create_temporary_directory("bench") as directory,
            ):
                _benchmark_s3_load(case_name, directory, options, mongo_server, s3_server)
        for setting_name, rate_limit in RATE_LIMITS.items():
            if options.is_case_selected(f"throttle, {setting_name}"):
                with create_temporary_directory("bench") as directory:
                    _benchmark_rate_limit(setting_name, rate_limit, directory, options.scale_count(200_000))


def _build_xfer_command(case: LoadCase, directory: Path, path_prefix: str = "", **settings: Any) -> list[object]:
    pipeline_file = write_pipeline_file(
        directory,
        "MongoLoad",
        name="members",
        source={"path": path_prefix + "{day}/rows*", "header": False},
        columns=[{"name": column_name, "type": column_type} for column_name, column_type in case.column_types.items()],
        destination={"database": TARGET_NAMESPACE.database, "collection": TARGET_NAMESPACE.collection},
        write_mode=case.write_mode,
        **settings,
    )
    return [XFER_EXECUTABLE, "run", pipeline_file, "--day", PARTITION]


def _build_target_command(tool_name: str) -> str:
    return f"{harness.build_mongo_tool_command(tool_name)} -d bench -c members"


def _clear_target() -> None:
    TARGET_NAMESPACE.get_collection().drop()
    TARGET_NAMESPACE.db.drop_collection(STATE_COLLECTION_NAME)
    TARGET_NAMESPACE.db.client.admin.command("fsync")  # prevents a checkpoint during the measurement


def _compare_with_baseline(
    case_name: str, case: LoadCase, directory: Path, options: BenchmarkOptions, mongo_server: Server
) -> None:
    input_count = options.scale_count(case.default_count)
    input_directory, dump_path = directory / PARTITION.key, directory / "dump.bson"
    restore_command = f"{_build_target_command('mongorestore')} --numInsertionWorkersPerCollection 2 {dump_path}"
    dump_command = f"{_build_target_command('mongodump')} -o - > {dump_path}"
    import_command = f"find {input_directory} -type f | xargs cat | "
    import_command += f"{_build_target_command('mongoimport')} -j 2 {case.mongoimport_options}"
    if case.column_types:
        typed_fields = ",".join(
            f"{column_name}.{MONGOIMPORT_TYPES[column_type]}" for column_name, column_type in case.column_types.items()
        )
        import_command += f" --type csv --columnsHaveTypes -f '{typed_fields}'"
    if case.write_mode == "replace":
        import_command += " --mode upsert"
    input_directory.mkdir()
    if case.write_previous_input:
        case.write_previous_input(input_directory, input_count)
        _clear_target()
        run_setup_command(_build_xfer_command(case, directory))
        subprocess.run(dump_command, shell=True, check=True)
    case.write_input(input_directory, input_count)

    def reset_target() -> None:
        _clear_target()
        if case.write_previous_input:
            subprocess.run(restore_command, shell=True, check=True)
            TARGET_NAMESPACE.db.client.admin.command("fsync")

    def measure_runs(command: list[object] | str) -> Measurement:
        return measure_command(command, repeat_count=options.repeat_count, setup=reset_target, servers=[mongo_server])

    xfer_measurement, xfer_digest = measure_runs(_build_xfer_command(case, directory)), _compute_digest(case)
    baseline_measurements = {"mongoimport": measure_runs(import_command)}
    assert_outputs_equal("documents", xfer_digest, _compute_digest(case))
    if not case.write_previous_input:
        subprocess.run(dump_command, shell=True, check=True)
        baseline_measurements["mongorestore"] = measure_runs(restore_command)
    print_measurements(f"load, {case_name}, {input_count:,}", xfer_measurement, **baseline_measurements)


def _benchmark_s3_load(
    case_name: str, directory: Path, options: BenchmarkOptions, mongo_server: Server, s3_server: Server
) -> None:
    case, rclone_path = LoadCase(write_small_files, 10_000), harness.configure_rclone(s3_server)
    case.write_input(directory, input_count := options.scale_count(case.default_count))
    copy_command = f"{rclone_path} -q copy --transfers 16"
    run_setup_command(f"{copy_command} {directory} :s3:lake/{PARTITION}")
    measure_runs = partial(
        measure_command, repeat_count=options.repeat_count, setup=_clear_target, servers=[mongo_server, s3_server]
    )
    xfer_measurement = measure_runs(_build_xfer_command(case, directory, "s3://lake/"))
    xfer_digest = _compute_digest(case)
    download_command = f"cd $(mktemp -d -p {directory}); {copy_command} :s3:lake/{PARTITION} ."
    baseline_measurement = measure_runs(
        f"{download_command}; find . -type f | xargs cat | {_build_target_command('mongoimport')} -j 2"
    )
    assert_outputs_equal("documents", xfer_digest, _compute_digest(case))
    print_measurements(
        f"load, {case_name}, {input_count:,}", xfer_measurement, rclone_and_mongoimport=baseline_measurement
    )


def _compute_digest(case: LoadCase) -> tuple[int, int]:
    """Return the count and hash sum of the target's raw BSON documents, excluding a generated `_id`."""
    row_count = hash_sum = 0
    projection = {"_id": 0} if case.column_types and "_id" not in case.column_types else None
    for raw_batch in TARGET_NAMESPACE.get_collection().find_raw_batches({}, projection):
        rows = split_documents(raw_batch)
        row_count, hash_sum = row_count + len(rows), hash_sum + sum(map(hash, rows))
    return row_count, hash_sum


def _benchmark_rate_limit(setting_name: str, rate_limit: float, directory: Path, input_count: int) -> None:
    """Compare `rate_limit` with the throughput in the partition's `WriteResult`, which includes conversion time."""
    case = CASES["csv, insert"]
    (directory / PARTITION.key).mkdir()
    case.write_input(directory / PARTITION.key, input_count)
    _clear_target()
    measurement = measure_command(_build_xfer_command(case, directory, speed={"workers": 2, setting_name: rate_limit}))
    write_result = LoadStateStore(MongoTarget((), TARGET_NAMESPACE).create_state_backend(), "members").get_write_result(
        PARTITION
    )
    loaded_rows_or_megabytes = (
        write_result.row_count if setting_name == "records_per_second" else write_result.size_bytes / 1e6
    )
    print_measurements(f"load, throttle, {setting_name}: {rate_limit:,}, {input_count:,} rows", measurement)
    throughput = loaded_rows_or_megabytes / write_result.duration_seconds
    print(f"  {throughput:,.2f} per second, {throughput / rate_limit:.0%} of the limit")
