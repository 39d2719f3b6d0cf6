"""The actions and results of the `_bulk` API."""

import re
from typing import Any, NamedTuple
from urllib.parse import urlencode

import orjson

BULK_QUERY = urlencode({"filter_path": "items.*._id,items.*.status,items.*.error,items.*.result"})
_CONFLICT_VERSION_PATTERN = re.compile(r"current version \[(\d+)\]")
# Status 500 is also the result of a failed ingest processor, which is not retryable.
_TRANSIENT_ERROR_PATTERN = re.compile("^node_|transport|timeout|already_closed")


class BulkAction(NamedTuple):
    """A conditional write, which fails with status 409 if the stored version of `id` is greater than `version`.

    If `version` is None, it fails if `id` has any stored version. It never increments the stored version,
    so an indexer that uses external versions can still write its next version.
    """

    id: str
    version: int | None
    source: bytes | None  # None deletes the document

    def to_ndjson(self) -> bytes:
        version_type = "external" if self.version is None else "external_gte"
        action_metadata = {"_id": self.id, "version": self.version or 0, "version_type": version_type}
        if self.source is None:
            return b"%b\n" % orjson.dumps({"delete": action_metadata})
        return b"%b\n%b\n" % (orjson.dumps({"index": action_metadata}), self.source)


def parse_conflict_version(reason: str) -> int | None:
    """Return the current version from the `reason` of a 409. A recently deleted id still has a version."""
    versions = _CONFLICT_VERSION_PATTERN.findall(reason)  # the id, which is arbitrary text, precedes the version
    return int(versions[-1]) if versions else None


def parse_bulk_results(response_body: bytes, actions: list[tuple[str, bytes]]) -> list[dict[str, Any]]:
    """Return the results in the order of `actions`. OpenSearch reorders failed and dropped ingest items."""
    item_results = [
        item_result for bulk_item in orjson.loads(response_body)["items"] for item_result in bulk_item.values()
    ]
    results_by_id = {item_result.get("_id"): item_result for item_result in item_results}
    # An ingest pipeline may also change an id.
    return [
        results_by_id.get(document_id, item_result)
        for (document_id, _), item_result in zip(actions, item_results, strict=True)
    ]


def is_transient_item_error(status: int, error: Any) -> bool:
    if status == 500 and isinstance(error, dict):
        return bool(_TRANSIENT_ERROR_PATTERN.search(error.get("type", "")))
    return status == 429 or status >= 500
