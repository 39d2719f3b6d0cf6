"""Map the fields of BSON documents to CSV columns, nested fields under dotted names, and encode the rows."""

from collections.abc import Sequence
from typing import Final, final

from librt.strings import BytesWriter
from mypy_extensions import i64

from xfer_assets.codec.bson import (
    TYPE_ARRAY,
    TYPE_DOCUMENT,
    TYPE_NULL,
    TYPE_UNDEFINED,
    BsonValue,
    check_depth,
    encode_array,
    find_cstring_end,
    find_document_end,
    find_value,
    find_value_end,
    iter_elements,
    matches_key,
    matches_slice,
)
from xfer_assets.codec.csv_fields import write_field, write_text_field
from xfer_assets.codec.json_encoder import create_invalid_utf8_error
from xfer_assets.errors import XferError

MAX_COLUMNS: Final = 16_384  # the limit of an Excel sheet
_NEEDS_LOOKUP: Final = -1  # instead of a BSON type: `_find_path_value` must resolve the column


@final
class _Column:
    """A column, and the location of its value in the row at `row_start`."""

    def __init__(self, column_name: bytes) -> None:
        self.name = column_name
        self.row_start: i64 = -1
        self.bson_type: i64 = TYPE_NULL
        self.start: i64 = 0
        self.end: i64 = 0


@final
class _FieldNode:
    """A field path that occurs in the documents."""

    def __init__(self, field_name: bytes, path: bytes) -> None:
        self.name = field_name
        self.path = path
        self.children: dict[bytes, _FieldNode] = {}
        self.recent_children: list[_FieldNode] = []  # in the previous document's order, to predict the next field
        self.column: _Column | None = None
        self.nested_columns: list[_Column] = []
        self.is_leaf = False
        self.has_value = False


class _FieldTree:
    def __init__(self) -> None:
        self.root = _FieldNode(b"", b"")

    def create_node(self, parent: _FieldNode, field_name: bytes, path: bytes) -> _FieldNode:
        node = parent.children[field_name] = _FieldNode(field_name, path)
        return node

    def visit_field(self, node: _FieldNode, buffer: bytes, bson_type: i64, start: i64, end: i64, depth: i64) -> None:
        """Process the value `buffer[start:end]` of `node`, which is in a document at `depth`."""
        raise NotImplementedError

    def visit_document(self, parent: _FieldNode, buffer: bytes, start: i64, end: i64, depth: i64) -> None:
        """Call `visit_field` for each field of the document `buffer[start:end]`, which is the value of `parent`."""
        check_depth(depth, start)
        offset, limit, recent_children = start + 4, end - 1, parent.recent_children
        index: i64 = 0
        while offset < limit:
            if index < len(recent_children) and matches_key(buffer, offset + 1, limit, recent_children[index].name):
                node = recent_children[index]
            else:
                node = self._resolve_child(
                    parent, index, buffer[offset + 1 : find_cstring_end(buffer, offset + 1, limit) - 1]
                )
            bson_type: i64 = buffer[offset]
            value_start = offset + 2 + len(node.name)
            offset, index = find_value_end(buffer, bson_type, value_start, limit), index + 1
            self.visit_field(node, buffer, bson_type, value_start, offset, depth)

    def _resolve_child(self, parent: _FieldNode, index: i64, field_name: bytes) -> _FieldNode:
        """Return the child `field_name` of `parent`, and cache it as the predicted field at `index`."""
        node = parent.children.get(field_name)
        if node is None:
            node = self.create_node(
                parent, field_name, field_name if parent is self.root else parent.path + b"." + field_name
            )
        if index < len(parent.recent_children):
            parent.recent_children[index] = node
        else:
            parent.recent_children.append(node)
        return node


def _is_flattened(buffer: bytes, bson_type: i64, start: i64, end: i64) -> bool:
    """Return whether `buffer[start:end]` is a document that is neither empty nor a DBRef."""
    return (
        bson_type == TYPE_DOCUMENT and end - start > 5 and not matches_slice(buffer, start + 5, start + 10, b"$ref\0")
    )


@final
class ColumnInferrer(_FieldTree):
    """Collects the columns of documents in order of first appearance, with the fields of a subdocument adjacent."""

    def __init__(self) -> None:
        super().__init__()
        self._leaf_paths: set[bytes] = set()

    def add_documents(self, bson_data: bytes) -> None:
        start: i64 = 0
        while start < len(bson_data) and len(self._leaf_paths) <= MAX_COLUMNS:
            end = find_document_end(bson_data, start, len(bson_data))
            try:
                self.visit_document(self.root, bson_data, start, end, 1)
            except UnicodeDecodeError as error:
                raise create_invalid_utf8_error(
                    bson_data[start:end], error.object.decode(errors="backslashreplace"), "CSV"
                ) from None
            start = end

    def visit_field(self, node: _FieldNode, buffer: bytes, bson_type: i64, start: i64, end: i64, depth: i64) -> None:
        if _is_flattened(buffer, bson_type, start, end):
            self.visit_document(node, buffer, start, end, depth + 1)
        elif not node.has_value:
            node.has_value = bson_type not in (TYPE_NULL, TYPE_UNDEFINED)
            if not node.is_leaf:
                node.is_leaf = True
                node.path.decode()  # validates UTF-8
                self._leaf_paths.add(node.path)

    def get_columns(self) -> list[str] | None:
        """Return the column names, or None above `MAX_COLUMNS`. A nullable subdocument has no separate column."""
        if len(self._leaf_paths) > MAX_COLUMNS:
            return None
        parent_paths = {prefix for path in self._leaf_paths for prefix in _list_parent_paths(path)}
        column_names: dict[str, None] = {}
        stack = [self.root]
        while stack:
            node = stack.pop()
            if node.has_value or (node.is_leaf and node.path not in parent_paths):
                column_names[node.path.decode()] = None
            stack.extend(reversed(node.children.values()))
        return list(column_names)


def _list_parent_paths(path: bytes) -> list[bytes]:
    return [path[:index] for index in range(len(path)) if path[index] == 0x2E]


@final
class CsvEncoder(_FieldTree):
    """Encodes rows. Inferred columns contain leaf values; a selected column can be a subdocument or an array item."""

    def __init__(
        self, column_names: Sequence[str], delimiter: str, decimal_mark: str, has_inferred_columns: bool
    ) -> None:
        super().__init__()
        self._columns_by_path = {path: _Column(path) for path in [name.encode() for name in column_names]}
        self._columns = [self._columns_by_path[name.encode()] for name in column_names]
        self._nested_columns_by_path: dict[bytes, list[_Column]] = {}
        for path, column in self._columns_by_path.items():
            for parent_path in _list_parent_paths(path):
                self._nested_columns_by_path.setdefault(parent_path, []).append(column)
        self._delimiter = delimiter.encode()
        self._has_decimal_comma = decimal_mark == ","
        self._has_inferred_columns = has_inferred_columns
        self._row_start: i64 = 0

    def create_node(self, parent: _FieldNode, field_name: bytes, path: bytes) -> _FieldNode:
        node = _FieldNode(field_name, path)
        node.column = self._columns_by_path.get(path)
        node.nested_columns = self._nested_columns_by_path.get(path, [])
        if node.column is not None or node.nested_columns:  # the number of other fields is unbounded
            parent.children[field_name] = node
        return node

    def encode_header(self) -> bytes:
        output = BytesWriter()
        for index, column in enumerate(self._columns):
            if index:
                output.write(self._delimiter)
            write_text_field(output, column.name, 0, len(column.name))
        return (output.getvalue() or b'""') + b"\r\n"

    def encode_rows(self, bson_data: bytes) -> bytes:
        output = BytesWriter()
        for column in self._columns:
            column.row_start = -1
        start: i64 = 0
        while start < len(bson_data):
            end = find_document_end(bson_data, start, len(bson_data))
            self._row_start = start
            self.visit_document(self.root, bson_data, start, end, 1)
            self._write_row(output, bson_data, start, end)
            start = end
        return output.getvalue()

    def visit_field(self, node: _FieldNode, buffer: bytes, bson_type: i64, start: i64, end: i64, depth: i64) -> None:
        is_flattened = self._has_inferred_columns and _is_flattened(buffer, bson_type, start, end)
        column = node.column
        if column is not None and not is_flattened and bson_type not in (TYPE_NULL, TYPE_UNDEFINED):
            has_conflict = column.row_start == self._row_start
            if has_conflict and self._has_inferred_columns:
                raise XferError(
                    f"A row has two fields that would both be the column {column.name.decode()!r}, such as a "
                    "nested field and a field with a dot in its name",
                    "Rename one of the fields in the pipeline.",
                )
            column.bson_type = _NEEDS_LOOKUP if has_conflict else bson_type
            column.row_start, column.start, column.end = self._row_start, start, end
        if is_flattened or (bson_type == TYPE_DOCUMENT and not self._has_inferred_columns):
            if node.nested_columns:
                self.visit_document(node, buffer, start, end, depth + 1)
        elif bson_type == TYPE_ARRAY and not self._has_inferred_columns:
            for nested_column in node.nested_columns:
                nested_column.row_start, nested_column.bson_type = self._row_start, _NEEDS_LOOKUP

    def _write_row(self, output: BytesWriter, buffer: bytes, start: i64, end: i64) -> None:
        initial_length: i64 = len(output)
        delimiter, is_first_column = self._delimiter[0], True
        for column in self._columns:
            if not is_first_column:
                output.append(delimiter)
            is_first_column = False
            if column.row_start != start:
                continue
            try:
                if column.bson_type != _NEEDS_LOOKUP:
                    write_field(output, buffer, column.bson_type, column.start, column.end, self._has_decimal_comma)
                elif (value := _find_path_value((TYPE_DOCUMENT, buffer[start:end]), column.name, 1)) is not None:
                    write_field(output, value[1], value[0], 0, len(value[1]), self._has_decimal_comma)
            except UnicodeDecodeError:
                raise create_invalid_utf8_error(buffer[start:end], column.name.decode(), "CSV") from None
        output.write(b"\r\n" if len(output) > initial_length else b'""\r\n')  # readers skip an empty line


def _find_path_value(parent: BsonValue, path: bytes, depth: i64) -> BsonValue | None:
    """Return the non-null value at the dotted `path`. A number indexes an array; a name is looked up in each item."""
    check_depth(depth, 0)
    bson_type, parent_bytes = parent
    value: BsonValue | None = None
    if bson_type == TYPE_ARRAY:
        items = [(item_type, parent_bytes[start:end]) for _, item_type, start, end in iter_elements(parent_bytes)]
        path_segment, _, remaining_path = path.partition(b".")
        if not path_segment.isdigit():
            item_values = [_find_path_value(item, path, depth + 1) for item in items]
            return encode_array([child for child in item_values if child is not None])
        if int(path_segment) < len(items):
            value = (
                _find_path_value(items[int(path_segment)], remaining_path, depth + 1)
                if remaining_path
                else items[int(path_segment)]
            )
    elif bson_type == TYPE_DOCUMENT:
        value = find_value(parent_bytes, [path])
        for parent_path in _list_parent_paths(path) if value is None else []:
            if value is None and (child_value := find_value(parent_bytes, [parent_path])) is not None:
                value = _find_path_value(child_value, path[len(parent_path) + 1 :], depth + 1)
    return None if value is None or value[0] in (TYPE_NULL, TYPE_UNDEFINED) else value
