"""Seeded document factories. Flat, nested and text documents average about 600 bytes of BSON."""

import random
import string
from collections.abc import Callable, Iterator
from datetime import UTC, datetime, timedelta
from itertools import batched, cycle

import bson
from bson import ObjectId

from xfer_assets.engine.documents import Document
from xfer_assets.engine.shards import Batch
from xfer_assets.stores.mongo.bulk_write import insert_batch
from xfer_assets.stores.mongo.connection import Namespace

PARTITION_START = datetime(2024, 3, 1, tzinfo=UTC)
_DISTINCT_DATA_BYTES = 12 << 20  # exceeds the compression window, so repetition does not skew results
_rng = random.Random(0)
_WORDS = ["".join(_rng.choices(string.ascii_lowercase, k=_rng.randint(3, 9))) for _ in range(5000)]


def _generate_words(word_count: int) -> str:
    return " ".join(_rng.choices(_WORDS, k=word_count))


def _generate_timestamp() -> datetime:
    return PARTITION_START + timedelta(milliseconds=_rng.randrange(86_400_000))


def build_flat_document() -> Document:
    return {
        "updated_at": _generate_timestamp(),
        **{f"label_{index}": _generate_words(3) for index in range(10)},
        **{f"count_{index}": _rng.randrange(10**6) for index in range(8)},
        **{f"price_{index}": round(_rng.random() * 1000, 2) for index in range(4)},
        "active": _rng.random() < 0.5,
        "note": None if _rng.random() < 0.5 else _generate_words(1),
    }


def build_nested_document() -> Document:
    address = {"street": _generate_words(3), "city": _generate_words(1), "geo": [_rng.random(), _rng.random()]}
    return {
        "customer": {"id": ObjectId(_rng.randbytes(12)), "name": _generate_words(2), "address": address},
        "items": [
            {
                "sku": _generate_words(1),
                "quantity": _rng.randint(1, 9),
                "price": round(_rng.random() * 100, 2),
                "title": _generate_words(4),
            }
            for _ in range(_rng.randint(1, 6))
        ],
        "tags": _generate_words(3).split(),
        "status": _rng.choice(["paid", "sent", "returned"]),
    }


def build_text_document() -> Document:
    return {
        "title": _generate_words(8),
        "body": f'{_generate_words(30)}\n"{_generate_words(6)}" café {_generate_words(31)}',
    }


def build_large_document() -> Document:
    return {"pages": [{"number": index, "text": _generate_words(200)} for index in range(10_000)]}


def build_wide_document() -> Document:
    return {f"field_{index}": _rng.choice([index, index / 8, _generate_words(1)]) for index in range(2000)}


def build_date_document() -> Document:
    return {f"at_{index}": _generate_timestamp() for index in range(40)}


def build_deep_array_document() -> Document:
    nested_array: list = [_rng.random()]
    for depth in range(40):
        nested_array = [depth, nested_array]
    return {"tree": nested_array}


def generate_batches(build_document: Callable[[], Document], document_count: int) -> Iterator[Batch]:
    """Yield `document_count` documents in batches. `_id` and `created_at` ascend over the day of `PARTITION_START`."""
    _rng.seed(1)
    encoded_bodies, size_bytes = [], 0
    while size_bytes < _DISTINCT_DATA_BYTES and len(encoded_bodies) < document_count:
        encoded_bodies.append(bson.encode(build_document())[4:])
        size_bytes += len(encoded_bodies[-1])
    start_milliseconds = int(PARTITION_START.timestamp()) * 1000
    indexed_bodies = zip(range(document_count), cycle(encoded_bodies))
    for batch in batched(indexed_bodies, len(encoded_bodies), strict=False):
        chunks = []
        for document_index, body in batch:
            timestamp_milliseconds = start_milliseconds + document_index * 86_400_000 // document_count
            header = b"\x07_id\0%b%b\x09created_at\0%b" % (
                (timestamp_milliseconds // 1000).to_bytes(4),
                document_index.to_bytes(8),
                timestamp_milliseconds.to_bytes(8, "little"),
            )
            chunks += [(4 + len(header) + len(body)).to_bytes(4, "little"), header, body]
        yield Batch(b"".join(chunks), len(batch))


def seed_collection(namespace: Namespace, build_document: Callable[[], Document], document_count: int) -> None:
    namespace.get_collection().drop()
    for batch in generate_batches(build_document, document_count):
        insert_batch(namespace, batch)
    namespace.get_collection().create_index("created_at")
    namespace.db.client.admin.command("fsync")  # prevents a checkpoint during the measurement
