"""The partitions that `retention_days` expires, and their deletion."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

from xfer_assets.engine.concurrency import map_concurrently
from xfer_assets.engine.partitions import DailyPartition, format_date_ranges
from xfer_assets.engine.write_result import WriteResult
from xfer_assets.errors import CorruptPartitionError, XferError

type PartitionsByStage = Mapping[str, list[DailyPartition]]


class PartitionStore(Protocol):
    """The stored partitions of one asset. Both lookup and deletion raise `CorruptPartitionError`."""

    def list_partition_keys(self) -> list[str]:
        """Return the keys that may be stored, including those whose deletion was interrupted."""

    def get_write_result(self, partition: DailyPartition) -> WriteResult | None: ...

    def delete_partition(self, partition: DailyPartition) -> bool:
        """Delete the data of `partition`, then its manifest. Return whether a data file or collection existed."""

    def get_reader_window_days(self) -> int:
        """Return the largest `window_days` with which a report has read a stored partition."""


@dataclass
class DeletionResult:
    """`errors` describes the expired partitions that were kept: corrupt ones, and those of disabled assets."""

    deleted_partitions: set[DailyPartition] = field(default_factory=set)
    errors: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Retention:
    """The retention of one pipeline. All its stores retain the same range of partitions.

    Attributes:
        stores: The stores by stage name, in dependency order.
        required_days: The number of days that the latest partitions of the downstream reports are built from.
        upstream: The retention of the pipeline whose last `window_days` partitions each partition is built from.
        retains_previous_partition: Whether each partition is compared with the previous stored one, as for `changes`.
        disabled_stores: The stores of assets that are no longer configured, by stage name. They are never deleted;
            their expired partitions are reported.
    """

    retention_days: int | None
    first_partition: DailyPartition
    stores: Mapping[str, PartitionStore]
    required_days: int = 1
    upstream: Retention | None = None
    window_days: int = 1
    retains_previous_partition: bool = False
    disabled_stores: Mapping[str, PartitionStore] = field(default_factory=dict)

    @property
    def first_stage(self) -> str:
        return next(iter(self.stores))

    def get_first_retained_partition(self, newest_partition: DailyPartition | None = None) -> DailyPartition:
        """Return the oldest unexpired partition. The `required_days` up to `newest_partition` never expire."""
        if not self.retention_days:
            return self.first_partition
        today = DailyPartition.get_today(self.first_partition.timezone)
        return min(today - self.retention_days, min(newest_partition or today, today - 1) - (self.required_days - 1))

    def find_first_buildable_partition(
        self, last_requested_partition: DailyPartition, will_build_upstream: bool
    ) -> DailyPartition:
        """Return the oldest partition that is retained, with its inputs, in a run up to `last_requested_partition`."""
        first_buildable_partition = self._find_first_retained_after_run(last_requested_partition)
        if (upstream := self.upstream) and upstream.retention_days:
            first_input_partition = upstream.get_first_retained_partition(
                last_requested_partition if will_build_upstream else None
            )
            store = upstream.stores[upstream.first_stage]
            first_input_partition = min(
                first_input_partition,
                _find_first_stored_partition(store, self._list_partitions(store)) or first_input_partition,
            )
            if first_input_partition > upstream.first_partition:
                return max(first_buildable_partition, first_input_partition + (self.window_days - 1))
        return first_buildable_partition

    def find_deletion_cutoff(self, partitions_by_stage: PartitionsByStage) -> DailyPartition:
        """Return the oldest partition that must be retained. All earlier partitions may be deleted."""
        newest_partition = min(self._find_newest_partitions(partitions_by_stage), default=self.first_partition)
        window_days = max(store.get_reader_window_days() for store in self.stores.values())
        cutoff_partition = min(
            self.get_first_retained_partition(newest_partition), newest_partition - (window_days - 1)
        )
        if not self.retains_previous_partition:
            return cutoff_partition
        store, partitions = self.stores[self.first_stage], partitions_by_stage[self.first_stage]
        older_partitions = [partition for partition in partitions if partition < cutoff_partition]
        return _find_first_stored_partition(store, reversed(older_partitions)) or cutoff_partition

    def list_partitions_by_stage(self) -> PartitionsByStage:
        """Return the partitions that each store may contain, in ascending order."""
        return {stage: self._list_partitions(store) for stage, store in self.stores.items()}

    def _list_partitions(self, store: PartitionStore) -> list[DailyPartition]:
        partition_keys = sorted(store.list_partition_keys())
        return [DailyPartition.from_key(key, self.first_partition.timezone) for key in partition_keys]

    def delete_partitions_before(
        self, cutoff_partition: DailyPartition, partitions_by_stage: PartitionsByStage
    ) -> DeletionResult:
        """Delete the partitions in `partitions_by_stage` that are before `cutoff_partition`.

        Derived stages are deleted first, so that a crash never results in a derived partition without its source.
        """
        deletion_result = DeletionResult()

        def delete_partition(delete_from_store: Callable[[DailyPartition], bool], partition: DailyPartition) -> None:
            try:
                if delete_from_store(partition):
                    deletion_result.deleted_partitions.add(partition)
            except CorruptPartitionError as error:
                deletion_result.errors.append(error.message)

        for stage, store in reversed(list(self.stores.items())):
            partitions = [partition for partition in partitions_by_stage[stage] if partition < cutoff_partition]
            list(map_concurrently(partial(delete_partition, store.delete_partition), partitions))
        for stage, store in self.disabled_stores.items():
            if partitions := [partition for partition in self._list_partitions(store) if partition < cutoff_partition]:
                deletion_result.errors.append(
                    f"`{stage}` {format_date_ranges(partitions)}, because that asset is no longer configured. "
                    "Delete its directory, or configure it again"
                )
        return deletion_result

    def _find_first_retained_after_run(self, last_requested_partition: DailyPartition) -> DailyPartition:
        if not self.retention_days or last_requested_partition >= self.get_first_retained_partition() + (
            self.required_days - 1
        ):
            return self.get_first_retained_partition()
        newest_partitions = self._find_newest_partitions(self.list_partitions_by_stage())
        return self.get_first_retained_partition(max([last_requested_partition, *newest_partitions]))

    def _find_newest_partitions(self, partitions_by_stage: PartitionsByStage) -> list[DailyPartition]:
        """Return the newest valid partition of each store that has one."""
        newest_partitions = (
            _find_first_stored_partition(store, reversed(partitions_by_stage[stage]))
            for stage, store in self.stores.items()
        )
        return list(filter(None, newest_partitions))


def create_expired_error(partition: DailyPartition, first_buildable_partition: DailyPartition) -> XferError:
    return XferError(
        f"{partition} has expired, so it is not rebuilt",
        f"Choose {first_buildable_partition} or later, or increase `retention_days`.",
    )


def _find_first_stored_partition(store: PartitionStore, partitions: Iterable[DailyPartition]) -> DailyPartition | None:
    for partition in partitions:
        with suppress(CorruptPartitionError):
            if store.get_write_result(partition):
                return partition
    return None
