"""Mergeable field statistics, and `merge_schema`, the only operation that changes a schema."""

import re
from dataclasses import dataclass, field, replace

from xfer_assets.codec.column_types import (
    ARRAY,
    DECIMAL,
    DOUBLE,
    FINE_DECIMAL,
    JSON,
    LONG,
    NULL,
    RESCUED_COLUMN,
    STRUCT,
    ColumnType,
    Field,
)
from xfer_assets.codec.field_profiler import MAX_NESTED_FIELDS, MAX_TOP_LEVEL_FIELDS, FieldProfiler
from xfer_assets.errors import XferError

_DECIMAL_CLASSES = frozenset({"decimal", "fine_decimal", "large_decimal"})
# In widening order.
_VALUE_CLASSES_BY_NUMBER_TYPE = {
    LONG: {"integer", "large_integer"},
    DOUBLE: {"integer", "short_double", "double"},
    DECIMAL: {"integer", "large_integer", "short_double", "decimal", "large_decimal"},
    FINE_DECIMAL: {"integer", "large_integer", "short_double", "decimal", "fine_decimal"},
}
_VALUE_CLASSES_BY_TYPE = {
    **_VALUE_CLASSES_BY_NUMBER_TYPE,
    **{type_name: {type_name} for type_name in ("bool", "date", "string", "objectid", "uuid", ARRAY)},
    STRUCT: {"document"},
}
_MIN_COMPATIBLE_PERCENT = 99
_RESERVED_NAMES = (RESCUED_COLUMN, "_op", "dt")  # `dt` is the partition column of the directory layout
# Numbers and dates, hexadecimal ids and UUIDs, e-mail addresses, and ids with a prefix.
_DYNAMIC_KEY_PATTERN = re.compile(r"[-+]?\d[-+\d:./_ TWQZ]*|[-\da-fA-F]{16,}|.+@.+|.*\d{4}")
_MIN_SPARSE_KEY_COUNT = 20
_MAX_SPARSE_KEY_COUNT = 100


@dataclass
class FieldStatistics:
    """The count of each value class in a field, and the statistics of its fields and array items."""

    counts: dict[str, int] = field(default_factory=dict)
    fields: dict[bytes, FieldStatistics] = field(default_factory=dict)
    item: FieldStatistics | None = None

    @classmethod
    def from_profiler(cls, profiler: FieldProfiler) -> FieldStatistics:
        fields = {child.key: cls.from_profiler(child) for child in profiler.fields}
        return cls(profiler.get_value_counts(), fields, cls.from_profiler(profiler.item) if profiler.item else None)

    def merge(self, other_statistics: FieldStatistics, max_field_count: int = MAX_TOP_LEVEL_FIELDS) -> None:
        for value_class, value_count in other_statistics.counts.items():
            self.counts[value_class] = self.counts.get(value_class, 0) + value_count
        for key, child in other_statistics.fields.items():
            if key in self.fields or len(self.fields) <= max_field_count:
                self.fields.setdefault(key, FieldStatistics()).merge(child, MAX_NESTED_FIELDS)
        if other_statistics.item:
            self.item = self.item or FieldStatistics()
            self.item.merge(other_statistics.item, MAX_NESTED_FIELDS)

    @property
    def value_count(self) -> int:
        return sum(self.counts.values())


def merge_schema(schema: ColumnType, statistics: FieldStatistics) -> ColumnType:
    """Return `schema` with the new fields in `statistics` and widened numbers. It is idempotent."""
    existing_keys = {child.key for child in schema.fields}
    statistics_by_key = _decode_keys(statistics)
    rare_dynamic_keys = {
        key
        for key, child in statistics_by_key.items()
        if _DYNAMIC_KEY_PATTERN.fullmatch(key) and child.value_count * 2 < statistics.value_count
    }
    # The root cannot be a JSON column, so the values of top-level keys without a column are stored in `_rescued`.
    excluded_keys = rare_dynamic_keys if len(rare_dynamic_keys) > _MIN_SPARSE_KEY_COUNT else set()
    new_keys = [key for key in statistics_by_key if key not in existing_keys and key not in excluded_keys]
    return _merge_fields(
        schema, statistics_by_key, new_keys[: MAX_TOP_LEVEL_FIELDS - len(existing_keys)], _RESERVED_NAMES
    )


def _merge_column(column: ColumnType, statistics: FieldStatistics | None) -> ColumnType:
    if not (statistics and statistics.counts) or column.type_name == JSON:
        return column
    type_name = _select_type_name(column, statistics.counts)
    if type_name == ARRAY:
        return ColumnType(ARRAY, item=_merge_column(column.item or ColumnType(), statistics.item))
    if type_name == STRUCT:
        statistics_by_key, existing_keys = _decode_keys(statistics), [child.key for child in column.fields]
        new_keys = [key for key in statistics_by_key if key not in existing_keys]
        if new_keys and _has_dynamic_keys(existing_keys, new_keys, statistics):
            return ColumnType(JSON)
        return _merge_fields(column, statistics_by_key, new_keys, ())
    value_classes = _VALUE_CLASSES_BY_NUMBER_TYPE.get(type_name, set()) & statistics.counts.keys()
    return ColumnType(type_name, value_classes=column.value_classes | value_classes)


def _select_type_name(column: ColumnType, value_counts: dict[str, int]) -> str:
    """Return the narrowest type that represents the most values in `value_counts` and all values in `column`."""

    def count_compatible_values(type_name: str) -> int:
        return sum(value_counts.get(value_class, 0) for value_class in _VALUE_CLASSES_BY_TYPE[type_name])

    if column.type_name == NULL:
        candidate_types = list(_VALUE_CLASSES_BY_TYPE)
    elif column.type_name in _VALUE_CLASSES_BY_NUMBER_TYPE:
        candidate_types = [
            type_name
            for type_name, value_classes in _VALUE_CLASSES_BY_NUMBER_TYPE.items()
            if column.value_classes <= value_classes
        ]
    else:
        return column.type_name
    if _DECIMAL_CLASSES.isdisjoint(column.value_classes | value_counts.keys()):
        candidate_types = [
            type_name
            for type_name in candidate_types
            if type_name not in (DECIMAL, FINE_DECIMAL) or type_name == column.type_name
        ]
    type_name = max(
        candidate_types, key=lambda type_name: (count_compatible_values(type_name), type_name == column.type_name)
    )
    is_mixed = count_compatible_values(type_name) * 100 <= sum(value_counts.values()) * _MIN_COMPATIBLE_PERCENT
    return JSON if column.type_name == NULL and is_mixed else type_name


def _has_dynamic_keys(existing_keys: list[str], new_keys: list[str], statistics: FieldStatistics) -> bool:
    """Return whether `existing_keys` and `new_keys` are too many, sparse, or mostly match `_DYNAMIC_KEY_PATTERN`."""
    keys, observed_key_count = existing_keys + new_keys, len(statistics.fields)
    if len(keys) > MAX_NESTED_FIELDS or sum(bool(_DYNAMIC_KEY_PATTERN.fullmatch(key)) for key in keys) * 2 > len(keys):
        return True
    if len(new_keys) <= max(_MIN_SPARSE_KEY_COUNT, observed_key_count // 2):
        return False
    value_count = sum(max(1, child.value_count) for child in statistics.fields.values())
    is_sparse = value_count * 10 < statistics.counts["document"] * len(keys)
    return is_sparse and (value_count < 2 * observed_key_count or len(keys) > _MAX_SPARSE_KEY_COUNT)


def _merge_fields(
    column: ColumnType,
    statistics_by_key: dict[str, FieldStatistics],
    new_keys: list[str],
    reserved_names: tuple[str, ...],
) -> ColumnType:
    """Add `new_keys` to the struct `column`, and merge `statistics_by_key` into the type of each field.

    Query engines compare names case-insensitively, so a colliding new name is suffixed with `_2`, `_3` and so on.
    """
    fields = list(column.fields)
    used_names = {"", *reserved_names, *(child.name.casefold() for child in fields)}
    for key in new_keys:
        column_name, suffix = key, 1
        while column_name.casefold() in used_names or (column_name != key and column_name in statistics_by_key):
            column_name = f"{key}_{(suffix := suffix + 1)}"
        used_names.add(column_name.casefold())
        fields.append(Field(key, column_name, ColumnType()))
    merged_fields = (
        replace(child, type=_merge_column(child.type, statistics_by_key.get(child.key))) for child in fields
    )
    return ColumnType(STRUCT, tuple(merged_fields))


def _decode_keys(statistics: FieldStatistics) -> dict[str, FieldStatistics]:
    try:
        return {key.decode(): child for key, child in statistics.fields.items()}
    except UnicodeDecodeError as error:
        raise XferError(
            f"The field name {error.object!r} is not valid UTF-8, so it cannot name a column",
            "Rename the field in the source, or exclude it with `projection`.",
        ) from None
