"""Nested settings models and run configuration of MongoExport."""

from itertools import combinations
from typing import Annotated, Any, Literal, Self

import dagster as dg
from pydantic import AfterValidator, Field, model_validator

from xfer_assets.engine.documents import are_paths_overlapping
from xfer_assets.orchestration.config import COERCE_TO_LIST, ConfigModel, MongoSourceConfig, NonEmptyStr

OutputName = Literal["ndjson", "parquet", "changes"]
OutputNames = Annotated[list[OutputName], COERCE_TO_LIST]
SchemaPins = dict[
    NonEmptyStr,
    Literal["objectid", "string", "int", "long", "double", "decimal", "bool", "date", "bytes", "json", "array"],
]


def _validate_mask_paths[M: dict[str, Any]](mask: M) -> M:
    for path in mask:
        path_segments = path.split(".")
        if not all(path_segments) or path.startswith("$") or any(map(str.isdigit, path_segments[1:])):
            raise ValueError(f"{path!r} must be a dotted path without array indexes: a mask applies to every element")
    for path, other_path in combinations(mask, 2):
        if are_paths_overlapping(path, other_path):
            raise ValueError(f"{path!r} and {other_path!r} overlap: remove one of them")
    return mask


MaskConfig = Annotated[dict[NonEmptyStr, Literal["drop", "hash"]], AfterValidator(_validate_mask_paths)]


class ExportRunConfig(dg.Config):
    allow_shrink: bool = Field(False, description="Replace a stored partition even if that drops documents.")


class ExportSourceConfig(MongoSourceConfig):
    updated_field: NonEmptyStr | None = Field(
        None, description="A date field that every update sets, used to detect modified partitions."
    )

    @model_validator(mode="after")
    def _validate_updated_field(self) -> Self:
        if self.updated_field and not self.is_date_partitioned:
            raise ValueError(
                f"`updated_field`={self.updated_field!r} requires a `date_field`: a full copy has no late data"
            )
        return self


class LateDataConfig(ConfigModel):
    lookback_days: int | None = Field(
        None, ge=1, description="The lookback window in days. By default, all exported partitions."
    )
    every_minutes: int = Field(60, ge=1, description="The interval between sensor ticks, in minutes.")
