"""MongoLoad: `files` -> `collection`."""

from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from xfer_assets.engine.documents import are_paths_overlapping
from xfer_assets.errors import XferError
from xfer_assets.orchestration.config import MongoCollectionConfig, StrList
from xfer_assets.pipelines.load.component import LoadPipeline
from xfer_assets.pipelines.load.config import CollectionSourceConfig
from xfer_assets.pipelines.mongo_load.config import RemovalConfig
from xfer_assets.pipelines.mongo_load.datax.config import JobConfig
from xfer_assets.pipelines.mongo_load.target import MongoTarget, WriteMode, build_removal_filter


class MongoLoad(JobConfig, LoadPipeline):
    """Loads files, or another collection, into a MongoDB collection, with typed columns.

    Rows are converted and counted before the collection is modified. A rerun adds no duplicates.
    """

    example_yaml = """
        source: {path: "s3://inbox/members/{day}/*.csv"}
        columns:
          - {name: _id, type: objectid}
          - {name: hobby, type: array, splitter: " "}
          - {name: joined, type: date, format: "yyyy-MM-dd HH:mm:ss"}
        destination: {database: crm, collection: members}
        write_mode: replace
        key: [_id]
    """
    stage_name = "collection"
    asset_kind = "mongodb"

    destination: MongoCollectionConfig = Field(description="The collection to load into.")
    write_mode: WriteMode = Field(
        "insert",
        description="How a row whose key already exists is handled: it is rejected (insert), "
        "replaces the stored document, or is merged into it.",
    )
    key: StrList = Field([], description="The fields that identify a document. By default, _id.")
    before: Literal["drop"] | RemovalConfig | None = Field(
        None, description="The action to run once before a partition is written: drop, or {remove: a filter}."
    )

    @field_validator("before", mode="before")
    @classmethod
    def _validate_before_action(cls, before: Any) -> Any:
        if not (before in (None, "drop") or isinstance(before, dict | RemovalConfig)):
            raise ValueError(f"`before` must be drop or {{remove: a filter}}, got {before!r:.50}")
        return before

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        target, column_names = self.create_target(), [column.name for column in self.columns]
        for field_name in (*column_names, *target.key_fields):
            if any(part.startswith("$") for part in field_name.split(".")):
                raise ValueError(f"MongoDB would interpret the field {field_name!r} as an operator")
        for field_name in target.key_fields if column_names else ():
            if not any(are_paths_overlapping(column_name, field_name) for column_name in column_names):
                raise ValueError(f"The key {field_name!r} is not among the `columns`: set `key` to column names")
        if len(set(target.key_fields)) < len(target.key_fields):
            raise ValueError(f"`key`={self.key} contains a duplicate field")
        is_same_collection = isinstance(self.source, CollectionSourceConfig) and (
            self.source.namespace == target.namespace
        )
        if is_same_collection and self.before:
            raise ValueError(f"`before` would delete from the source {target}: set `destination` to another collection")
        try:
            build_removal_filter(target.removal_template, self.first_partition)
        except XferError as error:
            raise ValueError(f"`before.remove`: {error}") from None
        return self

    def create_target(self) -> MongoTarget:
        return MongoTarget(
            key_fields=tuple(self.key) or (() if self.write_mode == "insert" else ("_id",)),
            namespace=self.destination.namespace,
            write_mode=self.write_mode,
            field_names=tuple(column.name for column in self.columns),
            should_drop=self.before == "drop",
            removal_template=self.before.remove if isinstance(self.before, RemovalConfig) else None,
        )
