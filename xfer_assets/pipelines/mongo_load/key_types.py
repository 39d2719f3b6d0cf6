"""Detects row keys whose BSON type differs from the stored keys', so that they would match no document."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from xfer_assets.codec import bson
from xfer_assets.engine.documents import Document
from xfer_assets.engine.retry import retry_transient_errors
from xfer_assets.errors import XferError
from xfer_assets.stores.mongo.connection import Namespace, translate_errors

_SAMPLE_DOCUMENT_COUNT = 1000
_NUMBER_TYPES = {"double", "int", "long", "decimal"}
_TYPE_NAMES = {
    bson.TYPE_STRING: "string",
    bson.TYPE_BINARY: "binData",
    bson.TYPE_OBJECT_ID: "objectId",
    bson.TYPE_BOOLEAN: "bool",
    bson.TYPE_DATE: "date",
    **dict.fromkeys((bson.TYPE_DOUBLE, bson.TYPE_INT32, bson.TYPE_INT64, bson.TYPE_DECIMAL128), "number"),
}
_OBJECT_ID_STRING_BYTES = 29  # the length, 24 digits and a terminator


@dataclass(frozen=True)
class StoredKeyTypes:
    """The types of each key field in a sample of the collection. MongoDB compares all numbers as one type.

    `remaining_filter` selects the documents that `before.remove` does not delete.
    """

    namespace: Namespace
    remaining_filter: Document
    types_by_field: dict[str, set[str]]

    @classmethod
    def from_collection(cls, namespace: Namespace, key_fields: Sequence[str], remaining_filter: Document) -> Self:
        types_by_field = {}
        for field in key_fields:
            stages: list[Document] = [
                {"$match": remaining_filter},
                {"$limit": _SAMPLE_DOCUMENT_COUNT},
                {"$group": {"_id": {"$type": f"${field}"}}},
            ]
            type_names = (group["_id"] for group in namespace.get_collection().aggregate(stages))
            stored_types = {"number" if type_name in _NUMBER_TYPES else type_name for type_name in type_names}
            if stored_types := stored_types.intersection(_TYPE_NAMES.values()):
                types_by_field[field] = stored_types
        return cls(namespace, remaining_filter, types_by_field)

    def validate_batch(self, rows: list[bytes]) -> None:
        """Raise if the keys of `rows` share no type with the stored keys."""
        for field, stored_types in self.types_by_field.items():
            path, row_types = field.encode().split(b"."), set()
            for row in rows:
                bson_type, value_data = bson.find_value(row, path) or (bson.TYPE_NULL, b"")
                row_type = _TYPE_NAMES.get(bson_type)
                # Stored ObjectIds may be generated, so only a 24-character string indicates a type mismatch.
                is_unrelated_id = (
                    field == "_id" and stored_types == {"objectId"} and len(value_data) != _OBJECT_ID_STRING_BYTES
                )
                if row_type is None or row_type in stored_types or is_unrelated_id:
                    break
                row_types.add(row_type)
            else:
                self._require_stored_type(field, sorted(row_types))

    @retry_transient_errors
    def _require_stored_type(self, field: str, row_types: list[str]) -> None:
        with translate_errors(self.namespace):
            if not row_types or self.namespace.get_collection().find_one(
                {field: {"$type": row_types}, **self.remaining_filter}, {"_id": 1}
            ):
                self.types_by_field[field].update(row_types)
                return
        raise XferError(
            f"The key {field!r} is of type {' or '.join(row_types)} in the rows, and of type "
            f"{' or '.join(sorted(self.types_by_field[field]))} in {self.namespace}, so no row would match a document",
            f"Set {field!r} to the stored type in `columns`, or convert the stored keys.",
        )
