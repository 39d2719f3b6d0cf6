"""Configuration models shared by all load pipelines."""

import codecs
from abc import abstractmethod
from datetime import date
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

import dagster as dg
from pydantic import BeforeValidator, Discriminator, Field, Tag, field_validator, model_validator

from xfer_assets.codec.schema import Column
from xfer_assets.engine.date_template import has_date_placeholder
from xfer_assets.orchestration.config import COERCE_TO_LIST, ConfigModel, MongoSourceConfig, NonEmptyStr, StrList
from xfer_assets.orchestration.pipeline import Pipeline
from xfer_assets.stores.objects.patterns import validate_date_placeholder

if TYPE_CHECKING:
    from xfer_assets.pipelines.load.source import RecordSource


def _normalize_type_name(type_name: Any) -> Any:
    return type_name.lower().replace("boolean", "bool") if isinstance(type_name, str) else type_name


_ScalarType = Literal["objectid", "string", "int", "long", "double", "decimal", "bool", "date", "bytes"]
_NORMALIZE_TYPE_NAME = BeforeValidator(_normalize_type_name, json_schema_input_type=str)
ItemType = Annotated[_ScalarType, _NORMALIZE_TYPE_NAME]
ColumnType = Annotated[Literal[_ScalarType, "json", "array"], _NORMALIZE_TYPE_NAME]


class ColumnConfig(ConfigModel):
    name: NonEmptyStr = Field(description="The field to write. Dotted identifiers nest, and tags[0] is an array item.")
    type: ColumnType = Field("string", description="The type to convert the value to.")
    format: StrList = Field(
        [],
        description="For dates: a Java pattern, epoch_seconds or epoch_millis, or a list of "
        "those to try in order. By default ISO 8601.",
    )
    splitter: NonEmptyStr | None = Field(None, description="The literal text between an array's items.")
    item_type: ItemType | None = Field(None, description="The type of an array's items; by default string.")
    field: NonEmptyStr | None = Field(
        None, description="The header name or dotted source field to read. By default, `name`."
    )
    index: int | None = Field(None, ge=0, description="The zero-based index of the source field to read.")
    value: str | None = Field(None, description="A constant value, in which {day} is the partition date.")

    @field_validator("value", mode="before", json_schema_input_type=str | float | bool | None)
    @classmethod
    def _stringify_value(cls, constant: Any) -> Any:
        if isinstance(constant, bool):
            return str(constant).lower()
        return str(constant) if isinstance(constant, int | float | date) else constant

    @model_validator(mode="after")
    def _validate_type_options(self) -> Self:
        if sum(option is not None for option in (self.field, self.index, self.value)) > 1:
            raise ValueError(f"The column {self.name!r} must set only one of `field`, `index` and `value`")
        if self.format and "date" not in (self.type, self.item_type):
            raise ValueError(f"`format` requires `type: date`, but the column {self.name!r} has the type {self.type}")
        if (self.splitter or self.item_type) and self.type != "array":
            raise ValueError(
                "`splitter` and `item_type` require `type: array`, "
                f"but the column {self.name!r} has the type {self.type}"
            )
        return self

    def to_column(self) -> Column:
        return Column(**self.model_dump(exclude={"format"}), formats=tuple(self.format))


class ErrorLimitConfig(ConfigModel):
    records: int | None = Field(None, ge=0, description="The maximum number of rejected rows.")
    fraction: float | None = Field(
        None, ge=0, le=1, description="The maximum fraction of rejected rows, from 0 to 1; 1 is no limit."
    )

    @model_validator(mode="after")
    def _validate_limit_present(self) -> Self:
        if self.records is None and self.fraction is None:
            raise ValueError("Set `records` or `fraction`")
        return self


class SourceConfig(ConfigModel):
    """Base class of source types. Add each subclass to `LoadSourceConfig`."""

    @property
    @abstractmethod
    def is_date_partitioned(self) -> bool:
        """Whether the source rows depend on the partition date."""

    @abstractmethod
    def create_record_source(self, pipeline: Pipeline) -> RecordSource:
        """Return the record source. Import lazily, and perform no I/O before `create_read_plan`."""


class FileSourceConfig(SourceConfig):
    path: StrList = Field(
        min_length=1,
        description="A file, a directory or a pattern with *, ? and **; or a list of those. "
        "{day} is 2026-12-01, and {day:%Y%m%d} is 20261201.",
    )
    recursive: bool = Field(
        False, description="Whether a directory includes its subdirectories, * matches /, and no name is skipped."
    )
    format: Literal["csv", "postgres_text", "ndjson", "json", "rejects"] | None = Field(
        None, description="By default, detected from each file's name and first character. Parquet is always detected."
    )
    records_path: NonEmptyStr | None = Field(
        None,
        description="For JSON: the dotted path of the array of records in the top-level object. "
        "A single dot loads that object as one record.",
    )
    delimiter: str | None = Field(
        None, description="One character. By default a comma, semicolon, tab or pipe is detected."
    )
    quote: str | None = Field('"', description="The quote character; null if there is none.")
    trim_whitespace: bool = Field(False, description="Whether to remove spaces and tabs around fields, outside quotes.")
    header: bool | Literal["skip"] = Field(
        True,
        description="true: columns match the header by name. false: there is none, and they "
        "match by position. skip: there is one, but they match by position.",
    )
    skip_lines: int = Field(0, ge=0, description="The number of lines to skip at the start of each file.")
    encoding: NonEmptyStr = Field("utf-8", description="A Python codec name: cp1252, gbk, utf-16.")
    decimal_separator: Literal[".", ","] | None = Field(
        None, description="By default a point, or a comma if a file's numbers are unambiguous."
    )
    null_marker: Annotated[list[str], COERCE_TO_LIST] | None = Field(
        None, description="The field value that represents null, such as \\N, or a list of those."
    )

    @field_validator("delimiter", "quote")
    @classmethod
    def _validate_single_character(cls, character: str | None) -> str | None:
        character = "\t" if character in ("\\t", "tab") else character
        if character is not None and (len(character) != 1 or character in "\r\n"):
            raise ValueError(f"Expected one character other than a line break, got {character!r}")
        return character

    @field_validator("encoding")
    @classmethod
    def _validate_encoding(cls, encoding: str) -> str:
        try:
            "a".encode(encoding)
        except LookupError:
            raise ValueError(f"Unknown `encoding` {encoding!r}: use one such as utf-8, cp1252, gbk or utf-16") from None
        return codecs.lookup(encoding).name

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        for path in self.path:
            validate_date_placeholder(path)
        if len(set(map(has_date_placeholder, self.path))) > 1:
            raise ValueError(f"Either all entries of `path` or none must contain {{day}}, got {self.path!r:.200}")
        if self.trim_whitespace and not self.delimiter:
            raise ValueError("`trim_whitespace` requires `delimiter`")
        if self.delimiter and self.delimiter == self.quote:
            raise ValueError(f"`delimiter` and `quote` must differ, but both are {self.quote!r}")
        return self

    @property
    def is_date_partitioned(self) -> bool:
        return has_date_placeholder(self.path)

    def create_record_source(self, pipeline: Pipeline) -> RecordSource:
        from xfer_assets.formats.delimited import Dialect
        from xfer_assets.pipelines.load.file_source import FileRecordSource

        dialect = Dialect(self.delimiter, self.quote, self.header)
        if self.format == "postgres_text":
            dialect = Dialect(self.delimiter or "\t", None, self.header, has_backslash_escapes=True)
        patterns = [pipeline.resolve_location(path) for path in self.path]
        return FileRecordSource(
            patterns,
            self.format,
            dialect,
            self.encoding,
            self.skip_lines,
            self.records_path,
            self.recursive,
            self.trim_whitespace,
        )


class CollectionSourceConfig(MongoSourceConfig, SourceConfig):
    fields: list[NonEmptyStr] = Field(
        [], description="Dotted fields that pair with `columns` by position, instead of by name."
    )

    def create_record_source(self, pipeline: Pipeline) -> RecordSource:
        from xfer_assets.pipelines.load.collection_source import CollectionRecordSource

        return CollectionRecordSource(self.create_reader, tuple(self.fields), self.is_date_partitioned)


class RandomFieldConfig(ConfigModel):
    type: Literal["string", "long", "double", "bool", "date", "bytes"] = Field(
        description="The type of the generated values."
    )
    low: int = Field(description="The minimum number, length or epoch millisecond; or the weight of false.")
    high: int = Field(description="The maximum number, length or epoch millisecond; or the weight of true.")

    @model_validator(mode="after")
    def _validate_bounds(self) -> Self:
        if self.low > self.high and self.type != "bool":
            raise ValueError(f"`low`={self.low} must not exceed `high`={self.high}")
        if self.type in ("string", "bytes") and not 0 <= self.low <= self.high <= 1 << 20:
            raise ValueError(f"`low`={self.low} and `high`={self.high} must be from 0 to 1,048,576 characters")
        return self


class GeneratedSourceConfig(SourceConfig):
    rows: int = Field(ge=1, description="The number of rows to generate, like the DataX stream reader.")
    random: list[RandomFieldConfig] = Field(
        [], description="One entry for each column that has no constant `value`, in order."
    )
    is_daily: bool = Field(False, description="Whether partitions other than today's may be loaded.")

    @property
    def is_date_partitioned(self) -> bool:
        return self.is_daily

    def create_record_source(self, pipeline: Pipeline) -> RecordSource:
        from xfer_assets.pipelines.load.generated_source import GeneratedRecordSource, RandomField

        return GeneratedRecordSource(self.rows, tuple(RandomField(**field.model_dump()) for field in self.random))


def _get_source_tag(source: Any) -> str:
    if isinstance(source, SourceConfig):
        return type(source).__name__
    setting_names = set(source) if isinstance(source, dict) else set()
    if "rows" in setting_names:
        return "GeneratedSourceConfig"
    return "CollectionSourceConfig" if setting_names & {"database", "collection"} else "FileSourceConfig"


LoadSourceConfig = Annotated[
    Annotated[FileSourceConfig, Tag("FileSourceConfig")]
    | Annotated[CollectionSourceConfig, Tag("CollectionSourceConfig")]
    | Annotated[GeneratedSourceConfig, Tag("GeneratedSourceConfig")],
    Discriminator(_get_source_tag),
]


class LoadRunConfig(dg.Config):
    force: bool = Field(
        False, description="Overwrite a newer partition, or drop the target even if the source has no rows."
    )
