"""Nested settings models of `DatastoreImport`."""

from typing import Literal

import dagster as dg
from pydantic import Field

from xfer_assets.orchestration.config import ConfigModel, NonEmptyStr


class ImportRunConfig(dg.Config):
    allow_shrink: bool = Field(
        False, description="Replace a stored partition even if `kinds` has changed or entities would be lost."
    )


class IndexConfig(ConfigModel):
    keys: dict[NonEmptyStr, Literal[1, -1, "2dsphere", "hashed", "text"]] = Field(
        min_length=1, description="The fields in order, each with its direction or type."
    )
    unique: bool = Field(False, description="Whether the import fails if two entities have equal index keys.")
