"""Benchmark of a database export of many small collections against one collection."""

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
from xfer_assets.datasets.dataset import Dataset
from xfer_assets.demo.servers.process import create_temporary_directory
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.stores.mongo.connection import get_client
from xfer_assets.stores.objects import parse_location

ROWS_PER_COLLECTION = 200


def main(options: BenchmarkOptions) -> None:
    with start_mongo_and_s3() as servers, create_temporary_directory("bench") as directory:
        measurements = {}
        for collection_count in (1, options.scale_count(50)):
            database_name, collection_names = (
                f"bench_{collection_count}",
                [f"c{index}" for index in range(collection_count)],
            )
            for collection_name in collection_names:
                documents = (shapes.build_flat_document() for _ in range(ROWS_PER_COLLECTION))
                get_client("MONGO_URI")[database_name][collection_name].insert_many(documents)
            pipeline_file = write_pipeline_file(
                directory,
                "MongoDatabaseExport",
                name=database_name,
                source={"database": database_name},
                destination="s3://lake/bench",
                outputs=["parquet"],
                collections={collection_name: {} for collection_name in collection_names},
            )
            measurements[collection_count] = measure_command(
                [XFER_EXECUTABLE, "run", pipeline_file],
                repeat_count=options.repeat_count,
                servers=servers,
            )
            for collection_name in collection_names:
                dataset = Dataset(parse_location(f"s3://lake/bench/{database_name}/{collection_name}/parquet"))
                row_count = dataset.get_partition(DailyPartition.get_today()).manifest.write_result.row_count
                assert_outputs_equal(f"row count of {collection_name}", row_count, ROWS_PER_COLLECTION)
        print_measurements(
            f"database: one collection of {ROWS_PER_COLLECTION} documents",
            measurements[1],
            **{f"{collection_count} collections": measurements[collection_count]},
        )
