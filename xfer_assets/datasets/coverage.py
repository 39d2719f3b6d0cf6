"""The source documents that belong to no partition, as the manifest of a dated export records them."""

from dataclasses import dataclass
from typing import Any, Self

from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.stores.mongo.reader import CollectionReader

UNPARTITIONED_KEY = "unpartitioned"
OUTPUTS_KEY = "outputs"  # in a `raw` manifest: the assets that were configured to be built from it


@dataclass(frozen=True)
class UnpartitionedCounts:
    """Counts of documents with no date, or one before `start_date`.

    If `is_truncated`, `before_start_count` is a lower bound.
    """

    undated_count: int
    before_start_count: int
    is_truncated: bool
    start_date: str

    @classmethod
    def from_source(cls, source: CollectionReader, first_partition: DailyPartition, max_count: int) -> Self:
        """Count up to `max_count` documents before `first_partition`. `source` must have a `date_field`."""
        undated_count = source.count_documents_without_date()
        before_start_count = source.count_documents_before(first_partition, max_count)
        return cls(undated_count, before_start_count, before_start_count == max_count, first_partition.key)

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Self:
        return cls(fields["undated"], fields["before_start_date"], fields["truncated"], fields["start_date"])

    def to_dict(self) -> dict[str, Any]:
        return {
            "undated": self.undated_count,
            "before_start_date": self.before_start_count,
            "truncated": self.is_truncated,
            "start_date": self.start_date,
        }
