"""The settings of every pipeline, and their loading from YAML."""

from collections.abc import Callable
from datetime import date
from pathlib import Path
from typing import Any, ClassVar, Self
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import dagster as dg
import yaml
from pydantic import BaseModel, Field, GetCoreSchemaHandler, PrivateAttr, ValidationError, field_validator
from pydantic_core import CoreSchema

from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.orchestration.component import (
    create_attributes_model,
    exit_on_definition_error,
    render_templates,
)
from xfer_assets.orchestration.config import ConfigModel, StrList, wrap_validation_errors
from xfer_assets.orchestration.yaml_documents import add_error_location, read_documents

_MAX_RETENTION_DAYS = 36500


class PipelineSettings(dg.Component, ConfigModel):
    example_yaml: ClassVar[str]  # the YAML attributes that scaffolding writes, after name and start_date

    name: str = Field(description="The prefix of its assets, and the name of their group.")
    start_date: date = Field(description="The first partition, as in 2026-12-01.")
    timezone: str = Field("UTC", description="The IANA time zone of the partition boundaries.")
    automate: bool = Field(True, description="Whether its schedule or sensor is enabled by default.")
    days_per_run: int | None = Field(
        31, ge=1, description="Maximum partitions per run of a UI backfill; null for no limit."
    )
    retention_days: int | None = Field(
        None,
        ge=1,
        le=_MAX_RETENTION_DAYS,
        description="Delete the partitions that are older than this many days. By default, none is deleted.",
    )
    deps: StrList = Field([], description="Keys of your own assets that its first stage depends on.")
    distributed: bool = Field(False, description="Run its steps on the project's executor, and not in one process.")

    _base_directory: Path = PrivateAttr(default_factory=Path.cwd)

    @field_validator("name")
    @classmethod
    def _validate_name(cls, name: str) -> str:
        if not (name.isascii() and name.isidentifier() and name[0] != "_"):
            raise ValueError(
                f"Expected ASCII letters, digits and underscores, starting with a letter, not {name!r:.80}"
            )
        return name

    @field_validator("start_date", mode="before")
    @classmethod
    def _parse_start_date(cls, start_date: Any) -> date:
        try:
            return date.fromisoformat(str(start_date))
        except ValueError:
            raise ValueError(
                f"Expected a date as year-month-day, such as 2026-12-01, not {str(start_date)!r:.80}"
            ) from None

    @field_validator("retention_days", mode="wrap")
    @classmethod
    def _validate_retention_days(cls, retention_days: Any, validate_value: Callable[[Any], int | None]) -> int | None:
        try:
            return validate_value(retention_days)
        except ValidationError:
            raise ValueError(
                f"Expected a number of days from 1 to {_MAX_RETENTION_DAYS}, such as 90, "
                f"or null to retain all partitions, not {retention_days!r:.80}"
            ) from None

    @field_validator("timezone")
    @classmethod
    def _validate_timezone(cls, timezone: str) -> str:
        try:
            ZoneInfo(timezone)
        except ZoneInfoNotFoundError, ValueError, OSError:
            raise ValueError(
                f"Expected an IANA time zone, such as UTC or Europe/Berlin, not {timezone!r:.80}"
            ) from None
        return timezone

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        return wrap_validation_errors(cls, handler(source))

    @classmethod
    def from_attributes(
        cls, attributes: Any, base_directory: Path, context: dg.ResolutionContext | None = None
    ) -> Self:
        """Create a pipeline from YAML `attributes`, resolving relative paths against `base_directory`."""
        rendered_attributes = render_templates(attributes, context or dg.ResolutionContext.default())
        pipeline = cls.model_validate(rendered_attributes, context={"base": base_directory})
        pipeline._base_directory = base_directory
        return pipeline

    @classmethod
    def get_model_cls(cls) -> type[BaseModel]:
        return create_attributes_model(cls)

    @classmethod
    @exit_on_definition_error()
    def load(cls, attributes: BaseModel | None, context: dg.ComponentLoadContext) -> Self:
        aliases = {field_name: field.alias for field_name, field in cls.model_fields.items() if field.alias}
        explicit_attributes = (
            {aliases.get(key, key): value for key, value in attributes if key in attributes.model_fields_set}
            if attributes
            else {}
        )
        directory = context.path if context.path.is_dir() else context.path.parent
        resolution_context = context.resolution_context
        position_tree = resolution_context.source_position_tree
        if position_tree and (yaml_path := Path(position_tree.position.filename)).is_file():
            # Dagster parses an unquoted date as a string, which matches no date in MongoDB.
            line_number = position_tree.position.start.line
            yaml_attributes = dict(read_documents(yaml_path))[line_number].get("attributes") or {}
            if yaml_attributes.keys() == explicit_attributes.keys():  # otherwise it is a parent component's document
                with add_error_location(yaml_path, line_number):
                    return cls.from_attributes(yaml_attributes, directory, resolution_context)
        return cls.from_attributes(explicit_attributes, directory, resolution_context)

    @classmethod
    def build_example_attributes(cls, name: str) -> dict[str, Any]:
        """Return example attributes with `automate` disabled, since the buckets and collections are placeholders."""
        start_date = (DailyPartition.get_today() - 7).key
        return {"name": name, "start_date": start_date, **yaml.safe_load(cls.example_yaml), "automate": False}
