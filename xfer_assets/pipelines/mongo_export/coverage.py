"""The manifest keys of `raw` from which `xfer restore` and `xfer verify` determine whether an export is complete."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from xfer_assets.datasets.coverage import OUTPUTS_KEY, UNPARTITIONED_KEY, UnpartitionedCounts
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.engine.stream import ReadPlan
from xfer_assets.engine.write_result import WriteResult
from xfer_assets.stores.mongo.reader import CollectionReader

# These limits keep the count query for documents before `start_date` to about a second. The limit for ISO dates is
# lower, because the server parses the string of each document.
MAX_DOCUMENT_COUNT = 1_000_000
_MAX_ISO_DOCUMENT_COUNT = 50_000


@dataclass
class CoverageRecorder:
    """Records `outputs`, and the counts of the `source` documents in no partition, in the manifests of one run.

    The documents are counted once, immediately before the first commit.
    """

    source: CollectionReader
    first_partition: DailyPartition
    outputs: Sequence[str]
    _unpartitioned_counts: UnpartitionedCounts | None = None
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def get_unpartitioned_counts(self) -> UnpartitionedCounts:
        max_count = _MAX_ISO_DOCUMENT_COUNT if self.source.date_format == "iso" else MAX_DOCUMENT_COUNT
        with self._lock:  # small partitions are committed concurrently
            self._unpartitioned_counts = self._unpartitioned_counts or UnpartitionedCounts.from_source(
                self.source, self.first_partition, max_count
            )
            return self._unpartitioned_counts

    def add_to_plan(self, plan: ReadPlan) -> ReadPlan:
        def record_coverage(write_result: WriteResult, previous_result: WriteResult | None) -> None:
            plan.validate_before_commit(write_result, previous_result)
            write_result.metadata[OUTPUTS_KEY] = list(self.outputs)
            if self.source.date_field:
                write_result.metadata[UNPARTITIONED_KEY] = self.get_unpartitioned_counts().to_dict()

        return replace(plan, validate_before_commit=record_coverage)
