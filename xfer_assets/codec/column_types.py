"""The columnar schema of BSON documents: an immutable tree of types, and its stored form."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

NULL = "null"  # no value has been observed
LONG, DOUBLE, DECIMAL, FINE_DECIMAL = "long", "double", "decimal(38,9)", "decimal(38,18)"
STRUCT, ARRAY, JSON = "struct", "array", "json"
TEXT = "text"  # pinned as a string: it also accepts ObjectIds and UUIDs
TYPE_NAMES = frozenset(
    {NULL, LONG, DOUBLE, DECIMAL, FINE_DECIMAL, STRUCT, ARRAY, JSON, TEXT}
    | {"bool", "bytes", "date", "objectid", "string", "uuid"}
)
RESCUED_COLUMN = "_rescued"

_TYPE_NAMES_BY_PIN = {"int": LONG, "decimal": DECIMAL, "string": TEXT}
_SPECIAL_CHARACTER_PATTERN = re.compile(r"[\\.\[]|^\$")


@dataclass(frozen=True)
class Field:
    """`key` is the field name in the documents. `name` is the column name, which differs only after a collision."""

    key: str
    name: str
    type: ColumnType


@dataclass(frozen=True)
class ColumnType:
    """The type of a column. A schema is the struct type of whole documents.

    `value_classes` are the classes of the numbers in the column, which a wider type must also represent.
    """

    type_name: str = NULL
    fields: tuple[Field, ...] = ()
    item: ColumnType | None = None
    value_classes: frozenset[str] = frozenset()

    def to_dict(self) -> dict[str, Any]:
        stored_type: dict[str, Any] = {"type": self.type_name}
        if self.fields:
            stored_type["fields"] = [
                {"key": field.key, "name": field.name, **field.type.to_dict()} for field in self.fields
            ]
        if self.item:
            stored_type["item"] = self.item.to_dict()
        if self.value_classes:
            stored_type["holds"] = sorted(self.value_classes)
        return stored_type

    @classmethod
    def from_dict(cls, stored_type: dict[str, Any]) -> ColumnType:
        if (type_name := stored_type["type"]) not in TYPE_NAMES:
            raise ValueError(f"unknown column type {type_name!r}")
        fields = tuple(
            Field(field["key"], field["name"], cls.from_dict(field)) for field in stored_type.get("fields", ())
        )
        item = cls.from_dict(stored_type["item"]) if type_name == ARRAY else None
        return cls(type_name, fields, item, frozenset(stored_type.get("holds", ())))

    def iter_columns(self, path: str = "") -> Iterator[tuple[str, ColumnType]]:
        """Yield the path and type of each nested column. `items[].sku` is a field of an array's items."""
        children = [(join_path(path, field.name), field.type) for field in self.fields]
        for child_path, child in [(f"{path}[]", self.item)] if self.item else children:
            yield child_path, child
            yield from child.iter_columns(child_path)

    def describe_columns(self) -> dict[str, str]:
        """Return the type name of each column by path. A struct without fields is stored as JSON text."""
        return {
            path: "empty struct" if column.type_name == STRUCT and not column.fields else column.type_name
            for path, column in self.iter_columns()
        }


EMPTY_SCHEMA = ColumnType(STRUCT)


def escape_key(key: str) -> str:
    """Escape the characters of `key` that are field path syntax, and a leading `$`."""
    return _SPECIAL_CHARACTER_PATTERN.sub(r"\\\g<0>", key)


def join_path(path: str, key: str) -> str:
    return f"{path}.{escape_key(key)}" if path else escape_key(key)


def find_type_changes(old_types: Mapping[str, str], new_types: Mapping[str, str]) -> list[str]:
    """Describe each column whose type differs in `old_types` and `new_types`, two results of `describe_columns`."""
    return [
        f"`{path}` was {old_type}, and is now {new_types[path]}"
        for path, old_type in old_types.items()
        if new_types.get(path, old_type) != old_type
    ]


def apply_pins(schema: ColumnType, pins: Mapping[str, str]) -> tuple[ColumnType, list[str]]:
    """Return `schema` with the types in `pins`, and the paths in `pins` that match no column.

    A path may omit the `[]` of the arrays that it traverses.
    """
    remaining_paths = dict.fromkeys(pins)

    def pin_column(column: ColumnType, paths: set[str]) -> ColumnType:
        for path in sorted(paths & pins.keys()):
            remaining_paths.pop(path, None)
            type_name = _TYPE_NAMES_BY_PIN.get(pins[path], pins[path])
            if type_name != column.type_name and (type_name, column.type_name) != (DECIMAL, FINE_DECIMAL):
                column = ColumnType(type_name, item=ColumnType(JSON) if type_name == ARRAY else None)
        if column.item:
            return replace(column, item=pin_column(column.item, {f"{path}[]" for path in paths}))
        paths |= {path.replace("[]", "") for path in paths}
        fields = [
            replace(field, type=pin_column(field.type, {join_path(path, field.key) for path in paths}))
            for field in column.fields
        ]
        return replace(column, fields=tuple(fields))

    return pin_column(schema, {""}) if pins else schema, list(remaining_paths)
