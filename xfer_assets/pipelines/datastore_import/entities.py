"""Reads backup shards as BSON, in splits, so that a single large file is also read in parallel."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import NamedTuple, Self

from google.protobuf.message import DecodeError
from isal.isal_zlib import crc32

from xfer_assets.codec.datastore_entities import MAX_KEY_BYTES, EntityConverter
from xfer_assets.engine.batching import batch_by_size
from xfer_assets.engine.progress import record_batch
from xfer_assets.engine.shards import Batch
from xfer_assets.formats import leveldb
from xfer_assets.pipelines.datastore_import.backups import translate_corruption_errors
from xfer_assets.pipelines.datastore_import.proto import get_message_parser
from xfer_assets.stores.objects import FileInfo, prefetch_files

SPLIT_BYTES = 128 * leveldb.BLOCK_BYTES
_CHUNK_BYTES = 128 << 10
_BATCH_BYTES = 2 << 20

_parse_entity, _parse_key = get_message_parser("Entity"), get_message_parser("Key")

type Records = list[tuple[int, bytes]]


class EntityScope(NamedTuple):
    """The unit in which a newer backup supersedes an older one."""

    project: bytes
    database: bytes
    namespace: bytes
    kind: str


@dataclass
class ImportStatistics:
    read_count_by_group: Counter[int] = field(default_factory=Counter)
    written_count_by_kind: Counter[str] = field(default_factory=Counter)
    skipped_kinds: set[str] = field(default_factory=set)

    def merge(self, other_statistics: Self) -> None:
        self.read_count_by_group.update(other_statistics.read_count_by_group)
        self.written_count_by_kind.update(other_statistics.written_count_by_kind)
        self.skipped_kinds |= other_statistics.skipped_kinds


@dataclass(frozen=True)
class KindFilter:
    """Selects the kinds that match `patterns`, except `superseded_scopes`, which a newer backup contains."""

    patterns: tuple[str, ...] = ("*",)
    superseded_scopes: frozenset[EntityScope] = frozenset()

    def matches_kind(self, kind: str) -> bool:
        return any(kind == pattern or fnmatchcase(kind, pattern) for pattern in self.patterns)

    def get_skip_reason(self, scope: EntityScope) -> str | None:
        """Return the reason to skip the entities of `scope`, or None if they are written."""
        if not self.matches_kind(scope.kind):
            return "filtered"
        return "superseded" if scope in self.superseded_scopes else None


@dataclass(frozen=True)
class FileSplit:
    """A block-aligned byte range of `file`, which belongs to the shard group at `group_index`."""

    file: FileInfo
    start_offset: int
    end_offset: int
    group_index: int = 0
    kind_filter: KindFilter = KindFilter()

    def iter_chunks(self, max_rows: int) -> Iterator[Records]:
        chunk: Records = []
        chunk_end_offset = self.start_offset + _CHUNK_BYTES
        for record in leveldb.iter_records(self.file.read, self.start_offset, self.end_offset):
            if chunk and (record[0] + len(record[1]) > chunk_end_offset or len(chunk) == max_rows):
                yield chunk
                chunk, chunk_end_offset = [], record[0] + _CHUNK_BYTES
            chunk.append(record)
        if chunk:
            yield chunk


@dataclass(frozen=True)
class EntityShard:
    splits: tuple[FileSplit, ...]
    max_rows: int = 50_000

    def iter_batches(self) -> Iterator[Batch]:
        counters, statistics = Counter[str](), ImportStatistics()
        documents: list[bytes] = []
        size_bytes = 0
        for encoded_documents in self._iter_encoded_documents(counters, statistics):
            documents += encoded_documents
            size_bytes += sum(map(len, encoded_documents))
            if size_bytes >= _BATCH_BYTES or len(documents) >= self.max_rows:
                record_batch(len(documents), size_bytes)
                yield Batch.from_rows(documents)
                documents, size_bytes = [], 0
        record_batch(len(documents), size_bytes)
        yield Batch.from_rows(documents, dict(counters), statistics)

    def iter_scope_checksums(self) -> Iterator[Counter[EntityScope]]:
        """Yield, for each split, an order-independent checksum of the records of each scope. Decodes only keys."""
        for split in self._prefetch_splits():
            checksums = Counter[EntityScope]()
            with translate_corruption_errors(split.file):
                for chunk in split.iter_chunks(self.max_rows):
                    for scope, (_, record) in zip(_iter_record_scopes(chunk), chunk, strict=True):
                        checksums[scope] += 1 << 64 | crc32(record)  # the high bits count the records
            yield checksums

    def _prefetch_splits(self) -> Iterator[FileSplit]:
        files = prefetch_files([split.file for split in self.splits])
        return (replace(split, file=file) for split, file in zip(self.splits, files, strict=True))

    def _iter_encoded_documents(self, counters: Counter[str], statistics: ImportStatistics) -> Iterator[list[bytes]]:
        for split in self._prefetch_splits():
            with translate_corruption_errors(split.file):
                for chunk in split.iter_chunks(self.max_rows):
                    statistics.read_count_by_group[split.group_index] += len(chunk)
                    records = _filter_records(chunk, split.kind_filter, counters, statistics)
                    yield from _encode_records(records, counters, statistics)


def build_shards(splits: Iterable[FileSplit], max_rows: int = 50_000) -> list[EntityShard]:
    """Group small `splits` into one shard, so that their entities are inserted in one batch."""
    groups = batch_by_size(
        splits, SPLIT_BYTES, lambda split: max(split.end_offset - split.start_offset, leveldb.BLOCK_BYTES)
    )
    return [EntityShard(tuple(group), max_rows) for group in groups]


def split_files(
    files: Iterable[FileInfo], group_index: int = 0, kind_filter: KindFilter | None = None
) -> Iterator[FileSplit]:
    for file in files:
        for start_offset in range(0, file.size_bytes, SPLIT_BYTES):
            yield FileSplit(
                file,
                start_offset,
                min(start_offset + SPLIT_BYTES, file.size_bytes),
                group_index,
                kind_filter or KindFilter(),
            )


def _iter_record_scopes(chunk: Records) -> Iterator[EntityScope]:
    for offset, record in chunk:
        try:
            key = _parse_key(_parse_entity(record).key[:MAX_KEY_BYTES])
            kind = key.path.element[-1].kind.decode(errors="backslashreplace")
        except DecodeError, IndexError:
            raise leveldb.build_corruption_error(offset, "a record is not a Datastore entity") from None
        yield EntityScope(key.app.rpartition(b"~")[2], key.database, key.namespace, kind)  # `s~` denotes a region


def _filter_records(
    chunk: Records, kind_filter: KindFilter, counters: Counter[str], statistics: ImportStatistics
) -> Records:
    if kind_filter == KindFilter():
        return chunk
    scopes, skip_reasons = list(_iter_record_scopes(chunk)), {}
    for scope, record_count in Counter(scopes).items():
        skip_reasons[scope] = skip_reason = kind_filter.get_skip_reason(scope)
        if skip_reason:
            counters[skip_reason] += record_count
            statistics.skipped_kinds.add(scope.kind)
    return [record for record, scope in zip(chunk, scopes, strict=True) if not skip_reasons[scope]]


def _encode_records(chunk: Records, counters: Counter[str], statistics: ImportStatistics) -> Iterator[list[bytes]]:
    converter, documents, kinds, size_bytes = EntityConverter(), [], [], 0
    for offset, record in chunk:
        try:
            document, kind = converter.convert_record(record)
        except ValueError as error:
            raise leveldb.build_corruption_error(offset, error) from None
        documents.append(document)
        kinds.append(kind)
        if (size_bytes := size_bytes + len(document)) >= _BATCH_BYTES:  # decompression can expand a record 1000-fold
            yield documents
            documents, size_bytes = [], 0
    counters.update(converter.counters)
    statistics.written_count_by_kind.update(kinds)
    yield documents
