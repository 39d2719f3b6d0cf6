"""Benchmark of reading a partition as a DataFrame, against pandas and PyMongo. Each timing covers a whole process."""

import sys
from pathlib import Path

from benchmarks import shapes
from benchmarks.harness import (
    MEASURE_ALL_INTERFACES,
    BenchmarkOptions,
    measure_command,
    print_measurements,
    run_setup_command,
)
from benchmarks.orders import SOURCE_NAMESPACE, build_run_command, run_cases
from xfer_assets.demo.servers.process import Server

CASES = {
    "flat": (shapes.build_flat_document, 300_000),
    "nested": (shapes.build_nested_document, 300_000),
    "edge case: 2,000 fields": (shapes.build_wide_document, 4000),
    "edge case: all dates": (shapes.build_date_document, 100_000),
}
# Equivalent to `load_input` without the Dagster run, whose overhead would be the same for the baseline.
_STREAM_SCRIPT_TEMPLATE = """
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.engine.progress import ExecutionLimits
from xfer_assets.engine.stream import Stream
from xfer_assets.datasets.dataset import Dataset
from xfer_assets.stores.mongo.connection import Namespace
from xfer_assets.stores.mongo.reader import CollectionReader
from xfer_assets.stores.objects import parse_location
stream = Stream([DailyPartition.from_key("2024-03-01")], lambda partition: {plan_expression})
"""
# A complete Dagster run of a user-defined downstream asset.
_ASSET_SCRIPT_TEMPLATE = """
from pathlib import Path
import dagster as dg, pandas as pd
from xfer_assets import build_definitions, load_pipelines
[export] = load_pipelines(Path("{directory}/day.yaml"))
@dg.asset(partitions_def=export.partitions, ins={{"frame": dg.AssetIn(["day", "raw"])}})
def assert_row_count(frame: pd.DataFrame) -> None:
    assert len(frame) == {row_count}
definitions = build_definitions(export)
options = dict(resources=definitions.resources, partition_key="2024-03-01", selection=[assert_row_count])
dg.materialize([*definitions.assets, assert_row_count], **options)
"""


def main(options: BenchmarkOptions) -> None:
    run_cases(CASES, options, _compare_with_baseline)


def _compare_with_baseline(title: str, directory: Path, options: BenchmarkOptions, mongo_server: Server) -> None:
    run_setup_command(build_run_command("MongoExport", directory))
    row_count = SOURCE_NAMESPACE.get_collection().count_documents({})

    def measure_runs(row_count_expression: str, plan_expression: str = ""):
        script = (
            _STREAM_SCRIPT_TEMPLATE.format(plan_expression=plan_expression) if plan_expression else "import os, pymongo"
        )
        script += f"\nimport pandas as pd\nassert {row_count_expression} == {row_count}"
        return measure_command(
            [sys.executable, "-c", script], repeat_count=options.repeat_count, servers=[mongo_server]
        )

    raw_plan_expression, ndjson_plan_expression = (
        f"Dataset(parse_location('{directory}/day/{asset_name}')).get_partition(partition).create_read_plan()"
        for asset_name in ("raw", "ndjson")
    )
    frame_length_expression = "len(stream.frame())"
    ndjson_path = directory / "day/ndjson/dt=2024-03-01/day.ndjson.gz"
    read_json_measurement = measure_runs(f"len(pd.read_json('{ndjson_path}', lines=True))")
    print_measurements(
        f"DataFrame, {title}, from raw",
        measure_runs(frame_length_expression, raw_plan_expression),
        pandas_read_json=read_json_measurement,
    )
    if MEASURE_ALL_INTERFACES.get():
        script = _ASSET_SCRIPT_TEMPLATE.format(directory=directory, row_count=row_count)
        print_measurements("  the same in a Dagster run", measure_command([sys.executable, "-c", script]))
    print_measurements(
        "  from ndjson",
        measure_runs(frame_length_expression, ndjson_plan_expression),
        pandas_read_json=read_json_measurement,
    )
    print_measurements("  from raw, in chunks", measure_runs("sum(map(len, stream.frames()))", raw_plan_expression))
    find_expression = "pymongo.MongoClient(os.environ['MONGO_URI']).bench.orders.find()"
    print_measurements(
        "  from a collection",
        measure_runs(
            frame_length_expression,
            f"CollectionReader({SOURCE_NAMESPACE!r}).create_read_plan(partition, ExecutionLimits())",
        ),
        DataFrame_of_find=measure_runs(f"len(pd.DataFrame(list({find_expression})))"),
    )
