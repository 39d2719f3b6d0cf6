"""Shared benchmark setup: one partition of orders in MongoDB, seeded again for each document factory."""

from collections.abc import Callable
from pathlib import Path

from benchmarks import shapes
from benchmarks.harness import XFER_EXECUTABLE, BenchmarkOptions, write_pipeline_file
from xfer_assets.demo.servers.mongod import start_mongod
from xfer_assets.demo.servers.process import Server, create_temporary_directory, override_environment
from xfer_assets.engine.documents import Document
from xfer_assets.stores.mongo.connection import Namespace

SOURCE_NAMESPACE = Namespace("MONGO_URI", "bench", "orders")
SOURCE_SETTINGS = {"database": "bench", "collection": "orders", "date_field": "created_at"}


def run_cases(
    cases: dict[str, tuple[Callable[[], Document], int]],
    options: BenchmarkOptions,
    compare_with_baseline: Callable[[str, Path, BenchmarkOptions, Server], None],
) -> None:
    with start_mongod("--oplogSize", "200") as mongo_server, override_environment(mongo_server):
        for case_name, (build_document, default_count) in cases.items():
            if options.is_case_selected(case_name):
                shapes.seed_collection(
                    SOURCE_NAMESPACE, build_document, row_count := options.scale_count(default_count)
                )
                with create_temporary_directory("bench") as directory:
                    compare_with_baseline(f"{case_name}, {row_count:,} rows", directory, options, mongo_server)


def build_run_command(component_type: str, directory: Path, **settings: object) -> list[object]:
    """Write a pipeline named `day` from the orders collection to `directory`, and return the command that runs it."""
    settings |= {"name": "day", "source": SOURCE_SETTINGS, "destination": str(directory)}
    pipeline_file = write_pipeline_file(directory, component_type, **settings)
    return [XFER_EXECUTABLE, "run", pipeline_file, "--day", shapes.PARTITION_START.date()]
