"""The fields of a converted row with their types, for display."""

from collections.abc import Iterator
from typing import NamedTuple

from xfer_assets.codec.bson import TYPE_ARRAY, TYPE_DOCUMENT, TYPE_REGEX, TYPE_TIMESTAMP, iter_elements
from xfer_assets.codec.json_encoder import ExtendedJsonEncoder
from xfer_assets.formats.preview import TYPE_NAMES

_TYPE_NAMES = TYPE_NAMES | {TYPE_REGEX: "regex", TYPE_TIMESTAMP: "timestamp"}


class FieldPreview(NamedTuple):
    path: str
    type_name: str
    value_json: str


def iter_field_previews(document: bytes, prefix: str = "") -> Iterator[FieldPreview]:
    """Yield the fields of `document`, and those of its subdocuments by dotted path."""
    for field_name, bson_type, start_offset, end_offset in iter_elements(document):
        path, value_data = prefix + field_name.decode(errors="backslashreplace"), document[start_offset:end_offset]
        if bson_type == TYPE_DOCUMENT and (child_previews := list(iter_field_previews(value_data, f"{path}."))):
            yield from child_previews
            continue
        type_name = _get_type_name(bson_type)
        if bson_type == TYPE_ARRAY and (
            item_types := dict.fromkeys(element[1] for element in iter_elements(value_data))
        ):
            type_name += f" of {' or '.join(map(_get_type_name, item_types))}"
        yield FieldPreview(path, type_name, ExtendedJsonEncoder("plain").encode_value((bson_type, value_data)).decode())


def _get_type_name(bson_type: int) -> str:
    return _TYPE_NAMES.get(bson_type, f"BSON type {bson_type}")
