"""A state backend that stores named text records in a MongoDB collection, with compare-and-set."""

from dataclasses import dataclass

from pymongo.collection import Collection
from pymongo.errors import DuplicateKeyError

from xfer_assets.engine.documents import Document
from xfer_assets.stores.mongo.connection import Namespace, translate_errors


@dataclass(frozen=True)
class MongoStateBackend:
    """The state records of `namespace`, stored in `state_collection` of the same database."""

    namespace: Namespace
    state_collection: str

    def __str__(self) -> str:
        return str(self.namespace)

    def get_state(self, record_name: str) -> str | None:
        with translate_errors(self):
            record = self._get_collection().find_one(self._build_filter(record_name))
        return record["text"] if record else None

    def compare_and_set(self, record_name: str, serialized_state: str, expected: str | None) -> bool:
        with translate_errors(self):
            collection, query = self._get_collection(), self._build_filter(record_name)
            if expected is not None:
                update_result = collection.update_one(query | {"text": expected}, {"$set": {"text": serialized_state}})
                return update_result.matched_count == 1
            try:
                return collection.insert_one(query | {"text": serialized_state}).acknowledged
            except DuplicateKeyError:
                return False

    def _get_collection(self) -> Collection[Document]:
        return self.namespace.pin_to_primary().db[self.state_collection]

    def _build_filter(self, record_name: str) -> Document:
        return {"_id": {"collection": self.namespace.collection, "record": record_name}}
