"""`xfer run --dry-run`: runs the load job against a target that stores nothing."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Self

import bson

from xfer_assets.codec.schema import RowError
from xfer_assets.engine.documents import Document
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.engine.progress import ExecutionLimits, ProgressTracker
from xfer_assets.engine.stages import run_stages
from xfer_assets.engine.stream import ReadPlan
from xfer_assets.engine.temporary_directory import create_temporary_directory
from xfer_assets.engine.write_result import WriteResult
from xfer_assets.pipelines.load import spill
from xfer_assets.pipelines.load.field_preview import FieldPreview
from xfer_assets.pipelines.load.job import ErrorLimit, PartitionLoadJob
from xfer_assets.pipelines.load.state import LoadStateStore
from xfer_assets.pipelines.load.target import LoadTarget
from xfer_assets.stores.objects.temporary import TemporaryPath

_MAX_PREVIEW_ROWS = 5
_MAX_REPORTED_REJECTS = 100


@dataclass
class DryRunReport:
    """The result of a dry run. `rows` and `rejects` contain only the first valid and rejected rows.

    `reject_counts` counts all rejects by column name; its key is "" for an error that concerns a whole row.
    """

    write_result: WriteResult
    max_rejected_count: int
    rows: list[list[FieldPreview]]
    rejects: list[Document]
    reject_counts: Counter[str]

    @property
    def exceeds_error_limit(self) -> bool:
        return self.reject_counts.total() > self.max_rejected_count


def simulate_load(
    partition: DailyPartition, plan: ReadPlan, target: LoadTarget, error_limit: ErrorLimit, worker_count: int | None
) -> DryRunReport:
    """Convert and deduplicate `plan` for `target`, which is never accessed. Only temporary files are written."""
    null_target, limits = _NullTarget(target.key_fields, target), ExecutionLimits(worker_count)
    state_store = LoadStateStore(null_target.create_state_backend(), "")
    with create_temporary_directory() as directory:
        work_directory = TemporaryPath(str(directory))
        job = _DryRunJob(partition, null_target, state_store, work_directory, limits, ErrorLimit(None), None, {})
        write_result = run_stages(job, plan, ProgressTracker(limits), lambda: None)
        rows = list(map(target.preview_row, job.read_first_rows()))
    max_rejected_count = error_limit.get_max_rejected_rows(write_result.read_count)
    return DryRunReport(write_result, max_rejected_count, rows, job.rejects, job.reject_counts)


@dataclass
class _DryRunJob(PartitionLoadJob):
    rejects: list[Document] = field(default_factory=list)
    reject_counts: Counter[str] = field(default_factory=Counter)

    def finalize(self, spill_results: Iterable[spill.SpillWriteResult]) -> WriteResult:
        spill_results = list(spill_results)
        for shard in filter(None, (spill_result.rejects for spill_result in spill_results)):
            rejects = bson.decode_all(shard.path.read())
            self.rejects += rejects[: _MAX_REPORTED_REJECTS - len(self.rejects)]
            self.reject_counts.update(reject["column"] or "" for reject in rejects)
        return super().finalize(spill_results)

    def read_first_rows(self) -> list[bytes]:
        """Repeat the write stage in this process until `_MAX_PREVIEW_ROWS` rows are collected, and return them."""
        writer = _SamplingWriter()
        for shard in self._iter_write_shards():
            list(spill.load_spill_file(self.target, writer, self.work_directory, self.limits, shard))
            if len(writer.rows) == _MAX_PREVIEW_ROWS:
                break
        return writer.rows


@dataclass
class _SamplingWriter:
    rows: list[bytes] = field(default_factory=list)

    def write(self, documents: list[bytes], row_ids: bytes) -> dict[int, RowError]:
        self.rows += documents[: _MAX_PREVIEW_ROWS - len(self.rows)]
        return {}

    def create_resumed_writer(self) -> Self:
        return self


class _NullStateBackend:
    def get_state(self, record_name: str) -> None:
        return None

    def compare_and_set(self, record_name: str, serialized_state: str, expected: str | None) -> bool:
        return True


@dataclass(frozen=True)
class _NullTarget(LoadTarget):
    """An empty target with the key rules of `real_target`."""

    real_target: LoadTarget

    def __str__(self) -> str:
        return str(self.real_target)

    @property
    def last_write_wins(self) -> bool:
        return self.real_target.last_write_wins

    def extract_keys(self, documents: list[bytes]) -> Sequence[bytes | RowError | None]:
        return self.real_target.extract_keys(documents)

    def is_empty(self) -> bool:
        return True

    def prepare_writer(self, partition: DailyPartition, is_retry: bool) -> _SamplingWriter:
        return _SamplingWriter()

    def create_state_backend(self) -> _NullStateBackend:
        return _NullStateBackend()
