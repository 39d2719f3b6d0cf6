"""YAML document parsing, shared by `xfer run` and Dagster projects."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from xfer_assets.errors import XferError

MAX_FILE_BYTES = 1 << 20
_MAX_NODE_COUNT = 200_000
_SYNTAX_HINT = "Indent with spaces, and single-quote strings that contain a brace, a colon or a \\."
_STR_TAG, _NULL_TAG, _MERGE_TAG = (f"tag:yaml.org,2002:{tag}" for tag in ("str", "null", "merge"))
_QUERY_KEYS = {"filter", "projection", "pipeline", "remove"}  # settings whose values have no declared type
_STRING_WRAPPER_KEYS = {"$oid", "$numberInt", "$numberLong", "$numberDouble", "$numberDecimal"}
_NON_DECIMAL_PATTERN = r"[-+]?(0[0-7_]+|[1-9][\d_]*(:[0-5]?\d)+(\.\d*)?)"
_AMBIGUOUS_SCALAR_HINTS = {
    r"(?i)yes|no|on|off": "true or false",
    rf"{_NON_DECIMAL_PATTERN}|[-+]?\d+[eE][-+]?\d{{1,3}}|[-+]?\d+\.\d*[eE]\d{{1,3}}": (
        "the number in plain digits, with no leading zero"
    ),
    r"(new )?(ISODate|Date|ObjectId|UUID|Number(Int|Long|Decimal))\(.*": (
        'Extended JSON, such as {$date: "2026-12-01"} or {$oid: "..."}'
    ),
    r"/\^.*/[imsx]*|/.*\$/[imsx]*|/[^/]+/i": 'a pattern as {$regex: "..."}',
}


class SettingTypeError(XferError):
    """The setting at the dotted `setting_path` under `attributes` has a value of the wrong type."""

    def __init__(self, message: str, setting_path: str) -> None:
        super().__init__(message)
        self.setting_path = setting_path


class _StrictLoader(yaml.SafeLoader):
    """Rejects duplicate keys, of which PyYAML would silently use the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        visited_keys = set()
        for key_node, _ in node.value:
            if isinstance(key_node, yaml.ScalarNode):
                if key_node.value in visited_keys:
                    problem = f"the key {key_node.value!r} is duplicated"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key_node.start_mark)
                visited_keys.add(key_node.value)
        return super().construct_mapping(node, deep)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except ValueError as error:  # such as a date with month 13
            raise yaml.MarkedYAMLError(problem=str(error), problem_mark=node.start_mark) from None


def read_documents(path: Path) -> list[tuple[int, Any]]:
    """Return `(first line number, document)` for each non-empty document in `path`."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise XferError(
                f"{path} exceeds the maximum size of {MAX_FILE_BYTES:,} bytes",
                "Specify the YAML file that defines the pipeline.",
            )
        loader, documents = _StrictLoader(path.read_bytes()), []
        while loader.check_node() and (node := loader.get_node()):
            _resolve_scalar_tags(path, node, (), False, set())
            document = loader.construct_document(node)
            if _count_nodes(document, _MAX_NODE_COUNT) > _MAX_NODE_COUNT:
                raise XferError(f"{path} expands to over {_MAX_NODE_COUNT:,} values")
            if document is not None:
                documents.append((node.start_mark.line + 1, document))
        return documents
    except OSError as error:
        raise XferError(f"Cannot read {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        line_number = error.problem_mark.line + 1 if error.problem_mark else 1
        message = f"{path}:{line_number}: Invalid YAML: {error.problem}"
        is_syntax_error = type(error) is not yaml.MarkedYAMLError
        raise XferError(message, _SYNTAX_HINT if is_syntax_error else "") from None
    except yaml.YAMLError:
        raise XferError(f"{path} is not UTF-8 or UTF-16 text", "Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise XferError(f"{path} is not valid YAML: {error}") from None


def validate_defs_encoding(directory: Path) -> None:
    """Raise if a `defs.yaml` under `directory` is not UTF-8. Dagster's own error does not name the file."""
    for path in sorted(directory.rglob("defs.y*ml")):
        try:
            path.read_text(encoding="utf-8")
        except UnicodeDecodeError:
            raise XferError(f"{path} is not UTF-8 text, which Dagster requires", "Save it as UTF-8.") from None


def _count_nodes(node: Any, max_count: int) -> int:
    """Return the node count of `node` with aliases expanded. Stop counting above `max_count`."""
    node_count = 1
    if isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            node_count += _count_nodes(child, max_count - node_count)
            if node_count > max_count:
                break
    return node_count


@contextmanager
def add_error_location(path: Path, line_number: int) -> Iterator[None]:
    """Prefix the message of an `XferError` raised in the block with `path` and `line_number`."""
    try:
        yield
    except XferError as error:
        if isinstance(error, SettingTypeError):
            line_number = _find_setting_line(path, line_number, error.setting_path)
        raise XferError(f"{path}:{line_number}: {error.message}", error.hint) from None


def _find_setting_line(path: Path, line_number: int, setting_path: str) -> int:
    """Return the line of `setting_path`, or of its nearest ancestor, in the document that starts at `line_number`."""
    documents = yaml.compose_all(path.read_bytes(), _StrictLoader)
    node = next((document for document in documents if document.start_mark.line + 1 == line_number), None)
    for path_component in ("attributes", *setting_path.split(".")):
        children = {}
        if isinstance(node, yaml.MappingNode):
            children = {str(key_node.value): (key_node, value_node) for key_node, value_node in node.value}
        elif isinstance(node, yaml.SequenceNode):
            children = {str(index): (element_node, element_node) for index, element_node in enumerate(node.value)}
        if path_component not in children:
            break
        key_node, node = children[path_component]
        line_number = key_node.start_mark.line + 1
    return line_number


def _resolve_scalar_tags(
    path: Path, node: yaml.Node, parent_keys: tuple[str, ...], is_query: bool, visited_nodes: set[tuple[int, bool]]
) -> None:
    """Tag string-only scalars under `node` as strings, and reject ambiguous scalars in queries.

    By default, YAML parses NO as false, 010 as 8 and 12:30 as 750.
    """
    if (id(node), is_query) in visited_nodes:  # already visited through an alias
        return
    visited_nodes.add((id(node), is_query))
    if isinstance(node, yaml.SequenceNode):
        for child_node in node.value:
            _resolve_scalar_tags(path, child_node, parent_keys, is_query, visited_nodes)
    elif isinstance(node, yaml.MappingNode):
        for key_node, child_node in node.value:
            key_name = key_node.value if isinstance(key_node, yaml.ScalarNode) else ""
            if key_name and key_node.tag != _MERGE_TAG:
                key_node.tag = _STR_TAG
            if is_query and child_node.tag == _NULL_TAG and not child_node.value:
                raise XferError(
                    f"{path}:{key_node.start_mark.line + 1}: `{key_name}` has no value",
                    "Add a space after the colon, quote the placeholder, or write null.",
                )
            _resolve_scalar_tags(
                path, child_node, (*parent_keys[-1:], key_name), is_query or key_name in _QUERY_KEYS, visited_nodes
            )
    elif isinstance(node, yaml.ScalarNode) and not node.style and node.tag != _NULL_TAG:
        if parent_keys == ("columns", "value") or _STRING_WRAPPER_KEYS.intersection(parent_keys[-1:]):
            node.tag = _STR_TAG
        elif is_query:
            _reject_ambiguous_scalar(path, node)
        elif re.fullmatch(_NON_DECIMAL_PATTERN, node.value):
            node.tag = _STR_TAG  # the setting parses the string as its declared type


def _reject_ambiguous_scalar(path: Path, node: yaml.ScalarNode) -> None:
    for pattern, alternative in _AMBIGUOUS_SCALAR_HINTS.items():
        if re.fullmatch(pattern, node.value):
            raise XferError(
                f"{path}:{node.start_mark.line + 1}: In a query, {node.value} is ambiguous",
                f"Quote it if it is a string; otherwise write {alternative}.",
            )
