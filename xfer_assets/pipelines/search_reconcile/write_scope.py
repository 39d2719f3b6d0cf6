"""The fields that a repair may write, so that it neither exposes new fields nor erases indexed ones."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import orjson

from xfer_assets.formats.dynamo_json import DynamoItem, ItemKey
from xfer_assets.pipelines.search_reconcile.field_tree import (
    FieldTree,
    collect_field_tree,
    get_subtree,
    merge_trees,
    select_paths,
)
from xfer_assets.pipelines.search_reconcile.fingerprint import (
    compute_fingerprint,
    is_fingerprint_match,
    normalize_number,
)

MAX_KEY_PREFIXES = 1000  # above this count, the prefixes are assumed to be values and not item types
_KEY_PREFIX_PATTERN = re.compile(r"[A-Za-z_]{2,}+#")  # as in USER#123, the convention of single-table design
_ABSENT: Any = object()


class UnsafeWriteError(Exception):
    """One document cannot be written safely. The message is the `reason` of its row."""


def find_key_prefixes(document_ids: Iterable[str]) -> set[str]:
    joined_ids = "\n".join(document_ids)
    return set(_KEY_PREFIX_PATTERN.findall(joined_ids)) if "#" in joined_ids else set()


@dataclass(frozen=True)
class WriteScope:
    """The limits on the writes of a repair.

    Attributes:
        writable_fields: The paths that some document has, or that are listed in `repair_fields` or `compare`.
        table_fields: The paths that are replicated from the table. A document's other paths were added by the feed.
        unreadable_fields: The paths that the index stores but omits from `_source`.
        indexed_attributes: The attributes of items that are in the index. None disables the check.
        indexed_key_prefixes: The key prefixes in the index's ids. None disables the check.
    """

    writable_fields: FieldTree
    table_fields: FieldTree
    unreadable_fields: list[str]
    indexed_attributes: frozenset[str] | None
    indexed_key_prefixes: list[str] | None

    def validate_item_type(self, document_id: str, key: ItemKey, item: DynamoItem) -> None:
        """Raise if `item`, which has no document, may be of a type that the feed does not index."""
        hint = "so the feed may exclude such items. Set item_filter to select the items that the index must contain"
        if self.indexed_key_prefixes is not None:
            for prefix in (match[0] for key_value in key.values() if (match := _KEY_PREFIX_PATTERN.match(key_value))):
                if prefix in document_id and not any(
                    indexed_prefix.endswith(prefix) for indexed_prefix in self.indexed_key_prefixes
                ):
                    raise UnsafeWriteError(f"No document id has the key prefix {prefix!r}, {hint}")
        if self.indexed_attributes is not None:
            for attribute_name in sorted(item.keys() - self.indexed_attributes - key.keys()):
                if get_subtree(self.writable_fields, attribute_name) is None:
                    raise UnsafeWriteError(f"No sampled item of the index has the attribute {attribute_name!r}, {hint}")

    def build_source(self, expected: dict[str, Any], actual: dict[str, Any] | None) -> dict[str, Any]:
        """Return the writable fields of `expected`, with the fields that the feed added to `actual`."""
        if actual is None:
            source: dict[str, Any] = select_paths(expected, self.writable_fields)
            if not source:
                raise UnsafeWriteError("The index contains none of the item's fields. List them in repair_fields")
        else:
            # The feed may have added a field to this document after the scan.
            writable_fields = merge_trees(self.writable_fields, collect_field_tree([actual]))
            source = _merge_values(select_paths(expected, writable_fields), actual, self.table_fields, [])
        return source

    def validate_replacement(self) -> None:
        if self.unreadable_fields:
            raise UnsafeWriteError(
                f"The index omits {', '.join(self.unreadable_fields)} from _source, so replacing the document "
                "would erase data. If the items have those fields, list them in repair_fields"
            )


def _merge_values(expected: Any, actual: Any, table_fields: FieldTree, path: list[str]) -> Any:
    if type(expected) is dict and type(actual) is dict:
        merged_fields = dict(expected)
        for field_name, actual_child in actual.items():
            if (subtree := get_subtree(table_fields, field_name)) is None:
                merged_fields.setdefault(field_name, actual_child)
            elif (
                merged_child := _merge_values(
                    expected.get(field_name, _ABSENT), actual_child, subtree, [*path, field_name]
                )
            ) is not _ABSENT:
                merged_fields[field_name] = merged_child
        return merged_fields
    replicated_value = select_paths(actual, table_fields)
    if replicated_value == actual:
        return expected
    if expected is not _ABSENT and is_content_equal(expected, replicated_value):
        return actual
    raise UnsafeWriteError(
        f"The feed added fields inside {'.'.join(path)!r}, and replacing that value would erase them. "
        "To replace it anyway, list it in repair_fields"
    )


def is_content_equal(expected: Any, actual: Any) -> bool:
    """Compare `expected` and `actual` by fingerprint. Numbers are `orjson.Fragment`; sets in `expected` are tuples."""
    return is_fingerprint_match(*(compute_fingerprint({"": _normalize_numbers(value)}) for value in (expected, actual)))


def _normalize_numbers(json_value: Any) -> Any:
    if type(json_value) is dict:
        return {field_name: _normalize_numbers(child) for field_name, child in json_value.items()}
    if type(json_value) in (list, tuple):
        return type(json_value)(map(_normalize_numbers, json_value))
    return normalize_number(orjson.dumps(json_value).decode()) if type(json_value) is orjson.Fragment else json_value
