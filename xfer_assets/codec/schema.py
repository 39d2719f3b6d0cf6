"""Column definitions of a load, which `row_converter` applies."""

import pickle
import re
from collections.abc import Iterable
from dataclasses import dataclass, fields
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

MAX_DOCUMENT_BYTES = 16 << 20
AMBIGUOUS_SEPARATOR = "?"  # a `decimal_separator` under which 1.5 is valid, but 1.234 is ambiguous
_MAX_DEPTH = 100
_SEGMENT_REGEX = r"(?:[^\W\d]|[$@])[\w$-]*+(?:\[(?:0|[1-9][0-9]{0,5})\])*+"
_PATH_PATTERN = re.compile(rf"{_SEGMENT_REGEX}(?:\.{_SEGMENT_REGEX})*+")

type FieldPath = tuple[str | int, ...]  # field names and array indexes


class RowError(NamedTuple):
    """The reason that a row cannot be loaded. `column` is empty if the error applies to the entire row."""

    column: str
    reason: str


type ConvertedRow = bytes | RowError  # a BSON document, or the conversion error


@dataclass(frozen=True)
class Column:
    """An output field. Its input is the constant `value`, the source column at `index`, or the one named `field`."""

    name: str
    type: str = "string"
    formats: tuple[str, ...] = ()
    splitter: str | None = None
    item_type: str | None = None
    index: int | None = None
    field: str | None = None
    value: str | None = None

    @property
    def source_name(self) -> str:
        return self.field or self.name


@dataclass(frozen=True)
class Schema:
    """Conversion settings. If `columns` is empty, documents load unchanged and delimited fields load as strings."""

    columns: tuple[Column, ...] = ()
    timezone: str = "UTC"
    decimal_separator: str | None = None
    null_markers: tuple[str, ...] = ()

    @property
    def input_columns(self) -> list[Column]:
        """The columns that read a source field, as opposed to a constant."""
        return [column for column in self.columns if column.value is None]

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        """The cached hash. Each block looks up its converter by schema, which would otherwise rehash every column."""
        return hash(self.columns)

    def __reduce__(self) -> tuple[Any, ...]:
        """Reuse the cached pickle: each block has a schema, and pickling 2,000 columns is as slow as conversion."""
        return _unpickle_schema, (self._pickled_fields,)

    @cached_property
    def _pickled_fields(self) -> bytes:
        return pickle.dumps([getattr(self, field.name) for field in fields(self)])


@lru_cache(16)
def _unpickle_schema(pickled_fields: bytes) -> Schema:
    return Schema(*pickle.loads(pickled_fields))


def parse_field_paths(column_names: Iterable[str]) -> list[FieldPath]:
    """Return the path of each of `column_names`, such as ("items", 0, "sku") for `items[0].sku`.

    Only dotted identifiers nest, and only indexes that are consecutive from 0 form an array.
    Any other name, such as `pH 7.5`, is a single field.
    """
    named_paths: list[tuple[str, FieldPath]] = []
    indexes_by_array: dict[FieldPath, set[int]] = {}
    for column_name in column_names:
        path: FieldPath = (column_name,)
        if _PATH_PATTERN.fullmatch(column_name):
            path = tuple(int(key) if key.isdecimal() else key for key in re.findall(r"[^.\[\]]+", column_name))
        if not column_name or "\0" in column_name or len(path) > _MAX_DEPTH:
            raise ValueError(
                f"{column_name[:200]!r} is not a valid field name: "
                f"it is empty, contains NUL or exceeds {_MAX_DEPTH} nesting levels"
            )
        named_paths.append((column_name, path))
        for depth, key in enumerate(path):
            if isinstance(key, int):
                indexes_by_array.setdefault(path[:depth], set()).add(key)
    sparse_arrays = {path for path, indexes in indexes_by_array.items() if max(indexes) >= len(indexes)}
    return [
        (column_name,) if any(path[:depth] in sparse_arrays for depth in range(len(path))) else path
        for column_name, path in named_paths
    ]


def build_field_tree(column_names: Iterable[str]) -> dict[Any, Any]:
    """Return the paths of `column_names` as nested dicts, with `_id` first. Each leaf is an index into `column_names`.

    Raise ValueError if a name is invalid or conflicts with another.
    """
    tree: dict[Any, Any] = {}
    name_list = list(column_names)
    for index, path in enumerate(parse_field_paths(name_list)):
        node, column_name = tree, name_list[index]
        for depth, key in enumerate(path[:-1]):
            child = node.setdefault(key, {})
            if not isinstance(child, dict):
                raise ValueError(f"{column_name!r} nests under {key!r}, which is also a column")
            if child and isinstance(next(iter(child)), int) != isinstance(path[depth + 1], int):
                raise ValueError(f"{column_name!r} defines {key!r} as both an array and a document")
            node = child
        if path[-1] in node:
            raise ValueError(f"{column_name!r} is a duplicate column name, or other columns nest under it")
        node[path[-1]] = index
    return dict(sorted(tree.items(), key=lambda entry: entry[0] != "_id"))
