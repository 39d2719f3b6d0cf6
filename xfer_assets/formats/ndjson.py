"""One JSON document per line."""

from dataclasses import dataclass
from typing import Any, Self

from xfer_assets.codec.bson import split_documents
from xfer_assets.codec.json_decoder import ExtendedJsonDecoder, decode_json_documents, split_nonblank_lines
from xfer_assets.codec.json_encoder import JsonMode, encode_json_lines
from xfer_assets.engine.shards import Batch
from xfer_assets.errors import XferError
from xfer_assets.formats.base import FileFormat
from xfer_assets.formats.example_id import ExampleId

AMBIGUOUS_KEYS_COUNTER = "ambiguous_keys"


@dataclass(frozen=True)
class NdjsonFormat(FileFormat):
    name = "ndjson"

    json_mode: JsonMode = "relaxed"

    def to_settings(self) -> dict[str, Any]:
        return {"flavor": self.json_mode}

    @classmethod
    def from_settings(cls, settings: dict[str, Any]) -> Self:
        return cls(json_mode=settings.get("flavor", "relaxed"))

    def encode(self, batch: Batch) -> Batch:
        lines, ambiguous_key_count = encode_json_lines(batch.data, self.json_mode)
        if not ambiguous_key_count:
            return Batch(lines, batch.row_count, batch.counters)
        documents = split_documents(batch.data)
        example_document = next(document for document in documents if encode_json_lines(document, self.json_mode)[1])
        counters = {**batch.counters, AMBIGUOUS_KEYS_COUNTER: ambiguous_key_count}
        return Batch(lines, batch.row_count, counters, ExampleId.from_document(example_document))

    def decode(self, data: bytes) -> Batch:
        decoder = ExtendedJsonDecoder(has_wrappers=self.json_mode != "plain", is_round_trip=True)
        documents = []
        for document in decode_json_documents(split_nonblank_lines(data), decoder):
            if isinstance(document, str):
                raise XferError(f"The NDJSON is corrupt: {document}", "Rerun the export of the partition.")
            documents.append(document)
        return Batch.from_rows(documents)

    def count_rows(self, data: bytes) -> int:
        return data.count(b"\n")
