"""The opensearch-py transport, for OpenSearch and Elasticsearch: TLS, basic or SigV4 auth, and error translation."""

import os
import re
import ssl
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any
from urllib.parse import unquote

import botocore.session
import orjson
import urllib3
from urllib3.exceptions import LocationParseError, NewConnectionError, SSLError
from urllib3.util import Url, parse_url

from xfer_assets.engine.retry import get_connection_error_type, mark_endpoint_reachable
from xfer_assets.errors import TransientError, XferError, get_required_env, import_extra
from xfer_assets.stores import aws

_TIMEOUT = urllib3.Timeout(connect=5, read=120)
_ERROR_STATUSES = range(300, 600)  # returned by the connection instead of raised, to be translated here
_EXAMPLE_URL = "https://user:password@search.example.com:9200"
_AWS_HOST_PATTERN = re.compile(r"\.([a-z0-9-]+)\.(?:es|aoss)\.amazonaws\.com(?:\.cn)?$")
_THROTTLING_PATTERN = re.compile("throttl|too many requests", re.IGNORECASE)  # AWS may throttle with a 403


class RequestError(XferError):
    """A non-retryable error response. `error_type` is the cluster's error type, `status` the HTTP status."""

    status = 0
    error_type = ""


def format_cluster_error(error: Any) -> str:
    """Format `error` and its root cause as one line."""
    if not isinstance(error, dict):
        return " ".join(str(error).split())[:300]
    summary = f"{error.get('type')}: {error.get('reason')}"[:500]
    nested_error = error.get("caused_by") or next(iter(error.get("root_cause", ())), None)
    has_distinct_reason = nested_error and nested_error.get("reason") != error.get("reason")
    return f"{summary} ({format_cluster_error(nested_error)})" if has_distinct_reason else summary


@dataclass(frozen=True)
class Cluster:
    """A cluster endpoint. It is picklable and contains no secret: each process reads the URL from `url_env`."""

    url_env: str = "OPENSEARCH_URL"
    sigv4: str | None = None
    ca_file: str | None = None

    def send_request(self, method: str, path: str, body: Any = None) -> bytes:
        """Send one request without retries. `body` is sent as NDJSON if it is bytes, otherwise as JSON."""
        url = self._parse_url()
        address = f"{url.scheme}://{url.netloc}"
        path = (url.path or "").rstrip("/") + path
        is_ndjson = isinstance(body, bytes)
        request_body = body if is_ndjson or body is None else orjson.dumps(body)
        headers = {"content-type": "application/x-ndjson" if is_ndjson else "application/json"}
        if self.sigv4:
            headers |= _create_signer(self.sigv4, url)(method, address + path, request_body)
        elif url.auth:
            headers |= urllib3.make_headers(basic_auth=unquote(url.auth), basic_auth_encoding="utf-8")
        connection = _get_connection(address, self.ca_file)
        try:
            status, _, response_text = connection.perform_request(
                method, path, body=request_body, headers=headers, ignore=_ERROR_STATUSES
            )
        except _import_client().ConnectionError as error:
            raise self._build_connection_error(address, error.info) from None
        mark_endpoint_reachable(address)
        if status >= 300:
            raise self._build_response_error(f"{method} {address}{path.partition('?')[0]}", status, response_text)
        if not response_text:  # http.client returns an empty body if the headers are truncated
            raise TransientError(f"{address} returned an empty response", f"Check {self.url_env}.")
        response_body: bytes = response_text.encode(errors="surrogatepass")
        return response_body

    def _parse_url(self) -> Url:
        try:
            url = parse_url(get_required_env(self.url_env, _EXAMPLE_URL))
        except LocationParseError:
            url = Url()
        if url.scheme not in ("http", "https") or not url.host or "@" in url.request_uri or url.fragment:
            raise XferError(
                f"{self.url_env} is not an http:// or https:// URL",
                f"Set {self.url_env} to a valid URL, and percent-encode any / ? or # in its password.",
            )
        return url

    def _build_connection_error(self, address: str, error: Exception) -> XferError:
        if isinstance(error, SSLError) and isinstance(error.args[0], ssl.SSLCertVerificationError):
            return XferError(
                f"The certificate of {address} is not trusted ({error.args[0].verify_message})",
                "Check the host name, or set search.ca_file to the CA certificate.",
            )
        is_connect_failure = isinstance(error, NewConnectionError | SSLError)
        return (get_connection_error_type(address) if is_connect_failure else TransientError)(
            f"Cannot reach {address}: {re.sub(r'^.*?(>|[0-9][)]): ', '', str(error))}",
            f"Check the network and {self.url_env}.",
        )

    def _build_response_error(self, request_description: str, status: int, response_text: str) -> XferError:
        try:
            error = orjson.loads(response_text)["error"]
        except ValueError, KeyError, TypeError:  # a proxy's error page, or an AWS error message
            error = response_text
        message = f"{request_description} failed with {status}: {format_cluster_error(error)}"
        is_throttled = status in (408, 429) or (status == 403 and _THROTTLING_PATTERN.search(message))
        if status >= 500 or is_throttled or "search_context_missing" in message:
            return TransientError(message, "Check the cluster's health, and rerun the partition.")
        credentials_description = "AWS credentials" if self.sigv4 else f"user and password in {self.url_env}"
        access_hint = f"Check the {credentials_description}, and their permissions."
        hints_by_status = {401: access_hint, 403: access_hint, 413: "Decrease `bulk_megabytes`."}
        request_error = RequestError(message, hints_by_status.get(status, f"Check {self.url_env} and the index."))
        request_error.status = status
        request_error.error_type = error.get("type", "") if isinstance(error, dict) else ""
        return request_error


@cache
def _import_client() -> Any:
    return import_extra("opensearchpy", "search")


@cache
def _get_connection(address: str, ca_file: str | None) -> Any:
    """Return a connection pool. Unlike the `OpenSearch` client, it neither retries nor parses numbers as floats."""
    url = parse_url(address)
    use_ssl = url.scheme == "https"
    try:
        ssl_context = ssl.create_default_context(cafile=ca_file) if use_ssl or ca_file else None
    except OSError as error:
        raise XferError(f"Cannot load the CA file {ca_file}: {error.strerror}", "Check `search.ca_file`.") from None
    return _import_client().Urllib3HttpConnection(
        host=(url.host or "").strip("[]"),
        port=url.port or (443 if use_ssl else 80),
        use_ssl=use_ssl,
        ssl_context=ssl_context,
        timeout=_TIMEOUT,
    )


@cache
def _get_aws_session(aws_variables: frozenset[tuple[str, str]]) -> tuple[Any, Callable[[], None]]:
    session = botocore.session.Session()
    return session, aws.create_credentials_reloader(session)


def _create_signer(service: str, url: Url) -> Any:
    """Return a SigV4 signer. Credentials are resolved per request, so temporary credentials are refreshed."""
    aws_variables = frozenset(variable for variable in os.environ.items() if variable[0].startswith("AWS_"))
    with aws.translate_errors(url.host):
        session, reload_credentials = _get_aws_session(aws_variables)
        reload_credentials()
        host_match = _AWS_HOST_PATTERN.search(url.host or "")
        region = host_match[1] if host_match else session.get_config_variable("region")
        if not (region and (credentials := session.get_credentials())):
            raise XferError(
                f"`search.sigv4`={service!r} requires AWS credentials and a region",
                "Set AWS_PROFILE or AWS_ACCESS_KEY_ID, and AWS_DEFAULT_REGION.",
            )
        return _import_client().Urllib3AWSV4SignerAuth(credentials.get_frozen_credentials(), region, service)
