"""The documents of a partition whose `_id` was generated from their content."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from bson import ObjectId

from xfer_assets.codec.bson import OBJECT_ID_ELEMENT_PREFIX, encode_document, split_documents
from xfer_assets.stores.mongo.connection import Namespace, translate_errors

_ROW_ID_START = 4 + len(OBJECT_ID_ELEMENT_PREFIX) + 4  # after the document's length and `id_prefix`
_ROW_ID_END = _ROW_ID_START + 8


@dataclass(frozen=True)
class KeylessDocuments:
    """A `KeylessRowStore`. Each `_id` is `id_prefix` followed by the row id."""

    namespace: Namespace
    id_prefix: bytes

    def iter_rows(self, first_id: int, last_id: int) -> Iterator[tuple[int, bytes]]:
        query = {"_id": {"$gte": self._to_object_id(first_id), "$lte": self._to_object_id(last_id)}}
        with translate_errors(self.namespace), self.namespace.get_collection().find_raw_batches(query) as cursor:
            for raw_batch in cursor:
                for document in split_documents(raw_batch):  # type: ignore[arg-type]
                    yield int.from_bytes(document[_ROW_ID_START:_ROW_ID_END]), encode_document(document[_ROW_ID_END:-1])

    def delete_rows(self, row_ids: Iterable[int]) -> None:
        with translate_errors(self.namespace):
            self.namespace.get_collection().delete_many({"_id": {"$in": list(map(self._to_object_id, row_ids))}})

    def _to_object_id(self, row_id: int) -> ObjectId:
        return ObjectId(self.id_prefix + row_id.to_bytes(8))
