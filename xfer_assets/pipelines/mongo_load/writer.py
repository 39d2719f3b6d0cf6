"""Idempotent insert, replace and merge of raw BSON in a user-owned collection."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from struct import Struct
from typing import Any

from bson.raw_bson import RawBSONDocument
from pymongo.errors import WriteError
from pymongo.read_concern import ReadConcern

from xfer_assets.codec import bson
from xfer_assets.codec.bson import (
    TYPE_DOCUMENT,
    build_key_extractor,
    encode_document,
    encode_element,
    iter_elements,
    split_documents,
)
from xfer_assets.codec.schema import RowError
from xfer_assets.engine.documents import ID_KEY, Document
from xfer_assets.engine.shards import Batch
from xfer_assets.errors import TransientError
from xfer_assets.pipelines.mongo_load.key_filters import build_batch_key_filter, build_key_filter, build_key_values
from xfer_assets.stores.mongo.bulk_write import (
    BYPASS_EMPTY_TIMESTAMP_OPTION,
    DUPLICATE_KEY_CODE,
    EMPTY_TIMESTAMP_PATTERN,
    insert_batch,
    update_batch,
)
from xfer_assets.stores.mongo.connection import TRANSIENT_CODES, Namespace, translate_errors

_IMMUTABLE_FIELD_CODE = 66
_SHARD_KEY_UPDATE_CODES = {20, 72}  # IllegalOperation, InvalidOptions
_CROSS_SHARD_ID_ERROR: Document = {"code": DUPLICATE_KEY_CODE, "keyPattern": {"_id": 1}, "errmsg": "_id"}
_ID_ELEMENT_BYTES = 17
_LOOKUP_INTERVAL_BATCHES = 10
_pack_int32 = Struct("<i").pack

type RowsByIndex = dict[int, bytes]  # documents, by their index in the batch


def has_id(document: bytes) -> bool:
    if document[5:9] == b"_id\0":
        return True
    return b"_id\0" in document and bson.find_value(document, [b"_id"]) is not None


def get_has_id_flags(documents: Collection[bytes]) -> list[bool]:
    """Return `has_id` for each of `documents`. A single search covers the common case that none has an `_id`."""
    if b"_id\0" not in b"".join(documents):
        return [False] * len(documents)
    return list(map(has_id, documents))


@dataclass
class CollectionWriter:
    """A row without `_id` is assigned `id_prefix` plus its row id as `_id`, so it cannot be inserted twice.

    `atomic_paths` are the dotted paths that a merge sets as one value; it recurses into other subdocuments.
    """

    namespace: Namespace
    write_mode: str
    key_fields: tuple[str, ...]
    atomic_paths: frozenset[bytes]
    id_prefix: bytes
    was_empty: bool
    is_retry: bool
    collation: Document | None = None
    is_sharded: bool = False
    _batches_until_lookup: int = 0

    def write(self, documents: list[bytes], row_ids: bytes) -> dict[int, RowError]:
        rows = dict(enumerate(documents))
        try:
            return (self._insert_rows if self.write_mode == "insert" else self._upsert_rows)(rows, row_ids)
        except TransientError:
            self.was_empty, self.is_retry = False, True  # some of the batch may have been written
            raise

    def create_resumed_writer(self) -> CollectionWriter:
        return replace(self, was_empty=False, is_retry=True)

    def _insert_rows(self, input_rows: RowsByIndex, row_ids: bytes) -> dict[int, RowError]:
        rows, row_errors = self._add_missing_ids(input_rows, row_ids), {}
        if self.is_retry:
            rows = self._filter_unwritten_rows(rows, input_rows)
        if self.key_fields not in ((), ID_KEY) and not self.was_empty:
            duplicate_error = RowError(", ".join(self.key_fields), "Duplicate key: a stored document has the same key")
            row_errors = dict.fromkeys(self._find_duplicate_indexes(rows, self.key_fields), duplicate_error)
            rows = {index: row for index, row in rows.items() if index not in row_errors}
        write_errors = self._send_inserts(rows)
        if self.is_retry and write_errors:  # a killed run's last batch may have been applied after the lookup
            failed_rows = self._filter_unwritten_rows({index: rows[index] for index in write_errors}, input_rows)
            write_errors = {index: write_errors[index] for index in failed_rows}
        return row_errors | {index: self._to_row_error(write_error) for index, write_error in write_errors.items()}

    def _filter_unwritten_rows(self, rows: RowsByIndex, input_rows: RowsByIndex) -> RowsByIndex:
        """Return the `rows` not yet stored. Match by `_id` if it derives from the content, otherwise by bytes."""
        unwritten_rows = dict(rows)
        for index, stored_document in self._find_existing_documents(rows, ID_KEY):
            if index is None:
                continue
            if not (self.key_fields or has_id(input_rows[index])) or _is_same_document(stored_document, rows[index]):
                del unwritten_rows[index]
        return unwritten_rows

    def _upsert_rows(self, rows: RowsByIndex, row_ids: bytes) -> dict[int, RowError]:
        """Insert new rows, upsert changed rows and skip the rest: an insert costs a fifth of an upsert."""
        write_errors = dict.fromkeys(self._find_id_conflicts(rows), _CROSS_SHARD_ID_ERROR)
        if write_errors:
            rows = {index: row for index, row in rows.items() if index not in write_errors}
        new_rows, changed_rows = (rows, {}) if self.was_empty else self._classify_rows(rows)
        write_errors |= self._send_inserts(
            new_rows if self.key_fields == ID_KEY else self._add_missing_ids(new_rows, row_ids)
        )
        for index in [
            index
            for index, write_error in write_errors.items()
            if write_error["code"] == DUPLICATE_KEY_CODE
            and (self.key_fields == ID_KEY or write_error is not _CROSS_SHARD_ID_ERROR)
        ]:
            changed_rows[index] = rows[index]
            del write_errors[index]
        statements = {index: self._build_update_statement(row) for index, row in changed_rows.items()}
        for index, write_error in self._send_command(update_batch, statements, changed_rows).items():
            changes_shard_key = self.is_sharded and write_error["code"] in _SHARD_KEY_UPDATE_CODES
            if final_error := self._send_retryable_update(statements[index]) if changes_shard_key else write_error:
                write_errors[index] = final_error
        return {index: self._to_row_error(write_error) for index, write_error in write_errors.items()}

    def _send_inserts(self, rows: RowsByIndex) -> dict[int, Document]:
        """Insert `rows`. The `_id` index of a sharded collection is unique only within a shard, so query it first."""
        write_errors: dict[int, Document] = {}
        if self.is_sharded and not (self.was_empty and self.key_fields in ((), ID_KEY)):
            write_errors = dict.fromkeys(self._find_duplicate_indexes(rows, ID_KEY), _CROSS_SHARD_ID_ERROR)
            rows = {index: row for index, row in rows.items() if index not in write_errors}
        return write_errors | self._send_command(insert_batch, rows)

    def _find_id_conflicts(self, rows: RowsByIndex) -> list[int]:
        """Return the indexes of the rows whose `_id` is stored with another key in a sharded collection."""
        if not self.is_sharded or self.key_fields == ID_KEY:
            return []
        extract_keys = build_key_extractor(self.key_fields)
        matches = self._find_existing_documents({index: row for index, row in rows.items() if has_id(row)}, ID_KEY)
        return [
            index
            for index, stored_document in matches
            if index is not None and extract_keys([stored_document]) != extract_keys([rows[index]])
        ]

    def _send_retryable_update(self, statement: bytes) -> Document | None:
        """Run `statement` alone as a retryable write, as a change of shard key requires. Return its write error."""
        statement_fields, collection = RawBSONDocument(statement), self.namespace.get_collection()
        update_document = collection.update_one if self.write_mode == "merge" else collection.replace_one
        with translate_errors(self.namespace):
            try:
                update_document(statement_fields["q"], statement_fields["u"], upsert=True)
            except WriteError as error:
                if error.code in TRANSIENT_CODES:
                    raise
                return dict(error.details or {})
        return None

    def _find_duplicate_indexes(self, rows: RowsByIndex, key_fields: tuple[str, ...]) -> set[int]:
        """Return the indexes of the rows whose `key_fields` equal those of a stored document or of an earlier row."""
        stored_documents = [document for _, document in self._find_existing_documents(rows, key_fields)]
        indexes, documents = [-1] * len(stored_documents) + list(rows), [*stored_documents, *rows.values()]
        if not (self.collation and rows):
            first_indexes = dict(
                zip(reversed(build_key_extractor(key_fields)(documents)), reversed(indexes), strict=True)
            )
            return rows.keys() - first_indexes.values()
        keys = [
            {"index": index, "key": RawBSONDocument(build_key_values(document, key_fields))}
            for index, document in zip(indexes, documents, strict=True)
        ]
        stages: list[Document] = [
            {"$documents": {"$literal": keys}},
            {"$group": {"_id": "$key", "index": {"$min": "$index"}}},
            {"$unset": "_id"},
        ]
        with translate_errors(self.namespace):
            groups = self.namespace.db.aggregate(stages, collation=self.collation)
            return rows.keys() - {group["index"] for group in groups}

    def _classify_rows(self, rows: RowsByIndex) -> tuple[RowsByIndex, RowsByIndex]:
        """Return the rows known to be new and the rows to upsert. Omit rows that are stored unchanged."""
        self._batches_until_lookup -= 1
        if self.collation or len(self.key_fields) > 1 or self._batches_until_lookup > 0:
            return {}, rows
        new_rows, changed_rows = dict(rows), {}
        for index, stored_document in self._find_existing_documents(rows, self.key_fields):
            if index is None:  # the key matched an array element, so only an upsert can resolve it
                return {}, rows
            new_rows.pop(index, None)
            if not _is_same_document(stored_document, rows[index]):
                changed_rows[index] = rows[index]
        if len(changed_rows) > 0.8 * len(rows):  # the lookup avoided too few upserts
            self._batches_until_lookup = _LOOKUP_INTERVAL_BATCHES
        return new_rows, changed_rows

    def _find_existing_documents(
        self, rows: RowsByIndex, key_fields: tuple[str, ...]
    ) -> Iterator[tuple[int | None, bytes]]:
        """Yield the row index and the stored document for each match of `rows` on `key_fields`."""
        if not rows:
            return
        extract_keys, documents = build_key_extractor(key_fields), list(rows.values())
        row_indexes_by_key = dict(zip(extract_keys(documents), rows, strict=True))
        collection = self.namespace.get_collection()
        if self.is_retry and collection.write_concern.document["w"] == "majority":
            # A row of a failed attempt may yet be rolled back, so it must not count as written.
            collection = collection.with_options(read_concern=ReadConcern("majority"))
        query = RawBSONDocument(build_batch_key_filter(documents, key_fields))
        with translate_errors(self.namespace), collection.find_raw_batches(query, batch_size=len(rows) + 1) as cursor:
            for raw_batch in cursor:
                matches = split_documents(raw_batch)  # type: ignore[arg-type]
                yield from zip(map(row_indexes_by_key.get, extract_keys(matches)), matches, strict=True)

    def _add_missing_ids(self, rows: RowsByIndex, row_ids: bytes) -> RowsByIndex:
        element_prefix = bson.OBJECT_ID_ELEMENT_PREFIX + self.id_prefix
        return {
            index: row
            if row_has_id
            else _pack_int32(len(row) + _ID_ELEMENT_BYTES)
            + element_prefix
            + row_ids[8 * index : 8 * index + 8]
            + row[4:]
            for (index, row), row_has_id in zip(rows.items(), get_has_id_flags(rows.values()), strict=True)
        }

    def _build_update_statement(self, row: bytes) -> bytes:
        update = row
        if self.collation and self.key_fields == ID_KEY:  # the stored _id is immutable, and may differ in letter case
            row_with_id_first = bson.move_id_first(row)
            update = encode_document(row_with_id_first[next(iter_elements(row_with_id_first))[3] : -1])
        if self.write_mode == "merge":
            update = encode_document(b"\3$set\0" + encode_document(b"".join(self._iter_assignments(update, b""))))
        return encode_document(b"\3q\0%b\3u\0%b\x08upsert\0\1" % (build_key_filter(row, self.key_fields), update))

    def _iter_assignments(self, document: bytes, prefix: bytes) -> Iterator[bytes]:
        for field_name, bson_type, start_offset, end_offset in iter_elements(document):
            path, value_data = prefix + field_name, document[start_offset:end_offset]
            child_names = [element[0] for element in iter_elements(value_data)] if bson_type == TYPE_DOCUMENT else []
            if child_names and path not in self.atomic_paths and all(map(is_literal_field_name, child_names)):
                yield from self._iter_assignments(value_data, path + b".")
            else:
                yield encode_element(path, (bson_type, value_data))

    def _send_command(
        self, command: Any, operations: dict[int, bytes], rows: RowsByIndex | None = None
    ) -> dict[int, Document]:
        """Send `operations`, which are documents to insert or update statements for `rows`. Return the write errors."""
        batch_data = b"".join(operations.values())
        options = {}
        if _has_empty_timestamp(batch_data, rows or operations):
            options[BYPASS_EMPTY_TIMESTAMP_OPTION] = True
        write_errors = command(self.namespace, Batch(batch_data, len(operations)), **options)
        indexes = list(operations) if write_errors else []
        return {indexes[write_error["index"]]: write_error for write_error in write_errors}

    def _to_row_error(self, write_error: Document) -> RowError:
        code, message = write_error["code"], write_error.get("errmsg", "")[:500]
        if code == DUPLICATE_KEY_CODE:
            column = ", ".join(write_error.get("keyPattern", ()))
            return RowError(column, f"Duplicate key: a stored document has the same key ({message or code})")
        if code == _IMMUTABLE_FIELD_CODE and self.key_fields != ID_KEY:
            return RowError(
                "_id",
                f"The stored document with this {', '.join(self.key_fields)} has another _id, which "
                "cannot change (immutable field '_id' was altered). Omit _id from `columns`, or "
                "set `key: [_id]`. A string never equals an ObjectId",
            )
        return RowError("", f"MongoDB rejected the document: {message or f'error {code}'}")


def is_literal_field_name(field_name: bytes) -> bool:
    """Return whether an update interprets `field_name` as a field name, not as an operator or a path."""
    return bool(field_name) and not field_name.startswith(b"$") and b"." not in field_name


def _is_same_document(stored_document: bytes, row: bytes) -> bool:
    """Return whether `stored_document` equals `row`. The server moves `_id` first, and retains it if `row` has none."""
    if stored_document == row:
        return True
    if has_id(row):
        return stored_document == bson.move_id_first(row)
    return stored_document[next(iter_elements(stored_document))[3] :] == row[4:]


def _has_empty_timestamp(batch_data: bytes, rows: RowsByIndex) -> bool:
    return bool(EMPTY_TIMESTAMP_PATTERN.search(batch_data)) and any(
        bson_type == bson.TYPE_TIMESTAMP and not any(row[start_offset:end_offset])
        for row in filter(EMPTY_TIMESTAMP_PATTERN.search, rows.values())
        for _, bson_type, start_offset, end_offset in iter_elements(row)
    )
