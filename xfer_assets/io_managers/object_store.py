"""Partition storage in an object store or a local directory."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from xfer_assets.datasets.dataset import Dataset
from xfer_assets.datasets.stored_partition import get_validated_write_result, resolve_partition
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.engine.progress import ProgressTracker
from xfer_assets.engine.stream import MultiPassPlan, ReadPlan
from xfer_assets.engine.write_result import WriteResult
from xfer_assets.formats.base import FileFormat
from xfer_assets.io_managers.base import PartitionIOManager


@dataclass(eq=False)
class ObjectIOManager(PartitionIOManager):
    """One file per partition, streamed in constant memory and replaced atomically."""

    supports_concurrent_writes = True

    dataset: Dataset
    format: FileFormat
    compression: str = "gzip"

    def write(self, partition: DailyPartition, plan: ReadPlan, tracker: ProgressTracker) -> WriteResult:
        if isinstance(plan, MultiPassPlan):
            return plan.run_passes(lambda final_plan: self.write(partition, final_plan, tracker), tracker)
        return self.dataset.write(partition, plan, self.format, self.compression, tracker)

    def read(self, partition: DailyPartition) -> ReadPlan:
        return self.dataset.get_partition(partition).create_read_plan()

    def read_sample(self, partition: DailyPartition, write_result: WriteResult) -> bytes:
        for shard in self.dataset.get_partition(partition).create_shards():
            if block := next((block for block in shard.blocks if block.row_count), None):
                first_blocks = shard.blocks[: shard.blocks.index(block) + 1]
                return next(replace(shard, blocks=first_blocks).iter_batches()).data
        return b""

    def get_write_result(self, partition: DailyPartition) -> WriteResult | None:
        return self.dataset.get_write_result(partition)

    def create_bulk_reader(self) -> Callable[[DailyPartition], WriteResult | None]:
        files_by_partition = self.dataset.list_files_by_partition()
        return lambda partition: get_validated_write_result(
            resolve_partition(files_by_partition.get(partition.key, []), partition)
        )
