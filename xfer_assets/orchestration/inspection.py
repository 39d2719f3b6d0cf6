"""Computation of each asset's partition states from its stored data and its upstream partitions' states."""

import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import dagster as dg

from xfer_assets.datasets.partition_state import PartitionRules, PartitionState, PartitionStatus, get_partition_status
from xfer_assets.engine.concurrency import map_concurrently
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.engine.write_result import WriteResult

_MIN_BULK_PARTITION_COUNT = 20


@dataclass(eq=False)
class InspectedAsset:
    """An asset that stores partitions. `io_manager` has `get_write_result`, and may have `create_bulk_reader`."""

    key: dg.AssetKey
    first_partition: DailyPartition
    io_manager: Any
    create_rules: Callable[[], PartitionRules]
    window_days_by_upstream: dict[dg.AssetKey, int]
    max_partitions_per_run: int | None
    first_retained_partition: DailyPartition | None = None

    @property
    def name(self) -> str:
        return self.key.to_user_string()

    def get_partitions(self) -> list[DailyPartition]:
        return self.first_partition.get_range(DailyPartition.get_today(self.first_partition.timezone))


class PartitionInspector:
    """Computes and caches partition statuses, so create one per command or sensor tick. Thread-safe."""

    def __init__(self, assets: Iterable[InspectedAsset], partition_count: int) -> None:
        """`partition_count` estimates how many partitions of each asset will be inspected."""
        self.assets = {asset.key: asset for asset in assets}
        self._readers = {key: _AssetReader(asset, partition_count) for key, asset in self.assets.items()}
        self._statuses: dict[tuple[dg.AssetKey, DailyPartition], PartitionStatus] = {}

    def get_status(self, key: dg.AssetKey, partition: DailyPartition) -> PartitionStatus:
        if (key, partition) not in self._statuses:
            get_write_result, rules = self._readers[key].open_reader()
            upstream_statuses = [
                (
                    f"{upstream_key.to_user_string()} {upstream_partition}",
                    self.get_status(upstream_key, upstream_partition),
                )
                for upstream_key, upstream_partition in self.get_upstream_partitions(key, partition)
            ]
            self._statuses[key, partition] = get_partition_status(partition, get_write_result, rules, upstream_statuses)
        return self._statuses[key, partition]

    def iter_statuses(self, key: dg.AssetKey, partitions: list[DailyPartition]) -> Iterator[PartitionStatus]:
        return map_concurrently(lambda partition: self.get_status(key, partition), partitions)

    def get_upstream_partitions(
        self, key: dg.AssetKey, partition: DailyPartition
    ) -> list[tuple[dg.AssetKey, DailyPartition]]:
        return [
            (upstream_key, upstream_partition)
            for upstream_key, window_days in self.assets[key].window_days_by_upstream.items()
            if upstream_key in self.assets
            for upstream_partition in max(
                partition - (window_days - 1), self.assets[upstream_key].first_partition
            ).get_range(partition)
        ]

    def is_due(self, key: dg.AssetKey, partition: DailyPartition) -> bool:
        """Return whether `partition` should be `ok` now. A missing partition is due when its inputs are due."""
        status, dependencies = self.get_status(key, partition), self.get_upstream_partitions(key, partition)
        if status.state == PartitionState.EXPIRED or (
            status.state == PartitionState.STALE
            and any(self.get_status(*dependency).is_deleted for dependency in dependencies)
        ):
            return False
        if status.state == PartitionState.OPEN:
            return status.requires_build
        if status.state != PartitionState.MISSING:
            return True
        rules = self._readers[key].open_reader()[1]
        if not dependencies:
            return rules.is_due(partition)
        has_upstream = all(
            self.get_status(*dependency).write_result or self.is_due(*dependency) for dependency in dependencies
        )
        return has_upstream and (rules.is_due(partition) or not (rules.schedule or rules.has_input))


class _AssetReader:
    """The reader and rules of one asset, initialized lazily and once, under a lock."""

    def __init__(self, asset: InspectedAsset, partition_count: int) -> None:
        self._asset, self._lock = asset, threading.Lock()
        self._uses_bulk_reader = partition_count >= _MIN_BULK_PARTITION_COUNT and hasattr(
            asset.io_manager, "create_bulk_reader"
        )

    @cached_property
    def _reader_and_rules(self) -> tuple[Callable[[DailyPartition], WriteResult | None], PartitionRules]:
        io_manager = self._asset.io_manager
        return (
            io_manager.create_bulk_reader() if self._uses_bulk_reader else io_manager.get_write_result,
            replace(self._asset.create_rules(), first_retained_partition=self._asset.first_retained_partition),
        )

    def open_reader(self) -> tuple[Callable[[DailyPartition], WriteResult | None], PartitionRules]:
        with self._lock:
            return self._reader_and_rules
