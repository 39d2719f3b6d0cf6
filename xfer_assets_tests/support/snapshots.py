"""Comparison of stored snapshots with their source, and faults for tests of change streams."""

import threading
import time
from contextlib import contextmanager
from random import Random

from xfer_assets.codec.bson import split_documents
from xfer_assets.pipelines.mongo_export.plan import get_cluster_time
from xfer_assets.stores.mongo.range_shard import build_read_concern
from xfer_assets_tests.support.polling import wait_until

UNDATED_SOURCE = {"date_field": None}


def read_raw_documents(export, partition_key):
    shards = export.get_partition("raw", partition_key).create_shards()
    return sorted(
        document
        for shard in shards
        for block in shard.iter_decompressed_blocks()
        for document in split_documents(block)
    )


def read_source_documents(collection, stages=(), cluster_time=None):
    batches = collection.aggregate_raw_batches(list(stages), **build_read_concern(cluster_time))
    return sorted(document for batch in batches for document in split_documents(batch))


def assert_equals_source(export, partition_key, stages=()):
    """Compare the bytes of each stored document with the source at the manifest's cluster time."""
    cluster_time = get_cluster_time(export.get_partition("raw", partition_key).manifest.write_result)
    assert cluster_time
    assert read_raw_documents(export, partition_key) == read_source_documents(export.db.orders, stages, cluster_time)


@contextmanager
def run_transfers(collection, account_count):
    """Run transactions that transfer an amount between two of `account_count` accounts.

    Yield the list of committed transfers.
    """
    stop_event, transfers, rng = threading.Event(), [], Random(1)

    def transfer_amount(session):
        for account_id, amount in zip(rng.sample(range(account_count), 2), (7, -7), strict=True):
            collection.update_one({"_id": account_id}, {"$inc": {"balance": amount}}, session=session)

    def run_transfer_loop():
        with collection.database.client.start_session() as session:
            while not stop_event.wait(0.02):
                transfers.append(session.with_transaction(transfer_amount))

    thread = threading.Thread(target=run_transfer_loop)
    thread.start()
    try:
        yield transfers
    finally:
        stop_event.set()
        thread.join()


def roll_over_oplog(client):
    """Write until the oplog of a server with `--oplogSize 1 --syncdelay 1` contains none of its current entries."""
    oplog = client.local["oplog.rs"]
    client.padding.documents.insert_one({})
    last_entry_timestamp = oplog.find_one(sort=[("$natural", -1)])["ts"]

    def write_and_check_rollover():
        client.padding.documents.replace_one({}, {"payload": Random().randbytes(300_000)})
        time.sleep(0.2)  # the oplog is truncated only up to the last checkpoint
        return oplog.find_one()["ts"] > last_entry_timestamp

    wait_until(write_and_check_rollover)
