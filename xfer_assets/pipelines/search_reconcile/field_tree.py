"""Sets of field paths, as nested dicts. Paths traverse arrays: `a.b` also matches `b` in each element of `a`."""

from collections.abc import Iterable
from itertools import chain
from typing import Any, Literal

# True denotes every path below a field.
type FieldTree = dict[str, FieldTree] | Literal[True]

# A map with more distinct keys is assumed to have dynamic keys, whose subtrees are merged under _WILDCARD_NAME.
MAX_NESTED_FIELDS = 1000
_WILDCARD_NAME = ""
_MAX_DEPTH = 32  # DynamoDB's nesting limit
_NESTED_TYPES = frozenset((dict, list))


def get_subtree(tree: FieldTree, field_name: str) -> FieldTree | None:
    """Return the paths below `field_name`, or None if `tree` lacks `field_name`."""
    return True if tree is True else tree.get(field_name, tree.get(_WILDCARD_NAME))


def parse_field_tree(paths: Iterable[str]) -> FieldTree:
    """Return the tree of the dotted `paths`. A final `*` matches every field."""
    tree: FieldTree = {}
    for path in paths:
        branch: FieldTree = True
        for field_name in () if path == "*" else reversed(path.removesuffix(".*").split(".")):
            branch = {field_name: branch}
        tree = merge_trees(tree, branch)
    return tree


def merge_trees(left_tree: FieldTree, right_tree: FieldTree, depth: int = 0) -> FieldTree:
    if left_tree is True or right_tree is True:
        return True
    merged_tree = left_tree | right_tree
    for field_name in left_tree.keys() & right_tree.keys():
        merged_tree[field_name] = merge_trees(left_tree[field_name], right_tree[field_name], depth + 1)
    return _collapse_dynamic_keys(merged_tree, depth)


def _collapse_dynamic_keys(tree: dict[str, FieldTree], depth: int) -> FieldTree:
    if not depth or (len(tree) <= MAX_NESTED_FIELDS and _WILDCARD_NAME not in tree):
        return tree
    subtree: FieldTree = {}
    for child in filter(None, tree.values()):
        subtree = merge_trees(subtree, child, depth + 1)
    return {_WILDCARD_NAME: subtree}


def collect_field_tree(values: list[Any], depth: int = 0) -> FieldTree:
    """Return the paths that occur in `values`. It processes all values of a field at once, for speed."""
    objects: list[dict[str, Any]] = []
    while values and depth <= _MAX_DEPTH:
        objects += [value for value in values if type(value) is dict]
        elements = list(chain.from_iterable(value for value in values if type(value) is list))
        values = [] if _NESTED_TYPES.isdisjoint(map(type, elements)) else elements
    tree: dict[str, FieldTree] = {field_name: {} for field_name in sorted(set().union(*objects))}
    nested_values: dict[str, list[Any]] = {}
    if not _NESTED_TYPES.isdisjoint(map(type, chain.from_iterable(map(dict.values, objects)))):
        for field_name, value in chain.from_iterable(map(dict.items, objects)):
            if type(value) in _NESTED_TYPES:
                nested_values.setdefault(field_name, []).append(value)
    tree |= {field_name: collect_field_tree(children, depth + 1) for field_name, children in nested_values.items()}
    return _collapse_dynamic_keys(tree, depth)


def select_paths(json_value: Any, tree: FieldTree) -> Any:
    """Return `json_value` with only the paths in `tree`."""
    if tree is not True and type(json_value) is dict:
        return {
            field_name: select_paths(child, subtree)
            for field_name, child in json_value.items()
            if (subtree := get_subtree(tree, field_name)) is not None
        }
    if tree is not True and type(json_value) is list:
        return [select_paths(element, tree) for element in json_value]
    return json_value


def remove_paths(json_value: Any, tree: FieldTree) -> Any:
    """Return `json_value` without the paths in `tree`, which is a result of `parse_field_tree`."""
    if tree and type(json_value) is dict:
        return {
            field_name: remove_paths(child, subtree or {})
            for field_name, child in json_value.items()
            if (subtree := get_subtree(tree, field_name)) is not True
        }
    if tree and type(json_value) is list:
        return [remove_paths(element, tree) for element in json_value]
    return json_value
