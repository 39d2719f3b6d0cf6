"""The input of a table and index comparison: tab-separated lines of an id, a fingerprint and a key.

The id is a JSON string and the key a JSON array, so a line has no other tab, line break or NUL,
and an id no trailing space. Every SQL engine can load such lines and compare them without decoding.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import bson
from orjson import dumps, loads

from xfer_assets.engine.shards import Batch
from xfer_assets.formats.base import EncodedBatch, FileFormat

NO_FINGERPRINT = "-"


def encode_id_rows(rows: Iterable[tuple[str, str, Sequence[str]]], counters: dict[str, int]) -> Batch:
    lines = [
        b"%b\t%b\t%b\n" % (dumps(document_id), fingerprint.encode(), dumps(key))
        for document_id, fingerprint, key in rows
    ]
    return EncodedBatch.from_rows(lines, counters)


@dataclass(frozen=True)
class IdsFormat(FileFormat):
    name = "ids"

    def encode(self, batch: Batch) -> Batch:
        rows = ((document["id"], document["fingerprint"], document["key"]) for document in bson.decode_all(batch.data))
        return encode_id_rows(rows, batch.counters)

    def decode(self, data: bytes) -> Batch:
        documents = [
            bson.encode({"id": loads(document_id), "fingerprint": fingerprint.decode(), "key": loads(key)})
            for document_id, fingerprint, key in (line.split(b"\t") for line in data.splitlines())
        ]
        return Batch.from_rows(documents)

    def count_rows(self, data: bytes) -> int:
        return data.count(b"\n")
