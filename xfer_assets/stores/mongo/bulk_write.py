"""Bulk writes of raw BSON, without a Python object per document."""

import re
from typing import Any

from bson.raw_bson import RawBSONDocument
from pymongo.errors import OperationFailure

from xfer_assets.engine.documents import Document
from xfer_assets.engine.shards import Batch
from xfer_assets.errors import XferError, format_count
from xfer_assets.formats.bson import split_batch
from xfer_assets.stores.mongo.connection import TRANSIENT_CODES, Namespace, translate_errors

DUPLICATE_KEY_CODE = 11000
# Without this option, the server replaces a top-level Timestamp(0, 0) with the current time.
BYPASS_EMPTY_TIMESTAMP_OPTION = "bypassEmptyTsReplacement"
EMPTY_TIMESTAMP_PATTERN = re.compile(rb"\x11[^\0\x11]*+\0{9}")  # false positives are possible
_MAX_BATCH_BYTES = 8 << 20
_MAX_BATCH_ROW_COUNT = 50_000


class _RawDocumentSequence(RawBSONDocument):
    """Concatenated BSON documents, passed to the driver as one raw document.

    The wire protocol concatenates an insert's documents, and the driver copies a raw document's
    bytes without parsing them, so no per-document wrapper is needed.
    """

    def __init__(self, raw_documents: bytes) -> None:
        self._raw_documents = raw_documents

    @property
    def raw(self) -> bytes:
        return self._raw_documents


def insert_batch(namespace: Namespace, batch: Batch, **options: Any) -> list[Document]:
    """Insert the documents of `batch`, unordered. Return the write errors, each with its `index` in `batch`."""
    return _send_write_command("insert", "documents", namespace, batch, options)


def update_batch(namespace: Namespace, batch: Batch, **options: Any) -> list[Document]:
    """Run the `update` statements in `batch`, each of which upserts one row. Return errors like `insert_batch`."""
    return _send_write_command("update", "updates", namespace, batch, options)


def _send_write_command(
    command_name: str, payload_field: str, namespace: Namespace, batch: Batch, options: Document
) -> list[Document]:
    write_errors, sent_row_count = [], 0
    for sub_batch in split_batch(batch, _MAX_BATCH_BYTES, _MAX_BATCH_ROW_COUNT):
        command = {command_name: namespace.collection, payload_field: [_RawDocumentSequence(sub_batch.data)]}
        with translate_errors(namespace):
            response = namespace.run_write_command({**command, "ordered": False, **options})
            sub_batch_errors = response.get("writeErrors", [])
            for error in sub_batch_errors:
                if error["code"] in TRANSIENT_CODES:
                    raise OperationFailure(error["errmsg"], error["code"])
        if response["n"] + len(sub_batch_errors) != sub_batch.row_count:
            raise XferError(
                f"{namespace} acknowledged {response['n']} of {format_count(sub_batch.row_count, 'document')}"
            )
        write_errors += [{**error, "index": error["index"] + sent_row_count} for error in sub_batch_errors]
        sent_row_count += sub_batch.row_count
    return write_errors
