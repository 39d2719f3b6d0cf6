from xfer_assets.pipelines.search_reconcile.field_tree import (
    MAX_NESTED_FIELDS,
    collect_field_tree,
    merge_trees,
    parse_field_tree,
    remove_paths,
    select_paths,
)


def test_paths_traverse_nested_arrays():
    document = {"a": [[{"b": 1, "c": 2}], {"b": 3}, 4], "d": 5}
    assert collect_field_tree([document]) == {"a": {"b": {}, "c": {}}, "d": {}}
    assert select_paths(document, parse_field_tree(["a.c"])) == {"a": [[{"c": 2}], {}, 4]}
    assert remove_paths(document, parse_field_tree(["a.b", "d"])) == {"a": [[{"c": 2}], {}, 4]}


def test_dynamic_key_tree_is_bounded_and_excludes_unknown_fields():
    tree = {}
    for user_index in range(MAX_NESTED_FIELDS + 5):
        tree = merge_trees(tree, collect_field_tree([{"users": {f"u{user_index}": {"name": "x"}}}]))
    assert len(tree["users"]) == 1
    assert select_paths({"users": {"new": {"name": "x", "ssn": "1"}}}, tree) == {"users": {"new": {"name": "x"}}}
