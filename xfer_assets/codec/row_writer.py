"""Write BSON documents from columns of fields."""

from collections.abc import Callable, Sequence
from typing import Any, Final, final

from librt.strings import BytesWriter
from mypy_extensions import i64, u8

from xfer_assets.codec.bson import (
    TYPE_ARRAY,
    TYPE_DOCUMENT,
    TYPE_NULL,
    TYPE_STRING,
    end_container,
    start_container,
)
from xfer_assets.codec.scalars import FieldParser

_EMPTY_STRING_BYTES: Final = 5


@final
class _FieldNode:
    """A node of the output document: a column value if `parser` is set, otherwise a document or an array."""

    def __init__(self, key: str | int, subtree: Any, parsers: list[FieldParser]) -> None:
        self.header = b"\0" + str(key).encode() + b"\0"  # the first byte is overwritten with the BSON type
        self.column_index: i64 = subtree if isinstance(subtree, int) else -1
        self.parser = parsers[subtree] if isinstance(subtree, int) else None
        self.is_array = isinstance(subtree, dict) and 0 in subtree
        self.children: list[_FieldNode] = []
        if isinstance(subtree, dict):
            child_keys: list[Any] = sorted(subtree) if self.is_array else list(subtree)
            self.children = [_FieldNode(child_key, subtree[child_key], parsers) for child_key in child_keys]


@final
class RowWriter:
    """Encodes rows as BSON. `field_tree` is the result of `build_field_tree`; its leaves are indexes into `parsers`."""

    def __init__(self, field_tree: dict[Any, Any], parsers: list[FieldParser]) -> None:
        self._root = _FieldNode("", field_tree, parsers)

    def encode_rows(
        self,
        input_columns: Sequence[Sequence[Any]],
        row_count: i64,
        create_error: Callable[[int, int, ValueError], Any],
    ) -> list[Any]:
        """Return a document per row. A field of `input_columns` is text to parse, a `BsonValue` or a ValueError.

        An invalid row yields `create_error(row_index, column_index, error)` for its first invalid column.
        """
        columns = [column if isinstance(column, list) else list(column) for column in input_columns]
        output = BytesWriter()
        errors: dict[int, ValueError] = {}
        rows: list[Any] = []
        for row_index in range(row_count):
            output.truncate(0)
            _write_container(output, self._root, columns, row_index, errors)
            if errors:
                column_index = min(errors)
                rows.append(create_error(row_index, column_index, errors[column_index]))
                errors.clear()
            else:
                rows.append(output.getvalue())
        return rows


def _write_container(
    output: BytesWriter, parent: _FieldNode, columns: list[list[Any]], row_index: i64, errors: dict[int, ValueError]
) -> bool:
    """Write `parent` for the row `row_index`, and return True if every field is blank: null or an empty string.

    An array omits its trailing blank items. Conversion errors are added to `errors` by column index.
    """
    start = start_container(output)
    nonblank_end = start + 4
    for node in parent.children:
        type_offset: i64 = len(output)
        output.write(node.header)
        parser = node.parser
        if parser is None:
            is_blank = _write_container(output, node, columns, row_index, errors)
            bson_type: i64 = TYPE_ARRAY if node.is_array else TYPE_DOCUMENT
        else:
            value_start: i64 = len(output)
            try:
                bson_type = _write_field(output, parser, columns[node.column_index][row_index])
            except ValueError as error:
                errors[node.column_index] = error
                continue
            is_blank = bson_type == TYPE_NULL or (
                bson_type == TYPE_STRING and i64(len(output)) - value_start == _EMPTY_STRING_BYTES
            )
        output[type_offset] = u8(bson_type)
        if not is_blank:
            nonblank_end = len(output)
    if parent.is_array:
        output.truncate(nonblank_end)
    end_container(output, start)
    return nonblank_end == start + 4


def _write_field(output: BytesWriter, parser: FieldParser, field: Any) -> i64:
    if isinstance(field, str):
        return parser.write_value(output, field)
    if isinstance(field, ValueError):
        raise field
    value: tuple[int, bytes] = field
    output.write(value[1])
    return value[0]
