"""Serialization of the values that steps exchange through a work directory.

Other users may be able to write to a shared directory, so its files contain only data: built-in values, paths
without client options, and the fields of this package's dataclasses. Decoding imports no module, and resolves no
function. A file contains the length of a JSON tree, the tree, and the byte strings that it refers to by offset.
"""

import io
import json
import pickle
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from datetime import date, datetime
from itertools import accumulate, pairwise
from typing import Any

import bson
import numpy as np

from xfer_assets.engine.documents import CODEC_OPTIONS
from xfer_assets.errors import XferError
from xfer_assets.stores.objects.base import StoragePath
from xfer_assets.stores.objects.temporary import TemporaryPath

type PathResolver = Callable[[str], StoragePath]

_ALLOWED_MODULE_PREFIXES = tuple(
    f"xfer_assets.{package}."
    for package in (
        "codec",
        "engine",
        "formats",
        "stores",
        "pipelines.load",
        "pipelines.mongo_load",
        "pipelines.simpledb_load",
    )
)
_JSON_TYPES = {type(None), bool, int, float, str}
_SEQUENCE_TYPES: dict[str, Any] = {cls.__name__: cls for cls in (list, tuple, set, frozenset)}
_MAPPING_TYPES: dict[str, Any] = {cls.__name__: cls for cls in (dict, Counter)}
_DATE_TYPES: dict[str, Any] = {cls.__name__: cls for cls in (date, datetime)}
_LENGTH_BYTES = 8


def serialize_value(value: Any, directory: StoragePath) -> bytes:
    """Serialize `value` for a file in `directory`. A private temporary directory uses pickle, which is faster."""
    if isinstance(directory, TemporaryPath):
        return pickle.dumps(value)
    encoder = _Encoder()
    tree = json.dumps(encoder.encode_value(value), separators=(",", ":")).encode()
    return b"".join([len(tree).to_bytes(_LENGTH_BYTES), tree, encoder.payload.getbuffer()])


def deserialize_value(file_content: bytes, directory: StoragePath, resolve_path: PathResolver | None = None) -> Any:
    """Decode `file_content`, which `serialize_value` created for `directory`.

    `resolve_path` is required if the value contains a `StoragePath`.
    """
    if isinstance(directory, TemporaryPath):
        return pickle.loads(file_content)
    tree_end = _LENGTH_BYTES + int.from_bytes(file_content[:_LENGTH_BYTES])
    try:
        return _Decoder(file_content[tree_end:], resolve_path).decode_node(
            json.loads(file_content[_LENGTH_BYTES:tree_end])
        )
    except (ValueError, TypeError, LookupError, EOFError, RecursionError, bson.errors.BSONError) as error:
        raise XferError(
            f"A work file in {directory} is invalid: {str(error)[:200]}",
            "Check that all hosts run the same version and that only the pipeline writes to that directory. "
            "Rerun the partition.",
        ) from None


def write_value(path: StoragePath, value: Any) -> None:
    """Write `value` to the file `path`. A temporary file is streamed, so that large rows are not copied."""
    if isinstance(path, TemporaryPath):
        with open(path.path, "wb") as file:
            pickle.dump(value, file)
    else:
        path.write(serialize_value(value, path.parent))


def read_value(path: StoragePath) -> Any:
    """Read the value that `write_value` wrote to `path`. It must not contain a `StoragePath`."""
    if isinstance(path, TemporaryPath):
        with open(path.path, "rb") as file:
            return pickle.load(file)
    return deserialize_value(path.read(), path.parent)


def _get_field_names(record_type: Any) -> list[str]:
    """Return the field names of an allowed dataclass or named tuple. Raise TypeError for any other type."""
    if isinstance(record_type, type) and record_type.__module__.startswith(_ALLOWED_MODULE_PREFIXES):
        if is_dataclass(record_type) and not issubclass(record_type, StoragePath):
            return [field.name for field in fields(record_type) if field.init]
        if issubclass(record_type, tuple):
            return list(record_type._fields)  # type: ignore[attr-defined]
    raise TypeError(f"{record_type!r} is not an allowed record type")


class _Encoder:
    """Converts a value to a tree, in which each list is a tag followed by its arguments."""

    def __init__(self) -> None:
        self.payload = io.BytesIO()

    def encode_value(self, value: Any) -> Any:
        value_type = type(value)
        type_name = value_type.__name__
        if value_type in _JSON_TYPES:
            return value
        if value_type is bytes:
            return ["bytes", self.payload.tell(), self.payload.write(value)]
        if value_type is list and set(map(type, value)) == {bytes}:  # avoids one call per row
            return ["bytes_list", self.encode_value(b"".join(value)), list(map(len, value))]
        if _SEQUENCE_TYPES.get(type_name) is value_type:
            return [type_name, *map(self.encode_value, value)]
        if _MAPPING_TYPES.get(type_name) is value_type:
            return [type_name, self.encode_value(list(value)), self.encode_value(list(value.values()))]
        if _DATE_TYPES.get(type_name) is value_type:
            return [type_name, value.isoformat()]
        if value_type is range:
            return [type_name, value.start, value.stop, value.step]
        if value_type is np.ndarray:
            np.save(buffer := io.BytesIO(), value, allow_pickle=False)
            return [type_name, self.encode_value(buffer.getvalue())]
        if isinstance(value, StoragePath):
            return ["path", str(value)]
        if value_type.__module__.startswith("xfer_assets."):
            arguments = {field_name: getattr(value, field_name) for field_name in _get_field_names(value_type)}
            return ["record", value_type.__module__, type_name, self.encode_value(arguments)]
        return ["bson", self.encode_value(bson.encode({"value": value}, codec_options=CODEC_OPTIONS))]


class _Decoder:
    def __init__(self, payload: bytes, resolve_path: PathResolver | None) -> None:
        self._payload, self._resolve_path = payload, resolve_path

    def decode_node(self, node: Any) -> Any:
        match node:
            case None | int() | float() | str():
                return node
            case ["bytes", int(offset), int(length)] if offset + length <= len(self._payload):
                return self._payload[offset : offset + length]
            case ["bytes_list", joined_node, lengths]:
                joined_bytes = self.decode_node(joined_node)
                offsets = accumulate(lengths, initial=0)
                return [joined_bytes[start_offset:end_offset] for start_offset, end_offset in pairwise(offsets)]
            case [tag, *element_nodes] if tag in _SEQUENCE_TYPES:
                return _SEQUENCE_TYPES[tag](map(self.decode_node, element_nodes))
            case [tag, keys_node, values_node] if tag in _MAPPING_TYPES:
                return _MAPPING_TYPES[tag](
                    dict(zip(self.decode_node(keys_node), self.decode_node(values_node), strict=True))
                )
            case [tag, iso_text] if tag in _DATE_TYPES:
                return _DATE_TYPES[tag].fromisoformat(iso_text)
            case ["range", start, stop, step]:
                return range(start, stop, step)
            case ["ndarray", bytes_node]:
                return np.lib.format.read_array(io.BytesIO(self.decode_node(bytes_node)), allow_pickle=False)
            case ["path", str(url)] if self._resolve_path:
                return self._resolve_path(url)
            case ["record", str(module), str(class_name), fields_node] if module.startswith(_ALLOWED_MODULE_PREFIXES):
                record_type = vars(sys.modules[module])[class_name]
                _get_field_names(record_type)
                return record_type(**self.decode_node(fields_node))
            case ["bson", bytes_node]:
                return bson.decode(self.decode_node(bytes_node), CODEC_OPTIONS)["value"]
        raise ValueError(f"unsupported node {str(node)[:100]}")
