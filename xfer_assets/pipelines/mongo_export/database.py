"""MongoDatabaseExport: one MongoExport per collection, with one job, schedule and sensor."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Self

import dagster as dg
from pydantic import BaseModel, Field, PrivateAttr, SkipValidation, create_model, field_validator, model_validator
from pydantic.fields import FieldInfo

from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.errors import XferError, suggest_names
from xfer_assets.orchestration.checks import AssetCheck
from xfer_assets.orchestration.config import ConfigModel, MongoDatabaseConfig, NonEmptyStr
from xfer_assets.orchestration.pipeline import CatchUpOptions, Pipeline
from xfer_assets.orchestration.reporting import raise_as_dagster_failure
from xfer_assets.pipelines.mongo_export.collection_names import (
    MEMBER_NAME_PATTERN,
    list_collection_types,
    to_member_name,
)
from xfer_assets.pipelines.mongo_export.component import MongoExport
from xfer_assets.pipelines.mongo_export.config import ExportSourceConfig
from xfer_assets.stores.mongo.connection import get_client

ALL_COLLECTIONS_LISTED_CHECK = AssetCheck(
    "all_collections_listed",
    "Every collection of the database is listed, with its settings or with null.",
    is_partitioned=False,
)
_LISTING_STAGE = "_collections"  # no member's name starts with an underscore
_MAX_REPORTED_NAME_COUNT = 50
# The collections share one connection, job, schedule and partitions definition.
_DATABASE_SETTINGS = {"database", "uri_env", "timezone", "schedule", "automate", "days_per_run", "distributed"}
_SOURCE_FIELDS = {
    field_name: field for field_name, field in ExportSourceConfig.model_fields.items() if field_name != "collection"
}
_EXPORT_FIELDS = {
    field_name: field for field_name, field in MongoExport.model_fields.items() if field_name not in ("name", "source")
}


def _derive_model(model_name: str, base_model: type[BaseModel], fields: Mapping[str, FieldInfo]) -> Any:
    """Return a subclass of `base_model` that adds the `fields` that it lacks, as optional settings.

    The added fields are not validated here: the MongoExport of each member validates them.
    """
    field_definitions: dict[str, Any] = {
        field_name: (
            Annotated[field.rebuild_annotation(), SkipValidation],
            Field(
                None if field.is_required() else field.get_default(call_default_factory=True),
                alias=field.alias,
                description=field.description,
            ),
        )
        for field_name, field in fields.items()
        if field_name not in base_model.model_fields
    }
    return create_model(model_name, __base__=base_model, __module__=__name__, **field_definitions)


def _get_explicit_settings(model: BaseModel, fields: Mapping[str, FieldInfo]) -> dict[str, Any]:
    return {
        field.alias or field_name: getattr(model, field_name)
        for field_name, field in fields.items()
        if field_name in model.model_fields_set
    }


class _NamedCollectionConfig(ConfigModel):
    name: str | None = Field(None, description="The name in asset keys and paths. By default, the collection's.")


if TYPE_CHECKING:
    DatabaseSourceConfig = MongoDatabaseConfig
    CollectionConfig = _NamedCollectionConfig
    _ExportDefaults = Pipeline
else:
    DatabaseSourceConfig = _derive_model("DatabaseSourceConfig", MongoDatabaseConfig, _SOURCE_FIELDS)
    CollectionConfig = _derive_model(
        "CollectionConfig",
        _NamedCollectionConfig,
        {
            field_name: field
            for field_name, field in (_SOURCE_FIELDS | _EXPORT_FIELDS).items()
            if field_name not in _DATABASE_SETTINGS
        },
    )
    _ExportDefaults = _derive_model("ExportDefaults", Pipeline, _EXPORT_FIELDS)


class MongoDatabaseExport(_ExportDefaults):
    """Exports the listed collections of a MongoDB database, each as a MongoExport, with one job and one schedule.

    A MongoExport setting here is the default of each collection.
    """

    example_yaml = """
        source: {database: shop}
        destination: s3://lake/exports
        collections: {orders: {date_field: created_at}, customers: {}}
    """

    has_expiring_assets = False

    source: DatabaseSourceConfig = Field(
        description="The source database, and the defaults of each collection's source."
    )
    destination: NonEmptyStr = Field(description="A local path or an s3:// URL.")
    collections: dict[NonEmptyStr, CollectionConfig | None] = Field(
        description="By collection name, the settings of MongoExport and of its `source`; null skips the collection."
    )

    _exports_by_name: dict[str, MongoExport] = PrivateAttr(default_factory=dict)

    @field_validator("collections", mode="before")
    @classmethod
    def _validate_setting_names(cls, collections: Any) -> Any:
        known_names = [field.alias or field_name for field_name, field in CollectionConfig.model_fields.items()]
        for collection, settings in collections.items() if isinstance(collections, dict) else ():
            if not isinstance(settings, dict | CollectionConfig | None):
                raise XferError(
                    f"`collections.{collection}` must be a mapping or null, got {type(settings).__name__}",
                    "Write {} to export it with the defaults, or null to skip it.",
                )
            for setting_name in settings if isinstance(settings, dict) else ():
                setting_path = f"collections.{collection}.{setting_name}"
                if setting_name in _DATABASE_SETTINGS:
                    raise XferError(
                        f"`{setting_path}` cannot differ between collections",
                        "Set it for the whole database, or define a separate MongoExport.",
                    )
                if setting_name not in known_names:
                    raise XferError(f"Unknown setting `{setting_path}`", suggest_names(str(setting_name), known_names))
        return collections

    @model_validator(mode="after")
    def _create_exports(self) -> Self:
        collections_by_name: dict[str, str] = {}
        for collection, settings in self.collections.items():
            if settings is None:
                continue
            member_name = to_member_name(collection) if settings.name is None else settings.name
            if not MEMBER_NAME_PATTERN.fullmatch(member_name):
                raise XferError(
                    f"`collections.{collection}.name` is {member_name!r}, which is not a valid directory name",
                    "Use up to 100 letters, digits and underscores, and start with a letter or a digit.",
                )
            # A file system may be case-insensitive.
            if (other_collection := collections_by_name.setdefault(member_name.lower(), collection)) != collection:
                raise XferError(
                    f"Collections {other_collection!r} and {collection!r} would share the directory {member_name!r}",
                    "Set a different `name` for one of them.",
                )
            try:
                self._exports_by_name[member_name] = self._create_export(collection, settings)
            except XferError as error:
                raise XferError(f"Collection {collection!r}: {error.message}", error.hint) from None
        if not self._exports_by_name:
            raise XferError("`collections` exports no collection", "Add an entry such as `orders: {}`; null skips it.")
        return self

    def _create_export(self, collection: str, settings: CollectionConfig) -> MongoExport:
        source = _get_explicit_settings(self.source, _SOURCE_FIELDS) | _get_explicit_settings(settings, _SOURCE_FIELDS)
        defaults, overrides = (_get_explicit_settings(model, _EXPORT_FIELDS) for model in (self, settings))
        if all(
            isinstance(explicit_settings.get("mask"), dict) and explicit_settings["mask"]
            for explicit_settings in (defaults, overrides)
        ):
            overrides["mask"] = defaults["mask"] | overrides["mask"]  # adding a field must not unmask another
        export = MongoExport.model_validate(
            defaults | overrides | {"name": self.name, "source": source | {"collection": collection}}
        )
        if export.start_date < self.start_date:
            raise XferError(
                f"`start_date` {export.start_date} is before that of the database, {self.start_date}",
                "Set the earlier date for the database.",
            )
        return export

    def get_members(self) -> list[Pipeline]:
        return [self.bind_member(export, member_name) for member_name, export in self._exports_by_name.items()]

    @property
    def has_dated_source(self) -> bool:
        """True if any collection is date-partitioned, so that the listing asset runs for the same partition."""
        return any(export.has_dated_source for export in self._exports_by_name.values())

    def validate_connection(self, keys: Sequence[dg.AssetKey]) -> None:
        if any(key.path[-1] in ("raw", _LISTING_STAGE) for key in keys):
            get_client(self.source.uri_env)

    def get_catch_up_options(self) -> CatchUpOptions | None:
        member_options = filter(None, (export.get_catch_up_options() for export in self._exports_by_name.values()))
        intervals_seconds = [options.interval_seconds for options in member_options]
        return CatchUpOptions(interval_seconds=min(intervals_seconds)) if intervals_seconds else None

    def build_pipeline_definitions(self, pipelines_by_name: Mapping[str, Pipeline]) -> dg.Definitions:
        assets, resources = [self._define_listing_asset()], dict[str, Any]()
        pipeline_key_pairs: list[tuple[Pipeline, list[dg.AssetKey]]] = [(self, [assets[0].key])]
        for member in self.get_members():
            definitions = member.build_all_definitions(pipelines_by_name)
            member_assets = [asset for asset in definitions.assets or () if isinstance(asset, dg.AssetsDefinition)]
            pipeline_key_pairs.append((member, [asset.key for asset in member_assets]))
            assets += member_assets
            resources |= definitions.resources or {}

        def build_run_requests(context: dg.ScheduleEvaluationContext) -> Iterator[dg.RunRequest | dg.SkipReason]:
            today = DailyPartition.from_datetime(context.scheduled_execution_time, self.timezone)
            keys_by_partition: dict[str, list[dg.AssetKey]] = {}
            for pipeline, asset_keys in pipeline_key_pairs:
                if (partition := today - pipeline.has_dated_source) >= pipeline.first_partition:
                    keys_by_partition.setdefault(partition.key, []).extend(asset_keys)
            if not keys_by_partition:
                yield dg.SkipReason("The partitions are before start_date.")
            # The run key distinguishes the runs of one tick.
            for partition_key, asset_keys in keys_by_partition.items():
                yield dg.RunRequest(run_key=partition_key, partition_key=partition_key, asset_selection=asset_keys)

        job, cron_schedule = self.build_asset_job(assets), next(iter(self._exports_by_name.values())).schedule
        description = "Materializes yesterday's partition of dated collections, and today's of the others."
        schedule = self.automation.define_schedule(job, cron_schedule, description, build_run_requests)
        return dg.Definitions(assets=assets, jobs=[job], schedules=[schedule], resources=resources)

    def _define_listing_asset(self) -> dg.AssetsDefinition:
        @self.define_asset(
            _LISTING_STAGE,
            description=f"Compares the collections of `{self.source.database}` with those listed. It stores nothing.",
            kinds={"mongodb"},
            checks=[ALL_COLLECTIONS_LISTED_CHECK],
            has_io_manager=False,
        )
        def list_collections(context: dg.AssetExecutionContext) -> dg.MaterializeResult:  # type: ignore[type-arg]
            with raise_as_dagster_failure(context.asset_key, self.get_run_partitions(context)[-1]):
                collection_types = list_collection_types(self.source.uri_env, self.source.database)
            unlisted_collections = [collection for collection in collection_types if collection not in self.collections]
            description = "Every collection is listed."
            if unlisted_collections:
                collections_text = ", ".join(map(repr, unlisted_collections[:_MAX_REPORTED_NAME_COUNT]))
                collections_text += ", ..." * (len(unlisted_collections) > _MAX_REPORTED_NAME_COUNT)
                description = (
                    f"Not exported: {collections_text}. "
                    "Add each to `collections`, with {} to export or null to skip it."
                )
            skipped_count = len(self.collections) - len(self._exports_by_name)
            unlisted_count = len(unlisted_collections)
            summary = f"{len(self._exports_by_name)} exported, {skipped_count} set to null, {unlisted_count} not listed"
            check_result = ALL_COLLECTIONS_LISTED_CHECK.build_result(
                not unlisted_count, description, unlisted=unlisted_count
            )
            return dg.MaterializeResult(metadata={"summary": summary}, check_results=[check_result])

        return list_collections
