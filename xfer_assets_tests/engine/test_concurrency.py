import threading
from functools import partial

import pytest

from xfer_assets.engine.concurrency import ConcurrentPartitionWriter, map_concurrently
from xfer_assets.engine.retry import retry_transient_errors, set_retry_deadline
from xfer_assets.errors import TransientError


def test_small_partitions_are_written_concurrently_and_reported_in_order():
    barrier, reported_indexes = threading.Barrier(2, timeout=10), []

    def write_partition(partition_index):
        if partition_index < 2:  # blocks until both writes are in progress
            barrier.wait()
        return partition_index

    with ConcurrentPartitionWriter(reported_indexes.append) as writer:
        for partition_index in range(20):
            writer.submit_write(partial(write_partition, partition_index), is_concurrent=True)
    assert reported_indexes == list(range(20))


def test_retry_deadline_applies_in_prefetch_threads():
    attempted_ids = []

    @retry_transient_errors
    def fail_request(request_id):
        attempted_ids.append(request_id)
        raise TransientError("The server is unavailable")

    with set_retry_deadline(0), pytest.raises(TransientError):
        list(map_concurrently(fail_request, [1]))
    assert attempted_ids == [1]
