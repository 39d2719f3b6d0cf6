"""Ensures that a read without a snapshot returns each document exactly once.

A scan of an index on a mutable field repeats or misses a document whose key changes during the scan. A key
change removes an index entry, which the storage engine counts, so a scan is valid if that counter did not change.
Otherwise the documents are read in `_id` order, which is immutable, at the cost of a collection scan.
"""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, Self

from pymongo import ReadPreference
from pymongo.errors import OperationFailure

from xfer_assets.engine.documents import Document
from xfer_assets.engine.stream import ReadPlan
from xfer_assets.errors import XferError
from xfer_assets.stores.mongo.connection import TRANSIENT_CODES, Namespace

_SEARCH_OPERATORS = {"$text", "$geoNear", "$search", "$vectorSearch"}
# If True, read plans are split by `_id`, never by date.
is_id_order_required = ContextVar("is_id_order_required", default=False)


class UnstableScanError(XferError):
    """The snapshot of a date range expired while dates were updated.

    A plan that is created while `is_id_order_required` is True does not raise this error.
    """


def retry_in_id_order[R](
    consume_plan: Callable[[ReadPlan], R], plan: ReadPlan, create_plan: Callable[[], ReadPlan]
) -> R:
    """Return `consume_plan(plan)`. After an `UnstableScanError`, retry with `create_plan()`, split by `_id`."""
    try:
        return consume_plan(plan)
    except UnstableScanError:
        with is_id_order_required.set(True):
            plan = create_plan()
    return consume_plan(plan)


def has_search_operator(condition: Any) -> bool:
    """Return whether `condition` has an operator that selects its own index, and so allows no hint."""
    if isinstance(condition, list):
        return any(map(has_search_operator, condition))
    return isinstance(condition, dict) and (
        not _SEARCH_OPERATORS.isdisjoint(condition) or has_search_operator(list(condition.values()))
    )


@dataclass(frozen=True)
class ScanGuard:
    """Detects key changes in the index `index_name` since `record_baseline`.

    If `index_name` is None, it detects them in every index. `stable_hint` selects an immutable order.
    """

    namespace: Namespace
    stable_hint: Document
    index_name: str | None = None
    baseline: list[Document] | None = None

    @classmethod
    def create_for_collection(
        cls, namespace: Namespace, collection_info: Document, index_name: str | None
    ) -> Self | None:
        """Return the guard of `namespace`, or of its base collection if it is a view; None if no hint can apply."""
        base_namespace, base_info, view_stages = namespace.resolve_view(collection_info)
        if not base_info or base_info["type"] != "collection" or has_search_operator(view_stages):
            return None
        has_natural_order = base_info["options"].keys() & {"capped", "clusteredIndex"}
        return cls(base_namespace, {"$natural" if has_natural_order else "_id": 1}, index_name)

    def record_baseline(self) -> Self:
        return replace(self, baseline=self._read_removal_counts())

    def is_unchanged(self) -> bool:
        return self.baseline is not None and self._read_removal_counts() == self.baseline

    def _read_removal_counts(self) -> list[Document] | None:
        """Return the key removal count of each shard and index, or None if they are unavailable."""
        if self.namespace.db.read_preference != ReadPreference.PRIMARY:  # each command may reach another member
            return None
        stages: list[Document] = [
            {"$collStats": {"storageStats": {}}},
            {"$project": {"host": 1, "index": {"$objectToArray": "$storageStats.indexDetails"}}},
            {"$unwind": "$index"},
            {"$project": {"host": 1, "name": "$index.k", "count": "$index.v.cursor.remove calls"}},
            {"$match": {"name": self.index_name} if self.index_name else {}},
            {"$sort": {"host": 1, "name": 1}},
        ]
        try:
            removal_counts = list(self.namespace.get_collection().aggregate(stages))
        except OperationFailure as error:
            if error.code in TRANSIENT_CODES:
                raise
            return None
        return removal_counts if removal_counts and all("count" in entry for entry in removal_counts) else None
