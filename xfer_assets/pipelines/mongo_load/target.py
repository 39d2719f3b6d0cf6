"""A MongoDB collection as the target of a load."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, time
from typing import Any, Literal

from bson.raw_bson import RawBSONDocument
from pymongo.collection import Collection

from xfer_assets.codec.bson import build_key_extractor, iter_elements
from xfer_assets.codec.schema import MAX_DOCUMENT_BYTES, RowError, parse_field_paths
from xfer_assets.engine.date_template import has_date_placeholder
from xfer_assets.engine.documents import ID_KEY, Document
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.engine.progress import ExecutionLimits
from xfer_assets.engine.stream import ReadPlan
from xfer_assets.errors import XferError
from xfer_assets.pipelines.load.target import LoadTarget
from xfer_assets.pipelines.mongo_load.key_filters import build_batch_key_filter
from xfer_assets.pipelines.mongo_load.key_types import StoredKeyTypes
from xfer_assets.pipelines.mongo_load.keyless_rows import KeylessDocuments
from xfer_assets.pipelines.mongo_load.writer import (
    CollectionWriter,
    get_has_id_flags,
    is_literal_field_name,
)
from xfer_assets.stores.mongo.connection import Namespace, translate_errors
from xfer_assets.stores.mongo.query import to_bson, validate_filter_types
from xfer_assets.stores.mongo.ranges import get_min_object_id
from xfer_assets.stores.mongo.reader import CollectionReader
from xfer_assets.stores.mongo.sharding import is_sharded
from xfer_assets.stores.mongo.stable_scan import has_search_operator
from xfer_assets.stores.mongo.state import MongoStateBackend

STATE_COLLECTION_NAME = "_xfer_loads"
# The time of day in generated ObjectIds. It is independent of `timezone`, and is within the partition date in all
# time zones from UTC-10 to UTC+13.
_OBJECT_ID_TIME = time(10, tzinfo=UTC)

WriteMode = Literal["insert", "replace", "merge"]


def build_removal_filter(template: Any, partition: DailyPartition) -> Document:
    """Return `template` as a filter, with {day} and {next_day} rendered and Extended JSON decoded."""
    query: Document = to_bson(partition.render_template(template), partition.timezone)
    return query


def _get_id_prefix(partition: DailyPartition) -> bytes:
    return get_min_object_id(datetime.combine(partition.date, _OBJECT_ID_TIME)).binary[:4]


@dataclass(frozen=True)
class MongoTarget(LoadTarget):
    """`field_names` are the column names, if any. `removal_template` is the `before.remove` filter template."""

    namespace: Namespace
    write_mode: WriteMode = "insert"
    field_names: tuple[str, ...] = ()
    should_drop: bool = False
    removal_template: Document | None = None

    def __str__(self) -> str:
        return str(self.namespace)

    @property
    def last_write_wins(self) -> bool:
        return self.write_mode != "insert"

    @property
    def is_order_sensitive(self) -> bool:
        return self.last_write_wins or self.removes_other_partitions

    @property
    def removes_other_partitions(self) -> bool:
        return self.deletes_before_load and not has_date_placeholder(self.removal_template)

    @property
    def deletes_before_load(self) -> bool:
        return self.should_drop or self.removal_template is not None

    @property
    def is_dropped_before_load(self) -> bool:
        return self.should_drop

    def extract_keys(self, documents: list[bytes]) -> Sequence[bytes | RowError | None]:
        """Return the key of each document. If `key_fields` is empty, the key is the document's `_id`, if any."""
        keys: list[bytes | RowError | None]
        if self.key_fields or all(has_id_flags := get_has_id_flags(documents)):
            keys = list(build_key_extractor(self.key_fields or ID_KEY)(documents))
        else:
            extract_ids = build_key_extractor(ID_KEY)
            keys = [
                extract_ids([document])[0] if has_id else None
                for document, has_id in zip(documents, has_id_flags, strict=True)
            ]
        if max(map(len, documents), default=0) > MAX_DOCUMENT_BYTES:
            for index, document in enumerate(documents):
                if len(document) > MAX_DOCUMENT_BYTES:
                    keys[index] = RowError("", f"The document has {len(document):,} bytes, over MongoDB's 16 MiB limit")
        has_dotted_field = any(
            len(path) == 1
            for path in parse_field_paths(field_name for field_name in self.field_names if "." in field_name)
        )
        if self.last_write_wins and (has_dotted_field or not self.field_names):
            for index, document in enumerate(documents):
                if self.write_mode == "merge" or b"$" in document:
                    keys[index] = self._find_field_name_error(document) or keys[index]
        return keys

    def _find_field_name_error(self, document: bytes) -> RowError | None:
        for field_name, *_ in iter_elements(document):
            if field_name.startswith(b"$") or (self.write_mode == "merge" and not is_literal_field_name(field_name)):
                reason = (
                    f"With `write_mode: {self.write_mode}`, MongoDB would interpret the name as an operator or a path"
                )
                return RowError(field_name.decode(errors="backslashreplace"), reason)
        return None

    def _open_collection(self) -> Collection[Document]:
        return self.namespace.pin_to_primary().get_collection()

    def is_empty(self) -> bool:
        collection_type = (self.namespace.find_collection_info() or {}).get("type", "collection")
        if collection_type != "collection":
            raise XferError(f"{self} is a {collection_type}", "Set `destination` to a regular collection.")
        with translate_errors(self):
            return self._open_collection().find_one({}, {"_id": 1}) is None

    def has_rows_to_delete(self, partition: DailyPartition) -> bool:
        return self.deletes_before_load and self._has_match(
            build_removal_filter(self.removal_template or {}, partition)
        )

    def has_any_key(self, documents: list[bytes]) -> bool:
        return self._has_match(RawBSONDocument(build_batch_key_filter(documents, self.key_fields or ID_KEY)))

    def _has_match(self, query: Mapping[str, Any]) -> bool:
        with translate_errors(self):
            return self._open_collection().find_one(query, {"_id": 1}) is not None

    def create_row_validator(self, partition: DailyPartition) -> Callable[[list[bytes]], None] | None:
        if self.should_drop:
            return None
        query = build_removal_filter(self.removal_template or {}, partition)
        # $text has no negation.
        remaining_filter = {"$nor": [query]} if query and not has_search_operator(query) else {}
        namespace = self.namespace.pin_to_primary()
        with translate_errors(self):
            key_types = StoredKeyTypes.from_collection(namespace, self.key_fields or ID_KEY, remaining_filter)
        return key_types.validate_batch

    def open_keyless_rows(self, partition: DailyPartition) -> KeylessDocuments | None:
        if self.key_fields or "_id" in self.field_names:
            return None
        return KeylessDocuments(self.namespace.pin_to_primary(), _get_id_prefix(partition))

    def prepare_writer(self, partition: DailyPartition, is_retry: bool) -> CollectionWriter:
        namespace, collection = self.namespace.pin_to_primary(), self._open_collection()
        with translate_errors(self):
            is_target_sharded = is_sharded(namespace)
            if self.should_drop and is_target_sharded:  # a drop would discard the shard key, zones and chunks
                collection.delete_many({})
            elif self.should_drop:
                collection.drop()
            if self.removal_template:
                query = build_removal_filter(self.removal_template, partition)
                validate_filter_types(collection, query)
                collection.delete_many(query)
            if self.key_fields and not self._has_key_index(collection):
                index_name = f"xfer_key_{'_'.join(self.key_fields)}"
                namespace.create_indexes([{"key": dict.fromkeys(self.key_fields, 1), "name": index_name}])
            collation = collection.options().get("collation")
            # Under a collation two keys with different bytes may be equal on the server.
            was_empty = self.is_empty() and not collation
        atomic_paths = frozenset(path.encode() for path in (*ID_KEY, *self.key_fields, *self.field_names))
        id_prefix = _get_id_prefix(partition)
        is_retry = is_retry and not self.should_drop
        return CollectionWriter(
            namespace,
            self.write_mode,
            self.key_fields,
            atomic_paths,
            id_prefix,
            was_empty,
            is_retry,
            collation,
            is_target_sharded,
        )

    def requires_serial_writes(self) -> bool:
        return "collation" in (self.namespace.find_collection_info() or {}).get("options", {})

    def _has_key_index(self, collection: Collection[Document]) -> bool:
        """Return whether an index supports lookups by `key_fields` without a collection scan."""
        if "_id" in self.key_fields:
            return True
        collation = collection.options().get("collation")
        for index in collection.list_indexes():
            index_fields = [
                field_name if direction not in ("text", "2d", "2dsphere") else ""
                for field_name, direction in index["key"].items()
            ]
            is_usable = not (index.get("hidden") or index.get("partialFilterExpression"))
            is_selective = set(index_fields[: len(self.key_fields)]) == set(self.key_fields) or (
                index.get("unique") and set(index_fields) <= set(self.key_fields)
            )
            if is_usable and is_selective and index.get("collation") == collation:
                return True
        return False

    def create_state_backend(self) -> MongoStateBackend:
        return MongoStateBackend(self.namespace, STATE_COLLECTION_NAME)

    def create_read_plan(self, partition: DailyPartition) -> ReadPlan:
        return CollectionReader(self.namespace.pin_to_primary()).create_read_plan(partition, ExecutionLimits())
