"""A search index, accessed through the API that OpenSearch and Elasticsearch share.

Document reads never use `filter_path` or a `_source` filter: the server would rewrite their
numbers as doubles.
"""

import re
from collections.abc import Generator, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple
from urllib.parse import quote

import orjson
from more_itertools import constrained_batches

from xfer_assets.engine.partial_retry import retry_unprocessed_items
from xfer_assets.engine.progress import record_batch
from xfer_assets.engine.retry import retry_transient_errors
from xfer_assets.errors import NotFoundError, TransientError, XferError, format_count
from xfer_assets.formats.dynamo_json import NumberParser, parse_json
from xfer_assets.stores.opensearch_bulk import (
    BULK_QUERY,
    BulkAction,
    is_transient_item_error,
    parse_bulk_results,
)
from xfer_assets.stores.opensearch_http import Cluster, RequestError, format_cluster_error

MAX_ID_BYTES = 512  # a single longer id fails the entire bulk request
_SCROLL_KEEP_ALIVE = "5m"
_SAMPLE_DOCUMENT_COUNT = 20
_CLUSTER_HEALTH_HINT = "Check the cluster's health, and rerun the partition."
_RESULT_WINDOW_PATTERN = re.compile(r"size must be less than or equal to: \[(\d+)\]")
_VECTOR_TYPES = ("dense_vector", "sparse_vector", "rank_vectors")

type Hit = dict[str, Any]


def get_version(hit: Hit) -> int:
    """Return the version of `hit`, a document returned by `Index.get_documents`."""
    return int(orjson.dumps(hit["_version"]))


class IndexStats(NamedTuple):
    document_count: int
    shard_count: int
    mean_document_bytes: int


@dataclass(frozen=True)
class Index:
    cluster: Cluster
    name: str

    def __str__(self) -> str:
        return f"the index {self.name!r}"

    @property
    def has_scroll(self) -> bool:
        return self.cluster.sigv4 != "aoss"

    @retry_transient_errors
    def refresh_index(self) -> None:
        """Make recent writes searchable. If the request is rejected, the index's refresh interval applies."""
        with suppress(RequestError, NotFoundError):
            self._send_post("_refresh")

    @retry_transient_errors
    def fetch_stats(self, should_fetch_source: bool) -> IndexStats:
        request = {"size": _SAMPLE_DOCUMENT_COUNT, "track_total_hits": True, "_source": should_fetch_source}
        response, size_bytes = self._send_search("allow_no_indices=false", request, float)
        shard_count = int(response.get("_shards", {}).get("total", 1))
        mean_document_bytes = size_bytes // max(len(response["hits"]["hits"]), 1)
        return IndexStats(int(response["hits"]["total"]["value"]), shard_count, mean_document_bytes)

    @retry_transient_errors
    def fetch_unreadable_fields(self) -> list[str]:
        """Return the patterns of the fields that are indexed but omitted from `_source`, which a rewrite erases."""
        patterns: list[str] = []
        for index_description in orjson.loads(self._send_request("GET", "_mapping")).values():
            source_mapping = index_description["mappings"].get("_source", {})
            patterns += source_mapping.get("excludes", [])
            if included_patterns := source_mapping.get("includes"):
                patterns.append(f"every field except {', '.join(included_patterns)}")
            vector_paths = list(_iter_vector_paths(index_description["mappings"]))
            if vector_paths and self._has_excluded_vectors():
                patterns += vector_paths
        return patterns

    def _has_excluded_vectors(self) -> bool:
        """Return whether vectors are omitted from `_source`, which is the default since Elasticsearch 9.2."""
        response = orjson.loads(self._send_request("GET", "_settings?flat_settings=true&include_defaults=true"))
        effective_settings = (entry.get("defaults", {}) | entry["settings"] for entry in response.values())
        return any(settings.get("index.mapping.exclude_source_vectors") == "true" for settings in effective_settings)

    def _send_search(
        self, query_string: str, request: dict[str, Any], number_parser: NumberParser | None
    ) -> tuple[Any, int]:
        """Return the complete response to `request` and its size in bytes.

        `request["size"]` is reduced to the index's max_result_window if it exceeds it. That limit is parsed from the
        error, because reading the index's settings requires another permission.
        """
        while True:
            try:
                body = self._send_post(f"_search?{query_string}".rstrip("?"), request)
                return self._validate_complete_response(_parse_response(body, number_parser)), len(body)
            except (RequestError, TransientError) as error:
                window_match = _RESULT_WINDOW_PATTERN.search(str(error))
                if not window_match or int(window_match[1]) >= request["size"]:
                    raise
                request["size"] = int(window_match[1])

    def read_slice(
        self, slice_index: int, slice_count: int, page_size: int, number_parser: NumberParser | None
    ) -> Generator[tuple[list[Hit], int]]:
        """Yield each page of slice `slice_index` with the slice's hit count.

        If `number_parser` is None, the hits contain only ids. A scroll cannot repeat a page whose response was lost,
        so the caller retries the entire slice.
        """
        request: dict[str, Any] = {"size": page_size, "track_total_hits": True, "sort": ["_doc"]}
        if slice_count > 1:
            request["slice"] = {"id": slice_index, "max": slice_count}
        if not number_parser:
            request["_source"] = False
        iter_pages = self._iter_scroll_pages if self.has_scroll else self._iter_search_after_pages
        for response, size_bytes in iter_pages(request, number_parser):
            hits = response["hits"]["hits"]
            record_batch(len(hits), size_bytes)
            yield hits, int(response["hits"]["total"]["value"])

    def _iter_scroll_pages(self, request: Any, number_parser: NumberParser | None) -> Iterator[tuple[Any, int]]:
        response, size_bytes = self._send_search(f"scroll={_SCROLL_KEEP_ALIVE}", request, number_parser)
        scroll_id, read_hit_count = None, 0
        try:
            while True:
                scroll_id = response.get("_scroll_id", scroll_id)
                hits = self._validate_complete_response(response)["hits"]
                read_hit_count += len(hits["hits"])
                yield response, size_bytes
                if read_hit_count >= (total_hit_count := int(hits["total"]["value"])):
                    return
                if not hits["hits"]:
                    raise TransientError(
                        f"A read of {self} ended after {read_hit_count:,} of "
                        f"{format_count(total_hit_count, 'document')}",
                        _CLUSTER_HEALTH_HINT,
                    )
                scroll_request = {"scroll": _SCROLL_KEEP_ALIVE, "scroll_id": scroll_id}
                body = self.cluster.send_request("POST", "/_search/scroll", scroll_request)
                response, size_bytes = _parse_response(body, number_parser), len(body)
        finally:
            if scroll_id:
                with suppress(XferError):  # the scroll context also expires automatically
                    self.cluster.send_request("DELETE", "/_search/scroll", {"scroll_id": [scroll_id]})

    def _iter_search_after_pages(self, request: Any, number_parser: NumberParser | None) -> Iterator[tuple[Any, int]]:
        """Yield pages for OpenSearch Serverless, sorted by `_id`: sorting by `_doc` skips documents."""
        request = {**request, "sort": ["_id"]}
        while True:
            response, size_bytes = retry_transient_errors(self._send_search)("", request, number_parser)
            yield response, size_bytes
            if not response["hits"]["hits"]:
                return
            request["search_after"] = response["hits"]["hits"][-1]["sort"]

    def _validate_complete_response(self, response: Any) -> Any:
        """Return `response`, or raise if it is partial: a search returns 200 even when shards fail."""
        shard_stats = response.get("_shards", {})
        failed_shard_count = int(
            max(shard_stats.get("failed", 0), shard_stats.get("total", 0) - shard_stats.get("successful", 0))
        )
        if failed_shard_count or response.get("timed_out"):
            failure_detail = "".join(
                f" ({format_cluster_error(failure['reason'])})" for failure in shard_stats.get("failures", [])[:1]
            )
            reason = (
                f"{failed_shard_count} of its shards failed{failure_detail}"
                if failed_shard_count
                else "the search timed out"
            )
            raise TransientError(f"A search of {self} returned a partial result: {reason}", _CLUSTER_HEALTH_HINT)
        return response

    @retry_transient_errors
    def get_documents(self, document_ids: list[str]) -> tuple[dict[str, Hit], int]:
        """Return the documents for `document_ids`, and the response size in bytes.

        The read is real-time, and numbers are not parsed.
        """
        if not document_ids:
            return {}, 0
        body = self._send_post("_mget", {"ids": document_ids})
        documents = parse_json(body, orjson.Fragment)["docs"]
        for error in (document["error"] for document in documents if "error" in document):
            if error.get("type") == "index_not_found_exception":
                raise self._build_not_found_error()
            is_permanent_error = error.get("type") in (
                "illegal_argument_exception",
                "routing_missing_exception",
                "security_exception",
            )
            raise (XferError if is_permanent_error else TransientError)(
                f"Cannot get documents from {self}: {format_cluster_error(error)}",
                "A repair requires a single index, and permission to read it."
                if is_permanent_error
                else _CLUSTER_HEALTH_HINT,
            )
        return {document["_id"]: document for document in documents if document["found"]}, len(body)

    def write_bulk(self, writes: list[BulkAction], max_request_bytes: int) -> dict[str, tuple[int, str]]:
        """Send `writes` in requests of up to `max_request_bytes`, and retry those that fail transiently.

        Return the status and reason of each rejected write by document id.
        """
        rejected_writes: dict[str, tuple[int, str]] = {}

        def send_actions(actions: list[tuple[str, bytes]]) -> list[tuple[str, bytes]]:
            body = b"".join(lines for _, lines in actions)
            try:
                response_body = self._send_post(f"_bulk?{BULK_QUERY}", body)
            except RequestError as error:
                if error.status != 413 or len(actions) > 1:
                    raise
                rejected_writes[actions[0][0]] = (
                    413,
                    f"The document's request of {len(body):,} bytes exceeds the maximum request size",
                )
                return []
            retryable_actions = []
            for action, item_result in zip(actions, parse_bulk_results(response_body, actions), strict=True):
                status, item_error = item_result["status"], item_result.get("error")
                if is_transient_item_error(status, item_error):
                    retryable_actions.append(action)
                    last_transient_error[:] = [format_cluster_error(item_error)]
                elif item_result.get("result") == "noop":
                    rejected_writes[action[0]] = status, "The index's ingest pipeline dropped the document"
                elif status in (400, 409, 500) or (status == 404 and not item_error):
                    rejected_writes[action[0]] = status, format_cluster_error(item_error)
                elif status >= 300:
                    raise XferError(
                        f"Cannot write to {self}: {format_cluster_error(item_error)}",
                        "Check the index's blocks and the user's permissions, and rerun the partition.",
                    )
            return retryable_actions

        last_transient_error: list[str] = []
        encoded_actions = ((write.id, write.to_ndjson()) for write in writes)
        for actions in constrained_batches(
            encoded_actions, max_request_bytes, get_len=lambda action: len(action[1]), strict=False
        ):
            retry_unprocessed_items(
                send_actions,
                list(actions),
                lambda: TransientError(
                    f"Writes to {self} failed repeatedly ({last_transient_error[0]})", _CLUSTER_HEALTH_HINT
                ),
            )
        return rejected_writes

    def _send_post(self, path: str, body: Any = None) -> bytes:
        return self._send_request("POST", path, body)

    def _send_request(self, method: str, path: str, body: Any = None) -> bytes:
        try:
            return self.cluster.send_request(method, f"/{quote(self.name, safe='')}/{path}", body)
        except RequestError as error:
            if error.error_type == "index_not_found_exception":
                raise self._build_not_found_error() from None
            raise

    def _build_not_found_error(self) -> NotFoundError:
        return NotFoundError(
            f"Index {self.name!r} does not exist",
            f"Check the index name and {self.cluster.url_env}, or create the index with its mapping.",
        )


def _iter_vector_paths(mapping: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for field_name, field_mapping in mapping.get("properties", {}).items():
        if field_mapping.get("type") in _VECTOR_TYPES:
            yield prefix + field_name
        yield from _iter_vector_paths(field_mapping, f"{prefix}{field_name}.")


def _parse_response(body: bytes, number_parser: NumberParser | None) -> Any:
    return parse_json(body, number_parser) if number_parser else orjson.loads(body)
