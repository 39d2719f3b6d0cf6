"""Drop or hash fields of BSON documents, in one pass over the bytes."""

import hashlib
from collections.abc import Mapping
from typing import Final, Literal, final

from librt.strings import BytesWriter, write_i32_le
from mypy_extensions import i64

from xfer_assets.codec.bson import (
    TYPE_ARRAY,
    TYPE_DOCUMENT,
    TYPE_NULL,
    TYPE_STRING,
    check_depth,
    find_cstring_end,
    find_document_end,
    find_value_end,
    matches_slice,
    set_length,
)
from xfer_assets.codec.json_encoder import ExtendedJsonEncoder
from xfer_assets.codec.text_writers import write_hex
from xfer_assets.errors import XferError, get_required_env

type MaskAction = Literal["drop", "hash"]
type Mask = Mapping[str, MaskAction]  # by dotted path; no path is a prefix of another

MASK_KEY_ENV: Final = "XFER_MASK_KEY"
_HMAC_BLOCK_BYTES: Final = 64
_DIGEST_BYTES: Final = 32


def read_mask_key() -> bytes:
    mask_key: str = get_required_env(
        MASK_KEY_ENV, f"{MASK_KEY_ENV}=$(openssl rand -hex 32), and store it: `mask` requires it"
    )
    return mask_key.encode(errors="surrogateescape")


def mask_batch(bson_data: bytes, mask: Mask) -> bytes:
    """Apply `mask` to the concatenated documents in `bson_data`. The `hash` action reads its key from the environment.

    It is not idempotent: a hash would be hashed again.
    """
    masker, output = _Masker(read_mask_key() if "hash" in mask.values() else b""), BytesWriter()
    root = _PathNode(b"")
    for path, action in mask.items():
        root.add_path(path.encode().split(b"."), path, action)
    offset: i64 = 0
    while offset < len(bson_data):
        end = find_document_end(bson_data, offset, len(bson_data))
        masker.write_container(output, bson_data, offset, end, root, False, 1)
        offset = end
    return output.getvalue()


@final
class _PathNode:
    """A field name in the tree of masked paths. A leaf has a `path`."""

    def __init__(self, field_name: bytes) -> None:
        self.name = field_name
        self.children: list[_PathNode] = []
        self.path = ""
        self.is_dropped = False
        self.is_hashed = False

    def add_path(self, segments: list[bytes], path: str, action: MaskAction) -> None:
        if not segments:
            self.path, self.is_dropped, self.is_hashed = path, action == "drop", action == "hash"
        for segment_count in range(1, len(segments) + 1):  # a field name can contain dots
            field_name = b".".join(segments[:segment_count])
            child = self.find_child(field_name, 0, len(field_name))
            if child is None:
                child = _PathNode(field_name)
                self.children.append(child)
            child.add_path(segments[segment_count:], path, action)

    def find_child(self, buffer: bytes, start: i64, end: i64) -> "_PathNode | None":  # noqa: UP037
        for child in self.children:
            if matches_slice(buffer, start, end, child.name):
                return child
        return None


@final
class _Masker:
    def __init__(self, mask_key: bytes) -> None:
        # HMAC (RFC 2104) from copies of the two keyed states, which is faster than the hmac module.
        key_block = (hashlib.sha256(mask_key).digest() if len(mask_key) > _HMAC_BLOCK_BYTES else mask_key).ljust(
            _HMAC_BLOCK_BYTES, b"\0"
        )
        self._copy_inner_hash = hashlib.sha256(bytes([byte ^ 0x36 for byte in key_block])).copy
        self._copy_outer_hash = hashlib.sha256(bytes([byte ^ 0x5C for byte in key_block])).copy
        self._encoder = ExtendedJsonEncoder("canonical")

    def write_container(
        self, output: BytesWriter, buffer: bytes, start: i64, end: i64, node: _PathNode, is_array: bool, depth: i64
    ) -> None:
        """Write the document or array at `start`. In an array, `node` applies to every element."""
        check_depth(depth, start)
        length_offset: i64 = len(output)
        offset, limit = start + 4, end - 1
        copy_start = start  # unchanged elements are copied together
        while offset < limit:
            element_start = offset
            bson_type: i64 = buffer[offset]
            value_start = find_cstring_end(buffer, offset + 1, limit)
            offset = find_value_end(buffer, bson_type, value_start, limit)
            child = node if is_array else node.find_child(buffer, element_start + 1, value_start - 1)
            if child is None:
                continue
            if child.is_dropped:
                output.write(buffer[copy_start:element_start])
            elif bson_type == TYPE_ARRAY or (bson_type == TYPE_DOCUMENT and not child.is_hashed):
                output.write(buffer[copy_start:value_start])
                self.write_container(output, buffer, value_start, offset, child, bson_type == TYPE_ARRAY, depth + 1)
            elif child.is_hashed and bson_type != TYPE_NULL:
                output.write(buffer[copy_start:value_start])
                output[len(output) - (value_start - element_start)] = TYPE_STRING
                if bson_type == TYPE_STRING:
                    self._write_hash(output, buffer[value_start + 4 : offset - 1])
                else:
                    self._write_hash(output, self._encode_json(bson_type, buffer[value_start:offset], child.path))
            else:
                continue
            copy_start = offset
        output.write(buffer[copy_start:end])
        set_length(output, length_offset, len(output) - length_offset)

    def _write_hash(self, output: BytesWriter, message: bytes) -> None:
        inner_hash, outer_hash = self._copy_inner_hash(), self._copy_outer_hash()
        inner_hash.update(message)
        outer_hash.update(inner_hash.digest())
        write_i32_le(output, 2 * _DIGEST_BYTES + 1)
        write_hex(output, outer_hash.digest(), 0, _DIGEST_BYTES)
        output.append(0)

    def _encode_json(self, bson_type: int, value_bytes: bytes, path: str) -> bytes:
        try:
            return self._encoder.encode_value((bson_type, value_bytes))
        except XferError:
            pass  # its message can quote the value, so it must not become the context of the next error
        raise XferError(
            f"A value of {path!r} contains invalid UTF-8 or BSON, so it cannot be encoded for hashing",
            "Fix the value in the source, or set its `mask` to drop.",
        )
