"""Nested settings models of `SearchReconcile`."""

from typing import Literal

from pydantic import Field

from xfer_assets.orchestration.config import ConfigModel, EnvVarName, NonEmptyStr


class SearchConfig(ConfigModel):
    url_env: EnvVarName = Field(
        "OPENSEARCH_URL", description="The environment variable that contains the URL, with any user and password."
    )
    sigv4: Literal["es", "aoss"] | None = Field(
        None, description="Sign requests for an AWS domain (es) or for Serverless (aoss)."
    )
    ca_file: NonEmptyStr | None = Field(
        None, description="A PEM file of the certificate authorities to trust instead of the system's."
    )


class WarehouseConfig(ConfigModel):
    engine: Literal["duckdb", "postgres", "redshift"] = Field(
        "duckdb", description="The SQL engine that runs the comparison."
    )
    url_env: EnvVarName = Field(
        "WAREHOUSE_URL", description="The environment variable that contains the warehouse's postgresql:// URL."
    )
    iam_role: NonEmptyStr | None = Field(
        None, description="The IAM role with which Redshift reads S3. Defaults to the cluster's default role."
    )
    memory_megabytes: int = Field(160, ge=100, description="DuckDB spills to disk above this memory limit.")
