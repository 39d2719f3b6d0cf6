"""Removal of the options and indexes that can contain a masked value, or that masked data would violate."""

import json
import re
from collections.abc import Callable
from functools import partial
from typing import Any

from xfer_assets.codec.masking import Mask
from xfer_assets.engine.documents import Document, are_paths_overlapping

MASK_OMISSIONS_KEY = "mask_omissions"


def remove_masked_metadata(metadata: Document, mask: Mask) -> list[str]:
    """Remove the entries of `metadata` that conflict with `mask`, and return a description of each.

    `metadata` is a collection's options and indexes as Extended JSON, and is modified in place.
    """
    return remove_sensitive_metadata(metadata, partial(_has_masked_field, mask=mask), mask) if mask else []


def remove_sensitive_metadata(metadata: Document, is_sensitive: Callable[[Any], bool], mask: Mask) -> list[str]:
    """Remove from `metadata` the queries that satisfy `is_sensitive`, and the indexes that `mask` would violate.

    A unique index loses only its constraint. Return a description of each removed validator, index and constraint.
    """
    options, omissions, indexes = metadata["options"], [], []
    if "pipeline" in options and (mask or is_sensitive(options["pipeline"])):
        options["pipeline"] = []  # a restore does not use a view's definition
    if is_sensitive(options.get("validator")):
        del options["validator"]
        omissions.append("the validator")
    for index in metadata["indexes"]:
        masked_keys = [key for key in index["key"] if any(are_paths_overlapping(key, path) for path in mask)]
        is_geospatial = any(index["key"][key] in ("2d", "2dsphere", "2dsphere_bucket") for key in masked_keys)
        if is_geospatial or is_sensitive(index.get("partialFilterExpression")):
            omissions.append(f"the index {index['name']!r}")
            continue
        # Distinct values have distinct hashes, but documents without the field have equal keys.
        may_collide = any(mask.get(key) != "hash" for key in masked_keys)
        if may_collide and index.get("unique") and not index.get("clustered"):
            del index["unique"]
            omissions.append(f"the unique constraint of the index {index['name']!r}")
        indexes.append(index)
    metadata["indexes"] = indexes
    return omissions


def record_omissions(manifest_metadata: Document, omissions: list[str]) -> None:
    if omissions:
        manifest_metadata[MASK_OMISSIONS_KEY] = [*manifest_metadata.get(MASK_OMISSIONS_KEY, ()), *omissions]


def _has_masked_field(query: Any, mask: Mask) -> bool:
    """Return whether `query` contains the last segment of a path in `mask`.

    The full path is not searched for, because a query or a $jsonSchema can nest the segments.
    """
    query_json = json.dumps(query)
    return any(
        re.search(rf'["$.]{re.escape(json.dumps(path.rpartition(".")[2])[1:-1])}[".]', query_json) for path in mask
    )
