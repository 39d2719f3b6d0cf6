"""Preloaded by the fork server of the runs under test: imports the modules and reduces shard sizes."""

import gc
import os
from importlib import import_module

import botocore.session
import dagster as dg

import xfer_assets
from xfer_assets.engine import pool
from xfer_assets.orchestration import instance as instance_module
from xfer_assets.pipelines.datastore_import import entities
from xfer_assets.pipelines.load import file_source
from xfer_assets.stores.mongo import reader
from xfer_assets.stores.objects import s3
from xfer_assets_tests.support.aws_models import cache_service_models
from xfer_assets_tests.support.forked_workers import fork_prestarted_workers
from xfer_assets_tests.support.instances import reuse_temporary_instances

gc.disable()
for attribute_name in xfer_assets.__all__:
    getattr(xfer_assets, attribute_name)
for module_name in (
    "duckdb",
    "numpy",
    "opensearchpy",
    "pytest",
    "tqdm",
    "xfer_assets.cli",
    "xfer_assets.cli.pipeline_files",
    "xfer_assets.datasets.changes",
    "xfer_assets.orchestration.loader",
    "xfer_assets.orchestration.backfill",
    "xfer_assets.pipelines.mongo_export.erasure.documents",
    "xfer_assets.pipelines.mongo_export.erasure.targets",
):
    import_module(module_name)

fork_prestarted_workers()
cache_service_models()
for service_name in ("s3", "sdb", "dynamodb"):
    botocore.session.Session().create_client(
        service_name, "us-east-1", aws_access_key_id="-", aws_secret_access_key="-"
    )

(instance_pool := reuse_temporary_instances(os.devnull)).__enter__()  # runs write no file through their instance
# Dagster imports its storage and its executor, and compiles its SQL statements, on the first run.
with instance_module.create_temporary_instance(None) as instance:
    run_config = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}
    dg.materialize_to_memory([dg.asset(name="first")(lambda: None)], run_config=run_config, instance=instance)

# With these sizes, a partition of a few thousand rows is sharded across the workers.
pool.MIN_POOL_BYTES = 1
reader.SHARD_BYTES = 1280 << 10
s3.MIN_PART_BYTES = 5 << 20  # the minimum of S3
entities.SPLIT_BYTES //= 32
file_source.SOURCE_BYTES_PER_SHARD = file_source.BLOCK_CHARACTERS = 32 << 10
gc.freeze()
gc.enable()
