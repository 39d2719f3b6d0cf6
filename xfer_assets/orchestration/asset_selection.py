"""Selection and topological ordering of the assets that a command materializes."""

from collections.abc import Iterable
from graphlib import TopologicalSorter
from typing import Any

import dagster as dg

from xfer_assets.errors import XferError, suggest_names


def sort_assets_topologically(asset_graph: Any, key_prefixes: Iterable[tuple[str, ...]]) -> list[dg.AssetKey]:
    """Return the asset keys in the order of `key_prefixes`, each after its upstream assets."""
    # Raises `CycleError`. Dagster's own sort raises an exception type that it does not export.
    TopologicalSorter({node.key: node.parent_keys - {node.key} for node in asset_graph.asset_nodes}).prepare()
    sorted_keys: dict[dg.AssetKey, None] = {}
    all_keys = asset_graph.toposorted_asset_keys

    def add_with_ancestors(key: dg.AssetKey) -> None:
        if key not in sorted_keys:
            for parent_key in sorted(asset_graph.get(key).parent_keys, key=all_keys.index):
                add_with_ancestors(parent_key)
            sorted_keys[key] = None

    for key_prefix in key_prefixes:
        for key in all_keys:
            if tuple(key.path[:-1]) == key_prefix:
                add_with_ancestors(key)
    return list(sorted_keys)


def select_assets(asset_keys: list[dg.AssetKey], selectors: Iterable[str]) -> list[dg.AssetKey]:
    """Return the `asset_keys` that match one of `selectors`, or all of them if `selectors` is empty.

    A selector is a comma-separated list of asset keys (shop/orders/raw) or key prefixes (shop).
    """
    terms = [term.strip() for selector in selectors for term in selector.split(",")]
    prefixes_by_key = {key: ["/".join(key.path[: index + 1]) for index in range(len(key.path))] for key in asset_keys}
    valid_prefixes = {prefix for prefixes in prefixes_by_key.values() for prefix in prefixes}
    for term in terms:
        if term not in valid_prefixes:
            raise XferError(f"Unknown asset or pipeline {term!r}", suggest_names(term, valid_prefixes))
    return [key for key in asset_keys if not terms or set(terms) & set(prefixes_by_key[key])]
