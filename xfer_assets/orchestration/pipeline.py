"""The base class of pipelines: their assets, job, dependencies and storage locations."""

import warnings
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from graphlib import TopologicalSorter
from typing import Any, ClassVar, NamedTuple

import dagster as dg
from pydantic import PrivateAttr

from xfer_assets.datasets.dataset import Dataset
from xfer_assets.datasets.partition_state import PartitionRules
from xfer_assets.datasets.retention import PartitionStore, Retention, create_expired_error
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.errors import XferError
from xfer_assets.orchestration.automation import Automation
from xfer_assets.orchestration.catch_up import CatchUpScope, define_catch_up_sensor
from xfer_assets.orchestration.checks import ROW_COUNT_CHECK, AssetCheck
from xfer_assets.orchestration.component import (
    ExampleScaffolder,
    exit_on_definition_error,
)
from xfer_assets.orchestration.inspection import InspectedAsset
from xfer_assets.orchestration.outputs import build_freshness_policy, validate_run_has_partition
from xfer_assets.orchestration.reporting import raise_as_dagster_failure
from xfer_assets.orchestration.retention import RETENTION_STAGE, define_retention_asset
from xfer_assets.orchestration.runs import get_run_start_partition
from xfer_assets.orchestration.settings import PipelineSettings
from xfer_assets.stores.objects import StoragePath, parse_location

_CODE_VERSION = "1"


class CatchUpOptions(NamedTuple):
    """The sensor `<name>_<role>`, which requests the missing and stale partitions of the last `lookback_days`."""

    role: str = "catch_up"
    interval_seconds: int = 900
    lookback_days: int | None = None


@dg.scaffold_with(ExampleScaffolder)
class Pipeline(PipelineSettings):
    """A component whose assets are `<name>/<stage>`, partitioned by day."""

    has_expiring_assets: ClassVar[bool] = True  # False if retention deletes only rejects, or the members' partitions

    _store_options: dict[str, Any] = PrivateAttr(default_factory=dict)
    _resource_keys: set[str] = PrivateAttr(default_factory=set)
    _parent: Pipeline | None = PrivateAttr(None)
    _member_name: str = PrivateAttr("")
    _pipelines_by_name: Mapping[str, Pipeline] = PrivateAttr(default_factory=dict)

    @abstractmethod
    def build_pipeline_definitions(self, pipelines_by_name: Mapping[str, Pipeline]) -> dg.Definitions:
        """Build the assets, checks, job and automation. `pipelines_by_name` contains all of the project's pipelines."""

    def build_all_definitions(self, pipelines_by_name: Mapping[str, Pipeline]) -> dg.Definitions:
        """Return the result of `build_pipeline_definitions`, with the retention asset."""
        # Dagster would log a warning for each asset, about options that the user did not set.
        with warnings.catch_warnings(action="ignore", category=dg.BetaWarning):
            for pipeline in (self, *pipelines_by_name.values()):
                pipeline._pipelines_by_name = pipelines_by_name
            definitions = self.build_pipeline_definitions(pipelines_by_name)
        if not self.retention_days or self.get_members():
            return definitions
        asset = define_retention_asset(
            self.asset_key(RETENTION_STAGE),
            self.create_retention(),
            [asset for asset in definitions.assets or () if isinstance(asset, dg.AssetsDefinition)],
            lambda: describe_all_assets(pipelines_by_name if self._get_dependents() else (), pipelines_by_name),
            self._resource_keys,
        )
        return dg.Definitions.merge(definitions, dg.Definitions(assets=[asset]))

    def get_partition_rules(self, stage: str) -> PartitionRules:
        """Return the rules for the partition states of `stage`. Called once per command or sensor tick."""
        return PartitionRules()

    @property
    def has_dated_source(self) -> bool:
        """Whether past partitions can be read. If so, a scheduled run requests yesterday, and otherwise today."""
        return True

    def validate_connection(self, keys: Sequence[dg.AssetKey]) -> None:
        """Raise if a connection that `keys` share fails, so that each step need not wait for the timeout."""

    def get_catch_up_options(self) -> CatchUpOptions | None:
        """Return the options of the catch-up sensor, or None to omit it."""
        return CatchUpOptions()

    def describe_assets(self, definitions: dg.Definitions) -> list[InspectedAsset]:
        """Describe the assets of `definitions`, from `build_pipeline_definitions`, that store partitions."""
        assets = [asset for member in self.get_members() for asset in member.describe_assets(definitions)]
        has_retention = self.retention_days and self.has_expiring_assets
        first_retained_partition = self.create_retention().get_first_retained_partition() if has_retention else None
        for asset in definitions.assets or ():
            if not isinstance(asset, dg.AssetsDefinition) or tuple(asset.key.path[:-1]) != self.key_prefix:
                continue
            stage, partitions_def = asset.key.path[-1], asset.partitions_def
            if io_manager := (definitions.resources or {}).get(self.get_io_manager_key(stage)):
                assert isinstance(partitions_def, dg.TimeWindowPartitionsDefinition)
                first_partition = DailyPartition(
                    max(self.start_date, partitions_def.start.date()), partitions_def.timezone
                )
                window_days_by_upstream = {
                    dep.asset_key: 1 - getattr(dep.partition_mapping, "start_offset", 0)
                    for dep in asset.specs_by_key[asset.key].deps
                }
                max_partitions_per_run = asset.backfill_policy.max_partitions_per_run if asset.backfill_policy else 1
                create_rules = partial(self.get_partition_rules, stage)
                assets.append(
                    InspectedAsset(
                        asset.key,
                        first_partition,
                        io_manager,
                        create_rules,
                        window_days_by_upstream,
                        max_partitions_per_run,
                        first_retained_partition,
                    )
                )
        sorted_keys = list(
            TopologicalSorter({asset.key: asset.window_days_by_upstream for asset in assets}).static_order()
        )
        return sorted(assets, key=lambda asset: sorted_keys.index(asset.key))

    # Members

    @property
    def key_prefix(self) -> tuple[str, ...]:
        """The path components before the stage, in asset keys and storage paths."""
        return (self.name, self._member_name) if self._parent else (self.name,)

    def get_members(self) -> list[Pipeline]:
        """Return the pipelines that share this one's job, schedule and sensor, each from `bind_member`."""
        return []

    def bind_member[P: Pipeline](self, pipeline: P, member_name: str) -> P:
        """Return a copy of `pipeline` whose assets are `<name>/<member_name>/<stage>`."""
        member = pipeline.model_copy(update={"name": self.name, "distributed": self.distributed})
        member._parent, member._member_name, member._base_directory = self, member_name, self._base_directory
        member._store_options, member._resource_keys = self._store_options, self._resource_keys
        return member

    # Dependencies between pipelines

    @property
    def source_asset(self) -> str | None:
        """The asset of another pipeline that this one reads, as `<name>/<stage>`."""
        return None

    @property
    def source_window_days(self) -> int:
        """The number of partitions of `source_asset` that each partition is built from."""
        return 1

    def get_asset_keys(self) -> list[dg.AssetKey]:
        """Return this pipeline's assets that the upstream pipeline's job also materializes."""
        return []

    def get_downstream_keys(self) -> list[dg.AssetKey]:
        """Return the assets of all pipelines that depend on this one.

        User-defined assets are excluded, because they may have a different partitions definition.
        """
        return [
            key
            for pipeline in self._get_dependents()
            if (keys := pipeline.get_asset_keys())
            for key in keys + pipeline.get_retention_keys() + pipeline.get_downstream_keys()
        ]

    def _get_dependents(self) -> list[Pipeline]:
        pipelines = self._pipelines_by_name.values()
        return [pipeline for pipeline in pipelines if (pipeline.source_asset or "").partition("/")[0] == self.name]

    # Retention

    def create_partition_stores(self) -> dict[str, PartitionStore]:
        """Return the stores that `retention_days` applies to, by stage, in topological order."""
        return {}

    def create_disabled_stores(self) -> dict[str, PartitionStore]:
        """Return, by stage, the stores of the optional assets that the settings omit."""
        return {}

    def create_retention(self) -> Retention:
        upstream_pipeline = self._pipelines_by_name[self.source_asset.partition("/")[0]] if self.source_asset else None
        upstream_retention = upstream_pipeline.create_retention() if upstream_pipeline else None
        first_partition = upstream_retention.first_partition if upstream_retention else self.first_partition
        return Retention(
            self.retention_days,
            replace(first_partition, date=max(self.start_date, first_partition.date)),
            self.create_partition_stores(),
            self._count_required_days(),
            upstream_retention,
            self.source_window_days,
            disabled_stores=self.create_disabled_stores(),
        )

    def _count_required_days(self) -> int:
        required_day_counts = (
            pipeline.source_window_days - 1 + pipeline._count_required_days() for pipeline in self._get_dependents()
        )
        return max(required_day_counts, default=1)

    def get_retention_keys(self) -> list[dg.AssetKey]:
        owners = self.get_members() or [self]
        return [owner.asset_key(RETENTION_STAGE) for owner in owners if owner.retention_days]

    def find_first_buildable_partition(
        self, partitions: Sequence[DailyPartition], will_build_upstream: bool = False
    ) -> DailyPartition:
        """Return the first of `partitions` that has not expired, or a later partition if all have."""
        if not (self.has_expiring_assets and (self.retention_days or self.source_asset)):
            return partitions[0]
        retention = self.create_retention()
        first_buildable_partition = retention.find_first_buildable_partition(partitions[-1], will_build_upstream)
        return (
            max(first_buildable_partition, partitions[0])
            if first_buildable_partition > retention.first_partition
            else partitions[0]
        )

    # Loading

    @exit_on_definition_error()
    def build_defs(self, context: dg.ComponentLoadContext) -> dg.Definitions:
        pipelines = context.component_tree.get_all_components(of_type=Pipeline)  # type: ignore[type-abstract]
        return build_definitions_with_sensor(self, index_pipelines_by_name(pipelines) | {self.name: self})

    # Partitions

    @property
    def first_partition(self) -> DailyPartition:
        return DailyPartition(self.start_date, self.timezone)

    @cached_property
    def partitions(self) -> dg.DailyPartitionsDefinition:
        if self._parent:  # the assets of one job must have the same partitions
            return self._parent.partitions
        return dg.DailyPartitionsDefinition(start_date=self.first_partition.key, timezone=self.timezone, end_offset=1)

    def get_run_partitions(
        self, context: dg.AssetExecutionContext, is_date_partitioned: bool = True
    ) -> list[DailyPartition]:
        """Return the run's partitions. Unless `is_date_partitioned`, only today or the run's start day is allowed."""
        validate_run_has_partition(context)
        partitions_def = context.assets_def.partitions_def  # a downstream pipeline uses its upstream's definition
        assert isinstance(partitions_def, dg.TimeWindowPartitionsDefinition)
        partitions = [DailyPartition.from_key(key, partitions_def.timezone) for key in context.partition_keys]
        today = DailyPartition.get_today(partitions_def.timezone)
        if (
            not is_date_partitioned
            and partitions != [today]
            and partitions != [get_run_start_partition(context, today)]
        ):
            with raise_as_dagster_failure(dg.AssetKey(self.key_prefix), partitions[0]):
                raise create_undated_source_error(today)
        if not self.source_asset:  # a report runs in its upstream's job, and skips its own expired partitions
            with raise_as_dagster_failure(dg.AssetKey(self.key_prefix), partitions[0]):
                if (first_buildable_partition := self.find_first_buildable_partition(partitions)) > partitions[0]:
                    raise create_expired_error(partitions[0], first_buildable_partition)
        return partitions

    # Storage locations

    def resolve_location(self, url: str) -> StoragePath:
        return parse_location(url, self._base_directory, self._store_options)

    def create_dataset(self, destination: str, stage: str) -> Dataset:
        return Dataset(self.resolve_location(destination).ensure_writable() / "/".join(self.key_prefix) / stage)

    # Definitions

    def asset_key(self, stage: str) -> dg.AssetKey:
        return dg.AssetKey([*self.key_prefix, stage])

    def get_io_manager_key(self, stage: str) -> str:
        """Return the resource key of the IO manager of `stage`."""
        return "__".join([*self.key_prefix, stage, "io"])

    @property
    def upstream_keys(self) -> list[dg.AssetKey]:
        return [dg.AssetKey.from_user_string(key) for key in self.deps]

    @property
    def job_name(self) -> str:
        return f"{self.name}_job"

    @property
    def asset_options(self) -> dict[str, Any]:
        # None means one run per partition. An explicit policy would warn in a job with users' assets.
        backfill_policy = None if self.days_per_run == 1 else dg.BackfillPolicy(self.days_per_run)
        return {
            "group_name": self.name,
            "partitions_def": self.partitions,
            "backfill_policy": backfill_policy,
            "freshness_policy": build_freshness_policy(getattr(self, "schedule", None)),
            "code_version": _CODE_VERSION,
        }

    def define_asset(
        self, stage: str, *, checks: Sequence[AssetCheck] = (), has_io_manager: bool = True, **options: Any
    ) -> Callable[[Callable[..., Any]], dg.AssetsDefinition]:
        """Return a `dg.asset` decorator for `stage`. `has_io_manager` adds an IO manager and the row count check."""
        key = self.asset_key(stage)
        options["required_resource_keys"] = self._resource_keys
        if has_io_manager:
            options["io_manager_key"], checks = self.get_io_manager_key(stage), [ROW_COUNT_CHECK, *checks]
        options = self.asset_options | options
        decorator: Callable[[Callable[..., Any]], dg.AssetsDefinition] = dg.asset(
            key=key, check_specs=[check.build_spec(key, options["partitions_def"]) for check in checks], **options
        )
        return decorator

    def build_asset_job(self, selection: dg.AssetSelection | Sequence[dg.AssetsDefinition]) -> Any:
        """Build the job. Unless `distributed`, steps share a process, which avoids seconds of startup each."""
        if not isinstance(selection, dg.AssetSelection):
            selection = dg.AssetSelection.assets(*selection)
        if retention_keys := self.get_retention_keys():
            selection |= dg.AssetSelection.assets(*retention_keys)
        return dg.define_asset_job(
            self.job_name,
            selection,
            description=f"Materializes the partitions of {self.name}.",
            executor_def=None if self.distributed else dg.in_process_executor,
        )

    @property
    def automation(self) -> Automation:
        return Automation(self.name, self.first_partition, self.automate, self._resource_keys)


def describe_all_assets(
    pipeline_names: Iterable[str], pipelines_by_name: Mapping[str, Pipeline]
) -> list[InspectedAsset]:
    pipelines = (pipelines_by_name[pipeline_name] for pipeline_name in pipeline_names)
    return [
        asset
        for pipeline in pipelines
        for asset in pipeline.describe_assets(pipeline.build_all_definitions(pipelines_by_name))
    ]


def build_definitions_with_sensor(pipeline: Pipeline, pipelines_by_name: Mapping[str, Pipeline]) -> dg.Definitions:
    definitions = pipeline.build_all_definitions(pipelines_by_name)
    [job], options = definitions.jobs or (), pipeline.get_catch_up_options()
    if not options:
        return definitions
    describe_scopes = partial(_describe_catch_up_scopes, pipeline, definitions, pipelines_by_name)
    sensor = define_catch_up_sensor(pipeline.automation, job, options.role, options.interval_seconds, describe_scopes)
    return dg.Definitions.merge(definitions, dg.Definitions(sensors=[sensor]))


def _describe_catch_up_scopes(
    pipeline: Pipeline, definitions: dg.Definitions, pipelines_by_name: Mapping[str, Pipeline]
) -> dict[str, CatchUpScope]:
    upstream_names, upstream_pipeline = [], pipeline
    while upstream_pipeline.source_asset:
        upstream_pipeline = pipelines_by_name[upstream_pipeline.source_asset.partition("/")[0]]
        upstream_names.append(upstream_pipeline.name)
    upstream_assets = describe_all_assets(upstream_names, pipelines_by_name)
    return {
        member._member_name: CatchUpScope(member.describe_assets(definitions), upstream_assets, options.lookback_days)
        for member in pipeline.get_members() or [pipeline]
        if (options := member.get_catch_up_options())
    }


def index_pipelines_by_name(pipelines: Iterable[Pipeline]) -> dict[str, Pipeline]:
    pipelines_by_name: dict[str, Pipeline] = {}
    for pipeline in pipelines:
        if pipelines_by_name.setdefault(pipeline.name, pipeline) is not pipeline:
            raise XferError(f"Two pipelines are named {pipeline.name!r}", "Rename one of them.")
    return pipelines_by_name


def create_undated_source_error(today: DailyPartition) -> XferError:
    return XferError(
        "The source is not date-partitioned, so today's data would be written to another partition",
        f"Run today's partition, {today}. A collection is partitioned by `date_field`, "
        "and files by {day} in their path.",
    )
