"""Polling for a condition that another thread or process fulfills."""

import time


def wait_until(condition, timeout_seconds=120, interval_seconds=0.05):
    """Return the first truthy result of `condition`. Fail if there is none within `timeout_seconds`."""
    deadline = time.monotonic() + timeout_seconds
    while not (condition_result := condition()):
        assert time.monotonic() < deadline, f"{condition!r} returned no truthy value within {timeout_seconds} s"
        time.sleep(interval_seconds)
    return condition_result
