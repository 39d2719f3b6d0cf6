"""The asset check for documents of a MongoDB source that belong to no partition."""

from typing import Any

import dagster as dg

from xfer_assets.datasets.coverage import UnpartitionedCounts
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.engine.retry import retry_transient_errors
from xfer_assets.errors import format_count
from xfer_assets.formats.example_id import ExampleId
from xfer_assets.orchestration.checks import AssetCheck
from xfer_assets.stores.mongo.connection import translate_errors
from xfer_assets.stores.mongo.reader import CollectionReader

ALL_DOCUMENTS_DATED_CHECK = AssetCheck(
    "all_documents_dated", "Every document has a date, so it belongs to a partition.", is_partitioned=False
)
_MAX_COUNT_BEFORE_START_DATE = 1000


def check_document_dates(source: CollectionReader, first_partition: DailyPartition) -> dg.AssetCheckResult:
    """Evaluate ALL_DOCUMENTS_DATED_CHECK. `source` must have a `date_field`."""
    counts = UnpartitionedCounts.from_source(source, first_partition, _MAX_COUNT_BEFORE_START_DATE)
    return build_date_check_result(source, counts)


def build_date_check_result(source: CollectionReader, counts: UnpartitionedCounts) -> dg.AssetCheckResult:
    description = "Every document has a date."
    if counts.undated_count:
        subject = format_count(counts.undated_count, "document has", "documents have")
        description = f"{subject} no date in {source.date_field!r}{_find_undated_example(source).format_clause()}."
    if counts.before_start_count:
        qualifier = "At least " if counts.is_truncated else ""
        description += f" {qualifier}{format_count(counts.before_start_count, 'is', 'are')} dated before start_date."
    return ALL_DOCUMENTS_DATED_CHECK.build_result(
        not counts.undated_count, description, undated=counts.undated_count, before_start_date=counts.before_start_count
    )


@retry_transient_errors
def _find_undated_example(source: CollectionReader) -> ExampleId:
    """Return the `_id` of one undated document of `source`, or an empty `ExampleId` if `_id` is masked."""
    collection = source.namespace.get_collection()
    with translate_errors(source.namespace):
        for query_filter in () if source.id_mask_actions else source.build_undated_filters():
            raw_batches: Any = collection.find_raw_batches(query_filter, {"_id": 1}, limit=1)
            if document := b"".join(raw_batches):
                return ExampleId.from_document(document)
    return ExampleId()
