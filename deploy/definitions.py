"""Code location that runs the pipelines defined in the file $XFER_PIPELINES on Celery workers."""

import os
from pathlib import Path

import dagster as dg
from dagster_celery import celery_executor

from xfer_assets import build_definitions, load_pipelines

redis_url_source = {"env": "REDIS_URL"}
executor = celery_executor.configured({"broker": redis_url_source, "backend": redis_url_source})
pipelines = load_pipelines(Path(os.environ["XFER_PIPELINES"]))
defs = dg.Definitions.merge(build_definitions(*pipelines), dg.Definitions(executor=executor))
