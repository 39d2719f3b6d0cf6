"""The retry policy: transient errors only, with backoff, for about a minute."""

import math
import time
from collections.abc import Hashable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import NoReturn

import tenacity

from xfer_assets.errors import TransientError, XferError

_reachable_endpoints: set[Hashable] = set()
_retry_deadline = ContextVar("deadline", default=math.inf)


def set_retry_deadline(timeout_seconds: float) -> AbstractContextManager[object]:
    """Prevent retries in the `with` block and its thread from starting after `timeout_seconds` have elapsed."""
    return _retry_deadline.set(time.monotonic() + timeout_seconds)


def mark_endpoint_reachable(endpoint: Hashable) -> None:
    _reachable_endpoints.add(endpoint)


def get_connection_error_type(endpoint: Hashable) -> type[XferError]:
    """Return `TransientError` if `endpoint` has responded in this process, otherwise the non-retryable `XferError`."""
    return TransientError if endpoint in _reachable_endpoints else XferError


def _is_retryable(error: BaseException) -> bool:
    return isinstance(error, TransientError) and not error.retries_exhausted


def _raise_retries_exhausted(retry_state: tenacity.RetryCallState) -> NoReturn:
    error = retry_state.outcome.exception() if retry_state.outcome else None
    assert isinstance(error, TransientError)
    error.retries_exhausted = True
    raise error


def _is_retry_limit_reached(retry_state: tenacity.RetryCallState) -> bool:
    """Return True after 10 attempts, after 3 or more that exceed 90 s in total, or at the retry deadline."""
    has_slow_attempts = retry_state.attempt_number >= 3 and (retry_state.seconds_since_start or 0) > 90
    is_past_deadline = time.monotonic() + retry_state.upcoming_sleep > _retry_deadline.get()
    return retry_state.attempt_number >= 10 or has_slow_attempts or is_past_deadline


retry_transient_errors = tenacity.retry(
    retry=tenacity.retry_if_exception(_is_retryable),
    wait=tenacity.wait_exponential(multiplier=0.1, max=15) + tenacity.wait_random(0, 0.1),
    stop=_is_retry_limit_reached,
    retry_error_callback=_raise_retries_exhausted,
)
