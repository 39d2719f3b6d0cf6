"""Retries for partially processed batch requests."""

from collections.abc import Callable

from xfer_assets.engine.retry import retry_transient_errors
from xfer_assets.errors import TransientError


def retry_unprocessed_items[T](
    send_batch: Callable[[list[T]], list[T]], items: list[T], create_error: Callable[[], TransientError]
) -> None:
    """Resend the unprocessed items that `send_batch` returns, with backoff, while their count decreases."""

    @retry_transient_errors
    def send_items() -> None:
        nonlocal items
        if items := send_batch(items):
            raise create_error()

    while pending_count := len(items):
        try:
            send_items()
        except TransientError:
            if len(items) == pending_count:
                raise
