"""SimpleDbLoad: `files` -> `domain`."""

import re
from typing import Self

from pydantic import Field, field_validator, model_validator

from xfer_assets.errors import suggest_names
from xfer_assets.formats.simpledb_items import MAX_TEXT_BYTES, ItemMapping
from xfer_assets.orchestration.config import NonEmptyStr
from xfer_assets.pipelines.load.component import LoadPipeline
from xfer_assets.pipelines.simpledb_load.target import STATE_DOMAIN, DomainTarget
from xfer_assets.stores.simpledb.domain import Domain


class SimpleDbLoad(LoadPipeline):
    """Loads files, or a MongoDB collection, into a SimpleDB domain, with typed columns.

    Numbers and dates are stored as lexicographically sortable text. Attributes are replaced, so a rerun converges.
    """

    example_yaml = """
        source: {path: "videos/{day}.txt", delimiter: " ", header: false}
        columns:
          - {name: votes, type: int}
          - {name: video_id, type: string}
          - {name: date, type: date, format: epoch_seconds}
          - {name: author, type: string}
        item_name: video_id
        domain: videos
    """
    stage_name = "domain"
    asset_kind = "aws"

    domain: NonEmptyStr = Field(description="The domain to load into. It is created if it does not exist.")
    item_name: NonEmptyStr = Field(description="The column that names each item.")

    @field_validator("domain")
    @classmethod
    def _validate_domain_name(cls, domain: str) -> str:
        if not re.fullmatch(r"[\w.-]{3,255}", domain, re.ASCII):
            raise ValueError(f"`domain`={domain!r} must have 3 to 255 letters, digits, underscores, hyphens or dots")
        if domain == STATE_DOMAIN.name:
            raise ValueError(f"`domain`={domain!r} is reserved for load state: choose another name")
        return domain

    @model_validator(mode="after")
    def _validate_item_columns(self) -> Self:
        column_types = {column.name: column.type for column in self.columns}
        if column_types and self.item_name not in column_types:
            hint = suggest_names(self.item_name, column_types)
            raise ValueError(f"`item_name`={self.item_name!r} is not among the `columns`. {hint}")
        if column_types.get(self.item_name) in ("array", "json"):
            raise ValueError(
                f"`item_name`={self.item_name!r} has the type {column_types[self.item_name]}: expected scalar values"
            )
        if len(column_types) == 1:
            raise ValueError(f"An item needs an attribute: list a column other than `item_name`={self.item_name!r}")
        for column_name in column_types:
            if len(column_name.encode()) > MAX_TEXT_BYTES:
                raise ValueError(f"The column `name`={column_name!r:.50} exceeds {MAX_TEXT_BYTES:,} bytes")
        return self

    def create_target(self) -> DomainTarget:
        item_mapping = ItemMapping(self.item_name, tuple(column.to_column() for column in self.columns))
        return DomainTarget((self.item_name,), Domain(self.domain), item_mapping)
