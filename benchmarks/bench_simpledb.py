"""Benchmark of SimpleDbLoad on a fake server with 20 ms latency, against 40 threads of single PutAttributes calls.

The baseline takes minutes at the default size, so only the first case runs it.
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path

import boto3
from botocore.config import Config

DEFAULT_LINE_COUNT = 170_000
BASELINE_THREAD_COUNT = 40
CASES = {
    "with baseline": {},
    "without baseline": {},
    "edge case: one request in ten fails": {"throttle_probability": 0.1},
    "edge case: eight concurrent requests": {"max_concurrent_requests": 8},
    "edge case: 200 values per item": {},
}


def main(options) -> None:
    # The baseline process also executes this file, and its timing must exclude these imports.
    from benchmarks.harness import (
        XFER_EXECUTABLE,
        assert_outputs_equal,
        measure_command,
        print_measurements,
        write_pipeline_file,
    )
    from xfer_assets.demo.scenarios.videos import generate_lines
    from xfer_assets.demo.servers.process import create_temporary_directory, override_environment
    from xfer_assets.demo.servers.simpledb import configure_faults, start_simpledb
    from xfer_assets.engine.partitions import DailyPartition

    partition = DailyPartition.from_key("2024-03-01")

    def run_case(case_name, directory, server):
        has_tags_column = "values" in case_name
        line_count = options.scale_count(DEFAULT_LINE_COUNT // 50 if has_tags_column else DEFAULT_LINE_COUNT)
        tags_field = " " + ",".join(f"tag{index}" for index in range(197)) if has_tags_column else ""
        with (input_path := directory / f"{partition}.txt").open("w") as file:
            file.writelines(f"{line[:-1]}{tags_field}\n" for line in generate_lines(partition, range(line_count)))
        columns = [
            {"name": "votes", "type": "int"},
            {"name": "video_id"},
            {"name": "date", "type": "date", "format": "epoch_seconds"},
            {"name": "author"},
            *([{"name": "tags", "type": "array", "splitter": ","}] if has_tags_column else []),
        ]
        source = {"path": "{day}.txt", "delimiter": " ", "header": False}
        settings = {"source": source, "columns": columns, "item_name": "video_id", "domain": "xfer"}
        pipeline_file = write_pipeline_file(directory, "SimpleDbLoad", name="videos", **settings)

        def measure_runs(domain, command):
            def reset_domain():
                configure_faults(server)
                boto3.Session().client("sdb").delete_domain(DomainName=domain)
                configure_faults(server, latency_seconds=0.02, **CASES[case_name])

            measurement = measure_command(
                command, repeat_count=options.repeat_count, setup=reset_domain, servers=[server]
            )
            configure_faults(server)
            return measurement

        xfer_measurement = measure_runs("xfer", [XFER_EXECUTABLE, "run", pipeline_file, "--day", partition])
        baseline_measurements = {}
        item_count = boto3.Session().client("sdb").domain_metadata(DomainName="xfer")["ItemCount"]
        assert_outputs_equal("item count", item_count, line_count)
        if case_name == "with baseline":
            baseline_measurements["forty_threads_of_puts"] = measure_runs(
                "baseline", [sys.executable, __file__, input_path]
            )
            assert_outputs_equal("attribute values", _compute_digest("xfer"), _compute_digest("baseline"))
        print_measurements(f"simpledb, {case_name}, {line_count:,} lines", xfer_measurement, **baseline_measurements)

    for case_name in filter(options.is_case_selected, CASES):
        with (
            start_simpledb() as simpledb_server,
            override_environment(simpledb_server),
            create_temporary_directory("bench") as directory,
        ):
            run_case(case_name, directory, simpledb_server)


def _compute_digest(domain: str) -> int:
    paginator = boto3.Session().client("sdb").get_paginator("select")
    return sum(
        hash((item["Name"], attribute["Name"], attribute["Value"]))
        for page in paginator.paginate(SelectExpression=f"select * from {domain} limit 2500")
        for item in page["Items"]
        for attribute in item["Attributes"]
    )


def _run_baseline(input_path: Path) -> None:
    client = boto3.client("sdb", config=Config(max_pool_connections=BASELINE_THREAD_COUNT))
    client.create_domain(DomainName="baseline")

    def put_item(line: str) -> None:
        votes, item_name, epoch_seconds, author = line.split()
        date = f"{datetime.fromtimestamp(int(epoch_seconds), UTC):%Y-%m-%dT%H:%M:%S}.000Z"
        values_by_attribute = {"votes": f"{int(votes) + 10**19:020}", "date": date, "author": author}
        attributes = [
            {"Name": attribute_name, "Value": value, "Replace": True}
            for attribute_name, value in values_by_attribute.items()
        ]
        client.put_attributes(DomainName="baseline", ItemName=item_name, Attributes=attributes)

    with ThreadPoolExecutor(BASELINE_THREAD_COUNT) as executor, input_path.open() as lines:
        list(executor.map(put_item, lines))


if __name__ == "__main__":
    _run_baseline(Path(sys.argv[1]))
