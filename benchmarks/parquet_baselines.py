"""Baseline Parquet exports. The virtual environment must contain PyMongoArrow and dlt.

Usage: python parquet_baselines.py (pymongoarrow PARALLELISM FILE | dlt DIRECTORY)
"""

import os
import sys
from datetime import UTC, datetime

import pymongo
from bson import ObjectId
from bson.codec_options import CodecOptions, TypeDecoder, TypeRegistry

QUERY = {"created_at": {"$gte": datetime(2024, 3, 1, tzinfo=UTC), "$lt": datetime(2024, 3, 2, tzinfo=UTC)}}


class ObjectIdDecoder(TypeDecoder):
    bson_type = ObjectId

    def transform_bson(self, value: ObjectId) -> str:
        return str(value)


def export_with_pymongoarrow(collection: pymongo.collection.Collection, parallelism: str, output_path: str) -> None:
    import pyarrow.parquet as pq
    from pymongoarrow.api import find_arrow_all

    pq.write_table(find_arrow_all(collection, QUERY, parallelism=parallelism), output_path, compression="zstd")


def export_with_dlt(collection: pymongo.collection.Collection, work_directory: str) -> None:
    os.environ |= {"RUNTIME__DLTHUB_TELEMETRY": "false", "DLT_DATA_DIR": work_directory}
    # dlt's documented tuning: file rotation, so that the normalize stage uses all cores.
    os.environ |= {"NORMALIZE__WORKERS": str(os.process_cpu_count()), "DATA_WRITER__FILE_MAX_ITEMS": "100000"}
    import dlt
    from bson import decode_all

    codec_options = CodecOptions(tz_aware=True, type_registry=TypeRegistry([ObjectIdDecoder()]))
    batches = (
        decode_all(raw_batch, codec_options) for raw_batch in collection.find_raw_batches(QUERY, batch_size=10_000)
    )
    credentials = {
        credential_name: os.environ[credential_name.upper()]
        for credential_name in ("aws_access_key_id", "aws_secret_access_key")
    } | {"endpoint_url": os.environ["AWS_ENDPOINT_URL"]}
    destination = dlt.destinations.filesystem("s3://lake/dlt", credentials=credentials)
    pipeline = dlt.pipeline("bench", pipelines_dir=work_directory, destination=destination, dataset_name="bench")
    pipeline.run(batches, table_name="orders", loader_file_format="parquet")


if __name__ == "__main__":
    export_collection = {"pymongoarrow": export_with_pymongoarrow, "dlt": export_with_dlt}[sys.argv[1]]
    export_collection(pymongo.MongoClient(os.environ["MONGO_URI"]).bench.orders, *sys.argv[2:])
