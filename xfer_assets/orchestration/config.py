"""Configuration models shared by pipelines, and formatting of validation errors."""

import json
from collections.abc import Callable, Iterator
from datetime import date
from typing import Annotated, Any, Self, get_args

import dagster as dg
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_core import CoreSchema, ErrorDetails, core_schema

from xfer_assets.engine.date_template import has_date_placeholder
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.engine.progress import ExecutionLimits
from xfer_assets.errors import XferError, suggest_names
from xfer_assets.orchestration.yaml_documents import SettingTypeError
from xfer_assets.stores.mongo.connection import Namespace
from xfer_assets.stores.mongo.date_formats import DateFormat
from xfer_assets.stores.mongo.query import to_bson
from xfer_assets.stores.mongo.reader import CollectionReader

# Coerces a scalar to a one-element list.
COERCE_TO_LIST = BeforeValidator(
    lambda value: [value] if isinstance(value, str | int | float | date) else value,
    json_schema_input_type=str | list[str],
)
NonEmptyStr = Annotated[str, Field(min_length=1)]
StrList = Annotated[list[NonEmptyStr], COERCE_TO_LIST]

_EXPECTED_TYPE_NAMES = {"string_type": "a string", "list_type": "a list", "dict_type": "a mapping"}
_EXPECTED_TYPE_NAMES |= {"int_type": "an integer", "float_type": "a number", "bool_type": "true or false"}
_ACTUAL_TYPE_NAMES = {"str": "a string", "int": "a number", "float": "a number", "bool": "a boolean"}
_ACTUAL_TYPE_NAMES |= {"date": "a date", "datetime": "a date", "list": "a list", "dict": "a mapping"}


def _validate_env_var_name(env_name: str) -> str:
    if not env_name.isidentifier():
        raise ValueError("Expected the name of an environment variable, without $, not its value")
    return env_name


EnvVarName = Annotated[str, AfterValidator(_validate_env_var_name)]


class ConfigModel(dg.Model):
    """Base model that rejects unknown keys and hides input values, which may be secrets, in pydantic's errors."""

    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True)

    @field_validator("*", mode="before")
    @classmethod
    def _reject_boolean_for_number(cls, setting_value: Any, info: ValidationInfo) -> Any:
        """Pydantic would convert true to 1, which is a destructive `retention_days` or `max_orphan_share`."""
        annotation = cls.model_fields[str(info.field_name)].annotation
        if isinstance(setting_value, bool) and annotation in (int, float, int | None, float | None):
            raise ValueError(f"Expected a number, not the boolean {str(setting_value).lower()}")
        return setting_value


class SpeedConfig(ConfigModel):
    workers: int | None = Field(
        None, ge=1, le=256, description="Worker process count. Defaults to the available CPU count."
    )
    megabytes_per_second: float | None = Field(
        None, gt=0, description="Maximum megabytes (10^6 bytes) per second, across all workers."
    )
    records_per_second: float | None = Field(None, gt=0, description="Maximum records per second, across all workers.")

    def to_limits(self) -> ExecutionLimits:
        return ExecutionLimits(self.workers, self.megabytes_per_second, self.records_per_second)


class MongoDatabaseConfig(ConfigModel):
    database: NonEmptyStr = Field(description="The database's name.")
    uri_env: EnvVarName = Field("MONGO_URI", description="The name of the environment variable that contains the URI.")


class MongoCollectionConfig(MongoDatabaseConfig):
    collection: NonEmptyStr = Field(description="The collection's name.")

    @property
    def namespace(self) -> Namespace:
        return Namespace(self.uri_env, self.database, self.collection)


class MongoSourceConfig(MongoCollectionConfig):
    date_field: NonEmptyStr | None = Field(
        None,
        description="The date field that determines a document's partition, or _id for the ObjectId timestamp. "
        "Omit it for a full copy.",
    )
    date_format: DateFormat | None = Field(
        None, description="The representation of dates that are stored as text or numbers."
    )
    filter: dict[str, Any] = Field({}, description="A query, in YAML or Extended JSON.")
    projection: dict[str, Any] | list[str] = Field(
        {}, description="The fields to include, as a list or as a $project document."
    )
    pipeline: list[dict[str, Any]] = Field(
        [], description="Aggregation stages, applied to the partition's filtered documents."
    )

    @model_validator(mode="after")
    def _validate_read_only_pipeline(self) -> Self:
        reject_write_stages(self.pipeline)
        return self

    @model_validator(mode="after")
    def _validate_date_format(self) -> Self:
        if self.date_format and not self.date_field:
            raise ValueError(f"`date_format`={self.date_format!r} requires a `date_field`")
        if self.date_format == "iso" and any(map(str.isdigit, str(self.date_field).split(".")[1:])):
            raise ValueError(f"With `date_format: iso`, `date_field` cannot have an array index: {self.date_field!r}")
        return self

    @property
    def is_date_partitioned(self) -> bool:
        """Whether the selected documents depend on the partition. If not, the source has only its current state."""
        return self.date_field is not None or has_date_placeholder([self.filter, self.pipeline])

    @property
    def _projection_document(self) -> dict[str, Any]:
        return dict.fromkeys(self.projection, 1) if isinstance(self.projection, list) else self.projection

    def create_reader(self, partition: DailyPartition) -> CollectionReader:
        """Create a reader whose `filter` and `pipeline` have the date placeholders rendered for `partition`."""
        query_filter, stages = partition.render_template([self.filter, self.pipeline])
        query_filter, projection, stages = to_bson(
            [query_filter, self._projection_document, stages], partition.timezone
        )
        return CollectionReader(self.namespace, self.date_field, query_filter, projection, stages, self.date_format)

    def to_source_settings(self, timezone: str) -> dict[str, Any]:
        """Return the settings that determine a partition's content, as a manifest stores them."""
        settings = {
            "namespace": str(self.namespace),
            "date_field": self.date_field,
            "date_format": self.date_format,
            "filter": self.filter,
            "projection": self._projection_document,
            "pipeline": self.pipeline,
            "timezone": timezone,
        }
        return dict(to_json_value(settings))


def to_json_value(setting: Any) -> Any:
    """Return `setting` as a manifest stores it, with dates and non-finite numbers as strings."""
    return json.loads(json.dumps(setting, default=str), parse_constant=str)


def reject_write_stages(pipeline: list[dict[str, Any]]) -> None:
    if any("$out" in stage or "$merge" in stage for stage in pipeline):
        raise ValueError("`pipeline` must be read-only: remove its $out or $merge stage")


def wrap_validation_errors(model: type[BaseModel], schema: CoreSchema) -> CoreSchema:
    """Wrap `schema` so that it raises `XferError` instead of `ValidationError`.

    A model validator is insufficient: the validators of subclasses run outside it.
    """

    def validate_settings(settings: Any, handler: Callable[[Any], Any]) -> Any:
        try:
            return handler(settings)
        except ValidationError as error:
            raise format_validation_error(model, error) from None

    return core_schema.no_info_wrap_validator_function(validate_settings, schema)


def format_validation_error(model: type[BaseModel], error: ValidationError) -> XferError:
    """Return one `XferError` that lists the invalid settings of `model` in `error`."""
    details = error.errors()
    unknown_key_errors = [detail for detail in details if detail["type"] == "extra_forbidden"]
    # A misspelled key also causes a missing-key error, and an invalid union value fails every member.
    leaf_errors = [
        detail
        for detail in details
        if not any(
            _get_setting_path(other_detail).startswith(_get_setting_path(detail) + ".") for other_detail in details
        )
    ]
    messages = dict.fromkeys(_format_error_detail(model, detail) for detail in unknown_key_errors or leaf_errors)
    if not unknown_key_errors and leaf_errors[0]["type"].endswith("_type"):
        return SettingTypeError(" ".join(messages), _get_setting_path(leaf_errors[0]))
    return XferError(" ".join(messages))


def _get_setting_path(detail: ErrorDetails) -> str:
    """Return the dotted path of the setting, without the type names that pydantic adds for unions."""
    keys = [str(key) for key in detail["loc"]]
    final_keys = keys[-1:] if detail["type"] in ("extra_forbidden", "missing") else []
    path_keys = keys[: len(keys) - len(final_keys)]
    type_names = ("str", "int", "float", "bool", "date", "constrained-str")
    setting_keys = [key for key in path_keys if not (key in type_names or "[" in key or key.endswith("Config"))]
    return ".".join(setting_keys + final_keys)


def _format_error_detail(model: type[BaseModel], detail: ErrorDetails) -> str:
    setting_path = _get_setting_path(detail)
    if detail["type"] == "extra_forbidden":
        *parent_keys, key = setting_path.split(".")
        return f"Unknown setting `{setting_path}`. {suggest_names(key, _list_nested_keys(model, parent_keys))}"
    if detail["input"] is None and setting_path:
        hint = " Quote NULL and ~ to use them as text." if setting_path.rpartition(".")[2].isdigit() else ""
        return f"The setting `{setting_path}` has no value.{hint}"
    if detail["type"] == "model_type" and setting_path:
        valid_keys = ", ".join(_list_nested_keys(model, setting_path.split(".")))
        return f"`{setting_path}` must be a mapping with keys from: {valid_keys}."
    if expected_type := _EXPECTED_TYPE_NAMES.get(detail["type"]):
        actual_type = type(detail["input"]).__name__
        is_quotable = detail["type"] == "string_type" and actual_type not in ("list", "dict")
        hint = " Quote the value." if is_quotable else ""
        return (
            f"`{setting_path}` must be {expected_type}, not {_ACTUAL_TYPE_NAMES.get(actual_type, actual_type)}.{hint}"
        )
    if detail["type"] == "missing":
        return f"The setting `{setting_path}` is missing."
    message = detail["msg"].removeprefix("Value error, ").rstrip(".")
    message += "" if message.endswith("?") else "."
    return f"`{setting_path}`: {message}" if setting_path else message


def _list_nested_keys(model: type[BaseModel], parent_keys: list[str]) -> list[str]:
    models = [model]
    for parent_key in (key for key in parent_keys if not key.isdigit()):
        fields = [candidate.model_fields[parent_key] for candidate in models if parent_key in candidate.model_fields]
        models = [nested_model for field in fields for nested_model in iter_model_types(field.annotation)]
    return list(dict.fromkeys(field.alias or key for model in models for key, field in model.model_fields.items()))


def iter_model_types(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from iter_model_types(argument)
