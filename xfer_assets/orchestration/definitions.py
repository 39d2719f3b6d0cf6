"""`build_definitions`: the Dagster definitions of pipelines that were created in Python."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import dagster as dg

from xfer_assets.orchestration.pipeline import Pipeline, build_definitions_with_sensor, index_pipelines_by_name
from xfer_assets.orchestration.resources import (
    MongoResource,
    OpenSearchResource,
    SmtpResource,
    WarehouseResource,
    bind_resources,
    index_resources_by_key,
)

if TYPE_CHECKING:
    from dagster_aws.s3 import S3Resource
else:
    S3Resource = dg.ConfigurableResource  # resolves the annotation without importing dagster_aws


def build_definitions(
    *pipelines: Pipeline,
    s3: S3Resource | None = None,
    mongo: MongoResource | Sequence[MongoResource] | None = None,
    smtp: SmtpResource | None = None,
    opensearch: OpenSearchResource | None = None,
    warehouse: WarehouseResource | None = None,
) -> dg.Definitions:
    """Build the definitions of `pipelines` that were created in Python, to merge with your own.

    With `s3`, their S3 locations use that dagster-aws resource's endpoint, region and credentials.
    Each other resource overrides the environment variable in its `env_name` during steps and sensor ticks.
    """
    pipelines_by_name = index_pipelines_by_name(pipelines)
    if s3:
        option_names = ["endpoint_url", "region_name", "profile_name", "verify", "use_ssl"]
        option_names += ["aws_access_key_id", "aws_secret_access_key", "aws_session_token"]
        resolved_s3 = s3.process_config_and_initialize()
        s3_options = {
            option_name: option_value
            for option_name in option_names
            if (option_value := getattr(resolved_s3, option_name)) is not None
        }
        for pipeline in pipelines:
            pipeline._store_options = {"s3": s3_options}
    resources = index_resources_by_key(mongo=mongo, smtp=smtp, opensearch=opensearch, warehouse=warehouse)
    for pipeline in pipelines:
        pipeline._resource_keys = set(resources)
    definitions = [build_definitions_with_sensor(pipeline, pipelines_by_name) for pipeline in pipelines]
    return bind_resources(dg.Definitions.merge(dg.Definitions(), *definitions), resources)
