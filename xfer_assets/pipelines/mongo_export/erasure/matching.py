"""The worker code of an erasure's search. Its objects are pickled to files, so they contain only hashes of values."""

import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path

import numpy as np
from xxhash import xxh3_128_digest

from xfer_assets.codec.bson import (
    TYPE_ARRAY,
    TYPE_DOCUMENT,
    TYPE_STRING,
    BsonValue,
    encode_document,
    encode_element,
    find_value,
    iter_elements,
    normalize_key,
    split_documents,
)
from xfer_assets.codec.masking import Mask, mask_batch
from xfer_assets.datasets.merge import extract_keys
from xfer_assets.engine.key_hashes import Array, hash_keys
from xfer_assets.engine.shards import Shard
from xfer_assets.formats.bson import to_batch
from xfer_assets.formats.ndjson import NdjsonFormat

ID_HASH_TYPE = "S16"

# Returns one flag per document.
type DocumentSelector = Callable[[list[bytes]], list[bool]]


def _iter_values(value: BsonValue, path_segments: Sequence[bytes]) -> Iterator[BsonValue]:
    """Yield the values at `path_segments` within `value`, including those in arrays.

    An array at the end of the path is yielded before its elements.
    """
    bson_type, value_data = value
    if not path_segments:
        yield value
    if bson_type == TYPE_ARRAY:
        for _, element_type, start_offset, end_offset in iter_elements(value_data):
            yield from _iter_values((element_type, value_data[start_offset:end_offset]), path_segments)
    elif bson_type == TYPE_DOCUMENT:
        for segment_count in range(1, len(path_segments) + 1):  # a stored name can contain dots
            if child_value := find_value(value_data, [b".".join(path_segments[:segment_count])]):
                yield from _iter_values(child_value, path_segments[segment_count:])


def has_path(document: bytes, path: str) -> bool:
    return any(_iter_values((TYPE_DOCUMENT, document), path.encode().split(b".")))


def _normalize_string_key(bson_type: int, value_data: bytes) -> bytes:
    if (key := normalize_key(bson_type, value_data))[0] != TYPE_STRING:
        return key
    return unicodedata.normalize("NFC", key[5:-1].decode(errors="replace")).strip().casefold().encode()


def hash_values(document: bytes, path: str, should_normalize: bool = False) -> list[bytes]:
    """Return a hash of each scalar at `path`. Equal numbers of different types have one hash.

    With `should_normalize`, strings that differ only in case, surrounding whitespace or Unicode normalization also have
    one hash.
    """
    compute_key = _normalize_string_key if should_normalize else normalize_key
    values = _iter_values((TYPE_DOCUMENT, document), path.encode().split(b"."))
    return [xxh3_128_digest(compute_key(*value)) for value in values if value[0] not in (TYPE_DOCUMENT, TYPE_ARRAY)]


def convert_to_plain_json(bson_data: bytes) -> bytes:
    """Return the documents of `bson_data` as they are read from plain JSON, where ids and dates are strings."""
    file_format = NdjsonFormat("plain")
    return file_format.decode(file_format.encode(to_batch(bson_data)).data).data


@dataclass(frozen=True)
class ValueSelector:
    """Selects the documents that have, at every path of `hashes_by_path`, a value with one of that path's hashes."""

    hashes_by_path: Mapping[str, frozenset[bytes]]
    should_normalize: bool = False

    def __call__(self, documents: list[bytes]) -> list[bool]:
        selection_flags = [True] * len(documents)
        for path, hashes in self.hashes_by_path.items():
            selection_flags = [
                is_selected and not hashes.isdisjoint(hash_values(document, path, self.should_normalize))
                for is_selected, document in zip(selection_flags, documents, strict=True)
            ]
        return selection_flags


@dataclass(frozen=True)
class PathSelector:
    """Selects the documents that have any of `paths`."""

    paths: Sequence[str]

    def __call__(self, documents: list[bytes]) -> list[bool]:
        return [any(has_path(document, path) for path in self.paths) for document in documents]


@dataclass(frozen=True)
class IdHasher:
    """Hashes `_id` so that it is comparable between partitions.

    Attributes:
        mask: The `hash` entries for `_id` that other partitions were stored with, and this one was not.
        is_plain_json: Whether any partition stores an ObjectId as a string.
    """

    mask: Mask
    is_plain_json: bool

    def hash_ids(self, documents: list[bytes]) -> Array:
        """Return the `_id` hash of each of `documents`, or an empty string for a document without `_id`."""
        if self.mask or self.is_plain_json:
            id_values = (find_value(document, [b"_id"]) for document in documents)
            bson_data = b"".join(
                encode_document(encode_element(b"_id", id_value) if id_value else b"") for id_value in id_values
            )
            bson_data = mask_batch(bson_data, self.mask)
            documents = split_documents(convert_to_plain_json(bson_data) if self.is_plain_json else bson_data)
        keys = extract_keys(documents)
        return np.where(list(map(bool, keys)), hash_keys(keys).reshape(-1).view(ID_HASH_TYPE), b"")


@dataclass(frozen=True)
class VersionSelector:
    """Selects the other versions of the matching documents.

    Those are the documents that `match_selector` does not select, and whose `_id` hash is in the sorted array in the
    file `ids_path`.
    """

    match_selector: DocumentSelector
    id_hasher: IdHasher
    ids_path: Path

    def __call__(self, documents: list[bytes]) -> list[bool]:
        sorted_id_hashes, hashes = np.memmap(self.ids_path, ID_HASH_TYPE, "r"), self.id_hasher.hash_ids(documents)
        selection_flags = sorted_id_hashes.take(sorted_id_hashes.searchsorted(hashes), mode="clip") == hashes
        indexes = np.flatnonzero(selection_flags)
        selection_flags[indexes] = np.logical_not(self.match_selector([documents[index] for index in indexes]))
        return list(selection_flags.tolist())


@dataclass
class ScanResult:
    match_count: int = 0
    found_paths: set[str] = field(default_factory=set)
    id_hashes: bytearray = field(default_factory=bytearray)  # of the matches
    value_hashes: set[tuple[str, bytes]] = field(default_factory=set)  # of the matches, with their paths
    has_similar_match: bool = False

    def add_result(self, other_result: ScanResult) -> None:
        self.match_count += other_result.match_count
        self.found_paths |= other_result.found_paths
        self.id_hashes += other_result.id_hashes
        self.value_hashes |= other_result.value_hashes
        self.has_similar_match |= other_result.has_similar_match


@dataclass(frozen=True)
class ScanTask:
    """Counts the documents that `selector` selects, and finds the `paths` that satisfy `is_path_found` in a document.

    `similar_selector` selects a superset of the matches. Any other document in it sets `has_similar_match`.
    """

    selector: DocumentSelector
    paths: Sequence[str] = ()
    is_path_found: Callable[[bytes, str], object] = has_path
    id_hasher: IdHasher | None = None
    similar_selector: DocumentSelector | None = None

    def __call__(self, shard: Shard) -> Iterator[ScanResult]:
        scan_result = ScanResult()
        for batch in shard.iter_batches():
            documents = split_documents(batch.data)
            for path in set(self.paths) - scan_result.found_paths:
                if any(self.is_path_found(document, path) for document in documents):
                    scan_result.found_paths.add(path)
            if self.similar_selector:
                documents = list(compress(documents, self.similar_selector(documents)))
            matches = list(compress(documents, self.selector(documents)))
            if self.similar_selector:
                scan_result.has_similar_match |= len(documents) > len(matches)
                scan_result.value_hashes.update(
                    (path, digest) for path in self.paths for match in matches for digest in hash_values(match, path)
                )
            scan_result.match_count += len(matches)
            if matches and self.id_hasher:
                scan_result.id_hashes += self.id_hasher.hash_ids(matches).tobytes()
        yield scan_result
