"""Handling, in a rerun, of the stored documents that the new read did not return."""

from dataclasses import dataclass
from typing import Any

from bson import Timestamp

from xfer_assets.codec.bson import split_documents
from xfer_assets.datasets.merge import extract_keys
from xfer_assets.engine.shards import Batch
from xfer_assets.formats.example_id import ExampleId
from xfer_assets.stores.mongo.change_stream import build_id_filter
from xfer_assets.stores.mongo.connection import Namespace, translate_errors


@dataclass(frozen=True)
class DeletedDocumentHandler:
    """Omits the documents that still exist in `namespace`, and counts the deleted ones in the counter `counter_name`.

    Attributes:
        namespace: The source collection. If None, every document is treated as deleted.
        cluster_time: The time of the new read. The lookup must not read an earlier state, as on a lagging secondary.
        should_write: Whether the deleted documents are written.
    """

    namespace: Namespace | None
    cluster_time: Timestamp | None
    counter_name: str
    should_write: bool

    def __call__(self, documents: list[bytes]) -> Batch:
        if self.namespace:
            existing_keys = self._find_existing_keys(self.namespace, documents)
            keys = extract_keys(documents)
            documents = [document for document, key in zip(documents, keys, strict=True) if key not in existing_keys]
        counters = {self.counter_name: len(documents)}
        if not (documents and self.should_write):
            return Batch(b"", 0, counters)
        return Batch(b"".join(documents), len(documents), counters, ExampleId.from_document(documents[0]))

    def _find_existing_keys(self, namespace: Namespace, documents: list[bytes]) -> set[bytes]:
        stages: list[Any] = [{"$match": build_id_filter(documents)}, {"$project": {"_id": 1}}]
        options: dict[str, Any] = {}
        if self.cluster_time:
            options["readConcern"] = {"level": "local", "afterClusterTime": self.cluster_time}
        with translate_errors(namespace), namespace.get_collection().aggregate_raw_batches(stages, **options) as cursor:
            return {key for raw_batch in cursor for key in extract_keys(split_documents(raw_batch))}  # type: ignore[arg-type]
