"""The mapping of Datastore keys and property names to MongoDB's `_id` and field names."""

import re
from typing import Any, Final

from mypy_extensions import i64

from xfer_assets.codec.protobuf_wire import WIRE_BYTES, WIRE_GROUP, WIRE_VARINT, WireReader

MAX_DEPTH: Final = 50  # Datastore allows 20
_DOLLAR_PREFIX_PATTERN: Final = re.compile(r"_*\$")
_KEY_FIELD_PATTERN: Final = re.compile(r"_+(id|kind)\Z")
# Percent-encoded in a key: its separators, and the bytes that are not UTF-8.
_KIND_ESCAPE_PATTERN: Final = re.compile(r"[%/:\udc80-\udcff]")
_NAME_ESCAPE_PATTERN: Final = re.compile(r"[%/\udc80-\udcff]|^#")
_NAMESPACE_TAG: Final = 20 << 3 | WIRE_BYTES
_PATH_TAG: Final = 14 << 3 | WIRE_BYTES
_PATH_ELEMENT_TAG: Final = 1 << 3 | WIRE_GROUP
_REFERENCE_ELEMENT_TAG: Final = 14 << 3 | WIRE_GROUP


def parse_key(key_reader: WireReader, is_reference: bool) -> tuple[bytes, bytes | None, bool]:
    """Return the key as `eu:Customer/#42/Order/a17`, its kind, and whether it has an id or a name.

    The key text is unique within a database. The kind is None if the path is empty.
    """
    namespace = b""
    element_readers: list[WireReader] = []
    while key_reader.read_field():
        if key_reader.tag == _NAMESPACE_TAG:
            namespace = key_reader.copy_content()
        elif is_reference and key_reader.tag == _REFERENCE_ELEMENT_TAG:
            element_readers.append(key_reader.open_content())
        elif not is_reference and key_reader.tag == _PATH_TAG:
            path_reader = key_reader.open_content()
            while path_reader.read_field():
                if path_reader.tag == _PATH_ELEMENT_TAG:
                    element_readers.append(path_reader.open_content())
    kind_field_number: i64 = 15 if is_reference else 2  # the id and the name have the next field numbers
    segments: list[bytes] = []
    kind, is_complete = b"", False
    for element_reader in element_readers:
        kind = b""
        key_name: bytes | None = None
        key_id: i64 = 0
        while element_reader.read_field():
            if element_reader.tag == kind_field_number << 3 | WIRE_BYTES:
                kind = element_reader.copy_content()
            elif element_reader.tag == kind_field_number + 1 << 3 | WIRE_VARINT:
                key_id = element_reader.integer
            elif element_reader.tag == kind_field_number + 2 << 3 | WIRE_BYTES:
                key_name = element_reader.copy_content()
        segments.append(_escape_key_component(_KIND_ESCAPE_PATTERN, kind))
        segments.append(
            f"#{key_id}".encode() if key_name is None else _escape_key_component(_NAME_ESCAPE_PATTERN, key_name)
        )
        is_complete = key_name is not None or key_id != 0
    key_text = b"/".join(segments)
    if namespace:
        key_text = _escape_key_component(_KIND_ESCAPE_PATTERN, namespace) + b":" + key_text
    return key_text, kind if element_readers else None, is_complete


def _escape_key_component(escape_pattern: re.Pattern[str], component: bytes) -> bytes:
    for index in range(i64(len(component))):
        if component[index] >= 0x80 or component[index] in (0x23, 0x25, 0x2F, 0x3A):
            return escape_pattern.sub(_percent_encode_match, component.decode(errors="surrogateescape")).encode()
    return component


def _percent_encode_match(match: re.Match[str]) -> str:
    return f"%{ord(match[0]) & 0xFF:02X}"


def convert_field_name(property_name: bytes, has_key: bool) -> bytes:
    """Return the MongoDB field name for `property_name`. If `has_key`, `_id` and `_kind` are reserved."""
    for index in range(i64(len(property_name))):
        if (
            property_name[index] >= 0x80
            or property_name[index] == 0
            or (index == 0 and property_name[index] in (0x24, 0x5F))
        ):
            field_name = property_name.decode(errors="backslashreplace").replace("\0", "\\x00")
            is_reserved = _DOLLAR_PREFIX_PATTERN.match(field_name) or (has_key and _KEY_FIELD_PATTERN.match(field_name))
            return (f"_{field_name}" if is_reserved else field_name).encode()
    return property_name


def nest_dotted_fields(document: dict[bytes, Any]) -> dict[bytes, Any]:
    """Nest each field `a.b` as `b` inside `a`, as Datastore and MongoDB queries interpret it.

    A name is unchanged if it conflicts with another property or has an invalid segment.
    """
    nested_document: dict[bytes, Any] = {}
    for field_name, value in document.items():
        segments = field_name.split(b".", MAX_DEPTH)
        is_literal_name = len(segments) > 1 and (
            b"." in segments[-1]
            or any(not segment or segment.startswith(b"$") for segment in segments)
            or any(b".".join(segments[:depth]) in document for depth in range(1, len(segments)))
        )
        if is_literal_name:
            nested_document[field_name] = value
            continue
        subdocument = nested_document
        for parent_name in segments[:-1]:
            subdocument = subdocument.setdefault(parent_name, {})
        subdocument[segments[-1]] = value
    return nested_document
