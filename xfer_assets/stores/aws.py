"""AWS clients with timeouts and the default credential chain, and translation of their errors to `XferError`."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from typing import Any

import botocore.session
from botocore import exceptions as aws_errors
from botocore.config import Config
from botocore.utils import parse_timestamp
from urllib3.exceptions import HTTPError

from xfer_assets.engine.retry import get_connection_error_type, mark_endpoint_reachable, retry_transient_errors
from xfer_assets.errors import TransientError, XferError

_CONNECTION_ERRORS = (aws_errors.ConnectionError, aws_errors.HTTPClientError, aws_errors.IncompleteReadError, HTTPError)
_TRANSIENT_CODES = {
    "BadDigest",
    "IncompleteBody",
    "InternalError",
    "OperationAborted",
    "ProvisionedThroughputExceededException",
    "RequestLimitExceeded",
    "RequestTimeout",
    "SlowDown",
    "ThrottlingException",
}
_DEFAULT_CONFIG = Config(connect_timeout=3, read_timeout=60, retries={"total_max_attempts": 1})
_ENDPOINT_HINT = "Check the network and AWS_ENDPOINT_URL."
_CONFIG_VARIABLES_BY_PROVIDER = {"shared-credentials-file": "credentials_file", "config-file": "config_file"}
_clients: dict[str, Any] = {}
_lock = threading.Lock()


def get_client(service: str, options: dict[str, Any] | None = None, **config: Any) -> Any:
    """Return a cached client for `service` with botocore's retries disabled: `call_operation` retries.

    `options` are `Session.create_client` arguments and `profile_name`; `config` is passed to botocore's `Config`.
    """
    options = dict(options or {})
    aws_variables = [
        (variable_name, os.environ[variable_name]) for variable_name in os.environ if variable_name.startswith("AWS_")
    ]
    cache_key = repr((service, options, config, aws_variables))
    with _lock, translate_errors(service):
        if cache_key not in _clients:
            session = botocore.session.Session(profile=options.pop("profile_name", None))
            parser_factory = session.get_component("response_parser_factory")
            parser_factory.set_parser_defaults(timestamp_parser=_parse_timestamp)
            client_config = _DEFAULT_CONFIG.merge(Config(**config))
            try:
                _clients[cache_key] = session.create_client(service, config=client_config, **options)
            except ValueError as error:
                raise XferError(f"Cannot create the {service} client: {error}", _ENDPOINT_HINT) from None
            client = _clients[cache_key]
            client.meta.events.register("after-call", lambda **_: mark_endpoint_reachable(client))
            service_id = client.meta.service_model.service_id.hyphenize()
            client.meta.events.register_first(f"before-parse.{service_id}", _validate_complete_headers)
            client.meta.events.register_last("before-parse.s3", _discard_object_headers)
            if not options.get("aws_access_key_id"):
                client.meta.events.register("before-sign", create_credentials_reloader(session))
        return _clients[cache_key]


def create_credentials_reloader(session: Any) -> Callable[..., None]:
    """Return a function that updates the credentials of `session` in place if their file has changed.

    botocore refreshes role and SSO credentials, but reads static keys from a file only once.
    """
    credentials = session.get_credentials()
    if not credentials or credentials.method not in _CONFIG_VARIABLES_BY_PROVIDER:
        return lambda **_: None
    provider = session.get_component("credential_provider").get_provider(credentials.method)
    configured_path = session.get_config_variable(_CONFIG_VARIABLES_BY_PROVIDER[credentials.method])
    path, loaded_version = os.path.expanduser(os.path.expandvars(configured_path)), None

    def reload_credentials(**_: Any) -> None:
        nonlocal loaded_version
        with suppress(OSError, aws_errors.BotoCoreError):  # if the file is missing or partial, the keys are unchanged
            stat_result = os.stat(path)
            file_version = (stat_result.st_ino, stat_result.st_size, stat_result.st_ctime_ns)
            if file_version != loaded_version and (reloaded_credentials := provider.load()):
                vars(credentials).update(vars(reloaded_credentials))
                loaded_version = file_version

    return reload_credentials


def _parse_timestamp(timestamp: Any) -> Any:
    """Parse `timestamp` with an ISO 8601 fast path: botocore's parser dominates the CPU time of a listing."""
    return datetime.fromisoformat(timestamp) if str(timestamp).endswith("Z") else parse_timestamp(timestamp)


def _validate_complete_headers(response_dict: dict[str, Any], **_: Any) -> None:
    """Raise if the response headers are truncated, which http.client reports as an empty success."""
    headers, body = response_dict["headers"], response_dict["body"]
    has_length = headers.get("content-length") or "chunked" in headers.get("transfer-encoding", "")
    has_content = isinstance(body, bytes) and body
    if response_dict["status_code"] in (200, 206) and not (has_length or has_content):
        raise aws_errors.HTTPClientError(error="the connection closed before the end of the response headers")


def _discard_object_headers(operation_model: Any, response_dict: dict[str, Any], **_: Any) -> None:
    """Discard the unused headers of GetObject: parsing them costs a sixth of a small request's CPU time."""
    if operation_model.name == "GetObject" and response_dict["status_code"] in (200, 206):
        response_dict["headers"] = {}


class RequestError(XferError):
    """A non-retryable error response. `code` is the AWS error code; `bucket_region` is set only by S3."""

    code = ""
    bucket_region: str | None = None


def get_bucket_region(response: dict[str, Any]) -> str | None:
    region: str | None = response.get("ResponseMetadata", {}).get("HTTPHeaders", {}).get("x-amz-bucket-region")
    return region


@retry_transient_errors
def call_operation(client: Any, operation: str, subject: object, **arguments: Any) -> dict[str, Any]:
    """Call `operation` with retries, and read the response body. `subject` names the resource in errors.

    A connection error is not retried if the endpoint has never responded.
    """
    if hasattr(arguments.get("Body"), "seek"):
        arguments["Body"].seek(0)
    with translate_errors(subject):
        try:
            response: dict[str, Any] = getattr(client, operation)(**arguments)
        except aws_errors.ConnectionError as error:
            error_message = f"Cannot reach {subject}: {error}"
            raise get_connection_error_type(client)(error_message, _ENDPOINT_HINT) from None
        if "Body" in response:
            response["Body"] = response["Body"].read()
        return response


@contextmanager
def translate_errors(subject: object) -> Iterator[None]:
    """Translate botocore errors to `XferError`, or to `TransientError` if they are retryable."""
    try:
        yield
    except _CONNECTION_ERRORS as error:
        raise TransientError(f"Cannot reach {subject}: {error}", _ENDPOINT_HINT) from None
    except aws_errors.ClientError as error:
        code, message = (error.response.get("Error", {}).get(field, "") for field in ("Code", "Message"))
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        error_message = f"{error.operation_name} on {subject} failed with {code}: {message}"
        if status != 507 and (status >= 500 or status == 429 or code in _TRANSIENT_CODES):
            raise TransientError(error_message, "Rerun the partition when the service is available.") from None
        is_denied = status in (401, 403) or "AccessDenied" in code or "Unrecognized" in code
        hint = "Check the AWS credentials and their permissions." if is_denied else ""
        request_error = RequestError(error_message, hint)
        request_error.code, request_error.bucket_region = code, get_bucket_region(error.response)
        raise request_error from None
    except aws_errors.NoRegionError:
        raise XferError(
            f"No AWS region is set for {subject}",
            "Set AWS_DEFAULT_REGION (boto3 does not read AWS_REGION), or `region` in the profile.",
        ) from None
    except aws_errors.BotoCoreError as error:
        raise XferError(
            f"Cannot use {subject}: {' '.join(str(error).split())}",
            "Check the resource name and the AWS settings (AWS_PROFILE or AWS_ACCESS_KEY_ID).",
        ) from None
