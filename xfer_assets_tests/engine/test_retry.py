import pytest

from xfer_assets.engine.retry import retry_transient_errors, set_retry_deadline
from xfer_assets.errors import TransientError


def test_no_retry_starts_after_deadline():
    attempts = []

    @retry_transient_errors
    def fail_first_two_attempts():
        attempts.append(None)
        if len(attempts) < 3:
            raise TransientError("Transient failure")

    with set_retry_deadline(0.05), pytest.raises(TransientError):
        fail_first_two_attempts()
    assert len(attempts) == 1
    fail_first_two_attempts()
    assert len(attempts) == 3
