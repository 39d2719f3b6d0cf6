"""An adaptive concurrency limit using additive increase and multiplicative decrease (AIMD), as in TCP."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from xfer_assets.errors import TransientError

_INITIAL_LIMIT = 4
_DECREASE_FACTOR = 0.7


class AimdLimiter:
    """Limits the number of concurrent requests to `limit`, which is at most `max_limit`.

    `limit` doubles per round trip until the first transient error. After that it increases by one
    per round trip, and decreases once per round trip that has a transient error.
    """

    def __init__(self, max_limit: int) -> None:
        self.limit: float = min(_INITIAL_LIMIT, max_limit)
        self._max_limit, self._active_request_count, self._decrease_count = max_limit, 0, 0
        self._condition = threading.Condition()

    @contextmanager
    def acquire_slot(self) -> Iterator[None]:
        """Block until the active request count is below `limit`, and acquire a slot for one request attempt."""
        with self._condition:
            self._condition.wait_for(lambda: self._active_request_count < int(self.limit))
            self._active_request_count += 1
            initial_decrease_count = self._decrease_count
        has_transient_error = False
        try:
            yield
        except TransientError:
            has_transient_error = True
            raise
        finally:
            with self._condition:
                self._active_request_count -= 1
                if not has_transient_error:
                    self.limit = min(self._max_limit, self.limit + (1 / self.limit if self._decrease_count else 1))
                elif initial_decrease_count == self._decrease_count:
                    self.limit = max(1, self.limit * _DECREASE_FACTOR)
                    self._decrease_count += 1
                self._condition.notify(max(0, int(self.limit) - self._active_request_count))
