"""Conversion between item keys and document ids."""

import re
from base64 import b64decode, b64encode
from collections.abc import Iterator, Sequence

from xfer_assets.errors import XferError, suggest_names
from xfer_assets.formats.dynamo_json import (
    DynamoItem,
    ItemKey,
    KeySchema,
    canonicalize_number,
    parse_normalized_decimal,
)

PLACEHOLDER_PATTERN = re.compile(r"\{([^{}]+)\}")
_NUMBER_PATTERN = re.compile(r"-?[0-9]+(\.[0-9]+)?")


class IdTemplate:
    """If `template` is None, ids follow AWS Data Prepper: the partition key, or an unescaped `partition|sort`."""

    def __init__(self, key_schema: KeySchema, template: str | None) -> None:
        self.key_schema, key_names = key_schema, list(key_schema)
        default_parts = ["", key_names[0], "|", key_names[1], ""] if len(key_names) == 2 else ["", key_names[0], ""]
        # Even indexes contain literal text, and odd indexes contain attribute names.
        self._template_parts = PLACEHOLDER_PATTERN.split(template) if template else default_parts
        for attribute_name in self._template_parts[1::2]:
            if attribute_name not in key_schema:
                raise XferError(
                    f"`id`={template!r} references {attribute_name!r}, which is not in the table's key",
                    suggest_names(attribute_name, key_names),
                )
        self._render_template = "".join(
            f"{{{key_names.index(part)}}}" if index % 2 else part.replace("{", "{{").replace("}", "}}")
            for index, part in enumerate(self._template_parts)
        ).format

    @property
    def is_collision_possible(self) -> bool:
        return len(self.key_schema) == 2

    def extract_key_values(self, item: DynamoItem) -> list[str]:
        """Return the key values of `item` as strings, in schema order."""
        return [
            canonicalize_number(item[attribute_name]["N"])
            if attribute_type == "N"
            else item[attribute_name][attribute_type]
            for attribute_name, attribute_type in self.key_schema.items()
        ]

    def format_id(self, key_values: Sequence[str]) -> str:
        return self._render_template(*key_values)

    def parse_keys(self, document_id: str) -> list[ItemKey]:
        """Return every key that maps to `document_id`, without the attributes that the template omits."""
        keys = _iter_template_matches(self._template_parts, document_id, {})
        return [key for key in keys if all(self.is_valid_key_value(*attribute) for attribute in key.items())]

    def is_valid_key_value(self, attribute_name: str, key_value: str) -> bool:
        """Return True if `key_value` is a valid, canonical DynamoDB value for the key attribute `attribute_name`."""
        if self.key_schema[attribute_name] == "N":
            if not _NUMBER_PATTERN.fullmatch(key_value) or canonicalize_number(key_value) != key_value:
                return False
            number = parse_normalized_decimal(key_value)
            return len(number.as_tuple().digits) <= 38 and -130 <= number.adjusted() <= 125
        if self.key_schema[attribute_name] == "B":
            try:
                return bool(key_value) and b64encode(b64decode(key_value)).decode() == key_value
            except ValueError:
                return False
        return bool(key_value)


def _iter_template_matches(parts: list[str], id_suffix: str, bound_values: ItemKey) -> Iterator[ItemKey]:
    """Yield every match of `id_suffix` against `parts`: `a#b#c` matches `{x}#{y}` twice."""
    if not id_suffix.startswith(parts[0]):
        return
    id_suffix = id_suffix[len(parts[0]) :]
    if len(parts) == 1:
        if not id_suffix:
            yield bound_values
    elif (attribute_name := parts[1]) in bound_values:
        yield from _iter_template_matches(
            [bound_values[attribute_name] + parts[2], *parts[3:]], id_suffix, bound_values
        )
    else:
        for end_offset in range(1, len(id_suffix) + 1):
            if id_suffix.startswith(parts[2], end_offset) and (
                parts[2] or len(parts) > 3 or end_offset == len(id_suffix)
            ):
                yield from _iter_template_matches(
                    parts[2:], id_suffix[end_offset:], {**bound_values, attribute_name: id_suffix[:end_offset]}
                )
