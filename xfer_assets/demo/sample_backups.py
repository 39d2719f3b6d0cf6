"""Generator of sample Datastore backups in the layout of a managed export."""

import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from xfer_assets.engine.documents import EPOCH
from xfer_assets.formats import leveldb
from xfer_assets.formats.leveldb import BLOCK_BYTES, HEADER_STRUCT
from xfer_assets.stores.objects import StoragePath

type FilesByPath = dict[str, bytes]  # file contents, in the order in which Google writes them
_APP_ID = "s~sample"


@dataclass(frozen=True)
class Key:
    """A Datastore key. `path` alternates kinds with ids or names."""

    path: tuple[str | int, ...]
    namespace: str = ""


@dataclass(frozen=True)
class GeoPoint:
    latitude: float
    longitude: float


@dataclass(frozen=True)
class RawValue:
    """A Datastore `meaning` code and encoded protobuf fields, for values with no Python equivalent."""

    meaning: int
    value: bytes
    meaning_uri: str = ""


def _encode_varint(number: int) -> bytes:
    number &= (1 << 64) - 1
    varint_bytes = bytearray()
    while number > 127:
        varint_bytes.append(number & 127 | 128)
        number >>= 7
    varint_bytes.append(number)
    return bytes(varint_bytes)


def encode_field(field_number: int, field_value: int | float | str | bytes) -> bytes:
    """Encode `field_value` as the protobuf field `field_number`."""
    if isinstance(field_value, int):
        return _encode_varint(field_number << 3) + _encode_varint(field_value)
    if isinstance(field_value, float):
        return _encode_varint(field_number << 3 | 1) + struct.pack("<d", field_value)
    payload = field_value.encode(errors="surrogateescape") if isinstance(field_value, str) else field_value
    return _encode_varint(field_number << 3 | 2) + _encode_varint(len(payload)) + payload


def encode_group(field_number: int, content: bytes) -> bytes:
    return _encode_varint(field_number << 3 | 3) + content + _encode_varint(field_number << 3 | 4)


def _encode_key_path(key: Key, field_number: int) -> bytes:
    return b"".join(
        encode_group(
            field_number,
            encode_field(field_number + 1, kind)
            + encode_field(field_number + 2 + isinstance(id_or_name, str), id_or_name),
        )
        for kind, id_or_name in zip(key.path[::2], key.path[1::2], strict=True)
    )


def _encode_namespace(key: Key) -> bytes:
    return encode_field(20, key.namespace) if key.namespace else b""


def to_epoch_microseconds(timestamp: datetime) -> int:
    return (timestamp - EPOCH) // timedelta(microseconds=1)


def _to_raw_value(property_value: Any) -> RawValue:
    match property_value:
        case str():
            return RawValue(0, encode_field(3, property_value))
        case bool():
            return RawValue(0, encode_field(2, property_value))
        case int():
            return RawValue(0, encode_field(1, property_value))
        case float():
            return RawValue(0, encode_field(4, property_value))
        case datetime():
            return RawValue(7, encode_field(1, to_epoch_microseconds(property_value)))
        case bytes():
            return RawValue(14, encode_field(3, property_value))
        case dict():
            return RawValue(19, encode_field(3, encode_entity(Key(()), property_value)))
        case GeoPoint():
            return RawValue(
                9, encode_group(5, encode_field(6, property_value.latitude) + encode_field(7, property_value.longitude))
            )
        case Key():
            return RawValue(
                0,
                encode_group(
                    12,
                    encode_field(13, _APP_ID)
                    + _encode_key_path(property_value, 14)
                    + _encode_namespace(property_value),
                ),
            )
        case RawValue():
            return property_value
    return RawValue(24 if property_value == [] else 0, b"")


def encode_properties(properties: Mapping[str, Any], field_number: int = 14) -> bytes:
    """Encode `properties` as indexed properties (`field_number` 14) or unindexed properties (15)."""
    encoded_properties = []
    for property_name, property_value in properties.items():
        is_array = isinstance(property_value, list) and bool(property_value)
        for raw_value in map(_to_raw_value, property_value if is_array else [property_value]):
            meaning_fields = encode_field(1, raw_value.meaning) if raw_value.meaning else b""
            meaning_fields += encode_field(2, raw_value.meaning_uri) if raw_value.meaning_uri else b""
            value_fields = encode_field(3, property_name) + encode_field(4, is_array) + encode_field(5, raw_value.value)
            encoded_properties.append(encode_field(field_number, meaning_fields + value_fields))
    return b"".join(encoded_properties)


def encode_entity(key: Key, properties: Mapping[str, Any]) -> bytes:
    reference = encode_field(13, _APP_ID) + encode_field(14, _encode_key_path(key, 1)) + _encode_namespace(key)
    entity_group = _encode_key_path(Key(key.path[:2]), 1)
    return encode_field(13, reference) + encode_properties(properties) + encode_field(16, entity_group)


def iter_log_fragments(records: Iterable[bytes], is_padded: bool = True) -> Iterator[bytes]:
    """Yield the fragments and block padding of a LevelDB log that contains `records`."""
    remaining_bytes = BLOCK_BYTES
    for record in records:
        offset, is_first_fragment, is_last_fragment = 0, True, False
        while not is_last_fragment:
            if remaining_bytes < HEADER_STRUCT.size:
                yield bytes(remaining_bytes)
                remaining_bytes = BLOCK_BYTES
            fragment = record[offset : offset + remaining_bytes - HEADER_STRUCT.size]
            offset, remaining_bytes = offset + len(fragment), remaining_bytes - HEADER_STRUCT.size - len(fragment)
            is_last_fragment = offset == len(record)
            fragment_types = (
                (leveldb.FRAGMENT_FIRST, leveldb.FRAGMENT_FULL)
                if is_first_fragment
                else (leveldb.FRAGMENT_MIDDLE, leveldb.FRAGMENT_LAST)
            )
            fragment_type, is_first_fragment = fragment_types[is_last_fragment], False
            checksum = leveldb.compute_checksum(bytes([fragment_type]) + fragment)
            yield HEADER_STRUCT.pack(checksum, len(fragment), fragment_type) + fragment
    if is_padded:
        yield bytes(remaining_bytes % BLOCK_BYTES)


def encode_log(records: Iterable[bytes], is_padded: bool = True) -> bytes:
    return b"".join(iter_log_fragments(records, is_padded))


def encode_export_metadata(start_time: datetime, kind: str, shard_paths: Iterable[str]) -> bytes:
    backup_info = encode_field(1, "export_entities") + encode_field(2, to_epoch_microseconds(start_time))
    return encode_field(1, backup_info) + encode_field(
        2, encode_field(1, kind) + b"".join(encode_field(2, shard_path) for shard_path in shard_paths)
    )


def encode_overall_metadata(outputs: Iterable[tuple[str, int, int]]) -> bytes:
    """Encode the overall export metadata from `outputs`: (metadata path, entity count, size in bytes) tuples."""
    entries = (
        encode_field(1, encode_field(2, path) + encode_field(3, entity_count) + encode_field(4, size_bytes))
        for path, entity_count, size_bytes in outputs
    )
    return encode_log([b"3", b"".join(entries)], is_padded=False)


def build_managed_export(
    entities_by_kind: Mapping[str, Sequence[bytes]], start_time: datetime, shard_count: int = 2
) -> FilesByPath:
    """Return the files of a managed export of `entities_by_kind`. The kind `__all__` denotes an unfiltered export."""
    files: FilesByPath = {}
    outputs = []
    shard_names = [f"output-{index}" for index in range(shard_count)]
    for kind, entities in entities_by_kind.items():
        kind_label = "all_kinds" if kind == "__all__" else f"kind_{kind}"
        directory = f"all_namespaces/{kind_label}"
        files |= {
            f"{directory}/{shard_name}": encode_log(entities[index::shard_count])
            for index, shard_name in enumerate(shard_names)
        }
        metadata_path = f"{directory}/all_namespaces_{kind_label}.export_metadata"
        files[metadata_path] = encode_export_metadata(start_time, kind, shard_names)
        outputs.append((metadata_path, len(entities), sum(map(len, entities))))
    return files | {"export.overall_export_metadata": encode_overall_metadata(outputs)}


def write_files(directory: StoragePath, files: FilesByPath) -> None:
    for path, content in files.items():
        (directory / path).write(content)
