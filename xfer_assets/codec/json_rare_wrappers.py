"""Convert the Extended JSON wrappers with multiple members or a non-string value. `json_wrappers` converts the rest."""

import json
import re
from base64 import b64decode
from operator import itemgetter
from struct import pack
from typing import Any

from xfer_assets.codec import bson
from xfer_assets.codec.bson import BsonValue

_match_uuid = re.compile(r"[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}").fullmatch
_match_subtype = re.compile(r"[0-9a-fA-F]{1,2}").fullmatch
_match_object_id = re.compile(r"[0-9a-fA-F]{24}").fullmatch


def _flatten_members(members: list[tuple[str, Any]]) -> tuple[Any, ...]:
    members.sort(key=itemgetter(0))
    return tuple(part for key, value in members for part in (key, None if type(value) is list else value))


_decode_json = json.JSONDecoder(object_pairs_hook=_flatten_members).decode


def parse_members(object_json: bytes) -> tuple[Any, ...]:
    """Parse `object_json` to alternating sorted keys and values, for pattern matching. An array becomes None."""
    members: tuple[Any, ...] = _decode_json(object_json.decode())
    return members


def encode_v2_wrapper(members: tuple[Any, ...], scope: bytes) -> BsonValue | None:
    """Convert `members`, or return None if it is not a v2 wrapper. `scope` is the BSON of `$scope`, or empty."""
    match members:
        case "$binary", ("base64", str(base64_text), "subType", str(subtype)):
            return _encode_binary(base64_text, subtype)
        case "$regularExpression", ("options", str(options), "pattern", str(pattern)):
            return _encode_regex(pattern, options)
        case "$timestamp", ("i", increment, "t", seconds) if all(
            type(part) is int and 0 <= part < 1 << 32 for part in (increment, seconds)
        ):
            return bson.TYPE_TIMESTAMP, pack("<II", increment, seconds)
        case "$dbPointer", ("$id", ("$oid", str(id_hex)), "$ref", str(collection)) if _match_object_id(id_hex):
            return bson.TYPE_DB_POINTER, bson.encode_string(collection)[1] + bytes.fromhex(id_hex)
        case "$code", str(code), "$scope", tuple() if scope:
            body = bson.encode_string(code)[1] + scope
            return bson.TYPE_CODE_WITH_SCOPE, pack("<i", len(body) + 4) + body
        case "$minKey" | "$maxKey" as key, 1 as marker if type(marker) is int:
            return bson.TYPE_MIN_KEY if key == "$minKey" else bson.TYPE_MAX_KEY, b""
        case "$undefined", True:
            return bson.TYPE_UNDEFINED, b""
    return None


def encode_legacy_wrapper(members: tuple[Any, ...]) -> BsonValue | None:
    """Convert a legacy type wrapper, which the encoder never emits. Return None if `members` is not one."""
    match members:
        case "$date", milliseconds if type(milliseconds) is int:
            return bson.TYPE_DATE, pack("<q", milliseconds)
        case "$binary", str(base64_text), "$type", str(subtype):
            return _encode_binary(base64_text, subtype)
        case "$options", str(options), "$regex", str(pattern):
            return _encode_regex(pattern, options)
        case "$uuid", str(uuid_text) if _match_uuid(uuid_text):
            return bson.TYPE_BINARY, b"\x10\0\0\0\x04" + bytes.fromhex(uuid_text.replace("-", ""))
    return None


def _encode_binary(base64_text: str, subtype: str) -> BsonValue:
    if not _match_subtype(subtype):
        raise ValueError(f"the subtype {subtype[:20]!r} must be one or two hexadecimal digits")
    return bson.TYPE_BINARY, bson.encode_binary(b64decode(base64_text, validate=True), int(subtype, 16))


def _encode_regex(pattern: str, options: str) -> BsonValue:
    if "\0" in pattern + options:
        raise ValueError("a regex pattern or its options cannot contain a NUL character")
    return bson.TYPE_REGEX, f"{pattern}\0{''.join(sorted(options))}\0".encode()
