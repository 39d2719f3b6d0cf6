"""Detection of newer partitions that a load would overwrite."""

from collections.abc import Collection
from dataclasses import dataclass

from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.errors import XferError, format_run_option
from xfer_assets.pipelines.load.key_overlap import KeyOverlapDetector
from xfer_assets.pipelines.load.state import UNKNOWN_PIPELINE, LoadStateStore
from xfer_assets.pipelines.load.target import LoadTarget


@dataclass(frozen=True)
class PartitionOrder:
    partition: DailyPartition
    target: LoadTarget
    state_store: LoadStateStore

    def get_newer_partition_keys(self) -> dict[str, str]:
        """Return the latest partition key of each pipeline that has loaded a later partition than `partition`."""
        return {
            pipeline_name: partition_key
            for pipeline_name, partition_key in self.state_store.get_latest_partition_keys().items()
            if partition_key > self.partition.key
        }

    def create_overlap_detector(self) -> KeyOverlapDetector:
        store = self.state_store
        other_pipelines = set(store.get_latest_partition_keys()) - {UNKNOWN_PIPELINE, store.pipeline_name}
        newer_pipelines = other_pipelines & set(
            self.get_newer_partition_keys() if self.target.is_order_sensitive else ()
        )
        samples = {pipeline_name: store.get_key_sample(pipeline_name)[0] for pipeline_name in other_pipelines}
        return KeyOverlapDetector(store.get_key_sample(store.pipeline_name)[0], samples, tuple(newer_pipelines))

    def find_overwritten_pipelines(self, overlapping_pipelines: Collection[str], force: bool) -> list[str]:
        """Return the pipelines whose newer rows `partition` would overwrite. Without `force`, raise if any exist."""
        target, store, own_pipeline = self.target, self.state_store, self.state_store.pipeline_name
        overwritten_partition_keys = {
            pipeline_name: partition_key
            for pipeline_name, partition_key in (
                self.get_newer_partition_keys() if target.is_order_sensitive else {}
            ).items()
            if pipeline_name in (UNKNOWN_PIPELINE, own_pipeline, *overlapping_pipelines)
            or target.removes_other_partitions
            or pipeline_name in store.get_key_sample(own_pipeline)[1]
            or own_pipeline in store.get_key_sample(pipeline_name)[1]
        }
        if overwritten_partition_keys and not force:
            pipeline_name = max(overwritten_partition_keys, key=overwritten_partition_keys.__getitem__)
            pipeline_clause = (
                "" if pipeline_name in (UNKNOWN_PIPELINE, own_pipeline) else f" by the pipeline {pipeline_name!r}"
            )
            raise XferError(
                f"{target} has been loaded up to {overwritten_partition_keys[pipeline_name]}{pipeline_clause}, "
                f"and the older partition {self.partition} would overwrite it",
                f"To load it, {format_run_option('force')}. "
                "The later partitions then become stale, and --missing or the sensor reloads them.",
            )
        return list(overwritten_partition_keys)
